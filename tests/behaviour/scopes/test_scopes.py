"""Scopes as nurseries and as owners: how they end, and what comes out of them."""

import anyio
import numpy as np
import pytest
import trio

from aclasync import (
    Context,
    InvalidArgumentError,
    InvalidObjectStateError,
    LeakError,
    Target,
)

from ...helpers.data import ints, values
from ...helpers.errors import Boom, notes
from ...helpers.host_tasks import Gate, affine, explode, held, nothing
from ...helpers.waiting import is_closing, once, other_tasks, settled, until


@pytest.fixture(params=["context", "child"])
def new_scope(request, cpu_ctx):
    """Makes either kind of scope, since the rules are the same."""
    return cpu_ctx.open_scope if request.param == "child" else lambda: Context(Target.CPU)


async def fail():
    raise Boom


async def test_an_error_is_bare_if_no_task_was_started(new_scope):
    error = Boom()
    with pytest.raises(Boom) as caught:
        async with new_scope():
            raise error
    assert caught.value is error
    assert (error.__context__, notes(error)) == (None, "")


@pytest.mark.parametrize("task_has_ended", [False, True])
async def test_an_error_is_in_a_group_if_a_task_was_ever_started(new_scope, task_has_ended):
    with pytest.RaisesGroup(Boom):
        async with new_scope() as scope:
            scope.start_soon(anyio.sleep, 0 if task_has_ended else float("inf"))
            await settled()
            raise Boom


async def test_a_failed_task_cancels_the_rest_and_errors_are_collected(new_scope):
    async def fail_when_cancelled():
        try:
            await anyio.sleep_forever()
        finally:
            raise KeyError

    with pytest.RaisesGroup(Boom, KeyError):
        async with new_scope() as scope:
            scope.start_soon(fail_when_cancelled)
            await settled()
            scope.start_soon(fail)
            await anyio.sleep_forever()
    assert scope.closed


async def test_tasks_of_a_child_do_not_make_its_parent_wrap_errors(new_scope):
    with pytest.raises(Boom):
        async with new_scope() as scope:
            async with scope.open_scope() as child:
                child.start_soon(anyio.sleep, 0)
            raise Boom


async def test_start_returns_what_the_task_reports(new_scope):
    async def serve(scope, task_status):
        task_status.started(await ints(scope, 5))
        await anyio.sleep_forever()

    async with new_scope() as scope:
        tensor = await scope.start(serve, scope)
        assert await values(tensor) == [5]
        scope.cancel_scope.cancel()
    assert scope.cancel_scope.cancelled_caught
    assert tensor.closed


async def test_tasks_may_use_the_scope_after_its_body_has_ended(new_scope):
    seen = []

    async def work(scope, more):
        await settled()
        async with scope.open_scope() as child:
            seen.extend(await values(scope.adopt(await ints(child, more))))
        if more:
            scope.start_soon(work, scope, more - 1)

    async with new_scope() as scope:
        scope.start_soon(work, scope, 2)
    assert seen == [2, 1, 0]


async def test_tasks_then_children_then_resources_youngest_first(any_ctx):
    log = []

    async def note(scope, name):
        resource = await (scope.queue() if name == "queue" else scope.zeros(2, "i4"))
        resource.on_close(lambda: log.append(name))
        return resource

    async def task(scope):
        async with scope.open_scope() as child:
            await note(child, "the child's")
            await settled()
        log.append("task")

    async with any_ctx.open_scope() as scope:
        scope.on_close(lambda: log.append("scope"))
        await note(scope, "oldest")
        scope.start_soon(task, scope)
        await note(scope, "queue")
        await note(scope, "youngest")
    assert log == ["the child's", "task", "youngest", "queue", "oldest", "scope"]


async def test_closing_order_is_not_the_order_in_which_work_ends(any_ctx):
    log = []
    with Gate() as gate:
        async with other_tasks() as tasks, any_ctx.open_scope() as scope:
            old, young = await ints(scope, 1), await ints(scope, 2)
            old.on_close(lambda: log.append("old"))
            young.on_close(lambda: log.append("young"))
            quick = scope.fill(old, 0)
            scope.run_host(gate, writes=[young])
            tasks.start_soon(once, lambda: quick.done and is_closing(scope), gate.open)
    assert log == ["young", "old"]


async def test_a_scope_that_ends_normally_runs_all_its_commands(any_ctx):
    result = await ints(any_ctx, 1, 2)
    with held(any_ctx, result) as gate:
        async with other_tasks() as tasks, any_ctx.open_scope() as scope:
            event = scope.run_host(affine(3, 1), writes=[result])
            tasks.start_soon(once, lambda: is_closing(scope), gate.open)
    assert event.done
    assert await values(result) == [4, 7]


async def test_a_teardown_error_is_a_note_on_the_error_in_flight(new_scope):
    error = KeyError()
    with pytest.raises(KeyError) as caught:
        async with new_scope() as scope:
            (await ints(scope, 1, name="kept")).retain()
            (await ints(scope, 1)).on_close(explode)
            raise error
    assert caught.value is error
    assert "LeakError: tensor 'kept'" in notes(error)
    assert "Boom: it went wrong" in notes(error)


