"""The ways in which memory comes for a request that lacks room."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import cast

from .._core.budget import Account
from .._core.command import Command
from .._core.graph import behind_obstacles
from .._core.lifetime import Lifetime, ScopeState
from .._core.states import DOOMED
from .._engine.dispatch import Dispatcher
from .eviction import COMMANDS, Evictor
from .idle import IdleTensors
from .items import Items
from .line import Line
from .pool import Block, Pool
from .reclaim import Reclaimer
from .requests import Request, lives_below
from .spill import Spiller
from .storage import Storage

_CHARGED = attrgetter("charged")


class Ways:
    """Each way says whether the request can wait for ``missing`` bytes, and sets those moving."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        root: ScopeState,
        pool: Pool,
        reclaimer: Reclaimer,
        spiller: Spiller,
        line: Line,
        items: Items,
    ) -> None:
        self.evictor = Evictor(spiller, line)
        self.lent: dict[Request, None] = {}  # Commands have these temporary buffers.
        self.waking: set[Request | Block] = set()  # These have memory that no resource has yet.
        self._root = root
        self._context = root.context
        self._foreign = dispatcher.foreign
        self._pool = pool
        self._reclaimer = reclaimer
        self._spiller = spiller
        self._line = line
        self._items = items
        self._idle = IdleTensors(dispatcher, root, line)

    def will_come(self, request: Request, missing: int) -> bool:
        """If those that can leave are too few, they may still be enough with those that close."""
        tried = set[int]()
        for is_last_hope in (False, True):
            if (rest := self._left_after_closings(request, missing, is_last_hope)) <= 0:
                request.has_claim |= request.has_displaced  # It needs the room that those left.
                self._set_idle_closings_aside(request, missing, is_last_hope)
                return request.error is None
            amounts = sorted({missing, rest} - tried, reverse=True)
            can_wait = any(self.displace(request, n) for n in amounts if request.error is None)
            request.has_displaced |= request.has_claim
            if can_wait or request.error is not None:
                return can_wait
            tried.update(amounts)
        return False

    def watch_items(self) -> None:
        """A request lacks room, which an item's host task may have while it waits for the asker."""
        if self._items.crowds:
            self._idle.look_later()

    def _set_idle_closings_aside(self, request: Request, missing: int, is_last_hope: bool) -> None:
        """Move closing tensors away that have long been held up, perhaps by a wait for the asker.

        What holds them up is a user's event, or another item's host task.
        """
        is_behind_event = is_last_hope and request.check is not None and self._foreign.watches
        if is_behind_event:
            self._idle.look_later()
        is_unstarted_item = request.is_reservation and request.account.is_item
        if is_unstarted_item or not self._idle:  # Such an item holds nobody up.
            return
        lives = (
            self._closing_lives() if is_behind_event else self._items.lives_beside(request.asker)
        )
        idle = [life for life in lives if life in self._idle]
        if not self._move_out(request, missing, idle, ()) and request.error is None:
            holders = {account for life in idle for account in life.owner.account.lineage()}
            self._end_one(filter(holders.__contains__, self._items.reservations(request.asker)))

    def _closing_lives(self) -> list[Lifetime]:
        return [life for lives, _ in self._context.closing.values() for life in lives]

    def comes_by_itself(self, request: Request, missing: int) -> bool:
        """Whether temporary buffers will come back, or enough resources will close."""
        return self._left_after_closings(request, missing, is_last_hope=False) <= 0

    def _left_after_closings(self, request: Request, missing: int, is_last_hope: bool) -> int:
        """A command waits for all temporary buffers, since it lets no other command get more."""
        for loan in self.lent:
            if loan.command not in self.evictor.waiting:
                missing -= missing if request.check is None else sum(loan.sizes)
        for lives, ending in self._context.closing.values():
            if missing <= 0:
                break
            if self._will_close(request, lives, is_last_hope=is_last_hope):
                missing -= sum([life.charged for life in lives if life.will_close])
                missing -= 0 if ending is None else max(ending.reserved - ending.used, 0)
        return missing

    def _will_close(
        self, request: Request, lives: Iterable[Lifetime], *, is_last_hope: bool = False
    ) -> bool:
        """Whether closing resources need no help from any user's task, nor from the request.

        As a last hope, a task trusts that somebody else will set a user's event, and a command
        waits for earlier ones.
        """
        commands, maps = (c for life in lives for c in life.commands), self._context.maps
        if is_last_hope and request.command and not self._items.has_waiting_commands:
            held, serial = list(commands), request.command.serial
            are_earlier = all(command.serial < serial for command in held)
            return are_earlier and not behind_obstacles(held, lambda _: True)
        # Held commands may be waiting for the one that asks, or for one that waits for its item.
        if request.check is None or self._items.has_waiting_commands:
            return next(commands, None) is None
        if self._foreign.watches and not is_last_hope:
            return not behind_obstacles(commands, lambda _: True)
        return not (maps and behind_obstacles(commands, maps.__contains__))

    def displace(self, request: Request, missing: int) -> bool:
        """Whether the request can wait for its turn in a stream, or others leave the device."""
        if self._items.task_may_wait(request):
            return self._waits_for_its_turn(request, missing) and request.error is None
        if self.waking and (self._spiller.limit or self._items.crowds or request.command):
            return True  # Blocks that are about to become tensors cannot be moved yet, but soon.
        ways = (
            self.must_let_closings_end,
            self.evictor.spill,
            self._set_aside,
            self._leave_alone,
            self._set_newcomers_aside,
            self._use_own_reservation,
            self._others_will_let_go,
        )
        return any(way(request, missing) for way in ways if request.error is None)

    def _use_own_reservation(self, request: Request, missing: int) -> bool:
        """A command's scope gives up some of what it has reserved, for a tensor from outside."""
        asker, owner = request.asker, request.account
        if sum(request.sizes) <= owner.room() or asker.room() - owner.room() < missing:
            return False
        asker.give_up(missing, owner)
        if (first := self._line.first(COMMANDS)) is not None:
            first.paid_for = sum(request.sizes)
        self._line.look_again()
        return True

    def _others_will_let_go(self, request: Request, missing: int) -> bool:
        """A command waits for that in `Loans`, where it does not hold up all the others."""
        if request.check is None or not self._items.fixed_worth_a_wait(request, missing):
            return False
        self.warn_if_all_rest(request)
        return True

    def slack_will_go(self, request: Request, missing: int) -> bool:
        if self.comes_by_itself(request, sum(request.sizes)) or self.waking:
            return True
        if missing > self._pool.slack:
            return self._take_reservation_back(request, missing - self._pool.slack)
        # If the tensors with slack cannot move, others must go in their place.
        if self.evictor.shed_slack(request, missing) or self.will_come(request, missing):
            return True
        return request.error is None and self.comes_by_itself(request, 1)  # It may have slack.

    def _take_reservation_back(self, request: Request, missing: int) -> bool:
        """An earlier command has had some of it, so tensors with no reservation must leave."""
        if (will_come := self.will_come(request, missing)) or request.error is not None:
            return will_come
        root = self._pool.root
        lives = [life for life in lives_below(self._root) if life.owner.account.lender() is root]
        return self._move_out(request, missing, lives, ())

    def must_let_closings_end(self, request: Request, missing: int) -> bool:
        """Whether a task that has run ahead might take the room that pending commands swap in.

        It then waits for the spilled tensors that are closing, as it does for those on the device.
        Those of other items may be waiting for this task, and get their room in their turn.
        """
        spiller = self._spiller
        is_tight = spiller.limit - spiller.spilled - missing < self._pool.root.reserved
        if request.check is None or not is_tight:
            return False
        groups = [
            lives
            for lives, _ in self._context.closing.values()
            if any(life in spiller.absences and life.will_close for life in lives)
        ]
        theirs = set(self._items.lives_beside(request.asker) if groups else ())
        return any(theirs.isdisjoint(each) and self._will_close(request, each) for each in groups)

    def _set_aside(self, request: Request, missing: int) -> bool:
        """What is only there because the program has run ahead must not fail a request."""
        asker, command = request.asker, request.command
        extra = self._absent_in_call_order(command)
        ahead = self._items.lives_beside(asker)
        if self._items.has_waiting_commands:  # What is closing may then wait for an item's turn.
            ahead += self._closing_lives()
        if self._move_out(request, missing, ahead, extra):
            return True
        # The items can do without their reservations, since they get room in their turn. Another
        # reservation waits for those that will end by themselves.
        find = (
            self._items.stalled_reservations if request.is_reservation else self._items.reservations
        )
        return request.error is None and self._end_one(find(asker))

    def _absent_in_call_order(self, command: Command | None) -> Iterator[Lifetime]:
        """Yield what would be gone, not yet there or free to spill, had each call been awaited."""
        if command is None:
            return
        for life in cast("Iterable[Storage]", filter(_CHARGED, lives_below(self._root))):
            mapped = [access.ticket.serial for access in life.maps.values()]
            since = max([life.born, *mapped, *[image.born for image in life.images.values()]])
            if since >= command.serial or (life.state == DOOMED and life.will_close):
                yield life

    def _end_one(self, reservations: Iterable[Account]) -> bool:
        if (reserved := next(iter(reservations), None)) is None:
            return False
        reserved.end()
        self._line.look_again()
        return True

    def _waits_for_its_turn(self, request: Request, missing: int) -> bool:
        """An early item waits, unless all others rest and it can never fit.

        Meanwhile it may have the room of those who do nothing with it.
        """
        idle, asker = self._idle, request.asker
        if request.is_reservation and request.account.is_item:
            return True  # Its item has not begun, and so holds nobody up.
        idle.look_later()
        if not idle.has_looked:
            return True
        lives = self._of_other_items_and_newcomers(asker)
        in_use = {life for life in lives if life.charged and life not in idle}
        may_pass = not self._items.may_fix_memory(asker)
        if may_pass and self._take_idle_room(request, missing, lives, in_use):
            return True
        if in_use or request.error or request.is_reservation:
            return True
        if self.outgrows_its_item(request):
            return False
        idle.warn()
        return True

    def _take_idle_room(
        self, request: Request, missing: int, lives: Sequence[Lifetime], in_use: set[Lifetime]
    ) -> bool:
        """Set idle tensors aside, or end an unused reservation; or spill, if all others rest."""
        if self._move_out(request, missing, [life for life in lives if life not in in_use], ()):
            return True
        if request.error or request.is_reservation:
            return False
        busy = {account for life in in_use for account in life.owner.account.lineage()}
        unused = (each for each in self._items.reservations(request.asker) if each not in busy)
        return self._end_one(unused) or (not in_use and self.evictor.spill(request, missing))

    def warn_if_all_rest(self, request: Request) -> None:
        """A request waits for other items to end. Say so if those do nothing with their memory."""
        self._idle.look_later()
        lives = [life for life in self._items.lives_beside(request.asker) if life.charged]
        if lives and all(life in self._idle for life in lives):
            self._idle.warn()

    def _set_newcomers_aside(self, request: Request, missing: int) -> bool:
        """Nor may what the consumer has made meanwhile fail an item's command, or an early item."""
        asker = request.asker
        if asker.item() is None or not (request.command or asker.is_early):
            return False
        return self._move_out(request, missing, self._of_other_items_and_newcomers(asker), ())

    def _of_other_items_and_newcomers(self, asker: Account) -> list[Lifetime]:
        """Return what other items have, then all that others have made since the streams began."""
        item = asker.item()
        lives = [life for life in lives_below(self._root) if self._items.is_newcomer(life, item)]
        lives.sort(key=attrgetter("serial"), reverse=True)
        return [*self._items.lives_beside(asker), *lives]

    def _leave_alone(self, request: Request, missing: int) -> bool:
        """Clear other items and later arrivals away, one by one, until a spill can do the rest."""
        if not self._spiller.limit:
            return False
        theirs = self._items.lives_beside(request.asker)
        if any([self._spiller.stop_counting(life) for life in theirs]):  # noqa: C419
            self._line.look_again()
            return True
        return self._move_out(request, 1, theirs, self._absent_in_call_order(request.command))

    def _move_out(
        self, request: Request, missing: int, parked: Sequence[Lifetime], owed: Iterable[Lifetime]
    ) -> bool:
        """Set those aside. The ``owed`` ones keep their room, and come back as soon as they can."""
        lives = cast("Iterable[Storage]", filter(_CHARGED, chain(parked, owed)))
        count = len(self.evictor.gone)
        will_come = self.evictor.set_aside(request, missing, lives)
        if gone := set(self.evictor.gone[count:]):
            # An item may need the room for as long as it runs.
            for storage in gone.intersection(parked):
                self._spiller.park(storage)
        return will_come

    def outgrows_its_item(self, request: Request, *, by_parked: bool = False) -> bool:
        """Whether an item asks for more than the limits, with what it has had to leave to others.

        It would otherwise succeed or fail by the timing of those. With ``by_parked``, an item that
        has left nothing is not judged, since the limits themselves will stop it.
        """
        if request.check is None or (item := request.account.item()) is None:
            return False
        spiller = self._spiller
        most = self._pool.root.reserved + spiller.limit - sum(request.sizes)
        if item.used + item.away <= most:
            return False
        self._reclaimer.close_all_unreachable()
        own = {life for life in lives_below(self._root) if life.owner.account.item() is item}
        own.difference_update(self._items.lives_beside(item))  # It may have a stream within it.
        own = {life for life in own if not life.state}
        if by_parked and own.isdisjoint(spiller.parked):
            return False
        away = sum([storage.nbytes for storage in spiller.absences if storage in own])
        return away + sum([life.charged for life in own if life not in spiller.absences]) > most
