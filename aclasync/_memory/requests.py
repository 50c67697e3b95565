"""A wish for device memory, and the error for one that cannot be met."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from .._core.budget import Account
from .._core.command import Command, Kept, Place
from .._core.errors import AclError, OutOfMemoryError
from .._core.lifetime import Lifetime, ScopeState
from .._core.types import format_bytes
from .pool import Block

_NAMED_HOLDERS = 5


@dataclass(eq=False, slots=True)
class Request:
    """A wish for blocks of some ``sizes``: all of them, or none. It may be for a reservation."""

    account: Account
    sizes: Sequence[int]
    what: str
    check: Callable[[], None] | None = None  # A task's has this, which raises once it is void.
    task: object = None
    command: Command | None = None  # A command's has this, whose tensors must stay where they are.
    key: Hashable = None  # An image has one, and its block may come without memory.
    lane: Place | None = None  # It can use a block that is still busy on this lane.
    is_exact: bool = False  # It takes no block with slack.
    is_reservation: bool = False

    # The line knows it by these.
    group: Hashable = None  # Those of one group fare alike, so only the first is tried.
    priority: float = 0  # The highest is served first, and of equals the lowest rank.
    rank: tuple[int, ...] = ()
    answer: Callable[[], None] | None = None  # It is called once the wait is over.
    is_waiting: bool = False
    has_claim: bool = False  # The memory that is on the move is for it.
    has_displaced: bool = False  # In some attempt, others were to leave for it.
    is_watchful: bool = True  # It is tried again whenever a call has ended.
    most_room: int = 0  # No more than this was free in any attempt for its command.
    paid_for: int = 0  # Its command's scope has given up some of its reservation for this much.
    fixed: int = 0  # Its command waits for other items to let go of this much.

    was_refused: bool = False  # After the driver's refusal, it waits for releases.
    refusal: OutOfMemoryError | None = None  # The driver gave it, with nothing left to release.
    blocks: list[Block] = field(default_factory=list)
    error: AclError | None = None

    @property
    def keeps(self) -> Collection[Kept]:
        return () if self.command is None else self.command.action.keeps

    @property
    def asker(self) -> Account:
        """The account of the scope that waits. Another may pay, for a tensor that comes back."""
        if (command := self.command) is None:
            return self.account
        return command.action.item or (command.owner.account if command.owner else self.account)

    def raise_error(self) -> None:
        """Raise its error, if it has one, and forget it.

        The traceback leads to this request. A cycle would keep the tensors of the code that has
        failed, and with them the room that another try needs.
        """
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = self.refusal = None

    def is_void(self) -> bool:
        """Whether its task can use no memory any more. It then has its error."""
        try:
            if self.check is not None:
                self.check()
        except AclError as error:
            self.error = error.with_traceback(None)
        return self.error is not None


def largest_holders(root: ScopeState) -> str:
    """Return lines that name the resources with the most memory, and where each was made."""
    holders = [life for life in lives_below(root) if life.charged]
    lines = [
        f"\n  {format_bytes(life.charged)}: {life.label} of {life.owner.label}, "
        f"made at {life.origin}{', closing' if life.state else ''}"
        for life in heapq.nlargest(_NAMED_HOLDERS, holders, key=attrgetter("charged"))
    ]
    if (others := len(holders) - len(lines)) > 0:
        lines.append(f"\n  and {others} more")
    return "\nThe largest holders are:" + "".join(lines) if lines else ""


def scopes_below(scope: ScopeState) -> Iterator[ScopeState]:
    """Yield a scope and all within it, each before its children."""
    stack = [scope]
    while stack:
        yield (scope := stack.pop())
        stack += scope.children


def lives_below(scope: ScopeState) -> Iterator[Lifetime]:
    for each in scopes_below(scope):
        yield from each.lives
