"""Users' own pyopencl events, as commands that run until they end.

The driver is never asked to wait for one, since it could then give back no command behind it.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

from .._backend import ForeignEvent
from .._backend.opencl.public import ClEvent
from .._core.command import Command, Step
from .._core.errors import AclError
from .._core.states import DONE
from .inbox import Inbox
from .steps import Once, without_frames

_FEW = 128  # More events than this take long to poll, so they are left alone for a while after.


class EventWatch(Step):
    """The step of such a command. It also ends once the command that waits for it has."""

    def __init__(self, event: ClEvent, follower: Command) -> None:
        self.event = ForeignEvent(event)
        self.follower = follower

    def has_ended(self) -> bool:
        """Safe in any thread. Raises if the event has failed."""
        return self.follower.state >= DONE or self.event.is_done()

    def complete(self) -> None:
        if self.follower.state < DONE:
            self.event.acknowledge()

    def release(self) -> None:
        self.event.let_go()


def watch(event: ClEvent, follower: Command) -> Command:
    """Return a command for ``event``, for the caller to place."""
    command = Command(Once("a pyopencl event", EventWatch(event, follower)))
    command.obstacle = command
    return command


class ForeignEvents:
    """Polls those of one dispatcher. ``finish`` ends a command, with an error or none."""

    def __init__(self, inbox: Inbox, finish: Callable[[Command, AclError | None], None]) -> None:
        self.watches: dict[Command, EventWatch] = {}
        self.rests_until = 0.0
        self._inbox = inbox
        self._finish = finish
        self._unflushed: list[EventWatch] = []

    def add(self, command: Command, step: EventWatch) -> None:
        self.watches[command] = step
        self._unflushed.append(step)
        self._flush()

    def _flush(self) -> None:
        with self._inbox.gate_if_open() as has_gate:
            while has_gate and self._unflushed:
                self._unflushed.pop().event.flush()

    def collect(self) -> None:
        if self._unflushed:
            self._flush()
        if (began := perf_counter()) < self.rests_until and len(self.watches) > _FEW:
            return
        for command in tuple(self.watches):
            self.collect_one(command)
        if len(self.watches) > _FEW:
            self.rests_until = began + 10 * (perf_counter() - began)

    def collect_one(self, command: Command) -> None:
        """End a command if its event has ended. This needs no rest, however many others wait."""
        error = None
        try:
            if not self.watches[command].has_ended():
                return
        except AclError as caught:
            error = without_frames(caught)
        del self.watches[command]
        self._finish(command, error)

    def have_news(self) -> bool:
        """Safe in any thread."""
        try:
            return any(step.has_ended() for step in tuple(self.watches.values()))
        except AclError:
            return True
