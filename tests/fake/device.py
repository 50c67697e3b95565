"""The fake's commands: when they may run, and whether two of them race.

Two commands race unless the order between them is certain, however they happen to run: one
follows the other through queues and wait lists, or the host had seen the first end.
"""

from typing import Any, NamedTuple

import numpy as np

GARBAGE = 0xCD


class Touch(NamedTuple):
    """The bytes that a command uses, in a buffer or an image, or on the host."""

    view: np.ndarray
    writes: bool
    memory: Any = None


class Op:
    """One command. ``work`` returns true if it fails."""

    def __init__(self, name, queue, work, touches, waits, uses):
        self.name = name
        self.queue = queue
        self.work = work
        self.touches = touches
        self.waits = waits  # the commands of its wait list
        self.uses = uses  # the objects that must outlast it
        self.follows = []
        self.before = None  # the one before it, in a queue that keeps order
        self.past = 0  # a bit for itself, and for each command that must end before it begins
        self.bit = 0
        self.flushed = False
        self.doomed = False
        self.is_tracked = True  # It has an event.
        self.ended = False
        self.failed = False
        self.times = (0, 0, 0)


class Device:
    """The commands of one context. The caller has the fake's lock."""

    def __init__(self, fake):
        self.pending = []  # not yet run
        self._fake = fake
        self._unseen = []  # the host cannot know that they have ended
        self._seen = 0
        self._unwaited = 0  # a bit for each download that no waiting call has covered
        self._clock = 0
        self._count = 0

    def add(self, op):
        queue = op.queue
        op.bit = op.past = 1 << self._count
        self._count += 1
        if not queue.out_of_order:
            op.before = queue.last
            op.follows = [] if queue.last is None else [queue.last]
        elif op.name == "marker" or (op.name == "barrier" and not op.waits):
            op.follows = [other for other in self._unseen if other.queue is queue]
        elif queue.barrier is not None:
            op.follows = [queue.barrier]
        if op.name == "barrier":
            queue.barrier = op
        op.follows += op.waits
        for other in op.follows:
            op.past |= other.past
        for other in self._unseen:
            if not other.bit & op.past and (reason := _conflict(op, other)):
                self._fake.violate(f"race: {op.name} and {other.name} are unordered, and {reason}")
        if op.name == "download":
            self._unwaited |= op.bit
        queue.last = op
        queue.pending += 1
        op.times = (self._tick(), 0, 0)
        self.pending.append(op)
        self._unseen.append(op)
        self._fake.is_held(op.name, command=True)

    def flush(self, queue=None):
        for op in self.pending:
            op.flushed |= queue in (None, op.queue)
        self._fake.changed.notify_all()

    def step(self):
        """Run one command that may run, if there is any."""
        ready = [
            op
            for op in self.pending
            if op.flushed
            and all(other.ended for other in op.follows)
            and not self._fake.is_held(op.name, command=True)
        ]
        if not ready or self._fake.was_reset:
            return False
        op = self._fake.random.choice(ready)
        op.times = (op.times[0], self._tick(), self._tick())
        caught = self._fake.contagious and any(other.failed for other in op.waits)
        if op.before is not None and op.before.failed and not op.before.is_tracked:
            caught |= self._fake.markers_tell_failures
        op.failed = op.doomed or caught or bool(op.work())
        for touch in op.touches if op.failed else ():
            if touch.writes:
                touch.view[...] = GARBAGE
        if op.failed:
            self._unwaited &= ~op.bit
        if op.name != "barrier":
            self._fake.ran.append((op.name, op.queue.device))
        self._end(op)
        return True

    def run_until(self, condition):
        while not condition():
            if self._fake.was_reset and not self._fake.lost:
                self._fake.lose()
            elif not self.step():
                self._fake.changed.wait()

    def see(self, op):
        """The host has learnt that ``op`` has ended."""
        if not op.bit & self._seen:
            self._seen |= op.past
            for other in self._unseen:
                if other.bit & self._seen:
                    other.touches = ()  # A driver keeps no reference to an array.
            self._unseen = [other for other in self._unseen if not other.bit & self._seen]

    def wait(self, op):
        """A call that waits has returned for ``op``. Reading its status does not count."""
        self._unwaited &= ~op.past

    def is_unwaited(self, op):
        """Whether the host may not yet use what was downloaded by ``op``, or before it."""
        return bool(self._unwaited & op.past)

    def see_queue(self, queue):
        for op in self._unseen[::-1]:
            if op.queue is queue and op.ended:
                self.see(op)

    def using(self, thing):
        return [op for op in self._unseen if thing in op.uses]

    def touching(self, array):
        return [
            op
            for op in self._unseen
            if any(np.may_share_memory(touch.view, array) for touch in op.touches)
        ]

    def drop_all(self):
        for op in tuple(self.pending):
            op.failed = True
            self._end(op)
        self._unseen.clear()

    def _end(self, op):
        op.ended, op.work, op.follows, op.waits, op.before = True, None, (), (), None
        op.queue.pending -= 1
        self.pending.remove(op)
        self._fake.changed.notify_all()

    def _tick(self):
        self._clock += 1000
        return self._clock


def _conflict(op, other):
    for ours in op.touches:
        for theirs in other.touches:
            if not (ours.writes or theirs.writes) or ours.memory is not theirs.memory:
                continue
            if np.shares_memory(ours.view, theirs.view):
                return "use the same bytes"
            if ours.memory is not None and op.queue.device != other.queue.device:
                return "use one buffer on two devices"
    return None
