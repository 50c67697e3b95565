"""Tensors that get their memory later: ``allocate`` and ``import_memory``."""

import gc
import weakref

import numpy as np
import pyopencl as cl
import pytest

from aclasync import (
    Context,
    InvalidArgumentError,
    InvalidObjectStateError,
    OutOfMemoryError,
    Target,
    UnsupportedConfigError,
)

from ...helpers import knobs
from ...helpers.checks import assert_holds, assert_same, refused
from ...helpers.contexts import one_context
from ...helpers.data import MIB, ramp
from ...helpers.device import DEVICE, IS_CPU_DEVICE, TARGETS
from ...helpers.host_tasks import held
from ...helpers.patches import force_staging
from ...helpers.waiting import until

anyio_backend, root, scope = one_context(*TARGETS)

SOURCE = """
__kernel void add(__global float4 *to, __global float4 *from)
{ size_t i = get_global_id(0); to[i] += from[i]; }
"""
ALIGNMENT = DEVICE.mem_base_addr_align // 8
FLAGS = cl.mem_flags

shares_memory = pytest.mark.skipif(not IS_CPU_DEVICE, reason="the device has its own memory")


@pytest.fixture(params=[pytest.param(Target.OPENCL, marks=shares_memory), Target.CPU])
async def sharing(request):
    async with Context(request.param) as context:
        yield context


async def imported(scope, memory, shape=None, dtype=np.float32, name=None):
    tensor = await scope.empty(shape or memory.shape, dtype, allocate=False, name=name)
    await tensor.import_memory(memory)
    return tensor


