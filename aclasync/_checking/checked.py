"""What a launch is under ``check=True``: a quick look on a lane, and perhaps a close one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import cast

from .._backend.calls import Call
from .._backend.protocol import NewEvents
from .._commands.launch import Site, launch_behind, make_launch
from .._core.command import Action, Command, Step
from .._core.signature import Grid
from .._core.states import DONE
from .._engine.lanes import Kind, Lane, LanePool
from .._engine.steps import DeviceStep, Once, Parts, enqueue_all
from .._memory import unwritten
from .._memory.unwritten import Flow, Unwritten
from .._resources.kernel import KernelState
from .copies import FIRST, Copy
from .inspection import look_closely, look_quickly
from .sandbox import Sandbox
from .trial import Admission, OnThread, Trial


class _CheckedLaunch(Trial):
    purpose = "the guarded copies of check=True"
    flow = Flow(is_its_own=True)
    _found: Mapping[Copy, Unwritten] = {}

    @property
    def _compares_pixels(self) -> bool:
        """Whether a stray read could show in an image, which only a close look compares."""
        return bool(self.images and self.copies)

    def start(self, command: Command, admission: Admission) -> Step:
        """The loop makes the calls of the quick look, unless any of them may block."""
        may_block = self.device in self.launch.kernel.handle.cold or self._compares_pixels
        for copy in self.copies:
            copy.unwritten = unwritten.within(copy.storage, copy.lo, copy.lo + copy.nbytes)
            may_block |= copy.is_partly_written
        if may_block or not admission.workshop.is_warm(self.device):
            return super().start(command, admission)
        return _QuickLook(self, command, admission)

    def run(self, box: Sandbox) -> None:
        if self._compares_pixels:
            box.enter(FIRST)
            box.run()
        else:
            look_quickly(box)
            box.flush()
            if not box.was_flagged():
                return
        self.look_closely(box)

    def look_closely(self, box: Sandbox) -> None:
        self._found = look_closely(box)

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


class _QuickLook(Parts):
    """Keeps a checked launch running until the flag has come back, which decides how it goes on."""

    def __init__(self, trial: _CheckedLaunch, command: Command, admission: Admission) -> None:
        self._trial = trial
        self._command = command
        self._admission = admission
        self._dispatcher = admission.runtime.dispatcher
        self._began = perf_counter()
        self._box = admission.sandbox()
        look_quickly(self._box)
        self._lanes = cast("LanePool", admission.runtime.lanes)
        self._lane = self._lanes.take(Kind(trial.device))
        calls = _Calls(self._box.take_calls(), self._go_on)
        self._part = part = Command(Once(f"check of {trial.label}", calls), lane=self._lane)
        part.priority, part.has_priority = command.priority, True
        self._dispatcher.place(part)

    def _go_on(self) -> None:
        command, error = self._command, self._part.error
        self._lanes.give(self._lane)
        if command.state < DONE and error is None and self._box.was_flagged():
            work = partial(self._trial.look_closely, self._box)
            self._dispatcher.resume(command, OnThread(self._admission, work))
        else:
            command.duration = perf_counter() - self._began
            self._dispatcher.finish(command, error)

    def complete(self) -> None:
        self._trial.complete()

    def release(self) -> None:
        self._admission.release()


class _Calls(DeviceStep):
    def __init__(self, calls: Sequence[Call], on_end: Callable[[], None]) -> None:
        self._calls = calls
        self._on_end = on_end

    def enqueue(self, lane: Lane, events: NewEvents) -> int:
        return enqueue_all(self._calls, lane, events)

    def release(self) -> None:
        self._on_end()


def checked_launch(
    kernel: KernelState, args: Sequence[object], grid: Grid, queue: Site, line: object
) -> Action:
    """Return what a launch is in a context with ``check=True``."""
    launch = launch_behind(plain := make_launch(kernel, args, grid, queue))
    if not grid.items:
        return plain
    return _CheckedLaunch(launch.label, launch.uses, launch, args, queue.kind.device, line)
