"""A recording as a playback for each operation, with real tensors for its temporaries."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .._checking.checked import checked_launch
from .._core.lifetime import ScopeState
from .._engine.lanes import Kind
from .._memory.storage import Storage
from .._memory.unwritten import Flow, mark_new
from .._resources.image import Image, Sampler, with_lifetime
from .._resources.tensor import Tensor
from .._resources.view import View
from .operations import (
    Copying,
    Filling,
    Launching,
    Number,
    Operation,
    Part,
    Reading,
    Temporary,
    Writing,
    walk,
)
from .playback import Playback
from .stand_ins import Values
from .state import Binding, RecordingState


class _Site(NamedTuple):
    owner: ScopeState
    kind: Kind


def must_go_one_by_one(state: RecordingState, binding: Binding, owner: ScopeState) -> bool:
    """Whether it is checked, or needs so much memory that spilling others might not make room."""
    if state.runtime.checks or not state.runtime.settings.spill_limit:
        return state.runtime.checks
    away, limit = owner.context.away, [*owner.account.lineage()][-1].reserved
    temporaries = sum(binding.script.block_sizes)
    missing = temporaries + sum([storage.nbytes for storage in binding.storages if storage in away])
    needed = temporaries + sum([storage.nbytes for storage in binding.storages])
    return missing > owner.account.room() and 2 * needed > limit


def one_by_one(
    verb: str,
    state: RecordingState,
    binding: Binding,
    owner: ScopeState,
    device: int,
    values: Values,
    times: int,
) -> Iterator[Playback]:
    """Yield a playback for each operation, so that each is checked or spills as if called.

    The temporaries are then real tensors, which get their memory in the turn of their first use.
    """
    runtime, views, temporaries = state.runtime, binding.views.copy(), []
    for position, origin in enumerate(state.recorded.tensors):
        if isinstance(origin, Temporary):
            storage = Storage(runtime.allocator, owner, "temporary", None, None, origin.layout)
            temporaries.append(storage)
            if storage.nbytes:
                runtime.allocator.spiller.add_absent(storage)
            else:
                storage.fill_with(None)
            if runtime.checks:
                mark_new(storage, f"a temporary of {state.label}, made at {origin.line}")
            views[position] = View(runtime, (storage,), storage, origin.layout)
    try:
        for _ in range(times):
            for operation in walk(state.recorded.operations, unrolled=True):
                part = state.bind_one(operation, views, device)
                playback = Playback(verb, state, part, owner, [part.script.pack(values)])
                if runtime.checks:
                    _check(playback, operation, views, values, owner, device)
                yield playback
    finally:
        for storage in temporaries:
            storage.close_soon()


def _check(
    playback: Playback,
    operation: Operation,
    views: dict[int, View],
    values: Values,
    owner: ScopeState,
    device: int,
) -> None:
    """Have a playback checked as the plain call of its operation would be."""
    state = playback.state

    def given(arg: object) -> object:
        if isinstance(arg, Part):
            return (Tensor if arg.image is None else Image)(arg.among(views))
        if isinstance(arg, Sampler):  # It may be closed but for the recording.
            return with_lifetime(state.runtime, arg, state)
        return arg.get(values) if isinstance(arg, Number) else arg

    match operation:
        case Launching(kernel, args, grid):
            grid = kernel.grid(*grid[:3], device)
            launch = checked_launch(
                kernel, [*map(given, args)], grid, _Site(owner, Kind(device)), operation.line
            )
            playback.stand_in = launch
        case Copying(target, source):
            playback.flow = Flow(target=target.among(views), source=source.among(views))
        case Filling(target) | Writing(target):
            playback.flow = Flow(target=target.among(views))
        case Reading(source):
            playback.flow = Flow(shown=[source.among(views)])
