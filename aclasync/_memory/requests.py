"""A wish for device memory, and the error for one that cannot be met."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from operator import attrgetter

from .._core.budget import Account
from .._core.command import Command, Kept, Place
from .._core.errors import AclError, OutOfMemoryError
from .._core.lifetime import Lifetime, ScopeState
from .._core.types import format_bytes
from .pool import Block

_NAMED_HOLDERS = 5


class Request:
    """A wish for blocks: all of them, or none. With no ``sizes``, it only waits its turn.

    It is a task's if it has a ``check``, which raises once the wish is void.
    """

    __slots__ = (
        "account",
        "answer",
        "blocks",
        "check",
        "command",
        "error",
        "favourites",
        "hollow",
        "is_answered",
        "is_reservation",
        "key",
        "lane",
        "refusal",
        "sizes",
        "was_refused",
        "what",
    )

    def __init__(
        self,
        account: Account,
        sizes: Sequence[int],
        what: str,
        answer: Callable[[], None],
        *,
        key: Hashable = None,
        check: Callable[[], None] | None = None,
        command: Command | None = None,
    ) -> None:
        self.account = account
        self.sizes = sizes
        self.what = what
        self.answer = answer  # It is called once the request has its blocks or its error.
        self.key = key  # An image has one, and its block may come without memory.
        self.lane: Place | None = None  # It can use a block that is still busy on this lane.
        self.check = check
        self.command = command  # The tensors of this command must stay where they are.
        self.favourites: Sequence[Block] = ()  # For each size, it takes this block if that is free.
        self.hollow: Block | None = None  # It asks only for new memory under this block.
        self.was_refused = not sizes  # After the driver's refusal, it waits for releases.
        self.refusal: OutOfMemoryError | None = None  # The driver's, with nothing left to release.
        self.is_reservation = False
        self.is_answered = False
        self.blocks: list[Block] = []
        self.error: AclError | None = None

    @property
    def line(self) -> Hashable:
        """Requests of one line fare much alike, so only its first needs to be tried."""
        return self.account, sum(self.sizes).bit_length(), self.check is None

    @property
    def keeps(self) -> Collection[Kept]:
        return () if self.command is None else self.command.action.keeps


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


def lives_below(scope: ScopeState) -> Iterator[Lifetime]:
    stack = [scope]
    while stack:
        yield from (scope := stack.pop()).lives
        stack += scope.children
