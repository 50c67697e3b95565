"""What ``run_host`` and ``run_cl`` have in common: a user's function and its operands."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeAlias, TypeVar, cast

import numpy as np

from .._core.command import READ, UPDATE
from .._core.errors import InvalidArgumentError
from .._resources.array import Array, view_of
from .._resources.resource import check_callback
from .._resources.view import View
from .._runtime.runtime import Runtime

T_co = TypeVar("T_co", covariant=True)


class UserCall(Generic[T_co]):
    """The first ``inputs`` of its ``views`` are only read. ``results`` gets what it returns."""

    __slots__ = ("_fn", "_results", "inputs", "keeps", "label", "runtime", "uses", "views")

    def __init__(
        self,
        runtime: Runtime,
        fn: Callable[..., T_co],
        inputs: list[View],
        outputs: list[View],
        noun: str,
    ) -> None:
        check_callback(fn, f"a {noun}")
        self.runtime = runtime
        self.label = f"{noun} {getattr(fn, '__name__', type(fn).__name__)}"
        self.views, self.inputs = inputs + outputs, len(inputs)
        self.uses = [view.use(runtime, READ) for view in inputs]
        self.uses += [view.use(runtime, UPDATE) for view in outputs]
        self.keeps = [life for view in self.views for life in view.lives]
        self._fn = fn
        self._results: list[T_co] = []

    @property
    def results(self) -> Sequence[T_co]:
        return self._results

    def make(self, arrays: Sequence[object]) -> None:
        """On a worker."""
        if inspect.iscoroutine(result := self._fn(*arrays)):
            result.close()
            raise InvalidArgumentError(f"{self.label} runs on a thread, so it cannot be async")
        self._results.append(cast("T_co", _detached(result, arrays)))


AnyCall: TypeAlias = UserCall[object]


def views_of(value: object, what: str) -> list[View]:
    """Check a call's ``reads`` or ``writes``."""
    is_many = isinstance(value, Iterable) and not isinstance(value, (Array, np.ndarray))
    values = value if is_many and isinstance(value, Iterable) else [value]
    return [view_of(item, f"each of {what}") for item in values]


def _detached(result: object, arrays: Sequence[object]) -> object:
    """Copy a result that shows an operand, whose bytes later commands may change."""
    if isinstance(result, tuple) and (type(result) is tuple or hasattr(result, "_make")):
        members = [_detached(member, arrays) for member in result]
        return cast("object", getattr(result, "_make", tuple)(members))
    if isinstance(result, np.ndarray):
        shown = [array for array in arrays if isinstance(array, np.ndarray)]
        if any(np.may_share_memory(result, array) for array in shown):
            return result.copy()
    return result
