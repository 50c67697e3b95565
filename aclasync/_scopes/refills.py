"""Keeps a stream's input from refilling a buffer that an item still uses.

Nothing is copied, so what an item writes reaches the caller. Instead the input is not advanced
while the buffer that it would fill next is in use. That is either of the first two until one
comes round again, and from then on the buffer of as many items ago as that took.
"""

from __future__ import annotations

import array as typed_arrays
import ctypes
import itertools
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TypeAlias

import numpy as np

from .._core.lifetime import ScopeState
from .._core.types import NDArray
from .._memory.pinned import Lease
from .._memory.reach import has_shared_base, other_references, under
from .._resources.array import Array, view_of

# Iterating over these runs none of the user's code.
_INERT = (list, tuple, range, np.ndarray, itertools.repeat)
_BUFFERS = (np.ndarray, np.void, bytearray, memoryview, typed_arrays.array, ctypes.Array)
_NESTING = 3  # how deep in an item buffers are looked for
_SAMPLE = 1024  # elements that tell a buffer that was refilled from one that only came again
_ALONE = 2  # This many items run alone, since a first frame often has a buffer of its own.
_LONGEST_RING = 64  # Buffers that come round later than this are not looked for.
_OVERLAP_EFFORT = 1000  # It bounds NumPy's search for a shared byte.


def is_inert(items: object) -> bool:
    return type(items) in _INERT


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


def _shared_buffers(
    box: list[object], is_shared: bool, nesting: int = _NESTING
) -> Iterator[object]:
    """Yield the buffers in the last member of ``box`` that something else may reach too."""
    is_shared = is_shared or other_references(box) > (nesting < _NESTING)
    if isinstance(box[-1], Array):
        yield from box[-1:] if not view_of(box[-1]).readonly else ()
    elif isinstance(box[-1], _BUFFERS):
        if is_shared or has_shared_base(box[-1]):
            yield box[-1]
    elif nesting:
        inner = members(box[-1])
        while inner:
            if not isinstance(inner[-1], (int, float, str)):
                yield from _shared_buffers(inner, is_shared, nesting - 1)
            inner.pop()


