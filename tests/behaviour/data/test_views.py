"""Contiguous views and rectangular regions."""

import numpy as np
import pytest

from aclasync import (
    Context,
    InvalidArgumentError,
    InvalidObjectStateError,
    OutOfMemoryError,
    Region,
)

from ...helpers.checks import assert_holds, assert_same, refused
from ...helpers.contexts import one_context
from ...helpers.data import noise, ramp, random_key
from ...helpers.device import TARGETS
from ...helpers.host_tasks import Gate

anyio_backend, root, scope = one_context(*TARGETS)

SOURCE = """
__kernel void add(__global uchar *to, __global const uchar *from)
{ size_t i = get_global_id(0); to[i] += from[i]; }

__kernel void twice(__global uchar *a, __global uchar *b) { a[0] += 1; b[0] += 1; }

__kernel void bump(__global uchar *x) { x[0] += 1; }
"""
FRAME = (660, 550)


@pytest.mark.parametrize(
    "derive",
    [
        lambda a: a[1],
        lambda a: a[-1, 1:],
        lambda a: a[1:3],
        lambda a: a[2:100],
        lambda a: a[3:1],
        lambda a: a[np.int64(1), 2, 3, ...],
        lambda a: a[1:2, 1:3],
        lambda a: a[...],
        lambda a: a[1:][1:][0],
        lambda a: a.reshape(-1)[7:31].reshape(2, -1, 3)[1],
        lambda a: a.reshape((12, 6))[5],
        lambda a: a[1].view(np.uint8)[1, 3:9],
        lambda a: a.view(np.int64)[2],
    ],
)
async def test_a_view_shows_and_changes_what_numpys_would(scope, derive):
    expected = ramp((4, 3, 6))
    tensor = await scope.upload(expected)
    view, model = derive(tensor), derive(expected)
    await assert_holds(view, model)
    model[...] = noise(model.shape, model.dtype)
    await view.write(model)
    await assert_holds(tensor, expected)
    async with view.map() as array:
        array += 1
    model += 1
    await assert_holds(tensor, expected)


@pytest.mark.parametrize(
    ("derive", "match"),
    [
        (lambda t: t[:, 1], "region"),
        (lambda t: t[::2], "not contiguous.*region"),
        (lambda t: t[::-1], "not contiguous.*region"),
        (lambda t: t[::0], "step of 0"),
        (lambda t: t[[0, 1]], "integer"),
        (lambda t: t[True], "integer"),
        (lambda t: t[1.0], "integer"),
        (lambda t: t[..., ...], "integer"),
        (lambda t: t[4], "4 is outside an axis of length 4"),
        (lambda t: t.region[0, -4], "-4 is outside an axis of length 3"),
        (lambda t: t[0, 0, 0], "too many"),
        (lambda t: t.reshape(5, -1), r"\(4, 3\)"),
        (lambda t: t.reshape(-1, -1), r"\(4, 3\)"),
        (lambda t: t.reshape(0, -1), r"\(4, 3\)"),
        (lambda t: t.view(np.int64), "12 bytes"),
        (lambda t: t.view(">i4"), "byte order"),
        (lambda t: t.view(object), "object"),
    ],
)
async def test_a_view_that_cannot_be_is_refused(scope, derive, match):
    with pytest.raises(InvalidArgumentError, match=match):
        derive(await scope.empty((4, 3), np.int32))


async def test_iteration_gives_the_rows(scope):
    tensor = await scope.upload(ramp((3, 2)))
    assert len(tensor) == 3
    assert [(await row.read()).tolist() for row in tensor] == ramp((3, 2)).tolist()


async def test_views_share_their_bases_refcount_and_lifetime(root, scope):
    tensor = await scope.empty((4, 4), np.int32)
    count = root.refcount
    views = [tensor[1], tensor.reshape(16), tensor.view("u1"), tensor.readonly(), tensor.region[1:]]
    assert root.refcount == count
    views[0].retain()
    assert {view.refcount for view in (tensor, *views)} == {1}
    views[1].release()
    await views[2].aclose()
    for view in (tensor, *views):
        assert view.closed
        with pytest.raises(InvalidObjectStateError, match="closed"):
            await view.read()


