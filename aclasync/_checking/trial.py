"""The commands that run a kernel on copies: how they get the workshop and their memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from .._commands.launch import Launch, Site, launch_behind, make_launch
from .._core.command import Action, Command, Step, Use
from .._core.signature import Grid
from .._engine.steps import Preamble, ThreadStep
from .._memory import unwritten
from .._memory.requests import Request
from .._memory.unwritten import Flow, Unwritten
from .._resources.kernel import KernelState
from .copies import Copy, copies_for
from .inspection import inspect
from .sandbox import FLAG_BYTES, Sandbox
from .workshop import workshop_of


class Trial(Action):
    """A subclass says in `run` what the workshop's thread does with the sandbox."""

    purpose: str  # Messages call its memory so.
    is_timed = False

    def __init__(
        self,
        label: str,
        uses: Sequence[Use],
        launch: Launch,
        args: Sequence[object],
        device: int,
        line: object,
    ) -> None:
        super().__init__(label, uses, launch.keeps)
        self.launch = launch
        self.copies = copies_for(launch, args)
        self.device = device
        self.line = line  # It becomes text only in a message.

    def begin(self) -> Step:
        return _Admission(self)

    def look_at_tensors(self) -> None:
        """On the loop, its turn has come."""

    def run(self, box: Sandbox) -> None:
        raise NotImplementedError

    def complete(self) -> None:
        """On the loop, it has succeeded."""


class _Admission(Preamble):
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.runtime = trial.launch.kernel.runtime
        self.workshop = workshop_of(self.runtime)
        self._command: Command | None = None
        self._request: Request | None = None

    def advance(self, command: Command) -> Step | None:
        self._command, copies = command, self.trial.copies
        if not self.workshop.enter(command):
            return None
        if self._request is None:
            kept = [copy.nbytes for copy in copies if not copy.is_constant]
            sizes = [FLAG_BYTES, *[copy.size for copy in copies], *kept]
            self._request = self.runtime.allocator.loans.lend(command, sizes, self.trial.purpose)
        if not self._request.blocks:
            return None
        memories = iter([block.memory for block in self._request.blocks])
        self.flag = next(memories)
        for copy in copies:
            copy.arena = next(memories)
        for copy in copies:
            copy.kept = copy.arena if copy.is_constant else next(memories)
        self.trial.look_at_tensors()
        return _Run(self)

    def move_up(self, command: Command) -> None:
        self.workshop.move_up(command)

    def release(self) -> None:
        if self._request is not None:
            self.runtime.allocator.loans.cancel(self._request)
        if self._command is not None:
            self.workshop.leave(self._command)


class _Run(ThreadStep):
    def __init__(self, admission: _Admission) -> None:
        super().__init__(admission.workshop.thread)
        self._admission = admission

    def run(self) -> None:
        trial, workshop, flag = (
            self._admission.trial,
            self._admission.workshop,
            self._admission.flag,
        )
        scene = (trial.launch, trial.copies, flag, trial.device, trial.line)
        trial.run(Sandbox(workshop, *scene, timed=trial.is_timed))

    def complete(self) -> None:
        self._admission.trial.complete()

    def release(self) -> None:
        self._admission.release()


class _CheckedLaunch(Trial):
    purpose = "the guarded copies of check=True"
    flow = Flow(is_its_own=True)
    _found: dict[Copy, Unwritten]

    def look_at_tensors(self) -> None:
        for copy in self.copies:
            copy.unwritten = unwritten.within(copy.storage, copy.lo, copy.lo + copy.nbytes)

    def run(self, box: Sandbox) -> None:
        self._found = inspect(box)

    def complete(self) -> None:
        # What the kernel may write through an image counts as written.
        unwritten.follow(Action(self.label, self.launch.other_uses))
        for copy in self.copies:
            found = self._found.get(copy)
            for pointer in copy.pointers:
                if pointer.writes:
                    lo, hi = pointer.view.layout.offset, pointer.view.layout.end
                    runs = found and found.runs.part(lo - copy.lo, hi - copy.lo)
                    new = cast("Unwritten", found)._replace(runs=runs) if runs else None
                    unwritten.put(copy.storage, lo, hi, new)


def checked_launch(
    kernel: KernelState, args: Sequence[object], grid: Grid, queue: Site, line: object
) -> Action:
    """Return what a launch is in a context with ``check=True``."""
    launch = launch_behind(plain := make_launch(kernel, args, grid, queue))
    if not grid.items:
        return plain
    return _CheckedLaunch(launch.label, launch.uses, launch, args, queue.kind.device, line)
