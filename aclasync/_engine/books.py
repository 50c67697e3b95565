"""How calls end: the one loop that acts on what the order lists, and the loss of a context.

Everything here runs on the loop's thread and never waits.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from .._core import failures
from .._core.command import NOTHING, Command, Completion, Point, Use
from .._core.errors import DeviceLostError
from .._core.order import Order
from .._core.states import DONE, FAILED, RUNNING
from .inbox import Inbox
from .supervisor import Supervisor
from .trace import Trace


class Books:
    """The base of `Dispatcher`, which adds how calls start."""

    inbox: Inbox

    def __init__(self, order: Order, supervisor: Supervisor, trace: Trace | None) -> None:
        self.order = order
        self.trace = trace
        self.is_busy = False  # The books are open, further up the stack.
        self.is_observed = False
        self.abandoned = False  # Busy work was given up on, and may still be running.
        self.keep_alive: list[object] = []  # Work that a loss has cut off may still touch these.
        self.left_running: list[Completion] = []  # The driver had these at the loss.
        self._supervisor = supervisor
        self._later: deque[Callable[[], object]] = deque()
        self._knows_loss = False

    def _start(self, command: Command) -> None:
        raise NotImplementedError

    def later(self, fn: Callable[[], object]) -> None:
        """Call ``fn`` as soon as the books are in order, which may be now."""
        self._later.append(fn)
        self._settle()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Start no command, and make no put-off call, until the block ends."""
        was_busy, self.is_busy = self.is_busy, True
        try:
            yield
        finally:
            self.is_busy = was_busy
            self._settle()

    def _settle(self) -> None:
        """Clear up after what has ended, start what is ready, and make the put-off calls."""
        if self.is_busy:
            return
        order = self.order
        self.is_busy = True
        try:
            while order.fault is None:
                if order.ended:
                    self._clear_up(order.ended.popleft())
                elif order.loss is not None and not self._knows_loss:
                    self._fail_all()
                elif order.ready:
                    self._start(order.ready.popleft())
                elif order.unused:
                    order.unused.popleft().settle()
                elif self._later:
                    self._later.popleft()()
                else:
                    break
        except BaseException as fault:
            order.fault = fault
        self.is_busy = False
        if order.fault is not None:
            self._break_down()

    def retry(self, command: Command) -> None:
        """Start a command again that was put off."""
        self.order.ready.append(command)
        self._settle()

    def finish(self, command: Command, error: BaseException | None = None) -> None:
        """End a command that the driver does not have, unless it has ended already."""
        if command.state < DONE:
            command.error = error
            self.later(partial(self._retire, command))

    def _retire(self, point: Point) -> None:
        if point.state >= DONE:
            return
        order, step = self.order, point.step
        is_sound = step is not None and point.error is None and order.loss is None
        if step is not None and is_sound and not (order.spoiled and failures.cause(point)):
            try:
                step.complete()
            except Exception as error:
                point.error = error
        order.retire(point)

    def withdraw(self, command: Command, spoiled: Sequence[Use] = ()) -> None:
        """See `Order.withdraw`."""
        try:
            self.order.withdraw(command, spoiled)
        except BaseException as fault:
            self.order.fault = fault
        self._settle()

    def _clear_up(self, point: Point) -> None:
        """Tell the world outside the books that a call has ended."""
        if point.signal is not None:
            point.signal.wake()
        if point.state == FAILED:
            self._supervisor.report(point)
        if isinstance(point, Command):
            step, point.action, point.step, point.queue = point.step, NOTHING, None, None
            if step is not None:
                step.release()
        if self.is_observed:
            self._supervisor.note_end(point)
        if self.trace is not None:
            self.trace.ended(point)

    # Losing the context

    def lose(self, error: DeviceLostError, *, abandon: bool = False) -> None:
        """Fail everything. With ``abandon``, do not even wait for threads."""
        self.order.lose(error, "the context")
        self.abandoned |= abandon
        self.later(self._fail_all)

    def _fail_all(self) -> None:
        for point in self._let_all_go():
            self._retire(point)

    def _let_all_go(self) -> list[Point]:
        """Stop watching the driver, and return the calls that a lost context ends at once."""
        order = self.order
        self._knows_loss = True
        self._supervisor.report_loss()
        points = [point for lane in order.context.active for point in lane.calls]
        self.left_running += self._stop_watching()
        points = [point for point in points if point.state < DONE]
        commands = [*order.pending, *order.internal]
        points += [c for c in commands if self.abandoned or not _is_on_a_thread(c)]
        self.keep_alive += [(point.action, point.step) for point in points]
        return points

    def _stop_watching(self) -> list[Completion]:
        """Forget all that the driver has, and return its events."""
        raise NotImplementedError

    def break_down(self, fault: BaseException) -> None:
        """Lose the context to an unexpected error, after which the books cannot be trusted."""
        self.order.fault = fault
        self._settle()

    def _break_down(self) -> None:
        order, fault = self.order, self.order.fault
        error = DeviceLostError(f"aclasync's bookkeeping was cut short by {fault!r}")
        error.__cause__ = fault
        order.lose(error, "the context")
        points = self._let_all_go()
        order.end_unconditionally(points)
        for point in points:
            if point.signal is not None:
                point.signal.wake()
        order.fault, self.inbox.is_nudged = None, False
        if self.inbox.calls or self._later or order.ready or order.ended or order.unused:
            self.inbox.post()
        if fault is not None and not isinstance(fault, Exception):
            raise fault


def _is_on_a_thread(command: Command) -> bool:
    return command.state == RUNNING and command.place is not None and command.duration is None
