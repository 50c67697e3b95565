"""Arrays that are read when NumPy asks for them, such as HDF5 datasets, are read on a thread."""

import threading

import anyio
import numpy as np
import pyopencl.array
import pytest

from aclasync import InvalidArgumentError

from ...helpers.checks import refused
from ...helpers.data import ints, values
from ...helpers.errors import Boom
from ...helpers.host_tasks import Gate
from ...helpers.waiting import once, other_tasks


class Lazy:
    def __init__(self, contents, before=lambda: None):
        self.contents, self.before = contents, before

    def __array__(self, dtype=None, copy=None):
        assert threading.current_thread().name.startswith("aclasync")
        self.before()
        return np.asanyarray(self.contents)


def fail():
    raise Boom


async def test_upload_and_write_take_lazy_arrays_and_lists_of_them(any_ctx):
    tensor = await any_ctx.upload([Lazy([1, 2]), Lazy([3, 4])], np.int32)
    await tensor[1].write(Lazy([5, 6]))
    assert await values(tensor) == [[1, 2], [5, 6]]


async def test_an_hdf5_dataset_is_uploaded(any_ctx, tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "stack.h5", "w") as file:
        file["frames"] = np.arange(6, dtype=">u2").reshape(2, 3)
        assert await values(await any_ctx.upload(file["frames"])) == [[0, 1, 2], [3, 4, 5]]


async def test_a_lazy_write_keeps_its_place_in_the_order(any_ctx):
    tensor, copy = await ints(any_ctx, 1), await ints(any_ctx, 0)
    with Gate() as gate:
        async with other_tasks() as tasks:
            tasks.start_soon(tensor.write, Lazy([2], gate))
            await once(gate.entered.is_set, lambda: any_ctx.copyto(copy, tensor), gate.open)
    assert await values(copy) == [2]


@pytest.mark.parametrize(
    ("lazy", "error"),
    [
        (Lazy([1], fail), Boom),
        (Lazy(["a"]), InvalidArgumentError),
        (Lazy(np.ma.masked_all(1, np.int32)), InvalidArgumentError),
    ],
)
async def test_a_lazy_array_that_cannot_be_used_changes_nothing(any_ctx, lazy, error):
    tensor = await ints(any_ctx, 1)
    for call in (any_ctx.upload, tensor.write):
        with refused(any_ctx, error):
            await call(lazy)
    assert await values(tensor) == [1]


async def test_a_cancelled_upload_returns_only_once_the_array_is_left_alone(any_ctx):
    finished = []
    with Gate(lambda: finished.append(None)) as gate:
        async with other_tasks() as tasks:
            with anyio.CancelScope() as scope:
                tasks.start_soon(once, gate.entered.is_set, scope.cancel, gate.open)
                await any_ctx.upload(Lazy([1], gate))
            assert (finished, any_ctx.refcount) == ([None], 0)


async def test_a_small_file_mapping_is_not_read_on_the_loop(cpu_ctx, tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.arange(3))
    threads, copyto = [], np.copyto
    monkeypatch.setattr(
        np, "copyto", lambda *args: threads.append(threading.current_thread()) or copyto(*args)
    )
    tensor = await cpu_ctx.upload(np.load(tmp_path / "a.npy", mmap_mode="r")[1:])
    assert [thread.name for thread in threads] == ["aclasync worker"]
    assert await values(tensor) == [1, 2]


async def test_a_pyopencl_array_is_refused_at_once(ctx):
    theirs, tensor = pyopencl.array.empty(ctx.cl_queue, 1, np.int32), await ints(ctx, 1)
    for call in (ctx.upload, tensor.write):
        for given in (theirs, [theirs]):
            with refused(ctx, InvalidArgumentError, r"pyopencl array.*get\(\)"):
                await call(given)
