"""Cancel everywhere: each program is interrupted at its first checkpoint, its second, and so on."""

import asyncio
import contextlib
import signal

import anyio
import pytest
import trio

from aclasync._engine.loop import Loop

from ..fake import fake_driver
from ..helpers import knobs
from .calls import Calls, on_cpu_devices
from .lab import Lab, leaves, sweep
from .programs import PROGRAMS


class Interruption:
    """Strikes at the steps ``n + offset`` of its block, and checks that the block then ends so."""

    offsets = (0,)
    lost = False
    current = None

    def __init__(self, n):
        self.struck = False
        self._steps = [n + offset for offset in self.offsets]
        self._count = 0

    @classmethod
    def step(cls):
        if (self := cls.current) is not None:
            self._count += 1
            if self._count - 1 in self._steps:
                self.struck = True
                self.strike()

    async def __aenter__(self):
        Interruption.current = self

    async def __aexit__(self, kind, error, traceback):
        Interruption.current = None
        try:  # one that came too late for the block must still be pending
            await anyio.lowlevel.checkpoint()
        except (asyncio.CancelledError, trio.Cancelled, KeyboardInterrupt) as late:
            error = error or late
        self.recover(error)
        if not all(isinstance(leaf, self.raises) for leaf in leaves(error)):
            return False
        assert self.struck == (error is not None), "the interruption was swallowed"
        return True

    def recover(self, error):
        pass


class TrioScope(Interruption):
    backend, raises = "trio", trio.Cancelled

    async def __aenter__(self):
        self._scope = anyio.CancelScope().__enter__()
        await super().__aenter__()

    def strike(self):
        self._scope.cancel()

    def recover(self, error):
        with contextlib.suppress(BaseExceptionGroup):  # the rest of a group goes on anyway
            self._scope.__exit__(error and type(error), error, None)


class AnyioScope(TrioScope):
    backend, raises = "asyncio", asyncio.CancelledError


class TaskCancel(Interruption):
    backend, raises = "asyncio", asyncio.CancelledError

    async def __aenter__(self):
        self._task = asyncio.current_task()
        await super().__aenter__()

    def strike(self):
        self._task.cancel()

    def recover(self, error):
        while self._task.uncancel():
            pass


class RepeatedTaskCancel(TaskCancel):
    offsets = (0, 1, 2, 4, 6, 9, 12)


class AsyncioCtrlC(TaskCancel):
    """asyncio's runner turns the first Ctrl-C into a cancellation of the main task."""

    def strike(self):
        signal.raise_signal(signal.SIGINT)


class TrioCtrlC(Interruption):
    backend, raises = "trio", KeyboardInterrupt

    def strike(self):
        signal.raise_signal(signal.SIGINT)


class RepeatedTrioCtrlC(TrioCtrlC):
    offsets = RepeatedTaskCancel.offsets


KINDS = [
    TrioScope,
    TrioCtrlC,
    RepeatedTrioCtrlC,
    AnyioScope,
    TaskCancel,
    RepeatedTaskCancel,
    AsyncioCtrlC,
]


@pytest.fixture(autouse=True)
def _count_steps(monkeypatch):
    """A step is a checkpoint, the start of a sleep, a wake-up, or the end of a nursery."""
    init = Loop.__init__

    def stepping(fn):
        async def call(*args):
            Interruption.step()
            return await fn(*args)

        return call

    class Flag:
        def __init__(self, flag):
            self._flag = flag
            self.wait = stepping(flag.wait)

        def set(self):
            self._flag.set()
            Interruption.step()

    class Nursery:
        def __init__(self, manager):
            self.__aenter__, self.__aexit__ = manager.__aenter__, stepping(manager.__aexit__)

    def counting_init(loop):
        init(loop)
        flag, nursery = loop.flag, loop.nursery
        loop.checkpoint = stepping(loop.checkpoint)
        loop.shielded_checkpoint = stepping(loop.shielded_checkpoint)
        loop.check_cancelled = stepping(loop.check_cancelled)
        loop.flag, loop.nursery = lambda: Flag(flag()), lambda: Nursery(nursery())

    monkeypatch.setattr(Loop, "__init__", counting_init)


def interrupt(name, kind, n, fake=None):
    lab, interruption = Lab(PROGRAMS[name], fake), kind(n)
    if kind.backend == "trio":
        trio.run(lab.run, interruption)
    else:
        asyncio.run(lab.run(interruption))
    assert lab.unreadable is None or lab.withdrawn or lab.stopped
    assert interruption.struck or not lab.stopped
    assert not lab.withdrawn or "CtrlC" in kind.__name__, "a write to a parent's tensor was lost"
    lab.audit_end()
    return interruption.struck


@pytest.mark.parametrize(
    ("kind", "device"),
    [*[(kind, "sluggish") for kind in KINDS], (TrioScope, "prompt"), (TaskCancel, "prompt")],
)
@pytest.mark.parametrize("name", [name for name, fn in PROGRAMS.items() if not fn.real])
def test_on_the_fake(name, kind, device, monkeypatch):
    if device == "sluggish":  # polling could only add steps that are all alike
        knobs.set_spin(monkeypatch, 0)

    def attempt(n):
        with fake_driver(seed=n, sluggish=device == "sluggish") as fake:
            return interrupt(name, kind, n, fake)

    assert sweep(attempt) > 1


@on_cpu_devices
@pytest.mark.parametrize("kind", [TrioScope, RepeatedTaskCancel])
@pytest.mark.parametrize("name", PROGRAMS)
def test_on_the_real_driver(name, kind, monkeypatch):
    """Where host and device share memory, which the fake's never do."""
    knobs.set_spin(monkeypatch, 0)
    calls = Calls(monkeypatch)

    def attempt(n):
        struck = interrupt(name, kind, n)
        calls.check_balance()
        return struck

    assert sweep(attempt) > 1
