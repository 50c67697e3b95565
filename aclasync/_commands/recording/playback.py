"""One command of a recording: a replay, a call, or a group of a stream's items."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from ..._backend.protocol import Memory
from ..._core.command import Action, Command, Place, Step
from ..._core.failures import Refusal
from ..._core.lifetime import Lifetime, ScopeState
from ..._core.states import DONE, HELD
from ..._engine.lanes import Kind, Lane
from ..._engine.steps import Preamble
from ..._engine.waiting import raise_outcome
from .host_side import HostSide, needs_a_thread
from .plan import Plan
from .portions import PORTION, Feed, Portion, Portions
from .stand_ins import Values
from .state import Binding, RecordingState
from .workspace import Loan, Workspace, sizes_for

# A short playback follows other lanes in the driver, like any device command. But its lane
# is known only once it has a workspace.
_ANY_LANE = Place("recordings")


class Playback(Preamble):
    """Gathers a workspace, the items' arrays and the temporaries, and then gives the real step.

    With a ``lane``, which must be in order, a short one runs there and needs no lane of its own.
    """

    def __init__(
        self,
        state: RecordingState,
        binding: Binding,
        kind: Kind,
        *,
        times: int = 1,
        capacity: int = 1,
        lane: Lane | None = None,
    ) -> None:
        self.binding = binding
        self.capacity = capacity  # It has room for this many items.
        self.items: list[Values] = []
        self.command: Command | None = None
        self._on_over: Callable[[Playback], None] | None = None
        self._state = state
        self.runtime = state.runtime
        self._script = script = binding.script
        self.kind = kind
        self._times = times
        self._is_short = script.weight * times * capacity <= PORTION and bool(state.runtime.driver)
        self.lane = lane if self._is_short and not script.has_transfers else None
        self._host = HostSide(state.runtime, script, self._helped) if script.has_transfers else None
        self._numbers: list[list[bytes]] = []
        self._workspace: Workspace | None = None
        self._loan: Loan | None = None
        self._refusal: Exception | None = None  # It could not be placed, for this reason.
        self._is_awaited = False  # A caller raises its error, so that need not spoil any tensor.
        self._is_admitted = False
        self._is_staged = False
        self._has_results = False
        self._is_stopping = False
        self._is_released = False

    # Before it is placed

    async def open(self) -> None:
        """Get the workspace now, so that each item is staged as it is added."""
        runtime = self.runtime
        self._workspace = self._state.workspaces.take(self.kind)
        if pin := self._workspace.make_room(self._script.area * self.capacity):
            await runtime.waiter.offload(runtime.driver_threads, "pin memory", pin)
        self._is_staged = True
        if self._host is not None:
            self._host.area = self._workspace.arrays(self._script, self.capacity)

    def add(self, values: Values, *, may_keep: bool = True, is_lazy: bool = False) -> None:
        """Check an item and add it. Without ``may_keep``, its arrays are not needed afterwards."""
        script, recorded = self._script, self._state.recorded
        numbers = script.pack(values)
        if self.runtime.pinned_ranges.all and self._host is not None:
            self._host.note_pinnings(values)
        values += [None] * (recorded.count - len(values))
        if self._is_staged and self._host is not None:
            if is_lazy:
                self._host.load(values, recorded.arrays)
            else:
                self._host.take_in(len(self.items), values, may_keep=may_keep)
        self.items.append(values)
        self._numbers.append(numbers)

    def action(self, verb: str) -> Action:
        keeps = self.binding.keeps
        if self._host is not None and self._host.pinnings:
            keeps = [*keeps, *self._host.pinnings]
        return _Replay(f"{verb} of {self._state.label}", self, keeps)

    def place(self, owner: ScopeState, on_over: Callable[[Playback], None] | None = None) -> None:
        """Place it for a caller who will ask for the `result`, perhaps in ``on_over``."""
        runtime, self._is_awaited, self._on_over = self.runtime, True, on_over
        command = Command(self.action("call"), owner, None, _ANY_LANE if self._is_short else None)
        command.step, command.waiters, self.command = self, int(on_over is not None), command
        try:
            for life in (self._state, *(() if self._host is None else self._host.pinnings)):
                runtime.check_open(life)
            if self._is_staged and self._host is not None:
                self._host.finish_taking_in()  # This need not wait for the command's turn.
            self._state.follow_events(command)
            runtime.dispatcher.hold(command)
        except Exception as error:
            self.command, self._refusal = None, error
            self.release()

    # As a step

    def advance(self, command: Command) -> Step | None:
        self.command, host = command, self._host
        try:
            if not self._is_staged and not self._stage():
                return None
            if host is not None:
                if not self._has_results:
                    self._has_results = True
                    host.finish_taking_in()
                    host.make_results(len(self.items))
                if host.helpers:
                    return None
                if isinstance(host.error, Exception):
                    raise host.error
        except Exception as error:
            if self._is_awaited:
                raise Refusal(error) from None
            raise
        if self._script.block_sizes and not self._borrow(command):
            return None
        assert self._workspace is not None
        feed = Feed(self._plan, self._numbers, host.detours if host else {}, self._times)
        lane, weight = self._workspace.lane, self._script.weight * self._times * len(self.items)
        if self._is_short and lane is not None:
            return _AtOnce(self, feed, lane, weight)
        portions = _InPortions(self.runtime, command, feed, lane, weight, self._should_stop)
        portions.playback = self
        portions.go_on()
        return portions

    def _stage(self) -> bool:
        """Get a workspace and stage the only item. Say whether that could be done now."""
        workspaces, script, host = self._state.workspaces, self._script, self._host
        if self._workspace is None:
            assert self.command is not None
            if self.lane is not None:
                self._workspace = workspaces.share(self.lane)
            elif workspaces.admit(self.command, script.area):
                self._is_admitted, self._workspace = True, workspaces.take(self.kind)
            else:
                return False
            if host is not None and (pin := self._workspace.make_room(script.area)):
                host.help(self.runtime.driver_threads, "pin memory", pin)
        if host is not None:
            if host.helpers:
                return False
            if host.error is None:
                host.area = self._workspace.arrays(script, 1)
                values, positions = self.items[0], self._state.recorded.arrays
                if needs_a_thread(values, positions):
                    host.load(values, positions)
                else:
                    host.take_in(0, values, may_keep=True)
        self._is_staged = True
        return True

    def _borrow(self, command: Command) -> bool:
        """Get the temporaries, and say whether they are there."""
        workspace, owner = self._workspace, command.owner
        assert workspace is not None
        assert owner is not None
        if self._loan is None:
            sizes, loan = sizes_for(self._script, self.capacity), workspace.loan
            if loan and (loan.request.account, loan.request.sizes) == (owner.account, sizes):
                loan.users += 1
                self._loan = loan
            else:
                what = f"the temporaries of {self._state.label}"
                lend = self.runtime.allocator.loans.lend
                self._loan = Loan(
                    lend(command, sizes, what, workspace.blocks, refuses=self._is_awaited)
                )
        if not self._loan.request.blocks:
            return False
        workspace.loan, workspace.blocks = self._loan, tuple(self._loan.request.blocks)
        return True

    def _plan(self) -> Plan:
        workspace, binding = self._workspace, self.binding
        assert workspace is not None
        blocks = [] if self._loan is None else [b.memory for b in self._loan.request.blocks]
        outside = [storage.memory for storage in binding.storages]
        key = (self._script, self.capacity, binding.shifts, *blocks, *outside)
        return workspace.plan(key, partial(self._new_plan, workspace, blocks, outside))

    def _new_plan(self, workspace: Workspace, blocks: list[Memory], outside: list[Memory]) -> Plan:
        script = self._script
        places = {memory: (blocks[block], 0) for memory, block in script.temporaries.items()}
        real = zip(outside, self.binding.shifts, strict=True)
        places.update(zip(script.outside, real, strict=True))
        spares = self._state.workspaces.spares
        return Plan(script, workspace.lane, workspace.area, places, self.capacity, spares)

    def stop(self) -> None:
        """Have a long one end between rounds."""
        self._is_stopping = True

    def _should_stop(self) -> bool:
        assert self.command is not None
        queue = self.command.queue
        is_wanted = not self._is_stopping and (queue is None or not queue.owner.ends_early)
        return not is_wanted and (self._times > 1 or self._script.has_repeats)

    def complete(self) -> None:
        if self._host is not None:
            self._host.take_out(self.items)

    def release(self) -> None:
        self._is_released = True
        if (loan := self._loan) is not None:
            self._loan, loan.users = None, loan.users - 1
            if not loan.users:
                if self._workspace is not None and self._workspace.loan is loan:
                    self._workspace.loan = None
                self.runtime.allocator.loans.cancel(loan.request)
        if self._host is None or not self._host.helpers:
            self._end()

    def _helped(self) -> None:
        if self._is_released:
            self._end()
        elif self.command is not None and self.command.serial and self.command.state == HELD:
            self.runtime.dispatcher.retry(self.command)

    def _end(self) -> None:
        on_over, self._on_over = self._on_over, None
        if not (self._is_awaited and self._script.small_reads):
            self.close()
        if on_over is not None:
            on_over(self)

    def close(self) -> None:
        """Give the workspace back, once it is over and no further `result` is wanted."""
        workspaces, workspace, self._workspace = self._state.workspaces, self._workspace, None
        if workspace is not None:
            workspaces.give(workspace)
        was_admitted, self._is_admitted = self._is_admitted, False
        if self.lane is None:
            workspaces.leave(was_admitted=was_admitted)
        if self._host is not None:
            self._host.clear_up()

    # For its caller

    @property
    def was_cut_short(self) -> bool:
        """Whether it has no result only because its caller wanted none."""
        command = self.command
        return self._is_stopping and bool(command and not (command.error and command.owner))

    @property
    def has_failed(self) -> bool:
        command, host = self.command, self._host
        return command is None or command.state != DONE or bool(host and host.error)

    def pending(self) -> list[Command]:
        """Return the commands that must end before it is over, the main one first."""
        commands = [self.command, *(() if self._host is None else self._host.helpers.values())]
        return [command for command in commands if command and command.state < DONE]

    def result(self, item: int) -> object:
        """Return what the function would have returned for an item, or raise its error."""
        if self._refusal is not None:
            raise self._refusal
        assert self.command is not None
        if self.command.state != DONE:
            raise_outcome(self.command)
        values, self.items[item] = self.items[item], []
        if self._host is not None:
            if self._host.error is not None:
                raise self._host.error
            self._host.take_small_results(item, values)
        return self._state.recorded.result(values)


class _Replay(Action):
    def __init__(self, label: str, playback: Playback, keeps: Sequence[Lifetime]) -> None:
        Action.__init__(self, label, playback.binding.uses, keeps)
        self._playback = playback

    def begin(self) -> Step:
        return self._playback


class _AtOnce(Portion):
    def __init__(self, playback: Playback, feed: Feed, lane: Lane, weight: int) -> None:
        Portion.__init__(self, feed, lane, weight)
        self._playback = playback

    def complete(self) -> None:
        self._playback.complete()

    def release(self) -> None:
        self._playback.release()


class _InPortions(Portions):
    playback: Playback

    def complete(self) -> None:
        self.playback.complete()

    def release(self) -> None:
        self.playback.release()
