"""What a context has once it shares its devices: a backlog for each, and whose call is whose."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from .._core.command import Kept
from .._core.ledger import Ledger
from .backlog import Backlog
from .lanes import Lane

# This has the context and the priority of the innermost scope that the task is in, of those that
# were given one.
ambient: ContextVar[tuple[object, int] | None] = ContextVar("aclasync priority", default=None)


class Sharing:
    """``context`` is what `ambient` names it by."""

    def __init__(self, context: object, limit: float) -> None:
        self.backlogs: dict[int, Backlog] = {}
        # Each poll calls these, for running commands whose parts may wait long for a backlog.
        self.overseers: dict[Callable[[], None], None] = {}
        self._context = context
        self._limit = limit

    def backlog_of(self, device: int) -> Backlog:
        if device not in self.backlogs:
            self.backlogs[device] = Backlog(self._limit)
        return self.backlogs[device]

    def backlog_for(self, lane: Lane) -> Backlog | None:
        """A user's own work in a lane may wait for anything, so no backlog counts such a lane."""
        return None if lane.exposures else self.backlog_of(lane.kind.device)

    def priority_of(self, queue: Kept | None, owner: Ledger | None) -> int:
        """A call on no queue, such as a read, is as urgent as the scope that its task is in."""
        if queue is None and (around := ambient.get()) and around[0] is self._context:
            return around[1]
        return 0 if owner is None else owner.priority

    def time_in_hand(self) -> float:
        """Return how soon the first of the devices that have work would run out of it."""
        in_hand = [
            seconds for each in self.backlogs.values() if (seconds := each.seconds) or each.waiting
        ]
        return min(in_hand) if in_hand else 0.0

    def holds_back(self, priority: int) -> bool:
        """Whether commands of that priority, or more urgent ones, wait for a backlog."""
        firsts = [backlog.waiting.first() for backlog in self.backlogs.values()]
        return any(first is not None and first.priority >= priority for first in firsts)

    @property
    def has_waiting(self) -> bool:
        return any(backlog.waiting for backlog in self.backlogs.values())
