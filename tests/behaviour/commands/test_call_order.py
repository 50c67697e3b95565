"""Results are those of call order, and a held command holds up only its dependants."""

import anyio
import numpy as np
import pytest

import aclasync
from aclasync import Context, InvalidObjectStateError

from ...helpers.data import ints, values
from ...helpers.errors import Boom
from ...helpers.host_tasks import Gate, affine, held, nothing
from ...helpers.programs import SOURCE
from ...helpers.waiting import other_tasks, settled, until


async def test_kernels_host_tasks_and_copies_on_many_queues_keep_call_order(device_ctx):
    program = await device_ctx.build(SOURCE)
    expected = np.arange(12, dtype=np.int32).reshape(3, 4)
    tensors = [await device_ctx.upload(row) for row in expected]
    rng = np.random.default_rng(5)
    async with device_ctx.open_scope() as scope:
        queues = [device_ctx, scope, await scope.queue(), await scope.queue()]
        for step in range(120):
            queue, (a, b, _) = queues[rng.integers(4)], rng.permutation(3)
            match rng.integers(6):
                case 0:
                    queue.run_host(affine(-1, step), writes=[tensors[a]])
                    expected[a] = step - expected[a]
                case 1:
                    queue.copyto(tensors[a], tensors[b])
                    expected[a] = expected[b]
                case 2 | 3:
                    queue.launch(program.affine, tensors[a], -1, step, global_size=4)
                    expected[a] = step - expected[a]
                case _:
                    queue.launch(program.add_to, tensors[a], tensors[b], global_size=4)
                    expected[a] += expected[b]
        assert [await values(tensor) for tensor in tensors] == expected.tolist()


@pytest.mark.parametrize(
    ("first", "second", "conflict"),
    [
        ("reads", "reads", False),
        ("reads", "writes", True),
        ("writes", "reads", True),
        ("writes", "writes", True),
    ],
)
async def test_only_readers_run_side_by_side(any_ctx, first, second, conflict):
    tensor, queue = await ints(any_ctx, 1), await any_ctx.queue()
    with Gate() as gate:
        any_ctx.run_host(gate, **{first: [tensor]})
        event = queue.run_host(nothing, **{second: [tensor]})
        assert ("held" in repr(event)) == conflict
        if not conflict:
            await event
    await event


async def test_a_held_command_holds_up_only_its_dependants(any_ctx):
    blocked, copy, free = [await ints(any_ctx, n) for n in (1, 2, 3)]
    with held(any_ctx, blocked, then=affine(1, 10)):
        dependant = any_ctx.copyto(copy, blocked)
        await any_ctx.fill(free, 4)  # on the same queue
        assert await values(free) == [4]
        assert not dependant.done
    assert await values(copy) == [11]


async def test_an_async_call_takes_its_place_when_it_starts_to_run(any_ctx):
    tensor, seen = await ints(any_ctx, 0), {}

    async def read(name):
        seen[name] = await values(tensor)

    async def look(name):
        async with tensor.map("r") as array:
            seen[name] = array.tolist()

    async def call(tasks, fn, *args):
        """Start a task, and let it run only as far as its first yield."""
        started = anyio.Event()

        async def task():
            started.set()
            await fn(*args)

        tasks.start_soon(task)
        await started.wait()

    async with other_tasks() as tasks:
        with held(any_ctx, tensor, then=affine(1, 1)):
            await call(tasks, read, "before")
            await call(tasks, tensor.write, [5])
            any_ctx.run_host(affine(2, 0), writes=[tensor])
            await call(tasks, look, "between")
            any_ctx.fill(tensor, 7)
            await call(tasks, read, "after")
    assert seen == {"before": [1], "between": [10], "after": [7]}


@pytest.mark.parametrize("mode", ["r", "w", "rw"])
async def test_a_map_holds_what_conflicts_with_it(any_ctx, mode):
    tensor, copy = await ints(any_ctx, 1), await ints(any_ctx, 0)
    async with tensor.map(mode) as array:
        reader, writer = any_ctx.copyto(copy, tensor), any_ctx.fill(tensor, 9)
        if mode == "r":
            await reader
        else:
            await settled()
            assert not reader.done
            array[0] = 2
        assert not writer.done
        assert array[0] != 9
    assert await values(copy) == [1 if mode == "r" else 2]
    assert await values(tensor) == [9]


