"""The threads that share one large transfer."""

import threading

import anyio
import numpy as np

from aclasync import Context, Target

from ..helpers import knobs
from ..helpers.data import MIB
from ..helpers.waiting import until


async def test_a_transfer_waits_for_a_helper_whose_own_helper_finished_first(monkeypatch):
    """The first helper is stopped just after it has started another, with a piece in its hands."""
    knobs.set_transfer_threads(monkeypatch, 8)
    knobs.set_largest_transfer_piece(monkeypatch, MIB)
    async with Context(Target.CPU) as ctx:
        tensor, out = await ctx.upload(np.ones(64 * MIB, np.uint8)), np.zeros(64 * MIB, np.uint8)
        workers, staging = ctx._runtime.dispatcher.workers, ctx._runtime.transfers.staging
        run, local, first, resume = workers.run, threading.local(), iter([True]), threading.Event()
        stopped = threading.Event()

        def run_and_pause(job):
            def marked():
                local.is_helper = job.func.__name__ == "_help"
                job()

            run(marked)
            if getattr(local, "is_helper", False) and next(first, False):
                stopped.set()
                resume.wait()
            elif job.func.__name__ == "_help":
                helpers.append(job)
                if len(helpers) == 1:
                    stopped.wait()  # so that slots are left for the first helper to give away

        helpers = []
        monkeypatch.setattr(workers, "run", run_and_pause)

        async def read():
            await tensor.read(out)
            assert out.all()

        async with anyio.create_task_group() as group:
            group.start_soon(read)
            try:
                await until(lambda: stopped.is_set() and len(staging._idle) == 7)
                await anyio.wait_all_tasks_blocked()
                assert tensor.refcount == 1
            finally:
                resume.set()
        monkeypatch.undo()
