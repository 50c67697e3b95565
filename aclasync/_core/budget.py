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
        "_borrows_from",
        "_least_stuck",
        "_shortfall",
        "admitted",
        "borrowers",
        "is_wanted",
        "line",
        "parent",
        "peak",
        "promised",
        "reserved",
        "stuck",
        "used",
        "waiting",
    )

    def __init__(self, parent: Account | None, reserved: int = 0) -> None:
        self.parent = parent
        self.reserved = reserved
        self.used = 0
        self.peak = 0
        self.borrowers: set[Account] = set()  # those that have a reservation out of this one
        # Accounts that wait for a reservation out of this one, first come first served.
        self.line: OrderedDict[Account, tuple[int, Callable[[], None]]] = OrderedDict()
        self.waiting: set[Account] = set() if parent is None else parent.waiting  # in any line
        # Those that have it, and whose tasks have yet to go on.
        self.admitted: dict[Account, Callable[[], None]] = OrderedDict()
        # These would not fit even with no borrowers. Each has its place in line as a number.
        self.stuck: dict[Account, tuple[int, int, Callable[[], None]]] = {}
        self.promised = 0  # the reservations of its borrowers
        # For an item of a stream, this says whether its result is being waited for.
        self.is_wanted: Callable[[], bool] | None = None
        self._borrows_from: Account | None = None  # It has its reservation out of this one.
        self._least_stuck = math.inf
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
        account = self
        while nbytes:
            account.used = used = account.used + nbytes
            if used > account.peak:
                account.peak = used
            if account.parent is None:
                return
            if reserved := account.reserved:
                nbytes = max(reserved, used) - max(reserved, used - nbytes)
            account = account.parent

    def reserve(self, nbytes: int) -> None:
        """Change the reservation."""
        assert self.parent is not None
        before = max(self.reserved, self.used)
        self._set_reserved(nbytes)
        self.parent.charge(max(self.reserved, self.used) - before)

    def _set_reserved(self, nbytes: int) -> None:
        if self._borrows_from is not None:
            self._borrows_from.promised += nbytes - self.reserved
        self.reserved = nbytes

    def end(self) -> None:
        """Give up the reservation."""
        self.reserve(0)
        for account in self.lineage():
            account.borrowers.discard(self)
        assert self.parent is not None
        self._shortfall, siblings = math.inf, self.parent._blocked
        if len(siblings) > 2 * len(self.parent.lender().borrowers) + 16:
            siblings[:] = sorted(entry for entry in siblings if entry[2]._shortfall == entry[0])

    def hand_up(self, nbytes: int, new_owner: Account) -> None:
        """Move used bytes to an ancestor, with the part of each reservation that covered them."""
        for account in self.lineage():
            if account is new_owner:
                return
            account.used -= nbytes
            account._set_reserved(max(account.reserved - nbytes, 0))

    def lender(self) -> Account:
        """Return the nearest account, from this one up, that has a reservation."""
        return next(a for a in self.lineage() if a.reserved or a.parent is None)

    def join_line(self, account: Account, nbytes: int, wake: Callable[[], None]) -> None:
        self.line[account] = (nbytes, wake)
        self.waiting.add(account)

    def leave_line(self, account: Account) -> None:
        self.line.pop(account, None)
        self.admitted.pop(account, None)
        self.waiting.discard(account)
        self.stuck.pop(account, None)
        if self.stuck:
            next(iter(self.stuck.values()))[2]()  # The first looks for other ways to get room.

    def prefer(self, account: Account) -> None:
        """Let one that is stuck go before all others."""
        self.stuck[account] = (-1, *self.stuck[account][1:])

    def _free_the_stuck(self) -> None:
        """Put those back at the head of the line for which tensors have made room."""
        if (attainable := self.room() + self.promised) < self._least_stuck:
            return
        freed = [account for account, entry in self.stuck.items() if entry[1] <= attainable]
        for account in sorted(freed, key=lambda account: self.stuck[account][0], reverse=True):
            self.line[account] = self.stuck.pop(account)[1:]
            self.line.move_to_end(account, last=False)
        self._least_stuck = min([entry[1] for entry in self.stuck.values()], default=math.inf)

    def admit(self) -> None:
        """Grant every reservation for which a change in this account has made room."""
        for account in self.lineage():
            if account.line or account.stuck or account.admitted or account._blocked:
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
        if self.stuck:
            self._free_the_stuck()
        while self.line:
            account, (nbytes, wake) = next(iter(self.line.items()))
            if account.room() < nbytes:
                if self.parent is None and nbytes > self.room() + self.promised:
                    self.stuck[account] = (next(_arrivals), *self.line.pop(account))
                    self._least_stuck = min(self._least_stuck, nbytes)
                    wake()
                    continue
                if self.is_hopeless():
                    wake()
                break
            del self.line[account]
            self.waiting.discard(account)
            account._borrows_from = self
            account.reserve(nbytes)
            self.borrowers.add(account)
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
        return self.parent is not None and not self.borrowers
