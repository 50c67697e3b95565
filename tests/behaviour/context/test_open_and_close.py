"""A context with no block: `Context.open` and `Context.aclose`."""

import asyncio
import contextvars
import gc

import anyio
import pytest

from aclasync import (
    Context,
    InvalidObjectStateError,
    LeakError,
    Target,
    UnsupportedTargetError,
)

from ...helpers.host_tasks import Gate
from ...helpers.waiting import until


async def crash():
    raise KeyError("in the background")


async def test_one_task_opens_it_another_uses_it_and_a_third_closes_it(any_options):
    ctx = Context(**any_options)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(ctx.open)
    tensor = await ctx.upload([1, 2])
    assert (await tensor.read()).tolist() == [1, 2]
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(ctx.aclose)
        tasks.start_soon(ctx.aclose)
    assert (ctx.closed, tensor.closed) == (True, True)
    await ctx.aclose()
    with pytest.raises(InvalidObjectStateError):
        await ctx.zeros(1, "i4")


async def test_it_outlives_the_cancel_scope_that_it_was_opened_in():
    with anyio.CancelScope() as scope:
        ctx = await Context(Target.CPU).open()
        scope.cancel()
        await anyio.sleep_forever()
    gc.collect()
    await ctx.zeros(1, "i4")
    await ctx.aclose()


async def test_its_callbacks_see_the_context_variables_of_the_opener():
    variable, seen = contextvars.ContextVar("variable"), []
    variable.set("set")
    ctx = await Context(Target.CPU).open()
    ctx.on_close(lambda: seen.append(variable.get(None)))
    await ctx.aclose()
    assert seen == ["set"]


async def test_closing_waits_for_tasks():
    ctx, may_end = await Context(Target.CPU).open(), anyio.Event()
    ctx.start_soon(may_end.wait)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(ctx.aclose)
        await anyio.wait_all_tasks_blocked()
        await ctx.zeros(1, "i4")
        may_end.set()
    assert ctx.closed


async def test_a_failure_to_open_is_raised_by_open_alone():
    ctx = Context(device="no such device")
    with pytest.raises(UnsupportedTargetError, match="no such device"):
        await ctx.open()
    await ctx.aclose()


async def test_a_leak_is_raised_once_and_not_logged(caplog):
    ctx = await Context(Target.CPU).open()
    (await ctx.empty(1, "i4", name="lost")).retain()
    with pytest.raises(LeakError, match="'lost'"):
        await ctx.aclose()
    await ctx.aclose()
    assert not caplog.records


async def test_after_a_task_has_failed_each_call_says_why(caplog):
    ctx = await Context(Target.CPU).open()
    ctx.start_soon(crash)
    await until(lambda: ctx.closed)
    assert "in the background" in caplog.text

    causes = []
    for call in (lambda: ctx.zeros(1, "i4"), ctx.open_scope, ctx.queue):
        with pytest.raises(InvalidObjectStateError, match="in the background") as refusal:
            await call()
        causes.append(refusal.value.__cause__)
    with pytest.RaisesGroup(KeyError) as death:
        await ctx.aclose()
    assert set(causes) == {death.value}
    await ctx.aclose()


async def test_after_a_task_has_failed_its_resources_say_why_too():
    ctx = await Context(Target.CPU).open()
    tensor = await ctx.zeros(1, "i4")
    ctx.start_soon(crash)
    with pytest.RaisesGroup(KeyError):
        await ctx.aclose()
    for call in (tensor.read, ctx.finish):
        with pytest.raises(InvalidObjectStateError, match="in the background"):
            await call()


async def test_after_its_cancel_scope_was_cancelled_calls_say_so():
    ctx = await Context(Target.CPU).open()
    ctx.cancel_scope.cancel()
    await until(lambda: ctx.closed)
    with pytest.raises(InvalidObjectStateError, match="cancelled"):
        await ctx.zeros(1, "i4")
    await ctx.aclose()


async def test_a_cancelled_open_leaves_nothing_open():
    ctx = Context(Target.CPU)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await ctx.open()
    assert scope.cancelled_caught
    assert ctx.closed or "not open" in repr(ctx)
    await ctx.aclose()


async def test_a_cancelled_aclose_cancels_tasks_and_waits_for_running_work():
    ctx, cancelled, seen = await Context(Target.CPU).open(), anyio.Event(), []

    async def endless():
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    async def close():
        with anyio.CancelScope() as scope:
            scope.cancel()
            await ctx.aclose()
        seen.append((scope.cancelled_caught, ctx.closed))

    ctx.start_soon(endless)
    async with anyio.create_task_group() as tasks:
        with Gate() as gate:
            ctx.run_host(gate)
            await until(gate.entered.is_set)
            tasks.start_soon(close)
            await cancelled.wait()
            assert not seen
    assert seen == [(True, True)]


async def test_a_cancelled_aclose_leaves_the_error_for_the_next():
    ctx = await Context(Target.CPU).open()
    ctx.start_soon(crash)
    await until(lambda: ctx.closed)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await ctx.aclose()
    assert scope.cancelled_caught
    with pytest.RaisesGroup(KeyError):
        await ctx.aclose()


@pytest.mark.parametrize("nested", [False, True])
async def test_one_of_its_own_tasks_may_close_it(nested):
    async def close_from_a_child():
        async with ctx.open_scope() as scope:
            scope.start_soon(ctx.aclose)

    ctx = await Context(Target.CPU).open()
    ctx.start_soon(close_from_a_child if nested else ctx.aclose)
    await until(lambda: ctx.closed)
    await ctx.aclose()


async def test_an_aclose_inside_a_child_scope_can_be_cancelled():
    ctx = await Context(Target.CPU).open()
    async with ctx.open_scope() as scope:
        scope.cancel_scope.cancel()
        await ctx.aclose()
    await ctx.aclose()
    assert ctx.closed


async def test_the_two_ways_to_open_do_not_mix():
    opened = await Context(Target.CPU).open()
    async with Context(Target.CPU) as entered:
        for call in (opened.open, opened.__aenter__, entered.open):
            with pytest.raises(InvalidObjectStateError, match="entered before"):
                await call()
        for ctx in (entered, Context(Target.CPU)):
            with pytest.raises(InvalidObjectStateError, match=r"Context\(\).open\(\)"):
                await ctx.aclose()
    await entered.aclose()
    await opened.zeros(1, "i4")
    await opened.aclose()


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_a_loop_that_ends_closes_it(backend):
    async def main():
        ctx = await Context(Target.CPU).open()
        ctx.start_soon(anyio.sleep_forever)
        return ctx, await ctx.zeros(1, "i4")

    ctx, tensor = anyio.run(main, backend=backend)
    assert (ctx.closed, tensor.closed) == (True, True)
    anyio.run(ctx.aclose, backend=backend)


def test_open_ends_if_asyncio_cancels_every_task_at_once():
    async def main():
        opening = asyncio.create_task(Context(Target.CPU).open())
        await asyncio.sleep(0)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await opening

    asyncio.run(main())
