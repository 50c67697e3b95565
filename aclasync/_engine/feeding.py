"""Hands held commands to their lanes, as those have room and the gate is open."""

from __future__ import annotations

import logging
from functools import partial
from typing import cast

from .._backend.protocol import NewEvents
from .._core.command import Command, Completion
from .._core.costs import Work
from .._core.errors import OutOfMemoryError
from .._core.states import DONE, HELD, RUNNING
from .._core.timelines import enter
from .books import Books
from .lane_care import LaneCare
from .lanes import Lane
from .sharing import Sharing
from .steps import QUICK, SLOW, CutShort, DeviceStep, without_frames
from .submission import Submitter
from .supervisor import Supervisor
from .threads import Watcher, Workers

_log = logging.getLogger("aclasync")

BURST = 48  # After this many driver calls for held commands, other tasks get a turn.


class _Enqueued(DeviceStep):
    """What came of a step's `enqueue` on a worker, for the loop to book."""

    def __init__(self, step: DeviceStep, lane: Lane) -> None:
        self.events: list[Completion] = []
        self._outcome: int | Exception
        try:
            self._outcome = step.enqueue(lane, self.events)
        except Exception as error:
            self._outcome = error

    def enqueue(self, lane: Lane, events: NewEvents) -> int:
        assert events is not None
        events += self.events
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


