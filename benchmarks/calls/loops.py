"""A second rig on asyncio, so that both loops and the peer can take turns in each round."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import trio
from anyio.from_thread import BlockingPortal, start_blocking_portal

from aclasync import Context

from ..harness import KERNELS, Contestant, Rig


class OtherLoop(NamedTuple):
    """An asyncio loop on a thread of its own, and a rig whose context belongs to that loop."""

    portal: BlockingPortal
    rig: Rig

    def running(self, contestant: Contestant) -> Contestant:
        """Return a contestant for trio that runs the given one on this loop."""
        return partial(trio.to_thread.run_sync, self.portal.call, contestant)


@contextlib.contextmanager
def other_loop(rig: Rig, is_wanted: bool = True) -> Iterator[OtherLoop | None]:
    if not is_wanted:
        yield None
        return
    with (
        start_blocking_portal("asyncio") as portal,
        portal.wrap_async_context_manager(Context(device=rig.ctx.cl_device)) as ctx,
    ):
        program = portal.call(ctx.build, KERNELS)
        yield OtherLoop(portal, dataclasses.replace(rig, ctx=ctx, program=program))
