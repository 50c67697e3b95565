"""Tests that fail when the package grows and a rule is not kept for the new part."""

import gc
import inspect
import math
import threading

import anyio
import numpy as np
import pyopencl as cl
import pytest
import trio
import trio.testing

import aclasync
from aclasync import BuildError, Context, InvalidObjectStateError, LeakError, Resource
from aclasync._engine.loop import before_suspending

from ..helpers import knobs
from ..helpers.data import ints
from ..helpers.device import DEVICE, IS_OCLGRIND, IS_POCL
from ..helpers.host_tasks import explode, nothing
from ..helpers.processes import run_python
from ..helpers.programs import SOURCE
from ..helpers.waiting import other_tasks, settled, until

PUBLIC_CLASSES = [v for v in map(vars(aclasync).get, aclasync.__all__) if inspect.isclass(v)]


# Every kind of resource is torn down


async def make_region(scope):
    return (await scope.zeros((4, 4), "f4")).region[1:3, 1:3]


async def read_zeros(scope):
    return await (await scope.zeros(4, "f4")).read()


async def do_nothing(scope):
    pass


MAKERS = {
    "Tensor": lambda scope: scope.zeros(4, "f4"),
    "Region": make_region,
    "Image": lambda scope: scope.image((4, 4), "f4", channels=4),
    "Sampler": lambda scope: scope.sampler(),
    "Program": lambda scope: scope.build(SOURCE),
    "Queue": lambda scope: scope.queue(),
    "Recording": lambda scope: scope.record(read_zeros),
    "Pinning": lambda scope: scope.pin(np.zeros(4, "f4")),
}


def subclasses(base):
    return {base}.union(*map(subclasses, base.__subclasses__()))


def test_every_resource_class_has_a_teardown_test():
    ours = {
        kind.__name__ for kind in subclasses(Resource) if kind.__module__.startswith("aclasync")
    }
    assert ours - {"Resource", "Array"} == set(MAKERS)  # those two are only bases


@pytest.mark.parametrize("kind", MAKERS)
async def test_teardown(ctx, kind):
    log = []

    async def make(scope, name):
        resource = await MAKERS[kind](scope)
        resource.on_close(lambda: log.append(name))
        assert (type(resource).__name__, resource.closed) == (kind, False)
        return resource

    with pytest.raises(LeakError):
        async with ctx.open_scope() as scope:
            await make(scope, "old")
            leaked = (await make(scope, "leaked")).retain()
            adopted = ctx.adopt(await make(scope, "adopted"))
            await (await make(scope, "early")).aclose()
            young = await make(scope, "young")
            assert ctx.refcount == 4
    assert (log, ctx.refcount) == (["early", "young", "old"], 2)
    with pytest.raises(InvalidObjectStateError, match="closed"):
        young.retain()
    leaked.release()
    await adopted.aclose()
    assert (log[3:], ctx.refcount) == (["leaked", "adopted"], 0)


