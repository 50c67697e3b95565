"""Takes the calls of the task that is being recorded, checks them, and notes them down."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from .._commands.copy import make_copy, make_fill
from .._commands.event import AnyEvent, Event, event_of, events_to_follow, has_succeeded
from .._commands.launch import make_launch
from .._core.command import NOTHING, READ, REPLACE, Command
from .._core.covering import is_scattered
from .._core.layout import Layout
from .._core.lifetime import ScopeState
from .._core.signature import VALUE, Grid
from .._core.states import DONE
from .._core.types import NDArray
from .._core.values import cast_may_overflow, check_castable, check_fit
from .._engine.loop import atomic
from .._resources.array import Array, check_out, checked_write, view_of
from .._resources.host_arrays import as_array, is_lazy
from .._resources.interception import cannot_record, interceptor_of, recorded_line
from .._resources.kernel import KernelState
from .._resources.queue_state import QueueState, queue_of
from .._resources.resource import Resource, life_of
from .._resources.tensor import Tensor, make_layout, make_tensor
from .._resources.view import View
from .._runtime.runtime import Runtime
from .arguments import ExpectedArray, ExpectedNumber, ExpectedTensor, Leaf, Parameters
from .contract import check_answers
from .fingerprints import fingerprint
from .operations import (
    Argument,
    Copying,
    Filling,
    Launching,
    Live,
    Number,
    Operation,
    Part,
    Reading,
    Recorded,
    Repeating,
    Upload,
    Writing,
    walk,
)
from .outside import Outside
from .stand_ins import (
    ArrayStandIn,
    Getter,
    Sight,
    Source,
    StandIn,
    Values,
    getter_of,
    outline,
    source_of,
)
from .state import RecordingState
from .tensor_table import TensorTable

_BYTE = np.dtype(np.uint8)


class Recorder(TensorTable):
    """Notes one call of a function, for a recording of the scope ``owner``."""

    def __init__(
        self, runtime: Runtime, owner: ScopeState, parameters: Parameters, examples: Values
    ) -> None:
        super().__init__(runtime, owner)
        self.uploads: list[Upload] = []
        self.inner: dict[Outside, None] = {}  # that of each recording which the function calls
        self._parameters = parameters
        self._examples = examples
        self._count = len(examples)  # of the values so far
        self._stand_ins: dict[int, object] = {}  # by their position among the values
        self._operations: list[Operation] = []
        self._events: list[AnyEvent] = []
        self._reads: dict[int, tuple[Reading, ArrayStandIn]] = {}  # the latest into each value
        self._copies: dict[Reading, list[Copying]] = {}  # These go right before that read.
        self._outs: dict[int, int] = {}
        self._late_uploads: dict[int, int] = {}

    def stand_ins(self, child: ScopeState, repeats: Mapping[int, int]) -> list[object]:
        """Return the arguments for the function, whose scope is ``child``.

        ``repeats`` says which earlier array or tensor each one is, if not itself.
        """
        self._child = child
        for leaf in self._parameters.leaves:
            first = repeats.get(leaf.given, leaf.given)
            is_new = first == leaf.given
            self._stand_ins[leaf.given] = self._stand_in(leaf) if is_new else self._stand_ins[first]
        return self._arguments()

    def _stand_in(self, leaf: Leaf) -> object:
        source, name = Source(leaf.position), leaf.where
        if isinstance(leaf, ExpectedTensor):
            view = view_of(self._examples[leaf.position])
            view.use(self.runtime, READ)
            layout = Layout(view.layout.shape, view.layout.dtype)
            self._outer[len(self._tensors)] = view
            made = self._new_tensor(self._child, layout, name, Argument(leaf.position))
            return Tensor(made.derive(layout, readonly=view.readonly))
        if isinstance(leaf, ExpectedArray):
            return ArrayStandIn(source, name, leaf.sight, self.refuse, leaf.shape, leaf.dtype)
        return StandIn(source, name, leaf.sight, self.refuse)

    def _arguments(self) -> list[object]:
        def stand_in(leaf: Leaf) -> object:
            return self._stand_ins[leaf.given]

        return [expected.build(stand_in) for expected in self._parameters.expected]

    def _moved_part(self, view: View) -> Part:
        """Return the part that a driver is to read, write or fill."""
        if not view.layout.is_ordered:
            raise self.refuse(
                "reads, writes or fills a region that is reversed or transposed, which takes a "
                "thread: use ops.elementwise with it"
            )
        return self._part(view)

    def _packed_like(self, view: View) -> Part | None:
        """Return a temporary for a region that the host would reach only by many driver calls."""
        layout = view.layout
        if layout.dense or view.storage.memory.row is not None or not is_scattered(layout):
            return None
        packed = Layout(layout.shape, layout.dtype)
        return self._part(self.new_tensor(self._child, packed, None, True))

    def _put(self, view: View, operation_on: Callable[[Part], Filling | Writing]) -> None:
        """Note a fill or a write."""
        target, packed = self._moved_part(view), self._packed_like(view)
        self._operations.append(operation_on(packed or target))
        if packed is not None:
            self._operations.append(Copying(target, packed))

    # Commands

    def launch(
        self, kernel: KernelState, args: Sequence[object], grid: Grid, queue: QueueState
    ) -> None:
        launching = self._launching(kernel, args, grid)
        examples = [
            noted.get(self._examples) if isinstance(noted, Number) else arg
            for noted, arg in zip(launching.args, args, strict=True)
        ]
        make_launch(kernel, examples, grid, queue)
        self._operations.append(launching)

    def _launching(self, kernel: KernelState, args: Sequence[object], grid: Grid) -> Launching:
        self._keep(kernel.life)
        noted: list[object] = []
        for parameter, arg in zip(kernel.parameters, args, strict=True):
            if isinstance(arg, (Array, View)) and parameter.kind != VALUE:
                noted.append(self._part(arg if isinstance(arg, View) else self._usable(arg)))
            elif parameter.kind == VALUE and not isinstance(arg, Resource):
                noted.append(self._number(arg))
            else:
                if isinstance(arg, Resource):
                    self._keep(life_of(arg))
                noted.append(arg)
        return Launching(kernel, noted, grid)

    def _usable(self, array: Array) -> View:
        (view := view_of(array)).use(self.runtime, READ)
        return view

    def _number(self, value: object) -> Number:
        inputs: list[int] = []

        def leaf(member: object) -> Getter:
            if isinstance(member, ArrayStandIn):
                raise self.refuse(f"passes {member!r}, an array, as a number: upload() it")
            if not isinstance(member, StandIn):
                return partial(_constant, copy.deepcopy(member))
            inputs.append(source_of(member, self.refuse).position)
            return itemgetter(inputs[-1])

        return Number(getter_of(value, leaf), tuple(inputs))

    def copy(self, queue: QueueState, dst: object, src: object) -> None:
        make_copy(queue, dst, src)
        target, source = view_of(dst), view_of(src)
        if not (target.storage.memory.is_copyable and source.storage.memory.is_copyable):
            raise self.refuse("copies a layered 1D image, which takes a host task")
        self._operations.append(Copying(self._part(target), self._part(source)))

    def fill(self, tensor: object, value: object) -> None:
        number = self._number(value)
        make_fill(self.runtime, tensor, number.get(self._examples))
        self._put(view_of(tensor), lambda target: Filling(target, number))

    def zero(self, view: View) -> None:
        self.fill(Tensor(view.derive(Layout((view.layout.nbytes,), _BYTE))), 0)

    def event(self, wait_for: object) -> Event:
        """Return the event of a recorded command. Every call follows those of ``wait_for``."""
        events = events_to_follow(self.runtime, wait_for)
        self._events += [event for event in events if not has_succeeded(event)]
        (command := Command(NOTHING)).become(DONE)
        return event_of(command, queue_of(self._child))

    # Transfers

    async def upload(
        self, owner: ScopeState, array: object, dtype: DTypeLike | None, name: str | None
    ) -> View:
        source = await self._as_it_is_now(array)
        layout = make_layout(source.shape, source.dtype if dtype is None else dtype)
        check_castable(source.dtype, layout.dtype)
        view = view_of(await make_tensor(self.runtime, owner, layout, name))
        self._write(view, source, checked=False)
        return view

    async def write(self, view: View, array: object) -> None:
        source = await self._as_it_is_now(array)
        view.use(self.runtime, REPLACE)
        if isinstance(source, ArrayStandIn):
            checked_write(view, outline(source))
            checked = cast_may_overflow(source.dtype, view.layout.dtype)
        else:
            is_literal = isinstance(array, (int, list, tuple))  # Those are checked by value.
            if checked_write(view, array if is_literal else source).checked:
                check_fit(source, view.layout.dtype)
            checked = False
        self._write(view, source, checked=checked)

    async def _as_it_is_now(self, array: object) -> ArrayStandIn | NDArray:
        """Return a stand-in as it is, and a copy of any other array."""
        runtime = self.runtime
        if isinstance(array, ArrayStandIn):
            await runtime.loop.pause()
            return array
        source = array if is_lazy(array) else as_array(array)
        converted, kept = await runtime.waiter.offload_to_the_end(
            runtime.host_tasks, "copy an array", lambda: (now := as_array(source), now.copy())
        )
        self.uploads.append(Upload(array, converted, recorded_line()))
        return kept

    def _write(self, view: View, array: ArrayStandIn | NDArray, *, checked: bool) -> None:
        if not isinstance(array, ArrayStandIn):
            self._put(view, lambda target: Writing(target, partial(_constant, array), checked))
            return
        source = source_of(array, self.refuse)
        if self._outs and source.position < len(self._examples):
            self._late_uploads[source.position] = self._count
        if source.position in self._reads:
            self._write_back(view, array, source)
        else:
            self._put(view, lambda target: Writing(target, _getter(source), checked))

    def _write_back(self, view: View, array: ArrayStandIn, source: Source) -> None:
        """Write what was read before. It comes from a copy that is made beside that read."""
        reading, result = self._reads[source.position]
        layout = Layout(reading.source.layout.shape, reading.source.layout.dtype)
        is_converted = len({layout.dtype, array.dtype, view.layout.dtype}) > 1
        if source.path or source_of(result, self.refuse).path or is_converted:
            raise self.refuse(
                "uploads a view or a conversion of what it has read: use copyto() or a kernel"
            )
        kept = self._part(self.new_tensor(self._child, layout, None, True))
        self._copies.setdefault(reading, []).append(Copying(kept, reading.source))
        self._operations.append(Copying(self._moved_part(view), kept))

    def read(self, view: View, out: object) -> NDArray:
        view.use(self.runtime, READ)
        return self._read(view, out)

    def _read(self, view: View, out: object) -> NDArray:
        position, get, checked = self._count, None, False
        if out is None:
            source, layout, sight = Source(position), view.layout, Sight(np.ndarray)
            name = f"what it has read from {view.life.label}"
            out = ArrayStandIn(source, name, sight, self.refuse, layout.shape, layout.dtype)
        elif isinstance(out, ArrayStandIn):
            source = source_of(out, self.refuse)
            if source.position >= len(self._examples):
                raise self.refuse("reads into the result of another read: leave out= out")
            checked, get = check_out(view, outline(out)), _getter(source)
            self._outs.setdefault(source.position, position)
        else:
            raise self.refuse(
                "reads into an array that is no argument: pass that to the recording, or return "
                "what read() gives"
            )
        self._count += 1
        part, packed = self._moved_part(view), self._packed_like(view)
        if packed is not None:
            self._operations.append(Copying(packed, part))
        self._operations.append(reading := Reading(packed or part, position, get, checked))
        self._reads[source.position] = (reading, out)
        return cast("NDArray", out)

    # Other recordings

    def depend_on(self, inner: Outside) -> None:
        """The function calls a recording, so it depends on all that this one does."""
        self.inner[inner] = None
        self.saw_identity |= inner.compares_identity

    def replay(self, inner: RecordingState, values: Values, times: int) -> object:
        """Record the operations of another recording, and return its result."""
        self._keep(inner)
        for life in inner.needs:
            self._keep(life, is_checked=True)
        recorded, tensors = inner.recorded, []
        self._events += recorded.events
        for origin in recorded.tensors:
            if isinstance(origin, Argument):
                tensors.append(self._usable(values[origin.position]))
            elif isinstance(origin, Live):
                tensors.append(origin.view)
            else:
                tensors.append(self.new_tensor(self._child, origin.layout, None, True))
        check_answers(inner.label, recorded, dict(enumerate(tensors)))
        for position in recorded.arrays:
            if not isinstance(values[position], StandIn):
                array = as_array(values[position])
                self.uploads.append(Upload(values[position + 1], array, recorded_line()))
                values[position] = array.copy()
        self._repeat(recorded.operations, tensors, values, times)
        return recorded.result(values)

    def _repeat(
        self, operations: Iterable[Operation], tensors: Sequence[View], values: Values, times: int
    ) -> None:
        outer = self._operations
        self._operations = body = outer if times == 1 else []
        try:
            for operation in operations:
                self._note_again(operation, tensors, values)
        finally:
            self._operations = outer
        if times > 1:
            outer.append(Repeating(body, times))

    def _note_again(self, operation: Operation, tensors: Sequence[View], values: Values) -> None:
        def given(arg: object) -> object:
            if isinstance(arg, Number):
                return arg.get(values)
            return arg.among(tensors) if isinstance(arg, Part) else arg

        def part(inner: Part) -> Part:
            return self._part(inner.among(tensors))

        match operation:
            case Launching(kernel, args, grid):
                self._operations.append(self._launching(kernel, [*map(given, args)], grid))
            case Copying(target, source):
                self._operations.append(Copying(part(target), part(source)))
            case Filling(target, value):
                self._operations.append(Filling(part(target), self._number(given(value))))
            case Writing(target, array, checked):
                self._write(target.among(tensors), array(values), checked=checked)
            case Reading(source, position, out):
                values[position] = self._read(source.among(tensors), out and out(values))
            case Repeating(operations, times):
                self._repeat(operations, tensors, values, times)

    # The end

    def finish(self, args: Sequence[object], returned: object) -> Recorded:
        """Return all that was noted of a call that got ``args``, and has returned."""
        self._check_untouched(args)
        result = getter_of(returned, self._result_member)
        leaves = self._parameters.leaves
        numbers: Values = [None] * len(self._examples)
        for leaf in leaves:
            if isinstance(leaf, ExpectedNumber):
                numbers[leaf.position] = self._examples[leaf.position]
        operations: list[Operation] = []
        for operation in self._operations:
            if isinstance(operation, Reading):
                operations += self._copies.get(operation, ())
            operations.append(operation)
        return Recorded(
            numbers,
            [leaf.position for leaf in leaves if isinstance(leaf, ExpectedArray)],
            self._outs,
            sum(isinstance(op, Reading) and op.out is not None for op in walk(operations)),
            self._late_uploads,
            self._count,
            self._tensors,
            operations,
            self._events,
            self._overlaps,
            self._readonly,
            result,
        )

    def _check_untouched(self, args: Sequence[object]) -> None:
        """A plain call would change the caller's own list or dict, and a recording would not."""
        for expected, now, before in zip(
            self._parameters.expected, args, self._arguments(), strict=True
        ):
            if fingerprint(now) != fingerprint(before):
                uses = [
                    f", whose tensors it uses at {line}"
                    for position, line in self._first_uses.items()
                    if self._parameters.where(position).startswith(f"{expected.where}[")
                ]
                raise cannot_record(
                    f"it changes {expected.where}{''.join(uses[:1])}, and no call would do that "
                    "again: return the result, or change a copy. If it swaps buffers, record as "
                    "many steps as bring them back, such as two"
                )

    def _result_member(self, value: object) -> Getter:
        if isinstance(value, StandIn):
            source = source_of(value, self.refuse)
            if source.position < len(self._examples) and isinstance(value, ArrayStandIn):
                source = source._replace(position=source.position + 1)  # This is as it was given.
            return _getter(source)
        if isinstance(value, np.ndarray):
            return partial(_copy, value.copy())
        if value is None or isinstance(value, (numbers.Number, np.generic, str, bytes)):
            return partial(_constant, value)
        raise self.refuse(
            f"returns {value!r}, but a recording gives only arrays from read() and plain values, "
            "alone or in tuples, lists and dicts"
        )

    @atomic
    def clear_up(self) -> None:
        super().clear_up()
        # A stand-in that the function has kept leads here, and must not keep the user's arrays.
        self._examples, self.uploads, self.inner = [], [], {}


def recorder_of(runtime: Runtime) -> Recorder | None:
    """Return what records the calling task's calls, if anything does."""
    return cast("Recorder | None", interceptor_of(runtime))


def _getter(source: Source) -> Getter:
    return source.get if source.path else itemgetter(source.position)


def _constant(value: object, values: Values) -> object:
    return value


def _copy(array: NDArray, values: Values) -> NDArray:
    return array.copy()
