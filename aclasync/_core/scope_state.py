"""The books of one scope: what it owns, and which failures it must still report."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

from .budget import Account
from .command import Failure
from .errors import ClosedError


class ScopeState:
    """What the runtime knows of a scope."""

    __slots__ = (
        "account",
        "admits",
        "adopted",
        "applicants",
        "channel",
        "children",
        "closed",
        "closing",
        "device",
        "label",
        "lives",
        "parent",
        "unseen",
        "written",
    )

    def __init__(
        self, label: str, parent: ScopeState | None, account: Account, device: int
    ) -> None:
        self.label = label
        self.parent = parent
        self.account = account
        self.device = device
        self.admits = True  # it takes new child scopes
        self.closing = False  # it takes no new resources
        self.closed = False
        self.channel: Any = None  # the lifetime of its own queue
        self.lives: dict[Any, None] = {}
        self.children: dict[ScopeState, Any] = {}  # and the scope of each
        self.applicants: dict[Any, None] = {}  # the signals of children that wait for memory
        # For each failure that nobody has seen: the error to raise, and the command's queue.
        self.unseen: dict[Failure, tuple[BaseException, Any]] = {}
        self.written: WeakSet[Any] | None = None  # the storages to which a write of its has run
        self.adopted: list[Any] | None = None  # what it handed up, if somebody needs to know

    @property
    def has_account(self) -> bool:
        return self.parent is not None and self.account is not self.parent.account

    @property
    def state(self) -> str:
        return "closed" if self.closed else "closing" if self.closing else "open"

    def lineage(self) -> Iterator[ScopeState]:
        owner: ScopeState | None = self
        while owner is not None:
            yield owner
            owner = owner.parent

    def check(self) -> None:
        if self.closing:
            raise ClosedError(f"{self.label} has ended")

    def check_admits(self) -> None:
        if not self.admits:
            raise ClosedError(f"{self.label} has ended")

    def note_write(self, storage: Any) -> None:
        storage.writer = self
        self.written = self.written or WeakSet()
        self.written.add(storage)

    def has_written(self, storage: Any) -> bool:
        return self.written is not None and storage in self.written

    def ledger(self) -> ScopeState:
        """Return the scope that keeps this one's books: itself, until it has closed."""
        owner = self
        while owner.closed and owner.parent is not None:
            owner = owner.parent
        return owner

    def record(self, failure: Failure, error: BaseException, channel: Any) -> None:
        self.ledger().unseen.setdefault(failure, (error, channel))

    def forget(self, failure: Failure) -> None:
        self.unseen.pop(failure, None)
        self.ledger().unseen.pop(failure, None)
