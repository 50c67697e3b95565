"""A kernel call as an action: the check and conversion of each argument, and the driver call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Final, Protocol, cast

from .._backend.calls import Call, KernelCall
from .._backend.protocol import Argument, ImageSlot, Memory, NewEvents, Window
from .._core.budget import Account
from .._core.command import READ, Command, Kept, Step, Use
from .._core.costs import Cost, cost_of
from .._core.errors import InvalidArgumentError, UnsupportedConfigError
from .._core.lifetime import Lifetime, ScopeState
from .._core.signature import POINTER, VALUE, Grid, Parameter
from .._engine.lanes import MARKED, PLAIN, Kind, Lane
from .._engine.steps import PUT_OFF, QUICK, SLOW, DeviceAction
from .._memory.steps import CallsWithScratch
from .._memory.unwritten import Flow
from .._resources.arguments import COPY, NULL, WHOLE, TensorUse, bind_other, bind_tensor
from .._resources.array import view_behind
from .._resources.kernel import KernelState
from .._resources.tensor import Tensor
from .aligned_copies import Span, there_and_back, written_twice

LARGE_GRID = 1 << 20  # A launch of this many items may take long, so its end gets a mark.
_A_COPY: Final = Memory()  # It stands among a launch's values for a temporary copy.


class Site(Protocol):
    """What a launch needs to know of its queue."""

    @property
    def owner(self) -> ScopeState: ...

    @property
    def kind(self) -> Kind: ...


class Launch(DeviceAction):
    """A kernel with checked arguments. Its `uses` begin with those of its pointers, in order."""

    kernel: KernelState
    grid: Grid
    values: list[Argument]
    uses: list[Use]
    is_unusual: bool  # It has copies, local memory, images, no items or very many.
    others: Sequence[Lifetime] = ()  # It also keeps these images and samplers open.
    copied: Sequence[tuple[int, TensorUse]] = ()  # At these positions it gets a temporary copy.
    other_uses: Sequence[Use] = ()  # These are its uses of images and of empty tensors.
    _keeps: Sequence[Kept] = ()
    _may_block = False

    __init__ = object.__init__  # `make_launch` fills it in.

    @property
    def label(self) -> str:
        return self.kernel.label

    @property
    def keeps(self) -> Sequence[Kept]:
        if not self._keeps:
            self._keeps = (self.kernel.life, *[use[0] for use in self.uses], *self.others)
        return self._keeps

    def cost(self) -> Cost:
        return cost_of(self.kernel.handle, self.grid.items, self.values)

    def add(self, parameter: Parameter, arg: object) -> None:
        """Check any argument that `make_launch` does not know already."""
        runtime, value = self.kernel.runtime, cast("Argument", None)
        if parameter.kind == POINTER and type(arg) is Tensor:
            use, way = bind_tensor(runtime, parameter, view_behind(arg))
            storage, lo, hi, _ = use
            if way == NULL:
                self.other_uses, self.is_unusual = [*self.other_uses, use], True
            elif way == COPY:
                value, self.is_unusual = _A_COPY, True
                self.copied = (*self.copied, (len(self.values), use))
            else:
                value = storage.memory if way == WHOLE else Window(storage.memory, lo, hi - lo)
            if way != NULL:
                self.uses.append(use)
        else:
            uses, others = [*self.other_uses], [*self.others]
            value = bind_other(runtime, parameter, arg, uses, others)
            self.other_uses, self.others, self.is_unusual = uses, others, True
        self.values.append(value)

    def pointers(self) -> Iterator[tuple[int, TensorUse]]:
        """Yield the position and the use of each pointer that is not null."""
        uses = iter(cast("list[TensorUse]", self.uses))
        for position, parameter in enumerate(self.kernel.parameters):
            if parameter.kind == POINTER and self.values[position] is not None:
                yield position, next(uses)

    def look_up_memory(self) -> None:
        """Its tensors may have moved while it was held."""
        values = self.values
        for position, (storage, lo, hi, _) in self.pointers():
            if type(values[position]) is Window:
                values[position] = Window(storage.memory, lo, hi - lo)
            elif values[position] is not _A_COPY:
                values[position] = storage.memory

    def prepare(self, command: Command, lane: Lane) -> int:
        self.look_up_memory()
        self._may_block = lane.kind.device in self.kernel.handle.cold
        return SLOW if self._may_block else QUICK

    def must_be_held(self, lane: Lane) -> bool:
        return lane.kind.device in self.kernel.handle.cold and not self._may_block

    def enqueue(self, lane: Lane, events: NewEvents) -> int:
        handle = self.kernel.handle
        if handle.cold and self.must_be_held(lane):
            return 0
        lane.driver.launch(handle, self.values, self.grid, lane.queue, events)
        return 1


class _Relative(DeviceAction):
    """Something other than a plain launch, which uses and keeps what that does."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.uses, self.pace = launch.uses, launch.pace

    @property
    def label(self) -> str:
        return self.launch.label

    @property
    def keeps(self) -> Sequence[Kept]:
        return self.launch.keeps


