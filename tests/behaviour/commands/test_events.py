"""Events, ``aclasync.wait``, and plain pyopencl events."""

import anyio
import numpy as np
import pyopencl as cl
import pytest

import aclasync
from aclasync import (
    Context,
    DeviceError,
    InvalidArgumentError,
    InvalidObjectStateError,
    InvalidTargetError,
    Target,
)

from ...helpers.data import ints, values
from ...helpers.device import DEVICE
from ...helpers.errors import Boom
from ...helpers.host_tasks import explode, held, nothing
from ...helpers.waiting import once, other_tasks, settled, until

COMPLETE = cl.command_execution_status.COMPLETE


@pytest.fixture(scope="module")
def plain_context():
    return cl.Context([DEVICE])


async def test_any_number_of_tasks_wait_and_one_may_give_up(any_ctx):
    woken = []

    async def wait(number):
        await (gate.event if number % 2 else gate.event.wait())
        woken.append(number)

    async with other_tasks() as tasks:
        with held(any_ctx) as gate:
            for number in range(200):
                tasks.start_soon(wait, number)
            async with other_tasks() as impatient:
                impatient.start_soon(wait, -1)
                await settled()
                impatient.cancel_scope.cancel()
            assert (woken, gate.event.done) == ([], False)
    assert sorted(woken) == list(range(200))


async def test_done_turns_true_with_no_await(any_ctx):
    tensor = await ints(any_ctx, 1)
    event = any_ctx.fill(tensor, 2)
    while not event.done:
        pass
    assert tensor.refcount == 0


async def test_an_event_keeps_its_outcome_after_the_context_has_closed(any_options):
    async with Context(**any_options, on_error=nothing) as ctx:
        good, bad = ctx.fill(await ints(ctx, 1), 2), ctx.run_host(explode)
    assert (good.done, bad.done) == (True, True)
    for _ in range(2):
        await good
        with pytest.raises(Boom):
            await bad


async def test_cl_event_is_none_while_the_command_is_held(ctx, cpu_ctx):
    tensor = await ints(ctx, 1)
    with held(ctx, tensor):
        event = ctx.fill(tensor, 2)
        assert event.cl_event is None
    await event
    assert event.cl_event.command_execution_status == COMPLETE
    with pytest.raises(InvalidTargetError):
        _ = cpu_ctx.run_host(nothing).cl_event


async def test_duration_needs_a_profiling_queue_and_a_finished_command(any_ctx):
    queue, tensor = await any_ctx.queue(profiling=True), await ints(any_ctx, 1)
    with held(queue, tensor) as gate:
        timed, untimed = queue.fill(tensor, 2), any_ctx.fill(tensor, 3)
        with pytest.raises(InvalidObjectStateError, match="await it first"):
            _ = timed.duration
    await untimed
    assert gate.event.duration > 0
    assert timed.duration >= 0
    with pytest.raises(InvalidObjectStateError, match="profiling=True"):
        _ = untimed.duration


async def test_wait_outlasts_all_events_then_raises_the_first_error_given(any_ctx, cpu_ctx):
    with pytest.raises(KeyError):  # the second failure, which wait() did not raise
        async with other_tasks() as tasks, any_ctx.open_scope() as scope:
            with held(scope, then=explode) as slow, held(cpu_ctx) as slowest:
                quick = scope.run_host(lambda: {}["key"])
                tasks.start_soon(once, lambda: quick.done, slow.open, slowest.open)
                with pytest.raises(Boom):
                    await aclasync.wait(slow.event, quick, slowest.event)
                assert slowest.event.done


@pytest.mark.parametrize("thing", [None, "event", [], 3])
async def test_only_events_can_be_waited_for(cpu_ctx, thing):
    with pytest.raises(InvalidArgumentError, match="event"):
        await aclasync.wait(thing)
    with pytest.raises(InvalidArgumentError, match="event"):
        cpu_ctx.run_host(nothing, wait_for=[thing])
    assert cpu_ctx.statistics().pending_commands == 0