@pytest.mark.skipif(not (IS_POCL or IS_OCLGRIND), reason="its reference count does not move")
async def test_the_driver_gets_everything_back_with_no_garbage_collection(device_options):
    gc.disable()
    try:
        async with Context(**device_options) as ctx:
            cl_context = ctx.cl_context
            kept = [await make(ctx) for make in MAKERS.values()]
            program, tensor = await ctx.build(SOURCE), await ints(ctx, *range(256))
            kept += [
                ctx.launch(program.affine, view, 1, 1, global_size=1)
                for view in (tensor, tensor[1:], tensor[128:])
            ]

            async def step(scope):
                scope.launch(program.affine, tensor, 1, 1, global_size=1)
                return await tensor.read()

            recording = await ctx.record(step)
            kept += [recording, await recording(), await recording()]  # The second copies a kernel.
            kept += [await tensor.read(), await ctx.empty_pinned(4, "f4")]
            async with tensor.map() as mapped, ctx.open_scope() as scope:
                kept += [mapped, await scope.zeros(4, "f4")]
            async with tensor.borrow() as borrowed:
                kept.append(borrowed)
            with pytest.raises(BuildError) as build_error:
                await ctx.build("this is not OpenCL C")
            with pytest.raises(Exception, match="went wrong") as task_error:
                await ctx.run_host(explode, writes=[tensor])
            kept += [build_error, task_error]
            assert cl_context.reference_count > 2
        # Another thread may drop its last reference to a finished command a moment later.
        await until(lambda: cl_context.reference_count == 1)
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", aclasync.ExecutionMode)
async def test_no_thread_remains_after_a_context(any_options, mode):
    def ours():
        return [t for t in set(threading.enumerate()) - before if t.name.startswith("aclasync")]

    before = set(threading.enumerate())
    async with Context(**any_options, mode=mode) as ctx, ctx.open_scope() as scope:
        tensor = await scope.upload(np.ones(1 << 20, np.int32))
        await scope.run_host(nothing, reads=[tensor])
        assert ours()
    await until(lambda: not ours())


async def test_waits_for_plain_events_that_follow_each_other_share_one_thread():
    before, context = set(threading.enumerate()), cl.Context([DEVICE])
    for _ in range(5):
        event = cl.UserEvent(context)
        async with other_tasks() as tasks:
            tasks.start_soon(aclasync.wait, event)
            await settled()
            ours = [t for t in set(threading.enumerate()) - before if "aclasync" in t.name]
            event.set_status(cl.command_execution_status.COMPLETE)
        gc.collect(1)
        assert len(ours) == 1


async def test_no_thread_remains_after_a_wait_for_plain_events():
    before, event = set(threading.enumerate()), cl.UserEvent(cl.Context([DEVICE]))
    async with other_tasks() as tasks:
        tasks.start_soon(aclasync.wait, event)
        await settled()
        assert any("aclasync" in thread.name for thread in set(threading.enumerate()) - before)
        tasks.cancel_scope.cancel()
    await until(lambda: not any("aclasync" in t.name for t in set(threading.enumerate()) - before))
    event.set_status(cl.command_execution_status.COMPLETE)


# Every async call is a point of cancellation, even when it has nothing to wait for. It also
# yields to other tasks once its own has run for a turn.


async def enter(manager):
    async with manager:
        pass


