"""A script's driver calls with real memory in their slots, ready to be made again and again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

from .._backend import host
from .._backend.calls import Call, CopyCall, FillCall, KernelCall, TransferCall
from .._backend.protocol import Argument, Driver, HostBytes, Memory, NewEvents, Window
from .._core.layout import Box
from .script import FillStage, HostStage, Script

Numbers: TypeAlias = Sequence[Sequence[bytes]]  # Each item has its own.
# This is a driver call with all its arguments but the queue and the list for its event.
Enqueue: TypeAlias = Callable[[Any, NewEvents], None]

_METHODS = {
    KernelCall: "launch",
    CopyCall: "copy",
    FillCall: "fill",
}


class Plan:
    """The calls for ``count`` items, which go through the script together, stage by stage.

    ``places`` has the real memory and the offset for each of the script's own. The temporaries of
    several items lie one behind the other, so one transfer can serve them all.
    """

    def __init__(
        self,
        script: Script,
        driver: Driver | None,
        places: dict[Memory, tuple[Memory, int]],
        count: int,
    ) -> None:
        self._script = script
        self._driver = driver
        self._places = places
        self._count = count
        self._numbers: Numbers = ()
        # Each has a launch's values, a parameter, and the item and the hole that it takes.
        self._holes: list[tuple[list[Argument], int, int, int]] = []
        self._transfer = _transfer_on_host if driver is None else driver.start_transfer
        hosts = itertools.count()
        self._boxes = [[*self._boxes_of(stage, hosts)] for stage in script.transfers]
        self._parts = [
            [self._ready(call) for item in range(count) for call in self._calls(index, item)]
            for index in range(len(script.stages))
        ]

    def enqueues(
        self, numbers: Numbers, hosts: Sequence[HostBytes], times: int
    ) -> Iterable[Enqueue]:
        """With the gate held, return the calls for ``times`` rounds.

        ``hosts`` has the host's bytes for each transfer. A later call with other ones, or with
        other numbers, changes the calls that an earlier one has returned.
        """
        script, parts = self._script, self._parts
        if numbers != self._numbers:
            self._put_in(numbers)
        for stage, boxes in zip(script.transfers, self._boxes):  # noqa: B905
            parts[stage.index] = part = []
            for memory, box, number, start in boxes:
                ours = HostBytes(hosts[number].array[start:]) if start else hosts[number]
                part.append(partial(self._transfer, memory, box, ours, stage.up))
        return script.in_order(parts, times)

    def forget_hosts(self) -> None:
        """Let go of the arrays of the last call."""
        for stage in self._script.transfers:
            self._parts[stage.index] = []

    def _put_in(self, numbers: Numbers) -> None:
        self._numbers = ()
        for values, parameter, item, hole in self._holes:
            values[parameter] = numbers[item][hole]
        for index, stage in self._script.fills:
            self._parts[index] = [
                self._ready(self._moved(call, item))
                for item, own in enumerate(numbers)
                for call in stage.calls_for(own[stage.hole])
            ]
        self._numbers = numbers

    def _calls(self, index: int, item: int) -> Iterator[Call]:
        stage = self._script.stages[index]
        for call in () if isinstance(stage, FillStage) else stage.calls:
            if isinstance(call, KernelCall):
                values = [self._moved_argument(value, item) for value in call.values]
                self._holes += [(values, at, item, hole) for at, hole in stage.holes.items()]
                yield KernelCall(call.kernel, values, call.grid)
            else:
                yield self._moved(call, item)

    def _ready(self, call: Call) -> Enqueue:
        if self._driver is None:
            return lambda queue, events: host.perform(call)
        return partial(getattr(self._driver, _METHODS[type(call)]), *call)

    def _boxes_of(
        self, stage: HostStage, hosts: Iterator[int]
    ) -> Iterator[tuple[Memory, Box, int, int]]:
        """Yield the memory and the box of each call, its host's number, and its start there."""
        if self._count > 1 and stage.is_stacked:
            nbytes = self._script.span(stage.layout.nbytes, self._count)
            yield self._places[stage.memory][0], Box(0, nbytes), next(hosts), 0
            return
        for item in range(self._count):
            number, start = next(hosts), 0
            for box in stage.boxes:
                yield *self._moved_box(stage.memory, box, item), number, start
                start += box.nbytes

    def _place_of(self, memory: Memory, item: int) -> tuple[Memory, int]:
        real, offset = self._places.get(memory, (memory, 0))
        if item and memory in self._script.temporaries:
            offset = item * self._script.stride(self._script.nbytes[memory])
        return real, offset

    def _moved_box(self, memory: Memory, box: Box, item: int) -> tuple[Memory, Box]:
        real, offset = self._place_of(memory, item)
        return real, Box(box.offset + offset, box.width, box.repeats)

    def _moved_argument(self, value: Argument, item: int) -> Argument:
        if isinstance(value, Window):
            real, offset = self._place_of(value.memory, item)
            return Window(real, value.offset + offset, value.nbytes)
        if isinstance(value, Memory):
            real, offset = self._place_of(value, item)
            return Window(real, offset, self._script.nbytes[value]) if offset else real
        return value

    def _moved(self, call: Call, item: int) -> Call:
        """Return a fill or a copy on an item's real memory."""
        if isinstance(call, FillCall):
            return FillCall(*self._moved_box(call.memory, call.box, item), call.pattern)
        assert isinstance(call, CopyCall)
        target = self._moved_box(call.dst, call.to, item)
        return CopyCall(*target, *self._moved_box(call.src, call.at, item))


def _transfer_on_host(
    memory: Memory, box: Box, ours: HostBytes, up: bool, queue: Any, events: NewEvents
) -> None:
    host.perform(TransferCall(memory, box, ours, up))
