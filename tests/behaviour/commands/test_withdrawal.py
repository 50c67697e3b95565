"""A scope that ends early takes back its held commands, but for those whose results last."""

import contextlib
from functools import partial

import anyio
import numpy as np
import pyopencl as cl
import pytest

from aclasync import Context, InvalidObjectStateError, Target

from ...helpers import knobs
from ...helpers.data import ints, values
from ...helpers.errors import Boom
from ...helpers.host_tasks import Gate, affine, explode, held, nothing
from ...helpers.patches import DriverStatus
from ...helpers.programs import SOURCE
from ...helpers.waiting import is_closing, once, other_tasks, settled, until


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


async def assert_invalid(tensor):
    with pytest.raises(InvalidObjectStateError, match=r"invalid.*scope ended early"):
        await tensor.read()


@contextlib.asynccontextmanager
async def mapped(tensor, then=nothing):
    """Hold up every later command on ``tensor`` with a map that no scope can wait for."""
    array = await tensor.map()
    yield
    then(array)
    await tensor.unmap(array)


@contextlib.asynccontextmanager
async def ending_early(parent, ending, *once_closing):
    async with other_tasks() as tasks:
        with contextlib.suppress(Boom), anyio.CancelScope() as outer:
            async with parent.open_scope() as scope:
                yield scope
                actions = [outer.cancel] * (ending == "cancel in teardown") + [*once_closing]
                if actions:
                    tasks.start_soon(once, lambda: is_closing(scope), *actions)
                if ending == "error":
                    raise Boom
                if ending != "cancel in teardown":
                    (outer if ending == "outer cancel" else scope.cancel_scope).cancel()


endings = pytest.mark.parametrize(
    "ending", ["error", "own cancel", "outer cancel", "cancel in teardown"]
)


@endings
async def test_commands_behind_a_map_are_withdrawn_and_spoil_nothing(any_ctx, ending):
    tensor, calls = await ints(any_ctx, 1), []
    async with mapped(tensor, then=affine(1, 1)):
        async with ending_early(any_ctx, ending) as scope:
            queue, own = await scope.queue(), await ints(scope, 5)
            events = [
                scope.fill(tensor, 9),
                queue.copyto(tensor, own),
                scope.run_host(calls.append, writes=[tensor]),
            ]
        assert own.closed
        await assert_withdrawn(*events)
    assert await values(tensor) == [2]
    assert calls == []


@endings
async def test_commands_whose_results_outlive_the_scope_run(any_ctx, ending):
    tensor, calls = await ints(any_ctx, 1), []
    with held(any_ctx, tensor, then=affine(1, 1)) as gate:
        async with ending_early(any_ctx, ending, gate.open) as scope:
            queue, own = await scope.queue(), await ints(scope, 5)
            result = await scope.empty(1, np.int32)
            queue.copyto(own, tensor)
            scope.run_host(affine(3, 0), writes=[own])
            queue.copyto(result, own)
            scope.run_host(affine(2, 0), writes=[tensor])
            needless = [scope.fill(own, 0), scope.run_host(calls.append, reads=[tensor])]
            any_ctx.adopt(result)
    await assert_withdrawn(*needless)
    assert (await values(tensor), await values(result), calls) == ([4], [6], [])


async def test_a_write_to_imported_memory_runs():
    mine = np.zeros(1, np.int32)
    with Gate() as gate:
        async with Context(Target.CPU) as ctx, failing_scope(ctx, gate) as scope:
            tensor = await scope.empty(1, np.int32, allocate=False)
            await tensor.import_memory(mine)
            scope.fill(tensor, 7, wait_for=[ctx.run_host(gate)])
    assert mine.tolist() == [7]


async def test_imported_memory_that_is_left_half_written_is_logged(cpu_ctx, caplog):
    other, mine = await ints(cpu_ctx, 1), np.zeros(1, np.int32)
    async with mapped(other), failing_scope(cpu_ctx) as scope:
        tensor = await scope.empty(1, np.int32, allocate=False, name="mine")
        await tensor.import_memory(mine)
        await scope.fill(tensor, 7)
        scope.copyto(tensor, other)
    assert "left tensor 'mine' partly written" in caplog.text


