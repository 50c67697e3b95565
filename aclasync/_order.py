"""The order of commands: which follows which, and what the end of one means for the rest.

Commands retire in dependency order, which is when failures spread. Pure logic: the dispatcher
builds on it, and starts the commands that it finds ready.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from . import _failures
from ._command import DONE, FAILED, SUBMITTED, WITHDRAWN, WRITES, Command, Failure
from ._errors import DeviceLostError
from ._trace import Trace

_FEW = 8  # dependencies, which a list holds in less memory than a set


class Order:
    """The graph of one context's pending commands."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.trace: Trace | None = None
        self.pending: dict[Command, None] = {}  # users' commands, in call order
        self.errands: dict[Command, None] = {}  # aclasync's own
        self.tainted = False  # whether any command has ever failed
        self.loss: Failure | None = None
        self.on_failure: Callable[[Command], None] = lambda command: None
        self._ready: deque[Command] = deque()
        self._later: deque[Callable[[], None]] = deque()
        self._ghosts: list[tuple[Command, Any]] = []
        self._finished: deque[Command] = deque()

    def _enter(self, command: Command) -> list[Command]:
        """Put ``command`` last in the order, and return those that it must follow."""
        if self._ghosts:
            self._relink()
        found: list[Command] = []
        for storage, lo, hi, mode in command.uses:
            storage.hazards.add(command, lo, hi, mode & WRITES, found)
        if command.after:
            found += [other for other in command.after if other.state < DONE]
        (self.pending if command.holds else self.errands)[command] = None
        for lifetime in command.holds:
            lifetime.commands[command] = None
        if self.tainted and _failures.cause(command):
            command.strict = True  # only its dependencies' outcome can tell whether it may run
        if self.trace is not None:
            self.trace.placed(command, found)
        return found

    def _link(self, command: Command, found: Sequence[Command]) -> None:
        """Add edges. A million commands may be held, so what one keeps is made small."""
        command.uses, command.holds = tuple(command.uses), tuple(command.holds)
        if not found:
            return
        known = set(command.deps or ())
        for other in found:
            if other not in known:
                known.add(other)
                command.unsubmitted += other.state != SUBMITTED
                if other.dependants is None:
                    other.dependants = [command]
                else:
                    other.dependants.append(command)
        command.deps = known if len(known) > _FEW else list(known)

    def _retire(self, command: Command) -> None:
        if command.state >= DONE:
            return
        error = command.error
        if error is None and not self.tainted:
            self._end(command, DONE)
        elif isinstance(error, _failures.Refusal) and self.loss is None:
            command.error = error.error
            self._end(command, WITHDRAWN)
        else:
            if isinstance(error, DeviceLostError) and self.loss is None:
                self._mark_lost(error, command.label)
            failed = _failures.judge(command, self.loss)
            if failed:
                self.tainted = True
                self.on_failure(command)
            self._end(command, FAILED if failed else DONE)

    def _end(self, command: Command, state: int) -> None:
        was_submitted = command.state == SUBMITTED
        command.state = state
        if command.then is not None:
            command.then(command)
        if self.trace is not None:
            self.trace.ended(command)
        if command.event is not None:
            self._finished.append(command)
        del (self.pending if command.holds else self.errands)[command]
        for lifetime in command.holds:
            del lifetime.commands[command]
            if lifetime.state and not lifetime.commands:
                self._later.append(lifetime.settle)
        if command.signal is not None:
            command.signal.wake()
        if command.dependants:
            self._let_go(command, was_submitted)
        command.run = command.then = command.prepare = command.deps = None
        command.uses = command.holds = command.after = ()

    def _let_go(self, command: Command, was_submitted: bool) -> None:
        for dependant in command.dependants or ():
            if dependant.deps:
                dependant.deps.remove(command)
                dependant.unsubmitted -= not was_submitted
                if (
                    not dependant.deps
                    if dependant.strict
                    else not (was_submitted or dependant.unsubmitted)
                ):
                    self._ready.append(dependant)
        command.dependants = None

    def _withdraw(self, command: Command) -> None:
        command.error = None  # the driver may have refused it while it waited for others
        if command.deps and any(use[3] & WRITES for use in command.uses):
            # Its dependants may have relied on it to follow earlier commands. They stay held
            # by its ghost until `_relink`, which serves a whole batch of withdrawals at once.
            ghost = Command(command.label, None, uses=command.uses)
            ghost.dependants, command.dependants = command.dependants, None
            self._ghosts.append((ghost, command))
        self._end(command, WITHDRAWN)

    def _relink(self) -> None:
        """Work out the order afresh in each allocation from which a writer was withdrawn."""
        ghosts, self._ghosts = self._ghosts, []
        orphans = {other for ghost, _ in ghosts for other in ghost.dependants or ()}
        for storage in {use[0]: None for ghost, _ in ghosts for use in ghost.uses}:
            storage.hazards.clear()
            for command in storage.commands:
                found: list[Command] = []
                for used, lo, hi, mode in command.uses:
                    if used is storage and command.state < DONE:
                        storage.hazards.add(command, lo, hi, mode & WRITES, found)
                if command in orphans:
                    self._link(command, found)
        for ghost, command in ghosts:
            command.dependants = ghost.dependants
            self._let_go(command, False)

    def _mark_lost(self, error: DeviceLostError, label: str) -> None:
        self.loss = Failure(error, label, self.owner)
        self.owner.record(self.loss, error, None)
