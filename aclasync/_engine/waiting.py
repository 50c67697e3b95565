"""How tasks wait for commands: by polling between checkpoints at first, then by sleeping."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from functools import partial, wraps
from time import perf_counter
from typing import ParamSpec, TypeVar

from .._core.circles import OpenBlocks
from .._core.command import Command
from .._core.errors import InvalidObjectStateError
from .._core.states import DONE, HELD, RUNNING, SUBMITTED
from .deadline import CloseDeadline
from .dispatch import Dispatcher
from .lanes import Lane, ThreadLimit
from .long_waits import LongWaits
from .loop import Signal, will_repeat
from .steps import DeviceStep, Job

T = TypeVar("T")
P = ParamSpec("P")

GPU_SPIN = 2e-3  # A task polls for this many seconds before it sleeps.
CPU_SPIN = 200e-6  # It is less on a CPU device, whose kernels need the core.
# The only command is polled so long with no checkpoint, since a tiny one ends by then.
_TIGHT_SPIN = 15e-6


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
        self.spin = CPU_SPIN
        self._transfer_threads = transfer_threads or ThreadLimit("no threads", 0)
        self.blocks = OpenBlocks()
        self._long_waits = LongWaits(dispatcher, self.blocks)
        self._poller: object = None  # the one wait that polls between checkpoints, for all
        self._standing_by: dict[object, Signal] = {}  # waits that can take over from it

    def deadline(self) -> CloseDeadline:
        return CloseDeadline(self.dispatcher, self.close_timeout)

    async def wait(
        self,
        command: Command,
        goal: int = DONE,
        deadline: CloseDeadline | None = None,
        would_raise: bool = False,
    ) -> None:
        """Wait until ``command`` has reached the state ``goal``. Always a checkpoint.

        With ``would_raise``, the caller raises the command's error, so that need not be logged.
        """
        command.waiters += would_raise
        try:
            await self.loop.checkpoint()
            if command.state >= goal:
                return
            dispatcher = self.dispatcher
            place = command.place if command.state == SUBMITTED and not command.deps else None
            lane = place if type(place) is Lane else None
            dispatcher.poll(lane)
            if command.state >= goal:
                return
            if command.state == SUBMITTED and len(dispatcher.order.pending) == 1:
                until = perf_counter() + _TIGHT_SPIN
                while command.state < goal and perf_counter() < until:
                    dispatcher.poll(lane)
            if command.state >= goal:
                return
            if command.hold is None:
                await self._linger(command, goal, deadline)
            else:
                await self._linger_behind_a_hold(command, goal, deadline)
        finally:
            command.waiters -= would_raise

    async def _linger_behind_a_hold(
        self, command: Command, goal: int, deadline: CloseDeadline | None
    ) -> None:
        """Of the tasks in a circle, the last to begin its wait finds that it is one."""
        self.refuse_if_stuck([command])
        self._long_waits.look_later()
        with self.blocks.waiting(self.loop.task(), command):
            await self._linger(command, goal, deadline)

    async def _linger(self, command: Command, goal: int, deadline: CloseDeadline | None) -> None:
        """Poll for a while, or stand by while another task does; then rely on the watcher."""
        dispatcher, began = self.dispatcher, perf_counter()
        self.loop.check_running()
        signal = command.signal if isinstance(command.signal, Signal) else Signal(self.loop)
        command.signal = signal
        ticket = object()
        try:
            while (
                command.state < goal
                and dispatcher.active
                and command.state != RUNNING
                and not self._transfer_threads.running  # They need the GIL, and the cores.
                and perf_counter() - began < self.spin
            ):
                if self._poller is None:
                    self._poller = ticket
                if self._poller is ticket:
                    await self.loop.checkpoint()
                    dispatcher.poll()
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

    def stuck_on_caller(self, commands: Iterable[Command]) -> dict[Command, Command]:
        """Return those that cannot end before this task leaves a map, each with the one ahead."""
        if not self.blocks.of_task or (task := self.loop.task()) not in self.blocks.of_task:
            return {}
        self.dispatcher.poll()
        return self.blocks.stuck(task, commands)

    def refuse_if_stuck(self, commands: Iterable[Command]) -> None:
        for command, culprit in self.stuck_on_caller(commands).items():
            raise self.blocks.error(self.loop.task(), command, culprit)

    def open_blocks(self) -> Sequence[Command]:
        """Return the maps and borrows that cannot end before the calling task goes on."""
        of_task = self.blocks.of_task
        return tuple(of_task.get(self.loop.task(), ())) if of_task else ()

    def inside(
        self, blocks: Sequence[Command], fn: Callable[P, Awaitable[T]]
    ) -> Callable[P, Awaitable[T]]:
        """Return ``fn`` as the function of a task that those `open_blocks` will wait for."""
        if not blocks:
            return fn

        @wraps(fn)
        async def run(*args: P.args, **kwargs: P.kwargs) -> T:
            self.blocks.join(task := self.loop.task(), blocks)
            try:
                return await fn(*args, **kwargs)
            finally:
                self.blocks.leave(task, blocks)

        return run

    async def wait_or_withdraw(
        self,
        command: Command,
        *,
        must_report: bool = False,
        on_interruption: Callable[[], None] | None = None,
    ) -> None:
        """Wait for the caller's own command, for as long as it needs the caller's array.

        If the wait is interrupted, the command is withdrawn if it is held, and else seen
        out, unless its step can do without the array. Its error is raised.
        With ``must_report``, a command that took effect returns normally where it can, and
        leaves the cancellation to the next checkpoint.
        """
        command.waiters += 1
        try:
            await self.wait(command)
        except BaseException as interruption:
            if on_interruption is not None:
                on_interruption()
            if command.state == HELD and not command.must_run:
                self.dispatcher.withdraw(command)
            elif command.state < DONE and not self._detach(command):
                await self.wait_shielded([command], interruption)
            if not (must_report and command.state == DONE and will_repeat(interruption)):
                raise
        finally:
            command.waiters -= 1
        if command.state != DONE:
            raise_outcome(command)

    def _detach(self, command: Command) -> bool:
        """Leave a command to the driver, if it can do without its caller's array."""
        step = command.step
        if command.state != SUBMITTED or command.error or not isinstance(step, DeviceStep):
            return False
        # aclasync's own commands may use memory that nothing holds.
        if is_detached := command.owner is not None and step.detach():
            self.dispatcher.order.detached.add(command)
            command.owner = None  # Its failure is nobody's concern any more.
        return is_detached

    async def wait_shielded(
        self, commands: Collection[Command], interruption: BaseException | None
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
                raise_outcome(command)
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


def raise_outcome(command: Command) -> None:
    """Raise the error of a command that failed or was withdrawn."""
    if command.failure is not None:
        command.failure.see(command.owner)
        if command.error is not None:  # Each waiter would add its frames to the last one's.
            is_first = command.error is command.failure.error
            command.error.__traceback__ = command.failure.traceback if is_first else None
    raise command.error or InvalidObjectStateError(
        f"{command.label} was withdrawn before it started, because its scope ended early"
    )
