"""How a playback's driver calls are made: at once if they are few, and else portion by portion."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice
from time import perf_counter

from ..._backend.protocol import Enqueue, NewEvents
from ..._core.command import Command
from ..._core.errors import AclError, InvalidObjectStateError
from ..._core.states import DONE
from ..._engine.lanes import LIGHT, Lane
from ..._engine.steps import (
    QUICK,
    SLOW,
    CutShort,
    DeviceStep,
    Grant,
    Once,
    ThreadLimit,
    ThreadStep,
    without_frames,
)
from ..._runtime.runtime import Runtime
from .plan import Detours, Numbers, Plan

PORTION = 96  # This many calls take the loop about half a millisecond.
_AHEAD = 3  # With this many portions placed, one is usually waiting for room in the lane.


class Feed:
    """The driver calls of one playback that have yet to be made."""

    def __init__(
        self,
        find_plan: Callable[[], Plan],
        numbers: Numbers,
        detours: Detours,
        times: int,
    ) -> None:
        self.is_broken = False  # A call was refused, so the later ones would work on garbage.
        self._find_plan = find_plan
        self._numbers = numbers
        self._detours = detours
        self._times = times
        self._plan: Plan | None = None
        self._rest: Iterable[Enqueue] | None = None

    def prepare(self) -> bool:
        """On the loop, look up the memory. Say whether a worker must make the next calls."""
        if self._rest is None or self._plan is None:
            self._plan = self._find_plan()
        return self._plan.is_slow(self._times)

    def take(self, count: int) -> Iterable[Enqueue]:
        if self._rest is None:
            assert self._plan is not None
            self._rest = iter(self._plan.enqueues(self._numbers, self._detours, self._times))
        return () if self.is_broken else islice(self._rest, count)


class Portion(DeviceStep):
    """Up to ``weight`` calls of a feed."""

    def __init__(self, feed: Feed, lane: Lane, weight: int) -> None:
        self.lane = lane
        self._weight = weight
        self._feed = feed

    def prepare(self, command: Command, lane: Lane) -> int:
        return SLOW if self._feed.prepare() else QUICK

    def enqueue(self, lane: Lane, events: NewEvents) -> int:
        each, count = events if lane.tracks_from == LIGHT else None, 0
        try:
            for call in self._feed.take(self._weight):
                call(each)
                count += 1
        except AclError as error:
            self._feed.is_broken = True
            raise CutShort(count + 1, without_frames(error)) from None
        return count or 1


class _PortionOfMany(Portion):
    def __init__(self, feed: Feed, lane: Lane, weight: int, on_end: Callable[[], None]) -> None:
        super().__init__(feed, lane, weight)
        self._on_end = on_end

    def release(self) -> None:
        self._on_end()


class _HostPortion(ThreadStep):
    """The same on `Target.CPU`."""

    def __init__(self, feed: Feed, limit: ThreadLimit, weight: int, on_end: Callable[[], None]):
        super().__init__(limit)
        self._feed = feed
        self._weight = weight
        self._on_end = on_end
        feed.prepare()

    def run(self) -> None:
        for call in self._feed.take(self._weight):
            call(None)

    def release(self) -> None:
        self._on_end()


class Portions(Grant):
    """Keeps a command running while commands of aclasync's own make its ``weight`` calls.

    Those take their turn in the lane like any others, so the loop and the driver keep up.
    """

    def __init__(
        self,
        runtime: Runtime,
        command: Command,
        feed: Feed,
        lane: Lane | None,
        weight: int,
        should_stop: Callable[[], bool],
    ) -> None:
        self._runtime = runtime
        self._command = command
        self._feed = feed
        self._lane = lane
        self._left = weight
        self._should_stop = should_stop
        self._placed: list[Command] = []
        self._error: BaseException | None = None
        self._began = perf_counter()

    def go_on(self) -> None:
        command, dispatcher = self._command, self._runtime.dispatcher
        for portion in [portion for portion in self._placed if portion.state >= DONE]:
            self._placed.remove(portion)
            self._error = self._error or portion.error
        if self._left and self._error is None and self._should_stop():
            self._error = InvalidObjectStateError(
                "it was stopped between rounds, because its scope or its caller ended early"
            )
            command.owner = None  # That is no failure to report.
        if command.state >= DONE or self._error is not None:
            self._left, self._feed.is_broken = 0, True
        while self._left and len(self._placed) < (1 if self._lane is None else _AHEAD):
            self._place(min(self._left, PORTION))
        if self._placed:
            dispatcher.watcher.hurry(perf_counter())
        else:
            command.duration = perf_counter() - self._began
            dispatcher.finish(command, self._error)

    def _place(self, weight: int) -> None:
        runtime, lane = self._runtime, self._lane
        step: DeviceStep | ThreadStep
        if lane is None:
            step = _HostPortion(self._feed, runtime.transfer_threads, weight, self.go_on)
        else:
            step = _PortionOfMany(self._feed, lane, weight, self.go_on)
        self._left -= weight
        self._placed.append(Command(Once(f"part of {self._command.label}", step), lane=lane))
        runtime.dispatcher.place(self._placed[-1])
