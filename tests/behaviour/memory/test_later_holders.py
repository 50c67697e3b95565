"""An image or a borrow takes no room from a command that was called before it."""

import contextlib

import anyio
import numpy as np
import pytest

from aclasync import Context, InvalidObjectStateError, OutOfMemoryError

from ...fake import SOURCE, fake_driver
from ...helpers import gpu as helpers
from ...helpers import knobs
from ...helpers.device import needs_images
from ...helpers.host_tasks import held
from ...helpers.patches import force_staging
from ...helpers.waiting import is_closing, other_tasks, settled, until

fake = helpers.fake
WIDTH = 256
UNIT = 4 * WIDTH


@pytest.fixture(params=["the device", "staged", "fake"])
def device(request, monkeypatch):
    if request.param == "staged":
        force_staging(monkeypatch)
    with fake_driver() if request.param == "fake" else contextlib.nullcontext():
        yield


def rows(count, start=0):
    return np.arange(start, start + count * WIDTH, dtype=np.uint32).reshape(count, WIDTH)


@contextlib.asynccontextmanager
async def crowded(**options):
    """Yield a context with room for four rows, its kernels, and three rows that have spilled."""
    async with Context(memory_limit=4 * UNIT, spill_limit=20 * UNIT, **options) as ctx:
        kernels, large = await ctx.build(SOURCE), await ctx.upload(rows(3))
        await (await ctx.empty(4 * UNIT, np.uint8)).aclose()
        yield ctx, kernels, large
    assert ctx.statistics().peak_bytes <= 4 * UNIT


async def displace_all(ctx, kernels, large, make):
    """Have a launch on ``large`` come to its turn after ``make`` has taken its room."""
    with held(ctx) as gate:
        event = ctx.launch(kernels.bump, large, 1, global_size=large.size, wait_for=[gate.event])
        made = await make()
    await event
    assert (await large.read() == 3 * rows(3) + 1).all()
    return made


async def image_of(ctx, values, shape=None, **options):
    image = await ctx.image(shape or values.shape, values.dtype, **options)
    await image.write(values.reshape(image.shape))
    return image


