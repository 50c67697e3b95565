"""``memory_limit``, the pool, reservations, and memory's way back to the driver."""

import threading

import anyio
import numpy as np
import pytest

from aclasync import Context, InvalidArgumentError, InvalidObjectStateError, OutOfMemoryError

from ...helpers import knobs
from ...helpers.data import ints
from ...helpers.errors import Boom
from ...helpers.host_tasks import held
from ...helpers.waiting import is_closing, once, other_tasks, settled, until

UNIT = 1024
LIMIT = 64 * UNIT


@pytest.fixture
async def small(anyio_backend, any_options):
    """A context with room for 64 units."""
    async with Context(**any_options, memory_limit=LIMIT) as context:
        yield context
        assert usage(context)[2] == 0
    assert context.statistics().peak_bytes <= LIMIT
    assert usage(context) == (0, 0, 0)


async def take(scope, units):
    """Make a tensor that stays reachable until it is closed."""
    tensor = await scope.empty(units * UNIT, np.uint8)
    tensor.on_close(lambda: tensor)
    return tensor


def usage(context):
    """Return the units that are in use, pooled and reserved."""
    now = context.statistics()
    return now.bytes_in_use / UNIT, now.bytes_pooled / UNIT, now.bytes_reserved / UNIT


async def test_the_limit_can_be_used_to_the_byte_and_no_further(small):
    await take(small, 60)
    with pytest.raises(OutOfMemoryError, match=r"5120 bytes.*65536.*61440.*reserve="):
        await take(small, 5)
    await take(small, 4)
    await take(small, 0)
    with pytest.raises(MemoryError):
        await small.upload(np.zeros(1, np.uint8))
    assert (small.refcount, usage(small)) == (3, (64, 0, 0))


async def test_more_than_the_limit_is_refused_with_the_limit(small):
    with pytest.raises(OutOfMemoryError, match="memory_limit is 65536"):
        await take(small, 65)
    with pytest.raises(OutOfMemoryError, match="memory_limit of 65536"):
        await small.open_scope(reserve=LIMIT + 1).__aenter__()
    with pytest.raises(InvalidArgumentError, match="reserve"):
        small.open_scope(reserve=-1)


async def test_the_default_limit_is_the_devices_memory(ctx):
    assert ctx.statistics().memory_limit == ctx.cl_device.global_mem_size


async def test_closed_memory_is_used_again(small):
    for _ in range(5):
        async with small.open_scope() as scope:
            await take(scope, 8)
            assert usage(small) == (8, 0, 0)
        assert usage(small) == (0, 8, 0)
    assert small.statistics().peak_bytes == 8 * UNIT


async def test_the_pool_gives_way_first(small):
    await (await take(small, 32)).aclose()
    await take(small, 48)
    assert usage(small) == (48, 0, 0)


async def test_memory_under_a_kept_map_array_does_not_use_up_the_limit(small):
    kept = []
    for _ in range(4):
        async with small.open_scope() as scope, (await take(scope, 48)).map() as array:
            kept.append(array)
    assert not np.shares_memory(kept[0], kept[1])


@pytest.mark.parametrize("by", ["aclose", "a scope's end"])
async def test_an_allocation_waits_for_memory_that_is_on_its_way_back(small, by):
    async def use(task_status):
        async with small.open_scope() as scope:
            tensor = await take(scope, 48)
            scope.fill(tensor, 0, wait_for=[gate.event])
            task_status.started(tensor)
            if by == "aclose":
                await tensor.aclose()

    async with other_tasks() as tasks:
        with held(small) as gate:
            tensor = await tasks.start(use)
            await until(lambda: is_closing(tensor))
            await take(small, 8)
            with pytest.raises(OutOfMemoryError):  # even that would not be enough
                await take(small, 60)
            with anyio.CancelScope() as impatient:
                tasks.start_soon(once, lambda: True, impatient.cancel)
                await take(small, 40)
            assert impatient.cancelled_caught
            tasks.start_soon(once, lambda: True, gate.open)
            await take(small, 40)
            assert tensor.closed


async def test_an_allocation_does_not_wait_for_memory_behind_a_map(small):
    mapped, tensor = await take(small, 1), await take(small, 48)
    async with other_tasks() as tasks, mapped.map():
        small.copyto(tensor[:UNIT], mapped)
        tasks.start_soon(tensor.aclose)
        await until(lambda: is_closing(tensor))
        with pytest.raises(OutOfMemoryError):
            await take(small, 40)


async def test_a_reservation_is_kept_for_its_scope_and_those_inside(small):
    async with small.open_scope(reserve=40 * UNIT) as scope:
        assert usage(small) == (0, 0, 40)
        with pytest.raises(OutOfMemoryError):
            await take(small, 25)
        await take(small, 20)
        async with scope.open_scope() as inner:
            await take(inner, 30)
            assert usage(small) == (50, 0, 10)
        await take(scope, 44)  # past its reservation, while nobody needs that room
        assert usage(small)[::2] == (64, 0)
    await take(small, 44)


