"""What a call of a recording works with, and leaves ready for the next."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from time import perf_counter

import numpy as np

from ..._core.command import Command
from ..._core.layout import Layout
from ..._core.states import HELD
from ..._core.types import NDArray
from ..._engine.lanes import Kind, Lane
from ..._memory.pinned import recycling_cap
from ..._memory.pool import Block
from ..._memory.requests import Request
from ..._runtime.runtime import Runtime
from .plan import Plan, SpareKernels
from .script import HostStage, Script

_MAX_PLANS = 8  # for each workspace
_MAX_CALLS = 8  # This many calls of one recording are under way at once, apart from its streams'.
_NO_AREA: NDArray = np.empty(0, np.uint8)


class Loan:
    """The blocks for a call's temporaries.

    Calls that follow each other in one driver queue never run at once, and so can share a loan.
    """

    __slots__ = ("request", "users")

    def __init__(self, request: Request) -> None:
        self.request = request
        self.users = 1


class Workspace:
    """A lane, a pinned area for the host's side of transfers, and the plans that use those."""

    def __init__(self, runtime: Runtime, kind: Kind, lane: Lane | None) -> None:
        self.kind = kind
        self.lane = lane
        self.area = _NO_AREA
        self.loan: Loan | None = None  # the latest
        self.blocks: Sequence[Block] = ()  # The latest loan had these, and so its plan has too.
        self.users = 0
        self.since = 0.0
        self._runtime = runtime
        self._is_pinned = True
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._arrays_for: tuple[Script, int] | None = None
        self._arrays: dict[HostStage, list[NDArray]] = {}

    def make_room(self, nbytes: int) -> Callable[[], None] | None:
        """Get an area of that size. Returns what a worker must call first, if anything."""
        if self.area.nbytes < nbytes:
            host = self._runtime.host
            self.clear()
            host.check_pinnable(nbytes)
            self.area = host.lease(block := host.take(nbytes), Layout((nbytes,), _NO_AREA.dtype))
            self._is_pinned = block.pin is not None or self._runtime.backend.shared
        return None if self._is_pinned else partial(self._pin, self.area)

    def _pin(self, area: NDArray) -> None:
        self._runtime.host.pin(area)
        self._is_pinned = self._is_pinned or area is self.area

    def arrays(self, script: Script, capacity: int) -> dict[HostStage, list[NDArray]]:
        """Return the part of the area for each transfer and each item."""
        if self._arrays_for != (script, capacity):
            self._arrays_for, self._arrays = (script, capacity), {}
            for stage in (*script.uploads, *script.reads):
                starts = [stage.start * capacity + item * stage.stride for item in range(capacity)]
                layouts = [Layout(stage.layout.shape, stage.layout.dtype, at) for at in starts]
                self._arrays[stage] = [layout.over(self.area) for layout in layouts]
        return self._arrays

    def plan(self, key: Hashable, make: Callable[[], Plan]) -> Plan:
        if (plan := self._plans.get(key)) is not None:
            self._plans.move_to_end(key)
            return plan
        if len(self._plans) >= _MAX_PLANS:
            self._plans.popitem(last=False)[1].forget()
        plan = self._plans[key] = make()
        return plan

    def clear(self) -> None:
        while self._plans:
            self._plans.popitem()[1].forget()
        self.area, self._is_pinned, self._arrays_for, self._arrays = _NO_AREA, True, None, {}


class Workspaces:
    """Those of one recording. The idle ones age as the pool's blocks do."""

    def __init__(self, runtime: Runtime) -> None:
        self.spares = SpareKernels()
        self._runtime = runtime
        self._free: dict[Kind, list[Workspace]] = {}  # These have a lane of their own.
        self._of_lane: dict[Lane, Workspace] = {}  # All replays in a queue's lane share one.
        self._calls = 0
        self._waiting: OrderedDict[Command, None] = OrderedDict()
        self._is_closed = False

    def admit(self, command: Command, area: int) -> bool:
        """Count a call as under way, or else have its command retried once another has ended."""
        if self._calls >= min(_MAX_CALLS, most_areas(area)):
            self._waiting[command] = None
            return False
        self._waiting.pop(command, None)
        self._calls += 1
        return True

    def leave(self, *, was_admitted: bool) -> None:
        """A call has ended. If it was woken and never came in, the next gets its turn."""
        self._calls -= was_admitted
        while self._waiting:
            if (command := self._waiting.popitem(last=False)[0]).state == HELD:
                self._runtime.dispatcher.retry(command)
                return

    def take(self, kind: Kind) -> Workspace:
        if free := self._free.get(kind):
            workspace = free.pop()
        else:
            lanes = self._runtime.lanes
            workspace = Workspace(self._runtime, kind, None if lanes is None else lanes.take(kind))
        workspace.users = 1
        return workspace

    def share(self, lane: Lane) -> Workspace:
        if (workspace := self._of_lane.get(lane)) is None:
            workspace = self._of_lane[lane] = Workspace(self._runtime, lane.kind, lane)
        workspace.users += 1
        return workspace

    def give(self, workspace: Workspace) -> None:
        workspace.users -= 1
        workspace.since = perf_counter()
        if workspace.lane is None or self._of_lane.get(workspace.lane) is not workspace:
            self._free.setdefault(workspace.kind, []).append(workspace)
        if self._is_closed:
            self.trim(workspace.since)
        else:
            self._runtime.releaser.trim_later(self)

    def trim(self, cutoff: float) -> bool:
        # A worker that has the gate may be taking spare kernels.
        with self._runtime.dispatcher.inbox.gate_if_open() as has_gate:
            if has_gate or self._is_closed:
                self._drop(cutoff)
        return bool(self._of_lane) or any(self._free.values())

    def _drop(self, cutoff: float) -> None:
        for lane, workspace in tuple(self._of_lane.items()):
            if not workspace.users and workspace.since <= cutoff:
                self._of_lane.pop(lane).clear()
        for free in self._free.values():
            while free and free[0].since <= cutoff:
                (workspace := free.pop(0)).clear()
                if workspace.lane is not None and self._runtime.lanes is not None:
                    self._runtime.lanes.give(workspace.lane)

    def close(self) -> None:
        self._is_closed = True
        self._runtime.releaser.caches.pop(self, None)
        self._drop(perf_counter())
        while self.spares.made:
            self._runtime.releaser.discard(self.spares.made.pop())


def most_areas(nbytes: int) -> int:
    """Return how many areas of that size a recording's calls, or one stream, may have at once."""
    return max(recycling_cap() // max(nbytes, 1), 1)


def sizes_for(script: Script, count: int) -> Sequence[int]:
    """Return the sizes of the blocks for the temporaries of so many items."""
    if count == 1:
        return script.block_sizes
    return [script.stride(size) * (count - 1) + size for size in script.block_sizes]
