"""The kinds of step that the dispatcher can carry out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Final, Generic, TypeVar

from .._backend.calls import Call
from .._backend.protocol import NewEvents
from .._core.command import Action, Command, Place, Point, Step
from .._core.costs import Work
from .._core.errors import AclError
from .._core.urgency import Turns
from .lanes import PLAIN, Lane

T = TypeVar("T")

# What `DeviceStep.prepare` may say.
QUICK: Final = 0  # The loop makes the driver calls.
SLOW: Final = 1  # They may block, so a thread makes them.
PUT_OFF: Final = 2  # The command stays held until `Dispatcher.retry` is called for it.


class DeviceStep(Step):
    """Work for a driver queue: its own ``lane`` if it has one, and else that of its call."""

    lane: Lane | None = None
    pace = PLAIN
    borrows = False  # It wants to be told of its point by `sent`.

    def cost(self) -> Work | None:
        """Return what its time depends on, or ``None`` if it is too brief for a backlog."""
        return None

    def prepare(self, command: Command, lane: Lane) -> int:
        """For a held command whose lane has room, get what `enqueue` needs and say how to call it.

        The usual call goes straight to `enqueue`.
        """
        return QUICK

    def enqueue(self, lane: Lane, events: NewEvents) -> int:
        """With the gate held, make the driver calls and return their number.

        Unless it was prepared, it may do nothing and return 0. Its call is then held.
        """
        raise NotImplementedError

    def sent(self, point: Point) -> None:
        """Give back what its next user can have by following ``point``."""

    def tries_again(self) -> bool:
        """The driver has refused it. Say whether to start it once more."""
        return False


class DeviceAction(Action, DeviceStep):
    """An action that is its own step, and so can go to the driver at its call."""

    def begin(self) -> Step | None:
        return self


class CutShort(Exception):
    """The driver has taken ``count`` calls of a step, and then refused one with ``error``."""

    def __init__(self, count: int, error: AclError) -> None:
        self.count = count
        self.error = error


def enqueue_all(calls: Iterable[Call], lane: Lane, events: NewEvents) -> int:
    """Gated. Enqueue ``calls`` one behind the other, and return their number."""
    driver, queue, count = lane.driver, lane.queue, 0
    try:
        for call in calls:
            if lane.out_of_order and count:
                driver.follow(queue, ())
            call.enqueue(driver, queue, events)
            count += 1
    except AclError as error:
        if count:
            raise CutShort(count, without_frames(error)) from None
        raise
    return count


ErrorT = TypeVar("ErrorT", bound=BaseException)


def without_frames(error: ErrorT) -> ErrorT:
    """Return the error of a driver call, without the frames that would keep its objects alive."""
    error.__traceback__ = error.__context__ = None
    return error


class ThreadLimit(Place):
    """A limit on how many commands of one kind have a thread at a time."""

    def __init__(
        self, name: str, share: int, *, repeatable: bool = False, is_strict: bool = True
    ) -> None:
        super().__init__(name)
        self.repeatable = repeatable  # Its commands may be run again if they found no memory.
        self.is_strict = is_strict  # Otherwise less urgent commands do not count towards it.
        self.share = share
        self.running = 0
        self.running_at: Counter[int] = Counter()  # This has them by their priority.
        self.waiting = Turns()

    def has_room(self, priority: int) -> bool:
        if self.running < self.share or self.is_strict:
            return self.running < self.share
        return sum([n for level, n in self.running_at.items() if level >= priority]) < self.share


class ThreadStep(Step):
    """Work for a thread."""

    priority = 0  # This is its command's, as that got its thread.

    def __init__(self, limit: ThreadLimit) -> None:
        self.limit = limit

    def run(self) -> None:
        """On a worker."""
        raise NotImplementedError

    def sequel(self) -> Step | None:
        """On the loop, after `run`, return the step that takes over if the work goes on."""
        return None


class Grant(Step):
    """Leaves its command running until somebody resumes it, as a map does."""


class Parts(DeviceStep):
    """Work that is done by commands of aclasync's own, until somebody finishes its command."""

    is_put_off = False  # Its command stays held, until this has it run by `Dispatcher.run`.


class Preamble(Step):
    """Gathers what a command needs before its real step, which then gives that back."""

    def advance(self, command: Command) -> Step | None:
        """Return the real step, or else see that `Dispatcher.retry` is called for the command."""
        raise NotImplementedError

    def move_up(self, command: Command) -> None:
        """The command has become more urgent while it waits."""


class Job(ThreadStep, Generic[T]):
    """One of aclasync's own calls on a thread. Its ``results`` get what the call returns."""

    def __init__(self, limit: ThreadLimit, fn: Callable[[], T]) -> None:
        super().__init__(limit)
        self._fn = fn
        self.results: list[T] = []
        self.undo: Callable[[T], object] | None = None  # It gets a result that nobody wants.

    def run(self) -> None:
        self.results.append(self._fn())

    def release(self) -> None:
        if self.undo is not None and self.results:
            self.undo(self.results.pop())


class Once(Action):
    """One of aclasync's own actions, which uses no bytes and has its step from the start."""

    def __init__(self, label: str, step: Step) -> None:
        super().__init__(label)
        self._step = step

    def begin(self) -> Step:
        return self._step