async def test_an_adopted_tensor_takes_its_bytes_along(small):
    async with small.open_scope(reserve=40 * UNIT) as scope:
        tensor = small.adopt(await take(scope, 16))
        await take(scope, 24)
    assert usage(small)[::2] == (16, 0)
    with pytest.raises(OutOfMemoryError):
        await take(small, 49)
    await tensor.aclose()
    await take(small, 64)


async def test_a_nested_reservation_that_is_larger_fits_now_or_raises(small):
    async with small.open_scope(reserve=16 * UNIT) as scope:
        async with scope.open_scope(reserve=LIMIT):
            assert usage(small) == (0, 0, 64)
        await take(small, 1)
        with pytest.raises(OutOfMemoryError, match="enclosing reservation"):
            await scope.open_scope(reserve=LIMIT).__aenter__()


class Line:
    """Tasks that queue for reservations, and keep them until they are told to leave."""

    def __init__(self, context, tasks):
        self.context, self.tasks = context, tasks
        self.admitted, self.cancel = [], {}

    async def join(self, name, units):
        async def stay():
            with anyio.CancelScope() as self.cancel[name]:
                async with self.context.open_scope(reserve=units * UNIT) as scope:
                    self.admitted.append(name)
                    await take(scope, units)
                    await anyio.sleep_forever()

        self.tasks.start_soon(stay)
        await settled()

    async def leave(self, name):
        self.cancel[name].cancel()
        await settled()


async def test_reservations_are_granted_in_order(small):
    async with other_tasks() as tasks:
        line = Line(small, tasks)
        for name, units in {"first": 40, "large": 60, "little": 8}.items():
            await line.join(name, units)
        assert (line.admitted, small.statistics().waiting_scopes) == (["first"], 2)
        await line.leave("first")
        assert line.admitted == ["first", "large"]
        await line.leave("large")
        await until(lambda: len(line.admitted) == 3)
        tasks.cancel_scope.cancel()


async def test_a_cancelled_reservation_lets_the_next_one_in(small):
    async with other_tasks() as tasks:
        line = Line(small, tasks)
        for name, units in {"first": 40, "large": 60, "little": 8}.items():
            await line.join(name, units)
        await line.leave("large")
        assert (line.admitted, small.statistics().waiting_scopes) == (["first", "little"], 0)
        tasks.cancel_scope.cancel()


async def test_a_reservation_that_is_cancelled_as_it_is_granted_is_given_back(small):
    tensor = await take(small, 64)
    async with other_tasks() as tasks:
        line = Line(small, tasks)
        await line.join("waiting", 64)
        tensor.on_close(line.cancel["waiting"].cancel)
        await tensor.aclose()
    await take(small, 64)


@pytest.mark.parametrize("fails", [False, True])
async def test_a_scope_that_waits_for_its_reservation_is_refused_when_its_parent_ends(small, fails):
    async def enter(parent):
        with pytest.raises(InvalidObjectStateError, match="has ended"):
            await parent.open_scope(reserve=LIMIT).__aenter__()

    await take(small, 1)
    async with other_tasks() as tasks:
        try:
            async with small.open_scope() as parent:
                tasks.start_soon(enter, parent)
                await until(lambda: small.statistics().waiting_scopes)
                if fails:
                    raise Boom
        except Boom:
            pass
    assert small.statistics().waiting_scopes == 0


async def test_reserving_scopes_never_run_out_however_many_there_are(small):
    async def request(number):
        async with small.open_scope(reserve=(2 * (units := 1 + number % 20)) * UNIT) as scope:
            a, b = await scope.zeros(units * UNIT, np.uint8), await take(scope, units)
            scope.copyto(b, a)
            finished.append(not (await b.read()).any())

    finished = []
    async with other_tasks() as tasks:
        for number in range(40):
            tasks.start_soon(request, number)
    assert finished == [True] * 40


async def test_an_idle_context_gives_its_memory_back_and_then_has_no_watcher(
    any_options, monkeypatch
):
    knobs.set_idle_pool_age(monkeypatch, 0.005)
    before = set(threading.enumerate())
    async with Context(**any_options) as ctx:
        async with ctx.open_scope() as scope:
            await (await scope.zeros(4 << 20, np.uint8)).read()
            assert ctx.statistics().bytes_pooled == 0
        await until(lambda: ctx.statistics().bytes_pooled == ctx.statistics().bytes_recycled == 0)
        await until(
            lambda: "aclasync watcher" not in {t.name for t in set(threading.enumerate()) - before}
        )
        await ctx.fill(await ints(ctx, 1), 2)
