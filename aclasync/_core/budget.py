"""Who may use how much of the memory limit.

Accounts form a tree, as scopes do. An account costs its parent the larger of what it reserved
and what it uses, so a scope draws on its own reservation first, then on those around it, and
then on what nobody has reserved.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator

_arrivals = itertools.count()


class Account:
    """The memory of one scope and all below it. The root's reservation is the limit."""

    __slots__ = (
        "_blocked",
        "_shortfall",
        "admitted",
        "line",
        "parent",
        "patience",
        "peak",
        "reserved",
        "tenants",
        "used",
        "waiting",
    )

    def __init__(self, parent: Account | None, reserved: int = 0) -> None:
        self.parent = parent
        self.reserved = reserved
        self.used = 0
        self.peak = 0
        self.tenants: set[Account] = set()  # those that have a reservation out of this one
        # Accounts that wait for a reservation out of this one, first come first served.
        self.line: dict[Account, tuple[int, Callable[[], None]]] = OrderedDict()
        self.waiting: set[Account] = set() if parent is None else parent.waiting  # in any line
        # Those that have it, and whose tasks have yet to go on.
        self.admitted: dict[Account, Callable[[], None]] = OrderedDict()
        # For an item of a stream: how many seconds to wait for other items to free memory.
        self.patience: Callable[[], float] | None = None
        # The room that its parent must have before any line in or below it can move.
        self._shortfall = math.inf
        self._blocked: list[tuple[float, int, Account]] = []  # a heap of children, by shortfall

    def lineage(self) -> Iterator[Account]:
        account: Account | None = self
        while account is not None:
            yield account
            account = account.parent

    def room(self) -> int:
        """Return how many more bytes this account could use now."""
        room, account = 0, self
        while True:
            if account.reserved > account.used:
                room += account.reserved - account.used
            if account.parent is None:
                return room
            account = account.parent

    def charge(self, nbytes: int) -> None:
        """Count ``nbytes`` more as used, or fewer if it is negative."""
        account: Account | None = self
        while account is not None and nbytes:
            before, reserved = account.used, account.reserved
            account.used = used = before + nbytes
            if used > account.peak:
                account.peak = used
            if reserved:
                nbytes = max(reserved, used) - max(reserved, before)
            account = account.parent

    def reserve(self, nbytes: int) -> None:
        """Change the reservation."""
        assert self.parent is not None
        before = max(self.reserved, self.used)
        self.reserved = nbytes
        self.parent.charge(max(self.reserved, self.used) - before)

    def end(self) -> None:
        """Give up the reservation."""
        self.reserve(0)
        for account in self.lineage():
            account.tenants.discard(self)
        assert self.parent is not None
        self._shortfall, siblings = math.inf, self.parent._blocked
        if len(siblings) > 2 * len(self.parent.sponsor().tenants) + 16:
            siblings[:] = sorted(entry for entry in siblings if entry[2]._shortfall == entry[0])

    def hand_up(self, nbytes: int, heir: Account) -> None:
        """Move used bytes to an ancestor, with the part of each reservation that covered them."""
        for account in self.lineage():
            if account is heir:
                return
            account.used -= nbytes
            account.reserved = max(account.reserved - nbytes, 0)

    def sponsor(self) -> Account:
        """Return the nearest account, from this one up, that has a reservation."""
        return next(a for a in self.lineage() if a.reserved or a.parent is None)

    def admit(self) -> None:
        """Grant every reservation for which a change in this account has made room."""
        for account in self.lineage():
            if account.line or account.admitted or account._blocked:
                account._admit_below()

    def _admit_below(self) -> None:
        """Grant the reservations at the head of the line, and of its children's, as they fit.

        Only the first task is woken, and wakes the next as it goes on: trio would shuffle them.
        """
        blocked = self._blocked
        while blocked and blocked[0][0] <= self.room():
            shortfall, _, child = heapq.heappop(blocked)
            if child._shortfall == shortfall:
                child._shortfall = math.inf
                child._admit_below()
        while self.line:
            account, (nbytes, wake) = next(iter(self.line.items()))
            if account.room() < nbytes:
                if self.is_hopeless():
                    wake()
                break
            del self.line[account]
            self.waiting.discard(account)
            account.reserve(nbytes)
            self.tenants.add(account)
            self.admitted[account] = wake
        if self.admitted:
            next(iter(self.admitted.values()))()
        need = next(iter(self.line.values()))[0] if self.line else math.inf
        need = min(need, blocked[0][0]) if blocked else need
        shortfall = need - max(self.reserved - self.used, 0)
        if self.parent is not None and shortfall < self._shortfall:
            self._shortfall = shortfall
            heapq.heappush(self.parent._blocked, (shortfall, next(_arrivals), self))

    def is_hopeless(self) -> bool:
        """Whether this is a scope's reservation, of which no child has a part to give back."""
        return self.parent is not None and not self.tenants
