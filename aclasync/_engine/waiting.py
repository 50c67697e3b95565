"""How tasks wait for commands: by polling between checkpoints at first, then by sleeping."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import partial, wraps
from time import perf_counter
from typing import Any, TypeVar

from .._core.circles import OpenBlocks
from .._core.command import DONE, HELD, RUNNING, SUBMITTED, Command
from .._core.errors import DeviceLostError, InvalidObjectStateError
from .dispatch import Dispatcher
from .lanes import ThreadLimit
from .loop import Signal, interrupts, will_repeat

T = TypeVar("T")
AsyncFunction = Callable[..., Awaitable[Any]]

GPU_SPIN = 2e-3  # seconds of polling before a task sleeps
CPU_SPIN = 200e-6  # less on a CPU device, whose kernels need the core
_TIGHT_SPIN = 15e-6  # with no checkpoint, for the only command: a tiny one ends sooner than that
_GRACE = 0.25  # what busy work gets to finish after Ctrl-C in a teardown
_CTRL_C = "Ctrl-C came while a teardown waited for running work"
_CLOSING_TIME = 10.0  # the least that the driver gets to close an idle context


class Waiter:
    """The async face of a dispatcher."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        transfer_threads: ThreadLimit | None = None,
        close_timeout: float | None = None,
    ) -> None:
        self.dispatcher = dispatcher
        self.loop = dispatcher.loop
        self.close_timeout = close_timeout
        self.plain_waits = 0  # calls of `aclasync.wait` that use it for pyopencl events
        self.was_interrupted = False  # whether Ctrl-C is what lost the context
        self.spin = CPU_SPIN
        self._transfer_threads = transfer_threads or ThreadLimit("no threads", 0)
        self.blocks = OpenBlocks()
        self._poller: object = None  # the one wait that polls between checkpoints, for all
        self._standing_by: dict[object, Signal] = {}  # waits that can take over from it

    async def wait(
        self, command: Command, goal: int = DONE, deadline: CloseDeadline | None = None
    ) -> None:
        """Wait until ``command`` has reached the state ``goal``. Always a checkpoint."""
        await self.loop.checkpoint()
        if command.state < goal:
            dispatcher = self.dispatcher
            lane = command.lane if command.state == SUBMITTED and not command.deps else None
            dispatcher.poll(lane)
            if command.state == SUBMITTED and len(dispatcher.pending) == 1:
                until = perf_counter() + _TIGHT_SPIN
                while command.state < goal and perf_counter() < until:
                    dispatcher.poll(lane)
            if command.hold is not None and command.state < goal and self.blocks.of_task:
                await self._linger_in_a_block(command, goal, deadline)
            elif command.state < goal:
                await self._linger(command, goal, deadline)

    async def _linger_in_a_block(
        self, command: Command, goal: int, deadline: CloseDeadline | None
    ) -> None:
        """Of the tasks in a circle, the last to begin its wait finds that it is one."""
        self.refuse_if_stuck([command])
        self.blocks.awaited[task := self.loop.task()] = command
        try:
            await self._linger(command, goal, deadline)
        finally:
            del self.blocks.awaited[task]

    async def _linger(self, command: Command, goal: int, deadline: CloseDeadline | None) -> None:
        """Poll for a while, or stand by while another task does; then rely on the watcher."""
        dispatcher, began = self.dispatcher, perf_counter()
        self.loop.check_running()
        signal = command.signal = command.signal or Signal(self.loop)
        ticket = object()
        try:
            while (
                command.state < goal
                and dispatcher.active
                and command.state != RUNNING
                and not self._transfer_threads.running  # they need the GIL, and the cores
                and perf_counter() - began < self.spin
            ):
                if self._poller is None:
                    self._poller = ticket
                if self._poller is ticket:
                    await self.loop.checkpoint()
                    dispatcher.poll()
                    continue
                if deadline is not None and deadline.has_timeout:
                    deadline.arm()  # standing by lasts for as long as others keep polling
                self._standing_by[ticket] = signal
                await signal.wait()
                self._standing_by.pop(ticket, None)
        finally:
            self._standing_by.pop(ticket, None)
            if self._poller is ticket:
                self._poller = None
            if self._poller is None and self._standing_by:
                self._standing_by.popitem()[1].wake()
        if command.state >= goal:
            return
        if deadline is not None:
            deadline.arm()
        if dispatcher.active:
            dispatcher.watcher.hurry(began)
        dispatcher.parked += 1
        try:
            while command.state < goal:
                await signal.wait()
        finally:
            dispatcher.parked -= 1

    async def wait_all(
        self, commands: Collection[Command], deadline: CloseDeadline | None = None
    ) -> None:
        """Wait until all have ended. A checkpoint only if one has not."""
        self.refuse_if_stuck(commands)
        for command in reversed(tuple(commands)):
            if command.state < DONE:
                await self.wait(command, DONE, deadline)

    async def wait_for_outcome(self, command: Command, goal: int = DONE) -> None:
        """`wait`, for a caller who would raise the command's error."""
        command.waiters += 1
        try:
            await self.wait(command, goal)
        finally:
            command.waiters -= 1

    def stuck_on_caller(self, commands: Iterable[Command]) -> dict[Command, Command]:
        """Return those that cannot end before this task leaves a map, each with the one ahead."""
        if not self.blocks.of_task or (task := self.loop.task()) not in self.blocks.of_task:
            return {}
        self.dispatcher.poll()
        return self.blocks.stuck(task, commands)

    def refuse_if_stuck(self, commands: Iterable[Command]) -> None:
        for command, culprit in self.stuck_on_caller(commands).items():
            raise self.blocks.error(self.loop.task(), command, culprit)

    def within_blocks(self) -> Callable[[AsyncFunction], AsyncFunction]:
        """Return a decorator for tasks that the caller's open maps and borrows will wait for."""
        blocks = self.blocks
        tickets = tuple(blocks.of_task.get(self.loop.task(), ())) if blocks.of_task else ()

        def decorate(fn: AsyncFunction) -> AsyncFunction:
            @wraps(fn)
            async def inside(*args: Any, **kwargs: Any) -> Any:
                blocks.join(task := self.loop.task(), tickets)
                try:
                    return await fn(*args, **kwargs)
                finally:
                    blocks.leave(task)

            return inside

        return decorate if tickets else _as_it_is

    async def wait_or_withdraw(self, command: Command, *, must_report: bool = False) -> None:
        """Wait for the caller's own command, which must not outlive the call; raise its error.

        If the wait is interrupted, the command is withdrawn if it is held, and finished if not.
        With ``must_report``, a command that took effect returns normally where it can, and
        leaves the cancellation to the next checkpoint.
        """
        try:
            await self.wait_for_outcome(command)
        except BaseException as interruption:
            if command.state == HELD and not command.must_run:
                self.dispatcher.withdraw(command)
            elif command.state < DONE:
                await self._wait_shielded(command, interruption)
            if not (must_report and command.state == DONE and will_repeat(interruption)):
                raise
        if command.state != DONE:
            raise_outcome(command)

    async def _wait_shielded(self, command: Command, interruption: BaseException) -> None:
        """Wait in spite of ``interruption``, and raise any graver one that comes meanwhile."""
        with CloseDeadline(self) as deadline:
            wait = partial(self.wait_all, [command], deadline)
            outcome = await deadline.wait_shielded(wait, interruption)
        if outcome is not interruption and outcome is not None:
            raise outcome from None

    async def offload(
        self,
        limit: ThreadLimit,
        label: str,
        fn: Callable[[], T],
        undo: Callable[[T], Any] | None = None,
    ) -> T:
        """Call ``fn`` on a thread. If the wait is interrupted, ``undo`` gets its result."""
        results: list[T] = []
        command = Command(label, lambda: results.append(fn()), limit)
        self.dispatcher.place(command)
        try:
            await self.wait(command)
            if command.state != DONE:
                raise_outcome(command)
        except BaseException:

            def discard(command: Command) -> None:
                if results and undo is not None:
                    undo(results.pop())

            if command.state == HELD:
                self.dispatcher.withdraw(command)
            elif command.state < DONE:
                command.on_end = discard
            else:
                discard(command)
            raise
        return results.pop()


