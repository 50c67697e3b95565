"""The dispatcher: where calls come in, and where the loop finds out what has ended.

The usual call goes from `Dispatcher.submit` straight to the `Submitter`. Any other is placed in the
order as a command. When its turn has come, `_start` gives it to the `Feeder`, which passes it to
the same submitter, or to a thread. `poll` has the `Collector` retire what the driver has done.

Everything here runs on the loop's thread and never waits. Other threads use the `inbox`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from time import sleep
from typing import cast

from .._core import failures
from .._core.command import Action, Command, Completion, Join, Kept, Point, Step
from .._core.errors import AclError, InvalidObjectStateError, OutOfMemoryError
from .._core.graph import with_followers
from .._core.ledger import Ledger
from .._core.order import Order
from .._core.states import HELD, RUNNING, SUBMITTED
from .._core.urgency import hurry_those_ahead
from .books import Books
from .completion import Collector
from .feeding import BURST, Feeder
from .foreign import EventWatch, ForeignEvents
from .inbox import Inbox
from .lane_care import LaneCare
from .lanes import Lane, QueueFinish
from .loop import Loop
from .sharing import Sharing
from .steps import DeviceAction, DeviceStep, Once, Parts, Preamble, ThreadStep
from .submission import Submitter
from .supervisor import Supervisor
from .thread_steps import ThreadSteps
from .threads import Watcher, Workers
from .trace import Trace

MARK_EVERY = 32  # A burst of calls gets a mark, and looks for what has ended, this often.
_BYTES_PER_CALL = 1 << 17  # Copying this much takes about as long as a driver call.
_HAS_ROOM = " (an earlier command needs its memory)"


class Dispatcher(Books):
    """The calls of one context."""

    def __init__(
        self, loop: Loop, order: Order, supervisor: Supervisor, trace: Trace | None = None
    ) -> None:
        super().__init__(order, supervisor, trace)
        self.loop = loop
        self.inbox = inbox = Inbox(loop, self._attend)
        self.workers = Workers()
        self.watcher = Watcher(self._look)
        self.active = cast("dict[Lane, None]", order.context.active)
        self.on_turn: Callable[[Action], None] | None = None  # It may refuse a command's action.
        self.sharing: Sharing | None = None
        self._is_polling = False
        self.parked = 0  # This many tasks rely on the watcher.
        self.late_holds = 0  # This many commands were put behind a later borrow.
        self.called_before_ctrl_c = 0  # This is the serial of the last such call.
        self.foreign = ForeignEvents(inbox, self.finish)
        self.care = LaneCare(order.context, inbox, self.watcher, self.place, self.lose)
        self._submitter = Submitter(order.context, inbox, self.watcher, self.care, trace)
        self._feeder = feeder = Feeder(
            self, supervisor, self._submitter, self.workers, self.watcher, self.care
        )
        self._collector = Collector(order, self._retire, feeder.feed, self._submitter.spent, trace)
        self._threads = ThreadSteps(self, supervisor, self.workers, self.run, self.resume)

    def share(self, backlog: float) -> None:
        """Keep to a backlog from now on, unless there is one already."""
        self.sharing = self._feeder.sharing = self.sharing or Sharing(self.order.context, backlog)

    # Taking calls in

    def submit(
        self,
        action: DeviceAction,
        lane: Lane,
        queue: Kept | None,
        owner: Ledger | None,
        after: Collection[Point] = (),
    ) -> Point:
        """Give a user's call to the driver now, or else hold it as a command.

        It follows the points of ``after``, which the driver has, and fails if one of them does.
        """
        gate, counted, point, refusal = self.inbox.gate, None, None, None
        has_room = lane.sent < lane.limit
        if self.sharing and (backlog := self.sharing.backlog_for(lane)) and (cost := action.cost()):
            counted = cost, self.sharing.priority_of(queue, owner)
            has_room = backlog.admits(*counted) and has_room
        if has_room and gate.acquire(False):
            try:
                try:
                    point = self._submitter.send(action, action, lane, queue, owner, after, None)
                finally:
                    gate.release()
            except AclError as error:
                refusal = error
            except BaseException as fault:
                self.order.fault = fault  # This makes no call, for which a stack may have no room.
                self._settle()
                raise
        if point is None:
            # A transfer chooses its way again in its turn, and that may be a thread.
            command = Command(action, owner, queue, None if action.works_on_host else lane)
            command.after = after
            return self.hold(command) if refusal is None else self._refuse(command, refusal)
        if counted and backlog:
            self.mark(point)  # The backlog must learn of its end.
            backlog.add(point, lane, *counted)
        if action.borrows:
            action.sent(point)
        if lane.sent >= lane.next_look:
            lane.next_look = lane.sent + MARK_EVERY
            self.mark(point)
            self.poll_lane(lane)
        return point

    def _refuse(self, command: Command, refusal: AclError) -> Command:
        self.order.enter(command)
        if self.trace is not None:
            self.trace.placed(command)
        self.later(partial(self._feeder.refused, command, refusal))  # That may close tensors.
        return command

    def hold(self, command: Command) -> Command:
        """Check a user's command, and `place` it."""
        self._supervisor.admit(command)
        self.place(command)
        return command

    def place(self, command: Command) -> None:
        """Give a command its place in the order, and start it if nothing holds it."""
        order = self.order
        try:
            if self.sharing is not None and not command.has_priority:
                command.priority = self.sharing.priority_of(command.queue, command.owner)
            found = order.enter(command)
            if self.trace is not None:
                self.trace.placed(command)
            if found:
                self._hold_behind(command, found)
            else:
                order.ready.append(command)
        except BaseException as fault:
            order.fault = fault  # This makes no call, for which a full stack may have no room.
            self._settle()
            raise
        if not command.serial & 15:
            self.poll()  # A loop that never awaits must still make progress.
        elif not self.is_busy:
            self._feeder.allowance = max(self._feeder.allowance, 1)
            self._settle()

    def _hold_behind(self, command: Command, ahead: Sequence[Point]) -> None:
        self.order.link(command, ahead)
        if self.trace is not None:
            self.trace.held(command, ahead)
        if self.sharing is not None:
            for other in hurry_those_ahead(command):
                self.move_up(other)

    def hold_for_memory(self, command: Command, borrow: Command) -> None:
        """Put a command behind a later borrow that is open, since that has the room it needs."""
        borrow.label = f"{borrow.label.removesuffix(_HAS_ROOM)}{_HAS_ROOM}"
        self._hold_behind(command, [borrow])
        self.late_holds += 1
        for point in with_followers([command]):
            point.obstacle = point.obstacle or borrow
            if point.signal is not None:
                point.signal.wake()  # Its task may now be waiting for its own borrow.

    def move_up(self, command: Command) -> None:
        """It has become more urgent while it may be waiting for its turn."""
        self._feeder.move_up(command)
        self._threads.move_up(command)
        if isinstance(command.step, Preamble):
            command.step.move_up(command)
        self.inbox.post()

    def run_on_thread(self, label: str, step: ThreadStep) -> Command:
        """Place a command of aclasync's own."""
        self.place(command := Command(Once(label, step)))
        return command

    # Starting commands

    def _start(self, command: Command) -> None:
        """Start a command if its turn has come. This is the one place where its action begins."""
        order = self.order
        if command.state != HELD or command.deps:
            return
        cannot_run = command.error is not None or (
            (order.spoiled or command.after) and failures.cause(command)
        )
        # Only the outcome of what the driver has can tell whether an invalid tensor stays so.
        if (cannot_run or not command.goes_behind) and self._waits_for_points(command):
            return
        if cannot_run or type(command) is Join:
            order.retire(command)
            return
        if order.context.away and command.action.uses and self._waits_for_tensors(command):
            return
        if self.on_turn is not None and not self._may_have_turn(command, self.on_turn):
            return
        if (step := command.step) is None:
            if self.trace is not None:
                self.trace.started(command)
            try:
                step = command.step = command.action.begin()
            except Exception as error:
                command.error = error
        if step is None:
            if not (command.goes_behind and self._waits_for_points(command)):
                order.retire(command)
        elif isinstance(step, Parts):
            if not step.is_put_off:
                self.run(command)
        elif isinstance(step, DeviceStep):
            lane = command.place = step.lane or command.place
            self._feeder.add(command, step, cast("Lane", lane))
        elif isinstance(step, ThreadStep):
            self.mark_all()  # The thread may take the gate, and keep it for long.
            self._threads.add(command, step.limit)
        elif isinstance(step, Preamble):
            self._advance(command, step)
        else:
            self.run(command)
            if isinstance(step, EventWatch):
                self.foreign.add(command, step)
                self.watcher.rouse()

    def _may_have_turn(self, command: Command, on_turn: Callable[[Action], None]) -> bool:
        is_first, command.has_had_turn = not command.has_had_turn, True
        try:
            if is_first:
                on_turn(command.action)
        except AclError as error:
            command.error = failures.Refusal(error) if command.queue is None else error
            self.order.ready.append(command)
            return False
        return True

    def _waits_for_points(self, command: Command) -> bool:
        if not (self.active and (points := self.order.points_before(command))):
            return False
        self._hold_behind(command, points)
        for point in points:
            self.mark(point)
        return True

    def _waits_for_tensors(self, command: Command) -> bool:
        if self.order.context.away.isdisjoint(command.action.keeps):
            return False
        try:
            return self._supervisor.holds_back(command)
        except OutOfMemoryError as error:
            command.error = error
            self.order.ready.append(command)
            return True

    def _advance(self, command: Command, preamble: Preamble) -> None:
        try:
            if (step := preamble.advance(command)) is None:
                return
            command.step = step
        except Exception as error:
            command.error = error
        self._start(command)

    def run(self, command: Command) -> None:
        """From now on it cannot be withdrawn."""
        command.become(RUNNING)
        if self.trace is not None:
            self.trace.started(command)
        if command.signal is not None:
            command.signal.wake()

    def resume(self, command: Command, step: Step | None) -> None:
        """Give a running command the step that ends it, if it needs one."""
        if step is None:
            command.obstacle = None
            self.finish(command)
        else:
            self.start_again(command, step)

    def start_again(self, command: Command, step: Step | None = None) -> None:
        """Give a running command a second turn. With no ``step``, its action begins once more."""
        command.become(HELD)
        command.obstacle, command.step, command.must_run = None, step, True
        self._feeder.allowance = max(self._feeder.allowance, 1)
        self.retry(command)

    def may_copy(self, nbytes: int) -> bool:
        """Whether the loop has time left in this go to copy ``nbytes`` for a held command."""
        if self._feeder.allowance <= 0:
            return False
        self._feeder.allowance -= nbytes // _BYTES_PER_CALL
        return True

    # Finding out what has ended

    def mark(self, point: Point) -> None:
        """See that the end of a point will show. If the gate is shut, that follows its opening."""
        lane, gate = cast("Lane", point.place), self.inbox.gate
        if point.state == SUBMITTED and point.number > lane.marked and gate.acquire(False):
            try:
                self._submitter.mark(lane)
            finally:
                gate.release()

    def event_behind(self, point: Point) -> Completion | None:
        """Return an event of the driver's that ends with a point, or ``None`` once it has ended."""
        self.mark(point)
        if point.event is not None:
            return point.event
        lane = cast("Lane", point.place)
        end = lane.mark_behind(point)[1] if point.number <= lane.marked else None
        if end is None or type(end) is QueueFinish:
            self.block_for([point], "cl_event")
            return None
        return end

    def mark_all(self) -> None:
        for lane in self.active:
            self.mark(lane.calls[-1])

    def poll_lane(self, lane: Lane) -> bool:
        """Retire what has ended on one lane, and say whether there was any."""
        if self.is_busy:
            return False
        order, has_retired = self.order, False
        self.is_busy = True
        try:
            self._feeder.allowance = BURST
            self.watcher.is_relieved = not self.parked
            if (has_retired := self._collector.collect(lane)) and self.is_observed:
                self._supervisor.note_end(None)
            if self.sharing and order.loss is None:
                self._feeder.feed_backlogs(self.sharing, is_awaited=self.parked > 0)
        except BaseException as fault:
            order.fault = fault
        self.is_busy = False
        if order.ended or order.ready or order.unused or self._later or order.fault is not None:
            self._settle()
        return has_retired

    def poll(self) -> bool:
        """Retire what has ended and start what that sets free. Say whether there was any."""
        if self.is_busy:
            return False
        order, feeder, has_retired = self.order, self._feeder, False
        self.is_busy = self._is_polling = True
        try:
            feeder.allowance = BURST
            self.watcher.is_relieved = not self.parked
            if self.inbox.calls:
                self.inbox.drain()
            for lane in tuple(self.active):
                has_retired |= self._collector.collect(lane)
            if self.foreign.watches:
                self.foreign.collect()
            if feeder.stalled:
                feeder.feed_stalled()
            if self.sharing and order.loss is None:
                self._feeder.feed_backlogs(self.sharing, is_awaited=self.parked > 0)
            if has_retired and self.is_observed:
                self._supervisor.note_end(None)
        except BaseException as fault:
            order.fault = fault
        self.is_busy = False
        try:
            if order.ended or order.ready or order.unused or self._later or order.fault is not None:
                self._settle()
        finally:
            self._is_polling = False
        if self.inbox.calls:
            self.later(self.inbox.drain)
        return has_retired

    def soon(self, fn: Callable[[], object]) -> None:
        """Have ``fn`` called at the end of the poll that is under way, or else in the next.

        A post would cost the device a turn of the loop, in which it may have nothing to do.
        """
        if self._is_polling:
            self.inbox.calls.append(fn)
        else:
            self.inbox.post(fn)

    def block_for(self, points: Sequence[Point], what: str) -> None:
        """Stop the loop until those have ended, for a call that is not async. It is seldom long."""
        for point in points:
            if point.state == SUBMITTED and self.is_busy:
                raise InvalidObjectStateError(f"{what} must wait, which it cannot in a callback")
            while point.state == SUBMITTED:
                self.mark(point)
                if not self.poll():
                    sleep(0)

    def _attend(self) -> None:
        """Act on a post, by which time the task that was running has yielded."""
        if self.order.fault is None and not self.is_busy:
            self.mark_all()
        self.poll()
        self.watcher.is_relieved = False  # This poll was not the loop's own doing.
        if self.parked and self.active:
            self.hurry()

    def note_wait(self) -> None:
        """A task is about to wait for long. Whoever waits for memory may be holding it up."""
        if self.is_observed:
            self._supervisor.note_end(None)

    def hurry(self) -> None:
        """Have the watcher notice the next end soon, or in time if a backlog keeps work in hand."""
        self.watcher.keep_up(self.sharing.time_in_hand() if self.sharing else 0.0)

    def _look(self) -> bool:
        """On the watcher, post if something has ended. Say whether there is anything to watch."""
        lanes, inbox = tuple(self.active), self.inbox
        if not inbox.is_nudged:
            can_mark = not inbox.gate.locked()
            if any(lane.has_news(can_mark) for lane in lanes) or self.foreign.have_news():
                inbox.post()
        return bool(lanes or self.foreign.watches)

    def _stop_watching(self) -> list[Completion]:
        events = [event for lane in self.active for event in lane.take_events()]
        self.active.clear()
        self.foreign.watches.clear()
        return events

    def points(self) -> list[Point]:
        """Return all the calls that the driver has."""
        return [point for lane in self.active for point in lane.calls]

    def count_pending(self) -> int:
        """Return how many of users' calls have not ended."""
        return len(self.order.pending) + sum([point.is_counted for point in self.points()])

    def take_events(self) -> list[Completion]:
        """Take the events of all calls that have ended, for the back end to release."""
        events = [*self.left_running, *self._submitter.spent, *self._collector.profiled]
        self._collector.profiled.clear()
        self.left_running, self._submitter.spent[:] = [], ()
        return events

    def note_open_gate(self) -> None:
        """On a worker that will post soon anyway, wake the loop only if a lane waits for it."""
        if self._feeder.stalled or self.sharing:
            self.inbox.post()

    def release_later(self, events: Sequence[Completion]) -> None:
        """In any thread, have events that have ended released with the loop's own."""
        self.inbox.calls.append(partial(self._submitter.spent.extend, events))

    def stop_tracing(self) -> None:
        self.trace = self._submitter.trace = self._collector.trace = None

    def note_ctrl_c(self) -> None:
        """In a signal handler. Calls that a task makes before it next yields count as earlier."""

        def note() -> None:
            self.called_before_ctrl_c = self.order.context.latest

        self.called_before_ctrl_c = sys.maxsize
        self.loop.call_soon(note)
