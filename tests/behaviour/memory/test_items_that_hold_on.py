"""Items that each fit alone finish, though they ask for memory while they hold a lock or a map."""

import contextlib

import anyio
import numpy as np
import pytest

from aclasync import Context, Executor, OutOfMemoryError

from ...fake import fake_driver
from ...helpers import gpu as helpers
from ...helpers import knobs
from ...helpers.data import values
from ...helpers.streams import collect
from ...helpers.waiting import settled, until

UNIT = 512
LIMIT = 11 * UNIT
device = helpers.impatient_device


def full(units, number):
    return np.full(units * UNIT, number, np.uint8)


async def fixed_image(scope, shape, dtype=np.uint8):
    """Return an image that cannot be set aside, since a library has it."""
    image = await scope.image(shape, dtype)
    assert image.cl_mem is not None
    return image


@pytest.mark.parametrize("holder", ["a tensor", "an image", "a map", "a reservation"])
async def test_a_later_item_gets_memory_inside_a_lock_that_an_earlier_one_needs(device, holder):
    async def first(scope):
        async with scope.open_scope(reserve=4 * UNIT * (holder == "a reservation")) as child:
            x = await child.upload(full(1 if holder == "a reservation" else 4, 1))
            if holder == "an image":
                x = await child.image(x.shape, x.dtype, tensor=x)
            async with x.map() if holder == "a map" else contextlib.nullcontext():
                has_room.set()
                await is_locked.wait()
                async with lock:
                    pass
            return set(await values(x))

    async def second(scope):
        await has_room.wait()
        async with lock:
            is_locked.set()
            return set(await values(await scope.upload(full(8, 2))))

    async def work(scope, step):
        return step and await step(scope)

    lock, has_room, is_locked = anyio.Lock(), anyio.Event(), anyio.Event()
    async with (
        Context(memory_limit=LIMIT) as ctx,
        ctx.stream(work, [None, first, second]) as results,
    ):
        assert await collect(results) == [None, {1}, {2}]
    assert ctx.statistics().peak_bytes <= LIMIT


async def test_an_item_gets_memory_inside_a_lock_that_the_consumer_needs(device):
    async def work(scope, number):
        if number:
            await has_room.wait()
            async with lock:
                is_locked.set()
                return set(await values(await scope.upload(full(8, 2))))

    lock, has_room, is_locked = anyio.Lock(), anyio.Event(), anyio.Event()
    async with Context(memory_limit=LIMIT) as ctx, ctx.stream(work, range(2)) as results:
        await anext(results)
        await settled()
        own = await ctx.upload(full(8, 9))
        has_room.set()
        await is_locked.wait()
        async with lock:
            assert set(await values(own)) == {9}
        assert await collect(results) == [{2}]


async def in_a_lock(ctx, ask):
    """Stream an item that calls ``ask`` inside a lock which the item before it needs."""

    async def work(scope, number):
        if number == 1:
            await is_locked.wait()
            async with lock:
                return None
        if number == 2:
            async with lock:
                is_locked.set()
                return await ask(scope)

    lock, is_locked = anyio.Lock(), anyio.Event()
    async with ctx.stream(work, range(3)) as results:
        return (await collect(results))[2]


@pytest.mark.parametrize(("older", "sizes"), [(0, [4, 4, 4, 4]), (6, [8])])
async def test_an_item_can_spill_inside_a_lock(device, older, sizes):
    async def ask(scope):
        tensors = [await scope.upload(full(size, n)) for n, size in enumerate(sizes)]
        return [set(await values(tensor)) for tensor in tensors]

    async with Context(memory_limit=LIMIT, spill_limit=100 * UNIT) as ctx:
        table = await ctx.upload(full(older, 9))
        assert await in_a_lock(ctx, ask) == [{n} for n in range(len(sizes))]
        assert (await table.read() == 9).all()


@pytest.mark.parametrize("spill_limit", [0, 8 * UNIT])
async def test_an_item_that_is_too_large_fails_inside_a_lock(device, spill_limit):
    async def ask(scope):
        return [await scope.upload(full(4, n)) for n in range(6)]

    async with Context(memory_limit=LIMIT, spill_limit=spill_limit) as ctx:
        assert await in_a_lock(ctx, ask) is OutOfMemoryError


