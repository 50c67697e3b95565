"""The goals of this group's rows, and their summary for the console."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from ..harness import OURS, Goal, Row
from .case import ASYNCIO, PYOPENCL

ANYIO = "anyio's to_thread"
LOOPS = "asyncio's time against trio's"


def fastest_peer(row: Row) -> str | None:
    """Return the fastest of the peer's forms."""
    peers = [name for name in row.samples if name not in (OURS, ASYNCIO, ANYIO)]
    return min(peers, key=row.median, default=None)


def judge(row: Row, least: float | None, most_microseconds: float | None = None) -> Row:
    """Add the goals: that of trio, the same for asyncio, and one that compares the two loops."""
    if peer := fastest_peer(row):
        row.speedup(peer, least)
        if ASYNCIO in row.samples:
            its_peer = ANYIO if ANYIO in row.samples else peer
            speed = row.median(its_peer) / row.median(ASYNCIO)
            row.goals.append(Goal(f"asyncio's speed against {its_peer}", speed, least))
    else:
        for side, what in ((OURS, "µs"), (ASYNCIO, "µs on asyncio")):
            if side in row.samples:
                row.goals.append(Goal(what, row.median(side), most=most_microseconds))
    if ASYNCIO in row.samples:
        row.goals.append(Goal(LOOPS, row.median(ASYNCIO) / row.median(), most=1.3))
    return row


def _rank(row: Row) -> tuple[bool, float]:
    """Rows with a goal go first, by the share of it that they reach; the others go by speed."""
    if not fastest_peer(row):
        return True, math.inf
    speed = row.goals[0]
    return speed.least is None, speed.value / (speed.least or 1)


def _ratio(goal: Goal | None) -> str:
    return f"{goal.value:.2f}x{' ' if goal.met else '!'}" if goal else "- "


def summary(rows: Sequence[Row]) -> str:
    table = [("the worst first; ! is a miss", "our µs", "peer's µs", "speed ", "goal", "asyncio ")]
    speeds = []
    for row in sorted(rows, key=_rank):
        peer = fastest_peer(row)
        speed = row.goals[0] if peer else None
        if peer and peer.startswith(PYOPENCL):
            speeds.append(row.goals[0].value)
        table.append(
            (
                row.name,
                f"{row.median():,.1f}",
                f"{row.median(peer):,.1f}" if peer else "-",
                _ratio(speed),
                f"{speed.least:.2f}" if speed and speed.least else "-",
                _ratio(row.goals[-1] if ASYNCIO in row.samples else None),
            )
        )
    width = max(len(name) for name, *_ in table)
    lines = [name.ljust(width) + "".join(c.rjust(12) for c in cells) for name, *cells in table]
    if speeds:
        mean = statistics.geometric_mean(speeds)
        lines.append(f"Geometric mean against pyopencl, over {len(speeds)} rows: {mean:.2f}x")
    return "\n".join(lines)
