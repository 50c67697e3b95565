"""Backlogs and priorities: what the driver has at once, and who goes first."""

import contextlib
import json
import math

import anyio
import numpy as np
import pyopencl as cl
import pytest

from aclasync import (
    Context,
    DeviceLostError,
    InvalidArgumentError,
    InvalidObjectStateError,
    OutOfMemoryError,
)

from ...fake import SOURCE, fake_driver
from ...helpers import gpu as helpers
from ...helpers.device import IS_OCLGRIND
from ...helpers.errors import Boom
from ...helpers.gpu import START, equals, open_gpu
from ...helpers.host_tasks import Gate
from ...helpers.streams import collect
from ...helpers.waiting import is_closing, once, other_tasks, settled, until

fake = helpers.fake
TINY = 1e-9  # With this backlog the driver has just two calls.


@pytest.fixture
async def gpu(fake, anyio_backend):
    async with open_gpu(fake, backlog=TINY) as gpu:
        await gpu.bump(await gpu.ctx.upload(START))
        await gpu.ctx.launch(gpu.kernels.add, gpu.x, gpu.x, 0, over=gpu.x)
        gpu.fake.calls.clear()
        yield gpu


def launches(gpu):
    return gpu.fake.calls.count("launch")


async def flood(gpu, scope, count):
    """Launch on so many tensors, of which no launch follows another."""
    tensors = [await scope.upload(START) for _ in range(count)]
    return [gpu.bump(tensor, 1, scope) for tensor in tensors]


async def test_the_driver_has_two_calls_and_the_rest_can_be_withdrawn(gpu):
    async with other_tasks() as tasks:
        with gpu.fake.hold("bump") as hold, pytest.raises(Boom):
            async with gpu.ctx.open_scope() as scope:
                events = await flood(gpu, scope, 20)
                await settled()
                assert launches(gpu) == 2
                assert "waits for the backlog" in gpu.ctx.describe()

                async def release_once_withdrawn():
                    await until(lambda: events[-1].done)
                    hold.release()

                tasks.start_soon(release_once_withdrawn)
                raise Boom
    assert launches(gpu) == 2
    with pytest.raises(InvalidObjectStateError, match="withdrawn"):
        await events[-1]


async def test_urgent_work_passes_and_has_a_backlog_of_its_own(gpu):
    with gpu.fake.hold("bump"):
        await flood(gpu, gpu.ctx, 20)
        async with gpu.ctx.open_scope(priority=1) as urgent, urgent.open_scope() as child:
            x = await child.upload(START)
            for _ in range(5):
                child.launch(gpu.kernels.add, x, x, 1, over=x)
            assert await equals(x, START + 5)
            assert "priority 1" in gpu.ctx.describe()
        assert launches(gpu) == 2 + 5


async def test_less_urgent_work_waits_for_all_that_is_more_so(gpu):
    async with gpu.ctx.open_scope(priority=-1) as idle:
        with gpu.fake.hold("bump"):
            usual = await flood(gpu, gpu.ctx, 6)
            last = idle.launch(gpu.kernels.add, gpu.x, gpu.x, 0, over=gpu.x)
            await settled()
            assert launches(gpu) == 2
        await last
        assert sum(event.done for event in usual) >= 5


async def test_equals_take_turns(gpu):
    async with gpu.ctx.open_scope() as first, gpu.ctx.open_scope() as second:
        with gpu.fake.hold("bump"):
            await flood(gpu, first, 30)
            second.launch(gpu.kernels.add, gpu.x, gpu.x, 0, over=gpu.x)
            del gpu.fake.ran[:]
    assert [name for name, _ in gpu.fake.ran if name in ("bump", "add")].index("add") < 10


@pytest.mark.parametrize("how", ["a launch", "a read", "a recording"])
async def test_what_an_urgent_call_must_follow_becomes_urgent(gpu, how):
    recording = await gpu.ctx.record(lambda scope: gpu.x.read())
    with gpu.fake.hold("bump"):
        await flood(gpu, gpu.ctx, 10)
        queue = await gpu.ctx.queue()
        for _ in range(5):
            queue.launch(gpu.kernels.add, gpu.x, gpu.x, 1, over=gpu.x)
        async with gpu.ctx.open_scope(priority=1) as urgent:
            if how == "a launch":
                await urgent.launch(gpu.kernels.add, gpu.x, gpu.x, 0, over=gpu.x)
            result = await (recording() if how == "a recording" else gpu.x.read())
        assert np.array_equal(result, START + 5)


