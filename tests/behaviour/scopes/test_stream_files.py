"""Streams over the datasets, chunks and pages of files, as people write them."""

import numpy as np
import pytest

from aclasync import Executor, InvalidObjectStateError

from ...helpers.contexts import one_context

anyio_backend, root, scope = one_context()
COUNT = 20  # This is more than a stream's depth.
STACK = np.arange(COUNT, dtype=np.uint8).repeat(16).reshape(COUNT, 4, 4)


@pytest.fixture
def group(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        for number, frame in enumerate(STACK):
            file[f"{number:02}"] = frame
        yield file


class Indexed:
    """Like a dataset of torch's, it has no ``__iter__``."""

    def __getitem__(self, index):
        return STACK[index]


async def move(scope, frame):
    return await (await scope.upload(frame[1] if isinstance(frame, tuple) else frame)).read()


async def streamed(scope, fn, items, **options):
    async with scope.stream(fn, items, **options) as results:
        return [result async for result in results]


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize("view", ["values", "items"])
async def test_the_views_of_an_h5py_group_are_inputs(scope, group, view, in_thread):
    results = await streamed(scope, move, getattr(group, view)(), in_thread=in_thread)
    np.testing.assert_array_equal(results, STACK)


def test_they_are_inputs_of_an_executor_too(group):
    with Executor("cpu") as executor, executor.stream(move, group.values()) as results:
        np.testing.assert_array_equal(list(results), STACK)
        np.testing.assert_array_equal(list(executor.map(move, group.values(), buffersize=2)), STACK)


async def test_a_dataset_is_refused_inside_a_loop_that_has_h5pys_lock(scope, group):
    tensor = await scope.upload(STACK[0])
    for dataset in group.values():
        for call in (scope.upload, tensor.write, tensor.read):
            with pytest.raises(InvalidObjectStateError, match=r"list\(group.values"):
                await call(dataset)
    np.testing.assert_array_equal([await move(scope, ds) for ds in list(group.values())], STACK)


@pytest.mark.parametrize("has_lock", [False, True])
async def test_a_thread_that_keeps_that_lock_is_logged_once(scope, group, caplog, has_lock):
    datasets = group.values() if has_lock else list(group.values())
    results = await streamed(scope, move, (each[:] for each in datasets), in_thread=True)
    np.testing.assert_array_equal(results, STACK)
    assert caplog.text.count("h5py's lock") == has_lock


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize("kind", ["zarr", "indexed"])
async def test_whatever_python_can_loop_over_is_an_input(scope, kind, in_thread):
    items = pytest.importorskip("zarr").array(STACK) if kind == "zarr" else Indexed()
    np.testing.assert_array_equal(await streamed(scope, move, items, in_thread=in_thread), STACK)


def test_an_async_input_that_can_be_indexed_too_is_read_as_an_async_one():
    class Cursor(Indexed):
        async def __aiter__(self):
            yield STACK[3]

    with Executor("cpu") as executor, executor.stream(move, Cursor()) as results:
        np.testing.assert_array_equal(list(results), STACK[3:4])


async def test_the_pages_of_a_compressed_tiff_are_items(scope, tmp_path):
    async def decode(scope, page):
        return await move(scope, page.asarray())

    tifffile, path = pytest.importorskip("tifffile"), tmp_path / "a.tif"
    tifffile.imwrite(path, STACK, photometric="minisblack", compression="zlib")
    with tifffile.TiffFile(path) as file:
        np.testing.assert_array_equal(await streamed(scope, decode, file.pages), STACK)
