"""A read into an array that is kept elsewhere, such as an HDF5 dataset, writes it on a thread."""

import threading

import anyio
import numpy as np
import pytest

from aclasync import Context, InvalidArgumentError, InvalidObjectStateError

from ...helpers.checks import assert_same, refused
from ...helpers.data import LARGE, ints, values
from ...helpers.device import needs_images
from ...helpers.errors import Boom
from ...helpers.host_tasks import Gate, explode, held
from ...helpers.streams import collect
from ...helpers.waiting import once, other_tasks

GRID = np.arange(1, 13, dtype=np.int32).reshape(3, 4)


class Shelf:
    """The least that a store has."""

    def __init__(self, before=lambda: None):
        self.shape, self.dtype, self.before, self.kept = (1,), "int32", before, None

    def __setitem__(self, key, array):
        assert threading.current_thread().name.startswith("aclasync")
        self.before()
        self.kept = array.tolist()


@pytest.fixture
def h5_file(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        yield file


@pytest.fixture(params=["h5py", "zarr"])
def new_store(request):
    if request.param == "h5py":
        file = request.getfixturevalue("h5_file")
        return lambda shape, dtype: file.create_dataset(str(len(file)), shape, dtype)
    zarr = pytest.importorskip("zarr")
    return lambda shape, dtype: zarr.zeros(shape, dtype=dtype)


async def test_tensors_views_and_regions_fill_a_store(any_ctx, new_store):
    tensor, large = await any_ctx.upload(GRID), np.arange(LARGE, dtype=np.int32)
    for source, wanted, dtype in [
        (tensor, GRID, "i4"),
        (tensor, GRID, ">f8"),
        (tensor, GRID, "i1"),
        (tensor[1], GRID[1], "i4"),
        (tensor[1, 2], GRID[1, 2], "i4"),
        (tensor[:0], GRID[:0], "i4"),
        (tensor.region[1:, 1:3], GRID[1:, 1:3], "i4"),
        (await any_ctx.upload(large), large, "i4"),
    ]:
        out = new_store(source.shape, dtype)
        assert await source.read(out=out) is out
        np.testing.assert_array_equal(out[...], wanted)


@needs_images
async def test_an_image_fills_a_store(ctx, new_store):
    image = await ctx.image(GRID.shape, GRID.dtype)
    await image.write(GRID)
    assert_same((await image.read(new_store(GRID.shape, GRID.dtype)))[...], GRID)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((4, 3), "i4"), ((2, 3, 4), "i4"), ((3, 4), "u4"), ((3, 4), "i1")]
)
async def test_a_store_is_checked_as_an_array_is(any_ctx, new_store, shape, dtype):
    tensor, messages = await any_ctx.upload(20 * GRID), []
    for out in (np.zeros(shape, dtype), new_store(shape, dtype)):
        with pytest.raises(InvalidArgumentError) as caught:
            await tensor.read(out)
        messages.append(str(caught.value))
        assert not out[...].any()
    assert messages[0] == messages[1]


async def test_a_huge_store_is_refused_by_its_shape_alone(cpu_ctx, h5_file):
    tensor = await ints(cpu_ctx, 1)
    with refused(cpu_ctx, InvalidArgumentError, r"out has shape \(1000000, 1000000, 1000\)"):
        await tensor.read(h5_file.create_dataset("a", (10**6, 10**6, 1000), "i4", chunks=True))


async def test_a_closed_or_read_only_hdf5_file_is_named(cpu_ctx, h5_file):
    tensor, path = await cpu_ctx.upload(GRID), h5_file.filename
    was_writable = h5_file.create_dataset("a", GRID.shape, GRID.dtype)
    h5_file.close()
    with type(h5_file)(path, "r") as file:
        was_read_only = file["a"]
        with refused(cpu_ctx, InvalidArgumentError, "h5py.Dataset is read-only"):
            await tensor.read(was_read_only)
    for out in (was_writable, was_read_only):
        with refused(cpu_ctx, InvalidArgumentError, "h5py.Dataset is closed"):
            await tensor.read(out)


async def test_a_read_only_zarr_array_is_named(cpu_ctx, tmp_path):
    zarr, tensor = pytest.importorskip("zarr"), await cpu_ctx.upload(GRID)
    zarr.create_array(tmp_path, shape=GRID.shape, dtype=GRID.dtype)
    with refused(cpu_ctx, InvalidArgumentError, "zarr.Array is read-only"):
        await tensor.read(zarr.open_array(tmp_path, mode="r"))


