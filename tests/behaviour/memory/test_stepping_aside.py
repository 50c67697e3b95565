"""A tensor that makes way for other work comes back, with no command to ask for it."""

import anyio
import numpy as np
import pytest

from aclasync import Context, Executor, OutOfMemoryError

from ...helpers import gpu as helpers
from ...helpers.data import values
from ...helpers.waiting import other_tasks, settled, until

fake = helpers.fake
UNIT = 512


async def all_are_back(ctx):
    await until(lambda: not ctx.statistics().bytes_set_aside)
    return ctx.statistics().bytes_in_use


async def test_a_reservation_does_not_take_the_room_of_a_tensor_that_made_way_for_a_command(fake):
    async def job():
        async with ctx.open_scope(reserve=2 * UNIT):
            await anyio.sleep_forever()

    async with Context(memory_limit=8 * UNIT) as ctx, other_tasks() as tasks:
        first = await ctx.zeros(2 * UNIT, np.uint8)
        async with first.map():
            shift = ctx.copyto(first[1:], first[:-1])  # It needs a temporary copy.
            later = await ctx.upload(np.full(6 * UNIT, 7, np.uint8))
            tasks.start_soon(job)
            await until(lambda: ctx.statistics().waiting_scopes)
        await shift
        assert await all_are_back(ctx) == 8 * UNIT
        await settled()
        assert ctx.statistics().waiting_scopes == 1
        assert set(await values(later)) == {7}
        tasks.cancel_scope.cancel()


async def test_an_allocation_does_not_take_it_either(fake):
    async with Context(memory_limit=8 * UNIT) as ctx:
        first = await ctx.zeros(2 * UNIT, np.uint8)
        async with first.map():
            shift = ctx.copyto(first[1:], first[:-1])
            later = await ctx.upload(np.full(6 * UNIT, 7, np.uint8))
        while not (shift.done or ctx.statistics().bytes_in_use < 8 * UNIT):
            await anyio.lowlevel.checkpoint()
        with pytest.raises(OutOfMemoryError):
            await ctx.empty(2 * UNIT, np.uint8)
        assert await all_are_back(ctx) == 8 * UNIT
        assert set(await values(later)) == {7}


def test_a_job_that_fits_has_its_tensors_on_the_device():
    async def job(scope, ctx):
        await (await scope.empty(2000, np.uint8)).aclose()
        roomy = await scope.upload(np.full(1000, 7, np.uint8))  # It gets the larger buffer.
        await scope.empty(7000, np.uint8)
        return await all_are_back(ctx), roomy.cl_mem.size

    async def context_of(ctx):
        return ctx

    with Executor(memory_limit=8000) as gpu:
        assert gpu.submit(job, gpu.run(context_of)).result() == (8000, 1000)


def test_what_a_job_hands_up_comes_back_once_the_jobs_have_ended():
    async def prepare(ctx):
        return ctx, anyio.Event(), anyio.Event()

    async def make(scope):
        table = await scope.upload(np.full(3 * UNIT, 7, np.uint8))
        has_table.set()
        await has_had_room.wait()
        return ctx.adopt(table)

    async def crowd(scope):
        await has_table.wait()
        await scope.zeros(4 * UNIT, np.uint8)
        has_had_room.set()
        return ctx.statistics().bytes_set_aside

    async def use(scope, table):
        return await all_are_back(ctx), table.cl_mem.size, set(await values(table))

    with Executor(memory_limit=4 * UNIT) as gpu:
        ctx, has_table, has_had_room = gpu.run(prepare)
        table, set_aside = gpu.submit(make), gpu.submit(crowd)
        assert set_aside.result() == 3 * UNIT
        assert gpu.submit(use, table.result()).result() == (3 * UNIT, 3 * UNIT, {7})


