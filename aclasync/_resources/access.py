"""Maps and borrows: commands that stay running for as long as the user has their array."""

from __future__ import annotations

from collections.abc import Collection, Generator
from functools import partial
from types import TracebackType
from typing import Any

from .._backend.protocol import Window
from .._core.command import DONE, READ, RUNNING, UPDATE, Command
from .._core.errors import ClosedError, InvalidArgumentError, InvalidObjectStateError
from .._core.layout import Box, Layout
from .._core.types import NDArray
from .._engine.loop import atomic
from .._engine.reporting import combine
from .._engine.waiting import raise_outcome
from .._memory.pool import Block
from .._memory.steps import chain
from .loan import Loan
from .resource import Lifetime, caller
from .storage import Storage


def is_writing(mode: Any) -> bool:
    if not isinstance(mode, str) or mode not in ("r", "w", "rw"):
        raise InvalidArgumentError(f'mode must be "r", "w" or "rw", not {mode!r}')
    return mode != "r"


class Access:
    """Waits for its turn on some bytes, lends them out, and takes them back."""

    noun: str

    def __init__(self, lives: Collection[Lifetime], storage: Storage, layout: Layout, mode: str):
        self._lives = lives
        self._life = life = next(iter(lives))
        self._runtime = life.runtime
        self._storage = storage
        self._layout = layout
        self._writes = is_writing(mode)
        self._array: Any = None
        self._used = False
        use = (storage, layout.offset, layout.end, UPDATE if self._writes else READ)
        label = f'the "{mode}" {self.noun} of {life.label} at {caller()}'
        self.ticket = Command(label, self._runtime.dispatcher.grant, None, (use,), lives)

    async def _present(self) -> Any:
        """Return the user's array."""
        raise NotImplementedError

    def _hand_back(self, array: Any) -> None:
        """Resume the ticket with whatever ends the access."""
        raise NotImplementedError

    def _disarm(self, array: Any) -> None:
        """Make the array harmless."""

    def _meet(self, other: Access) -> None:
        """Learn that this block has opened inside another."""

    @atomic
    async def _open(self, *, scoped: bool) -> Any:
        runtime, ticket = self._runtime, self.ticket
        self._life.check()
        if self._used:
            raise InvalidObjectStateError(f"{ticket.label} was used before: call {self.noun}()")
        await runtime.loop.check_cancelled()
        self._used = True
        ticket.owner, ticket.hold = self._life.owner, ticket
        runtime.place(ticket)
        try:
            await runtime.waiter.wait_for_outcome(ticket, RUNNING)
            if ticket.state != RUNNING:
                raise_outcome(ticket)
            self._life.check()
            array = await self._present()
            self._life.check()
        except BaseException:
            if ticket.state < DONE:
                runtime.dispatcher.withdraw(ticket)
            raise
        self._array = array
        runtime.maps[ticket] = self
        for life in self._lives:
            life.maps[id(array)] = self
        if scoped:
            blocks, task = runtime.waiter.blocks, runtime.loop.task()
            for outer in blocks.of_task.get(task, ()):
                self._meet(runtime.maps[outer])
            blocks.open(ticket, task)
        return array

    def revoke(self) -> Any:
        """Take the array from the user, and return it."""
        array, self._array = self._array, None
        del self._runtime.maps[self.ticket]
        for life in self._lives:
            del life.maps[id(array)]
        self._runtime.waiter.blocks.close(self.ticket)
        self._disarm(array)
        return array

    @atomic
    async def close(self) -> None:
        array = self.revoke()
        if self.ticket.state == RUNNING:
            self._hand_back(array)
        await self._runtime.waiter.wait_or_withdraw(self.ticket, must_report=True)

    async def __aenter__(self) -> Any:
        return await self._open(scoped=True)

    @atomic
    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if self._array is not None:
                await self.close()
            elif self._runtime.closed and self._writes:
                raise ClosedError(f"the context closed before the end of {self.ticket.label}")
        except BaseException as second:
            if (outcome := combine(error, [second])) is not error and outcome is not None:
                raise outcome from outcome.__cause__


