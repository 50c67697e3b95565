"""What a host array is. Every call that takes one asks this module.

A host array is whatever ``np.asarray`` takes, and ``bytes``, as long as no part of it has a mask.
It *shows its memory* if it is a NumPy array, or has the buffer protocol, or DLPack for the CPU.
Only then can a call use it in place. Any other, apart from numbers and sequences, is *lazy*:
converting it may wait, so a thread does that. A *store* is a lazy array that a read can fill, by
assigning to it on a thread.
"""

from __future__ import annotations

import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np

from .. import _backend
from .._core.errors import AclError, InvalidArgumentError, InvalidObjectStateError
from .._core.types import DType, NDArray, Shape
from .._core.values import as_dtype, refuse_masked
from .public import Store
from .resource import Resource

MAX_NDIM = 32
H5PY_ADVICE = "loop over list(group.values()) or list(group.items()), or over the group's names"

_DLPACK_HOST_DEVICES = (1, 3)  # These are the CPU's memory, and that which CUDA has pinned.
_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")
_NUMBERS = (int, float, complex, np.generic)


def as_array(value: object) -> NDArray:
    """Return a host array as a plain NumPy array, with no copy if it shows its memory."""
    array: NDArray = value if type(value) is np.ndarray else _convert(value)
    if array.dtype.kind not in "biufc":
        try:
            as_dtype(array.dtype)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"cannot use this {type_name(value)}: {error}") from None
    return array


def _convert(value: object) -> NDArray:
    try:
        array = np.asarray(members := _unmasked(value, MAX_NDIM))
        return _without_rounding(array, members) if type(members) is list else array
    except AclError:
        raise
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"this {type_name(value)} is not an array: {error}") from None


def _without_rounding(array: NDArray, members: object) -> NDArray:
    """NumPy makes floats of a list of ints, such as seeds, if only some of those need 64 bits."""
    if array.dtype != np.float64 or not array.size or array.max() < 2**63 or array.min() < 0:
        return array
    exact = np.asarray(members, object)
    are_ints = all(isinstance(number, numbers.Integral) for number in exact.flat)
    return exact.astype(np.uint64) if are_ints else array


def _unmasked(value: Any, axes_left: int) -> object:
    """Return arrays and numbers in nested lists. NumPy would drop the masks of the parts."""
    kind = type(value)
    if kind is bytes:
        return memoryview(value)  # NumPy would take it for one string.
    if kind is list or kind is tuple or _is_sequence(value):
        if not axes_left:
            raise InvalidArgumentError(f"an array may have {MAX_NDIM} axes, but this has more")
        members = list(value)
        if all(k is np.ndarray or issubclass(k, _NUMBERS) for k in set(map(type, members))):
            return members
        return [_unmasked(member, axes_left - 1) for member in members]
    _refuse_pyopencl(value)
    if hasattr(kind, "__dask_graph__") and hasattr(kind, "__array__"):
        value = value.compute()  # Dask's own conversion would drop a mask.
    try:
        array = np.asanyarray(value)
    except RuntimeError as error:
        if not _has_dlpack(value):
            raise  # It comes from reading a lazy array, and is that one's own.
        raise TypeError(error) from None  # This is how torch refuses a tensor with gradients.
    refuse_masked(array)
    return array


def _is_sequence(value: object) -> bool:
    """Whether NumPy would make an array of it member by member."""
    kind = type(value)
    if issubclass(kind, (str, Mapping)) or not hasattr(kind, "__getitem__"):
        return False
    return hasattr(kind, "__len__") and not _converts_itself(value) and not _has_buffer(value)


def _converts_itself(value: object) -> bool:
    return _has_any(value, *_PROTOCOLS)


def _has_any(value: object, *names: str) -> bool:
    # The class is asked first, since a property may be slow: Pillow copies an image to give its
    # interface, and h5py takes a lock to give a shape.
    return any(hasattr(owner, name) for owner in (type(value), value) for name in names)


def _has_buffer(value: Any) -> bool:
    try:
        memoryview(value).release()
    except (TypeError, ValueError, BufferError):
        return False
    return True


def _has_dlpack(value: object) -> bool:
    return hasattr(type(value), "__dlpack_device__")


def _refuse_pyopencl(value: object) -> None:
    if _backend.is_array(value):
        raise InvalidArgumentError(
            "that is a pyopencl array, which is not on the host: pass what its get() returns, or "
            "share its buffer, which is its .data, with import_memory()"
        )


def is_host_array(value: object) -> bool:
    """Whether it is meant as a host array. Numbers, lists and tuples have other meanings too."""
    if isinstance(value, (Resource, str, list, tuple, *_NUMBERS)) or _backend.is_array(value):
        return False
    return _converts_itself(value) or _is_sequence(value) or _has_buffer(value)


def shows_memory(value: Any) -> bool:
    """Whether `as_array` gives a view of the object's own memory."""
    if isinstance(value, np.ndarray):
        return True
    if _has_dlpack(value):
        try:
            return value.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES
        except (TypeError, ValueError, BufferError):  # DLPack has no name for its device.
            return False
    return not isinstance(value, np.generic) and _has_buffer(value)


