"""The commands that run a kernel on copies: how they get the workshop and their memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .._commands.launch import Launch
from .._core.command import Action, Command, Step, Use
from .._engine.steps import Preamble, ThreadStep
from .._memory.requests import Request
from .copies import copies_for, written_images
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
        self.images = written_images(launch, args)
        self.device = device
        self.line = line  # It becomes text only in a message.

    def begin(self) -> Step:
        return Admission(self)

    def start(self, command: Command, admission: Admission) -> Step:
        """On the loop, it has the workshop and its memory."""
        return OnThread(admission, lambda: self.run(admission.sandbox()))

    def run(self, box: Sandbox) -> None:
        raise NotImplementedError

    def complete(self) -> None:
        """On the loop, it has succeeded."""


class Admission(Preamble):
    """Gets the workshop and the memory for a trial, and gives them back."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.runtime = trial.launch.kernel.runtime
        self.workshop = workshop_of(self.runtime)
        self._command: Command | None = None
        self._request: Request | None = None

    def advance(self, command: Command) -> Step | None:
        """It never keeps one of the two while it waits for the other."""
        self._command, copies, loans = command, self.trial.copies, self.runtime.allocator.loans
        if self._request is not None and self._request.is_waiting:
            return None
        if not self.workshop.enter(command):
            if self._request is not None:
                loans.cancel(self._request)
                self._request = None
            loans.step_back(command)
            return None
        if self._request is None:
            kept = [copy.nbytes for copy in copies if not copy.is_constant]
            sizes = [FLAG_BYTES, *[copy.size for copy in copies], *kept]
            self._request = loans.lend(command, sizes, self.trial.purpose)
        if not self._request.blocks:
            self.workshop.leave(command)
            return None
        memories = iter([block.memory for block in self._request.blocks])
        self._flag = next(memories)
        for copy in copies:
            copy.arena = next(memories)
        for copy in copies:
            copy.kept = copy.arena if copy.is_constant else next(memories)
        return self.trial.start(command, self)

    def sandbox(self) -> Sandbox:
        trial = self.trial
        scene = (trial.launch, trial.copies, trial.images, self._flag, trial.device, trial.line)
        return Sandbox(self.workshop, *scene, timed=trial.is_timed)

    def move_up(self, command: Command) -> None:
        self.workshop.move_up(command)

    def release(self) -> None:
        if self._request is not None:
            self.runtime.allocator.loans.cancel(self._request)
        if self._command is not None:
            self.workshop.leave(self._command)


class OnThread(ThreadStep):
    """The last step of a trial: ``work`` on the workshop's thread."""

    def __init__(self, admission: Admission, work: Callable[[], None]) -> None:
        super().__init__(admission.workshop.thread)
        self._admission = admission
        self._work = work

    def run(self) -> None:
        self._work()

    def complete(self) -> None:
        self._admission.trial.complete()

    def release(self) -> None:
        self._admission.release()
