"""Views that overlap are sub-buffers that overlap, whose release has crashed NVIDIA's driver."""

import random

import numpy as np
import pytest

from aclasync import Context

from ...helpers import knobs

SOURCE = """
__kernel void one(__global int *x) { x[get_global_id(0)] += 1; }
__kernel void two(__global const int *x, __global int *y) { y[0] += x[0] != -1; }
"""


def step_of(ctx):
    return ctx.cl_device.mem_base_addr_align // 32


@pytest.mark.parametrize("kept", [2, 1024])
async def test_launches_on_many_overlapping_views(kept, monkeypatch):
    knobs.set_kept_sub_buffers(monkeypatch, kept)
    rng = random.Random(kept)
    async with Context() as ctx:
        program, step = await ctx.build(SOURCE), step_of(ctx)
        expected = np.zeros(16 * step, np.int32)
        tensor = await ctx.upload(expected)
        for _ in range(100):
            starts = [step * rng.randrange(1, 8) for _ in range(2)]
            first, second = [slice(at, at + rng.choice([1, step + 1, 5 * step])) for at in starts]
            ctx.launch(program.two, tensor[first], tensor[second], global_size=1)
            ctx.launch(program.one, tensor[first], global_size=1)
            expected[starts[0]] += 1
            expected[starts[1]] += 1
        np.testing.assert_array_equal(await tensor.read(), expected)


@pytest.mark.parametrize("held", [0, 1])
async def test_a_buffer_of_an_overlapping_view_may_outlive_its_context(held):
    async with Context() as ctx:
        program, step = await ctx.build(SOURCE), step_of(ctx)
        tensor = await ctx.zeros(4 * step, np.int32)
        views = [tensor[step : 3 * step], tensor[2 * step :]]
        for view in (*views, views[0]):
            ctx.launch(program.one, view, global_size=view.size)
        assert (await tensor.read())[::step].tolist() == [0, 2, 3, 1]
        buffer = views[held].cl_mem
    assert buffer.size == 8 * step
    del buffer
