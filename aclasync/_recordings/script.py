"""A recording's operations as driver calls, on memory that is still to be found.

Each tensor has a `Memory` here that only stands for its real one. So one script serves all calls
whose tensors are alike in alignment and in what they share.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from .._backend.calls import Call, KernelCall
from .._backend.protocol import DriverKernel, Memory
from .._commands.copy import device_copy, fill_pattern, filled_with
from .._commands.launch import Launch, make_launch
from .._core.command import READ, READS, REPLACE, REPLACES, WRITES, Use
from .._core.errors import InvalidArgumentError
from .._core.layout import Layout
from .._core.lifetime import ScopeState
from .._core.sharing import share_blocks
from .._core.signature import Parameter
from .._engine.lanes import Kind
from .._memory.pinned import RECYCLED_FROM
from .._memory.steps import Calls, fill_calls, fitting_pattern
from .._memory.storage import Storage
from .._resources.image import Image, Sampler, with_lifetime
from .._resources.queue_state import QueueState
from .._resources.tensor import Tensor
from .._resources.view import View
from .._runtime.runtime import Runtime
from .operations import (
    Copying,
    Filling,
    Launching,
    Number,
    Operation,
    Part,
    Reading,
    Recorded,
    Repeating,
    Temporary,
    Writing,
    places_in,
)
from .stand_ins import Getter, Values

T = TypeVar("T")

# Views of any real tensor lie within a storage of this size.
_ANY_SIZE = Layout((1 << 62,), np.dtype(np.uint8))
_REMEMBERED_WRITES = 16


class Form(NamedTuple):
    """What a script depends on of a tensor from outside."""

    root: int  # This is the place in the table of the first tensor with the same storage.
    offset: int  # It is 0 if the script can be moved to wherever the tensor starts.
    readonly: bool
    skew: int


class Stage:
    """The driver calls of one operation. A *hole* is a position among a call's packed numbers."""

    def __init__(self, calls: Sequence[Call], holes: dict[int, int] | None = None) -> None:
        self.calls = calls
        self.holes = holes or {}  # for each parameter of its kernel that takes such a number
        self.weight = len(calls)
        self.kernel: DriverKernel | None = None  # Its call may have a copy of this.


class FillStage(Stage):
    """A fill whose pattern is one of each call's numbers."""

    def __init__(self, calls_for: Callable[[bytes], Sequence[Call]], example: bytes, hole: int):
        super().__init__(calls_for(example))
        self.calls_for = calls_for
        self.hole = hole


class HostStage(Stage):
    """A transfer between ``layout`` in ``memory`` and dense host bytes."""

    def __init__(self, view: View, array: Getter | None, *, up: bool, checked: bool) -> None:
        super().__init__(())
        self.memory, self.layout = view.storage.memory, view.layout
        self.dense = Layout(view.layout.shape, view.layout.dtype)  # The host has it so.
        self.boxes = list(view.layout.boxes(self.memory.row)) if view.layout.nbytes else []
        self.weight = len(self.boxes)
        self.array = array  # It is None for a read that makes a new one.
        self.up = up
        self.checked = checked
        self.index = 0  # among the stages
        self.position = 0  # A read's array goes here among the values.
        self.is_stacked = False  # It moves all of a small temporary, so items can share one call.


# The stages in the order in which they run: their indices, and groups with their repetitions.
Order: TypeAlias = "list[int | tuple[Order, int]]"


