"""What the calls of aclasync.ops leave behind, when they end or are cancelled."""

import gc
import weakref

import anyio
import numpy as np
import pytest
import trio.testing

from aclasync import Context, InvalidObjectStateError, ops

from ...helpers import knobs

LARGE = 40_001  # A sum of this many needs a temporary.


def every_call(scope, x, total):
    return [
        lambda: ops.elementwise(scope, "y = a * x + y", x=x, y=x, a=2.0),
        lambda: ops.astype(scope, x, "?"),
        lambda: ops.sum(scope, x),
        lambda: ops.sum(scope, x, out=total),
        lambda: ops.sum(scope, x[:4], out=total),
    ]


def test_every_call_yields_once_its_task_has_had_its_turn(monkeypatch):
    knobs.set_turn(monkeypatch, 0)

    async def main():
        async with Context() as ctx:
            x, total = await ctx.zeros(LARGE, "f4"), await ctx.zeros((), "f4")
            for call in 2 * every_call(ctx, x, total):
                with trio.testing.assert_checkpoints():
                    await call()

    trio.run(main)


async def test_a_call_that_is_cancelled_at_any_point_leaves_nothing(ctx):
    async def cancel_after(turns, block):
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        block.cancel()

    x, total = await ctx.zeros(LARGE, "f4"), await ctx.zeros((), "f4")
    results = []  # These are kept, so that only the call under test changes the count.
    for call in every_call(ctx, x, total):
        results.append(await call())
        for turns in range(-1, 4):
            ctx.fill(x, 1)
            ctx.fill(total, -1)
            await ctx.finish()
            count = ctx.statistics().live_resources
            async with anyio.create_task_group() as tasks:
                with anyio.CancelScope() as block:
                    tasks.start_soon(cancel_after, turns, block)
                    if turns < 0:
                        block.cancel()
                    results.append(await call())
            await ctx.finish()
            assert block.cancelled_caught or turns >= 0
            if block.cancelled_caught:
                assert ctx.statistics().live_resources == count
                assert await total.read() == -1
                assert np.all(await x.read() == 1)


async def test_a_scope_keeps_one_program_for_a_kernel_and_is_not_kept_itself(ctx):
    async with ctx.open_scope() as child:
        x, total = await child.zeros(4, "f4"), await child.zeros((), "f4")
        count = ctx.statistics().live_resources
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(every_call(child, x, total)[-1])
        await child.finish()
        assert ctx.statistics().live_resources == count + 1
    with pytest.raises(InvalidObjectStateError):
        await ops.sum(child, x)
    reference = weakref.ref(child)
    del child, x, total
    gc.collect()
    assert reference() is None
