"""A scope that ends early takes back its held commands, as if they had never been called."""

import contextlib
from functools import partial

import anyio
import pytest

from aclasync import Context, InvalidObjectStateError
from aclasync._lanes import SHARE

from .scenes import (
    SOURCE,
    Boom,
    DriverStatus,
    affine,
    explode,
    held,
    ints,
    is_closing,
    nothing,
    once,
    other_tasks,
    settled,
    values,
)
from .support import Gate, until


@contextlib.asynccontextmanager
async def failing_scope(parent, gate=None):
    """A scope that ends by error. ``gate`` opens once its teardown waits."""
    async with other_tasks() as tasks:
        with contextlib.suppress(Boom):
            async with parent.open_scope() as scope:
                if gate is not None:
                    tasks.start_soon(once, lambda: is_closing(scope), gate.open)
                yield scope
                raise Boom


async def assert_withdrawn(*events):
    for event in events:
        assert event.done
        with pytest.raises(InvalidObjectStateError, match="withdrawn"):
            await event


@pytest.mark.parametrize("ending", ["error", "own cancel", "outer cancel", "cancel in teardown"])
async def test_held_commands_are_withdrawn_and_spoil_nothing(any_ctx, ending):
    tensor, calls = await ints(any_ctx, 1), []
    with held(any_ctx, tensor, then=affine(1, 1)):
        async with other_tasks() as tasks:
            with contextlib.suppress(Boom), anyio.CancelScope() as outer:
                async with any_ctx.open_scope() as scope:
                    queue, own = await scope.queue(), await ints(scope, 5)
                    events = [
                        scope.fill(tensor, 9),
                        queue.copyto(tensor, own),
                        scope.run_host(calls.append, writes=[tensor]),
                    ]
                    if ending == "error":
                        raise Boom
                    if ending == "cancel in teardown":
                        tasks.start_soon(once, lambda: is_closing(scope), outer.cancel)
                    else:
                        (outer if ending == "outer cancel" else scope.cancel_scope).cancel()
        assert own.closed
        await assert_withdrawn(*events)
    assert await values(tensor) == [2]
    assert calls == []


async def test_running_work_is_waited_for_and_what_follows_it_is_withdrawn(device_ctx):
    program, tensor = await device_ctx.build(SOURCE), await ints(device_ctx, 1)
    with Gate(affine(1, 1)) as gate:
        async with failing_scope(device_ctx, gate) as scope:
            running = scope.run_host(gate, writes=[tensor])
            launch = scope.launch(program.affine, tensor, 0, 0, global_size=1)
    assert running.done
    await assert_withdrawn(launch)
    assert await values(tensor) == [2]


async def test_a_kernel_that_the_driver_has_is_finished(device_ctx):
    program, tensor = await device_ctx.build(SOURCE), await ints(device_ctx, 1)
    async with failing_scope(device_ctx) as scope:
        launch = scope.launch(program.affine, tensor, 3, 0, global_size=1)
        await until(lambda: launch.cl_event is not None)
    assert launch.done
    assert await values(tensor) == [3]


async def test_what_a_survivor_needs_is_kept_through_any_number_of_steps(any_ctx):
    source, result, unused = [await ints(any_ctx, n) for n in (1, 0, 0)]
    with held(any_ctx, source) as gate:
        async with failing_scope(any_ctx, gate) as scope:
            middle = await ints(scope, 0)
            scope.copyto(middle, source)
            needless = scope.copyto(unused, middle)
            scope.run_host(affine(5, 0), writes=[middle])
            any_ctx.copyto(result, middle)
            too_late = scope.fill(result, 9)
    await assert_withdrawn(needless, too_late)
    assert (await values(result), await values(unused)) == ([5], [0])


async def test_a_read_by_another_task_is_a_survivor(any_ctx):
    tensor, seen = await ints(any_ctx, 1), []

    async def read():
        seen.extend(await values(tensor))

    with held(any_ctx, tensor) as gate:
        async with other_tasks() as tasks, failing_scope(any_ctx, gate) as scope:
            scope.fill(tensor, 9)
            tasks.start_soon(read)
            await until(lambda: tensor.refcount == 3)
    assert seen == [9]


async def test_an_event_that_a_survivor_waits_for_is_kept(any_ctx):
    log = []
    with held(any_ctx) as gate:
        async with failing_scope(any_ctx, gate) as scope:
            first = scope.run_host(lambda: log.append("first"), wait_for=[gate.event])
            second = any_ctx.run_host(lambda: log.append("second"), wait_for=[first])
    await second
    assert log == ["first", "second"]