def is_lazy(value: object) -> bool:
    """Whether making a NumPy array of ``value`` may wait, as for a file.

    It refuses an array of pyopencl's, and one that no other thread could read now.
    """
    if type(value) is np.ndarray:
        return False
    for _ in range(MAX_NDIM):
        if not (isinstance(value, (list, tuple)) and value):
            break
        value = value[0]
    _refuse_pyopencl(value)
    if is_of_h5py(value) and has_h5py_lock():
        raise InvalidObjectStateError(
            "h5py keeps its lock throughout a loop over a group's values() or items(), so the "
            f"thread that is to use this dataset would wait for ever: {H5PY_ADVICE}"
        )
    is_at_hand = isinstance(value, (np.generic, numbers.Number, Sequence, Resource))
    return not (is_at_hand or shows_memory(value))


def is_of_h5py(value: object) -> bool:
    return type(value).__module__.startswith("h5py.")


def has_h5py_lock() -> bool:
    """Whether this thread has the one lock that each call of h5py takes. It has no public name."""
    try:
        return bool(sys.modules["h5py._objects"].phil._is_owned())
    except (KeyError, AttributeError):
        return False


def is_lazy_array(value: object) -> bool:
    """Whether any object, which may be no array at all, is a lazy one with NumPy's protocols."""
    has_protocol = any(hasattr(type(value), name) for name in _PROTOCOLS)
    return has_protocol and is_host_array(value) and is_lazy(value)


def is_store(value: object) -> TypeGuard[Store]:
    """Whether it is a lazy array with a shape, a dtype and item assignment, but no arithmetic.

    Arrays that have arithmetic, such as those of Dask, xarray and pandas, stand for values rather
    than for a place. Assigning to one may change only a copy of the data that it was made from.
    """
    kind = type(value)
    if hasattr(kind, "__add__") or not hasattr(kind, "__setitem__"):
        return False
    return _has_any(value, "shape") and _has_any(value, "dtype") and is_lazy(value)


def writable_form(out: Store) -> tuple[Shape, DType]:
    """On a worker, return the shape and dtype of a store that a read is to fill."""
    try:
        shape, dtype = tuple(out.shape), np.dtype(out.dtype)
        # These are how zarr and h5py say so. Any other store raises when it is assigned to.
        file_mode = getattr(getattr(out, "file", None), "mode", None)
        is_read_only = getattr(out, "read_only", False) or file_mode == "r"
    except Exception as error:  # For a closed file, h5py raises several kinds of error.
        raise InvalidArgumentError(
            f"out must be an array in an open file, but this {type_name(out)} is closed, or has "
            f"no shape or dtype: {error}"
        ) from error
    if is_read_only:
        raise _not_writable(out, "out")
    return shape, dtype


def own_memory(value: object, what: str, alternative: str = "") -> NDArray:
    """Return a view of a host array's own memory, for the call or the argument ``what``."""
    if type(value) is np.ndarray:
        return as_array(value)
    _refuse_pyopencl(value)
    if shows_memory(value):
        array = as_array(value)
        # A library may have DLPack, and still give NumPy a new copy each time.
        if not array.size or np.may_share_memory(array, as_array(value)):
            return array
    device = getattr(value, "device", None) if _has_dlpack(value) else None
    raise InvalidArgumentError(
        f"{what} needs {alternative}memory that it can use in place, such as a NumPy array, a "
        f"torch tensor on the CPU or a bytearray, not {type_name(value)}"
        + ("" if device is None else f" on device {device}")
    )


def writable_memory(out: object, what: str = "out", alternative: str = "") -> NDArray:
    """Return a view of the memory that a read is to fill."""
    array = own_memory(out, what, alternative)
    if not array.flags.writeable:
        raise _not_writable(out, what)
    if _overlaps_itself(array):
        raise InvalidArgumentError(
            f"{what} needs a place for each element, but those of this {type_name(out)} overlap, "
            f"as after expand() or a broadcast: its shape is {array.shape}, and its strides are "
            f"{array.strides} bytes. Pass a contiguous copy"
        )
    return array


def _overlaps_itself(array: NDArray) -> bool:
    """Whether a step along some axis stays within the bytes that the finer axes span."""
    if array.flags.forc:
        return False
    span = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < span:
            return True
        span += stride * (length - 1)
    return False


def _not_writable(out: object, what: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{what} must be writable, but this {type_name(out)} is read-only")


def type_name(value: object) -> str:
    """Name the type of ``value``, with its library, since others have a Tensor or an Image too."""
    kind = value.__class__  # Unlike type(), this sees through a recording's stand-in.
    library = kind.__module__.partition(".")[0]
    is_known = library in ("builtins", "__main__", "aclasync", "numpy")
    return kind.__name__ if is_known else f"{library}.{kind.__name__}"


def with_upload_hint(value: object) -> str:
    """Name the type of what was given in the place of a tensor, and say how to make one."""
    return type_name(value) + ("; upload() it first" if is_host_array(value) else "")
