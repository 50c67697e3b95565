"""The lifetime of a queue, with the lane that it takes at first use."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import takewhile

from .._core.command import Command, Join
from .._core.lifetime import Lifetime
from .._core.scope_state import ScopeState
from .._core.states import DONE
from .._engine.lanes import Kind, Lane, LanePool, LaneUser
from .._memory.releases import Releaser
from .._memory.runtime import Runtime


class QueueState(LaneUser):
    """What is behind a `Queue`, and behind a scope's own."""

    __slots__ = ("_called", "_lanes", "_serial", "kind", "runtime")

    def __init__(self, runtime: Runtime, owner: ScopeState, kind: Kind, origin: str) -> None:
        Lifetime.__init__(self, owner, "queue", None, origin)
        self.runtime = runtime
        self.kind = kind
        self.lane = None
        # Each lane that it has yet to give back, to the pool or, over a user's queue, for release.
        self._lanes: list[tuple[Lane, LanePool | Releaser]] = []
        self._called: Sequence[Command] = ()  # These stand for its commands up to `_serial`.
        self._serial = 0

    @property
    def is_noticed(self) -> bool:
        return super().is_noticed or bool(self.lane and self.lane.is_exposed)

    def take_lane(self) -> Lane:
        lanes = self.runtime.lanes
        assert lanes is not None
        self.lane = lane = lanes.take(self.kind)
        self._lanes.append((lane, lanes))
        return lane

    async def open_lane(self) -> Lane:
        """Return the lane, once it has its driver queue."""
        runtime = self.runtime
        lane = self.lane or self.take_lane()
        if lane.queue is None:
            create = partial(runtime.need_driver("a queue").create_queue, *lane.kind)
            queue = await runtime.create(runtime.root, "create a queue", create)
            if lane.queue is None:
                lane.queue = queue
            else:
                runtime.releaser.discard(queue)
        return lane

    def replace_lane(self, lane: Lane) -> None:
        """Use a lane over a user's queue from now on."""
        # Commands that other tasks have called meanwhile stay on the old one, and so may a borrow.
        if not (self.census.maps or self.commands):
            self.dispose()
        self.kind, self.lane = lane.kind, lane
        self._lanes.append((lane, self.runtime.releaser))

    def reset(self, device: int) -> None:
        """Start afresh on a new back end."""
        self.kind, self.lane, self._lanes = Kind(device), None, []

    def dispose(self) -> None:
        while self._lanes:
            lane, home = self._lanes.pop()
            if isinstance(home, LanePool):
                home.give(lane)
            elif lane.queue is not None:
                lane.is_released = True
                home.discard(lane.queue)

    def called_so_far(self) -> Sequence[Command]:
        """Return a few commands that end with all of its own. Each call adds to the last one's."""
        if not self.commands:
            return ()
        newer = list(takewhile(lambda c: c.serial > self._serial, reversed(self.commands)))
        self._serial = next(reversed(self.commands)).serial
        older = [command for command in self._called if command.state < DONE]
        self._called = self.runtime.order.fold(Join(), older + newer[::-1], None)
        return self._called


def queue_of(scope: ScopeState) -> QueueState:
    """Return an open scope's own queue."""
    assert isinstance(scope.queue, QueueState)
    return scope.queue
