"""Where commands run: driver queues (lanes) and groups of threads (crews)."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from .._backend.protocol import Driver
from .._core.command import Command

# How many commands one driver queue may have. NVIDIA's enqueue blocks at the 341st.
SHARE = 128
# How many driver queues of one kind a device gets. Past that, aclasync's queues share them.
MAX_LANES = 64
FOREIGN = "pyopencl events"  # the lane in which users' own events are watched

Kind = tuple[int, bool, bool]  # device, out of order, profiling


class Lane:
    """A driver queue, with the commands that it has and those that wait for room in it."""

    __slots__ = (
        "backlog",
        "flush",
        "inflight",
        "is_done",
        "is_released",
        "kind",
        "load",
        "name",
        "out_of_order",
        "profiling",
        "queue",
        "rests_until",
        "share",
        "users",
    )

    def __init__(
        self,
        name: str,
        kind: Kind,
        is_done: Callable[[Any], bool],
        flush: Callable[[Any], None],
        queue: Any = None,
    ) -> None:
        self.name = name
        self.kind = kind
        _, self.out_of_order, self.profiling = kind
        self.is_done = is_done
        self.flush = flush
        self.queue = queue  # made at first use
        self.is_released = False  # its queue was a user's, and has been given back
        self.share = SHARE
        self.load = 0  # driver calls that the commands in flight came to, beyond one each
        self.users = 0
        self.rests_until = 0.0  # when it may next be searched, if that takes long
        self.inflight: deque[Command] = deque()
        self.backlog: deque[Command] = deque()

    def has_news(self) -> bool:
        """Whether a command in flight has ended. Safe in any thread."""
        try:
            watched = tuple(self.inflight) if self.out_of_order else (self.inflight[0],)
            return any(self.is_done(command.event) for command in watched)
        except Exception:  # it failed, or the loop has just retired it: the loop will know
            return True


class ThreadLimit:
    """A limit on how many commands of one kind have a thread at a time."""

    __slots__ = ("backlog", "name", "repeatable", "running", "share")

    def __init__(self, name: str, share: int, *, repeatable: bool = False) -> None:
        self.name = name
        self.repeatable = repeatable  # its commands may be run again if they found no memory
        self.share = share
        self.running = 0
        self.backlog: deque[Command] = deque()


class LanePool:
    """Lends lanes to queues, so that opening a scope makes no driver call."""

    def __init__(self, driver: Driver, *, profile_all: bool) -> None:
        self._driver = driver
        self._profile_all = profile_all
        self._lanes: dict[Kind, list[Lane]] = {}
        self._free: dict[Kind, list[Lane]] = {}

    def create(self, name: str, kind: Kind, queue: Any = None) -> Lane:
        """Make a lane that is not the pool's."""
        if self._profile_all and queue is None:
            kind = (kind[0], kind[1], True)
        return Lane(name, kind, self._driver.is_done, self._driver.flush, queue)

    def take(self, kind: Kind) -> Lane:
        kind = (kind[0], kind[1], kind[2] or self._profile_all)
        lanes = self._lanes.setdefault(kind, [])
        if free := self._free.get(kind):
            lane = free.pop()
        elif len(lanes) < MAX_LANES:
            lane = self.create(f"queue {sum(map(len, self._lanes.values()))}", kind)
            lanes.append(lane)
        else:
            lane = min(lanes, key=lambda lane: (lane.users, len(lane.inflight)))
        lane.users += 1
        return lane

    def give(self, lane: Lane) -> None:
        lane.users -= 1
        if not lane.users:
            self._free.setdefault(lane.kind, []).append(lane)
