"""Moves idle tensors to the host when the device is full, and brings them back when needed.

A tensor that is leaving, gone or returning is *away*. No command on it starts, and so a move needs
no place among its hazards.
"""

from __future__ import annotations

import enum
import heapq
import itertools
import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Protocol, cast

from .._backend.protocol import Memory
from .._core.budget import Account
from .._core.command import Action, Command
from .._core.errors import AclError, OutOfMemoryError
from .._core.failures import Refusal
from .._core.graph import behind_obstacles
from .._core.lifetime import ContextState, Lifetime, ScopeState
from .._core.states import DONE, HELD
from .._core.types import NDArray, format_bytes
from .._engine.dispatch import Dispatcher
from .._engine.steps import DeviceStep, ThreadStep
from .pool import Block, Pool
from .requests import Request

if TYPE_CHECKING:
    from .storage import Storage

_log = logging.getLogger("aclasync")

_AHEAD = 3  # This many tensors may be on their way back for commands whose turn has not come.
_SHORT_RANKING = 64  # A longer ranking is kept, and used up before a new one is made.


class Why(enum.Enum):
    SPILLED = "within spill_limit"
    SET_ASIDE = "because a stream had run ahead"
    SHRUNK = "to come back with no slack"


class Mover(Protocol):
    """Moves bytes between a storage and the host. `Runtime` is one."""

    def host_copy(self, nbytes: int) -> NDArray: ...

    def move(self, verb: str, storage: Storage, array: NDArray, *, up: bool) -> Action: ...


class Lender(Protocol):
    """Gives and takes blocks. `Allocator` is one."""

    def decide(self, request: Request) -> bool: ...

    def take(self, request: Request) -> bool: ...

    def give(self, block: Block) -> None: ...

    def is_put_off(self, command: Command) -> bool: ...

    def is_next_to_borrow(self, command: Command) -> bool: ...

    def look_again(self) -> None: ...


class Absence:
    """What is kept of a tensor that is away. ``move`` is the command that is moving it."""

    __slots__ = ("array", "is_leaving", "move", "request", "why")

    def __init__(self, why: Why, array: NDArray | None) -> None:
        self.why = why
        self.array = array  # It is None while the tensor has never been written.
        self.is_leaving = True
        self.move: Command | None = None
        self.request: Request | None = None


