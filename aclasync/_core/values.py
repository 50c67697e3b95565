"""Checks and conversions of users' dtypes, arrays and numbers. Pure logic."""

from __future__ import annotations

import functools
import math
import numbers
import struct
from collections.abc import Callable
from typing import TypeGuard

import numpy as np
import numpy.typing as npt

from .errors import InvalidArgumentError
from .types import DType, NDArray

_MAX_ITEMSIZE = 1 << 20
_COMMON = frozenset(map(np.dtype, "?bBhHiIlLefdFD"))
_KIND_NAMES = {"O": "object", "U": "string", "S": "string", "T": "string"}


def has_fields(dtype: DType) -> TypeGuard[np.dtype[np.void]]:
    """Whether ``dtype`` is a struct, and so can be indexed by a field's name."""
    return dtype.names is not None


def _holds_records(array: NDArray) -> TypeGuard[npt.NDArray[np.void]]:
    return array.dtype.names is not None


def part_of_complex(dtype: DType) -> DType:
    """Return the dtype of the real and imaginary parts of a complex ``dtype``."""
    return np.dtype(dtype.char.lower())


def as_dtype(dtype: npt.DTypeLike | None) -> DType:
    """Return the native-order dtype that a tensor would have, or refuse it."""
    try:
        result: DType = np.dtype(dtype)
        if result in _COMMON and dtype is not None and result.names is None:
            return result
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{dtype!r} is not a dtype: {error}") from None
    if dtype is None:
        raise InvalidArgumentError("dtype is None: name one, such as np.float32")
    is_struct = result.names is not None and not result.hasobject
    if not (result.kind in "biufc" or is_struct) or result.char in "gG":
        kind = "object" if result.hasobject and result.names else _KIND_NAMES.get(result.kind)
        raise InvalidArgumentError(
            f"a tensor cannot hold {kind or 'these'} elements (dtype {result}): "
            "it takes bools, numbers of up to 64 bits a part, and structs of those"
        )
    if not 0 < result.itemsize <= _MAX_ITEMSIZE:
        raise InvalidArgumentError(
            f"an element must have 1 to {_MAX_ITEMSIZE} bytes, not {result.itemsize}"
        )
    return result.newbyteorder("=") if is_struct or not result.isnative else result


def refuse_masked(value: object) -> None:
    """astropy's masked arrays are none of NumPy's, but they have the same two members."""
    kind = type(value)
    if issubclass(kind, np.ndarray) and hasattr(kind, "mask") and hasattr(kind, "filled"):
        raise InvalidArgumentError(
            "a tensor has no mask, so a masked array would lose it: pass array.filled(value)"
        )


def check_castable(source: DType, target: DType) -> None:
    if source != target and not np.can_cast(source, target, "unsafe"):
        raise InvalidArgumentError(f"{source} cannot be cast to {target}")


def cast_may_overflow(source: DType, target: DType) -> bool:
    """Whether the values need `check_fit` before the cast. Refuse one that is not same_kind."""
    if source == target or np.can_cast(source, target, "safe"):
        return False
    if not np.can_cast(source, target, "same_kind"):
        raise InvalidArgumentError(
            f"{source} cannot be cast to {target} within its kind: convert it with astype()"
        )
    return True


def check_fit(array: NDArray, target: DType) -> None:
    """Refuse ``array`` if a cast to ``target`` would wrap a value or make one infinite."""
    if not array.size:
        return
    if has_fields(target) and _holds_records(array):
        for ours, theirs in zip(array.dtype.names or (), target.names or (), strict=True):
            if cast_may_overflow(array.dtype[ours].base, target[theirs].base):
                check_fit(array[ours], target[theirs].base)
    elif target.kind in "iu":
        limits = np.iinfo(target.char)
        for extreme in (int(array.min()), int(array.max())):
            if not limits.min <= extreme <= limits.max:
                raise InvalidArgumentError(
                    f"the value {extreme} does not fit in {target} ({limits.min} to {limits.max})"
                )
    elif target.kind in "fc":
        try:
            with np.errstate(all="ignore", over="raise"):
                array.astype(target)
        except FloatingPointError:
            raise InvalidArgumentError(
                f"a value does not fit in {target}, whose largest is {np.finfo(target.char).max}"
            ) from None


@functools.lru_cache
def packer(dtype: DType) -> Callable[[object], bytes]:
    """Return a function from a number, or a tuple for a struct, to the bytes of one ``dtype``.

    It converts by value, and raises ``ValueError`` rather than wrap, truncate or overflow.
    """
    if dtype.kind == "V":
        return lambda value: _pack_struct(value, dtype)
    if dtype.kind == "c":
        pack_part = packer(part_of_complex(dtype))
        return lambda value: pack_part(_number(value).real) + pack_part(_number(value).imag)
    if dtype.kind == "f":
        pack = struct.Struct("=" + dtype.char).pack

        def pack_float(value: object) -> bytes:
            try:
                return pack(value if type(value) is float else _as_float(value))
            except OverflowError:
                raise ValueError(f"{value!r} is too large for {dtype}") from None

        return pack_float
    if dtype.kind not in "biu":
        return lambda value: np.array(value, dtype).tobytes()
    if dtype.kind == "b":
        low, high = 0, 1
    else:
        limits = np.iinfo(dtype.char)
        low, high = limits.min, limits.max
    code = {1: "b", 2: "h", 4: "i", 8: "q"}[dtype.itemsize]
    pack = struct.Struct("=" + (code if low else code.upper())).pack

    def pack_integer(value: object) -> bytes:
        if type(value) is not int:
            value = _whole(value)
        if low <= value <= high:
            return pack(value)
        raise ValueError(f"{value} is outside {low} to {high}")

    return pack_integer


def _number(value: object) -> numbers.Complex:
    if isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, np.ndarray) and not value.ndim:
        refuse_masked(value)
        value = value.item()
    if not isinstance(value, numbers.Complex):
        raise ValueError(f"{value!r} is not a number")
    return value


def _real(value: object) -> numbers.Real:
    number = _number(value)
    if not isinstance(number, numbers.Real):
        raise ValueError(f"{value!r} is not a real number")
    return number


def _as_float(value: object) -> float:
    # These are common arguments, so they skip the slow tests of abstract classes.
    return float(value if isinstance(value, (int, np.floating)) else _real(value))


def _whole(value: object) -> int:
    if isinstance(value, np.integer) and type(item := value.item()) is int:
        return item
    real = _real(value)
    if real == real and abs(real) != math.inf:
        # A Real need only have __trunc__, but NumPy's long double has only __int__.
        whole = int(real if hasattr(real, "__int__") else math.trunc(real))
        if real == whole:
            return whole
    raise ValueError(f"{value!r} is not a whole number")


def _pack_struct(value: object, dtype: DType) -> bytes:
    if dtype.subdtype is not None:
        base, shape = dtype.subdtype
        return b"".join(map(packer(base), np.broadcast_to(np.asarray(value), shape).flat))
    names = dtype.names or ()
    if isinstance(value, (np.void, np.ndarray)) and not value.ndim and value.dtype.names:
        value = value.item()
    parts = value if isinstance(value, (tuple, list)) else [_number(value)] * len(names)
    if len(parts) != len(names):
        raise ValueError(f"{value!r} does not have the {len(names)} fields of {dtype}")
    packed = bytearray(dtype.itemsize)
    for name, part in zip(names, parts, strict=True):
        assert dtype.fields is not None
        field, offset = dtype.fields[name][:2]
        packed[offset : offset + field.itemsize] = packer(field)(part)
    return bytes(packed)
