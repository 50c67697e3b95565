"""`Executor.stream`, and jobs that share too little memory."""

import itertools
import threading

import numpy as np
import pytest
import trio

from aclasync import Executor, InvalidArgumentError, InvalidObjectStateError

from ...helpers.data import ramp
from ...helpers.errors import Boom, notes
from ...helpers.streams import echo, slowly
from ...helpers.waiting import settled, until


@pytest.fixture(scope="module")
def executor():
    with Executor() as executor:
        yield executor


async def fail_if_odd(scope, item):
    if item % 2:
        raise Boom(item)
    return item


async def never(scope, item):
    await trio.sleep_forever()


@pytest.mark.parametrize("kind", [list, iter, slowly])
def test_results_come_in_order(executor, kind):
    with executor.stream(echo, kind(range(30))) as results:
        assert list(results) == list(range(30))
        assert list(results) == []


def test_a_recording_takes_a_refilled_buffer_and_a_short_last_item(executor):
    async def copy(scope, frame):
        return await (await scope.upload(frame)).read()

    def frames():
        for number in range(20):
            buffer[:] = number
            yield buffer[: 3 if number == 19 else 8]

    buffer = ramp(8)
    recording = executor.run(lambda ctx: ctx.record(copy, buffer))
    with executor.stream(recording, frames()) as results:
        assert [r.tolist() for r in results] == [*[[n] * 8 for n in range(19)], [19] * 3]


def test_errors_come_in_their_places(executor):
    def items():
        yield from range(3)
        raise KeyError

    with executor.stream(fail_if_odd, items()) as results:
        assert next(results) == 0
        with pytest.raises(Boom):
            next(results)
        assert next(results) == 2
        with pytest.raises(KeyError):
            next(results)
        assert list(results) == []


def test_the_input_is_read_off_the_loop_and_no_further_ahead_than_the_depth(executor):
    readers = []

    async def loop_thread(scope, item):
        return threading.current_thread()

    async def read_after(ctx, count):
        await until(lambda: len(readers) >= count)
        await settled()
        return len(readers)

    items = (readers.append(threading.current_thread()) for _ in itertools.count())
    stream = executor.stream(loop_thread, items, depth=3)
    assert not readers
    with stream as results:
        for taken in range(6):
            assert executor.run(read_after, taken + 3) == taken + 3
            assert next(results) not in readers


@pytest.mark.parametrize("error", [None, Boom, KeyboardInterrupt])
def test_leaving_early_ends_the_items_and_closes_the_input(executor, error):
    closed = []

    def items():
        try:
            yield from itertools.count()
        finally:
            closed.append(True)

    async def work(scope, item):
        return await (never if item else echo)(scope, item)

    raised = None
    try:
        with executor.stream(work, items()) as results:
            assert next(results) == 0
            if error:
                raise error
    except (Boom, KeyboardInterrupt) as caught:
        raised = type(caught)
    assert (raised, closed) == (error, [True])
    assert executor.submit(echo, 1).result() == 1
    with pytest.raises(InvalidObjectStateError, match="has ended"):
        next(results)


def test_errors_that_were_never_reached_are_logged(executor, caplog):
    with executor.stream(fail_if_odd, range(2)) as results:
        assert next(results) == 0
        executor.run(lambda ctx: settled())
    assert [record.exc_info[0] for record in caplog.records] == [Boom]


@pytest.mark.parametrize("body_fails", [False, True])
def test_an_error_in_closing_the_input_does_not_replace_the_blocks_own(executor, body_fails):
    def items():
        try:
            yield from itertools.count()
        finally:
            raise KeyError("closing")

    with (
        pytest.raises(Boom if body_fails else KeyError) as caught,
        executor.stream(echo, items()) as results,
    ):
        next(results)
        if body_fails:
            raise Boom
    assert not body_fails or "KeyError: 'closing'" in notes(caught.value)


@pytest.mark.parametrize("asks_for_more", [False, True])
@pytest.mark.parametrize("how", ["shutdown", "Ctrl-C"])
def test_a_shutdown_ends_an_open_stream(how, asks_for_more):
    executor = Executor("cpu")
    with executor.stream(never, itertools.count()) as results:
        executor.__exit__(None, KeyboardInterrupt() if how == "Ctrl-C" else None, None)
        if asks_for_more:
            with pytest.raises(InvalidObjectStateError, match="shut down before its stream"):
                next(results)
    with pytest.raises(InvalidObjectStateError, match="shut down"), executor.stream(echo, [1]):
        pass


def test_misuse_is_refused(executor):
    with pytest.raises(InvalidArgumentError, match="depth"), executor.stream(echo, [], depth=0):
        pass
    with pytest.raises(InvalidObjectStateError, match="write `with"):
        next(stream := executor.stream(echo, [1]))

    async def wait_on_the_loop(ctx):
        next(results)

    with stream as results, pytest.raises(InvalidObjectStateError, match="block the loop"):
        executor.run(wait_on_the_loop)
    with pytest.raises(InvalidObjectStateError, match="entered before"), stream:
        pass


@pytest.mark.parametrize("is_recorded", [False, True])
def test_jobs_that_each_fit_alone_all_finish(is_recorded):
    async def job(scope, frame):
        x = await scope.upload(frame)
        y, z = await scope.empty(x.shape, x.dtype), await scope.empty(x.shape, x.dtype)
        scope.copyto(y, x)
        scope.copyto(z, y)
        return await z.read()

    frames = [ramp(1 << 16) + n for n in range(16)]
    with Executor(memory_limit=4 * frames[0].nbytes) as executor:
        fn = executor.run(lambda ctx: ctx.record(job, frames[0])) if is_recorded else job
        assert np.array_equal(list(executor.map(fn, frames)), frames)


@pytest.mark.parametrize("how", ["stream", "map"])
def test_items_may_work_in_place_on_a_buffer_that_a_thread_refills(executor, how):
    def frames():
        buffer = np.empty(4, np.int32)
        for number in range(100):
            buffer[:] = number
            yield buffer

    async def double(scope, frame):
        return await (await scope.upload(2 * frame)).read(out=frame)

    if how == "map":
        results = list(executor.map(double, frames()))
    else:
        with executor.stream(double, frames()) as stream:
            results = list(stream)
    assert [set(result) for result in results] == [{2 * number} for number in range(100)]


def test_items_from_a_thread_may_each_fill_their_part_of_one_array(executor):
    async def fill(scope, item):
        number, whole = item
        await (await scope.upload(np.full(4, number))).read(out=whole[number])

    out = np.zeros((50, 4), int)
    with executor.stream(fill, ((number, out) for number in range(50))) as results:
        list(results)
    assert out[:, 3].tolist() == list(range(50))
