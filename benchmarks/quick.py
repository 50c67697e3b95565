"""Measure just the usual calls, on both loops, and print a line for each as it is measured.

The exit status is an error if a goal is missed. To measure another version with these same rows,
put a folder that holds only its package first on the path:

    mkdir old && git archive <commit> aclasync | tar -x -C old
    PYTHONPATH=old:. python -P -m benchmarks.quick --seed <the same seed>
"""

from __future__ import annotations

import argparse
import secrets
from time import perf_counter

import trio

import aclasync

from .calls import Options, user_thread, usual
from .calls.case import ASYNCIO
from .calls.loops import other_loop
from .calls.measure import measure_entries
from .calls.verdict import LOOPS, fastest_peer
from .harness import OURS, Goal, Row, open_rig


def _line(name: str, *cells: str) -> str:
    return f"{name:<40}" + "".join(f" {cell:>9}" for cell in cells)


def _goals(row: Row) -> list[Goal]:
    """Each loop is held to the row's own goal here, and not to the other loop's time."""
    return [goal for goal in row.goals if goal.what != LOOPS]


def _is_met(row: Row) -> bool:
    return all(goal.met for goal in _goals(row))


def _bound(goal: Goal, unit: str) -> str:
    if goal.least is not None:
        return f">={goal.least:g}{unit}"
    return "-" if goal.most is None else f"<={goal.most:g}{unit}"


def _describe(row: Row) -> str:
    peer, goal = fastest_peer(row), _goals(row)[0]
    sides = (OURS, ASYNCIO, peer)
    figures = [f"{row.median(side):.1f} {row.unit}" if side else "-" for side in sides]
    has_speeds = peer is not None and row.unit != "%"
    speeds = [f"{goal.value:.2f}x" for goal in _goals(row)] if has_speeds else ["-", "-"]
    bound = _bound(goal, "x" if has_speeds else f" {row.unit}")
    return _line(row.name, *figures, *speeds, bound) + ("" if _is_met(row) else "  MISSED")


async def measure(options: Options) -> list[Row]:
    rows = []

    def show(row: Row) -> None:
        print(_describe(row), flush=True)
        rows.append(row)

    async with open_rig() as rig:
        print(f"{rig.ctx.cl_device.name.strip()}, {aclasync.__path__[0]}, --seed {options.seed}")
        print(_line("", "trio", "asyncio", "pyopencl", "trio", "asyncio", "goal"), flush=True)
        with other_loop(rig) as other:
            if options.wants(user_thread.PACE):
                async for row in user_thread.rows(rig, options, other):
                    show(row)
            async for row in measure_entries(usual.ENTRIES, rig, options, other):
                show(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.quick",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--rows",
        nargs="+",
        default=[],
        metavar="TEXT",
        help="run only the rows whose name contains one of these",
    )
    parser.add_argument("--seed", type=int, default=secrets.randbits(32), help="for the sizes")
    args, began = parser.parse_args(), perf_counter()
    rows = trio.run(measure, Options(args.seed, args.rows, round_seconds=0.008))
    if not rows:
        parser.error("--rows matches no row")
    missed = sum(not _is_met(row) for row in rows)
    print(f"{missed} of {len(rows)} rows missed a goal, in {perf_counter() - began:.0f} s")
    raise SystemExit(missed > 0)


main()
