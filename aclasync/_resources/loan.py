"""What another library may still do with borrowed memory, and how to wait for it."""

from __future__ import annotations

import weakref
from typing import Any

from .._core.command import Command
from .._core.errors import AclError
from .._engine.lanes import Lane
from .._memory.pool import Block
from .._memory.runtime import Runtime


class _Lease:
    """Lives for as long as the borrowed array's buffer does, in any slice or thread."""


class Loan:
    """The queues on which a library works, and the block that no other tensor may get meanwhile."""

    def __init__(self, runtime: Runtime, lane: Lane, block: Block | None) -> None:
        self.lanes = {lane: None}
        self.events: list[Any] = []
        self.buffer: Any = None  # taken from the array, to be dropped behind the gate
        self._runtime = runtime
        self._driver = runtime.need_driver("borrow")
        self._leases: set[object] = set() if block is None else block.leases
        self._host = None if block is None else block.memory.host  # late work may still write it
        self._has_ended = False

    def lease(self) -> object:
        self._leases.add(self)
        lease = _Lease()
        weakref.finalize(lease, self._lease_ended).atexit = False
        return lease

    def end(self, queue: Any, after: Any) -> Any:
        """On a worker with the gate, return an event that follows all of the library's work."""
        self.buffer = None
        self._has_ended = True
        driver = self._driver
        queues = [lane.queue for lane in self.lanes if not lane.is_released]
        try:
            events = list(self.events)
            for other in queues:
                if other is not queue:
                    events.append(driver.mark((), other, None))
                    driver.flush(other)
            event = driver.mark(events, queue, after)
        except AclError:
            for other in queues:  # the borrow must not end before the work on it does
                driver.finish(other)
            raise
        self.events = []
        return event

    def _lease_ended(self) -> None:
        """In any thread, at any moment."""
        if self._has_ended:
            self._runtime.dispatcher.post(self._outwait_late_work)
        else:
            self._leases.discard(self)

    def _outwait_late_work(self) -> None:
        """The buffer outlived the borrow, so work on it may have been enqueued since."""
        runtime = self._runtime
        lane = next((lane for lane in self.lanes if not lane.is_released), None)
        if lane is None or runtime.thread is None or runtime.driver is not self._driver:
            runtime.dispatcher.keep_alive.append(self._host)
            return
        command = Command("late work on a borrowed array", self.end, lane)
        command.prepare = lambda: True  # so a thread makes the calls
        command.on_end = lambda command: self._leases.discard(self)
        runtime.dispatcher.place(command)
