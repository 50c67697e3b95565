"""Images: kinds, formats, kernel access, copies, regions, and images of tensors."""

import itertools

import numpy as np
import pyopencl as cl
import pytest

from aclasync import Context, InvalidArgumentError, UnsupportedConfigError

from ...helpers.checks import assert_holds, assert_same, refused
from ...helpers.contexts import built, one_context
from ...helpers.data import noise, ramp, random_key
from ...helpers.device import DEVICE, DEVICE_FLAVOURS, IS_POCL, IS_RUSTICL, needs_images
from ...helpers.host_tasks import Gate
from ...helpers.patches import limit_devices
from ...helpers.paths import KERNEL_FILES

pytestmark = needs_images
anyio_backend, root, scope = one_context(*DEVICE_FLAVOURS)
program = built(KERNEL_FILES / "images.cl")

KINDS = {
    "image1d_t": (7,),
    "image1d_array_t": (3, 7),
    "image2d_t": (5, 7),
    "image2d_array_t": (3, 5, 7),
    "image3d_t": (3, 5, 7),
}
# Each OpenCL channel type, as a dtype and whether it is normalized.
TYPES = {
    f"{prefix}_INT{bits}": (f"{code}{bits // 8}", "NORM" in prefix)
    for prefix, code in {"UNSIGNED": "u", "SIGNED": "i", "UNORM": "u", "SNORM": "i"}.items()
    for bits in ((8, 16) if "NORM" in prefix else (8, 16, 32))
} | {"HALF_FLOAT": ("f2", False), "FLOAT": ("f4", False)}

kinds = pytest.mark.parametrize("kind", KINDS)
over_buffers = pytest.mark.skipif(
    "cl_khr_image2d_from_buffer" not in DEVICE.extensions, reason="no 2D images of buffers"
)


async def filled(scope, kind, shape=None, channels=4, dtype=np.float32, seed=0, **options):
    """Return an image of noise, and the array that it should equal."""
    shape, layered = shape or KINDS[kind], "array" in kind
    image = await scope.image(shape, dtype, channels=channels, layered=layered, **options)
    values = noise(shape if channels == 1 else (*shape, channels), dtype, seed)
    await image.write(values)
    return image, values


async def seen_by_kernel(scope, program, image, name=None, dtype=np.float32):
    shape = image.shape if image.channels == 1 else image.shape[:-1]
    out = await scope.empty((*shape, 4), dtype)
    scope.launch(program[f"get_{name or image.kind}"], image, out, global_size=shape[::-1])
    return (await out.read())[..., : image.channels].reshape(image.shape)


@kinds
async def test_kernels_read_and_write_every_kind(scope, program, kind):
    image, values = await filled(scope, kind)
    assert (image.kind, image.shape, image.row_pitch) == (kind, values.shape, 7 * 16)
    assert image.cl_mem.width == 7
    assert_same(await seen_by_kernel(scope, program, image), values)
    if kind != "image3d_t" or "cl_khr_3d_image_writes" in DEVICE.extensions:
        source = await scope.upload(-values)
        scope.launch(program[f"put_{kind}"], image, source, global_size=KINDS[kind][::-1])
        await assert_holds(image, -values)


@pytest.mark.parametrize("name", TYPES)
async def test_each_format_works_or_says_what_the_device_supports(root, scope, program, name):
    dtype, normalized = TYPES[name]
    listed = cl.get_supported_image_formats(
        root.cl_context, cl.mem_flags.READ_WRITE, cl.mem_object_type.IMAGE2D
    )
    offered = {(format.channel_order, format.channel_data_type) for format in listed}
    if IS_POCL and "PoCL 3" in DEVICE.platform.version:  # which lists it, but reads nonsense
        offered.discard((cl.channel_order.R, cl.channel_type.HALF_FLOAT))
    for channels, order in {1: "R", 2: "RG", 4: "RGBA"}.items():
        options = {"channels": channels, "dtype": dtype, "normalized": normalized}
        if (getattr(cl.channel_order, order), getattr(cl.channel_type, name)) not in offered:
            with refused(root, UnsupportedConfigError, r"supports.*'float32': \[.*4\]"):
                await filled(scope, "image2d_t", **options)
            continue
        image, values = await filled(scope, "image2d_t", **options)
        assert (image.channels, image.normalized) == (channels, normalized)
        await assert_holds(image, values, channels)
        if normalized or dtype[0] == "f":
            scale = np.iinfo(dtype).max if normalized else 1
            seen = await seen_by_kernel(scope, program, image)
            np.testing.assert_allclose(seen, values / scale, rtol=1e-4)
        else:
            reader, wide = ("signed", "i4") if dtype[0] == "i" else ("unsigned", "u4")
            seen = await seen_by_kernel(scope, program, image, reader, wide)
            assert_same(seen, values.astype(wide), channels)


