"""An error planted in aclasync's own books is raised, and every teardown still ends.

The trace is told of each step of a command, so its methods are where the errors are planted.
"""

import pytest

from aclasync import Context, DeviceError
from aclasync._engine.trace import Trace

from ..helpers.data import ints
from ..helpers.errors import Boom
from ..helpers.host_tasks import explode, held, nothing
from ..helpers.waiting import other_tasks, settled


@pytest.mark.parametrize("step", ["placed", "started", "ended", "memory"])
async def test_an_unexpected_error_loses_the_context_loudly(
    any_options, step, tmp_path, monkeypatch
):
    def fail(*args):
        monkeypatch.setattr(Trace, step, original)
        raise Boom

    async def catching(call, *args):
        try:
            await call(*args)
        except (DeviceError, Boom) as error:
            errors.append(error)

    async def program():
        async with ctx, ctx.open_scope() as scope:
            tensor = await ints(scope, 1)
            with held(scope, tensor):
                tasks.start_soon(catching, scope.fill(tensor, 2).wait)
                await settled()
                monkeypatch.setattr(Trace, step, fail)
                scope.run_host(nothing, reads=[tensor])

    errors, original = [], getattr(Trace, step)
    ctx = Context(**any_options, trace=tmp_path / "trace")
    async with other_tasks() as tasks:
        await catching(program)
    assert errors
    assert all(isinstance(error, Boom) or isinstance(error.__cause__, Boom) for error in errors)
    left = ctx.statistics()
    assert (ctx.closed, left.pending_commands, left.bytes_pinned) == (True, 0, 0)


@pytest.mark.parametrize("step", ["placed", "ended", "memory"])
async def test_an_error_that_comes_again_and_again_still_lets_a_context_end(
    step, tmp_path, monkeypatch
):
    with pytest.raises((DeviceError, Boom)):
        async with Context("cpu", trace=tmp_path / "trace") as ctx:
            tensor = await ints(ctx, 1)
            monkeypatch.setattr(Trace, step, explode)
            ctx.run_host(nothing, reads=[tensor])
    assert ctx.closed


@pytest.mark.parametrize("error", [MemoryError, Boom, OSError])
async def test_any_error_in_writing_the_trace_is_raised(monkeypatch, tmp_path, error):
    def fail(trace):
        raise error

    monkeypatch.setattr(Trace, "write", fail)
    with pytest.raises(error):
        async with Context("cpu", trace=tmp_path / "trace") as ctx:
            await ints(ctx, 1)
    assert ctx.closed
