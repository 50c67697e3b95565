"""A later item's host task may wait for an earlier item, or the consumer, that needs its room."""

import threading

import anyio
import numpy as np
import pytest

from aclasync import Context

from ...helpers import gpu as helpers
from ...helpers.host_tasks import HOST_TASK_THREADS, Boom, Gate
from ...helpers.streams import collect
from ...helpers.waiting import settled

UNIT = 512
LIMIT = 11 * UNIT
device = helpers.impatient_device
pytestmark = pytest.mark.usefixtures("device")


async def in_order(ctx, later, asker="an item"):
    """Return the result of ``later(scope, x, wait)``. It has the room that the asker needs."""

    async def ask(scope):
        await has_room.wait()
        await settled()
        await (await scope.zeros(8 * UNIT, np.uint8)).aclose()
        has_asked.set()

    async def work(scope, number):
        if number == 1 and asker == "an item":
            await ask(scope)
        elif number == 2:
            x = await scope.upload(np.ones(6 * UNIT, np.uint8))
            has_room.set()
            return await later(scope, x, has_asked.wait)

    has_room, has_asked = anyio.Event(), threading.Event()
    async with ctx.stream(work, range(3)) as results:
        try:
            await anext(results)
            if asker == "the consumer":
                await ask(ctx)
            return (await collect(results))[1]
        finally:
            has_asked.set()


@pytest.mark.parametrize("asker", ["an item", "the consumer"])
async def test_what_it_writes_before_and_after_its_wait_is_kept(asker):
    async def later(scope, x, wait):
        def work(source, target):
            target[:UNIT] += 1
            wait()
            target[UNIT:] += 2 * source
            return "done"

        assert await scope.run_host(work, reads=[x[:UNIT]], writes=[x[4 * UNIT :]]) == "done"
        scope.copyto(y := await scope.empty(3 * UNIT, np.uint8), x[3 * UNIT :])
        return (await y.read())[::UNIT].tolist()

    async with Context(memory_limit=LIMIT) as ctx:
        assert await in_order(ctx, later, asker) == [1, 2, 3]
    assert ctx.statistics().peak_bytes <= LIMIT


@pytest.mark.parametrize("how", ["plainly", "adopted", "in a reservation", "by the context"])
async def test_its_item_may_be_ending(how):
    async def later(scope, x, wait):
        if how == "adopted":
            ctx.adopt(x)
        elif how == "in a reservation":
            await x.aclose()
        async with scope.open_scope(reserve=6 * UNIT * (how == "in a reservation")) as child:
            if how == "in a reservation":
                x = await child.upload(np.ones(6 * UNIT, np.uint8))
            queue = {"by the context": ctx, "in a reservation": child}.get(how, scope)
            queue.run_host(lambda array: wait() and seen.append(set(array)), reads=[x])
            x.close_soon()

    seen = []
    async with Context(memory_limit=LIMIT) as ctx:
        await in_order(ctx, later)
    assert seen == [{1}]


async def test_only_the_slack_of_its_tensor_may_be_in_the_way():
    async def later(scope, x, wait):
        await x.aclose()
        await (await scope.empty(4 * UNIT, np.uint8)).aclose()
        roomy = await scope.zeros(2 * UNIT, np.uint8)  # It gets the larger buffer.
        await scope.run_host(lambda array: wait() and array.fill(3), writes=[roomy])
        return set(await roomy.read())

    async with Context(memory_limit=LIMIT) as ctx:
        assert await in_order(ctx, later) == {3}


async def test_it_may_be_waiting_for_a_thread_that_such_tasks_have():
    async def later(scope, x, wait):
        for _ in range(HOST_TASK_THREADS):
            scope.run_host(wait)
        scope.run_host(lambda array: np.add(array, 1, out=array), writes=[x])
        return set(await x.read())

    async with Context(memory_limit=LIMIT) as ctx:
        assert await in_order(ctx, later) == {2}


async def test_one_that_has_let_go_while_it_waited_for_a_thread_can_still_be_withdrawn():
    async def work(scope, number):
        if number == 1:
            await is_called.wait()
            async with (await scope.zeros(8 * UNIT, np.uint8)).borrow():
                gate.open()
                await blockers[-1]
                await settled()
                cancel_scope.cancel()
                await settled()
        elif number == 2:
            with cancel_scope:
                async with scope.open_scope() as child:
                    event = child.run_host(ran.append, writes=[await child.zeros(6 * UNIT, "u1")])
                    is_called.set()
                    await event

    is_called, cancel_scope, ran = anyio.Event(), anyio.CancelScope(), []
    async with Context(memory_limit=LIMIT) as ctx:
        with Gate() as gate:
            blockers = [ctx.run_host(gate) for _ in range(HOST_TASK_THREADS)]
            async with ctx.stream(work, range(3)) as results:
                assert await collect(results) == [None] * 3
    assert not ran


async def test_it_may_fail_afterwards():
    def work(wait, array):
        wait()
        raise Boom("it went wrong")

    async def later(scope, x, wait):
        with pytest.raises(Boom):
            await scope.run_host(lambda array: work(wait, array), writes=[x[:UNIT]])
        return set(await x[UNIT:].read())

    async with Context(memory_limit=LIMIT) as ctx:
        assert await in_order(ctx, later) == {1}
