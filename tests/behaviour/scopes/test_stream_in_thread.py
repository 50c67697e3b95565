"""Streams whose input blocks."""

import contextlib
import threading

import anyio
import numpy as np
import pytest

from aclasync import InvalidArgumentError

from ...helpers import knobs
from ...helpers.errors import Boom
from ...helpers.streams import collect, echo, slowly
from ...helpers.waiting import until


async def test_one_other_thread_opens_reads_and_closes_the_input(cpu_ctx):
    threads = set()

    def items():
        try:
            while True:
                threads.add(threading.current_thread())
                yield 1
        finally:
            threads.update([threading.current_thread(), "closed"])

    async with cpu_ctx.stream(echo, items(), in_thread=True) as results:
        assert [await anext(results) for _ in range(30)] == [1] * 30
    [thread] = threads - {"closed"}
    assert "closed" in threads
    assert not thread.is_alive()


async def test_results_come_while_it_blocks_and_the_block_waits_for_the_read(cpu_ctx):
    is_reading, may_go_on, steps = threading.Event(), threading.Event(), []

    def items():
        yield 1
        is_reading.set()
        may_go_on.wait()
        steps.append("read")
        yield 2

    async def let_go_once_it_is_left():
        await until(lambda: steps)
        may_go_on.set()

    cpu_ctx.start_soon(let_go_once_it_is_left)
    async with cpu_ctx.stream(echo, items(), in_thread=True) as results:
        assert await anext(results) == 1
        await until(is_reading.is_set)
        steps.append("leaving")
    assert steps == ["leaving", "read"]


@pytest.mark.parametrize("way_out", ["break", "error", "cancellation"])
async def test_a_read_that_does_not_return_is_left_to_its_thread(
    cpu_ctx, way_out, monkeypatch, caplog
):
    knobs.set_blocking_input_patience(monkeypatch, 0.01)
    may_go_on, threads = threading.Event(), []

    def items():
        try:
            yield 1
            threads.append(threading.current_thread())
            may_go_on.wait()
            yield 2
        finally:
            threads.append(threading.current_thread())
            raise Boom

    expected = pytest.raises(KeyError) if way_out == "error" else contextlib.nullcontext()
    with expected, anyio.CancelScope() as scope:
        async with cpu_ctx.stream(echo, items(), in_thread=True) as results:
            assert await anext(results) == 1
            await until(lambda: threads)
            if way_out == "error":
                raise KeyError
            if way_out == "cancellation":
                scope.cancel()
                await anext(results)
    [thread] = threads
    assert scope.cancelled_caught == (way_out == "cancellation")
    assert "its input still blocks" in caplog.text
    may_go_on.set()
    await until(lambda: not thread.is_alive())
    assert threads == [thread, thread]
    assert isinstance(caplog.records[-1].exc_info[1], Boom)


async def test_its_error_comes_in_its_place(cpu_ctx):
    def items():
        yield 0
        raise Boom

    async with cpu_ctx.stream(echo, items(), in_thread=True) as results:
        assert await anext(results) == 0
        with pytest.raises(Boom):
            await anext(results)
    with pytest.raises(InvalidArgumentError, match="plain iterable"):
        cpu_ctx.stream(echo, slowly([]), in_thread=True)


@pytest.mark.parametrize("is_recorded", [False, True])
async def test_a_buffer_that_it_refills_is_not_overwritten_under_an_item(ctx, is_recorded):
    def frames():
        frame = np.empty(1000, np.int32)
        for n in range(40):
            frame[:] = n
            yield frame

    async def round_trip(scope, frame):
        return await (await scope.upload(frame)).read()

    fn = await ctx.record(round_trip, next(frames())) if is_recorded else round_trip
    async with ctx.stream(fn, frames(), in_thread=True) as results:
        assert [set(frame) for frame in await collect(results)] == [{n} for n in range(40)]
