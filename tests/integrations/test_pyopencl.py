"""Working with pyopencl's own objects, and with libraries that are built on them."""

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import aclasync
from aclasync import Context, InvalidObjectStateError, UnsupportedConfigError

from ..helpers.checks import assert_holds, assert_same, check_call_order, refused
from ..helpers.contexts import trio_only
from ..helpers.data import MIB, noise, ramp
from ..helpers.device import DEVICE, needs_images
from ..helpers.host_tasks import Gate

# pyopencl's own builds warn of any compiler output.
pytestmark = pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")
anyio_backend = trio_only

OUT_OF_ORDER = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE


def fetch(queue, buffer, dtype=np.int32):
    array = np.empty(buffer.size // np.dtype(dtype).itemsize, dtype)
    cl.enqueue_copy(queue, array, buffer)
    return array


async def test_the_cl_objects_are_the_real_ones(device_ctx):
    ctx = device_ctx
    tensor = await ctx.upload(ramp((3, 1024)))
    await (event := ctx.fill(tensor[0], -1))
    assert ctx.cl_queue.context == tensor.cl_mem.context == ctx.cl_context
    assert ctx.cl_queue.device == ctx.cl_device == DEVICE
    assert event.cl_event.command_queue == ctx.cl_queue
    assert event.cl_event.command_type in (cl.command_type.FILL_BUFFER, cl.command_type.MARKER)
    await (event := ctx.fill(tensor[0], -1))  # Once users have the queue, it is never a marker.
    assert event.cl_event.command_queue == ctx.cl_queue
    assert event.cl_event.command_type == cl.command_type.FILL_BUFFER
    assert_same(fetch(ctx.cl_queue, tensor[2].cl_mem), ramp((3, 1024))[2])
    assert_same(fetch(ctx.cl_queue, tensor[0].cl_mem), np.full(1024, -1, np.int32))

    await aclasync.wait(
        cl.enqueue_copy(ctx.cl_queue, tensor.cl_mem, -ramp(3072), is_blocking=False)
    )
    await assert_holds(tensor, -ramp((3, 1024)))
    assert tensor[:0].cl_mem is None
    with pytest.raises(UnsupportedConfigError, match=r"byte 4.*borrow\(\)"):
        _ = tensor[0, 1:].cl_mem


async def test_a_held_command_has_no_cl_event_and_an_old_one_still_has(ctx):
    tensor = await ctx.zeros(4, np.int32)
    with Gate() as gate:
        ctx.run_host(gate, writes=[tensor])
        event = ctx.fill(tensor, 1)
        assert event.cl_event is None
    for _ in range(1000):
        await ctx.fill(tensor, 2)
    assert event.cl_event.command_execution_status == cl.command_execution_status.COMPLETE


async def test_wait_for_takes_pyopencl_events(ctx):
    tensor, other = await ctx.zeros((), np.int32), await ctx.zeros((), np.int32)
    signal = cl.UserEvent(ctx.cl_context)
    try:
        event = ctx.fill(tensor, 1, wait_for=[signal])
        await ctx.fill(other, 1)
        assert not event.done
    finally:
        signal.set_status(cl.command_execution_status.COMPLETE)
    assert await tensor.read() == 1


async def test_cl_objects_that_a_user_keeps_outlive_the_context(device_options):
    async with Context(**device_options) as ctx:
        tensor = await ctx.upload(ramp((2, MIB)))
        queue, whole, row = ctx.cl_queue, tensor.cl_mem, tensor[1].cl_mem
    assert_same(fetch(queue, whole), ramp(2 * MIB))
    with pytest.raises(InvalidObjectStateError, match="closed"):
        _ = tensor.cl_mem
    del whole, tensor, ctx
    assert_same(fetch(queue, row), ramp((2, MIB))[1])


async def test_set_cl_context_moves_queues_and_pools_to_the_users_context(device_options):
    theirs = cl.Context([DEVICE])
    their_queue = cl.CommandQueue(theirs)
    their_array = cl.array.to_device(their_queue, ramp(8))
    async with Context(**device_options) as ctx, ctx.open_scope() as child:
        async with ctx.open_scope() as earlier:  # which leaves memory and queues in the pools
            await check_call_order(earlier, [ctx, child, await earlier.queue()], steps=10)
            await (await earlier.upload(ramp(MIB))).read()
        pinned = await ctx.empty_pinned(MIB, np.int32)
        await ctx.set_cl_context(theirs)

        pinned[...] = ramp(MIB)
        tensor, queue = await child.upload(pinned), await ctx.queue()
        things = (tensor.cl_mem, ctx.cl_queue, child.cl_queue, queue.cl_queue)
        assert {ctx.cl_context, *[thing.context for thing in things]} == {theirs}
        await assert_holds(tensor, ramp(MIB))
        await check_call_order(child, [ctx, child, queue], steps=10)
        shared = await ctx.empty(8, np.int32, allocate=False)
        await shared.import_memory(their_array.data)
        ctx.fill(shared[4:], -1)
    assert fetch(cl.CommandQueue(theirs), their_array.data).tolist() == [0, 1, 2, 3, -1, -1, -1, -1]


@pytest.mark.parametrize(
    "make",
    [
        lambda scope: scope.empty(4, np.int32, allocate=False),
        lambda scope: scope.queue(),
        pytest.param(lambda scope: scope.sampler(), marks=needs_images),
    ],
    ids=["tensor", "queue", "sampler"],
)
async def test_set_cl_context_needs_refcount_zero(ctx, make):
    ours = ctx.cl_context
    async with ctx.open_scope() as child:
        await make(child)
        with refused(ctx, UnsupportedConfigError, "refcount is 1"):
            await ctx.set_cl_context(ours)
    await ctx.set_cl_context(ours)
    assert (await ctx.zeros(4, np.int32)).cl_mem.context == ours


@pytest.mark.parametrize("properties", [0, OUT_OF_ORDER], ids=["in order", "out of order"])
async def test_set_cl_queue_keeps_order_and_leaves_the_queue_usable(properties):
    if properties & ~DEVICE.queue_properties:
        pytest.skip("the device has no out-of-order queues")
    async with Context() as ctx:
        theirs = cl.CommandQueue(ctx.cl_context, properties=properties)
        tensor, queue = await ctx.zeros(MIB, np.int32), await ctx.queue()
        async with ctx.open_scope() as child:
            for user in (child, queue):
                earlier = user.fill(tensor, 1)
                await user.set_cl_queue(theirs)
                assert earlier.done
                await (later := user.fill(tensor, 2))
                assert user.cl_queue == later.cl_event.command_queue == theirs
            await check_call_order(ctx, [ctx, child, queue], steps=40)
        async with ctx.open_scope() as child:
            assert child.cl_queue != theirs, "the pool must not lend out the user's queue"
    assert_same(cl.array.to_device(theirs, ramp(4)).get(), ramp(4))


# pyopencl 2025.1 gives one name to several pieces of code that it generates, and pytools warns.
@pytest.mark.filterwarnings("ignore:Overwriting existing generated code")
@pytest.mark.parametrize("row", [0, 1], ids=["aligned", "misaligned"])
async def test_borrow_with_pyopencls_own_algorithms(device_ctx, row):
    expected = noise((2, 301), np.int32)
    tensor = await device_ctx.zeros(expected.shape, np.int32)
    device_ctx.copyto(tensor, await device_ctx.upload(expected))
    async with tensor[row].borrow("r") as array:
        assert (array.shape, array.dtype, tensor.refcount) == ((301,), np.int32, 1)
        assert cl.array.sum(array).get() == expected[row].sum()
    async with tensor[row].borrow() as array:
        array *= 2
    expected[row] *= 2
    await assert_holds(tensor, expected)
    assert array.base_data is None


async def test_a_borrow_is_ordered_like_any_command(device_ctx):
    ctx = device_ctx
    tensor, copy = await ctx.zeros(64, np.int32), await ctx.empty(64, np.int32)
    other_queue = cl.CommandQueue(ctx.cl_context)
    async with tensor.borrow() as array:
        held = ctx.copyto(copy, tensor)
        await ctx.fill(await ctx.empty(1, np.int32), 0)
        assert not held.done
        array.add_event(cl.enqueue_fill_buffer(other_queue, array.data, np.int32(7), 0, 256))
    await assert_holds(copy, np.full(64, 7, np.int32))
    async with tensor.borrow("r"):
        await ctx.copyto(copy, tensor)


@pytest.mark.parametrize("shape", [(), (0, 3)])
async def test_borrow_with_no_axes_or_no_elements(ctx, shape):
    async with (await ctx.upload(np.full(shape, 3, np.int32))).borrow() as array:
        assert_same(array.get(), np.full(shape, 3, np.int32))


async def test_borrow_with_silx(ctx):
    convolution = pytest.importorskip("silx.opencl.convolution")
    ndimage = pytest.importorskip("scipy.ndimage")
    signal, weights = noise(500), np.float32([1, 2, 4])
    source, target = await ctx.upload(signal), await ctx.empty(signal.shape, np.float32)
    extras = {"allocate_input_array": False, "allocate_output_array": False}
    convolve = convolution.Convolution(
        signal.shape,
        weights,
        ctx=ctx.cl_context,
        extra_options=extras | {"dont_use_textures": True},
    )
    await ctx.set_cl_queue(convolve.queue)  # silx works on its own queue, and returns no events
    async with source.borrow("r") as given, target.borrow("w") as result:
        convolve(given, output=result)
    await assert_holds(target, ndimage.convolve1d(signal, weights))


@pytest.mark.parametrize("row", [0, 1], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("kept", ["buffer", "slice"])
async def test_what_a_library_keeps_of_a_borrow_reaches_no_other_tensor(device_ctx, kept, row):
    async with device_ctx.open_scope() as scope:
        tensor = await scope.zeros((2, 3), np.int32)
        async with tensor[row].borrow() as array:
            queue, thing = array.queue, array.data if kept == "buffer" else array[:2]
    others = [await device_ctx.upload(ramp(size)) for size in (6, 3)]
    buffer = thing if kept == "buffer" else thing.base_data
    cl.enqueue_fill_buffer(queue, buffer, np.int32(-1), 0, 8).wait()
    for other in others:
        await assert_holds(other, ramp(other.size))


async def test_work_that_outlasts_a_kept_buffer_reaches_no_other_tensor(device_ctx):
    tensor, signal = await device_ctx.zeros(4, np.int32), cl.UserEvent(device_ctx.cl_context)
    async with tensor.borrow() as array:
        buffer = array.data
    # On the borrow's own queue the upload would come after the fill, and so hide what that does.
    queue = cl.CommandQueue(device_ctx.cl_context, device_ctx.cl_device)
    late = cl.enqueue_fill_buffer(queue, buffer, np.int32(-1), 0, 16, wait_for=[signal])
    try:
        del buffer
        await tensor.aclose()
        other = await device_ctx.upload(ramp(4))
        await assert_holds(other, ramp(4))
    finally:
        signal.set_status(cl.command_execution_status.COMPLETE)
    await aclasync.wait(late)
    await assert_holds(other, ramp(4))


@pytest.mark.parametrize("size", [4, MIB])
async def test_a_sub_buffer_of_a_borrow_stays_valid_and_reaches_no_other_tensor(
    device_options, size
):
    async with Context(**device_options, memory_limit=4 * size) as ctx:
        tensor = await ctx.zeros(size, np.int32)
        async with tensor.borrow() as array:
            queue, part = array.queue, array.data.get_sub_region(0, 16)
        await tensor.aclose()
        other = await ctx.upload(ramp(size))  # The limit makes the driver take the first one back.
        cl.enqueue_fill_buffer(queue, part, np.int32(-1), 0, 16).wait()
        await assert_holds(other, ramp(size))
    assert fetch(queue, part).tolist() == [-1] * 4


async def test_a_kept_cl_mem_reaches_no_other_tensor(device_ctx):
    tensor = await device_ctx.zeros(4, np.int32)
    buffer = tensor.cl_mem
    await tensor.aclose()
    other = await device_ctx.upload(ramp(4))
    cl.enqueue_fill_buffer(device_ctx.cl_queue, buffer, np.int32(-1), 0, 16).wait()
    await assert_holds(other, ramp(4))
