"""What each periodic look at the pool gives back to the driver."""

from time import perf_counter

import numpy as np
import pyopencl as cl

from aclasync import Context
from aclasync._memory import releases

from ..fake import fake_driver
from ..helpers import knobs
from ..helpers.waiting import until


def usage(ctx):
    now = ctx.statistics()
    return now.bytes_in_use, now.bytes_pooled, now.bytes_reserved


async def test_a_busy_context_keeps_memory_for_longer_but_gives_it_back_too(monkeypatch):
    trims, trim = [], releases.Releaser._trim
    monkeypatch.setattr(releases.Releaser, "_trim", lambda pool: trims.append(trim(pool)))
    knobs.set_idle_pool_age(monkeypatch, 0.002)
    knobs.set_busy_pool_age(monkeypatch, 1e6)
    async with Context() as ctx:
        endless = cl.UserEvent(ctx.cl_context)
        tensor = await ctx.empty(1024, np.uint8)
        event = ctx.fill(tensor, 0, wait_for=[endless])
        await (await ctx.empty(8192, np.uint8)).aclose()
        await until(lambda: len(trims) >= 3)
        assert usage(ctx) == (1024, 8192, 0)
        knobs.set_busy_pool_age(monkeypatch, 0.002)
        await until(lambda: usage(ctx) == (1024, 0, 0))
        assert not event.done
        endless.set_status(cl.command_execution_status.COMPLETE)


async def test_pinned_results_outlast_the_others_but_go_too(monkeypatch):
    knobs.set_idle_pool_age(monkeypatch, 1000)
    with fake_driver():
        async with Context() as ctx:
            host = ctx._runtime.host
            once, twice = [await ctx.zeros(n << 20, np.uint8) for n in (1, 2)]
            for tensor in (once, twice, twice):  # Memory is pinned at its first reuse.
                await tensor.read()
            await until(lambda: host.collect() or host.recycled == 3 << 20)
            host.trim(perf_counter())
            assert host.recycled == host.pinned == 2 << 20
            knobs.set_idle_pool_age(monkeypatch, 0)
            host.trim(perf_counter())
            assert host.recycled == host.pinned == 0
