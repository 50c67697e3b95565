"""A scope as its calls know it: where their memory is charged and their failures are reported."""

from __future__ import annotations

from collections.abc import Callable
from weakref import WeakSet

from .budget import Account


class Failure:
    """An error, shared by the call that met it and by those that failed because of it."""

    __slots__ = ("__weakref__", "error", "label", "origin", "traceback")

    def __init__(self, error: BaseException, label: str, origin: Ledger | None) -> None:
        self.error = error
        self.traceback = error.__traceback__
        self.label = label
        self.origin = origin  # This is the owner of the call that failed first.

    def see(self, owner: Ledger | None) -> None:
        """Record that the error was raised to the user, through a call of ``owner``."""
        for scope in (owner, self.origin):
            if scope is not None:
                scope.forget(self)


class Ledger:
    """The base of `ScopeState`."""

    closed = False
    priority = 0
    ends_early = False  # It is closing by an error or a cancellation.
    written: WeakSet[object] | None = None  # It has written these allocations of other scopes.

    def __init__(self, label: str, parent: Ledger | None, account: Account) -> None:
        self.label = label
        self.parent = parent
        self.account = account
        # For each failure that nobody has seen: the error to raise, and the call's queue.
        self.unseen: dict[Failure, tuple[BaseException, object]] = {}

    def nearest_open(self) -> Ledger:
        """Return the scope that keeps this one's books: itself, until it has closed."""
        scope = self
        while scope.closed and scope.parent is not None:
            scope = scope.parent
        return scope

    def record(self, failure: Failure, error: BaseException, queue: object) -> None:
        self.nearest_open().unseen.setdefault(failure, (error, queue))

    def forget(self, failure: Failure) -> None:
        self.unseen.pop(failure, None)
        self.nearest_open().unseen.pop(failure, None)

    def call_back(self, callback: Callable[[], object]) -> None:
        """Call a user's callback. What it raises is reported when this scope ends."""
        try:
            callback()
        except BaseException as error:
            self.record(Failure(error, repr(callback), self), error, None)