class Spiller:
    """The tensors of one context that may move, and the commands that wait for them."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        context: ContextState,
        limit: int,
        parts: tuple[Pool, Lender, Mover],
    ) -> None:
        self.limit = limit
        self.bytes_away = dict.fromkeys(Why, 0)
        self.resident: dict[Storage, None] = {}  # all that could spill, if there is a limit
        self.roomy: dict[Storage, None] = {}  # These have slack.
        self.absences: dict[Storage, Absence] = {}
        self.due: OrderedDict[Command, None] = OrderedDict()  # Their turn has come.
        self._dispatcher = dispatcher
        self._context = context
        self._pool, self._source, self._mover = parts
        self._moves: dict[Command, Storage] = {}
        self._admitted: dict[Command, None] = {}  # All their tensors are here or on their way.
        self._upcoming: list[tuple[int, int, Storage]] = []  # a heap, by their next command
        self._ranking: deque[tuple[Storage, int]] = deque()
        # A tensor that has come back keeps its host copy while there is room. If this is still its
        # writer, the copy is good.
        self._copies: dict[Storage, NDArray] = {}
        self._copied_bytes = 0
        self._unwritten = ScopeState("no scope", None, Account(None), 0)
        self._failure: AclError | None = None  # of a move out; the next request gets it

    @property
    def is_active(self) -> bool:
        return bool(self._moves or self.due or self._upcoming)

    @property
    def is_leaving(self) -> bool:
        return any(self.absences[storage].is_leaving for storage in self._moves.values())

    def note_block(self, storage: Storage) -> None:
        """It has got a block, or given one up."""
        storage.may_move = True
        if storage.block is None:
            self.resident.pop(storage, None)
            self.roomy.pop(storage, None)
            return
        if self.limit:
            self.resident[storage] = None
            storage.used = self._context.latest = self._context.latest + 1
        if storage.capacity > storage.charged:
            self.roomy[storage] = None

    # Making room

    def spill(self, request: Request, missing: int, *, later_than: int = 0) -> bool:
        """Say whether spilling will free so much. It takes none that a command needs sooner."""
        if not self.limit:
            return False
        missing -= self._leaving_for(request.account)
        if missing <= 0 or self.must_let_closings_end(request, missing):
            return True
        if self._ranking and self._evict(request, missing, self._ranked(), Why.SPILLED, later_than):
            return True
        ranking = sorted(self.resident, key=_reluctance)
        self._ranking = deque(
            [(storage, storage.used) for storage in ranking]
            if len(ranking) > _SHORT_RANKING
            else ()
        )
        return self._evict(request, missing, ranking, Why.SPILLED, later_than)

    def must_let_closings_end(self, request: Request, missing: int) -> bool:
        """Whether a task that has run ahead might take the room that pending commands swap in.

        It then waits for the spilled tensors that are closing, as it does for those on the device.
        """
        room = self.limit - self.bytes_away[Why.SPILLED] - missing
        if not self.limit or request.check is None or room >= self._pool.root.reserved:
            return False
        maps = self._context.maps
        return any(
            any(life in self.absences and life.will_close for life in lives)
            and not (maps and behind_obstacles(_commands_of(lives), maps.__contains__))
            for lives, _ in self._context.closing.values()
        )

    def _ranked(self) -> Iterator[Storage]:
        while self._ranking:
            storage, used = self._ranking.popleft()
            if storage.used == used:
                yield storage

    def set_aside(self, request: Request, missing: int, storages: Iterable[Storage]) -> bool:
        missing -= self._leaving_for(request.account)
        return missing <= 0 or self._evict(request, missing, storages, Why.SET_ASIDE)

    def shed_slack(self, request: Request, missing: int) -> bool:
        for storage in self._moves.values():
            if self.absences[storage].is_leaving:
                missing -= storage.capacity - storage.charged
        ranking = sorted(self.roomy, key=lambda storage: storage.charged - storage.capacity)
        if missing <= 0 or self._evict(request, missing, ranking, Why.SHRUNK):
            return True
        # The slack is that of tensors which cannot move, so others must go in their place.
        return request.error is None and self.spill(request, missing)

    def _leaving_for(self, account: Account) -> int:
        return sum(
            storage.charged
            for storage in self._moves.values()
            if (absence := self.absences[storage]).is_leaving
            and absence.why is not Why.SHRUNK
            and _makes_room(storage, account)
        )

    def _evict(
        self,
        request: Request,
        missing: int,
        storages: Iterable[Storage],
        why: Why,
        later_than: int = 0,
    ) -> bool:
        """Move out the first that are idle, if they and the busy ones come to enough."""
        room = self.limit - self.bytes_away[why] if why is Why.SPILLED else 1 << 62
        chosen: dict[Storage, None] = {}
        later = returning = 0
        # A tensor may shrink though the request's own command uses it, since it comes back.
        keeps = () if why is Why.SHRUNK else request.keeps
        for storage in storages:
            gain = storage.capacity - storage.charged if why is Why.SHRUNK else storage.charged
            if storage in chosen or storage in keeps or not self._can_move(storage):
                continue
            if why is not Why.SHRUNK and not _makes_room(storage, request.account):
                continue
            if storage.commands and next(iter(storage.commands)).serial < later_than:
                continue
            is_busy = storage in self._context.away or self._is_busy(storage, request.command)
            if storage.charged > room or is_busy:
                later += gain * (storage.charged <= room or bool(self._moves))
                continue
            chosen[storage], room, missing = None, room - storage.charged, missing - gain
            if missing <= 0:
                break
        for storage in self._moves.values():
            returning += 0 if self.absences[storage].is_leaving else storage.charged
        if missing > min(later, room + returning) and missing > 0:
            return False
        if self._failure is not None:
            request.error, self._failure = self._failure, None
            return False
        self._dispatcher.is_observed = True
        try:
            with self._dispatcher.paused():  # Otherwise another request could choose them too.
                for storage in chosen:
                    self._leave(storage, why)
        except OutOfMemoryError as error:  # The host has no memory either.
            request.error = error.with_traceback(None)
        return request.error is None

    def _can_move(self, storage: Storage) -> bool:
        """Whether it could move now, or once its running commands have ended."""
        block = storage.block
        if block is None or block.key is not None or storage.is_exported or storage.images:
            return False
        if storage.maps or (storage.state and not storage.commands) or not block.capacity:
            return False
        return (absence := self.absences.get(storage)) is None or not absence.is_leaving

    def _is_busy(self, storage: Storage, asker: Command | None) -> bool:
        return bool(storage.points_on_memory()) or any(
            command in self._admitted
            or self._has_started(command)
            or (command is not asker and self._source.is_next_to_borrow(command))
            for command in storage.commands
        )

    def _has_started(self, command: Command) -> bool:
        """Whether it may have looked up its memory."""
        if command.state != HELD:
            return True
        has_step = isinstance(command.step, (DeviceStep, ThreadStep))
        return has_step and command not in self.due and not self._source.is_put_off(command)

    def _leave(self, storage: Storage, why: Why) -> None:
        array, nbytes = self._drop_copy(storage), storage.charged
        is_good = array is not None and storage.writer is self._unwritten
        while why is Why.SPILLED and self._copies and self._host_bytes() + nbytes > self.limit:
            spare = self._drop_copy(next(iter(self._copies)))
            if array is None and spare is not None and spare.nbytes == nbytes:
                array = spare  # It is pinned already.
        if array is None and storage.writer is not None:
            array = self._mover.host_copy(nbytes)
        self.absences[storage] = absence = Absence(why, array)
        self.bytes_away[why] += nbytes
        self._context.away.add(storage)
        storage.lane, storage.earlier, storage.may_move = None, (), True
        if storage.commands or why is Why.SHRUNK:
            self.expect(storage, next(iter(storage.commands), None))
        if is_good or array is None or storage.writer is None:
            self._note_gone(storage, absence)
        else:
            self._start_move("spill", storage, absence, array)

    def _host_bytes(self) -> int:
        return self.bytes_away[Why.SPILLED] + self._copied_bytes

    def _drop_copy(self, storage: Storage) -> NDArray | None:
        if (array := self._copies.pop(storage, None)) is not None:
            self._copied_bytes -= array.nbytes
        return array

    def _start_move(self, verb: str, storage: Storage, absence: Absence, array: NDArray) -> None:
        action = self._mover.move(verb, storage, array, up=not absence.is_leaving)
        absence.move = command = Command(action)
        command.must_run, self._moves[command] = True, storage
        self._dispatcher.is_observed = True
        command.is_counted = False
        self._dispatcher.place(command)

    def note_end(self, command: Command) -> None:
        """Some command has ended."""
        self._admitted.pop(command, None)
        self.due.pop(command, None)
        if (storage := self._moves.pop(command, None)) is None:
            return
        absence, error = self.absences[storage], command.error
        absence.move = None
        if error is not None:
            _log.warning("%s failed, and has changed nothing: %r", command.label, error)
        if absence.is_leaving and error is None:
            self._note_gone(storage, absence)
        elif absence.is_leaving or error is None:
            self._failure = error if isinstance(error, AclError) else self._failure
            self._note_here(storage, absence)
        else:
            self._note_gone(storage, absence)
            for waiting in [c for c in storage.commands if c in self._admitted or c in self.due]:
                self._fail(waiting, error)

    def _note_gone(self, storage: Storage, absence: Absence) -> None:
        absence.is_leaving, block = False, storage.block
        assert block is not None
        storage.memory = Memory(absence.array)
        if absence.why is Why.SHRUNK:
            self._pool.hollow_out(block)
            self.roomy.pop(storage, None)
            self._source.look_again()
        else:
            storage.give_up_block()
            self._source.give(block)

    def _note_here(self, storage: Storage, absence: Absence) -> None:
        del self.absences[storage]
        self.bytes_away[absence.why] -= storage.layout.nbytes
        self._context.away.discard(storage)
        if absence.why is Why.SPILLED and absence.array is not None and not absence.is_leaving:
            self._copies[storage], storage.writer = absence.array, self._unwritten
            self._copied_bytes += absence.array.nbytes
        for command in [c for c in storage.commands if c in self._admitted]:
            self._start_if_here(command)

    # Bringing them back

    def expect(self, storage: Storage, command: Command | None) -> None:
        """Bring a tensor back ahead of its command, or else at once, if that harms no other."""
        serial = 0 if command is None else command.serial or self._context.latest + 1
        heapq.heappush(self._upcoming, (serial, storage.serial, storage))
        self._dispatcher.is_observed = True
        self._source.look_again()

    def hold(self, command: Command) -> bool:
        """A command's turn has come. Say whether it must wait, and will then be retried."""
        if command in self._moves:
            return False
        away = self._away_of(command)
        if command.action.works_on_host and all(self.absences[s].move is None for s in away):
            for storage in away:
                self._give_host_copy(storage)
            return False
        if away and command not in self._admitted:
            self.due[command] = None
            self._dispatcher.is_observed = True
            self._source.look_again()
        return bool(away)

    def keeps_from_borrowing(self, command: Command) -> bool:
        """Whether a command that waits for temporary buffers must first get its tensors back."""
        if not self._away_of(command):
            return False
        if self._source.is_next_to_borrow(command) and command not in self._admitted:
            self.due[command] = None
            self.due.move_to_end(command, last=False)  # Others may be waiting for it to end.
            self._dispatcher.is_observed = True
        return True

    def _give_host_copy(self, storage: Storage) -> None:
        if (absence := self.absences[storage]).array is None:
            absence.array = self._mover.host_copy(storage.layout.nbytes)
            storage.memory = Memory(absence.array)

    def _away_of(self, command: Command) -> list[Storage]:
        keeps = cast("Iterable[Storage]", dict.fromkeys(command.action.keeps))
        return [storage for storage in keeps if storage in self.absences]

    def serve(self, is_early: Callable[[Account], bool]) -> None:
        """Find room for the tensors of the due commands, one command at a time."""
        early, due = [], self.due
        while due:
            command = next(iter(due))
            if command.state == HELD and not self._gather(command):
                if command.owner is None or not is_early(command.owner.account):
                    break
                early.append(command)  # Its stream can do without it for now.
            due.pop(command, None)
        is_clear = not due
        due.update(dict.fromkeys(early))
        if is_clear:
            self._fetch_ahead()

    def _gather(self, command: Command) -> bool:
        """Start to bring back all of a command's tensors. Say whether its wait in line is over."""
        for storage in self._away_of(command):
            absence = self.absences[storage]
            if absence.move is not None and not absence.is_leaving:
                continue
            if absence.is_leaving or self._is_used_on_host(storage):
                return False
            request = self._request_for(storage, absence, command)
            if not self._source.decide(request):
                return False
            absence.request = None
            if request.error is not None or not request.blocks:
                self._fail(command, request.error)
                return True
            self._return(storage, absence, request.blocks.pop())
        self.due.pop(command, None)
        self._admitted[command] = None
        self._start_if_here(command)
        return True

    def _is_used_on_host(self, storage: Storage) -> bool:
        return any(c.action.works_on_host and self._has_started(c) for c in storage.commands)

    def _request_for(self, storage: Storage, absence: Absence, command: Command | None) -> Request:
        account = storage.owner.account
        if absence.request is None or absence.request.account is not account:
            what = f"the return of {storage.label}"
            absence.request = Request(account, (storage.layout.nbytes,), what, _no_answer)
            absence.request.hollow = storage.block
        absence.request.command = command
        return absence.request

    def _return(self, storage: Storage, absence: Absence, block: Block) -> None:
        storage.fill_with(block)
        if absence.array is None:
            self._note_here(storage, absence)
        else:
            self._start_move("return", storage, absence, absence.array)

    def _start_if_here(self, command: Command) -> None:
        if not self._away_of(command):
            self._dispatcher.retry(command)
            self._dispatcher.later(partial(self._admitted.pop, command, None))

    def _fail(self, command: Command, error: BaseException | None) -> None:
        """End a command whose tensors cannot come. One that a task awaits changes nothing."""
        self._admitted.pop(command, None)
        self.due.pop(command, None)
        if command.state == HELD and isinstance(error, Exception):
            command.error = Refusal(error) if command.queue is None else error
            self._dispatcher.retry(command)

    def _fetch_ahead(self) -> None:
        upcoming = self._upcoming
        while (
            upcoming and sum(not self.absences[s].is_leaving for s in self._moves.values()) < _AHEAD
        ):
            serial, _, storage = upcoming[0]
            absence = self.absences.get(storage)
            if absence is not None and (absence.is_leaving or self._is_used_on_host(storage)):
                break
            is_wanted = absence is not None and absence.move is None and self._is_wanted(storage)
            if absence is not None and is_wanted and not self._fetch(storage, absence, serial):
                break
            if upcoming and upcoming[0][2] is storage:
                heapq.heappop(upcoming)
        self._evict_ahead()

    def _evict_ahead(self) -> None:
        """Make room for the next few that return, so that the link is busy in both directions."""
        needed = 0
        for serial, _, storage in sorted(self._upcoming[: 2**_AHEAD - 1])[:_AHEAD]:
            absence = self.absences.get(storage)
            if absence and absence.why is Why.SPILLED and not absence.move:
                if not self._is_wanted(storage):
                    continue
                request = self._request_for(storage, absence, next(iter(storage.commands)))
                needed += storage.layout.nbytes
                missing = needed - request.account.room()
                if missing > 0 and not self.spill(request, missing, later_than=serial + 1):
                    self._failure, request.error = request.error or self._failure, None
                    return

    def _is_wanted(self, storage: Storage) -> bool:
        absence = self.absences[storage]
        if absence.why is Why.SHRUNK:
            return bool(storage.commands or not storage.state)
        commands = itertools.islice(storage.commands, 1)
        return absence.why is Why.SPILLED and any(not c.action.works_on_host for c in commands)

    def _fetch(self, storage: Storage, absence: Absence, serial: int) -> bool:
        """Bring a tensor back unless that displaces a more urgent one. Say if it is settled."""
        request = self._request_for(storage, absence, next(iter(storage.commands), None))
        missing = 0 if request.hollow else storage.layout.nbytes - request.account.room()
        if missing > 0:
            if self.spill(request, missing, later_than=serial + 1):
                return False
        elif not (self._source.decide if request.hollow else self._source.take)(request):
            return not self._pool.is_releasing and not request.hollow
        absence.request = None
        if request.error is not None:  # The command that needs it will ask again.
            _log.warning("%s failed, and has changed nothing: %r", request.what, request.error)
        if request.blocks:
            self._return(storage, absence, request.blocks.pop())
        return True

    def check(self, command: Command) -> None:
        """Refuse a command at the call, if its tensors can never be on the device together."""
        away = self._away_of(command)
        if not away or command.action.works_on_host:
            return
        needed, most = sum([s.layout.nbytes for s in away]), self._pool.root.reserved
        needed += sum([life.charged for life in set(command.action.keeps) - set(away)])
        if needed > most:
            raise OutOfMemoryError(
                f"{command.label} needs {format_bytes(needed)} on the device at once, but "
                f"memory_limit is {format_bytes(most)}"
            )
        for storage in away:
            if not storage.commands:
                self.expect(storage, command)

    def lacks_room_to_swap(self, command: Command) -> int:
        """Return the size of a tensor of the command that no swap can bring back, or else 0."""
        spilled = [s for s in self._away_of(command) if self.absences[s].why is Why.SPILLED]
        if not spilled or command.action.works_on_host:
            return 0
        twice = sum([storage.charged for storage in self._moves.values()])
        free = self._pool.root.reserved - self._pool.in_use + self.limit
        free += twice - self.bytes_away[Why.SPILLED]
        largest = max([storage.layout.nbytes for storage in spilled])
        return largest if largest > free else 0

    def forget(self, storage: Storage) -> None:
        """It is closing."""
        self.resident.pop(storage, None)
        self.roomy.pop(storage, None)
        if self._copies:
            self._drop_copy(storage)
        if self.absences and (absence := self.absences.pop(storage, None)) is not None:
            self.bytes_away[absence.why] -= storage.layout.nbytes
            self._context.away.discard(storage)
            if absence.move is not None and absence.move.state < DONE:
                self._moves.pop(absence.move, None)
            self._source.look_again()


def _reluctance(storage: Storage) -> tuple[bool, int]:
    """Idle tensors go first, the least lately used; then those whose next use is the latest."""
    if storage.commands:
        return True, -next(iter(storage.commands)).serial
    return False, storage.used


def _commands_of(lives: Iterable[Lifetime]) -> Iterator[Command]:
    return (command for life in lives for command in life.commands)


def _makes_room(storage: Storage, account: Account) -> bool:
    """Whether its memory could serve ``account``, and is not reserved for another."""
    return storage.block is not None and storage.block.account.lender() in account.lineage()


def _no_answer() -> None:
    """The spiller asks again, and so needs none."""
