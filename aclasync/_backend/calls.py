"""Driver calls as data, for work that takes several of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from .._core.command import Completion
from .._core.errors import AclError
from .._core.layout import Box
from .._core.signature import Grid
from .protocol import Argument, Driver, DriverKernel, Handle, HostBytes, Memory, NewEvents


class KernelCall(NamedTuple):
    kernel: DriverKernel
    values: Sequence[Argument]
    grid: Grid

    def enqueue(self, driver: Driver, queue: Handle, events: NewEvents) -> None:
        driver.launch(*self, queue, events)


class CopyCall(NamedTuple):
    dst: Memory
    to: Box
    src: Memory
    at: Box

    def enqueue(self, driver: Driver, queue: Handle, events: NewEvents) -> None:
        driver.copy(*self, queue, events)


class FillCall(NamedTuple):
    memory: Memory
    box: Box
    pattern: bytes

    def enqueue(self, driver: Driver, queue: Handle, events: NewEvents) -> None:
        driver.fill(*self, queue, events)


class TransferCall(NamedTuple):
    memory: Memory
    box: Box
    host: HostBytes
    up: bool

    def enqueue(self, driver: Driver, queue: Handle, events: NewEvents) -> None:
        driver.start_transfer(*self, queue, events)


class MarkCall(NamedTuple):
    """Follows a library's ``events`` and all that ``queues`` have. It always has an event."""

    events: Sequence[object]
    queues: Sequence[Handle]
    may_block: bool  # If it fails, it then waits for that work, before which nothing may end.

    def enqueue(self, driver: Driver, queue: Handle, events: NewEvents) -> None:
        assert events is not None
        marks: list[Completion] = []
        try:
            for other in self.queues:
                if other is not queue:
                    marks.append(driver.mark(other))
                    driver.flush(other)
            if marks or self.events:
                driver.follow(queue, marks, self.events)
            events.append(driver.mark(queue))
        except AclError:
            for other in self.queues if self.may_block else ():
                driver.finish(other)
            raise
        finally:
            driver.release_events(marks)


Call: TypeAlias = KernelCall | CopyCall | FillCall | TransferCall | MarkCall
