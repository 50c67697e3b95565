"""``stream``: order, depth, errors, inputs, early ends and memory."""

import contextlib
import itertools
import logging

import anyio
import anyio.lowlevel
import numpy as np
import pytest

from aclasync import Context, InvalidArgumentError, InvalidObjectStateError, OutOfMemoryError

from ...helpers import knobs
from ...helpers.data import ints, values
from ...helpers.errors import Boom, notes
from ...helpers.host_tasks import Gate, explode
from ...helpers.programs import SOURCE
from ...helpers.streams import collect, echo, slowly
from ...helpers.waiting import once, other_tasks, settled, until

ITEM = 16 * 1024  # bytes


def counting(taken, stop=None):
    for number in itertools.islice(itertools.count(), stop):
        taken.append(number)
        yield number


async def test_results_come_in_input_order_though_items_end_in_reverse(any_ctx):
    ended = [anyio.Event() for _ in range(4)]

    async def work(scope, item):
        scope.on_close(ended[item].set)
        if item < 3:
            await ended[item + 1].wait()
        return await echo(scope, item)

    async with any_ctx.stream(work, range(4)) as results:
        async for item in results:
            assert all(event.is_set() for event in ended)
            assert (item, any_ctx.refcount) == (0, 0)
            break
        assert await collect(results) == [1, 2, 3]
        assert await collect(results) == []


async def test_items_use_a_shared_program_and_hand_tensors_up(device_ctx):
    program, offset = await device_ctx.build(SOURCE), await ints(device_ctx, 100)

    async def work(scope, item):
        tensor = await ints(scope, item)
        scope.launch(program.add_to, tensor, offset, global_size=1)
        return device_ctx.adopt(tensor)

    async with device_ctx.stream(work, range(12), depth=3) as results:
        assert [await values(tensor) async for tensor in results] == [[100 + n] for n in range(12)]


@pytest.mark.parametrize("count", [0, 1, 20])
@pytest.mark.parametrize("kind", [list, iter, slowly])
async def test_any_iterable_will_do(cpu_ctx, kind, count):
    async with cpu_ctx.stream(echo, kind(range(count))) as results:
        assert [item async for item in results] == list(range(count))


@pytest.mark.parametrize(("options", "depth"), [({"depth": 1}, 1), ({"depth": 3}, 3), ({}, 8)])
async def test_depth_items_run_and_more_are_taken_only_as_results_go(cpu_ctx, options, depth):
    taken, go = [], anyio.Event()

    async def work(scope, item):
        await go.wait()

    async with cpu_ctx.stream(work, counting(taken), **options) as results:
        await settled()
        assert len(taken) == cpu_ctx.statistics().open_scopes == depth
        go.set()
        for consumed in range(3):
            await settled()
            assert len(taken) == depth + consumed
            await anext(results)


async def test_a_result_does_not_wait_for_a_slow_input(cpu_ctx):
    async def live_feed():
        yield 1
        await anyio.sleep_forever()

    async with cpu_ctx.stream(echo, live_feed()) as results:
        assert await anext(results) == 1


async def test_an_items_error_is_bare_and_in_its_place(any_ctx):
    async def work(scope, item):
        if item == 1:
            raise KeyError
        if item == 3:
            scope.run_host(explode)  # which only the end of the item's scope reports
        if item == 4:
            raise StopAsyncIteration
        return await echo(scope, item)

    async with any_ctx.stream(work, range(6)) as results:
        assert await collect(results) == [0, KeyError, 2, Boom, RuntimeError, 5]


async def test_an_error_leaves_the_block_bare_with_notes_on_those_behind_it(cpu_ctx):
    async def work(scope, item):
        raise [Boom(), KeyError("later")][item]

    with pytest.raises(Boom) as caught:
        async with cpu_ctx.stream(work, range(2)) as results:
            await settled()
            await anext(results)
    assert "KeyError: 'later'" in notes(caught.value)


