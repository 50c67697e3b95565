"""The lifetime of a queue, with the lane that it takes at first use."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import cast

from .._core.command import Command, Join, Point
from .._core.lifetime import Lifetime, ScopeState
from .._core.lines import Line
from .._core.states import SUBMITTED
from .._core.timelines import last_calls
from .._engine.lanes import Kind, Lane, LanePool, LaneUser
from .._runtime.runtime import Runtime


class QueueState(LaneUser):
    """What is behind a `Queue`, and behind a scope's own."""

    _called: Sequence[Command] = ()  # These stand for its commands up to `_serial`.
    _serial = 0
    _former: Sequence[Lane] = ()  # It has yet to give back these, which it uses no more.

    def __init__(
        self, runtime: Runtime, owner: ScopeState, kind: Kind, origin: Line | None
    ) -> None:
        Lifetime.__init__(self, owner, "queue", None, origin)
        self.runtime = runtime
        self.dispatcher = runtime.dispatcher
        self.kind = kind
        self.lane = None

    @property
    def is_noticed(self) -> bool:
        return super().is_noticed or bool(self.lane and self.lane.exposures)

    def last_points(self) -> list[Point]:
        return last_calls(self, self.context.latest)

    def take_lane(self) -> Lane:
        assert self.runtime.lanes is not None
        self.lane = lane = self.runtime.lanes.take(self.kind)
        self.lanes = (lane, *self.lanes)
        return lane

    async def open_lane(self) -> Lane:
        """Return the lane, once it has its driver queue."""
        runtime = self.runtime
        lane = self.lane or self.take_lane()
        if not lane.is_open:
            create = partial(runtime.need_driver("a queue").create_queue, *lane.kind)
            queue = await runtime.create(runtime.root, "create a queue", create)
            if not lane.is_open:
                lane.take_queue(queue)
            else:
                runtime.releaser.discard(queue)
        return lane

    def replace_lane(self, lane: Lane) -> None:
        """Use a lane over a user's queue from now on."""
        # Commands that other tasks have called meanwhile stay on the old one, and so may a borrow.
        if not (self.context.maps or self.commands or self.last_points()):
            self.dispose()
        elif self.lane is not None:
            self._former = (*self._former, self.lane)
        self.kind, self.lane, self.lanes = lane.kind, lane, (lane, *self.lanes)

    def reset(self, device: int) -> None:
        """Start afresh on a new back end."""
        self.kind, self.lane, self.lanes, self._former = Kind(device), None, (), ()

    def dispose(self) -> None:
        """Give its lanes back: to the pool or, if they are over a user's queue, for release."""
        if self.lane is not None:
            for lane in (self.lane, *self._former):
                if lane.users:
                    cast("LanePool", self.runtime.lanes).give(lane)
                else:
                    lane.is_released = True
                    self.runtime.releaser.discard(lane.queue)
            self.lane, self._former = None, ()

    async def wait_for_calls(self) -> None:
        """Wait for all that was called on it so far. Always a point of cancellation."""
        waiter, newest = self.runtime.waiter, self.context.latest
        if self.commands:
            await waiter.wait_all(self._commands_so_far())
        if points := last_calls(self, newest):
            await waiter.wait_all(points)
        else:
            await waiter.loop.pause()

    def _commands_so_far(self) -> Sequence[Command]:
        """Return a few commands that follow all of its own. Each call adds to the last one's."""
        newer = list(takewhile(lambda c: c.serial > self._serial, reversed(self.commands)))
        self._serial = next(reversed(self.commands)).serial
        older = [command for command in self._called if command.state < SUBMITTED]
        self._called = self.runtime.order.fold(Join(), older + newer[::-1], None)
        return self._called


def queue_of(scope: ScopeState) -> QueueState:
    """Return an open scope's own queue."""
    assert isinstance(scope.queue, QueueState)
    return scope.queue
