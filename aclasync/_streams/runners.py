"""What a worker does with an item: it calls a function in a scope, or else a recording."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Protocol, TypeAlias

from .._core.budget import Account
from .._core.lifetime import ScopeState
from .._core.types import MIB
from .._engine.sharing import Sharing
from .._memory.staging import INLINE, THREADS
from .._recordings import running
from .._recordings.contract import Misfit
from .._recordings.portions import PORTION
from .._recordings.recording import Recording, call, function_of, state_of, take
from .._recordings.stand_ins import Values
from .._recordings.state import Binding
from .._recordings.stepwise import must_go_one_by_one
from .._recordings.timing import timing_of
from .._runtime.runtime import Runtime
from .copying import Copier
from .snapshot import Snapshot
from .window import Item, Window, Worker

# This returns the scope of an item that has its worker, its account and its device.
OpenScope: TypeAlias = Callable[[Item], AbstractAsyncContextManager[Any]]

DEPTH = 8
_LARGEST_GROUP = 16
_GROUP_BYTES = 32 * MIB  # Handing arrays to a thread costs as much as copying a few MiB.
_DEEPEST = 48
_AHEAD_BYTES = 256 * MIB
# Where the device works on host memory, many large items at once only crowd the CPU's caches.
_SHARED_DEPTH = min(max(THREADS, 4), DEPTH)


class Client(Protocol):
    """The stream or the executor whose items these are."""

    window: Window

    def begin(self, item: Item) -> None:
        """It is about to run. Give it its device."""

    def end(self, item: Item, error: BaseException | None) -> None:
        """It has run. This may raise ``error``, to end the worker."""


class FunctionRunner:
    """Calls ``await fn(scope, value)`` for each item, in a child scope of ``parent``."""

    capacity = 1
    client: Client

    def __init__(
        self,
        runtime: Runtime,
        parent: ScopeState,
        open_scope: OpenScope,
        fn: Callable[[Any, Any], Awaitable[object]],
        copier: Copier | None,
    ) -> None:
        self._runtime = runtime
        self._parent = parent
        self._open_scope = open_scope
        self._fn = fn
        self._copier = copier

    def run(self, worker: Worker, waiting: deque[Item]) -> Awaitable[None]:
        return self._run_in_scope(worker, waiting.popleft())

    async def _run_in_scope(self, worker: Worker, item: Item) -> None:
        item.worker, item.adopted = worker, []
        item.account = Account(self._parent.account, is_item=True)
        self.client.begin(item)
        try:
            if item.snapshot is None:
                await self._call(item)
            else:  # The scope's own tasks may use the copies after the function has returned.
                assert self._copier is not None
                await self._copier.guard(item.snapshot, partial(self._call, item))
        except BaseException as error:
            self.client.end(item, error)
        else:
            self.client.end(item, None)

    async def _call(self, item: Item) -> None:
        async with self._open_scope(item) as scope:
            item.result = await self._apply(scope, item.value)
            item.has_returned = True

    def _apply(self, scope: object, value: object) -> Awaitable[object]:
        return self._fn(scope, value)


class RecordingRunner(FunctionRunner):
    """Calls a recording for each item, with no scope. Small items that wait go as one group.

    An item that does not fit the recording gets a scope, and the plain function.
    """

    def __init__(
        self,
        runtime: Runtime,
        parent: ScopeState,
        open_scope: OpenScope,
        recording: Recording[object],
        copier: Copier | None,
    ) -> None:
        super().__init__(runtime, parent, open_scope, function_of(recording), copier)
        self._recording = recording
        self._holder: Item | None = None  # The window is held for this item.
        self._state = state = state_of(recording)
        script = state.first_script
        if script.takes_groups and not state.tensors and runtime.driver is not None:
            stacked = [script.stride(s.layout.nbytes) for s in script.transfers if s.is_stacked]
            moved = INLINE if runtime.backend.shared else _GROUP_BYTES
            limits = (
                _LARGEST_GROUP,
                PORTION // max(script.weight, 1),
                2 * INLINE // max(sum(stacked), 1),
                INLINE // max(stacked, default=1),
                moved // max(script.moved_bytes, 1),
                2 * _GROUP_BYTES // max(sum(script.block_sizes), 1),
            )
            self.capacity = max(min(limits), 1)

    def best_depth(self, *, is_inert: bool) -> int:
        """Nothing but the speed shows how far ahead a list is read, unless the items write."""
        script = self._state.first_script
        if self._runtime.backend.shared and script.moved_bytes > MIB:
            return _SHARED_DEPTH
        if script.writes_outside or not is_inert or self._limits_groups():
            return DEPTH
        return max(DEPTH, min(_DEEPEST, _AHEAD_BYTES // max(script.moved_bytes, 1)))

    def run(self, worker: Worker, waiting: deque[Item]) -> Awaitable[None]:
        if (snapshot := waiting[0].snapshot) is None or not self._state.recorded.outs:
            return self._run_group(worker, waiting)
        return self._run_with_copies(worker, waiting, snapshot)

    async def _run_with_copies(
        self, worker: Worker, waiting: deque[Item], snapshot: Snapshot
    ) -> None:
        """It may read into its copies, which must pass that on."""
        with self._runtime.input_copies.listing(snapshot.copies):
            await self._run_group(worker, waiting)

    async def _run_group(self, worker: Worker, waiting: deque[Item]) -> None:
        state, client, first = self._state, self.client, waiting.popleft()
        first.account = account = Account(self._parent.account, is_item=True)
        first.worker = worker
        client.begin(first)
        try:
            values = take(self._recording, [first.value])
            binding = state.bind(values, first.device)
            numbers = [binding.script.pack(values)]
        except Misfit:
            return await self._run_plainly(worker, first)
        except Exception as error:
            return client.end(first, error)
        items, all_values = [first], [values]
        most = room = self._room_for(binding, values, waiting)
        if (sharing := self._limits_groups()) and room > 1:
            cost = timing_of(binding.script, numbers[0]).of_rounds(1)
            shares = cost and sharing.backlog_of(first.device).shares_for(cost)
            most = int(min(room, 1 / shares)) if shares else room
        try:
            while waiting and len(items) < most:
                values = take(self._recording, [waiting[0].value])
                if running.needs_a_thread(values, state.recorded.arrays):
                    break
                numbers.append(binding.script.pack(values))
                all_values.append(values)
                items.append(waiting.popleft())
        except Exception:  # That item meets this again in its own turn.
            pass
        client.window.staff()
        room = room if len(items) > 1 else 1
        try:
            await running.call(
                state, binding, self._parent, first.device, all_values, numbers, room, account
            )
        except BaseException as error:
            for item in items:
                client.end(item, error)
            return None
        make_result = self._copy_out if len(items) > 1 else state.recorded.result
        for item, values in zip(items, all_values):  # noqa: B905
            item.make_result = partial(make_result, values)
            if item.snapshot is not None:
                item.snapshot.unlock()
            client.end(item, None)
        return None

    def _limits_groups(self) -> Sharing | None:
        """Return the backlogs, if a group must fit a share of one.

        A larger group goes in portions, whose transfers and kernels do not overlap. That loses
        nothing where the device works on host memory.
        """
        return None if self._runtime.backend.shared else self._runtime.dispatcher.sharing

    def _room_for(self, binding: Binding, values: Values, waiting: deque[Item]) -> int:
        """Return how many items may go with the first, whose values these are."""
        if self.capacity == 1 or not waiting:
            return 1
        if running.needs_a_thread(values, self._state.recorded.arrays):
            return 1
        if must_go_one_by_one(self._state, binding, self._parent):
            return 1
        needed = sum(self._state.first_script.sizes_for(self.capacity))
        return self.capacity if 2 * needed <= self._parent.account.room() else 1

    def _copy_out(self, values: Values) -> object:
        """A result is copied only as it is taken, so each can have the memory of the last."""
        for position in self._state.first_script.stacked_reads:
            values[position] = values[position].copy()
        return self._state.recorded.result(values)

    async def _run_plainly(self, worker: Worker, item: Item) -> None:
        """If items write to the same tensors, the later ones must not overtake this one."""
        if self._state.first_script.writes_outside:
            self._holder, self.client.window.is_held = item, True
        try:
            await self._run_in_scope(worker, item)
        finally:
            if self._holder is item:
                self._let_others_start()

    def _let_others_start(self) -> None:
        self._holder, self.client.window.is_held = None, False
        self.client.window.staff()


class ReservingRunner(RecordingRunner):
    """The same for ``reserve=``: each item has a scope, and so goes in no group."""

    def __init__(
        self,
        runtime: Runtime,
        parent: ScopeState,
        open_scope: OpenScope,
        recording: Recording[object],
        copier: Copier | None,
        state_behind: Callable[[Any], ScopeState],
    ) -> None:
        super().__init__(runtime, parent, open_scope, recording, copier)
        self.capacity = 1
        self._state_behind = state_behind

    def run(self, worker: Worker, waiting: deque[Item]) -> Awaitable[None]:
        return self._run_plainly(worker, waiting.popleft())

    async def _apply(self, scope: object, value: object) -> object:
        recording, owner = self._recording, self._state_behind(scope)
        try:
            self._state.bind(take(recording, [value]), owner.device)
        except Misfit:
            pass
        else:
            self._let_others_start()  # The call has its place in the order before it yields.
            return await call(recording, owner, [value])
        return await self._fn(scope, value)
