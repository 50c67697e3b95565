"""What the items of streams, and the jobs of executors, mean for a request that lacks room."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Protocol, cast

from .._core.budget import Account
from .._core.command import Command, Point
from .._core.graph import with_followers
from .._core.lifetime import Lifetime, ScopeState
from .._engine.waiting import Waiter
from .eviction import COMMANDS, is_fixed
from .line import Line
from .requests import Request, scopes_below
from .storage import Storage

_NOBODY = Account(None)  # Every item is beside this account.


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
    opener: object  # This task has opened it, and so was not started by any of its items.

    def others(self, account: Account) -> Iterable[Ahead]:
        """Yield its items, the latest first, but for those that ``account`` is within."""


class Items:
    """An item is *early* until its result is waited for. It may wait for that turn to get room."""

    def __init__(self, line: Line, waiter: Waiter) -> None:
        self.crowds: dict[Crowd, bool] = {}  # Each says whether an item has fixed any memory.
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

    def note_fixed(self, account: Account) -> None:
        """Some memory of that account is about to become such as cannot move."""
        for item in [each for each in account.lineage() if each.is_item]:
            self.crowds.update(dict.fromkeys(self._crowds_with(item), True))

    def may_fix_memory(self, asker: Account) -> bool:
        """Whether room that its item gets out of turn might not come back when it is needed."""
        return any(self.crowds[crowd] for crowd in self._crowds_with(asker.item()))

    def _crowds_with(self, item: Account | None) -> list[Crowd]:
        return [
            crowd
            for crowd in self.crowds
            if any(each.account is item for each in crowd.others(_NOBODY))
        ]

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
        return _are_free(self._awaited_in_earnest(), with_followers([request.command]))

    def maps_that_await(self, command: Command) -> set[Command]:
        """Return the maps and borrows whose blocks wait for it, or for one behind it."""
        held = with_followers([command])
        tasks = [task for task, point in self._awaiting.items() if point in held]
        return {ticket for task in tasks for ticket in self._maps.of_task.get(task, ())}

    def _awaited_in_earnest(self) -> list[Point]:
        """Return the calls for which tasks wait, other than those of early items."""
        items = self.beside(_NOBODY)
        early = {item.task for item in items if item.account and item.account.is_early}
        return [point for task, point in self._awaiting.items() if task not in early]

    @property
    def has_waiting_commands(self) -> bool:
        """Whether any command waits for other items, and with it all that follow it."""
        return any(map(_has_stepped_aside, self._line.of_items()))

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

    def fixed_worth_a_wait(self, request: Request, missing: int) -> int:
        """Return `fixed_for_a_while`, or 0 if the request would still lack room after that."""
        fixed = self.fixed_for_a_while(request)
        lives = {life for life in self.lives_beside(request.asker) if life.charged}
        movable = sum([s.charged for s in cast("set[Storage]", lives) if not is_fixed(s)])
        return fixed if fixed + movable >= missing else 0

    def fixed_for_a_while(self, request: Request) -> int:
        """Return the bytes that cannot move of the other items that will end by themselves.

        Those lack no memory, and wait neither for a command that does nor for a map.
        """
        in_line = self._line.of_items()
        is_task = request.command is None  # Two tasks could wait for each other's memory.
        stalled = [each for each in in_line if _may_last(each) or (is_task and not each.command)]
        waiting = {account for each in stalled for account in each.asker.lineage()}
        commands = [each.command for each in in_line if _has_stepped_aside(each)]
        held = with_followers([command for command in (request.command, *commands) if command])
        accounts = {item.task: item.account for item in self.beside(_NOBODY)}
        unknown = set[object]()  # An item may have started these tasks.
        for task, point in self._awaiting.items():
            if _are_free([point], held):
                continue
            if (account := accounts.get(task)) is None:
                unknown.add(task)
            else:
                waiting.update(account.lineage())
        return sum(
            storage.charged
            for crowd in self.crowds
            if unknown <= {crowd.opener}
            for item in crowd.others(request.asker)
            if item.scope is not None and item.account not in waiting
            for storage in cast("set[Storage]", {life for life in item.lives() if life.charged})
            if is_fixed(storage) and storage.owner.account.item() is item.account
        )


def _are_free(awaited: Iterable[Point], held: Collection[Point]) -> bool:
    return not any(point in held or point.obstacle for point in awaited)


def _has_stepped_aside(request: Request) -> bool:
    return request.command is not None and request.group != COMMANDS


def _may_last(request: Request) -> bool:
    """Whether it may stay in line until some other item has ended."""
    is_early_task = request.command is None and request.asker.is_early
    return is_early_task or request.is_reservation or _has_stepped_aside(request)
