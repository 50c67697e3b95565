"""A script's driver calls for real memory and one queue, ready to be made again and again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, repeat
from typing import TypeAlias

from ..._backend import host
from ..._backend.calls import Call, CopyCall, FillCall, KernelCall, TransferCall
from ..._backend.protocol import (
    Argument,
    Driver,
    DriverKernel,
    Enqueue,
    HostBytes,
    Memory,
    Window,
)
from ..._core.layout import Box
from ..._core.types import NDArray
from ..._engine.lanes import Lane
from .script import FillStage, HostStage, Order, Script

Numbers: TypeAlias = Sequence[Sequence[bytes]]  # for each item
# These are the host bytes that a transfer uses in the place of the area, by item.
Detours: TypeAlias = Mapping[HostStage, Mapping[int, NDArray]]

_METHODS = {
    KernelCall: "launch",
    CopyCall: "copy",
    FillCall: "fill",
    TransferCall: "start_transfer",
}


class SpareKernels:
    """The copies of kernels that one recording has made. Each keeps one launch's arguments."""

    def __init__(self) -> None:
        self.made: list[DriverKernel] = []
        self._free: dict[DriverKernel, list[DriverKernel]] = {}

    def has(self, originals: Sequence[DriverKernel]) -> bool:
        return all(len(self._free.get(k, ())) >= originals.count(k) for k in set(originals))

    def take(self, driver: Driver, original: DriverKernel) -> DriverKernel:
        """With the gate held, and on a worker unless `has` has said that there is one."""
        if free := self._free.get(original):
            return free.pop()
        self.made.append(made := driver.copy_kernel(original))
        return made

    def give(self, original: DriverKernel, spare: DriverKernel) -> None:
        self._free.setdefault(original, []).append(spare)


