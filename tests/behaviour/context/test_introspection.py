"""What users can see: statistics, reprs, the tree of scopes, the log, and the error classes."""

import copy
import dataclasses
import logging
import pickle

import numpy as np
import pytest

import aclasync
from aclasync import Context, Status, Target

from ...helpers.data import ints
from ...helpers.device import DEVICE
from ...helpers.errors import here
from ...helpers.host_tasks import Gate, explode, held, nothing
from ...helpers.programs import SOURCE
from ...helpers.waiting import other_tasks, until


async def test_statistics_are_a_frozen_snapshot_and_outlast_the_context(any_options):
    async with Context(**any_options, memory_limit=4096) as ctx:
        empty = ctx.statistics()
        await (await ctx.empty(100, np.uint8)).aclose()
        async with ctx.open_scope(reserve=1000) as scope:
            tensor = await scope.empty(300, np.uint8)
            async with tensor.map():
                scope.fill(tensor, 0)
                busy = ctx.statistics()
    expected = {
        "bytes_in_use": (0, 300, 0),
        "bytes_pooled": (0, 100, 0),
        "bytes_reserved": (0, 700, 0),
        "peak_bytes": (0, 400, 400),
        "memory_limit": (4096, 4096, 4096),
        "live_resources": (0, 1, 0),
        "open_scopes": (0, 1, 0),
        "pending_commands": (0, 2, 0),
    }
    snapshots = (empty, busy, ctx.statistics())
    assert {name: tuple(getattr(s, name) for s in snapshots) for name in expected} == expected
    with pytest.raises(dataclasses.FrozenInstanceError):
        busy.peak_bytes = 0


async def test_reprs_say_what_a_thing_is_and_its_state(ctx):
    scope = ctx.open_scope(name="job")
    assert repr(scope) == "<Scope: not open>"
    async with scope:
        tensor = await ints(scope, 1, 2, name="frame")
        program, queue = await scope.build(SOURCE), await scope.queue(profiling=True)
        with held(scope, tensor):
            event = queue.launch(program.affine, tensor, 1, 1, global_size=2)
            assert repr(event) == "<event of kernel affine: held>"
            assert repr(tensor) == "<tensor 'frame': shape=(2,), dtype=int32, open, refcount=2>"
            assert "profiling, open, refcount=1" in repr(queue)
            assert "'affine'" in repr(program)
            assert "affine(" in repr(program.affine)
            assert repr(scope) == "<scope 'job': open, 3 resources, 0 child scopes>"
            assert repr(ctx) == "<the context: open, 0 resources, 1 child scopes>"
    assert repr(event).endswith("done>")
    for thing in (scope, tensor, queue, program):
        assert "closed" in repr(thing)


async def test_describe_shows_what_is_stuck_and_on_whom(any_options, capsys):
    async def apply():
        async with ctx.open_scope(reserve=1024):
            pass

    async with (
        Context(**any_options, memory_limit=1024) as ctx,
        other_tasks() as tasks,
        ctx.open_scope(name="job", reserve=64) as scope,
    ):
        tasks.start_soon(apply)
        tensor, made_at = await scope.upload(np.int32([1]), name="frame"), here()
        _, retained_at = tensor.retain(), here()
        array, mapped_at = await tensor.map(), here()
        for _ in range(12):
            scope.fill(tensor, 0)
        failed = scope.run_host(explode)
        await until(lambda: failed.done and ctx.statistics().waiting_scopes)
        text = ctx.describe()
        ctx.dump()
        tensor.release()
        await tensor.unmap(array)
        with pytest.raises(Exception, match="went wrong"):
            await failed
    assert capsys.readouterr().out == text + "\n"
    map_label = f"the \"rw\" map of tensor 'frame' at {mapped_at}"
    assert {
        "the context: open, 1 scopes wait for their reserve",
        "  scope 'job': open, uses 4 bytes, reserved 64 bytes",
        "    failure that nobody has seen: Boom('it went wrong')",
        f"    tensor 'frame': open, refcount 14, 4 bytes, made at {made_at}",
        f"      retain() at {retained_at}",
        f"      {map_label} (running)",
        f"      fill of tensor 'frame' (held), waits for {map_label}",
        "      and 3 more commands",
    } <= set(text.splitlines())
    assert ctx.describe() == "the context: closed"