class Script:
    """``tensors`` has a real view of each tensor that is no scratch, and its form."""

    def __init__(
        self,
        runtime: Runtime,
        device: int,
        recorded: Recorded,
        tensors: dict[int, tuple[View, Form]],
        kernels: Mapping[int, DriverKernel],
    ) -> None:
        self.stages: list[Stage] = []
        self.transfers: list[HostStage] = []
        self.fills: list[tuple[int, FillStage]] = []  # Each comes with its index.
        self.cold: list[DriverKernel] = []  # These may still need a thread for a launch.
        self.plans: dict[object, Any] = {}
        self.timings: dict[object, Any] = {}
        self.has_repeats = False
        self.nbytes: dict[Memory, int] = {}
        self.outside: dict[Memory, int] = {}  # the place of each in the table of tensors
        self._runtime = runtime
        self.device = device
        self._examples = recorded.numbers
        self._kernels = kernels
        self._scope = ScopeState("a script", runtime.root, runtime.root.account, device)
        self._queue = QueueState(runtime, self._scope, Kind(device), None)
        self._packers: list[Callable[[Values], bytes]] = []
        self._holes: dict[object, int] = {}
        self._lives: dict[Memory, tuple[int, int]] = {}  # the first and the last stage of each
        self._uses: dict[Memory, dict[tuple[int, int], int]] = {}
        self._replaced: dict[Memory, list[tuple[int, int]]] = {}
        self._stages_of: dict[Memory, set[int]] = {}
        self._tensors = self._make_tensors(recorded, tensors)
        self.order = self._add_all(recorded.operations)
        reads = [stage for stage in self.transfers if stage.array is None]
        self.stacked_reads = [stage.position for stage in reads if stage.is_stacked]
        self.upload_bytes = sum([stage.layout.nbytes for stage in self.transfers if stage.up])
        self.stacked_weight = sum([stage.is_stacked for stage in self.transfers])
        self.moved_bytes = sum([stage.layout.nbytes for stage in self.transfers])
        self.runs = _count_runs(self.order, 1, [0] * len(self.stages))  # of each stage, in a round
        # It takes this many driver calls for one item.
        self.weight = sum([n * s.weight for n, s in zip(self.runs, self.stages, strict=True)])
        lives = [(self.nbytes[memory], *life) for memory, life in self._lives.items()]
        self.block_sizes, blocks = share_blocks(lives)
        self.temporaries = dict(zip(self._lives, blocks, strict=True))  # the block of each
        self.uses = [
            (self.outside[memory], lo, hi, mode)
            for memory, ranges in self._uses.items()
            for (lo, hi), mode in ranges.items()
        ]
        written = [
            memory
            for memory, ranges in self._uses.items()
            if any(mode & WRITES for mode in ranges.values())
        ]
        self.writes_outside = bool(written)
        # Several items can then go through it together, stage by stage, with the same result.
        self.takes_groups = (
            not (self.has_repeats or recorded.outs)
            and all(len(self._stages_of[memory]) == 1 for memory in written)
            and not any(stage.checked for stage in self.transfers)
        )

    def in_order(self, parts: Sequence[Sequence[T]], times: int) -> Iterable[T]:
        """Return what ``parts`` has for each stage, as the stages run in so many rounds."""
        if self.has_repeats:
            return _walk([(self.order, times)], parts)
        once = list(chain.from_iterable(parts))
        return once if times == 1 else chain.from_iterable(repeat(once, times))

    def is_cold(self, device: int) -> bool:
        """Whether a thread must make its calls."""
        self.cold = [kernel for kernel in self.cold if device in kernel.cold]
        return bool(self.cold)

    def pack(self, values: Values) -> list[bytes]:
        """Check and convert the numbers of one call."""
        return [pack(values) for pack in self._packers]

    def stride(self, nbytes: int) -> int:
        """Return how far apart the bytes of consecutive items are."""
        return nbytes + -nbytes % max(self._runtime.alignment, 64)

    def span(self, nbytes: int, count: int) -> int:
        """Return how far the bytes of so many items reach."""
        return self.stride(nbytes) * (count - 1) + nbytes

    def sizes_for(self, count: int) -> list[int]:
        """Return the sizes of the blocks for the temporaries of so many items."""
        return [self.span(nbytes, count) for nbytes in self.block_sizes]

    def _make_tensors(
        self, recorded: Recorded, outside: dict[int, tuple[View, Form]]
    ) -> dict[int, View]:
        storages: dict[int, Storage] = {}
        views = {}
        for place in sorted({*outside, *places_in(recorded.operations)}):
            origin = recorded.tensors[place]
            if isinstance(origin, Temporary) and place not in outside:
                storage, layout, readonly = self._new_storage(origin.layout), origin.layout, False
            else:
                view, form = outside[place]
                if form.root not in storages:
                    storages[form.root] = storage = self._new_storage(view.layout)
                    storage.name_after(view.life)
                    storage.skew = form.skew
                    if view.storage.memory.row is not None:
                        storage.memory = view.storage.memory.stand_in()
                    self.outside[storage.memory] = form.root
                storage, readonly = storages[form.root], form.readonly
                layout = Layout(view.layout.shape, view.layout.dtype, form.offset)
            views[place] = View(self._runtime, (storage,), storage, layout, readonly)
        return views

    def _new_storage(self, layout: Layout) -> Storage:
        storage = Storage(self._runtime.allocator, self._scope, "tensor", None, None, _ANY_SIZE)
        storage.memory = self._new_memory(layout.nbytes)
        return storage

    def _new_memory(self, nbytes: int) -> Memory:
        self.nbytes[memory := Memory()] = nbytes
        return memory

    def _add_all(self, operations: Sequence[Operation]) -> Order:
        order: Order = []
        for operation in operations:
            if isinstance(operation, Repeating):
                order.append(self._add_repeating(operation))
            else:
                order.append(len(self.stages))
                self.stages.append(self._stage_for(operation))
        return order

    def _add_repeating(self, operation: Repeating) -> tuple[Order, int]:
        self.has_repeats, first = True, len(self.stages)
        order = self._add_all(operation.operations)
        for memory, (start, end) in self._lives.items():
            if end >= first:  # A later round may need what an earlier one has left.
                self._lives[memory] = min(start, first), len(self.stages) - 1
        return order, operation.times

    def _stage_for(self, operation: Launching | Copying | Filling | Reading | Writing) -> Stage:
        match operation:
            case Launching():
                return self._launch(operation)
            case Copying(target, source):
                at, to = self._use(source, READ), self._use(target, REPLACE)
                if not to.layout.nbytes:
                    return Stage(())
                return Stage(self._calls_of(device_copy(self._queue, to, at, ())))
            case Filling(target, value):
                return self._fill(self._use(target, REPLACE), value)
            case Reading(source, position, out, checked):
                stage = self._transfer(self._use(source, READ), out, up=False, checked=checked)
                stage.position = position
                return stage
            case Writing(target, array, checked):
                return self._transfer(self._use(target, REPLACE), array, up=True, checked=checked)

    def _launch(self, operation: Launching) -> Stage:
        kernel, args, holes = operation.kernel, [], {}
        for index, arg in enumerate(operation.args):
            if isinstance(arg, Part):
                arg = (Tensor if arg.image is None else Image)(arg.among(self._tensors))
            elif isinstance(arg, Sampler):  # It may be closed but for the recording.
                arg = with_lifetime(self._runtime, arg, self._new_storage(_ANY_SIZE))
            elif isinstance(arg, Number):
                if arg.inputs:
                    parameter = kernel.parameters[index]
                    pack = partial(_pack_argument, kernel.label, index, parameter, arg.get)
                    holes[index] = self._hole(pack, (arg.inputs, parameter.pack), arg)
                arg = arg.get(self._examples)
            args.append(arg)
        grid = kernel.grid(*operation.grid[:3], self.device)
        action = make_launch(kernel, args, grid, self._queue)
        for use in action.uses:
            self._note(use)
        step = action.begin()
        if isinstance(step, Launch):
            calls: Sequence[Call] = [KernelCall(kernel.handle, step.values, grid)]
        else:
            calls = self._calls_of(step) if isinstance(step, Calls) else ()
        own = self._kernels.get(id(operation), kernel.handle)
        if calls and kernel.handle not in self.cold:
            self.cold.append(kernel.handle)
        calls = [call._replace(kernel=own) if type(call) is KernelCall else call for call in calls]
        (stage := Stage(calls, holes)).kernel = kernel.handle
        return stage

    def _hole(self, pack: Callable[[Values], bytes], key: object, number: Number) -> int:
        """Return the position of a packed number. Launches that take the same one share it."""
        if len(number.inputs) > 1 or isinstance(number.get(self._examples), (tuple, list)):
            key = object()
        if key not in self._holes:
            self._holes[key] = len(self._packers)
            self._packers.append(pack)
        return self._holes[key]

    def _calls_of(self, step: Calls) -> Sequence[Call]:
        scratch = [self._new_memory(nbytes) for nbytes in step.sizes]
        for memory in scratch:
            self._lives[memory] = (len(self.stages), len(self.stages))
        return list(step.calls_through(scratch))

    def _fill(self, view: View, value: Number) -> Stage:
        def pattern_in(values: Values) -> bytes:
            return fill_pattern(view, value.get(values))

        layout, memory, pattern = view.layout, view.storage.memory, pattern_in(self._examples)
        # The driver must be able to fill with any value that a call may give.
        worst = bytes(n % 2 for n in range(len(pattern))) if value.inputs else pattern
        fitting = fitting_pattern(worst, layout.offset)
        if layout.nbytes and not (fitting and layout.dense and memory.row is None):
            return self._transfer(
                view, lambda values: filled_with(layout, pattern_in(values)), up=True, checked=False
            )
        calls_for = partial(fill_calls, memory, layout.offset, layout.end)
        if not value.inputs:
            return Stage(calls_for(fitting or pattern))
        stage = FillStage(calls_for, pattern, self._hole(pattern_in, object(), value))
        self.fills.append((len(self.stages), stage))
        return stage

    def _transfer(self, view: View, array: Getter | None, *, up: bool, checked: bool) -> HostStage:
        stage, memory = HostStage(view, array, up=up, checked=checked), view.storage.memory
        is_whole = memory in self._lives and view.layout.nbytes == self.nbytes[memory]
        stage.is_stacked = is_whole and 0 < view.layout.nbytes < RECYCLED_FROM
        stage.index = len(self.stages)
        self.transfers.append(stage)
        return stage

    def _use(self, part: Part, mode: int) -> View:
        view = part.among(self._tensors)
        self._note(view.use(self._runtime, mode))
        return view

    def _note(self, use: Use) -> None:
        """Note that the next stage uses some bytes."""
        storage, lo, hi, mode = use
        assert isinstance(storage, Storage)
        memory, now = storage.memory, len(self.stages)
        if memory not in self.outside:
            if lo < hi:
                self._lives[memory] = (self._lives.get(memory, (now,))[0], now)
            return
        self._stages_of.setdefault(memory, set()).add(now)
        # What the script has replaced does not depend on what the tensor held before.
        replaced = self._replaced.setdefault(memory, [])
        if any(start <= lo and hi <= end for start, end in replaced[-_REMEMBERED_WRITES:]):
            return
        ranges = self._uses.setdefault(memory, {})
        merged = ranges.get((lo, hi), 0) | mode
        ranges[lo, hi] = merged & ~REPLACES if merged & READS else merged
        if mode == REPLACE:
            replaced.append((lo, hi))


def _count_runs(order: Order, times: int, runs: list[int]) -> list[int]:
    for entry in order:
        if isinstance(entry, int):
            runs[entry] = times
        else:
            _count_runs(entry[0], times * entry[1], runs)
    return runs


def _walk(order: Order, parts: Sequence[Sequence[T]]) -> Iterator[T]:
    for entry in order:
        if isinstance(entry, int):
            yield from parts[entry]
        else:
            for _ in range(entry[1]):
                yield from _walk(entry[0], parts)


def _pack_argument(
    label: str, index: int, parameter: Parameter, get: Getter, values: Values
) -> bytes:
    try:
        return parameter.pack(get(values))
    except ValueError as error:
        raise InvalidArgumentError(
            f"argument {index} of {label}, `{parameter.text}`: {error}"
        ) from None