class Feeder:
    """The commands that wait for room in a lane, or in a backlog."""

    def __init__(
        self,
        books: Books,
        supervisor: Supervisor,
        submitter: Submitter,
        workers: Workers,
        watcher: Watcher,
        care: LaneCare,
    ) -> None:
        self.allowance = BURST  # The loop may make this many more calls before it yields.
        self.stalled: dict[Lane, None] = {}  # These wait for the gate, or for a new allowance.
        self.sharing: Sharing | None = None
        self._books = books
        self._order = books.order
        self._inbox = books.inbox
        self._supervisor = supervisor
        self._submitter = submitter
        self._workers = workers
        self._watcher = watcher
        self._care = care

    def add(self, command: Command, step: DeviceStep, lane: Lane) -> None:
        if lane.waiting or not self._hand_over(command, step, lane):
            lane.waiting.append(command)
            self.feed(lane)

    def feed(self, lane: Lane) -> None:
        """Hand the driver as many of a lane's waiting commands as it has room for."""
        waiting = lane.waiting
        while waiting and self._order.loss is None:
            command = waiting.popleft()
            step = command.step if command.state == HELD and not command.deps else None
            if isinstance(step, DeviceStep) and not self._hand_over(command, step, lane):
                waiting.appendleft(command)
                return

    def feed_stalled(self) -> None:
        stalled, self.stalled = self.stalled, {}
        for lane in stalled:
            self.feed(lane)

    def feed_backlogs(self, sharing: Sharing, *, is_awaited: bool) -> None:
        """Hand over the commands for which calls that have ended have made room."""
        if has_waiting := sharing.has_waiting:
            self._watcher.keep_up(sharing.time_in_hand())
        for look in tuple(sharing.overseers):
            look()
        for backlog in sharing.backlogs.values():
            backlog.note_ends(is_watched=has_waiting or is_awaited)
            while (command := backlog.waiting.first()) and not self._inbox.gate.locked():
                step, lane = cast("DeviceStep", command.step), cast("Lane", command.place)
                if not backlog.has_room(cast("Work", step.cost()), command.priority):
                    break
                if self.allowance <= 0:
                    self._inbox.post()
                    break
                backlog.waiting.pop().waits_for_backlog = False
                if not (command.deps or self._hand_over(command, step, lane, has_its_turn=True)):
                    lane.waiting.append(command)

    def move_up(self, command: Command) -> None:
        """If it waits for a backlog, it does so with its present priority from now on."""
        if self.sharing and command.waits_for_backlog:
            self.sharing.backlog_of(cast("Lane", command.place).kind.device).waiting.add(command)

    def _waits_for_backlog(self, command: Command, step: DeviceStep, lane: Lane) -> bool:
        backlog = None if self.sharing is None else self.sharing.backlog_for(lane)
        if (
            backlog is None
            or (cost := step.cost()) is None
            or backlog.admits(cost, command.priority)
        ):
            return False
        backlog.waiting.add(command)
        command.waits_for_backlog, lane.backlogged = True, command
        if self._books.trace is not None:
            self._books.trace.backlogged(command)
        self._watcher.keep_up(backlog.seconds)
        return True

    def _hand_over(
        self, command: Command, step: DeviceStep, lane: Lane, *, has_its_turn: bool = False
    ) -> bool:
        """Make the driver calls of a command, unless it must go on waiting for its lane."""
        if not lane.is_open and lane.opens_slowly:
            self._care.open(lane, partial(self._books.later, partial(self.feed, lane)))
            return False
        if self.sharing and not has_its_turn and self._waits_for_backlog(command, step, lane):
            return True
        if lane.calls and lane.sent >= lane.limit:
            return False
        if self.allowance <= 0:
            self._inbox.post()
        if self.allowance <= 0 or not self._inbox.gate.acquire(False):
            self.stalled[lane] = None
            return False
        thread_has_gate = False
        try:
            lane.open()
            way = step.prepare(command, lane)
            if way == QUICK:
                self._send(command, step, step, lane)
            elif way == SLOW and self._follow_ahead(command, lane):
                self._workers.run(partial(self._enqueue_slowly, command, step, lane))
                thread_has_gate = True
                command.become(RUNNING)
        except Exception as error:
            self.refused(command, error)
        finally:
            if not thread_has_gate:
                self._inbox.gate.release()
        return True

    def _send(self, command: Command, step: DeviceStep, calls: DeviceStep, lane: Lane) -> None:
        sent, action, queue, owner = lane.sent, command.action, command.queue, command.owner
        if not self._submitter.send(action, calls, lane, queue, owner, command.after, command):
            self._wait_on_the_host(command)
            return
        self.allowance -= lane.sent - sent
        self._order.submit(command)
        if self.sharing and (backlog := self.sharing.backlog_for(lane)) and (cost := step.cost()):
            backlog.add(command, lane, cost, command.priority)
        if step.borrows:
            self._books.later(partial(step.sent, command))

    def _wait_on_the_host(self, command: Command) -> None:
        command.goes_behind = False
        self._order.ready.append(command)

    def _follow_ahead(self, command: Command, lane: Lane) -> bool:
        """Put a lane behind all that a command follows, before a worker makes its calls."""
        ahead = [point for use in command.action.uses for point in enter(use, lane)]
        for busy in self._order.context.active:  # None can be marked while the worker has the gate.
            self._submitter.mark(cast("Lane", busy))
        if not (can_follow := self._submitter.follow(lane, [*ahead, *command.after])):
            self._wait_on_the_host(command)
        return can_follow

    def _enqueue_slowly(self, command: Command, step: DeviceStep, lane: Lane) -> None:
        """On a worker, make an enqueue that may block. The loop has passed it the gate."""
        self._inbox.post(partial(self._take_over, command, step, _Enqueued(step, lane), lane))

    def _take_over(self, command: Command, step: DeviceStep, calls: _Enqueued, lane: Lane) -> None:
        try:
            if command.state == RUNNING and self._order.loss is None:
                self._send(command, step, calls, lane)
            else:
                self._books.left_running += calls.events
                self._books.keep_alive.append(step)
                self._books.finish(command)
        except Exception as error:
            command.become(HELD)
            self.refused(command, error)
        finally:
            self._inbox.gate.release()
        self._inbox.post()

    def refused(self, command: Command, error: Exception) -> None:
        """The driver has taken none of a command's calls."""
        assert not isinstance(error, CutShort)
        without_frames(error)
        if command.state >= DONE:
            return
        if isinstance(command.step, DeviceStep) and command.step.tries_again():
            _log.warning("%s is tried again on a thread, after %r", command.label, error)
            self._order.ready.append(command)
        elif not (isinstance(error, OutOfMemoryError) and self._supervisor.retry_later(command)):
            command.error = error
            self._order.ready.append(command)
