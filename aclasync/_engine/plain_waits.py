"""Waits for pyopencl events that need no context."""

from __future__ import annotations

from collections.abc import Iterable
from weakref import WeakValueDictionary

from .._backend.opencl.public import ClEvent
from .._core.command import NOTHING, Command
from .._core.lifetime import ContextState
from .._core.order import Order
from .._core.states import DONE, HELD
from .dispatch import Dispatcher
from .foreign import watch
from .loop import Loop
from .supervisor import Supervisor
from .waiting import Waiter


class _PlainWaits(Supervisor):
    """Serves all such waits of one event loop.

    Its watcher's thread refers to it, so it lasts as long as that does, and the next wait finds
    the thread still running.
    """

    def __init__(self, loop: Loop) -> None:
        self._waiter = Waiter(Dispatcher(loop, Order(ContextState()), self))
        self._waits = 0

    async def wait(self, events: Iterable[ClEvent]) -> dict[int, Command]:
        dispatcher = self._waiter.dispatcher
        interest = Command(NOTHING)  # The watches stop once this has ended.
        commands = {id(event): watch(event, interest) for event in events}
        self._waits += 1
        try:
            for command in commands.values():
                dispatcher.place(command)
            await self._waiter.wait_all(commands.values())
        finally:
            interest.become(DONE)
            for command in commands.values():
                if command.state == HELD:
                    dispatcher.withdraw(command)
            self._waits -= 1
            if not self._waits:
                dispatcher.foreign.rests_until = 0.0
            dispatcher.poll()  # This ends the other watches, even if the loop stops next.
        return commands


_of_loop: WeakValueDictionary[int, _PlainWaits] = WeakValueDictionary()


async def wait_for_plain(events: Iterable[ClEvent]) -> dict[int, Command]:
    """Return a command that has ended for each event, by the event's id."""
    loop = Loop()
    if (waits := _of_loop.get(id(loop.token))) is None:
        waits = _of_loop[id(loop.token)] = _PlainWaits(loop)
    return await waits.wait(events)
