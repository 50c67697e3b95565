"""Inputs of streams as readers really are: they refill buffers, and hold things open."""

import contextlib
import ctypes
import dataclasses
import itertools

import anyio
import anyio.lowlevel
import numpy as np
import pytest

from ...helpers.data import ints, values
from ...helpers.errors import Boom, notes
from ...helpers.streams import collect, echo, slowly
from ...helpers.waiting import settled, until

COUNT = 20


@dataclasses.dataclass(slots=True)
class Frame:
    pixels: object


# How a reader hands its buffer out, and how an item finds the numbers in that.
WRAPPINGS = {
    "bare": (lambda buffer: buffer, lambda item: item),
    "a slice": (lambda buffer: buffer[:3], lambda item: item),
    "a memoryview": (memoryview, np.asarray),
    "a tuple": (lambda buffer: (0.5, buffer), lambda item: item[1]),
    "a dict": (lambda buffer: {"data": [buffer]}, lambda item: item["data"][0]),
    "an object": (Frame, lambda item: item.pixels),
    "an object's dict": (lambda buffer: Frame({1: buffer}), lambda item: item.pixels[1]),
    "a pointer": (
        lambda buffer: np.ctypeslib.as_array((ctypes.c_int32 * 4).from_address(buffer.ctypes.data)),
        lambda item: item,
    ),
}


def camera(buffers, wrap=lambda buffer: buffer):
    for number, buffer in zip(range(COUNT), buffers, strict=False):
        buffer[:] = number
        yield wrap(buffer)


def ring(size):
    return itertools.cycle([np.empty(4, np.int32) for _ in range(size)])


async def first_number(scope, array):
    for _ in range(5):
        await anyio.lowlevel.checkpoint()
    return (await values(await scope.upload(array)))[0]


@pytest.mark.parametrize("size", [1, 2, 3, 8, 9])
@pytest.mark.parametrize("kind", [iter, slowly])
async def test_each_item_of_a_ring_of_buffers_gets_its_own_data(any_ctx, kind, size):
    async with any_ctx.stream(first_number, kind(camera(ring(size)))) as results:
        assert await collect(results) == list(range(COUNT))


@pytest.mark.parametrize("wrapping", WRAPPINGS)
async def test_a_refilled_buffer_is_found_however_it_is_wrapped(cpu_ctx, wrapping):
    wrap, unwrap = WRAPPINGS[wrapping]
    items = camera(ring(1), wrap)
    async with cpu_ctx.stream(lambda s, item: first_number(s, unwrap(item)), items) as results:
        assert await collect(results) == list(range(COUNT))


@pytest.mark.parametrize("memory", ["pinned", "bytearray", "tensor"])
async def test_other_kinds_of_memory_may_be_refilled(any_ctx, memory):
    pinned, raw = await any_ctx.empty_pinned(4, np.int32), bytearray(16)
    tensor = await any_ctx.zeros(4, np.int32)

    def items():
        for number in range(COUNT):
            pinned[:], raw[:] = number, np.full(4, number, np.int32).tobytes()
            any_ctx.fill(tensor, number)
            yield {"pinned": pinned, "bytearray": np.frombuffer(raw, "i4"), "tensor": tensor}[
                memory
            ]

    async def work(scope, item):
        await anyio.lowlevel.checkpoint()
        return (await values(item))[0] if item is tensor else await first_number(scope, item)

    async with any_ctx.stream(work, items()) as results:
        assert await collect(results) == list(range(COUNT))


@pytest.mark.parametrize("size", [1, 3])
async def test_a_result_that_is_the_buffer_stays_until_the_next_is_asked_for(any_ctx, size):
    async def double(scope, frame):
        return await (await scope.upload(2 * frame)).read(out=frame)

    seen = []
    async with any_ctx.stream(double, camera(ring(size))) as results:
        async for frame in results:
            await anyio.sleep(0.001)
            seen.append(frame[0])
    assert seen == list(range(0, 2 * COUNT, 2))


async def test_what_an_item_writes_reaches_the_callers_array(any_ctx):
    stack = np.arange(COUNT, dtype=np.int32).reshape(-1, 1)

    async def double(scope, row):
        await (await scope.upload(2 * row)).read(out=row)

    async with any_ctx.stream(double, (row for row in stack)) as results:
        await collect(results)
    assert stack.ravel().tolist() == list(range(0, 2 * COUNT, 2))


@pytest.mark.parametrize("kind", ["new", "list", "rows", "ring", "table"])
async def test_items_run_at_the_full_depth(cpu_ctx, kind):
    stack, table = np.zeros((COUNT, 4)), np.zeros(4)
    items = {
        "new": (np.zeros(4) for _ in range(COUNT)),
        "list": [stack] * COUNT,
        "rows": (row for row in stack),
        "ring": camera(ring(3)),
        "table": ((np.zeros(4), table) for _ in range(COUNT)),
    }[kind]
    async with cpu_ctx.stream(lambda scope, item: anyio.sleep_forever(), items):
        await settled()
        assert cpu_ctx.statistics().open_scopes == 8


@pytest.mark.parametrize("changes", [True, False])
async def test_a_buffer_may_come_again_out_of_turn(cpu_ctx, changes):
    buffers = [
        np.zeros(4, np.int32),
        np.ones(4, np.int32),
        *[np.full(4, 2, np.int32)] * (COUNT - 2),
    ]
    items = camera(buffers) if changes else (buffer for buffer in buffers)
    async with cpu_ctx.stream(first_number, items) as results:
        assert await collect(results) == [n if changes else min(n, 2) for n in range(COUNT)]


