"""Several devices in one context."""

import numpy as np
import pytest

from aclasync import Context, InvalidArgumentError

from ...helpers.checks import assert_holds, assert_same, check_call_order, refused
from ...helpers.contexts import trio_only
from ...helpers.data import noise
from ...helpers.device import DEVICE, needs_images
from ...helpers.programs import STEP

PAIR = DEVICE.platform.get_devices()[:2]

pytestmark = pytest.mark.skipif(len(PAIR) < 2, reason="the platform has one device")
anyio_backend = trio_only


@pytest.fixture
async def both(device_options):
    async with Context(**device_options, device=PAIR) as context:
        yield context


async def test_the_first_in_the_list_is_the_default():
    async with Context(device=PAIR[::-1]) as ctx:
        assert ctx.devices == PAIR[::-1]
        assert ctx.cl_device == ctx.cl_queue.device == PAIR[1]
        await check_call_order(ctx, [ctx], steps=10)


async def test_a_scope_passes_its_device_down(both):
    kernel = (await both.build(STEP)).step_on
    for choice, device in ((1, PAIR[1]), (PAIR[1], PAIR[1]), (PAIR[0].name[2:], PAIR[0])):
        async with both.open_scope(device=choice) as outer, outer.open_scope() as inner:
            tensor = await inner.upload(np.uint32([1]))
            for queue in (outer, inner, await inner.queue(), await both.queue(device=choice)):
                await (event := queue.launch(kernel, tensor, tensor, 0, global_size=1))
                assert queue.cl_device == event.cl_event.command_queue.device == device
            assert await tensor.read() == 4**4


async def test_call_order_holds_across_devices(both):
    await check_call_order(both, [await both.queue(device=device) for device in PAIR], steps=300)


@needs_images
async def test_an_image_moves_between_devices(both):
    values = noise((5, 7, 4))
    image, out = await both.image((5, 7), "f4", channels=4), await both.empty(values.shape, "f4")
    async with both.open_scope(device=1) as other:
        other.copyto(image, await other.upload(values))
        both.copyto(out, image)
    await assert_holds(out, values)


async def test_a_stream_spreads_its_items_unless_its_scope_chose_a_device(both):
    kernel = (await both.build(STEP)).step_on
    shared = await both.upload(noise(64, np.uint32))

    async def work(scope, item):
        tensor = await scope.zeros(64, np.uint32)
        scope.launch(kernel, tensor, shared, item, global_size=64)
        return scope.cl_queue.device, await tensor.read()

    async def devices_used(scope, **options):
        async with scope.stream(work, range(12), **options) as stream:
            results = [result async for result in stream]
        for item, (_, array) in enumerate(results):
            assert_same(array, noise(64, np.uint32) + item)
        return {device for device, _ in results}

    assert await devices_used(both) == await devices_used(both, depth=1) == set(PAIR)
    async with both.open_scope(device=1) as second:
        assert await devices_used(second) == {PAIR[1]}


async def test_a_device_outside_the_context_is_refused():
    async with Context(device=PAIR[0]) as ctx:
        for device in (PAIR[1], 1, -1, "no such device"):
            with refused(ctx, InvalidArgumentError, "not a device of this context.*0: "):
                await ctx.queue(device=device)
            with refused(ctx, InvalidArgumentError, "not a device of this context"):
                ctx.open_scope(device=device)
