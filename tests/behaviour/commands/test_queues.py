"""Further queues: out of order, and with profiling."""

import time

import numpy as np
import pyopencl as cl
import pytest

from aclasync import Context, InvalidObjectStateError, Target, UnsupportedConfigError

from ...helpers.checks import check_call_order, refused
from ...helpers.contexts import built, one_context
from ...helpers.device import DEVICE, DEVICE_FLAVOURS
from ...helpers.host_tasks import Gate
from ...helpers.patches import limit_devices
from ...helpers.programs import STEP

anyio_backend, root, scope = one_context(*DEVICE_FLAVOURS)
program = built(STEP)

OUT_OF_ORDER = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
PROFILING = cl.command_queue_properties.PROFILING_ENABLE

reorders = pytest.mark.skipif(
    not DEVICE.queue_properties & OUT_OF_ORDER, reason="the device has no out-of-order queues"
)
orders = pytest.mark.parametrize("out_of_order", [False, pytest.param(True, marks=reorders)])


@orders
@pytest.mark.parametrize("profiling", [False, True])
async def test_the_options_reach_the_driver(scope, out_of_order, profiling):
    for _ in range(2):  # the second comes from the pool
        queue = await scope.queue(out_of_order=out_of_order, profiling=profiling)
        assert queue.cl_queue.properties == out_of_order * OUT_OF_ORDER | profiling * PROFILING
        await queue.aclose()


@orders
@pytest.mark.parametrize("count", [1, 3])
async def test_results_are_those_of_call_order(scope, out_of_order, count):
    queues = [await scope.queue(out_of_order=out_of_order) for _ in range(count)]
    await check_call_order(scope, queues)


async def test_more_queues_than_the_driver_is_asked_for(scope):
    await check_call_order(scope, [await scope.queue() for _ in range(100)])


@orders
async def test_a_held_command_holds_only_its_dependants(scope, out_of_order):
    queue = await scope.queue(out_of_order=out_of_order)
    held, follower, free = [await scope.zeros((), np.int32) for _ in range(3)]
    with Gate() as gate:
        queue.run_host(gate, writes=[held])
        first = queue.fill(held, 1)
        second = scope.fill(follower, 2, wait_for=[first])
        await queue.fill(free, 3)
        assert not first.done
        assert not second.done
    await queue.finish()
    assert first.done
    assert [await tensor.read() for tensor in (held, follower, free)] == [1, 2, 3]


@orders
async def test_a_duration_is_the_devices_own_in_seconds(scope, program, out_of_order):
    queue = await scope.queue(profiling=True, out_of_order=out_of_order)
    tensor = await scope.zeros((2, 4096), np.uint32)
    event = queue.launch(program.step_on, tensor[0], tensor[1], 1, global_size=4096)
    await event
    profile = event.cl_event.profile
    assert event.duration > 0
    assert event.duration == pytest.approx((profile.end - profile.start) / 1e9)


@pytest.mark.parametrize("target", Target)
async def test_every_kind_of_command_has_a_duration(target):
    async with Context(target) as ctx:
        queue = await ctx.queue(profiling=True)
        tensor = await ctx.zeros((64, 1001), np.uint32)
        inside = []

        def task():
            start = time.perf_counter()
            sum(range(10_000))
            inside.append(time.perf_counter() - start)

        start = time.perf_counter()
        events = [
            queue.fill(tensor, 1),
            queue.fill(tensor.region[:, :7], 2),
            queue.copyto(tensor[1:], tensor[:-1]),
            queue.fill(tensor[:0], 3),
            queue.run_host(task),
        ]
        await queue.finish()
        outside = time.perf_counter() - start
    assert all(0 <= event.duration <= outside for event in events)
    assert events[-1].duration >= inside[0]


async def test_a_duration_needs_a_profiling_queue_and_a_finished_command(scope):
    tensor, queue = await scope.zeros(4, np.int32), await scope.queue(profiling=True)
    await (untimed := scope.fill(tensor, 1))
    with pytest.raises(InvalidObjectStateError, match="profiling=True"):
        _ = untimed.duration
    with Gate() as gate:
        queue.run_host(gate, writes=[tensor])
        with pytest.raises(InvalidObjectStateError, match="await it"):
            _ = queue.fill(tensor, 2).duration


async def test_a_device_without_out_of_order_queues_says_so(monkeypatch):
    limit_devices(monkeypatch, out_of_order=False)
    async with Context() as ctx:
        with refused(ctx, UnsupportedConfigError, "no out-of-order"):
            await ctx.queue(out_of_order=True)


async def test_a_read_does_not_wait_behind_a_users_own_work_on_the_queue(scope):
    kernel = (await scope.build("__kernel void one(__global int *x) { x[0] = 1; }")).one
    tensor, queue = await scope.zeros(1, np.int32), scope.cl_queue
    await tensor.read()
    gate = cl.UserEvent(queue.context)
    # A launch that is held, as a first one may be, would itself come after the barrier.
    while (event := scope.launch(kernel, tensor, global_size=1)).cl_event is None:
        await event
    barrier = cl.enqueue_barrier(queue, wait_for=[gate])
    try:
        assert (await tensor.read()).tolist() == [1]
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
        barrier.wait()
