"""The public face of a recording, and the checks with which each use of it begins."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar, cast

from .._commands.event import Event
from .._core.errors import InvalidArgumentError
from .._core.lifetime import ScopeState
from .._core.types import as_int
from .._engine.loop import atomic
from .._resources.queue_state import QueueState
from .._resources.resource import Resource
from . import running
from .contract import Contract
from .recorder import recorder_of
from .stand_ins import Values
from .state import RecordingState

R_co = TypeVar("R_co", covariant=True)


class Recording(Resource, Generic[R_co]):
    """A function whose commands were checked once, by `Scope.record`.

    Await a call of it, give it to `Scope.stream`, or to `Queue.replay`. It keeps the programs,
    tensors, images and samplers that it uses alive.
    """

    __slots__ = ("_contract", "_function", "_state")

    def __init__(
        self, state: RecordingState, contract: Contract, function: Callable[..., Awaitable[R_co]]
    ) -> None:
        super().__init__(state.runtime, state)
        self._contract = contract
        self._function = function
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


def function_of(recording: Recording[object]) -> Callable[..., Awaitable[object]]:
    return recording._function


def take(recording: Recording[object], args: Sequence[object]) -> Values:
    """Check that a recording can serve a call, and return the call's values."""
    state, contract = recording._state, recording._contract
    runtime = state.runtime
    runtime.check_open(state)
    if runtime.recorders and (recorder := recorder_of(runtime)):
        recorder.depend_on(contract.outside)
    values = contract.take(args)
    values += [None] * (state.recorded.count - len(values))
    return values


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
    numbers = [binding.script.pack(values)]
    await running.call(state, binding, owner, owner.device, [values], numbers)
    return state.recorded.result(values)


@atomic
def replay(
    queue: QueueState, recording: object, args: Sequence[object], times: object, wait_for: object
) -> Event:
    """See `Queue.replay`."""
    runtime, state = queue.runtime, state_of(recording)
    runtime.check_open(state)
    if state.recorded.arrays or state.recorded.count > len(state.recorded.numbers):
        raise InvalidArgumentError(
            f"{state.label} takes or reads host arrays, so it cannot be replayed: await a call of "
            "it, or stream it"
        )
    values, rounds = take(cast("Recording[object]", recording), args), as_int(times, "times")
    if runtime.recorders and (recorder := recorder_of(runtime)):
        recorder.replay(state, values, rounds)
        return recorder.event(wait_for)
    return running.replay(queue, state, values, rounds, wait_for)
