"""Gives a device's driver only a little work at a time, so that urgent work can pass the rest."""

from __future__ import annotations

import math
from collections import Counter, deque
from time import perf_counter
from typing import NamedTuple, cast

from .._core.command import Point
from .._core.costs import Costs, Work
from .._core.states import DONE, SUBMITTED
from .._core.urgency import Turns
from .lanes import Lane

DEFAULT = 0.005  # The first use of a priority sets a backlog of this many seconds.
_FEWEST = 2  # With fewer calls, the device would rest between any two.
_MOST = 32  # Data can make a kernel slow with no warning, and then no more than these are queued.


class _Call(NamedTuple):
    point: Point
    cost: Work
    seconds: float  # It is expected to take this long.
    priority: int


class Backlog:
    """The calls that the driver of one device has, and the commands that wait for room there.

    The driver's own timing would need special queues, so calls are timed from the host. Whatever
    time passes is shared equally among the lanes that are busy, as the device shares itself.
    """

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.waiting = Turns()
        self._costs = Costs()
        self._calls: dict[Lane, deque[_Call]] = {}
        self._counts: Counter[int] = Counter()  # These two go by priority.
        self._seconds: dict[int, float] = {}
        self._clock = 0.0  # Each busy lane has had the device for as long as this has advanced.
        self._since: dict[Lane, float] = {}  # This has the clock at the start of each lane's first.
        self._last = 0.0

    @property
    def seconds(self) -> float:
        """How long the work that the driver has is expected to take."""
        return sum(self._seconds.values())

    def has_room(self, cost: Work, priority: int) -> bool:
        """Less urgent calls do not count."""
        count, seconds = 0, 0.0
        for level, calls in self._counts.items():
            if level >= priority:
                count, seconds = count + calls, seconds + self._seconds[level]
        if not _FEWEST <= count < _MOST:
            return count < _FEWEST or self.limit == math.inf
        return seconds + self._costs.seconds(cost) <= self.limit

    def admits(self, cost: Work, priority: int) -> bool:
        """Whether a new call may go now. It passes only commands that are less urgent."""
        first = self.waiting.first()
        return (first is None or first.priority < priority) and self.has_room(cost, priority)

    def shares_for(self, cost: Work) -> float:
        """Return how many shares of the backlog it takes. Two of those fit at once."""
        return 0.0 if self.limit == math.inf else _FEWEST * self._costs.seconds(cost) / self.limit

    def add(self, point: Point, lane: Lane, cost: Work, priority: int) -> None:
        """The driver has got a call. Behind a user's own work it might keep its room for ever."""
        if lane.waits and _is_behind_users(lane):
            return
        self._advance()
        seconds = min(self._costs.seconds(cost), self.limit, 1e3)
        if lane not in self._calls:
            self._calls[lane], self._since[lane] = deque(), self._clock
        self._calls[lane].append(_Call(point, cost, seconds, priority))
        self._counts[priority] += 1
        self._seconds[priority] = self._seconds.get(priority, 0.0) + seconds

    def note_ends(self, *, is_watched: bool) -> None:
        """Time the calls that have ended. Unless ``is_watched``, that may have been long ago."""
        for lane in [lane for lane, calls in self._calls.items() if calls[0].point.state >= DONE]:
            self._advance()
            calls, ended = self._calls[lane], list[_Call]()
            while calls and calls[0].point.state >= DONE:
                ended.append(calls.popleft())
            took, self._since[lane] = self._clock - self._since[lane], self._clock
            expected = sum([call.seconds for call in ended])
            for call in ended:
                share = call.seconds / expected if expected else 1.0
                self._costs.learn(call.cost, took * share, is_exact=is_watched)
                self._forget(call)
            if not calls:
                del self._calls[lane], self._since[lane]

    def _forget(self, call: _Call) -> None:
        self._counts[call.priority] -= 1
        self._seconds[call.priority] -= call.seconds
        if not self._counts[call.priority]:
            del self._counts[call.priority], self._seconds[call.priority]

    def _advance(self) -> None:
        now = perf_counter()
        if self._calls:
            self._clock += (now - self._last) / len(self._calls)
        self._last = now


def _is_behind_users(lane: Lane) -> bool:
    """Whether a lane follows calls of an exposed one, directly or through others."""
    lanes = [lane]
    for each in lanes:
        for _, point in each.waits:
            if point.state == SUBMITTED and (other := cast("Lane", point.place)) not in lanes:
                if other.exposures:
                    return True
                lanes.append(other)
    return False
