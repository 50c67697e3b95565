"""Urgent requests beside bulk work, and a timeout over a queue of kernels."""

from __future__ import annotations

import statistics
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from itertools import repeat
from time import perf_counter
from typing import NamedTuple

import numpy as np
import trio

from aclasync import Context, Kernel, Scope, Tensor

from .harness import KERNELS, MIB, OURS, Goal, Rig, Row, check

_BACKLOG = 0.005
_SOURCE = """
__kernel void bulk(__global float *y, int rounds)
{
    float sum = y[get_global_id(0)];
    for (int round = 0; round < rounds; round++) sum = sum * 0.999f + 1;
    y[get_global_id(0)] = sum;
}
"""
_SECONDS = 1.2  # Each measurement takes this long.
_PAIRS = 3  # The bulk work runs so many times alone, and beside urgent work, in turn.

Tick = Callable[[], None]
Bulk = Callable[[Context, "Load", Tick], Awaitable[None]]


class Load(NamedTuple):
    """A kernel that fills the device for about a millisecond for each ``rounds``."""

    kernel: Kernel
    items: int
    rounds: int

    def launch(self, scope: Scope, y: Tensor, milliseconds: float) -> Awaitable[object]:
        rounds = max(int(self.rounds * milliseconds), 1)
        return scope.launch(self.kernel, y, rounds, global_size=self.items, local_size=64)


async def _load_for(ctx: Context, is_gpu: bool, rounds: int = 0) -> Load:
    load = Load((await ctx.build(_SOURCE)).bulk, MIB if is_gpu else 2048, rounds or 200)
    y = await ctx.zeros(load.items, np.float32)
    await load.launch(ctx, y, 1)
    for _ in range(0 if rounds else 3):
        began = perf_counter()
        await load.launch(ctx, y, 10)
        load = load._replace(rounds=int(load.rounds * 0.01 / (perf_counter() - began)))
    return load


async def _clients(count: int, milliseconds: float, ctx: Context, load: Load, tick: Tick) -> None:
    async def client() -> None:
        async with ctx.open_scope() as scope:
            y = await scope.zeros(load.items, np.float32)
            while True:
                await [load.launch(scope, y, milliseconds) for _ in range(2)][-1]
                tick()

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(client)


async def _transfers(ctx: Context, load: Load, tick: Tick) -> None:
    async def client(array: np.ndarray) -> None:
        tensor = await ctx.upload(array)
        while True:
            await tensor.write(array)
            await tensor.read(out=array)
            tick()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(client, await ctx.empty_pinned(256 * MIB, np.uint8))
        nursery.start_soon(client, np.ones(256 * MIB, np.uint8))


async def _recorded_stream(ctx: Context, load: Load, tick: Tick) -> None:
    async def process(scope: Scope, frame: np.ndarray) -> np.ndarray:
        load.launch(scope, y := await scope.upload(frame), 2)
        return await y.read()

    recording = await ctx.record(process, frame := np.ones(load.items, np.float32))
    async with ctx.stream(recording, repeat(frame)) as results:
        async for _ in results:
            tick()


async def _long_replay(ctx: Context, load: Load, tick: Tick) -> None:
    async def step(scope: Scope, y: Tensor) -> None:
        load.launch(scope, y, 1)

    async with ctx.open_scope() as scope:
        y = await scope.zeros(load.items, np.float32)
        recording = await scope.record(step, y)
        while True:
            await scope.replay(recording, y, times=150)
            tick()


async def _beside(
    rig: Rig, bulk: Bulk, rounds: int, *, is_urgent: bool
) -> tuple[list[float], float]:
    """Return the seconds of each urgent request, and those of one unit of the bulk work."""
    ticks, latencies, data = list[float](), list[float](), np.ones(1024, np.float32)
    async with Context(device=rig.ctx.cl_device) as ctx, trio.open_nursery() as nursery:
        load, affine = await _load_for(ctx, rig.is_gpu, rounds), (await ctx.build(KERNELS)).affine

        async def request() -> float:
            began = perf_counter()
            async with ctx.open_scope(priority=1) as scope:
                x = await scope.upload(data)
                scope.launch(affine, x, x, 2.0, over=x)
                check((await x.read())[-1] == 3, "an urgent request")
            return perf_counter() - began

        if is_urgent:
            await request()
        nursery.start_soon(bulk, ctx, load, lambda: ticks.append(perf_counter()))
        while len(ticks) < 2:  # noqa: ASYNC110
            await trio.sleep(0.01)
        began = perf_counter()
        while perf_counter() < began + _SECONDS:
            latencies += [await request()] if is_urgent else []
            await trio.sleep(0.007)
        nursery.cancel_scope.cancel()
    # Units end in bursts, so their rate is the slope of a line through them all.
    return latencies, float(np.polyfit(range(len(ticks)), ticks, 1)[0])


async def _row(rig: Rig, name: str, bulk: Bulk, rounds: int, percent: int, most: float) -> Row:
    latencies, speeds = list[float](), list[float]()
    for _ in range(_PAIRS):
        _, alone = await _beside(rig, bulk, rounds, is_urgent=False)
        more, shared = await _beside(rig, bulk, rounds, is_urgent=True)
        latencies += more
        speeds.append(alone / shared)
    row = Row(f"an urgent request beside {name}", "ms", {OURS: [1e3 * each for each in latencies]})
    row.goals.append(Goal(f"ms for {percent}%", 1e3 * np.percentile(latencies, percent), most=most))
    row.goals.append(Goal("of the bulk's speed alone", statistics.median(speeds), least=0.9))
    return row


async def _timeout(rig: Rig, rounds: int, milliseconds: float = 8) -> Row:
    async def overshoot(backlog: float | None) -> float:
        async with Context(device=rig.ctx.cl_device, backlog=backlog) as ctx:
            load, began = await _load_for(ctx, rig.is_gpu, rounds), perf_counter()
            with trio.move_on_after(0.05):
                async with ctx.open_scope() as scope:
                    y = await scope.zeros(load.items, np.float32)
                    for _ in range(100):
                        load.launch(scope, y, milliseconds)
                    await y.read()
            return 1e3 * (perf_counter() - began - 0.05)

    samples = {
        OURS: [await overshoot(_BACKLOG) for _ in range(3)],
        "no backlog": [await overshoot(None)],
    }
    row = Row(f"past a timeout over 100 kernels of {milliseconds:g} ms", "ms", samples)
    most = 1e3 * _BACKLOG + 2 * milliseconds
    row.goals.append(Goal("ms", statistics.median(samples[OURS]), most=most))
    return row


async def sharing(rig: Rig) -> AsyncIterator[Row]:
    rounds = (await _load_for(rig.ctx, rig.is_gpu)).rounds
    for count, milliseconds in ((12, 5), (64, 1)):
        name, most = f"{count} clients with kernels of {milliseconds} ms", 7 + 2 * milliseconds
        yield await _row(rig, name, partial(_clients, count, milliseconds), rounds, 95, most)
    yield await _row(rig, "transfers of 256 MiB", _transfers, rounds, 99, 25)
    yield await _row(rig, "a recorded stream", _recorded_stream, rounds, 99, 25)
    yield await _row(rig, "a long replay", _long_replay, rounds, 99, 25)
    yield await _timeout(rig, rounds)
