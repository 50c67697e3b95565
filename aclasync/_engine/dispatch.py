"""The dispatcher: hands commands to the driver or to threads, and finds out when they end.

A device command goes to the driver once the driver has everything that it depends on; events
keep the order from there. Any other command starts once its dependencies have ended. Until then
a command is held, and can be withdrawn. Everything here runs on the loop's thread and
never waits; other threads get in through `Dispatcher.post` and `Dispatcher.exclusive`.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any

from .._backend.protocol import Driver
from .._core import failures
from .._core.command import DONE, HELD, RUNNING, SUBMITTED, Command, Join, Use
from .._core.errors import AclError, DeviceLostError, OutOfMemoryError
from .._core.order import Order
from .lanes import FOREIGN, SHARE, Lane, ThreadLimit
from .loop import Loop, atomic
from .threads import Watcher, Workers

_BURST = 48  # driver calls for held commands in one go, after which other tasks get a turn
_BYTES_PER_CALL = 1 << 17  # copying this much takes about as long as a driver call
_KEPT_EVENTS = 256  # of finished commands, for `Event.cl_event`


class PutOff(Exception):
    """Raised by a command's ``prepare``: it stays held until `Dispatcher.retry` is called."""


class Dispatcher(Order):
    """The commands of one context."""

    def __init__(self, loop: Loop, driver: Driver | None = None, owner: Any = None) -> None:
        super().__init__(owner)
        self.loop = loop
        self.driver = driver
        self.workers = Workers()
        self.watcher = Watcher(self._look)
        self.gate = threading.Lock()  # see `_backend`
        self.active: dict[Lane, None] = {}  # lanes with commands in flight
        self.parked = 0  # tasks that rely on the watcher
        self.abandoned = False  # whether busy work was given up on, and may still be running
        self.keep_alive: list[object] = []  # what such work may still touch
        self.left_running: list[object] = []  # the events of what the driver had at the loss
        # Set by the runtime. Asked when a command found no memory: will it be retried?
        self.retry_later: Callable[[Command], bool] = lambda command: False
        self.on_loss: Callable[[], None] = lambda: None
        self._inbox: deque[Callable[[], None]] = deque()
        self._gated: dict[Lane, None] = {}
        self._flushers = ThreadLimit("driver calls", 4)
        self._allowance = _BURST
        self._busy = False
        self._nudged = False
        self._fault: BaseException | None = None  # met in the books, and not yet dealt with

    # Taking commands in

    def place(self, command: Command) -> None:
        """Give ``command`` its place in the order, and start it if nothing holds it."""
        try:
            self._place(command, self._enter(command))
        except BaseException as fault:
            self._fault = fault  # with no call, for which a full stack may have no room
            self.poll()
            raise

    def _place(self, command: Command, found: list[Command]) -> None:
        lane = command.lane
        if not (
            command.waits_for_completion or command.prepare or lane.backlog or lane.out_of_order
        ):
            # The usual launch follows only work that is ahead of it in the same driver queue,
            # which retires first anyway. It needs no edges.
            for other in found:
                if other.state != SUBMITTED or other.lane is not lane:
                    break
            else:
                if len(lane.inflight) + lane.load < lane.share and self.gate.acquire(False):
                    try:
                        error = self._submit(command, lane, None)
                    finally:
                        self.gate.release()
                    if error is not None:
                        self._link(command, found)
                        self._refused(command, error)
                        self._settle()
                    elif not len(lane.inflight) & 15:
                        self.poll()
                    return
        self._link(command, found)
        self._ready.append(command)
        if len(self.pending) & 15:
            self._allowance = max(self._allowance, 1)
            self._settle()
        else:
            self.poll()  # so that a loop that never awaits still makes progress

    # Starting them

    def _settle(self) -> None:
        """Start what has become ready, then make the calls that were put off."""
        if self._busy:
            return
        self._busy = True
        try:
            while self._ready or self._later:
                if self._ready:
                    self._start(self._ready.popleft())
                else:
                    self._later.popleft()()
        except BaseException as fault:
            self._fault = fault
        finally:
            self._busy = False
        if self._fault is not None:
            self._break_down()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Start nothing, and make no put-off call, until the block ends."""
        was_busy, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = was_busy
            self._settle()

    def later(self, fn: Callable[[], None]) -> None:
        """Call ``fn`` as soon as the books are in order, which may be now."""
        self._later.append(fn)
        self._settle()

    def _start(self, command: Command) -> None:
        if type(command) is Join:
            self._advance(command)
            return
        if (
            command.state != HELD
            or command.unsubmitted
            or (command.waits_for_completion and command.deps)
        ):
            return
        if command.error is not None or (self.has_invalid_bytes and failures.cause(command)):
            command.waits_for_completion = True
            if not command.deps:
                self._retire(command)
        elif command.run is None:
            self._retire(command)
        elif command.lane is not None:
            self.route(command, command.lane, command.run)
        else:
            if self.trace is not None:
                self.trace.started(command)
            try:
                command.run(command)
            except Exception as error:
                self.finish(command, error)

    def route(self, command: Command, lane: Lane | ThreadLimit, run: Callable[..., Any]) -> None:
        """Send a command that may start to a lane or a crew. It stays held until there is room."""
        command.lane = lane
        command.run = run
        lane.backlog.append(command)
        if isinstance(lane, ThreadLimit):
            self._feed_threads(lane)
        else:
            self._feed(lane)

    def may_copy(self, nbytes: int) -> bool:
        """Whether the loop has time left in this go to copy ``nbytes`` itself."""
        if self._allowance <= 0:
            return False
        self._allowance -= nbytes // _BYTES_PER_CALL
        return True

    def grant(self, command: Command) -> None:
        """Leave a command running until somebody calls `finish`."""
        command.state = RUNNING
        if self.trace is not None:
            self.trace.started(command)
        if command.signal is not None:
            command.signal.wake()

    def resume(self, command: Command, run: Any, lane: Lane | None = None) -> None:
        """Give a granted command the work that ends it."""
        command.state, command.run, command.lane, command.must_run = HELD, run, lane, True
        command.hold = None
        self._ready.append(command)
        self._settle()

    def _feed(self, lane: Lane) -> None:
        backlog = lane.backlog
        while backlog and len(lane.inflight) + lane.load < lane.share:
            if backlog[0].state != HELD:
                backlog.popleft()
                continue
            if self._allowance <= 0 or not self.gate.acquire(False):
                if self._allowance <= 0 and lane not in self._gated:
                    self.post(self._reopen)
                self._gated[lane] = None
                return
            command = backlog.popleft()
            after = _events_before(command, lane) if command.deps else None
            try:
                if command.prepare is not None and command.prepare():
                    self.workers.run(partial(self._submit_slowly, command, lane, after))
                    command.state = RUNNING
                    continue
            except Exception as unprepared:
                self.gate.release()
                if not isinstance(unprepared, PutOff):
                    self._refused(command, unprepared)
                continue
            self._allowance -= 1 + command.weight
            try:
                error = self._submit(command, lane, after)
            finally:
                self.gate.release()
            if error is not None:
                self._refused(command, error)

    def _submit(self, command: Command, lane: Lane, after: Any) -> Exception | None:
        """Enqueue a command, with the gate held. Returns the error if the driver took nothing."""
        try:
            if lane.queue is None:
                assert self.driver is not None
                lane.queue = self.driver.create_queue(*lane.kind)
            event = command.run(lane.queue, after)  # type: ignore[misc]
        except Exception as error:
            return error
        self._submitted(command, lane, event)
        return None

    def _submit_slowly(self, command: Command, lane: Lane, after: Any) -> None:
        """On a worker, make an enqueue that may block. The loop passed it the gate."""
        assert self.driver is not None
        event, error, run = None, None, command.run
        try:
            if lane.queue is None:
                lane.queue = self.driver.create_queue(*lane.kind)
            event = run(lane.queue, after)  # type: ignore[misc]
        except Exception as caught:
            error = caught

        def take_over() -> None:
            if command.state != RUNNING:
                self.keep_alive.append(event)
            elif error is None:
                self._submitted(command, lane, event)
            else:
                command.state = HELD
                self._refused(command, error)
            self.gate.release()
            self._reopen()

        self.post(take_over)

    def _submitted(self, command: Command, lane: Lane, event: Any) -> None:
        command.event = event
        command.state = SUBMITTED
        if not lane.inflight:
            self.active[lane] = None
        lane.inflight.append(command)
        lane.load += command.weight
        try:
            lane.flush(lane.queue)
        except AclError as error:
            command.error = error.with_traceback(None)  # which would keep the event alive
            flush = Command("flush a queue", partial(self._flush_by_waiting, lane), self._flushers)
            self.post(partial(self.place, flush))
        if not self.watcher.alert:
            self.watcher.rouse()
        if self.trace is not None:
            self.trace.started(command)
        if command.followers:
            self._tell_submitted(command)
        while len(self._finished) > _KEPT_EVENTS:
            old = self._finished.popleft()
            old.event, old.earlier = None, ()

    def _flush_by_waiting(self, lane: Lane) -> None:
        assert self.driver is not None
        try:
            self.driver.finish(lane.queue)
        except AclError as error:
            loss = DeviceLostError(f"a queue is stuck: {error}", getattr(error, "code", None))
            self.post(partial(self.lose, loss))

    def _refused(self, command: Command, error: Exception) -> None:
        error.__traceback__ = error.__context__ = None  # they would keep driver objects alive
        if not (isinstance(error, OutOfMemoryError) and self.retry_later(command)):
            command.error = error
            self._ready.append(command)

    def retry(self, command: Command) -> None:
        """Start a command again that was put off for lack of memory."""
        self._ready.append(command)
        self._settle()

    def _feed_threads(self, limit: ThreadLimit) -> None:
        while limit.backlog and limit.running < limit.share:
            command = limit.backlog.popleft()
            if command.state == HELD:
                try:
                    self.workers.run(partial(self._work, command, command.run, limit))
                except RuntimeError as error:  # the system has no more threads
                    self.finish(command, error)
                else:
                    limit.running += 1
                    self.grant(command)

    def _work(self, command: Command, run: Any, limit: ThreadLimit) -> None:
        error, began = None, perf_counter()
        try:
            run()
        except BaseException as caught:
            error = caught
        del run  # the error's traceback keeps this frame
        self.post(partial(self._worked, command, limit, error, perf_counter() - began))

    def _worked(self, command: Command, limit: ThreadLimit, error: Any, seconds: float) -> None:
        limit.running -= 1
        command.duration = seconds
        may_repeat = limit.repeatable and command.state == RUNNING and self.loss is None
        if may_repeat and isinstance(error, OutOfMemoryError) and self.retry_later(command):
            command.state, command.duration = HELD, None
            command.must_run = True  # it may have written a part
        else:
            self.finish(command, error)
        self._feed_threads(limit)

    # Other threads' way in

    def post(self, fn: Callable[[], None] | None = None) -> None:
        """Have the loop call ``fn``, and poll. Safe in any thread."""
        if fn is not None:
            self._inbox.append(fn)
        if not self._nudged:
            self._nudged = True
            self.loop.call_soon(self._nudge)

    @atomic
    def _nudge(self) -> None:
        self._nudged = False
        self.poll()
        self.watcher.is_relieved = False  # this poll was not the loop's own doing
        if self.parked and self.active:
            self.watcher.hurry(perf_counter())

    def _look(self) -> bool:
        lanes = tuple(self.active)
        if not self._nudged and any(lane.has_news() for lane in lanes):
            self.post()
        return bool(lanes)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """On a worker, keep the loop out of the driver during a slow call."""
        try:
            with self.gate:
                yield
        finally:
            self.post(self._reopen)

    def _reopen(self) -> None:
        gated, self._gated = self._gated, {}
        for lane in gated:
            self._feed(lane)

    # Ending them

    def poll(self, only: Lane | None = None) -> None:
        """Retire what has finished, and start what that sets free."""
        if self._busy:
            return
        if self._fault is not None:
            self._break_down()
        self._busy = True
        try:
            self._allowance = _BURST
            self.watcher.is_relieved = not self.parked
            if self._inbox:
                for _ in range(len(self._inbox)):
                    self._inbox.popleft()()
            if only is not None:
                self._collect(only)
            else:
                # Retiring in one lane can clear the way in another.
                while sum(map(self._collect, tuple(self.active))):
                    if not any(_was_set_free(lane.inflight[0]) for lane in self.active):
                        break
        except BaseException as fault:
            self._fault = fault
        finally:
            self._busy = False
        if self._fault is not None:
            self._break_down()
        elif self._ready or self._later:
            self._settle()

    def _collect(self, lane: Lane) -> int:
        inflight = lane.inflight
        count = 0
        if lane.out_of_order:
            if len(inflight) > SHARE and (began := perf_counter()) < lane.rests_until:
                return 0
            for command in tuple(inflight):
                if self._has_ended(command, lane):
                    inflight.remove(command)
                    self._retire(command)
                    count += 1
            if len(inflight) > SHARE:  # only plain pyopencl events come in such numbers
                lane.rests_until = began + 10 * (perf_counter() - began)
        else:
            while inflight and self._has_ended(inflight[0], lane):
                self._retire(inflight.popleft())
                count += 1
        if count:
            if not inflight:
                self.active.pop(lane, None)
            if lane.backlog:
                self._feed(lane)
        return count

    def _has_ended(self, command: Command, lane: Lane) -> bool:
        if command.deps or command.state != SUBMITTED:
            return False
        try:
            if not lane.is_done(command.event):
                return False
            for event in command.earlier:  # not every driver passes a failure on to the last
                lane.is_done(event)
            if lane.profiling:
                self._time(command, lane)
        except AclError as error:
            error.__traceback__ = error.__context__ = None
            command.error = command.error or error
        lane.load -= command.weight
        return True

    def _time(self, command: Command, lane: Lane) -> None:
        assert self.driver is not None
        queued, began, ended = self.driver.times(command.event)
        if command.earlier:
            began = self.driver.times(command.earlier[0])[1] or began
        command.duration = (ended - began) * 1e-9
        if self.trace is not None and queued:
            self.trace.timed(command, lane.kind[0], queued * 1e-9, began * 1e-9)

    def finish(self, command: Command, error: BaseException | None = None) -> None:
        """End a command that the driver does not have, unless it has ended already."""
        if command.state < DONE:
            command.error = error
            self._later.append(partial(self._retire, command))
            self._settle()

    def withdraw(self, command: Command, spoiled: Sequence[Use] = ()) -> None:
        """Make it as if a held command, or a map that nobody has seen, had never been called.

        The bytes of ``spoiled`` become invalid when its turn would have come.
        """
        try:
            self._withdraw(command, spoiled)
        except BaseException as fault:
            self._fault = fault
        self._settle()

    def break_down(self, fault: BaseException) -> None:
        """Lose the context to an unexpected error, after which the books cannot be trusted."""
        self._fault = fault
        self.poll()

    def _break_down(self) -> None:
        fault = self._fault
        if self.loss is None:
            error = DeviceLostError(f"aclasync's bookkeeping was cut short by {fault!r}")
            error.__cause__ = fault
            Order._mark_lost(self, error, "the context")
        self.has_invalid_bytes, self._nudged = True, False
        commands = self._let_all_go()
        self.keep_alive += commands
        self._end_unconditionally(commands)
        self.on_loss()
        self._fault = None
        if self._inbox or self._later or self._ready:
            self.post()
        if fault is not None and not isinstance(fault, Exception):
            raise fault

    def _mark_lost(self, error: DeviceLostError, label: str) -> None:
        super()._mark_lost(error, label)
        self._later.appendleft(self._fail_all)

    def lose(self, error: DeviceLostError, *, abandon: bool = False) -> None:
        """Fail everything. With ``abandon``, do not even wait for threads."""
        if self.loss is None:
            super()._mark_lost(error, "the context")
        self.abandoned |= abandon
        self.later(self._fail_all)

    def _fail_all(self) -> None:
        self.has_invalid_bytes = True
        self.on_loss()
        for command in self._let_all_go():
            self.keep_alive.append((command.event, command.run))
            self._retire(command)

    def _let_all_go(self) -> list[Command]:
        """Stop watching the driver, and return the commands that a lost context ends at once."""
        for lane in self.active:
            if lane.name != FOREIGN:
                self.left_running += [command.event for command in lane.inflight]
            lane.inflight.clear()
        self.active.clear()
        return [
            c for c in (*self.pending, *self.internal) if self.abandoned or not _is_on_a_thread(c)
        ]

    def take_events(self) -> list[object]:
        """Take the events from finished commands, for the caller to drop behind the gate."""
        events = self.keep_alive + self.left_running
        self.keep_alive, self.left_running = [], []
        while self._finished:
            old = self._finished.popleft()
            events += (old.event, old.earlier)
            old.event, old.earlier = None, ()
        return events


def _is_on_a_thread(command: Command) -> bool:
    return command.state == RUNNING and command.lane is not None and command.duration is None


def _was_set_free(command: Command) -> bool:
    return command.deps is not None and not command.deps


def _events_before(command: Command, lane: Lane) -> list[Any] | None:
    """Return the events that the driver must wait for, all of which it has."""
    events, stack = [], list(command.deps or ())
    while stack:
        other = stack.pop()
        if type(other) is Join:
            stack += other.deps or ()
        elif other.lane is not lane or lane.out_of_order:
            events.append(other.event)
    return events or None