async def test_a_readonly_view_and_its_views_refuse_every_write(root, scope):
    tensor = await scope.zeros((2, 2), np.int32)
    frozen = tensor.readonly()
    for view in (frozen, frozen[:], frozen.reshape(2, 2), frozen.view("i4"), frozen.region[:]):
        for write in (
            lambda view: view.write(ramp((2, 2))),
            lambda view: view.map("w"),
            lambda view: scope.fill(view, 1),
            lambda view: scope.copyto(view, tensor),
            lambda view: scope.run_host(print, writes=[view]),
        ):
            with pytest.raises(InvalidArgumentError, match="readonly"):
                await write(view)


async def test_only_views_that_overlap_wait_for_each_other(scope):
    tensor = await scope.zeros(12, np.uint8)
    with Gate(lambda array: array.fill(1)) as gate:
        scope.run_host(gate, writes=[tensor[3:7]])
        overlapping = scope.fill(tensor[6:8], 2)
        await scope.fill(tensor[:3], 3)
        await tensor[8:].write(np.uint8([4] * 4))
        assert not overlapping.done
    await assert_holds(tensor, np.uint8([3, 3, 3, 1, 1, 1, 2, 2, 4, 4, 4, 4]))


async def test_kernels_work_on_rows_off_the_devices_alignment(device_ctx):
    program = await device_ctx.build(SOURCE)
    expected = noise((4, *FRAME), np.uint8)
    frames = await device_ctx.upload(expected)
    for to, at in ((1, 0), (0, 1), (2, 3), (3, 3)):
        device_ctx.launch(program.add, frames[to], frames[at], global_size=1000)
        expected[to].flat[:1000] += expected[at].flat[:1000]
    device_ctx.launch(program.twice, frames[1], frames[1], global_size=1)
    expected[1, 0, 0] += 2
    await assert_holds(frames, expected)


async def test_misaligned_rows_take_turns_in_what_a_tight_limit_leaves(device_options):
    expected = noise((6, *FRAME), np.uint8)
    async with Context(**device_options, memory_limit=expected[0].nbytes * 8) as ctx:
        program = await ctx.build(SOURCE)
        frames = await ctx.upload(expected)
        queues = [await ctx.queue() for _ in range(3)]
        for step in range(30):
            to, at = step % 6, (step + 3) % 6
            queues[step % 3].launch(program.add, frames[to], frames[at], global_size=8)
            expected[to, 0, :8] += expected[at, 0, :8]
        await assert_holds(frames, expected)
        assert ctx.statistics().peak_bytes <= ctx.statistics().memory_limit


async def test_a_misaligned_row_with_no_room_for_its_copy_is_an_error(device_options):
    async with Context(**device_options, memory_limit=2 * 660 * 550) as ctx:
        program = await ctx.build(SOURCE)
        frames = await ctx.zeros((2, *FRAME), np.uint8)
        with pytest.raises(OutOfMemoryError, match="temporary copy"):
            await ctx.launch(program.bump, frames[1], global_size=1)
        await ctx.launch(program.bump, frames[0], global_size=1)
        assert await frames[0, 0, 0].read() == 1


async def test_overlapping_outputs_that_would_be_copied_are_refused(ctx):
    program = await ctx.build(SOURCE)
    tensor = await ctx.zeros(16, np.uint8)
    with refused(ctx, InvalidArgumentError, "overlapping.*readonly"):
        ctx.launch(program.twice, tensor, tensor[1:], global_size=1)


