"""The public face of a recording, and the ways in which it is called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, TypeVar, cast

from ..._core.command import Action
from ..._core.errors import InvalidArgumentError
from ..._core.lifetime import ScopeState
from ..._core.types import as_int
from ..._engine.lanes import Kind, Lane
from ..._engine.loop import atomic
from ..._resources.queue_state import QueueState
from ..._resources.resource import Resource
from .contract import Contract
from .playback import Playback
from .recorder import recorder_of
from .stand_ins import Values
from .state import RecordingState

R_co = TypeVar("R_co", covariant=True)


class Recording(Resource, Generic[R_co]):
    """A function whose commands were checked once, by `Scope.record`.

    Await a call of it, give it to `Scope.stream`, or to `Queue.replay`. It keeps the programs,
    tensors, images and samplers that it uses alive.
    """

    __slots__ = ("_contract", "_state")

    def __init__(self, state: RecordingState, contract: Contract) -> None:
        super().__init__(state.runtime, state)
        self._contract = contract
        self._state = state

    async def __call__(self, *args: object) -> R_co:
        """Return what ``await fn(child, *args)`` would. It is one command, in call order.

        Raises `InvalidArgumentError` if the arguments do not fit the examples, or if something
        that the function reads from outside has changed.

        Cancellation: all or nothing. A call that has not begun is withdrawn, and one that has is
        finished first, unless it has a long replay in it. No array is touched afterwards.
        """
        return cast("R_co", await call(self, self._state.owner, args))

    def _details(self) -> tuple[str, ...]:
        return (f"{len(self._state.recorded.operations)} commands",)


def state_of(value: object) -> RecordingState:
    if not isinstance(value, Recording):
        raise InvalidArgumentError(f"replay takes a recording from record(), not {value!r}")
    return value._state


def take(recording: Recording[object], args: Sequence[object]) -> Values:
    """Check that a recording can serve a call, and return the call's values."""
    state, contract = recording._state, recording._contract
    runtime = state.runtime
    runtime.check_open(state)
    if runtime.recorders and (recorder := recorder_of(runtime)):
        recorder.depend_on(contract.outside)
    return contract.take(args)


@atomic
async def call(recording: Recording[object], owner: ScopeState, args: Sequence[object]) -> object:
    """Call a recording, with its temporaries on the account and the device of ``owner``."""
    state = recording._state
    runtime = state.runtime
    if owner.context is not state.context:
        raise InvalidArgumentError(f"{state.label} belongs to another context")
    runtime.check_open(state)
    await runtime.loop.check_cancelled()
    values = take(recording, args)
    if runtime.recorders and (recorder := recorder_of(runtime)):
        await runtime.loop.pause()
        return recorder.replay(state, values, 1)
    binding = state.bind(values, owner.device)
    playback = Playback(state, binding, Kind(owner.device))
    playback.add(values)
    playback.place(owner)
    try:
        await _wait_for(playback)
        return playback.result(0)
    finally:
        playback.close()


async def _wait_for(playback: Playback) -> None:
    if (command := playback.command) is None:
        return
    waiter, writes = playback.runtime.waiter, playback.binding.script.writes_outside
    try:
        await waiter.wait_or_withdraw(command, must_report=writes, on_interruption=playback.stop)
    except BaseException as interruption:
        if helpers := playback.pending():
            await waiter.wait_shielded(helpers, interruption)
        raise
    if helpers := playback.pending():
        await waiter.wait_shielded(helpers, None)


def replay_arguments(
    queue: QueueState, recording: Recording[object], args: Sequence[object], times: object
) -> tuple[RecordingState, Values, int]:
    """Check the arguments of `Queue.replay`."""
    state = state_of(recording)
    queue.runtime.check_open(state)
    if state.recorded.arrays or state.recorded.count > len(state.recorded.numbers):
        raise InvalidArgumentError(
            f"{state.label} takes or reads host arrays, so it cannot be replayed: await a call of "
            "it, or stream it"
        )
    return state, take(recording, args), as_int(times, "times")


def make_replay(
    queue: QueueState, state: RecordingState, values: Values, times: int
) -> tuple[Action, Lane | None]:
    device, out_of_order, profiling = queue.kind
    binding = state.bind(values, device)
    has_lane = state.runtime.driver is not None and not out_of_order
    lane = (queue.lane or queue.take_lane()) if has_lane else None
    playback = Playback(state, binding, Kind(device, False, profiling), times=times, lane=lane)
    playback.add(values)
    if not times:
        return Action("a replay of no rounds", (), [state]), None
    return playback.action("replay"), playback.lane
