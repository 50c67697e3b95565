"""Events: what users await, and what their calls follow."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from threading import get_ident
from typing import Generic, TypeAlias, TypeVar, cast
from weakref import ref

from .. import _backend
from .._backend.opencl.public import ClEvent
from .._core.command import Action, Command, Point
from .._core.errors import InvalidArgumentError, InvalidObjectStateError
from .._core.states import COMMAND_STATES, DONE, SUBMITTED
from .._engine.foreign import watch
from .._engine.lanes import Lane
from .._engine.loop import Loop, atomic
from .._engine.plain_waits import wait_for_plain
from .._engine.steps import DeviceAction
from .._engine.waiting import raise_outcome
from .._resources.queue_state import QueueState
from .._runtime.runtime import Runtime

T = TypeVar("T")

_NO_EVENTS = ()


class Event:
    """The outcome of one command. Awaiting it is optional, and any number of tasks may."""

    __slots__ = ("__weakref__", "_point", "_queue")
    _point: Point
    _queue: QueueState

    @atomic
    async def wait(self) -> object:
        """Wait for the command, and raise its error if it failed or was withdrawn.

        Cancellation: stops only the wait.
        """
        point, runtime = self._point, self._queue.runtime
        waiter = runtime.waiter
        if runtime.thread == get_ident():
            await waiter.wait(point, DONE, None, True)
        else:
            runtime.check_thread()
            has_no_loop = runtime.closed and point.state >= DONE
            await (Loop().checkpoint() if has_no_loop else waiter.wait(point, would_raise=True))
        if point.state != DONE:
            raise_outcome(point)
        return None

    def __await__(self) -> Generator[object, None, object]:
        return self.wait().__await__()

    @property
    @atomic
    def done(self) -> bool:
        """Whether the command has finished, failed or been withdrawn."""
        point, runtime = self._point, self._queue.runtime
        if point.state < DONE and runtime.thread == get_ident():
            runtime.dispatcher.mark(point)
            runtime.dispatcher.poll()
        return point.state >= DONE

    @property
    def duration(self) -> float:
        """How long the command ran, in seconds. It must have finished, on a profiling queue."""
        point = self._point
        if not self._queue.kind.profiling:
            raise InvalidObjectStateError(
                f"{point.label} was not timed: use a queue from await queue(profiling=True)"
            )
        if not self.done or point.state != DONE:
            raise InvalidObjectStateError(f"{point!r} has no duration: await it first")
        return point.duration or 0.0

    @property
    @atomic
    def cl_event(self) -> ClEvent | None:
        """The ``pyopencl.Event``; ``None`` while the command is held, or if it runs on the host.

        It may be a marker that ends just after the command. Soon after that has finished, a
        stand-in that is complete replaces it; on a profiling queue, a few hundred commands later.
        """
        point, runtime = self._point, self._queue.runtime
        interop, lane = runtime.need_driver("cl_event").interop, point.place
        runtime.check_thread()
        if not isinstance(lane, Lane) or runtime.thread is None:
            return None
        if point.state == SUBMITTED:
            return interop.cl_event(runtime.dispatcher.event_behind(point))
        if point.state != DONE:
            return None
        return interop.cl_event(point.event)

    def __repr__(self) -> str:
        return f"<event of {self._point.label}: {COMMAND_STATES[self._point.state]}>"


def place(queue: QueueState, action: Action, wait_for: object) -> Event:
    """Give ``action`` to the driver now, or else hold it. Every call on a queue ends here."""
    events = _NO_EVENTS if wait_for is _NO_EVENTS else events_to_follow(queue.runtime, wait_for)
    if not isinstance(action, DeviceAction):
        return hold(queue, action, events, None)
    lane = queue.lane or queue.take_lane()
    if (after := _points_in_lanes(events) if events else ()) is None:
        return hold(queue, action, events, lane)
    event = Event()
    event._queue = queue
    event._point = point = queue.dispatcher.submit(action, lane, queue, queue.owner, after)
    if point.number > lane.marked:
        lane.last_event = ref(event)
    return event


def _points_in_lanes(events: Sequence[AnyEvent]) -> list[Point] | None:
    """Return the points that the driver has, or ``None`` if any other has not succeeded."""
    points = []
    for event in events:
        if isinstance(event, Event) and event._point.state == SUBMITTED:
            points.append(event._point)
        elif not has_succeeded(event):
            return None
    return points


def hold(queue: QueueState, action: Action, events: Sequence[AnyEvent], lane: Lane | None) -> Event:
    follow(queue.runtime, command := Command(action, queue.owner, queue, lane), events)
    queue.dispatcher.place(command)
    return event_of(command, queue)


def event_of(point: Point, queue: QueueState) -> Event:
    event = Event()
    event._point, event._queue = point, queue
    return event


class CallEvent(Event, Generic[T]):
    """The `Event` of `Queue.run_host` or `Queue.run_cl`, which also has the function's result."""

    __slots__ = ("_results",)

    def __init__(self, event: Event, results: Sequence[T]) -> None:
        self._point, self._queue = event._point, event._queue
        self._results = results

    async def wait(self) -> T:
        """Wait as `Event.wait` does, and return what the function returned.

        Cancellation: stops only the wait.
        """
        await super().wait()
        return self._results[0]

    def __await__(self) -> Generator[object, None, T]:
        return self.wait().__await__()


