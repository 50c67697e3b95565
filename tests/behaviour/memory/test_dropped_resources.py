"""Every kind of resource closes early once nothing can reach it, and none does before."""

import sys

import numpy as np
import pytest

from ...fake import SOURCE
from ...helpers import gpu as helpers
from ...helpers.data import MIB
from ...helpers.gpu import START, equals
from ...helpers.waiting import until

fake, gpu = helpers.fake, helpers.gpu


async def recording_of_its_own_tensor(ctx):
    dark = await ctx.zeros(MIB, np.uint8)

    async def clear(scope):
        scope.fill(dark, 1)

    await (await ctx.record(clear))()


async def image_of_a_tensor(ctx):
    await ctx.image(MIB // 1024, np.uint8, tensor=await ctx.empty(MIB, np.uint8))


MAKERS = {
    "recording": recording_of_its_own_tensor,
    "image": lambda ctx: ctx.image((1024, 1024), np.uint8),
    "image of a tensor": image_of_a_tensor,
    "empty tensor": lambda ctx: ctx.upload(np.zeros(0, np.float32)),
    "tensor with no memory": lambda ctx: ctx.empty(4, np.float32, allocate=False),
    "pinning": lambda ctx: ctx.pin(np.zeros(MIB, np.uint8)),
    "sampler": lambda ctx: ctx.sampler(),
    "queue": lambda ctx: ctx.queue(),
    "program": lambda ctx: ctx.build(SOURCE),
}


@pytest.mark.parametrize("kind", MAKERS)
async def test_a_loop_that_drops_what_it_makes_does_not_pile_it_up(gpu, kind):
    before = gpu.ctx.statistics()
    for _ in range(30):
        await MAKERS[kind](gpu.ctx)
    after = gpu.ctx.statistics()
    assert after.live_resources <= before.live_resources + 5
    assert after.bytes_in_use <= before.bytes_in_use + 3 * MIB
    assert after.bytes_pinned <= before.bytes_pinned + 3 * MIB


async def test_a_dropped_pinning_serves_its_array_for_as_long_as_that_is_kept(gpu):
    ring = [np.full(MIB, n, np.uint8) for n in range(4)]
    for frame in ring:
        await gpu.ctx.pin(frame)
    staged, pinned = gpu.ctx.statistics().bytes_staged, gpu.ctx.statistics().bytes_pinned
    for frame in ring:
        await gpu.ctx.upload(frame)
    assert gpu.ctx.statistics().bytes_staged == staged
    del frame
    # A thread of the context's may have the last frame for a moment longer than the others.
    await until(lambda: len(set(map(sys.getrefcount, ring))) == 1)
    ring.clear()
    await gpu.ctx.pin(np.zeros(MIB, np.uint8))
    assert gpu.ctx.statistics().bytes_pinned == pinned - 3 * MIB


async def test_dropped_images_make_room_under_the_limit(fake):
    async with helpers.open_gpu(fake, memory_limit=2 * MIB) as gpu:
        for width in range(1000, 1010):
            await gpu.ctx.image((1024, width), np.uint8)


async def test_work_on_a_dropped_queue_or_recording_still_runs(gpu):
    async def step(scope, x):
        gpu.bump(x, 1, scope)

    with gpu.fake.hold("bump"):
        gpu.bump(gpu.x, 1, await gpu.ctx.queue())
        gpu.ctx.replay(await gpu.ctx.record(step, gpu.x), gpu.x)
        await gpu.ctx.empty(1, np.uint8)
    assert await equals(gpu.x, 9 * START + 4)


async def test_a_stream_keeps_a_recording_that_has_no_name(gpu):
    async def echo(scope, frame):
        return await (await scope.upload(frame)).read()

    frames = [START + n for n in range(100)]
    async with gpu.ctx.stream(await gpu.ctx.record(echo, START), iter(frames)) as results:
        for frame in frames:
            assert np.array_equal(await anext(results), frame)
            await gpu.ctx.empty(1, np.uint8)


async def test_a_callback_keeps_a_dropped_resource_open(gpu):
    closed = []
    (await gpu.ctx.sampler()).on_close(lambda: closed.append(1))
    before = gpu.ctx.refcount
    for _ in range(3):
        await gpu.ctx.empty(0, np.uint8)
    assert not closed
    assert gpu.ctx.refcount == before + 1
