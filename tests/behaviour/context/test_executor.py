"""A context for code that is not async."""

import concurrent.futures
import gc
import itertools
import signal
import threading
import weakref

import numpy as np
import pytest
import trio

from aclasync import AclError, Executor, InvalidArgumentError, InvalidObjectStateError, LeakError

from ...helpers.data import ramp
from ...helpers.errors import Boom
from ...helpers.programs import SOURCE
from ...helpers.streams import echo


async def round_trip(scope, array, add=0):
    return await (await scope.upload(array)).read() + add


async def explode(scope):
    raise Boom


async def wait_for(scope, started, event):
    started.set()
    await trio.to_thread.run_sync(event.wait, abandon_on_cancel=True)


def test_jobs_from_many_threads_get_their_results_and_leave_nothing():
    with Executor() as gpu, concurrent.futures.ThreadPoolExecutor(4) as threads:

        def work(n):
            return gpu.submit(round_trip, ramp(8), add=n).result()[0]

        assert list(threads.map(work, range(100))) == [ramp(8)[0] + n for n in range(100)]
        assert [len(a) for a in gpu.map(round_trip, map(ramp, range(1, 30)))] == [*range(1, 30)]
        assert gpu.run(lambda ctx: trio.to_thread.run_sync(lambda: ctx.refcount)) == 0


def test_what_run_makes_lasts_until_shutdown_and_recordings_are_jobs():
    async def copy(scope, array):
        return await (await scope.upload(array)).read()

    with Executor() as gpu:
        tensor = gpu.run(lambda ctx: ctx.upload(ramp(8)))
        recording = gpu.run(lambda ctx: ctx.record(copy, ramp(8)))
        assert np.array_equal(gpu.submit(lambda scope: tensor.read()).result(), ramp(8))
        arrays = [ramp(8) + n for n in range(20)]
        assert np.array_equal(list(gpu.map(recording, arrays)), arrays)
    assert tensor.closed
    with pytest.raises(InvalidObjectStateError, match="shut down"):
        gpu.submit(copy, ramp(8))


def test_errors_reach_their_caller_and_harm_no_other_job():
    with pytest.raises(AclError, match="no such card"):
        Executor(device="no such card")
    with Executor("cpu") as gpu:
        assert isinstance(gpu.submit(explode).exception(), Boom)
        with pytest.raises(InvalidArgumentError, match="plain one"):
            gpu.run(lambda ctx: 1)
        with pytest.raises(InvalidObjectStateError, match="would block the loop"):
            gpu.run(lambda ctx: gpu.run(explode))
        assert gpu.submit(round_trip, 1).result() == 1


def test_shutdown_raises_what_closing_does_and_ends_the_contexts_tasks():
    async def misbehave(ctx):
        ctx.start_soon(trio.sleep_forever)
        (await ctx.zeros(4, np.uint8)).retain()

    gpu = Executor("cpu")
    gpu.run(misbehave)
    with pytest.RaisesGroup(LeakError, allow_unwrapped=True):
        gpu.shutdown()
    gpu.shutdown()


def test_jobs_that_have_not_begun_can_be_cancelled():
    started, may_end = threading.Event(), threading.Event()
    gpu = Executor("cpu", max_workers=1)
    running, first, second = [gpu.submit(wait_for, started, may_end) for _ in range(3)]
    started.wait()
    assert first.cancel()
    assert not running.cancel()
    second.add_done_callback(lambda _: may_end.set())
    gpu.shutdown(cancel_futures=True)
    assert running.result() is None
    assert second.cancelled()


def test_ctrl_c_in_a_waiting_caller_cancels_its_job_alone(monkeypatch):
    home, ended, caller_waits = threading.get_ident(), [], threading.Event()

    def noting_the_caller(*args, wait=threading.Condition.wait):
        if threading.get_ident() == home:
            caller_waits.set()
        return wait(*args)

    async def interrupt_the_caller(scope):
        while not caller_waits.is_set():
            await trio.lowlevel.checkpoint()
        try:
            while True:  # Python misses a signal that comes just before a thread blocks.
                signal.pthread_kill(home, signal.SIGINT)
                await trio.sleep(5)
        finally:
            ended.append(True)

    with Executor("cpu", max_workers=1) as gpu:
        may_begin = threading.Event()
        gpu.submit(wait_for, threading.Event(), may_begin)
        job = gpu.submit(interrupt_the_caller)
        monkeypatch.setattr(threading.Condition, "wait", noting_the_caller)
        may_begin.set()
        with pytest.raises(KeyboardInterrupt):
            job.result()
        assert ended
        assert gpu.submit(round_trip, 1).result() == 1


def test_ctrl_c_in_map_ends_all_its_jobs(monkeypatch):
    started, ended = threading.Semaphore(0), []

    async def sleep(scope, n):
        started.release()
        try:
            await trio.sleep_forever()
        finally:
            ended.append(n)

    def interrupted(future, timeout):
        assert started.acquire()
        assert started.acquire()
        raise KeyboardInterrupt

    with Executor("cpu", max_workers=2) as gpu, monkeypatch.context() as patch:
        patch.setattr(concurrent.futures.Future, "result", interrupted)
        with pytest.raises(KeyboardInterrupt):
            next(gpu.map(sleep, range(5)))
        assert sorted(ended) == [0, 1]
    assert len(ended) == 2


