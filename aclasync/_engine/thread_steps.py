"""Gives threads to the commands that need one, within their limits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import perf_counter

from .._core.command import Command, Step
from .._core.errors import OutOfMemoryError
from .._core.states import HELD, RUNNING
from .books import Books
from .steps import ThreadLimit, ThreadStep
from .supervisor import Supervisor
from .threads import Workers


class ThreadSteps:
    """``run`` and ``resume`` are the dispatcher's."""

    def __init__(
        self,
        books: Books,
        supervisor: Supervisor,
        workers: Workers,
        run: Callable[[Command], None],
        resume: Callable[[Command, Step], None],
    ) -> None:
        self._books = books
        self._supervisor = supervisor
        self._workers = workers
        self._run = run
        self._resume = resume

    def add(self, command: Command, limit: ThreadLimit) -> None:
        command.place = limit
        limit.backlog.append(command)
        self._feed(limit)

    def _feed(self, limit: ThreadLimit) -> None:
        while limit.backlog and limit.running < limit.share:
            command = limit.backlog.popleft()
            if command.state == HELD and isinstance(command.step, ThreadStep):
                try:
                    self._workers.run(partial(self._work, command, command.step))
                except RuntimeError as error:  # The system has no more threads.
                    self._books.finish(command, error)
                else:
                    limit.running += 1
                    self._run(command)

    def _work(self, command: Command, step: ThreadStep) -> None:
        """On a worker."""
        error, limit, began = None, step.limit, perf_counter()
        try:
            step.run()
        except BaseException as caught:
            error = caught
        del step  # The error's traceback keeps this frame.
        seconds = perf_counter() - began
        self._books.inbox.post(partial(self._worked, command, limit, error, seconds))

    def _worked(
        self, command: Command, limit: ThreadLimit, error: BaseException | None, seconds: float
    ) -> None:
        limit.running -= 1
        is_wanted = command.state == RUNNING and self._books.order.loss is None
        lacks_memory = is_wanted and limit.repeatable and isinstance(error, OutOfMemoryError)
        if lacks_memory and self._supervisor.retry_later(command):
            command.become(HELD)
            command.must_run = True  # It may have written a part.
        else:
            command.duration, step = seconds, command.step
            goes_on = is_wanted and error is None
            if goes_on and isinstance(step, ThreadStep) and (sequel := step.sequel()):
                self._resume(command, sequel)
            else:
                self._books.finish(command, error)
        self._feed(limit)
