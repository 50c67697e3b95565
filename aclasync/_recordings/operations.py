"""What a recorded function did, as data. Tensors are named by their place in a table."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from .._backend.protocol import ImageSlot
from .._commands.event import AnyEvent
from .._core.layout import Layout
from .._core.signature import Grid
from .._core.types import NDArray
from .._resources.interception import recorded_line
from .._resources.kernel import KernelState
from .._resources.view import View
from .stand_ins import Getter, Values


class Argument(NamedTuple):
    """A tensor that each call gives, at this position among its values."""

    position: int


class Live(NamedTuple):
    """A tensor or an image from outside the function. ``view`` has all of its storage."""

    view: View


class Temporary(NamedTuple):
    """A tensor that the function makes."""

    layout: Layout
    line: str


Origin: TypeAlias = Argument | Live | Temporary


class Part(NamedTuple):
    """Some elements of one tensor of the table. The layout's offset is from that tensor's start."""

    tensor: int
    layout: Layout
    readonly: bool
    image: ImageSlot | None

    def among(self, tensors: Sequence[View] | Mapping[int, View]) -> View:
        base, layout = tensors[self.tensor], self.layout
        strides = None if layout.dense else layout.strides
        moved = Layout(layout.shape, layout.dtype, base.layout.offset + layout.offset, strides)
        readonly = self.readonly or base.readonly
        return View(base.runtime, base.lives, base.storage, moved, readonly, self.image)


class Number(NamedTuple):
    """A value for a kernel or a fill. ``inputs`` are the positions of the numbers in it."""

    get: Getter
    inputs: tuple[int, ...]


class Upload(NamedTuple):
    """A host array that is no argument: the object that the function gave, and its conversion."""

    given: object
    array: NDArray
    line: str


@dataclass(frozen=True, slots=True, eq=False)
class _Noted:
    line: str = field(default_factory=recorded_line, kw_only=True)


@dataclass(frozen=True, slots=True)
class Launching(_Noted):
    kernel: KernelState
    args: Sequence[object]  # Each is a part, a number, or something that no call changes.
    grid: Grid


@dataclass(frozen=True, slots=True)
class Copying(_Noted):
    target: Part
    source: Part


@dataclass(frozen=True, slots=True)
class Filling(_Noted):
    target: Part
    value: Number


@dataclass(frozen=True, slots=True, eq=False)
class Reading(_Noted):
    """Its array goes to ``position`` among the values. That is ``out``'s, or else a new one."""

    source: Part
    position: int
    out: Getter | None
    checked: bool


@dataclass(frozen=True, slots=True)
class Writing(_Noted):
    target: Part
    array: Getter
    checked: bool


@dataclass(frozen=True, slots=True)
class Repeating(_Noted):
    operations: Sequence[Operation]
    times: int


Operation: TypeAlias = Launching | Copying | Filling | Reading | Writing | Repeating


@dataclass(frozen=True, slots=True)
class Recorded:
    """All that a `Recorder` has noted."""

    numbers: Values  # These are the examples' values, with None for each array and tensor.
    arrays: Sequence[int]  # These positions among the values have the arguments' host arrays.
    # Those at these positions are read into, or uploaded after any such read. Each comes with the
    # number of values that there were at its first read, or at its last upload.
    outs: Mapping[int, int]
    out_reads: int  # This many reads go into them.
    late_uploads: Mapping[int, int]
    count: int  # of the values, with those that are read
    tensors: Sequence[Origin]
    operations: Sequence[Operation]
    events: Sequence[AnyEvent]  # Every call follows these.
    overlaps: Sequence[tuple[Part, Part, bool]]  # The function asked, and got these answers.
    readonly: Mapping[int, bool]  # It asked this of the arguments at these places.
    result: Getter


def walk(operations: Iterable[Operation], *, unrolled: bool = False) -> Iterator[Operation]:
    """Yield the operations that are no repetition: each once, or as often as it runs."""
    for operation in operations:
        if isinstance(operation, Repeating):
            for _ in range(operation.times if unrolled else 1):
                yield from walk(operation.operations, unrolled=unrolled)
        else:
            yield operation


def places_in(operations: Iterable[Operation]) -> set[int]:
    """Return the places in the table of the tensors that they use."""
    parts: list[object] = []
    for operation in walk(operations):
        parts += getattr(operation, "args", ())
        parts += (getattr(operation, "target", None), getattr(operation, "source", None))
    return {part.tensor for part in parts if isinstance(part, Part)}
