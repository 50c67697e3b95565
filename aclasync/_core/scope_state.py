"""The books of one scope: what it owns, and which failures it must still report."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING
from weakref import WeakSet

from .budget import Account
from .command import Command, Failure, Waker
from .errors import ClosedError

if TYPE_CHECKING:
    from .lifetime import Allocation, Lifetime, OpenAccess, Watch


class Census:
    """What all the scopes of one context count together."""

    def __init__(self) -> None:
        self.serial = 0  # the last number that was given to a scope or a resource
        self.live = 0  # resources that users made
        self.scopes = 0  # that are open below the context
        self.maps: dict[Command, OpenAccess] = {}  # the maps and borrows that users have
        self.spoiled: set[Lifetime] = set()  # These have invalid bytes.
        self.away: set[Lifetime] = set()  # These lack memory of their own on the device, for now.
        self.detached: set[Command] = set()  # Their call has returned, so users do not count them.
        self.dropped: deque[Watch] = deque()  # Users cannot reach these. Any thread may add one.
        # Lifetimes that are closing together, with the account whose reservation ends with them.
        self.closing: dict[object, tuple[Collection[Lifetime], Account | None]] = {}


class ScopeState:
    """What the runtime knows of a scope."""

    __slots__ = (
        "account",
        "admits",
        "adopted",
        "applicants",
        "census",
        "children",
        "closed",
        "closing",
        "device",
        "ends_early",
        "has_adopted",
        "label",
        "last_release",
        "lives",
        "parent",
        "queue",
        "unseen",
        "written",
    )

    def __init__(
        self, label: str, parent: ScopeState | None, account: Account, device: int
    ) -> None:
        self.label = label
        self.parent = parent
        self.census: Census = Census() if parent is None else parent.census
        self.account = account
        self.device = device
        self.admits = True  # It takes new child scopes.
        self.closing = False  # It takes no new resources.
        self.closed = False
        self.ends_early = False  # It is closing by an error or a cancellation.
        self.last_release: Command | None = None  # It unpins a user's array, and must end first.
        self.queue: Lifetime | None = None  # its own
        self.lives: dict[Lifetime, None] = {}  # by age, unless it has adopted some
        self.has_adopted = False
        self.children: dict[ScopeState, None] = {}
        self.applicants: dict[Waker, None] = {}  # of the children that wait for memory
        # For each failure that nobody has seen: the error to raise, and the command's queue.
        self.unseen: dict[Failure, tuple[BaseException, Lifetime | None]] = {}
        self.written: WeakSet[Allocation] | None = None  # It has written these, of other scopes.
        self.adopted: list[Lifetime] | None = None  # A stream learns here what it handed up.

    @property
    def has_account(self) -> bool:
        return self.parent is not None and self.account is not self.parent.account

    @property
    def status(self) -> str:
        return "closed" if self.closed else "closing" if self.closing else "open"

    def lineage(self) -> Iterator[ScopeState]:
        scope: ScopeState | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def check(self) -> None:
        if self.closing:
            raise ClosedError(f"{self.label} has ended")

    def check_admits(self) -> None:
        if not self.admits:
            raise ClosedError(f"{self.label} has ended")

    def ledger(self) -> ScopeState:
        """Return the scope that keeps this one's books: itself, until it has closed."""
        scope = self
        while scope.closed and scope.parent is not None:
            scope = scope.parent
        return scope

    def note_write(self, allocation: Allocation) -> None:
        allocation.writer = self
        if allocation.owner is self:
            allocation.is_written_by_owner = True
        else:
            self.written = self.written or WeakSet()
            self.written.add(allocation)

    def has_written(self, allocation: Allocation) -> bool:
        if allocation.owner is self and allocation.is_written_by_owner:
            return True
        return self.written is not None and allocation in self.written

    def record(self, failure: Failure, error: BaseException, queue: Lifetime | None) -> None:
        self.ledger().unseen.setdefault(failure, (error, queue))

    def forget(self, failure: Failure) -> None:
        self.unseen.pop(failure, None)
        self.ledger().unseen.pop(failure, None)

    def call_back(self, callback: Callable[[], object]) -> None:
        """Call a user's callback. What it raises is reported when this scope ends."""
        try:
            callback()
        except BaseException as error:
            self.record(Failure(error, repr(callback), self), error, None)
