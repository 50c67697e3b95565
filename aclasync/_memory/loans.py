"""What a command needs in its turn: its tensors on the device, and temporary buffers.

Commands are served one at a time, in call order, so that two never keep displacing each other's.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial

from .._core.command import Command, Place, Point
from .._core.errors import OutOfMemoryError
from .._core.failures import Refusal
from .._core.states import HELD
from .._core.types import format_bytes
from .._engine.dispatch import Dispatcher
from .eviction import COMMANDS
from .line import Line
from .pool import Block
from .requests import Request
from .returns import Returns
from .room import Room
from .storage import Storage

_MAX_REFUSALS = 2  # The driver may refuse a command for ever, so it is retried only this often.


class Loans:
    """The commands' side of one context's line. ``give`` takes blocks back."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        room: Room,
        returns: Returns,
        line: Line,
        give: Callable[[Block, Sequence[Point]], None],
    ) -> None:
        self._dispatcher = dispatcher
        self._room = room
        self._pool = room.pool
        self._spiller = room.spiller
        self._waiting = room.evictor.waiting
        self._admitted = room.evictor.admitted
        self._returns = returns
        self._line = line
        self._give = give

    # At the call

    def prepare(self, command: Command) -> None:
        """Refuse a user's command if its tensors can never be on the device together."""
        away = self._spiller.away_of(command)
        if not away or command.action.works_on_host:
            return
        needed, most = sum([storage.nbytes for storage in away]), self._pool.root.reserved
        needed += sum([life.charged for life in set(command.action.keeps) - set(away)])
        if needed > most:
            raise OutOfMemoryError(
                f"{command.label} needs {format_bytes(needed)} on the device at once, but "
                f"memory_limit is {format_bytes(most)}"
            )
        if self._too_large_to_swap(away):
            room, context = self._room, self._dispatcher.order.context
            room.reclaimer.close_all_unreachable()
            may_clear = context.closing or room.ways.lent or room.items.crowds
            if (nbytes := self._too_large_to_swap(away)) and not may_clear:
                raise room.no_room(Request(self._pool.root, (nbytes,), command.label))
        for storage in away:
            if not storage.commands:
                self._returns.expect(storage, self._dispatcher.order.context.latest + 1)
                self._dispatcher.is_observed = True
                self._line.look_again()

    def _too_large_to_swap(self, away: Sequence[Storage]) -> int:
        """Return the size of one that no swap can bring back, or else 0."""
        spiller = self._spiller
        free = self._pool.root.reserved - self._pool.in_use + spiller.limit - spiller.spilled
        free += sum([storage.charged for storage in spiller.moves.values()])  # These count twice.
        sizes = [s.nbytes for s in away if s in spiller.absences and spiller.absences[s].counts]
        return largest if (largest := max(sizes, default=0)) > free else 0

    # In its turn

    def holds_back(self, command: Command) -> bool:
        """Say whether a command must wait for tensors that are away. It is then retried."""
        spiller = self._spiller
        if command in spiller.moves or not (away := spiller.away_of(command)):
            return False
        if command.action.works_on_host and all(spiller.absences[s].move is None for s in away):
            for storage in away:
                spiller.use_on_host(storage)
            return False
        if command in self._waiting:
            return True
        if all(map(spiller.returning.__contains__, away)):
            self._admitted[command] = None  # It needs no room, and so no place in line.
        else:
            account = self._pool.root if command.owner is None else command.owner.account
            request = Request(account, (), command.label, command=command)
            request.answer = partial(self._answer, request, command)
            self._join(request, command)
        return True

    def lend(
        self, command: Command, sizes: Sequence[int], what: str, lane: Place | None = None
    ) -> Request:
        """Ask for temporary buffers. If they do not come at once, the command is retried later.

        If they cannot come, it fails. One that a task awaits ends as if it had not been called.
        """
        assert command.owner is not None
        request = Request(command.owner.account, sizes, what, command=command, lane=lane)
        request.answer = partial(self._admit, request, command)
        if self._line.is_claimed or not self._room.take(request):
            self._join(request, command)
        elif request.blocks:
            self._room.ways.lent[request] = None
        request.answer = partial(self._answer, request, command)
        if request.error is not None:
            request.answer()
        return request

    def _join(self, request: Request, command: Command) -> None:
        request.group, request.rank = COMMANDS, (command.serial,)
        self._admitted.pop(command, None)
        self._waiting[command] = request
        self._line.join(request, self._attempt)

    def _attempt(self, request: Request) -> bool:
        """An item's command that finds no room steps out of the way, if it may wait.

        It tries again only with more room than ever, or less that is fixed, so two cannot keep
        displacing each other.
        """
        command, items = request.command, self._room.items
        assert command is not None
        if command.state != HELD or self._dispatcher.order.loss is not None:
            return True
        if command.deps and request.group != COMMANDS:
            return False
        has_more_room = self._pool.root.room() > request.most_room
        request.most_room = max(request.most_room, self._pool.root.room())
        if request.group != COMMANDS:
            is_as_before = 0 < request.fixed <= items.fixed_for_a_while(request)
            if has_more_room or not (is_as_before or items.command_may_wait(request)):
                request.group = COMMANDS
            else:
                self._room.ways.warn_if_all_rest(request)
            return False
        is_over = self._gather(request, command)
        if not isinstance(request.error, OutOfMemoryError):
            return is_over
        if not self._may_wait(request, command):
            is_over = self._gather_before_later_reservations(request, command)
            lacks_room = isinstance(request.error, OutOfMemoryError)
            if not (lacks_room and self._follows_a_later_borrow(command)):
                return is_over
        request.error, request.group = None, command
        self._line.look_again()  # Those before it may have counted on its end.
        return False

    def _follows_a_later_borrow(self, command: Command) -> bool:
        """Its room would be free, had the program waited for the command.

        The command tries again when the largest has ended, of those that are not waiting for it.
        """
        own = command.action.keeps
        sizes = {
            ticket: nbytes
            for ticket, access in self._dispatcher.order.context.maps.items()
            if access.fixes_memory and ticket.serial > command.serial
            if (nbytes := sum([life.charged for life in ticket.action.keeps if life not in own]))
        }
        if sizes:
            stuck = self._room.items.maps_that_await(command)
            chosen = max(sizes, key=lambda ticket: (ticket not in stuck, sizes[ticket]))
            self._dispatcher.hold_for_memory(command, chosen)
        return bool(sizes)

    def _gather_before_later_reservations(self, request: Request, command: Command) -> bool:
        """They would not be there yet, had the program waited for the command."""
        if not (later := self._room.reservations_after(command)):
            return True
        with contextlib.ExitStack() as stack:
            for account in later:
                stack.enter_context(account.suspended())
            request.error = None
            return self._gather(request, command)

    def _may_wait(self, request: Request, command: Command) -> bool:
        """It may wait for its item's turn, or for other items' memory that cannot move."""
        items, away = self._room.items, self._spiller.away_of(command)
        needed = sum(request.sizes) + sum([each.nbytes for each in away if each.block is None])
        missing, is_item = needed - request.asker.room(), request.asker.item() is not None
        request.fixed = items.fixed_worth_a_wait(request, missing) if is_item else 0
        return request.fixed > 0 or items.command_may_wait(request)

    def _gather(self, request: Request, command: Command) -> bool:
        if command.action.works_on_host:  # It waits only for moves to end.
            return all(
                self._spiller.absences[s].move is None for s in self._spiller.away_of(command)
            )
        if not self._returns.gather(request, command):
            return False
        if request.sizes and self._spiller.away_of(command) and request.error is None:
            return False  # Whoever gets buffers uses them at once.
        return not request.sizes or self._room.find(request)

    def _admit(self, request: Request, command: Command) -> None:
        """Its wait in line is over. From here on its tensors stay."""
        self._waiting.pop(command, None)
        self._admitted[command] = None
        if request.blocks:
            self._room.ways.lent[request] = None

    def _answer(self, request: Request, command: Command) -> None:
        self._admit(request, command)
        if request.error is None:
            self._start_if_here(command)
        elif command.state == HELD:
            # One that a task awaits has changed nothing if its memory cannot come.
            command.error = Refusal(request.error) if command.queue is None else request.error
            self._dispatcher.retry(command)

    def _start_if_here(self, command: Command) -> None:
        if command.action.works_on_host or not self._spiller.away_of(command):
            self._dispatcher.retry(command)

    def cancel(self, request: Request, points: Sequence[Point] | None = None) -> None:
        """Take a request out of the line, or its blocks back with the ``points`` of their use."""
        self._line.leave(request)
        request.answer = None
        self._room.ways.lent.pop(request, None)
        while request.blocks:
            block = request.blocks.pop()
            self._give(block, block.points if points is None else points)

    def step_back(self, command: Command) -> None:
        """It waits for something other than memory, so its tensors may leave meanwhile."""
        if command in self._admitted:
            del self._admitted[command]
            self._line.look_again()

    def note_end(self, point: Point) -> None:
        if isinstance(point, Command):
            self._admitted.pop(point, None)
            if (request := self._waiting.pop(point, None)) is not None:
                self._line.leave(request)
        if (storage := self._spiller.moves.get(point)) is None:
            return
        is_return = storage in self._spiller.returning
        self._spiller.note_end(point)
        for other in [c for c in storage.commands if c in self._admitted or c in self._waiting]:
            if is_return and isinstance(point.error, Exception):
                self._fail(other, point.error)
            elif other in self._admitted:
                self._start_if_here(other)

    def _fail(self, command: Command, error: Exception) -> None:
        """A tensor could not come back for it."""
        self.note_end(command)
        command.error = Refusal(error) if command.queue is None else error
        self._dispatcher.retry(command)

    # When the driver has no memory

    def retry_later(self, command: Command) -> bool:
        """The driver has refused a command. Say whether it will be tried again."""
        account = self._pool.root if command.owner is None else command.owner.account
        request = Request(account, (), command.label, command=command)
        if not self._pool.is_releasing:
            command.refusals += 1
            self._room.reclaimer.close_all_unreachable()
            if command.refusals > _MAX_REFUSALS:
                return False
            # A GPU driver finds out only at a buffer's first use that the device is full.
            nbytes = sum([life.charged for life in set(command.action.keeps)])
            may_displace = command.owner is not None and nbytes > 0
            if not (
                self._pool.give_way()
                or (may_displace and self._room.ways.displace(request, nbytes))
            ):
                return False
        request.answer = partial(
            self._dispatcher.inbox.post, partial(self._dispatcher.retry, command)
        )
        self._line.join(after_refusal(request), self.has_given_way)
        return True

    def has_given_way(self, request: Request) -> bool:
        """Whether the driver has all the memory that it can get back.

        A move waits for no spill, which may be itself, or another that was refused.
        """
        if self._dispatcher.order.loss is not None:
            return True
        is_move = request.command in self._spiller.moves
        return not ((self._spiller.leaving and not is_move) or self._pool.give_way())


def after_refusal(request: Request) -> Request:
    """It takes no memory, and others may be waiting for its call, so it stands first in line."""
    request.group, request.priority = ("refused", request.command), math.inf
    return request