class _NoItems(_Relative):
    """Does nothing, but keeps its place in the order. For that it must be held."""

    flow = Flow(is_its_own=True)

    def begin(self) -> Step | None:
        return None

    def enqueue(self, lane: Lane, events: NewEvents) -> int:
        return 0


class _LaunchOnCopies(_Relative, CallsWithScratch):
    """A launch with copies to aligned buffers before it, and back from them after it."""

    def __init__(self, launch: Launch, account: Account) -> None:
        _Relative.__init__(self, launch)
        self._allocator, self._account = launch.kernel.runtime.allocator, account
        self._modes: dict[Span, int] = {}  # The same view, given twice, gets one copy.
        self.sizes = sizes = []
        for _, (storage, lo, hi, mode) in launch.copied:
            if (span := (storage, lo, hi)) not in self._modes:
                sizes.append(hi - lo)
            self._modes[span] = self._modes.get(span, READ) | mode
        if (twice := written_twice(self._modes, launch.uses)) is not None:
            raise InvalidArgumentError(
                f"{launch.label} writes two overlapping views of {twice.label}, and one "
                "starts off the device's alignment, so it is copied: pass one view and an "
                "offset, or mark an input with readonly()"
            )

    def cost(self) -> Cost:
        return self.launch.cost()

    def prepare(self, command: Command, lane: Lane) -> int:
        # The buffers come first, since getting them may move its tensors.
        way = super().prepare(command, lane)
        return way if way == PUT_OFF else self.launch.prepare(command, lane) or way

    def enqueue(self, lane: Lane, events: NewEvents) -> int:
        if self.launch.kernel.handle.cold and self.launch.must_be_held(lane):
            return 0
        return CallsWithScratch.enqueue(self, lane, events)

    def calls_through(self, buffers: Sequence[Memory]) -> list[Call]:
        launch, copies = self.launch, dict(zip(self._modes, buffers))  # noqa: B905
        values = launch.values.copy()
        for position, use in launch.copied:
            values[position] = copies[use[:3]]
        before, after = there_and_back(self._modes, copies)
        return [*before, KernelCall(launch.kernel.handle, values, launch.grid), *after]


def make_launch(
    kernel: KernelState, args: Sequence[object], grid: Grid, queue: Site
) -> DeviceAction:
    """Check the arguments of a launch. This is the hottest path."""
    launch = Launch()
    launch.kernel = kernel
    launch.grid = grid
    values: list[Argument] = []
    uses: list[Use] = []
    launch.values = values
    launch.uses = uses
    runtime = kernel.runtime
    launch.is_unusual = not 0 < grid.items < LARGE_GRID
    try:
        for parameter, arg in zip(kernel.parameters, args):  # noqa: B905
            if parameter.kind == VALUE:
                values.append(parameter.pack(arg))
            elif (
                type(arg) is Tensor
                and (view := view_behind(arg)).layout in parameter.whole_layouts
                and view.is_plain
                and view.runtime is runtime
                and not (storage := view.storage).state
            ):
                uses.append((storage, 0, view.layout.end, parameter.mode))
                values.append(storage.memory)
            else:
                launch.add(parameter, arg)
    except ValueError as error:
        kernel.refuse_argument(len(values), error)
    return _finish_unusual(launch, queue) if launch.is_unusual else launch


def launch_behind(action: DeviceAction) -> Launch:
    """Return the kernel and the arguments of what `make_launch` has made."""
    return action.launch if isinstance(action, _Relative) else cast("Launch", action)


def _finish_unusual(launch: Launch, queue: Site) -> DeviceAction:
    kernel, values = launch.kernel, launch.values
    launch.uses += launch.other_uses
    launch.pace = MARKED if launch.grid.items >= LARGE_GRID else PLAIN
    if kernel.takes_local:
        kernel.check_local_memory(sum([n for n in values if type(n) is int]), queue.kind.device)
    if launch.others and kernel.runtime.need_driver("launch").refuses_lone_buffer_images:
        _refuse_lone_buffer_image(launch)
    action = _LaunchOnCopies(launch, queue.owner.account) if launch.copied else launch
    return action if launch.grid.items else _NoItems(launch)


def _refuse_lone_buffer_image(launch: Launch) -> None:
    match [value for value in launch.values if isinstance(value, (Memory, Window, ImageSlot))]:
        case [ImageSlot(spec)] if spec.kind == "image1d_buffer_t":
            raise UnsupportedConfigError(
                f"this driver would crash on {launch.label}, whose only memory is an image of a "
                "tensor: give the kernel a pointer too, such as to that tensor"
            )
