"""What a function that is being recorded gets in the place of its numbers and host arrays."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, itemgetter, methodcaller
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from .._core.types import DType, NDArray, Shape

# The values of one call are its arguments, without their containers, and then what it reads. A
# host array has two places: one as NumPy's, and the next for the object as it was given.
Values: TypeAlias = list[Any]
Getter: TypeAlias = Callable[[Values], Any]
Refuse: TypeAlias = Callable[[str], Exception]

_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
OPERATORS = [side + name for name in _BINARY.split() for side in ("", "r")]
_OTHER_LOOKS = (
    "abs array bool buffer bytes ceil complex contains eq float floor format ge gt hash index int "
    "invert le lt ne neg pos reduce_ex round setitem str trunc"
)


class Source(NamedTuple):
    """Where a stand-in's value is among those of a call, and which views of that it takes."""

    position: int
    path: tuple[Callable[[Any], Any], ...] = ()

    def get(self, values: Values) -> Any:
        value = values[self.position]
        for view in self.path:
            value = view(value)
        return value


class Sight:
    """What the function has seen of an argument, which later arguments must then have too."""

    __slots__ = ("is_indexed", "kind", "saw_kind")

    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.saw_kind = False
        self.is_indexed = False  # It has taken views of it, or its size.


class StandIn:
    """A number whose value nobody may look at. It is also the base of `ArrayStandIn`."""

    __slots__ = ("_name", "_refuse", "_sight", "_source")

    def __init__(self, source: Source, name: str, sight: Sight, refuse: Refuse) -> None:
        self._source = source
        self._name = name
        self._sight = sight
        self._refuse = refuse

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """With this, ``isinstance`` takes the same branch as in a plain call."""
        # aclasync's own checks take any kind alike, but ops chooses a C type by it.
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("aclasync._"):
            self._sight.saw_kind = True
        return self._sight.kind

    def _look(self, *args: object, **kwargs: object) -> NoReturn:
        raise self._refuse(f"looks at the value of {self._name}, which differs from call to call")

    def __getattr__(self, name: str) -> NoReturn:
        self._sight.saw_kind = True
        if not self._sight.kind.__dictoffset__:  # Its instances have only what their class has.
            getattr(self._sight.kind, name)  # What they lack is an ordinary AttributeError.
        self._look()

    def __repr__(self) -> str:
        return f"<stand-in for {self._name}>"


for _name in _OTHER_LOOKS.split() + OPERATORS:
    setattr(StandIn, f"__{_name}__", StandIn._look)


class ArrayStandIn(StandIn):
    """A host array of which only the shape and the dtype are known. Its views are stand-ins too."""

    __slots__ = ("dtype", "shape")

    def __init__(
        self, source: Source, name: str, sight: Sight, refuse: Refuse, shape: Shape, dtype: DType
    ) -> None:
        super().__init__(source, name, sight, refuse)
        self.shape = shape
        self.dtype = dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        self._sight.is_indexed = True
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def T(self) -> ArrayStandIn:
        return self._derive(attrgetter("T"))

    def reshape(self, *shape: object, order: str = "C") -> ArrayStandIn:
        return self._derive(methodcaller("reshape", *copy.deepcopy(shape), order=order))

    def transpose(self, *axes: object) -> ArrayStandIn:
        return self._derive(methodcaller("transpose", *copy.deepcopy(axes)))

    def swapaxes(self, first: int, second: int) -> ArrayStandIn:
        return self._derive(methodcaller("swapaxes", first, second))

    def squeeze(self, axis: int | tuple[int, ...] | None = None) -> ArrayStandIn:
        return self._derive(methodcaller("squeeze", axis))

    def ravel(self) -> ArrayStandIn:
        return self.reshape(-1)

    def __getitem__(self, key: object) -> ArrayStandIn:
        keys = key if isinstance(key, tuple) else (key,)
        if not all(k is None or k is ... or isinstance(k, (int, np.integer, slice)) for k in keys):
            self._look()
        return self._derive(itemgetter(key))

    def __len__(self) -> int:
        return len(outline(self))

    def __iter__(self) -> Iterator[ArrayStandIn]:
        return (self[index] for index in range(len(self)))

    def _derive(self, view: Callable[[Any], Any]) -> ArrayStandIn:
        if not isinstance(result := view(outline(self)), np.ndarray):
            self._look()  # It is one element.
        source = Source(self._source.position, (*self._source.path, view))
        (sight := self._sight).is_indexed = True
        return ArrayStandIn(source, self._name, sight, self._refuse, result.shape, result.dtype)


def sight_of(stand_in: StandIn) -> Sight:
    return stand_in._sight


def source_of(stand_in: StandIn, refuse: Refuse) -> Source:
    """Return the source of a stand-in, unless it was made for another call."""
    if stand_in._refuse != refuse:
        raise refuse(f"uses {stand_in!r}, which an earlier call has kept: keep it in a tensor")
    return stand_in._source


def outline(array: ArrayStandIn) -> NDArray:
    """Return zeros of the same shape and dtype, which take no memory."""
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def rebuilt(like: tuple[object, ...] | list[object], members: Sequence[object]) -> object:
    """Return a tuple, a named tuple or a list, as ``like`` is one."""
    kind: Any = type(like)
    return kind(*members) if hasattr(like, "_fields") else kind(members)


def rebuilt_dict(like: dict[object, object], members: Sequence[object]) -> dict[object, object]:
    """Return a dict of the type and with the keys of ``like``."""
    made = copy.copy(like)
    for key, member in zip(like, members, strict=True):
        made[key] = member
    return made


def getter_of(value: object, leaf: Callable[[object], Getter]) -> Getter:
    """Return a function that makes the same tuples, lists and dicts, with ``leaf``'s members."""
    if isinstance(value, dict):
        getters = [getter_of(member, leaf) for member in value.values()]
        keys = rebuilt_dict(value, [None] * len(value))
        return lambda values: rebuilt_dict(keys, [get(values) for get in getters])
    if isinstance(value, (tuple, list)):
        getters = [getter_of(member, leaf) for member in value]
        like: Any = rebuilt(value, [None] * len(value))
        return lambda values: rebuilt(like, [get(values) for get in getters])
    return leaf(value)
