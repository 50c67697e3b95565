"""Streams, failures and cancellations leave nothing behind that would keep users' tensors."""

import asyncio
import gc
import logging
import traceback
import weakref

import anyio
import numpy as np
import pytest

from aclasync import Context, Executor, InvalidObjectStateError, OutOfMemoryError

from ...helpers.host_tasks import held
from ...helpers.waiting import settled, until

UNIT = 1024
LIMIT = 4 * UNIT


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


class Local:
    """It stands for whatever the cancelled code has in its variables."""


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize("options", [{}, {"in_thread": True}, {"reserve": UNIT}], ids=str)
async def test_a_stream_that_has_ended_lets_go_of_its_input_and_function(is_recorded, options):
    async def job(frame):
        dark = await ctx.zeros(3 * UNIT, np.uint8)

        async def work(scope, frame):
            scope.copyto(dark[:4], await scope.upload(frame))

        fn = await ctx.record(work, frame) if is_recorded else work
        async with ctx.stream(fn, iter([frame] * 3), **options) as results:
            assert [result async for result in results] == [None] * 3
        return weakref.ref(frame)

    async with Context(memory_limit=LIMIT) as ctx:
        frames = [await job(np.ones(4, np.uint8)) for _ in range(3)]
        await ctx.empty(LIMIT, np.uint8)
        assert [frame() is None for frame in frames] == [True] * 3


def test_so_does_an_executors_stream():
    async def total(scope, frame):
        return frame.sum()

    def job(frame):
        with executor.stream(total, [frame]) as results:
            assert list(results) == [4]
        return weakref.ref(frame)

    with Executor() as executor:
        frame = job(np.ones(4))
        executor.run(lambda ctx: settled())
        assert frame() is None


async def a_tensor(ctx):
    await ctx.empty(2 * UNIT, np.uint8)


async def a_nested_reservation(ctx):
    async with ctx.open_scope(reserve=UNIT) as outer, outer.open_scope(reserve=UNIT) as inner:
        _own = await inner.empty(UNIT, np.uint8)
        async with inner.open_scope(reserve=UNIT):
            pass


@pytest.mark.parametrize("ask", [a_tensor, a_nested_reservation])
async def test_a_job_that_ran_out_of_memory_leaves_its_room_to_the_next(ask):
    async def job():
        _table = await ctx.empty(3 * UNIT, np.uint8)
        await ask(ctx)

    async with Context(memory_limit=LIMIT) as ctx:
        with pytest.raises(OutOfMemoryError):
            await job()
        assert (await ctx.empty(LIMIT, np.uint8)).nbytes == LIMIT


def fail(*arrays):
    raise KeyError("no such frame")


class Unreadable:
    shape, dtype = (3 * UNIT,), np.dtype(np.uint8)

    def __array__(self, dtype=None, copy=None):
        fail()

    def __getitem__(self, key):
        fail()


async def an_awaited_task(ctx, tensor):
    await ctx.run_host(fail, writes=[tensor])


async def a_task_with_a_closure(ctx, tensor):
    ctx.run_host(lambda array: fail(tensor), writes=[tensor])
    await ctx.finish()


async def a_task_in_a_scope(ctx, tensor):
    async with ctx.open_scope() as scope:
        scope.run_host(fail, writes=[tensor])


async def a_read_behind_a_task(ctx, tensor):
    ctx.run_host(fail, writes=[tensor])
    await tensor.read()


async def a_map_behind_a_task(ctx, tensor):
    ctx.run_host(fail, writes=[tensor])
    await tensor.map()


async def an_upload(ctx, tensor):
    await ctx.upload(Unreadable())


async def a_write(ctx, tensor):
    await tensor.write(Unreadable())


async def items_that_all_fail(ctx, tensor):
    async def item(scope, number):
        fail(tensor)

    async with ctx.stream(item, range(3)) as results:
        try:
            await anext(results)
        finally:
            await settled()


FAILURES = [
    an_awaited_task,
    a_task_with_a_closure,
    a_task_in_a_scope,
    a_read_behind_a_task,
    a_map_behind_a_task,
    an_upload,
    a_write,
    items_that_all_fail,
]


