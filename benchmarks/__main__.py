"""Measure aclasync and its peers side by side, and write the table and the plot.

The console also shows each goal, and the exit status is an error if one is missed.
"""

from __future__ import annotations

import argparse
import importlib.util
from pathlib import Path

import pyopencl as cl
import trio

from aclasync import Context

from . import growth, launches, pipelines, report, transfers
from .harness import KERNELS, Plain, Rig, Row

GROUPS = {
    group.__name__: group
    for group in (
        growth.memory,  # first, while nothing else is still giving memory back
        launches.tiny,
        launches.waits,
        transfers.large,
        pipelines.streams,
        growth.builds,
        growth.scaling,
        launches.idle,
    )
}


async def measure(names: list[str]) -> tuple[cl.Device, list[Row]]:
    rows = []
    async with Context() as ctx:
        device = ctx.cl_device
        has_cupy = "NVIDIA" in device.vendor and importlib.util.find_spec("cupy")
        cupy = importlib.import_module("cupy") if has_cupy else None
        is_gpu = not device.type & cl.device_type.CPU
        rig = Rig(ctx, await ctx.build(KERNELS), Plain(device), cupy, is_gpu)
        print(report.machine(device), report.HEADER, sep="\n\n")
        for name in names:
            async for row in GROUPS[name](rig):
                print(report.line(row, with_goals=True), flush=True)
                rows.append(row)
    return device, rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--out", type=Path, default=Path("out/bench"), help="without a suffix")
    args = parser.parse_args()
    device, rows = trio.run(measure, args.only)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    lines = [report.machine(device), "", report.HEADER, *map(report.line, rows), ""]
    args.out.with_suffix(".md").write_text("\n".join(lines), "utf-8")
    report.plot(rows, device.name.strip(), args.out.with_suffix(".png"))
    if missed := [row.name for row in rows if not all(goal.met for goal in row.goals)]:
        raise SystemExit(f"goals missed: {'; '.join(missed)}")


main()