@pytest.mark.parametrize("is_recorded", [False, True])
async def test_a_stream_has_a_priority(gpu, is_recorded):
    async def add(scope, frame):
        x = await scope.upload(frame)
        scope.launch(gpu.kernels.add, x, x, 1, over=x)
        return await x.read()

    fn = await gpu.ctx.record(add, START) if is_recorded else add
    with gpu.fake.hold("bump"):
        await flood(gpu, gpu.ctx, 5)
        # A group would pin memory for its results, and that waits for the running kernels.
        async with gpu.ctx.stream(fn, [START] * 20, depth=2, priority=1) as results:
            assert np.array_equal(await collect(results), [START + 1] * 20)


@pytest.mark.parametrize("times", [10, 500])
async def test_a_replay_goes_to_the_driver_in_small_parts(gpu, times):
    async def step(scope):
        gpu.bump(gpu.x, 0, scope)

    recording = await gpu.ctx.record(step)
    with gpu.fake.hold("bump"):
        event = gpu.ctx.replay(recording, times=times)
        await until(lambda: launches(gpu) == 2)
        await settled()
        assert launches(gpu) == 2
    await event
    assert await equals(gpu.x, START * np.uint32(pow(3, times, 2**32)))


async def test_a_recordings_small_transfers_do_not_fill_the_backlog(gpu):
    async def steps(scope, frame):
        for _ in range(5):
            gpu.bump(x := await scope.upload(frame), 1, scope)
        return await x.read()

    async def call():
        assert np.array_equal(await recording(START), 3 * START + 1)

    recording = await gpu.ctx.record(steps, START)
    async with other_tasks() as tasks:
        with gpu.fake.hold("bump"):
            tasks.start_soon(call)
            await until(lambda: launches(gpu) == 2)
            await settled()
            assert launches(gpu) == 2
    assert launches(gpu) == 5


async def test_a_recording_of_small_transfers_passes_a_full_backlog(gpu):
    recording = await gpu.ctx.record(lambda scope: gpu.x.read())
    with gpu.fake.hold("bump"):
        await flood(gpu, gpu.ctx, 5)
        assert np.array_equal(await recording(), START)


async def test_replays_keep_their_order_where_lanes_are_full(fake):
    async def step(scope, x):
        for k in range(7):
            gpu.bump(x, k, scope)

    async def client():
        async with gpu.ctx.open_scope() as scope:
            scope.replay(recording, x := await scope.upload(START), times=60)
            assert await equals(x, wanted)

    wanted = START
    for k in [*range(7)] * 60:
        wanted = 3 * wanted + np.uint32(k)
    async with open_gpu(fake, backlog=0.005, max_pending=32) as gpu:
        recording = await gpu.ctx.record(step, gpu.x)
        async with other_tasks() as tasks:
            for _ in range(8):
                tasks.start_soon(client)


async def test_each_new_kernel_of_a_replay_goes_two_at_a_time(fake):
    async def steps(scope):
        for _ in range(50):
            scope.launch(gpu.kernels.add, gpu.x, gpu.x, 0, over=gpu.x)
        for _ in range(50):
            gpu.bump(gpu.x, 0, scope)

    async with open_gpu(fake, backlog=1000) as gpu:
        await gpu.bump(gpu.x[:1])  # A kernel's first launch is made by a thread.
        await gpu.ctx.launch(gpu.kernels.add, gpu.x, gpu.x, 0, over=gpu.x)
        recording = await gpu.ctx.record(steps)
        fake.calls.clear()
        with fake.hold("bump"):
            gpu.ctx.replay(recording)
            await until(lambda: launches(gpu) >= 52)
            await settled()
            assert launches(gpu) == 52


@pytest.mark.parametrize("is_seen", [False, True])
async def test_a_cancelled_call_stops_unless_it_writes_the_callers_data(gpu, is_seen):
    async def steps(scope, frame):
        x = gpu.x if is_seen else await scope.upload(frame)
        for _ in range(20):
            gpu.bump(x, 0, scope)
        return await x.read()

    recording = await gpu.ctx.record(steps, START)
    with gpu.fake.hold("bump") as hold:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(recording, START)
            await until(lambda: launches(gpu) == 2)
            tasks.cancel_scope.cancel()
            with anyio.CancelScope(shield=True):
                await settled()
            hold.release()
    assert launches(gpu) == (20 if is_seen else 2)
    assert await equals(gpu.x, START * np.uint32(3**20 if is_seen else 1))


@contextlib.asynccontextmanager
async def starved_replay(gpu):
    """Yield a scope whose long replay cannot get past the context's own launches, and the event."""

    async def step(scope):
        scope.launch(gpu.kernels.add, gpu.x, gpu.x, 1, over=gpu.x)

    recording = await gpu.ctx.record(step)
    with gpu.fake.hold("bump"):
        await flood(gpu, gpu.ctx, 2)
        async with gpu.ctx.open_scope(priority=-1) as idle:
            event = idle.replay(recording, times=20)
            await settled()
            assert launches(gpu) == 2
            yield event


