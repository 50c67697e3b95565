"""The order of commands: which follows which, and what the end of a call means for the rest.

Only calls that are held or run on the host are in this graph. A command leaves it when the driver
gets it, and its followers then find it as a point, as they find any other call.

These books call nothing outside. They put the commands that may start into `ready`, the calls that
have ended into `ended`, and closing resources that those have let go into `unused`. The dispatcher
takes them from there. Calls retire in the order of their conflicts, which is when failures spread.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import cast

from . import failures, hazards
from .command import READ, WRITES, Action, Allocation, Command, Join, Kept, Point, Timeline, Use
from .errors import DeviceLostError, InvalidObjectStateError
from .graph import commands_among, conflicting, forget_culprits, still_ahead
from .hazards import Hazards
from .ledger import Failure, Ledger
from .lifetime import ContextState
from .states import DONE, FAILED, SUBMITTED, WITHDRAWN
from .timelines import points_ahead

_FEW = 8  # A list holds this many dependencies in less memory than a set.


class Order:
    """The graph of one context's commands."""

    def __init__(self, context: ContextState, root: Ledger | None = None) -> None:
        self.context = context
        self.pending: dict[Command, None] = {}  # These are users' commands,
        self.internal: dict[Command, None] = {}  # and these aclasync's own.
        self.ready: deque[Command] = deque()
        self.ended: deque[Point] = deque()
        self.unused: deque[Kept] = deque()
        self.spoiled = context.spoiled
        self.loss: Failure | None = None
        self.fault: BaseException | None = None  # It was met in the books, and is not dealt with.
        self._root = root
        self._hazards: dict[Kept, Hazards] = {}  # Each allocation with commands has a table.

    def enter(self, command: Command) -> list[Command]:
        """Put ``command`` last in the order, and return the commands that it must follow."""
        found: list[Command] = []
        for allocation, lo, hi, mode in command.action.uses:
            if (table := self._hazards.get(allocation)) is None:
                table = self._hazards[allocation] = Hazards(allocation)
                allocation.lane = None
            table.add(command, lo, hi, mode & WRITES != 0, found, self)
        if found:
            found = still_ahead(command, found)
        if command.after:
            found += commands_among(command.after)
        self._register(command)
        return found

    def _register(self, command: Command) -> None:
        command.serial = self.context.latest = self.context.latest + 1
        keeps, queue = command.action.keeps, command.queue
        command.is_counted = bool(keeps or queue) and not command.action.is_hidden
        (self.pending if command.is_counted else self.internal)[command] = None
        if queue is not None:
            queue.commands[command] = None
        for kept in keeps:
            kept.commands[command] = None

    def link(self, command: Command, found: Sequence[Point]) -> None:
        """Add edges. A million commands may be held, so what one keeps is made small."""
        if not found:
            return
        known = command.deps if isinstance(command.deps, set) else set(command.deps or ())
        for other in found:
            if other not in known:
                known.add(other)
                command.obstacle = command.obstacle or other.obstacle
                if other.followers is None:
                    other.followers, other.is_watched = [command], True
                else:
                    other.followers.append(command)
        command.deps = known if len(known) > _FEW else list(known)

    def points_before(self, command: Command) -> list[Point]:
        """Return the points that must end before the host may do a command's work."""
        found = [point for point in command.after if point.state == SUBMITTED]
        if self.context.active:
            for use in command.action.uses:
                found += points_ahead(use)
        return found

    def fold(self, join: Join, members: list[Command], newcomer: Command | None) -> list[Command]:
        """Return what to follow in the place of ``members``: those if they are few, or ``join``.

        The command that is being entered stays outside the join, which it may have to follow.
        """
        members = still_ahead(join, members)
        if len(members) <= hazards.MANY:
            return members
        self._register(join)
        self.link(join, [member for member in members if member is not newcomer])
        if not join.deps:
            self.ready.append(join)
        return [join, *[member for member in members if member is newcomer][:1]]

    def refuse_if_doomed(self, command: Command) -> None:
        """Raise at the call if the command reads invalid bytes that no pending call may mend."""
        failures.refuse_if_doomed(command, self._is_being_written)

    def _is_being_written(self, allocation: Allocation, lo: int, hi: int) -> bool:
        table = self._hazards.get(allocation)
        if table is not None and table.is_being_written(lo, hi):
            return True
        return bool(points_ahead((allocation, lo, hi, READ)))

    def submit(self, command: Command) -> None:
        """Note that the driver has the command."""
        command.become(SUBMITTED)
        if (queue := command.queue) is not None and command.place not in queue.lanes:
            busy = [lane for lane in queue.lanes[1:] if lane.calls]
            queue.lanes = [*queue.lanes[:1], *busy, cast("Timeline", command.place)]
        self._let_go(command)
        self._leave(command)

    def retire(self, point: Point) -> None:
        """End a call whose work is over, as its error and what it has followed decide."""
        error = point.error
        if error is None and not (self.spoiled or point.after or self.loss):
            self._end(point, DONE)
        elif isinstance(error, failures.Refusal) and self.loss is None:
            point.error = error.error
            self._end(point, WITHDRAWN)
        else:
            if isinstance(error, DeviceLostError):
                self.lose(error, point.label)
            if has_failed := failures.record_outcome(point, self.loss, self.spoiled):
                for allocation, *_ in point.action.uses:
                    if allocation in self._hazards:  # The error may hold a host task's arrays.
                        self._hazards[allocation].sweep_soon()
            self._end(point, FAILED if has_failed else DONE)

    def _end(self, point: Point, state: int) -> None:
        was_submitted = point.state == SUBMITTED
        point.become(state)
        if point.followers:
            self._let_go(point)
        if point.closing:
            self.unused += point.closing
            point.closing = None
        if point.after:
            point.after = ()
        self.ended.append(point)
        if not was_submitted:
            if state != WITHDRAWN:
                note_writes(point.action.uses, point.owner)
            self._leave(cast("Command", point))

    def _let_go(self, point: Point) -> None:
        for follower in point.followers or ():
            if follower.deps:
                follower.deps.remove(point)
                if not follower.deps:
                    self.ready.append(follower)
        point.followers = None

    def _leave(self, command: Command) -> None:
        queue = command.queue
        for kept in command.action.keeps if queue is None else (*command.action.keeps, queue):
            kept.commands.pop(command, None)
            if not kept.commands:
                self._hazards.pop(kept, None)
                if kept.state:
                    self.unused.append(kept)
        command.deps = command.obstacle = command.culprit = None
        # This comes last, so that `end_unconditionally` finds a command that was cut short.
        del (self.pending if command in self.pending else self.internal)[command]

    def withdraw(self, command: Command, spoiled: Sequence[Use] = ()) -> None:
        """Make it as if a held command, or a map that nobody has seen, had never been called.

        The bytes of ``spoiled`` become invalid when its turn would have come.
        """
        command.error = None  # The driver may have refused it while it waited for others.
        forget_culprits(command)
        if any(use[3] & WRITES for use in command.action.uses):
            # Later commands rely on a writer to follow the earlier ones, so they inherit its
            # edges: its followers now, and new commands as they meet it among the hazards.
            before = command.predecessors = commands_among(command.deps or ())
            if spoiled:
                before.append(self._spoil(command, spoiled))
            for follower in (command.followers or ()) if before else ():
                if follower.state < SUBMITTED:
                    self.link(follower, conflicting(follower, before))
        ahead = command.deps or ()
        self._end(command, WITHDRAWN)
        for point in ahead:
            _note_withdrawn_follower(point)

    def _spoil(self, withdrawn: Command, uses: Sequence[Use]) -> Command:
        """Return a command that fails in the other's turn, so that earlier readers are unharmed."""
        stand_in = Command(Action(withdrawn.label, tuple(uses), tuple({use[0] for use in uses})))
        stand_in.error = InvalidObjectStateError(
            "its scope ended early, and had to withdraw it with the result incomplete"
        )
        self._register(stand_in)
        self.link(stand_in, conflicting(stand_in, withdrawn.predecessors))
        self.ready.append(stand_in)
        return stand_in

    def lose(self, error: DeviceLostError, label: str) -> None:
        """Note that the context can do no more work, unless that is known already."""
        if self.loss is None:
            self.loss = Failure(error, label, self._root)
            if self._root is not None:
                self._root.record(self.loss, error, None)

    def end_unconditionally(self, points: Sequence[Point]) -> None:
        """Fail calls of a lost context, trusting nothing in the books."""
        assert self.loss is not None
        for point in points:
            point.failure, point.error = self.loss, failures.loss_error(self.loss)
            point.state, point.obstacle = FAILED, None
            self.unused += point.closing or ()
            if isinstance(point, Command):
                for kept in (*point.action.keeps, point.queue):
                    if kept is not None:
                        kept.commands.pop(point, None)
                self.pending.pop(point, None)
                self.internal.pop(point, None)


def note_writes(uses: Sequence[Use], owner: Ledger | None) -> None:
    """Note that a call of ``owner`` has begun to write, after which it cannot be withdrawn."""
    for allocation, lo, hi, mode in uses:
        if mode & WRITES and allocation.writer is not owner and lo < hi and owner is not None:
            allocation.note_write(owner.nearest_open() if owner.closed else owner)


def _note_withdrawn_follower(point: Point) -> None:
    """Drop such followers once they are half of all, since a call may time out again and again."""
    followers = point.followers or ()
    point.withdrawn_followers += 1
    if 2 * point.withdrawn_followers > len(followers):
        point.followers = [follower for follower in followers if follower.state != WITHDRAWN]
        point.withdrawn_followers = 0
