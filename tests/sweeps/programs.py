"""Programs that together use every public async call. Each is as short as it can be."""

import contextlib
import functools
import os

import anyio
import numpy as np
import pyopencl as cl

import aclasync

from ..fake import KERNELS
from ..helpers.device import DEVICE
from .lab import LIMIT, SIZE, SOURCE, START, assign

PROGRAMS = {}
SMALL = slice(0, 16)
ASKEW = slice(1, 100)  # off every device's alignment
LONG = 12  # A replay of so many launches goes to the driver in two portions.


def describe(fn, *, kernels=False, bare=False, real=False, spill_limit=0, prepare=None):
    """A ``bare`` program opens its own context. A ``real`` one needs pyopencl's objects.

    ``prepare(lab, ctx)`` runs undisturbed, before x is made.
    """
    fn.spill_limit, fn.prepare = spill_limit, prepare
    fn.kernels, fn.bare, fn.real = kernels, bare, real
    return fn


def program(**needs):
    return lambda fn: PROGRAMS.setdefault(fn.__name__, describe(fn, **needs))


@program(bare=True)
async def context(lab):
    async with lab.context() as ctx:
        ctx.fill(await ctx.upload(START[SMALL]), 1)


@program(bare=True)
async def context_with_no_block(lab):
    ctx = await lab.context().open()
    try:
        ctx.fill(await ctx.upload(START[SMALL]), 1)
    finally:
        await ctx.aclose()


@program(bare=True)
async def lazy_traced_context(lab):
    async with lab.context(mode="fast_start", trace=os.devnull) as ctx:
        ctx.fill(await ctx.upload(START), 1)


@program(bare=True)
async def new_cl_context(lab):
    async with lab.context(mode="fast_start") as ctx:
        await ctx.set_cl_context(None if lab.fake else cl.Context([DEVICE]))
        await ctx.zeros(4, np.uint32)


@program()
async def tensors(lab, scope):
    zeros = await lab.make(scope.zeros(SIZE, np.uint32))
    later = await scope.empty(SIZE, np.uint32, allocate=False)
    await later.allocate()
    scope.copyto(later, lab.x)
    lab.changes(scope.copyto(lab.x, zeros), assign(0), replaces=True)
    await zeros.aclose()
    lab.expect(await later[SMALL].read(), START[SMALL])


@program()
async def uploads(lab, scope):
    with lab.lending(START[SMALL].copy()) as array:
        small = await lab.make(scope.upload(array))
    with lab.lending(START.astype(">f8")[::-1]) as array:
        large = await lab.make(scope.upload(array, np.uint32))
    lab.expect(await small.read(), START[SMALL])
    lab.expect(await large.read(), START[::-1])


@program()
async def writes(lab, scope):
    lab.changes(scope.fill(lab.x, 5), assign(5), replaces=True)
    await lab.write(START[SMALL] + 1, SMALL)
    await lab.write(START + 2)
    await lab.write(START.astype(np.uint64) + 3)


@program()
async def reads(lab, scope):
    lab.changes(scope.fill(lab.x[SMALL], 5), assign(5, SMALL))
    for part, dtype in ((SMALL, np.uint32), (slice(None), np.uint16)):
        with lab.lending(np.empty_like(START[part], dtype)) as out:
            lab.expect(await lab.x[part].read(out), lab.value[part])
    for _ in range(2):  # the second result gets the first one's memory, which is then pinned
        lab.expect(await lab.x.read(), lab.value)


@program()
async def pinned(lab, scope):
    source = await scope.empty_pinned(SIZE, np.uint32)
    source[:] = 7
    await lab.write(source)
    with lab.lending(await scope.empty_pinned(SIZE, np.uint32)) as out:
        lab.expect(await lab.x.read(out), lab.value)


@program()
async def maps(lab, scope):
    with contextlib.ExitStack() as stack:
        async with lab.x.map() as array:
            stack.enter_context(lab.changing(assign(4)))
            array[:] = 4
            lab.changes(scope.fill(lab.x[SMALL], 6), assign(6, SMALL))  # held by the map
            await anyio.lowlevel.checkpoint()
    array = await lab.x[SMALL].map("r")
    lab.expect(array, lab.value[SMALL])
    await lab.x.unmap(array)


