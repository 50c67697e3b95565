"""Refcounts, early closing, leaks, and arrays that users keep."""

import anyio
import numpy as np
import pytest
import trio

from aclasync import Context, InvalidArgumentError, InvalidObjectStateError, LeakError

from ...helpers.data import ints, values
from ...helpers.errors import Boom, here
from ...helpers.host_tasks import Gate, explode, held, nothing
from ...helpers.programs import SOURCE
from ...helpers.waiting import is_closing, once, other_tasks, until


async def test_refcount_counts_commands_maps_and_retains(any_ctx):
    tensor = await ints(any_ctx, 1, 2)
    view = tensor[1:]
    assert tensor.refcount == 0
    assert view.retain() is view
    async with tensor.map():
        assert tensor.refcount == 2
        any_ctx.copyto(tensor[:1], view)  # one command, however often it names the tensor
        assert (tensor.refcount, view.refcount) == (3, 3)
    await any_ctx.finish()
    assert tensor.refcount == 1
    tensor.release()
    assert (view.refcount, view.closed) == (0, False)


async def test_commands_hold_their_queue_and_program(ctx):
    program, queue, tensor = await ctx.build(SOURCE), await ctx.queue(), await ints(ctx, 1)
    async with tensor.borrow():
        assert tensor.refcount == 1
        event = queue.launch(program.affine, tensor, 2, 0, global_size=1)
        assert (program.refcount, queue.refcount, tensor.refcount) == (1, 1, 2)
    await event
    assert (program.refcount, queue.refcount, tensor.refcount) == (0, 0, 0)


async def test_the_context_counts_what_users_made_in_any_scope(any_ctx):
    tensor = await ints(any_ctx, 1, 2)
    async with any_ctx.open_scope() as scope:
        kept = [await scope.queue(), tensor[:1], await scope.empty_pinned(4, "u1")]
        assert any_ctx.refcount == 2
    assert kept[0].closed
    assert any_ctx.refcount == 1
    await tensor.aclose()
    assert any_ctx.refcount == 0


async def test_release_needs_a_retain(any_ctx):
    tensor = await ints(any_ctx, 1)
    with held(any_ctx, tensor):
        with pytest.raises(InvalidObjectStateError, match="no retain"):
            tensor.release()
        assert tensor.refcount == 1


async def test_callbacks_run_once_the_latest_first_when_it_is_really_gone(any_ctx):
    log = []
    async with any_ctx.open_scope() as scope:
        tensor = await ints(scope, 1)
        tensor.on_close(lambda: log.append(("first", any_ctx.statistics().bytes_in_use)))
        tensor[:].on_close(lambda: log.append(("second", tensor.closed)))
        await tensor.aclose()
        await tensor.aclose()
    tensor.on_close(lambda: log.append("late"))
    assert log == [("second", True), ("first", 0), "late"]


async def test_a_failing_callback_stops_nothing_and_comes_out_of_the_scope(any_ctx):
    log = []
    with pytest.raises(Boom):
        async with any_ctx.open_scope() as scope:
            older, tensor = await ints(scope, 1), await ints(scope, 1)
            tensor.on_close(lambda: log.append("called"))
            tensor.on_close(explode)
    assert log == ["called"]
    assert older.closed


async def test_a_callback_may_release_an_older_resource(any_ctx):
    async with any_ctx.open_scope() as scope:
        table, user = await ints(scope, 1), await ints(scope, 1)
        user.on_close(table.retain().release)
    assert table.closed


@pytest.mark.parametrize("callback", [None, anyio.sleep_forever])
async def test_a_callback_is_a_plain_function(cpu_ctx, callback):
    for thing in (cpu_ctx, await ints(cpu_ctx, 1)):
        with pytest.raises(InvalidArgumentError, match="plain function"):
            thing.on_close(callback)