async def test_wait_takes_plain_events_with_no_context(plain_context):
    queue = cl.CommandQueue(plain_context)
    buffer, result = cl.Buffer(plain_context, cl.mem_flags.READ_WRITE, 16), np.zeros(4, np.int32)
    fill = cl.enqueue_fill_buffer(queue, buffer, np.int32(7), 0, 16)
    read = cl.enqueue_copy(queue, result, buffer, is_blocking=False)
    await aclasync.wait(read, fill, read)  # nobody has flushed the queue
    assert result.tolist() == [7] * 4


async def test_waits_for_plain_events_are_independent_and_cancellable(plain_context):
    events, woken = [cl.UserEvent(plain_context) for _ in range(3)], []

    async def wait(index):
        await aclasync.wait(events[index])
        woken.append(index)

    async with other_tasks() as tasks:
        for index in range(3):
            tasks.start_soon(wait, index)
        for count, index in enumerate([2, 0], 1):
            await settled()
            events[index].set_status(COMPLETE)
            await until(lambda count=count: len(woken) == count)
        tasks.cancel_scope.cancel()
    assert woken == [2, 0]
    events[1].set_status(COMPLETE)
    await wait(1)


async def test_a_failed_plain_event_raises_its_code_and_spoils_no_other_wait(plain_context):
    bad, good = cl.UserEvent(plain_context), cl.UserEvent(plain_context)
    async with other_tasks() as tasks:
        tasks.start_soon(aclasync.wait, good)
        await settled()
        bad.set_status(-5)
        with pytest.raises(DeviceError) as caught:
            await aclasync.wait(bad)
        good.set_status(COMPLETE)
    assert caught.value.code == -5


async def test_wait_mixes_both_kinds(ctx):
    plain = cl.UserEvent(ctx.cl_context)
    async with other_tasks() as tasks:
        with held(ctx) as gate:
            tasks.start_soon(once, lambda: True, gate.open, lambda: plain.set_status(COMPLETE))
            await aclasync.wait(gate.event, plain)
            assert (gate.event.done, plain.command_execution_status) == (True, COMPLETE)


@pytest.mark.parametrize("call", ["fill", "copyto", "run_host"])
@pytest.mark.parametrize("kind", ["aclasync", "pyopencl"])
async def test_wait_for_holds_one_command_until_the_event(ctx, call, kind):
    tensor, other = await ints(ctx, 1), await ints(ctx, 2)
    plain = cl.UserEvent(ctx.cl_context)
    args = {"fill": (tensor, 2), "copyto": (tensor, other), "run_host": (nothing,)}[call]
    with held(ctx) as gate:
        event = getattr(ctx, call)(*args, wait_for=[plain if kind == "pyopencl" else gate.event])
        await ctx.fill(await ints(ctx, 0), 1)
        assert "held" in repr(event)
        plain.set_status(COMPLETE)
    await event
    assert await values(tensor) == [1 if call == "run_host" else 2]


async def test_wait_for_a_plain_event_that_fails_fails_that_command_alone(ctx):
    tensor, other, plain = await ints(ctx, 1), await ints(ctx, 1), cl.UserEvent(ctx.cl_context)
    with pytest.raises(DeviceError, match="event that failed") as caught:
        async with ctx.open_scope() as scope:
            scope.fill(tensor, 2, wait_for=[plain])
            scope.fill(other, 2)
            plain.set_status(-5)
    assert caught.value.code == caught.value.__cause__.code == -5
    assert await values(other) == [2]


async def test_a_plain_event_that_never_comes_does_not_hang_a_cancelled_context():
    with anyio.CancelScope() as cancelled:
        async with Context() as ctx:
            plain = cl.UserEvent(ctx.cl_context)
            event = ctx.fill(await ints(ctx, 1), 2, wait_for=[plain])
            cancelled.cancel()
    with pytest.raises(InvalidObjectStateError, match="withdrawn"):
        await event
    plain.set_status(COMPLETE)


async def test_a_plain_event_of_another_context_is_for_wait_and_the_cpu_target(ctx, plain_context):
    plain = cl.UserEvent(plain_context)
    with pytest.raises(InvalidArgumentError, match=r"another context.*aclasync\.wait"):
        ctx.run_host(nothing, wait_for=[plain])
    async with Context(Target.CPU) as host:
        event = host.run_host(nothing, wait_for=[plain])
        await settled()
        assert not event.done
        plain.set_status(COMPLETE)
    await event
