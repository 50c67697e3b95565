"""A hostile GPU driver, so that a machine with no GPU can guard the paths that only GPUs take.

Every ``Context()`` that opens inside the block gets it::

    with fake_driver(seed=3, devices=2) as fake:
        async with Context() as ctx:
            program = await ctx.build(SOURCE)
            x = await ctx.zeros(8, np.uint32)
            with fake.hold("bump") as held:  # kernels called bump do not end inside this block
                event = ctx.launch(program.bump, x, 1, global_size=8)
                assert held.entered.is_set() and not event.done
            fake.inject("status", call="launch")  # the next kernel fails as it runs

Its memory is apart from the host's and starts as garbage. It runs a command only after a flush,
in any order that in-order queues and wait lists allow, as the seed decides. Releases, pinning,
loading a program and a big stack's first launch wait for all running commands, as NVIDIA's do.
The launch of a kernel that prints waits for that kernel too, as Intel's does. Downloaded data may
be used only after a call that waits, as the specification says.

A breach of the rules of the driver protocol is recorded in ``fake.violations`` and raised as a
`Violation` when the block ends, whatever the package did meanwhile. `Fake` has the controls, and
`tests.fake.kernels` the kernels. ``SOURCE`` is real OpenCL C too.
"""

import contextlib

import pytest

from aclasync import _backend
from aclasync._core.states import DONE
from aclasync._engine.completion import Collector
from aclasync._memory.pool import Pool
from aclasync._memory.releases import Releaser
from aclasync._runtime.programs import Programs
from aclasync._runtime.runtime import Runtime

from .control import FAULTS, Fake, Violation
from .driver import FakeDriver, Gate
from .kernels import KERNELS, SOURCE, kernel
from .objects import FakeEvent

__all__ = ["FAULTS", "KERNELS", "SOURCE", "Fake", "Violation", "fake_driver", "kernel"]


@contextlib.contextmanager
def fake_driver(**options):
    """Install the fake for the length of a block. ``options`` are those of `Fake`."""
    fake = Fake(**options)
    attach, discard, close = Runtime.attach, Releaser.discard, Pool.close

    def open_context(*args):
        return FakeDriver(fake)

    def watch_gate(runtime, backend):
        if isinstance(backend, FakeDriver):
            backend.dispatcher = dispatcher = runtime.dispatcher
            if not isinstance(dispatcher.inbox.gate, Gate):
                dispatcher.inbox.gate = Gate()
        attach(runtime, backend)

    # What the pool holds at the end is the back end's to release. Anything else was lost.
    def note_discard(releaser, handle, *args, **kwargs):
        fake.accounted.add(handle)
        discard(releaser, handle, *args, **kwargs)

    def note_pooled(pool):
        for blocks in (pool._by_age, *pool._busy.values()):
            fake.accounted.update(block.memory for block in blocks)
        close(pool)

    def note_unused(programs, loaded, give=Programs.give):
        give(programs, loaded)
        fake.accounted.update(unused.handle for unused in programs._unused)

    def check_waited(collector, lane, *goal, collect=Collector.collect):
        marks = lane.marks.copy()
        has_retired = collect(collector, lane, *goal)
        for point, end, *_ in marks:
            if point.state == DONE and isinstance(end, FakeEvent):
                lane.driver.check_acknowledged(end)
        return has_retired

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_backend, "open_context", open_context)
        patch.setattr(_backend, "share_context", open_context)
        patch.setattr(Runtime, "attach", watch_gate)
        patch.setattr(Releaser, "discard", note_discard)
        patch.setattr(Pool, "close", note_pooled)
        patch.setattr(Programs, "give", note_unused)
        patch.setattr(Collector, "collect", check_waited)
        try:
            yield fake
        finally:
            fake.let_go()
            fake.check()
    fake.check_closed()
