"""Commands that share one event, and reads that go behind their kernel, on the fake driver."""

import anyio
import anyio.lowlevel
import numpy as np
import pytest

from aclasync import BuildError, DeviceError, InvalidObjectStateError

from ...helpers import gpu as helpers
from ...helpers.gpu import START, equals, open_gpu
from ...helpers.waiting import other_tasks, settled, until

fake, gpu = helpers.fake, helpers.gpu


def burst(gpu, tensor, count):
    """Return the event of the last launch. The others are dropped, as they usually are."""
    for k in range(count - 1):
        gpu.bump(tensor, k)
    return gpu.bump(tensor, count - 1)


def bumped(count, data=START):
    for k in range(count):
        data = 3 * data + np.uint32(k)
    return data


async def events_for(gpu, count):
    """Make a burst, and return how many events the driver had to make for it."""
    before = set(gpu.driver.events)
    await burst(gpu, gpu.x, count)
    return len(gpu.driver.events - before)


async def test_a_burst_needs_few_events_and_keeps_its_order(gpu):
    assert await events_for(gpu, 100) < 20
    assert await equals(gpu.x, bumped(100))


async def test_a_failed_build_does_not_slow_later_bursts(gpu):
    with pytest.raises(BuildError):
        await gpu.ctx.build("__kernel void unknown() {}")
    assert await events_for(gpu, 100) < 20


async def test_a_call_on_an_idle_queue_starts_at_once(gpu):
    await gpu.bump(gpu.x)
    gpu.bump(gpu.x)
    assert [op.flushed for op in gpu.driver.device.pending] == [True]


async def test_a_burst_that_nobody_awaits_runs_once_its_task_yields(gpu):
    await gpu.bump(gpu.x)
    before = len(gpu.fake.ran)
    burst(gpu, gpu.x, 5)
    for _ in range(3):  # A few turns of the loop are enough, with no help from another thread.
        await anyio.lowlevel.checkpoint()
    assert all(op.flushed for op in gpu.driver.device.pending)
    await until(lambda: [name for name, _ in gpu.fake.ran[before:]].count("bump") == 5)


async def test_small_writes_behind_a_kernel_each_keep_their_own_data(gpu):
    """They are more than there are staging blocks, and none can start before the kernel ends."""
    data = np.arange(20_000, dtype=np.uint32)
    tensors = [await gpu.ctx.upload(data) for _ in range(24)]
    await gpu.bump(gpu.x)

    async def write_all():
        for number, tensor in enumerate(tensors):
            gpu.bump(tensor)
            await tensor.write(data + number)

    async with other_tasks() as tasks:
        with gpu.fake.hold("bump"):
            tasks.start_soon(write_all)
            await settled()
    assert all([await equals(tensor, data + n) for n, tensor in enumerate(tensors)])


async def test_a_burst_waits_for_a_map_of_what_it_comes_to_use(gpu):
    y = await gpu.ctx.upload(START)
    async with y.map() as array:
        burst(gpu, gpu.x, 20)
        gpu.bump(y, 0)
        array[:] = 1
    assert await equals(y, np.full(256, 3))


async def test_another_queue_follows_the_end_of_a_burst(gpu):
    queue, y = await gpu.ctx.queue(), await gpu.ctx.empty(256, np.uint32)
    burst(gpu, gpu.x, 20)
    queue.copyto(y, gpu.x)
    burst(gpu, gpu.x, 20)
    assert await equals(y, bumped(20))
    assert await equals(gpu.x, bumped(20, bumped(20)))


async def test_a_tensor_that_joins_a_burst_closes_only_after_it(gpu):
    y = await gpu.ctx.upload(START)
    with gpu.fake.hold("bump"):
        burst(gpu, gpu.x, 20)
        gpu.ctx.fill(y, 7)
        gpu.ctx.start_soon(y.aclose)
        await until(lambda: "closing" in repr(y))
        assert not y.closed
    await until(lambda: y.closed)