class _HostBuffer:
    """Host memory of one item that its input may fill again."""

    __slots__ = ("_array", "_outline", "_owner", "_sample", "_step")

    def __init__(self, array: NDArray, owner: object) -> None:
        self._array: NDArray | None = array
        # This shows where the memory lies without keeping it alive, so it must never be read.
        self._outline = np.asarray(SimpleNamespace(__array_interface__=array.__array_interface__))
        # Once its owner has gone, the same address is new memory. For a wrapper of another
        # library's memory, that cannot be known.
        self._owner: Callable[[], object] = (lambda: True) if owner is None else weakref.ref(owner)
        self.remember(array.size // _SAMPLE | 1)

    def remember(self, step: int = 1) -> None:
        self._step = step
        self._sample = b"" if self._array is None else self._array.flat[::step].tobytes()

    def has_changed(self) -> bool:
        return self._array is not None and self._array.flat[:: self._step].tobytes() != self._sample

    def overlaps(self, other: Buffer) -> bool:
        if not isinstance(other, _HostBuffer) or self._owner() is None:
            return False
        try:
            # NumPy documents any effort, though its types allow only two.
            return np.shares_memory(self._outline, other._outline, _OVERLAP_EFFORT)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def let_go(self) -> None:
        self._array, self._sample = None, b""


class _DeviceBuffer:
    """The same for a tensor, whose contents cannot be looked at."""

    __slots__ = ("_end", "_offset", "_serial", "owner")

    def __init__(self, array: Array) -> None:
        view = view_of(array)
        self.owner = view.life.owner
        self._serial, self._offset, self._end = (
            view.storage.serial,
            view.layout.offset,
            view.layout.end,
        )

    def remember(self) -> None:
        pass

    def has_changed(self) -> bool:
        return False

    def overlaps(self, other: Buffer) -> bool:
        if not isinstance(other, _DeviceBuffer) or other._serial != self._serial:
            return False
        return other._offset < self._end and self._offset < other._end

    def let_go(self) -> None:
        pass


Buffer: TypeAlias = _HostBuffer | _DeviceBuffer


def _root_of(value: object) -> object:
    while under(value) is not None:
        value = under(value)
    return value


def _is_frozen(value: object) -> bool:
    root = _root_of(value)
    if isinstance(root, bytes) or (isinstance(root, np.ndarray) and not root.flags.writeable):
        return True
    return isinstance(value, np.memmap) and value.mode == "r"


def _buffer_of(value: object) -> Buffer | None:
    """Return the memory of ``value``, unless nobody can write it."""
    if isinstance(value, Array):
        return _DeviceBuffer(value)
    root, array = _root_of(value), np.asarray(value)
    if _is_frozen(value) or not array.size:
        return None
    return _HostBuffer(array, root if isinstance(root, (np.ndarray, Lease, mmap.mmap)) else None)


def is_private(box: list[object]) -> bool:
    """Whether nothing else can change the item of which ``box`` is the only holder."""
    return all(map(_is_frozen, _shared_buffers(box, False)))


def _buffers_in(box: list[object], *, is_shared: bool) -> list[Buffer]:
    return [buffer for buffer in map(_buffer_of, _shared_buffers(box, is_shared)) if buffer]


class Use:
    """The buffers of one item, which are in use until `end`."""

    __slots__ = ("blocks", "buffers", "is_on_show", "was_overwritten")

    def __init__(self, buffers: list[Buffer]) -> None:
        self.buffers = buffers
        self.blocks = True  # The input must wait before it refills them.
        self.is_on_show = False  # The item has ended, and its result is a view of them.
        self.was_overwritten = False

    def shows_in(self, result: object) -> bool:
        """Whether the item's result is, or holds, a view of one of them."""
        views = _buffers_in([result], is_shared=True)
        return any(buffer.overlaps(view) for view in views for buffer in self.buffers)

    def stop_blocking(self) -> None:
        """Let the input go on, and be ready to notice any change that it makes."""
        self.blocks = False
        for buffer in self.buffers:
            buffer.remember()

    def end(self) -> None:
        self.blocks = False
        for buffer in self.buffers:
            buffer.let_go()


class Refills:
    """What one stream has learnt of how its input reuses buffers."""

    def __init__(self, items: object, depth: int, scope: ScopeState) -> None:
        self._is_inert = is_inert(items)
        self._scope = scope
        self._recent: deque[Use] = deque(maxlen=min(depth, _LONGEST_RING) + 1)
        self._first: list[Use] = []
        self._period = _LONGEST_RING + 2  # After this many items, a buffer comes again.

    def blocker(self) -> Use | None:
        """Return a use that must end before the input may be advanced."""
        if not self._recent:
            return None
        due = [self._recent[-self._period]] if len(self._recent) >= self._period else []
        return next((use for use in (*self._first, *due) if use.blocks), None)

    def note(self, box: list[object]) -> Use | None:
        """Look at the item that the input has just given, of which ``box`` is the only holder."""
        if self._is_inert or not (buffers := _buffers_in(box, is_shared=False)):
            return None
        for distance, earlier in enumerate(reversed(self._recent), 1):
            for buffer in earlier.buffers:
                if any(map(buffer.overlaps, buffers)):
                    self._period = min(self._period, distance)
                    earlier.was_overwritten |= buffer.has_changed()
        # A tensor of a scope that the input has open may close whenever that is advanced.
        owners = {buffer.owner for buffer in buffers if isinstance(buffer, _DeviceBuffer)}
        if not owners.issubset(self._scope.lineage()):
            self._period = 1
        self._recent.append(use := Use(buffers))
        self._first += [use] * (len(self._first) < _ALONE)
        return use
