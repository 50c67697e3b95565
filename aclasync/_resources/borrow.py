"""Borrows: a tensor as another library's array, and the wait for that library's work."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from .._backend.calls import Call, CopyCall, MarkCall
from .._backend.opencl.public import ClArray
from .._backend.protocol import NewEvents, Window
from .._core.command import Command, Step
from .._core.layout import Box
from .._core.lifetime import OpenAccess
from .._engine.lanes import Lane
from .._engine.steps import QUICK, SLOW, DeviceStep, Grant, Once, enqueue_all
from .._memory.allocator import Allocator
from .._memory.pool import Block
from .access import Access
from .queue_state import queue_of


class HandBack(DeviceStep):
    """Follows all of the library's work, and then makes ``calls``. It takes over from ``grant``."""

    def __init__(
        self,
        lanes: Sequence[Lane],
        events: Sequence[object],
        calls: Sequence[Call],
        grant: Step | None,
    ) -> None:
        self.lane = lanes[0]
        self._lanes = lanes
        self._events = events
        self._calls = calls
        self._grant = grant
        self._way = QUICK

    def prepare(self, command: Command, lane: Lane) -> int:
        return self._way

    def tries_again(self) -> bool:
        """If no marker can follow the work, a thread must wait for it."""
        way, self._way = self._way, SLOW
        return way == QUICK

    def enqueue(self, lane: Lane, events: NewEvents) -> int:
        queues = [other.queue for other in self._lanes if not other.is_released]
        mark = MarkCall(self._events, queues, self._way == SLOW)
        count = enqueue_all([mark, *self._calls], lane, events)
        self._events = ()  # Dropping an event is gated.
        return count + 1  # The mark takes a barrier too.

    def release(self) -> None:
        if self._grant is not None:
            self._grant.release()


class _Loan(Grant):
    """The step of an open borrow, with the lane and any temporary copy that the library has."""

    def __init__(self, allocator: Allocator, lane: Lane) -> None:
        self.scratch: Block | None = None  # It stands in for a view off the device's alignment.
        self._allocator = allocator
        self._lane = lane
        lane.expose(1)

    def release(self) -> None:
        self._lane.expose(-1 if self._lane.exposures else 0)
        if self.scratch is not None:
            self._allocator.give(self.scratch)


class _CopyIn(DeviceStep):
    def __init__(self, lane: Lane, calls: Sequence[Call]) -> None:
        self.lane = lane
        self._calls = calls

    def enqueue(self, lane: Lane, events: NewEvents) -> int:
        return enqueue_all(self._calls, lane, events)


class Borrowing(Access[ClArray]):
    """What `Tensor.borrow` returns: use it with ``async with``."""

    noun = "borrow"
    fixes_memory = True
    _scratch: Block | None = None

    async def _present(self) -> ClArray:
        runtime, storage, layout = self._runtime, self._view.storage, self._view.layout
        driver = runtime.need_driver("borrow")
        runtime.allocator.items.note_fixed(storage.owner.account)
        self._lane = lane = await queue_of(storage.owner).open_lane()
        runtime.dispatcher.mark_all()  # A later marker would wait for the library's work too.
        self.ticket.step = loan = _Loan(runtime.allocator, lane)
        window = Window(storage.memory, layout.offset, layout.nbytes)
        if layout.offset % runtime.alignment and layout.nbytes:
            self._scratch = await runtime.allocate(storage.owner, layout.nbytes, "a temporary copy")
            loan.scratch = self._scratch
            window = Window(self._scratch.memory, 0, layout.nbytes)
            step = _CopyIn(lane, self._copies(back=False))
            copy = Command(Once(f"copy for {self.ticket.label}", step))
            runtime.dispatcher.place(copy)
            await runtime.waiter.wait_or_withdraw(copy)
        self._lanes = {lane: None}  # The library may work through any of these.
        if (block := self._scratch or storage.block) is not None:
            block.never_reuse()

        lend = partial(driver.interop.lend, window, layout.shape, layout.dtype, lane.queue)
        with runtime.dispatcher.inbox.gate_if_open() as has_gate:
            if has_gate and driver.interop.has_lent:
                return lend()
        lend_slowly = partial(runtime.dispatcher.inbox.call_exclusively, lend)
        label = f"array for {self.ticket.label}"
        return await runtime.waiter.offload_to_the_end(runtime.driver_threads, label, lend_slowly)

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
            other._lanes[self._lane] = self._lanes[other._lane] = None

    def _disarm(self, array: ClArray) -> None:
        self._events = self._runtime.need_driver("borrow").interop.disarm(array)

    def _hand_back(self, array: ClArray) -> None:
        events, self._events = self._events, ()
        step = HandBack([*self._lanes], events, self._copies(back=True), self.ticket.step)
        self._runtime.dispatcher.resume(self.ticket, step)
