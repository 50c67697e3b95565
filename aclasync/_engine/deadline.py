"""How long a teardown waits for work that it cannot stop."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from time import perf_counter

from .._core.errors import DeviceLostError
from .dispatch import Dispatcher
from .loop import interrupts

_GRACE = 0.25  # Busy work gets this many seconds to finish after Ctrl-C in a teardown.
_CTRL_C = "Ctrl-C came while a teardown waited for running work"
_CLOSING_TIME = 10.0  # The driver gets at least this many seconds to close an idle context.


class CtrlCLoss(DeviceLostError):
    """The context was lost because the user would wait no longer."""


class CloseDeadline:
    """How long one teardown waits for busy work: until ``close_timeout``, or just past Ctrl-C.

    When it runs out, the context is lost, which ends every command.
    """

    __slots__ = ("_armed", "_deadline", "_dispatcher", "_reason", "_timeout", "on_ctrl_c")

    def __init__(self, dispatcher: Dispatcher, timeout: float | None) -> None:
        self._dispatcher = dispatcher
        self._armed = False
        self._reason = ""
        self._deadline = math.inf
        self._timeout = timeout
        self.on_ctrl_c: Callable[[], None] | None = None

    def __enter__(self) -> CloseDeadline:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._armed:
            self._armed = False
            interrupts.discard(self._on_signal)
            self._dispatcher.watcher.cancel(self._run_out)

    @property
    def has_timeout(self) -> bool:
        return self._timeout is not None

    @property
    def met_ctrl_c(self) -> bool:
        return self._reason == _CTRL_C

    def arm(self) -> None:
        """Start the clock. That is put off until a task sleeps, since most teardowns never do."""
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

        return await self._dispatcher.loop.shielded(attempt, caught)

    def _on_signal(self) -> None:
        self._dispatcher.inbox.post(lambda: self._interrupted() if self._armed else None)

    def _set(self, delay: float, reason: str) -> None:
        self._reason, self._deadline = reason, perf_counter() + delay
        self._dispatcher.watcher.call_later(delay, self._run_out)

    def _run_out(self) -> None:
        self._dispatcher.inbox.post(self._give_up)

    def _give_up(self) -> None:
        if self._armed and perf_counter() >= self._deadline:
            kind = CtrlCLoss if self.met_ctrl_c else DeviceLostError
            error = kind(f"{self._reason}; its memory is left until the process ends")
            self._dispatcher.lose(error, abandon=True)
