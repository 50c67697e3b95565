"""How a playback's driver calls are made: at once if they are few, and else portion by portion."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import islice
from time import perf_counter
from typing import Self

from .._backend.protocol import NewEvents
from .._core.command import Command
from .._core.costs import Cost, Mix, mix_of
from .._core.errors import AclError, InvalidObjectStateError
from .._core.ledger import Failure
from .._core.states import DONE, HELD
from .._engine.lanes import LIGHT, Kind, Lane
from .._engine.steps import (
    QUICK,
    SLOW,
    CutShort,
    DeviceStep,
    Once,
    Parts,
    ThreadStep,
    without_frames,
)
from .._runtime.runtime import Runtime
from .plan import Enqueue
from .script import Script

PORTION = 96  # This many calls take the loop about half a millisecond.
_AHEAD = 3  # With this many portions placed, one is usually waiting for room in the lane.


def make_calls(calls: Iterable[Enqueue], most: int, lane: Lane, events: NewEvents) -> int:
    """Gated. Make up to ``most`` calls. The last has an event, and each has if the lane wants."""
    each, queue, count = events if lane.tracks_from == LIGHT else None, lane.queue, 0
    try:
        for call in islice(calls, most):
            if count and lane.out_of_order:
                lane.driver.follow(queue, ())
            call(queue, events if count + 1 == most else each)
            count += 1
    except AclError as error:
        if count:
            raise CutShort(count, without_frames(error)) from None
        raise
    return count


class Portions(Parts):
    """Keeps a command running while commands of aclasync's own make its ``calls``.

    Those take their turn in a lane like any others, so the loop and the driver keep up. They may
    pass each other on the way, so each makes the oldest of the `batches`, whichever was cut for it.
    """

    def __init__(
        self,
        runtime: Runtime,
        command: Command,
        script: Script,
        calls: Iterator[tuple[Enqueue, Cost | None]],
        kind: Kind,
        should_stop: Callable[[], bool],
        on_release: Callable[[], None],
    ) -> None:
        self.script = script
        self.batches: deque[list[Enqueue]] = deque()
        self._calls = calls
        self._next = next(calls, None)
        self._runtime = runtime
        self._command = command
        self._lanes = runtime.lanes
        self._lane = None if runtime.lanes is None else runtime.lanes.take(kind)
        self._should_stop = should_stop
        self._on_release = on_release
        self._placed: list[Command] = []
        self._error: BaseException | None = None
        self._began = perf_counter()
        # While its first portion waits for a backlog, the whole can still be withdrawn.
        self.is_put_off = runtime.dispatcher.sharing is not None and self._lane is not None

    def start(self) -> Self:
        self.go_on()
        return self

    def note_turn(self) -> None:
        """The driver is about to get a portion."""
        if self.is_put_off and self._command.state == HELD:
            self.is_put_off, self._began = False, perf_counter()
            self._runtime.dispatcher.run(self._command)

    def go_on(self) -> None:
        command, dispatcher = self._command, self._runtime.dispatcher
        for portion in [portion for portion in self._placed if portion.state >= DONE]:
            self._placed.remove(portion)
            self._error = self._error or portion.error
        if self._must_stop():
            self._stop()
        if command.state >= DONE or self._error is not None:
            self._drop_the_rest()
        while self._next and len(self._placed) < (1 if self._lane is None else _AHEAD):
            self._place_the_next()
        if self._placed:
            if dispatcher.sharing is not None and command.state < DONE:
                dispatcher.sharing.overseers[self._oversee] = None
            dispatcher.hurry()
        else:
            command.duration = perf_counter() - self._began
            dispatcher.finish(command, self._error)

    def make_no_more(self) -> None:
        self._next, self._calls = None, iter(())
        self.batches.clear()

    def take_batch(self) -> list[Enqueue]:
        """Safe in any thread."""
        try:
            return self.batches.popleft()
        except IndexError:
            return []

    def _drop_the_rest(self) -> None:
        self.make_no_more()
        for portion in self._held():
            self._runtime.dispatcher.withdraw(portion)

    def _held(self) -> list[Command]:
        return [portion for portion in self._placed if portion.state == HELD]

    def _must_stop(self) -> bool:
        is_going = self._error is None and self._command.state < DONE
        return is_going and self._should_stop() and bool(self._next or self._held())

    def _stop(self) -> None:
        """This is no failure to report. Nor is what follows from it in a scope that ends early."""
        command, owner = self._command, self._command.owner
        self._error = InvalidObjectStateError(
            "it was stopped between rounds, because its scope or its caller ended early"
        )
        self._error.add_note(f"in {command.label}")
        origin = owner if owner is not None and owner.ends_early else None
        command.failure, command.owner = Failure(self._error, command.label, origin), None

    def _oversee(self) -> None:
        """More urgent work may hold its portions for any time, so this cannot wait for one."""
        dispatcher, priority = self._runtime.dispatcher, self._command.priority
        if self._must_stop():
            dispatcher.later(self.go_on)
        for portion in self._placed:
            if portion.priority < priority:
                portion.priority = priority
                dispatcher.move_up(portion)

    def _cut_a_batch(self) -> Mix | None:
        """Take calls up to a share of the backlog, and return their cost.

        Brief calls go with the others, or they would use up the two that a driver may always have.
        """
        sharing, lane = self._runtime.dispatcher.sharing, self._lane
        backlog = None if sharing is None or lane is None else sharing.backlog_of(lane.kind.device)
        batch: list[Enqueue] = []
        units: dict[Hashable, int] = {}
        shares = 0.0
        while self._next is not None and len(batch) < PORTION:
            call, cost = self._next
            if backlog is not None and cost is not None:
                shares += backlog.shares_for(cost)
                if units and shares > 1:
                    break
                units[cost.kind] = units.get(cost.kind, 0) + cost.units
            batch.append(call)
            self._next = next(self._calls, None)
        self.batches.append(batch)
        return mix_of(units)

    def _place_the_next(self) -> None:
        runtime, lane, cost = self._runtime, self._lane, self._cut_a_batch()
        step = _HostPortion(self, runtime) if lane is None else _Portion(self, cost)
        self._placed.append(
            part := Command(Once(f"part of {self._command.label}", step), lane=lane)
        )
        part.priority, part.has_priority = self._command.priority, True
        runtime.dispatcher.place(part)

    def release(self) -> None:
        self._drop_the_rest()
        if (sharing := self._runtime.dispatcher.sharing) is not None:
            sharing.overseers.pop(self._oversee, None)
        if self._lanes is not None and self._lane is not None:
            self._lanes.give(self._lane)
        self._on_release()


class _Portion(DeviceStep):
    def __init__(self, whole: Portions, cost: Mix | None) -> None:
        self._whole = whole
        self._cost = cost

    def cost(self) -> Mix | None:
        return self._cost

    def prepare(self, command: Command, lane: Lane) -> int:
        self._whole.note_turn()
        return SLOW if self._whole.script.is_cold(lane.kind.device) else QUICK

    def enqueue(self, lane: Lane, events: NewEvents) -> int:
        batch = self._whole.take_batch()
        try:
            return make_calls(batch, len(batch), lane, events) or 1
        except AclError as error:
            self._whole.make_no_more()  # The later calls would work on garbage.
            raise CutShort(1, without_frames(error)) from None
        except CutShort:
            self._whole.make_no_more()
            raise

    def release(self) -> None:
        self._whole.go_on()


class _HostPortion(ThreadStep):
    """The same on `Target.CPU`."""

    def __init__(self, whole: Portions, runtime: Runtime) -> None:
        super().__init__(runtime.transfer_threads)
        self._whole = whole

    def run(self) -> None:
        for call in self._whole.take_batch():
            call(None, None)

    def release(self) -> None:
        self._whole.go_on()
