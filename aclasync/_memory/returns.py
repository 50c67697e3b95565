"""Brings spilled tensors back: for a command whose turn has come, and ahead of that."""

from __future__ import annotations

import heapq
import logging

from .._core.command import Command
from .line import Line
from .requests import Request
from .room import Room
from .storage import Storage

_log = logging.getLogger("aclasync")

# This many tensors may be on their way back for commands whose turn has not come. Two keep the link
# busy, and each one more would displace a tensor that could have stayed.
_AHEAD = 2


class Returns:
    """The way back to the device, for one context."""

    def __init__(self, room: Room, line: Line) -> None:
        self._room = room
        self._spiller = room.spiller
        self._evictor = room.evictor
        self._line = line
        self._upcoming: list[tuple[int, int, Storage]] = []  # a heap, by their next command

    def gather(self, request: Request, command: Command) -> bool:
        """Start to bring back all of a command's tensors. Say whether the request may go on."""
        for storage in self._spiller.away_of(command):
            absence = self._spiller.absences[storage]
            if absence.move is not None and not absence.is_leaving:
                continue
            if absence.is_leaving or self._is_used_on_host(storage):
                return False
            part = self._request_for(storage, command)
            if not self._room.find(part):
                request.has_claim = part.has_claim
                return False
            if not part.blocks:
                request.error, absence.request = part.error, None
                break
            self._spiller.bring_back(storage, part.blocks.pop())
        return True

    def _is_used_on_host(self, storage: Storage) -> bool:
        has_started = self._evictor.has_started
        return any(c.action.works_on_host and has_started(c) for c in storage.commands)

    def _request_for(self, storage: Storage, command: Command | None) -> Request:
        absence, account = self._spiller.absences[storage], storage.owner.account
        if absence.request is None or absence.request.account is not account:
            what = f"the return of {storage.label}"
            absence.request = Request(
                account, (storage.nbytes,), what, key=storage.key, is_exact=True
            )
        absence.request.command, absence.request.has_claim = command, False
        return absence.request

    def note_departures(self) -> None:
        """See that the tensors which were just sent away come back in good time."""
        while self._evictor.gone:
            storage = self._evictor.gone.pop()
            if (absence := self._spiller.absences.get(storage)) is None:
                continue
            if storage in self._spiller.owed:
                self._line_up(storage)
            elif absence.counts and storage.commands:
                self.expect(storage, next(iter(storage.commands)).serial)

    def recall(self) -> None:
        """Bring back the parked tensors that no item has any more, if there is room for them."""
        kept = set(self._room.items.lives_beside(self._room.pool.root))
        for storage in [storage for storage in self._spiller.parked if storage not in kept]:
            if storage in self._spiller.parked and not storage.state:
                self._spiller.owed[storage] = self._spiller.parked.pop(storage)
                self._line_up(storage)

    def _line_up(self, storage: Storage) -> None:
        self._line.join(Request(storage.owner.account, (), "", group=storage), self._restore)

    def _restore(self, request: Request) -> bool:
        storage = request.group
        assert isinstance(storage, Storage)
        if storage in self._spiller.owed and not self._try_return(request, storage):
            return False
        self._spiller.park(storage)  # It is still owed its room only if it could not come back.
        self._line.look_again()
        return True

    def _try_return(self, request: Request, storage: Storage) -> bool:
        """Say whether the tensor is on its way back, or is not worth waiting for."""
        absence = self._spiller.absences[storage]
        if storage.state and not storage.commands:
            return True
        if absence.is_leaving or self._is_used_on_host(storage):
            request.has_claim = True
            return False
        if self._line.has_claimant:
            return False
        lacking = storage.nbytes - storage.owner.account.room()
        if (missing := max(lacking, self._room.pool.shortfall(storage.nbytes))) > 0:
            return not (self._room.ways.comes_by_itself(request, missing) or self._spiller.moves)
        request.has_claim = True
        return self._fetch(storage, None)

    # Ahead of time

    def expect(self, storage: Storage, serial: int) -> None:
        """Bring a tensor back ahead of that command, if that harms no earlier one."""
        heapq.heappush(self._upcoming, (serial, storage.serial, storage))

    def fetch_ahead(self) -> bool:
        """Say whether there is more to do later."""
        upcoming, spiller = self._upcoming, self._spiller
        while upcoming and len(spiller.returning) < _AHEAD:
            serial, _, storage = upcoming[0]
            absence = spiller.absences.get(storage)
            if absence is not None and (absence.is_leaving or self._is_used_on_host(storage)):
                break
            if command := self._next_user(storage):
                missing = storage.nbytes - storage.owner.account.room()
                if missing > 0 and self._make_room(storage, command, serial, missing):
                    break
                if missing <= 0 and not self._fetch(storage, command):
                    break
            heapq.heappop(upcoming)
        self._evict_ahead()
        return bool(upcoming)

    def _next_user(self, storage: Storage) -> Command | None:
        """Return the next command on a tensor that is on the host, if that needs it back."""
        absence, command = self._spiller.absences.get(storage), next(iter(storage.commands), None)
        is_gone = absence is not None and absence.counts and absence.move is None
        return command if is_gone and command and not command.action.works_on_host else None

    def _make_room(self, storage: Storage, command: Command, serial: int, missing: int) -> bool:
        request = self._request_for(storage, command)
        will_come = self._evictor.spill(request, missing, later_than=serial + 1)
        self._spiller.failure, request.error = request.error or self._spiller.failure, None
        return will_come

    def _fetch(self, storage: Storage, command: Command | None) -> bool:
        """Bring back a tensor for which there is room. Say whether that is settled."""
        if not self._room.take(request := self._request_for(storage, command)):
            return not (self._room.pool.is_releasing or self._room.pool.busy)
        if storage not in self._spiller.absences:  # Nobody could reach it, and so it has closed.
            for block in request.blocks:
                self._room.pool.give(block)
        elif request.error is not None:  # The command that needs it will ask again.
            _log.warning("%s failed, and has changed nothing: %r", request.what, request.error)
            self._spiller.absences[storage].request = None
        else:
            self._spiller.bring_back(storage, request.blocks.pop())
        return True

    def _evict_ahead(self) -> None:
        """Make room for the next few that return, so that the link is busy in both directions."""
        needed = 0
        for serial, _, storage in sorted(self._upcoming[: 2**_AHEAD - 1])[:_AHEAD]:
            if command := self._next_user(storage):
                needed += storage.nbytes
                missing = needed - storage.owner.account.room()
                if missing > 0 and not self._make_room(storage, command, serial, missing):
                    return