def test_the_image_of_one_job_does_not_change_the_stream_of_another(device):
    async def make_an_image(scope):
        await fixed_image(scope, (4, 4))

    async def ask(scope):
        return len([await scope.upload(full(4, n)) for n in range(4)])

    with Executor(memory_limit=LIMIT, spill_limit=LIMIT) as executor:
        executor.submit(make_an_image).result()
        assert executor.submit(in_a_lock, ask).result() == 4


async def test_no_item_passes_once_the_first_has_exported_an_image(device, caplog):
    async def work(scope, number):
        if number == 0:
            await fixed_image(scope, (4, 4))
        elif number == 1:
            x = await scope.upload(full(6, 1))
            has_room.set()
            await until(lambda: "lies unused" in caplog.text or passed)
            return x.nbytes, passed.copy()
        else:
            await has_room.wait()
            passed.append(await scope.empty(6 * UNIT, np.uint8))

    has_room, passed = anyio.Event(), []
    async with Context(memory_limit=LIMIT) as ctx, ctx.stream(work, range(3)) as results:
        assert await collect(results) == [None, (6 * UNIT, []), None]
    caplog.clear()


def test_a_command_that_can_never_fit_waits_for_no_image(device):
    async def keep_an_image(scope):
        images.append(await fixed_image(scope, (4, 4)))
        await until(lambda: len(images) > 1)

    async def shift(scope):
        await until(lambda: images)
        x = await scope.upload(full(8, 1))
        await scope.copyto(x[1:], x[:-1])  # The two overlap, so it needs a copy.

    images = []
    with Executor(memory_limit=LIMIT) as executor:
        executor.submit(keep_an_image)
        assert isinstance(executor.submit(shift).exception(), OutOfMemoryError)
        images.append(None)


def test_a_command_goes_on_when_the_borrow_in_its_way_ends():
    async def first(scope):
        x = await scope.upload(full(6, 1))
        steps.append("has room")
        await until(lambda: "has borrowed" in steps)
        scope.fill(x[:UNIT], 5)
        steps.append("has called")
        steps.append(set(await values(x)))

    async def second(scope):
        await until(lambda: steps)
        image, y = await fixed_image(scope, (4, 4)), await scope.zeros(6 * UNIT, np.uint8)
        async with y.borrow():
            steps.append("has borrowed")
            await until(lambda: "has called" in steps)
            await settled()
        await until(lambda: len(steps) == 4)
        return image.nbytes

    steps = []
    with Executor(memory_limit=LIMIT) as executor:
        jobs = [executor.submit(first), executor.submit(second)]
        assert [job.result() for job in jobs] == [None, 16]
    assert steps[-1] == {1, 5}


def test_a_task_waits_for_a_borrow_whose_own_command_is_only_passing_through_the_line():
    async def ask(scope):
        await until(lambda: steps)
        return (await scope.zeros(9 * UNIT, np.uint8)).nbytes

    async def lend(scope):
        lent, small = await scope.upload(full(4, 1)), await scope.upload(full(2, 1))
        async with lent.borrow():
            with fake.hold("download"):
                steps.append("has borrowed")
                await until(lambda: ctx.statistics().bytes_set_aside)
                scope.fill(small[:UNIT], 5)
                await settled()
            return set(await values(small))

    async def context(scope):
        return scope

    steps = []
    with fake_driver() as fake, Executor(memory_limit=LIMIT, spill_limit=LIMIT) as executor:
        ctx = executor.run(context)
        jobs = [executor.submit(ask), executor.submit(lend)]
        assert [job.result() for job in jobs] == [9 * UNIT, {1, 5}]