@pytest.mark.parametrize("by", ["aclose", "the scope's end"])
async def test_closing_refuses_new_uses_and_waits_for_those_of_any_queue(any_ctx, by):
    result = await ints(any_ctx, 0)

    def look():
        assert not tensor.closed
        with pytest.raises(InvalidObjectStateError, match="closing"):
            any_ctx.fill(tensor, 1)
        with pytest.raises(InvalidObjectStateError, match="closing"):
            tensor.retain()

    with held(any_ctx, result) as gate:
        async with other_tasks() as tasks, any_ctx.open_scope() as scope:
            tensor = await ints(scope, 7)
            copy = any_ctx.copyto(result, tensor)
            tasks.start_soon(once, lambda: is_closing(tensor), look, gate.open)
            if by == "aclose":
                await tensor.aclose()
                assert tensor.closed
    assert tensor.closed
    assert copy.done
    assert await values(result) == [7]


async def test_a_closed_queue_and_program_still_run_what_they_had(ctx):
    program, queue, tensor = await ctx.build(SOURCE), await ctx.queue(), await ints(ctx, 3)
    with held(ctx, tensor) as gate:
        queue.launch(program.affine, tensor, 2, 1, global_size=1)
        async with other_tasks() as tasks:
            tasks.start_soon(program.aclose)
            tasks.start_soon(queue.aclose)
            await once(lambda: is_closing(program) and is_closing(queue), gate.open)
    assert (program.closed, queue.closed) == (True, True)
    assert await values(tensor) == [7]
    with pytest.raises(trio.ClosedResourceError, match="program"):
        ctx.launch(program.affine, tensor, 2, 1, global_size=1)
    with pytest.raises(trio.ClosedResourceError, match="queue"):
        queue.fill(tensor, 0)


async def test_a_cancelled_aclose_still_closes_when_the_work_ends(any_ctx):
    tensor = await ints(any_ctx, 1)
    with held(any_ctx, tensor) as gate:
        with anyio.CancelScope() as cancelled:
            cancelled.cancel()
            await tensor.aclose()
        assert cancelled.cancelled_caught
        assert not tensor.closed
    await gate.event
    assert tensor.closed


@pytest.mark.parametrize("holder", ["retain", "map"])
@pytest.mark.parametrize("by", ["aclose", "the scope's end"])
async def test_a_leak_names_the_resource_its_holder_and_its_line(any_ctx, holder, by):
    with pytest.raises(LeakError) as caught:
        async with any_ctx.open_scope() as scope:
            older = await ints(scope, 1)
            tensor, made_at = await scope.zeros(2, "i4", name="frame"), here()
            younger = await ints(scope, 1)
            hold, held_at = tensor.retain() if holder == "retain" else await tensor.map(), here()
            if by == "aclose":
                await tensor.aclose()
    for part in ("'frame'", holder, made_at, held_at):
        assert part in str(caught.value)
    assert not hasattr(caught.value, "__notes__")  # it is reported once
    assert (older.closed, tensor.closed, younger.closed) == (True, False, True)
    with pytest.raises(InvalidObjectStateError, match="closing"):
        await tensor.read()
    if holder == "retain":
        tensor.release()
    else:
        hold[...] = 1
        await tensor.unmap(hold)
    assert tensor.closed


async def test_an_open_borrow_is_a_leak_too(ctx):
    done = anyio.Event()

    async def borrow(tensor, task_status):
        async with tensor.borrow():
            task_status.started()
            await done.wait()

    async with other_tasks() as tasks:
        with pytest.raises(LeakError, match="borrow"):
            async with ctx.open_scope() as scope:
                tensor = await ints(scope, 1)
                await tasks.start(borrow, tensor)
        assert not tensor.closed
        done.set()
    assert tensor.closed


async def test_a_leak_closes_only_at_its_last_release(any_ctx):
    tensor = (await ints(any_ctx, 1)).retain().retain()
    with pytest.raises(LeakError, match="and 1 more"):
        await tensor.aclose()
    tensor.release()
    assert not tensor.closed
    tensor.release()
    assert tensor.closed
    with pytest.raises(InvalidObjectStateError, match="closed"):
        tensor.release()


async def test_a_leak_closes_with_the_context_at_the_latest(any_options):
    log = []
    async with Context(**any_options) as ctx:
        with pytest.raises(LeakError):
            async with ctx.open_scope() as scope:
                retained, mapped = (await ints(scope, 1)).retain(), await ints(scope, 2)
                array = await mapped.map()
                retained.on_close(lambda: log.append("retained"))
                mapped.on_close(lambda: log.append("mapped"))
        assert log == []
    assert log == ["mapped", "retained"]
    assert not array.flags.writeable
    assert (ctx.refcount, ctx.statistics().bytes_in_use) == (0, 0)


