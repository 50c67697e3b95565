"""Where each operand has each element: the one way in which every kernel addresses them.

Every operand has a first element and a stride for each axis of the common shape. Broadcasting makes
a stride 0, a region has its own, and an index is an operand whose address is its value. Axes that
all operands can walk as one are joined, so only the *pattern* of what is left goes into a kernel's
source. The lengths and the other strides are numbers that it is given.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ._types import Shape

# For each axis, each operand's stride: 0, 1, or None for any other.
Pattern: TypeAlias = tuple[tuple[int | None, ...], ...]

TILE = 32  # Two axes that are transposed to each other are walked in squares with this side.
_NARROW = 2**31 - 2**16  # Below this, places fit an int even when rounded up to whole groups.


class Axis(NamedTuple):
    length: int
    strides: tuple[int, ...]  # Each operand has one, in elements.


def contiguous_strides(shape: Shape) -> Shape:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def broadcast_strides(shape: Shape, strides: Shape, common: Shape) -> Shape:
    own = [stride if length > 1 else 0 for length, stride in zip(shape, strides, strict=True)]
    return (0,) * (len(common) - len(shape)) + tuple(own)


def joined(axes: Sequence[Axis], *, by: int | None) -> list[Axis]:
    """Drop axes of length 1, and join neighbours. ``by`` is an operand to walk in memory order."""
    axes = [axis for axis in axes if axis.length != 1]
    if by is not None:
        axes.sort(key=lambda axis: -abs(axis.strides[by]) or -math.inf)
    result: list[Axis] = []
    for axis in axes:
        if result and result[-1].strides == tuple([axis.length * s for s in axis.strides]):
            result[-1] = Axis(result[-1].length * axis.length, axis.strides)
        else:
            result.append(axis)
    return result


def with_tiles(axes: list[Axis], reads: Sequence[int]) -> tuple[list[Axis], bool]:
    """Put last but one the axis along which an input lies, if that is not the last. Say if so."""
    for operand in reads if len(axes) > 1 and axes[-1].length >= TILE // 2 else ():
        nearest = min(axes, key=lambda axis: abs(axis.strides[operand]) or math.inf)
        is_across = abs(axes[-1].strides[operand]) > 1 and nearest is not axes[-1]
        if is_across and nearest.length >= TILE // 2:
            others = [axis for axis in axes[:-1] if axis is not nearest]
            return [*others, nearest, axes[-1]], True
    return axes, False


def size_of(axes: Sequence[Axis]) -> int:
    return math.prod([axis.length for axis in axes])


def pattern_of(axes: Sequence[Axis]) -> Pattern:
    return tuple([tuple([s if s in (0, 1) else None for s in axis.strides]) for axis in axes])


def is_wide(axes: Sequence[Axis], firsts: Sequence[int], items: int) -> bool:
    """Whether a count or an address needs 64 bits, which are slow on a GPU."""
    reaches = [
        first + sum([max(axis.strides[n], 0) * (axis.length - 1) for axis in axes])
        for n, first in enumerate(firsts)
    ]
    return max([items, size_of(axes), *reaches]) >= _NARROW


def numbers_of(name: str, axes: Sequence[Axis], *, wide: bool) -> dict[str, int]:
    """Return what a kernel must be told of some axes, by the names that `_addresses` gives them."""
    numbers = {f"{name}_size": size_of(axes)}
    for n, axis in enumerate(axes):
        numbers |= divisor(f"{name}{n}", axis.length, wide=wide)
        numbers |= {f"{name}{n}_stride{k}": stride for k, stride in enumerate(axis.strides)}
    return numbers


def divisor(name: str, length: int, *, wide: bool) -> dict[str, int]:
    """A GPU divides slowly. For n < 2**31, n // length is (n + (n * magic >> 32)) >> shift."""
    shift = (max(length, 1) - 1).bit_length()
    magic = 0 if wide else (((1 << shift) - max(length, 1)) << 32) // max(length, 1) + 1
    signed = magic - (magic >> 31 << 32)
    return {f"{name}_length": length, f"{name}_magic": signed, f"{name}_shift": shift}


def power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()
