"""The driver's objects with which one context runs kernels on copies, and whose turn it is."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._backend.calls import Call, KernelCall
from .._backend.protocol import DriverKernel, Handle, HostBytes, Memory, host_bytes
from .._backend.source import gather
from .._core.command import Command, Completion
from .._core.layout import Box
from .._core.types import NDArray
from .._core.urgency import Turns
from .._engine.steps import ThreadLimit
from .._runtime.runtime import Runtime


class Tools(NamedTuple):
    """The kernels of ``guards.cl``."""

    stage: DriverKernel
    scan: DriverKernel
    deliver: DriverKernel


class Workshop:
    """One trial has it at a time, and so only one has memory for copies."""

    def __init__(self, runtime: Runtime) -> None:
        self.thread = ThreadLimit("checked launches", 1)
        self.driver = runtime.need_driver("a kernel")
        self.flag = HostBytes(host_bytes(mmap.PAGESIZE, whole_pages=True))
        # A GPU's work-items share a tile, and a CPU is fastest with one plain loop.
        self.group_sizes = [64 if device.is_gpu else 1 for device in runtime.devices]
        self._dispatcher = runtime.dispatcher
        self._holder: Command | None = None
        self._waiting = Turns()
        self._queues: dict[tuple[int, bool], Handle] = {}
        self._tools: Tools | None = None

    # On the loop

    def enter(self, command: Command) -> bool:
        """Say whether it is the command's. If not, that is retried in its turn."""
        if self._holder is None:
            self._holder = command
        elif self._holder is not command:
            self._waiting.add(command)
        return self._holder is command

    def leave(self, command: Command) -> None:
        if self._holder is command:
            self._holder = None
        self._call_next()

    def _call_next(self) -> None:
        """One is retried at a time. It may not come, since its tensors may have left meanwhile."""
        if self._holder is None and self._waiting:
            self._dispatcher.retry(self._waiting.pop())
            self._dispatcher.later(self._call_next)

    def move_up(self, command: Command) -> None:
        if command in self._waiting:
            self._waiting.add(command)

    def is_warm(self, device: int) -> bool:
        """Whether its kernels can be launched with no risk of blocking."""
        return self._tools is not None and not any([device in tool.cold for tool in self._tools])  # noqa: C419

    # On its thread

    def prepare(self) -> Tools:
        """Make what every trial needs, unless that is done."""
        if self._tools is None:
            text = Path(__file__).with_name("guards.cl").read_text()
            compiled = self.driver.compile(gather(text, (), None, ()))
            with self._dispatcher.inbox.exclusive():
                if not self.driver.shared:
                    self.driver.pin(self.flag.array)
                pairs = zip(compiled.kernels, self.driver.load(compiled).kernels, strict=True)
                self._tools = Tools(**{info.name: kernel for info, kernel in pairs})
        return self._tools

    def queue(self, device: int, *, profiling: bool) -> Handle:
        if (device, profiling) not in self._queues:
            self._queues[device, profiling] = self.driver.create_queue(device, False, profiling)
        return self._queues[device, profiling]

    def run(self, calls: Iterable[Call], queue: Handle, *, timed: bool) -> list[float]:
        """Make the calls and wait for them. If ``timed``, return the seconds of users' kernels."""
        driver, events, kernels = self.driver, list[Completion](), list[Completion]()
        tools = self.prepare()
        try:
            with self._dispatcher.inbox.gate:
                for call in calls:
                    is_users = isinstance(call, KernelCall) and call.kernel not in tools
                    has_event = is_users or not driver.markers_tell_failures
                    call.enqueue(driver, queue, events if has_event else None)
                    kernels += events[-1:] if is_users else ()
        finally:
            self._dispatcher.note_open_gate()
            try:
                driver.finish(queue)  # Whatever has failed, nothing may go on using the copies.
                if events:
                    driver.acknowledge(events)
                times = [event.times() for event in kernels] if timed else []
            finally:
                self._dispatcher.release_later(events)
        return [(finished - began) * 1e-9 for _, began, finished in times]

    def download(self, memory: Memory, box: Box, queue: Handle) -> NDArray:
        array = np.empty(box.nbytes, np.uint8)
        if array.size:
            self.driver.transfer(memory, box, array, False, queue)
        return array

    def upload(self, memory: Memory, lo: int, array: NDArray, queue: Handle) -> None:
        self.driver.transfer(memory, Box(lo, array.nbytes), array, True, queue)


def workshop_of(runtime: Runtime) -> Workshop:
    """Return that of the context's present back end."""
    if not isinstance(runtime.workshop, Workshop) or runtime.workshop.driver is not runtime.driver:
        runtime.workshop = Workshop(runtime)
    return runtime.workshop
