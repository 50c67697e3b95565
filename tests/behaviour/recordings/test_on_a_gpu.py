"""Recordings on the fake driver: few driver calls, no stalls, and the ends of long replays."""

import anyio
import numpy as np
import pytest

from aclasync import DeviceError, InvalidObjectStateError

from ...helpers import gpu as helpers
from ...helpers import knobs
from ...helpers.checks import assert_same
from ...helpers.errors import Boom
from ...helpers.gpu import START, equals
from ...helpers.streams import collect
from ...helpers.waiting import other_tasks, settled, until

fake, gpu = helpers.fake, helpers.gpu


async def record_bumps(gpu, kernel="bump"):
    async def step(scope, tensor, k):
        gpu.bump(tensor, k, scope, kernel)
        gpu.bump(tensor, 1, scope)

    return await gpu.ctx.record(step, gpu.x, 0)


async def record_frames(gpu, example):
    async def one(scope, frame):
        x, y = await scope.upload(frame), await scope.empty(frame.shape, frame.dtype)
        scope.launch(gpu.kernels.add, x, y, 1, global_size=x.size)
        return await y.read()

    return await gpu.ctx.record(one, example)


def bumped(k, times):
    data = START
    for _ in range(times):
        data = 3 * (3 * data + k) + 1
    return data


async def test_a_short_replay_has_one_event_and_one_flush(gpu):
    recording = await record_bumps(gpu)
    before = set(gpu.driver.events)
    gpu.fake.calls.clear()
    await gpu.ctx.replay(recording, gpu.x, 2, times=10)
    calls = [call for call in gpu.fake.calls if call not in ("copy_kernel", "create_queue")]
    assert calls == ["launch"] * 20 + ["flush"]
    assert len(gpu.driver.events - before) == 1
    assert await equals(gpu.x, bumped(2, 10))


@pytest.mark.parametrize("kernel", ["bump", "big_stack"])
async def test_a_long_replay_never_fills_the_drivers_queue(gpu, kernel):
    recording = await record_bumps(gpu, kernel)
    with gpu.fake.hold("bump") as hold:
        event = gpu.ctx.replay(recording, gpu.x, 2, times=1000)
        await until(hold.entered.is_set)
        await settled()
        assert len(gpu.driver.device.pending) < 200
    await event
    assert await equals(gpu.x, bumped(2, 1000))
    assert gpu.fake.calls.count("copy_kernel") == 2


async def test_a_long_replay_stops_if_its_scope_ends_early(gpu, caplog):
    recording = await record_bumps(gpu)
    with pytest.raises(Boom) as caught:
        async with gpu.ctx.open_scope() as scope:
            event = scope.replay(recording, gpu.x, 2, times=10**12)
            await until(lambda: len(gpu.fake.ran) > 300)
            raise Boom
    assert (getattr(caught.value, "__notes__", []), caplog.records) == ([], [])
    with pytest.raises(InvalidObjectStateError, match="stopped between rounds"):
        await event
    with pytest.raises(InvalidObjectStateError, match=r"invalid.*stopped between rounds"):
        await gpu.x.read()


async def test_what_follows_a_stopped_replay_in_its_scope_is_not_reported(gpu, caplog):
    recording = await record_bumps(gpu)
    with pytest.raises(Boom) as caught:
        async with gpu.ctx.open_scope() as scope:
            inner = await scope.zeros(gpu.x.shape, gpu.x.dtype)
            scope.replay(recording, inner, 2, times=10**12)
            scope.copyto(gpu.x, inner)
            await until(lambda: len(gpu.fake.ran) > 300)
            raise Boom
    assert (getattr(caught.value, "__notes__", []), caplog.records) == ([], [])
    with pytest.raises(InvalidObjectStateError, match=r"invalid.*stopped between rounds"):
        await gpu.x.read()


async def test_a_cancelled_call_stops_the_long_replay_in_it(gpu):
    inner = await record_bumps(gpu)

    async def outer(scope):
        scope.replay(inner, gpu.x, 2, times=10**12)

    recording = await gpu.ctx.record(outer)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(recording)
        await until(lambda: len(gpu.fake.ran) > 300)
        tasks.cancel_scope.cancel()
    with pytest.raises(InvalidObjectStateError, match="invalid"):
        await gpu.x.read()


@pytest.mark.parametrize("times", [5, 500])
async def test_no_call_follows_one_that_the_driver_has_refused(gpu, times):
    recording = await record_bumps(gpu)
    gpu.fake.inject("resources", call="launch", skip=3)
    with pytest.raises(DeviceError):
        await gpu.ctx.replay(recording, gpu.x, 2, times=times)
    assert gpu.fake.calls.count("launch") == 4


async def test_small_frames_share_their_transfers(gpu, monkeypatch):
    knobs.set_turn(monkeypatch, float("inf"))
    frames = [START[:100] + n for n in range(64)]
    recording = await record_frames(gpu, frames[0])
    gpu.fake.calls.clear()
    async with gpu.ctx.stream(recording, frames) as results:
        assert_same(np.array(await collect(results)), np.array(frames) + 1)
    assert gpu.fake.calls.count("start_transfer") == 8


async def test_a_large_items_failure_stays_in_its_place(gpu):
    frames = [np.full(3 << 20, n, np.uint32) for n in range(3)]
    recording = await record_frames(gpu, frames[0])
    gpu.fake.inject("status", call="launch")
    async with gpu.ctx.stream(recording, frames) as results:
        outcomes = await collect(results)
    assert sum(outcome is DeviceError for outcome in outcomes) == 1
    assert all(r is DeviceError or (r == n + 1).all() for n, r in enumerate(outcomes))


async def test_the_pinned_memory_of_an_idle_recording_goes_back(gpu, monkeypatch):
    knobs.set_idle_pool_age(monkeypatch, 0.001)
    before, frame = gpu.ctx.statistics().bytes_pinned, np.arange(1 << 20, dtype=np.uint32)
    recording = await record_frames(gpu, frame)
    async with other_tasks() as tasks:
        with gpu.fake.hold("add") as hold:
            tasks.start_soon(recording, frame)
            await until(hold.entered.is_set)
            assert gpu.ctx.statistics().bytes_pinned > before
    await until(lambda: gpu.ctx.statistics().bytes_pinned == before)
    assert_same(await recording(frame), frame + 1)


@pytest.mark.parametrize("fake", [{"devices": 2}], indirect=True)
async def test_a_stream_uses_every_device(gpu):
    frames = [START + n for n in range(200)]
    async with gpu.ctx.stream(await record_frames(gpu, START), frames) as results:
        assert_same(np.array(await collect(results)), np.array(frames) + 1)
    assert {device for name, device in gpu.fake.ran if name == "add"} == {0, 1}
