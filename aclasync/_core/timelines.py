"""Questions about the calls that the driver has.

An allocation remembers only which lanes may have calls on it, and the highest number that those
can have. A lane is short, so whatever else there is to know is found by looking along it.
"""

from __future__ import annotations

from collections.abc import Iterable

from .command import MOVE, WRITES, Allocation, Kept, Point, Timeline, Use
from .states import SUBMITTED


def points_ahead(use: Use, but: Timeline | None = None) -> list[Point]:
    """Return the last point that conflicts with ``use`` on each lane, ``but`` for one."""
    allocation, lo, hi, mode = use
    found: list[Point] = []
    if lo < hi:
        writes = mode & WRITES
        newest = allocation.used if writes else allocation.written
        if allocation.is_coarse:
            lo, hi = 0, allocation.nbytes
        for lane in allocation.lanes:
            if lane.calls and lane.calls[0].number <= newest and lane is not but:
                found += _last_conflict(lane, newest, allocation, lo, hi, writes)
        if allocation.earlier:
            found += [point for point in _still_earlier(allocation) if point.place is not but]
    return found


def _last_conflict(
    lane: Timeline, newest: int, allocation: Allocation, lo: int, hi: int, writes: int
) -> tuple[Point, ...]:
    for point in reversed(lane.calls):
        if point.number <= newest:
            for used, start, end, mode in point.action.uses:
                if used is allocation and lo < end > start < hi and (writes or mode & WRITES):
                    return (point,)
    return ()


def _still_earlier(allocation: Allocation) -> list[Point]:
    allocation.earlier = earlier = [p for p in allocation.earlier if p.state == SUBMITTED]
    return earlier


def enter(use: Use, lane: Timeline) -> list[Point]:
    """Note that a call on ``lane`` will use some bytes. Return the points that it must follow."""
    allocation = use[0]
    lanes, is_alone = [lane], not lane.out_of_order
    for other in allocation.lanes:
        if other is not lane and other.calls and other.calls[0].number <= allocation.used:
            lanes.append(other)
            is_alone = False
    for point in allocation.earlier:
        if point.place is not lane and point.state == SUBMITTED:
            is_alone = False
    allocation.lanes = lanes
    if is_alone:
        is_held_up = allocation.commands or allocation.invalid or allocation.unwritten
        allocation.lane = None if is_held_up or use[3] == MOVE else lane
        return []
    allocation.lane = None
    return points_ahead(use, None if lane.out_of_order else lane)


def last_uses(allocation: Allocation) -> list[Point]:
    """Return the last point that uses any of an allocation, on each lane."""
    found, newest = [], allocation.used
    for lane in allocation.lanes:
        if (calls := lane.calls) and calls[0].number <= newest:
            for point in reversed(calls):
                if point.number == newest or (point.number < newest and _uses(point, allocation)):
                    found.append(point)
                    break
    return found


def _uses(point: Point, allocation: Allocation) -> bool:
    for use in point.action.uses:  # noqa: SIM110  (A generator would take three times as long.)
        if use[0] is allocation:
            return True
    return False


def last_calls(queue: Kept, newest: int) -> list[Point]:
    """Return a queue's last point on each lane, of those that were called up to ``newest``."""
    found = []
    for lane in queue.lanes:
        for point in reversed(lane.calls):
            if point.queue is queue and (point.number <= newest or point.serial <= newest):
                found.append(point)
                break
    return found


def points_keeping(kept: Kept, lanes: Iterable[Timeline], since: int) -> list[Point]:
    """Return all points that keep something open which did not exist at the number ``since``."""
    found = []
    for lane in lanes:
        for point in reversed(lane.calls):
            if point.number <= since:
                break
            if point.queue is kept or kept in point.action.keeps:
                found.append(point)
    return found
