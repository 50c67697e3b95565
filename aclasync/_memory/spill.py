"""Moves tensors to the host, and back. Others decide which, and when.

A tensor that is leaving, gone or returning is *away*. No command on it starts, and so a move needs
no place among its hazards.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Protocol, cast

from .._backend.protocol import Memory
from .._core.budget import Account
from .._core.command import Command, Point
from .._core.errors import AclError
from .._core.lifetime import Lifetime, ScopeState
from .._core.states import DONE, DRAINING
from .._core.types import NDArray
from .._engine.dispatch import Dispatcher
from .pool import NO_MEMORY, Block
from .requests import Request
from .storage import Storage

_log = logging.getLogger("aclasync")

_NOBODY = ScopeState("no scope", None, Account(None), 0)


class Mover(Protocol):
    """Moves bytes between a storage and the host. `Runtime` is one."""

    def host_copy(self, nbytes: int) -> NDArray: ...

    def move(self, storage: Storage, array: NDArray, *, up: bool) -> Point: ...


class Absence:
    """What is kept of a tensor that is away. ``move`` is the call that is moving it."""

    __slots__ = ("account", "array", "counts", "is_leaving", "move", "request")

    def __init__(self, account: Account, array: NDArray | None, counts: bool) -> None:
        self.account = account  # This was its owner's when it left.
        self.array = array  # It is None while the tensor has no contents.
        self.counts = counts  # towards `spill_limit`; if not, the tensor was *set aside*
        self.is_leaving = True
        self.move: Point | None = None
        self.request: Request | None = None  # This is the wish for its next block.


class Spiller:
    """The tensors of one context that are away. ``give`` takes the blocks that they leave."""

    def __init__(
        self, dispatcher: Dispatcher, limit: int, mover: Mover, give: Callable[[Block], None]
    ) -> None:
        self.limit = limit
        self.spilled = 0
        self.set_aside = 0
        self.absences: dict[Storage, Absence] = {}
        # A tensor that was sent aside is in one of these until it starts to come back.
        self.owed: dict[Storage, None] = {}  # Its room is kept for it.
        self.parked: dict[Storage, None] = {}  # It waits for a command, or for an item to end.
        self.moves: dict[Point, Storage] = {}
        self.leaving: dict[Storage, None] = {}  # Each of those is in one of these.
        self.returning: dict[Storage, None] = {}
        self.failure: AclError | None = None  # A move out has met it, and the next request gets it.
        self._dispatcher = dispatcher
        self._away = dispatcher.order.context.away
        self._mover = mover
        self._give = give
        # A tensor that has come back keeps its host copy while there is room. While nobody is its
        # writer, the copy is good.
        self._copies: dict[Storage, NDArray] = {}
        self._copied_bytes = 0

    def away_of(self, command: Command) -> list[Storage]:
        away = filter(self.absences.__contains__, command.action.keeps)
        return cast("list[Storage]", list(dict.fromkeys(away)))

    def send_away(self, storage: Storage, *, counts: bool) -> None:
        """Start to move an idle tensor to the host. Its block is given back once it is there."""
        array, nbytes = self._drop_copy(storage), storage.charged
        # A scope that is ending closes its tensors only after its last command.
        is_finished = storage.state == DRAINING and not storage.commands
        # An image always comes back by a move, which makes its driver object.
        has_contents = (storage.writer is not None and not is_finished) or bool(storage.images)
        is_good = array is not None and storage.writer is _NOBODY
        while counts and self._copies and self.spilled + self._copied_bytes + nbytes > self.limit:
            spare = self._drop_copy(next(iter(self._copies)))
            if array is None and spare is not None and spare.nbytes == nbytes:
                array = spare  # It is pinned already.
        if array is None and has_contents:
            array = self._mover.host_copy(nbytes)
        absence = Absence(storage.owner.account, array if has_contents else None, counts)
        self.absences[storage] = absence
        self._count(absence, nbytes)
        if not counts:
            self.owed[storage] = None
        self._away.add(storage)
        storage.lane, storage.earlier, storage.is_tracked = None, (), True
        if is_good or absence.array is None:
            self._note_gone(storage, absence)
        else:
            self._start_move(storage, absence, absence.array)

    def park(self, storage: Storage) -> None:
        """Let others have the room of a tensor that was set aside."""
        if storage in self.owed:
            self.parked[storage] = self.owed.pop(storage)

    def stop_counting(self, life: Lifetime) -> bool:
        """Park it if it is spilled, which frees its share of the limit. Say whether it was."""
        storage = cast("Storage", life)
        absence = self.absences.get(storage)
        if absence is None or not absence.counts or absence.move is not None:
            return False
        self._count(absence, -storage.nbytes)
        absence.counts, self.parked[storage] = False, None
        self._count(absence, storage.nbytes)
        return True

    def _unlist(self, storage: Storage) -> None:
        self.owed.pop(storage, None)
        self.parked.pop(storage, None)

    def add_absent(self, storage: Storage) -> None:
        """Have a new tensor start away, with no contents. It gets memory at its first use."""
        self.absences[storage] = absence = Absence(storage.owner.account, None, counts=False)
        absence.is_leaving, storage.is_tracked, storage.memory = False, True, Memory()
        self._count(absence, storage.nbytes)
        self._away.add(storage)

    def bring_back(self, storage: Storage, block: Block) -> None:
        absence = self.absences[storage]
        absence.request = None
        self._unlist(storage)
        stand_in = storage.memory
        storage.fill_with(block)
        if block.memory is NO_MEMORY:
            storage.memory = stand_in
        if absence.array is None:
            self._note_here(storage, absence)
        else:
            self._start_move(storage, absence, absence.array)

    def use_on_host(self, storage: Storage) -> None:
        """A transfer is about to use a tensor where it is."""
        if (absence := self.absences[storage]).array is None:
            absence.array = self._mover.host_copy(storage.nbytes)
            storage.memory = Memory(absence.array)

    def note_end(self, move: Point) -> None:
        """One of the `moves` has ended."""
        storage = self._forget_move(move)
        absence, error = self.absences[storage], move.error
        absence.move = None
        if error is not None:
            _log.warning("%s failed, and has changed nothing: %r", move.label, error)
        if absence.is_leaving == (error is None):
            self._note_gone(storage, absence)
        else:
            self.failure = error if isinstance(error, AclError) else self.failure
            self._note_here(storage, absence)

    def forget(self, storage: Storage) -> None:
        """It is closing."""
        self._drop_copy(storage)
        if (absence := self.absences.pop(storage, None)) is not None:
            self._count(absence, -storage.nbytes)
            self._unlist(storage)
            self._away.discard(storage)
            if absence.move in self.moves and absence.move.state < DONE:
                self._forget_move(absence.move)

    def _forget_move(self, move: Point) -> Storage:
        storage = self.moves.pop(move)
        self.leaving.pop(storage, None)
        self.returning.pop(storage, None)
        return storage

    def _count(self, absence: Absence, nbytes: int) -> None:
        if absence.counts:
            self.spilled += nbytes
        else:
            self.set_aside += nbytes
        for account in absence.account.lineage():
            account.away += nbytes

    def _drop_copy(self, storage: Storage) -> NDArray | None:
        if (array := self._copies.pop(storage, None)) is not None:
            self._copied_bytes -= array.nbytes
        return array

    def _start_move(self, storage: Storage, absence: Absence, array: NDArray) -> None:
        assert self._dispatcher.is_busy  # So the move cannot end before it is listed.
        self._dispatcher.is_observed = True
        absence.move = move = self._mover.move(storage, array, up=not absence.is_leaving)
        move.must_run = move.is_watched = True
        self.moves[move] = storage
        (self.leaving if absence.is_leaving else self.returning)[storage] = None

    def _note_gone(self, storage: Storage, absence: Absence) -> None:
        absence.is_leaving = False
        self._give(storage.leave_device(absence.array))

    def _note_here(self, storage: Storage, absence: Absence) -> None:
        del self.absences[storage]
        self._unlist(storage)
        self._count(absence, -storage.nbytes)
        self._away.discard(storage)
        if absence.counts and absence.array is not None and not absence.is_leaving:
            self._copies[storage], storage.writer = absence.array, _NOBODY
            self._copied_bytes += absence.array.nbytes