@program()
async def borrows(lab, scope):
    for part in (SMALL, ASKEW):
        with contextlib.ExitStack() as stack:
            async with lab.x[part].borrow() as array:
                stack.enter_context(lab.changing(assign(0, part)))
                if lab.fake:
                    array.fill(0)
                else:  # pyopencl's own fill would build a kernel in each context
                    cl.enqueue_fill_buffer(array.queue, array.data, np.uint32(0), 0, array.nbytes)


@program()
async def library_calls(lab, scope):
    def zero(array):
        if lab.fake:
            array.fill(0)
        else:
            cl.enqueue_fill_buffer(array.queue, array.data, np.uint32(0), 0, array.nbytes)

    for part in (SMALL, ASKEW):
        lab.changes(scope.run_cl(zero, writes=[lab.x[part]]), assign(0, part))


@program()
async def builds(lab, scope):
    await lab.make(scope.build(SOURCE))
    lab.kernels = await lab.make(scope.build(f"{SOURCE} // The context has not loaded this."))
    lab.bump(scope, 1)
    await lab.kernels.aclose()


@program(kernels=True)
async def launches(lab, scope):
    queue = await lab.make(scope.queue(out_of_order=True, profiling=True))
    first = lab.bump(scope, 1)
    second = lab.bump(queue, 2, ASKEW, wait_for=[first])
    third = lab.bump(scope, 3, slice(256, None), "big_stack")
    await aclasync.wait(second, third)
    await lab.bump(queue, 4)
    lab.bump(scope, 5)
    await scope.finish()


@program()
async def copies(lab, scope):
    def shift(x):
        x[1:100] = x[:99].copy()

    def corner(x):
        x.reshape(16, 32)[:4, :4] = 8

    lab.changes(scope.copyto(lab.x[1:100], lab.x[:99]), shift)
    lab.changes(scope.fill(lab.x.reshape(16, 32).region[:4, :4], 8), corner)
    lab.expect(await lab.x[:128].read(), lab.value[:128])


@program()
async def host_tasks(lab, scope):
    def double(x):
        x *= 2

    lab.changes(scope.run_host(double, writes=[lab.x]), double)
    await lab.changes(scope.fill(lab.x[SMALL], 1), assign(1, SMALL))
    lab.changes(scope.run_host(double, writes=[lab.x]), double)
    lab.changes(scope.fill(lab.x[ASKEW], 2), assign(2, ASKEW))


@program()
async def images(lab, scope):
    await lab.make(scope.sampler())
    image = await lab.make(scope.image((2, 2), np.uint32, channels=4))
    scope.copyto(image, lab.x[SMALL].reshape(2, 2, 4))
    lab.expect((await image.read()).ravel(), START[SMALL])


@program()
async def image_of_a_tensor(lab, scope):
    image = await lab.make(scope.image(128, np.uint32, channels=4, tensor=lab.x))
    lab.changes(scope.fill(image, 3), assign(3), replaces=True)


@program(bare=True)
async def image_kernel(lab):
    async with lab.context(mode="fast_start") as ctx:
        kernels = await ctx.build(KERNELS["first_row"].source)
        image = await ctx.image((2, 2), np.uint32, channels=4)
        how, y = await ctx.sampler(normalized=False), await ctx.empty(2, np.uint32)
        ctx.launch(kernels.first_row, image, how, y, global_size=2)