async def test_a_task_may_wait_on_an_unscoped_map_that_another_task_ends(any_ctx):
    tensor = await ints(any_ctx, 1)
    array = await tensor.map()

    async def unmap():
        await settled()
        array[0] = 2
        await tensor.unmap(array)

    async with other_tasks() as tasks:
        tasks.start_soon(unmap)
        assert await values(tensor) == [2]


async def test_a_task_may_wait_on_the_scoped_map_of_another(any_ctx):
    tensor, other = await ints(any_ctx, 1), await ints(any_ctx, 1)

    async def edit(task_status):
        async with tensor.map() as array:
            task_status.started()
            await settled()
            array[0] = 2

    async with other_tasks() as tasks, other.map():
        await tasks.start(edit)
        assert await values(tensor) == [2]


async def test_a_writable_map_is_written_back_on_error(any_ctx):
    tensor = await ints(any_ctx, 1)
    with pytest.raises(Boom):
        async with tensor.map() as array:
            array[0] = 2
            raise Boom
    assert await values(tensor) == [2]


async def through_another_tensor(ctx, tensor):
    other = await ints(ctx, 0)
    ctx.copyto(other, tensor)
    await other.read()


async def through_wait_for(ctx, tensor):
    await ctx.run_host(nothing, wait_for=[ctx.run_host(nothing, reads=[tensor])])


async def finish(ctx, tensor):
    ctx.run_host(nothing, reads=[tensor])
    await ctx.finish()


async def close_a_dependant(ctx, tensor):
    other = await ints(ctx, 0)
    ctx.copyto(other, tensor)
    await other.aclose()


async def end_a_scope_with_a_held_command(ctx, tensor):
    async with ctx.open_scope() as scope:
        scope.copyto(await ints(scope, 0), tensor)


async def end_a_scope_whose_tensor_a_held_command_uses(ctx, tensor):
    async with ctx.open_scope() as scope:
        ctx.copyto(await ints(scope, 0), tensor)


@pytest.mark.parametrize(
    "wait",
    [
        pytest.param(lambda ctx, tensor: tensor.read(), id="read"),
        pytest.param(lambda ctx, tensor: tensor.write([9]), id="write"),
        pytest.param(lambda ctx, tensor: tensor.map("r"), id="map"),
        pytest.param(lambda ctx, tensor: ctx.run_host(nothing, reads=[tensor]), id="event"),
        pytest.param(
            lambda ctx, tensor: aclasync.wait(ctx.run_host(nothing, reads=[tensor])), id="wait"
        ),
        through_another_tensor,
        through_wait_for,
        finish,
        close_a_dependant,
        end_a_scope_with_a_held_command,
        end_a_scope_whose_tensor_a_held_command_uses,
    ],
)
async def test_waiting_on_ones_own_map_is_an_error_and_not_a_hang(any_ctx, wait):
    tensor = await ints(any_ctx, 1, name="frame")
    async with tensor.map() as array:
        with pytest.raises(InvalidObjectStateError, match=r"map of tensor 'frame'.*same task"):
            await wait(any_ctx, tensor)
        array[0] = 2
    assert await values(tensor) == [2]


async def test_a_reader_behind_a_writer_waits_even_on_a_read_only_map(any_ctx):
    tensor = await ints(any_ctx, 1)
    async with tensor.map("r"):
        async with tensor.map("r") as again:
            assert again.tolist() == await values(tensor) == [1]
        any_ctx.fill(tensor, 2)
        with pytest.raises(InvalidObjectStateError, match="same task"):
            await tensor.read()
    assert await values(tensor) == [2]


async def test_views_that_do_not_overlap_do_not_conflict(any_ctx):
    tensor = await ints(any_ctx, 1, 2, 3, 4)
    with held(any_ctx, tensor[:2], then=affine(10, 0)):
        await any_ctx.fill(tensor[2:], 7)
        assert await values(tensor[2:]) == [7, 7]
        straddling = any_ctx.run_host(affine(1, 1), writes=[tensor[1:3]])
        assert "held" in repr(straddling)
        assert await values(tensor[3:]) == [7]
    assert await values(tensor) == [10, 21, 8, 7]


