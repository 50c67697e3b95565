"""Memory that looks after itself: sizes that vary, temporaries, spilling and large teardowns."""

from __future__ import annotations

import gc
from collections.abc import AsyncIterator, Sequence
from time import perf_counter

import numpy as np
import pyopencl as cl
import trio

from aclasync import Context, Scope, Tensor

from .harness import GRID, KERNELS, MIB, OURS, Contestant, Goal, Rig, Row, check, compare

_FIXED = "one size"
_PIPELINE = "hand-written pinned pipeline"


async def _varied_sizes(rig: Rig, least: int, most: int) -> Row:
    """Both streams move the same bytes. Each has a context of its own, and so a pool of its own."""
    sizes = np.random.default_rng().integers(least // 4, most // 4, 160)
    data = np.arange(most // 4, dtype=np.int32)
    held = 0

    def contestant(ctx: Context, lengths: Sequence[int]) -> Contestant:
        async def round_trip(scope: Scope, length: int) -> np.ndarray:
            nonlocal held
            tensor = await scope.upload(data[:length])
            held = max(held, varied.statistics().bytes_in_use)
            return await tensor.read()

        async def run() -> float:
            began = perf_counter()
            async with ctx.stream(round_trip, lengths) as results:
                lasts = [result[-1] + 1 async for result in results]
            check(lasts == list(lengths), "a stream of varied sizes")
            return (perf_counter() - began) / len(lengths)

        return run

    device = rig.ctx.cl_device
    async with Context(device=device) as varied, Context(device=device) as fixed:
        same = [int(sizes.mean())] * len(sizes)
        contestants = {OURS: contestant(varied, sizes.tolist()), _FIXED: contestant(fixed, same)}
        name = f"a stream of random sizes from {least / MIB:g} to {most / MIB:g} MiB, for each"
        row = await compare(name, "µs", 5, contestants)
    row.speedup(_FIXED, 0.95)
    row.goals.append(
        Goal("peak against the most held", varied.statistics().peak_bytes / held, most=2)
    )
    return row


async def _operators(rig: Rig, count: int = 1000, size: int = MIB) -> Row:
    """Each operator has a temporary, and nothing keeps the results before the last."""
    async with Context(device=rig.ctx.cl_device) as ctx:
        kernel = (await ctx.build(KERNELS)).affine

        async def operator(x: Tensor) -> Tensor:
            temporary, y = await ctx.empty(size, x.dtype), await ctx.empty(size, x.dtype)
            ctx.launch(kernel, x, temporary, 1.0, global_size=size)
            ctx.launch(kernel, temporary, y, 1.0, global_size=size)
            temporary.close_soon()
            return y

        async def run() -> float:
            x, began = await ctx.zeros(size, np.float32), perf_counter()
            for _ in range(count):
                x = await operator(x)
            check((await x.read())[-1] == 2 * count, "a chain of operators")
            return (perf_counter() - began) / count

        row = await compare(f"a chain of {count:,} operators, for each", "µs", 3, {OURS: run}, 0)
    row.goals.append(
        Goal("tensors' worth of memory", ctx.statistics().peak_bytes / 4 / size, most=3)
    )
    return row


def _pinned_pipeline(rig: Rig, count: int, size: int) -> Contestant:
    """The data stays in pinned memory, and three queues take turns to move and change it."""
    plain, kernel = rig.plain, rig.plain.kernel("affine", np.float32)
    arrays = [plain.pinned(np.zeros(size, np.float32)) for _ in range(count)]
    slots = [(cl.CommandQueue(plain.context), plain.buffer(arrays[0])) for _ in range(3)]

    async def run() -> float:
        before, events, began = arrays[-1][-1], [], perf_counter()
        for index, array in enumerate(arrays):
            queue, buffer = slots[index % 3]
            events.append(cl.enqueue_copy(queue, buffer, array, is_blocking=False))
            kernel(queue, (size,), None, buffer, buffer, 1.0)
            events.append(cl.enqueue_copy(queue, array, buffer, is_blocking=False))
            queue.flush()
        cl.wait_for_events(events)
        seconds = perf_counter() - began
        check(arrays[-1][-1] == before + 1, _PIPELINE)
        return seconds

    return run


async def _sweep(ctx: Context, count: int, size: int) -> Contestant:
    """Each launch waits for the one before, so none can go first because its tensor is at hand."""
    kernel = (await ctx.build(KERNELS)).affine
    tensors = [await ctx.zeros(size, np.float32) for _ in range(count)]

    async def run() -> float:
        before, events, began = await tensors[-1][-1].read(), [], perf_counter()
        for tensor in tensors:
            events = [ctx.launch(kernel, tensor, tensor, 1.0, global_size=size, wait_for=events)]
        await ctx.finish()
        seconds = perf_counter() - began
        check(await tensors[-1][-1].read() == before + 1, "a sweep")
        return seconds

    return run


async def _spilling(rig: Rig) -> AsyncIterator[Row]:
    count, nbytes, device = 32, (32 if rig.is_gpu else 4) * MIB, rig.ctx.cl_device
    total = count * nbytes
    async with Context(device=device, memory_limit=total // 4, spill_limit=total) as ctx:
        contestants = {
            OURS: await _sweep(ctx, count, nbytes // 4),
            _PIPELINE: _pinned_pipeline(rig, count, nbytes // 4),
        }
        name = f"a sweep over {total >> 20:,} MiB, which is four times the limit"
        row = await compare(name, "ms", 5, contestants)
    row.speedup(_PIPELINE, rig.bound(0.95))
    yield row
    async with Context(device=device, spill_limit=total) as ctx, Context(device=device) as plain:
        without = "with no spill_limit"
        contestants = {OURS: await _sweep(ctx, 200, GRID), without: await _sweep(plain, 200, GRID)}
        row = await compare(
            "200 small launches that fit, with a spill_limit", "ms", 15, contestants
        )
    row.speedup(without, 0.95)
    yield row


async def _large_teardown(rig: Rig, count: int = 100_000) -> Row:
    gaps = []

    async def beat() -> None:
        while True:
            before = perf_counter()
            await trio.lowlevel.checkpoint()
            gaps.append(perf_counter() - before)

    async with Context(device=rig.ctx.cl_device) as ctx, trio.open_nursery() as nursery:
        async with ctx.open_scope() as scope:
            tensors = [await scope.empty(GRID, np.uint8) for _ in range(count)]
            gc.freeze()  # A full pass of Python's collector would take longer than any of this.
            nursery.start_soon(beat)
            await trio.sleep(0.01)
        nursery.cancel_scope.cancel()
        gc.unfreeze()
    check(tensors[0].closed, "a large teardown")
    row = Row(f"the longest stall as {count:,} tensors close", "ms", {OURS: [1e3 * max(gaps)]})
    row.goals.append(Goal("ms", row.median(), most=10))
    return row


async def reuse(rig: Rig) -> AsyncIterator[Row]:
    yield await _varied_sizes(rig, 4 * MIB * 99 // 100, 4 * MIB)
    yield await _varied_sizes(rig, MIB // 4, 8 * MIB)
    yield await _operators(rig)
    async for row in _spilling(rig):
        yield row
    yield await _large_teardown(rig)
