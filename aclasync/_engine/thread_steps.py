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
from .threads import Workers, on_this_thread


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
        limit.waiting.add(command)
        self.feed(limit)

    def move_up(self, command: Command) -> None:
        """If it waits for a thread, it does so with its present priority from now on."""
        if isinstance(limit := command.place, ThreadLimit) and command in limit.waiting:
            limit.waiting.add(command)
            self._books.inbox.post(partial(self.feed, limit))

    def feed(self, limit: ThreadLimit) -> None:
        while (first := limit.waiting.first()) is not None and limit.has_room(first.priority):
            command = limit.waiting.pop()
            if isinstance(step := command.step, ThreadStep):
                step.priority = command.priority
                earlier, command.duration = command.duration or 0.0, None
                try:
                    self._workers.run(partial(self._work, command, step, earlier))
                except RuntimeError as error:  # The system has no more threads.
                    self._books.finish(command, error)
                else:
                    limit.running += 1
                    limit.running_at[step.priority] += 1
                    self._run(command)
            else:  # It has let go of its tensors while it waited.
                self._books.retry(command)

    def _work(self, command: Command, step: ThreadStep, earlier: float) -> None:
        """On a worker. The command's steps before this one have taken ``earlier`` seconds."""
        error, limit, priority, began = None, step.limit, step.priority, perf_counter()
        on_this_thread.priority = priority
        try:
            step.run()
        except BaseException as caught:
            error = caught
        seconds = earlier + perf_counter() - began
        report = partial(self._worked, command, limit, priority, error, seconds)
        del command, step, error  # The error's traceback keeps this frame.
        self._books.inbox.post(report)
        del report

    def _worked(
        self,
        command: Command,
        limit: ThreadLimit,
        priority: int,
        error: BaseException | None,
        seconds: float,
    ) -> None:
        limit.running -= 1
        limit.running_at[priority] -= 1
        if not limit.running_at[priority]:
            del limit.running_at[priority]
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
        self.feed(limit)
