"""Measure aclasync and its peers side by side, and write the table and the plot.

The console also shows each goal, and the exit status is an error if one is missed.
"""

from __future__ import annotations

import argparse
import importlib.util
import secrets
from functools import partial
from pathlib import Path

import pyopencl as cl
import trio

from . import (
    calls,
    checking,
    frames,
    growth,
    interfaces,
    launches,
    ops,
    ops_axes,
    pipelines,
    recordings,
    report,
    reuse,
    sharing,
    transfers,
)
from .calls.bytecodes import bytecodes
from .calls.user_thread import user_thread
from .harness import Row, open_rig

GROUPS = {
    group.__name__: group
    for group in (
        growth.memory,  # first, while nothing else is still giving memory back
        calls.calls,
        user_thread,
        bytecodes,
        launches.tiny,
        launches.waits,
        transfers.large,
        frames.frames,
        pipelines.streams,
        recordings.recordings,
        reuse.reuse,
        checking.checking,
        sharing.sharing,
        ops.ops,
        ops_axes.axes,
        interfaces.interfaces,
        growth.builds,
        growth.scaling,
        launches.idle,
    )
}


async def measure(
    names: list[str], options: calls.Options
) -> tuple[cl.Device, dict[str, list[Row]]]:
    groups = GROUPS | {
        group.__name__: partial(group, options=options)
        for group in (calls.calls, user_thread, bytecodes)
    }
    rows: dict[str, list[Row]] = {name: [] for name in names}
    async with open_rig() as rig:
        device = rig.ctx.cl_device
        if "NVIDIA" in device.vendor and importlib.util.find_spec("cupy"):
            rig.cupy = importlib.import_module("cupy")
        print(report.machine(device), f"--seed {options.seed}", report.HEADER, sep="\n\n")
        for name in names:
            async for row in groups[name](rig):
                print(report.line(row, with_goals=True), flush=True)
                rows[name].append(row)
    return device, rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, help="the groups to run")
    parser.add_argument(
        "--rows",
        nargs="+",
        default=[],
        metavar="TEXT",
        help="run only the rows of the groups calls and bytecodes whose name contains one of these",
    )
    parser.add_argument(
        "--by-function", action="store_true", help="list each function's part in the bytecodes"
    )
    parser.add_argument("--loops", choices=["trio", "both"], default="both")
    parser.add_argument("--seed", type=int, default=secrets.randbits(32), help="for the sizes")
    parser.add_argument("--out", type=Path, default=Path("out/bench"), help="without a suffix")
    args = parser.parse_args()
    options = calls.Options(args.seed, args.rows, args.loops == "both", args.by_function)
    names = args.only or (["calls"] if args.rows else list(GROUPS))
    device, groups = trio.run(measure, names, options)
    rows = [row for group in groups.values() for row in group]
    if args.rows and not (groups.get("calls") or groups.get("bytecodes")):
        parser.error("--rows matches no row of the groups calls and bytecodes")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    lines = [report.machine(device), "", report.HEADER, *map(report.line, rows), ""]
    args.out.with_suffix(".md").write_text("\n".join(lines), "utf-8")
    plotted = [row for name in groups if name not in ("calls", "axes") for row in groups[name]]
    report.plot(plotted or rows, device.name.strip(), args.out.with_suffix(".png"))
    if "calls" in groups:
        print(f"\n--seed {args.seed}", calls.summary(groups["calls"]), sep="\n", flush=True)
    if missed := [row for row in rows if not all(goal.met for goal in row.goals)]:
        raise SystemExit(f"{len(missed)} of {len(rows)} rows missed a goal")


main()
