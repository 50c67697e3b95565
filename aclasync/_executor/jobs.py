"""An executor's jobs: their futures, and their way from any thread into a window of workers."""

from __future__ import annotations

import concurrent.futures
import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, TypeVar, cast

from .._core.budget import Account
from .._core.errors import ClosedError, InvalidObjectStateError
from .._engine.loop import Loop, is_cancellation
from .._runtime.runtime import Runtime
from .._streams.window import Item, Window, Worker

R = TypeVar("R")
T = TypeVar("T")
_log = logging.getLogger("aclasync")
_NOT_AFTER_FORK = "an executor and its jobs do not survive a fork: make one here"


class Job(Future[R]):
    """A call and its outcome. Ctrl-C in a thread that waits for it cancels it."""

    def __init__(self, queue: JobQueue, call: Callable[[Item], Awaitable[R]]) -> None:
        super().__init__()
        self._queue = queue
        self._call: Callable[[Item], Awaitable[R]] | None = call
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

    async def run(self, item: Item, stop: Callable[[], None]) -> None:
        """``stop`` cancels the calling task's work."""
        call, self._call, self._stop = self._call, None, stop
        try:
            if self.set_running_or_notify_cancel() and call is not None:
                result = await call(item)
                self._stop = None
                self.set_result(result)
        except BaseException as error:
            if self.done():  # A callback of the future has raised.
                raise
            is_cancelled = is_cancellation(error)
            self.set_exception(CancelledError() if is_cancelled else error)
            if not (is_cancelled or threading.main_thread().is_alive()):
                # The program would otherwise end with a part of its work undone, in silence.
                _log.error("a job failed after the main thread had ended", exc_info=error)
        finally:
            self._stop = None

    def disown(self) -> None:
        """In a forked child, fail unless the outcome is known. No callback of the parent's runs."""
        self._condition = threading.Condition()  # A thread that the child lacks may hold the old.
        if self.cancelled() or not self.done():
            Future.__init__(self)
            self.set_exception(InvalidObjectStateError(_NOT_AFTER_FORK))


class JobQueue:
    """Runs jobs as tasks of the loop on which it is made. Any thread may call its plain methods."""

    capacity = 1  # As a `Runner`, it gives each worker one job at a time.

    def __init__(self, places: int) -> None:
        self.was_interrupted = False
        self.loop = Loop()
        self.streams: dict[Callable[[], None], None] = {}  # Each of these ends an open stream.
        self._home = threading.current_thread()
        self._places = places
        self._arrived: deque[Job[Any]] = deque()  # The loop has yet to see these.
        self._will_look = False
        self._running: dict[Item, None] = {}
        self._unfinished: dict[Job[Any], None] = {}
        self._may_end = self.loop.flag()
        # No job may be sent to the loop once that was told to end. The lock is reentrant because a
        # finalizer calls `close`, and may run in the middle of another call.
        self._lock = threading.RLock()
        self._is_closed = False
        self.is_disowned = False
        self._starts_jobs = True

    def put(self, call: Callable[[Item], Awaitable[R]]) -> Job[R]:
        """Have a worker make the call in its turn."""
        with self._lock:
            self._arrived.append(job := self._new_job(call))
            if not self._will_look:
                self._will_look = True
                self.loop.call_soon(self._line_up)
        return job

    def put_beside(self, call: Callable[[], Awaitable[R]]) -> Job[R]:
        """Have a task of its own make the call at once."""
        with self._lock:
            job = self._new_job(lambda item: call())
            self.loop.call_soon(partial(self._start, job))
        return job

    def _new_job(self, call: Callable[[Item], Awaitable[R]]) -> Job[R]:
        self.refuse_after_fork()
        if self._is_closed:
            raise ClosedError("the executor has been shut down")
        self._unfinished[job := Job(self, call)] = None
        return job

    def close(self) -> None:
        """Take no more jobs, and let `serve` return once the earlier ones have ended."""
        with self._lock:
            self._is_closed = True
            self.loop.call_soon(self._may_end.set)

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
            self.loop.call_soon(job.interrupt)

    def interrupt(self, jobs: Iterable[Job[Any]]) -> None:
        """Cancel ``jobs``, and wait for those that have begun, which use the caller's arrays."""
        begun = [job for job in jobs if not job.cancel()]
        for job in begun:
            self.loop.call_soon(job.interrupt)
        concurrent.futures.wait(begun)

    def disown(self) -> None:
        """Call this in a forked child, which lacks the loop's thread."""
        self.is_disowned, self._lock = True, threading.RLock()
        while self._unfinished:
            self._unfinished.popitem()[0].disown()

    def refuse_after_fork(self) -> None:
        if self.is_disowned:
            raise InvalidObjectStateError(_NOT_AFTER_FORK)

    def refuse_on_loop(self, what: str) -> None:
        if threading.current_thread() is self._home and not self.is_disowned:
            raise InvalidObjectStateError(
                f"a job or a callback of an executor cannot {what}, which would block the loop "
                "that runs it: await the function instead"
            )

    # On the loop

    async def serve(self, runtime: Runtime, on_ready: Callable[[], None]) -> None:
        """Run jobs from the call of ``on_ready`` until `close`."""
        self._root = runtime.root
        async with self.loop.nursery() as self._nursery:
            self._window = Window(runtime, self._nursery, self, self._places, self._running)
            on_ready()
            await self._may_end.wait()
            self._line_up()
            self._window.end(cancel=False)
            for leave in tuple(self.streams):
                leave()
        self._window.close()

    def end_with_the_rest(self, leave: Callable[[], None]) -> None:
        """Nobody may be left to take a stream's results, so it must not hold a shutdown up."""
        self.streams[leave] = None
        if self._is_closed:
            leave()

    def _line_up(self) -> None:
        self._will_look = False
        while self._arrived:
            self._window.add(Item(0, self._arrived.popleft()))

    async def run(self, worker: Worker, waiting: deque[Item]) -> None:
        """Jobs may wait for each other, so none is held back for memory. Others make room."""
        item = waiting.popleft()
        job, item.value = cast("Job[Any]", item.value), None
        item.worker, self._running[item] = worker, None
        item.account = Account(self._root.account, is_item=True)
        try:
            await self._run(job, item, worker.cancel_scope.cancel)
        finally:
            del self._running[item]

    def _start(self, job: Job[Any]) -> None:
        self._nursery.start_soon(self._run_beside, job, name="aclasync job")

    async def _run_beside(self, job: Job[Any]) -> None:
        with self.loop.cancel_scope() as scope:
            await self._run(job, Item(0, None), scope.cancel)

    async def _run(self, job: Job[Any], item: Item, stop: Callable[[], None]) -> None:
        if not self._starts_jobs:
            job.cancel()
        await job.run(item, stop)
        self._unfinished.pop(job, None)