async def test_the_log_tells_of_opening_failures_and_closing_below_warning_level(caplog):
    caplog.set_level(logging.DEBUG, "aclasync")
    async with Context(on_error=nothing) as ctx:
        ctx.run_host(explode)
    assert [(r.levelname, r.getMessage()) for r in caplog.records if r.name == "aclasync"] == [
        ("INFO", f"opened a context on {DEVICE.name.strip()}"),
        ("DEBUG", "host task explode failed: Boom('it went wrong')"),
        ("INFO", "closed the context"),
    ]


async def test_a_lost_context_is_logged_once_as_an_error(caplog):
    with Gate() as endless, pytest.raises(aclasync.DeviceError):
        async with Context(Target.CPU, close_timeout=0) as ctx, ctx.open_scope() as scope:
            scope.run_host(endless)
    assert [r.levelname for r in caplog.records if "lost" in r.getMessage()] == ["ERROR"]


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
async def test_a_resource_cannot_be_duplicated(cpu_ctx, duplicate):
    with pytest.raises(aclasync.InvalidArgumentError, match="cannot be copied"):
        duplicate(await ints(cpu_ctx, 1))


# Each class's built-in, and its status, with the number that Arm Compute Library gives that.
ERRORS = {
    "AclError": (Exception, Status.RUNTIME_ERROR, 1),
    "BuildError": (RuntimeError, Status.RUNTIME_ERROR, 1),
    "DeviceError": (RuntimeError, Status.RUNTIME_ERROR, 1),
    "DeviceLostError": (aclasync.DeviceError, Status.RUNTIME_ERROR, 1),
    "OutOfMemoryError": (MemoryError, Status.OUT_OF_MEMORY, 2),
    "UnsupportedTargetError": (RuntimeError, Status.UNSUPPORTED_TARGET, 4),
    "InvalidTargetError": (RuntimeError, Status.INVALID_TARGET, 5),
    "InvalidArgumentError": ((ValueError, TypeError), Status.INVALID_ARGUMENT, 6),
    "UnsupportedConfigError": (RuntimeError, Status.UNSUPPORTED_CONFIG, 7),
    "InvalidObjectStateError": (RuntimeError, Status.INVALID_OBJECT_STATE, 8),
    "KernelFaultError": (RuntimeError, Status.RUNTIME_ERROR, 1),
    "LeakError": (RuntimeError, Status.INVALID_OBJECT_STATE, 8),
}


@pytest.mark.parametrize("name", [name for name in aclasync.__all__ if name.endswith("Error")])
def test_an_error_has_its_bases_and_status_and_survives_pickling(name):
    kind, (built_in, status, number) = getattr(aclasync, name), ERRORS[name]
    assert issubclass(kind, aclasync.AclError)
    assert all(issubclass(kind, base) for base in np.atleast_1d(built_in))
    extra = {"DeviceError": {"code": -5}, "BuildError": {"log": "line 1"}}.get(name, {})
    error = kind("the message", **extra)
    error.add_note("a note")
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert (type(each), str(each), each.__notes__) == (kind, "the message", ["a note"])
        assert each.status is status
        assert each.status == number
        assert {field: getattr(each, field) for field in extra} == extra


async def test_errors_as_they_are_raised_survive_pickling(ctx):
    """They cross processes in Dask and in process pools."""
    program, closed = await ctx.build(SOURCE), await ints(ctx, 1)
    await closed.aclose()
    for call in (closed.read, lambda: program.missing, lambda: ctx.empty(1 << 60, "u1")):
        with pytest.raises(aclasync.AclError) as caught:
            await call()
        twin = pickle.loads(pickle.dumps(caught.value))
        assert (type(twin), str(twin)) == (caught.type, str(caught.value))