@pytest.mark.parametrize("kind", [iter, slowly])
async def test_an_error_of_the_input_comes_after_the_items_before_it(cpu_ctx, kind):
    items = (1 // (2 - n) for n in range(5))
    async with cpu_ctx.stream(echo, kind(items)) as results:
        assert await collect(results) == [0, 1, ZeroDivisionError]


async def test_a_base_exception_of_an_item_ends_the_stream(cpu_ctx):
    class Stop(BaseException):
        pass

    async def work(scope, item):
        if item:
            raise Stop
        await anyio.sleep_forever()

    with pytest.raises(Stop):
        async with cpu_ctx.stream(work, range(2)) as results:
            await anext(results)


@pytest.mark.parametrize("ending", ["break", "error", "cancel"])
async def test_leaving_early_cancels_the_items_and_waits_for_their_work(any_ctx, ending):
    events, taken = [], []

    async def work(scope, item):
        if item:
            events.append(scope.run_host(gate, writes=[await ints(scope, item)]))
            await anyio.sleep_forever()

    with Gate() as gate:
        async with other_tasks() as tasks:
            with contextlib.suppress(Boom), anyio.CancelScope() as cancelled:
                async with any_ctx.stream(work, counting(taken), depth=3) as results:
                    async for _ in results:
                        await until(lambda: len(events) == 3)
                        tasks.start_soon(once, lambda: "closing" in any_ctx.describe(), gate.open)
                        if ending == "break":
                            break
                        if ending == "error":
                            raise Boom
                        cancelled.cancel()
            assert cancelled.cancelled_caught == (ending == "cancel")
            assert all(event.done for event in events)
    assert (taken, any_ctx.refcount) == ([0, 1, 2, 3], 0)


async def test_errors_of_items_that_were_never_reached_are_logged(cpu_ctx, caplog):
    async def work(scope, item):
        return 1 / (1 - item)

    async with cpu_ctx.stream(work, range(3)) as results:
        await settled()
        assert await anext(results) == 1
    [record] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "item 1" in record.getMessage()
    assert record.exc_info[0] is ZeroDivisionError


async def test_a_cancelled_wait_loses_no_result(cpu_ctx):
    async with cpu_ctx.stream(echo, range(3)) as results:
        for item in range(3):
            for _ in range(2):
                with anyio.CancelScope() as cancelled:
                    cancelled.cancel()
                    await anext(results)
                await settled()
            assert await anext(results) == item


async def test_several_tasks_may_consume_one_stream(cpu_ctx):
    seen = []

    async def consume():
        seen.extend(await collect(results))

    async with cpu_ctx.stream(echo, range(20)) as results, other_tasks() as tasks:
        for _ in range(3):
            tasks.start_soon(consume)
    assert sorted(seen) == list(range(20))


async def test_streams_chain_and_nest(cpu_ctx):
    async def total(scope, count):
        async with scope.stream(echo, range(count), depth=2) as parts:
            return sum([part async for part in parts])

    async with cpu_ctx.stream(echo, range(5)) as first, cpu_ctx.stream(total, first) as second:
        assert await collect(second) == [0, 0, 1, 3, 6]


async def test_misuse_is_refused(cpu_ctx):
    for fn, items, depth in [(None, [], 1), (echo, 3, 1), (echo, [], 0), (echo, [], 1.5)]:
        with pytest.raises(InvalidArgumentError):
            cpu_ctx.stream(fn, items, depth=depth)
    stream = cpu_ctx.stream(echo, [1])
    with pytest.raises(InvalidObjectStateError, match="async with"):
        await anext(stream)
    async with stream:
        with pytest.raises(InvalidObjectStateError, match="entered before"):
            await stream.__aenter__()
    with pytest.raises(InvalidObjectStateError, match="ended"):
        await anext(stream)


@pytest.mark.parametrize("reserve", [0, ITEM])
async def test_twenty_times_the_limit_flows_through_as_deep_as_fits(
    any_options, reserve, monkeypatch
):
    knobs.set_turn(monkeypatch, 0)  # Otherwise an item may end before the next has begun.
    open_scopes = []

    async def work(scope, item):
        source = await scope.upload(np.full(ITEM // 2, item, np.uint8))
        await anyio.lowlevel.checkpoint()
        copy = await scope.empty(source.shape, source.dtype)
        scope.copyto(copy, source)
        open_scopes.append(ctx.statistics().open_scopes)
        return set(await values(copy))

    async with (
        Context(**any_options, memory_limit=3 * ITEM) as ctx,
        ctx.stream(work, range(60), reserve=reserve) as results,
    ):
        assert await collect(results) == [{item} for item in range(60)]
    assert max(open_scopes) == 3
    assert ctx.statistics().peak_bytes <= 3 * ITEM


async def test_items_wait_for_each_others_memory_when_they_grow(any_options):
    """The first item is small, so the stream starts more large ones than fit together."""

    async def work(scope, size):
        await scope.zeros(size, np.uint8)
        return size

    sizes = [2, *[ITEM] * 7]
    async with (
        Context(**any_options, memory_limit=2 * ITEM) as ctx,
        ctx.stream(work, sizes) as results,
    ):
        assert await collect(results) == sizes


async def test_a_new_tensor_waits_for_a_result_that_nobody_took(any_options):
    async def work(scope, item):
        result = ctx.adopt(await scope.zeros(ITEM, np.uint8))
        ctx.run_host(gate, writes=[result])
        return result

    async with Context(**any_options, memory_limit=ITEM) as ctx, other_tasks() as tasks:
        with Gate() as gate:
            async with ctx.stream(work, [0]):
                await until(gate.entered.is_set)
                await settled()
            tasks.start_soon(once, lambda: True, gate.open)
            assert (await ctx.empty(ITEM, np.uint8)).nbytes == ITEM


async def test_an_item_that_cannot_fit_fails_alone(any_options):
    async def work(scope, count):
        return len([await scope.zeros(ITEM, np.uint8) for _ in range(count)])

    async with (
        Context(**any_options, memory_limit=4 * ITEM) as ctx,
        ctx.stream(work, [1, 1, 5, 1]) as results,
    ):
        assert await collect(results) == [1, 1, OutOfMemoryError, 1]


@pytest.mark.parametrize(("count", "outcome"), [(4, 4), (5, OutOfMemoryError)])
async def test_tensors_that_are_set_aside_count_towards_their_own_item(any_options, count, outcome):
    """Whether an item fits must not depend on whether another one has displaced its tensors."""
    is_full, is_displaced = anyio.Event(), anyio.Event()

    async def work(scope, role):
        if role == "large":
            tensors = [await scope.zeros(ITEM, np.uint8) for _ in range(3)]
            is_full.set()
            await is_displaced.wait()
            return len(tensors + [await scope.zeros(ITEM, np.uint8) for _ in range(count - 3)])
        if role == "displacing":
            await is_full.wait()
            await scope.zeros(3 * ITEM, np.uint8)
            assert ctx.statistics().bytes_set_aside == 2 * ITEM
            is_displaced.set()
        return role

    async with (
        Context(**any_options, memory_limit=4 * ITEM) as ctx,
        ctx.stream(work, ["first", "displacing", "large"]) as results,
    ):
        assert await collect(results) == ["first", "displacing", outcome]
