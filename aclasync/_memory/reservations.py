"""The wait of a new scope for its reservation."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from .._core.budget import Account
from .._core.errors import OutOfMemoryError
from .._core.lifetime import ScopeState
from .._core.types import format_bytes
from .._engine.loop import Loop, Signal
from .requests import Request, largest_holders

if TYPE_CHECKING:
    from .allocator import Allocator

_log = logging.getLogger("aclasync")


class Reservations:
    """The accounts keep the lines. This is the side of the tasks that stand in them."""

    def __init__(self, loop: Loop, root: ScopeState, allocator: Allocator) -> None:
        self.applicants: dict[Signal, None] = {}
        self._loop = loop
        self._root = root
        self._allocator = allocator
        self._logged: set[int] = set()  # Reservations of these sizes were said to be stuck.

    async def reserve(
        self, parent: ScopeState, account: Account, nbytes: int, check: Callable[[], None]
    ) -> None:
        """Wait in line until ``account``, for a new child of ``parent``, has ``nbytes``."""
        loop, allocator = self._loop, self._allocator
        await loop.check_cancelled()
        lender = parent.account.lender()
        if nbytes > lender.reserved and (lender.parent is None or account.room() < nbytes):
            holder = "memory_limit" if lender.parent is None else "an enclosing reservation"
            raise OutOfMemoryError(
                f"reserve={nbytes} is more than {holder} of {format_bytes(lender.reserved)}"
            )
        signal = Signal(loop)
        request = Request(account, (nbytes,), "a nested reservation", signal.wake, check=check)
        request.is_reservation = True
        parent.applicants[signal] = self.applicants[signal] = None
        lender.join_line(account, nbytes, signal.wake)
        try:
            lender.admit()
            await loop.checkpoint()
            while True:
                check()
                parent.check_admits()
                if next(iter(lender.admitted), None) is account:
                    return
                if not self._looks_for_room(lender, request):
                    await signal.wait()
                    continue
                allocator.watchers[signal] = None
                is_coming = self._makes_room(lender, request)
                lender.admit()
                if request.error is not None:
                    raise request.error
                if account not in lender.admitted:
                    if not is_coming:
                        self._give_up_or_log(lender, request)
                    await signal.wait()
        except BaseException:
            account.end()
            raise
        finally:
            del parent.applicants[signal], self.applicants[signal]
            allocator.watchers.pop(signal, None)
            lender.leave_line(account)
            if not self.applicants:
                self._logged.clear()
            allocator.announce(lender)

    def _looks_for_room(self, lender: Account, request: Request) -> bool:
        """Whether no other reservation's end can let it in, and it should try other ways."""
        account = request.account
        if account in lender.stuck:
            return account.is_wanted is not None or next(iter(lender.stuck)) is account
        return next(iter(lender.line), None) is account and lender.is_hopeless()

    def _makes_room(self, lender: Account, request: Request) -> bool:
        account, allocator = request.account, self._allocator
        if account in lender.stuck and account.is_wanted is not None and account.is_wanted():
            lender.prefer(account)
        allocator.reclaimer.close_all_unreachable()
        missing = request.sizes[0] - account.room() - (lender.promised * (account in lender.stuck))
        return missing <= 0 or allocator.room_will_come(request, missing)

    def _give_up_or_log(self, lender: Account, request: Request) -> None:
        # To wait for more while holding memory is how deadlocks start.
        if lender.parent is not None:
            raise self._allocator.no_room(request)
        if (nbytes := request.sizes[0]) not in self._logged:
            self._logged.add(nbytes)
            _log.warning(
                "reserve=%d waits until tensors close, since they leave only %s. Later "
                "reservations pass it meanwhile.%s",
                nbytes,
                format_bytes(lender.room() + lender.promised),
                largest_holders(self._root),
            )
