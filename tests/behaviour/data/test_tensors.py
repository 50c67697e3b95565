"""Making tensors: shapes, dtypes, and what is refused."""

import copy
import operator
import pickle

import numpy as np
import pytest
from pyopencl import cltypes

from aclasync import (
    Context,
    InvalidArgumentError,
    OutOfMemoryError,
    UnsupportedConfigError,
)

from ...helpers.checks import assert_holds, refused
from ...helpers.contexts import one_context
from ...helpers.data import noise
from ...helpers.device import DEVICE, TARGETS
from ...helpers.patches import limit_devices

anyio_backend, root, scope = one_context(*TARGETS)

NUMBERS = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
PACKED = np.dtype([("id", "u1"), ("mass", "f4"), ("position", "i2", 3)])
PADDED = np.dtype([("id", "u1"), ("inner", [("a", "i2"), ("b", "f4")])], align=True)


@pytest.mark.parametrize("dtype", [*NUMBERS, PACKED, PADDED, cltypes.float4], ids=str)
async def test_every_dtype_goes_up_and_down(scope, dtype):
    if np.dtype(dtype).char in "dD" and not DEVICE.double_fp_config:
        pytest.skip("the device has no float64")
    array = noise((5, 7), dtype)
    tensor = await scope.upload(array)
    facts = ("shape", "dtype", "size", "nbytes", "ndim")
    assert [getattr(tensor, name) for name in facts] == [getattr(array, name) for name in facts]
    await assert_holds(tensor, array)
    await assert_holds(await scope.zeros((5, 7), dtype), np.zeros((5, 7), dtype))


@pytest.mark.parametrize(
    "shape", [(), 0, 3, np.int64(3), [2, 3], np.array([2, 3]), (4, 0, 2), (1,) * 32], ids=repr
)
async def test_a_shape_is_what_numpy_takes(scope, shape):
    await assert_holds(await scope.zeros(shape, "i2"), np.zeros(shape, "i2"))


@pytest.mark.parametrize("size", [1, 1001, 300_001])
async def test_zeros_are_zeros_in_reused_memory(scope, size):
    await (await scope.upload(np.full(size, 255, np.uint8))).aclose()
    await assert_holds(await scope.zeros(size, np.uint8), np.zeros(size, np.uint8))


@pytest.mark.parametrize(
    "value", [[[1, 2], [3, 4]], (True, False), 7, np.float32(2.5), range(4), bytearray(b"abc")]
)
async def test_upload_takes_what_asarray_takes(scope, value):
    await assert_holds(await scope.upload(value), np.asarray(value))


@pytest.mark.parametrize(
    ("shape", "error", "match"),
    [
        (-1, InvalidArgumentError, "at least 0, not -1"),
        ((-2, -3), InvalidArgumentError, "at least 0, not -2"),
        ((2, 2.5), InvalidArgumentError, "integer, not 2.5"),
        ((1,) * 65, InvalidArgumentError, "axes, not 65"),
        ((0, 1 << 62, 4), InvalidArgumentError, "overflow"),
        ((1 << 32, 1 << 32), OutOfMemoryError, rf"{1 << 66} bytes.* \d+ bytes"),
        (np.array([1 << 32, 1 << 32]), OutOfMemoryError, f"{1 << 66} bytes"),
        (1 << 44, OutOfMemoryError, rf"{1 << 46} bytes.* \d+ bytes"),
    ],
)
async def test_an_impossible_shape_is_refused_with_the_limit(root, scope, shape, error, match):
    for make in (scope.empty, scope.zeros, scope.empty_pinned):
        with refused(root, error, match):
            await make(shape, np.float32)
    with refused(root, error, match):
        await scope.empty(shape, np.float32, allocate=False)


async def test_a_huge_broadcast_array_is_refused_before_it_is_expanded(root, scope):
    with refused(root, OutOfMemoryError, "largest allocation"):
        await scope.upload(np.broadcast_to(np.float32(1), (1 << 22, 1 << 22)))


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([1, None]), "object"),
        (np.array(["a", "b"]), "string"),
        (np.array([b"a", b"b"]), "string"),
        (np.zeros(2, [("a", "i4"), ("b", "O")]), "object"),
        (np.ma.masked_array([1.0, 2.0], [True, False]), "mask"),
        (np.zeros(2, "M8[s]"), "datetime64"),
        ([[1, 2], [3]], "inhomogeneous"),
    ],
)
async def test_arrays_that_a_device_cannot_hold_are_refused(root, scope, array, cause):
    tensor = await scope.zeros(2, np.float32)
    with refused(root, InvalidArgumentError, cause):
        await scope.upload(array)
    with refused(root, InvalidArgumentError, cause):
        await scope.upload(array, np.float32)
    with refused(root, InvalidArgumentError, cause):
        await tensor.write(array)


@pytest.mark.parametrize("dtype", [object, "U3", "V8", np.longdouble, ("f4", 3), [], "nonsense"])
async def test_dtypes_that_a_device_cannot_hold_are_refused(root, scope, dtype):
    with refused(root, InvalidArgumentError):
        await scope.empty(2, dtype)


async def test_a_device_without_float64_says_so(monkeypatch):
    limit_devices(monkeypatch, doubles=False)
    async with Context() as ctx:
        for dtype in (np.float64, ">f8", np.complex128):
            with refused(ctx, UnsupportedConfigError, "no float64.*float32"):
                await ctx.upload(np.ones(3, dtype))
            with refused(ctx, UnsupportedConfigError, "no float64"):
                await ctx.zeros(3, dtype)
        tensor = await ctx.upload(np.ones(3), np.float32)
        await tensor.write(np.full(3, 2.0))
        assert (await tensor.read(np.empty(3))).tolist() == [2, 2, 2]


async def test_a_tensor_is_not_mistaken_for_a_host_array(scope):
    tensor = await scope.zeros((2, 3), np.int32, name="weights")
    for misuse in (np.asarray, np.sum, copy.copy, pickle.dumps):
        with pytest.raises(InvalidArgumentError, match="weights"):
            misuse(tensor)
    assert all(part in repr(tensor) for part in ("weights", "(2, 3)", "int32"))


async def test_truth_and_comparison_with_values_are_errors_that_say_to_read(scope):
    tensor, other = await scope.zeros((), np.int32), await scope.zeros(2, np.int32)
    for array in (tensor, other[0], other.region[:1]):
        with pytest.raises(InvalidArgumentError, match=r"read\(\)"):
            bool(array)
        for value in (0, 0.0, False, np.int32(0), np.zeros(2), [0]):
            for compare in (operator.eq, operator.ne):
                with pytest.raises(InvalidArgumentError, match=r"read\(\)"):
                    compare(array, value)
                with pytest.raises(InvalidArgumentError, match=r"read\(\)"):
                    compare(value, array)


async def test_tensors_compare_and_hash_by_identity(scope):
    tensor, other = await scope.zeros(2, np.int32), await scope.zeros(2, np.int32)
    assert [None, "a", other, tensor].index(tensor) == 3
    assert tensor != other
    assert len({tensor, other, tensor}) == 2
