"""The action that makes a recording's driver calls: for a replay, a call or a group of items."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from .._backend.protocol import NewEvents
from .._core.command import Action, Command, Kept, Step
from .._core.costs import Cost, Mix
from .._core.failures import Refusal
from .._core.ledger import Ledger
from .._core.lifetime import ScopeState
from .._core.states import DONE, RUNNING
from .._core.withdrawal import lasting_writes
from .._engine.lanes import Kind, Lane
from .._engine.steps import QUICK, SLOW, Preamble
from .._memory.bounce import Bounces
from .._memory.steps import CallsWithScratch
from .._memory.unwritten import Flow
from .plan import Enqueue, Numbers, Plan
from .portions import PORTION, Portions, make_calls
from .state import Binding, RecordingState
from .timing import timing_of

_MAX_PLANS = 64  # for each script


class Playback(CallsWithScratch):
    """Its temporaries are scratch buffers, which the next call in the lane can use again.

    ``numbers`` has those of each item. If there are several, its buffers have room for ``room``.
    """

    bounces: Bounces | None = None  # They are the host's ends of its transfers.
    flow: Flow | None = None
    stand_in: Action | None = None  # This checked launch is placed in its stead.
    is_stopping = False  # Its caller wants no more of it.
    _cost: Mix | None = None

    def __init__(
        self,
        verb: str,
        state: RecordingState,
        binding: Binding,
        owner: ScopeState,
        numbers: Numbers,
        times: int = 1,
        room: int = 1,
    ) -> None:
        self.script = script = binding.script
        self.state = state
        self.binding = binding
        self.uses = binding.uses
        self.times = times
        count = len(numbers)
        self.weight = script.weight * times * count - script.stacked_weight * (count - 1)
        self.is_short = 0 < self.weight <= PORTION and state.runtime.driver is not None
        self.sizes = script.block_sizes if room == 1 else script.sizes_for(room)
        self._verb = verb
        self._numbers = numbers
        if (sharing := state.runtime.dispatcher.sharing) and self.is_short:
            timing, rounds = timing_of(script, numbers[0]), times * count
            self._cost = cost = timing.of_rounds(rounds)
            if cost is not None and timing.count * rounds > 1:
                self.is_short = sharing.backlog_of(script.device).shares_for(cost) <= 1
        self._allocator, self._account = state.runtime.allocator, owner.account

    @property
    def label(self) -> str:
        return f"{self._verb} of {self.state.label}"

    @property
    def keeps(self) -> Sequence[Kept]:
        pinnings = () if self.bounces is None else self.bounces.pinnings
        return [*self.binding.keeps, *pinnings] if pinnings else self.binding.keeps

    @property
    def scratch_name(self) -> str:
        return f"the temporaries of {self.state.label}"

    def cost(self) -> Mix | None:
        if self._cost is None:  # The context may have got its backlog since this was made.
            rounds = self.times * len(self._numbers)
            self._cost = timing_of(self.script, self._numbers[0]).of_rounds(rounds)
        return self._cost

    def calls_with_costs(self) -> Iterator[tuple[Enqueue, Cost | None]]:
        """It has a plan of its own for these, since other calls come between its portions."""
        script, numbers = self.script, self._numbers
        costs = timing_of(script, numbers[0]).of_each(script, len(numbers), self.times)
        return zip(self.calls_of(self.new_plan()), costs, strict=False)

    def way(self, lane: Lane) -> int:
        self._is_on_thread = self.script.is_cold(lane.kind.device)
        return SLOW if self._is_on_thread else QUICK

    def send(self, lane: Lane, events: NewEvents) -> int:
        script = self.script
        if script.cold and not self._is_on_thread and script.is_cold(lane.kind.device):
            return 0
        plan = self.plan()
        try:
            return make_calls(self.calls_of(plan), self.weight, lane, events)
        finally:
            if script.transfers:
                plan.forget_hosts()

    def plan(self) -> Plan:
        """Look up the memory, and return the plan for that. Loops come back to the same."""
        script, binding, count = self.script, self.binding, len(self._numbers)
        blocks = [block.memory for block in self.blocks]
        outside = [storage.memory for storage in binding.storages]
        if (plan := script.plans.get(key := (count, binding.shifts, *blocks, *outside))) is None:
            if len(script.plans) >= _MAX_PLANS:
                script.plans.clear()
            plan = script.plans[key] = self.new_plan()
        return plan

    def new_plan(self) -> Plan:
        script, binding = self.script, self.binding
        places = {ours: (self.blocks[n].memory, 0) for ours, n in script.temporaries.items()}
        for ours, storage, shift in zip(
            script.outside, binding.storages, binding.shifts, strict=True
        ):
            places[ours] = (storage.memory, shift)
        return Plan(script, self.state.runtime.driver, places, len(self._numbers))

    def calls_of(self, plan: Plan) -> Iterable[Enqueue]:
        hosts = () if self.bounces is None else self.bounces.hosts
        return plan.enqueues(self._numbers, hosts, self.times)

    def release(self) -> None:
        super().release()
        if self._verb == "replay" and self.bounces is not None:  # No caller waits to do that.
            self.bounces.close()


def _is_needless(command: Command, scope: Ledger) -> bool:
    """Whether nothing that outlives its scope depends on it."""
    is_followed = any(follower.state < DONE for follower in command.followers or ())
    return not (is_followed or lasting_writes(command, scope))


class Turn(Preamble):
    """The first step of a playback that is held. A long one gets a lane of that ``kind``."""

    def __init__(self, playback: Playback, kind: Kind) -> None:
        self._playback = playback
        self._kind = kind

    def advance(self, command: Command) -> Step | None:
        playback = self._playback
        if playback.bounces is not None and (error := playback.bounces.error) is not None:
            # A thread has met this with its arrays. That spoils nothing if a task waits to hear it.
            raise Refusal(error) if command.queue is None else error
        if playback.is_short:
            return playback
        if not playback.borrow(command, None):
            return None
        script, queue = playback.script, command.queue

        def should_stop() -> bool:
            has_rounds = playback.times > 1 or script.has_repeats
            if queue is not None and queue.owner.ends_early:
                has_begun = command.state == RUNNING  # Until then, its scope withdraws it.
                return has_rounds or (has_begun and _is_needless(command, queue.owner))
            # Stopping shows in nothing but the time, if a call writes only its own results.
            is_seen = script.writes_outside or bool(playback.state.recorded.outs)
            return playback.is_stopping and (has_rounds or not is_seen)

        runtime, calls = playback.state.runtime, playback.calls_with_costs()
        return Portions(
            runtime, command, script, calls, self._kind, should_stop, playback.release
        ).start()

    def release(self) -> None:
        self._playback.release()
