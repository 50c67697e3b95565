"""Regions with steps, reversed axes and transposed axes, against NumPy's views."""

import numpy as np
import pytest

from aclasync import Context, Executor, InvalidArgumentError, KernelFaultError

from ...helpers.checks import assert_holds, assert_same, refused
from ...helpers.contexts import one_context
from ...helpers.data import noise, ramp
from ...helpers.device import TARGETS, needs_images

anyio_backend, root, scope = one_context(*TARGETS)

SHAPES = [(11,), (6, 7), (4, 5, 6), (3, 4, 1, 5), (41, 3, 5)]


def any_key(rng, shape, steps):
    """Return an index of integers and slices. Now and then it selects nothing."""
    key = []
    for length in shape:
        step, kind = int(rng.choice(steps)), rng.integers(12)
        ends = sorted(rng.integers(-1, length + 2, 2).tolist(), reverse=step < 0)
        if kind == 0 and length:
            key.append(int(rng.integers(-length, length)))
        else:
            key.append(slice(*ends, step) if kind < 4 else slice(None, None, step))
    return (*key, ...)


def any_selection(rng, shape, *, ordered=False):
    """Return a function that takes the same elements of a tensor, an image or a NumPy array."""
    stages, model = [], np.empty(shape)
    for _ in range(rng.integers(1, 3)):
        key = any_key(rng, model.shape, [1, 1, 2, 3] if ordered else [1, 1, 2, 3, -1, -2])
        axes = list(range(model[key].ndim))
        if not ordered and rng.integers(2):
            axes = rng.permutation(axes).tolist()
        stages.append((key, axes))
        model = model[key].transpose(axes)

    def select(array):
        for key, axes in stages:
            array = getattr(array, "region", array)[key].transpose(axes)
        return array

    return select


async def write(scope, region, values):
    await region.write(values)


async def write_converted(scope, region, values):
    await region.write(np.array(values, ">i8", order="F"))


async def write_pinned(scope, region, values):
    pinned = await scope.empty_pinned(values.shape, values.dtype)
    await region.read(out=pinned)
    pinned[...] = values
    await region.write(pinned)


async def fill(scope, region, values):
    values[...] = 7
    scope.fill(region, 7)


async def fill_rows(scope, region, values):
    row = ramp(values.shape[-1], values.dtype) if values.ndim and values.size else 5
    values[...] = row
    scope.fill(region, row)


async def edit_map(scope, region, values):
    before = await region.read()
    async with region.map() as array:
        assert_same(array, before)
        array[...] = values


async def edit_on_host(scope, region, values):
    await scope.run_host(lambda array: np.copyto(array, values), writes=[region])


WAYS_TO_WRITE = [write, write_converted, write_pinned, fill, fill_rows, edit_map, edit_on_host]


async def assert_reads_as(scope, region, model):
    await assert_holds(region, model)
    pinned = await scope.empty_pinned(model.shape, model.dtype)
    outs = [np.empty(model.shape, ">i8", order="F"), np.empty(model.shape[::-1], model.dtype).T]
    for out in [pinned, *outs]:
        assert np.array_equal(await region.read(out=out), model)
    assert_same(await scope.run_host(np.copy, reads=[region]), model)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
async def test_any_region_is_read_and_written_as_numpys_view(scope, shape):
    rng = np.random.default_rng(shape)
    flat = ramp(3 + np.prod(shape) + 2, np.int16)
    base = await scope.upload(flat)
    tensor, expected = base[3:-2].reshape(shape), flat[3:-2].reshape(shape)
    for step, way in enumerate(WAYS_TO_WRITE * 4):
        select = any_selection(rng, shape)
        region, model = select(tensor), select(expected)
        await assert_reads_as(scope, region, model)
        await way(scope, region, values := noise(model.shape, np.int16, step))
        model[...] = values
        await assert_holds(base, flat, way)


