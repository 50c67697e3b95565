"""How cost and memory grow with the work, and how long a second build takes."""

from __future__ import annotations

import contextlib
import gc
import mmap
import threading
import tracemalloc
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from time import perf_counter

import numpy as np
import pyopencl as cl
import trio
import trio.testing

from aclasync import Context, Scope, Tensor

from .harness import KERNELS, MIB, OURS, Contestant, Goal, Rig, Row, check, compare


@contextlib.asynccontextmanager
async def _held(scope: Scope, tensor: Tensor) -> AsyncIterator[None]:
    """Hold all that uses ``tensor`` until the block ends."""
    gate = threading.Event()
    scope.run_host(lambda _: gate.wait(), writes=[tensor])
    try:
        yield
    finally:
        gate.set()


async def scaling(rig: Rig) -> AsyncIterator[Row]:
    count = rig.program.count
    one = np.ones(1, np.int32)

    async def pending(scope: Scope, n: int) -> None:
        step, total = await scope.upload(one), await scope.zeros(1, np.int32)
        async with _held(scope, total):
            for _ in range(n):
                scope.launch(count, step, total, 1, global_size=1)
        check(await total.read() == n, "pending commands")

    async def tensors(scope: Scope, n: int) -> None:
        before = rig.ctx.refcount
        kept = [await scope.empty(16, np.int32) for _ in range(n)]
        check(rig.ctx.refcount == before + len(kept), "live tensors")

    async def waiters(scope: Scope, n: int) -> None:
        total = await scope.zeros(1, np.int32)
        async with trio.open_nursery() as nursery, _held(scope, total):
            event = scope.fill(total, 5)
            for _ in range(n):
                nursery.start_soon(event.wait)
            await trio.lowlevel.checkpoint()
        check(await total.read() == 5, "waiters")

    async def views(scope: Scope, n: int) -> None:
        table = await scope.empty((n, 4), np.int32)
        async with _held(scope, table):
            for row in range(n):
                scope.fill(table[row], row)
        check(np.array_equal((await table.read())[:, 3], np.arange(n)), "views")

    async def readers(scope: Scope, n: int) -> None:
        shared, table = await scope.upload(one), await scope.empty((n, 1), np.int32)
        async with _held(scope, shared):
            for row in range(n):
                scope.copyto(table[row], shared)
            scope.fill(shared, 0)
        check((await table.read()).sum() == n, "readers")

    async def rows_then_wholes(scope: Scope, n: int) -> None:
        table = await scope.empty((n // 2, 1), np.int32)
        copy = await scope.empty(table.shape, table.dtype)
        async with _held(scope, table):
            for row in range(n // 2):
                scope.fill(table[row], row)
            for _ in range(n // 2):
                scope.copyto(copy, table)
        check(np.array_equal((await copy.read())[:, 0], np.arange(n // 2)), "rows, then wholes")

    async def finishes(scope: Scope, n: int) -> None:
        total = await scope.zeros(1, np.int32)

        async def fill_and_finish() -> None:
            scope.fill(total, 5)
            await scope.finish()

        async with trio.open_nursery() as nursery, _held(scope, total):
            for _ in range(n):
                nursery.start_soon(fill_and_finish)
            await trio.lowlevel.checkpoint()
        check(await total.read() == 5, "finishes")

    async def cancelled_scopes(scope: Scope, n: int) -> None:
        total = await scope.zeros(1, np.int32)

        async def job() -> None:
            async with scope.open_scope() as child:
                await child.fill(total, 5)

        async with total.map("r"), trio.open_nursery() as nursery:
            for _ in range(n // 5):
                nursery.start_soon(job)
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
        check(await total.read() == 0, "cancelled scopes")

    async def reservations(scope: Scope, n: int) -> None:
        async def job(parent: Scope, children: int) -> None:
            async with parent.open_scope(reserve=64) as child:
                for _ in range(children):
                    child.start_soon(job, child, 0)

        async with trio.open_nursery() as nursery:
            for _ in range(n // 5):
                nursery.start_soon(job, scope, 2)
        check(rig.ctx.statistics().bytes_reserved == 0, "nested reservations")

    async def open_maps(scope: Scope, n: int) -> None:
        table = await scope.zeros((n // 5, 1), np.int32)
        for row in [await table[row].map() for row in range(n // 5)]:
            row += 1
            await table.unmap(row)
        check((await table.read()).all(), "open maps")

    async def user_events(scope: Scope, n: int) -> None:
        table = await scope.zeros((n // 5, 1), np.int32)
        events = [cl.UserEvent(rig.ctx.cl_context) for _ in range(n // 5)]
        fills = [scope.fill(table[row], 1, wait_for=[event]) for row, event in enumerate(events)]
        for event, fill in zip(events, fills, strict=True):
            event.set_status(cl.command_execution_status.COMPLETE)
            await fill
        check((await table.read()).all(), "user events")

    def each(
        work: Callable[[Scope, int], Awaitable[None]], n: int, *, collect: bool = True
    ) -> Contestant:
        async def run() -> float:
            (gc.enable if collect else gc.disable)()
            began = perf_counter()
            async with rig.ctx.open_scope() as scope:
                await work(scope, n)
            gc.enable()
            return (perf_counter() - began) / n

        return run

    for name, work in {
        "pending commands": pending,
        "waiters for one event": waiters,
        "views of one tensor": views,
        "readers of one tensor": readers,
        "live tensors": tensors,
        "writes of rows, then readers of the whole": rows_then_wholes,
        "tasks in finish()": finishes,
        "a fifth as many scopes, cancelled behind a map": cancelled_scopes,
        "a fifth as many nested reservations": reservations,
        "a fifth as many open maps of one tensor": open_maps,
        "a fifth as many user events, set in turn": user_events,
    }.items():
        sizes = {"5,000": each(work, 5_000), "50,000": each(work, 50_000)}
        sizes["50,000, collector off"] = each(work, 50_000, collect=False)
        row = await compare(f"{name}, for each", "µs", 3, sizes, warm_up=1)
        growth = row.median("50,000") / row.median("5,000")
        row.goals.append(Goal("cost of each at 10 times as many", growth, most=2))
        growth = row.median("50,000, collector off") / row.median("5,000")
        row.goals.append(Goal("at 10 times as many, with the collector off", growth))
        yield row

    async def recorded_rows(scope: Scope, n: int) -> None:
        async def batch(scope: Scope, rows: list[np.ndarray], outs: list[np.ndarray]) -> None:
            for row, out in zip(rows, outs, strict=True):
                await (await scope.upload(row)).read(out)

        rows, outs = np.ones((n, 4), np.int32), np.zeros((n, 4), np.int32)
        args = list(rows), list(outs)
        await (await scope.record(batch, *args))(*args)
        check(np.array_equal(rows, outs), "recorded rows")

    sizes = {"500": each(recorded_rows, 500), "5,000": each(recorded_rows, 5_000)}
    name = "rows that one recording uploads and reads, for each"
    row = await compare(name, "µs", 3, sizes, warm_up=1)
    growth = row.median("5,000") / row.median("500")
    row.goals.append(Goal("cost of each at 10 times as many", growth, most=2))
    yield row


def _resident_mib() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / MIB


def _figure(name: str, unit: str, value: float, most: float | None) -> Row:
    return Row(name, unit, {OURS: [value]}, [Goal(unit, value, most=most)])


async def memory(rig: Rig) -> AsyncIterator[Row]:
    async with Context(device=rig.ctx.cl_device) as ctx:
        count = (await ctx.build(KERNELS)).count
        step, total = await ctx.upload(np.ones(1, np.int32)), await ctx.zeros(1, np.int32)

        async def launches(n: int) -> None:
            for _ in range(n // 1000):
                for _ in range(1000):
                    ctx.launch(count, step, total, 1, global_size=1)
                await ctx.finish()

        async def scopes(n: int) -> None:
            for _ in range(n):
                async with ctx.open_scope() as scope:
                    scope.copyto(await scope.empty(1, np.int32), step)

        for name, work, n in (
            ("a million launches", launches, 10**6),
            ("100,000 scopes", scopes, 10**5),
        ):
            await work(n // 20)
            before = _resident_mib()
            await work(n)
            yield _figure(f"growth of the process over {name}", "MiB", _resident_mib() - before, 8)
        check(await total.read() == 1_050_000, "a million launches")

        async with _held(ctx, total):
            tracemalloc.start()
            for _ in range(20_000):
                ctx.launch(count, step, total, 1, global_size=1)
            size = tracemalloc.get_traced_memory()[0] / 20_000
            tracemalloc.stop()
        await ctx.finish()
        yield _figure("a held launch with 3 arguments", "bytes", size, 1100)

    limit, frame = 64 * MIB, np.ones(2 * MIB, np.float32)
    async with Context(device=rig.ctx.cl_device, memory_limit=limit) as ctx:
        affine = (await ctx.build(KERNELS)).affine

        async def process(scope: Scope, _: int) -> np.ndarray:
            x, y = await scope.upload(frame), await scope.empty(frame.shape, frame.dtype)
            scope.launch(affine, x, y, 2.0, global_size=x.size)
            return await y.read()

        async with ctx.stream(process, range(20 * limit // frame.nbytes)) as results:
            async for result in results:
                check((result == 3).all(), "a stream under a limit")
    peak = ctx.statistics().peak_bytes / MIB
    yield _figure("peak while 1,280 MiB stream through a limit of 64", "MiB", peak, 64)


async def builds(rig: Rig) -> AsyncIterator[Row]:
    """Each build has a new context, so the second is as another process would have it."""
    source = ""

    async def build() -> float:
        async with Context(device=rig.ctx.cl_device) as ctx:
            began = perf_counter()
            program = await ctx.build(source)
            seconds = perf_counter() - began
        check(len(program.kernels) == len(rig.program.kernels) + 1, "a build")
        return seconds

    async def first() -> float:
        nonlocal source
        source = f"{KERNELS.read_text()}__kernel void k{uuid.uuid4().hex}(__global int *x) {{}}"
        return await build()

    row = await compare("build a program", "ms", 3, {"the first build": first, OURS: build})
    row.speedup("the first build")
    yield row