@pytest.mark.parametrize("fake", [{"sluggish": True}], indirect=True)
async def test_a_tensor_stays_away_while_a_command_waits_for_the_rest_of_its_room(fake):
    async with helpers.open_gpu(fake, memory_limit=8 * UNIT) as gpu:
        ctx = gpu.ctx
        await gpu.x.aclose()
        first = await ctx.zeros(4 * UNIT, np.uint8)
        with fake.hold("bump") as hold:
            async with first.map("r"):
                shift = ctx.copyto(first[1:], first[:-1])
                idle = await ctx.empty(UNIT, np.uint8)
                busy = await ctx.zeros(3 * UNIT // 4, np.uint32)
                gpu.bump(busy)
                await until(hold.entered.is_set)
            for _ in range(10):
                await anyio.lowlevel.checkpoint()
                assert ctx.statistics().bytes_set_aside == idle.nbytes
        await shift
        assert await all_are_back(ctx) == 8 * UNIT
        assert set(await values(busy)) == {1}


@pytest.mark.parametrize("used", [0, 3, 6])
async def test_a_reservation_does_not_fail_a_command_that_was_called_before_it(fake, used):
    async with Context(memory_limit=8 * UNIT) as ctx:
        first = await ctx.upload(start := np.arange(2 * UNIT).astype(np.uint8))
        array = await first.map("r")
        shift = ctx.copyto(first[1:], first[:-1])
        async with ctx.open_scope(reserve=6 * UNIT) as scope:
            own = await scope.upload(np.full(used * UNIT, 7, np.uint8))
            await first.unmap(array)
            await shift
            await scope.zeros((6 - used) * UNIT, np.uint8)
            assert await all_are_back(ctx) == 8 * UNIT
            assert (await own.read() == 7).all()
        assert (await first.read())[1:].tolist() == start[:-1].tolist()
    assert ctx.statistics().peak_bytes == 8 * UNIT


async def test_a_reservation_keeps_its_room_from_a_command_that_is_called_after_it(fake):
    async with Context(memory_limit=8 * UNIT) as ctx:
        first = await ctx.zeros(2 * UNIT, np.uint8)
        async with ctx.open_scope(reserve=6 * UNIT):
            with pytest.raises(OutOfMemoryError):
                await ctx.copyto(first[1:], first[:-1])


async def test_a_closed_tensor_whose_commands_are_held_makes_way_for_a_later_command(fake):
    async with Context(memory_limit=8 * UNIT) as ctx:
        first, gate = await ctx.zeros(3 * UNIT, np.uint8), await ctx.zeros(1, np.uint8)
        closed = await ctx.upload(np.full(4 * UNIT, 7, np.uint8))
        async with gate.map():
            ctx.copyto(gate, closed[:1])
            closed.close_soon()
            await ctx.copyto(first[1:], first[:-1])
        assert await values(gate) == [7]


async def test_a_tensor_stays_away_while_a_command_waits_for_an_image_to_close(fake):
    async with Context(memory_limit=8 * UNIT + 4) as ctx:
        first, pixel = await ctx.zeros(4 * UNIT, np.uint8), await ctx.zeros(1, np.uint32)
        image = await ctx.image((UNIT // 2, 1), np.uint32)
        with fake.hold("copy") as hold:
            async with first.map("r"):
                shift = ctx.copyto(first[1:], first[:-1])
                later = await ctx.empty(2 * UNIT, np.uint8)
                ctx.copyto(image.region[0], pixel)
                await until(hold.entered.is_set)
                image.close_soon()
            for _ in range(10):
                await anyio.lowlevel.checkpoint()
                assert ctx.statistics().bytes_set_aside == later.nbytes
        await shift
        assert await all_are_back(ctx) == 6 * UNIT + 4


async def test_a_scope_gets_its_reserved_room_back_from_a_tensor_and_from_slack(fake):
    async with Context(memory_limit=16 * UNIT + 1, spill_limit=80 * UNIT) as ctx:
        gate, outside = await ctx.zeros(1, np.uint8), await ctx.zeros(4 * UNIT, np.uint8)
        array = await gate.map()
        copy = ctx.copyto(outside[:1], gate)
        async with (
            ctx.open_scope(reserve=13 * UNIT) as one,
            ctx.open_scope(reserve=3 * UNIT) as two,
        ):
            await (await two.empty(2 * UNIT, np.uint8)).aclose()
            others = [await two.zeros(units * UNIT, np.uint8) for units in (1, 2)]
            await gate.unmap(array)
            await copy
            await one.zeros(13 * UNIT, np.uint8)
            assert [set(await values(tensor)) for tensor in others] == [{0}, {0}]


async def test_a_scope_gets_its_reserved_room_back_from_a_tensor_that_is_mapped(fake):
    async with Context(memory_limit=16 * UNIT + 1, spill_limit=80 * UNIT) as ctx:
        gate, outside = await ctx.zeros(1, np.uint8), await ctx.zeros(4 * UNIT, np.uint8)
        array = await gate.map()
        copy = ctx.copyto(outside[:1], gate)
        async with ctx.open_scope(reserve=16 * UNIT) as scope:
            array[0] = 5
            await gate.unmap(array)
            await copy
            async with outside.map() as shown:
                await scope.zeros(16 * UNIT, np.uint8)
                shown[1] = 6
        await until(lambda: not ctx.statistics().bytes_set_aside)
        assert list((await outside.read())[:3]) == [5, 6, 0]


async def test_a_tensor_that_cannot_fit_does_not_wait_for_a_small_temporary_buffer(fake):
    async def step(scope, y):
        scope.copyto(temporary := await scope.empty(y.shape, y.dtype), y)
        scope.copyto(y, temporary)

    async with Context(memory_limit=8 * UNIT) as ctx:
        _large, small = await ctx.zeros(4 * UNIT, np.uint8), await ctx.zeros(UNIT, np.uint8)
        recording = await ctx.record(step, small)
        with fake.hold("copy") as hold:
            ctx.replay(recording, small, times=500)
            await until(hold.entered.is_set)
            with pytest.raises(OutOfMemoryError):
                await ctx.empty(5 * UNIT, np.uint8)