def skewed(values, skew):
    """Return a copy of ``values`` that starts ``skew`` bytes past a page boundary."""
    raw = np.empty(values.nbytes + 8192, np.uint8)
    start = -raw.ctypes.data % 4096 + skew
    array = raw[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def buffer_of(ctx, values, flags=FLAGS.READ_WRITE):
    return cl.Buffer(ctx.cl_context, flags | FLAGS.COPY_HOST_PTR, hostbuf=values)


async def test_a_tensor_is_unusable_until_it_has_memory(root, scope):
    other = await scope.zeros(4, np.int32)
    before = root.statistics().bytes_in_use
    tensor = await scope.empty(4, np.int32, allocate=False)
    early_view = tensor[2:]
    assert root.statistics().bytes_in_use == before
    for use in (
        tensor.read,
        early_view.read,
        tensor.map,
        lambda: tensor.write(ramp(4)),
        lambda: scope.fill(tensor, 0),
        lambda: scope.copyto(other, tensor),
        lambda: scope.copyto(tensor, other),
        lambda: scope.run_host(print, reads=[tensor]),
    ):
        with refused(root, InvalidObjectStateError, r"no memory.*allocate\(\)"):
            await use()
    await tensor.allocate()
    assert root.statistics().bytes_in_use == before + 16
    await tensor.write(ramp(4))
    await assert_holds(early_view, ramp(4)[2:])


async def test_the_devices_entry_points_need_memory_too(ctx):
    program = await ctx.build(SOURCE)
    tensor = await ctx.empty(4, np.float32, allocate=False)
    for use in (
        tensor.borrow,
        lambda: tensor.cl_mem,
        lambda: ctx.launch(program.add, tensor, tensor, global_size=1),
    ):
        with refused(ctx, InvalidObjectStateError, "no memory"):
            use()


@pytest.mark.parametrize("size", [0, 4])
async def test_memory_is_given_once(root, scope, size):
    late = await scope.empty(size, np.int32, allocate=False)
    await late.allocate()
    for tensor in (late, await scope.empty(size, np.int32)):
        with refused(root, InvalidObjectStateError, "has memory already"):
            await tensor.allocate()
        with refused(root, InvalidObjectStateError, "has memory already"):
            await tensor.import_memory(ramp(size))


async def test_allocate_can_be_tried_again_when_there_is_room(any_options):
    async with Context(**any_options, memory_limit=1000) as ctx:
        first, second = await ctx.empty(600, "u1"), await ctx.empty(600, "u1", allocate=False)
        with refused(ctx, OutOfMemoryError):
            await second.allocate()
        await first.aclose()
        await second.allocate()
        assert ctx.statistics().bytes_in_use == 600


@pytest.mark.parametrize("skew", [0, 4, 16])
async def test_an_imported_array_is_shared_and_never_copied(sharing, skew):
    array = skewed(ramp((4, 64), np.float32), skew)
    tensor = await imported(sharing, array)
    assert sharing.statistics().bytes_in_use == 0
    async with tensor.map("r") as view:
        assert view.ctypes.data == array.ctypes.data
    sharing.fill(tensor[0], 7)
    await sharing.copyto(tensor[1], tensor[3])
    assert_same(array[:2], np.float32([[7] * 64, range(192, 256)]))
    array[2] = -1
    await assert_holds(tensor, array)


@shares_memory
@pytest.mark.parametrize("skew", [0, 4, 16])
async def test_kernels_work_on_an_imported_array_at_any_address(ctx, skew):
    program = await ctx.build(SOURCE)
    array = skewed(ramp((2, 256), np.float32), skew)
    tensor = await imported(ctx, array)
    ctx.launch(program.add, tensor, tensor, global_size=128)
    await ctx.launch(program.add, tensor[1], tensor[0], global_size=64)
    assert_same(array, 2 * ramp((2, 256), np.float32).cumsum(0))


async def test_an_imported_array_lives_as_long_as_its_tensor_and_is_never_pooled(sharing):
    kept, dropped = ramp(100, np.float32).copy(), ramp(100, np.float32).copy()
    first, second = await imported(sharing, kept), await imported(sharing, dropped)
    is_alive = weakref.ref(dropped)
    del dropped
    gc.collect()
    assert is_alive() is not None
    await assert_holds(second, kept)
    await first.aclose()
    await (await sharing.zeros(100, np.float32)).read()
    assert_same(kept, ramp(100, np.float32))


async def test_a_loop_that_drops_its_imports_does_not_pile_them_up(sharing):
    before = sharing.refcount
    for _ in range(30):
        await sharing.fill(await imported(sharing, np.zeros(100, np.float32)), 1)
    assert sharing.refcount <= before + 2


async def test_a_dropped_import_is_still_written_and_keeps_its_claim_until_then(sharing):
    array = np.zeros(100, np.float32)
    tensor = await imported(sharing, array)
    with held(sharing, tensor):
        sharing.fill(tensor, 3)
        del tensor
        with pytest.raises(InvalidArgumentError, match="overlaps"):
            await imported(sharing, array)
    await sharing.finish()
    assert_same(array, np.full(100, 3, np.float32))
    await assert_holds(await imported(sharing, array), array)


async def test_the_arrays_of_closed_imports_count_towards_what_may_wait_for_release(
    sharing, monkeypatch
):
    knobs.set_idle_pool_age(monkeypatch, 1e6)
    knobs.set_most_bytes_that_wait_for_release(monkeypatch, 1000)
    arrays = []
    for _ in range(10):
        async with sharing.open_scope() as scope:
            arrays.append(weakref.ref(array := np.zeros(100, np.float32)))
            await imported(scope, array)
    await until(lambda: sum(array() is not None for array in arrays) <= 3)


async def test_a_read_only_array_is_imported_for_reading(sharing, tmp_path):
    ramp(64, np.float32).tofile(tmp_path / "table")
    table = np.memmap(tmp_path / "table", np.float32, "r")  # a write would crash the process
    tensor, out = await imported(sharing, table), await sharing.zeros(64, np.float32)
    writes = [tensor.map, lambda: tensor.write(table), lambda: sharing.fill(tensor[1:], 0)]
    if sharing.target is Target.OPENCL:
        add = (await sharing.build(SOURCE)).add
        writes += [tensor.borrow, lambda: sharing.launch(add, out, tensor, global_size=1)]
        sharing.launch(add, out, tensor.readonly(), global_size=16)
    else:
        sharing.copyto(out, tensor)
    for write in writes:
        with pytest.raises(InvalidArgumentError, match="read-only"):
            await write()
    await assert_holds(out, table)


async def test_a_transfer_between_an_import_and_its_own_array(sharing):
    array = ramp(3 * MIB, np.float32)
    tensor = await imported(sharing, array)
    await tensor.write(array[::-1])
    assert_same(array, ramp(3 * MIB, np.float32)[::-1])


async def test_an_array_that_cannot_be_shared_is_refused(sharing):
    tensor = await sharing.empty((4, 4), np.float32, allocate=False)
    for array, match in [
        (np.zeros((4, 4), np.float32).T, "C-contiguous"),
        (skewed(ramp((4, 4), np.float32), 1), "aligned"),
        (np.zeros((4, 4), ">f4"), ">f4"),
        (np.zeros((4, 4), np.int32), "int32"),
        (np.zeros((4, 5), np.float32), r"\(4, 5\)"),
        (np.ma.zeros((4, 4), np.float32), "mask"),
    ]:
        with refused(sharing, InvalidArgumentError, match):
            await tensor.import_memory(array)
    await tensor.import_memory(ramp(16, np.float32))
    await assert_holds(tensor, ramp((4, 4), np.float32))


async def test_overlapping_imports_are_refused_until_the_first_closes(sharing):
    array = ramp(40, np.float32)
    middle = await imported(sharing, array[10:20], name="middle")
    for part in (array, array[10:20], array[9:11], array[19:21], array[12:13]):
        with pytest.raises(InvalidArgumentError, match=r"overlaps.*middle"):
            await imported(sharing, part)
    for part in (array[:10], array[20:], array[15:15]):
        await assert_holds(await imported(sharing, part), part)
    await middle.aclose()
    await assert_holds(await imported(sharing, array[12:13]), array[12:13])


async def test_a_device_with_its_own_memory_cannot_import_an_array(monkeypatch):
    force_staging(monkeypatch)
    async with Context() as ctx:
        tensor = await ctx.empty(4, np.float32, allocate=False)
        with refused(ctx, UnsupportedConfigError, r"upload\(\)"):
            await tensor.import_memory(ramp(4, np.float32))


@pytest.mark.parametrize("origin", [None, 0, ALIGNMENT], ids=["buffer", "start", "sub-buffer"])
async def test_an_imported_buffer_is_shared_and_stays_the_users(device_options, origin):
    expected = ramp(4 * ALIGNMENT, np.float32)
    async with Context(**device_options) as ctx:
        program, queue = await ctx.build(SOURCE), cl.CommandQueue(ctx.cl_context)
        whole = buffer_of(ctx, expected)
        given = whole if origin is None else whole.get_sub_region(origin, 12 * ALIGNMENT)
        tensor = await imported(ctx, given, (3, ALIGNMENT))
        model = expected[(origin or 0) // 4 :][: tensor.size].reshape(tensor.shape)
        ctx.launch(program.add, tensor[1], tensor[2], global_size=ALIGNMENT // 4)
        model[1] += model[2]
        ctx.launch(program.add, tensor[0, 1:5], tensor[1, :4], global_size=1)
        model[0, 1:5] += model[1, :4]
        ctx.fill(tensor[2, 3:], -1)
        model[2, 3:] = -1
        async with tensor.region[:, 7:9].map() as view:
            view[...] = model[:, 7:9] = -2
        await assert_holds(tensor, model)
    actual = np.empty_like(expected)
    cl.enqueue_copy(queue, actual, whole)
    assert_same(actual, expected)


@pytest.mark.parametrize("start", [0, ALIGNMENT])
async def test_regions_of_an_imported_sub_buffer_are_copied(ctx, start):
    parent = buffer_of(ctx, np.zeros(ALIGNMENT, np.float32))
    tensor = await imported(ctx, parent[start : start + 64], (4, 4))
    await tensor.write(values := ramp((4, 4), np.float32))
    half = await ctx.empty((4, 2), np.float32)
    ctx.copyto(half, tensor.region[:, :2])
    ctx.copyto(tensor.region[:, 2:], half)
    await assert_holds(tensor, np.tile(values[:, :2], 2))


async def test_an_imported_buffer_survives_the_users_release(ctx):
    buffer = buffer_of(ctx, ramp(64, np.float32))
    tensor = await imported(ctx, buffer, 64)
    buffer.release()
    await assert_holds(tensor, ramp(64, np.float32))
    assert tensor.cl_mem.size == 256


async def test_buffers_that_overlap_or_do_not_suit_are_refused(ctx):
    size = ALIGNMENT // 4
    values = ramp(3 * size, np.float32)
    whole = buffer_of(ctx, values)
    _kept = await imported(ctx, whole.get_sub_region(ALIGNMENT, ALIGNMENT), size, name="middle")
    tensor = await ctx.empty(2 * size, np.float32, allocate=False)
    for buffer, error, match in [
        (whole, InvalidArgumentError, "overlaps.*middle"),
        (whole.get_sub_region(ALIGNMENT, 2 * ALIGNMENT), InvalidArgumentError, "overlaps"),
        (buffer_of(ctx, values[:3]), InvalidArgumentError, f"{tensor.nbytes} bytes.*12 bytes"),
        (buffer_of(ctx, values, FLAGS.WRITE_ONLY), UnsupportedConfigError, "WRITE_ONLY"),
        (buffer_of(ctx, values, FLAGS.HOST_NO_ACCESS), UnsupportedConfigError, "HOST_"),
    ]:
        with refused(ctx, error, match):
            await tensor.import_memory(buffer)
    last = await imported(ctx, whole.get_sub_region(2 * ALIGNMENT, ALIGNMENT), size)
    await assert_holds(last, values[2 * size :])
    await tensor.import_memory(buffer_of(ctx, values, FLAGS.READ_ONLY))
    await assert_holds(tensor, values[: 2 * size])
    with pytest.raises(InvalidArgumentError, match="read-only"):
        ctx.fill(tensor, 0)


async def test_another_tensors_buffer_cannot_be_imported(device_ctx):
    owner = await device_ctx.zeros(64, np.float32)
    with pytest.raises(InvalidArgumentError, match="view"):
        await imported(device_ctx, owner.cl_mem, 64)


@shares_memory
async def test_a_buffer_over_an_imported_array_overlaps_it(ctx):
    array = skewed(ramp(64, np.float32), 0)
    _kept = await imported(ctx, array)
    buffer = cl.Buffer(ctx.cl_context, FLAGS.USE_HOST_PTR, hostbuf=array)
    with pytest.raises(InvalidArgumentError, match="overlaps"):
        await imported(ctx, buffer, 64)
