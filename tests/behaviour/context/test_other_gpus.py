"""What the drivers of AMD, Intel and Mesa do to the package, on the fake."""

import numpy as np
import pytest

from aclasync import Context, DeviceLostError

from ...fake import SOURCE
from ...helpers import gpu as helpers
from ...helpers import knobs
from ...helpers.errors import Boom
from ...helpers.gpu import START, equals, open_gpu
from ...helpers.waiting import once, settled, until

fake, gpu = helpers.fake, helpers.gpu
slow_queues = pytest.mark.parametrize("fake", [{"slow_queues": True}], indirect=True, ids=["slow"])
hidden_resets = pytest.mark.parametrize(
    "fake", [{"hides_resets": True}], indirect=True, ids=["hidden resets"]
)


# Queues that are slow to make


@slow_queues
async def test_work_goes_on_while_a_queue_is_made(gpu):
    y = await gpu.ctx.upload(START)
    await gpu.bump(y)
    async with gpu.ctx.open_scope() as scope:
        with gpu.fake.hold("create_queue") as hold:
            events = [gpu.bump(gpu.x, k, scope) for k in (1, 2)]
            await until(hold.entered.is_set)
            await gpu.bump(y)
            assert not any(event.done for event in events)
    assert await equals(gpu.x, 3 * (3 * START + 1) + 2)


@slow_queues
@pytest.mark.parametrize("first", ["launch", "fill", "write", "read", "replay", "borrow", "run_cl"])
async def test_no_first_use_of_a_scope_makes_its_queue_on_the_loop(gpu, first):
    async def step(scope, tensor):
        gpu.bump(tensor, 1, scope)

    recording = await gpu.ctx.record(step, gpu.x)
    async with gpu.ctx.open_scope() as scope:
        x = await scope.empty(START.shape, START.dtype)
        if first == "launch":
            await gpu.bump(x, 1, scope)
        elif first == "fill":
            await scope.fill(x, 1)
        elif first == "write":
            await x.write(START)
        elif first == "read":
            await x.read()
        elif first == "replay":
            await scope.replay(recording, x, times=3)
        elif first == "borrow":
            async with x.borrow() as array:
                array.fill(1)
        else:
            await scope.run_cl(lambda array: array.fill(1), writes=[x])


@slow_queues
async def test_a_scope_may_close_while_its_queue_is_made(gpu):
    await gpu.bump(gpu.x)
    with gpu.fake.hold("create_queue") as hold, pytest.raises(Boom):
        async with gpu.ctx.open_scope() as scope:
            gpu.bump(await scope.empty(4, np.uint32), 1, scope)
            await until(hold.entered.is_set)
            gpu.ctx.start_soon(once, lambda: True, hold.release)
            raise Boom
    assert await equals(gpu.x, 3 * START + 1)


@slow_queues
async def test_a_queue_that_found_no_memory_is_made_once_the_pool_has_given_way(gpu):
    await gpu.bump(gpu.x)
    await gpu.pool(4096)
    injection = gpu.fake.inject("memory", call="create_queue")
    async with gpu.ctx.open_scope() as scope:
        await gpu.bump(gpu.x, 2, scope)
    assert injection.hit
    assert await equals(gpu.x, 3 * (3 * START + 1) + 2)


# Kernels that print


async def test_every_launch_of_a_kernel_that_prints_leaves_the_loop_free(gpu):
    expected = START
    for _ in range(2):
        with gpu.fake.hold("chatty") as hold:
            event = gpu.bump(gpu.x, kernel="chatty")
            await until(hold.entered.is_set)
            await settled()
            assert not event.done
        await event
    for _ in range(50):  # A burst would otherwise go straight to the driver.
        gpu.bump(gpu.x, kernel="chatty")
    for _ in range(52):
        expected = 3 * expected + 1
    assert await equals(gpu.x, expected)


async def test_a_kernel_that_prints_is_replayed_on_a_thread(gpu):
    async def step(scope, tensor):
        gpu.bump(tensor, 1, scope, "chatty")

    recording, expected = await gpu.ctx.record(step, gpu.x), START
    for times in (1, 1, 3, 1):
        await gpu.ctx.replay(recording, gpu.x, times=times)
        for _ in range(times):
            expected = 3 * expected + 1
    assert await equals(gpu.x, expected)


# Resets


@hidden_resets
@pytest.mark.parametrize("is_late", [False, True], ids=["before the wait", "during it"])
async def test_a_reset_that_only_a_wait_reports_ends_the_context(fake, monkeypatch, is_late):
    knobs.set_reset_patience(monkeypatch, 0.001)
    async with Context() as ctx:
        program, x = await ctx.build(SOURCE), await ctx.upload(START)
        with fake.hold("bump") as hold:
            fake.calls.clear()
            event = ctx.launch(program.bump, x, 1, global_size=x.size)
            await until(lambda: "finish" in fake.calls if is_late else hold.entered.is_set())
            fake.reset()
        with pytest.raises(DeviceLostError):
            await event
        with pytest.raises(DeviceLostError):
            await x.read()


@hidden_resets
async def test_a_long_kernel_is_not_taken_for_a_reset(fake, monkeypatch):
    knobs.set_reset_patience(monkeypatch, 0.001)
    async with open_gpu(fake) as gpu, gpu.busy():
        fake.calls.clear()
        await until(lambda: "finish" in fake.calls)
        await gpu.bump(gpu.x)
        assert await equals(gpu.x, 3 * START + 1)