async def test_a_replay_stops_without_waiting_for_its_turn(gpu):
    with pytest.raises(Boom):
        async with starved_replay(gpu) as event:
            raise Boom
    assert launches(gpu) == 2
    with pytest.raises(InvalidObjectStateError, match="stopped"):
        await event


@pytest.mark.parametrize("way_out", [None, "written", "copied"])
async def test_one_long_round_stops_unless_its_result_outlives_the_scope(gpu, way_out):
    async def steps(scope, x):
        for _ in range(20):
            gpu.bump(x, 0, scope)

    recording = await gpu.ctx.record(steps, gpu.x)
    async with other_tasks() as tasks:
        with gpu.fake.hold("bump") as hold, pytest.raises(Boom):
            async with gpu.ctx.open_scope() as scope:
                x = gpu.x if way_out == "written" else await scope.upload(START)
                scope.replay(recording, x)
                if way_out == "copied":
                    scope.copyto(gpu.x, x)
                await until(lambda: launches(gpu) == 2)
                tasks.start_soon(once, lambda: is_closing(scope), hold.release)
                raise Boom
    assert launches(gpu) == (20 if way_out else 2)
    assert await equals(gpu.x, START * np.uint32(3**20 if way_out else 1))


async def test_replays_that_wait_for_the_backlog_can_be_withdrawn(gpu):
    async def step(scope, x):
        for _ in range(3):
            scope.launch(gpu.kernels.add, x, x, 1, over=x)

    recording = await gpu.ctx.record(step, gpu.x)
    with gpu.fake.hold("bump"):
        await flood(gpu, gpu.ctx, 2)
        with pytest.raises(Boom):
            async with gpu.ctx.open_scope() as scope:
                events = [scope.replay(recording, await scope.upload(START)) for _ in range(5)]
                await settled()
                raise Boom
    await gpu.ctx.finish()
    assert launches(gpu) == 2
    for event in events:
        with pytest.raises(InvalidObjectStateError, match="withdrawn"):
            await event


async def test_a_lost_device_fails_all_that_waits_for_the_backlog(fake):
    with pytest.raises(DeviceLostError), fake.hold("bump"):
        async with open_gpu(fake, backlog=TINY) as gpu:

            async def step(scope):
                gpu.bump(gpu.x, 1, scope)

            recording = await gpu.ctx.record(step)
            events = [*await flood(gpu, gpu.ctx, 5), gpu.ctx.replay(recording, times=20)]
            fake.lose()
            await until(lambda: all(event.done for event in events))
            await events[-1]


async def test_what_waits_for_the_backlog_goes_on_once_a_slow_call_has_ended(gpu):
    with gpu.fake.hold("bump") as hold:
        events = await flood(gpu, gpu.ctx, 5)
        async with gpu.stalled():
            hold.release()
            await events[0]
            assert launches(gpu) == 2
    await events[-1]


async def test_each_device_has_its_own_backlog():
    with fake_driver(devices=2) as fake:
        async with open_gpu(fake, backlog=TINY) as gpu, gpu.ctx.open_scope(device=1) as second:
            y = await second.upload(START)
            await gpu.bump(gpu.x)
            await second.launch(gpu.kernels.add, y, y, 0, over=y)
            with fake.hold("bump"):
                await flood(gpu, gpu.ctx, 5)
                await second.launch(gpu.kernels.add, y, y, 1, over=y)
            assert await equals(y, START + 1)


async def test_a_running_replay_becomes_as_urgent_as_what_follows_it(gpu):
    async with starved_replay(gpu), gpu.ctx.open_scope(priority=1):
        assert await equals(gpu.x, START + 20)


async def test_many_idle_readers_become_as_urgent_as_the_next_writer(gpu):
    async with gpu.ctx.open_scope(priority=-1) as idle:
        copies = [await idle.empty(START.size, np.uint32) for _ in range(100)]
        with gpu.fake.hold("bump"):
            await flood(gpu, gpu.ctx, 2)
            for y in copies:
                idle.launch(gpu.kernels.add, gpu.x, y, 1, over=y)
            assert "backlog with priority -1" in gpu.ctx.describe()
            gpu.ctx.fill(gpu.x, 0)
            assert "backlog with priority -1" not in gpu.ctx.describe()
        assert await equals(copies[0], START + 1)