@program()
async def tasks_and_reservations(lab, scope):
    results = []

    async def job(value, task_status=anyio.TASK_STATUS_IGNORED):
        async with scope.open_scope(reserve=LIMIT // 2) as child:  # so one at a time
            task_status.started()
            result = await child.empty(16, np.uint32)
            child.fill(result, value)
            results.append(scope.adopt(result))
        lab.expect(await result.read(), [value] * 16)

    await scope.start(job, 1)
    scope.start_soon(job, 2)


@program()
async def memory_pressure(lab, scope):
    first = await scope.zeros(3 * SIZE, np.uint32)
    scope.fill(first, 1)
    scope.start_soon(first.aclose)
    await anyio.lowlevel.checkpoint()
    await scope.zeros(2 * SIZE, np.uint32)  # waits for the close, and then for the release


async def add_small_tensor(lab, ctx):
    lab.small = await ctx.upload(START[SMALL] + 7)
    lab.bystanders.append((lab.small, START[SMALL] + 7))


async def push_out(lab, scope, room, spilled):
    """Take all of the device but ``room`` bytes for a moment."""
    hog = await lab.make(scope.empty(LIMIT - room, np.uint8))
    lab.expect(lab.contexts[0].statistics().bytes_spilled, spilled)
    await hog.aclose()


@program(spill_limit=LIMIT, prepare=add_small_tensor)
async def small_spill(lab, scope):
    await push_out(lab, scope, START.nbytes, lab.small.nbytes)
    copy = await scope.empty(SMALL.stop, np.uint32)
    scope.copyto(copy, lab.small)
    lab.expect(await copy.read(), START[SMALL] + 7)


@program(spill_limit=LIMIT)
async def large_spill(lab, scope):
    await push_out(lab, scope, 0, START.nbytes)
    lab.expect(await lab.x[ASKEW].read(), START[ASKEW])
    copy = await scope.empty(SIZE, np.uint32)
    scope.copyto(copy, lab.x)
    lab.expect(await copy.read(), START)


@program(spill_limit=2 * LIMIT)
async def swap_of_written_tensors(lab, scope):
    hog = await lab.make(scope.zeros(4 * SIZE, np.uint32))
    await lab.write(START[SMALL] + 1, SMALL)  # This goes to the host's copy.
    lab.changes(scope.fill(lab.x[8:32], 5), assign(5, slice(8, 32)))
    lab.expect(await lab.x.read(), lab.value)
    lab.expect(await hog[SMALL].read(), [0] * SMALL.stop)


async def leave_a_roomy_block(lab, ctx):
    await (await ctx.empty(2 * SIZE, np.uint32)).aclose()


@program(prepare=leave_a_roomy_block)
async def shed_slack(lab, scope):
    large = await lab.make(scope.empty(3 * SIZE, np.uint32))  # It fits only once x has no slack.
    scope.copyto(large[:SIZE], lab.x)
    lab.expect(await large[:SIZE].read(), START)


@program()
async def inherited_block(lab, scope):
    old = await scope.empty(3 * SIZE, np.uint32)
    scope.fill(old, 1)
    lab.changes(scope.copyto(lab.x, old[:SIZE]), assign(1), replaces=True)
    old.close_soon()
    heir = await scope.empty(3 * SIZE, np.uint32)  # No other block fits.
    scope.fill(heir, 2)
    lab.expect(await heir[SMALL].read(), [2] * SMALL.stop)


@program()
async def pinned_array(lab, scope):
    ring = np.stack([START + 1, START])
    pinning = await lab.make(scope.pin(ring))
    await lab.write(ring[0])
    with lab.lending(ring[1]) as out:
        lab.expect(await lab.x.read(out), lab.value)
    await pinning.aclose()


@program()
async def streams(lab, scope):
    async def item(child, value):
        tensor = await child.empty(4, np.uint32)
        child.fill(tensor, value)
        return await tensor.read()

    async with scope.stream(item, range(2), depth=2, reserve=16) as results:
        lab.expect([result[0] async for result in results], [0, 1])


def bumps(k, part=slice(None), times=1):
    def change(x):
        for _ in range(times):
            x[part] = 3 * x[part] + k

    return change


async def accumulate(lab, child, frame, k=1):
    """Return ``frame + k``, and count the call in x."""
    tensor = await child.upload(frame)
    child.launch(lab.kernels.add, tensor, tensor, k, global_size=tensor.size)
    child.launch(lab.kernels.bump, lab.x[SMALL], k, global_size=SMALL.stop)
    return await tensor.read()


async def call_twice(lab, scope, frame):
    """The second call binds its driver calls, and so makes copies of the kernels."""
    recording = await lab.make(scope.record(functools.partial(accumulate, lab), frame, 0))
    for k in (1, 2):
        with lab.lending(frame + k) as array, lab.changing(bumps(k, SMALL)):
            lab.expect(await recording(array, k), frame + 2 * k)
    await recording.aclose()


@program(bare=True, real=True)
async def tuning(lab):
    """The copies that it works on have margins, which need more than the usual limit."""
    async with lab.context(mode="fast_start") as ctx:
        bump = (await ctx.build(KERNELS["bump"].source)).bump
        await ctx.tune(bump, await ctx.upload(START[:2]), 1, global_size=2)


@program(kernels=True)
async def recorded_small_calls(lab, scope):
    await call_twice(lab, scope, START[SMALL])


@program(kernels=True)
async def recorded_large_calls(lab, scope):
    await call_twice(lab, scope, START)


@program(bare=True)
async def recorded_call_in_pieces(lab):
    """Its arrays are large at full scale too, so that several threads copy each of them."""

    async def relay(child, frame, out):
        await total.read(out)
        await total.write(frame)

    frame = np.arange((1 << 20) + 16, dtype=np.uint32)
    async with lab.context(mode="fast_start") as ctx:
        total = await ctx.zeros(frame.shape, np.uint32)
        recording = await ctx.record(relay, frame, frame.copy())
        for before in (np.zeros_like(frame), frame):
            with lab.lending(frame.astype(">u4")) as array, lab.lending(frame + 1) as out:
                await recording(array, out)
                lab.expect(out, before)


async def stream_frames(lab, scope, frame, count, depth):
    """The stream ends at the first error, and any item that it has begun may have run by then."""

    def frames():
        for n in range(count):
            changes.enter_context(lab.changing(bumps(1, SMALL)))
            yield frame + n

    recording = await lab.make(scope.record(functools.partial(accumulate, lab), frame))
    with contextlib.ExitStack() as changes:
        async with scope.stream(recording, frames(), depth=depth) as results:
            got = [result async for result in results]
    lab.expect(got, [frame + n + 1 for n in range(count)])


@program(kernels=True)
async def recorded_stream_in_groups(lab, scope):
    await stream_frames(lab, scope, START[SMALL], 5, depth=4)


@program(kernels=True)
async def recorded_stream_of_large_items(lab, scope):
    await stream_frames(lab, scope, START, 3, depth=2)


@program(kernels=True)
async def short_replays(lab, scope):
    async def step(child, y, k):
        temporary = await child.empty(y.shape, y.dtype)
        child.launch(lab.kernels.add, y, temporary, 0, global_size=y.size)
        child.launch(lab.kernels.bump, temporary, k, global_size=y.size)
        child.copyto(y, temporary)

    recording = await lab.make(scope.record(step, lab.x[:99], 0))
    lab.changes(scope.replay(recording, lab.x[ASKEW], 1), bumps(1, ASKEW))
    await lab.changes(scope.replay(recording, lab.x[:99], 2, times=2), bumps(2, slice(99), 2))
    lab.changes(scope.replay(recording, lab.x[:99], 3), bumps(3, slice(99)))


@program(kernels=True)
async def long_replay(lab, scope):
    async def step(child, k):
        child.launch(lab.kernels.bump, lab.x[SMALL], k, global_size=SMALL.stop)

    recording = await lab.make(scope.record(step, 0))
    await lab.changes(scope.replay(recording, 1, times=LONG), bumps(1, SMALL, LONG))


@program(real=True)
async def pyopencl_objects(lab, scope):
    queue = cl.CommandQueue(scope.cl_context, scope.cl_device)
    await scope.set_cl_queue(queue)
    theirs = await scope.empty(SIZE, np.uint32, allocate=False)
    await theirs.import_memory(cl.Buffer(scope.cl_context, cl.mem_flags.READ_WRITE, START.nbytes))
    scope.copyto(theirs, lab.x, wait_for=[cl.enqueue_marker(queue)])
    await aclasync.wait(cl.enqueue_marker(queue))
    lab.expect(await theirs[SMALL].read(), START[SMALL])