AnyEvent: TypeAlias = Event | ClEvent


def _check_kind(event: object) -> AnyEvent:
    if isinstance(event, Event) or _backend.is_event(event):
        return event
    raise InvalidArgumentError(f"not an aclasync or pyopencl event: {event!r}")


def point_of(event: Event) -> Point:
    return event._point


def has_succeeded(event: AnyEvent) -> bool:
    return isinstance(event, Event) and event._point.state == DONE


def events_to_follow(runtime: Runtime, wait_for: object) -> list[AnyEvent]:
    """Check a call's ``wait_for``."""
    if isinstance(wait_for, Iterable) and not isinstance(wait_for, str):
        events = [_check_kind(event) for event in wait_for]
    else:
        events = [] if wait_for is None else [_check_kind(wait_for)]
    for event in events:
        if isinstance(event, Event):
            is_ours = event._queue.runtime is runtime
        else:
            is_ours = runtime.driver is None or runtime.driver.interop.owns_event(event)
        if not is_ours:
            raise InvalidArgumentError(
                f"{event!r} belongs to another context: await aclasync.wait(event) first"
            )
    return events


def follow(runtime: Runtime, command: Command, events: Sequence[AnyEvent]) -> None:
    """Admit ``command``, which is about to be placed, to start after those events."""
    runtime.admit(command)  # No event may be watched for a command that is refused.
    after: dict[Point, None] = {}
    for event in events:
        if isinstance(event, Event):
            after[event._point] = None
        else:
            runtime.dispatcher.place(watching := watch(event, command))
            after[watching] = None
    command.after = after or ()


@atomic
async def wait(*events: AnyEvent) -> None:
    """Wait for `Event` and ``pyopencl.Event`` objects, of any context or none.

    Raises the first error in the order given, once all have ended.

    Cancellation: stops only the wait.
    """
    plain = [event for event in events if not isinstance(_check_kind(event), Event)]
    commands = await wait_for_plain(cast("list[ClEvent]", plain)) if plain else {}
    ours = [event for event in events if isinstance(event, Event)]
    pending = [event for event in ours if event._point.state < DONE]
    for event in ours:
        event._point.waiters += 1
    try:
        if not pending:
            await Loop().checkpoint()
        for event in pending:
            event._queue.runtime.check_thread()
            await event._queue.runtime.waiter.wait(event._point)
    finally:
        for event in ours:
            event._point.waiters -= 1
    for given in events:
        point = given._point if isinstance(given, Event) else commands[id(given)]
        if point.state != DONE:
            raise_outcome(point)
