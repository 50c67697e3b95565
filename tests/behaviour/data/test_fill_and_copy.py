"""``fill`` and ``copyto``."""

import numpy as np
import pyopencl as cl
import pytest

from aclasync import InvalidArgumentError

from ...helpers import knobs
from ...helpers.checks import assert_holds, refused
from ...helpers.contexts import one_context
from ...helpers.data import MIB, noise, ramp
from ...helpers.device import DEVICE, TARGETS, skip_unless_supported

anyio_backend, root, scope = one_context(*TARGETS)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("?", True),
        ("u1", 255),
        ("i2", -2),
        ("i2", 0x0101),
        ("i4", 3.0),
        ("u8", 2**64 - 2),
        ("i8", np.int8(-7)),
        ("f2", 0.1),
        ("f4", -0.0),
        ("f4", np.nan),
        ("f4", np.array(2)),
        ("c8", 1 - 2j),
        ("c8", 3),
        ("u1,u1,u1", (1, 2, 3)),
        ("u1,f4", 0),
        ("i4,i4,i4", np.array((1, 2, 3), "i4,i4,i4")[()]),
        ([("a", "i4", 32)], (range(32),)),
        ([("a", "i4", 64)], (range(64),)),
        ([("a", "u1"), ("b", [("c", "i2"), ("d", "f4")])], (1, (-2, 0.5))),
    ],
    ids=str,
)
async def test_fill_sets_exactly_the_bytes_of_its_view(scope, dtype, value):
    for part in (slice(None), slice(1, 2), slice(3, 60), slice(16, 48), slice(5, 5)):
        expected = noise(64, dtype)
        tensor = await scope.upload(expected)
        scope.fill(tensor[part], value)
        expected[part] = np.array(value, dtype)
        assert (await tensor.read()).tobytes() == expected.tobytes(), part


@pytest.mark.parametrize("length", [2, 3, 4, 16, 128, 130])
@pytest.mark.parametrize("start", [0, 1, 128])
async def test_fill_repeats_a_value_for_each_place_on_the_last_axis(scope, length, start):
    expected = np.zeros(start + 5 * length + 1, np.uint8)
    tensor = await scope.upload(expected)
    scope.fill(tensor[start:-1].reshape(5, length), list(range(1, length + 1)))
    expected[start:-1] = np.tile(np.arange(1, length + 1), 5)
    await assert_holds(tensor, expected)


async def test_fill_of_a_view_that_starts_inside_an_element(scope):
    tensor = await scope.zeros(35, np.uint8)
    scope.fill(tensor[1:33].view(np.uint32), 0x04030201)
    await assert_holds(tensor, np.uint8([0, *[1, 2, 3, 4] * 8, 0, 0]))


async def test_fill_of_many_megabytes_with_an_odd_pattern(scope):
    tensor = await scope.empty((3 * MIB, 3), np.uint8)
    scope.fill(tensor, (1, 2, 3))
    await assert_holds(tensor, np.tile(np.uint8([1, 2, 3]), (3 * MIB, 1)))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("u1", 256),
        ("u1", -1),
        ("?", 2),
        ("i4", 1.5),
        ("i4", np.nan),
        ("i8", 2**63),
        ("f4", 1e39),
        ("f4", 10**400),
        ("f2", 70000),
        ("f4", 1j),
        ("f4", "1"),
        ("f4", None),
        ("f4", (1, 2, 3)),
        ("f4", ()),
        ("f4", [1, [2, 3]]),
        ("f4", np.ones((4, 4))),
        ("u1,u1", (1, 2, 3)),
        ("u1,u1", (1, 256)),
    ],
    ids=lambda value: str(value)[:12],
)
async def test_fill_refuses_a_value_that_would_change(root, scope, dtype, value):
    tensor = await scope.empty(4, dtype, name="canvas")
    with refused(root, InvalidArgumentError, "canvas"):
        scope.fill(tensor, value)


@pytest.mark.parametrize("shape", [(), (0, 3), (7, 11), (MIB + 3,)])
async def test_copyto_takes_the_contents_at_its_place_in_the_order(scope, shape):
    source, target = await scope.upload(noise(shape)), await scope.empty(shape, np.float32)
    scope.copyto(target, source.readonly())
    scope.fill(source, -1)
    await assert_holds(target, noise(shape))


@pytest.mark.parametrize("size", [100, 2 * MIB + 1])
@pytest.mark.parametrize("shift", [0, 1, 33, "half"])
async def test_copyto_within_a_tensor_behaves_as_memmove(scope, size, shift):
    shift = (size + 1) // 2 if shift == "half" else shift
    low, high = slice(0, size - shift), slice(shift, size)
    expected = ramp(size)
    tensor = await scope.upload(expected)
    for to, at in ((high, low), (low, high)):
        scope.copyto(tensor[to], tensor[at])
        expected[to] = expected[at].copy()
        await assert_holds(tensor, expected)


@pytest.mark.parametrize(("shape", "dtype"), [((6,), "i4"), ((1, 3), "i4"), ((2, 3), "f4")])
async def test_copyto_converts_nothing(root, scope, shape, dtype):
    target, source = await scope.empty((2, 3), "i4"), await scope.empty(shape, dtype)
    with refused(root, InvalidArgumentError) as caught:
        scope.copyto(target, source)
    assert f"{shape} of {source.dtype}" in str(caught.value)
    assert "(2, 3) of int32" in str(caught.value)


@pytest.mark.parametrize("dtype", ["u1", "u2", "c16"])
async def test_a_fill_far_into_a_buffer_reaches_just_its_bytes(scope, monkeypatch, dtype):
    skip_unless_supported(dtype)
    knobs.set_largest_fill(monkeypatch, 1024)
    tensor, expected = await scope.zeros(4099, dtype), np.zeros(4099, dtype)
    for value, part in enumerate([np.s_[3:], np.s_[1030:3333], np.s_[4097:4098]], 1):
        scope.fill(tensor[part], value)
        expected[part] = value
    assert np.array_equal(await tensor.read(), expected)


@pytest.mark.skipif(
    DEVICE.type & cl.device_type.CPU or DEVICE.max_mem_alloc_size < 9 << 30,
    reason="it needs a GPU with room for buffers of over 4 GiB",
)
@pytest.mark.parametrize(("count", "dtype"), [(2**32 + 3, "u1"), (2**31 + 3, "u2")])
async def test_fills_and_copies_past_4_gib_reach_every_byte(scope, count, dtype):
    async def assert_all(tensor, value):
        array = await tensor.read()
        assert array.min() == array.max() == value

    tensor = await scope.empty(count, dtype)
    scope.fill(tensor, 201)
    await assert_all(tensor, 201)
    copy = await scope.empty(count, dtype)
    scope.copyto(copy, tensor)
    await assert_all(copy, 201)
    await tensor.aclose()  # its memory is the next to be used
    await assert_all(await scope.zeros(count, dtype), 0)