@pytest.mark.parametrize("row", [512, 3])
async def test_thousands_of_distinct_views(ctx, row):
    program = await ctx.build(SOURCE)
    tensor = await ctx.zeros((2100, row), np.uint8)
    for view in (*tensor, *tensor[:50]):
        ctx.launch(program.bump, view, global_size=1)
    expected = np.zeros(tensor.shape, np.uint8)
    expected[:, 0], expected[:50, 0] = 1, 2
    await assert_holds(tensor, expected)


SHAPES = [(9,), (6, 7), (4, 5, 6), (3, 4, 3, 5), (3, 3, 4, 3, 3)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("lead", [0, 5], ids=["whole", "of a view"])
async def test_regions_against_numpy(scope, shape, lead):
    rng = np.random.default_rng(len(shape))
    flat = ramp(lead + np.prod(shape), np.int16)
    base = await scope.upload(flat)
    tensor, expected = base[lead:].reshape(shape), flat[lead:].reshape(shape)
    for step in range(30):
        key = random_key(rng, shape)
        region, model = tensor.region[key], expected[key]
        assert isinstance(region, Region)
        await assert_holds(region, model, key)
        fresh = noise(model.shape, np.int16, step)
        match step % 6:
            case 0:
                await region.write(fresh)
            case 1:
                scope.fill(region, step)
                fresh[...] = step
            case 2:
                async with region.map("w") as array:
                    array[...] = fresh
            case 3:
                scope.run_host(lambda array, fresh=fresh: np.copyto(array, fresh), writes=[region])
            case _:
                packed = await scope.upload(fresh)
                saved = await scope.empty(model.shape, np.int16)
                scope.copyto(saved, region)
                scope.copyto(region, packed)
                await assert_holds(saved, model, key)
        model[...] = fresh
        await assert_holds(base, flat, key)


async def test_a_region_of_three_axes_without_the_last(scope):
    expected = ramp((3, 3, 3, 3))
    tensor = await scope.upload(expected)
    key = np.s_[:2, :2, :2, 1]
    await assert_holds(tensor.region[key], expected[key])
    pinned = await scope.empty_pinned((2, 2, 2), np.int32)
    pinned[...] = expected[key] = -ramp((2, 2, 2))
    await tensor.region[key].write(pinned)
    await assert_holds(tensor, expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
async def test_copies_between_regions_of_one_tensor_or_two(scope, shape):
    rng = np.random.default_rng(len(shape))
    models = [ramp(shape), -ramp(np.add(shape, 2))]
    tensors = [await scope.upload(model) for model in models]
    for _ in range(24):
        extent = rng.integers(1, np.add(shape, 1))
        to, at = rng.integers(2, size=2)
        starts = [rng.integers(np.add(models[side].shape, 1) - extent) for side in (to, at)]
        keys = [tuple(map(slice, start, start + extent)) for start in starts]
        scope.copyto(tensors[to].region[keys[0]], tensors[at].region[keys[1]])
        models[to][keys[0]] = models[at][keys[1]].copy()
        await assert_holds(tensors[to], models[to], keys)


async def test_a_column_copies_to_a_row_and_regions_nest(scope):
    expected = ramp((5, 5))
    tensor = await scope.upload(expected)
    scope.copyto(tensor[1], tensor.region[:, 3])
    expected[1] = expected[:, 3].copy()
    await assert_holds(tensor.region[1:, 1:].region[:2, 2:], expected[1:3, 3:])
    await assert_holds(tensor.region[2:2, 1:], expected[2:2, 1:])
    await assert_holds(tensor, expected)


async def test_a_large_region_moves_only_its_own_bytes(root, scope):
    expected = ramp((2, 1200, 1100))
    tensor = await scope.upload(expected)
    key = np.s_[:, 3:-2, 7:-90]
    before = root.statistics().bytes_staged
    assert_same(await tensor.region[key].read(), expected[key])
    assert root.statistics().bytes_staged - before <= expected[key].nbytes
    expected[key] *= -1
    await tensor.region[key].write(expected[key])
    await assert_holds(tensor, expected)