async def test_views_off_the_alignment_keep_order_with_their_base(device_ctx):
    program, queue = await device_ctx.build(SOURCE), await device_ctx.queue()
    tensor = await ints(device_ctx, 1, 2, 3, 4)
    device_ctx.launch(program.affine, tensor, 2, 0, global_size=4)
    queue.launch(program.affine, tensor[1:3], 1, 100, global_size=2)
    device_ctx.launch(program.add_to, tensor[3:], tensor[1:2], global_size=1)
    assert await values(tensor) == [2, 104, 106, 112]


async def test_an_empty_launch_does_nothing_but_keeps_its_place(device_ctx):
    program, tensor = await device_ctx.build(SOURCE), await ints(device_ctx, 1)
    with held(device_ctx, tensor):
        event = device_ctx.launch(program.affine, tensor, 0, 0, global_size=0)
        await settled()
        assert not event.done
    await event
    assert await values(tensor) == [1]


async def test_a_command_on_an_empty_tensor_keeps_its_place_behind_wait_for(any_ctx):
    empty = await any_ctx.zeros((0, 3), np.int32)
    with held(any_ctx) as gate:
        event = any_ctx.fill(empty, 1, wait_for=[gate.event])
        await settled()
        assert not event.done
    await event
    assert (await empty.read()).shape == (0, 3)


async def test_finish_waits_for_its_own_queue_so_far(any_ctx):
    queue, finished = await any_ctx.queue(), anyio.Event()

    async def finish():
        await queue.finish()
        finished.set()

    async with other_tasks() as tasks:
        with held(any_ctx), held(queue) as earlier:
            tasks.start_soon(finish)
            await settled()
            with held(queue):
                assert not finished.is_set()
                earlier.open()
                await finished.wait()


async def test_a_long_chain_of_held_commands_needs_no_recursion(any_ctx):
    a, b = await ints(any_ctx, 1), await ints(any_ctx, 0)
    async with a.map() as array:
        for _ in range(550):
            any_ctx.copyto(b, a)
            any_ctx.copyto(a, b)
        array[0] = 5
    assert await values(b) == [5]


async def test_past_max_pending_a_call_is_refused_and_says_to_await(any_options):
    async with Context(**any_options, max_pending=4) as ctx:
        tensor = await ints(ctx, 0)
        with held(ctx, tensor):
            for _ in range(3):
                ctx.run_host(affine(1, 1), writes=[tensor])
            with pytest.raises(InvalidObjectStateError, match="max_pending: await"):
                ctx.fill(tensor, 100)
            assert ctx.statistics().pending_commands == tensor.refcount == 4
        await ctx.finish()
        ctx.run_host(affine(1, 1), writes=[tensor])
        assert await values(tensor) == [4]


@pytest.mark.parametrize("work", ["kernels", "host tasks"])
async def test_a_loop_that_never_awaits_still_makes_progress(work):
    async with Context(max_pending=8) as ctx:
        program, tensor = await ctx.build(SOURCE), await ints(ctx, 0)
        accepted = 0
        while accepted < 40:
            try:
                if work == "kernels" or accepted % 4:
                    ctx.launch(program.affine, tensor, 1, 1, global_size=1)
                else:
                    ctx.run_host(affine(1, 1), writes=[tensor])
                accepted += 1
            except InvalidObjectStateError:
                assert ctx.statistics().pending_commands == 8
        assert await values(tensor) == [40]


async def test_held_commands_start_though_nobody_awaits_them(any_ctx):
    a, b = await ints(any_ctx, 1), await ints(any_ctx, 0)
    with Gate() as last:
        with held(any_ctx, a):
            any_ctx.copyto(b, a)
            any_ctx.run_host(last, reads=[b])
        await until(last.entered.is_set)


async def test_one_event_may_set_hundreds_of_scopes_going(ctx):
    rows = await ctx.zeros((400, 1), "i4")

    async def job(number):
        async with ctx.open_scope() as scope:
            scope.fill(rows[number], number)

    async with ctx.open_scope() as jobs, rows.map():
        for number in range(400):
            jobs.start_soon(job, number)
        await until(lambda: rows.refcount == 401)
    assert await values(rows) == [[number] for number in range(400)]
