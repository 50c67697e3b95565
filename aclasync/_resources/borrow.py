"""Borrows: a tensor as another library's array, and the wait for that library's work."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from .._backend.calls import Call, CopyCall, MarkCall
from .._backend.opencl.public import ClArray
from .._backend.protocol import Events, Window
from .._core.action import Step
from .._core.command import Command, Completion
from .._core.layout import Box
from .._core.lifetime import OpenAccess
from .._engine.lanes import Lane
from .._engine.steps import SLOW, DeviceStep, Grant, Once
from .._memory.allocator import Allocator
from .._memory.pool import Block
from .._memory.runtime import Runtime
from .._memory.steps import Calls
from .access import Access
from .queue_state import queue_of


class _Lease:
    """Lives for as long as the borrowed array's buffer does, in any slice or thread."""


class _Loan:
    """The queues on which a library works, and the block that no other tensor may get meanwhile."""

    def __init__(self, runtime: Runtime, lane: Lane, block: Block | None) -> None:
        self.lanes = {lane: None}
        self.events: Sequence[object] = ()
        self.buffer: object = None  # It is taken from the array, to be dropped behind the gate.
        self.has_ended = False
        self.leases: set[object] = set() if block is None else block.leases
        self._runtime = runtime
        self._backend = runtime.backend
        self._host = None if block is None else block.memory.host  # Late work may still write it.

    def lease(self) -> object:
        self.leases.add(self)
        lease = _Lease()
        weakref.finalize(lease, self._lease_ended).atexit = False
        return lease

    def _lease_ended(self) -> None:
        """In any thread, at any moment."""
        if self.has_ended:
            self._runtime.dispatcher.post(self._outwait_late_work)
        else:
            self.leases.discard(self)

    def _outwait_late_work(self) -> None:
        """The buffer outlived the borrow, so work on it may have been enqueued since."""
        runtime = self._runtime
        lane = next((lane for lane in self.lanes if not lane.is_released), None)
        if lane is None or runtime.thread is None or runtime.backend is not self._backend:
            runtime.dispatcher.keep_alive.append(self._host)
        else:
            step = _LateWork(self, lane, (), None)
            runtime.dispatcher.place(Command(Once("late work on a borrowed array", step)))


class _HandBack(DeviceStep):
    """Follows all of the library's work, and then makes ``calls``. It takes over from ``grant``."""

    __slots__ = ("_calls", "_grant", "_loan", "lane")

    def __init__(self, loan: _Loan, lane: Lane, calls: Sequence[Call], grant: Step | None) -> None:
        self._grant = grant
        self._loan = loan
        self._calls = calls
        self.lane = lane

    def prepare(self, command: Command, lane: Lane) -> int:
        return SLOW

    def submit(self, lane: Lane, after: Events) -> Completion:
        loan = self._loan
        loan.buffer = None
        loan.has_ended = True
        queues = [other.open() for other in loan.lanes if not other.is_released]
        event = lane.submit([MarkCall(loan.events, queues), *self._calls], after)
        loan.events = ()
        return event

    def release(self) -> None:
        if self._grant is not None:
            self._grant.release()


class _LateWork(_HandBack):
    __slots__ = ()

    def release(self) -> None:
        self._loan.leases.discard(self._loan)


class _GrantWithScratch(Grant):
    """The step of an open borrow that has a temporary copy of its view."""

    __slots__ = ("_allocator", "_block")

    def __init__(self, allocator: Allocator, block: Block) -> None:
        self._allocator = allocator
        self._block = block

    def release(self) -> None:
        self._allocator.give(self._block)


class Borrowing(Access[ClArray]):
    """What `Tensor.borrow` returns: use it with ``async with``."""

    noun = "borrow"
    _scratch: Block | None = None  # It stands in for a view that is off the device's alignment.

    async def _present(self) -> ClArray:
        runtime, storage, layout = self._runtime, self._view.storage, self._view.layout
        driver = runtime.need_driver("borrow")
        self._lane = lane = await queue_of(storage.owner).open_lane()
        window = Window(storage.memory, layout.offset, layout.nbytes)
        if layout.offset % runtime.alignment and layout.nbytes:
            self._scratch = await runtime.allocate(storage.owner, layout.nbytes, "a temporary copy")
            self.ticket.step = _GrantWithScratch(runtime.allocator, self._scratch)
            window = Window(self._scratch.memory, 0, layout.nbytes)
            step = Calls(self._copies(back=False), lane)
            copy = Command(Once(f"copy for {self.ticket.label}", step))
            runtime.dispatcher.place(copy)
            await runtime.waiter.wait_or_withdraw(copy)
        self._loan = loan = _Loan(runtime, lane, self._scratch or storage.block)

        def lend() -> ClArray:
            with runtime.dispatcher.exclusive():
                return driver.lend(window, layout.shape, layout.dtype, lane.open(), loan.lease())

        label = f"array for {self.ticket.label}"
        return await runtime.waiter.offload_to_the_end(runtime.driver_threads, label, lend)

    def _copies(self, *, back: bool) -> list[CopyCall]:
        if self._scratch is None or (back and not self._writes):
            return []
        layout = self._view.layout
        ours = (self._view.storage.memory, Box(layout.offset, layout.nbytes))
        theirs = (self._scratch.memory, Box(0, layout.nbytes))
        return [CopyCall(*ours, *theirs) if back else CopyCall(*theirs, *ours)]

    def _meet(self, other: OpenAccess) -> None:
        # A library that has several arrays works on all of them through the queue of any one.
        if isinstance(other, Borrowing):
            other._loan.lanes[self._lane] = self._loan.lanes[other._lane] = None

    def _disarm(self, array: ClArray) -> None:
        self._loan.events, self._loan.buffer = self._runtime.need_driver("borrow").disarm(array)

    def _last_step(self, array: ClArray) -> Step:
        return _HandBack(self._loan, self._lane, self._copies(back=True), self.ticket.step)
