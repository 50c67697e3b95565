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
from functools import partial
from types import TracebackType
from typing import Any, TypeVar

from .._commands.recording.recording import Recording
from .._core.errors import InvalidArgumentError
from .._core.types import as_int
from .context import Context
from .context_thread import ContextThread
from .jobs import Job
from .scope import call_in
from .stream import DEPTH

R = TypeVar("R")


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
    ) -> Iterator[R]:
        """`submit` a job for each item, and yield their results in order.

        It reads the whole input at once, or with ``buffersize`` stays that many items ahead of the
        results. ``timeout`` counts from this call. ``chunksize`` has no effect.
        """
        if buffersize is not None:
            buffersize = as_int(buffersize, "buffersize", minimum=1)
        deadline = None if timeout is None else time.monotonic() + timeout
        unsent = (self._submit(fn, args, {}) for args in zip(*iterables, strict=False))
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

    def run(self, fn: Callable[..., Awaitable[R]], /, *args: object, **kwargs: object) -> R:
        """Block for ``await fn(context, *args)``. What that makes lasts until `shutdown`."""
        self._jobs.refuse_on_loop("call run()")
        _check_callable(fn)
        call = partial(_in_context, self._context, fn, args, kwargs)
        return self._jobs.put(call, needs_place=False).result()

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
        call = _in_context if isinstance(fn, Recording) else _in_child_scope
        return self._jobs.put(partial(call, self._context, fn, args, kwargs), needs_place=True)


async def _in_context(
    context: Context,
    fn: Callable[..., Awaitable[R]],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> R:
    return await _checked(fn, call_in(context, fn, *args, **kwargs))


async def _in_child_scope(
    context: Context,
    fn: Callable[..., Awaitable[R]],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> R:
    async with context.open_scope() as scope:
        return await _checked(fn, fn(scope, *args, **kwargs))
    raise CancelledError  # Its scope has caught a cancellation.


def _check_callable(fn: object) -> None:
    if not callable(fn):
        raise InvalidArgumentError(f"a job is an async function or a recording, not {fn!r}")


def _checked(fn: object, returned: Awaitable[R]) -> Awaitable[R]:
    if not inspect.isawaitable(returned):
        raise InvalidArgumentError(f"a job is an async function, but {fn!r} is a plain one")
    return returned
