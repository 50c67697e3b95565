"""Holding more than the device does."""

import contextlib
import random

import anyio
import numpy as np
import pyopencl as cl
import pytest

from aclasync import Context, DeviceError, InvalidObjectStateError, OutOfMemoryError

from ...fake import SOURCE
from ...helpers import gpu as helpers
from ...helpers import knobs
from ...helpers.checks import assert_holds
from ...helpers.data import LARGE, noise
from ...helpers.gpu import START, equals, open_gpu
from ...helpers.host_tasks import held
from ...helpers.waiting import other_tasks, settled, until

fake = helpers.fake
SIZE = START.nbytes


@pytest.fixture
async def gpu(fake, anyio_backend):
    """The device has room for four tensors, and the host for twelve."""
    async with open_gpu(fake, memory_limit=4 * SIZE, spill_limit=12 * SIZE) as gpu:
        yield gpu
    assert gpu.ctx.statistics().peak_bytes <= 4 * SIZE
    assert gpu.ctx.statistics().bytes_spilled == 0


async def several(gpu, count):
    return [await gpu.ctx.upload(START + n) for n in range(count)]


def is_on_host(gpu, name):
    return f"tensor '{name}': open, refcount 0, on the host" in gpu.ctx.describe()


@pytest.mark.parametrize("size", [100, LARGE])
async def test_a_sweep_over_four_times_the_limit_is_right(any_options, size):
    models = [noise(size, np.uint8, seed) for seed in range(12)]
    async with Context(**any_options, memory_limit=3 * size, spill_limit=10 * size) as ctx:
        tensors = [await ctx.upload(model) for model in models]
        now = ctx.statistics()
        assert (now.bytes_in_use, now.bytes_spilled) == (3 * size, 9 * size)
        for step in range(30):
            to, at = step * 5 % 12, step * 7 % 12
            ctx.copyto(tensors[to][1 : size // 4], tensors[at][: size // 4 - 1])
            models[to][1 : size // 4] = models[at][: size // 4 - 1].copy()
        for tensor, model in zip(tensors, models, strict=True):
            await assert_holds(tensor, model)
    assert ctx.statistics().peak_bytes <= 3 * size


async def test_the_least_lately_used_goes_and_a_program_that_fits_moves_nothing(gpu):
    a, b, c = [await gpu.ctx.upload(START, name=name) for name in "abc"]
    for tensor in (c, gpu.x, a, c):
        await gpu.bump(tensor)
    assert ("download", 0) not in gpu.fake.ran
    _more = await several(gpu, 1)
    assert [is_on_host(gpu, name) for name in "abc"] == [False, True, False]
    assert await equals(b, START)
    assert is_on_host(gpu, "b")


async def test_a_tensor_that_was_only_read_goes_back_with_no_transfer(gpu):
    tensors = await several(gpu, 8)
    for _ in range(2):
        gpu.fake.ran.clear()
        for tensor in tensors:
            await gpu.ctx.launch(gpu.kernels.mix, tensor, gpu.x, gpu.x, global_size=START.size)
    assert ("upload", 0) in gpu.fake.ran
    assert ("download", 0) not in gpu.fake.ran


async def test_tensors_come_back_while_an_earlier_kernel_runs(gpu):
    tensors = await several(gpu, 8)
    await gpu.bump(gpu.x)
    with held(gpu.ctx, gpu.x):
        gpu.ctx.launch(gpu.kernels.add, tensors[0], gpu.x, 1, global_size=START.size)
        gpu.fake.ran.clear()
        await until(lambda: ("upload", 0) in gpu.fake.ran)
    assert await equals(gpu.x, START + 1)


async def test_what_is_mapped_borrowed_or_exported_stays(gpu):
    mapped, borrowed, exported = await several(gpu, 3)
    assert exported.cl_mem is not None
    image = await gpu.ctx.image(START.shape, START.dtype, tensor=gpu.x)
    async with mapped.map(), borrowed.borrow():
        with pytest.raises(OutOfMemoryError, match="spill_limit of 12288 bytes, 0 bytes are in"):
            await several(gpu, 1)
    more = await several(gpu, 5)
    assert await equals(image, START)
    with pytest.raises(InvalidObjectStateError, match="on the host for now"):
        _ = more[0].cl_mem
    async with more[0].borrow():
        assert more[0].cl_mem is not None


async def test_with_both_areas_full_calls_are_refused_and_nothing_is_lost(gpu):
    tensors = await several(gpu, 15)
    with pytest.raises(OutOfMemoryError, match="12288 bytes, 12288 bytes are in use"):
        await several(gpu, 1)
    with pytest.raises(OutOfMemoryError, match="12288 bytes, 12288 bytes are in use"):
        gpu.bump(tensors[0])
    for n, tensor in enumerate(tensors):
        assert await equals(tensor, START + n)
    await tensors.pop().aclose()
    gpu.bump(tensors[0])
    assert await equals(tensors[0], 3 * START + 1)


async def test_a_scope_may_end_with_launches_pending_on_more_than_fits(fake):
    async with open_gpu(fake, memory_limit=4 * START.nbytes, spill_limit=1 << 20) as gpu:
        async with gpu.ctx.open_scope() as scope:
            for part in [await scope.upload(START) for _ in range(8)]:
                scope.launch(gpu.kernels.mix, part, gpu.x, gpu.x, global_size=part.size)
        assert await equals(gpu.x, 41 * START)


async def test_what_was_made_after_a_call_leaves_it_room_for_its_copy(fake):
    async with open_gpu(fake, memory_limit=4 * START.nbytes) as gpu:
        with held(gpu.ctx, gpu.x):
            event = gpu.bump(gpu.x[1:], 0)
            later = [await gpu.ctx.upload(START + n) for n in range(3)]
        await event
        await until(lambda: not gpu.ctx.statistics().bytes_set_aside)
        for n, tensor in enumerate(later):
            assert await equals(tensor, START + n)


async def test_a_command_whose_tensors_cannot_fit_together_is_refused(gpu):
    tensors = await several(gpu, 5)
    with pytest.raises(OutOfMemoryError, match=r"needs 5120 bytes .* memory_limit is 4096"):
        gpu.ctx.run_host(print, writes=tensors)
    assert await equals(tensors[0], START)


async def test_reservations_images_and_recordings_work_with_spilled_tensors(gpu):
    tensors = await several(gpu, 6)

    async def step(scope, tensor):
        scope.copyto(spare := await scope.empty(START.shape, START.dtype), tensors[0])
        scope.launch(gpu.kernels.mix, spare, tensor, tensor, global_size=START.size)

    recording = await gpu.ctx.record(step, tensors[1])
    async with gpu.ctx.open_scope(reserve=4 * SIZE):
        assert gpu.ctx.statistics().bytes_in_use == 0
    for tensor in 2 * tensors[1:]:
        gpu.ctx.replay(recording, tensor)
    for n, tensor in enumerate(tensors[1:], 1):
        assert await equals(tensor, 11 * START + n)
    assert await equals(await gpu.ctx.image(START.shape, START.dtype, tensor=gpu.x), START)


async def test_it_spills_when_the_driver_has_less_than_the_limit(fake):
    fake.capacity = 3 * SIZE
    async with open_gpu(fake, spill_limit=20 * SIZE) as gpu:
        tensors = await several(gpu, 8)
        for tensor in tensors:
            gpu.bump(tensor)
        for n, tensor in enumerate(tensors):
            assert await equals(tensor, 3 * (START + n) + 1)


@pytest.mark.parametrize("is_nested", [False, True])
async def test_a_spilled_tensor_comes_back_though_all_is_reserved(any_options, is_nested):
    async def job(number):
        async with (
            ctx.open_scope(reserve=4000) as outer,
            outer.open_scope(reserve=4000 * is_nested) as scope,
        ):
            inside.append(number)
            await until(lambda: len(inside) >= 2)
            scope.copyto(total[number : number + 1], await scope.upload(np.int32([number])))
            await scope.finish()
            await scope.zeros(4000 - 4, np.uint8)

    inside = []
    async with Context(**any_options, memory_limit=8000, spill_limit=2000) as ctx:
        total = await ctx.upload(np.full(250, 9, np.int32))
        await (await ctx.empty(8000, np.uint8)).aclose()
        async with anyio.create_task_group() as tasks:
            for number in range(4):
                tasks.start_soon(job, number)
        assert (await total[:5].read()).tolist() == [0, 1, 2, 3, 9]


async def test_waiting_scopes_do_not_take_what_a_reservation_gives_up_for_a_tensor(any_options):
    async def wait_in_line():
        async with ctx.open_scope(reserve=1000):
            await anyio.sleep_forever()

    async with Context(**any_options, memory_limit=8000, spill_limit=2000) as ctx:
        total = await ctx.upload(np.full(250, 9, np.int32))
        await (await ctx.empty(8000, np.uint8)).aclose()
        async with ctx.open_scope(reserve=8000) as scope, anyio.create_task_group() as tasks:
            for _ in range(6):
                tasks.start_soon(wait_in_line)
            await until(lambda: ctx.statistics().waiting_scopes == 6)
            await scope.fill(total[:1], 1)
            await scope.zeros(7000, np.uint8)
            tasks.cancel_scope.cancel()
        assert (await total[:2].read()).tolist() == [1, 9]


@pytest.mark.parametrize("is_written", [False, True])
async def test_a_held_command_does_not_fetch_back_what_an_allocation_has_spilled(gpu, is_written):
    ctx = gpu.ctx
    y = await (ctx.zeros if is_written else ctx.empty)(2 * START.size, np.uint32)
    async with gpu.x.map():
        ctx.launch(gpu.kernels.add, gpu.x, y[: START.size], 1, global_size=START.size)
        await ctx.empty(2 * SIZE, np.uint8)
    assert await equals(y[: START.size], START + 1)


async def test_a_tensor_returns_to_the_room_of_an_image_that_closes_and_of_tensors_that_spill(gpu):
    ctx = gpu.ctx
    large = await ctx.upload(np.tile(START, 4))
    image, (source, _) = await ctx.image((2, START.size), np.uint32), await several(gpu, 2)
    with gpu.fake.hold("copy") as hold:
        ctx.copyto(image.region[0], source)
        await until(hold.entered.is_set)
        image.close_soon()
        launch = gpu.bump(large)
        await settled()
    await launch
    assert await equals(large, 3 * np.tile(START, 4) + 1)


async def test_a_held_command_does_not_fetch_back_what_a_waiting_reservation_has_spilled(gpu):
    async def reserve():
        async with ctx.open_scope(reserve=3 * SIZE):
            pass

    ctx = gpu.ctx
    y = await ctx.upload(np.tile(START, 2)[:-1])
    async with other_tasks() as tasks, gpu.x.map(), ctx.open_scope(reserve=SIZE):
        ctx.copyto(y[: START.size], gpu.x)
        tasks.start_soon(reserve)
        await until(lambda: ctx.statistics().bytes_spilled)
        for _ in range(10):
            await settled()
        assert ctx.statistics().waiting_scopes == 1
        assert [name for name, _ in gpu.fake.ran].count("upload") == 2  # These made x and y.
    assert await equals(y[: START.size], START)


async def test_a_loop_that_reuses_busy_memory_does_not_starve_a_larger_tensor(gpu):
    async def reuse():
        while True:
            gpu.bump(tensor := await ctx.empty(START.size + 1, np.uint32))
            tensor.close_soon()
            made.append(tensor)

    async def ask():
        await ctx.empty(3 * SIZE, np.uint8)
        tasks.cancel_scope.cancel()

    ctx, made = gpu.ctx, []
    async with other_tasks() as tasks:
        with gpu.fake.hold("bump"):
            gpu.bump(first := await ctx.empty(START.size + 1, np.uint32))
            first.close_soon()
            tasks.start_soon(ask)
            await settled()
            tasks.start_soon(reuse)
            await settled()
            assert not made


@pytest.mark.parametrize("spill_limit", [0, 10 * SIZE])
async def test_a_closed_tensor_behind_a_user_event_spills_or_else_is_waited_for(
    spill_limit, monkeypatch
):
    knobs.set_idle_tensor_age(monkeypatch, 3600)

    async def allocate():
        made.append(await ctx.empty(3 * SIZE, np.uint8))

    made = []
    async with (
        Context(memory_limit=4 * SIZE, spill_limit=spill_limit) as ctx,
        other_tasks() as tasks,
    ):
        event, first = cl.UserEvent(ctx.cl_context), await ctx.empty(3 * SIZE, np.uint8)
        ctx.fill(first, 1, wait_for=[event])
        first.close_soon()
        tasks.start_soon(allocate)
        await (until(lambda: made) if spill_limit else settled())
        assert len(made) == bool(spill_limit)
        event.set_status(cl.command_execution_status.COMPLETE)
    assert len(made) == 1


PINNED = 300_000  # A spilled tensor of this many bytes gets pinned memory on the host.


async def swept_until_pinned(ctx):
    """Return four tensors that have each been to the host and back, for room for two."""
    tensors = [await ctx.upload(np.full(PINNED, n, np.uint8)) for n in range(4)]
    for tensor in tensors * 3:
        await ctx.fill(tensor[:1], 9)
    return tensors


async def test_tensors_that_have_spilled_before_move_with_no_thread(fake):
    async with Context(memory_limit=2 * PINNED, spill_limit=4 * PINNED) as ctx:
        tensors = await swept_until_pinned(ctx)
        fake.calls.clear()
        for tensor in tensors * 2:
            ctx.fill(tensor[:1], 8)
        await ctx.finish()
        assert fake.calls.count("start_transfer") >= 4  # Two must leave, and two return.
        assert "transfer" not in fake.calls
        assert [list((await t.read())[:2]) for t in tensors] == [[8, n] for n in range(4)]


@pytest.mark.parametrize("skip", range(4))
@pytest.mark.parametrize("fault", ["memory", "resources", "status"])
async def test_a_pinned_move_that_fails_loses_nothing(fake, fault, skip):
    async with Context(memory_limit=2 * PINNED, spill_limit=4 * PINNED) as ctx:
        tensors = await swept_until_pinned(ctx)
        injection = fake.inject(fault, call="start_transfer", skip=skip)
        for tensor in tensors * 2:
            with contextlib.suppress(DeviceError, OutOfMemoryError):
                async with tensor.borrow("r"):
                    pass
                await ctx.fill(tensor[:1], 9)
        assert injection.hit
        assert [list((await t.read())[:2]) for t in tensors] == [[9, n] for n in range(4)]


@pytest.mark.parametrize("skip", range(2))
async def test_a_refused_move_is_tried_again_once_the_pool_has_given_way(fake, skip):
    async with Context(memory_limit=2 * PINNED + 5000, spill_limit=4 * PINNED) as ctx:
        tensors = await swept_until_pinned(ctx)
        await (await ctx.zeros(1000, np.uint8)).aclose()
        injection = fake.inject("memory", call="start_transfer", skip=skip)
        for tensor in tensors:
            await ctx.fill(tensor[:1], 8)
        assert injection.hit
        assert [list((await t.read())[:2]) for t in tensors] == [[8, n] for n in range(4)]


async def test_a_refused_spill_closes_no_tensor_that_is_about_to_leave_too(fake, caplog):
    async with Context(memory_limit=2 * PINNED + 1, spill_limit=20 * PINNED) as ctx:
        gate, large = await ctx.zeros(1, np.uint8), await ctx.zeros(2 * PINNED, np.uint8)
        small = [await ctx.upload(np.full(PINNED, n, np.uint8)) for n in (2, 3)]
        for _ in range(4):
            await ctx.fill(large[:1], 9)
            await ctx.fill(small[0][:1], 9)
            await ctx.fill(small[1][:1], 9)
        async with gate.map():
            del small[1]
            injection = fake.inject("memory", call="start_transfer")
            ctx.copyto(large[:1], gate)  # It is held, so room is made for it ahead of time.
            await until(lambda: injection.hit)
        assert list((await small[0].read())[:2]) == [9, 2]
        assert not (await large.read()).any()
    assert "failed" not in caplog.text


@pytest.mark.parametrize("seed", range(3))
async def test_checked_launches_that_wait_for_their_turn_keep_no_tensor_in_place(seed):
    unit, rng = 1 << 15, random.Random(seed)
    source = "__kernel void add(__global const uint *x, __global uint *y) { *y = *x + 1; }"
    async with Context(memory_limit=44 * unit, spill_limit=400 * unit, check=True) as ctx:
        add = (await ctx.build(source)).add
        tensors = [await ctx.zeros(n * unit, np.uint32) for n in (2, 1, 1, 1, 1)]
        counts = [0] * len(tensors)
        for _ in range(60):
            target = rng.randrange(len(tensors))
            origin = target and rng.randrange(1, len(tensors))
            event = ctx.launch(add, tensors[origin], tensors[target], global_size=1)
            counts[target] = counts[origin] + 1
            if rng.random() < 0.2:
                await event
        assert [(await tensor.read())[0] for tensor in tensors] == counts


async def test_a_refused_launch_does_not_hold_up_the_refused_spill_that_it_waits_for(fake):
    async with Context(memory_limit=4 * PINNED, spill_limit=40 * PINNED) as ctx:
        bump = (await ctx.build(SOURCE)).bump
        large, *small = [await ctx.zeros(n * PINNED // 4, np.uint32) for n in (2, 1, 1, 1, 1)]
        for tensor in [large, *small] * 4:
            await ctx.launch(bump, tensor, 0, global_size=1)
        for tensor in small[:3]:
            await tensor.aclose()
        _unwritten = await ctx.empty(PINNED, np.uint8)  # It leaves with no transfer.
        await ctx.launch(bump, large, 0, global_size=1)
        refusals = [fake.inject("memory", call=call) for call in ("launch", "start_transfer")]
        await ctx.launch(bump, large, 7, global_size=1)
        assert all(refusal.hit for refusal in refusals)
        assert (await large.read())[0] == 7


async def test_a_tensor_that_is_mapped_after_a_call_does_not_fail_that(fake):
    async with Context(memory_limit=4 * SIZE + 1, spill_limit=12 * SIZE) as ctx:
        gate, large, x = [await ctx.zeros(n, np.uint8) for n in (1, 3 * SIZE, 2 * SIZE)]
        array = await gate.map()
        copy = ctx.copyto(large[:1], gate)
        async with x.map() as shown:
            array[0] = 5
            await gate.unmap(array)
            await copy
            shown[0] = 6
        assert [(await tensor.read())[0] for tensor in (large, x)] == [5, 6]


@pytest.mark.parametrize("is_over_a_tensor", [False, True])
@pytest.mark.parametrize("asker", ["command", "task"])
async def test_an_image_that_is_closing_can_spill(fake, asker, is_over_a_tensor):
    async with Context(memory_limit=4 * SIZE, spill_limit=12 * SIZE) as ctx:
        large, x = [await ctx.zeros(n * SIZE, np.uint8) for n in (3, 2)]
        image = await ctx.image(2 * SIZE, np.uint8, tensor=x if is_over_a_tensor else None)
        last = await ctx.zeros(1, np.uint8)
        async with last.map():
            ctx.copyto(image.region[:1], last)
            ctx.fill(image, 9)
            ctx.copyto(last, image.region[-1:])
            image.close_soon()
            await (ctx.fill(large, 1) if asker == "command" else ctx.zeros(3 * SIZE, np.uint8))
        assert await last.read() == 9


async def test_a_task_gets_the_room_of_a_closed_tensor_whose_event_it_is_yet_to_set(monkeypatch):
    knobs.set_idle_tensor_age(monkeypatch, 0.01)
    async with Context(memory_limit=4 * SIZE) as ctx:
        event, result = cl.UserEvent(ctx.cl_context), await ctx.zeros(1, np.uint8)
        tensor = await ctx.upload(np.full(3 * SIZE, 7, np.uint8))
        ctx.copyto(result, tensor[:1], wait_for=[event])
        tensor.close_soon()
        later = await ctx.upload(np.full(3 * SIZE, 8, np.uint8))
        event.set_status(cl.command_execution_status.COMPLETE)
        assert [set(await each.read()) for each in (result, later)] == [{7}, {8}]
    assert ctx.statistics().peak_bytes <= 4 * SIZE
