"""The order of commands: which follows which, and what the end of one means for the rest.

Commands retire in dependency order, which is when failures spread. Pure logic: the dispatcher
builds on it, and starts the commands that it finds ready.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from .._engine.trace import Trace
from . import failures, hazards
from .command import DONE, FAILED, HELD, SUBMITTED, WITHDRAWN, WRITES, Command, Failure, Join, Use
from .errors import DeviceLostError, InvalidObjectStateError
from .graph import conflicting, still_ahead

_FEW = 8  # dependencies, which a list holds in less memory than a set


class Order:
    """The graph of one context's pending commands."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.trace: Trace | None = None
        self.pending: dict[Command, None] = {}  # users' commands
        self.internal: dict[Command, None] = {}  # aclasync's own
        self.has_invalid_bytes = False  # whether any command has ever failed
        self.loss: Failure | None = None
        self.on_failure: Callable[[Command], None] = lambda command: None
        self._serial = 0
        self._ready: deque[Command] = deque()
        self._later: deque[Callable[[], None]] = deque()
        self._finished: deque[Command] = deque()

    def _enter(self, command: Command) -> list[Command]:
        """Put ``command`` last in the order, and return those that it must follow."""
        found: list[Command] = []
        fold = self.fold
        for storage, lo, hi, mode in command.uses:
            storage.hazards.find(lo, hi, mode & WRITES != 0, found, fold)
        found = still_ahead(command, found)
        for storage, lo, hi, mode in command.uses:
            storage.hazards.record(command, lo, hi, mode & WRITES != 0)
        if command.after:
            found += [other for other in command.after if other.state < DONE]
        if self.has_invalid_bytes and failures.cause(command):
            command.waits_for_completion = (
                True  # only its dependencies' outcome can tell whether it may run
            )
        self._register(command, found)
        return found

    def _register(self, command: Command, found: Sequence[Command]) -> None:
        command.serial = self._serial = self._serial + 1
        (self.pending if command.holds else self.internal)[command] = None
        for lifetime in command.holds:
            lifetime.commands[command] = None
        if self.trace is not None:
            self.trace.placed(command, found)

    def fold(self, join: Join, members: list[Command]) -> list[Command]:
        """Return what to follow in the place of ``members``: those if they are few, or ``join``."""
        members = still_ahead(join, members)
        if len(members) <= hazards.MANY:
            return members
        self._register(join, ())
        self._link(join, members)
        if not join.unsubmitted:
            join.state = SUBMITTED
        return [join]

    def is_being_written(self, storage: Any, lo: int, hi: int) -> bool:
        """Whether a pending command writes any of these bytes."""
        found: list[Command] = []
        storage.hazards.find(lo, hi, False, found, self.fold)
        return bool(still_ahead(Join((storage.hazards, lo, hi, False)), found))

    def _link(self, command: Command, found: Sequence[Command]) -> None:
        """Add edges. A million commands may be held, so what one keeps is made small."""
        command.uses, command.holds = tuple(command.uses), tuple(command.holds)
        if not found:
            return
        known = command.deps if isinstance(command.deps, set) else set(command.deps or ())
        for other in found:
            if other not in known:
                known.add(other)
                command.unsubmitted += other.state != SUBMITTED
                command.hold = command.hold or other.hold
                if other.followers is None:
                    other.followers = [command]
                else:
                    other.followers.append(command)
        command.deps = known if len(known) > _FEW else list(known)

    def _tell_submitted(self, command: Command) -> None:
        for follower in command.followers or ():
            follower.unsubmitted -= 1
            if not follower.unsubmitted and not follower.waits_for_completion:
                self._ready.append(follower)

    def _advance(self, join: Join) -> None:
        if join.state >= DONE:
            return
        if not join.deps:
            self._end(join, DONE)
        elif join.state == HELD and not join.unsubmitted:
            join.state = SUBMITTED
            self._tell_submitted(join)

    def _retire(self, command: Command) -> None:
        if command.state >= DONE:
            return
        if command.copy_out is not None and command.error is None and self.loss is None:
            try:
                command.copy_out()
            except Exception as raised:
                command.error = raised
        error = command.error
        if error is None and not self.has_invalid_bytes:
            self._end(command, DONE)
        elif isinstance(error, failures.Refusal) and self.loss is None:
            command.error = error.error
            self._end(command, WITHDRAWN)
        else:
            if isinstance(error, DeviceLostError) and self.loss is None:
                self._mark_lost(error, command.label)
            failed = failures.record_outcome(command, self.loss)
            if failed:
                self.has_invalid_bytes = True
                self.on_failure(command)
            self._end(command, FAILED if failed else DONE)

    def _end(self, command: Command, state: int) -> None:
        was_submitted = command.state == SUBMITTED
        command.state = state
        if command.on_end is not None:
            command.on_end(command)
        if self.trace is not None:
            self.trace.ended(command)
        if command.event is not None:
            self._finished.append(command)
        if state != WITHDRAWN and (owner := command.owner) is not None:
            for storage, lo, hi, mode in command.uses:
                if mode & WRITES and storage.writer is not owner and lo < hi:
                    owner.ledger().note_write(storage)
        for lifetime in command.holds:
            del lifetime.commands[command]
            if lifetime.state and not lifetime.commands:
                self._later.append(lifetime.settle)
        if command.signal is not None:
            command.signal.wake()
        if command.followers:
            self._let_go(command, was_submitted)
        # This comes last, so that `_end_unconditionally` finds a command that was cut short.
        del (self.pending if command.holds else self.internal)[command]
        command.run = command.on_end = command.prepare = command.copy_out = None
        command.deps = command.hold = None
        command.uses = command.holds = command.after = ()

    def _let_go(self, command: Command, was_submitted: bool) -> None:
        for follower in command.followers or ():
            if follower.deps:
                follower.deps.remove(command)
                follower.unsubmitted -= not was_submitted
                may_submit = not (
                    follower.waits_for_completion or was_submitted or follower.unsubmitted
                )
                may_end = follower.waits_for_completion or type(follower) is Join
                if may_submit or (may_end and not follower.deps):
                    self._ready.append(follower)
        command.followers = None

    def _withdraw(self, command: Command, spoiled: Sequence[Use]) -> None:
        command.error = None  # the driver may have refused it while it waited for others
        if any(use[3] & WRITES for use in command.uses):
            # Later commands rely on a writer to follow the earlier ones, so they inherit its
            # edges: its dependants now, and new commands as they meet it among the hazards.
            heirs = command.heirs = list(command.deps or ())
            if spoiled:
                heirs.append(self._spoil(command, spoiled))
            for follower in (command.followers or ()) if heirs else ():
                if follower.state < DONE:
                    self._link(follower, conflicting(follower, heirs))
        self._end(command, WITHDRAWN)

    def _spoil(self, withdrawn: Command, uses: Sequence[Use]) -> Command:
        """Return a command that fails in the other's turn, so that earlier readers are unharmed."""
        stand_in = Command(withdrawn.label, None, None, uses, {use[0] for use in uses})
        stand_in.error = InvalidObjectStateError(
            "its scope ended early, and had to withdraw it with the result incomplete"
        )
        found = conflicting(stand_in, withdrawn.deps or ())
        self._register(stand_in, found)
        self._link(stand_in, found)
        self._ready.append(stand_in)
        return stand_in

    def _mark_lost(self, error: DeviceLostError, label: str) -> None:
        self.loss = Failure(error, label, self.owner)
        self.owner.record(self.loss, error, None)

    def _end_unconditionally(self, commands: Sequence[Command]) -> None:
        """Fail commands of a lost context, trusting nothing in the books."""
        assert self.loss is not None
        for command in commands:
            command.failure, command.error = self.loss, failures.loss_error(self.loss)
            command.state, command.hold = FAILED, None
            for lifetime in command.holds:
                lifetime.commands.pop(command, None)
            if command.signal is not None:
                command.signal.wake()
            (self.pending if command.holds else self.internal).pop(command, None)
