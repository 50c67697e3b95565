"""Items that each fit alone finish, whatever their consumer and the other items hold meanwhile."""

import gc

import anyio
import numpy as np
import pytest

from aclasync import Context, Executor, InvalidObjectStateError, OutOfMemoryError

from ...helpers import gpu as helpers
from ...helpers.data import values
from ...helpers.streams import collect
from ...helpers.waiting import other_tasks, settled, until

fake = helpers.fake
UNIT = 512
LIMIT = 11 * UNIT  # One unit is for what the items share.


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize("how", ["a tensor", "a tensor, and looks", "a map", "a reservation"])
async def test_the_consumer_may_take_the_room_of_items_for_a_while(fake, how, is_recorded):
    async def work(scope, frame):
        x = await scope.upload(frame)
        if not is_recorded and frame[0]:
            await has_room.wait()
        scope.copyto(latest, x[:UNIT])
        return await x.read()

    def frames():
        yield from [np.full(3 * UNIT, number, np.uint8) for number in range(4)]

    async def later_ones():
        for number, frame in enumerate(frames()):
            if number and is_recorded:
                await has_room.wait()
            yield frame

    has_room = anyio.Event()
    async with Context(memory_limit=LIMIT) as ctx:
        latest = await ctx.zeros(UNIT, np.uint8)
        fn = await ctx.record(work, next(frames())) if is_recorded else work
        async with ctx.stream(fn, later_ones()) as results:
            got = [await anext(results)]
            await settled()
            async with ctx.open_scope(reserve=8 * UNIT * (how == "a reservation")) as scope:
                own = await scope.upload(np.full(8 * UNIT, 9, np.uint8))
                array = await own.map("r") if how == "a map" else None
                has_room.set()
                await settled()
                if how == "a tensor, and looks":
                    assert len(set(await values(latest))) == 1
                if array is not None:
                    await own.unmap(array)
                assert set(await values(own)) == {9}
            got += await collect(results)
        assert [set(frame) for frame in got] == [{0}, {1}, {2}, {3}]
    assert ctx.statistics().peak_bytes <= LIMIT


async def test_a_command_does_not_wait_for_its_items_turn_once_the_consumer_waits_for_it(fake):
    async def work(scope, number):
        x = await scope.zeros(3 * UNIT, np.uint8)
        if number:
            await has_room.wait()
            scope.copyto(latest, x[:UNIT])

    has_room = anyio.Event()
    async with Context(memory_limit=LIMIT, on_error=lambda error: None) as ctx:
        latest = await ctx.zeros(UNIT, np.uint8)
        async with ctx.stream(work, range(2)) as results:
            await anext(results)
            await settled()
            async with ctx.open_scope(reserve=8 * UNIT):
                has_room.set()
                await settled()
                with pytest.raises(InvalidObjectStateError, match="no room for the return"):
                    await latest.read()


async def test_the_consumer_stops_waiting_for_an_item_whose_command_waits_for_its_turn(fake):
    async def work(scope, number):
        if number:
            here, aside = await scope.zeros(UNIT, np.uint8), await scope.zeros(3 * UNIT, np.uint8)
            await has_room.wait()
            scope.copyto(latest, aside[:UNIT])
            scope.copyto(latest, here)

    async with Context(memory_limit=LIMIT, spill_limit=UNIT) as ctx:
        latest = await ctx.zeros(UNIT, np.uint8)
        for _ in range(10):  # The item and the consumer ask in one turn, in either order.
            has_room = anyio.Event()
            async with ctx.stream(work, range(2), priority=-1) as results:
                await anext(results)
                await settled()
                async with ctx.open_scope(reserve=8 * UNIT) as scope:
                    has_room.set()
                    await scope.empty(8 * UNIT, np.uint8)
                assert await collect(results) == [None]


@pytest.mark.parametrize("inside", ["a reservation", "a map that all need"])
async def test_later_items_may_ask_first_for_more_memory(fake, inside):
    async def work(scope, number):
        nbytes = 4 * UNIT if number else 1
        _first = await scope.zeros(nbytes, np.uint8)
        if number == 1:
            await until(lambda: asking & {2, 3})
            await settled()
        asking.add(number)
        if inside == "a reservation":
            async with scope.open_scope(reserve=nbytes) as child:
                await child.zeros(nbytes, np.uint8)
        else:
            async with shared.map():
                await scope.zeros(nbytes, np.uint8)

    asking = set()
    async with Context(memory_limit=LIMIT) as ctx:
        shared = await ctx.zeros(UNIT, np.uint8)
        async with ctx.stream(work, range(4)) as results:
            assert len(await collect(results)) == 4


async def test_the_consumers_reservation_passes_those_of_items_that_wait_for_it(fake):
    async def work(scope, nbytes):
        first = await scope.zeros(nbytes, np.uint8)
        await first.read()
        scope.copyto(await scope.empty(nbytes, np.uint8), first)

    sizes = [1, *[4 * UNIT] * 6]
    async with (
        Context(memory_limit=10 * UNIT) as ctx,
        ctx.stream(work, sizes, reserve=9 * UNIT // 2) as results,
    ):
        for _ in sizes:
            await anext(results)
            await settled()
            async with ctx.open_scope(reserve=8 * UNIT) as scope:
                await scope.zeros(8 * UNIT, np.uint8)


@pytest.mark.parametrize("units", [8, 12])
async def test_an_item_waits_for_the_end_of_anothers_map_if_that_gives_it_room(fake, units):
    async def work(scope, number):
        if number == 1:
            await is_mapped.wait()
            _halves = [await scope.zeros(units * UNIT // 2, np.uint8) for _ in range(2)]
        elif number == 2:
            async with (await scope.zeros(4 * UNIT, np.uint8)).map():
                is_mapped.set()
                await may_end.wait()

    async def end_the_map():
        await is_mapped.wait()
        await settled()
        may_end.set()

    is_mapped, may_end = anyio.Event(), anyio.Event()
    async with Context(memory_limit=LIMIT) as ctx, ctx.stream(work, range(3)) as results:
        await anext(results)
        if units * UNIT > LIMIT:
            with pytest.raises(OutOfMemoryError):
                await anext(results)
        else:
            async with other_tasks() as tasks:
                tasks.start_soon(end_the_map)
                assert await collect(results) == [None, None]


def test_jobs_with_reservations_inside_all_finish():
    async def job(scope, number):
        x = await scope.upload(np.full(4 * UNIT, number, np.uint8))
        begun.add(number)
        await until(lambda: len(begun) == 6)
        async with scope.open_scope(reserve=4 * UNIT) as child:
            child.copyto(y := await child.empty(4 * UNIT, np.uint8), x)
            return set(await values(y))

    begun = set()
    with Executor(memory_limit=10 * UNIT) as executor:
        assert list(executor.map(job, range(6))) == [{number} for number in range(6)]


async def test_a_cancellation_that_leaves_a_stream_keeps_no_tensor_reachable():
    async def nothing(scope, number):
        pass

    async def consume(results):
        async for _ in results:
            _own = await ctx.zeros(8 * UNIT, np.uint8)
            cancel_scope.cancel()
            await anyio.sleep_forever()

    gc.disable()
    try:
        async with Context("cpu", memory_limit=LIMIT) as ctx:
            with anyio.CancelScope() as cancel_scope:
                async with ctx.stream(nothing, range(3)) as results:
                    await consume(results)
            await settled()
            await ctx.empty(8 * UNIT, np.uint8)
    finally:
        gc.enable()
