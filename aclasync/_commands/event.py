"""Events: what users await, and waits for plain pyopencl events."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Generator, Iterable
from typing import Any

from .._backend import opencl
from .._core.command import DONE, HELD, STATE_NAMES, SUBMITTED, Command
from .._core.errors import InvalidArgumentError, InvalidObjectStateError
from .._engine.dispatch import Dispatcher
from .._engine.lanes import FOREIGN, Lane
from .._engine.loop import Loop, atomic
from .._engine.waiting import Waiter, raise_outcome
from .._memory.runtime import Runtime


class Event:
    """The outcome of one command. Awaiting it is optional, and any number of tasks may."""

    __slots__ = ("__weakref__", "_command", "_runtime", "_timed")

    def __init__(self, command: Command, runtime: Runtime, timed: bool) -> None:
        self._command = command
        self._runtime = runtime
        self._timed = timed

    @atomic
    async def wait(self) -> None:
        """Wait for the command, and raise its error if it failed or was withdrawn.

        Cancellation: stops only the wait.
        """
        command, runtime = self._command, self._runtime
        if runtime.thread != threading.get_ident():
            runtime.check_thread()
        if runtime.closed and command.state >= DONE:
            await Loop().checkpoint()  # its own loop may be gone
        else:
            await runtime.waiter.wait_for_outcome(command)
        if command.state != DONE:
            raise_outcome(command)

    def __await__(self) -> Generator[Any, None, None]:
        return self.wait().__await__()

    @property
    @atomic
    def done(self) -> bool:
        """Whether the command has finished, failed or been withdrawn."""
        if self._command.state < DONE and self._runtime.thread == threading.get_ident():
            self._runtime.dispatcher.poll()
        return self._command.state >= DONE

    @property
    def duration(self) -> float:
        """How long the command ran, in seconds. It must have finished, on a profiling queue."""
        command = self._command
        if not self._timed:
            raise InvalidObjectStateError(
                f"{command.label} was not timed: use a queue from await queue(profiling=True)"
            )
        if not self.done or command.state != DONE:
            raise InvalidObjectStateError(f"{command!r} has no duration: await it first")
        return command.duration or 0.0

    @property
    def cl_event(self) -> Any:
        """The ``pyopencl.Event``; ``None`` while the command is held, or if it runs on the host.

        Once a few hundred later commands have finished, a stand-in that is complete replaces it.
        """
        command, runtime = self._command, self._runtime
        driver = runtime.need_driver("cl_event")
        runtime.check_thread()
        if command.event is not None:
            return driver.export(command.event)
        was_on_device = command.state == DONE and isinstance(command.lane, Lane)
        return driver.finished_event() if was_on_device and runtime.thread is not None else None

    def __repr__(self) -> str:
        return f"<event of {self._command.label}: {STATE_NAMES[self._command.state]}>"


class _Watch:
    """A plain pyopencl event, for as long as one command cares about it."""

    __slots__ = ("event", "follower")

    def __init__(self, event: Any, follower: Command) -> None:
        self.event = event
        self.follower = follower

    def begin(self, queue: object, after: object) -> _Watch:
        opencl.flush_foreign(self.event)
        return self

    def is_done(self) -> bool:
        return self.follower.state >= DONE or opencl.is_foreign_done(self.event)

    def end(self, command: Command) -> None:
        command.event = None
        opencl.let_go(self)


def _foreign_lane() -> Lane:
    lane = Lane(FOREIGN, (0, True, False), _Watch.is_done, lambda queue: None, object())
    lane.share = sys.maxsize
    return lane


def _watch(dispatcher: Dispatcher, lane: Lane, event: Any, follower: Command) -> Command:
    """Poll a plain event from the host. A driver that had it could not withdraw the dependant."""
    watch = _Watch(event, follower)
    command = Command("a pyopencl event", watch.begin, lane)
    command.on_end, command.hold = watch.end, command
    dispatcher.place(command)
    follower.waits_for_completion = True
    return command


def _check_kind(event: Any) -> None:
    if not isinstance(event, Event) and not opencl.is_event(event):
        raise InvalidArgumentError(f"not an aclasync or pyopencl event: {event!r}")


def follow(runtime: Runtime, command: Command, wait_for: Any) -> None:
    """Have ``command``, which is about to be placed, start after the events of ``wait_for``."""
    is_many = isinstance(wait_for, Iterable) and not isinstance(wait_for, str)
    events = list(wait_for) if is_many else [] if wait_for is None else [wait_for]
    for event in events:
        _check_kind(event)
        if isinstance(event, Event):
            is_ours = event._runtime is runtime
        else:
            driver = runtime.driver
            is_ours = driver is None or opencl.is_same(event.context, driver.export(driver))
        if not is_ours:
            raise InvalidArgumentError(
                f"{event!r} belongs to another context: await aclasync.wait(event) first"
            )
    runtime.refuse_if_doomed(command)  # before any event is watched for it
    runtime.foreign = lane = runtime.foreign or _foreign_lane()
    command.after = [
        event._command
        if isinstance(event, Event)
        else _watch(runtime.dispatcher, lane, event, command)
        for event in events
    ]


# One watcher for each event loop serves all waits for plain events, and goes with the last.
_plain_waiters: weakref.WeakValueDictionary[int, Waiter] = weakref.WeakValueDictionary()


@atomic
async def wait(*events: Any) -> None:
    """Wait for `Event` and ``pyopencl.Event`` objects, of any context or none.

    Raises the first error in the order given, once all have ended.

    Cancellation: stops only the wait.
    """
    loop = Loop()
    for event in events:
        _check_kind(event)
    commands = {}
    plain = [event for event in events if not isinstance(event, Event)]
    if plain:
        waiter = _plain_waiters.get(id(loop.token)) or Waiter(Dispatcher(loop))
        _plain_waiters[id(loop.token)] = waiter
        dispatcher = waiter.dispatcher
        lane = next(iter(dispatcher.active), None) or _foreign_lane()
        interest = Command("a wait", None)
        interest.state = SUBMITTED
        waiter.plain_waits += 1
        try:
            commands = {id(event): _watch(dispatcher, lane, event, interest) for event in plain}
            await waiter.wait_all(commands.values())
        finally:
            interest.state = DONE
            for command in commands.values():
                if command.state == HELD:
                    dispatcher.withdraw(command)
            waiter.plain_waits -= 1
            if not waiter.plain_waits:
                lane.rests_until = 0.0
            dispatcher.poll()  # which ends the other watches, even if the loop stops next
    ours = [event for event in events if isinstance(event, Event)]
    for event in ours:
        event._command.waiters += 1
    try:
        await loop.checkpoint()
        for event in ours:
            if event._command.state < DONE:
                event._runtime.check_thread()
                await event._runtime.waiter.wait(event._command)
    finally:
        for event in ours:
            event._command.waiters -= 1
    for event in events:
        command = event._command if isinstance(event, Event) else commands[id(event)]
        if command.state != DONE:
            raise_outcome(command)
