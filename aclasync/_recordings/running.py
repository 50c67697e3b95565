"""How a recording runs: its playback is given the call's arrays, placed, and waited for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from .._commands.event import (
    AnyEvent,
    Event,
    event_of,
    events_to_follow,
    follow,
    hold,
    place,
    point_of,
)
from .._core.budget import Account
from .._core.command import Action, Command, Point
from .._core.layout import Layout
from .._core.lifetime import ScopeState
from .._core.states import DONE, HELD
from .._core.types import NDArray
from .._engine.lanes import MARKED, Kind, Lane
from .._engine.loop import atomic
from .._engine.steps import Job
from .._memory.bounce import Bounces
from .._memory.staging import INLINE
from .._resources.host_arrays import as_array
from .._resources.queue_state import QueueState
from .plan import Numbers
from .playback import Playback, Turn
from .script import HostStage
from .stand_ins import Values
from .state import Binding, RecordingState
from .stepwise import must_go_one_by_one, one_by_one

_BYTE = np.dtype(np.uint8)


class Run:
    """One playback, from its arrays to its results. ``items`` has the values of each."""

    point: Point
    chores: Command | None = None  # A thread gets its arrays ready in this.
    is_lazy = False  # It may have to read them from a file.

    def __init__(self, playback: Playback, items: Sequence[Values]) -> None:
        self.playback = playback
        self.items = items
        if transfers := playback.script.transfers:
            playback.bounces = bounces = Bounces(playback.state.runtime.transfers)
            try:
                self._add_arrays(bounces, transfers)
            except BaseException:
                bounces.close()
                raise

    def _add_arrays(self, bounces: Bounces, stages: Sequence[HostStage]) -> None:
        items, state = self.items, self.playback.state
        recorded = state.recorded
        self.is_lazy = needs_a_thread(items[0], recorded.arrays)  # Such an item is in no group.
        if self.is_lazy:
            bounces.chores.append(partial(_load, items[0], recorded.arrays))
        is_much = self.playback.script.upload_bytes * len(items) > INLINE
        for stage in stages:
            layout, get = stage.dense, stage.array
            if stage.is_stacked and len(items) > 1:
                self._add_stacked(bounces, stage)
                continue
            for values in items:
                if get is None:
                    values[stage.position] = array = state.runtime.host.empty(layout)
                    bounces.read(layout, array, False, may_write=True, is_ours=True)
                elif not stage.up:
                    # Several reads into the caller's arrays may overlap, so they go in order.
                    values[stage.position] = out = get(values)
                    bounces.read(layout, out, stage.checked, may_write=recorded.out_reads == 1)
                elif self.is_lazy or stage.checked:
                    bounces.upload_later(layout, partial(get, values), stage.checked)
                else:
                    bounces.upload(layout, get(values), on_thread=is_much)

    def _add_stacked(self, bounces: Bounces, stage: HostStage) -> None:
        """The items' arrays are the rows of one. A result is a view of that until it is taken."""
        script, layout, count = self.playback.script, stage.dense, len(self.items)
        whole = Layout((script.span(layout.nbytes, count),), _BYTE)
        strides = (script.stride(layout.nbytes), *layout.strides)
        memory = bounces.add(whole, may_be_brief=stage.up)
        rows = np.ndarray((count, *layout.shape), layout.dtype, memory, 0, strides)
        for index, values in enumerate(self.items):
            if stage.array is None:
                values[stage.position] = rows[index, ...]
            else:
                rows[index] = stage.array(values)

    def start(
        self,
        owner: ScopeState,
        queue: QueueState | None,
        lane: Lane | None,
        kind: Kind,
        wait_for: Sequence[AnyEvent],
        first: Point | None = None,
    ) -> None:
        """Give it to the driver now, or else hold it, like any call.

        A later part of a call follows the ``first``, so that all can be withdrawn with that.
        """
        playback = self.playback
        runtime, bounces = playback.state.runtime, playback.bounces
        dispatcher = runtime.dispatcher
        # Only a command is told of its end, and with no caller to do so it must free its bounces.
        must_be_held = wait_for or (bounces is not None and (bounces.chores or queue is not None))
        is_plain = playback.is_short and first is None and playback.stand_in is None
        if is_plain and lane is not None and not must_be_held:
            self.point = dispatcher.submit(playback, lane, queue, owner)
            return
        if playback.stand_in is None:
            command = Command(playback, owner, queue, lane if playback.is_short else None)
            command.step = Turn(playback, kind)
        else:
            command = Command(playback.stand_in, owner, queue)
        follow(runtime, command, wait_for)
        if first is not None:
            command.after = [*command.after, first]
            command.waiters += 1  # Its caller will come to it, so a failure need not be logged.
        if bounces is not None and bounces.chores:
            limit = runtime.host_tasks if self.is_lazy else runtime.transfer_threads
            self.chores = dispatcher.run_on_thread("stage arrays", Job(limit, bounces.do_chores))
            command.after = [*command.after, self.chores]
        dispatcher.place(command)
        self.point = command

    def stop(self) -> None:
        self.playback.is_stopping = True

    def close(self) -> None:
        if self.playback.bounces is not None:
            self.playback.bounces.close()


