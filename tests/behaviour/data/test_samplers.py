"""Samplers, checked against SciPy's interpolation."""

import numpy as np
import pyopencl as cl
import pytest

from aclasync import InvalidArgumentError, UnsupportedConfigError

from ...helpers.checks import refused
from ...helpers.contexts import built, one_context
from ...helpers.data import noise
from ...helpers.device import DEVICE, IS_OCLGRIND, IS_POCL, needs_images

pytestmark = needs_images
anyio_backend, root, scope = one_context()
program = built("""
__kernel void look(image2d_t image, sampler_t sampler, __global const float2 *places,
                   __global float4 *out)
{ size_t i = get_global_id(0); out[i] = read_imagef(image, sampler, places[i]); }
""")

HEIGHT, WIDTH = 4, 8
SCIPY_MODES = {
    "none": "nearest",
    "clamp": "grid-constant",
    "clamp_to_edge": "nearest",
    "repeat": "grid-wrap",
    "mirrored_repeat": "reflect",
}
MODES = [(name, True) for name in SCIPY_MODES]
MODES += [(name, False) for name in SCIPY_MODES if "repeat" not in name]


@pytest.mark.parametrize("filter", ["nearest", "linear"])
@pytest.mark.parametrize(("addressing", "normalized"), MODES)
async def test_every_mode_against_scipy(scope, program, addressing, normalized, filter):
    if IS_OCLGRIND and (addressing, filter) == ("none", "linear"):
        pytest.skip("the simulator does not interpolate without an addressing mode")
    ndimage = pytest.importorskip("scipy.ndimage")
    pixels = noise((HEIGHT, WIDTH, 4))
    # In pixels. Odd eighths lie on no border, and a GPU's 8-bit weights hold them exactly.
    margin = -1 if addressing == "none" else 10
    eighths = np.random.default_rng(0).integers(
        -4 * margin, 4 * (np.array([WIDTH, HEIGHT]) + margin), (300, 2)
    )
    eighths[:100] %= (4 * WIDTH, 4 * HEIGHT)
    places = (2 * eighths + 1) / 8

    image = await scope.image((HEIGHT, WIDTH), np.float32, channels=4)
    await image.write(pixels)
    sampler = await scope.sampler(normalized=normalized, addressing=addressing, filter=filter)
    given = await scope.upload(places / (WIDTH, HEIGHT) if normalized else places, np.float32)
    out = await scope.empty((len(places), 4), np.float32)
    scope.launch(program.look, image, sampler, given, out, global_size=len(places))

    options = {"order": int(filter == "linear"), "mode": SCIPY_MODES[addressing]}
    centres = places.T[::-1] - 0.5
    expected = [ndimage.map_coordinates(pixels[..., c], centres, **options) for c in range(4)]
    np.testing.assert_allclose(await out.read(), np.transpose(expected), atol=0.01)


@pytest.mark.parametrize("parameters", ["picture i, sampler_t s", "image2d_t i, lens s"])
async def test_typedefs_of_images_and_samplers(scope, parameters):
    source = f"""
    typedef sampler_t lens;
    typedef __read_only image2d_t picture;
    __kernel void corner({parameters}, __global float4 *out)
    {{ *out = read_imagef(i, s, (float2)(0.01f, 0.01f)); }}
    """
    image, out = await scope.image((2, 2), "f4", channels=4), await scope.empty(4, "f4")
    scope.fill(image, (1, 2, 3, 4))

    async def launch(size):
        kernel = (await scope.build(source)).corner
        scope.launch(kernel, image, await scope.sampler(), out, global_size=size)

    if IS_POCL and "PoCL 3" not in DEVICE.platform.version:  # it would crash, or read nonsense
        with pytest.raises(UnsupportedConfigError, match="typedef"):
            await launch(0)
    else:
        await launch(1)
        assert (await out.read()).tolist() == [1, 2, 3, 4]


async def test_the_defaults_are_normalized_clamp_and_nearest(scope):
    sampler = await scope.sampler()
    assert (sampler.normalized, sampler.addressing, sampler.filter) == (True, "clamp", "nearest")
    raw = sampler.cl_sampler
    assert raw.normalized_coords
    assert raw.addressing_mode == cl.addressing_mode.CLAMP
    assert raw.filter_mode == cl.filter_mode.NEAREST


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"addressing": "wrap"}, "mirrored_repeat.*'wrap'"),
        ({"filter": "cubic"}, "linear.*'cubic'"),
        ({"addressing": "repeat", "normalized": False}, "normalized"),
        ({"addressing": "mirrored_repeat", "normalized": False}, "normalized"),
    ],
)
async def test_a_mode_that_opencl_lacks_is_refused(root, scope, options, match):
    with refused(root, InvalidArgumentError, match):
        await scope.sampler(**options)
