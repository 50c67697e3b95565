"""The public face of a stream, and the choice of its runner."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Sequence
from types import TracebackType
from typing import Any, Generic, NamedTuple, Self, TypeVar, cast

from .._core.errors import InvalidArgumentError, InvalidObjectStateError
from .._core.lifetime import ScopeState
from .._engine.loop import atomic
from .._recordings.recording import Recording, state_of
from .._runtime.runtime import Runtime
from .copying import Copier
from .inputs import is_inert, is_iterable
from .pipeline import Pipeline
from .runners import DEPTH, FunctionRunner, OpenScope, RecordingRunner, ReservingRunner

R = TypeVar("R")


class Host(NamedTuple):
    """What a stream needs of the scope that starts it."""

    runtime: Runtime
    scope: ScopeState
    devices: Sequence[int]
    priority: int
    open_scope: OpenScope
    state_of: Callable[[Any], ScopeState]  # This returns what is behind an item's scope.


class Stream(Generic[R]):
    """What `Scope.stream` returns: enter it with ``async with``, then use ``async for``."""

    def __init__(
        self,
        host: Host,
        fn: Callable[[Any, Any], Awaitable[R]] | Recording[R],
        items: Iterable[object] | AsyncIterable[object],
        depth: int | None,
        *,
        reserves: bool,
        in_thread: bool,
        copy: bool,
    ) -> None:
        if not callable(fn):
            raise InvalidArgumentError(f"stream takes an async function, not {fn!r}")
        if in_thread and not is_iterable(items):
            raise InvalidArgumentError(f"in_thread=True takes a plain iterable, not {items!r}")
        if not (is_iterable(items) or isinstance(items, AsyncIterable)):
            raise InvalidArgumentError(f"stream takes a sync or async iterable, not {items!r}")
        runtime, scope = host.runtime, host.scope
        self._items, self._in_thread = items, in_thread
        self._copier = copier = Copier(runtime) if copy else None
        self._priority = host.priority
        self._is_entered = False
        runner: FunctionRunner
        if not isinstance(fn, Recording):
            runner = FunctionRunner(runtime, scope, host.open_scope, fn, copier)
        elif reserves:
            runtime.check_open(state_of(fn))
            runner = ReservingRunner(runtime, scope, host.open_scope, fn, copier, host.state_of)
        else:
            runtime.check_open(state_of(fn))
            runner = RecordingRunner(runtime, scope, host.open_scope, fn, copier)
            depth = depth or runner.best_depth(is_inert=is_inert(items))
            runner.capacity = max(min(runner.capacity, depth // 2), 1)
        narrows = not (reserves or isinstance(fn, Recording))
        self._pipeline = Pipeline(
            runtime, scope, runner, depth or DEPTH, host.devices, narrows=narrows
        )
        if isinstance(items, Stream):
            items._pipeline.consumer = self._pipeline

    @atomic
    async def __aenter__(self) -> Self:
        self._pipeline.runtime.check()
        self._pipeline.scope.check()
        if self._is_entered:
            raise InvalidObjectStateError("this stream was entered before: call stream() again")
        self._is_entered = True
        await self._pipeline.open(self._items, self._in_thread, self._copier, self._priority)
        return self

    @atomic
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        outcome = await self._pipeline.close(error, traceback)
        try:
            if outcome is not None and outcome is not error:
                raise outcome
            return outcome is None
        finally:
            del outcome, error, traceback  # A cycle would keep the consumer's tensors reachable.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> R:
        """Cancellation: no result is lost."""
        if not self._is_entered:
            raise InvalidObjectStateError("write `async with scope.stream(...) as results:` first")
        return cast("R", await self._pipeline.next())


def pipeline_of(stream: Stream[Any]) -> Pipeline:
    return stream._pipeline
