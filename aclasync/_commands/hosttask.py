"""``run_host`` as an action."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence

import numpy as np

from .._core.command import Action, Command, Step
from .._core.layout import Layout
from .._core.states import HELD
from .._core.types import NDArray
from .._engine.steps import Job, ThreadStep
from .._memory.moves import Move
from .._memory.storage import Storage
from .._memory.unwritten import Flow
from .._resources.view import View
from .._runtime.runtime import Runtime
from .user_call import AnyCall


class HostTask(Action):
    """Makes a user's call with NumPy arrays."""

    def __init__(self, call: AnyCall) -> None:
        super().__init__(call.label, call.uses, call.keeps)
        self._call = call

    @property
    def flow(self) -> Flow:
        call = self._call
        return Flow(shown=call.views[: call.inputs], edited=call.views[call.inputs :])

    def begin(self) -> Step:
        """Find host memory for each operand. A thread does the rest."""
        call = self._call
        runtime, views, step = call.runtime, call.views, _Call(self, call)
        mirrors = _mirror_aliases(runtime, views, views[call.inputs :])
        for index, view in enumerate(views):
            storage, layout, is_output = view.storage, view.layout, index >= call.inputs
            if (array := storage.show(layout)) is None:
                if storage in mirrors and layout.nbytes:
                    start, mirror = mirrors[storage]
                    shifted = Layout(
                        layout.shape, layout.dtype, layout.offset - start, layout.strides
                    )
                    array = shifted.over(mirror)
                else:
                    array = runtime.host.empty(layout)
                step.downloads.append(view.move(array, up=False))
            step.outputs += [view.move(array, up=True)] * is_output
            step.arrays.append(array.view())
            step.arrays[-1].flags.writeable = is_output
        return step


def _mirror_aliases(
    runtime: Runtime, views: Sequence[View], outputs: Sequence[View]
) -> dict[Storage, tuple[int, NDArray]]:
    """Give operands that overlap one host copy, so that they alias as in shared memory."""
    mirrors = {}
    for storage in {view.storage for view in outputs if view.storage.memory.host is None}:
        layouts = [view.layout for view in views if view.storage is storage]
        spans = sorted((layout.offset, layout.end) for layout in layouts if layout.nbytes)
        if any(later[0] < earlier[1] for earlier, later in itertools.pairwise(spans)):
            start, end = spans[0][0], max(end for _, end in spans)
            mirrors[storage] = (start, runtime.host.empty(Layout((end - start,), np.dtype("u1"))))
    return mirrors


class _Call(ThreadStep):
    """Downloads the operands, makes the call and uploads the outputs.

    The call may wait for somebody who needs the room of its tensors. So it can let go of those
    until it returns, and then writes its outputs in a second turn, to wherever they are by then.
    """

    def __init__(self, task: HostTask, call: AnyCall) -> None:
        super().__init__(call.runtime.host_tasks)
        self.arrays: list[NDArray] = []
        self.downloads: list[Move] = []
        self.outputs: list[Move] = []
        self._task = task
        self._call = call
        self._moves = call.runtime.transfers.moves
        self._tensors = threading.Lock()  # It is free during the call, until the loop takes it.
        self._tensors.acquire()

    def let_go(self, command: Command) -> None:
        if command.state == HELD:  # It begins again once there is a thread for it.
            command.step = None
            self._call.runtime.allocator.loans.step_back(command)
        else:
            self.has_let_go |= self._tensors.acquire(False)

    def run(self) -> None:
        try:
            for move in self.downloads:
                self._moves.run(move)
            self._tensors.release()
            self._call.make(self.arrays)
            if self._tensors.acquire(False):
                for move in self.outputs:
                    if move.storage.memory.host is None:  # Others were written in place.
                        self._moves.run(move)
        finally:
            while self.arrays:
                self.arrays.pop().flags.writeable = False

    def sequel(self) -> Step | None:
        if not (self.has_let_go and self.outputs):
            return None
        self._task.works_on_host = True
        return Job(self._call.runtime.transfer_threads, self._write_back)

    def _write_back(self) -> None:
        for move in self.outputs:
            self._moves.run(move)