@pytest.mark.skipif(IS_OCLGRIND, reason="its flush runs the queue, and so waits for a user event")
async def test_calls_behind_a_users_own_work_leave_the_backlog_to_others():
    async with Context(backlog=TINY, mode="fast_start") as ctx:
        kernels, exposed, other = await ctx.build(SOURCE), await ctx.queue(), await ctx.queue()
        x, y = await ctx.upload(START), await ctx.upload(START)
        await ctx.launch(kernels.add, x, x, 0, over=x)
        user = cl.UserEvent(ctx.cl_context)
        cl.enqueue_barrier(exposed.cl_queue, wait_for=[user])
        try:
            for queue in (exposed, ctx, ctx):
                queue.launch(kernels.add, x, x, 1, over=x)
            event = other.launch(kernels.add, y, y, 1, over=y)
            await until(lambda: event.done)
        finally:
            user.set_status(cl.command_execution_status.COMPLETE)
        assert await equals(x, START + 3)


async def test_known_calls_fill_a_backlog_and_new_ones_go_two_at_a_time(fake):
    async with open_gpu(fake, backlog=1000) as gpu:
        small, other = gpu.x[:4], await gpu.ctx.upload(START)
        await gpu.bump(small, 1)
        for tensor, number, wanted in [(small, 1, 10), (other, 1, 2), (small, 1000, 2)]:
            fake.calls.clear()
            with fake.hold("bump"):
                events = [gpu.bump(tensor, number) for _ in range(10)]
                assert launches(gpu) == wanted
            await events[-1]


async def test_the_driver_has_at_most_32_calls_however_quick_they_were(fake):
    async with open_gpu(fake, backlog=1000) as gpu:
        await gpu.bump(gpu.x)
        fake.calls.clear()
        with fake.hold("bump"):
            for _ in range(40):
                gpu.bump(gpu.x)
            assert launches(gpu) == 32


async def test_the_first_priority_sets_a_backlog_unless_one_was_given(fake):
    for backlog, wanted in [(None, 2), (math.inf, 10)]:
        async with open_gpu(fake, backlog=backlog) as gpu, gpu.ctx.open_scope(priority=0):
            await gpu.bump(gpu.x[:1])
            fake.calls.clear()
            with fake.hold("bump"):
                await flood(gpu, gpu.ctx, 10)
                assert launches(gpu) == wanted


@pytest.mark.parametrize("reserve", [0, 1000])
async def test_the_most_urgent_gets_memory_first(reserve):
    served = []

    async def ask(priority):
        async with ctx.open_scope(reserve=reserve, priority=priority) as scope:
            with contextlib.suppress(OutOfMemoryError):  # Only a reservation waits for a tensor.
                tensor = await scope.empty(1000, np.uint8)
                served.append(priority)
                scope.run_host(gate, writes=[tensor])
                tensor.close_soon()

    async with Context("cpu", memory_limit=1000) as ctx, other_tasks() as tasks:
        with Gate() as gate:
            for priority in (5, 0, -1, 2, 1):
                tasks.start_soon(ask, priority)
                await settled()
    assert served == ([5, 2, 1, 0, -1] if reserve else [5, 2])


async def test_a_loop_that_runs_ahead_of_the_backlog_takes_no_more_memory(gpu):
    async def chain():
        x = await gpu.ctx.upload(START)
        for _ in range(100):
            y = await gpu.ctx.empty(x.shape, x.dtype)
            gpu.ctx.launch(gpu.kernels.add, x, y, 1, over=x)
            x.close_soon()
            x = y
        assert await equals(x, START + 100)

    async with other_tasks() as tasks:
        with gpu.fake.hold("add"):
            tasks.start_soon(chain)
            await settled()
            assert gpu.ctx.statistics().bytes_in_use <= 8 * START.nbytes


async def test_the_timeline_shows_what_was_held_for_the_backlog(fake, tmp_path):
    async with open_gpu(fake, backlog=TINY, trace=tmp_path / "trace.json") as gpu:
        await gpu.bump(gpu.x)
        with fake.hold("bump"):
            await flood(gpu, gpu.ctx, 3)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert "the backlog" in [event.get("args", {}).get("held_by") for event in events]


@pytest.mark.parametrize("value", [1.0, "1", True, math.nan])
async def test_a_priority_is_an_integer(cpu_ctx, value):
    with pytest.raises(InvalidArgumentError, match="priority must be an integer"):
        cpu_ctx.open_scope(priority=value)
    with pytest.raises(InvalidArgumentError, match="priority must be an integer"):
        cpu_ctx.stream(print, [], priority=value)


@pytest.mark.parametrize("value", [0, -1, "1", True, math.nan, pytest.param(10**400, id="huge")])
def test_a_backlog_is_positive(value):
    with pytest.raises(InvalidArgumentError, match="backlog must be more than 0"):
        Context(backlog=value)