@needs_images
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2 * WIDTH,), {}),
        ((2, WIDTH), {}),
        ((2, WIDTH // 4), {"channels": 4}),
        ((2, 4, WIDTH // 4), {}),
        ((2, WIDTH), {"layered": True}),
        ((2, 4, WIDTH // 4), {"layered": True}),
    ],
)
async def test_a_later_image_steps_aside_and_keeps_its_pixels(device, shape, options):
    async with crowded() as (ctx, kernels, large):
        image = await displace_all(
            ctx, kernels, large, lambda: image_of(ctx, rows(2), shape, **options)
        )
        assert (await image.read() == rows(2).reshape(image.shape)).all()
        ctx.copyto(copy := await ctx.empty(image.shape, image.dtype), image)
        assert (await copy.read() == rows(2).reshape(image.shape)).all()


@needs_images
@pytest.mark.parametrize("is_recorded", [False, True])
async def test_a_kernel_gets_the_image_that_has_come_back(device, is_recorded):
    async def show(scope):
        scope.launch(kernels.first_row, image, sampler, seen, global_size=WIDTH)

    async def make():
        nonlocal image
        image = await image_of(ctx, rows(2, 7))
        recording = await ctx.record(show)
        await recording()
        return recording

    async with crowded() as (ctx, kernels, large):
        image, sampler, seen = (
            None,
            await ctx.sampler(normalized=False),
            await ctx.zeros(WIDTH, np.uint32),
        )
        recording = await displace_all(ctx, kernels, large, make)
        await image.region[0].write(rows(1, 99)[0])
        await (recording() if is_recorded else show(ctx))
        assert (await seen.read() == rows(1, 99)).all()


@needs_images
@pytest.mark.parametrize("is_recorded", [False, True])
async def test_a_tensor_under_later_images_steps_aside_and_they_still_show_it(device, is_recorded):
    source = """__kernel void first_row(read_only image1d_buffer_t m, sampler_t s, __global uint *y)
        { y[get_global_id(0)] = read_imageui(m, (int)get_global_id(0)).x; }"""

    async def show(scope):
        scope.launch(first_row, images[0], sampler, seen, global_size=WIDTH)

    async def make():
        images.extend([await ctx.image(shape, np.uint32, tensor=x) for _ in range(2)])
        recording = await ctx.record(show)
        await recording()
        return recording

    async with crowded() as (ctx, kernels, large):
        is_fake = ctx.cl_context.__class__.__module__.startswith("tests")
        first_row = (kernels if is_fake else await ctx.build(source)).first_row
        images, shape = [], (2, WIDTH) if is_fake else 2 * WIDTH
        sampler, seen = await ctx.sampler(normalized=False), await ctx.zeros(WIDTH, np.uint32)
        x = await ctx.upload(rows(2))
        recording = await displace_all(ctx, kernels, large, make)
        await images.pop().aclose()
        await x[0].write(rows(1, 99)[0])
        await (recording() if is_recorded else show(ctx))
        assert (await seen.read() == rows(1, 99)).all()


async def test_an_image_steps_aside_where_a_spill_must_do_the_rest(fake):
    async with Context(memory_limit=4 * UNIT, spill_limit=20 * UNIT) as ctx:
        large, older = await ctx.upload(rows(4)), await ctx.upload(rows(2, 5))
        with held(ctx) as gate:
            event = ctx.fill(large[0], 1, wait_for=[gate.event])
            image = await image_of(ctx, rows(2, 7))
            await ctx.fill(older[0][:1], 5)  # This brings it to the device.
        await event
        assert (await older.read() == rows(2, 5)).all()
        assert (await image.read() == rows(2, 7)).all()


async def test_a_later_tensor_goes_before_a_later_image(fake):
    async with Context(memory_limit=4 * UNIT) as ctx:
        x = (await ctx.upload(rows(2))).reshape(-1)
        with held(ctx) as gate:
            shift = ctx.copyto(x[1 : WIDTH + 1], x[:WIDTH], wait_for=[gate.event])  # needs a copy
            image, _tensor = await image_of(ctx, rows(1)), await ctx.upload(rows(1))
        await shift
        assert image.cl_mem is not None
        assert fake.calls.count("create_image") == 1


async def test_the_cl_mem_of_an_image_on_the_host_is_refused_until_a_command_has_fetched_it(fake):
    async with crowded() as (ctx, kernels, large):
        image = await displace_all(ctx, kernels, large, lambda: image_of(ctx, rows(2)))
        with pytest.raises(InvalidObjectStateError, match=r"right after image\(\) or an awaited"):
            _ = image.cl_mem
        await ctx.copyto(await ctx.empty(WIDTH, np.uint32), image.region[0])
        assert image.cl_mem is not None


@pytest.mark.parametrize("is_over_a_tensor", [False, True])
@pytest.mark.parametrize("call", ["create_image", "transfer"])
async def test_an_image_that_the_driver_does_not_take_back_loses_nothing(
    fake, is_over_a_tensor, call, caplog
):
    async def make():
        x = await ctx.empty((2, WIDTH), np.uint32) if is_over_a_tensor else None
        return await image_of(ctx, rows(2), tensor=x)

    async with crowded() as (ctx, kernels, large):
        image = await displace_all(ctx, kernels, large, make)
        row = await ctx.empty(WIDTH, np.uint32)
        refusal = fake.inject("memory", call=call, times=99)
        with pytest.raises(OutOfMemoryError):
            await ctx.copyto(row, image.region[1])
        refusal.times = 0
        ctx.copyto(row, image.region[1])
        assert (await row.read() == rows(2)[1]).all()
    caplog.clear()


@pytest.mark.parametrize("turns", [0, 2, 4, 8, 16, 32])
async def test_an_image_may_close_at_any_moment_while_its_tensor_comes_back(
    fake, turns, monkeypatch
):
    knobs.set_idle_pool_age(monkeypatch, 0.01)
    async with crowded() as (ctx, kernels, large):
        x = await ctx.upload(rows(2))
        image = await displace_all(
            ctx, kernels, large, lambda: ctx.image(x.shape, x.dtype, tensor=x)
        )
        await ctx.fill(large[0], 1)
        event = ctx.fill(x[0], 1)
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        image.close_soon()
        await event
        assert (await x[1].read() == rows(2)[1]).all()
        await until(lambda: not fake.live("image"))


@pytest.mark.parametrize("holder", ["an image", "a recording"])
async def test_a_task_waits_for_a_closed_tensor_whose_holder_is_closing_too(fake, holder):
    async def clear(scope):
        scope.fill(x, 0)

    async def ask():
        made.append(await ctx.empty(3 * UNIT, np.uint8))

    async with Context(memory_limit=4 * UNIT) as ctx, other_tasks() as tasks:
        x, made = await ctx.upload(rows(2)), []
        is_image = holder == "an image"
        other = await (ctx.image(x.shape, x.dtype, tensor=x) if is_image else ctx.record(clear))
        with held(ctx, x):
            _ = ctx.fill(other, 1) if is_image else ctx.replay(other)
            other.close_soon()
            x.close_soon()
            tasks.start_soon(ask)
            await settled()
            assert not made
    assert made


async def test_nobody_waits_for_a_closed_tensor_under_the_image_of_a_scope_that_cannot_end(fake):
    async def other():
        async with ctx.open_scope() as scope:
            images.append(await scope.image(x.shape, x.dtype, tensor=x))
            x.close_soon()
            scope.fill(gate, 1)

    async with Context(memory_limit=4 * UNIT) as ctx:
        gate, x, images = await ctx.upload(rows(1)), await ctx.upload(rows(2)), []
        async with gate.map():
            ctx.start_soon(other)
            await until(lambda: images and is_closing(images[0]))
            with pytest.raises(OutOfMemoryError):
                await ctx.empty(2 * UNIT, np.uint8)


# Borrows


@pytest.mark.parametrize("needs", ["its tensor", "a temporary copy"])
async def test_a_command_waits_for_a_later_borrow_to_end(device, needs):
    async with crowded() as (ctx, _, large):
        x, flat = await ctx.upload(rows(2)), large.reshape(-1)
        small = (await ctx.upload(rows(2))).reshape(-1)
        with held(ctx) as gate:
            if needs == "its tensor":
                event, written = ctx.fill(flat[1:], 0, wait_for=[gate.event]), flat
            else:
                event, written = ctx.copyto(small[1:], small[:-1], wait_for=[gate.event]), small
            async with x.borrow():
                gate.open()
                await gate.event
                await settled()
                assert not event.done
        assert (await written[:2].read() == 0).all()


@pytest.mark.parametrize("waits_first", [False, True])
async def test_a_block_that_awaits_a_command_which_needs_its_room_gets_an_error(fake, waits_first):
    async def open_the_gate():
        await settled()
        gate.open()

    async with crowded() as (ctx, kernels, large), other_tasks() as tasks:
        x = await ctx.upload(rows(2))
        with held(ctx) as gate:
            ctx.launch(kernels.bump, large, 1, global_size=large.size, wait_for=[gate.event])
            async with x.borrow():
                tasks.start_soon(open_the_gate)
                if not waits_first:
                    await gate.event
                    await settled()
                with pytest.raises(InvalidObjectStateError, match="command needs its memory"):
                    await large.read()
        assert (await large.read() == 3 * rows(3) + 1).all()


@pytest.mark.parametrize("reads_the_larger", [False, True])
async def test_of_two_borrows_a_command_waits_for_the_one_that_can_help(fake, reads_the_larger):
    async def borrow_for_a_while():
        async with smaller.borrow("r"):
            await settled()
            gate.open()
            await gate.event
            await settled()

    async with Context(memory_limit=6 * UNIT, spill_limit=20 * UNIT) as ctx:
        y, larger, smaller = [await ctx.upload(rows(count, count)) for count in (2, 3, 2)]
        with held(ctx) as gate:
            source = larger[0] if reads_the_larger else y[1]
            event = ctx.copyto(y[0], source, wait_for=[gate.event])
            async with larger.borrow("r"):
                ctx.start_soon(borrow_for_a_while)
                await event
        assert (await y[0].read() == await source.read()).all()


async def test_a_command_that_is_called_inside_a_borrow_does_not_wait_for_it(fake):
    async with crowded() as (ctx, _, large), (await ctx.upload(rows(2))).borrow():
        with pytest.raises(OutOfMemoryError):
            await ctx.fill(large, 1)