def _as_it_is(fn: AsyncFunction) -> AsyncFunction:
    return fn


def raise_outcome(command: Command) -> None:
    """Raise the error of a command that failed or was withdrawn."""
    if command.failure is not None:
        command.failure.see(command.owner)
        if command.error is not None:  # or each waiter would add its frames to the last one's
            is_first = command.error is command.failure.error
            command.error.__traceback__ = command.failure.traceback if is_first else None
    raise command.error or InvalidObjectStateError(
        f"{command.label} was withdrawn before it started, because its scope ended early"
    )


class CloseDeadline:
    """How long one teardown waits for busy work: until ``close_timeout``, or just past Ctrl-C.

    When it runs out, the context is lost, which ends every command.
    """

    __slots__ = ("_armed", "_deadline", "_reason", "_timeout", "_waiter", "on_ctrl_c")

    def __init__(self, waiter: Waiter) -> None:
        self._waiter = waiter
        self._armed = False
        self._reason = ""
        self._deadline = math.inf
        self._timeout = waiter.close_timeout
        self.on_ctrl_c: Callable[[], None] | None = None

    def __enter__(self) -> CloseDeadline:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._armed:
            self._armed = False
            interrupts.discard(self._on_signal)
            self._waiter.dispatcher.watcher.cancel(self._run_out)

    @property
    def has_timeout(self) -> bool:
        return self._timeout is not None

    @property
    def met_ctrl_c(self) -> bool:
        return self._reason == _CTRL_C

    def arm(self) -> None:
        """Start the clock. Put off until a task sleeps, since most teardowns never do."""
        if not self._armed:
            self._armed = True
            interrupts.add(self._on_signal)
            if (timeout := self._timeout) is not None:
                self._set(timeout, f"work was still running after close_timeout={timeout}")

    def extend(self) -> None:
        """Users' work has ended. Start the clock afresh for the driver's own closing."""
        if self._timeout is not None and self._reason != _CTRL_C:
            self.__exit__()
            self._timeout = max(self._timeout, _CLOSING_TIME)

    def notice(self, interruption: BaseException) -> None:
        if isinstance(interruption, KeyboardInterrupt):
            self._interrupted()

    def _interrupted(self) -> None:
        self.arm()
        if self._reason != _CTRL_C:
            self._set(_GRACE, _CTRL_C)
            if self.on_ctrl_c is not None:
                self.on_ctrl_c()

    async def wait_shielded(
        self, wait: Callable[[], Awaitable[None]], caught: BaseException | None
    ) -> BaseException | None:
        """See ``wait`` through in spite of cancellation. Returns what to raise afterwards."""

        async def attempt() -> None:
            try:
                await wait()
            except BaseException as interruption:
                self.arm()
                self.notice(interruption)
                raise

        return await self._waiter.loop.shielded(attempt, caught)

    def _on_signal(self) -> None:
        self._waiter.dispatcher.post(lambda: self._interrupted() if self._armed else None)

    def _set(self, delay: float, reason: str) -> None:
        self._reason, self._deadline = reason, perf_counter() + delay
        self._waiter.dispatcher.watcher.call_later(delay, self._run_out)

    def _run_out(self) -> None:
        self._waiter.dispatcher.post(self._give_up)

    def _give_up(self) -> None:
        if self._armed and perf_counter() >= self._deadline:
            error = DeviceLostError(f"{self._reason}; its memory is left until the process ends")
            self._waiter.was_interrupted |= self._reason == _CTRL_C
            self._waiter.dispatcher.lose(error, abandon=True)