@kinds
@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("thin", [None, 0, 1, -1], ids=lambda axis: f"thin axis {axis}")
async def test_regions_of_every_kind_against_numpy(scope, kind, channels, thin):
    shape = list(KINDS[kind])
    if thin is not None:
        shape[thin % len(shape)] = 1
    image, expected = await filled(scope, kind, tuple(shape), channels)
    rng = np.random.default_rng(channels)
    for step in range(12):
        key = random_key(rng, shape) if step >= 4 else ...
        region, model = image.region[key], expected[key]
        await assert_holds(region, model, key)
        fresh = noise(model.shape, seed=step + 1)
        if step % 4 == 0:
            await region.write(fresh.copy("F"))
        elif step % 4 == 1:
            fresh[...] = colour = (step, 2, 3, 4) if channels == 4 else step
            scope.fill(region, colour)
        elif step % 4 == 2:
            async with region.map() as array:
                array[...] = fresh
        else:
            saved = await scope.empty(model.shape, np.float32)
            scope.copyto(saved, region)
            scope.copyto(region, await scope.upload(fresh))
            await assert_holds(saved, model, key)
        model[...] = fresh
        await assert_holds(image, expected, key)


@pytest.mark.parametrize(("to_kind", "from_kind"), list(itertools.product(KINDS, KINDS)))
async def test_copies_between_any_two_kinds(scope, to_kind, from_kind):
    target, expected = await filled(scope, to_kind)
    source, values = await filled(scope, from_kind, seed=1)
    for axes in range(1, min(target.ndim, source.ndim)):  # a row, a rectangle, a block
        to = (*[2] * (target.ndim - 1 - axes), *[slice(1, 3)] * axes)
        at = (*[1] * (source.ndim - 1 - axes), *[slice(0, 2)] * axes)
        scope.copyto(target.region[to], source.region[at])
        expected[to] = values[at]
        await assert_holds(target, expected, axes)


@pytest.mark.parametrize(("shape", "width"), [((4, 4, 4), 16), ((4, 1, 4), 4)])
async def test_copies_between_slices_and_rows_of_the_same_pitch(scope, shape, width):
    volume, model = await filled(scope, "image3d_t", shape)
    flat, flat_model = await filled(scope, "image2d_t", (4, width), seed=1)
    scope.copyto(flat.region[:, :4], volume.region[:, 0])
    flat_model[:, :4] = model[:, 0]
    await assert_holds(flat, flat_model)
    await flat.write(flat_model := flat_model[::-1].copy())
    scope.copyto(volume.region[:, 0], flat.region[:, :4])
    model[:, 0] = flat_model[:, :4]
    await assert_holds(volume, model)


async def test_copies_that_turn_overlap_or_start_inside_a_pixel(scope):
    volume, model = await filled(scope, "image3d_t", (4, 4, 4))
    flat, flat_model = await filled(scope, "image2d_t", (4, 4), seed=1)
    wide_model = noise((6, 6, 4), seed=2)
    wide = await scope.upload(wide_model)
    shifted = wide.reshape(-1)[1:65].reshape(4, 4, 4)
    shifted_model = wide_model.reshape(-1)[1:65].reshape(4, 4, 4)
    for (target, expected), to, (source, values), at in [
        ((flat, flat_model), ..., (volume, model), np.s_[:, 1]),
        ((volume, model), np.s_[:, :, 2], (flat, flat_model), ...),
        ((volume, model), np.s_[1:, 1:], (volume, model), np.s_[:3, :3]),
        ((flat, flat_model), 0, (flat, flat_model), np.s_[:, 3]),
        ((wide, wide_model), np.s_[1:5, 2:], (flat, flat_model), ...),
        ((flat, flat_model), ..., (wide, wide_model), np.s_[2:, :4]),
        ((flat, flat_model), ..., (shifted, shifted_model), ...),
        ((shifted, shifted_model), ..., (volume, model), 3),
    ]:
        scope.copyto(target.region[to], source.region[at])
        expected[to] = values[at].copy()
        await assert_holds(target, expected, (to, at))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("image2d_t", (3, 5), 4, False), ("image2d_t", (3, 5), 4, True)),
        (("image2d_t", (3, 5), 4, False), ("image3d_t", (3, 5, 4), 1, False)),
        (("image1d_t", (1,), 4, False), ("image2d_t", (1, 4), 1, False)),
    ],
    ids=["normalized", "channels", "one pixel"],
)
async def test_copies_between_formats_of_one_shape_and_dtype(scope, first, second):
    (target, _), (source, values) = [
        await filled(scope, kind, shape, channels, np.uint8, seed, normalized=normalized)
        for seed, (kind, shape, channels, normalized) in enumerate((first, second))
    ]
    await scope.copyto(target, source)
    await assert_holds(target, values)


