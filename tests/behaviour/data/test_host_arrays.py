"""Every call that takes a host array goes by the same rule."""

import array
import collections
import ctypes
import sys
import types

import numpy as np
import pytest

from aclasync import InvalidArgumentError

from ...helpers.arrays import Copying, Frames, Table, Torchlike
from ...helpers.checks import assert_holds, assert_same, refused
from ...helpers.data import LARGE
from ...helpers.programs import SOURCE
from ...helpers.streams import collect

BYTES = np.array([[1, 2, 3], [4, 5, 6]], np.uint8)
MASKED = np.ma.masked_equal(BYTES, 5)


def pillow(values):
    return pytest.importorskip("PIL.Image").fromarray(values)


def dask(values):
    return pytest.importorskip("dask.array").from_array(values, chunks=1, asarray=False)


WRITABLE = {
    "DLPack": lambda values: Torchlike(values.copy()),
    "bytearray": lambda values: bytearray(values.tobytes()),
    "memoryview": lambda values: memoryview(values.copy()),
    "array.array": lambda values: array.array("B", values.flat),
    "ctypes": lambda values: (ctypes.c_uint8 * values.size)(*values.flat),
    "subclass": lambda values: values.copy().view(np.recarray),
}
READ_ONLY = {"bytes": np.ndarray.tobytes}
CONVERTED = {
    "table": Table,
    "Pillow": pillow,
    "Dask": dask,
    "DLPack that copies": Copying,
    "DLPack on a GPU": lambda values: Copying(values, device=2),
    "deque": collections.deque,
    "sequence": Frames,
}
ALL = WRITABLE | READ_ONLY | CONVERTED


def as_numpy(value):
    return np.frombuffer(value, np.uint8) if type(value) is bytes else np.asarray(value)


async def echo(scope, frame):
    return await (await scope.upload(frame)).read()


@pytest.mark.parametrize("make", ALL.values(), ids=ALL)
async def test_every_kind_is_uploaded_written_and_recorded(cpu_ctx, make):
    given, other = make(BYTES), make(BYTES + 1)
    wanted = as_numpy(given)
    await assert_holds(tensor := await cpu_ctx.upload(given), wanted)
    await tensor.write(other)
    await assert_holds(tensor, wanted + 1)
    await assert_holds(await cpu_ctx.upload([given, other]), [wanted, wanted + 1])
    for example in (given, wanted):
        recording = await cpu_ctx.record(echo, example)
        assert_same(await recording(other), wanted + 1)
        async with cpu_ctx.stream(recording, [given, other, wanted]) as results:
            assert_same(np.array(await collect(results)), [wanted, wanted + 1, wanted])
        with refused(cpu_ctx, InvalidArgumentError, "argument 0 was recorded as an array of shape"):
            await recording(make(BYTES[:1]))


@pytest.mark.parametrize("make", WRITABLE.values(), ids=WRITABLE)
async def test_what_shows_its_memory_is_read_into_pinned_and_imported(cpu_ctx, make):
    async def read_into(scope, out):
        return await tensor.read(out)

    given = make(0 * BYTES)
    wanted = BYTES.reshape(as_numpy(given).shape)
    tensor = await cpu_ctx.upload(wanted)
    assert await tensor.read(given) is given
    assert_same(as_numpy(given), wanted)
    recording, other = await cpu_ctx.record(read_into, given), make(0 * BYTES)
    assert await recording(other) is other
    assert_same(as_numpy(other), wanted)
    assert "6 bytes" in repr(await cpu_ctx.pin(given))
    imported = await cpu_ctx.empty(wanted.shape, np.uint8, allocate=False)
    await imported.import_memory(given)
    await cpu_ctx.fill(imported, 9)
    assert (as_numpy(given) == 9).all()


@pytest.mark.parametrize("make", (CONVERTED | READ_ONLY).values(), ids=CONVERTED | READ_ONLY)
async def test_a_result_never_goes_to_a_copy(cpu_ctx, make):
    given = make(BYTES)
    plain = as_numpy(given).copy()
    tensor, vacant = await cpu_ctx.upload(plain), await cpu_ctx.empty(6, "u1", allocate=False)
    calls = [tensor.read, await cpu_ctx.record(lambda scope, out: tensor.read(out), plain)]
    for call in calls + [cpu_ctx.pin, vacant.import_memory] * (type(given) is not bytes):
        with refused(cpu_ctx, InvalidArgumentError, f"(in place|writable).*{type(given).__name__}"):
            await call(given)


MASKS = {
    "an array": lambda: MASKED,
    "rows in a list": lambda: list(MASKED),
    "the last row": lambda: (BYTES[0], MASKED[1]),
    "an element": lambda: [[1, 2, 3], list(MASKED[1])],
    "rows in a deque": lambda: collections.deque(MASKED),
    "rows in a sequence": lambda: Frames(MASKED),
    "Dask": lambda: dask(MASKED),
    "Dask rows in a list": lambda: list(dask(MASKED)),
    "Dask that does not know": lambda: dask(BYTES).map_blocks(np.ma.masked_equal, 5, meta=BYTES),
    "a lazy array": lambda: Table(MASKED),
}


