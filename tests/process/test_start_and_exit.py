"""What only a whole process shows: missing tools, fork, Ctrl-C, endless work, and exit."""

import textwrap

import pytest

from ..helpers.device import IS_CPU_DEVICE, needs_linker
from ..helpers.processes import run_python
from ..helpers.programs import SOURCE

PRELUDE = '''
import asyncio, os, signal, sys, threading, time, traceback, warnings
import anyio, numpy as np, trio
import aclasync
from aclasync import Context

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
ENDLESS = "__kernel void spin(volatile __global int *stop) { while (!*stop); }"


def run(main):
    """Run on the chosen loop, as a program would, and print how that ended."""

    async def on_asyncio():
        # Without a wake-up socket, asyncio misses a signal that comes just as it goes to sleep.
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)
        await main()

    try:
        trio.run(main) if LOOP == "trio" else asyncio.run(on_asyncio())
    except BaseException as error:
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        print(type(error).__name__, error)


def loop_is_asleep():
    frame = sys._current_frames()[threading.main_thread().ident]
    return frame.f_code.co_name in ("get_events", "select") and frame.f_locals["timeout"] != 0


def ctrl_c(*conditions):
    """Press Ctrl-C once for each condition, when it holds and the loop has gone to sleep."""

    def press():
        for condition in conditions:
            while not (loop_is_asleep() and condition() and loop_is_asleep()):
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()


async def start_endless_work(scope, kind):
    tensor = await scope.zeros(1, np.int32)
    if kind == "host task":
        event = scope.run_host(lambda array: threading.Event().wait(), writes=[tensor])
    else:
        event = scope.launch((await scope.build(ENDLESS)).spin, tensor, global_size=1)
    while "held" in repr(event):  # or it would simply be withdrawn
        await anyio.sleep(0)
    return event
'''

on_a_cpu_only = pytest.mark.skipif(not IS_CPU_DEVICE, reason="an endless kernel needs a CPU device")


@pytest.fixture(params=["trio", "asyncio"])
def loop(request):
    return request.param


def output(code, loop="trio", env=None, *, lost=False, **constants):
    """Return the lines that a program prints. It must end by itself, cleanly and quietly.

    With ``lost``, the log's one line about a lost context is expected on stderr.
    """
    constants |= {"LOOP": loop, "SOURCE": SOURCE}
    head = "".join(f"{name} = {value!r}\n" for name, value in constants.items())
    result = run_python(head + PRELUDE + textwrap.dedent(code), env=env, timeout=60)
    complaints = [line.split(":")[0] for line in result.stderr.splitlines()]
    assert (result.returncode, complaints) == (0, ["the context is lost"] * lost), result
    return [line.strip() for line in result.stdout.splitlines()]


def test_with_no_driver_there_are_no_devices_and_the_cpu_target_works(tmp_path, monkeypatch):
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
    code = """
        async def main():
            print(aclasync.devices())
            async with Context(aclasync.Target.CPU) as ctx:
                print(await (await ctx.upload([1, 2])).read())
            async with Context():
                pass

        run(main)
    """
    env = {"OCL_ICD_VENDORS": str(tmp_path / "none")}
    devices, result, error = output(code, env=env)
    assert (devices, result) == ("[]", "[1 2]")
    assert error.startswith("UnsupportedTargetError")
    assert "pip install 'aclasync[pocl]'" in error


@needs_linker
def test_pocl_without_ld_is_an_error_that_names_it_even_for_a_cached_program(tmp_path):
    code = """
        async def main():
            async with Context() as ctx:
                program, tensor = await ctx.build(SOURCE), await ctx.zeros(1, np.int32)
                await ctx.launch(program.affine, tensor, 1, 1, global_size=1)

        run(main)
    """
    assert output(code) == []
    [error] = output(code, env={"PATH": str(tmp_path)})
    assert error.startswith("UnsupportedConfigError")
    assert "`ld`" in error


def test_a_forked_child_is_told_to_use_spawn_and_the_parent_goes_on():
    code = """
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)

        def in_a_child(fn):
            if not (pid := os.fork()):
                try:
                    fn()
                except aclasync.InvalidObjectStateError as error:
                    print(error)
                sys.stdout.flush()
                os._exit(0)
            os.waitpid(pid, 0)

        async def new_context():
            async with Context():
                pass

        async def main():
            async with Context() as ctx:
                tensor = await ctx.zeros(1, np.int32)
                in_a_child(lambda: ctx.fill(tensor, 2))
                in_a_child(aclasync.devices)
                assert await tensor.read() == 0

        run(main)
        in_a_child(lambda: run(new_context))
    """
    assert ["spawn" in line for line in output(code)] == [True] * 3


