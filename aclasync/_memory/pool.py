"""Device memory: the limit, the pool of unused blocks, and their way back to the driver.

Giving anything back to a GPU driver waits for the running kernels, and stops all launches
meanwhile. So blocks are kept for reuse, and go back when the device is idle, when they have
been unused for long, or when an allocation needs the room.
"""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

from .._backend.protocol import Backend, Memory
from .._core.budget import Account
from .._core.command import Command
from .._core.errors import AclError, DeviceLostError
from .._core.types import MIB
from .._engine.dispatch import Dispatcher
from .._engine.lanes import ThreadLimit

_log = logging.getLogger("aclasync")

IDLE_AGE = 1.0  # seconds for which unused memory is kept if the device is idle
BUSY_AGE = 5.0  # and if it is not
_MAX_BLOCKS = 4096  # in the pool, and also among the handles that wait to be released
_MAX_TRASH = 256 * MIB  # that may wait for a good moment


class Block:
    """One allocation. Blocks with the same ``key`` can stand in for each other."""

    __slots__ = ("account", "key", "leases", "memory", "nbytes", "since")

    def __init__(self, key: Hashable, nbytes: int, memory: Memory | None = None) -> None:
        self.key = key
        self.nbytes = nbytes
        self.memory: Any = memory
        self.account: Account | None = None
        self.leases: set[object] = set()  # the users' arrays that show its bytes
        self.since = 0.0


