"""The way of unused objects back to the driver.

Giving anything back to a GPU driver waits for the running kernels, and stops all launches
meanwhile. So objects go back in batches: when the device is idle, when they have waited for long,
or when an allocation needs the room.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Protocol

from .._backend.protocol import Backend, Handle
from .._core.command import Command
from .._core.errors import AclError, DeviceLostError
from .._core.types import MIB
from .._engine.dispatch import Dispatcher
from .._engine.steps import ThreadLimit, ThreadStep

_log = logging.getLogger("aclasync")

IDLE_AGE = 1.0  # Unused memory is kept for this many seconds if the device is idle,
BUSY_AGE = 5.0  # and for this many if it is not.
_MAX_HANDLES = 4096  # No more than these may wait for a good moment,
_MAX_BYTES = 256 * MIB  # with no more than this much memory.


class Cache(Protocol):
    """Keeps unused memory for reuse."""

    def trim(self, cutoff: float) -> bool:
        """Drop what has been unused since ``cutoff``, and say whether any is left."""


class Releaser:
    """Collects what one back end made and nobody needs, and trims the caches now and then."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        backend: Backend,
        threads: ThreadLimit,
        on_released: Callable[[], None],
    ) -> None:
        self.waiting = 0  # bytes that wait for a good moment
        self.releasing = 0  # bytes that a thread is giving back
        self.latest: Command | None = None  # It gives back the last batch.
        self.caches: dict[Cache, None] = {}  # The next trim looks at these.
        self.is_closed = False
        self._dispatcher = dispatcher
        self._backend = backend
        self._threads = threads
        self._on_released = on_released
        self._handles: list[Handle] = []
        self._foreign_bytes = 0  # Those objects also keep this much that no pool counts.
        self._since = 0.0
        self._will_trim = False

    def discard(self, handle: Handle, nbytes: int = 0, *, foreign_bytes: int = 0) -> None:
        """Have any driver object released at a good moment.

        ``nbytes`` count towards the memory limit until then. ``foreign_bytes`` do not: they are
        imported or pinned memory that the object keeps alive.
        """
        if self.is_closed:
            return
        if not self._handles:
            self._since = perf_counter()
        self._handles.append(handle)
        self.waiting += nbytes
        self._foreign_bytes += foreign_bytes
        if len(self._handles) > _MAX_HANDLES or self.waiting + self._foreign_bytes > _MAX_BYTES:
            self.release_now()
        else:
            self._set_timer()

    def pending(self) -> list[Command]:
        return [c for c in self._dispatcher.order.internal if isinstance(c.step, _Release)]

    def release_now(self) -> None:
        if self._handles and self._dispatcher.order.loss is None:
            step = _Release(self, self._threads, self._handles, self.waiting)
            self.releasing += self.waiting
            self._handles, self.waiting, self._foreign_bytes = [], 0, 0
            self.latest = self._dispatcher.run_on_thread("release memory", step)

    def release_on_worker(self, handles: Sequence[Handle]) -> None:
        with self._dispatcher.inbox.exclusive():
            for handle in handles:
                try:
                    self._backend.release(handle)
                except DeviceLostError as error:
                    self._dispatcher.inbox.post(partial(self._dispatcher.lose, error))
                except AclError as error:
                    _log.warning("the driver did not take an object back: %s", error)

    def note_released(self, nbytes: int) -> None:
        self.releasing -= nbytes
        self._on_released()

    def trim_later(self, cache: Cache) -> None:
        self.caches[cache] = None
        self._set_timer()

    def _set_timer(self) -> None:
        if not self._will_trim and not self.is_closed:
            self._will_trim = True
            self._dispatcher.watcher.call_later(IDLE_AGE, self._ring)

    def _ring(self) -> None:
        self._dispatcher.inbox.post(self._trim)

    def _trim(self) -> None:
        self._will_trim = False
        if self.is_closed or self._dispatcher.order.loss is not None:
            return
        idle = not (self._dispatcher.active or self._dispatcher.foreign.watches)
        cutoff = perf_counter() - (IDLE_AGE if idle else BUSY_AGE)
        before = len(self._handles)
        for cache in tuple(self.caches):
            del self.caches[cache]
            if cache.trim(cutoff):
                self.caches[cache] = None
        if idle or len(self._handles) > before or self._since <= cutoff:
            self.release_now()
        if self.caches or self._handles:
            self._set_timer()

    def close(self) -> None:
        """Forget everything: the back end releases it as it closes."""
        self.is_closed = True
        self._dispatcher.watcher.cancel(self._ring)
        self._handles.clear()
        self.caches.clear()
        self.waiting = 0


class _Release(ThreadStep):
    __slots__ = ("_handles", "_nbytes", "_releaser")

    def __init__(
        self, releaser: Releaser, threads: ThreadLimit, handles: Sequence[Handle], nbytes: int
    ) -> None:
        super().__init__(threads)
        self._releaser = releaser
        self._handles = handles
        self._nbytes = nbytes

    def run(self) -> None:
        self._releaser.release_on_worker(self._handles)

    def release(self) -> None:
        self._releaser.note_released(self._nbytes)
