"""Lanes: the driver's queues, with what is known of the calls in them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Final, NamedTuple, TypeAlias
from weakref import ref

from .._backend.protocol import Driver, Handle
from .._core.command import Command, Completion, Point, Timeline
from .._core.lifetime import Lifetime
from .._core.states import HELD

# How many driver calls one queue may have. NVIDIA's enqueue blocks at the 341st.
SHARE = 128
# How many driver queues of one kind a device gets. Past that, aclasync's queues share them.
MAX_LANES = 64

# The paces of calls: how soon the driver is made to start one, and its end is made to show.
LIGHT: Final = 0  # It is a small transfer that nobody waits for, and gets neither.
PLAIN: Final = 1  # It gets both with the next mark, at the latest when its task yields.
FIRST: Final = 2  # It found its lane quiet, so it starts at once, and has an event for any waiter.
MARKED: Final = 3  # It is awaited or takes long, and is a mark.

NO_EVENT: Final[Callable[[], object]] = ref(set())  # This reference is dead from the start.

# A mark has a call, what ends with that, the events since the last mark, and `Lane.sent` by then.
Mark: TypeAlias = tuple[Point, Completion, list[Completion], int]


class Kind(NamedTuple):
    """What a driver queue is created with."""

    device: int
    out_of_order: bool = False
    profiling: bool = False


class QueueFinish:
    """A thread's wait for all that a queue has. It can stand for a marker: see `Completion`."""

    def __init__(self) -> None:
        self.has_ended = False

    def is_done(self) -> bool:
        return self.has_ended

    def times(self) -> tuple[int, int, int]:
        return 0, 0, 0


class Lane(Timeline):
    """A driver queue, with the calls that it has and the commands that wait for room in it.

    Only some of its calls are *marks*: their event is polled, and tells the end of all the calls
    up to there.
    """

    queue: Handle  # It is made at first use, and until then the lane has no room.

    def __init__(
        self, name: str, kind: Kind, driver: Driver, share: int, queue: Handle | None = None
    ) -> None:
        super().__init__(name, out_of_order=kind.out_of_order)
        self.kind = kind
        self.driver = driver
        self.is_open = False
        self.opens_slowly = driver.makes_queues_slowly
        self.is_released = False  # Its queue was a user's, and has been given back.
        self.users = 0
        self.waiting: deque[Command] = deque()
        self.backlogged: Command | None = None  # The last of its commands to wait for a backlog.

        self.share = share  # The driver may have this many of its calls at once.
        self.sent = 0  # The driver has had this many calls, markers included.
        self.limit = 0  # There is room while `sent` is less than this.
        self.next_look = 0  # When `sent` gets here, a burst of calls looks at what has ended.
        self.flushed = 0  # This is `sent` as it was at the last flush.
        self.marks: list[Mark] = []
        self.marked = 0  # This is the number of the latest mark.
        self.events: list[Completion] = []  # The calls since then have these.
        self.last_event = (
            NO_EVENT  # It gives the last call's `Event`, for as long as users have it.
        )
        self.followed: dict[Timeline, int] = {}  # It is behind these numbers on other lanes.
        # From each of these numbers on, its calls are behind that mark of another lane.
        self.waits: deque[tuple[int, Point]] = deque()

        self.exposures = 0  # So many users may put work of their own into it.
        self.is_quiet = True  # A small transfer would be behind nothing that may take long.
        self.tracks_from = FIRST  # Calls of at least this pace ask the driver for an event.
        self.trusts_events = not (kind.out_of_order or driver.polls_only_markers)
        self.expose(0 if queue is None else 1)
        if queue is not None:
            self.take_queue(queue)

    def expose(self, change: int) -> None:
        """Count users who have its queue. A marker would also wait for the work of those."""
        self.exposures += change
        is_plain = not (self.out_of_order or self.kind.profiling or self.exposures)
        self.tracks_from = FIRST if is_plain and self.driver.markers_tell_failures else LIGHT
        self.is_quiet = not (self.exposures or self.calls)

    def take_queue(self, queue: Handle) -> None:
        self.queue, self.is_open, self.limit = queue, True, self.sent + self.share

    def open(self) -> Handle:
        """Gated. Return the driver queue."""
        if not self.is_open:
            self.take_queue(self.driver.create_queue(*self.kind))
        return self.queue

    def held_up_by(self) -> Point | None:
        """If its commands wait for room, here or in a backlog, return a call whose end helps."""
        last = self.backlogged
        if last is not None and last.waits_for_backlog and last.state == HELD:
            return self.calls[0] if self.calls else last
        return self.calls[0] if self.waiting and self.calls else None

    def mark_behind(self, point: Point) -> Mark:
        """Return the first mark from ``point`` on. There must be one."""
        return next(mark for mark in self.marks if mark[0].number >= point.number)

    def take_events(self) -> list[Completion]:
        """Forget all its calls, and return their events."""
        events = [event for _, _, own, _ in self.marks for event in own] + self.events
        self.calls.clear()
        self.marks.clear()
        self.events = []
        return events

    def has_news(self, can_mark: bool) -> bool:
        """Whether a call has ended, or needs a mark so that its end shows. Safe in any thread."""
        try:
            if can_mark and self.calls[-1].number > self.marked:
                return True
            return any(end.is_done() for _, end, _, _ in self.marks[:1])
        except Exception:  # It has failed, or the loop has just retired it. The loop will know.
            return True


class LaneUser(Lifetime):
    """The lifetime of a queue, as far as it has a lane."""

    lane: Lane | None

    def take_lane(self) -> Lane:
        raise NotImplementedError


class LanePool:
    """Lends lanes to queues, so that opening a scope makes no driver call."""

    def __init__(self, driver: Driver, share: int, *, profile_all: bool) -> None:
        self._driver = driver
        self._share = share
        self._profile_all = profile_all
        self._lanes: dict[Kind, list[Lane]] = {}
        self._free: dict[Kind, list[Lane]] = {}

    def create(self, name: str, kind: Kind, queue: Handle | None = None) -> Lane:
        """Make a lane that is not the pool's."""
        if self._profile_all and queue is None:
            kind = kind._replace(profiling=True)
        return Lane(name, kind, self._driver, self._share, queue)

    def take(self, kind: Kind) -> Lane:
        if self._profile_all:
            kind = kind._replace(profiling=True)
        if free := self._free.get(kind):
            lane = free.pop()
        elif len(lanes := self._lanes.setdefault(kind, [])) < MAX_LANES:
            lane = self.create(f"queue {sum(map(len, self._lanes.values()))}", kind)
            lanes.append(lane)
        else:
            lane = min(lanes, key=lambda lane: (lane.users, len(lane.calls)))
        lane.users += 1
        return lane

    def give(self, lane: Lane) -> None:
        lane.users -= 1
        if not lane.users:
            if lane.exposures:
                lane.expose(-lane.exposures)
            self._free.setdefault(lane.kind, []).append(lane)
