"""What a recording expects as arguments, going by its examples, and the check of each call's."""

from __future__ import annotations

import numbers
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from .._core.errors import InvalidArgumentError
from .._core.types import DType, NDArray, Shape
from .._core.values import as_dtype
from .._resources.host_arrays import as_array, is_host_array, is_lazy, shows_memory, type_name
from .._resources.tensor import Tensor
from .stand_ins import ArrayStandIn, Sight, StandIn, Values, rebuilt, rebuilt_dict, sight_of


class Expected:
    """One argument, or one member of it. ``where`` names it."""

    def __init__(self, example: object, where: str) -> None:
        self.where = where
        self._text = _describe(example)

    def take(self, value: Any, values: Values) -> None:
        """Check ``value``, and append it, or its members, to ``values``."""
        raise NotImplementedError

    def build(self, leaf: Callable[[Leaf], object]) -> object:
        """Return the example's containers, with what ``leaf`` makes of each member."""
        raise NotImplementedError

    def _mismatch(self, value: object) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self.where} was recorded as {self._text}, but is {_describe(value)}"
        )


class Leaf(Expected):
    """A number, an array or a tensor, which is at ``position`` among a call's values."""

    def __init__(self, example: object, where: str, position: int) -> None:
        super().__init__(example, where)
        self.position = position
        self.given = position  # The very object that the caller gave is here.
        self.sight = Sight(type(example))

    def build(self, leaf: Callable[[Leaf], object]) -> object:
        return leaf(self)

    def _check_kind(self, value: object) -> None:
        """Refuse another type than the example's, if the function has asked for that."""
        if not self.sight.saw_kind:
            return
        kind = type(value)
        if isinstance(value, StandIn):  # The function that calls this recording depends on it too.
            sight_of(value).saw_kind, kind = True, sight_of(value).kind
        if kind is not self.sight.kind:
            then, now = self.sight.kind.__name__, type_name(value)
            now = f"{kind.__module__}.{now}" if now == then else now  # NumPy has a bool too.
            raise InvalidArgumentError(
                f"{self.where} was recorded as {then}, but is {now}, and the function looks at its "
                "type, as ops does: convert it, or record with an example of that type"
            )


class ExpectedNumber(Leaf):
    def take(self, value: Any, values: Values) -> None:
        if type(value) is not self.sight.kind:
            if type(value) is not float and type(value) is not int and not _is_number(value):
                raise self._mismatch(value)
            self._check_kind(value)
        values.append(value)


class ExpectedArray(Leaf):
    """It takes two places: one for a NumPy array or an `Unread`, and one for what was given."""

    def __init__(self, example: object, where: str, position: int, form: tuple[Shape, DType]):
        super().__init__(example, where, position)
        self.given = position + 1
        self.shape, self.dtype = form
        self._text = _describe_array(*form)
        as_dtype(self.dtype)

    def take(self, value: Any, values: Values) -> None:
        is_plain = type(value) is np.ndarray and not self.sight.saw_kind
        array = value if is_plain else self._converted(value)
        if array.shape != self.shape or array.dtype != self.dtype:
            self.check_form(array.shape, array.dtype)
        values += (array, value)

    def check_form(self, shape: Shape, dtype: DType) -> None:
        if shape != self.shape or not np.can_cast(dtype, self.dtype, "equiv"):
            raise InvalidArgumentError(
                f"{self.where} was recorded as {self._text}, but is {_describe_array(shape, dtype)}"
            )

    def _converted(self, value: Any) -> NDArray | ArrayStandIn | Unread:
        if not (isinstance(value, ArrayStandIn) or is_host_array(value)):
            is_lazy(value)  # This has advice for a pyopencl array.
            raise self._mismatch(value)
        self._check_kind(value)
        if isinstance(value, ArrayStandIn):
            sight_of(value).is_indexed |= self.sight.is_indexed
            return value
        if self.sight.is_indexed and not _indexes_as_numpy(value):
            raise InvalidArgumentError(
                f"the function takes parts or the size of {self.where}, which may mean something "
                f"else for a {type_name(value)}: pass np.asarray() of it"
            )
        if not is_lazy(value):
            return as_array(value)
        if (form := _stated_form(value)) is not None:
            self.check_form(*form)
        return Unread(value, self)


class Unread:
    """A lazy array, whose shape and dtype are known for sure only once a thread has read it."""

    def __init__(self, lazy: object, expected: ExpectedArray) -> None:
        self.shape, self.dtype = expected.shape, expected.dtype
        self._lazy, self._expected = lazy, expected

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray:
        array = as_array(self._lazy)
        self._expected.check_form(array.shape, array.dtype)
        return array


class ExpectedTensor(Leaf):
    def __init__(self, example: Tensor, where: str, position: int) -> None:
        super().__init__(example, where, position)
        self._form = (example.shape, example.dtype)

    def take(self, value: Any, values: Values) -> None:
        if not isinstance(value, Tensor) or (value.shape, value.dtype) != self._form:
            raise self._mismatch(value)
        values.append(value)


class _ExpectedSequence(Expected):
    def __init__(
        self, example: tuple[object, ...] | list[object], where: str, members: Sequence[Expected]
    ) -> None:
        super().__init__(example, where)
        self._like: Any = rebuilt(example, [None] * len(example))
        self._members = members

    def take(self, value: Any, values: Values) -> None:
        is_alike = type(value) is type(self._like) or _have_same_fields(value, self._like)
        if not is_alike or len(value) != len(self._members):
            raise self._mismatch(value)
        for expected, member in zip(self._members, value):  # noqa: B905
            expected.take(member, values)

    def build(self, leaf: Callable[[Leaf], object]) -> object:
        return rebuilt(self._like, [member.build(leaf) for member in self._members])


