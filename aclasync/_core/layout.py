"""Where the elements of a tensor, an image or a region lie in their memory. Pure logic."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple, TypeAlias

import numpy as np

from .errors import InvalidArgumentError
from .types import DType, NDArray, Shape, index_or_none

_Axes: TypeAlias = tuple[tuple[int, int], ...]  # Each has its count and its stride.
_WHOLE = (slice(None),)
_OVERLAP_EFFORT = 100_000  # It bounds NumPy's search for a shared byte.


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

    def split_last(self) -> tuple[Box, Box]:
        """Return the box without the last step of its outer axis, and that step."""
        (count, stride), inner = self.repeats[0], self.repeats[1:]
        rest = ((count - 1, stride), *inner) if count > 2 else inner
        last = self.offset + (count - 1) * stride
        return Box(self.offset, self.width, rest), Box(last, self.width, inner)


class Layout:
    """An array within a block of memory, from the byte ``offset`` up to ``end``.

    It is *ordered* if its elements lie in C order, perhaps with gaps. Only then can one call of
    a driver move it. One that is reversed or transposed has its first element at ``first``.
    """

    __slots__ = (
        "_strides",
        "dense",
        "dtype",
        "end",
        "first",
        "is_ordered",
        "nbytes",
        "offset",
        "run",
        "shape",
    )

    def __init__(self, shape: Shape, dtype: DType, offset: int = 0, strides: Shape | None = None):
        self.shape = shape
        self.dtype = dtype
        self.offset = self.first = offset
        self.is_ordered = True
        self._strides = strides
        self.nbytes = span = math.prod(shape) * dtype.itemsize
        if strides is not None and span:
            span = dtype.itemsize
            for length, stride in zip(shape[::-1], strides[::-1]):  # noqa: B905
                if stride < span and length > 1:
                    self.is_ordered = False
                    if stride < 0:
                        self.first -= stride * (length - 1)
                span += abs(stride) * (length - 1)
        self.end = offset + span
        self.dense = span == self.nbytes and self.is_ordered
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
        offset = self.first if self.nbytes else 0
        return np.ndarray(self.shape, self.dtype, memory, offset, self._strides)

    def row(self, index: int) -> Layout:
        """Return one entry of the first axis of a dense layout, as `select` would, but sooner."""
        start, _, _ = _index(index, self.shape[0])
        return Layout(self.shape[1:], self.dtype, self.offset + start * self.strides[0])

    def select(self, key: object) -> Layout:
        """Index as NumPy does, with integers, slices and an ellipsis."""
        keys = _for_each_axis(key if isinstance(key, tuple) else (key,), self.shape)
        first, below, shape, strides = self.first, 0, [], []
        for item, length, stride in zip(keys, self.shape, self.strides):  # noqa: B905
            start, count, step = _index(item, length)
            first += start * stride
            if count is not None:
                if count > 1 and (stride := stride * step) < 0:
                    below += stride * (count - 1)
                shape.append(count)
                strides.append(stride)
        offset = max(first, self.offset) if 0 in shape else first + below
        return Layout(tuple(shape), self.dtype, offset, tuple(strides))

    def transposed(self, axes: Sequence[int]) -> Layout:
        shape, strides = map(self.shape.__getitem__, axes), map(self.strides.__getitem__, axes)
        return Layout(tuple(shape), self.dtype, self.offset, tuple(strides))

    def in_order(self, array: NDArray) -> tuple[Layout, NDArray]:
        """Return the same elements as an ordered layout, and the like view of an array's."""
        axes = sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))
        turned = self.transposed(axes)
        flips = [slice(None, None, -1 if stride < 0 else 1) for stride in turned.strides]
        return turned.select((*flips, ...)), array.transpose(axes)[(*flips, ...)]  # type: ignore[arg-type]

    def shares_bytes_with(self, other: Layout) -> bool:
        """Whether two layouts in one memory have a byte in common, or that is too hard to tell."""
        has_common_span = max(self.offset, other.offset) < min(self.end, other.end)
        if not has_common_span or (self.dense and other.dense):
            return has_common_span
        try:
            return np.shares_memory(self._outline(), other._outline(), _OVERLAP_EFFORT)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _outline(self) -> NDArray:
        """Return an array that has its addresses, and no memory behind them."""
        place = {"data": (self.first + 4096, True), "shape": self.shape, "strides": self.strides}
        interface = {"version": 3, "typestr": f"|V{self.dtype.itemsize}", **place}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def box(self, row: int | None = None) -> Box | None:
        """Return the one of `boxes` that covers all the elements, if there is one."""
        if row is None and self.dense:
            return self.run
        if not self.is_ordered:
            return None
        width, outer, inner = self._runs(row)
        return None if outer else Box(self.offset, width, inner)

    def boxes(self, row: int | None = None) -> Iterator[Box]:
        """Cover the elements, in order, with as few boxes as possible.

        No axis may be reversed. For an image, ``row`` is the length of a row in bytes, which no
        run may cross.
        """
        if row is None and self.dense:
            yield self.run
            return
        width, outer, inner = self._runs(row)
        for steps in itertools.product(*[range(0, n * s, s) for n, s in outer]):
            yield Box(self.offset + sum(steps), width, inner)

    def _runs(self, row: int | None) -> tuple[int, _Axes, _Axes]:
        """Return the bytes of the longest run, the axes around a box, and those within one."""
        width = self.dtype.itemsize
        axes = [axis for axis in zip(self.shape, self.strides) if axis[0] > 1]  # noqa: B905
        while axes and axes[-1][1] == width and width != row:
            width *= axes.pop()[0]
        # A driver takes two axes only if the outer stride is a whole number of the inner ones.
        is_nested = len(axes) > 1 and not axes[-2][1] % axes[-1][1]
        split = max(len(axes) - (2 if is_nested else 1), 0)
        return width, tuple(axes[:split]), tuple(axes[split:])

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


def _for_each_axis(keys: tuple[object, ...], shape: Shape) -> tuple[object, ...]:
    """Put whole slices in the place of the first ellipsis, or else at the end."""
    before, after = keys, keys[:0]
    for position, key in enumerate(keys):
        if key is Ellipsis:
            before, after = keys[:position], keys[position + 1 :]
            break
    if (count := len(before) + len(after)) > len(shape):
        raise _BadIndexError(f"{count} indices are too many for shape {shape}")
    return before + _WHOLE * (len(shape) - count) + after


def _index(item: object, length: int) -> tuple[int, int | None, int]:
    """Return where ``item`` starts on an axis, how many it takes if it keeps that, and its step."""
    try:
        if type(item) is int:
            return range(length)[item], None, 1
        if isinstance(item, slice):
            chosen = range(length)[item]
            return chosen.start if chosen.start > 0 else 0, len(chosen), chosen.step
        if not isinstance(item, bool) and hasattr(item, "__index__"):
            return range(length)[operator.index(item)], None, 1
    except IndexError:
        raise _BadIndexError(f"index {item} is outside an axis of length {length}") from None
    except (TypeError, ValueError):
        if isinstance(item, slice) and index_or_none(item.step) == 0:
            raise InvalidArgumentError("a slice cannot have a step of 0") from None
    raise InvalidArgumentError(f"an index must be an integer or a slice, not {item!r}")
