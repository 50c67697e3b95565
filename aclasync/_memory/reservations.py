"""The wait of a new scope for its reservation."""

from __future__ import annotations

import logging
import math
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from .._core.budget import Account
from .._core.errors import OutOfMemoryError
from .._core.lifetime import ScopeState
from .._core.types import format_bytes
from .._engine.loop import Loop, Signal
from .line import Line
from .requests import Request, largest_holders
from .room import Room

_log = logging.getLogger("aclasync")


class Reservations:
    """The scopes' side of one context's line. Those of one lender get in by priority and age."""

    def __init__(self, loop: Loop, root: ScopeState, room: Room, line: Line) -> None:
        self.waiting = 0
        self._loop = loop
        self._root = root
        self._room = room
        self._line = line
        # Each of these wakes the next as its task goes on, since trio would shuffle them.
        self._granted: OrderedDict[Request, Signal] = OrderedDict()
        self._logged: set[int] = set()  # Reservations of these sizes were said to be stuck.

    async def reserve(
        self,
        parent: ScopeState,
        account: Account,
        nbytes: int,
        check: Callable[[], None],
        priority: int,
    ) -> None:
        """Wait in line until ``account``, for a new child of ``parent``, has ``nbytes``."""
        await self._loop.check_cancelled()
        lender = parent.account.lender()
        if nbytes > lender.reserved and (lender.parent is None or account.room() < nbytes):
            holder = "memory_limit" if lender.parent is None else "an enclosing reservation"
            raise OutOfMemoryError(
                f"reserve={nbytes} is more than {holder} of {format_bytes(lender.reserved)}"
            )
        signal, arrival = Signal(self._loop), (self._root.context.latest,)
        request = Request(account, (nbytes,), "a nested reservation", check, is_reservation=True)
        request.group, request.rank, request.answer = lender, arrival, signal.wake
        request.priority, request.task = priority, self._loop.task()
        parent.applicants[signal] = None
        self.waiting += 1
        try:
            self._line.join(request, partial(self._attempt, lender, arrival, priority, signal))
            await self._loop.pause()
            while True:
                check()
                parent.check_admits()
                request.raise_error()
                if next(iter(self._granted), None) is request:
                    return
                await signal.wait()
        except BaseException:
            self._line.leave(request)
            account.end()
            self._line.look_again()
            raise
        finally:
            del parent.applicants[signal]
            self.waiting -= self._granted.pop(request, None) is None
            if request in self._room.ways.waking:
                self._room.ways.waking.remove(request)
                self._line.look_again()
            if self._granted:
                next(iter(self._granted.values())).wake()
            if not self.waiting:
                self._logged.clear()

    def _attempt(
        self,
        lender: Account,
        arrival: tuple[int, ...],
        priority: int,
        signal: Signal,
        request: Request,
    ) -> bool:
        if request.is_void():
            return True
        account, nbytes = request.account, request.sizes[0]
        # It may have to wait for other reservations to end, but this much would be missing still.
        if lender.parent is None:
            is_stuck = nbytes > self._attainable(account, lender)
        else:
            is_stuck = nbytes > account.room() and not lender.borrowers
        if is_stuck and self._room.reclaimer.close_as_last_resort():
            return self._attempt(lender, arrival, priority, signal, request)

        group, item = request.group, account.item()
        if is_stuck and lender.parent is None:
            # Later ones pass it. If the smallest of these is stuck, so are the others.
            request.group, request.rank = "stuck" if item is None else account, (-1, nbytes)
            request.priority = math.inf
        elif group is not lender:
            is_wanted = item is not None and item.is_wanted is not None and item.is_wanted()
            request.group, request.rank = lender, (-1,) if is_wanted else arrival
            # Later items of its stream may hold what a more urgent one is waiting for.
            request.priority = math.inf if is_wanted else priority
        request.is_watchful = is_stuck
        if request.group != group:
            return False

        if self._room.is_owed(request):
            request.is_watchful = True
            return False
        if nbytes <= account.room():
            account.borrow(lender, nbytes)
            account.reserved_at = self._root.context.latest
            self._granted[request] = signal
            self._room.ways.waking.add(request)
            self.waiting -= 1
            return True
        return is_stuck and not self._can_wait(lender, request)

    def _attainable(self, account: Account, lender: Account) -> int:
        """Return its room once all the reservations have ended that will do so by themselves."""
        stalled = self._room.items.stalled_reservations(account)
        lasting = sum([other.reserved for other in stalled if other.borrows_from is lender])
        return account.room() + lender.promised - lasting

    def _can_wait(self, lender: Account, request: Request) -> bool:
        nbytes, attainable = request.sizes[0], self._attainable(request.account, lender)
        if self._room.ways.will_come(request, nbytes - attainable) or request.error is not None:
            return request.error is None
        if lender.parent is not None:  # To wait for more while holding memory starts deadlocks.
            request.error = self._room.no_room(request)
        elif nbytes not in self._logged:
            self._logged.add(nbytes)
            _log.warning(
                "reserve=%d waits until tensors close, since they leave only %s. Later "
                "reservations pass it meanwhile.%s",
                nbytes,
                format_bytes(attainable),
                largest_holders(self._root),
            )
        return request.error is None
