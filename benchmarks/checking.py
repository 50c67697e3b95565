"""What ``check=True`` costs, and how near `Scope.tune` comes to an exhaustive search."""

from __future__ import annotations

import os
import statistics
import tempfile
from collections.abc import AsyncIterator
from itertools import product
from time import perf_counter
from unittest import mock

import numpy as np

from aclasync import Context, Kernel, Queue

from .harness import KERNELS, MIB, OURS, Contestant, Goal, Rig, Row, check, compare

_UNCHECKED = "unchecked"
_SOURCE = """
__kernel void convolve(__global const float *x, __global float *y, int width, int height)
{
    int i = get_global_id(0), j = get_global_id(1);
    if (i >= width || j >= height) return;
    float sum = 0;
    for (int b = -2; b <= 2; b++)
        for (int a = -2; a <= 2; a++)
            sum += x[clamp(j + b, 0, height - 1) * width + clamp(i + a, 0, width - 1)];
    y[j * width + i] = sum;
}

__kernel void transpose(__global const float *x, __global float *y, int width, int height)
{
    int i = get_global_id(0), j = get_global_id(1);
    if (i < width && j < height) y[i * height + j] = x[j * width + i];
}
"""


async def _awaited_launches(ctx: Context, size: int) -> Contestant:
    kernel, x = (await ctx.build(KERNELS)).affine, await ctx.zeros(size, np.float32)
    y = await ctx.empty(size, np.float32)

    async def run() -> float:
        began = perf_counter()
        for _ in range(10):
            await ctx.launch(kernel, x, y, 2.0, over=y)
        seconds = perf_counter() - began
        check(await y[-1].read() == 1, "a checked launch")
        return seconds / 10

    return run


async def _cost(rig: Rig, nbytes: int, most: float | None) -> Row:
    async with Context(device=rig.ctx.cl_device, check=True) as checked:
        contestants = {
            OURS: await _awaited_launches(checked, nbytes // 4),
            _UNCHECKED: await _awaited_launches(rig.ctx, nbytes // 4),
        }
        row = await compare(f"a checked launch on {nbytes >> 10:,} KiB", "µs", 7, contestants)
    row.slowdown(_UNCHECKED, most)
    return row


async def _tuning(rig: Rig, kernel: Kernel, queue: Queue, height: int, width: int) -> Row:
    async with rig.ctx.open_scope() as scope:
        x, y = [await scope.zeros((height, width), np.float32) for _ in range(2)]

        async def seconds_with(size: tuple[int, ...] | None, rounds: int) -> float:
            options = {"over": x, "local_size": size, "round_up": size is not None}
            events = [queue.launch(kernel, x, y, width, height, **options) for _ in range(rounds)]  # type: ignore[arg-type]
            await queue.finish()
            return statistics.median(event.duration for event in events)

        with (
            tempfile.TemporaryDirectory() as empty,
            mock.patch.dict(os.environ, ACLASYNC_CACHE_DIR=empty),
        ):
            began = perf_counter()
            tuned = await scope.tune(kernel, x, y, width, height, over=x, round_up=True)
            took = perf_counter() - began
        lengths = [
            [n for n in range(1, 1025) if not total % n or n.bit_count() == 1]
            for total in (width, height)
        ]
        sizes = [(a, b) for a, b in product(*lengths) if a * b <= kernel.max_work_group_size]
        survey = sorted([(await seconds_with(size, 3), size) for size in sizes])
        best = min([(await seconds_with(size, 15), size) for _, size in survey[:8]])[1]
        named = {OURS: tuned, f"the best of {len(sizes)}": best, "the driver's choice": None}
        contestants = {
            name: lambda size=size: seconds_with(size, 9) for name, size in named.items()
        }
        name = f"{kernel.name} on {height} x {width}, tuned to {tuned}"
        row = await compare(name, "µs", 5, contestants)
    row.slowdown(list(named)[1], 1.05)
    row.speedup("the driver's choice")
    row.goals.append(Goal("seconds to tune", took, most=2))
    return row


async def checking(rig: Rig) -> AsyncIterator[Row]:
    yield await _cost(rig, 16 * MIB, 10)
    yield await _cost(rig, 4096, None)
    if rig.is_gpu:  # A CPU driver compiles for each size, so no search there is exhaustive.
        program, queue = await rig.ctx.build(_SOURCE), await rig.ctx.queue(profiling=True)
        for kernel, shape in product(
            (program.convolve, program.transpose), ((4096, 4096), (3000, 2001))
        ):
            yield await _tuning(rig, kernel, queue, *shape)
