"""A context's threads: workers for slow calls, and the watcher that notices completions.

All are daemons, so that a kernel that never ends cannot keep the process alive. That is why
the workers are not a ``ThreadPoolExecutor``, whose threads are joined at exit.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from time import perf_counter

_SHORTEST_SLEEP = 50e-6
_LONGEST_SLEEP = 1.3e-3
_RELIEVED_SLEEP = 8e-3  # while the loop polls for itself, from which each look takes the GIL
_SLEEP_SHARE = 1 / 16  # of the time waited so far, which bounds how late a waiter wakes
_LOOKS_IN_HAND = 3  # It looks this often in the time for which the driver has work in hand.
_LINGER = 0.02  # how long it keeps watching after the last command, since more tend to follow


class _WorkerState(threading.local):
    priority = 0  # This is that of the command which the thread is working for.


on_this_thread = _WorkerState()


def _join_briefly(threads: list[threading.Thread]) -> None:
    """See threads out that were told to end, but never hold the loop for one that is busy."""
    deadline = perf_counter() + 0.002
    for thread in tuple(threads):
        thread.join(max(deadline - perf_counter(), 0))


class Workers:
    """Runs each job at once, on an idle thread or a new one. Callers limit their number."""

    def __init__(self) -> None:
        self.threads: list[threading.Thread] = []
        self._idle: list[SimpleQueue[Callable[[], object] | None]] = []
        self._lock = threading.Lock()
        self._stopped = False

    def run(self, job: Callable[[], object]) -> None:
        """Start ``job``, which must not raise. Safe in any thread."""
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = self._hire()
        inbox.put(job)

    def prestart(self, count: int) -> None:
        self._idle += [self._hire() for _ in range(count)]

    def _hire(self) -> SimpleQueue[Callable[[], object] | None]:
        inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        thread = threading.Thread(
            target=self._serve, args=[inbox], name="aclasync worker", daemon=True
        )
        thread.start()
        self.threads.append(thread)
        return inbox

    def _serve(self, inbox: SimpleQueue[Callable[[], object] | None]) -> None:
        while job := inbox.get():
            job()
            del job
            with self._lock:
                if self._stopped:
                    return
                self._idle.append(inbox)

    def stop(self) -> None:
        """End the idle threads now, and the others after their job."""
        with self._lock:
            self._stopped = True
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().put(None)
        _join_briefly(self.threads)


class Watcher:
    """A thread that polls in real time while there is work, and that exists only while needed.

    ``look`` says whether anything is in flight, and itself tells the loop what has finished.
    Timers are called on this thread.
    """

    def __init__(self, look: Callable[[], bool]) -> None:
        self.alert = False  # whether it will look again within its longest sleep
        self.is_relieved = False  # whether the loop has polled since, with no task asleep
        self._next_look = math.inf  # While it polls and is asleep, it wakes by itself at this time.
        self._look = look
        self._since = 0.0
        self._timers: dict[Callable[[], None], float] = {}
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._alive = False
        self._stopped = False

    def rouse(self) -> None:
        with self._lock:
            self.alert = True
            if self._alive:
                self._bell.put(None)
            elif not self._stopped:
                thread = threading.Thread(target=self._run, name="aclasync watcher", daemon=True)
                thread.start()
                self._threads = [thread]
                self._alive = True

    def hurry(self, seconds: float) -> None:
        """Poll as often as suits a wait that has lasted so long."""
        now = perf_counter()
        self._since, self.is_relieved = max(now - seconds, self._since), False
        if self._next_look > now + 2 * self._pause(now):  # Waking it takes tens of microseconds.
            self.rouse()

    def keep_up(self, in_hand: float) -> None:
        """Poll often enough that a driver with work for so many seconds never runs out of it.

        That takes far fewer looks than a prompt wake does, and each costs a CPU device its core.
        """
        self.hurry(in_hand / _LOOKS_IN_HAND / _SLEEP_SHARE)

    def _pause(self, now: float) -> float:
        return max(min((now - self._since) * _SLEEP_SHARE, _LONGEST_SLEEP), _SHORTEST_SLEEP)

    def call_later(self, delay: float, timer: Callable[[], None]) -> None:
        self._timers[timer] = perf_counter() + delay
        self.rouse()

    def cancel(self, timer: Callable[[], None]) -> None:
        self._timers.pop(timer, None)

    def stop(self) -> None:
        self._stopped = True
        self._bell.put(None)
        _join_briefly(self._threads)

    def _run(self) -> None:
        last_busy = perf_counter()
        while not self._stopped:
            now, self._next_look = perf_counter(), math.inf
            timers = self._timers.copy()
            for timer, due in timers.items():
                if due <= now and self._timers.pop(timer, None) is not None:
                    timer()
            is_relieved, self.is_relieved = self.is_relieved, False
            if self._look() or is_relieved:
                last_busy = now
            cost = perf_counter() - now  # which is high only with thousands of pyopencl events
            if is_relieved:
                pause = _RELIEVED_SLEEP
            elif now - last_busy < _LINGER:
                pause = max(self._pause(now), min(4 * cost, _LINGER / 2))
                self._next_look = now + pause
            else:
                with self._lock:
                    self.alert = False  # from here on, new work rouses it
                    if self._look():
                        self.alert = True
                        continue
                    if not (timers := self._timers.copy()):
                        self._alive = False
                        return
                pause = min(max(min(timers.values()) - now, 0.0), threading.TIMEOUT_MAX)
            with contextlib.suppress(Empty):
                self._bell.get(timeout=pause)
                while True:
                    self._bell.get_nowait()
