"""One task runs item after item, and nothing of one item may reach the next."""

import asyncio
import contextvars

import anyio
import anyio.lowlevel
import pytest

from aclasync import Executor, InvalidObjectStateError

from ...helpers.data import ints, values
from ...helpers.errors import Boom
from ...helpers.streams import collect, echo
from ...helpers.waiting import settled

VARIABLE = contextvars.ContextVar("variable", default="unset")


async def set_a_variable(scope, kept):
    VARIABLE.set("the item's")


async def start_a_task(scope, kept):
    async def task():
        await anyio.lowlevel.checkpoint()
        kept.append(lambda: None)

    scope.start_soon(task)


async def start_a_task_that_fails(scope, kept):
    async def task():
        raise Boom

    scope.start_soon(task)
    await anyio.sleep_forever()


async def cancel_and_return(scope, kept):
    scope.cancel_scope.cancel()


async def cancel_and_wait(scope, kept):
    scope.cancel_scope.cancel()
    await anyio.sleep_forever()


async def keep_the_cancel_scope(scope, kept):
    kept.append(scope.cancel_scope.cancel)


async def keep_the_scope(scope, kept):
    def misuse():
        scope.cancel_scope.cancel()
        with pytest.raises(InvalidObjectStateError):
            scope.start_soon(anyio.sleep_forever)

    kept.append(misuse)


async def cancel_as_it_closes(scope, kept):
    scope.on_close(lambda: scope.cancel_scope.cancel())


async def fail_a_command(scope, kept):
    scope.run_host(lambda: 1 / 0)


async def fail(scope, kept):
    raise Boom


MISCHIEF = [
    set_a_variable,
    start_a_task,
    start_a_task_that_fails,
    cancel_and_return,
    cancel_and_wait,
    keep_the_cancel_scope,
    keep_the_scope,
    cancel_as_it_closes,
    fail_a_command,
    fail,
]


async def bystander(scope, kept):
    for call in kept:
        call()
    await anyio.lowlevel.checkpoint()
    return VARIABLE.get(), await echo(scope, 7)


@pytest.mark.parametrize("mischief", MISCHIEF)
async def test_an_item_leaves_nothing_for_the_next(cpu_ctx, mischief):
    kept, token = [], VARIABLE.set("the caller's")
    items = [mischief, bystander] * 3
    async with cpu_ctx.stream(lambda scope, fn: fn(scope, kept), items, depth=1) as results:
        assert (await collect(results))[1::2] == [("the caller's", 7)] * 3
    assert mischief is not start_a_task or len(kept) == 3
    VARIABLE.reset(token)


def test_a_job_leaves_nothing_for_the_next():
    with Executor("cpu", max_workers=1) as executor:
        for mischief in MISCHIEF:
            executor.submit(mischief, kept := [])
            assert executor.submit(bystander, kept).result() == ("unset", 7)


async def test_a_map_that_an_item_leaves_open_is_not_the_next_items(cpu_ctx):
    tensor, opened, is_waiting = await ints(cpu_ctx, 1), [], anyio.Event()

    async def work(scope, item):
        if item == "read":
            is_waiting.set()
            return await values(tensor)  # Inside a map of its own this would be refused.
        opened.append(manager := tensor.map())
        (await manager.__aenter__())[:] = 2
        return None

    async with cpu_ctx.stream(work, ["map", "read"], depth=1) as results:
        await anext(results)
        await is_waiting.wait()
        await settled()
        await opened[0].__aexit__(None, None, None)
        assert await collect(results) == [[2]]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("when", ["it runs", "it has ended"])
async def test_cancelling_the_task_of_an_item_costs_no_other_item(cpu_ctx, when):
    tasks, may_go_on = [], anyio.Event()

    async def items():
        yield 0
        await may_go_on.wait()
        for number in range(1, 5):
            yield number

    async def work(scope, item):
        tasks.append(asyncio.current_task())
        if (item, when) == (0, "it runs"):
            await anyio.sleep_forever()
        return item

    outcomes = None
    async with cpu_ctx.stream(work, items()) as results:
        await settled()
        tasks[0].cancel()
        await settled()
        may_go_on.set()
        outcomes = await collect(results)
    assert outcomes == [RuntimeError if when == "it runs" else 0, 1, 2, 3, 4]
