"""Who may use how much of the memory limit.

Accounts form a tree, as scopes do. An account costs its parent the larger of what it reserved
and what it uses, so a scope draws on its own reservation first, then on those around it, and
then on what nobody has reserved.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator


class Account:
    """The memory of one scope and all below it. The root's reservation is the limit."""

    __slots__ = (
        "away",
        "borrowers",
        "borrows_from",
        "is_item",
        "is_wanted",
        "parent",
        "peak",
        "promised",
        "reserved",
        "reserved_at",
        "used",
    )

    def __init__(self, parent: Account | None, reserved: int = 0, is_item: bool = False) -> None:
        self.parent = parent
        self.is_item = is_item  # It is that of a stream's item or an executor's job.
        self.reserved = reserved
        self.reserved_at = 0  # Its reservation is younger than the calls up to this one.
        self.used = 0
        self.peak = 0
        self.away = 0  # Its tensors have no more than this on the host, or on the way.
        self.borrowers = 0  # This many have a reservation out of this one,
        self.promised = 0  # and theirs come to this.
        # For an item of a stream, this says whether its result is being waited for.
        self.is_wanted: Callable[[], bool] | None = None
        self.borrows_from: Account | None = None  # It has its reservation out of this one.

    def lineage(self) -> Iterator[Account]:
        account: Account | None = self
        while account is not None:
            yield account
            account = account.parent

    @property
    def is_early(self) -> bool:
        """Whether it is within a stream's item for whose result nobody waits yet."""
        return any(a.is_wanted is not None and not a.is_wanted() for a in self.lineage())

    def item(self) -> Account | None:
        """Return the account of the innermost item or job that it is within."""
        return next((account for account in self.lineage() if account.is_item), None)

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

    def lender(self) -> Account:
        """Return the nearest account, from this one up, that has a reservation."""
        account = self
        while not account.reserved and account.parent is not None:
            account = account.parent
        return account

    def borrow(self, lender: Account, nbytes: int) -> None:
        """Take a reservation out of that of ``lender``."""
        self.borrows_from = lender
        lender.borrowers += 1
        self._change_reservation(nbytes)

    def end(self) -> None:
        """Give up the reservation, if it has one."""
        if self.borrows_from is not None:
            self._change_reservation(0)
            self.borrows_from.borrowers -= 1
            self.borrows_from = None

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Have no reservation for a moment. Others may then be left with some of its room."""
        reserved = self.reserved
        self._change_reservation(0)
        try:
            yield
        finally:
            self._change_reservation(reserved)

    def give_up(self, nbytes: int, to: Account) -> None:
        """Shrink the reservations around this account, so that ``to`` has that much more room."""
        shared = set(to.lineage())
        for account in self.lineage():
            if account not in shared and (unused := account.reserved - account.used) > 0:
                account._change_reservation(account.reserved - min(nbytes, unused))

    def _change_reservation(self, nbytes: int) -> None:
        assert self.parent is not None
        before = max(self.reserved, self.used)
        self._set_reserved(nbytes)
        self.parent.charge(max(self.reserved, self.used) - before)

    def _set_reserved(self, nbytes: int) -> None:
        if self.borrows_from is not None:
            self.borrows_from.promised += nbytes - self.reserved
        self.reserved = nbytes

    def hand_up(self, nbytes: int, new_owner: Account) -> None:
        """Move used bytes to an ancestor, with the part of each reservation that covered them."""
        for account in self.lineage():
            if account is new_owner:
                return
            account.used -= nbytes
            account._set_reserved(max(account.reserved - nbytes, 0))
