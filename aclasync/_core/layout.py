"""Where the elements of a tensor, an image or a region lie in their memory. Pure logic."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .errors import InvalidArgumentError
from .types import DType, NDArray, Shape


class Box(NamedTuple):
    """What one driver call can move: runs of ``width`` bytes, repeated along up to two axes."""

    offset: int
    width: int
    repeats: tuple[tuple[int, int], ...] = ()
    """The count and the stride of each axis, with the outer axis first."""

    @property
    def nbytes(self) -> int:
        nbytes = self.width
        for count, _ in self.repeats:
            nbytes *= count
        return nbytes

    @property
    def extent(self) -> Shape:
        return (self.width, *[count for count, _ in reversed(self.repeats)])

    def packed(self, offset: int) -> Box:
        """Return a box of the same extent, with no gaps, at ``offset``."""
        repeats: list[tuple[int, int]] = []
        stride = self.width
        for count, _ in reversed(self.repeats):
            repeats.insert(0, (count, stride))
            stride *= count
        return Box(offset, self.width, tuple(repeats))


class Layout:
    """An array within a block of memory. Its strides are positive and in C order."""

    __slots__ = ("_strides", "dense", "dtype", "end", "nbytes", "offset", "run", "shape")

    def __init__(self, shape: Shape, dtype: DType, offset: int = 0, strides: Shape | None = None):
        self.shape = shape
        self.dtype = dtype
        self.offset = offset
        self._strides = strides
        self.nbytes = span = math.prod(shape) * dtype.itemsize
        if strides is not None and span:
            span = dtype.itemsize + sum([(n - 1) * s for n, s in zip(shape, strides, strict=True)])
        self.end = offset + span
        self.dense = span == self.nbytes
        self.run = Box(offset, span)  # It goes from the first byte to the last.

    @property
    def strides(self) -> Shape:
        if self._strides is None:
            steps = itertools.accumulate(
                reversed(self.shape), operator.mul, initial=self.dtype.itemsize
            )
            self._strides = tuple(steps)[-2::-1]
        return self._strides

    def over(self, memory: NDArray) -> NDArray:
        """Return the NumPy view of these elements in ``memory``, an array of bytes."""
        offset = self.offset if self.nbytes else 0
        return np.ndarray(self.shape, self.dtype, memory, offset, self._strides)

    def row(self, index: int) -> Layout:
        """Return one entry of the first axis of a dense layout, as `select` would, but sooner."""
        start, _ = _index(index, self.shape[0])
        return Layout(self.shape[1:], self.dtype, self.offset + start * self.strides[0])

    def select(self, key: object) -> Layout:
        """Index as NumPy does, with integers, slices of step 1 and an ellipsis."""
        keys: list[object] = list(key) if isinstance(key, tuple) else [key]
        dots = next((i for i, k in enumerate(keys) if k is Ellipsis), len(keys))
        del keys[dots : dots + 1]
        if len(keys) > len(self.shape):
            raise _BadIndexError(f"{len(keys)} indices are too many for shape {self.shape}")
        keys[dots:dots] = [slice(None)] * (len(self.shape) - len(keys))
        offset, shape, strides = self.offset, [], []
        for item, length, stride in zip(keys, self.shape, self.strides, strict=True):
            start, count = _index(item, length)
            offset += start * stride
            if count is not None:
                shape.append(count)
                strides.append(stride)
        return Layout(tuple(shape), self.dtype, offset, tuple(strides))

    def box(self, row: int | None = None) -> Box | None:
        """Return the one of `boxes` that covers all the elements, if there is one."""
        if row is None and self.dense:
            return self.run
        width, axes = self._runs(row)
        return Box(self.offset, width, tuple(axes)) if len(axes) <= 2 else None

    def boxes(self, row: int | None = None) -> Iterator[Box]:
        """Cover the elements, in order, with as few boxes as possible.

        For an image, ``row`` is the length of a row in bytes, which no run may cross.
        """
        if row is None and self.dense:
            yield self.run
            return
        width, axes = self._runs(row)
        outer, inner = axes[:-2], tuple(axes[-2:])
        for steps in itertools.product(*[range(0, n * s, s) for n, s in outer]):
            yield Box(self.offset + sum(steps), width, inner)

    def _runs(self, row: int | None) -> tuple[int, list[tuple[int, int]]]:
        """Return the bytes of the longest run, and the count and stride of each axis around it."""
        width = self.dtype.itemsize
        axes = [axis for axis in zip(self.shape, self.strides) if axis[0] > 1]  # noqa: B905
        while axes and axes[-1][1] == width and width != row:
            width *= axes.pop()[0]
        return width, axes

    def pieces(self, array: NDArray, limit: int) -> Iterator[tuple[Layout, NDArray]]:
        """Cut this layout and ``array``, of the same shape, into parts of ``limit`` bytes."""
        if self.nbytes <= limit or not self.shape:
            yield self, array
            return
        length = self.shape[0]
        step = limit // (self.nbytes // length)
        if step and len(self.shape) == 1 and self.dense:
            for start in range(0, length, step):
                piece = array[start : start + step]
                offset = self.offset + start * self.dtype.itemsize
                yield Layout(piece.shape, self.dtype, offset), piece
        elif step:
            for start in range(0, length, step):
                part = slice(start, start + step)
                yield self.select(part), array[part]
        else:
            for index in range(length):
                yield from self.select(index).pieces(array[index, ...], limit)


class _BadIndexError(InvalidArgumentError, IndexError):
    """An index is out of range, which also ends a ``for`` loop over a tensor."""


def _index(item: object, length: int) -> tuple[int, int | None]:
    """Return where ``item`` starts on an axis, and how many it takes if it keeps the axis."""
    try:
        if type(item) is int:
            return range(length)[item], None
        if isinstance(item, slice):
            chosen = range(length)[item]
            if chosen.step == 1:
                return chosen.start, len(chosen)
        elif not isinstance(item, bool) and hasattr(item, "__index__"):
            return range(length)[operator.index(item)], None
    except IndexError:
        raise _BadIndexError(f"index {item} is outside an axis of length {length}") from None
    except (TypeError, ValueError):
        pass
    raise InvalidArgumentError(f"an index must be an integer or a slice of step 1, not {item!r}")
