"""``over=``, ``round_up=True`` with no local size, and ``tune``."""

import logging

import anyio
import numpy as np
import pytest

from aclasync import Context, InvalidArgumentError, InvalidTargetError, KernelFaultError, Local

from ...helpers.checks import assert_same
from ...helpers.device import IS_OCLGRIND, needs_images

SOURCE = """
__kernel void sizes(__global int *y)
{ if (!(get_global_id(0) | get_global_id(1) | get_global_id(2)))
    for (int axis = 0; axis < 3; axis++)
      { y[axis] = get_global_size(axis); y[3 + axis] = get_local_size(axis); } }

__kernel void bump(__global int *y, int n) { int i = get_global_id(0); if (i < n) y[i] += 1; }

__kernel void unbounded(__global int *y) { y[get_global_id(0)] = 1; }

__kernel void fussy(__global int *y) { y[get_global_id(0)] = get_local_size(0); }

__kernel void zeros(__global const int *x, __global int *count)
{ if (!x[get_global_id(0)]) atomic_inc(count); }

__kernel void idle(__global const int *x) { }

__kernel void tiled(__global int *y, __local int *tile) { y[get_global_id(0)] = tile[0] = 1; }

__attribute__((reqd_work_group_size(2, 1, 1)))
__kernel void fixed(__global int *y) { y[get_global_id(0)] = 1; }
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ACLASYNC_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
async def kernels(device_ctx):
    return await device_ctx.build(SOURCE)


async def sizes_of(ctx, kernels, **options):
    ctx.launch(kernels.sizes, y := await ctx.empty(6, "i4"), **options)
    return (await y.read()).reshape(2, 3).tolist()


async def test_over_reverses_a_shape(device_ctx, kernels):
    cube = await device_ctx.empty((2, 3, 4), "u1")
    overs = [cube, cube[0], cube.region[:, :2, 1], cube[0, 0, 0], (2, 3), 4]
    totals = [[4, 3, 2], [4, 3, 1], [2, 2, 1], [1, 1, 1], [3, 2, 1], [4, 1, 1]]
    for over, total in zip(overs, totals, strict=True):
        assert (await sizes_of(device_ctx, kernels, over=over, local_size=None))[0] == total


async def test_a_launch_needs_one_size_of_up_to_three_axes(device_ctx, kernels):
    for options, text in [
        ({}, "either"),
        ({"over": 4, "global_size": 4}, "not both"),
        ({"over": (1, 2, 3, 4)}, "three axes"),
        ({"over": "all"}, "over"),
    ]:
        with pytest.raises(InvalidArgumentError, match=text):
            await sizes_of(device_ctx, kernels, **options)


@pytest.mark.parametrize("totals", [[5, 999, 1000], [(3, 50), (100, 7)], [(1, 9), (1, 700)]])
async def test_round_up_alone_picks_one_group_for_all_sizes(device_ctx, kernels, totals):
    groups = set()
    for total in totals:
        rounded, local = await sizes_of(device_ctx, kernels, global_size=total, round_up=True)
        groups.add(tuple(local))
        for length, got, step in zip(np.atleast_1d(total), rounded, local, strict=False):
            assert (0 <= got - length < step, got % step) == (True, 0)
    assert len(groups) == 1
    assert np.prod(groups.pop()) >= 32


async def test_tune_changes_nothing_and_gives_a_size_that_launch_takes(device_ctx, kernels):
    y = await device_ctx.zeros(5, "i4")
    size = await device_ctx.tune(kernels.bump, y, n=5, over=y, round_up=True)
    assert not (await y.read()).any()
    device_ctx.launch(kernels.bump, y, 5, over=y, local_size=size, round_up=True)
    assert_same(await y.read(), np.ones(5, "i4"))
    assert await device_ctx.tune(kernels.fixed, y, global_size=4) == (2,)


async def test_only_sizes_with_the_same_result_count(device_ctx, kernels):
    y = await device_ctx.empty(4, "i4")
    size = await device_ctx.tune(kernels.fussy, y, over=y)
    device_ctx.launch(kernels.fussy, y, over=y)
    assert size == ((await y.read())[0],)


@pytest.mark.skipif(IS_OCLGRIND, reason="Oclgrind reports this bug itself")
async def test_no_size_is_chosen_whose_further_items_read_past_the_end(device_ctx, kernels):
    x, count = await device_ctx.zeros(7, "i4"), await device_ctx.zeros(1, "i4")
    assert await device_ctx.tune(kernels.zeros, x, count, over=x, round_up=True) in [(1,), (7,)]


async def test_the_answer_is_remembered_and_a_spoiled_one_is_a_miss(device_options, cache, caplog):
    async def tune():
        async with Context(**device_options) as ctx:
            y = await ctx.zeros(4, "i4")
            size = await ctx.tune((await ctx.build(SOURCE)).bump, y, 4, over=y)
        return size, ctx.statistics().peak_bytes > y.nbytes

    size, has_copied = await tune()
    assert (has_copied, await tune()) == (True, (size, False))
    [entry] = cache.glob("*.tuning")
    for contents in (
        b"",
        entry.read_bytes()[:-9],
        entry.read_bytes().replace(b"[%d]" % size, b"[3]"),
    ):
        entry.write_bytes(contents)
        size, has_copied = await tune()
        assert (has_copied, size in [(1,), (2,), (4,)]) == (True, True)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_what_cannot_be_compared_is_refused(device_ctx, kernels):
    y = await device_ctx.zeros(4, "i4")
    talker = await device_ctx.build('__kernel void say(__global int *y) { printf("%d", *y); }')
    for kernel, args, total, text in [
        (kernels.idle, [y], 4, "no result"),
        (kernels.tiled, [y, Local(16)], 4, "local memory"),
        (talker.say, [y], 4, "prints"),
        (kernels.bump, [y, 4], 0, "no items"),
    ]:
        with pytest.raises(InvalidArgumentError, match=f"cannot tune kernel .*{text}"):
            await device_ctx.tune(kernel, *args, global_size=total)


@needs_images
async def test_a_kernel_that_writes_an_image_is_refused(device_ctx):
    program = await device_ctx.build(
        "__kernel void k(write_only image2d_t y) { write_imagef(y, (int2)(0), (float4)(1)); }"
    )
    image = await device_ctx.image((1, 1), "f4", channels=4)
    with pytest.raises(InvalidArgumentError, match="writes an image"):
        await device_ctx.tune(program.k, image, over=image)


@pytest.mark.skipif(IS_OCLGRIND, reason="Oclgrind reports these bugs itself")
async def test_a_kernel_that_overruns_or_differs_between_runs_is_refused(device_ctx, kernels):
    y, count = await device_ctx.zeros(5, "i4"), await device_ctx.zeros(1, "i4")
    with pytest.raises(KernelFaultError, match="element 5"):
        await device_ctx.tune(kernels.unbounded, y, over=y, round_up=True)
    assert not (await y.read()).any()
    # A `const` pointer's copy is not filled again, so this kernel sees its own earlier runs.
    program = await device_ctx.build(
        "__kernel void k(__global const int *count, __global int *y)"
        "{ *y = ++*(__global volatile int *)count; }"
    )
    with pytest.raises(InvalidArgumentError, match="differs between equal runs"):
        await device_ctx.tune(program.k, count, y, global_size=1)


async def test_a_cancelled_tuning_leaves_nothing(device_ctx, kernels, cache):
    y = await device_ctx.zeros(4, "i4")

    async def cancel_once_it_has_its_copies():
        while device_ctx.statistics().bytes_in_use == y.nbytes:
            await anyio.lowlevel.checkpoint()
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel_once_it_has_its_copies)
        await device_ctx.tune(kernels.bump, y, 4, over=y)
        await anyio.sleep_forever()
    assert device_ctx.statistics().bytes_in_use == y.nbytes


async def test_tune_needs_a_device(cpu_ctx, kernels):
    with pytest.raises(InvalidTargetError):
        await cpu_ctx.tune(kernels.idle, None, global_size=1)