@pytest.mark.parametrize(
    "select",
    [lambda a: a[:, ::2], lambda a: a[::-1, ::-3], lambda a: a[...].T, lambda a: a[::2, 1:].T],
    ids=["stepped", "reversed", "transposed", "both"],
)
async def test_a_region_that_threads_move_in_pieces(scope, select):
    expected = ramp((300_001, 5))
    tensor = await scope.upload(expected)
    region, model = select(tensor.region), select(expected)
    await assert_reads_as(scope, region, model)
    for way in (write, write_pinned):
        await way(scope, region, values := np.ascontiguousarray(1 - model))
        model[...] = values
        await assert_holds(tensor, expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
async def test_copies_between_regions_with_steps(scope, shape):
    rng = np.random.default_rng(shape)
    models = [ramp(shape), -ramp(np.add(shape, 3))]
    tensors = [await scope.upload(model) for model in models]
    for _ in range(30):
        sides = rng.integers(2, size=2)
        keys = [
            tuple(slice(rng.integers(min(n, 2)), None, rng.integers(1, 4)) for n in shape)
            for _ in sides
        ]
        to, at = [models[side][key] for side, key in zip(sides, keys, strict=True)]
        common = tuple(map(slice, np.minimum(to.shape, at.shape)))
        regions = [tensors[s].region[k].region[common] for s, k in zip(sides, keys, strict=True)]
        scope.copyto(packed := await scope.empty(regions[0].shape, np.int32), regions[0])
        await assert_holds(packed, to[common], keys)
        scope.copyto(*regions)
        to[common] = at[common].copy()
        await assert_holds(tensors[sides[0]], models[sides[0]], keys)
        scope.copyto(regions[1], packed)
        at[common] = await packed.read()
        await assert_holds(tensors[sides[1]], models[sides[1]], keys)


async def test_a_copy_of_a_reversed_or_transposed_region_is_refused(root, scope):
    one, other = [await scope.upload(ramp((3, 3))) for _ in range(2)]
    for region in (one.region[::-1], one.region[...].T):
        for pair in ((region, other), (other, region)):
            with refused(root, InvalidArgumentError, r"ops\.elementwise"):
                scope.copyto(*pair)


async def test_operands_of_a_host_task_alias_as_numpys_views_do(scope):
    def mix(turned, reversed_rows, odd_columns):
        reversed_rows += 100
        odd_columns[...] = turned[:, :2] * 2

    expected = ramp((4, 4))
    tensor = await scope.upload(expected)
    region = tensor.region
    scope.run_host(mix, reads=[region[...].T], writes=[region[::-2], region[:, 1::2]])
    mix(expected.T, expected[::-2], expected[:, 1::2])
    await assert_holds(tensor, expected)


async def test_strides_overlaps_and_spans_agree_with_numpy(scope):
    rng = np.random.default_rng(0)
    flat = ramp(333)
    tensor, expected = (await scope.upload(flat))[213:].reshape(4, 5, 6), flat[213:]
    expected = expected.reshape(tensor.shape)
    for _ in range(60):
        one, other = any_selection(rng, tensor.shape), any_selection(rng, tensor.shape)
        region, model = one(tensor), one(expected)
        assert region.overlaps(other(tensor)) == np.shares_memory(model, other(expected))
        span, first = region.span()
        places = np.tensordot(np.array(region.strides, int) // 4, np.indices(region.shape), 1)
        assert_same((await span.read())[first + places], model)


@pytest.mark.parametrize("axes", [(0,), (0, 0), (0, 2), (-3, 0), (0.5, 1), ((),)], ids=str)
async def test_axes_that_are_no_order_are_refused(scope, axes):
    tensor = await scope.zeros((2, 3), np.int8)
    with pytest.raises(InvalidArgumentError, match="axes"):
        tensor.region[...].transpose(*axes)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
async def test_a_recording_moves_regions_with_steps(scope, shape):
    rng = np.random.default_rng(shape)
    selections = [any_selection(rng, shape, ordered=True) for _ in range(3)]
    selections.append(lambda a: getattr(a, "region", a)[..., ::2])
    for select in selections:

        async def swap(scope, tensor, other, values, number, select=select):
            before = await select(tensor).read()
            scope.copyto(select(other), select(tensor))
            scope.fill(select(tensor), number)
            filled = await tensor.read()
            await select(tensor).write(values)
            return before, filled

        expected, copy = ramp(shape), -ramp(shape)
        tensor, other = await scope.upload(expected), await scope.upload(copy)
        values = noise(select(expected).shape, np.int32)
        recording = await scope.record(swap, tensor, other, values, 1)
        before, filled = await recording(tensor, other, values, 77)
        assert_same(before, select(expected))
        select(copy)[...], select(expected)[...] = select(expected), 77
        assert_same(filled, expected)
        select(expected)[...] = values
        await assert_holds(tensor, expected)
        await assert_holds(other, copy)


async def test_a_recording_refuses_to_move_a_reversed_region_but_a_stream_runs_it(scope):
    async def mirror(scope, array):
        return await (await scope.upload(array)).region[::-1].T.read()

    arrays = [noise((3, 4), seed=seed) for seed in range(12)]
    with pytest.raises(InvalidArgumentError, match=r"ops\.elementwise"):
        await scope.record(mirror, arrays[0])
    async with scope.stream(mirror, arrays) as results:
        assert_same(np.array([each async for each in results]), [a[::-1].T for a in arrays])


@pytest.mark.parametrize("way", [write, fill, edit_map, edit_on_host])
async def test_checked_mode_knows_that_the_gaps_of_a_region_stay_unwritten(any_options, way):
    async with Context(**any_options, check=True) as ctx:
        tensor = await ctx.empty((4, 6), np.int32)
        region, values = tensor.region[::-1, ::-2].T, ramp((3, 4))
        if way is edit_map:
            async with region.map("w") as array:
                array[...] = values
        else:
            await way(ctx, region, values)
        await assert_holds(region, values)
        with pytest.raises(KernelFaultError, match="12 of 12 elements"):
            await tensor.region[::-1, ::2].read()


def test_a_job_of_an_executor_takes_a_region():
    with Executor() as gpu:
        tensor = gpu.run(lambda ctx: ctx.upload(ramp((3, 4))))
        job = gpu.submit(lambda scope: tensor.region[::-1, ::2].T.read())
        assert_same(job.result(), ramp((3, 4))[::-1, ::2].T)


async def test_regions_of_spilled_tensors(device_options):
    expected = [ramp((256, 256)) + n for n in range(4)]
    limits = {"memory_limit": 2 * expected[0].nbytes, "spill_limit": 1 << 24}
    async with Context(**device_options, **limits) as ctx:
        tensors = [await ctx.upload(each) for each in expected]
        for way in (write, fill, edit_on_host):
            for tensor, model in zip(tensors, expected, strict=True):
                await way(ctx, tensor.region[::-3, 1::2].T, values := -model[::-3, 1::2].T)
                model[::-3, 1::2] = values.T
            for tensor, model in zip(tensors, expected, strict=True):
                await assert_holds(tensor.region[::-1].T, model[::-1].T)


@needs_images
@pytest.mark.parametrize(("shape", "channels"), [((6,), 4), ((4, 6), 1), ((4, 2, 4), 4)], ids=str)
async def test_a_region_of_an_image_is_numpys_or_refused(ctx, shape, channels):
    rng = np.random.default_rng(shape)
    image = await ctx.image(shape, np.int32, channels=channels)
    await image.write(expected := ramp(image.shape))
    refusals = 0
    for step in range(150):
        select = any_selection(rng, image.shape, ordered=step % 3 > 0)
        try:
            region, model = select(image), select(expected)
        except InvalidArgumentError:
            refusals += 1
            continue
        await assert_holds(region, model)
        model[...] = noise(model.shape, np.int32, step)
        await region.write(model)
        await assert_holds(image, expected)
    assert 0 < refusals < 150
    with pytest.raises(InvalidArgumentError, match=r"takes no steps.*ops"):
        image.region[::2]


@needs_images
async def test_an_image_copies_to_and_from_a_region_with_steps(ctx):
    image, expected = await ctx.image((4, 3), np.int32), ramp((8, 7))
    tensor = await ctx.upload(expected)
    ctx.copyto(image, tensor.region[::2, 1::2])
    ctx.copyto(tensor.region[1::2, ::3], image)
    expected[1::2, ::3] = expected[::2, 1::2]
    await assert_holds(tensor, expected)


@needs_images
async def test_no_region_of_an_image_has_a_span(ctx):
    tensor = await ctx.upload(ramp(8))
    for image in (await ctx.image(8, np.int32), await ctx.image(8, np.int32, tensor=tensor)):
        with pytest.raises(InvalidArgumentError, match="a region of an image"):
            image.region[1:5].span()
