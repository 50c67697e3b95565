"""An executor's jobs: their futures, and the queue in which they wait for a place."""

from __future__ import annotations

import concurrent.futures
import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, TypeVar

from .._core.errors import ClosedError, InvalidObjectStateError
from .._engine.loop import Loop, is_cancellation

R = TypeVar("R")
T = TypeVar("T")
_log = logging.getLogger("aclasync")
_NOT_AFTER_FORK = "an executor and its jobs do not survive a fork: make one here"


class Job(Future[R]):
    """A call and its outcome. Ctrl-C in a thread that waits for it cancels it."""

    def __init__(self, queue: JobQueue, call: Callable[[], Awaitable[R]]) -> None:
        super().__init__()
        self._queue = queue
        self._call: Callable[[], Awaitable[R]] | None = call
        self._stop: Callable[[], None] | None = None

    def result(self, timeout: float | None = None) -> R:
        return self._wait(super().result, timeout, [self])

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return self._wait(super().exception, timeout, [self])

    def wait_among(self, jobs: Iterable[Job[R]], timeout: float | None) -> None:
        """Wait and raise as `result` does, but have Ctrl-C cancel all of ``jobs``."""
        self._wait(super().result, timeout, jobs)

    def _wait(
        self, wait: Callable[[float | None], T], timeout: float | None, jobs: Iterable[Job[R]]
    ) -> T:
        if not self.done():
            self._queue.refuse_on_loop("wait for a job")
        try:
            return wait(timeout)
        except KeyboardInterrupt:
            self._queue.interrupt(jobs)
            raise

    def interrupt(self) -> None:
        """On the loop, cancel it even if it has begun."""
        if not self.cancel() and self._stop is not None:
            self._stop()

    async def run(self, loop: Loop) -> None:
        call, self._call = self._call, None
        with loop.cancel_scope() as scope:
            self._stop = scope.cancel
            if not self.set_running_or_notify_cancel() or call is None:
                return
            try:
                result = await call()
            except BaseException as error:
                is_cancelled = is_cancellation(error)
                self.set_exception(CancelledError() if is_cancelled else error)
                if not (is_cancelled or threading.main_thread().is_alive()):
                    # The program would otherwise end with a part of its work undone, in silence.
                    _log.error("a job failed after the main thread had ended", exc_info=error)
            else:
                self.set_result(result)

    def disown(self) -> None:
        """In a forked child, fail unless the outcome is known. No callback of the parent's runs."""
        self._condition = threading.Condition()  # A thread that the child lacks may hold the old.
        if self.cancelled() or not self.done():
            Future.__init__(self)
            self.set_exception(InvalidObjectStateError(_NOT_AFTER_FORK))


class JobQueue:
    """Runs jobs as tasks of the loop on which it is made. Any thread may call its plain methods."""

    def __init__(self, places: int) -> None:
        self.was_interrupted = False
        self._loop = Loop()
        self._home = threading.current_thread()
        self._room = places
        self._waiting: deque[Job[Any]] = deque()
        self._unfinished: dict[Job[Any], None] = {}
        self._may_end = self._loop.flag()
        # No job may be sent to the loop once that was told to end. The lock is reentrant because a
        # finalizer calls `close`, and may run in the middle of another call.
        self._lock = threading.RLock()
        self._is_closed = False
        self._is_disowned = False
        self._starts_jobs = True

    def put(self, call: Callable[[], Awaitable[R]], *, needs_place: bool) -> Job[R]:
        if self._is_disowned:
            raise InvalidObjectStateError(_NOT_AFTER_FORK)
        job = Job(self, call)
        with self._lock:
            if self._is_closed:
                raise ClosedError("the executor has been shut down")
            self._unfinished[job] = None
            self._loop.call_soon(partial(self._line_up if needs_place else self._start, job))
        return job

    def close(self) -> None:
        """Take no more jobs, and let `serve` return once the earlier ones have ended."""
        with self._lock:
            self._is_closed = True
            self._loop.call_soon(self._may_end.set)

    def cancel_waiting(self) -> None:
        """Cancel each job that has not begun. None begins from here on."""
        self._starts_jobs = False
        for job in self._unfinished.copy():
            job.cancel()

    def interrupt_all(self) -> None:
        """Cancel those that have begun too, but do not wait for them."""
        self.was_interrupted = True
        self.cancel_waiting()
        for job in self._unfinished.copy():
            self._loop.call_soon(job.interrupt)

    def interrupt(self, jobs: Iterable[Job[Any]]) -> None:
        """Cancel ``jobs``, and wait for those that have begun, which use the caller's arrays."""
        begun = [job for job in jobs if not job.cancel()]
        for job in begun:
            self._loop.call_soon(job.interrupt)
        concurrent.futures.wait(begun)

    def disown(self) -> None:
        """Call this in a forked child, which lacks the loop's thread."""
        self._is_disowned = True
        while self._unfinished:
            self._unfinished.popitem()[0].disown()

    def refuse_on_loop(self, what: str) -> None:
        if threading.current_thread() is self._home and not self._is_disowned:
            raise InvalidObjectStateError(
                f"a job or a callback of an executor cannot {what}, which would block the loop "
                "that runs it: await the function instead"
            )

    # On the loop

    async def serve(self, on_ready: Callable[[], None]) -> None:
        """Run jobs from the call of ``on_ready`` until `close`."""
        async with self._loop.nursery() as self._nursery:
            on_ready()
            await self._may_end.wait()

    def _line_up(self, job: Job[Any]) -> None:
        self._waiting.append(job)
        if self._room:
            self._room -= 1
            self._nursery.start_soon(self._work_off, name="aclasync job")

    def _start(self, job: Job[Any]) -> None:
        self._nursery.start_soon(self._run, job, name="aclasync job")

    async def _work_off(self) -> None:
        while self._waiting:
            await self._run(self._waiting.popleft())
        self._room += 1

    async def _run(self, job: Job[Any]) -> None:
        if not self._starts_jobs:
            job.cancel()
        await job.run(self._loop)
        self._unfinished.pop(job, None)
