"""Cancel scopes at every kind of await, time limits on teardowns, and trio's mock clock."""

import contextlib
import threading

import anyio
import numpy as np
import pytest
import trio
import trio.testing

from aclasync import Context, DeviceError

from ...fake import KERNELS, fake_driver
from ...helpers.data import LARGE, ints, values
from ...helpers.errors import Boom, notes
from ...helpers.host_tasks import Gate, affine, held, nothing
from ...helpers.programs import SOURCE
from ...helpers.waiting import is_closing, once, other_tasks, settled, until


@contextlib.asynccontextmanager
async def cancelled_once(condition, *then):
    """Cancel the block once ``condition`` holds, and check that the block was cut short."""
    async with other_tasks() as tasks:
        with anyio.CancelScope() as scope:
            tasks.start_soon(once, condition, scope.cancel, *then)
            yield
        assert scope.cancelled_caught


@contextlib.asynccontextmanager
async def cancelled_after(turns):
    """Cancel the block after so many turns of the event loop."""

    async def cancel():
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        tasks.cancel_scope.cancel()

    async with other_tasks() as tasks:
        tasks.start_soon(cancel)
        yield tasks.cancel_scope


@pytest.mark.parametrize("call", ["write", "read", "map"])
async def test_a_call_that_is_cancelled_while_held_leaves_no_trace(any_ctx, call):
    tensor, array = await ints(any_ctx, 1), np.array([9], np.int32)
    with held(any_ctx, tensor, then=affine(1, 1)):
        async with cancelled_once(lambda: tensor.refcount == 2):
            await (tensor.map() if call == "map" else getattr(tensor, call)(array))
        assert tensor.refcount == 1
    assert await values(tensor) == [2]
    assert array[0] == 9


async def test_a_read_behind_a_cancelled_write_still_follows_what_came_before(any_ctx):
    tensor, copy = await ints(any_ctx, 1), await ints(any_ctx, 0)
    with held(any_ctx, tensor, then=affine(1, 1)):
        async with other_tasks() as tasks:
            tasks.start_soon(tensor.write, [9])
            await until(lambda: tensor.refcount == 2)
            event = any_ctx.copyto(copy, tensor)
            tasks.cancel_scope.cancel()
        await settled()
        assert not event.done
    assert await values(copy) == [2]


@pytest.mark.parametrize("turns", [0, 2])
async def test_a_cancelled_transfer_is_all_or_nothing_and_lets_go_of_its_array(any_ctx, turns):
    tensor, array = await any_ctx.zeros(LARGE, np.int32), np.ones(LARGE, np.int32)
    await any_ctx.finish()
    async with cancelled_after(turns):
        await tensor.write(array)
    assert tensor.refcount == 0
    array[...] = 2
    result = await tensor.read()
    assert result.min() == result.max() < 2

    async with cancelled_after(turns):
        await tensor.read(array)
    assert tensor.refcount == 0
    assert array.min() == array.max()


MAKERS = {
    "zeros": lambda scope: scope.zeros(4, "i4"),
    "upload": lambda scope: scope.upload(np.ones(LARGE, np.int32)),
    "queue": lambda scope: scope.queue(profiling=True),
    "build": lambda scope: scope.build(SOURCE),
}


@pytest.mark.parametrize("maker", MAKERS)
async def test_a_cancelled_creation_leaves_nothing_behind(device_ctx, maker):
    for turns in (0, 1, 2, 3, 5, 8):
        made = None
        async with cancelled_after(turns):
            made = await MAKERS[maker](device_ctx)
        if made is not None:
            await made.aclose()
        assert (device_ctx.refcount, device_ctx.statistics().bytes_in_use) == (0, 0)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await MAKERS[maker](device_ctx)
    assert scope.cancelled_caught
    assert device_ctx.refcount == 0


async def test_a_cancelled_build_returns_while_the_compiler_runs():
    with fake_driver() as fake, fake.hold("compile") as hold:
        async with Context() as ctx, cancelled_once(hold.entered.is_set):
            await ctx.build(KERNELS["bump"].source)
    assert ctx.refcount == 0


@pytest.mark.parametrize("turns", [0, 1, 4])
async def test_a_context_that_is_cancelled_as_it_opens_leaves_no_thread(any_options, turns):
    before = set(threading.enumerate())
    async with cancelled_after(turns) as scope, Context(**any_options):
        await anyio.sleep_forever()
    assert scope.cancelled_caught
    await until(lambda: not any("aclasync" in t.name for t in set(threading.enumerate()) - before))


@pytest.mark.parametrize("how", ["event", "finish"])
async def test_cancelling_a_wait_stops_only_the_wait(any_ctx, how):
    tensor = await ints(any_ctx, 1)
    with held(any_ctx, tensor):
        event = any_ctx.fill(tensor, 2)
        async with cancelled_once(lambda: True):
            await (event if how == "event" else any_ctx.finish())
        assert not event.done
    assert await values(tensor) == [2]


@pytest.mark.parametrize("form", ["scoped", "unscoped"])
async def test_a_map_is_written_back_in_a_cancelled_scope(any_ctx, form):
    tensor = await any_ctx.zeros(LARGE, np.int32)
    with anyio.CancelScope() as scope:
        if form == "scoped":
            async with tensor.map() as array:
                array[...] = 2
                scope.cancel()
                await anyio.sleep_forever()
        else:
            array = await tensor.map()
            array[...] = 2
            scope.cancel()
            await tensor.unmap(array)
    assert tensor.refcount == 0
    assert (await tensor.read() == 2).all()