async def test_an_array_whose_assignment_would_miss_the_file_is_refused(cpu_ctx, h5_file):
    dataset, tensor = h5_file.create_dataset("a", (1,), "i4"), await ints(cpu_ctx, 1)
    for out in (pytest.importorskip("dask.array").from_array(dataset), dataset.astype("i8")):
        with refused(cpu_ctx, InvalidArgumentError, "out needs an h5py or zarr array, or memory"):
            await tensor.read(out)


async def test_an_error_of_the_store_is_raised_and_fails_nothing_else(any_ctx):
    tensor = await ints(any_ctx, 1)
    with refused(any_ctx, Boom):
        await tensor.read(Shelf(explode))
    await any_ctx.finish()
    assert await values(tensor) == [1]


async def test_invalid_contents_never_reach_a_store(any_ctx):
    tensor, out = await ints(any_ctx, 1), Shelf()
    with held(any_ctx, tensor, then=explode) as gate:
        async with other_tasks() as tasks:
            tasks.start_soon(once, gate.entered.is_set, gate.open)
            with pytest.raises(InvalidObjectStateError, match="invalid"):
                await tensor.read(out)
    assert out.kept is None


async def test_a_read_into_a_store_keeps_its_place_in_the_order(any_ctx):
    tensor = await ints(any_ctx, 1)
    with Gate() as gate:
        async with other_tasks() as tasks:
            tasks.start_soon(once, gate.entered.is_set, lambda: any_ctx.fill(tensor, 3), gate.open)
            any_ctx.fill(tensor, 2)
            assert (await tensor.read(Shelf(gate))).kept == [2]
    assert await values(tensor) == [3]


async def test_a_cancelled_read_ends_only_once_the_store_is_left_alone(any_ctx):
    tensor = await ints(any_ctx, 1)
    with Gate() as gate:
        async with other_tasks() as tasks:
            with anyio.CancelScope() as scope:
                tasks.start_soon(once, gate.entered.is_set, scope.cancel, gate.open)
                await tensor.read(out := Shelf(gate))
            assert out.kept == [1]


async def test_a_read_that_is_cancelled_before_its_turn_never_writes(any_ctx):
    tensor, out = await ints(any_ctx, 1), Shelf()
    with held(any_ctx, tensor) as gate:
        async with other_tasks() as tasks:
            with anyio.CancelScope() as scope:
                tasks.start_soon(once, gate.entered.is_set, scope.cancel)
                await tensor.read(out)
    await any_ctx.finish()
    assert (await values(tensor), out.kept) == ([1], None)


async def test_stores_that_a_streams_input_yields_are_filled(cpu_ctx, new_store):
    async def save(scope, item):
        return await (await scope.upload(item[0])).read(out=item[1])

    stores = [new_store(row.shape, row.dtype) for row in GRID]
    async with cpu_ctx.stream(save, zip(GRID, stores, strict=True)) as results:
        await collect(results)
    assert_same(np.array([store[...] for store in stores]), GRID)


async def test_a_recording_refuses_a_store_as_out(cpu_ctx, new_store):
    tensor, store = await cpu_ctx.upload(GRID), new_store(GRID.shape, GRID.dtype)
    with pytest.raises(InvalidArgumentError, match="cannot be recorded"):
        await cpu_ctx.record(lambda scope: tensor.read(store))
    for example in (store, 0 * GRID):
        with pytest.raises(InvalidArgumentError, match=f"in place.*{type(store).__name__}"):
            await (await cpu_ctx.record(lambda scope, out: tensor.read(out), example))(store)
    assert not store[...].any()


async def test_a_spilled_tensor_goes_to_and_from_a_store_with_no_room_on_the_device(new_store):
    store, ramp = new_store((1000,), "u1"), np.arange(1000).astype("u1")
    async with Context(memory_limit=1000, spill_limit=1000) as ctx:
        spilled, other = await ctx.upload(ramp), await ctx.upload(ramp)
        async with other.borrow("r"):  # This keeps the other tensor on the device.
            assert_same((await spilled.read(store))[...], ramp)
            store[...] = ramp[::-1]
            await spilled.write(store)
        assert_same(await spilled.read(), ramp[::-1])
