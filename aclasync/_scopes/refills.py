"""Keeps a stream's input from refilling a buffer that an item still uses. Pure logic.

Nothing is copied, so what an item writes reaches the caller. Instead the input is not advanced
while the buffer that it would fill next is in use. That is the first buffer until one comes round
again, and from then on the buffer of as many items ago as that took.
"""

from __future__ import annotations

import array as typed_arrays
import ctypes
import itertools
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from .._core.types import NDArray
from .._memory.pinned import Lease
from .._resources.array import Array, view_of

# Iterating over these runs none of the user's code.
_INERT = (list, tuple, range, np.ndarray, itertools.repeat)
_BUFFERS = (np.ndarray, np.void, bytearray, memoryview, typed_arrays.array, ctypes.Array)
_NESTING = 3  # how deep in an item buffers are looked for
_SAMPLE = 1024  # elements that tell a buffer that was refilled from one that only came again


def members(value: object) -> list[object]:
    """Return what a container, or an object with attributes, holds."""
    if isinstance(value, (tuple, list, set, frozenset, deque)):
        return list(value)
    if isinstance(value, dict):
        return list(value.values())
    if callable(value) or type(value).__module__.partition(".")[0] in ("builtins", "aclasync"):
        return []
    state = object.__getstate__(value)  # its attributes, its slots, or a pair of both
    parts = state if isinstance(state, tuple) else (state,)
    return [member for part in parts if isinstance(part, dict) for member in part.values()]


def _references(box: list[object]) -> int:
    return sys.getrefcount(box[-1])


_ONLY_THE_BOX = _references([object()])


def _shared_buffers(
    box: list[object], is_shared: bool, nesting: int = _NESTING
) -> Iterator[object]:
    """Yield the buffers in the last member of ``box`` that something else may reach too."""
    is_shared = is_shared or _references(box) > _ONLY_THE_BOX + (nesting < _NESTING)
    if isinstance(box[-1], Array):
        yield from box[-1:] if not view_of(box[-1]).readonly else ()
    elif isinstance(box[-1], _BUFFERS):
        if is_shared or _has_shared_base(box[-1]):
            yield box[-1]
    elif nesting:
        is_container = isinstance(box[-1], (tuple, list, dict))
        inner = members(box[-1])
        while inner:
            if not isinstance(inner[-1], (int, float, str)):
                yield from _shared_buffers(inner, is_shared, nesting - 1 if is_container else 0)
            inner.pop()


def _under(value: object) -> object:
    return value.obj if isinstance(value, memoryview) else getattr(value, "base", None)


def _has_shared_base(value: object) -> bool:
    box = [value]
    while _under(box[-1]) is not None:
        box = [_under(box[-1])]
        if _references(box) > _ONLY_THE_BOX + 1:
            return True
    return not isinstance(box[-1], (np.ndarray, np.void, bytearray, Lease))


class Buffer:
    """Memory of one item that its input may fill again."""

    __slots__ = ("_array", "_owner", "_sample", "place")

    def __init__(self, place: object, owner: object, array: NDArray | None) -> None:
        self.place = place
        # Once its owner has gone, the same address is new memory. For a wrapper of another
        # library's memory, that cannot be known.
        self._owner: Callable[[], object] = (lambda: True) if owner is None else weakref.ref(owner)
        self._array = array
        self._sample = self._take_sample()

    @classmethod
    def of(cls, value: object) -> Buffer | None:
        if isinstance(value, Array):
            return cls((view_of(value).storage.serial, view_of(value).layout.offset), None, None)
        root = value
        while _under(root) is not None:
            root = _under(root)
        array = np.asarray(value)
        is_mapped = isinstance(root, mmap.mmap)
        is_constant = isinstance(root, bytes) or (
            isinstance(root, np.ndarray) and not root.flags.writeable
        )
        if is_constant or not array.size or (isinstance(value, np.memmap) and value.mode == "r"):
            return None
        owner = root if is_mapped or isinstance(root, (np.ndarray, Lease)) else None
        return cls(array.__array_interface__["data"][0], owner, array)

    def _take_sample(self) -> bytes:
        if self._array is None:
            return b""
        return bytes(self._array.flat[:: self._array.size // _SAMPLE | 1].tobytes())

    def is_among(self, places: set[object]) -> bool:
        return self.place in places and self._owner() is not None

    def has_changed(self) -> bool:
        return self._array is not None and self._take_sample() != self._sample

    def is_part_of(self, value: object) -> bool:
        if isinstance(value, Array):
            return isinstance(self.place, tuple) and self.place[0] == view_of(value).storage.serial
        return self._array is not None and np.may_share_memory(self._array, np.asarray(value))

    def let_go(self) -> None:
        self._array = None


class Use:
    """The buffers of one item, which are in use until `end`."""

    __slots__ = ("buffers", "has_ended", "was_overwritten")

    def __init__(self, buffers: list[Buffer]) -> None:
        self.buffers = buffers
        self.has_ended = False
        self.was_overwritten = False

    def shows_in(self, result: object) -> bool:
        """Whether the item's result is, or holds, a view of one of them."""
        views = _shared_buffers([result], True)
        return any(buffer.is_part_of(view) for view in views for buffer in self.buffers)

    def end(self) -> None:
        self.has_ended = True
        for buffer in self.buffers:
            buffer.let_go()


class Refills:
    """What one stream has learnt of how its input reuses buffers."""

    def __init__(self, items: object, depth: int) -> None:
        self._is_inert = type(items) in _INERT
        self._recent: deque[Use] = deque(maxlen=depth + 1)
        self._first: Use | None = None
        self._period = depth + 1  # after how many items a buffer comes again

    def may_advance(self) -> bool:
        if self._first is not None and not self._first.has_ended:
            return False
        return len(self._recent) < self._period or self._recent[-self._period].has_ended

    def note(self, box: list[object]) -> Use | None:
        """Look at the item that the input has just given, of which ``box`` is the only holder."""
        if self._is_inert:
            return None
        buffers = [buffer for buffer in map(Buffer.of, _shared_buffers(box, False)) if buffer]
        if not buffers:
            return None
        places = {buffer.place for buffer in buffers}
        for distance, earlier in enumerate(reversed(self._recent), 1):
            for buffer in earlier.buffers:
                if buffer.is_among(places):
                    self._period = min(self._period, distance)
                    earlier.was_overwritten |= buffer.has_changed()
        self._recent.append(use := Use(buffers))
        self._first = self._first or use
        return use