@pytest.mark.parametrize(
    ("kind", "shape"), [("image2d_t", (701, 500)), ("image3d_t", (2, 601, 500))]
)
async def test_an_image_of_several_pieces(scope, kind, shape):
    image, values = await filled(scope, kind, shape)
    await assert_holds(image, values)
    await assert_holds(image.region[..., 1:, 3:, :], values[..., 1:, 3:, :])


async def test_host_arrays_may_have_any_pitch(scope):
    image = await scope.image((5, 7), np.float32, channels=4)
    padded, out = noise((5, 16, 4)), np.zeros((5, 9, 4), np.float32)
    await image.write(padded[:, :7])
    await image.read(out[:, 2:])
    assert_same(out, np.pad(padded[:, :7], [(0, 0), (2, 0), (0, 0)]))


async def test_host_tasks_take_images(scope):
    image, values = await filled(scope, "image2d_t")
    scope.run_host(np.negative, reads=[image.region[:3]], writes=[image.region[2:]])
    values[2:] = -values[:3]
    await assert_holds(image, values)


async def test_an_image_parameter_is_written_unless_it_is_read_only(scope, program):
    image, values = await filled(scope, "image2d_t")
    tensor = await scope.empty(values.shape, np.float32)
    with Gate() as gate:
        scope.run_host(gate, reads=[image])
        await scope.launch(program.get_image2d_t, image, tensor, global_size=(7, 5))
        put = scope.launch(program.put_image2d_t, image, tensor, global_size=(7, 5))
        await assert_holds(tensor, values)
        assert not put.done


async def test_an_image_of_another_kind_or_a_part_of_one_is_refused(root, scope, program):
    image, _ = await filled(scope, "image1d_array_t")
    with refused(root, InvalidArgumentError, "image2d_t image.*image1d_array_t"):
        scope.launch(program.get_image2d_t, image, None, global_size=1)
    with refused(root, InvalidArgumentError, "Region"):
        scope.launch(program.get_image1d_array_t, image.region[1:], None, global_size=1)
    for key in (np.s_[..., 0], np.s_[..., :3], np.s_[0, 0, 1]):
        with pytest.raises(InvalidArgumentError, match="channels"):
            image.region[key]


@pytest.mark.parametrize(
    ("shape", "options", "error", "match"),
    [
        ((4, 4), {"channels": 3}, UnsupportedConfigError, "3 channels.*supports"),
        ((4, 4), {"dtype": "i8"}, UnsupportedConfigError, "int64.*supports"),
        ((4, 4), {"normalized": True}, UnsupportedConfigError, "normalized float32.*supports"),
        ((1, 1 << 40), {}, UnsupportedConfigError, r"up to \(\d+, \d+\)"),
        ((1 << 40, 1), {"layered": True}, UnsupportedConfigError, r"up to \(\d+, \d+\)"),
        ((4, 0), {}, InvalidArgumentError, "at least 1"),
        ((), {}, InvalidArgumentError, "1 to 3 axes"),
        ((2, 2, 2, 4), {}, InvalidArgumentError, "channels="),
        (4, {"layered": True}, InvalidArgumentError, "2 or 3 axes"),
        ((4, 4), {"row_pitch": 64}, InvalidArgumentError, "row_pitch"),
    ],
)
async def test_an_image_that_cannot_be_says_why(root, scope, shape, options, error, match):
    with refused(root, error, match):
        await scope.image(shape, **{"dtype": "f4"} | options)


async def test_images_count_as_memory(root, scope):
    before = root.statistics().bytes_in_use
    image = await scope.image((5, 7), np.float32, channels=4)
    assert root.statistics().bytes_in_use == before + image.nbytes
    await image.aclose()
    assert root.statistics().bytes_in_use == before


@pytest.mark.parametrize("row", [0, 1])
async def test_a_1d_image_of_a_tensor_shares_its_bytes_and_its_order(scope, program, row):
    expected = ramp((2, 256, 4), np.float32)
    tensor = await scope.upload(expected)
    try:
        image = await scope.image(256, np.float32, channels=4, tensor=tensor[row])
    except UnsupportedConfigError as error:
        if row and (IS_POCL or IS_RUSTICL) and "start" in str(error):
            pytest.skip("this driver makes no images of sub-buffers")
        raise
    assert image.kind == "image1d_buffer_t"
    with Gate(lambda array: array.fill(-1)) as gate:
        scope.run_host(gate, writes=[tensor[row, :9]])
        out = await scope.empty(image.shape, np.float32)
        scope.launch(program.get_image1d_buffer_t, image, out, global_size=256)
    expected[row, :9] = -1
    await assert_holds(out, expected[row])
    scope.launch(program.put_image1d_buffer_t, image, await scope.zeros(80, "f4"), global_size=20)
    expected[row, :20] = 0
    scope.fill(image.region[30:40], (1, 2, 3, 4))
    expected[row, 30:40] = (1, 2, 3, 4)
    await assert_holds(tensor, expected)
    assert_same(await seen_by_kernel(scope, program, image), expected[row])


