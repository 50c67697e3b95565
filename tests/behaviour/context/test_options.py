"""The options of a context, each by what it does, and the choice of its device."""

import ctypes
import threading

import numpy as np
import pyopencl as cl
import pytest

import aclasync
from aclasync import (
    Context,
    ExecutionMode,
    InvalidArgumentError,
    InvalidTargetError,
    Target,
    UnsupportedConfigError,
    UnsupportedTargetError,
)

from ...helpers.checks import assert_holds, check_call_order, refused
from ...helpers.contexts import trio_only
from ...helpers.data import MIB, noise
from ...helpers.device import DEVICE, IS_OCLGRIND
from ...helpers.programs import answer_of
from ...helpers.waiting import until

anyio_backend = trio_only

USER_SYNC = 0x1085  # CL_CONTEXT_INTEROP_USER_SYNC, for which pyopencl has no name
NAME = DEVICE.name.strip()


async def test_fast_rerun_prepares_what_fast_start_leaves_to_first_use(any_options):
    array, opened, used = noise(2 * MIB), {}, {}
    for mode in ExecutionMode:
        async with Context(**any_options, mode=mode) as ctx:
            assert ctx.mode is mode
            opened[mode] = ctx.statistics()
            await assert_holds(await ctx.upload(array[:5]), array[:5])
            await assert_holds(await ctx.upload(array), array)
            used[mode] = ctx.statistics()
    lazy, eager = opened[ExecutionMode.FAST_START], opened[ExecutionMode.FAST_RERUN]
    assert lazy.threads < eager.threads
    assert lazy.bytes_pinned == 0
    assert eager.bytes_pinned == used[ExecutionMode.FAST_START].bytes_pinned
    assert bool(eager.bytes_pinned) == bool(used[ExecutionMode.FAST_RERUN].bytes_staged)


@pytest.mark.parametrize(
    "properties",
    [{"interop_user_sync": True}, {USER_SYNC: 1}, [(USER_SYNC, True)]],
    ids=["by name", "by number", "pairs"],
)
async def test_properties_reach_the_driver(properties):
    if "NVIDIA" in DEVICE.platform.name:  # whose driver does not have this property
        with pytest.raises(UnsupportedConfigError, match="does not take the properties"):
            await Context(properties=properties).__aenter__()
        return
    async with Context(properties=properties) as ctx:
        assert ctx.properties == {USER_SYNC: 1}
        # pyopencl cannot decode this property, so ask the driver itself.
        words = (ctypes.c_ssize_t * 16)()
        context, size = (
            ctypes.c_void_p(ctx.cl_context.int_ptr),
            ctypes.c_size_t(ctypes.sizeof(words)),
        )
        ctypes.CDLL(cl._cl.__file__).clGetContextInfo(
            context, cl.context_info.PROPERTIES, size, words, None
        )
        assert dict(zip(words[::2], words[1::2], strict=False))[USER_SYNC] == 1


async def test_the_platform_is_a_property():
    async with Context(properties={"platform": DEVICE.platform}) as ctx:
        assert ctx.properties == {cl.context_properties.PLATFORM: DEVICE.platform}
        assert ctx.devices == [DEVICE]


@pytest.mark.skipif(IS_OCLGRIND, reason="its compiler has no fast math")
async def test_fast_math_applies_to_every_build():
    source = """__kernel void answer(__global int *out) {
    #ifdef __FAST_RELAXED_MATH__
        *out = 1;
    #else
        *out = 0;
    #endif
    }"""
    for fast_math in (False, True):
        async with Context(fast_math=fast_math) as ctx, ctx.open_scope() as child:
            assert await answer_of(child, source) == fast_math


async def test_max_compute_units_takes_a_part_of_the_device_or_is_refused():
    context = Context(max_compute_units=1)
    can_divide = cl.device_partition_property.EQUALLY in DEVICE.partition_properties
    if can_divide or DEVICE.max_compute_units == 1:
        async with context as ctx:
            assert ctx.cl_device.max_compute_units == 1
            await check_call_order(ctx, [ctx], steps=10)
    else:
        with pytest.raises(UnsupportedConfigError, match=f"its {DEVICE.max_compute_units}"):
            await context.__aenter__()
    async with Context(max_compute_units=DEVICE.max_compute_units + 1) as ctx:
        assert ctx.devices == [DEVICE]


def test_devices_lists_each_once():
    devices = aclasync.devices()
    assert DEVICE in devices
    assert len(set(devices)) == len(devices)


@pytest.mark.parametrize(
    "choice",
    [DEVICE, [DEVICE], (DEVICE, DEVICE), NAME[1:-1].swapcase(), DEVICE.platform.name],
    ids=["itself", "a list", "twice", "part of its name", "its platform"],
)
async def test_a_device_is_chosen(choice):
    async with Context(device=choice) as ctx:
        assert ctx.devices == ctx.cl_context.devices == [DEVICE]
        assert (ctx.cl_device, ctx.target) == (DEVICE, Target.OPENCL)


async def test_a_device_type_takes_every_such_device_of_one_platform():
    kind = cl.device_type.CPU if DEVICE.type & cl.device_type.CPU else cl.device_type.GPU
    async with Context(device=kind) as ctx:
        assert ctx.devices == DEVICE.platform.get_devices(kind)


async def test_the_type_all_takes_the_whole_platform_of_the_best_device():
    async with Context(device=cl.device_type.ALL) as ctx:
        assert ctx.devices == aclasync.devices()[0].platform.get_devices()


