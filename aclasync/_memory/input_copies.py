"""The copies that a stream's items have of its input's arrays, as far as reads concern them."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence

import numpy as np

from .._core.types import NDArray


class InputCopy:
    """An item sees ``shown`` in the place of ``original``. ``writable`` is the same memory."""

    __slots__ = ("expected", "original", "pass_on", "shown", "writable")
    pass_on: Callable[[InputCopy, NDArray], Awaitable[None]]  # It calls `write_through`.

    def __init__(self, original: NDArray, shown: NDArray, writable: NDArray) -> None:
        self.original = original
        self.shown = shown
        self.writable = writable
        self.expected: NDArray | None = None  # If `shown` cannot be locked, it must stay like this.

    def same_part(self, whole: NDArray, part: NDArray) -> NDArray:
        """Return the elements of ``whole`` that ``part`` has of `shown`. Those two lie alike."""
        offset = part.ctypes.data - self.shown.ctypes.data
        return np.ndarray(part.shape, part.dtype, whole.ravel("K"), offset, part.strides)

    def write_through(self, part: NDArray) -> None:
        """Give the original what was read into a part of the copy."""
        where: NDArray | bool = True
        if part.nbytes < self.shown.nbytes:
            marks = np.zeros_like(self.shown, f"V{self.shown.itemsize}")
            self.same_part(marks, part).view(f"V{part.itemsize}")[...] = b"\1" * part.itemsize
            where = marks != np.zeros((), marks.dtype)
        for target in (self.original, self.expected):
            if target is not None:
                np.copyto(target, self.shown, where=where)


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
        if not isinstance(array, np.ndarray):
            return None
        return next((copy for copy in self if np.may_share_memory(array, copy.shown)), None)

    def unlocked(self, array: NDArray) -> NDArray:
        """Return a view that a read may fill, if ``array`` is of a copy, and else ``array``."""
        copy = self.under(array)
        return array if copy is None else copy.same_part(copy.writable, array)

    async def pass_on(self, array: NDArray) -> None:
        """A read has filled ``array``, which may be of a copy."""
        if (copy := self.under(array)) is not None:
            await copy.pass_on(copy, array)
