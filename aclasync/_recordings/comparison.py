"""Compares two calls of a function that is being recorded. If they differ, so would later ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partialmethod
from itertools import zip_longest
from typing import NamedTuple

from .._core.types import Local
from .._resources.image import Sampler
from .._resources.interception import cannot_record
from .fingerprints import fingerprint
from .operations import (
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
    Temporary,
    Writing,
)
from .stand_ins import Getter

_ADVICE = {
    "another tensor": "If it swaps buffers, record as many steps as bring them back, such as two",
    "another value": "Compute what varies outside, and make it an argument",
}
_OTHER_ADVICE = "Make whatever it sets up or decides on before, and record what is left"


class _Symbol:
    """Stands for one of a call's values, and notes the views that are taken of it."""

    def __init__(self, *path: object) -> None:
        self.path = path

    def __getitem__(self, key: object) -> _Symbol:
        return _Symbol(*self.path, "item", repr(key))

    def _view(self, method: str, *args: object, **named: object) -> _Symbol:
        return _Symbol(*self.path, method, repr((args, named)))

    reshape = partialmethod(_view, "reshape")
    squeeze = partialmethod(_view, "squeeze")
    swapaxes = partialmethod(_view, "swapaxes")
    transpose = partialmethod(_view, "transpose")

    @property
    def T(self) -> _Symbol:
        return _Symbol(*self.path, "T")


class _Facts(NamedTuple):
    """One operation, in terms that are equal for the same operation of another call."""

    line: str
    command: object
    tensors: Sequence[object]
    values: Sequence[object] = ()


class _Description:
    def __init__(self, recorded: Recorded) -> None:
        self._recorded = recorded
        self._symbols = [_Symbol(position) for position in range(recorded.count)]
        self._temporaries: dict[int, int] = {}  # They are numbered in the order of their first use.

    def of_all(self, operations: Sequence[Operation]) -> Iterator[_Facts]:
        for operation in operations:
            yield self._of(operation)
            if isinstance(operation, Repeating):
                yield from self.of_all(operation.operations)

    def _of(self, operation: Operation) -> _Facts:
        line, tensor = operation.line, self._tensor
        match operation:
            case Launching(kernel, args, grid):
                # A program that the function builds is a new one in each call.
                code = (kernel.info.name, kernel.source._replace(stamps=None))
                tensors = [tensor(arg) for arg in args if isinstance(arg, Part)]
                others = [self._argument(arg) for arg in args if not isinstance(arg, Part)]
                return _Facts(line, code, tensors, [grid, *others])
            case Copying(target, source):
                return _Facts(line, "copy", [tensor(target), tensor(source)])
            case Filling(target, value):
                return _Facts(line, "fill", [tensor(target)], [self.value(value.get)])
            case Reading(source, _, out):
                return _Facts(line, "read", [tensor(source)], [out and self.value(out)])
            case Writing(target, array):
                return _Facts(line, "write", [tensor(target)], [self.value(array)])
            case Repeating(operations, times):
                return _Facts(line, ("replay", len(operations)), [], [times])

    def _tensor(self, part: Part) -> object:
        origin, layout = self._recorded.tensors[part.tensor], part.layout
        which: object = origin
        if isinstance(origin, Temporary):
            which = self._temporaries.setdefault(part.tensor, len(self._temporaries))
        elif isinstance(origin, Live):
            which = origin.view.storage
        elements = (layout.shape, layout.dtype, layout.offset, layout.strides)
        return which, elements, part.readonly, part.image

    def _argument(self, arg: object) -> object:
        if isinstance(arg, Number):
            return self.value(arg.get)
        if isinstance(arg, Sampler):
            return arg.normalized, arg.addressing, arg.filter
        return arg if isinstance(arg, Local) else getattr(arg, "size", None)  # pyopencl's Local

    def value(self, get: Getter) -> object:
        return fingerprint(get(self._symbols), _path_of)


def _path_of(value: object) -> object:
    return value.path if isinstance(value, _Symbol) else id(value)


def compare(first: Recorded, second: Recorded) -> None:
    """Refuse the function unless its two calls have made the same commands and result."""
    one, other = _Description(first), _Description(second)
    for a, b in zip_longest(one.of_all(first.operations), other.of_all(second.operations)):
        if a is None or b is None:
            which, line = ("second", b.line) if b else ("first", a.line if a else "")
            what, advice = f"only the {which} makes a command at {line}", _OTHER_ADVICE
        elif a.command != b.command:
            what = f"the first makes a command at {a.line}, and the second another at {b.line}"
            advice = _OTHER_ADVICE
        elif a.tensors != b.tensors or a.values != b.values:
            difference = "another tensor" if a.tensors != b.tensors else "another value"
            what, advice = f"at {b.line} the second uses {difference}", _ADVICE[difference]
        else:
            continue
        raise cannot_record(f"two calls of it differ, since {what}. {advice}")
    if one.value(first.result) != other.value(second.result):
        raise cannot_record(f"two calls of it return different values. {_ADVICE['another value']}")
