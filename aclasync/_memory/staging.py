"""The blocks through which ordinary arrays reach a driver. For a GPU they are pinned."""

from __future__ import annotations

import threading
from collections import deque
from queue import Empty, SimpleQueue
from time import sleep

import numpy as np

from .._backend.protocol import Driver, Handle, HostBytes, host_bytes
from .._backend.system import usable_cores
from .._core.command import Point
from .._core.layout import Layout
from .._core.states import DONE
from .._core.types import KIB, MIB, NDArray
from .._engine.dispatch import MARK_EVERY, Dispatcher

PIECE = 8 * MIB  # A thread stages at most this much at a time. Each piece costs about 0.1 ms.
INLINE = MIB  # The loop copies at most this much itself, in about 0.1 ms.
THREADS = min(usable_cores(), 12)
# With nothing to overlap, or on a CPU device, the loop copies up to this much. Waking threads would
# take longer.
INLINE_ALONE = 4 * MIB
_INLINE_SLOTS = ((64 * KIB, 64), (INLINE, 16), (INLINE_ALONE, 3))  # These are sizes and counts.
_HAND_OVER = 200e-6  # In this many seconds a thread that waits for a slot has taken it.
_UNPREPARED: NDArray = np.empty(0, np.uint8)
_NEVER_USED = Point()
_NEVER_USED.state = DONE


class SmallBlock(HostBytes):
    """A block that the loop fills or empties. It goes back at once, with the point of its use."""

    __slots__ = ("haste", "home", "layout", "point", "view")

    def __init__(self, array: NDArray, home: deque[SmallBlock], count: int) -> None:
        super().__init__(array)
        self.home = home
        self.point = _NEVER_USED
        # Its use brings a lane's next mark this much nearer, so that a quarter come back with each.
        self.haste = 4 * MARK_EVERY // count - 1
        self.layout: Layout | None = None
        self.view = array  # It has the shape and the dtype of that layout.


class Slot:
    """One thread's staging block, with its own driver queue on each device."""

    __slots__ = ("memory", "moved", "queues")

    def __init__(self) -> None:
        self.memory = _UNPREPARED
        self.moved = 0  # bytes
        self.queues: dict[int, Handle] = {}


class Staging:
    """A context's fixed set of staging blocks. Holding a slot is also the right to a thread."""

    def __init__(self, dispatcher: Dispatcher, driver: Driver | None) -> None:
        self.pinned = 0
        self.moved_on_loop = 0  # bytes
        self._dispatcher = dispatcher
        self._driver = driver  # None where pinning gains nothing
        self._small: list[tuple[int, deque[SmallBlock]]] = [(n, deque()) for n, _ in _INLINE_SLOTS]
        # For each power of two, this has the blocks that serve so many bytes, the smallest first.
        self._homes = [
            [
                home
                for size, home in self._small
                if 1 << bits <= size and (size > INLINE) == (1 << bits > INLINE)
            ]
            for bits in range(64)
        ]
        self._slots = [Slot() for _ in range(THREADS)]
        self._idle: list[Slot] = []  # The last to come back goes first, since it is in the cache.
        self._tickets: SimpleQueue[None] = SimpleQueue()  # There is one for each idle slot.
        self._wanted: list[int] = []  # Transfers of these priorities wait for a slot.
        self._lock = threading.Lock()
        for slot in self._slots:
            self.give(slot)

    @property
    def moved(self) -> int:
        """How many bytes have gone through the blocks."""
        return self.moved_on_loop + sum([slot.moved for slot in self._slots])

    def prepare(self) -> None:
        """On a worker, allocate and pin the blocks unless that is done."""
        with self._lock:
            if self._slots[0].memory is not _UNPREPARED:
                return
            sizes = [PIECE] * THREADS + [size for size, n in _INLINE_SLOTS for _ in range(n)]
            arena = host_bytes(sum(sizes), whole_pages=True)
            if self._driver is not None:
                with self._dispatcher.inbox.exclusive():
                    self._driver.pin(arena)
                self.pinned = arena.nbytes
            blocks = np.split(arena, np.cumsum(sizes[:-1]))
            for slot, block in zip(self._slots, blocks, strict=False):
                slot.memory = block
            small = iter(blocks[THREADS:])
            for (_, home), (_, count) in zip(self._small, _INLINE_SLOTS, strict=True):
                home.extend([SmallBlock(next(small), home, count) for _ in range(count)])

    def take_small(self, layout: Layout) -> SmallBlock | None:
        """Return a block whose last use has ended, with a `view` of that layout."""
        for home in self._homes[(layout.nbytes - 1).bit_length()] if layout.nbytes else ():
            for block in home:
                if block.point.state >= DONE:
                    home.remove(block)
                    if block.layout is not layout:
                        block.view = np.ndarray(layout.shape, layout.dtype, block.array)
                        block.layout = layout
                    self.moved_on_loop += layout.nbytes
                    return block
        return None

    def take_slot(self) -> Slot | None:
        try:
            self._tickets.get_nowait()
        except Empty:
            return None
        return self._idle.pop()

    def wait_for_slot(self, priority: int) -> Slot:
        """Less urgent transfers give theirs up after their next piece."""
        self._wanted.append(priority)
        try:
            while True:
                self._tickets.get()
                if not self.is_wanted_above(priority):
                    return self._idle.pop()
                self._tickets.put(None)
                sleep(_HAND_OVER)
        finally:
            self._wanted.remove(priority)

    def is_wanted_above(self, priority: int) -> bool:
        return max(self._wanted, default=priority) > priority

    def give(self, slot: Slot) -> None:
        self._idle.append(slot)
        self._tickets.put(None)

    def close(self) -> None:
        self.pinned = 0
        for slot in self._slots:
            slot.memory = _UNPREPARED
        for _, home in self._small:
            home.clear()
