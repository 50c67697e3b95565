"""Timing the cases. Both loops stay open, so that they and the peer take turns in each round."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import AsyncIterator, Sequence
from functools import partial
from time import perf_counter

import numpy as np
import pyopencl.array as cla

from aclasync import Tensor

from .. import first_build
from ..harness import OURS, Contestant, Rig, Row, check, compare
from . import commands, data, recorded, resources, usual
from .case import ASYNCIO, PYOPENCL, TO_THREAD, Bench, Case, Entry, Options, Work
from .loops import OtherLoop, other_loop
from .verdict import ANYIO, judge

ENTRIES = [*usual.ENTRIES, *commands.ENTRIES, *data.ENTRIES, *recorded.ENTRIES, *resources.ENTRIES]
FIRST_BUILD = "first build and launch"
ROUNDS = 5


async def checked_run(bench: Bench, case: Case, side: str, work: Work, count: int) -> float:
    """Return the seconds for each of ``count`` calls, until the device has done them all."""
    plain, target, is_ours = bench.rig.plain, case.target, side == OURS
    if target and is_ours:
        await bench.scope.fill(target.tensor, 0)
    elif target:
        plain.clear(target.buffer)
    began = perf_counter()
    result = await work(count)
    if is_ours:
        await bench.scope.finish()
    else:
        plain.queue.finish()
    seconds = perf_counter() - began
    if case.expect and side != TO_THREAD:
        if target:
            result = await target.tensor.read() if is_ours else plain.fetch(target.buffer, np.int32)
        elif isinstance(result, Tensor):
            tensor, result = result, await result.read()
            await bench.scope.fill(tensor, 0)  # Its memory may serve a later result.
        elif isinstance(result, cla.Array):
            result = result.get()
        check((np.ravel(result) == np.ravel(case.expect(count))).all(), f"{side}, {count} calls")
        if isinstance(result, np.ndarray):
            result[...] = 0  # An array that is used again must not pass on its old contents.
    return seconds / count


async def _calibrated(bench: Bench, case: Case, side: str, seconds: float) -> Contestant:
    """Find how many calls fill a round, which also warms them up."""
    run = partial(checked_run, bench, case, side, case.ours if side == OURS else case.peers[side])
    count = case.least_count
    await run(count)
    while (each := await run(count)) * count < seconds / 4:
        count *= 4
    return partial(run, max(case.least_count, round(seconds / each)))


async def _measure(entry: Entry, options: Options, rig: Rig, other: OtherLoop | None) -> Row:
    async with contextlib.AsyncExitStack() as stack:
        scope = await stack.enter_async_context(rig.ctx.open_scope())
        bench = Bench(rig, scope, options.rng(entry.name), entry.band)
        case = await entry.set_up(bench)
        calibrated = partial(_calibrated, seconds=options.round_seconds)
        contestants = {side: await calibrated(bench, case, side) for side in (OURS, *case.peers)}
        if other:
            portal, its_rig = other
            child = portal.wrap_async_context_manager(portal.call(its_rig.ctx.open_scope))
            twin = Bench(its_rig, stack.enter_context(child), options.rng(entry.name), entry.band)
            case = portal.call(entry.set_up, twin)
            for name, side in ((ASYNCIO, OURS), (ANYIO, TO_THREAD)):
                if side in (OURS, *case.peers):
                    contestants[name] = other.running(portal.call(calibrated, twin, case, side))
        name = f"{entry.name} ({4 * bench.size:,} B)" if bench.size else entry.name
        row = await compare(name, "µs", ROUNDS, contestants, warm_up=0)
    most = rig.bound(entry.most_microseconds_on_gpu)
    return judge(row, rig.bound(entry.on_gpu, entry.on_cpu), most)


async def measure_entries(
    entries: Sequence[Entry], rig: Rig, options: Options, other: OtherLoop | None
) -> AsyncIterator[Row]:
    gc.freeze()  # The collection before each round would otherwise take longer than the round.
    try:
        for entry in entries:
            if options.wants(entry.name):
                yield await _measure(entry, options, rig, other)
    finally:
        gc.unfreeze()


async def _first_build(rig: Rig, options: Options) -> Row:
    """There is one round only, since each takes seconds."""
    source = first_build.source(options.rng(FIRST_BUILD))
    sides = {OURS: "trio", PYOPENCL: "pyopencl"}
    if options.with_asyncio:
        sides[ASYNCIO] = "asyncio"
    contestants = {
        name: first_build.contestant(side, rig.ctx.cl_device, source)
        for name, side in sides.items()
    }
    return judge(await compare(FIRST_BUILD, "µs", 1, contestants, warm_up=0), 1 / 1.3)


async def calls(rig: Rig, options: Options) -> AsyncIterator[Row]:
    with other_loop(rig, options.with_asyncio) as other:
        async for row in measure_entries(ENTRIES, rig, options, other):
            yield row
    if options.wants(FIRST_BUILD):
        yield await _first_build(rig, options)
