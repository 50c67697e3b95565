"""Launching kernels, and waiting for them."""

from __future__ import annotations

import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from time import perf_counter

import numpy as np
import trio

from .harness import GRID, OURS, Contestant, Goal, Rig, Row, check, compare, spins_per_second

FASTEST = "pyopencl after set_arg_types"
TO_THREAD = "pyopencl with to_thread"


async def tiny(rig: Rig) -> AsyncIterator[Row]:
    """A kernel that adds 1 to a counter, which also checks that every launch ran."""
    ctx, queue = rig.ctx, rig.plain.queue
    one, zero = np.ones(GRID, np.int32), np.zeros(GRID, np.int32)
    step, total = await ctx.upload(one), await ctx.upload(zero)
    their_step, their_total = rig.plain.buffer(one), rig.plain.buffer(zero)
    kernel, fast = rig.program.count, rig.plain.kernel("count", np.int32)

    async def counted() -> int:
        return int((await total.read())[0] + rig.plain.fetch(their_total, np.int32)[0])

    async def ours(count: int) -> None:
        for _ in range(count):
            await ctx.launch(kernel, step, total, 1, global_size=GRID)

    async def fastest(count: int) -> None:
        for _ in range(count):
            fast(queue, (GRID,), None, their_step, their_total, 1).wait()

    async def to_thread(count: int) -> None:
        for _ in range(count):
            event = fast(queue, (GRID,), None, their_step, their_total, 1)
            await trio.to_thread.run_sync(event.wait)

    def round_trips(work: Callable[[int], Awaitable[None]], tasks: int, count: int) -> Contestant:
        async def run() -> float:
            before = await counted()
            began = perf_counter()
            async with trio.open_nursery() as nursery:
                for _ in range(tasks):
                    nursery.start_soon(work, count)
            seconds = perf_counter() - began
            check(await counted() == before + tasks * count, work.__name__)
            return seconds / (tasks * count)

        return run

    peers = {OURS: ours, FASTEST: fastest, TO_THREAD: to_thread}
    alone = {name: round_trips(work, 1, 500) for name, work in peers.items()}
    row = await compare("launch a tiny kernel and await it", "µs", 15, alone)
    row.speedup(TO_THREAD, 3)
    row.slowdown(FASTEST)
    yield row

    together = {name: round_trips(work, 64, 25) for name, work in peers.items()}
    row = await compare("the same from 64 tasks, for each launch", "µs", 9, together)
    row.speedup(TO_THREAD, 5)
    row.speedup(FASTEST)
    yield row


async def waits(rig: Rig) -> AsyncIterator[Row]:
    ctx, queue = rig.ctx, rig.plain.queue
    seed = np.ones(1, np.uint32)
    state, their_state = await ctx.upload(seed), rig.plain.buffer(seed)
    rate = await spins_per_second(ctx, rig.program, state)
    spin = rig.plain.kernel("spin", np.int64)

    async def measure(seconds: float) -> Row:
        rounds, count = int(rate * seconds), min(int(0.1 / seconds), 100)
        await state.write(rig.plain.fetch(their_state, np.uint32))

        async def ours() -> float:
            began = perf_counter()
            for _ in range(count):
                await ctx.launch(rig.program.spin, state, rounds, global_size=1)
            return (perf_counter() - began) / count

        async def blocking() -> float:
            began = perf_counter()
            for _ in range(count):
                spin(queue, (1,), None, their_state, rounds).wait()
            return (perf_counter() - began) / count

        name = f"kernels of {seconds * 1e3:g} ms, awaited one by one"
        row = await compare(name, "µs", 7, {OURS: ours, FASTEST: blocking})
        check(await state.read() == rig.plain.fetch(their_state, np.uint32), name)
        row.slowdown(FASTEST, rig.bound(max(1.15, 1 + 100 / row.median(FASTEST))))
        return row

    for seconds in (0.2e-3, 1e-3, 10e-3):
        yield await measure(seconds)

    shares, delays = [], []
    timed = await ctx.queue(profiling=True)
    for _ in range(3):
        event = timed.launch(rig.program.spin, state, int(2 * rate), global_size=1)
        began, cpu_before = perf_counter(), _cpu_seconds(rig)
        await event
        waited = perf_counter() - began
        used = sum(now - cpu_before.get(who, 0) for who, now in _cpu_seconds(rig).items())
        shares.append(100 * used / waited)
        profile = event.cl_event.profile
        delays.append(1e3 * (waited - (profile.end - profile.queued) * 1e-9))
        await trio.sleep(0.1)
    await timed.aclose()
    row = Row("waiting for a 2 s kernel", "% of a core", {OURS: shares})
    row.goals.append(Goal("% of a core", row.median(), most=5))
    yield row
    row = Row("waking after a 2 s kernel", "ms", {OURS: delays})
    row.goals.append(Goal("ms, at worst", max(delays), most=2))
    yield row


def _cpu_seconds(rig: Rig) -> dict[object, float]:
    """The whole process's on a GPU; on a CPU device, that of all but the driver's threads."""
    if rig.is_gpu:
        return {"process": time.process_time()}
    return {
        thread: time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
        for thread in threading.enumerate()
        if thread.ident
    }


class _WakeUps(trio.abc.Instrument):
    count = 0

    def after_io_wait(self, timeout: float) -> None:
        self.count += 1


async def idle(rig: Rig) -> AsyncIterator[Row]:
    """Once unused memory has gone back, neither the loop nor any thread should stir."""
    ctx = rig.ctx
    await ctx.finish()
    while ctx.statistics().bytes_pooled or ctx.statistics().bytes_recycled:  # noqa: ASYNC110
        await trio.sleep(0.2)
    await trio.sleep(1.5)
    clocks = [
        time.pthread_getcpuclockid(thread.ident)
        for thread in threading.enumerate()
        if thread.ident and thread.name.startswith("aclasync")
    ]
    before = [time.clock_gettime_ns(clock) for clock in clocks]
    trio.lowlevel.add_instrument(wake_ups := _WakeUps())
    await trio.sleep(2)
    trio.lowlevel.remove_instrument(wake_ups)
    stirred = sum(time.clock_gettime_ns(c) != then for c, then in zip(clocks, before, strict=True))
    count = wake_ups.count - 1 + stirred  # one is the end of that sleep
    yield Row(
        "an idle context, in 2 s", "wake-ups", {OURS: [count]}, [Goal("wake-ups", count, most=0)]
    )
