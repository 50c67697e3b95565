"""asyncio's own tools, which know nothing of anyio's cancel scopes and shields."""

import asyncio
import contextlib

import numpy as np
import pytest

from aclasync import Context, InvalidObjectStateError, LeakError, Target

from ...helpers.data import LARGE, ints, values
from ...helpers.errors import Boom
from ...helpers.host_tasks import Gate, affine, explode, held, nothing
from ...helpers.waiting import is_closing, settled, until


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def cancel_again_and_again(task, *, turns=None):
    """Cancel at every turn of the loop: so many times, or until the task has ended."""
    count = 0
    while not task.done() and count != turns:
        task.cancel()
        count += 1
        await asyncio.sleep(0)


@pytest.mark.parametrize("has_tasks", [False, True])
@pytest.mark.parametrize("kind", ["context", "child", "stream"])
async def test_repeated_cancel_does_not_cut_a_teardown_short(any_ctx, any_options, kind, has_tasks):
    things = []

    async def body(scope, item=None):
        tensor = await ints(scope, 1)
        things.extend([tensor, scope.run_host(gate, writes=[tensor]), scope.fill(tensor, 2)])
        if has_tasks:
            scope.start_soon(asyncio.Event().wait)
        await asyncio.Event().wait()

    async def main():
        if kind == "stream":
            async with any_ctx.stream(body, [0]) as results:
                await anext(results)
        async with Context(**any_options) if kind == "context" else any_ctx.open_scope() as scope:
            await body(scope)

    with Gate() as gate:
        task = asyncio.create_task(main())
        await until(gate.entered.is_set)
        await cancel_again_and_again(task, turns=20)
        tensor, running, withdrawn = things
        assert (task.done(), tensor.closed) == (False, False)
    await cancel_again_and_again(task)
    assert task.cancelled()
    assert (tensor.closed, running.done) == (True, True)
    with pytest.raises(InvalidObjectStateError, match="withdrawn"):
        await withdrawn


async def test_repeated_cancel_from_any_turn_on_leaks_and_tears_nothing(any_ctx):
    shared = await any_ctx.zeros(LARGE, np.int32)

    async def program(number):
        async with any_ctx.open_scope(reserve=16) as scope:
            queue, own = await scope.queue(), await ints(scope, number)
            queue.run_host(affine(1, 1), writes=[own])
            await shared.write(np.broadcast_to(np.int32(number), LARGE))
            async with shared.map() as array:
                array[[0, -1]] = -number
            await asyncio.Event().wait()

    stages = [lambda: True, lambda: any_ctx.refcount > 1, lambda: shared.refcount]
    for number, (stage, turns) in enumerate([(s, n) for s in stages for n in (0, 1, 2, 40)], 1):
        task = asyncio.create_task(program(number))
        while not stage():  # noqa: ASYNC110
            await asyncio.sleep(0)
        for _ in range(turns):
            await asyncio.sleep(0)
        await cancel_again_and_again(task)
        assert task.cancelled()
        left = any_ctx.statistics()
        assert (left.live_resources, left.open_scopes, left.bytes_reserved) == (1, 0, 0)
        result = await shared.read()
        assert result[0] == result[-1]
        assert result[1:-1].min() == result[1:-1].max() == abs(result[0])


@pytest.mark.parametrize("turns", [1, 2, 5])
async def test_repeated_cancel_while_a_context_opens(any_options, turns):
    async def main():
        async with Context(**any_options):
            await asyncio.Event().wait()

    task = asyncio.create_task(main())
    for _ in range(turns):
        await asyncio.sleep(0)
    await cancel_again_and_again(task)
    assert task.cancelled()


async def test_a_timeout_withdraws_a_held_write(any_ctx):
    tensor = await ints(any_ctx, 1)
    with held(any_ctx, tensor), pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await tensor.write([9])
    assert await values(tensor) == [1]