@pytest.mark.parametrize("whose", ["the scope's", "the context's"])
async def test_commands_behind_a_leaked_map_do_not_hang_the_teardown(any_options, whose):
    async with Context(**any_options) as ctx:
        with pytest.raises(LeakError, match="map"):
            async with ctx.open_scope() as scope:
                tensor = await ints(scope, 1)
                await tensor.map()
                event = (scope if whose == "the scope's" else ctx).fill(tensor, 2)
    with pytest.raises(InvalidObjectStateError, match="withdrawn"):
        await event
    assert tensor.closed


async def test_a_map_that_was_waiting_when_its_tensor_began_to_close_is_refused(any_ctx):
    tensor = await ints(any_ctx, 1)

    async def map_it():
        with pytest.raises(InvalidObjectStateError, match="clos"):
            await tensor.map()

    with held(any_ctx, tensor) as gate:
        async with other_tasks() as tasks:
            tasks.start_soon(map_it)
            await until(lambda: tensor.refcount == 2)
            tasks.start_soon(once, lambda: is_closing(tensor), gate.open)
            await tensor.aclose()
    assert tensor.closed


async def test_use_after_close_is_also_a_closed_resource_error(any_ctx):
    tensor, other = await ints(any_ctx, 1), await ints(any_ctx, 1)
    view, mapping = tensor[:], tensor.map()
    await view.aclose()
    for use in (
        tensor.read,
        tensor.map,
        tensor.retain,
        tensor.readonly,
        mapping.__aenter__,
        lambda: tensor.write([1]),
        lambda: tensor[0],
        lambda: any_ctx.fill(view, 0),
        lambda: any_ctx.copyto(other, tensor),
        lambda: any_ctx.run_host(nothing, reads=[tensor]),
    ):
        with pytest.raises(InvalidObjectStateError, match="is closed") as caught:
            await use()
        assert isinstance(caught.value, trio.ClosedResourceError)
    assert (tensor.shape, other.refcount) == ((1,), 0)


async def test_use_with_another_context_is_an_invalid_argument(any_ctx, any_options):
    ours = await ints(any_ctx, 1)
    async with Context(**any_options) as other:
        theirs = await ints(other, 1)
        for use in (
            lambda: any_ctx.fill(theirs, 0),
            lambda: any_ctx.copyto(ours, theirs),
            lambda: any_ctx.run_host(nothing, writes=[theirs]),
            lambda: any_ctx.adopt(theirs),
            lambda: any_ctx.fill(ours, 0, wait_for=[other.fill(theirs, 0)]),
        ):
            with pytest.raises(InvalidArgumentError, match="another context"):
                use()
    assert await values(ours) == [1]


@pytest.mark.parametrize("size", [16, 1 << 18])
@pytest.mark.parametrize("source", ["map", "empty_pinned", "host task"])
async def test_a_kept_array_shares_memory_with_no_later_tensor(any_options, source, size):
    async with Context(**any_options) as ctx:
        async with ctx.open_scope() as scope:
            tensor = await scope.zeros(size, np.int32)
            if source == "map":
                async with tensor.map() as array:
                    pass
                assert not array.flags.writeable
            elif source == "host task":
                with Gate(lambda view: arrays.append(view)) as gate:
                    arrays = []
                    event = scope.run_host(gate, writes=[tensor])
                await event
                array = arrays.pop()
            else:
                array = await scope.empty_pinned(size, np.int32)
        kept = array[1:]  # a view alone is enough
        del array
        before = kept.copy()
        for _ in range(2):
            later = await ctx.upload(np.full(size, 0x5A5A5A5A, np.int32))
            async with later.map() as array:
                assert not np.shares_memory(kept, array)
            assert not np.shares_memory(kept, await later.read())
            assert not np.shares_memory(kept, await ctx.empty_pinned(size, np.int32))
    np.testing.assert_array_equal(kept, before)