async def test_a_teardown_error_is_a_note_on_a_group_too(new_scope):
    with pytest.RaisesGroup(Boom) as caught:
        async with new_scope() as scope:
            (await ints(scope, 1)).retain()
            scope.start_soon(fail)
    assert "LeakError" in notes(caught.value)


async def test_of_several_teardown_errors_one_is_raised_and_the_rest_are_counted(new_scope):
    with pytest.raises(LeakError, match="'29'") as caught:
        async with new_scope() as scope:
            for number in range(30):
                (await ints(scope, 1, name=str(number))).retain()
    assert "'28'" in notes(caught.value)
    assert "9 more errors" in notes(caught.value)


async def test_teardown_errors_are_a_group_if_a_task_was_started(new_scope):
    with pytest.RaisesGroup(LeakError, Boom):
        async with new_scope() as scope:
            scope.start_soon(anyio.sleep, 0)
            (await ints(scope, 1)).retain()
            scope.run_host(explode)


async def test_a_teardown_error_is_raised_once_the_scope_has_caught_its_cancellation(new_scope):
    with pytest.raises(LeakError):
        async with new_scope() as scope:
            (await ints(scope, 1)).retain()
            scope.cancel_scope.cancel()
            await anyio.sleep_forever()


async def test_a_teardown_error_is_logged_if_a_cancellation_goes_on(new_scope, caplog):
    with anyio.CancelScope() as outer:
        async with new_scope() as scope:
            (await ints(scope, 1)).retain()
            outer.cancel()
            await anyio.sleep_forever()
    assert outer.cancelled_caught
    assert [record.exc_info[0] for record in caplog.records] == [LeakError]


async def test_a_scope_callback_runs_once_and_its_error_comes_out(new_scope):
    log = []
    with pytest.raises(Boom):
        async with new_scope() as scope:
            scope.on_close(lambda: log.append(("first", scope.closed)))
            scope.on_close(explode)
            scope.on_close(lambda: log.append(("last", scope.closed)))
            assert not scope.closed
    scope.on_close(lambda: log.append("late"))
    assert log == [("last", True), ("first", True), "late"]


USES = {
    "zeros": lambda scope, t: scope.zeros(1, "i4"),
    "empty": lambda scope, t: scope.empty(1, "i4"),
    "upload": lambda scope, t: scope.upload([1]),
    "empty_pinned": lambda scope, t: scope.empty_pinned(1, "i4"),
    "queue": lambda scope, t: scope.queue(),
    "fill": lambda scope, t: scope.fill(t, 1),
    "copyto": lambda scope, t: scope.copyto(t, t),
    "run_host": lambda scope, t: scope.run_host(nothing),
    "finish": lambda scope, t: scope.finish(),
    "adopt": lambda scope, t: scope.adopt(t),
    "start_soon": lambda scope, t: scope.start_soon(fail),
    "start": lambda scope, t: scope.start(fail),
    "open_scope": lambda scope, t: scope.open_scope().__aenter__(),
    "reserve": lambda scope, t: scope.open_scope(reserve=1).__aenter__(),
    "stream": lambda scope, t: scope.stream(fail, []).__aenter__(),
}


async def test_a_scope_refuses_every_call_before_and_after_its_block(cpu_ctx, new_scope):
    tensor = await ints(cpu_ctx, 1)
    scope = new_scope()
    for use in USES.values():
        with pytest.raises(InvalidObjectStateError, match="async with"):
            await use(scope, tensor)
    async with scope:
        pass
    for use in USES.values():
        with pytest.raises(InvalidObjectStateError) as caught:
            await use(scope, tensor)
        assert isinstance(caught.value, trio.ClosedResourceError)
    assert cpu_ctx.refcount == 1


async def test_a_scope_is_entered_once_and_with_async_with(new_scope):
    scope = new_scope()
    with pytest.raises(InvalidObjectStateError, match="async with"), scope:
        pass
    async with scope:
        with pytest.raises(InvalidObjectStateError, match="entered before"):
            await scope.__aenter__()
        assert await values(await ints(scope, 3)) == [3]
    with pytest.raises(InvalidObjectStateError, match="entered before"):
        await scope.__aenter__()


async def test_adopt_hands_a_result_up_through_any_number_of_scopes(any_ctx):
    async with any_ctx.open_scope() as top:
        async with top.open_scope() as middle, middle.open_scope() as bottom:
            result, scratch = await ints(bottom, 1, 2), await ints(bottom, 0)
            bottom.run_host(affine(2, 0), writes=[result])
            view = result[1:]
            assert top.adopt(view) is view
        assert scratch.closed
        assert await values(result) == [2, 4]
    assert result.closed