async def calls_with_nothing_to_wait_for(ctx, tasks):
    """Return calls of each public async function, by its qualified name and then their form."""

    async def report(task_status):
        task_status.started()

    async def take_one(results):
        await anext(results, None)

    async def keep_open(task_status):
        async with ctx.stream(report, []) as results:
            task_status.started(results)
            await anyio.sleep_forever()

    async def fill_it(scope):
        scope.fill(filled, 0)

    tensor, empty, closed, filled, idle = [await ctx.empty(n, "i4") for n in (1, 0, 1, 1, 1)]
    to_read, to_write, to_borrow = [await ctx.empty(1, "i4") for _ in range(3)]
    unused, one = await ctx.queue(), np.ones(1, "i4")
    vacant = [await ctx.empty(0, "i4", allocate=False), await ctx.empty(1, "i4", allocate=False)]
    event, results = ctx.fill(tensor, 0), await tasks.start(keep_open)
    buffer = cl.Buffer(ctx.cl_context, cl.mem_flags.READ_WRITE, 4)
    recording, filling = await ctx.record(do_nothing), await ctx.record(fill_it)
    unpinned = await MAKERS["Pinning"](ctx)
    await unpinned.aclose()
    program = await ctx.build(SOURCE)
    await closed.aclose()
    await event
    await (called := ctx.run_host(nothing))
    return {
        "Scope.empty": lambda: ctx.empty(0, "i4"),
        "Scope.empty, small": lambda: ctx.empty(1, "i4"),
        "Scope.zeros": lambda: ctx.zeros(0, "i4"),
        "Scope.zeros, small": lambda: ctx.zeros(1, "i4"),
        "Scope.upload": lambda: ctx.upload(np.zeros(0, "i4")),
        "Scope.upload, small": lambda: ctx.upload(one),
        "Scope.empty_pinned": lambda: ctx.empty_pinned(0, "i4"),
        "Scope.pin": lambda: ctx.pin(np.zeros(0, "i4")),
        "Pinning.aclose": unpinned.aclose,
        "Scope.build": lambda: ctx.build(SOURCE),
        "Scope.queue": ctx.queue,
        "Scope.image": lambda: MAKERS["Image"](ctx),
        "Scope.sampler": ctx.sampler,
        "Scope.tune": lambda: ctx.tune(program.affine, tensor, 1, 0, global_size=1),
        "Scope.record": lambda: ctx.record(do_nothing),
        "Recording.__call__": recording,
        "Recording.__call__, with a command": filling,
        "ScopeBase.start": lambda: ctx.start(report),
        "ScopeBase.__aenter__": lambda: enter(ctx.open_scope(reserve=1)),
        "Commands.finish": ctx.finish,
        "Commands.finish, of an unused queue": unused.finish,
        "Commands.set_cl_queue": lambda: ctx.set_cl_queue(cl.CommandQueue(ctx.cl_context)),
        "Resource.aclose": closed.aclose,
        "Resource.aclose, of an idle one": idle.aclose,
        "Array.read": empty.read,
        "Array.read, small": to_read.read,
        "Array.write": lambda: empty.write(np.zeros(0, "i4")),
        "Array.write, small": lambda: to_write.write(one),
        "Access.__aenter__": lambda: enter(tensor.map()),
        "Access.__aenter__, of a borrow": lambda: enter(to_borrow.borrow()),
        "HostMap.__await__": lambda: empty.map("r"),
        "Tensor.allocate": vacant[0].allocate,
        "Tensor.import_memory": lambda: vacant[1].import_memory(buffer),
        "Event.wait": event.wait,
        "Event.__await__": lambda: event,
        "CallEvent.wait": called.wait,
        "CallEvent.__await__": lambda: called,
        "Stream.__anext__": lambda: take_one(results),
        "wait": aclasync.wait,
        "wait, for an event that has ended": lambda: aclasync.wait(event),
    }, empty


# The calls that the table above cannot hold, and the test of each.
TESTED_APART = {
    "Array.unmap": "test_unmap_yields_and_leaves_a_cancellation_to_the_next_call",
    "Context.aclose": "test_open_and_aclose_are_checkpoints",
    "Context.open": "test_open_and_aclose_are_checkpoints",
    "Context.set_cl_context": "test_opening_and_replacing_a_context_are_checkpoints",
    "Stream.__aenter__": "test_a_block_lets_other_tasks_run",
}


def public_async_calls(*more_classes):
    found = {name for name in aclasync.__all__ if inspect.iscoroutinefunction(vars(aclasync)[name])}
    for kind in (*PUBLIC_CLASSES, *more_classes):
        for name, member in inspect.getmembers(kind, inspect.isfunction):
            if name in ("__aenter__", "__anext__", "__await__") or (
                inspect.iscoroutinefunction(member)
                and (name == "__call__" or not name.startswith("_"))
            ):
                found.add(member.__qualname__)
    return found


def test_every_async_call_yields_once_its_task_has_had_its_turn(device_options, monkeypatch):
    async def main():
        async with Context(**device_options) as ctx, other_tasks() as tasks:
            calls, mapped = await calls_with_nothing_to_wait_for(ctx, tasks)
            managers = type(mapped.map()), type(mapped.borrow())
            names = {name.split(",")[0] for name in calls}
            assert public_async_calls(*managers) - {"Access.close"} == {*names, *TESTED_APART}
            assert all(test in globals() for test in TESTED_APART.values())
            results, at_fault = {}, []
            for name, call in calls.items():
                try:
                    with trio.testing.assert_checkpoints():
                        results[name] = await call()
                except AssertionError:
                    at_fault.append(name)
            assert not at_fault
            await mapped.unmap(results["HostMap.__await__"])
            tasks.cancel_scope.cancel()

    knobs.set_turn(monkeypatch, 0)
    trio.run(main)