class Plan:
    """Up to ``capacity`` items of a script, which go through it stage by stage.

    Its first use makes the calls as any command does. From the second on they are bound: each
    launch has a kernel of its own, which keeps its arguments.
    """

    def __init__(
        self,
        script: Script,
        lane: Lane | None,
        area: NDArray,
        places: dict[Memory, tuple[Memory, int]],
        capacity: int,
        spares: SpareKernels,
    ) -> None:
        self._script = script
        self._lane = lane
        self._area = area
        self._places = places  # the real memory and offset, of the first item for a temporary
        self._capacity = capacity
        self._spares = spares
        self._kernels: dict[tuple[int, int], tuple[DriverKernel, DriverKernel]] = {}
        self._originals = [
            call.kernel
            for stage in script.stages
            for call in stage.calls
            if isinstance(call, KernelCall)
        ]
        self._cold = [kernel for kernel in self._originals if kernel.cold]
        self._parts: list[list[Enqueue]] = []  # for each stage
        self._shortened: dict[int, list[list[Enqueue]]] = {}  # the same, for fewer items
        # Each has a launch's values, a parameter, and the item and hole that it takes.
        self._holes: list[tuple[list[Argument], int, int, int]] = []
        self._fills = [n for n, stage in enumerate(script.stages) if isinstance(stage, FillStage)]
        self._numbers: Numbers = ()
        self._boxes: dict[HostStage, list[list[tuple[Memory, Box]]]] = {}  # for each item
        self._was_used = False
        self._is_bound = False

    def is_slow(self, times: int) -> bool:
        """Whether a worker must call `enqueues` and make the calls."""
        if self._cold and self._lane is not None:
            device = self._lane.kind.device
            self._cold = [kernel for kernel in self._cold if device in kernel.cold]
        if (self._is_bound and self._parts) or not self._will_bind(times):
            return bool(self._cold)
        return bool(self._cold) or not self._spares.has(self._originals * self._capacity)

    def _will_bind(self, times: int) -> bool:
        is_repeated = self._was_used or times > 1 or self._script.has_repeats
        return is_repeated and self._lane is not None

    def enqueues(self, numbers: Numbers, detours: Detours, times: int) -> Iterable[Enqueue]:
        """With the gate held, return the calls for ``times`` rounds."""
        count = len(numbers)
        if not self._parts or (not self._is_bound and self._will_bind(times)):
            self._parts, self._holes, self._is_bound = [], [], self._will_bind(times)
            self._shortened.clear()
            self._parts = [self._part(index, numbers) for index in range(len(self._script.stages))]
        elif numbers != self._numbers and (self._holes or self._fills):
            self._renew(numbers)
        self._numbers, self._was_used = numbers, True
        parts = self._parts if count == self._capacity else self._parts_for(count)
        if detours:
            parts = parts.copy()
            for stage, apart in detours.items():
                parts[stage.index] = [*map(self._ready, self._transfers(stage, apart, count))]
        if self._script.has_repeats:
            return _walk([(self._script.order, times)], parts)
        calls = chain.from_iterable(parts)
        return calls if times == 1 else chain.from_iterable(repeat(list(calls), times))

    def _parts_for(self, count: int) -> list[list[Enqueue]]:
        if count not in self._shortened:
            self._shortened[count] = [
                [*map(self._ready, self._transfers(stage, {}, count))]
                if isinstance(stage, HostStage)
                else part[: stage.weight * count]
                for stage, part in zip(self._script.stages, self._parts, strict=True)
            ]
        return self._shortened[count]

    def _renew(self, numbers: Numbers) -> None:
        """Change the numbers of the calls. If that fails, the next use tries again."""
        self._numbers = ()
        for values, parameter, item, hole in self._holes:
            if item < len(numbers):
                values[parameter] = numbers[item][hole]
        for index in self._fills:
            self._parts[index] = self._part(index, numbers)
            self._shortened.clear()

    def forget(self) -> None:
        for original, spare in self._kernels.values():
            self._spares.give(original, spare)

    def _part(self, index: int, numbers: Numbers) -> list[Enqueue]:
        stage = self._script.stages[index]
        if isinstance(stage, HostStage):
            return [*map(self._ready, self._transfers(stage, {}, self._capacity))]
        part = []
        for item in range(self._capacity):
            calls, own = stage.calls, numbers[item % len(numbers)]
            if isinstance(stage, FillStage):
                calls = stage.calls_for(own[stage.hole])
            for call in calls:
                if isinstance(call, KernelCall):
                    part.append(self._ready(self._launch(call, index, item, own)))
                else:
                    part.append(self._ready(self._moved(call, item)))
        return part

    def _launch(self, call: KernelCall, index: int, item: int, numbers: Sequence[bytes]) -> Call:
        kernel, values = call.kernel, [self._moved_argument(value, item) for value in call.values]
        if self._is_bound and self._lane is not None:
            if (index, item) not in self._kernels:
                self._kernels[index, item] = (kernel, self._spares.take(self._lane.driver, kernel))
            kernel = self._kernels[index, item][1]
        for parameter, hole in self._script.stages[index].holes.items():
            values[parameter] = numbers[hole]
            self._holes.append((values, parameter, item, hole))
        return KernelCall(kernel, values, call.grid)

    def _ready(self, call: Call) -> Enqueue:
        if (lane := self._lane) is None:
            return lambda events: host.perform(call)
        return partial(getattr(lane.driver, _METHODS[type(call)]), *call, lane.queue)

    def _transfers(
        self, stage: HostStage, apart: Mapping[int, NDArray], count: int
    ) -> Iterator[Call]:
        start, nbytes = stage.start * self._capacity, stage.layout.nbytes
        if stage.is_whole and not apart:
            nbytes += stage.stride * (count - 1)
            memory = self._places[stage.memory][0]
            yield TransferCall(
                memory, Box(0, nbytes), HostBytes(self._area[start:][:nbytes]), stage.up
            )
            return
        if stage not in self._boxes:
            self._boxes[stage] = [
                [self._moved_box(stage.memory, box, item) for box in stage.boxes]
                for item in range(self._capacity)
            ]
        for item, boxes in enumerate(self._boxes[stage][:count]):
            if (rest := apart.get(item)) is None:
                rest = self._area[start + item * stage.stride :][:nbytes]
            for memory, box in boxes[:-1]:
                yield TransferCall(memory, box, HostBytes(rest[: box.nbytes]), stage.up)
                rest = rest[box.nbytes :]
            if boxes:
                yield TransferCall(*boxes[-1], HostBytes(rest), stage.up)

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


def _walk(order: Order, parts: Sequence[Sequence[Enqueue]]) -> Iterator[Enqueue]:
    for entry in order:
        if isinstance(entry, int):
            yield from parts[entry]
        else:
            for _ in range(entry[1]):
                yield from _walk(entry[0], parts)
