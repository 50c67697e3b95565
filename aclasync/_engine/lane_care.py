"""What some drivers' queues need a thread for: to be made, and to be waited for."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial

from .._backend.protocol import Handle
from .._core.command import Command, Point
from .._core.errors import AclError, DeviceLostError
from .._core.lifetime import ContextState
from .._core.states import DONE
from .inbox import Inbox
from .lanes import MAX_LANES, Lane, QueueFinish
from .steps import Job, Once, ThreadLimit, without_frames
from .threads import Watcher

_log = logging.getLogger("aclasync")

PATIENCE = 1.0  # A call that has run for this many seconds may have met a reset.


class _Opening(Job[Handle]):
    def __init__(self, limit: ThreadLimit, lane: Lane, then: Callable[[], None]) -> None:
        super().__init__(limit, partial(lane.driver.create_queue, *lane.kind))
        self._lane, self._then = lane, then

    def release(self) -> None:
        lane = self._lane
        if not lane.is_open and self.results:
            lane.take_queue(self.results.pop())
        elif not lane.is_open:  # The first command will try again, and get the error.
            _log.warning("making %s failed, and is tried again", lane.name)
        lane.opens_slowly = False
        self._then()


class LaneCare:
    """Does that for the lanes of one context, through the dispatcher's ``place`` and ``lose``."""

    def __init__(
        self,
        context: ContextState,
        inbox: Inbox,
        watcher: Watcher,
        place: Callable[[Command], None],
        lose: Callable[[DeviceLostError], None],
    ) -> None:
        self._context = context
        self._inbox = inbox
        self._watcher = watcher
        self._place = place
        self._lose = lose
        self._makers = ThreadLimit("queue makers", 2, repeatable=True)
        self._waiters = ThreadLimit("queue waiters", MAX_LANES)
        self._jobs: dict[Lane, Command] = {}  # This has the latest of each lane.
        self._oldest: dict[Lane, Point] = {}  # These were first in their lanes at the last look.
        self._will_look = False

    def open(self, lane: Lane, then: Callable[[], None]) -> None:
        """Make a lane's queue on a worker, unless that is under way."""
        if self._is_free(lane):
            step = _Opening(self._makers, lane, then)
            self._jobs[lane] = command = Command(Once("create a queue", step))
            self._place(command)

    def finish(self, lane: Lane, refusal: AclError | None = None) -> QueueFinish:
        """Have a worker wait for all that a lane has. If that fails, the context is lost."""
        if refusal is not None:
            _log.warning("a thread waits for %s, after %r", lane.name, without_frames(refusal))
        wait = QueueFinish()
        job = Job(self._waiters, partial(self.finish_on_worker, lane, wait))
        self._jobs[lane] = command = Command(Once("wait for a queue", job))
        self._inbox.post(partial(self._place, command))  # The caller is in the middle of a call.
        return wait

    def _is_free(self, lane: Lane) -> bool:
        return lane not in self._jobs or self._jobs[lane].state >= DONE

    def finish_on_worker(self, lane: Lane, wait: QueueFinish | None = None) -> None:
        try:
            lane.driver.finish(lane.queue)
        except AclError as error:
            loss = DeviceLostError(f"a queue is stuck: {error}", getattr(error, "code", None))
            self._inbox.post(partial(self._lose, loss))
        else:
            if wait is not None:
                wait.has_ended = True

    def watch_for_resets(self) -> None:
        """There is work in a driver that reports a reset only to a call that waits."""
        if not self._will_look:
            self._will_look = True
            self._watcher.call_later(PATIENCE, partial(self._inbox.post, self._look))

    def _look(self) -> None:
        self._will_look, earlier = False, self._oldest
        lanes = [lane for lane in self._context.active if isinstance(lane, Lane)]
        self._oldest = {lane: lane.calls[0] for lane in lanes}
        for lane, point in self._oldest.items():
            if earlier.get(lane) is point and self._is_free(lane):
                self.finish(lane)
        if self._oldest:
            self.watch_for_resets()
