"""What the items of streams, and the jobs of executors, mean for a request that lacks room."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Protocol, cast

from .._core.budget import Account
from .._core.command import Point
from .._core.lifetime import Lifetime, ScopeState
from .._engine.waiting import Waiter
from .eviction import COMMANDS, is_fixed
from .line import Line
from .requests import Request, scopes_below
from .storage import Storage


class Ahead(Protocol):
    """An item of a stream, or a job. It has a ``scope`` and a ``task`` while it runs."""

    @property
    def account(self) -> Account | None: ...

    @property
    def scope(self) -> ScopeState | None: ...

    @property
    def task(self) -> object: ...

    def lives(self) -> Iterable[Lifetime]:
        """Yield its resources, its input's and its result's."""


class Crowd(Protocol):
    """An open stream or executor. Resources with a serial above ``since`` are younger than it."""

    since: int

    def others(self, account: Account) -> Iterable[Ahead]:
        """Yield its items, the latest first, but for those that ``account`` is within."""


class Items:
    """An item is *early* until its result is waited for. It may wait for that turn to get room."""

    def __init__(self, line: Line, waiter: Waiter) -> None:
        self.crowds: dict[Crowd, None] = {}
        self._line = line
        self._awaiting = waiter.awaiting
        self._maps = waiter.maps

    def beside(self, account: Account) -> list[Ahead]:
        return [item for crowd in self.crowds for item in crowd.others(account)]

    def lives_beside(self, account: Account) -> list[Lifetime]:
        return [life for item in self.beside(account) for life in item.lives()]

    def is_newcomer(self, life: Lifetime, item: Account | None) -> bool:
        """Whether anybody but that item has made it since the streams began."""
        is_young = any(life.serial > crowd.since for crowd in self.crowds)
        return is_young and life.owner.account.item() is not item

    # Who may wait for a turn

    def task_may_wait(self, request: Request) -> bool:
        """Not so inside a map for which others wait, unless only early items are held by maps."""
        if request.check is None or not request.account.is_early:
            return False
        if not self._maps.holds_up(request.task):
            return True
        return all(point.obstacle is None for point in self._awaited_in_earnest())

    def command_may_wait(self, request: Request) -> bool:
        """Not so once anybody but an early item waits for it, for one behind it, or for a map."""
        if request.command is None or not request.asker.is_early:
            return False
        behind = [request.command]
        seen: set[Point] = {request.command}
        for each in behind:
            behind += (new := set(each.followers or ()) - seen)
            seen |= new
        return not any(point in seen or point.obstacle for point in self._awaited_in_earnest())

    def _awaited_in_earnest(self) -> list[Point]:
        """Return the calls for which tasks wait, other than those of early items."""
        items = self.beside(Account(None))
        early = {item.task for item in items if item.account and item.account.is_early}
        return [point for task, point in self._awaiting.items() if task not in early]

    @property
    def has_waiting_commands(self) -> bool:
        """Whether any command waits for its item's turn, and with it all that follow it."""
        return any(each.command and each.group != COMMANDS for each in self._line.of_items())

    # What the others have

    def reservations(self, asker: Account) -> Iterator[Account]:
        """Yield the accounts of the other items that have a reservation, and of their scopes."""
        for item in self.beside(asker):
            inner = [] if item.scope is None else [s.account for s in scopes_below(item.scope)]
            accounts = dict.fromkeys([*reversed(inner), item.account])
            yield from [each for each in accounts if each and each.reserved and each.item()]

    def stalled_reservations(self, asker: Account) -> list[Account]:
        """Return those that may last until their items are wanted, since an early one waits."""
        begun = [r for r in self._line.of_items() if not (r.is_reservation and r.account.is_item)]
        if not any(request.asker.is_early for request in begun):
            return []
        return [account for account in self.reservations(asker) if account.is_early]

    def will_let_go(self, request: Request, missing: int) -> bool:
        """Whether a task gets enough once running items have ended whose memory cannot move."""
        if request.check is None or self._maps.awaited() or self.has_waiting_commands:
            return False
        waiting = {account for r in self._line.of_items() for account in r.asker.lineage()}
        fixed = movable = 0
        for item in self.beside(request.asker):
            goes_on = item.scope is not None and item.account not in waiting
            for storage in cast("set[Storage]", {life for life in item.lives() if life.charged}):
                if not is_fixed(storage):
                    movable += storage.charged
                elif goes_on and storage.owner.account.item() is item.account:
                    fixed += storage.charged
        return fixed > 0 and fixed + movable >= missing