async def test_a_lasting_write_runs_if_only_a_needless_command_put_it_behind_a_map(any_ctx):
    blocked, tensor = await ints(any_ctx, 1), await ints(any_ctx, 1)
    async with mapped(blocked):
        async with failing_scope(any_ctx) as scope:
            needless = scope.run_host(nothing, reads=[blocked, tensor])
            scope.fill(tensor, 4)
        await assert_withdrawn(needless)
        assert await values(tensor) == [4]


@pytest.mark.parametrize("earlier", ["has run", "is held", "was a child's"])
async def test_a_result_that_is_cut_short_is_invalid(any_ctx, earlier):
    source, tensor = await ints(any_ctx, 5), await ints(any_ctx, 1, 1)
    with held(any_ctx, *[tensor[:1]] * (earlier == "is held")) as gate:
        async with mapped(source):
            async with failing_scope(any_ctx, gate if earlier == "is held" else None) as scope:
                if earlier == "was a child's":
                    async with scope.open_scope() as child:
                        child.fill(tensor[:1], 2)
                elif (event := scope.fill(tensor[:1], 2)) and earlier == "has run":
                    await event
                late = scope.copyto(tensor[1:], source)
            await assert_withdrawn(late)
            await assert_invalid(tensor)
    assert await values(tensor[:1]) == [2]
    any_ctx.fill(tensor[1:], 3)
    assert await values(tensor) == [2, 3]


@pytest.mark.parametrize("maker", ["empty", "zeros", "the parent's empty"])
async def test_a_tensor_with_no_earlier_contents_is_invalid(any_ctx, maker):
    source = await ints(any_ctx, 5)
    await (await ints(any_ctx, 777)).aclose()  # its memory is the next to be used
    async with mapped(source), failing_scope(any_ctx) as scope:
        make = any_ctx.empty if maker == "the parent's empty" else getattr(scope, maker)
        result = await make(1, np.int32)
        scope.copyto(result, source)
        any_ctx.adopt(result)
    await assert_invalid(result)


async def test_bytes_become_invalid_only_after_the_commands_before(any_ctx):
    tensor, copy = await ints(any_ctx, 1), await ints(any_ctx, 0)
    async with failing_scope(any_ctx) as scope:
        await scope.fill(tensor, 2)
        array = await tensor.map()
        any_ctx.copyto(copy, tensor)
        scope.fill(tensor, 4)
    array[0] = 3
    await tensor.unmap(array)
    assert await values(copy) == [3]
    await assert_invalid(tensor)


async def test_a_write_behind_a_pyopencl_event_is_withdrawn(ctx):
    tensor, never = await ints(ctx, 1), cl.UserEvent(ctx.cl_context)
    async with failing_scope(ctx) as scope:
        events = [scope.fill(tensor, 2, wait_for=[never]), scope.fill(tensor, 3)]
    never.set_status(cl.command_execution_status.COMPLETE)
    await assert_withdrawn(*events)
    assert await values(tensor) == [1]


async def test_running_work_is_waited_for_and_what_follows_it_is_withdrawn(device_ctx):
    program = await device_ctx.build(SOURCE)
    with Gate(affine(1, 1)) as gate:
        async with failing_scope(device_ctx, gate) as scope:
            tensor = await ints(scope, 1)
            running = scope.run_host(gate, writes=[tensor])
            launch = scope.launch(program.affine, tensor, 0, 0, global_size=1)
    await running
    await assert_withdrawn(launch)


async def test_a_kernel_that_the_driver_has_is_finished(device_ctx):
    program, tensor = await device_ctx.build(SOURCE), await ints(device_ctx, 1)
    async with failing_scope(device_ctx) as scope:
        launch = scope.launch(program.affine, tensor, 3, 0, global_size=1)
        await until(lambda: launch.cl_event is not None)
    assert launch.done
    assert await values(tensor) == [3]


