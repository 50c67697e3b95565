"""How tasks wait for commands: by polling between checkpoints at first, then by sleeping."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from ._command import DONE, HELD, RUNNING, SUBMITTED, Command, behind
from ._dispatch import Dispatcher
from ._errors import DeviceLostError, InvalidObjectStateError
from ._lanes import Crew
from ._loop import Signal, interrupts, will_repeat

T = TypeVar("T")

GPU_SPIN = 2e-3  # seconds of polling before a task sleeps
CPU_SPIN = 200e-6  # less on a CPU device, whose kernels need the core
_TIGHT_SPIN = 15e-6  # with no checkpoint, for the only command: a tiny one ends sooner than that
_GRACE = 0.25  # what busy work gets to finish after Ctrl-C in a teardown
_CTRL_C = "Ctrl-C came while a teardown waited for running work"
_CLOSING_TIME = 10.0  # the least that the driver gets to close an idle context


class Waiter:
    """The async face of a dispatcher."""

    def __init__(
        self, dispatcher: Dispatcher, movers: Crew | None = None, close_timeout: float | None = None
    ) -> None:
        self.dispatcher = dispatcher
        self.loop = dispatcher.loop
        self.close_timeout = close_timeout
        self.plain_waits = 0  # calls of `aclasync.wait` that use it for pyopencl events
        self.was_interrupted = False  # whether Ctrl-C is what lost the context
        self.spin = CPU_SPIN
        self._movers = movers or Crew("no threads", 0)
        # The `async with` maps and borrows that each task has open.
        self.own_maps: dict[object, list[Command]] = {}
        self._poller: object = None  # the one wait that polls between checkpoints, for all
        self._standing_by: dict[object, Signal] = {}  # waits that can take over from it

    async def wait(
        self, command: Command, goal: int = DONE, patience: Patience | None = None
    ) -> None:
        """Wait until ``command`` has reached the state ``goal``. Always a checkpoint."""
        await self.loop.checkpoint()
        if command.state < goal:
            dispatcher = self.dispatcher
            lane = command.lane if command.state == SUBMITTED and not command.deps else None
            dispatcher.poll(lane)
            if command.state == SUBMITTED and len(dispatcher.pending) == 1:
                deadline = perf_counter() + _TIGHT_SPIN
                while command.state < goal and perf_counter() < deadline:
                    dispatcher.poll(lane)
            if command.state < goal:
                await self._linger(command, goal, patience)

    async def _linger(self, command: Command, goal: int, patience: Patience | None) -> None:
        """Poll for a while, or stand by while another task does; then rely on the watcher."""
        dispatcher, began = self.dispatcher, perf_counter()
        self.loop.check_running()
        if command.state == HELD and self.own_maps:
            self.refuse_own_map([command])
        signal = command.signal = command.signal or Signal(self.loop)
        ticket = object()
        try:
            while (
                command.state < goal
                and dispatcher.active
                and command.state != RUNNING
                and not self._movers.running  # they need the GIL, and the cores
                and perf_counter() - began < self.spin
            ):
                if self._poller is None:
                    self._poller = ticket
                if self._poller is ticket:
                    await self.loop.checkpoint()
                    dispatcher.poll()
                    continue
                if patience is not None and patience.has_timeout:
                    patience.arm()  # standing by lasts for as long as others keep polling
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
        if patience is not None:
            patience.arm()
        if dispatcher.active:
            dispatcher.watcher.hurry(began)
        dispatcher.parked += 1
        try:
            while command.state < goal:
                await signal.wait()
        finally:
            dispatcher.parked -= 1

    async def wait_all(
        self, commands: Collection[Command], patience: Patience | None = None
    ) -> None:
        """Wait until all have ended. A checkpoint only if one has not."""
        if self.own_maps:
            self.refuse_own_map(commands)
        for command in reversed(tuple(commands)):
            if command.state < DONE:
                await self.wait(command, DONE, patience)

    def stuck_on_caller(self) -> set[Command]:
        """Return the commands that cannot start before this task leaves one of its maps."""
        maps = self.own_maps.get(self.loop.task()) if self.own_maps else None
        if not maps:
            return set()
        self.dispatcher.poll()
        return behind([command for command in maps if command.state < DONE])

    def refuse_own_map(self, commands: Collection[Command]) -> None:
        stuck = self.stuck_on_caller()
        for command in commands if stuck else ():
            if command in stuck:
                raise self.own_map_error(command)

    def own_map_error(self, command: Command) -> InvalidObjectStateError:
        maps = self.own_maps[self.loop.task()]
        culprit = next((m for m in maps if command in behind([m])), maps[0])
        return InvalidObjectStateError(
            f"this task would wait for ever: {command.label} is held by {culprit.label}, "
            "which the same task has open. Leave that `async with` block first"
        )

    async def see_through(self, command: Command, *, must_report: bool = False) -> None:
        """Wait for the caller's own command, which must not outlive the call; raise its error.

        If the wait is interrupted, the command is withdrawn if it is held, and finished if not.
        With ``must_report``, a command that took effect returns normally where it can, and
        leaves the cancellation to the next checkpoint.
        """
        try:
            await self.wait(command)
        except BaseException as interruption:
            if command.state == HELD and not command.vital:
                self.dispatcher.withdraw(command)
            elif command.state < DONE:
                await self._outlast(command, interruption)
            if not (must_report and command.state == DONE and will_repeat(interruption)):
                raise
        if command.state != DONE:
            raise_outcome(command)

    async def _outlast(self, command: Command, interruption: BaseException) -> None:
        """Wait in spite of ``interruption``, and raise any graver one that comes meanwhile."""
        with Patience(self) as patience:
            wait = partial(self.wait_all, [command], patience)
            outcome = await patience.outlast(wait, interruption)
        if outcome is not interruption and outcome is not None:
            raise outcome from None

    async def offload(
        self, crew: Crew, label: str, fn: Callable[[], T], undo: Callable[[T], Any] | None = None
    ) -> T:
        """Call ``fn`` on a thread. If the wait is interrupted, ``undo`` gets its result."""
        results: list[T] = []
        command = Command(label, lambda: results.append(fn()), crew)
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
                command.then = discard
            else:
                discard(command)
            raise
        return results.pop()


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


class Patience:
    """How long one teardown waits for busy work: until ``close_timeout``, or just past Ctrl-C.

    When it runs out, the context is lost, which ends every command.
    """

    __slots__ = ("_armed", "_deadline", "_reason", "_timeout", "_waiter")

    def __init__(self, waiter: Waiter) -> None:
        self._waiter = waiter
        self._armed = False
        self._reason = ""
        self._deadline = math.inf
        self._timeout = waiter.close_timeout

    def __enter__(self) -> Patience:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._armed:
            self._armed = False
            interrupts.discard(self._on_signal)
            self._waiter.dispatcher.watcher.cancel(self._run_out)

    @property
    def has_timeout(self) -> bool:
        return self._timeout is not None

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

    async def outlast(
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