async def test_a_kernel_whose_only_memory_is_an_image_of_a_tensor_runs_or_is_refused(scope):
    source = "__kernel void k(write_only image1d_buffer_t to) { write_imagef(to, 1, (float4)3); }"
    kernel, tensor = (await scope.build(source)).k, await scope.zeros(64, np.float32)
    image = await scope.image(64, np.float32, tensor=tensor)
    if "PoCL 3." in DEVICE.platform.version:
        with pytest.raises(UnsupportedConfigError, match="give the kernel a pointer too"):
            scope.launch(kernel, image, global_size=1)
    else:
        scope.launch(kernel, image, global_size=1)
        await assert_holds(tensor[:2], np.array([0, 3], np.float32))


async def test_an_image_keeps_its_tensor_alive(scope, program):
    values = noise((64, 4))
    closed = []
    async with scope.open_scope() as child:
        tensor = await child.upload(values)
        tensor.on_close(lambda: closed.append("tensor"))
        image = scope.adopt(await child.image(64, np.float32, channels=4, tensor=tensor))
        image.on_close(lambda: closed.append("image"))
    await tensor.aclose()
    await scope.zeros((64, 4), np.float32)  # which would get its memory
    assert_same(await seen_by_kernel(scope, program, image), values)
    assert not closed
    await image.aclose()
    assert closed == ["image", "tensor"]


async def test_a_tensor_that_cannot_back_the_image_is_refused(root, scope, program):
    tensor = await scope.zeros(1024, np.float32)
    for shape, dtype, given, error, match in [
        (257, "f4", tensor, InvalidArgumentError, "4112 bytes.*4096"),
        (4, "i4", tensor, InvalidArgumentError, "int32.*float32"),
        ((2, 2, 2), "f4", tensor, InvalidArgumentError, "1D"),
        (4, "f4", tensor[1:], UnsupportedConfigError, "multiple of"),
    ]:
        with refused(root, error, match):
            await scope.image(shape, dtype, channels=4, tensor=given)
    async with scope.open_scope() as child:
        with pytest.raises(InvalidArgumentError, match="outlive"):
            await scope.image(4, "f4", tensor=await child.zeros(4, "f4"))
    frozen = await scope.image(4, "f4", channels=4, tensor=tensor.readonly())
    with refused(root, InvalidArgumentError, "readonly"):
        scope.launch(program.put_image1d_buffer_t, frozen, tensor, global_size=1)
    await frozen.aclose()
    await tensor.aclose()
    assert tensor.closed


@over_buffers
@pytest.mark.parametrize("width", [256, 7])
async def test_a_2d_image_of_a_tensor_with_a_row_pitch(scope, program, width):
    expected = ramp((3, 256, 4), np.float32)
    tensor = await scope.upload(expected)
    pitch = None if width == 256 else 4096
    image = await scope.image((3, width), "f4", channels=4, tensor=tensor, row_pitch=pitch)
    assert image.row_pitch == 4096
    assert_same(await seen_by_kernel(scope, program, image), expected[:, :width])
    expected[:, :width] = fresh = noise(image.shape)
    scope.launch(program.put_image2d_t, image, await scope.upload(fresh), global_size=(width, 3))
    scope.fill(image.region[1:, 2:5], 9)
    expected[1:, 2:5] = 9
    await assert_holds(image, expected[:, :width])
    await assert_holds(tensor, expected)


@pytest.mark.parametrize(
    ("alignment", "pitch", "error", "match"),
    [
        (None, None, UnsupportedConfigError, r"only 1D.*copyto\(\)"),
        ((32, 1), 16 * 40, UnsupportedConfigError, "multiple of 512, not 640"),
        ((1, 1), 16, InvalidArgumentError, "row_pitch must be at least 128"),
    ],
)
async def test_a_2d_image_of_a_tensor_needs_the_devices_pitch(
    monkeypatch, alignment, pitch, error, match
):
    limit_devices(monkeypatch, image_alignment=alignment)
    async with Context() as ctx:
        tensor = await ctx.empty(4096, np.float32)
        with refused(ctx, error, match):
            await ctx.image((2, 8), "f4", channels=4, tensor=tensor, row_pitch=pitch)


async def test_a_device_without_images_says_so(monkeypatch):
    limit_devices(monkeypatch, image_limits={})
    async with Context() as ctx:
        with refused(ctx, UnsupportedConfigError, "no images"):
            await ctx.image((4, 4), np.float32)
        with refused(ctx, UnsupportedConfigError, "no images or samplers"):
            await ctx.sampler()