async def test_a_failure_in_a_burst_spoils_what_it_wrote(gpu):
    y, untouched = await gpu.ctx.upload(START), await gpu.ctx.upload(START)
    burst(gpu, gpu.x, 20)
    event = gpu.ctx.launch(gpu.kernels.crash, y, global_size=1)
    with pytest.raises(DeviceError):
        await event
    with pytest.raises(InvalidObjectStateError, match="invalid"):
        await y.read()
    assert await equals(untouched, START)


async def test_a_small_read_goes_to_the_driver_before_its_kernel_has_ended(gpu):
    async def check():
        assert await equals(gpu.x, 3 * START + 1)

    async with anyio.create_task_group() as tasks:
        with gpu.fake.hold("bump"):
            gpu.bump(gpu.x)
            tasks.start_soon(check)
            await until(lambda: len(gpu.driver.device.pending) == 2)


async def test_a_read_behind_a_kernel_can_be_left_and_never_writes_its_array(fake):
    out = np.zeros(256, np.uint32)
    async with open_gpu(fake) as gpu:
        with fake.hold("bump"):
            gpu.bump(gpu.x)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(gpu.x.read, out)
                await until(lambda: len(gpu.driver.device.pending) == 2)
                tasks.cancel_scope.cancel()
            assert gpu.x.refcount == 1
    assert not out.any()


async def test_a_read_behind_a_kernel_that_fails_leaves_its_array_alone(gpu):
    out = np.zeros(256, np.uint32)
    event = gpu.ctx.launch(gpu.kernels.crash, gpu.x, global_size=1)
    with pytest.raises(InvalidObjectStateError, match="invalid"):
        await gpu.x.read(out)
    with pytest.raises(DeviceError):
        await event
    assert not out.any()


async def test_an_earlier_failure_spoils_only_what_depends_on_it_in_a_burst(gpu):
    rows, y = await gpu.ctx.zeros((3, 256), np.uint32), await gpu.ctx.zeros(256, np.uint32)
    with gpu.fake.hold("crash"):
        event = gpu.ctx.launch(gpu.kernels.crash, rows[:2], global_size=1)
        burst(gpu, gpu.x, 12)
        gpu.ctx.copyto(y, rows[0])
        gpu.ctx.fill(rows[0], 5)
        gpu.bump(rows[2], 4)
    with pytest.raises(DeviceError):
        await event
    assert await equals(gpu.x, bumped(12))
    assert await equals(rows[0], np.full(256, 5))
    assert await equals(rows[2], np.full(256, 4))
    for spoiled in (y, rows[1]):
        with pytest.raises(InvalidObjectStateError, match="invalid"):
            await spoiled.read()


async def test_a_burst_whose_event_is_refused_still_ends_well(gpu):
    event = burst(gpu, gpu.x, 20)
    injection = gpu.fake.inject("memory", call="mark")
    await event
    assert injection.hit
    assert await equals(gpu.x, bumped(20))


async def test_a_read_that_was_left_reports_no_failure(gpu):
    async with gpu.ctx.open_scope() as scope:
        with gpu.fake.hold("crash"):
            event = scope.launch(gpu.kernels.crash, gpu.x, global_size=1)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(gpu.x.read)
                await until(lambda: len(gpu.driver.device.pending) == 2)
                tasks.cancel_scope.cancel()
        with pytest.raises(DeviceError):
            await event
    await gpu.x.aclose()
    assert "nobody has seen" not in gpu.ctx.describe()


async def test_an_event_that_is_kept_ends_before_the_calls_after_it(gpu):
    y = await gpu.ctx.upload(START)
    with gpu.fake.hold("add"):
        event = burst(gpu, gpu.x, 5)
        later = gpu.ctx.launch(gpu.kernels.add, y, y, 1, global_size=y.size)
        await event
        assert not later.done


@pytest.mark.parametrize("fake", [{}, {"markers_tell_failures": False}], indirect=True)
@pytest.mark.parametrize("position", [0, 14, 29])
async def test_a_launch_that_fails_inside_a_burst_is_never_silent(gpu, position):
    gpu.fake.inject("status", call="launch", skip=position)
    burst(gpu, gpu.x, 30)
    with pytest.raises(DeviceError):
        await gpu.ctx.finish()
    with pytest.raises(InvalidObjectStateError, match="invalid"):
        await gpu.x.read()


