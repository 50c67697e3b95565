"""Streams that always fit, and reservations that hold nobody up."""

import anyio
import numpy as np
import pytest

from aclasync import Context, Target

from ...helpers import gpu as helpers
from ...helpers.data import values
from ...helpers.streams import collect
from ...helpers.waiting import other_tasks, settled, until

fake = helpers.fake
UNIT = 512


@pytest.mark.parametrize("lack", ["limit", "default limit", "driver"])
async def test_items_that_each_fit_alone_all_succeed(fake, lack):
    fake.memory = 10 * UNIT if lack == "default limit" else fake.memory
    fake.capacity = 10 * UNIT
    counts = [1, 1, 9, 2, 10, 10, 1, 5, 5, 5, 1, 10]

    async def work(scope, count):
        tensors = []
        for number in range(count):
            tensors.append(await scope.upload(np.full(UNIT, number, np.uint8)))
            await anyio.lowlevel.checkpoint()
        for tensor in tensors[1:]:
            scope.copyto(tensor[:1], tensors[0][:1])
        return [(await values(tensor))[:2] for tensor in tensors]

    async with Context(memory_limit=10 * UNIT if lack == "limit" else None) as ctx:
        async with ctx.stream(work, counts) as results:
            assert await collect(results) == [[[0, n] for n in range(count)] for count in counts]
        assert (ctx.statistics().bytes_spilled, ctx.statistics().bytes_set_aside) == (0, 0)
    assert ctx.statistics().peak_bytes <= 10 * UNIT


async def test_the_first_item_takes_the_room_of_a_later_one_that_waits_for_it(any_options):
    has_memory, has_ended = anyio.Event(), anyio.Event()

    async def work(scope, number):
        if number == 1:
            await has_memory.wait()
            await scope.zeros(1000, np.uint8)
            has_ended.set()
        elif number == 2:
            tensor = await scope.upload(np.full(900, 2, np.uint8))
            has_memory.set()
            await has_ended.wait()
            scope.copyto(tensor[:1], tensor[1:2])
            return set(await values(tensor))

    async with Context(**any_options, memory_limit=1000) as ctx, ctx.stream(work, range(3)) as got:
        assert await collect(got) == [None, None, {2}]


@pytest.mark.parametrize("reserve", [0, 200])
@pytest.mark.parametrize("limit", [400, 1000])
@pytest.mark.parametrize("is_direct", [True, False])
async def test_chained_streams_never_deadlock(any_options, reserve, limit, is_direct):
    async def make(scope, number):
        return ctx.adopt(await scope.upload(np.full(200, number, np.uint8)))

    async def use(scope, tensor):
        scope.copyto(copy := await scope.empty(200, np.uint8), tensor)
        await tensor.aclose()
        return set(await values(copy))

    async with (
        Context(**any_options, memory_limit=limit) as ctx,
        ctx.stream(make, range(20), reserve=reserve) as first,
    ):
        source = first if is_direct else (tensor async for tensor in first)
        async with ctx.stream(use, source, reserve=reserve) as second:
            assert [result async for result in second] == [{number} for number in range(20)]
    assert ctx.statistics().peak_bytes <= limit


async def test_a_result_that_was_set_aside_is_back_when_it_is_delivered(fake):
    async def make(scope, number):
        return ctx.adopt(await scope.upload(np.full(UNIT, number, np.uint8)))

    async with Context(memory_limit=4 * UNIT) as ctx, ctx.stream(make, range(4)) as results:
        await until(lambda: ctx.refcount == 4)
        await settled()
        await (await ctx.zeros(4 * UNIT, np.uint8)).aclose()
        assert ctx.statistics().bytes_set_aside == 4 * UNIT
        tensors = await collect(results)
        assert ctx.statistics().bytes_set_aside == 0
        assert [set(await values(tensor)) for tensor in tensors] == [{0}, {1}, {2}, {3}]


@pytest.mark.parametrize("ending", ["closes", "is dropped"])
async def test_a_reservation_with_no_room_holds_up_nobody_and_says_why(caplog, ending):
    order = []

    async def job(nbytes):
        async with ctx.open_scope(reserve=nbytes):
            order.append(nbytes)

    async with Context(Target.CPU, memory_limit=1000) as ctx, other_tasks() as tasks:
        table = await ctx.empty(700, np.uint8, name="table")
        tasks.start_soon(job, 400)
        await settled()
        await job(300)
        assert (order, ctx.statistics().waiting_scopes) == ([300], 1)
        (record,) = caplog.records
        assert "reserve=400" in record.message
        assert "700 bytes: tensor 'table'" in record.message
        if ending == "closes":
            await table.aclose()
        del table
    assert order == [300, 400]


async def test_an_item_that_fits_by_spilling_does_so_whatever_another_has_of_both_limits():
    is_full, is_displaced = anyio.Event(), anyio.Event()

    async def work(scope, role):
        sizes = {"first": [], "displacing": [1, 1, 4], "displaced": [1, 1, 1, 1, 1]}[role]
        if role == "displacing":
            await is_full.wait()
        tensors = []
        for number, size in enumerate(sizes):
            if (role, number) == ("displaced", 4):
                is_full.set()
                await is_displaced.wait()
            tensors.append(await scope.upload(np.full(size * UNIT, number, np.uint8)))
        if role == "displacing":
            is_displaced.set()
        return [(await tensor.read())[-1] for tensor in tensors]

    async with (
        Context(memory_limit=4 * UNIT, spill_limit=2 * UNIT) as ctx,
        ctx.stream(work, ["first", "displacing", "displaced"]) as results,
    ):
        assert await collect(results) == [[], [0, 1, 2], [0, 1, 2, 3, 4]]
