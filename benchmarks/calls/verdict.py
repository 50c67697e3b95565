"""The goals of this group's rows, and their summary for the console."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from ..harness import OURS, Goal, Row
from .case import ASYNCIO, PYOPENCL

ANYIO = "anyio's to_thread"
_LOOPS = "asyncio's time against trio's"


def _peer(row: Row) -> str | None:
    """Return the fastest of the peer's forms."""
    peers = [name for name in row.samples if name not in (OURS, ASYNCIO, ANYIO)]
    return min(peers, key=row.median, default=None)


def judge(row: Row, least: float | None) -> Row:
    """Add the goals. The one against the peer comes first."""
    if peer := _peer(row):
        row.speedup(peer, least)
    if ANYIO in row.samples:
        speed = row.median(ANYIO) / row.median(ASYNCIO)
        row.goals.append(Goal(f"asyncio's speed against {ANYIO}", speed, least))
    if ASYNCIO in row.samples:
        row.goals.append(Goal(_LOOPS, row.median(ASYNCIO) / row.median(), most=1.3))
    return row


def _rank(row: Row) -> tuple[bool, float]:
    """Rows with a goal go first, by the share of it that they reach; the others go by speed."""
    if not _peer(row):
        return True, math.inf
    speed = row.goals[0]
    return speed.least is None, speed.value / (speed.least or 1)


def _ratio(goal: Goal | None) -> str:
    return f"{goal.value:.2f}x{' ' if goal.met else '!'}" if goal else "- "


def summary(rows: Sequence[Row]) -> str:
    table = [("the worst first; ! is a miss", "our µs", "peer's µs", "speed ", "goal", "asyncio ")]
    speeds = []
    for row in sorted(rows, key=_rank):
        peer = _peer(row)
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