@pytest.mark.parametrize("compiler", ["real", "stuck"])
def test_ctrl_c_in_a_build(loop, compiler, tmp_path):
    code = """
        from aclasync._backend.opencl.driver import ClDriver

        def is_compiling():
            frames = sys._current_frames().values()
            return any("BuildProgram" in traceback.format_stack(frame, 1)[0] for frame in frames)

        async def main():
            began = threading.Event()
            # An interrupted compiler may print errors itself. Python's stderr is still checked.
            sys.stderr = open(os.dup(2), "w", buffering=1, closefd=False)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            if COMPILER == "stuck":
                ClDriver.compile = lambda *args: began.set() or threading.Event().wait()
            async with Context() as ctx:
                ctrl_c(lambda: began.is_set() or is_compiling())
                await ctx.build(SOURCE)
                began.set()  # a quick compiler has won the race
                await anyio.sleep_forever()

        run(main)
    """
    env = {"ACLASYNC_CACHE_DIR": str(tmp_path), "POCL_CACHE_DIR": str(tmp_path)}
    assert output(code, loop, env, COMPILER=compiler) == ["KeyboardInterrupt"]


def test_exit_is_quiet_while_a_cancelled_build_writes_to_the_cache(tmp_path):
    code = """
        import zipfile

        async def main():
            began = threading.Event()
            zipfile.ZipFile.writestr = lambda *args: began.set() or threading.Event().wait()
            async with Context() as ctx:
                ctrl_c(began.is_set)
                await ctx.build(SOURCE)
                await anyio.sleep_forever()

        run(main)
    """
    assert output(code, env={"ACLASYNC_CACHE_DIR": str(tmp_path)}) == ["KeyboardInterrupt"]


@pytest.mark.parametrize("place", ["wait", "stream"])
def test_one_ctrl_c_withdraws_what_is_held_and_closes_everything(loop, place):
    code = """
        import pyopencl as cl

        async def work(scope, item):
            await scope.fill(await scope.zeros(4, np.int32), item, wait_for=[never])

        async def main():
            global never
            async with ctx:
                never = cl.UserEvent(ctx.cl_context)
                ctrl_c(lambda: ctx.refcount == (1 if PLACE == "wait" else 3))
                if PLACE == "wait":
                    await work(ctx, 1)
                async with ctx.stream(work, range(9), depth=3) as results:
                    await anext(results)

        ctx = Context()
        run(main)
        never.set_status(cl.command_execution_status.COMPLETE)
        print(ctx.closed, ctx.refcount, signal.getsignal(signal.SIGINT).__name__)
    """
    assert output(code, loop, PLACE=place) == ["KeyboardInterrupt", "True 0 default_int_handler"]


@pytest.mark.parametrize(
    ("place", "work"),
    [
        ("context", "host task"),
        ("child task", "host task"),
        ("stream", "host task"),
        pytest.param("context", "kernel", marks=on_a_cpu_only),
    ],
)
def test_a_second_ctrl_c_ends_the_process_while_endless_work_drains(loop, place, work):
    code = """
        async def wait(scope, item=None):
            event = await start_endless_work(scope, WORK)
            ctrl_c(lambda: True, lambda: "closing" in repr(scope))
            await event

        async def child_task(ctx):
            async with ctx.open_scope() as scope:
                await wait(scope)

        async def main():
            async with Context() as ctx:
                if PLACE == "context":
                    await wait(ctx)
                elif PLACE == "child task":
                    ctx.start_soon(child_task, ctx)
                else:
                    async with ctx.stream(wait, [0]) as results:
                        await anext(results)

        run(main)
    """
    assert output(code, loop, lost=True, PLACE=place, WORK=work) == ["KeyboardInterrupt"]


@pytest.mark.parametrize("place", ["main task", "child task"])
def test_the_first_ctrl_c_is_enough_if_a_teardown_waits_already(loop, place):
    code = """
        async def leave_work_behind(ctx):
            async with ctx.open_scope() as scope:
                await start_endless_work(scope, "host task")
                ctrl_c(lambda: "closing" in repr(scope))

        async def main():
            async with Context() as ctx:
                if PLACE == "main task":
                    await leave_work_behind(ctx)
                else:
                    ctx.start_soon(leave_work_behind, ctx)

        run(main)
    """
    assert output(code, loop, lost=True, PLACE=place) == ["KeyboardInterrupt"]


@pytest.mark.parametrize("work", ["host task", pytest.param("kernel", marks=on_a_cpu_only)])
def test_close_timeout_ends_the_process_unattended(work):
    code = """
        async def main():
            async with Context(close_timeout=0.05) as ctx:
                await start_endless_work(ctx, WORK)

        run(main)
    """
    assert "close_timeout=0.05" in output(code, lost=True, WORK=work)[0]


