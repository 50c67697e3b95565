"""Answers a request: with its memory, with its error, or by letting it wait."""

from __future__ import annotations

from .._core.budget import Account
from .._core.command import Command
from .._core.errors import AclError, DeviceLostError, OutOfMemoryError
from .._core.lifetime import ScopeState
from .._core.types import format_bytes
from .._engine.dispatch import Dispatcher
from .eviction import COMMANDS
from .items import Items
from .line import Line
from .pool import Pool
from .reclaim import Reclaimer
from .requests import Request, largest_holders, scopes_below
from .spill import Spiller
from .ways import Ways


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
        self.items = items
        self.ways = Ways(dispatcher, root, pool, reclaimer, spiller, line, items)
        self.evictor = self.ways.evictor
        self._dispatcher = dispatcher
        self._root = root
        self._line = line

    def take(self, request: Request) -> bool:
        """Give a request its blocks if they can be had now, or an error that no room would mend."""
        pool, sizes = self.pool, request.sizes
        if request.was_refused and pool.is_releasing:
            return False
        if len(sizes) > 1:  # That the pool has each size does not mean that it has all at once.
            self.reclaimer.close_all_unreachable()
        elif request.key is None:
            self.reclaimer.close_unreachable(sizes[0])
        if self.spiller.absences and (
            self.is_owed(request) or self.ways.must_let_closings_end(request, sum(sizes))
        ):
            return False
        if self.spiller.parked and self.ways.outgrows_its_item(request, by_parked=True):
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
        """Whether a task would take the room of tensors that have only stepped aside.

        Nor may it take the room for which the first command in line has shrunk its reservation.
        """
        if request.check is None:
            return False
        owed = sum([storage.nbytes for storage in self.spiller.owed if storage.block is None])
        if (first := self._line.first(COMMANDS)) is not None:
            owed += first.paid_for
        return 0 <= request.account.room() - sum(request.sizes) < owed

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
        self.ways.watch_items()
        if request.refusal is not None:
            will_come = self.ways.displace(request, nbytes)
        elif (missing := nbytes - request.account.room()) > 0:
            will_come = self.ways.will_come(request, missing)
        elif (missing := self.pool.shortfall(nbytes)) > 0:
            will_come = self.ways.slack_will_go(request, missing)
        else:  # The pool is making room.
            will_come = request.has_claim = True
        if not will_come:
            if request.error is None and self.reclaimer.close_as_last_resort():
                return self.find(request)
            request.error = request.error or request.refusal or self.no_room(request)
        return not will_come

    def reservations_after(self, command: Command) -> list[Account]:
        """Return the accounts that have got their reservations since a command was called."""
        accounts = dict.fromkeys(scope.account for scope in scopes_below(self._root))
        return [each for each in accounts if each.reserved and each.reserved_at >= command.serial]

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
