"""Maps, and what they share with borrows: a command that runs while a user has an array."""

from __future__ import annotations

from collections.abc import Generator
from time import perf_counter
from types import TracebackType
from typing import Generic, TypeVar

from .._backend.protocol import Memory
from .._core.command import READ, UPDATE, Action, Command, Step
from .._core.errors import ClosedError, InvalidArgumentError, InvalidObjectStateError
from .._core.lifetime import OpenAccess
from .._core.states import DONE, RUNNING, SUBMITTED
from .._engine.lanes import LIGHT
from .._engine.loop import atomic
from .._engine.reporting import combine
from .._engine.steps import DeviceStep, Grant
from .._memory.transfer import Transfer
from .._memory.unwritten import Flow
from .caller import caller
from .interception import refuse_if_recorded
from .public import HostArray
from .transferring import see_through
from .view import View

A = TypeVar("A")


class _Turn(Action):
    """Waits for its turn on some bytes, and then runs until the user has done with them."""

    flow: Flow | None = None
    upload: Transfer | None = None  # A map's second turn is for this.

    def begin(self) -> Step | None:
        return Grant() if self.upload is None else self.upload.begin()


class Access(Generic[A]):
    """Waits for its turn on some bytes, lends them out as an array, and takes them back."""

    noun: str
    fixes_memory: bool

    def __init__(self, view: View, mode: object, source: object) -> None:
        if not isinstance(mode, str) or mode not in ("r", "w", "rw"):
            raise InvalidArgumentError(f'mode must be "r", "w" or "rw", not {mode!r}')
        refuse_if_recorded(view.runtime, f"opens a {self.noun}, which shows values to the host")
        self._view = view
        self._source = source  # This keeps the tensor reachable.
        self._runtime = view.runtime
        self._writes = mode != "r"
        self._array: A | None = None
        self._used = False
        use = view.use(view.runtime, UPDATE if self._writes else READ)
        label = f'the "{mode}" {self.noun} of {view.life.label} at {caller()}'
        self._turn = _Turn(label, (use,), view.lives)
        self.ticket = Command(self._turn)
        if view.runtime.checks and self.noun == "map":
            flows = {"r": Flow(shown=[view]), "w": Flow(target=view), "rw": Flow(edited=[view])}
            self._turn.flow = flows[mode]

    async def _present(self) -> A:
        """Return the user's array."""
        raise NotImplementedError

    def _hand_back(self, array: A) -> None:
        """Have the dispatcher go on with the ticket."""
        raise NotImplementedError

    def _disarm(self, array: A) -> None:
        """Make the array harmless."""

    def _meet(self, other: OpenAccess) -> None:
        """Learn that this block has opened inside another."""

    @atomic
    async def _open(self, *, scoped: bool) -> A:
        runtime, ticket, life = self._runtime, self.ticket, self._view.life
        runtime.check_open(life)
        if self._used:
            raise InvalidObjectStateError(f"{ticket.label} was used before: call {self.noun}()")
        await runtime.loop.check_cancelled()
        self._used = True
        ticket.owner, ticket.obstacle = life.owner, ticket
        runtime.dispatcher.hold(ticket)
        try:
            if ticket.state != RUNNING or perf_counter() > runtime.loop.turn_ends:
                await runtime.waiter.wait_until_running(ticket)
            runtime.check_open(life)
            array = await self._present()
            runtime.check_open(life)
        except BaseException:
            if ticket.state < DONE:
                runtime.dispatcher.withdraw(ticket)
            raise
        self._array = array
        runtime.context.maps[ticket] = self
        for part in self._view.lives:
            part.add_map(array, self)
        if scoped:
            for outer in runtime.waiter.open_maps():
                self._meet(runtime.context.maps[outer])
            runtime.waiter.maps.open(ticket, runtime.loop.task())
        runtime.allocator.line.look_again()  # A mapped tensor can be set aside from now on.
        return array

    def revoke(self) -> A:
        """Take the array from the user, and return it."""
        array, self._array = self._array, None
        assert array is not None
        del self._runtime.context.maps[self.ticket]
        for life in self._view.lives:
            life.remove_map(array)
        self._runtime.waiter.maps.close(self.ticket)
        self._disarm(array)
        return array

    @atomic
    async def close(self) -> None:
        runtime, ticket, array = self._runtime, self.ticket, self.revoke()
        if ticket.state == RUNNING:
            self._hand_back(array)
            step = ticket.step
            is_light = (
                isinstance(step, DeviceStep) and step.pace == LIGHT and not self._view.life.state
            )
            if ticket.state == DONE or (ticket.state == SUBMITTED and is_light):
                ticket.is_counted = False  # Like a small write, it needs no wait.
                if perf_counter() > runtime.loop.turn_ends:
                    await runtime.loop.give_way(shielded=True)
                return
        await runtime.waiter.wait_or_withdraw(ticket, must_report=True)

    async def __aenter__(self) -> A:
        return await self._open(scoped=True)

    @atomic
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if self._array is not None:
                await self.close()
            elif self._runtime.closed and self._writes:
                raise ClosedError(f"the context closed before the end of {self.ticket.label}")
        except BaseException as second:
            if (outcome := combine(error, [second])) is not error and outcome is not None:
                raise outcome from outcome.__cause__


class HostMap(Access[HostArray]):
    """What `Array.map` returns: use it with ``async with``, or await it and unmap later."""

    noun = "map"
    fixes_memory = False
    _shown: Memory | None = None  # The array is of this memory, and no copy.

    def __await__(self) -> Generator[object, None, HostArray]:
        return self._open(scoped=False).__await__()

    async def _present(self) -> HostArray:
        runtime, view = self._runtime, self._view
        if (array := view.storage.show(view.layout)) is None:
            array = runtime.host.empty(view.layout)
            (download := view.transfer("download for a map", (), array, False)).is_ours = True
            await see_through(runtime, download, None)
        else:
            self._shown = view.storage.memory
        if not self._writes:
            array.flags.writeable = False
        return array

    def _disarm(self, array: HostArray) -> None:
        array.flags.writeable = False

    def _hand_back(self, array: HostArray) -> None:
        """What was written goes to where the tensor is now, since it may have been set aside."""
        runtime, view, turn = self._runtime, self._view, self._turn
        is_in_place = (
            view.storage.memory is self._shown and view.storage not in runtime.context.away
        )
        if is_in_place or not self._writes:
            runtime.dispatcher.resume(self.ticket, None)
        else:
            turn.upload = view.transfer(
                "upload from a map", (), array.reshape(view.layout.shape), True
            )
            turn.works_on_host = True
            runtime.dispatcher.start_again(self.ticket)