@pytest.mark.parametrize("why", ["it only reads", "all is overwritten", "other bytes are read"])
async def test_a_survivor_that_merely_comes_later_keeps_nothing(any_ctx, why):
    tensor, other = await ints(any_ctx, 1, 1), await ints(any_ctx, 0, 0)
    with held(any_ctx, tensor, then=affine(1, 1)):
        async with failing_scope(any_ctx) as scope:
            if why == "it only reads":
                event = scope.copyto(other, tensor)
                survivor = any_ctx.run_host(affine(2, 0), writes=[tensor])
            elif why == "all is overwritten":
                event = scope.run_host(affine(0, 9), writes=[tensor])
                survivor = any_ctx.fill(tensor, 4)
            else:
                event = scope.fill(tensor[:1], 9)
                survivor = any_ctx.copyto(other[1:], tensor[1:])
        await assert_withdrawn(event)
        await settled()
        assert not survivor.done  # it still follows what the withdrawn command followed
    await survivor
    expected = ([2, 2], [0, 2]) if why == "other bytes are read" else ([4, 4], [0, 0])
    assert (await values(tensor), await values(other)) == expected


@pytest.mark.parametrize("earlier", ["reads", "writes"])
@pytest.mark.parametrize("called", ["before", "after"])
async def test_order_is_kept_across_withdrawn_writers(any_ctx, earlier, called):
    tensor, seen = await ints(any_ctx, 1), []
    with Gate(lambda array: seen.extend(array.tolist())) as gate:
        any_ctx.run_host(gate, **{earlier: [tensor]})
        async with failing_scope(any_ctx) as scope:
            scope.fill(tensor, 2)
            scope.fill(tensor, 3)
            if called == "before":
                later = any_ctx.fill(tensor, 4)
        if called == "after":
            later = any_ctx.fill(tensor, 4)
        await settled()
        assert "held" in repr(later)
    assert await values(tensor) == [4]
    assert seen == [1]


async def test_a_command_that_only_a_withdrawn_one_held_up_starts(any_ctx):
    blocked, tensor = await ints(any_ctx, 1), await ints(any_ctx, 1)
    with held(any_ctx, blocked):
        async with failing_scope(any_ctx) as scope:
            scope.copyto(tensor, blocked)
            survivor = any_ctx.fill(tensor, 4)
        await survivor
        assert await values(tensor) == [4]


async def test_a_survivor_that_overwrites_a_part_leaves_the_rest_as_it_was(any_ctx):
    tensor = await ints(any_ctx, 1, 1)
    with held(any_ctx, tensor, then=affine(1, 1)):
        async with failing_scope(any_ctx) as scope:
            scope.fill(tensor, 9)
            any_ctx.fill(tensor[:1], 4)
    assert await values(tensor) == [4, 2]


async def test_a_withdrawn_fill_does_not_make_a_tensor_valid(any_ctx):
    tensor = await ints(any_ctx, 1)
    with held(any_ctx, tensor, then=explode):
        async with failing_scope(any_ctx) as scope:
            scope.fill(tensor, 9)
    with pytest.raises(InvalidObjectStateError, match="invalid"):
        await tensor.read()


async def test_waiters_learn_of_a_withdrawal_and_wait_for_ignores_it(any_ctx):
    async def wait(event):
        with pytest.raises(InvalidObjectStateError, match="withdrawn"):
            await event

    with held(any_ctx) as gate:
        async with other_tasks() as tasks, failing_scope(any_ctx) as scope:
            event = scope.run_host(explode, wait_for=[gate.event])
            tasks.start_soon(wait, event)
            await settled()
        await any_ctx.run_host(nothing, wait_for=[event])


async def test_a_failed_scope_does_not_wait_on_the_map_around_it(any_ctx):
    tensor = await ints(any_ctx, 1)
    async with tensor.map():
        with pytest.raises(Boom) as caught:
            async with any_ctx.open_scope() as scope:
                event = scope.fill(tensor, 9)
                raise Boom
    assert not hasattr(caught.value, "__notes__")
    await assert_withdrawn(event)
    assert await values(tensor) == [1]


async def test_what_a_survivor_needs_outlasts_a_scope_inside_the_map_that_holds_it(any_ctx):
    tensor, result = await ints(any_ctx, 1), await ints(any_ctx, 0)
    async with tensor.map() as array:
        async with failing_scope(any_ctx) as scope:
            middle = await ints(scope, 0)
            scope.copyto(middle, tensor)
            any_ctx.copyto(result, middle)
        array[0] = 2
    assert await values(result) == [2]
    assert middle.closed


async def test_a_full_queues_backlog_is_withdrawn(monkeypatch):
    status = DriverStatus(monkeypatch)
    async with Context() as ctx, other_tasks() as tasks:
        counter = await ints(ctx, 0)
        await (await ints(ctx, 7, 7)).aclose()  # its memory is the next to be used
        async with failing_scope(ctx) as scope:
            zeros = ctx.adopt(await scope.zeros(2, "i4"))
            status.stalled = True
            fills = [scope.fill(counter, number) for number in range(SHARE + 5)]
            await until(lambda: fills[SHARE - 1].cl_event is not None)
            resume = partial(setattr, status, "stalled", False)
            tasks.start_soon(once, lambda: is_closing(scope), resume)
        await assert_withdrawn(*fills[SHARE:])
        assert (await values(counter), await values(zeros)) == ([SHARE - 1], [0, 0])
