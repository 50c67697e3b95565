"""The thread that keeps an executor's context open, and its fate at exit and at a fork."""

from __future__ import annotations

import logging
import os
import threading
from concurrent.futures import Future
from functools import partial

from .._backend.system import after_fork
from .._engine.detached import run_own_loop
from .._scopes.context import Context
from .._scopes.scope_base import has_had_tasks, runtime_behind
from .jobs import JobQueue

_log = logging.getLogger("aclasync")


class ContextThread:
    """Opens ``context`` on an event loop of its own, and serves `jobs` there until `end`.

    Nothing here refers to the `Executor`, so one that is dropped can be collected.
    """

    jobs: JobQueue

    def __init__(self, context: Context, max_workers: int) -> None:
        self._context = context
        self._max_workers = max_workers
        self._is_awaited = False  # This says whether a caller will raise what closing does.
        self._errors: list[BaseException] = []  # Closing's error is here until a call raises it.
        self._process = os.getpid()
        self._ended = threading.Event()
        opened: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._serve, args=[opened], name="aclasync executor", daemon=False
        )
        self._thread.start()
        try:
            opened.result()
        except BaseException:
            if opened.exception() is None:  # Ctrl-C has come while it opened.
                self.end(wait=True)
            raise
        _end_at_exit(self)

    def end(
        self, *, wait: bool = False, cancel_waiting: bool = False, interrupt: bool = False
    ) -> None:
        """Close the context once the jobs have ended. Without ``wait``, a finalizer may call this.

        In a forked child it does nothing, since the thread and the context are the parent's.
        """
        if os.getpid() != self._process:
            return
        if wait:
            self.jobs.refuse_on_loop("wait for its shutdown")
            self._is_awaited = True
        if interrupt:
            self.jobs.interrupt_all()
        elif cancel_waiting:
            self.jobs.cancel_waiting()
        self.jobs.close()
        if wait:
            self._join()

    def _join(self) -> None:
        try:
            self._ended.wait()
        except KeyboardInterrupt:
            self.jobs.interrupt_all()
            self._ended.wait()
            raise
        self._thread.join()
        if self._errors:
            raise self._errors.pop()

    def _serve(self, opened: Future[None]) -> None:
        try:
            run_own_loop(partial(self._main, opened))
        except BaseException as error:
            if not opened.done():
                opened.set_exception(error)
            else:
                self._errors.append(error)
                if not self._is_awaited:
                    _log.error("an executor's context failed as it closed", exc_info=error)
        finally:
            _open.discard(self)
            self._ended.set()

    async def _main(self, opened: Future[None]) -> None:
        self.jobs = jobs = JobQueue(self._max_workers)
        context = await self._context.open()
        try:
            await jobs.serve(runtime_behind(context), partial(opened.set_result, None))
            if has_had_tasks(context) and not context.closed:
                await context.finish()
        finally:
            if (has_had_tasks(context) or jobs.was_interrupted) and not context.closed:
                context.cancel_scope.cancel()
            await context.aclose()


# These threads are no daemons, and are told to end once the main thread has. An `atexit` hook would
# come too late, as Python then starts no thread, which closing a context may need.
_open: set[ContextThread] = set()
_exit_watchers: dict[int, threading.Thread] = {}  # Each process has one, under its id.


def _end_at_exit(thread: ContextThread) -> None:
    _open.add(thread)
    if not threading.main_thread().is_alive():
        return  # Another thread has gone on alone, and must shut its executor down or drop it.
    watcher = threading.Thread(target=_watch_for_exit, name="aclasync exit", daemon=True)
    if _exit_watchers.setdefault(os.getpid(), watcher) is watcher:
        watcher.start()


def _watch_for_exit() -> None:
    threading.main_thread().join()
    for thread in _open.copy():
        thread.end()


def _disown_after_fork() -> None:
    while _open:
        _open.pop().jobs.disown()


after_fork(_disown_after_fork)