class _ExpectedDict(Expected):
    def __init__(self, example: dict[object, object], where: str, members: Sequence[Expected]):
        super().__init__(example, where)
        self._like = rebuilt_dict(example, [None] * len(example))
        self._keys = list(example)
        self._members = members

    def take(self, value: Any, values: Values) -> None:
        # The order of the keys counts, since the function may loop over them.
        if type(value) is not type(self._like) or list(value) != self._keys:
            raise self._mismatch(value)
        for expected, member in zip(self._members, value.values()):  # noqa: B905
            expected.take(member, values)

    def build(self, leaf: Callable[[Leaf], object]) -> object:
        return rebuilt_dict(self._like, [member.build(leaf) for member in self._members])


class Parameters:
    """What a recording expects as its arguments. They take ``count`` places among the values."""

    def __init__(self) -> None:
        self.expected: list[Expected] = []
        self.leaves: list[Leaf] = []
        self.count = 0
        self._leaf_at: dict[int, Leaf] = {}

    def where(self, position: int) -> str:
        return self._leaf_at[position].where

    async def add(self, example: object, load: Callable[[object], Awaitable[NDArray]]) -> None:
        """Add an argument. ``load`` reads a lazy array that does not state its shape and dtype."""
        self.expected.append(await self._expect(example, f"argument {len(self.expected)}", load))

    async def _expect(
        self, example: Any, where: str, load: Callable[[object], Awaitable[NDArray]]
    ) -> Expected:
        if isinstance(example, (tuple, list, dict)):
            pairs = example.items() if isinstance(example, dict) else enumerate(example)
            members = [await self._expect(each, f"{where}[{key!r}]", load) for key, each in pairs]
            if isinstance(example, dict):
                return _ExpectedDict(example, where, members)
            return _ExpectedSequence(example, where, members)
        leaf: Leaf
        if isinstance(example, Tensor):
            leaf = ExpectedTensor(example, where, self.count)
        elif _is_number(example):
            leaf = ExpectedNumber(example, where, self.count)
        elif is_host_array(example):
            if (form := _stated_form(example)) is None:
                array = await load(example) if is_lazy(example) else as_array(example)
                form = array.shape, array.dtype
            leaf = ExpectedArray(example, where, self.count, form)
        else:
            is_lazy(example)  # This has advice for a pyopencl array.
            raise InvalidArgumentError(
                f"{where} is {_describe(example)}, but a recording takes arrays, tensors and "
                "numbers, alone or in tuples, lists and dicts: give the function anything else "
                "with functools.partial"
            )
        self.leaves.append(leaf)
        self._leaf_at[leaf.position], self.count = leaf, leaf.given + 1
        return leaf

    def values_of(self, args: Sequence[object]) -> Values:
        values: Values = []
        for expected, arg in zip(self.expected, args, strict=True):
            expected.take(arg, values)
        return values


def first_positions(leaves: Sequence[Leaf], values: Values) -> dict[int, int]:
    """Return where each array and tensor that was given first comes among the values."""
    first: dict[int, int] = {}
    return {
        leaf.given: first.setdefault(id(values[leaf.given]), leaf.given)
        for leaf in leaves
        if not isinstance(leaf, ExpectedNumber)
    }


def _is_number(value: object) -> bool:
    if isinstance(value, StandIn):
        return not isinstance(value, ArrayStandIn)
    return isinstance(value, (numbers.Number, np.bool_, np.void))


def _have_same_fields(one: object, other: object) -> bool:
    """Whether they are the same named tuple, whose class a notebook may have made again."""
    fields = [getattr(type(value), "_fields", None) for value in (one, other)]
    return fields[0] is not None and fields[0] == fields[1]


def _stated_form(value: object) -> tuple[Shape, DType] | None:
    """Return the shape and dtype that an array gives in NumPy's terms, if it does."""
    shape, dtype = getattr(value, "shape", None), getattr(value, "dtype", None)
    if isinstance(dtype, np.dtype) and isinstance(shape, tuple):
        # Dask gives NaN for a length that it does not know yet.
        return (shape, dtype) if all(isinstance(n, numbers.Integral) for n in shape) else None
    return None


def _indexes_as_numpy(value: object) -> bool:
    """A DataFrame's ``[0]`` is a column, and a Pillow image's ``size`` is a pair."""
    return not isinstance(value, np.matrix) and (shows_memory(value) or bool(_stated_form(value)))


def _describe_array(shape: Shape, dtype: DType) -> str:
    return f"an array of shape {shape} and dtype {dtype}"


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {value.shape} and dtype {value.dtype}"
    if isinstance(value, (tuple, list)):
        fields = getattr(value, "_fields", None)
        return f"a {type(value).__name__} of {', '.join(fields) if fields else len(value)}"
    if isinstance(value, dict):
        return f"a {type(value).__name__} with the keys {list(value)}"
    if _is_number(value):
        return "a number"
    if is_host_array(value) and (form := _stated_form(value)):
        return _describe_array(*form)
    return "None" if value is None else f"of type {type_name(value)}"