@pytest.mark.parametrize("fake", [{}, {"markers_tell_failures": False}], indirect=True)
@pytest.mark.parametrize("position", [0, 14, 29])
async def test_a_launch_that_fails_inside_a_recording_is_never_silent(gpu, position):
    async def steps(scope, x):
        for k in range(30):
            gpu.bump(x, k, scope)

    recording = await gpu.ctx.record(steps, gpu.x)
    gpu.fake.inject("status", call="launch", skip=position)
    with pytest.raises(DeviceError):
        await gpu.ctx.replay(recording, gpu.x)
    with pytest.raises(InvalidObjectStateError, match="invalid"):
        await gpu.x.read()


async def test_finish_raises_a_failure_that_shares_its_mark_with_a_small_write(gpu):
    with gpu.fake.hold():
        gpu.bump(gpu.x)
        gpu.ctx.launch(gpu.kernels.crash, gpu.x, global_size=1)
        await gpu.x.write(START)
    with pytest.raises(DeviceError):
        await gpu.ctx.finish()


async def test_a_slow_launch_hides_the_end_of_no_call_on_another_queue(gpu):
    queue, y = await gpu.ctx.queue(), await gpu.ctx.upload(START)
    with gpu.fake.hold("chatty"):
        event = burst(gpu, gpu.x, 3)
        gpu.bump(y, 1, queue, "chatty")
        await event


async def test_a_queue_that_may_have_few_calls_follows_another(fake):
    async with open_gpu(fake, max_pending=2) as gpu:
        queues = [await gpu.ctx.queue() for _ in range(2)]
        for k in range(6):
            event = gpu.bump(gpu.x, k, queues[k % 2])
            if k % 2:
                await event
        assert await equals(gpu.x, bumped(6))


async def test_a_burst_on_an_unordered_queue_keeps_its_order(gpu):
    queue = await gpu.ctx.queue(out_of_order=True)
    for k in range(20):
        gpu.bump(gpu.x, k, queue)
    assert await equals(gpu.x, bumped(20))


@pytest.mark.parametrize("out_of_order", [False, True])
@pytest.mark.parametrize("is_same_queue", [False, True])
async def test_a_call_that_waits_for_a_launch_goes_to_the_driver_behind_it(
    gpu, out_of_order, is_same_queue
):
    first, y = await gpu.ctx.queue(out_of_order=out_of_order), await gpu.ctx.upload(START)
    second = first if is_same_queue else await gpu.ctx.queue()
    for queue in (first, second):
        await queue.launch(gpu.kernels.add, y, y, 0, over=y)
    await gpu.bump(gpu.x)
    del gpu.fake.calls[:], gpu.fake.ran[:]
    with gpu.fake.hold("bump"):
        earlier = gpu.bump(gpu.x, 1, first)
        later = second.launch(gpu.kernels.add, y, y, 1, over=y, wait_for=iter([earlier]))
        assert gpu.fake.calls.count("launch") == 2
        await settled()
        assert not later.done
    await later
    assert [name for name, _ in gpu.fake.ran if name in ("bump", "add")] == ["bump", "add"]


@pytest.mark.parametrize("is_same_queue", [False, True])
async def test_a_call_that_went_behind_a_launch_fails_with_it(gpu, is_same_queue):
    queue, y = gpu.ctx if is_same_queue else await gpu.ctx.queue(), await gpu.ctx.upload(START)
    with gpu.fake.hold("crash"):
        earlier = gpu.ctx.launch(gpu.kernels.crash, gpu.x, global_size=1)
        later = queue.fill(y, 7, wait_for=[earlier])
    with pytest.raises(InvalidObjectStateError, match="event that failed"):
        await later
    with pytest.raises(InvalidObjectStateError, match="invalid"):
        await y.read()
    with pytest.raises(DeviceError):
        await earlier