@pytest.mark.parametrize("ending", ["break", "error", "cancel"])
@pytest.mark.parametrize("has_tasks", [False, True])
async def test_a_generator_that_holds_a_scope_is_closed(any_ctx, has_tasks, ending):
    log, given = [], []

    async def items():
        task = anyio.get_current_task().id
        try:
            async with any_ctx.open_scope() as scope:
                if has_tasks:
                    scope.start_soon(anyio.sleep_forever)
                tensor = await ints(scope, 1)
                while True:
                    given.append((await values(tensor))[0])
                    yield given[-1]
        finally:
            log.append(anyio.get_current_task().id == task)
            await anyio.lowlevel.checkpoint()
            log.append("cleaned up")

    with contextlib.suppress(Boom), anyio.CancelScope() as cancelled:
        async with any_ctx.stream(echo, items(), depth=2) as results:
            await anext(results)
            await until(lambda: len(given) == 3 and any_ctx.statistics().open_scopes == 1)
            if ending == "error":
                raise Boom
            if ending == "cancel":
                cancelled.cancel()
    assert log == ([True] if ending == "cancel" else [True, "cleaned up"])
    assert (any_ctx.refcount, any_ctx.statistics().open_scopes) == (0, 0)


@pytest.mark.parametrize("body_fails", [False, True])
async def test_an_error_in_closing_a_generator_is_not_lost(cpu_ctx, body_fails):
    def items():
        try:
            yield from itertools.count()
        finally:
            raise KeyError("closing")

    with pytest.raises(Boom if body_fails else KeyError) as caught:
        async with cpu_ctx.stream(echo, items()) as results:
            await anext(results)
            if body_fails:
                raise Boom
    assert not body_fails or "KeyError: 'closing'" in notes(caught.value)


@pytest.mark.parametrize("how", ["a task fails", "it is cancelled"])
async def test_the_end_of_a_generators_scope_while_it_yields_is_the_inputs_error(cpu_ctx, how):
    go = anyio.Event()

    async def side_task(scope):
        await go.wait()
        if how == "a task fails":
            raise Boom
        scope.cancel_scope.cancel()

    async def items():
        async with cpu_ctx.open_scope() as scope:
            scope.start_soon(side_task, scope)
            for number in itertools.count():
                yield number

    async with cpu_ctx.stream(echo, items(), depth=2) as results:
        await settled()
        go.set()
        await until(lambda: cpu_ctx.statistics().open_scopes == 0)
        error = ExceptionGroup if how == "a task fails" else RuntimeError
        assert await collect(results) == [0, 1, error]


@pytest.mark.parametrize(
    "wrap", [lambda t: t, lambda t: t[:1], lambda t: (1, {"a": [t]}), Frame], ids=range(4)
)
async def test_what_undelivered_items_adopted_and_returned_is_closed(any_ctx, wrap):
    shared, made = await ints(any_ctx, 1), []

    async def work(scope, item):
        async with scope.open_scope() as inner:
            made.append(tensor := any_ctx.adopt(await ints(inner, item)))
        return item, wrap(tensor), shared

    async with any_ctx.stream(work, range(9), depth=4) as results:
        await anext(results)
        await until(lambda: len(made) == 5 and not any_ctx.statistics().open_scopes)
    assert [await values(tensor) for tensor in made if not tensor.closed] == [[0]]
    assert not shared.closed


async def test_the_result_of_an_item_whose_scope_fails_is_closed(cpu_ctx):
    async def work(scope, item):
        scope.run_host(lambda: 1 / 0)
        return cpu_ctx.adopt(await ints(scope, item))

    async with cpu_ctx.stream(work, range(2)) as results:
        assert await collect(results) == [ZeroDivisionError] * 2
    assert cpu_ctx.refcount == 0


async def test_a_moving_crop_of_one_buffer_and_a_separate_first_frame_are_safe(cpu_ctx):
    def items():
        yield (first := np.zeros(4, np.int32))[:2]
        buffer = np.resize(first, 2 * COUNT)
        for number in range(1, COUNT):
            buffer[:] = number
            yield buffer[number : number + COUNT]

    async with cpu_ctx.stream(first_number, items()) as results:
        assert await collect(results) == list(range(COUNT))


@pytest.mark.parametrize("refills", [False, True])
async def test_items_that_wait_for_each_other_do_not_hang(cpu_ctx, refills):
    begun, numbers = [anyio.Event(), anyio.Event()], itertools.count()

    async def work(scope, frame):
        begun[number := next(numbers)].set()
        await begun[1 - number].wait()
        return frame[0]

    buffers = [np.empty(4)] * 2 if refills else [np.empty(4), np.empty(4)]
    async with cpu_ctx.stream(work, camera(buffers)) as results:
        assert await collect(results) == [0, 1]


async def test_a_generators_own_tensors_stay_open_for_their_items(any_ctx):
    async def items():
        for number in range(6):
            async with any_ctx.open_scope() as scope:
                yield await ints(scope, number)

    async def work(scope, tensor):
        await ints(scope, 0)
        return (await values(tensor))[0]

    async with any_ctx.stream(work, items()) as results:
        assert await collect(results) == list(range(6))


async def test_what_a_cancelled_item_has_adopted_is_closed(cpu_ctx):
    async def work(scope, item):
        _kept = cpu_ctx.adopt(await ints(scope, item))
        await anyio.sleep_forever()

    async with cpu_ctx.stream(work, range(3)):
        await until(lambda: cpu_ctx.refcount == 3)
        await settled()
    assert cpu_ctx.refcount == 0