@pytest.mark.parametrize("turn", ["usual", "endless"])
async def test_every_async_call_raises_in_a_cancelled_scope_and_makes_nothing(monkeypatch, turn):
    if turn == "endless":  # With the usual one, it is chance whether a call yields in any case.
        knobs.set_turn(monkeypatch, math.inf)
    async with Context() as ctx, other_tasks() as tasks:
        calls, _ = await calls_with_nothing_to_wait_for(ctx, tasks)
        del calls["ScopeBase.start"]  # on asyncio that is anyio's, which starts the task
        count = ctx.refcount
        for name, call in calls.items():
            with anyio.CancelScope() as scope:
                scope.cancel()
                await call()
            count -= name == "Resource.aclose, of an idle one"  # That closes it all the same.
            assert (name, scope.cancelled_caught, ctx.refcount) == (name, True, count)
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("mode", ["r", "rw"])
async def test_unmap_yields_and_leaves_a_cancellation_to_the_next_call(any_ctx, monkeypatch, mode):
    """By then it has taken effect, which an exception would hide from its caller."""
    knobs.set_turn(monkeypatch, 0)
    tensor, yields = await any_ctx.zeros(1, "i4"), []
    array = await tensor.map(mode)
    await before_suspending(tensor.unmap(array), lambda: yields.append(True))
    assert yields

    array, has_returned = await tensor.map(mode), False
    with anyio.CancelScope() as scope:
        scope.cancel()
        await tensor.unmap(array)
        has_returned = True
        await tensor.read()
    assert (has_returned, scope.cancelled_caught, tensor.refcount) == (True, True, 0)


def test_opening_and_replacing_a_context_are_checkpoints():
    async def main():
        with trio.testing.assert_checkpoints():
            await enter(Context(aclasync.Target.CPU, mode="fast_start"))
        async with Context() as ctx:
            with trio.testing.assert_checkpoints():
                await ctx.set_cl_context(cl.Context([DEVICE]))

    trio.run(main)


def test_open_and_aclose_are_checkpoints():
    async def main():
        ctx = Context(aclasync.Target.CPU, mode="fast_start")
        for call in (ctx.open, ctx.aclose, ctx.aclose):
            with trio.testing.assert_checkpoints():
                await call()

    trio.run(main)


@pytest.mark.parametrize("block", ["scope", "stream"])
async def test_a_block_lets_other_tasks_run(cpu_ctx, block):
    """As with a nursery, an empty block yields though it need not raise a cancellation."""
    ran = []

    async def other():
        ran.append(True)

    async with other_tasks() as tasks:
        tasks.start_soon(other)
        while not ran:
            await enter(cpu_ctx.open_scope() if block == "scope" else cpu_ctx.stream(other, []))
    assert ran == [True]


# The package's face


def test_all_lists_every_public_name():
    public = {
        name
        for name, value in vars(aclasync).items()
        if not name.startswith("_") and not inspect.ismodule(value)
    }
    assert aclasync.__all__ == sorted(public)
    assert [name for name in public if not vars(aclasync)[name].__doc__] == []


def test_importing_the_package_is_light():
    result = run_python("""
        import sys, threading
        import aclasync
        heavy = {"anyio", "asyncio", "dask", "distributed", "pyopencl.array", "pytest"}
        print(sorted(heavy & set(sys.modules)), threading.active_count())
    """)
    assert (result.stdout, result.stderr) == ("[] 1\n", "")


def test_public_classes_say_where_they_are_imported_from():
    assert {kind.__module__ for kind in PUBLIC_CLASSES} == {"aclasync"}
