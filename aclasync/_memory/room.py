"""Finds the memory for a request, or the way in which that will come."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import cast

from .._core.budget import Account
from .._core.errors import AclError, DeviceLostError, OutOfMemoryError
from .._core.graph import behind_obstacles
from .._core.lifetime import Lifetime, ScopeState
from .._core.types import format_bytes
from .._engine.dispatch import Dispatcher
from .eviction import Evictor
from .idle import IdleTensors
from .items import Items
from .line import Line
from .pool import Block, Pool
from .reclaim import Reclaimer
from .requests import Request, largest_holders, lives_below
from .spill import Spiller
from .storage import Storage


class Room:
    """The memory policy of one context."""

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
        self.pool = pool
        self.reclaimer = reclaimer
        self.spiller = spiller
        self.evictor = Evictor(spiller, line)
        self.items = items
        self.lent: dict[Request, None] = {}  # Commands have these temporary buffers.
        self.waking: set[Request | Block] = set()  # These have memory that no resource has yet.
        self._dispatcher = dispatcher
        self._root = root
        self._context = root.context
        self._line = line
        self._idle = IdleTensors(dispatcher, root, line)

    def take(self, request: Request) -> bool:
        """Give a request its blocks if they can be had now, or an error that no room would mend."""
        pool, sizes = self.pool, request.sizes
        if request.was_refused and pool.is_releasing:
            return False
        if request.key is None:
            self.reclaimer.close_unreachable(sizes[0])
        if self.spiller.absences and (
            self.is_owed(request) or self._must_let_closings_end(request, sum(sizes))
        ):
            return False
        if self.spiller.parked and self._outgrows_its_item(request, by_parked=True):
            request.error = self.no_room(request)
            return True
        try:
            is_taken = self._take_from_pool(request)
            if (
                not is_taken
                and self._lacks_room(request)
                and self.reclaimer.close_all_unreachable()
            ):
                is_taken = self._take_from_pool(request)
        except OutOfMemoryError as error:
            self.reclaimer.close_all_unreachable()
            request.was_refused = True
            request.refusal = None if pool.give_way() else error.with_traceback(None)
            return False
        except AclError as error:
            if isinstance(error, DeviceLostError):
                self._dispatcher.lose(error)
            request.error = error.with_traceback(None)
            return True
        request.refusal = None
        return is_taken

    def is_owed(self, request: Request) -> bool:
        """Whether a task would take the room of tensors that have only stepped aside."""
        if request.check is None:
            return False
        owed = sum([storage.nbytes for storage in self.spiller.owed if storage.block is None])
        return 0 <= request.account.room() - sum(request.sizes) < owed

    def _outgrows_its_item(self, request: Request, *, by_parked: bool = False) -> bool:
        """Whether an item asks for more than the limits, with what it has had to leave to others.

        It would otherwise succeed or fail by the timing of those. With ``by_parked``, an item that
        has left nothing is not judged, since the limits themselves will stop it.
        """
        if request.check is None or (item := request.account.item()) is None:
            return False
        most = self.pool.root.reserved + self.spiller.limit - sum(request.sizes)
        if item.used + self.spiller.set_aside <= most:
            return False
        self.reclaimer.close_all_unreachable()
        own = {life for life in lives_below(self._root) if life.owner.account.item() is item}
        own.difference_update(self.items.lives_beside(item))  # It may have a stream within it.
        parked = sum([s.nbytes for s in self.spiller.parked if s in own and not s.state])
        here = [life for life in own if not life.state and life not in self.spiller.parked]
        is_judged = parked > 0 or not by_parked
        return is_judged and parked + sum([life.charged for life in here]) > most

    def _take_from_pool(self, request: Request) -> bool:
        wishes = (request.key, request.lane, request.is_exact)
        request.blocks = self.pool.take(request.sizes, request.account, *wishes)
        return bool(request.blocks)

    def _lacks_room(self, request: Request) -> bool:
        nbytes = sum(request.sizes)
        return nbytes > request.account.room() or self.pool.shortfall(nbytes) > 0

    def find(self, request: Request) -> bool:
        """Give a request its blocks or its error, unless it should wait."""
        if self._dispatcher.order.loss is not None or request.is_void() or self.take(request):
            return True
        if self.is_owed(request):
            return False
        nbytes = sum(request.sizes)
        if request.refusal is not None:
            will_come = self.displace(request, nbytes)
        elif (missing := nbytes - request.account.room()) > 0:
            will_come = self.will_come(request, missing)
        elif (missing := self.pool.shortfall(nbytes)) > 0:
            will_come = self._slack_will_go(request, missing)
        else:  # The pool is making room.
            will_come = request.has_claim = True
        if not will_come:
            request.error = request.error or request.refusal or self.no_room(request)
        return not will_come

    def no_room(self, request: Request) -> OutOfMemoryError:
        pool, spiller = self.pool, self.spiller
        text = (
            f"no room for {request.what} of {format_bytes(sum(request.sizes))}: of the memory "
            f"limit of {format_bytes(pool.root.reserved)}, {format_bytes(pool.in_use)} are in use "
            f"and {format_bytes(request.account.room())} are free for this scope. "
        )
        if spiller.parked:
            text += f"Items have {format_bytes(spiller.set_aside)} more, set aside on the host. "
        elif sum(request.sizes) <= request.account.room() and pool.slack > 0:
            text += f"Borrowed or exported tensors keep {format_bytes(pool.slack)} of slack. "
        if spiller.limit:
            text += (
                f"Of the spill_limit of {format_bytes(spiller.limit)}, "
                f"{format_bytes(spiller.spilled)} are in use. "
            )
        advice = "a larger spill_limit" if spiller.limit else "a spill_limit"
        return OutOfMemoryError(
            f"{text}Close tensors, give the context {advice}, or queue for memory with the "
            f"reserve= of open_scope() or stream().{largest_holders(self._root)}"
        )

    # The ways in which memory comes

    def will_come(self, request: Request, missing: int) -> bool:
        return self.comes_by_itself(request, missing) or self.displace(request, missing)

    def comes_by_itself(self, request: Request, missing: int) -> bool:
        """Whether temporary buffers will come back, or enough resources will close."""
        if any(loan.command not in self.evictor.waiting for loan in self.lent):
            return True
        for lives, ending in self._context.closing.values():
            if self._will_close(request, lives):
                missing -= sum(life.charged for life in lives if life.will_close)
                missing -= 0 if ending is None else max(ending.reserved - ending.used, 0)
                if missing <= 0:
                    return True
        return False

    def _will_close(self, request: Request, lives: Iterable[Lifetime]) -> bool:
        """Whether closing resources need no help from any user's task, nor from the request."""
        commands, maps = (c for life in lives for c in life.commands), self._context.maps
        # Held commands may be waiting for the one that asks, or for one that waits for its item.
        if request.check is None or self.items.has_waiting_commands:
            return next(commands, None) is None
        return not (maps and behind_obstacles(commands, maps.__contains__))

    def displace(self, request: Request, missing: int) -> bool:
        """Whether the request can wait for its turn in a stream, or others leave the device."""
        if self.items.task_may_wait(request):
            self._pass_the_idle(request, missing)
            return request.error is None  # Earlier items will end, and their results be taken.
        if self.waking and (self.spiller.limit or self.items.crowds or request.command):
            return True  # Blocks that are about to become tensors cannot be moved yet, but soon.
        ways = (
            self._must_let_closings_end,
            self.evictor.spill,
            self._set_aside,
            self._leave_alone,
            self._set_newcomers_aside,
            self._others_will_let_go,
        )
        return any(way(request, missing) for way in ways if request.error is None)

    def _others_will_let_go(self, request: Request, missing: int) -> bool:
        if will_let_go := self.items.will_let_go(request, missing):
            self.warn_if_all_rest(request)
        return will_let_go

    def _slack_will_go(self, request: Request, missing: int) -> bool:
        if self.comes_by_itself(request, sum(request.sizes)) or self.waking:
            return True
        # If the tensors with slack cannot move, others must go in their place.
        return self.evictor.shed_slack(request, missing) or self.displace(request, missing)

    def _must_let_closings_end(self, request: Request, missing: int) -> bool:
        """Whether a task that has run ahead might take the room that pending commands swap in.

        It then waits for the spilled tensors that are closing, as it does for those on the device.
        """
        spiller = self.spiller
        is_tight = spiller.limit - spiller.spilled - missing < self.pool.root.reserved
        return (request.check is not None and is_tight) and any(
            any(life in spiller.absences and life.will_close for life in lives)
            and self._will_close(request, lives)
            for lives, _ in self._context.closing.values()
        )

    def _set_aside(self, request: Request, missing: int) -> bool:
        """What is only there because the program has run ahead must not fail a request."""
        asker, command = request.asker, request.command
        lives = () if command is None else lives_below(self._root)
        later = (life for life in lives if command and life.born >= command.serial)
        ahead = self.items.lives_beside(asker)
        if self.items.has_waiting_commands:  # What is closing may then wait for an item's turn.
            ahead += [life for lives, _ in self._context.closing.values() for life in lives]
        if self._move_out(request, missing, ahead, later):
            return True
        # The items can do without their reservations, since they get room in their turn. Another
        # reservation waits for those that will end by themselves.
        find = (
            self.items.stalled_reservations if request.is_reservation else self.items.reservations
        )
        return request.error is None and self._end_one(find(asker))

    def _end_one(self, reservations: Iterable[Account]) -> bool:
        if (reserved := next(iter(reservations), None)) is None:
            return False
        reserved.end()
        self._line.look_again()
        return True

    def _pass_the_idle(self, request: Request, missing: int) -> None:
        """An item that waits for its turn may have the room of those who do nothing with it."""
        idle, asker = self._idle, request.asker
        if request.is_reservation and request.account.is_item:
            return  # Its item has not begun, and so holds nobody up.
        idle.look_later()
        if not idle.has_looked:
            return
        lives = [*self.items.lives_beside(asker), *self._newcomers(asker)]
        in_use = {life for life in lives if life.charged and life not in idle}
        if not self.items.may_fix_memory and self._take_idle_room(request, missing, lives, in_use):
            return
        if in_use or request.error or request.is_reservation:
            return
        if self._outgrows_its_item(request):
            request.error = self.no_room(request)
        else:
            idle.warn()

    def _take_idle_room(
        self, request: Request, missing: int, lives: Sequence[Lifetime], in_use: set[Lifetime]
    ) -> bool:
        """Set idle tensors aside, or end an unused reservation; or spill, if all others rest."""
        if self._move_out(request, missing, [life for life in lives if life not in in_use], ()):
            return True
        if request.error or request.is_reservation:
            return False
        busy = {account for life in in_use for account in life.owner.account.lineage()}
        unused = (each for each in self.items.reservations(request.asker) if each not in busy)
        return self._end_one(unused) or (not in_use and self.evictor.spill(request, missing))

    def warn_if_all_rest(self, request: Request) -> None:
        """A request waits for other items to end. Say so if those do nothing with their memory."""
        self._idle.look_later()
        lives = [life for life in self.items.lives_beside(request.asker) if life.charged]
        if lives and all(life in self._idle for life in lives):
            self._idle.warn()

    def _set_newcomers_aside(self, request: Request, missing: int) -> bool:
        """Nor may what the consumer has made meanwhile fail an item's command, or an early item."""
        asker = request.asker
        if asker.item() is None or not (request.command or asker.is_early):
            return False
        lives = [*self.items.lives_beside(asker), *self._newcomers(asker)]
        return self._move_out(request, missing, lives, ())

    def _newcomers(self, asker: Account) -> list[Lifetime]:
        """Return what anybody but the asker's item has made since the streams began."""
        item = asker.item()
        lives = [life for life in lives_below(self._root) if self.items.is_newcomer(life, item)]
        return sorted(lives, key=attrgetter("serial"), reverse=True)

    def _leave_alone(self, request: Request, missing: int) -> bool:
        """Clear other items out of both limits, step by step, until a spill can do the rest."""
        if not self.spiller.limit:
            return False
        theirs = self.items.lives_beside(request.asker)
        if any([self.spiller.stop_counting(life) for life in theirs]):  # noqa: C419
            self._line.look_again()
            return True
        return self._move_out(request, 1, theirs, ())

    def _move_out(
        self, request: Request, missing: int, parked: Sequence[Lifetime], owed: Iterable[Lifetime]
    ) -> bool:
        """Set those aside. The ``owed`` ones keep their room, and come back as soon as they can."""
        lives = cast("Iterable[Storage]", filter(attrgetter("charged"), chain(parked, owed)))
        count = len(self.evictor.gone)
        will_come = self.evictor.set_aside(request, missing, lives)
        if gone := set(self.evictor.gone[count:]):
            # An item may need the room for as long as it runs.
            for storage in gone.intersection(parked):
                self.spiller.park(storage)
        return will_come