@pytest.fixture
def no_log(monkeypatch):
    monkeypatch.setattr(logging.getLogger("aclasync"), "disabled", True)  # A record keeps errors.


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("reserve", [0, LIMIT])
async def test_a_job_that_has_failed_leaves_its_room_to_the_next(no_log, failure, reserve):
    async def job():
        await failure(ctx, await ctx.zeros(3 * UNIT, np.uint8))

    async with Context(memory_limit=LIMIT) as ctx:
        with pytest.raises((KeyError, InvalidObjectStateError)):
            await job()
        await settled()
        async with ctx.open_scope(reserve=reserve) as scope:
            assert (await scope.empty(LIMIT, np.uint8)).nbytes == LIMIT


async def test_only_the_latest_failed_jobs_keep_their_variables():
    async def job():
        references.append(weakref.ref(_local := Local()))
        await an_awaited_task(ctx, await ctx.zeros(4, np.uint8))

    references, errors = [], []
    async with Context() as ctx:
        for _ in range(50):
            try:
                await job()
            except KeyError as error:
                errors.append(error)
        assert [each() is not None for each in references] == [False] * 18 + [True] * 32
    assert all("in fail" in "".join(traceback.format_exception(error)) for error in errors)


async def read(scope, tensor):
    return await tensor.read()


async def a_read(ctx, tensor, local):
    await tensor.read()


async def a_map(ctx, tensor, local):
    async with tensor.map():
        pass


async def the_end_of_a_scope(ctx, tensor, local):
    async with ctx.open_scope() as scope:
        scope.fill(tensor, 1)


async def the_end_of_a_scope_with_a_running_host_task(ctx, tensor, local):
    async with ctx.open_scope() as scope:
        scope.run_host(ctx.gate, writes=[await scope.zeros(4, np.int32)])


async def the_end_of_a_scope_with_a_child(ctx, tensor, local):
    async def child(parent, *, task_status):
        with pytest.raises(InvalidObjectStateError, match="parent ended early"):
            async with parent.open_scope():
                task_status.started()
                await anyio.sleep_forever()

    async with ctx.open_scope() as scope:
        await ctx.start(child, scope)


async def an_item(ctx, tensor, local):
    async def item(scope, local):
        await tensor.read()

    async with ctx.stream(item, [local]) as results:
        await anext(results)


async def a_recorded_item(ctx, tensor, local):
    async with ctx.stream(ctx.recording, [tensor]) as results:
        await anext(results)


async def an_input(ctx, tensor, local):
    async def items(local):
        yield await tensor.read()

    async with ctx.stream(read, items(local)) as results:
        await anext(results)


async def a_recording(ctx, tensor, local):
    await ctx.recording(tensor)


WAITS = [
    a_read,
    a_map,
    the_end_of_a_scope,
    the_end_of_a_scope_with_a_running_host_task,
    the_end_of_a_scope_with_a_child,
    an_item,
    a_recorded_item,
    an_input,
    a_recording,
]


async def is_freed_at_once(wait, cancel_later):
    """Cancel ``wait`` once it sleeps, and say whether its variables go with no collector."""

    async def interrupt(cancel):
        await settled()
        cancel()
        await settled()
        gate.open()

    async with Context() as ctx:
        tensor, local = await ctx.zeros(4, np.int32), Local()
        ctx.recording = await ctx.record(read, tensor)
        references = weakref.ref(local), weakref.ref(view := tensor[:])
        with held(ctx, tensor) as gate:
            ctx.gate = gate
            await until(gate.entered.is_set)
            await cancel_later(wait(ctx, view, local), lambda c: ctx.start_soon(interrupt, c))
        del local, view
        await ctx.finish()
        await settled()
        return all(each() is None for each in references)


@pytest.mark.parametrize("wait", WAITS)
async def test_a_cancel_scope_leaves_no_cycle(wait):
    async def cancel_later(work, arrange):
        with anyio.CancelScope() as scope:
            arrange(scope.cancel)
            await work
        assert scope.cancelled_caught

    assert await is_freed_at_once(wait, cancel_later)


@pytest.mark.parametrize("wait", WAITS)
def test_nor_does_the_cancelling_of_an_asyncio_task(wait):
    async def cancel_later(work, arrange):
        arrange(asyncio.current_task().cancel)
        with pytest.raises(asyncio.CancelledError):
            await work
        asyncio.current_task().uncancel()

    assert asyncio.run(is_freed_at_once(wait, cancel_later))
