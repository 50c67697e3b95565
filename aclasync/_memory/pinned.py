"""Host memory that users get: pinned arrays and recycled results.

NumPy owns all of it, and pinning only registers it with the driver. So an array that a user
keeps is ordinary memory once its context has closed, and can never dangle.
"""

from __future__ import annotations

import mmap
import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter, sleep

import numpy as np

from .._backend.host import physical_memory
from .._backend.protocol import Driver, Handle, host_bytes
from .._core.errors import OutOfMemoryError
from .._core.layout import Layout
from .._core.types import KIB, MIB, NDArray, format_bytes
from .._engine.dispatch import Dispatcher
from . import releases
from .releases import Releaser

RECYCLED_FROM = 256 * KIB  # smaller arrays cost less to allocate than to track
_REST = 0.001  # The loop has the gate for this many seconds between the pinning of two blocks.
# A pinned block stays this many times as long as others, since making it again takes several times
# as long as the transfer that it serves. Batches that come every few seconds then find theirs.
_PINNED_AGES = 10


def recycling_cap() -> int:
    return min(2048 * MIB, physical_memory() // 8)


class Lease:
    """The base of an array that is handed to a user. It dies with the array's last view."""

    __slots__ = ("__array_interface__", "__weakref__", "_memory", "_on_end", "block")

    def __init__(
        self, memory: NDArray, block: HostBlock | None, on_end: Callable[[], None]
    ) -> None:
        self._memory = memory
        self._on_end = on_end
        self.block = block
        self.__array_interface__ = memory.__array_interface__

    def __del__(self) -> None:
        self._on_end()


def lease_under(array: NDArray) -> Lease | None:
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base if type(base) is Lease else None


class HostBlock:
    """Whole pages, which may be pinned."""

    __slots__ = ("counted", "is_dedicated", "memory", "pin", "pool", "since")

    def __init__(self, pool: HostPool, nbytes: int) -> None:
        self.pool = pool
        self.memory = host_bytes(nbytes, whole_pages=True)
        self.pin: Handle | None = None
        self.counted = False  # towards the cap, which it does from its first reuse on
        self.is_dedicated = False  # It is one tensor's copy, and is never recycled.
        self.since = 0.0


class HostPool:
    """Recycles the memory of results that users have dropped.

    A fresh array costs more in page faults than the transfer that fills it. A block is pinned
    when it is first reused, so users who keep their results never pay for pinning.
    """

    def __init__(self, dispatcher: Dispatcher, releaser: Releaser, driver: Driver | None) -> None:
        self.recycled = 0
        self._pins: dict[HostBlock, None] = {}
        self._ever_pinned = 0  # Only the holder of the gate adds to this,
        self._unpinned = 0  # and only the loop to this.
        self._dispatcher = dispatcher
        self._releaser = releaser
        self._driver = driver  # None where pinning gains nothing
        self._cap = recycling_cap()
        self._counted = 0
        self._free: dict[int, dict[HostBlock, None]] = {}
        self._returned: deque[HostBlock] = deque()
        self._closed = False
        self._pinning = threading.Lock()
        self._rests_until = 0.0

    @property
    def pinned(self) -> int:
        return self._ever_pinned - self._unpinned

    def empty(self, layout: Layout) -> NDArray:
        """Return an array for a result."""
        if layout.nbytes < RECYCLED_FROM:
            return np.empty(layout.shape, layout.dtype)
        return self.lease(self.take(layout.nbytes), layout)

    def dedicated(self, nbytes: int) -> NDArray:
        """Return bytes that will be moved again and again, and so are pinned if they are many."""
        if nbytes < RECYCLED_FROM:
            return np.empty(nbytes, np.uint8)
        (block := HostBlock(self, nbytes)).is_dedicated = True
        return self.lease(block, Layout((nbytes,), np.dtype(np.uint8)))

    def take(self, nbytes: int) -> HostBlock:
        self.collect()
        step = max(1 << nbytes.bit_length() >> 4, mmap.PAGESIZE)  # sizes at most 1/8 apart
        nbytes = max(-(-nbytes // step), 1) * step
        if alike := self._free.get(nbytes):
            block = alike.popitem()[0]
            self.recycled -= nbytes
            return block
        return HostBlock(self, nbytes)

    def lease(self, block: HostBlock, layout: Layout) -> NDArray:
        def on_end() -> None:  # It is called in any thread, at any moment.
            if not self._closed:
                self._returned.append(block)
                if self not in self._releaser.caches:  # Or else the next trim will collect it.
                    self._dispatcher.inbox.post(self.collect)

        memory = np.asarray(Lease(block.memory, block, on_end))
        return np.ndarray(layout.shape, layout.dtype, memory)

    def block_under(self, array: NDArray) -> HostBlock | None:
        block = None if (lease := lease_under(array)) is None else lease.block
        return block if block is not None and block.pool is self else None

    def is_pinned(self, array: NDArray) -> bool:
        block = None if array.base is None else self.block_under(array)
        return block is not None and block.pin is not None

    def is_reused(self, array: NDArray) -> bool:
        """Whether its memory has served before, and so is worth pinning."""
        block = self.block_under(array)
        return block is not None and (block.counted or block.is_dedicated)

    def check_pinnable(self, nbytes: int) -> None:
        if self.pinned + nbytes > (most := physical_memory() // 2):
            raise OutOfMemoryError(
                f"cannot pin {format_bytes(nbytes)}: a context pins at most half of the host's "
                f"memory, {format_bytes(most)}, and has pinned {format_bytes(self.pinned)}"
            )

    def pin(self, array: NDArray) -> None:
        """On a worker, pin the block under ``array``, which keeps it from being reused."""
        block = self.block_under(array)
        if self._driver is None or block is None or block.pin is not None:
            return
        # A stream that starts pins many blocks, which together would keep launches out for long.
        with self._pinning:
            sleep(max(self._rests_until - perf_counter(), 0))
            with self._dispatcher.inbox.exclusive():
                if block.pin is None:
                    block.pin = self._pin(block.memory)
                    self._pins[block] = None
            self._rests_until = perf_counter() + _REST

    def pin_bytes(self, memory: NDArray) -> Handle:
        """On a worker, pin memory that is not the pool's."""
        with self._dispatcher.inbox.exclusive():
            return self._pin(memory)

    def _pin(self, memory: NDArray) -> Handle:
        """The gate is held, so calls that come together cannot pass the cap together."""
        assert self._driver is not None
        self.check_pinnable(memory.nbytes)
        handle = self._driver.pin(memory)
        self._ever_pinned += memory.nbytes
        return handle

    def unpin(self, handle: Handle, nbytes: int) -> None:
        self._unpinned += nbytes
        self._releaser.discard(handle, foreign_bytes=nbytes)

    def collect(self) -> None:
        while self._returned and not self._closed:
            block = self._returned.popleft()
            nbytes = block.memory.nbytes
            if not (block.counted or block.is_dedicated) and self._counted + nbytes <= self._cap:
                block.counted = True
                self._counted += nbytes
            if self._dispatcher.order.loss is not None:
                self._dispatcher.keep_alive.append(block)
            elif block.counted:
                block.since = perf_counter()
                self._free.setdefault(nbytes, {})[block] = None
                self.recycled += nbytes
                self._releaser.trim_later(self)
            else:
                self._drop(block)

    def _drop(self, block: HostBlock) -> None:
        if block.pin is not None:
            del self._pins[block]
            self.unpin(block.pin, block.memory.nbytes)

    def trim(self, cutoff: float) -> bool:
        self.collect()
        stale, pinned_cutoff = [], perf_counter() - _PINNED_AGES * releases.IDLE_AGE
        for nbytes, alike in tuple(self._free.items()):
            for block in [b for b in alike if b.since <= (pinned_cutoff if b.pin else cutoff)]:
                del alike[block]
                self.recycled -= nbytes
                self._counted -= nbytes
                self._drop(block)
                stale.append(block)
            if not alike:
                del self._free[nbytes]
        if stale:
            self._dispatcher.workers.run(stale.clear)  # Unmapping takes long.
        return self.recycled > 0

    def close(self) -> None:
        self._closed = True
        self.recycled = 0

    def drop_memory(self) -> None:
        """On a worker, once the back end has closed and so unpinned everything."""
        self._free.clear()
        self._pins.clear()
        self._unpinned = self._ever_pinned
        self._returned.clear()
