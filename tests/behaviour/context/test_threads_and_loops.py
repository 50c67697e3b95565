"""Several contexts at once, and calls from where a context does not live."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import anyio
import pytest
import trio

import aclasync
from aclasync import Context, InvalidObjectStateError

from ...helpers.data import ints, values
from ...helpers.host_tasks import affine, held, nothing
from ...helpers.programs import SOURCE
from ...helpers.waiting import other_tasks


async def count_up(ctx, step):
    program, tensor = await ctx.build(SOURCE), await ints(ctx, 0)
    for _ in range(20):
        ctx.launch(program.affine, tensor, 1, step, global_size=1)
        await ctx.run_host(affine(1, step), writes=[tensor])
    return await values(tensor)


async def test_two_contexts_in_one_loop(device_options):
    results = {}

    async def work(step):
        async with Context(**device_options) as ctx:
            results[step] = await count_up(ctx, step)

    async with other_tasks() as tasks:
        tasks.start_soon(work, 1)
        tasks.start_soon(work, 2)
    assert results == {1: [40], 2: [80]}


@pytest.mark.parametrize("loops", [("trio", "trio"), ("trio", "asyncio"), ("asyncio", "asyncio")])
def test_two_contexts_in_two_threads(device_options, loops):
    both_open = Barrier(2, timeout=60)

    async def work(step):
        async with Context(**device_options) as ctx:
            await anyio.to_thread.run_sync(both_open.wait)
            return await count_up(ctx, step)

    with ThreadPoolExecutor(2) as threads:
        results = threads.map(lambda step, loop: anyio.run(work, step, backend=loop), (1, 2), loops)
        assert list(results) == [[40], [80]]


async def test_a_call_from_another_thread_or_its_loop_is_refused(any_ctx):
    tensor = await ints(any_ctx, 1)

    async def call_everything():
        for call in (
            lambda: any_ctx.zeros(1, "i4"),
            lambda: any_ctx.upload([1]),
            lambda: any_ctx.fill(tensor, 2),
            lambda: any_ctx.run_host(nothing),
            lambda: any_ctx.start_soon(anyio.sleep_forever),
            lambda: any_ctx.adopt(tensor),
            lambda: aclasync.wait(gate.event),
            lambda: tensor.write([2]),
            lambda: tensor.on_close(nothing),
            any_ctx.open_scope,
            any_ctx.finish,
            any_ctx.describe,
            gate.event.wait,
            tensor.read,
            tensor.map,
            tensor.retain,
            tensor.release,
            tensor.aclose,
        ):
            with pytest.raises(InvalidObjectStateError, match="another thread"):
                await call()

    with held(any_ctx) as gate, ThreadPoolExecutor(1) as thread:
        thread.submit(trio.run, call_everything).result()
    assert await values(tensor) == [1]


async def test_a_thread_may_call_through_the_loop(cpu_ctx):
    tensor = await ints(cpu_ctx, 1)

    def work():
        anyio.from_thread.run_sync(cpu_ctx.fill, tensor, 2)
        return anyio.from_thread.run(values, tensor), cpu_ctx.statistics().live_resources

    assert await anyio.to_thread.run_sync(work) == ([2], 1)


@pytest.mark.parametrize("second", ["trio", "asyncio"])
def test_what_is_kept_from_an_earlier_run_says_that_it_is_closed(second):
    async def first():
        async with Context() as ctx:
            tensor = await ints(ctx, 1)
            return ctx, tensor, ctx.fill(tensor, 2)

    async def later(ctx, tensor, event):
        for call in (tensor.read, ctx.finish, lambda: ctx.zeros(1, "i4")):
            with pytest.raises(InvalidObjectStateError, match="closed"):
                await call()
        await event
        await tensor.aclose()

    anyio.run(later, *trio.run(first), backend=second)


def test_a_context_needs_an_event_loop():
    with pytest.raises(InvalidObjectStateError, match="trio or asyncio"):
        Context().__aenter__().send(None)