async def test_an_adopted_resource_closes_by_its_age(any_ctx):
    log = []
    async with any_ctx.open_scope() as scope:
        async with scope.open_scope() as child:
            tensors = [await ints(owner, 0) for owner in (scope, child, scope)]
            scope.adopt(tensors[1])
        for age, tensor in enumerate(tensors):
            tensor.on_close(lambda age=age: log.append(age))
    assert log == [2, 1, 0]


async def test_an_adopted_queue_works_on_and_reports_to_its_new_scope(any_ctx):
    with pytest.raises(Boom):
        async with any_ctx.open_scope() as scope:
            with Gate(explode) as gate:
                async with scope.open_scope() as child:
                    queue = await child.queue()
                    queue.run_host(gate)
                    scope.adopt(queue)
                tensor = await ints(scope, 1)
                await queue.fill(tensor, 2)
                assert await values(tensor) == [2]
    assert queue.closed


async def test_adopt_takes_only_an_open_resource_from_below(cpu_ctx):
    above = await ints(cpu_ctx, 1)
    async with cpu_ctx.open_scope() as scope, cpu_ctx.open_scope() as sibling:
        for tensor in (above, await ints(sibling, 1)):
            with pytest.raises(InvalidArgumentError, match="not inside"):
                scope.adopt(tensor)
        with pytest.raises(InvalidArgumentError, match="ndarray"):
            scope.adopt(np.zeros(1))
        own = await ints(scope, 1)
        assert scope.adopt(own) is own
    with pytest.raises(InvalidObjectStateError, match="closed"):
        cpu_ctx.adopt(own)
    assert not above.closed


async def test_a_parent_waits_for_a_child_that_a_foreign_task_has_open(new_scope):
    log, go_on = [], anyio.Event()

    async def visit(parent, shared, task_status):
        async with parent.open_scope() as child:
            task_status.started()
            await go_on.wait()
            with pytest.raises(InvalidObjectStateError, match="ended"):
                await parent.open_scope().__aenter__()
            async with child.open_scope() as grandchild:
                grandchild.fill(shared, 9)
            log.append(await values(shared))

    async with other_tasks() as tasks, new_scope() as parent:
        shared = await ints(parent, 1)
        shared.on_close(lambda: log.append("closed"))
        await tasks.start(visit, parent, shared)
        tasks.start_soon(once, lambda: True, go_on.set)
    assert log == [[9], "closed"]


@pytest.mark.parametrize("ending", ["error", "cancel", "cancel while it waits"])
async def test_a_parent_that_ends_early_cancels_foreign_children(new_scope, ending):
    log = []

    async def visit(parent, depth, task_status):
        with pytest.raises(InvalidObjectStateError, match="parent ended early"):
            async with parent.open_scope() as child:
                (await ints(child, 1)).on_close(lambda: log.append(depth))
                if depth < 2:
                    await tasks.start(visit, child, depth + 1)
                task_status.started()
                await anyio.sleep_forever()

    async with other_tasks() as tasks:
        try:
            async with new_scope() as parent:
                (await ints(parent, 1)).on_close(lambda: log.append(0))
                await tasks.start(visit, parent, 1)
                if ending == "error":
                    raise Boom
                if ending == "cancel":
                    parent.cancel_scope.cancel()
                else:
                    tasks.start_soon(once, lambda: True, parent.cancel_scope.cancel)
        except Boom:
            log.append("error")
    assert log == [2, 1, 0, *["error"] * (ending == "error")]


async def test_one_context_serves_scopes_from_any_task(any_options):
    """As in a server: one task keeps the context open, and no request is its descendant."""
    answers, stop = {}, anyio.Event()

    async def lifespan(task_status):
        async with Context(**any_options) as context:
            task_status.started(context)
            await stop.wait()

    async def request(number):
        try:
            async with context.open_scope() as scope:
                tensor = await ints(scope, number)
                scope.run_host(explode if number == 3 else affine(2, 1), writes=[tensor])
                if number == 5:
                    scope.cancel_scope.cancel()
                answers[number] = await values(tensor)
        except InvalidObjectStateError as error:
            answers[number] = type(error.__cause__)

    async with other_tasks() as server:
        context = await server.start(lifespan)
        async with other_tasks() as requests:
            for number in range(7):
                requests.start_soon(request, number)
        after = context.statistics()
        stop.set()
    assert answers == {0: [1], 1: [3], 2: [5], 3: Boom, 4: [9], 6: [13]}
    assert (after.live_resources, after.open_scopes, after.bytes_in_use) == (0, 0, 0)


@pytest.mark.parametrize("call", ["zeros", "upload", "queue"])
@pytest.mark.parametrize("turns", range(4))
async def test_a_resource_in_the_making_does_not_outlive_its_scope(any_ctx, call, turns):
    made = []

    async def make(scope):
        try:
            made.append(await USES[call](scope, None))
        except InvalidObjectStateError:
            made.append(None)

    async with other_tasks() as tasks, any_ctx.open_scope() as scope:
        tasks.start_soon(make, scope)
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
    await until(lambda: made)
    assert made[0] is None or made[0].closed
    assert any_ctx.refcount == 0