async def test_what_a_survivor_needs_is_kept_through_any_number_of_steps(any_ctx):
    source, result = await ints(any_ctx, 1), await ints(any_ctx, 0)
    with held(any_ctx, source) as gate:
        async with failing_scope(any_ctx, gate) as scope:
            middle, unused = await ints(scope, 0), await ints(scope, 0)
            scope.copyto(middle, source)
            needless = scope.copyto(unused, middle)
            scope.run_host(affine(5, 0), writes=[middle])
            any_ctx.copyto(result, middle)
            too_late = scope.fill(middle, 9)
    await assert_withdrawn(needless, too_late)
    assert await values(result) == [5]


async def test_a_need_is_found_among_many_commands(any_ctx):
    source, result = await ints(any_ctx, 1), await any_ctx.zeros((200, 1), np.int32)
    with held(any_ctx, source) as gate:
        async with failing_scope(any_ctx, gate) as scope:
            rows = await scope.zeros((200, 1), np.int32)
            for row in rows:
                scope.copyto(row, source)
            any_ctx.copyto(result, rows)
    assert await values(result) == [[1]] * 200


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
    async with mapped(tensor, then=affine(1, 1)):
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
    blocked = await ints(any_ctx, 2)
    with Gate(lambda array: seen.extend(array.tolist())) as gate:
        any_ctx.run_host(gate, **{earlier: [tensor]})
        async with mapped(blocked), failing_scope(any_ctx) as scope:
            scope.copyto(tensor, blocked)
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
    async with mapped(blocked):
        async with failing_scope(any_ctx) as scope:
            scope.copyto(tensor, blocked)
            survivor = any_ctx.fill(tensor, 4)
        await survivor
        assert await values(tensor) == [4]


async def test_a_survivor_that_overwrites_a_part_leaves_the_rest_as_it_was(any_ctx):
    tensor = await ints(any_ctx, 1, 1)
    async with mapped(tensor, then=affine(1, 1)), failing_scope(any_ctx) as scope:
        scope.fill(tensor, 9)
        any_ctx.fill(tensor[:1], 4)
    assert await values(tensor) == [4, 2]


async def test_a_withdrawn_fill_does_not_make_a_tensor_valid(any_ctx):
    tensor = await ints(any_ctx, 1)
    async with mapped(tensor), failing_scope(any_ctx) as scope:
        any_ctx.run_host(explode, writes=[tensor])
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


@pytest.mark.parametrize("owner", ["the scope", "its parent"])
async def test_a_full_queues_backlog_runs_only_if_its_result_lasts(monkeypatch, owner):
    status, share = DriverStatus(monkeypatch), knobs.lane_share()
    async with Context() as ctx, other_tasks() as tasks:
        async with failing_scope(ctx) as scope:
            counter = await ints(scope if owner == "the scope" else ctx, 0)
            await (await ints(ctx, 7, 7)).aclose()  # its memory is the next to be used
            zeros = ctx.adopt(await scope.zeros(2, "i4"))
            status.stalled = True
            fills = [scope.fill(counter, number) for number in range(share + 5)]
            await until(lambda: fills[share // 3].cl_event is not None)
            await settled()
            taken = sum(fill.cl_event is not None for fill in fills)  # Markers take room too.
            assert taken <= share
            resume = partial(setattr, status, "stalled", False)
            tasks.start_soon(once, lambda: is_closing(scope), resume)
        assert await values(zeros) == [0, 0]
        await fills[taken - 1]
        if owner == "the scope":
            await assert_withdrawn(*fills[taken:])
        else:
            assert await values(counter) == [share + 4]


async def test_a_pyopencl_event_that_has_completed_holds_nothing_up(ctx):
    tensor, signal = await ints(ctx, 1), cl.UserEvent(ctx.cl_context)
    signal.set_status(cl.command_execution_status.COMPLETE)
    async with failing_scope(ctx) as scope:
        scope.fill(tensor, 2, wait_for=[signal])
    assert await values(tensor) == [2]
