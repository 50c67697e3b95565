"""A context on the real driver closes though a call to that driver has not returned."""

import numpy as np

from aclasync import Context
from aclasync._backend.opencl.driver import ClDriver
from aclasync._backend.opencl.handles import ClHandle

from ..helpers import knobs
from ..helpers.host_tasks import Gate
from ..helpers.programs import SOURCE
from ..helpers.waiting import until


async def test_a_context_closes_while_a_cancelled_build_compiles(monkeypatch):
    compile_ = ClDriver.compile
    with Gate() as gate:
        monkeypatch.setattr(ClDriver, "compile", lambda *args: gate() or compile_(*args))
        async with Context() as ctx:
            ctx.start_soon(ctx.build, SOURCE)
            await until(gate.entered.is_set)
            ctx.cancel_scope.cancel()
    assert (ctx.closed, ctx.refcount) == (True, 0)


async def test_a_context_closes_though_the_driver_never_lets_go_of_it(monkeypatch, caplog):
    """As NVIDIA does if a user event was dropped without being set."""
    release = ClHandle.release

    def stuck_release(handle):
        if handle.kind == "Context":
            gate()
        release(handle)

    monkeypatch.setattr(ClHandle, "release", stuck_release)
    knobs.set_last_release_patience(monkeypatch, 0)
    with Gate() as gate:
        async with Context() as ctx:
            await ctx.zeros(4, np.uint8)
        await until(gate.entered.is_set)
    assert ctx.statistics().bytes_pooled == 0
    assert "UserEvent" in caplog.text