async def test_an_image_gives_back_the_room_of_an_item_that_has_paused(device):
    async def work(scope, number):
        if number == 1:
            x = await scope.upload(full(6, 1))
            has_room.set()
            await until(lambda: images)
            scope.fill(x, 5)
            return set(await values(x))
        if number == 2:
            await has_room.wait()
            image = ctx.adopt(await scope.image((6, UNIT), np.uint8))
            await image.write(full(6, 2).reshape(6, UNIT))
            images.append(image)
            return image

    has_room, images = anyio.Event(), []
    async with Context(memory_limit=LIMIT) as ctx, ctx.stream(work, range(3)) as results:
        assert (await collect(results))[:2] == [None, {5}]
        assert (await images[0].read() == 2).all()


@pytest.mark.parametrize("holder", ["an export", "a borrow"])
@pytest.mark.parametrize("consumer_waits", [False, True])
async def test_a_command_waits_for_the_item_that_has_fixed_its_room(
    holder, consumer_waits, monkeypatch, caplog
):
    async def work(scope, number):
        if number == 1:
            x = await scope.upload(full(6, 1))
            has_room.set()
            await is_fixed.wait()
            events.append(scope.fill(x[:UNIT], 5))
            return set(await values(x))
        if number == 2:
            await has_room.wait()
            y = await scope.zeros(6 * UNIT, np.uint8)
            async with y.borrow() if holder == "a borrow" else contextlib.nullcontext():
                assert holder == "a borrow" or y.cl_mem is not None
                is_fixed.set()
                await until(lambda: "lies unused" in caplog.text or (events and events[0].done))
                assert not events[0].done

    knobs.set_idle_tensor_age(monkeypatch, 0.01)
    has_room, is_fixed, events = anyio.Event(), anyio.Event(), []
    async with Context(memory_limit=LIMIT) as ctx, ctx.stream(work, range(3)) as results:
        if consumer_waits:
            await until(lambda: events)
            await events[0]
        assert await collect(results) == [None, {1, 5}, None]
    caplog.clear()


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_jobs_command_waits_for_the_image_of_another_job(device, is_mapped):
    async def first(scope):
        x = await scope.upload(full(6, 1))
        async with x.map() if is_mapped else contextlib.nullcontext():
            steps.append("has room")
            await until(lambda: "has image" in steps)
        scope.fill(x[:UNIT], 5)
        steps.append("has called")
        return set(await values(x))

    async def second(scope):
        await until(lambda: steps)
        image = await fixed_image(scope, (6, UNIT))
        steps.append("has image")
        await until(lambda: "has called" in steps)
        await settled()
        return image.nbytes

    steps = []
    with Executor(memory_limit=LIMIT) as executor:
        jobs = [executor.submit(first), executor.submit(second)]
        assert [job.result() for job in jobs] == [{1, 5}, 6 * UNIT]


@pytest.mark.parametrize("has_a_stream", [False, True])
def test_a_command_fails_if_the_holder_of_its_room_waits_for_it(device, has_a_stream):
    async def first(scope):
        x = await scope.upload(full(6, 1))
        steps.append("has room")
        await until(lambda: "has image" in steps)
        events.append(scope.fill(x[:UNIT], 5))
        await events[0]

    async def second(scope):
        await until(lambda: steps)
        image = await fixed_image(scope, (6, UNIT))
        steps.append("has image")
        await until(lambda: events)
        if has_a_stream:
            async with scope.stream(see_it_fail, [None]) as results:
                await anext(results)
        else:
            await see_it_fail()
        return image.nbytes

    async def see_it_fail(*_):
        with pytest.raises(OutOfMemoryError, match="image"):
            await events[0]

    steps, events = [], []
    with Executor(memory_limit=LIMIT) as executor:
        jobs = [executor.submit(first), executor.submit(second)]
        assert isinstance(jobs[0].exception(), OutOfMemoryError)
        assert jobs[1].result() == 6 * UNIT


async def test_the_log_names_what_cannot_make_way_for_an_item(device, caplog):
    async def work(scope, number):
        if number == 1:
            x = await scope.zeros(4 * UNIT, np.uint8, name="lent")
            assert x.cl_mem is not None
            has_room.set()
            await until(lambda: "cannot be set aside" in caplog.text)
        elif number == 2:
            await has_room.wait()
            await scope.zeros(8 * UNIT, np.uint8)

    has_room = anyio.Event()
    async with Context(memory_limit=LIMIT) as ctx, ctx.stream(work, range(3)) as results:
        await collect(results)
    (record,) = caplog.records
    assert "lent" in record.getMessage()
    assert "reserve=" in record.getMessage()
    caplog.clear()