class HostMap(Access):
    """What `Array.map` returns: use it with ``async with``, or await it and unmap later."""

    noun = "map"

    def __await__(self) -> Generator[Any, None, NDArray]:
        return self._open(scoped=False).__await__()

    async def _present(self) -> NDArray:
        runtime, storage, layout = self._runtime, self._storage, self._layout
        if storage.memory.host is not None:
            array = storage.view(layout)
        else:
            array = runtime.host.empty(layout)
            download = Command(f"download for {self.ticket.label}", self._mover(array, up=False))
            runtime.dispatcher.place(download)
            await runtime.waiter.wait_or_withdraw(download)
        if not self._writes:
            array.flags.writeable = False
        return array

    def _mover(self, array: NDArray, *, up: bool) -> Any:
        return self._storage.mover(self._layout, array, up=up)

    def _disarm(self, array: NDArray) -> None:
        array.flags.writeable = False

    def _hand_back(self, array: NDArray) -> None:
        is_copy = self._writes and self._storage.memory.host is None
        run = self._mover(array.reshape(self._layout.shape), up=True) if is_copy else None
        self._runtime.dispatcher.resume(self.ticket, run)


class Borrowing(Access):
    """What `Tensor.borrow` returns: use it with ``async with``."""

    noun = "borrow"
    _scratch: Block | None = None  # stands in for a view that is off the device's alignment

    def _meet(self, other: Access) -> None:
        # A library that has several arrays works on all of them through the queue of any one.
        if isinstance(other, Borrowing):
            other._loan.lanes[self._lane] = self._loan.lanes[other._lane] = None

    async def _present(self) -> Any:
        runtime, storage, layout = self._runtime, self._storage, self._layout
        driver = runtime.need_driver("borrow")
        self._lane = lane = await storage.owner.channel.open_lane()
        window = Window(storage.memory, layout.offset, layout.nbytes)
        if layout.offset % runtime.alignment and layout.nbytes:
            self._scratch = scratch = await runtime.allocate(
                storage.owner, layout.nbytes, "a temporary copy"
            )
            self.ticket.on_end = lambda ticket: runtime.pool.give(scratch)
            window = Window(scratch.memory, 0, layout.nbytes)
            copy = Command(f"copy for {self.ticket.label}", self._copy(back=False), lane)
            runtime.dispatcher.place(copy)
            await runtime.waiter.wait_or_withdraw(copy)
        self._loan = loan = Loan(runtime, lane, self._scratch or storage.block)
        arrays = []

        def lend() -> None:
            with runtime.dispatcher.exclusive():
                array = driver.lend(window, layout.shape, layout.dtype, lane.queue, loan.lease())
                arrays.append(array)

        errand = Command(f"array for {self.ticket.label}", lend, runtime.driver_threads)
        runtime.dispatcher.place(errand)
        try:
            await runtime.waiter.wait_or_withdraw(errand)
            return arrays[0]
        finally:
            arrays.clear()

    def _copy(self, *, back: bool) -> Any:
        assert self._scratch is not None
        nbytes = self._layout.nbytes
        ours = (self._storage.memory, Box(self._layout.offset, nbytes))
        theirs = (self._scratch.memory, Box(0, nbytes))
        sides = (*ours, *theirs) if back else (*theirs, *ours)
        return partial(self._runtime.need_driver("borrow").copy, *sides)

    def _disarm(self, array: Any) -> None:
        self._loan.events, self._loan.buffer = self._runtime.need_driver("borrow").disarm(array)

    def _hand_back(self, array: Any) -> None:
        steps: list[Any] = [self._loan.end]
        self.ticket.prepare = lambda: True  # so a thread makes these calls
        if self._scratch is not None and self._writes:
            steps.append(self._copy(back=True))
        self._runtime.dispatcher.resume(self.ticket, partial(chain, self.ticket, steps), self._lane)