class Pool:
    """The device memory of one context."""

    def __init__(
        self, dispatcher: Dispatcher, backend: Backend, root: Account, driver_threads: ThreadLimit
    ):
        self.root = root
        self.in_use = 0
        self.pooled = 0
        self.releasing = 0
        self.peak = 0
        self.on_change: Callable[[Account], None] = lambda account: None
        # Trims another cache to what was used since a given time; says whether any is left.
        self.also_trim: Callable[[float], bool] = lambda cutoff: False
        self._dispatcher = dispatcher
        self._backend = backend
        self._driver_threads = driver_threads
        self._cap = min(device.memory for device in backend.devices) // 4
        self._free: dict[Hashable, dict[Block, None]] = {}
        self._by_age: OrderedDict[Block, None] = OrderedDict()
        self._trash: list[Any] = []
        self._trash_bytes = 0
        self._trash_since = 0.0
        self.will_trim = False
        self._closed = False

    def take(self, sizes: Sequence[int], account: Account, key: Hashable) -> list[Block] | None:
        """Return a block for each size, or ``None`` if there is no room for them all now.

        They are buffers, unless there is a ``key``. Then a new block has no memory yet.
        """
        if account.room() < sum(sizes):
            return None
        blocks = [self._reuse(key or nbytes) or Block(key or nbytes, nbytes) for nbytes in sizes]
        if (excess := self.total + sum(sizes) - self.root.reserved) > 0:
            self._evict(excess - self.releasing - self._trash_bytes)
            self._empty_trash()
            self._put_back(blocks)
            return None
        try:
            for block in blocks:
                if block.memory is None and key is None:
                    block.memory = self._backend.create_buffer(block.nbytes)
        except BaseException:
            self._put_back(blocks)
            raise
        for block in blocks:
            block.account = account
            account.charge(block.nbytes)
            self.in_use += block.nbytes
        self.peak = max(self.peak, self.total)
        self._sample()
        return blocks

    def _reuse(self, key: Hashable) -> Block | None:
        if not (alike := self._free.get(key)):
            return None
        self._unpool(block := next(reversed(alike)))
        return block

    def _put_back(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            if block.memory is not None:
                block.since = perf_counter()
                self._free.setdefault(block.key, {})[block] = self._by_age[block] = None
                self.pooled += block.nbytes
                self.trim_later()

    def give(self, block: Block) -> None:
        """Take a block back. No command may be using it."""
        assert block.account is not None
        account, block.account = block.account, None
        account.charge(-block.nbytes)
        self.in_use -= block.nbytes
        if block.memory is None or self._closed:
            pass
        elif block.leases:  # users can still see its bytes, so no other tensor may have them
            self.discard(block.memory, block.nbytes)
        else:
            self._put_back([block])
            if len(self._by_age) > _MAX_BLOCKS or self.pooled > self._cap:
                self._evict(max(self.pooled - self._cap, 1))
        self._sample()
        self.on_change(account)

    def give_way(self) -> bool:
        """Give all unused memory back to the driver; say whether any is on its way."""
        self._evict(self.pooled)
        self._empty_trash()
        return self.releasing > 0

    @property
    def total(self) -> int:
        return self.in_use + self.pooled + self._trash_bytes + self.releasing

    def discard(self, handle: Any, nbytes: int = 0) -> None:
        """Have any driver object released at a good moment."""
        if self._closed:
            return
        if not self._trash:
            self._trash_since = perf_counter()
        self._trash.append(handle)
        self._trash_bytes += nbytes
        if len(self._trash) > _MAX_BLOCKS or self._trash_bytes > _MAX_TRASH:
            self._empty_trash()
        else:
            self.trim_later()

    def _unpool(self, block: Block) -> None:
        alike = self._free[block.key]
        del alike[block], self._by_age[block]
        if not alike:
            del self._free[block.key]
        self.pooled -= block.nbytes

    def _evict(self, nbytes: int, cutoff: float = 0.0) -> None:
        """Discard the oldest blocks: ``nbytes`` of them, and all that are older than ``cutoff``."""
        victims = []
        for block in self._by_age:
            if nbytes <= 0 and block.since > cutoff:
                break
            victims.append(block)
            nbytes -= block.nbytes
        for block in victims:
            self._unpool(block)
            self.discard(block.memory, block.nbytes)

    def _empty_trash(self) -> None:
        if not self._trash or self._dispatcher.loss is not None:
            return
        handles, nbytes = self._trash, self._trash_bytes
        self._trash, self._trash_bytes = [], 0
        self.releasing += nbytes

        def release() -> None:
            with self._dispatcher.exclusive():
                for handle in handles:
                    try:
                        self._backend.release(handle)
                    except DeviceLostError as error:
                        self._dispatcher.post(partial(self._dispatcher.lose, error))
                    except AclError as error:
                        _log.warning("the driver did not take an object back: %s", error)

        def released(command: Command) -> None:
            self.releasing -= nbytes
            self._sample()
            self.on_change(self.root)

        errand = Command("release memory", release, self._driver_threads)
        errand.on_end = released
        self._dispatcher.place(errand)

    def trim_later(self) -> None:
        if not self.will_trim and not self._closed:
            self.will_trim = True
            self._dispatcher.watcher.call_later(IDLE_AGE, self._ring)

    def _ring(self) -> None:
        self._dispatcher.post(self._trim)

    def _trim(self) -> None:
        self.will_trim = False
        if self._closed or self._dispatcher.loss is not None:
            return
        idle = not self._dispatcher.active
        cutoff = perf_counter() - (IDLE_AGE if idle else BUSY_AGE)
        before = len(self._trash)
        self._evict(0, cutoff)
        more = self.also_trim(cutoff)
        if idle or len(self._trash) > before or self._trash_since <= cutoff:
            self._empty_trash()
        if more or self._by_age or self._trash:
            self.trim_later()

    def close(self) -> None:
        """Forget everything: the back end releases it as it closes."""
        self._closed = True
        self._dispatcher.watcher.cancel(self._ring)
        self._free.clear()
        self._by_age.clear()
        self._trash.clear()
        self.pooled = self._trash_bytes = 0
        self._sample()

    def _sample(self) -> None:
        if self._dispatcher.trace is not None:
            self._dispatcher.trace.memory(self.in_use, self.total - self.in_use)
