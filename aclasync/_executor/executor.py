"""A context for code that is not async: how a call from any thread becomes a job."""

from __future__ import annotations

import concurrent.futures
import inspect
import itertools
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager
from functools import partial
from types import TracebackType
from typing import Any, TypeVar

from .._core.errors import InvalidArgumentError
from .._core.types import as_int
from .._recordings.recording import Recording
from .._scopes.context import Context
from .._scopes.scope import Scope, call_in
from .._scopes.scope_base import runtime_behind
from .._streams.copying import Copier
from .._streams.inputs import is_inert, is_iterable, iterate
from .._streams.runners import DEPTH
from .._streams.snapshot import Snapshot, snapshot_of
from .._streams.window import Item
from .context_thread import ContextThread
from .jobs import Job
from .results import Results

R = TypeVar("R")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """A `Context` on a thread of its own: ``with Executor() as gpu``. Safe from any thread.

    ``max_workers`` jobs run at once, as tasks. The other arguments are those of `Context`.
    If it is dropped, or the program ends, without `shutdown`, its jobs finish and it closes.
    """

    def __init__(self, *args: Any, max_workers: int = DEPTH, **context_options: Any) -> None:
        self._context = Context(*args, **context_options)
        self._thread = ContextThread(self._context, as_int(max_workers, "max_workers", minimum=1))
        self._jobs = self._thread.jobs
        weakref.finalize(self, self._thread.end).atexit = False

    def submit(  # type: ignore[override]
        self, fn: Callable[..., Awaitable[R]], /, *args: object, **kwargs: object
    ) -> Future[R]:
        """Start ``await fn(child_scope, *args)``, or a `Recording`'s ``await fn(*args)``.

        What the job makes is closed as it ends, so return arrays, not tensors.
        """
        return self._submit(fn, args, kwargs)

    def map(  # type: ignore[override]
        self,
        fn: Callable[..., Awaitable[R]],
        *iterables: Iterable[object],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        copy: bool = True,
    ) -> Iterator[R]:
        """`submit` a job for each item, and yield their results in order.

        It reads the whole input at once, or with ``buffersize`` stays that many items ahead of the
        results. ``timeout`` counts from this call. ``chunksize`` has no effect.
        What an input can still reach is copied, as `Scope.stream` says of ``copy``.
        """
        if buffersize is not None:
            buffersize = as_int(buffersize, "buffersize", minimum=1)
        deadline = None if timeout is None else time.monotonic() + timeout
        unsent = self._submit_each(fn, iterables, copy)
        ahead: deque[Job[R]] = deque()

        def send(count: int | None) -> None:
            try:
                ahead.extend(itertools.islice(unsent, count))
            except KeyboardInterrupt:
                self._jobs.interrupt(ahead)
                raise

        def results() -> Iterator[R]:
            try:
                while ahead:
                    send(1)
                    left = None if deadline is None else deadline - time.monotonic()
                    ahead[0].wait_among(ahead, left)
                    yield ahead.popleft().result()
            finally:
                while ahead:
                    ahead.pop().cancel()

        send(buffersize)
        return results()

    def stream(
        self,
        fn: Callable[[Scope, T], Awaitable[R]] | Recording[R],
        items: Iterable[T],
        **options: Any,
    ) -> AbstractContextManager[Iterator[R]]:
        """`Scope.stream` for plain code: ``with gpu.stream(fn, items) as results``.

        ``results`` is a lazy iterator, and ``items`` is read on a thread of its own. The options
        are those of `Scope.stream`. Leaving the block cancels the running items and waits for them.
        """
        options = {"in_thread": is_iterable(items), **options}
        return Results(self._jobs, lambda: self._context.stream(fn, items, **options))

    def run(self, fn: Callable[..., Awaitable[R]], /, *args: object, **kwargs: object) -> R:
        """Block for ``await fn(context, *args)``. What that makes lasts until `shutdown`."""
        self._jobs.refuse_on_loop("call run()")
        _check_callable(fn)
        call = partial(_in_context, self._context, fn, args, kwargs)
        return self._jobs.put_beside(call).result()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Finish the jobs, cancel the context's own tasks, and close it.

        ``cancel_futures`` cancels the jobs that have not begun. With ``wait``, it raises what
        closing raised. Ctrl-C meanwhile cancels all jobs.
        """
        self._thread.end(wait=wait, cancel_waiting=cancel_futures)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._thread.end(interrupt=True)
        self.shutdown()

    def _submit(
        self, fn: Callable[..., Awaitable[R]], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Job[R]:
        _check_callable(fn)
        return self._jobs.put(partial(_as_job, self._context, fn, args, kwargs))

    def _submit_each(
        self, fn: Callable[..., Awaitable[R]], inputs: Sequence[Iterable[object]], copy: bool
    ) -> Iterator[Job[R]]:
        _check_callable(fn)
        copier = Copier(runtime_behind(self._context))
        sources = [(iterate(each), copy and not is_inert(each)) for each in inputs]
        while sources:
            copier.turnstile.step_when_free()
            try:
                if (taken := _take(sources, copier)) is None:
                    return
            finally:
                copier.turnstile.end_step()
            job: Callable[[Item], Awaitable[R]] = partial(_as_job, self._context, fn, taken[0], {})
            for snapshot in taken[1]:
                job = partial(_guarded, copier, snapshot, job)
            yield self._jobs.put(job)


def _take(
    sources: Sequence[tuple[Iterator[object], bool]], copier: Copier
) -> tuple[list[object], list[Snapshot]] | None:
    """Return the next item of each source, with copies if it may refill, or else ``None``."""
    args, snapshots = [], []
    for source, may_refill in sources:
        if not (box := list(itertools.islice(source, 1))):
            return None
        if may_refill and (snapshot := snapshot_of(box, source)) and snapshot.build:
            copier.copy_here(snapshot)
            box = [snapshot.finish()]
            snapshots.append(snapshot)
        args += box
    return args, snapshots


def _guarded(
    copier: Copier, snapshot: Snapshot, job: Callable[[Item], Awaitable[R]], item: Item
) -> Awaitable[R]:
    return copier.guard(snapshot, partial(job, item))


async def _in_context(
    context: Context,
    fn: Callable[..., Awaitable[R]],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> R:
    return await _checked(fn, call_in(context, fn, *args, **kwargs))


async def _as_job(
    context: Context,
    fn: Callable[..., Awaitable[R]],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    item: Item,
) -> R:
    if isinstance(fn, Recording):
        result: R = await _in_context(context, fn, args, kwargs)
        return result
    async with Scope(context, item=item) as scope:
        return await _checked(fn, fn(scope, *args, **kwargs))
    raise CancelledError  # Its scope has caught a cancellation.


def _check_callable(fn: object) -> None:
    if not callable(fn):
        raise InvalidArgumentError(f"a job is an async function or a recording, not {fn!r}")


def _checked(fn: object, returned: Awaitable[R]) -> Awaitable[R]:
    if not inspect.isawaitable(returned):
        raise InvalidArgumentError(f"a job is an async function, but {fn!r} is a plain one")
    return returned
