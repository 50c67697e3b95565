"""Faults that only many tasks or a long life would show."""

import gc
import weakref

import anyio
import numpy as np
import pytest

from aclasync import Context, OutOfMemoryError, Target

from ...helpers.data import MIB
from ...helpers.host_tasks import Gate
from ...helpers.waiting import until


async def test_a_new_tensor_of_zeros_has_nothing_pending(any_ctx):
    for size in (4, 2 * MIB):
        tensor = await any_ctx.zeros(size, np.uint8)
        assert (tensor.refcount, any_ctx.statistics().pending_commands) == (0, 0)


async def test_scopes_that_are_admitted_together_begin_in_order():
    began = []

    async def enter(number):
        async with ctx.open_scope(reserve=1):
            began.append(number)

    async with Context(Target.CPU, memory_limit=100) as ctx, ctx.open_scope(reserve=100):
        for number in range(20):
            ctx.start_soon(enter, number)
            await until(lambda n=number: ctx.statistics().waiting_scopes == n + 1)
    assert began == list(range(20))


async def test_a_nested_reservation_does_not_wait_for_its_own_parents_memory():
    async with Context(Target.CPU, memory_limit=50) as ctx, ctx.open_scope(reserve=50) as outer:
        _kept = await outer.empty(30, np.uint8)
        with pytest.raises(OutOfMemoryError, match="nested reservation"):
            async with outer.open_scope(reserve=40):
                pass


async def test_a_stream_waits_for_its_consumer_to_close_adopted_results():
    async def item(scope, number):
        return ctx.adopt(await scope.upload(np.full(30, number, np.uint8)))

    seen = []
    async with Context(Target.CPU, memory_limit=100) as ctx, ctx.stream(item, range(20)) as results:
        async for tensor in results:
            await anyio.wait_all_tasks_blocked()
            seen.append((await tensor.read())[0])
            await tensor.aclose()
    assert seen == list(range(20))


async def test_a_shared_tensor_does_not_keep_failed_tasks_arrays(cpu_ctx):
    shared, kept = await cpu_ctx.zeros(4, np.uint8), []

    def fail(source):
        kept.append(weakref.ref(scratch := np.zeros(4)))
        raise ValueError(scratch.size)

    for _ in range(5):
        with pytest.raises(ValueError, match="4"):
            await cpu_ctx.run_host(fail, reads=[shared])
    await shared.read()
    gc.collect()
    assert [ref() for ref in kept[:-1]] == [None] * 4


async def test_a_write_that_times_out_lets_go_of_its_array_at_once(cpu_ctx):
    tensor, array = await cpu_ctx.zeros(4, np.uint8), np.ones(4, np.uint8)
    ref = weakref.ref(array)

    async def cancel_once_held():
        await until(lambda: tensor.refcount == 2)
        group.cancel_scope.cancel()

    gc.disable()
    try:
        with Gate() as gate:
            cpu_ctx.run_host(gate, writes=[tensor])
            async with anyio.create_task_group() as group:
                group.start_soon(cancel_once_held)
                await tensor.write(array)
        del array
        await cpu_ctx.finish()
        assert ref() is None
    finally:
        gc.enable()
