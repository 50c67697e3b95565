"""Pinning arrays that another library owns, and the cap on pinned memory."""

import ctypes

import numpy as np
import pytest

from aclasync import InvalidArgumentError, OutOfMemoryError

from ...helpers import gpu as helpers
from ...helpers import knobs
from ...helpers.checks import assert_same, refused
from ...helpers.data import MIB, noise
from ...helpers.waiting import other_tasks, settled, until

fake, gpu = helpers.fake, helpers.gpu


async def round_trip(scope, array):
    return await (await scope.upload(array)).read()


def ring_of_another_library():
    """Return four frames, which start in the middle of a page."""
    ring = np.frombuffer((ctypes.c_char * (4 * MIB + 24))(), np.uint8, offset=24).reshape(4, MIB)
    ring[...] = noise(ring.shape, np.uint8)
    return ring


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize("count", [3, MIB // 2])
async def test_a_read_into_some_fields_of_a_pinned_table_keeps_the_others(
    device_ctx, count, is_recorded
):
    async def read_into(scope, out):
        await tensor.read(out=out)

    table = await device_ctx.empty_pinned(count, [("x", "f4"), ("id", "i4"), ("y", "f4")])
    table[:] = (1, 7, 2)
    places = table[["x", "y"]]
    tensor = await device_ctx.zeros(count, places.dtype)
    if is_recorded:
        await (await device_ctx.record(read_into, places))(places)
    else:
        await read_into(device_ctx, places)
    assert np.unique(table).tolist() == [(0, 7, 0)]


async def test_a_pinned_ring_moves_with_no_staging_until_it_is_closed(device_ctx):
    ring, out = ring_of_another_library(), np.zeros(MIB, np.uint8)
    wanted, before = ring.copy(), device_ctx.statistics().bytes_pinned
    pinning, _ = await device_ctx.pin(ring), await device_ctx.pin(out)
    for frame, expected in zip(ring, wanted, strict=True):
        assert_same(await (await device_ctx.upload(frame)).read(out), expected)
    assert device_ctx.statistics().bytes_staged == 0
    await pinning.aclose()
    assert device_ctx.statistics().bytes_pinned <= before + MIB
    ring[0] += 1
    assert_same(await round_trip(device_ctx, ring[0]), wanted[0] + 1)


@pytest.mark.parametrize("most_waiting", [MIB, 256 * MIB])
async def test_the_driver_has_let_go_once_the_pinning_or_its_scope_has_ended(
    gpu, monkeypatch, most_waiting
):
    knobs.set_most_bytes_that_wait_for_release(monkeypatch, most_waiting)
    ring, before = ring_of_another_library(), len(gpu.fake.live("pin"))
    await (await gpu.ctx.pin(ring)).aclose()
    assert len(gpu.fake.live("pin")) == before
    async with gpu.ctx.open_scope() as scope:
        whole, part = await scope.pin(ring), await scope.pin(ring[1])
        assert len(gpu.fake.live("pin")) == before + 1
        await whole.aclose()
        assert (whole.closed, part.closed) == (False, False)
    assert len(gpu.fake.live("pin")) == before


@pytest.mark.parametrize("is_recorded", [False, True])
async def test_it_lasts_for_as_long_as_a_transfer_uses_it(gpu, is_recorded):
    ring = ring_of_another_library()
    pinning, recording = await gpu.ctx.pin(ring), await gpu.ctx.record(round_trip, ring[0])
    async with other_tasks() as tasks:
        with gpu.fake.hold("upload") as hold:
            tasks.start_soon(recording if is_recorded else gpu.ctx.upload, ring[1])
            await until(hold.entered.is_set)
            assert gpu.driver.device.touching(ring[1])
            tasks.start_soon(pinning.aclose)
            await settled()
            assert not pinning.closed
    assert pinning.closed


async def test_what_cannot_be_pinned_is_refused(gpu):
    ring = ring_of_another_library()
    await gpu.ctx.pin(ring[:2])
    for array, reason in [
        ([1], "in place"),
        (ring[:, ::2], "contiguous"),
        (ring[1:], "overlaps"),
    ]:
        with refused(gpu.ctx, InvalidArgumentError, reason):
            await gpu.ctx.pin(array)


async def test_concurrent_calls_cannot_pass_the_cap_together(gpu, monkeypatch):
    knobs.set_pinning_cap(monkeypatch, 3 * MIB)
    outcomes = []

    async def pin():
        try:
            outcomes.append(await gpu.ctx.empty_pinned(MIB, np.uint8))
        except OutOfMemoryError:
            outcomes.append(None)

    async with other_tasks() as tasks:
        for _ in range(8):
            tasks.start_soon(pin)
    assert sum(outcome is not None for outcome in outcomes) == 3
