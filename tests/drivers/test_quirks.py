"""What lies below the fake's protocol, on the real driver with other drivers' quirks and codes."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

from aclasync import (
    BuildError,
    Context,
    InvalidArgumentError,
    OutOfMemoryError,
    UnsupportedConfigError,
)
from aclasync._backend.opencl import api, compiler, driver, moves
from aclasync._backend.opencl.enqueues import ClEnqueues
from aclasync._backend.opencl.events import RawEvent
from aclasync._backend.opencl.quirks import quirks_of
from aclasync._core.layout import Box

from ..helpers.checks import assert_holds, refused
from ..helpers.data import MIB, ramp
from ..helpers.device import IS_OCLGRIND, IS_RUSTICL, needs_images
from ..helpers.patches import force_staging
from ..helpers.programs import SOURCE

CODES = cl.status_code


@pytest.fixture
def anyio_backend():
    return "trio"


def add_quirks(monkeypatch, **quirks):
    for module in (driver, compiler):
        monkeypatch.setattr(
            module, "quirks_of", lambda d: dataclasses.replace(quirks_of(d), **quirks)
        )


def watch(monkeypatch, name):
    """Return a list that gets "quick" or "slow" for each call of a driver function."""
    calls = []
    for speed, library in (("quick", api.QUICK), ("slow", api.SLOW)):

        def call(*args, speed=speed, real=library[name]):
            calls.append(speed)
            return real(*args)

        monkeypatch.setitem(library, name, call)
    return calls


@pytest.mark.parametrize(
    ("platform", "kind", "has", "lacks"),
    [
        ("rusticl", "GPU", "misplaces_sub_buffers_for_images", "hides_resets"),
        ("Intel(R) OpenCL HD Graphics", "GPU", "hides_resets", "hides_sub_buffers"),
        ("Intel(R) OpenCL", "CPU", "hides_sub_buffers", "copies_host_buffers"),
        ("AMD Accelerated Parallel Processing", "GPU", "printf_blocks", "copies_host_buffers"),
        ("AMD Accelerated Parallel Processing", "GPU", "cuts_large_grids", "hides_resets"),
        ("Unheard of", "GPU", "cuts_large_grids", "hides_resets"),
        ("Unheard of", "GPU", "copies_host_buffers", "may_count_offsets_in_pixels"),
    ],
)
def test_each_platform_gets_its_quirks(platform, kind, has, lacks):
    device = SimpleNamespace(
        platform=SimpleNamespace(name=platform), type=getattr(cl.device_type, kind)
    )
    assert getattr(quirks_of(device), has)
    assert not getattr(quirks_of(device), lacks)


async def test_the_pool_gives_way_to_a_creation_that_is_out_of_resources(monkeypatch):
    def create_unless_full(*args, real=api.QUICK["CreateBuffer"]):
        if failures:
            args[-1]._obj.value = failures.pop()
            return None
        return real(*args)

    force_staging(monkeypatch)
    failures = []
    async with Context() as ctx:
        monkeypatch.setitem(api.QUICK, "CreateBuffer", create_unless_full)
        await (await ctx.empty(8 * MIB, np.uint8)).aclose()
        failures += [CODES.OUT_OF_RESOURCES]
        tensor = await ctx.empty(MIB, np.uint8)
        assert (tensor.size, failures, ctx.statistics().bytes_pooled) == (MIB, [], 0)
        failures += [CODES.OUT_OF_RESOURCES] * 100
        with refused(ctx, OutOfMemoryError):
            await ctx.empty(4 * MIB, np.uint8)


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("INVALID_BINARY", BuildError),
        ("OUT_OF_RESOURCES", BuildError),
        ("OUT_OF_HOST_MEMORY", OutOfMemoryError),
    ],
)
async def test_the_codes_of_a_failed_build(ctx, monkeypatch, code, error):
    def build(*args, real=api.SLOW["BuildProgram"]):
        real(*args)
        return getattr(CODES, code)

    monkeypatch.setitem(api.SLOW, "BuildProgram", build)
    with refused(ctx, error, code) as caught:
        await ctx.build("__kernel void f(__global int *x) { *x = no_such_name; }")
    assert error is not BuildError or "no_such_name" in caught.value.log


@pytest.mark.parametrize("copies", [False, True])
async def test_nothing_is_pinned_where_that_would_make_a_copy(monkeypatch, copies):
    force_staging(monkeypatch)
    add_quirks(monkeypatch, copies_host_buffers=copies)
    maps, values = watch(monkeypatch, "EnqueueMapBuffer"), ramp(MIB, np.int32)
    async with Context() as ctx:
        tensor, out = await ctx.upload(values), await ctx.empty_pinned(MIB, np.int32)
        await tensor.read(out)
        assert np.array_equal(out, values)
    assert bool(maps) is not copies


@pytest.mark.skipif(IS_OCLGRIND, reason="there every call keeps the GIL")
async def test_a_program_that_prints_is_always_launched_as_a_slow_call(monkeypatch):
    add_quirks(monkeypatch, printf_blocks=True)
    launches = watch(monkeypatch, "EnqueueNDRangeKernel")
    source = '__kernel void say(__global int *x) { if (++*x < 0) printf("%d", *x); }'

    async def step(scope):
        scope.launch(say, x, global_size=1)

    async with Context() as ctx:
        say, x = (await ctx.build(source)).say, await ctx.zeros(1, np.int32)
        for _ in range(40):
            await step(ctx)
        await ctx.replay(await ctx.record(step), times=3)
        await assert_holds(x, np.array([43], np.int32))
        await ctx.launch((await ctx.build(SOURCE)).affine, x, 1, 1, global_size=1)
    assert launches == ["slow"] * 43 + ["quick"]


@pytest.mark.parametrize("cuts", [False, True])
async def test_a_grid_that_the_driver_would_cut_is_refused(monkeypatch, cuts):
    def launch(queue, kernel, axes, offset, total, *rest, real=api.QUICK["EnqueueNDRangeKernel"]):
        """Stand for a driver that takes any size, and run one item."""
        launches.append(axes)
        return real(queue, kernel, 1, None, api.sizes([1]), None, *rest[1:])

    add_quirks(monkeypatch, cuts_large_grids=cuts)
    launches = []
    for library in (api.QUICK, api.SLOW):
        monkeypatch.setitem(library, "EnqueueNDRangeKernel", launch)
    async with Context() as ctx:
        idle = (await ctx.build("__kernel void idle(int n) {}")).idle
        for total in (1 << 32, (1 << 32) + 5, (2, 1 << 32), (1, 1, 1 << 32)):
            if cuts:
                with refused(ctx, InvalidArgumentError, r"2\*\*32 items.*global_offset"):
                    await ctx.launch(idle, 0, global_size=total)
            else:
                await ctx.launch(idle, 0, global_size=total)
        await ctx.launch(idle, 0, global_size=(1 << 32) - 1)
        await ctx.launch(idle, 0, global_size=(1 << 16, 1 << 16))
        await ctx.launch(idle, 0, global_size=(1 << 32, 0))
        await ctx.launch(idle, 0, global_size=1 << 32, local_size=1)
    assert len(launches) == (3 if cuts else 7)


async def test_a_finished_command_is_waited_for(ctx, monkeypatch):
    x, waits = await ctx.empty(4, np.int32), watch(monkeypatch, "WaitForEvents")
    await ctx.fill(x, 1)
    assert waits == ["quick"]


@needs_images
async def test_an_image_of_a_view_is_refused_where_it_would_show_other_bytes(monkeypatch):
    add_quirks(monkeypatch, misplaces_sub_buffers_for_images=True)
    async with Context() as ctx:
        tensor = await ctx.zeros((2, 256, 4), np.float32)
        second = tensor[1]
        await ctx.image(256, np.float32, channels=4, tensor=tensor[0])
        with refused(ctx, UnsupportedConfigError, "start of a tensor.*copyto"):
            await ctx.image(256, np.float32, channels=4, tensor=second)


@needs_images
async def test_an_imported_sub_buffer_is_copied_to_an_image_from_its_own_start(monkeypatch):
    add_quirks(monkeypatch, misplaces_sub_buffers_for_images=True)
    values = ramp((3, 256, 4), np.float32)
    async with Context() as ctx:
        whole = cl.Buffer(ctx.cl_context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
        tensor = await ctx.empty((256, 4), np.float32, allocate=False)
        await tensor.import_memory(whole.get_sub_region(4096, 4096))
        image = await ctx.image(256, np.float32, channels=4)
        ctx.copyto(image, tensor)
        await assert_holds(image, values[1])
        with refused(ctx, UnsupportedConfigError, "start of a tensor"):
            await ctx.image(256, np.float32, channels=4, tensor=tensor)


@needs_images
@pytest.mark.parametrize("has_fault", [False, True])
@pytest.mark.parametrize("start", [0, 1, 4, 6, 128])
async def test_a_copy_from_an_image_lands_at_its_offset(monkeypatch, has_fault, start):
    def count_pixels(dst, to, src, at, real=moves.copy_call):
        if src.row is not None and dst.row is None:
            to = Box(to.offset * src.pixel, to.width, to.repeats)
        return real(dst, to, src, at)

    async def step(scope, view):
        scope.copyto(view, image.region[2])

    add_quirks(monkeypatch, may_count_offsets_in_pixels=True)
    if has_fault and not IS_RUSTICL:
        monkeypatch.setattr(moves, "copy_call", count_pixels)
    values, expected = ramp((4, 4, 4, 4), np.float32), np.zeros(200, np.float32)
    async with Context() as ctx:
        image, tensor = await ctx.image((4, 4, 4), "f4", channels=4), await ctx.upload(expected)
        await image.write(values)
        view = tensor[start : start + 64].reshape(4, 4, 4)
        expected[start : start + 64] = values[2].ravel()
        await step(ctx, view)
        await assert_holds(tensor, expected)
        recording = await ctx.record(step, view)
        for times in (1, 2):
            ctx.fill(tensor, 0)
            ctx.replay(recording, view, times=times)
            await assert_holds(tensor, expected)


@pytest.mark.parametrize("shape", [(3,), (11,), (5, 4), (3, 5, 1)])
async def test_a_rectangle_that_overhangs_its_buffer_is_moved_in_parts(monkeypatch, shape):
    def strictly(real):
        def call(memory, box, *args):
            for each, part in [(memory, box), args] if real is copy_call else [(memory, box)]:
                if not (each.row or memory.row or part.repeats == ()):  # Some drivers probe images.
                    assert part.repeats[0][0] * part.repeats[0][1] <= each.size()
            return real(memory, box, *args)

        return call

    copy_call = moves.copy_call
    add_quirks(monkeypatch, wants_whole_rows=True)
    force_staging(monkeypatch)
    monkeypatch.setattr(moves, "copy_call", strictly(copy_call))
    monkeypatch.setattr(moves, "transfer_call", strictly(moves.transfer_call))
    values, key = ramp((*shape, 1024), np.float32), (slice(None, None, 2),) * len(shape)
    async with Context() as ctx:
        tensor, part = await ctx.upload(values), await ctx.empty(values[key].shape, np.float32)
        await assert_holds(tensor.region[key], values[key])
        ctx.copyto(part, tensor.region[key])
        await assert_holds(part, values[key])
        await tensor.region[key].write(-values[key])
        values[key] *= -1
        await assert_holds(tensor, values)


async def test_an_event_that_may_be_locked_is_read_only_after_a_marker_behind_it(monkeypatch):
    def is_done(event, real=RawEvent.is_done):
        handle, done = event.value, real(event)
        reads.append(("marker" if handle in markers else "command", done))
        return done

    def mark(self, queue, real=ClEnqueues.mark):
        markers.add((marker := real(self, queue)).value)
        return marker

    def acknowledge(self, events, real=ClEnqueues.acknowledge):
        reads.extend(("command", "waited for") for event in events if event.value not in markers)
        real(self, events)

    add_quirks(monkeypatch, locks_running_events=True)
    async with Context() as ctx:
        affine, x = (await ctx.build(SOURCE)).affine, await ctx.zeros(1024, np.int32)
        queue, reads, markers = await ctx.queue(profiling=True), [], set()
        await ctx.fill(x, 2)
        monkeypatch.setattr(RawEvent, "is_done", is_done)
        monkeypatch.setattr(ClEnqueues, "mark", mark)
        monkeypatch.setattr(ClEnqueues, "acknowledge", acknowledge)
        event = queue.launch(affine, x, 3, 1, global_size=1024)
        await event
        ended = reads.index(("marker", True))
        assert set(reads[:ended]) <= {("marker", False)}
        assert ("command", "waited for") in reads[ended:]  # Only that tells of a failure.
        assert event.cl_event.command_type == cl.command_type.NDRANGE_KERNEL
        await assert_holds(x, np.full(1024, 7, np.int32))


async def test_a_barrier_does_not_undo_an_earlier_one(ctx):
    """Left alone, PoCL lets it on an out-of-order queue."""
    if not ctx._runtime.devices[0].out_of_order:
        pytest.skip("the device has no out-of-order queues")
    if IS_OCLGRIND:
        pytest.skip("Oclgrind's flush waits for user events")
    queue, x = await ctx.queue(out_of_order=True), await ctx.zeros(1, np.int32)
    first, second = cl.UserEvent(ctx.cl_context), cl.UserEvent(ctx.cl_context)
    try:
        for signal in (first, second):
            ctx._runtime.driver.follow(queue._queue.lane.queue, (), [signal])
        fill = queue.fill(x, 1).cl_event
        second.set_status(cl.command_execution_status.COMPLETE)
        for _ in range(20):
            await ctx.fill(await ctx.empty(1, np.int32), 1)
        assert fill.command_execution_status != cl.command_execution_status.COMPLETE
    finally:
        first.set_status(cl.command_execution_status.COMPLETE)


async def test_kernels_without_parameters_get_the_filler_that_nvidia_needs(
    ctx, monkeypatch, tmp_path
):
    add_quirks(monkeypatch, needs_kernel_parameter=True)
    monkeypatch.setenv("ACLASYNC_CACHE_DIR", str(tmp_path))
    program = await ctx.build(
        """
        void helper(void) {}
        __kernel void plain(void) { helper(); }
        kernel __attribute__((reqd_work_group_size(1, 1, 1))) void
        spread (
        ) {}
        __kernel void counted(__global int *out) { out[0] = __LINE__; }
        """
    )
    for kernel in (program.plain, program.spread):
        assert len(kernel._state.info.declarations) == 1
        assert repr(kernel) == f"<kernel {kernel.name}()>"
        await ctx.launch(kernel, global_size=1)
    out = await ctx.empty((), np.int32)
    ctx.launch(program.counted, out, global_size=1)
    assert await out.read() == 7