@atomic
async def call(
    state: RecordingState,
    binding: Binding,
    owner: ScopeState,
    device: int,
    items: Sequence[Values],
    numbers: Numbers,
    room: int = 1,
    item: Account | None = None,
) -> None:
    """Make one call for all the items, and put what it reads among their values.

    In a stream, ``item`` stands for them in the line for memory.
    """
    runtime = state.runtime
    lanes, kind = runtime.lanes, runtime.kinds[device]
    lane, runs = None if lanes is None else lanes.take(kind), list[Run]()
    try:
        if len(items) == 1 and must_go_one_by_one(state, binding, owner):
            playbacks = one_by_one("call", state, binding, owner, device, items[0], 1)
        else:
            playbacks = iter([Playback("call", state, binding, owner, numbers, 1, room)])
        for playback in playbacks:
            playback.pace, playback.item = MARKED, item
            runs.append(run := Run(playback, items))
            first = None if run is runs[0] else runs[0].point
            run.start(owner, None, lane, kind, state.recorded.events, first)
        for run in runs:
            stop = run.stop if len(runs) == 1 else partial(_withdraw_unless_begun, state, runs)
            await runtime.waiter.wait_or_withdraw(run.point, binding.script.writes_outside, stop)
            for later in runs[1:] if run is runs[0] else ():
                later.point.must_run = True  # It is all or nothing.
            if (bounces := run.playback.bounces) is not None and not bounces.is_much:
                bounces.deliver()
            elif bounces is not None:
                await runtime.waiter.offload_in_spite_of_all(
                    runtime.transfer_threads, "copy results", bounces.deliver
                )
        if runtime.input_copies and state.recorded.outs:
            for stage in binding.script.transfers:
                if not stage.up and stage.array is not None:
                    await runtime.input_copies.pass_on(items[0][stage.position])
    except BaseException as interruption:
        await _see_out(state, runs, interruption)
        raise
    finally:
        for run in runs:
            run.close()
        if lanes is not None and lane is not None:
            lanes.give(lane)


def _points_of(runs: Sequence[Run]) -> list[Point]:
    return [point for run in runs for point in (run.chores, getattr(run, "point", None)) if point]


def _withdraw_unless_begun(state: RecordingState, runs: Sequence[Run]) -> None:
    """The last goes first, since the end of one would let those behind it start."""
    first: Point | None = getattr(runs[0], "point", None) if runs else None
    if first is None or first.state == HELD or first.state > DONE:
        with (dispatcher := state.runtime.dispatcher).paused():
            for point in reversed(_points_of(runs)):
                if isinstance(point, Command) and point.state == HELD and not point.must_run:
                    dispatcher.withdraw(point)


async def _see_out(state: RecordingState, runs: Sequence[Run], why: BaseException) -> None:
    """Wait for all that still uses the caller's arrays, or withdraw it if nothing has begun."""
    _withdraw_unless_begun(state, runs)
    if pending := [point for point in _points_of(runs) if point.state < DONE]:
        await state.runtime.waiter.wait_shielded(pending, why)


def replay(
    queue: QueueState, state: RecordingState, values: Values, times: int, wait_for: object
) -> Event:
    """Place ``times`` rounds on a queue."""
    runtime, owner, (device, _, profiling) = state.runtime, queue.owner, queue.kind
    binding = state.bind(values, device)
    numbers = [binding.script.pack(values)]
    events = state.recorded.events
    if wait_for != ():
        events = [*events_to_follow(runtime, wait_for), *events]
    if not times:
        return hold(queue, Action("a replay of no rounds", (), [state]), events, None)

    def start(playback: Playback) -> Event:
        if playback.is_short and not (playback.script.transfers or events or playback.stand_in):
            return place(queue, playback, ())
        lane = (queue.lane or queue.take_lane()) if playback.is_short else None
        run = Run(playback, [values])
        try:
            run.start(owner, queue, lane, Kind(device, False, profiling), events)
        except BaseException:
            run.close()
            raise
        return event_of(run.point, queue)

    if must_go_one_by_one(state, binding, owner):
        parts = [*map(start, one_by_one("replay", state, binding, owner, device, values, times))]
        (whole := Action(f"replay of {state.label}", (), [state])).stands_for_after = True
        for part in parts:
            point_of(part).waiters += 1  # Only the whole is logged, if it fails and nobody waits.
        return hold(queue, whole, parts, None)
    return start(Playback("replay", state, binding, owner, numbers, times))


def needs_a_thread(values: Values, positions: Sequence[int]) -> bool:
    """Whether reading one of these arrays may wait, as for a file."""
    for position in positions:
        array = values[position]
        if type(array) is not np.ndarray or type(array.base) is np.memmap:
            return True
    return False


def _load(values: Values, positions: Sequence[int]) -> None:
    for position in positions:
        array: NDArray = as_array(values[position])
        values[position] = array
