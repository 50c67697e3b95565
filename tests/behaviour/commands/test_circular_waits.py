"""A wait that could never end, through maps and borrows, is an error."""

import anyio
import pytest

from aclasync import InvalidObjectStateError

from ...helpers import knobs
from ...helpers.data import ints, values
from ...helpers.host_tasks import nothing
from ...helpers.waiting import other_tasks, settled, until


async def run_in_a_ring(tensors, hold, wait):
    """Have each task hold one tensor and then wait for the next. Returns the errors."""
    errors, holding, all_hold = [], [], anyio.Event()

    async def task(ours, theirs):
        try:
            async with hold(ours):
                holding.append(ours)
                if len(holding) == len(tensors):
                    all_hold.set()
                await all_hold.wait()
                await wait(theirs)
        except InvalidObjectStateError as error:
            errors.append(str(error))

    async with other_tasks() as tasks:
        for ours, theirs in zip(tensors, [*tensors[1:], tensors[0]], strict=True):
            tasks.start_soon(task, ours, theirs)
    return errors


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("hold", ["map", "borrow"])
@pytest.mark.parametrize("way", ["block", "read", "event", "finish", "scope"])
async def test_one_task_of_a_circle_gets_an_error_that_names_it(device_ctx, hold, way, count):
    ctx, names = device_ctx, "xyz"[:count]
    tensors = [await ints(ctx, 1, name=name) for name in names]

    async def wait(tensor):
        if way == "block":
            async with getattr(tensor, hold)("r"):
                pass
        elif way == "read":
            await tensor.read()
        elif way == "event":
            await ctx.run_host(nothing, wait_for=[ctx.fill(tensor, 2)])
        elif way == "finish":
            queue = await ctx.queue()
            for _ in range(40):
                queue.fill(tensor, 2)
            await queue.finish()
        else:
            async with ctx.open_scope() as scope:
                scope.fill(tensor, 2)

    [error] = await run_in_a_ring(tensors, lambda tensor: getattr(tensor, hold)(), wait)
    assert "circle" in error
    assert all(f"""the "rw" {hold} of tensor '{name}' at {__file__}""" in error for name in names)


async def test_readers_make_no_circle(cpu_ctx):
    tensors = [await ints(cpu_ctx, 1), await ints(cpu_ctx, 2)]
    assert await run_in_a_ring(tensors, lambda tensor: tensor.map("r"), values) == []


async def test_a_chain_of_waiting_holders_is_no_circle(cpu_ctx):
    x, y, seen = await ints(cpu_ctx, 1), await ints(cpu_ctx, 2), []

    async def middle():
        async with y.map():
            cpu_ctx.fill(y, 4)
            seen.extend(await values(x))

    async with other_tasks() as tasks, x.map() as array:
        tasks.start_soon(middle)
        await settled()
        array[0] = 3
    assert (seen, await values(y)) == ([3], [4])


async def test_a_scopes_task_cannot_wait_for_the_map_around_the_scope(any_ctx):
    tensor = await ints(any_ctx, 1)
    async with tensor.map():
        with pytest.RaisesGroup(pytest.RaisesExc(InvalidObjectStateError, match="block waits")):
            async with any_ctx.open_scope() as scope:
                scope.start_soon(tensor.read)


async def test_a_streams_item_cannot_wait_for_the_map_around_the_stream(any_ctx):
    tensor = await ints(any_ctx, 1)
    async with tensor.map(), any_ctx.stream(lambda scope, item: tensor.read(), [0]) as results:
        with pytest.raises(InvalidObjectStateError, match="for ever"):
            await anext(results)


async def test_a_task_of_an_outer_scope_may_wait_for_the_map(any_ctx):
    tensor, seen = await ints(any_ctx, 1), []

    async def read():
        seen.extend(await values(tensor))

    async with any_ctx.open_scope() as scope, tensor.map() as array:
        scope.start_soon(read)
        await settled()
        array[0] = 2
    assert seen == [2]


@pytest.mark.parametrize("item_waits", ["first", "last"])
async def test_a_consumer_cannot_wait_inside_a_map_for_an_item_that_it_holds_up(
    cpu_ctx, item_waits
):
    tensor, mapped = await ints(cpu_ctx, 1), anyio.Event()

    async def work(scope, item):
        await mapped.wait()
        return await tensor.read()

    async with cpu_ctx.stream(work, [0]) as results, tensor.map():
        mapped.set()
        if item_waits == "first":
            await settled()
        with pytest.raises(InvalidObjectStateError, match="for ever"):
            await anext(results)


@pytest.mark.parametrize("way", ["an unscoped map", "a plain task group"])
async def test_the_log_names_a_map_that_holds_up_a_wait_for_long(cpu_ctx, caplog, monkeypatch, way):
    knobs.set_long_wait_patience(monkeypatch, 0.001)
    tensor = await cpu_ctx.zeros(4, "int32", name="frame")

    async def wait_in_vain():
        async with other_tasks() as tasks:
            tasks.start_soon(tensor.read)
            await until(lambda: caplog.records)
            tasks.cancel_scope.cancel()

    if way == "an unscoped map":
        array = await tensor.map("w")
        await wait_in_vain()
        await tensor.unmap(array)
    else:
        async with tensor.map("w"):
            await wait_in_vain()
    (message,) = caplog.messages
    assert "read of tensor 'frame', which is held by the \"w\" map of tensor 'frame' at" in message
    assert __file__ in message