@pytest.mark.parametrize("mode", ["r", "w", "rw"])
@pytest.mark.parametrize("is_new", [False, True])
async def test_items_that_each_have_a_map_open_can_ask_for_more(device, mode, is_new):
    async def work(scope, number):
        if not number:
            return None
        x = await (scope.empty(3 * UNIT, np.uint8) if is_new else scope.upload(full(3, 7)))
        async with x.map(mode) as array:
            if mode != "r":
                array[:UNIT] = number
            mapped.add(number)
            await until(lambda: len(mapped) == 3)
            more = await scope.upload(full(8, number))
            assert set(await values(more)) == {number}
            await more.aclose()
            if mode != "r":
                array[UNIT:] = 10 * number
            elif not is_new:
                assert set(array) == {7}
        scope.copyto(y := await scope.empty(3 * UNIT, np.uint8), x)
        return None if is_new and mode == "r" else set(await values(y))

    mapped = set()
    async with Context(memory_limit=LIMIT) as ctx, ctx.stream(work, range(4)) as results:
        got = (await collect(results))[1:]
    if mode == "r":
        assert got == [None if is_new else {7}] * 3
    else:
        assert got == [{1, 10}, {2, 20}, {3, 30}]
    assert ctx.statistics().peak_bytes <= LIMIT


@pytest.mark.parametrize("turns", range(6))
async def test_a_map_may_end_at_any_moment_while_its_tensor_is_set_aside(device, turns):
    async def work(scope, number):
        if number == 1:
            await is_mapped.wait()
            is_asking.set()
            await scope.zeros(8 * UNIT, np.uint8)
        elif number == 2:
            x = await scope.upload(full(4, 1))
            async with x[UNIT:].map() as array:
                is_mapped.set()
                await is_asking.wait()
                for _ in range(turns):
                    await anyio.lowlevel.checkpoint()
                array += 1
            return np.bincount(await x.read()).tolist()

    is_mapped, is_asking = anyio.Event(), anyio.Event()
    async with Context(memory_limit=LIMIT) as ctx, ctx.stream(work, range(3)) as results:
        assert await collect(results) == [None, None, [0, UNIT, 3 * UNIT]]


async def test_an_error_names_the_tensors_that_cannot_be_set_aside(device):
    async def work(scope, number):
        if number:
            x = await scope.zeros(4 * UNIT, np.uint8, name=f"lent {number}")
            lent.append(x.cl_mem)
            await until(lambda: len(lent) == 2)
            await scope.zeros(4 * UNIT, np.uint8)

    lent = []
    async with Context(memory_limit=LIMIT) as ctx, ctx.stream(work, range(3)) as results:
        await anext(results)
        with pytest.raises(OutOfMemoryError, match="lent 2"):
            await anext(results)
        assert await collect(results) == [None]


async def test_a_checked_launch_that_waits_for_an_items_image_lets_that_item_launch():
    unit = 1 << 15
    source = "__kernel void add(__global const uint *x, __global uint *y) { *y = *x + 1; }"

    async def first(scope):
        _image, x = (
            await fixed_image(scope, (512, 256), np.uint32),
            await scope.zeros(unit, np.uint32),
        )
        has_image.set()
        await has_launched.wait()
        scope.launch(add, x, x, global_size=1)
        return (await x.read())[0]

    async def second(scope):
        await has_image.wait()
        x, y = [await scope.zeros(n * unit, np.uint32) for n in (1, 2)]
        scope.launch(add, x, y, global_size=1)
        await settled()
        has_launched.set()
        return (await y.read())[0]

    async def nothing(scope):
        return 0

    has_image, has_launched = anyio.Event(), anyio.Event()
    async with Context(memory_limit=57 * unit, check=True) as ctx:
        add = (await ctx.build(source)).add
        async with ctx.stream(lambda scope, step: step(scope), [nothing, first, second]) as results:
            assert [result async for result in results] == [0, 1, 1]
