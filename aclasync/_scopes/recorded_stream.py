"""A stream of a recording. Its items need no task or scope, and small ones share a command."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Iterable, Sequence
from time import perf_counter
from typing import TypeVar, cast

import numpy as np

from .._commands.recording.groups import best_capacity, best_depth, most_groups
from .._commands.recording.host_side import ON_LOOP, needs_a_thread
from .._commands.recording.playback import Playback
from .._commands.recording.recording import Recording, state_of, take
from .._commands.recording.stand_ins import Values
from .._core.command import Command
from .._core.lifetime import ScopeState
from .._core.states import HELD
from .._engine.lanes import Kind
from .._engine.loop import atomic, before_suspending
from .._memory.pinned import RECYCLED_FROM
from .._runtime.runtime import Runtime
from .refills import is_inert, is_private
from .stream import DEPTH, Item, Stream

R = TypeVar("R")

_QUICK_INPUT = 200e-6  # An item that took longer to come does not wait for others.


class _GroupItem(Item[R]):
    """An item that is number ``place`` of its ``group``, and takes its result from there."""

    __slots__ = ("group", "place")

    def __init__(self, index: int) -> None:
        Item.__init__(self, index)
        self.group: Playback | None = None
        self.place = 0

    def prepare_result(self) -> None:
        if (group := self.group) is None:
            return
        self.group = None
        try:
            self.result = cast("R", group.result(self.place))
        except Exception as error:
            self.error = None if group.was_cut_short else error
        if self.place == len(group.items) - 1:
            group.close()


class RecordedStream(Stream[R]):
    def __init__(
        self,
        runtime: Runtime,
        scope: ScopeState,
        items: Iterable[object] | AsyncIterable[object],
        depth: int | None,
        devices: Sequence[int],
        recording: Recording[R],
    ) -> None:
        state = state_of(recording)
        recorded, script = state.recorded, state.first_script
        depth = depth or best_depth(state, DEPTH, is_inert=is_inert(items))
        super().__init__(runtime, scope, items, depth, devices)
        self._state = state
        self._recording = recording
        self._group: Playback | None = None  # It has room for more items, and is not yet placed.
        self._running: dict[Playback, list[_GroupItem[R]]] = {}
        self._groups = 0
        self._is_trickling = False  # The latest group was placed before it was full.
        self._capacity = 1  # of the latest group
        self._most_groups = depth
        self._asked = perf_counter()  # The input was asked for its next item no sooner than this.
        # What the loop copies as it comes, the input may refill at once.
        needs_arrays = recorded.outs or recorded.shows_arguments or script.upload_bytes > ON_LOOP
        self._is_large = script.upload_bytes >= RECYCLED_FROM
        self._is_inert = is_inert(items)
        self._may_keep = bool(needs_arrays) or self._is_inert

    def _has_room(self) -> bool:
        free = self._depth - len(self._window)
        is_crowded = free < self._capacity or len(self._running) >= self._most_groups
        if is_crowded and self._group is None:
            return False
        return free > 0 and not self._refills.blocker()

    def _note_room(self) -> None:
        if self._depth - len(self._window) >= self._capacity:
            self._room.wake()

    async def _wait_for_room(self) -> None:
        await super()._wait_for_room()
        self._asked = perf_counter()

    @atomic
    async def _start(self, index: int, box: list[object]) -> None:
        is_quick = perf_counter() - self._asked < _QUICK_INPUT
        item: _GroupItem[R] = _GroupItem(index)
        if may_keep := self._may_keep:
            item.use = self._refills.note(box)
        elif self._is_large:
            may_keep = is_private(box)
        reading: Sequence[Command] = ()
        try:
            values = take(self._recording, box)
            # Nothing would notice if the input refilled such an array, so it is copied first.
            is_unwatched = not self._is_inert and self._has_foreign_array(values)
            is_lazy = needs_a_thread(values, self._state.recorded.arrays)
            if is_lazy:
                self._note_pause()
                item.use = item.use if self._may_keep else self._refills.note(box)
            group = self._group or await self._new_group(values, alone=is_lazy)
            if self._closed:
                return
            group.add(values, may_keep=may_keep and not is_unwatched, is_lazy=is_lazy)
            reading = group.pending() if is_unwatched else ()
            item.group, item.place = group, len(group.items) - 1
            self._running[group].append(item)
        except Exception as error:
            item.error = error
            self._end_item(item)
        self._window.append(item)
        if len(self._window) == 1:
            self._news.wake()
        if self._group is None or len(self._group.items) >= self._group.capacity or not is_quick:
            self._note_pause()
            if self._has_room():
                await self._runtime.loop.checkpoint()
        if reading:
            await self._runtime.waiter.wait_all(reading)
        self._asked = perf_counter()

    def _has_foreign_array(self, values: Values) -> bool:
        """Whether an item has an array of another library than NumPy, such as torch."""
        positions = self._state.recorded.arrays
        return any(not isinstance(values[at + 1], np.ndarray) for at in positions)

    async def _wait_for_turn(self) -> None:
        """Hold back a trickle of items, which would each cost a command, so that they gather.

        That also lets the consumer catch up, which takes only one result in each turn of the loop.
        """
        while len(self._running) >= self._most_groups and not self._closed:
            await self._room.wait()
        window, before = self._window, sys.maxsize
        while self._is_trickling and 0 < len(window) < before and window[0].ready:
            before = len(window)
            for _ in range(2):  # The order of tasks within one turn is not fixed.
                await self._runtime.loop.checkpoint()

    async def _new_group(self, values: Values, *, alone: bool) -> Playback:
        state = self._state
        await self._wait_for_turn()
        device = self._choose_device(self._groups, [group.kind.device for group in self._running])
        binding = state.bind(values, device)
        self._groups += 1
        room = self._scope.account.room() // (1 if self._running else 2)
        self._capacity = 1 if alone else best_capacity(state, binding.script, self._depth, room)
        self._most_groups = most_groups(state, binding.script, self._capacity, self._depth)
        group = Playback(state, binding, Kind(device), capacity=self._capacity)
        try:
            await group.open()
            state.bind(values, device)  # A tensor may have closed meanwhile.
        except BaseException:
            group.release()
            raise
        self._group, self._running[group] = group, []
        return group

    def _next(self, source: AsyncIterator[object], end: object) -> Awaitable[object]:
        return before_suspending(anext(source, end), self._note_pause)

    @atomic
    def _note_pause(self) -> None:
        """Place the group that is open."""
        group, self._group = self._group, None
        if group is None:
            return
        if self._closed or not group.items:
            for item in self._running.pop(group):
                item.group = None
            group.release()
            return
        self._is_trickling = len(group.items) < group.capacity
        group.place(self._scope, self._deliver)

    def _deliver(self, group: Playback) -> None:
        items = self._running.pop(group, ())
        # Small results stay in the workspace until they are taken, unless they must be looked at,
        # or are too few to keep it for.
        is_due = group.has_failed or len(items) < group.capacity or any(i.use for i in items)
        for item in items:
            if is_due:
                item.prepare_result()
            self._end_item(item)
        if len(self._running) + 1 >= self._most_groups:
            self._room.wake()

    def _end_item(self, item: _GroupItem[R]) -> None:
        item.ready = True
        if item.use is not None:
            self._end_use(item, item.use)

    async def _wait_for_news(self) -> None:
        if not self._window:
            await self._news.wait()
            return
        group = next(iter(self._running))
        if pending := group.pending():
            await self._runtime.waiter.wait(pending[0])
        else:  # The context has broken down, and told nobody.
            await self._runtime.loop.checkpoint()
            self._deliver(group)

    def _cancel_items(self) -> None:
        self._note_pause()
        dispatcher = self._runtime.dispatcher
        with dispatcher.paused():
            for group in reversed(tuple(self._running)):
                group.stop()
                command = group.command
                if command is not None and command.state == HELD and not command.must_run:
                    dispatcher.withdraw(command)

    async def _see_items_out(self, outcome: BaseException | None) -> BaseException | None:
        try:
            while pending := [command for group in self._running for command in group.pending()]:
                await self._runtime.waiter.wait_shielded(pending, outcome)
        except BaseException as graver:
            return await self._see_items_out(graver)
        for item in self._window:
            if isinstance(item, _GroupItem) and item.group is not None:
                item.group.close()
        return outcome