@pytest.mark.parametrize("has_tasks", [False, True])
@pytest.mark.parametrize("when", ["in the body", "in the teardown"])
async def test_a_timeout_around_a_scope_is_raised_after_the_drain(any_ctx, when, has_tasks):
    async def expire():
        await until(lambda: when == "in the body" or is_closing(scope))
        timeout.reschedule(0)
        await until(lambda: timeout.expired() and is_closing(scope))
        await settled()
        gate.open()

    with Gate() as gate, pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout, any_ctx.open_scope() as scope:
            event = scope.run_host(gate)
            if has_tasks:
                scope.start_soon(asyncio.sleep, 0)
            helper = asyncio.create_task(expire())
            if when == "in the body":
                await event
    assert event.done
    await helper
    assert asyncio.current_task().cancelling() == 0


async def test_a_timeout_around_a_stream_cancels_its_items(any_ctx):
    async def work(scope, item):
        await ints(scope, item)
        timeout.reschedule(0)
        await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout, any_ctx.stream(work, [1]) as results:
            await anext(results)
    assert (any_ctx.refcount, asyncio.current_task().cancelling()) == (0, 0)


async def test_a_leak_does_not_swallow_a_timeout(cpu_ctx, caplog):
    with pytest.raises(TimeoutError) as caught:
        async with asyncio.timeout(None) as timeout, cpu_ctx.open_scope() as scope:
            (await ints(scope, 1)).retain()
            timeout.reschedule(0)
            await asyncio.Event().wait()
    assert "LeakError" in caught.value.__context__.__notes__[0]
    assert [record.exc_info[0] for record in caplog.records] == [LeakError]


async def test_an_item_that_awaits_a_cancelled_future_fails_in_its_place(cpu_ctx):
    async def item(scope, number):
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        return await future if number == 1 else number

    async with cpu_ctx.stream(item, range(3)) as results:
        assert await anext(results) == 0
        with pytest.raises(RuntimeError, match="item was cancelled"):
            await anext(results)
        assert await anext(results) == 2


async def test_a_cancel_during_the_teardown_of_a_failed_scope_keeps_the_error(cpu_ctx):
    caught = []

    async def main():
        try:
            async with scope:
                scope.run_host(gate)
                raise Boom
        except asyncio.CancelledError as error:
            caught.append(error.__context__)
            raise

    scope = cpu_ctx.open_scope()
    with Gate() as gate:
        task = asyncio.create_task(main())
        await until(lambda: is_closing(scope))
        await cancel_again_and_again(task, turns=3)
    await asyncio.wait([task])
    assert task.cancelled()
    assert isinstance(caught[0], Boom)


async def test_events_work_with_gather_and_wait_for(any_ctx):
    tensor = await ints(any_ctx, 1)
    good, bad = any_ctx.fill(tensor, 2), any_ctx.run_host(explode)
    results = await asyncio.gather(good, bad, good, values(tensor), return_exceptions=True)
    assert [type(result) for result in results[:3]] == [type(None), Boom, type(None)]
    assert results[3] == [2]
    with held(any_ctx) as gate, pytest.raises(TimeoutError):
        await asyncio.wait_for(gate.event, 0.001)
    await asyncio.ensure_future(gate.event)


async def test_plain_tasks_and_task_groups_open_scopes(any_ctx):
    async def request(number):
        async with any_ctx.open_scope() as scope:
            tensor = await ints(scope, number)
            scope.run_host(affine(2, 0), writes=[tensor])
            return await values(tensor)

    async with asyncio.TaskGroup() as group:
        task = group.create_task(request(5))
        assert await asyncio.gather(*map(request, range(3))) == [[0], [2], [4]]
    assert task.result() == [10]


def test_a_second_event_loop_in_the_same_thread_is_refused():
    """As when a test framework gives a shared fixture one loop, and each test another."""

    async def keep_open(opened, stop):
        async with Context(Target.CPU) as ctx:
            opened.set_result(ctx)
            await stop.wait()

    async def use(ctx):
        async with asyncio.timeout(1):
            await ctx.zeros(1, "i4")
            await ctx.run_host(nothing)

    with contextlib.closing(asyncio.new_event_loop()) as home:
        opened, stop = home.create_future(), asyncio.Event()
        task = home.create_task(keep_open(opened, stop))
        ctx = home.run_until_complete(opened)
        try:
            with pytest.raises(InvalidObjectStateError, match="event loop"):
                asyncio.run(use(ctx))
        finally:
            stop.set()
            home.run_until_complete(task)