@pytest.mark.parametrize("make", MASKS.values(), ids=MASKS)
async def test_a_mask_is_never_dropped(cpu_ctx, make):
    tensor, given = await cpu_ctx.upload(2 * BYTES), make()
    calls = [cpu_ctx.upload, tensor.write, lambda given: cpu_ctx.record(lambda s: echo(s, given))]
    if not isinstance(given, (list, tuple)):
        calls.append(await cpu_ctx.record(echo, BYTES))
    for call in calls:
        with refused(cpu_ctx, InvalidArgumentError, "masked array would lose"):
            await call(given)
    await assert_holds(tensor, 2 * BYTES)


async def test_nor_is_the_mask_of_another_librarys_array(cpu_ctx):
    class Masked(np.ndarray):
        mask = filled = None

    with pytest.raises(InvalidArgumentError, match="no mask"):
        await cpu_ctx.upload(Masked(4))


@pytest.mark.parametrize("numbers", [[0x9E3779B97F4A7C15, 1], [[0], [2**64 - 1]]])
async def test_a_list_of_large_and_small_ints_is_not_rounded(cpu_ctx, numbers):
    tensor = await cpu_ctx.upload(numbers, np.uint64)
    assert (await tensor.read()).tolist() == numbers
    await tensor.write(numbers[::-1])
    assert (await tensor.read()).tolist() == numbers[::-1]


async def test_a_pyopencl_module_that_is_half_imported_does_no_harm(cpu_ctx, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl.array", types.ModuleType("pyopencl.array"))
    assert (await (await cpu_ctx.upload([1, 2])).read()).tolist() == [1, 2]


async def test_a_masked_element_is_no_number(cpu_ctx):
    tensor = await cpu_ctx.upload(BYTES)
    for value in (MASKED[1, 1], MASKED[1]):
        with refused(cpu_ctx, InvalidArgumentError, "masked array would lose"):
            cpu_ctx.fill(tensor, value)


@pytest.mark.parametrize(
    "given",
    [
        Torchlike(BYTES, problem=RuntimeError("use detach()")),
        Torchlike(BYTES, problem=TypeError("use cpu()"), device=2),
        Torchlike(BYTES, problem=TypeError("use cpu()"), device=None),
    ],
)
async def test_a_librarys_refusal_keeps_its_advice(cpu_ctx, given):
    tensor = await cpu_ctx.upload(BYTES)
    calls = [cpu_ctx.upload, tensor.write, lambda given: cpu_ctx.record(echo, given)]
    for call in [*calls, await cpu_ctx.record(echo, BYTES)]:
        with refused(cpu_ctx, InvalidArgumentError, r"tests\.Torchlike is not an array: use "):
            await call(given)
    with refused(cpu_ctx, InvalidArgumentError, "not an array: use "):
        await cpu_ctx.upload([given])


@pytest.mark.parametrize("strides", [(0, 4), (4, 0), (4, 4), (8, 4)])
async def test_a_read_refuses_an_out_whose_elements_overlap(cpu_ctx, strides):
    """These are what torch's expand and unfold give, and it leaves them writable."""
    tensor, memory = await cpu_ctx.upload(np.ones((2, 3), np.int32)), np.zeros(6, np.int32)
    out = np.lib.stride_tricks.as_strided(memory, tensor.shape, strides)
    for given in (out, Torchlike(out)):
        with refused(cpu_ctx, InvalidArgumentError, r"overlap.*shape is \(2, 3\)"):
            await tensor.read(out=given)
    assert not memory.any()


async def test_a_read_names_the_device_of_an_out_that_is_not_on_the_host(cpu_ctx):
    tensor = await cpu_ctx.upload(BYTES)
    with refused(cpu_ctx, InvalidArgumentError, r"not tests\.Torchlike on device 2"):
        await tensor.read(out=Torchlike(BYTES, device=2))


async def test_a_list_that_holds_itself_is_refused(cpu_ctx):
    circle = []
    circle += [circle, circle]
    with refused(cpu_ctx, InvalidArgumentError, "32 axes"):
        await cpu_ctx.upload(circle)


async def test_a_host_array_in_a_tensors_place_is_told_to_be_uploaded(ctx):
    program, tensor = await ctx.build(SOURCE), await ctx.upload(BYTES)
    for given in [BYTES, *[make(BYTES) for make in ALL.values()]]:
        hint = rf"not \S*{type(given).__name__}; upload\(\) it first"
        with refused(ctx, InvalidArgumentError, hint):
            ctx.launch(program.affine, given, 1, 1, global_size=1)
        with refused(ctx, InvalidArgumentError, hint):
            ctx.copyto(tensor, given)
    with refused(ctx, InvalidArgumentError, r"await read\(\) first"):
        len(tensor[0][0])  # This is where torch ends when it is given a tensor.


@pytest.mark.parametrize("kind", [Torchlike, Table])
async def test_a_recorded_stream_takes_each_refill_of_another_librarys_array(any_ctx, kind):
    buffer = kind(np.zeros(LARGE, np.int32))

    def refill():
        for number in range(6):
            buffer.array[...] = number
            yield buffer

    async with any_ctx.stream(await any_ctx.record(echo, buffer), refill()) as results:
        assert [(r[0], r[-1]) async for r in results] == [(n, n) for n in range(6)]