@pytest.mark.parametrize("position", [0, 1, 3, 6, -1, np.int64(1), np.int64(2), "0", "1"], ids=repr)
async def test_a_position_is_refused_with_the_way_to_give_one(position):
    for choice in (position, [DEVICE, position]):
        with pytest.raises(InvalidArgumentError, match=rf"aclasync\.devices\(\)\[{position}\]"):
            await Context(device=choice).__aenter__()


async def test_a_type_that_no_device_has_is_named():
    if any(device.type & cl.device_type.CUSTOM for device in aclasync.devices()):
        pytest.skip("the machine has a custom device")
    with pytest.raises(UnsupportedTargetError, match=r"type\.CUSTOM, not aclasync\.devices\(\)"):
        await Context(device=cl.device_type.CUSTOM).__aenter__()


async def test_pyopencl_ctx_chooses_unless_a_device_is_given(monkeypatch):
    devices = DEVICE.platform.get_devices()
    platform = cl.get_platforms().index(DEVICE.platform)
    monkeypatch.setenv("PYOPENCL_CTX", f"{platform}:{len(devices) - 1}")
    async with Context() as ctx:
        assert ctx.devices == devices[-1:]
    monkeypatch.setenv("PYOPENCL_CTX", "no such platform")
    with pytest.raises(UnsupportedTargetError, match="PYOPENCL_CTX='no such platform'"):
        await Context().__aenter__()
    async with Context(device=DEVICE) as ctx:
        assert ctx.devices == [DEVICE]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"target": "vulkan"}, UnsupportedTargetError, "Target.OPENCL"),
        ({"target": None}, UnsupportedTargetError, "Target.CPU"),
        ({"mode": "quick"}, InvalidArgumentError, "FAST_START"),
        ({"device": "no such device"}, UnsupportedTargetError, NAME),
        ({"device": []}, InvalidArgumentError, "one or more devices"),
        ({"device": 0}, InvalidArgumentError, "aclasync.devices()[0]"),
        ({"device": DEVICE.platform}, InvalidArgumentError, "pyopencl.Device"),
        ({"properties": {"no_such": 1}}, InvalidArgumentError, "no_such"),
        ({"properties": {USER_SYNC: "yes"}}, InvalidArgumentError, "yes"),
        ({"properties": {"platform": 1}}, InvalidArgumentError, "pyopencl.Platform"),
        ({"properties": [USER_SYNC, 1]}, InvalidArgumentError, "pairs"),
        pytest.param(
            {"properties": {0x7777: 1}},
            UnsupportedConfigError,
            str(0x7777),
            marks=pytest.mark.skipif(IS_OCLGRIND, reason="it would report the driver's refusal"),
        ),
        ({"max_compute_units": 0}, InvalidArgumentError, "max_compute_units"),
        ({"memory_limit": -1}, InvalidArgumentError, "memory_limit"),
        ({"memory_limit": "1G"}, InvalidArgumentError, "memory_limit"),
        ({"max_pending": 0}, InvalidArgumentError, "max_pending"),
        ({"close_timeout": -1}, InvalidArgumentError, "close_timeout"),
        ({"close_timeout": float("nan")}, InvalidArgumentError, "close_timeout"),
        ({"on_error": "log"}, InvalidArgumentError, "on_error"),
        ({"trace": True}, InvalidArgumentError, "trace"),
        ({"target": Target.CPU, "device": "gpu"}, UnsupportedConfigError, "device="),
        ({"target": "cpu", "properties": {USER_SYNC: 1}}, UnsupportedConfigError, "properties="),
        ({"target": "cpu", "max_compute_units": 1}, UnsupportedConfigError, "max_compute_units="),
    ],
)
async def test_a_context_that_cannot_open_says_why_and_leaves_no_thread(options, error, words):
    before = set(threading.enumerate())
    with pytest.raises(error) as caught:
        await Context(**options).__aenter__()
    assert words in str(caught.value)
    # Under anyio's plugin, trio sleeps on a thread of its own, and starts one if it has none. The
    # sleeps of this very wait keep that thread in use, so it must not count. Any other does.
    await until(
        lambda: all(t.name.startswith("Trio thread") for t in set(threading.enumerate()) - before)
    )


async def test_the_cpu_target_refuses_all_that_needs_a_driver(cpu_ctx):
    ctx = cpu_ctx
    tensor, queue = await ctx.zeros(4, np.int32), await ctx.queue()
    event = ctx.fill(tensor, 1)
    assert (ctx.target, ctx.devices) == (Target.CPU, [])
    for call in (
        lambda: ctx.build("__kernel void k() {}"),
        lambda: ctx.launch(None, global_size=1),
        lambda: queue.launch(None, global_size=1),
        lambda: ctx.image((4, 4), np.float32),
        lambda: ctx.queue(device=0),
        lambda: ctx.open_scope(device=0),
        lambda: ctx.set_cl_context(None),
        lambda: ctx.set_cl_queue(None),
        ctx.sampler,
        tensor.borrow,
    ):
        with refused(ctx, InvalidTargetError, "Target.CPU"):
            await call()
    names = [(thing, name) for thing in (ctx, queue, tensor, event) for name in dir(type(thing))]
    interop = [(thing, name) for thing, name in names if name.startswith("cl_")]
    assert len(interop) >= 7
    for thing, name in interop:
        with pytest.raises(InvalidTargetError, match=name):
            getattr(thing, name)
