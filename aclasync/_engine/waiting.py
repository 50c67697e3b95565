"""How tasks wait for calls: by polling tightly, then between yields, and then by sleeping."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from functools import partial, wraps
from time import perf_counter, sleep
from typing import ParamSpec, TypeVar, cast

from .._core.circles import OpenMaps
from .._core.command import Command, Point
from .._core.errors import InvalidObjectStateError
from .._core.states import DONE, HELD, RUNNING, SUBMITTED
from .deadline import CloseDeadline
from .dispatch import Dispatcher
from .lanes import Lane
from .long_waits import LongWaits
from .loop import Signal, will_repeat
from .steps import Job, Parts, ThreadLimit

T = TypeVar("T")
P = ParamSpec("P")

GPU_SPIN = 2e-3  # A task polls for this many seconds before it sleeps.
CPU_SPIN = 200e-6  # It is less on a CPU device, whose kernels need the core.
# If no other task has work, a call is polled for this long with no yield, since a small one ends
# by then.
_TIGHT_SPIN = 45e-6
# After that, the task lets go of the GIL between polls. The system rounds this up to some tens of
# microseconds, which another thread needs to take the GIL. A mere yield would starve that thread.
_NAP = 1e-6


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
        self.is_on_cpu = True  # The device's kernels need the cores that the loop runs on.
        self._transfer_threads = transfer_threads or ThreadLimit("no threads", 0)
        self.maps = OpenMaps()
        self.awaiting: dict[object, Point] = {}  # Each task that sleeps on a call has it here.
        self._long_waits = LongWaits(dispatcher, self.maps)
        self._poller: object = None  # the one wait that polls between checkpoints, for all
        self._standing_by: dict[object, Signal] = {}  # waits that can take over from it

    def deadline(self) -> CloseDeadline:
        return CloseDeadline(self.dispatcher, self.close_timeout)

    async def wait(
        self,
        point: Point,
        goal: int = DONE,
        deadline: CloseDeadline | None = None,
        would_raise: bool = False,
    ) -> None:
        """Wait until a call has reached the state ``goal``. Always a point of cancellation.

        With ``would_raise``, the caller raises the call's error, so that need not be logged.
        """
        point.waiters += would_raise
        try:
            await self.loop.pause()
            while point.state < goal and not self.poll_briefly(point, goal):
                await self._wait_on(point, goal, deadline)
        finally:
            point.waiters -= would_raise

    async def wait_until_running(self, command: Command) -> None:
        """Wait for the turn of a command that runs for as long as its caller likes."""
        await self.wait(command, RUNNING, would_raise=True)
        if command.state != RUNNING:
            _raise_own(command)

    def poll_briefly(self, point: Point, goal: int = DONE) -> bool:
        """Poll once, or for a moment if no other task has work. Say whether that was enough."""
        dispatcher = self.dispatcher
        if point.state == SUBMITTED:
            if point.number > (lane := cast("Lane", point.place)).marked:
                dispatcher.mark(point)
            dispatcher.poll_lane(lane)
            if point.state < goal and self.loop.is_idle and not self._is_behind_a_backlog(point):
                until = perf_counter() + _TIGHT_SPIN
                while point.state < goal and perf_counter() < until:
                    dispatcher.poll_lane(lane)
        else:
            if point.obstacle in dispatcher.foreign.watches:
                dispatcher.foreign.collect_one(point.obstacle)
            dispatcher.poll()
            if self.loop.is_idle and point.obstacle is None and self._may_poll(point):
                until = perf_counter() + _TIGHT_SPIN
                while point.state < goal and perf_counter() < until:
                    dispatcher.poll()
        return point.state >= goal

    def _wait_on(self, point: Point, goal: int, deadline: CloseDeadline | None) -> Awaitable[None]:
        if point.obstacle is None:
            return self._linger(point, goal, deadline)
        return self._linger_behind_an_obstacle(cast("Command", point), goal, deadline)

    def _may_poll(self, point: Point) -> bool:
        """Whether the device may end it soon, and no transfer threads need the GIL and cores."""
        dispatcher = self.dispatcher
        if point.state == RUNNING and not (point.obstacle or isinstance(point.step, Parts)):
            return False
        if self._is_behind_a_backlog(point):
            return False
        has_work = dispatcher.active or dispatcher.foreign.watches
        return bool(has_work) and not self._transfer_threads.running

    def _is_behind_a_backlog(self, point: Point) -> bool:
        """Whether polling would gain it nothing, or take a core from a CPU device that is busy."""
        if (sharing := self.dispatcher.sharing) is None:
            return False
        if self.is_on_cpu:
            return sharing.has_waiting
        return point.state < SUBMITTED and sharing.holds_back(cast("Command", point).priority)

    async def _linger_behind_an_obstacle(
        self, command: Command, goal: int, deadline: CloseDeadline | None
    ) -> None:
        """Of the tasks in a circle, the last to begin its wait finds that it is one."""
        self.refuse_if_stuck([command])
        self._long_waits.look_later()
        with self.maps.waiting(self.loop.task(), command):
            await self._linger(command, goal, deadline)

    async def _linger(self, point: Point, goal: int, deadline: CloseDeadline | None) -> None:
        """Poll for a while, or stand by while another task does; then rely on the watcher.

        It returns early once the call may have a new obstacle, which its caller must look at.
        """
        dispatcher, loop = self.dispatcher, self.loop
        loop.check_running()
        signal = point.signal if isinstance(point.signal, Signal) else Signal(loop)
        point.signal, point.is_watched = signal, True
        ticket, began, late_holds = object(), perf_counter(), dispatcher.late_holds
        try:
            while point.state < goal and self._may_poll(point):
                if perf_counter() - began >= (CPU_SPIN if self.is_on_cpu else GPU_SPIN):
                    break
                if self._poller is None:
                    self._poller = ticket
                if self._poller is ticket:
                    await loop.give_way()
                    has_news = dispatcher.poll() or point.state >= goal
                    if loop.is_idle and not has_news:
                        sleep(_NAP)  # noqa: ASYNC251
                        has_news = dispatcher.poll()
                    if has_news and dispatcher.is_observed:
                        began = perf_counter()  # Each move of memory needs the loop to go on.
                    continue
                if deadline is not None and deadline.has_timeout:
                    deadline.arm()  # Standing by lasts for as long as others keep polling.
                self._standing_by[ticket] = signal
                await signal.wait()
                self._standing_by.pop(ticket, None)
        finally:
            self._standing_by.pop(ticket, None)
            if self._poller is ticket:
                self._poller = None
            if self._poller is None and self._standing_by:
                self._standing_by.popitem()[1].wake()
        if point.state >= goal:
            return
        if deadline is not None:
            deadline.arm()
        if self._is_behind_a_backlog(point):
            dispatcher.hurry()
        elif dispatcher.active or dispatcher.foreign.watches:
            dispatcher.watcher.hurry(perf_counter() - began)
        dispatcher.parked += 1
        self.awaiting[task := loop.task()] = point
        dispatcher.note_wait()
        try:
            while point.state < goal and late_holds == dispatcher.late_holds:
                await signal.wait()
        finally:
            dispatcher.parked -= 1
            del self.awaiting[task]

    async def wait_all(
        self, points: Collection[Point], deadline: CloseDeadline | None = None
    ) -> None:
        """Wait until all have ended. A point of cancellation only if one has not."""
        if self.maps.of_task:
            self.refuse_if_stuck(points)
        for point in reversed(tuple(points)):
            if point.state < DONE:
                await self.wait(point, DONE, deadline)

    def stuck_on_caller(self, commands: Iterable[Point]) -> dict[Command, Command]:
        """Return those that cannot end before this task leaves a map, each with the one ahead."""
        if not self.maps.of_task or (task := self.loop.task()) not in self.maps.of_task:
            return {}
        self.dispatcher.poll()
        return self.maps.stuck(task, commands)

    def refuse_if_stuck(self, commands: Iterable[Point]) -> None:
        for command, culprit in self.stuck_on_caller(commands).items():
            raise self.maps.error(self.loop.task(), command, culprit)

    def open_maps(self) -> Sequence[Command]:
        """Return the maps and borrows that cannot end before the calling task goes on."""
        of_task = self.maps.of_task
        return tuple(of_task.get(self.loop.task(), ())) if of_task else ()

    def inside(
        self, maps: Sequence[Command], fn: Callable[P, Awaitable[T]]
    ) -> Callable[P, Awaitable[T]]:
        """Return ``fn`` as the function of a task that those `open_maps` will wait for."""
        if not maps:
            return fn

        @wraps(fn)
        async def run(*args: P.args, **kwargs: P.kwargs) -> T:
            self.maps.join(task := self.loop.task(), maps)
            try:
                return await fn(*args, **kwargs)
            finally:
                self.maps.leave(task, maps)

        return run

    async def wait_or_withdraw(
        self,
        point: Point,
        must_report: bool = False,
        on_interruption: Callable[[], bool | None] | None = None,
    ) -> None:
        """Wait for the caller's own call, for as long as it needs the caller's array.

        If the wait is interrupted, the call is withdrawn if it is held. Otherwise it is seen out,
        unless ``on_interruption`` says that the driver can finish it with no effect for the caller.
        Its error is raised. With ``must_report``, a call that took effect returns normally where it
        can, and leaves the cancellation to the next point of cancellation.
        """
        point.waiters += 1
        try:
            if not self.poll_briefly(point):
                while point.state < DONE:
                    await self._wait_on(point, DONE, None)
            elif perf_counter() > self.loop.turn_ends:
                await self.loop.give_way(shielded=True)
        except BaseException as interruption:
            can_be_left = on_interruption is not None and on_interruption()
            if point.state == HELD and not point.must_run:
                self.dispatcher.withdraw(cast("Command", point))
            elif point.state == SUBMITTED and can_be_left:
                point.owner = None  # Its failure concerns nobody.
                if isinstance(point, Command):
                    point.is_counted = False
            elif point.state < DONE:
                await self.wait_shielded([point], interruption)
            if not (must_report and point.state == DONE and will_repeat(interruption)):
                raise
        finally:
            point.waiters -= 1
        if point.state != DONE:
            _raise_own(point)

    async def wait_shielded(
        self, commands: Collection[Point], interruption: BaseException | None
    ) -> None:
        """Wait in spite of ``interruption``, and raise any graver one that comes meanwhile."""
        with self.deadline() as deadline:
            wait = partial(self.wait_all, commands, deadline)
            outcome = await deadline.wait_shielded(wait, interruption)
        if outcome is not interruption and outcome is not None:
            raise outcome from None

    async def offload(
        self,
        limit: ThreadLimit,
        label: str,
        fn: Callable[[], T],
        undo: Callable[[T], object] | None = None,
    ) -> T:
        """Call ``fn`` on a thread. If the wait is interrupted, ``undo`` gets its result."""
        job = Job(limit, fn)
        command = self.dispatcher.run_on_thread(label, job)
        try:
            await self.wait(command)
            if command.state != DONE:
                _raise_own(command)
        except BaseException:
            job.undo = undo
            if command.state == HELD:
                self.dispatcher.withdraw(command)
            elif command.state >= DONE:
                job.release()
            raise
        return job.results.pop()

    async def offload_to_the_end(
        self,
        limit: ThreadLimit,
        label: str,
        fn: Callable[[], T],
        undo: Callable[[T], object] | None = None,
    ) -> T:
        """The same, but a call that has begun is waited for, whatever comes."""
        job = Job(limit, fn)
        try:
            await self.wait_or_withdraw(self.dispatcher.run_on_thread(label, job))
            return job.results.pop()
        finally:
            job.undo = undo
            job.release()
            job.results.clear()

    async def offload_in_spite_of_all(
        self, limit: ThreadLimit, label: str, fn: Callable[[], object]
    ) -> None:
        """The same for a call that must be made. A cancellation is left to the next call."""
        command = self.dispatcher.run_on_thread(label, Job(limit, fn))
        command.must_run = True
        await self.wait_or_withdraw(command, must_report=True)


def _raise_own(command: Point) -> None:
    """Raise the outcome of a call that has no event, and so no other waiter.

    The error's frames have the call, so the call lets go of the error. Only a failure that has an
    owner stays, since other calls may follow it.
    """
    try:
        raise_outcome(command)
    finally:
        command.error = None
        if command.owner is None:
            command.failure = None


def raise_outcome(command: Point) -> None:
    """Raise the error of a call that failed or was withdrawn."""
    if command.failure is not None:
        command.failure.see(command.owner)
        if command.error is not None:  # Each waiter would add its frames to the last one's.
            is_first = command.error is command.failure.error
            command.error.with_traceback(command.failure.traceback if is_first else None)
    raise command.error or InvalidObjectStateError(
        f"{command.label} was withdrawn before it started, because its scope ended early"
    )
