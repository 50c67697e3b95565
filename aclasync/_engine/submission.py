"""How a call gets into its lane: behind what it conflicts with, and with a mark if it needs one.

All of this is gated, and every call that the driver gets comes through `Submitter.send`.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import cast

from .._backend.protocol import NewEvents
from .._core.command import MOVE, WRITES, Action, Command, Completion, Kept, Point
from .._core.errors import AclError
from .._core.ledger import Ledger
from .._core.lifetime import ContextState
from .._core.order import note_writes
from .._core.states import SUBMITTED
from .._core.timelines import enter
from .inbox import Inbox
from .lane_care import LaneCare
from .lanes import FIRST, LIGHT, MARKED, NO_EVENT, PLAIN, Lane, QueueFinish
from .steps import CutShort, DeviceStep
from .threads import Watcher
from .trace import Trace

_RELEASED_TOGETHER = 16  # Releasing this many events in one go is faster than one at a time.


class Submitter:
    """Hands the calls of one context to its driver."""

    def __init__(
        self,
        context: ContextState,
        inbox: Inbox,
        watcher: Watcher,
        care: LaneCare,
        trace: Trace | None,
    ) -> None:
        self.trace = trace
        self.spent: list[Completion] = []  # These events have ended, and wait to be released.
        self._context = context
        self._inbox = inbox
        self._watcher = watcher
        self._care = care

    def send(
        self,
        action: Action,
        step: DeviceStep,
        lane: Lane,
        queue: Kept | None,
        owner: Ledger | None,
        after: Collection[Point],
        command: Command | None,
    ) -> Point | None:
        """Enqueue a call, and return its point; or ``None`` if it must wait on the host.

        That point is the ``command``, for a call that was held. Raises if the driver refuses.
        """
        if lane.last_event() is not None:
            self.mark(lane)  # Somebody has kept the last call's event, so that must end on its own.
        context = self._context
        context.latest = number = context.latest + 1
        ahead = after
        has_new_writer = False
        for use in action.uses:
            allocation = use[0]
            if allocation.lane is not lane:
                if command is None and use[3] != MOVE and (
                    allocation.commands
                    or allocation.invalid
                    or allocation.unwritten
                    or allocation in context.away
                ):  # fmt: skip
                    return None
                ahead = (*ahead, *enter(use, lane))
            allocation.used = number
            if use[3] & WRITES:
                allocation.written = number
                if allocation.writer is not owner:
                    has_new_writer = True
        if ahead and not self.follow(lane, ahead):
            return None

        pace = MARKED if command or lane.exposures else step.pace
        if lane.is_quiet and pace == PLAIN:
            pace = FIRST
        events: NewEvents = [] if pace >= lane.tracks_from else None
        point = command or Point()
        try:
            if not (count := step.enqueue(lane, events)):
                return None
        except CutShort as cut:
            count, point.error, point.is_watched = cut.count, cut.error, True

        if events:
            lane.events += events
            point.event = events[-1]
        point.action = action
        point.place = lane
        point.number = number
        point.owner = owner
        point.queue = queue
        if command is None:
            point.state = SUBMITTED
            if after:
                point.after, point.is_watched = after, True
        lane.sent += count
        if not lane.calls:
            context.active[lane] = None
            if not self._watcher.alert or lane.driver.hides_resets:
                self._keep_watch(lane)
        lane.calls.append(point)
        if has_new_writer:
            note_writes(action.uses, owner)
        if self.trace is not None:
            self.trace.sent(point)

        if pace == PLAIN:
            if not self._inbox.is_nudged:
                self._inbox.nudge_after_yield()  # The lane then gets a mark and a flush.
        elif pace != LIGHT:
            lane.is_quiet = False
            if pace == FIRST:
                self._flush(lane)
            else:
                self.mark(lane)
        return point

    def _keep_watch(self, lane: Lane) -> None:
        self._watcher.rouse()
        if lane.driver.hides_resets:
            self._care.watch_for_resets()

    def follow(self, lane: Lane, ahead: Collection[Point]) -> bool:
        """Have the next call of a lane wait for those points.

        Returns false if the driver cannot be told of one, for which the host must then wait.
        """
        for point in ahead:
            other = cast("Lane", point.place)
            if point.state != SUBMITTED or lane.followed.get(other, 0) >= point.number:
                continue
            if other is lane:
                if lane.out_of_order:
                    lane.driver.follow(lane.queue, ())
                    lane.followed[lane] = lane.calls[-1].number
                    lane.sent += 1
                continue
            if point.number > other.marked:
                self.mark(other)
            last, end, _, _ = other.mark_behind(point)
            if type(end) is QueueFinish:
                return False
            lane.driver.follow(lane.queue, [end])
            lane.followed[other] = last.number
            lane.waits.append((self._context.latest, last))
            lane.sent += 1
        return True

    def mark(self, lane: Lane) -> None:
        """See that the end of a lane's last call will show, and that the driver gets on with it."""
        lane.last_event = NO_EVENT
        if not lane.calls or (point := lane.calls[-1]).number == lane.marked:
            return
        if (end := point.event) is None or not lane.trusts_events:
            end = self._add_marker(lane, point)
        if lane.flushed != lane.sent:
            self._flush(lane)
        lane.marks.append((point, end, lane.events, lane.sent))
        lane.marked, lane.events = point.number, []
        if len(self.spent) >= _RELEASED_TOGETHER:
            spent, self.spent[:] = self.spent.copy(), ()
            lane.driver.release_events(spent)

    def _add_marker(self, lane: Lane, point: Point) -> Completion:
        try:
            lane.events.append(marker := lane.driver.mark(lane.queue))
        except AclError as error:
            return self._care.finish(lane, error)
        lane.sent += 1
        if point.event is None:
            point.event = marker
        return marker

    def _flush(self, lane: Lane) -> None:
        lane.flushed = lane.sent
        try:
            lane.driver.flush(lane.queue)
        except AclError as error:
            self._care.finish(lane, error)