@pytest.mark.parametrize("place", ["main task", "child task"])
@pytest.mark.parametrize("when", ["in the block", "in the teardown"])
def test_ctrl_c_withdraws_writes_to_a_parents_tensor_too(loop, place, when):
    code = """
        gate = threading.Event()

        async def job(tensor):
            async with ctx.open_scope() as scope:
                await scope.fill(tensor, 1)
                scope.fill(tensor, 2, wait_for=[ctx.run_host(gate.wait)])
                if WHEN == "in the teardown":
                    ctrl_c(lambda: "closing" in repr(scope))
                    scope.cancel_scope.cancel()
                else:
                    ctrl_c(lambda: True)
                await anyio.sleep_forever()

        async def main():
            async with ctx:
                tensor = await ctx.zeros(1, np.int32)
                try:
                    if PLACE == "main task":
                        await job(tensor)
                    async with anyio.create_task_group() as tasks:
                        tasks.start_soon(job, tensor)
                finally:
                    gate.set()
                    try:
                        ctx.copyto(tensor, tensor)
                    except aclasync.InvalidObjectStateError as error:
                        print("invalid" in str(error))

        ctx = Context()
        run(main)
    """
    assert output(code, loop, PLACE=place, WHEN=when) == ["True", "KeyboardInterrupt"]


def test_a_ctrl_c_that_was_caught_does_not_change_a_later_cancellation():
    code = """
        gate = threading.Event()

        async def main():
            async with Context() as ctx:
                tensor = await ctx.zeros(1, np.int32)
                with trio.CancelScope() as outer:
                    async with ctx.open_scope() as scope:
                        try:
                            ctrl_c(lambda: True)
                            await trio.sleep_forever()
                        except KeyboardInterrupt:
                            await trio.testing.wait_all_tasks_blocked()
                        scope.fill(tensor, 2, wait_for=[ctx.run_host(gate.wait)])
                        ctx.start_soon(trio.to_thread.run_sync, gate.set)
                        outer.cancel()
                print(await tensor.read())

        import trio.testing

        run(main)
    """
    assert output(code) == ["[2]"]


@pytest.mark.parametrize("ending", ["normal", "cancelled"])
@pytest.mark.parametrize("handler", ["signal.signal", "the loop's"])
def test_a_sigint_that_the_program_handles_changes_nothing(loop, handler, ending):
    code = """
        from aclasync._engine import deadline

        deadline._GRACE = 0
        gate, caught = threading.Event(), []

        async def listen(task_status):
            if HANDLER == "signal.signal":
                signal.signal(signal.SIGINT, lambda *args: caught.append(None))
                task_status.started()
                while not caught:
                    await anyio.sleep(0.001)
            else:
                with anyio.open_signal_receiver(signal.SIGINT) as signals:
                    task_status.started()
                    await anext(signals)
            await anyio.wait_all_tasks_blocked()
            gate.set()

        async def main():
            async with Context() as ctx:
                tensor = await ctx.zeros(1, np.int32)
                await ctx.start(listen)
                async with ctx.open_scope() as scope:
                    scope.fill(tensor, 2, wait_for=[scope.run_host(gate.wait)])
                    ctrl_c(lambda: "closing" in repr(scope))
                    if ENDING == "cancelled":
                        scope.cancel_scope.cancel()
                print(await tensor.read())

        run(main)
    """
    assert output(code, loop, HANDLER=handler, ENDING=ending) == ["[2]"]


@pytest.mark.parametrize("work", ["host task", pytest.param("kernel", marks=on_a_cpu_only)])
def test_other_libraries_output_is_kept_after_close_timeout(work, tmp_path):
    code = """
        import ctypes

        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"data", ctypes.c_void_p(libc.fopen(FILE.encode(), b"w")))
        if WORK == "host task":
            libc.__cxa_atexit(libc.unlink, ctypes.c_char_p(MARK := f"{FILE}.mark".encode()), None)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(MARK))
            open(MARK, "w").close()

        async def main():
            async with Context(close_timeout=0.05) as ctx:
                await start_endless_work(ctx, WORK)

        run(main)
    """
    output(code, lost=True, WORK=work, FILE=str(tmp_path / "log"))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"log": "data"}


def test_runaway_recursion_through_scopes_is_raised_and_everything_closes(loop):
    code = """
        async def deep(scope):
            async with scope.open_scope() as child:
                child.fill(await child.zeros(1, np.int32), 1)
                await deep(child)

        async def main():
            async with ctx:
                await deep(ctx)

        ctx = Context()
        run(main)
        print(ctx.closed, ctx.refcount)
    """
    error, state = output(code, loop)
    assert (error.split()[0], state) == ("RecursionError", "True 0")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("ending", ["return", "exit"])
def test_exit_straight_after_a_first_launch(loop, ending, tmp_path, request):
    code = """
        async def main():
            async with Context() as ctx:
                program, tensor = await ctx.build(SOURCE), await ctx.zeros(64, np.int32)
                ctx.launch(program.affine, tensor, 1, 1, global_size=64)
                if ENDING == "exit":
                    sys.exit("early")

        run(main)
    """
    for attempt in range(25 if request.config.getoption("--soak") else 1):
        env = {"POCL_CACHE_DIR": str(tmp_path / str(attempt))}  # so that the launch compiles
        assert output(code, loop, env, ENDING=ending) == ["SystemExit early"] * (ending == "exit")
