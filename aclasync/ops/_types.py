"""Dtypes and their names in C, and what the translation of a text hands to the kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .. import InvalidArgumentError

DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

# An operand's name, its dtype or its class if it is no tensor, and whether it has any axes. The
# last is None if it is no tensor.
Operand: TypeAlias = tuple[str, DType | type, bool | None]
Signature: TypeAlias = tuple[Operand, ...]

BOOL, INT, UINT, LONG, ULONG = [np.dtype(code) for code in ("?", "i4", "u4", "i8", "u8")]
HALF, FLOAT, DOUBLE = [np.dtype(code) for code in ("f2", "f4", "f8")]
CFLOAT, CDOUBLE = [np.dtype(code) for code in ("c8", "c16")]

# These are the types that a variable can have. A vector's dtype is one with a shape.
SCALARS: dict[str, DType] = {
    "char": np.dtype("i1"),
    "uchar": np.dtype("u1"),
    "short": np.dtype("i2"),
    "ushort": np.dtype("u2"),
    "int": INT,
    "uint": UINT,
    "long": LONG,
    "ulong": ULONG,
    "float": FLOAT,
    "double": DOUBLE,
}
TYPES: dict[str, DType] = {"bool": BOOL, **SCALARS} | {
    f"{name}{width}": np.dtype((dtype, width))
    for name, dtype in SCALARS.items()
    for width in (2, 3, 4, 8, 16)
}
COMPLEX_TYPES: dict[str, DType] = {"cfloat_t": CFLOAT, "cdouble_t": CDOUBLE}
_NAMES = {dtype: name for name, dtype in TYPES.items()}
_HELD: dict[DType, DType] = {
    HALF: FLOAT,  # Few devices have arithmetic on halves.
    CFLOAT: TYPES["float2"],
    CDOUBLE: TYPES["double2"],
}


@dataclass(frozen=True)
class Index:
    """The operand that is each element's flat index."""


@dataclass(frozen=True)
class AxisIndex(Index):
    """The operand that is each element's place on one axis."""

    axis: int


class Input(NamedTuple):
    """An operand as a function takes it. A Python number has one for each dtype that it meets."""

    name: str
    variable: str
    dtype: DType


class Function(NamedTuple):
    """What is computed for one element, as plain C."""

    code: str
    """The statements, or the one expression."""
    inputs: Sequence[Input]
    outputs: Sequence[str]
    """The names of the operands that it assigns to."""
    helpers: Mapping[str, str]
    """The definitions of the functions that it calls, by their names."""

    def __hash__(self) -> int:
        return hash(self.code)


def held_as(dtype: DType) -> DType:
    """Return the type of the variable that holds an element."""
    return _HELD.get(dtype, dtype)


def value_type(dtype: DType) -> str:
    """Return the name of the type of the variable that holds an element."""
    return _NAMES[held_as(dtype)]


def c_type(dtype: DType) -> str:
    """Return the name of the type of a tensor's elements in memory."""
    if dtype.shape or held_as(dtype) not in _NAMES:
        raise InvalidArgumentError(f"ops works on bools and numbers, not on {dtype}")
    return "half" if dtype == HALF else "uchar" if dtype == BOOL else value_type(dtype)


def stored_type(dtype: DType) -> str:
    """The same for the totals that a reduction passes on, which may be vectors."""
    return value_type(dtype) if dtype.shape else c_type(dtype)


def widened(dtype: DType) -> DType:
    """Return the dtype in which to pass on a number or a partial result."""
    return FLOAT if dtype == HALF else dtype
