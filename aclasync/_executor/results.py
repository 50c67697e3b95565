"""`Executor.stream`: a stream's results, on their way from the loop to a thread that blocks."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from queue import SimpleQueue
from types import TracebackType
from typing import Any, Generic, Self, TypeVar, cast

from .._core.errors import ClosedError, InvalidObjectStateError
from .._engine.loop import CancelScope
from .._engine.reporting import combine
from .._streams.pipeline import Pipeline, report_unreached
from .._streams.stream import Stream, pipeline_of
from .jobs import Job, JobQueue

R = TypeVar("R")
_END = object()


class Results(Generic[R]):
    """What `Executor.stream` returns: enter it with ``with``, then iterate over it."""

    def __init__(self, jobs: JobQueue, make_stream: Callable[[], Stream[R]]) -> None:
        self._jobs = jobs
        self._make_stream = make_stream
        self._outcomes: SimpleQueue[tuple[object, BaseException | None]] = SimpleQueue()
        self._job: Job[None] | None = None
        self._has_opened = False
        self._opened_or_ended = threading.Event()
        self._is_closed = False
        self._is_reported = False  # The job's own error was raised in the place of a result.
        self._is_complete = False  # Every result was passed on.
        self._delivered = 0
        self._taken: list[None] = []  # A list changes atomically, and a number does not.
        self._will_free = False
        self._pipeline: Pipeline | None = None
        self._passing: CancelScope | None = None

    def __enter__(self) -> Self:
        self._jobs.refuse_on_loop("open a stream of it")
        if self._job is not None or self._is_closed:
            raise InvalidObjectStateError("this stream was entered before: call stream() again")
        self._job = job = self._jobs.put_beside(self._serve)
        job.add_done_callback(self._note_end)
        try:
            self._opened_or_ended.wait()
        except KeyboardInterrupt:
            self._jobs.interrupt([job])
            raise
        if not self._has_opened:
            job.result()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # The job has this among its callbacks, and a cycle would keep the input until a collection.
        job, self._job, self._is_closed = self._job, None, True
        if job is None or self._jobs.is_disowned:
            return  # The stream has ended already, or is the parent's to end.
        self._jobs.loop.call_soon(self._leave)
        failure = None if job.cancelled() else job.exception()
        rest = [self._outcomes.get() for _ in range(self._outcomes.qsize())]
        unreached = [
            (index, outcome)
            for index, (result, outcome) in enumerate(rest, self._delivered)
            if outcome is not None and result is not _END
        ]
        report_unreached(unreached, error)
        if failure is None or self._is_reported or isinstance(failure, CancelledError):
            return
        if (outcome := combine(error, [failure])) is not error:
            raise outcome or failure

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> R:
        if self._is_closed:
            raise ClosedError("the stream has ended: iterate inside its `with` block")
        if self._job is None:
            raise InvalidObjectStateError("write `with executor.stream(...) as results:` first")
        self._jobs.refuse_after_fork()
        self._jobs.refuse_on_loop("wait for a stream's result")
        result, error = self._outcomes.get()
        if result is _END:
            self._outcomes.put((_END, None))
            if error is None:
                raise StopIteration
            self._is_reported = True
        else:
            self._delivered += 1
            self._taken.append(None)
            if not self._will_free:
                self._will_free = True
                self._jobs.loop.call_soon(self._free_places)
        if isinstance(error, StopIteration):
            raise RuntimeError("a stream's item raised StopIteration") from error
        if error is not None:
            raise error
        return cast("R", result)

    # On the loop

    async def _serve(self) -> None:
        """Pass each result on as soon as it is ready. It keeps its place until it is taken."""
        async with self._make_stream() as stream:
            self._pipeline = pipeline = pipeline_of(stream)
            with self._jobs.loop.cancel_scope() as self._passing:
                self._jobs.end_with_the_rest(self._leave)
                self._has_opened = True
                self._opened_or_ended.set()
                while True:
                    try:
                        self._outcomes.put((await pipeline.next(), None))
                    except StopAsyncIteration:
                        self._is_complete = True
                        return
                    except Exception as error:
                        self._outcomes.put((None, error))
                    pipeline.lent += 1

    def _free_places(self) -> None:
        assert self._pipeline is not None
        self._will_free, count = False, len(self._taken)
        del self._taken[:count]
        self._pipeline.lent -= count
        self._pipeline.room.wake()

    def _leave(self) -> None:
        self._jobs.streams.pop(self._leave, None)
        if self._passing is not None:
            self._passing.cancel()

    def _note_end(self, job: Any) -> None:
        error = None if job.cancelled() else job.exception()
        if not self._is_complete and (error is None or isinstance(error, CancelledError)):
            error = ClosedError("the executor was shut down before its stream had ended")
        self._outcomes.put((_END, error))
        self._opened_or_ended.set()
