"""How the end of submitted calls is found, and what it tells about each."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import cast

from .._core import failures
from .._core.command import Completion, Point
from .._core.errors import AclError
from .._core.order import Order
from .._core.states import DONE
from .lanes import Lane
from .steps import without_frames
from .trace import Trace

_KEPT_EVENTS = 256  # This many events of calls that were profiled are kept, for `Event.cl_event`.


class Collector:
    """Polls the marks of one context's lanes.

    ``retire`` is called for each point whose end has consequences, and ``feed`` for a lane that
    has room for its waiting commands. Events go to ``spent``.
    """

    def __init__(
        self,
        order: Order,
        retire: Callable[[Point], None],
        feed: Callable[[Lane], None],
        spent: list[Completion],
        trace: Trace | None,
    ) -> None:
        self.trace = trace
        self.profiled: deque[Completion] = deque()
        self._order = order
        self._retire = retire
        self._feed = feed
        self._spent = spent

    def collect(self, lane: Lane, goal: Point | None = None) -> bool:
        """Retire what has ended, but no further than ``goal``. Say whether there was any."""
        marks, calls, order, has_retired = lane.marks, lane.calls, self._order, False
        while marks:
            last, end, events, sent = marks[0]
            error = None
            try:
                if not end.is_done():
                    break
                if events:
                    lane.driver.acknowledge(events)
            except AclError as caught:
                error = without_frames(caught)
            if lane.waits and not self._collect_what_it_followed(lane, last):
                break
            ended = calls[: calls.index(last) + 1]
            if error is not None and not _blame(ended, events, error):
                break
            self._spent += self._time(lane, ended, events) if lane.kind.profiling else events
            is_plain = self.trace is None
            for point in ended:
                if point.is_watched or order.spoiled or not is_plain:
                    self._retire(point)
                else:
                    point.state = DONE
                    if point.closing:
                        order.unused += point.closing
                        point.closing = None
            del calls[: len(ended)], marks[0]
            lane.limit, has_retired = sent + lane.share, True
            if last is goal:
                break
        if has_retired:
            if not calls:
                del order.context.active[lane]
                lane.is_quiet = not lane.exposures
            if lane.waiting:
                self._feed(lane)
        return has_retired

    def _collect_what_it_followed(self, lane: Lane, last: Point) -> bool:
        """A failure on another lane must be known before the calls that used its result retire."""
        waits = lane.waits
        while waits and waits[0][0] <= last.number:
            other = waits[0][1]
            if other.state < DONE:
                self.collect(cast("Lane", other.place), other)
            if other.state < DONE:
                return False
            waits.popleft()
        return True

    def _time(self, lane: Lane, ended: list[Point], events: list[Completion]) -> list[Completion]:
        """Note how long these ran, and keep their events. Returns those that are kept no longer."""
        for (*_, point), own in _groups(ended, events):
            if point.event is not None and point.error is None:
                queued, began, finished = point.event.times()
                if own[0] is not point.event:
                    began = own[0].times()[1] or began
                point.duration = (finished - began) * 1e-9
                if self.trace is not None and queued:
                    self.trace.timed(point, lane.kind.device, queued * 1e-9, began * 1e-9)
        self.profiled += events
        return [self.profiled.popleft() for _ in range(len(self.profiled) - _KEPT_EVENTS)]


def _groups(
    ended: list[Point], events: list[Completion]
) -> Iterator[tuple[list[Point], list[Completion]]]:
    """Yield each call that has events, after the earlier ones that have none, with those events."""
    group, start = [], 0
    for point in ended:
        group.append(point)
        if point is ended[-1]:
            yield group, events[start:]
        elif point.event is not None:
            yield group, events[start : (start := events.index(point.event, start) + 1)]
            group = []


def _blame(ended: list[Point], events: list[Completion], error: AclError) -> bool:
    """Give the calls that have failed their errors, unless some call is still running.

    A call with no event of its own shares the outcome of the next that has one. ``error`` is that
    of the wait for them all, and goes to the last if no event tells more.
    """
    failed: list[tuple[list[Point], AclError]] = []
    for group, own in _groups(ended, events):
        found = None
        for event in own:
            try:
                if not event.is_done():
                    return False
            except AclError as caught:
                found = found or without_frames(caught)
        failed += [] if found is None else [(group, found)]
    for group, found in failed or [(ended[-1:], error)]:
        failures.fail_together(group, found)
        for point in group:
            point.is_watched = True
    return True
