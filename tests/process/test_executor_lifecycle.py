"""What becomes of an executor and of an input's thread at exit, at a fork and at Ctrl-C."""

import sys
import textwrap

import pytest

from ..helpers.processes import run_python

starts_threads_at_exit = pytest.mark.skipif(
    (3, 12) <= sys.version_info < (3, 12, 3),
    reason="this Python starts no thread once the main one has ended",
)

PRELUDE = """
import concurrent.futures, os, signal, sys, threading, warnings
import anyio, trio
from aclasync import Context, Executor, InvalidObjectStateError
from aclasync._streams import blocking_input

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
blocking_input._PATIENCE = 0.01

async def echo(scope, item):
    return int(await (await scope.upload(item)).read())
"""


def run(code):
    return run_python(PRELUDE + textwrap.dedent(code), timeout=60)


@starts_threads_at_exit
def test_exit_without_shutdown_finishes_the_jobs_and_is_silent():
    done = run("""
        def frames():
            yield 0
            is_reading.set()
            threading.main_thread().join()
            yield from range(1, 10)

        async def stream(scope):
            async with scope.stream(echo, frames(), in_thread=True) as results:
                print(*[result async for result in results], sep="")

        is_reading, gpu = threading.Event(), Executor(max_workers=1)
        gpu.run(lambda ctx: ctx.zeros(4, "f4"))
        gpu.submit(stream)
        gpu.submit(stream)  # This one begins after the main thread has ended.
        is_reading.wait()
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0123456789\n" * 2, "")


@starts_threads_at_exit
def test_a_job_that_fails_after_the_main_thread_has_ended_is_logged():
    done = run("""
        async def fail(scope, is_late):
            if is_late:
                await trio.to_thread.run_sync(threading.main_thread().join)
            raise ValueError("late" if is_late else "early")

        gpu = Executor("cpu")
        gpu.submit(fail, False).exception()
        gpu.submit(fail, True)
    """)
    assert done.stderr.count("a job failed") == 1
    assert done.stderr.endswith("ValueError: late\n")


def test_a_forked_child_gets_errors_for_unfinished_jobs_and_the_parent_goes_on():
    done = run("""
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)

        async def held(scope, n):
            await trio.to_thread.run_sync(may_end.wait)
            return n

        may_end = threading.Event()
        with Executor("cpu", max_workers=1) as gpu:
            finished = gpu.submit(echo, 1)
            finished.result()
            running, waiting, results = gpu.submit(held, 2), gpu.submit(held, 3), gpu.map(held, [4])
            running.add_done_callback(lambda _: print("callback", flush=True))
            if not (pid := os.fork()):
                signal.alarm(30)
                assert not concurrent.futures.wait([running, waiting]).not_done
                for call in (
                    running.result,
                    waiting.result,
                    lambda: next(results),
                    lambda: gpu.submit(echo, 1),
                    lambda: gpu.run(echo, 1),
                ):
                    try:
                        call()
                    except InvalidObjectStateError as error:
                        print("fork" in str(error), end=" ")
                gpu.shutdown(cancel_futures=True)
                with Executor("cpu") as own:
                    print(finished.result(), own.run(echo, 5))
                sys.exit()
            assert os.waitpid(pid, 0)[1] == 0
            may_end.set()
        print(running.result(), waiting.result(), *results)
    """)
    expected = ["True True True True True 1 5", "callback", "2 3 4"]
    assert (done.returncode, done.stdout.splitlines(), done.stderr) == (0, expected, "")


@pytest.mark.parametrize(
    ("runner", "place"),
    [
        ("trio", "read"),
        ("trio", "cleanup"),
        ("asyncio", "read"),
        ("asyncio", "cleanup"),
        ("executor", "read"),
    ],
)
def test_one_ctrl_c_ends_a_program_whose_input_blocks_for_ever(runner, place):
    done = run(f"""
        def block():
            # The signal comes again and again, since one that comes just as a thread goes to sleep
            # can be missed. Only the first that is seen goes on to the real handler.
            while not is_seen.wait(0.01):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            threading.Event().wait()

        def pass_on_one_ctrl_c():
            def once(*args, handler=signal.getsignal(signal.SIGINT)):
                if not is_seen.is_set():
                    is_seen.set()
                    handler(*args)

            signal.signal(signal.SIGINT, once)

        def frames():
            try:
                yield 1
                if {place!r} == "read":
                    block()
                yield from range(100)
            finally:
                block()

        async def consume(scope):
            async with scope.stream(echo, frames(), depth=1, in_thread=True) as results:
                async for result in results:
                    if {place!r} == "cleanup":
                        break

        async def main():
            async with Context("cpu") as ctx:
                pass_on_one_ctrl_c()
                await consume(ctx)

        is_seen = threading.Event()
        try:
            if {runner!r} == "executor":
                with Executor("cpu") as gpu:
                    pass_on_one_ctrl_c()
                    gpu.run(consume)
            else:
                anyio.run(main, backend={runner!r})
        except* KeyboardInterrupt:
            print("interrupted")
    """)
    assert (done.returncode, done.stdout) == (0, "interrupted\n"), done.stderr
    assert "its input still blocks" in done.stderr


@starts_threads_at_exit
def test_an_open_stream_is_refused_to_a_forked_child_and_ends_at_ctrl_c():
    done = run("""
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)

        async def work(scope, n):
            while n == 2:  # Python misses a signal that comes just before a thread blocks.
                await trio.sleep(0.01)
                if may_interrupt.is_set():
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return n

        def once(*args):
            signal.signal(signal.SIGINT, lambda *args: None)
            raise KeyboardInterrupt

        may_interrupt = threading.Event()
        signal.signal(signal.SIGINT, once)
        try:
            with Executor("cpu") as gpu, gpu.stream(work, iter(range(99))) as results:
                next(results)
                if not (pid := os.fork()):
                    signal.alarm(30)
                    try:
                        list(results)
                    except InvalidObjectStateError as error:
                        print("fork" in str(error))
                    sys.exit()
                assert os.waitpid(pid, 0)[1] == 0
                print(next(results))
                may_interrupt.set()
                next(results)
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n1\ninterrupted\n", "")
