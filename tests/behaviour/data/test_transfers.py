"""Uploads, reads, writes and maps: every layout and cast, on every path."""

import gc

import numpy as np
import pytest

from aclasync import Context, InvalidArgumentError

from ...helpers import knobs
from ...helpers.checks import assert_holds, assert_same, refused
from ...helpers.contexts import one_context
from ...helpers.data import noise, ramp
from ...helpers.device import TARGETS
from ...helpers.waiting import until

anyio_backend, root, scope = one_context(*TARGETS)

INLINE, INLINE_ALONE, SMALLEST_PIECE, PIECE = knobs.transfer_borders()

# Shapes of 4-byte elements for each way that a transfer can take.
SHAPES = {
    "small": (5, 7, 3),
    "recycled": (3, 211, INLINE // 4096),
    "pieces": (7, 173, 1024),
    "rows longer than a piece": (2, 1, SMALLEST_PIECE // 4 + 3),
}
sizes = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
small_and_large = pytest.mark.parametrize("size", [5, INLINE + 5, INLINE_ALONE + 5])


def misaligned(shape):
    return np.zeros(np.prod(shape) * 4 + 1, np.uint8)[1:].view(np.float32).reshape(shape)


def memory_mapped(shape, folder):
    return np.memmap(folder / "array", np.float32, "w+", shape=shape)


# Each makes a writable float32 array of a shape.
LAYOUTS = {
    "plain": lambda shape, _: np.zeros(shape, "f4"),
    "fortran": lambda shape, _: np.zeros(shape, "f4", order="F"),
    "transposed": lambda shape, _: np.zeros(np.roll(shape, 1), "f4").transpose(1, 2, 0),
    "reversed": lambda shape, _: np.zeros(shape, "f4")[::-1, :, ::-1],
    "strided": lambda shape, _: np.zeros((*shape, 2), "f4")[..., 1],
    "big-endian": lambda shape, _: np.zeros(shape, ">f4"),
    "misaligned": lambda shape, _: misaligned(shape),
    "field of a record": lambda shape, _: np.zeros(shape, "u1,f4")["f1"],
    "memory-mapped": memory_mapped,
}


@sizes
@pytest.mark.parametrize("layout", LAYOUTS)
async def test_any_layout_moves_in_logical_order(scope, layout, shape, tmp_path):
    plain = ramp(shape, np.float32)
    array = LAYOUTS[layout](shape, tmp_path)
    array[...] = plain
    tensor = await scope.upload(array)
    await assert_holds(tensor, plain)

    array[...] = -plain
    array.flags.writeable = False
    await tensor.write(array)
    await assert_holds(tensor, -plain)

    out = LAYOUTS[layout](shape, tmp_path)
    assert await tensor.read(out) is out
    assert np.array_equal(out, -plain)


@sizes
async def test_a_broadcast_array_is_expanded(scope, shape):
    for source in (np.float32(3), noise(shape[-1]), noise((shape[0], 1, 1))):
        array = np.broadcast_to(source, shape)
        await assert_holds(await scope.upload(array), array)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
async def test_arrays_with_no_axes_or_no_elements(scope, shape):
    tensor = await scope.upload(np.full(shape, 4, ">i4"))
    await assert_holds(tensor, np.full(shape, 4, "i4"))
    await tensor.write(np.full(shape, 5, "i8"))
    assert_same(await tensor.read(np.zeros(shape, "i2")), np.full(shape, 5, "i2"))
    async with tensor.map() as view:
        view += 1
    await assert_holds(tensor, np.full(shape, 6, "i4"))


@pytest.mark.parametrize("border", [1 << 16, INLINE, SMALLEST_PIECE, INLINE_ALONE, 4 * PIECE])
async def test_sizes_at_the_border_of_two_paths(scope, border):
    array = noise(border + 5, np.uint8)
    for nbytes in (border - 1, border, border + 1, border + 5):
        tensor = await scope.upload(array[-nbytes:])
        await assert_holds(tensor, array[-nbytes:], nbytes)
        await tensor.aclose()


@pytest.mark.parametrize(("count", "nbytes"), [(200, 100), (16, SMALLEST_PIECE)])
async def test_more_transfers_at_once_than_staging_blocks(scope, count, nbytes):
    async def round_trip(seed):
        array = noise(nbytes + seed, np.uint8, seed)
        await assert_holds(await scope.upload(array), array)

    async with scope.open_scope() as tasks:
        for seed in range(count):
            tasks.start_soon(round_trip, seed)


@sizes
async def test_the_source_may_change_as_soon_as_the_call_returns(scope, shape):
    for array in (np.empty(shape, np.float32), await scope.empty_pinned(shape, np.float32)):
        array[...] = 1
        tensor = await scope.upload(array)
        array[...] = 2
        other = await scope.empty(shape, np.float32)
        await other.write(array)
        array[...] = 3
        assert (await tensor.read() == 1).all()
        assert (await other.read() == 2).all()


@small_and_large
async def test_upload_casts_as_astype_does(scope, size):
    for source, dtype in [(300.75, "i2"), (-1, "u1"), (0.1, "f2"), (2, "?"), (3, ">c8")]:
        array = np.full(size, source)
        expected = array.astype(np.dtype(dtype).newbyteorder("="))
        await assert_holds(await scope.upload(array, dtype), expected)


@small_and_large
@pytest.mark.parametrize(
    ("wide", "narrow", "fits", "too_much"),
    [
        ("i8", "i1", -128, -129),
        ("u2", "u1", 255, 256),
        ("u4", "i4", 2**31 - 1, 2**31),
        ("i4", "f2", 65504, 70000),
        ("f4", "f2", np.inf, 1e5),
        ([("a", "i4"), ("b", "f4")], [("a", "i1"), ("b", "f4")], 127, 128),
    ],
)
async def test_a_narrowing_cast_needs_every_value_to_fit(scope, size, wide, narrow, fits, too_much):
    good = np.zeros(size, wide)
    good[-1] = fits
    bad = np.ones(size, wide)
    bad[-1] = too_much
    tensor = await scope.empty(size, narrow)
    await tensor.write(good)
    with pytest.raises(InvalidArgumentError, match="does not fit"):
        await tensor.write(bad)
    await assert_holds(tensor, good.astype(narrow), "a refused write changes nothing")

    out = np.empty(size, narrow)
    await (await scope.upload(good)).read(out)
    with pytest.raises(InvalidArgumentError, match="does not fit"):
        await (await scope.upload(bad)).read(out)
    assert_same(out, good.astype(narrow), "a refused read changes nothing")


@pytest.mark.parametrize(("source", "target"), [("f4", "i4"), ("c8", "f4"), ("i1", "?")])
async def test_a_cast_to_a_lower_kind_is_refused(root, scope, source, target):
    names = f"{np.dtype(source)}.*{np.dtype(target)}"
    lower, higher = await scope.zeros(3, target), await scope.zeros(3, source)
    with refused(root, InvalidArgumentError, names):
        await lower.write(np.zeros(3, source))
    with refused(root, InvalidArgumentError, names):
        await higher.read(np.zeros(3, target))


async def test_python_integers_are_written_by_value(scope):
    tensor = await scope.empty(2, np.uint8)
    await tensor.write([0, 255])
    for values in ([0, 256], [-1, 0]):
        with pytest.raises(InvalidArgumentError, match="does not fit in uint8"):
            await tensor.write(values)
    await assert_holds(tensor, np.uint8([0, 255]))


@pytest.mark.parametrize("shape", [(6,), (3, 2), (1, 2, 3), (3,), ()])
async def test_another_shape_is_refused(root, scope, shape):
    tensor = await scope.zeros((2, 3), np.int32)
    for call in (tensor.write, tensor.read):
        with refused(root, InvalidArgumentError) as caught:
            await call(np.zeros(shape, np.int32))
        assert str(shape) in str(caught.value)
        assert "(2, 3)" in str(caught.value)


@small_and_large
async def test_records_change_byte_order_and_padding(scope, size):
    fields = [("a", "u1"), ("b", "i4"), ("c", "f2", 2)]
    array = np.zeros(size, np.dtype(fields).newbyteorder(">"))
    array["a"], array["b"], array["c"] = noise(size), ramp(size), noise((size, 2))
    await assert_holds(await scope.upload(array), array.astype(fields))
    padded = await scope.empty(size, np.dtype(fields, align=True))
    await padded.write(array)
    assert_same(await padded.read(np.zeros_like(array)), array)


@sizes
async def test_pinned_arrays_are_not_staged(root, scope, shape):
    source, out = [await scope.empty_pinned(shape, np.int32) for _ in range(2)]
    source[...] = ramp(shape)
    before = root.statistics().bytes_staged
    tensor = await scope.upload(source)
    await tensor[1].write(source[0])
    await tensor.read(out)
    assert root.statistics().bytes_staged == before
    source[1] = source[0]
    assert_same(out, source)


@sizes
async def test_a_pinned_array_of_another_layout_or_dtype_is_converted(scope, shape):
    pinned = await scope.empty_pinned(shape, np.int32)
    pinned[...] = expected = ramp(shape)
    await assert_holds(await scope.upload(pinned.T), expected.T)
    await assert_holds(await scope.upload(pinned.view(">i4")), expected.byteswap())
    tensor = await scope.upload(pinned, np.float32)
    await tensor.read(pinned.view(np.float32)[::-1])
    assert_same(pinned.view(np.float32)[::-1], expected.astype(np.float32))


@pytest.mark.parametrize("shape", [(), (0, 3)])
async def test_pinned_arrays_with_no_axes_or_no_elements(scope, shape):
    pinned = await scope.empty_pinned(shape, np.int32)
    pinned[...] = 9
    await assert_holds(await scope.upload(pinned), np.full(shape, 9, np.int32))


@sizes
@pytest.mark.parametrize("keep", [np.asarray, lambda a: a[1:].T[::2], memoryview])
async def test_a_result_is_not_recycled_while_any_view_of_it_lives(scope, shape, keep):
    tensor = await scope.empty(shape, np.int32)
    kept = {}
    for value in range(5):
        scope.fill(tensor, value)
        result = await tensor.read()
        assert result.flags.writeable
        assert (result == value).all()
        if value % 2:  # the others are dropped, and so come round again
            kept[value] = keep(result)
        del result
    assert all((np.asarray(view) == value).all() for value, view in kept.items())


async def test_the_memory_of_a_dropped_result_serves_the_next(any_ctx):
    expected = ramp(SHAPES["recycled"])
    tensor = await any_ctx.upload(expected)
    address = (await tensor.read()).ctypes.data
    await until(lambda: any_ctx.statistics().bytes_recycled)
    again = await tensor.read()
    assert again.ctypes.data == address
    assert_same(again, expected)
    await assert_holds(await any_ctx.upload(again[1:]), expected[1:])


@sizes
@pytest.mark.parametrize("mode", ["r", "w", "rw"])
async def test_a_map_shows_the_contents_and_writes_them_back(scope, shape, mode):
    expected = ramp(shape)
    tensor = await scope.upload(expected)
    async with tensor.map(mode) as view:
        assert_same(view, expected)
        assert view.flags.writeable == (mode != "r")
        if mode != "r":
            view[1] = expected[1] = -1
    assert not view.flags.writeable
    await assert_holds(tensor, expected)


@sizes
async def test_a_kept_map_array_shares_nothing_with_later_tensors(scope, shape):
    tensor = await scope.zeros(shape, np.int32)
    async with tensor.map() as view:
        kept = view[1:]  # which stays writable
    del view
    await tensor.aclose()
    for _ in range(2):
        later = await scope.upload(ramp(shape))
        result = await later.read()
        kept[...] = -1
        assert_same(result, ramp(shape))
        await assert_holds(later, ramp(shape))
        await later.aclose()


async def test_host_arrays_outlive_their_context(any_options):
    kept = []
    async with Context(**any_options) as ctx:
        for shape in SHAPES.values():
            tensor = await ctx.zeros(shape, np.int32)
            async with tensor.map() as view:
                kept += [view[...], await ctx.empty_pinned(shape, np.int32)]
            kept.append(await tensor.read())
    del ctx, tensor, view
    gc.collect()
    for value, array in enumerate(kept):
        array[...] = value
    async with Context(**any_options) as ctx:
        for value, array in enumerate(kept):
            await assert_holds(await ctx.upload(array), np.full(array.shape, value, np.int32))
