"""A context on the real driver closes though a call to that driver has not returned, or may not."""

import anyio
import numpy as np
import pyopencl as cl
import pytest

from aclasync import Context
from aclasync._backend.opencl import driver, pocl, unset_events
from aclasync._backend.opencl.api import QUICK, query_number
from aclasync._backend.opencl.driver import ClDriver
from aclasync._backend.opencl.handles import ClHandle

from ..helpers import knobs
from ..helpers.device import IS_POCL
from ..helpers.host_tasks import Gate
from ..helpers.programs import SOURCE
from ..helpers.waiting import until

COUNT = cl.command_queue_info.REFERENCE_COUNT


async def test_a_context_closes_while_a_cancelled_build_compiles(monkeypatch):
    compile_ = ClDriver.compile
    with Gate() as gate:
        monkeypatch.setattr(ClDriver, "compile", lambda *args: gate() or compile_(*args))
        async with Context() as ctx:
            ctx.start_soon(ctx.build, SOURCE)
            await until(gate.entered.is_set)
            ctx.cancel_scope.cancel()
    assert (ctx.closed, ctx.refcount) == (True, 0)


async def test_a_context_closes_though_the_driver_never_lets_go_of_it(monkeypatch, caplog):
    """As NVIDIA does if a user event was dropped without being set."""
    release = ClHandle.release

    def stuck_release(handle):
        if handle.kind == "Context":
            gate()
        release(handle)

    monkeypatch.setattr(ClHandle, "release", stuck_release)
    knobs.set_last_release_patience(monkeypatch, 0)
    with Gate() as gate:
        async with Context() as ctx:
            await ctx.zeros(4, np.uint8)
        await until(gate.entered.is_set)
    assert ctx.statistics().bytes_pooled == 0
    assert "UserEvent" in caplog.text


@pytest.mark.skipif(not IS_POCL, reason="only PoCL is waited for")
async def test_a_context_does_not_wait_for_queues_that_its_own_buffers_hold(monkeypatch):
    counts = []

    def wait_and_count(queues):
        pocl.wait_until_let_go(queues)
        counts.extend(query_number("GetCommandQueueInfo", q.pointer, COUNT) for q in queues)

    monkeypatch.setattr(pocl, "_LET_GO_SECONDS", 10)
    monkeypatch.setattr(driver, "wait_until_let_go", wait_and_count)
    async with Context() as ctx:
        program, tensor = await ctx.build(SOURCE), await ctx.zeros(1, np.int32)
        await ctx.launch(program.affine, tensor, 1, 1, global_size=1)
    assert set(counts) == {1}


async def give_up_waiting(ctx, event):
    with anyio.CancelScope() as cancel_scope:
        async with ctx.open_scope() as scope:
            scope.fill(await scope.empty(4, np.uint8), 1, wait_for=[event])
            cancel_scope.cancel()
            await anyio.lowlevel.checkpoint()
    await until(lambda: event.reference_count > 1)


@pytest.fixture
def failed_events(monkeypatch):
    """The handles of the user events that aclasync has failed."""
    handles, set_status = [], QUICK["SetUserEventStatus"]

    def note(handle, status):
        assert status < 0
        handles.append(handle)
        return set_status(handle, status)

    unset_events.let_go()
    monkeypatch.setitem(QUICK, "SetUserEventStatus", note)
    return handles


async def test_a_user_event_that_was_dropped_unset_is_failed(failed_events, caplog):
    """NVIDIA would never return from the release of its context."""
    async with Context() as ctx:
        handle = (event := cl.UserEvent(ctx.cl_context)).int_ptr
        await give_up_waiting(ctx, event)
        await give_up_waiting(ctx, event)
        del event
    assert failed_events == [handle]
    assert not caplog.text


async def test_a_user_event_can_still_be_set_after_its_context(failed_events, caplog):
    async with Context() as ctx:
        await give_up_waiting(ctx, event := cl.UserEvent(ctx.cl_context))
    event.set_status(cl.command_execution_status.COMPLETE)
    async with Context():
        pass
    assert (failed_events, event.reference_count, caplog.text) == ([], 1, "")


async def test_dropped_user_events_do_not_pile_up(failed_events):
    async with Context() as ctx:
        for _ in range(20):
            await give_up_waiting(ctx, cl.UserEvent(ctx.cl_context))
        assert len(failed_events) >= 18
    assert len(failed_events) == 20
