"""The copies that a stream's items have of its input's arrays, as far as reads concern them."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence

import numpy as np

from .._core.types import NDArray


class InputCopy:
    """An item sees ``shown`` in the place of ``original``. ``writable`` is the same memory."""

    __slots__ = ("_source", "expected", "pass_on", "shown", "writable")
    pass_on: Callable[[InputCopy, NDArray], Awaitable[None]]  # It calls `write_through`.

    def __init__(self, source: object, shown: NDArray, writable: NDArray) -> None:
        self._source = source
        self.shown = shown
        self.writable = writable
        self.expected: NDArray | None = None  # If `shown` cannot be locked, it must stay like this.

    @property
    def original(self) -> NDArray:
        """No view is kept, since that would stop a bytearray from growing, or an mmap closing."""
        return np.asarray(self._source)

    def same_part(self, whole: NDArray, part: NDArray) -> NDArray:
        """Return the elements of ``whole`` that ``part`` has of `shown`. Those two lie alike."""
        offset = part.ctypes.data - self.shown.ctypes.data
        return np.ndarray(part.shape, part.dtype, whole.ravel("K"), offset, part.strides)

    def write_through(self, part: NDArray) -> None:
        """Give the original what was read into a part of the copy."""
        for target in (self.original, self.expected):
            if target is None:
                continue
            if part.nbytes == self.shown.nbytes:
                target[...] = self.shown
            elif (target.shape, target.strides) == (self.shown.shape, self.shown.strides):
                self.same_part(target, part)[...] = part
            else:
                marks = np.zeros_like(self.shown, f"V{self.shown.itemsize}")
                self.same_part(marks, part).view(f"V{part.itemsize}")[...] = b"\1" * part.itemsize
                np.copyto(target, self.shown, where=marks != np.zeros((), marks.dtype))


class InputCopies(dict[InputCopy, None]):
    """Those of the running items, of arrays that may be written."""

    @contextlib.contextmanager
    def listing(self, copies: Sequence[InputCopy]) -> Iterator[None]:
        self.update(dict.fromkeys(copies))
        try:
            yield
        finally:
            for copy in copies:
                self.pop(copy, None)

    def under(self, array: object) -> InputCopy | None:
        """Return the copy of which ``array`` is a part. An empty part has only its address."""
        if not isinstance(array, np.ndarray):
            return None
        if not array.size:
            address = array.ctypes.data
            return next(
                (c for c in self if 0 <= address - c.shown.ctypes.data <= c.shown.nbytes), None
            )
        return next((copy for copy in self if np.may_share_memory(array, copy.shown)), None)

    def unlocked(self, array: NDArray) -> NDArray:
        """Return a view that a read may fill, if ``array`` is of a copy, and else ``array``."""
        if (copy := self.under(array)) is None:
            return array
        return copy.same_part(copy.writable, array) if array.size else np.empty_like(array)

    async def pass_on(self, array: NDArray) -> None:
        """A read has filled ``array``, which may be of a copy."""
        if array.size and (copy := self.under(array)) is not None:
            await copy.pass_on(copy, array)