BLOCKS = {
    "map": lambda ctx, tensor: tensor.map(),
    "scope": lambda ctx, tensor: ctx.open_scope(),
    "stream": lambda ctx, tensor: ctx.stream(lambda scope, item: anyio.sleep_forever(), [1]),
}


@pytest.mark.parametrize("block", BLOCKS)
async def test_an_error_that_leaves_a_block_is_not_lost_to_a_cancellation(any_ctx, block):
    """This is what the second of two tasks meets when both fail at once."""
    tensor = await ints(any_ctx, 1)
    with pytest.raises(Boom), anyio.CancelScope() as scope:
        async with BLOCKS[block](any_ctx, tensor):
            await settled()
            scope.cancel()
            raise Boom


@pytest.mark.parametrize("when", ["in the body", "in the teardown"])
@pytest.mark.parametrize("kind", ["context", "child"])
async def test_a_cancelled_scope_waits_for_running_work(any_ctx, any_options, when, kind):
    scope = Context(**any_options) if kind == "context" else any_ctx.open_scope()

    def look():
        assert not tensor.closed

    def is_time():
        return gate.entered.is_set() and (when == "in the body" or is_closing(scope))

    with Gate() as gate:
        async with cancelled_once(is_time, look, gate.open), scope:
            tensor = await ints(scope, 1)
            event = scope.run_host(gate, writes=[tensor])
            if when == "in the body":
                await anyio.sleep_forever()
        assert event.done
    assert tensor.closed
    await event


async def test_work_can_be_awaited_under_a_shield_in_a_cancelled_scope(any_ctx):
    async with any_ctx.open_scope() as scope:
        scope.cancel_scope.cancel()
        with anyio.CancelScope(shield=True):
            tensor = await ints(scope, 1)
            scope.run_host(affine(2, 1), writes=[tensor])
            result = await values(tensor)
    assert result == [3]


@pytest.mark.parametrize("where", ["context", "child", "aclose"])
async def test_close_timeout_loses_the_context_and_raises(any_options, where):
    with Gate() as endless, pytest.raises(DeviceError, match=r"close_timeout=0\.01"):
        async with (
            Context(**any_options, close_timeout=0.01) as ctx,
            ctx.open_scope() if where == "child" else contextlib.nullcontext(ctx) as scope,
        ):
            tensor = await ints(scope, 1)
            scope.run_host(endless, writes=[tensor])
            if where == "aclose":
                await tensor.aclose()
    assert ctx.closed


async def test_after_close_timeout_every_waiter_and_later_call_gets_the_error(any_options):
    async def wait(event):
        with pytest.raises(DeviceError, match="lost"):
            await event

    with Gate() as endless, Gate() as other:
        async with other_tasks() as tasks, Context(**any_options, close_timeout=0.01) as ctx:
            tasks.start_soon(wait, ctx.run_host(other))
            with pytest.raises(Boom) as caught:
                async with ctx.open_scope() as scope:
                    scope.run_host(endless)
                    raise Boom
            assert "close_timeout" in notes(caught.value)
            with pytest.raises(DeviceError, match="lost"):
                await ctx.zeros(1, "i4")


async def test_memory_that_abandoned_work_uses_stays_valid(any_options):
    finished = threading.Event()

    def write(array):
        array[...] = 7
        finished.set()

    with Gate(write) as endless, pytest.raises(DeviceError):
        async with Context(**any_options, close_timeout=0) as ctx:
            ctx.run_host(endless, writes=[await ctx.zeros(LARGE, np.int32)])
            await until(endless.entered.is_set)
    await until(finished.is_set)


async def test_close_timeout_limits_only_teardowns(any_options):
    async with Context(**any_options, close_timeout=0) as ctx:
        with held(ctx) as gate:
            async with other_tasks() as tasks:
                tasks.start_soon(once, gate.entered.is_set, nothing, nothing, gate.open)
                await gate.event
        assert await values(await ints(ctx, 1)) == [1]


@pytest.mark.parametrize("autojump", [float("inf"), 0])
def test_everything_runs_under_a_mock_clock_and_uses_none_of_its_time(device_options, autojump):
    async def work(scope, number):
        tensor = await scope.upload(np.full(LARGE, number, np.int32))
        scope.launch(program.affine, tensor, 2, 0, global_size=1)
        scope.run_host(affine(1, 1), writes=[tensor[:1]])
        async with tensor[:2].map("r") as array:
            return array.tolist()

    async def main():
        nonlocal program
        async with Context(**device_options) as ctx:
            program = await ctx.build(SOURCE)
            async with ctx.stream(work, [1, 2]) as results:
                assert [result async for result in results] == [[3, 1], [5, 2]]
        return trio.current_time()

    program = None
    assert trio.run(main, clock=trio.testing.MockClock(autojump_threshold=autojump)) == 0


def test_close_timeout_goes_by_real_time_under_a_mock_clock():
    async def main():
        async with Context(close_timeout=0.01) as ctx:
            ctx.run_host(endless)

    with Gate() as endless, pytest.raises(DeviceError, match="close_timeout"):
        trio.run(main, clock=trio.testing.MockClock())