def test_ctrl_c_while_map_reads_its_input_ends_the_jobs_so_far():
    started, ended = threading.Event(), []

    async def sleep(scope, n):
        started.set()
        try:
            await trio.sleep_forever()
        finally:
            ended.append(n)

    def items():
        yield from range(3)
        started.wait()
        raise KeyboardInterrupt

    with Executor("cpu", max_workers=1) as gpu:
        with pytest.raises(KeyboardInterrupt):
            gpu.map(sleep, items())
        assert ended == [0]
    assert ended == [0]


@pytest.mark.parametrize("place", ["block", "shutdown"])
def test_ctrl_c_in_the_block_or_its_shutdown_cancels_every_job(place, monkeypatch):
    def interrupted(event):
        monkeypatch.undo()
        raise KeyboardInterrupt

    started, never = threading.Event(), threading.Event()
    with pytest.raises(KeyboardInterrupt), Executor("cpu", max_workers=1) as gpu:
        running, waiting = [gpu.submit(wait_for, started, never) for _ in range(2)]
        started.wait()
        if place == "block":
            raise KeyboardInterrupt
        home, wait = threading.current_thread(), threading.Event.wait
        monkeypatch.setattr(
            threading.Event,
            "wait",
            lambda *args: (interrupted if threading.current_thread() is home else wait)(*args),
        )
    never.set()
    assert isinstance(running.exception(), concurrent.futures.CancelledError)
    assert waiting.cancelled()


@pytest.mark.parametrize("buffersize", [1, 2, 50])
def test_map_with_a_buffersize_gives_all_results_and_reads_only_that_far_ahead(buffersize):
    taken = []

    async def add(scope, a, b):
        return a + b

    def items():
        for n in range(10):
            taken.append(n)
            yield n

    # Nothing but the iterator refers to the executor.
    results = Executor("cpu").map(add, items(), itertools.count(), buffersize=buffersize)
    for n in range(10):
        assert len(taken) == min(10, n + buffersize)
        assert next(results) == 2 * n
    assert list(results) == []


def test_a_map_that_cannot_finish_raises_and_cancels_its_other_jobs():
    may_end, begun = threading.Event(), []

    async def held(scope, n):
        begun.append(n)
        await wait_for(scope, threading.Event(), may_end)

    with Executor("cpu", max_workers=1) as gpu:
        with pytest.raises(InvalidArgumentError, match="buffersize"):
            gpu.map(echo, [1], buffersize=0)
        with pytest.raises(TimeoutError):
            next(gpu.map(held, range(5), timeout=0, chunksize=2))
        may_end.set()
        late = gpu.map(echo, range(5), buffersize=2)
    assert begun in ([], [0])
    with pytest.raises(InvalidObjectStateError, match="shut down"):
        list(late)


def test_map_keeps_no_result_that_was_taken():
    with Executor("cpu") as gpu:
        results = gpu.map(round_trip, [ramp(8)] * 3)
        first = weakref.ref(next(results))
        gpu.run(echo, 0)  # The loop has let go of the job by the end of this.
        assert first() is None


def test_cancel_futures_has_cancelled_them_when_it_returns_though_the_loop_is_busy():
    started, may_end, begun = threading.Event(), threading.Event(), []

    async def block_the_loop(scope, n):
        begun.append(n)
        started.set()
        may_end.wait()

    gpu = Executor("cpu", max_workers=2)
    first = gpu.submit(block_the_loop, 0)
    started.wait()
    others = [gpu.submit(block_the_loop, n) for n in range(1, 20)]
    gpu.shutdown(wait=False, cancel_futures=True)
    cancelled = [job.cancelled() for job in others]
    may_end.set()
    gpu.shutdown()
    assert (all(cancelled), begun, first.result()) == (True, [0], None)
    assert not concurrent.futures.wait(others, timeout=0).not_done


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_dropped_executor_finishes_its_jobs_and_closes(in_a_cycle):
    before, may_end = set(threading.enumerate()), threading.Event()
    gpu = Executor(max_workers=1)
    tensor = gpu.run(lambda ctx: ctx.zeros(4, "f4"))
    jobs = [gpu.submit(wait_for, threading.Event(), may_end), gpu.submit(round_trip, 1)]
    gpu.itself = gpu if in_a_cycle else None
    del gpu
    if in_a_cycle:
        gc.collect()
    may_end.set()
    assert [job.result() for job in jobs] == [None, 1]
    for thread in set(threading.enumerate()) - before:
        # One thread waits for the exit on behalf of all executors.
        if thread.name.startswith("aclasync") and thread.name != "aclasync exit":
            thread.join()
    assert tensor.closed


def test_the_calling_thread_may_bind_a_kernel():
    async def launch(scope, kernel):
        scope.launch(kernel, global_size=1)
        return (await x.read()).tolist()

    with Executor() as gpu:
        affine = gpu.run(lambda ctx: ctx.build(SOURCE)).affine
        x, floats = [gpu.run(lambda ctx, t: ctx.upload(np.ones(1, t)), t) for t in ("i4", "f4")]
        tensor, factor, term = affine.parameters
        numbers = affine.bind(**{factor: 3, term: 2})
        assert gpu.submit(launch, numbers.bind(**{tensor: x})).result() == [5]
        with pytest.raises(InvalidArgumentError, match="not a whole number"):
            affine.bind(**{factor: 1.5})
        with pytest.raises(InvalidArgumentError, match="holds float32"):
            gpu.submit(launch, numbers.bind(**{tensor: floats})).result()
    with pytest.raises(InvalidObjectStateError, match="closed"):
        affine.bind(**{factor: 3})
