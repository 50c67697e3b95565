"""A scope's life as a block of code: its tasks, its children and its way out."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Iterable
from time import perf_counter
from types import TracebackType
from typing import Any, NoReturn, Self, TypeVarTuple, cast

from .._core.budget import Account
from .._core.command import Allocation
from .._core.errors import ClosedError, DeviceError, InvalidObjectStateError
from .._core.lifetime import ScopeState
from .._engine.deadline import CloseDeadline, CtrlCLoss
from .._engine.loop import (
    CancelScope,
    Nursery,
    Signal,
    atomic,
    drop_cancelled_frames,
    is_cancellation,
    will_repeat,
)
from .._engine.nest import Nest
from .._engine.reporting import combine
from .._engine.sharing import ambient
from .._resources.interception import refuse_if_recorded
from .._resources.queue_state import QueueState
from .._resources.resource import check_callback
from .._runtime.runtime import Runtime
from .._streams.window import Item
from .queue import Commands
from .teardown import tear_down

Arguments = TypeVarTuple("Arguments")

_TEARDOWN_FRAMES = 100  # A scope must leave this much of Python's stack for its own end.


class _NotOpen:
    """Stands for the parts of a scope until that has been entered."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __getattr__(self, name: str) -> NoReturn:
        raise InvalidObjectStateError(f"it is not open: write `async with {self._what} as scope:`")


_CHILD: Any = _NotOpen("open_scope()")
_CONTEXT: Any = _NotOpen("Context()")


class ScopeBase(Commands):
    """The part of `Scope` that is entered and left."""

    _runtime: Runtime
    _state: ScopeState
    _around: tuple[tuple[object, int] | None] | None = None  # It has changed `ambient` from this.
    _priority: int | None = None  # It was given this.

    def __init__(
        self,
        parent: ScopeBase | None,
        reserve: int = 0,
        device: int = 0,
        name: str | None = None,
        item: Item | None = None,
    ) -> None:
        self._runtime = self._state = self._queue = _CHILD if parent else _CONTEXT
        self._parent = parent
        self._reserve = reserve
        self._device = device
        self._name = name
        self._item = item
        self._children: dict[ScopeBase, None] = {}
        self._entered = False
        self._takes_tasks = False
        self._has_nest = True
        self._evicted = False  # Its parent ended early, while it was open in another task.
        self._childless: Signal | None = None
        self._callbacks: list[Callable[[], object]] = []

    @property
    def cancel_scope(self) -> CancelScope:
        """The cancel scope around the block, its tasks and its teardown's wait."""
        self._state.label  # noqa: B018  (This raises if it is not open.)
        if not self._has_nest:
            return self._runtime.loop.cancel_scope()
        self._nest.is_lent = False  # Its holder may cancel it at any time, so it serves no other.
        return self._nest.cancel_scope

    @property
    def closed(self) -> bool:
        """Whether the block has ended, and everything in it is closed."""
        return isinstance(self._state, ScopeState) and self._state.closed

    def on_close(self, callback: Callable[[], object]) -> None:
        """Call ``callback()`` once, after the last resource has closed; at once if it has."""
        check_callback(callback, "an on_close callback")
        if self.closed:
            callback()
        else:
            self._callbacks.append(callback)

    @atomic
    def start_soon(
        self, fn: Callable[[*Arguments], Awaitable[object]], *args: *Arguments, name: object = None
    ) -> None:
        """Start a task, as on a trio nursery."""
        self._check_tasks().start_soon(
            self._runtime.waiter.inside(self._maps, fn), *args, name=name
        )

    async def start(
        self, fn: Callable[..., Awaitable[object]], *args: object, name: object = None
    ) -> object:
        """Start a task and wait for its ``task_status.started()``, as on a trio nursery."""
        return await self._check_tasks().start(
            self._runtime.waiter.inside(self._maps, fn), *args, name=name
        )

    def _check_tasks(self) -> Nursery:
        self._runtime.check()
        refuse_if_recorded(self._runtime, "starts a task")
        if not self._takes_tasks:
            raise ClosedError(f"{self._state.label} has ended")
        self._nest.has_tasks, self._nest.is_lent = True, False
        return self._nest.nursery

    def __enter__(self) -> None:
        raise InvalidObjectStateError("write `async with`, not `with`")

    def __exit__(self, *exc_info: object) -> None:
        """Never reached, but ``with`` looks for it."""

    @atomic
    async def __aenter__(self) -> Self:
        if self._entered:
            raise InvalidObjectStateError("this was entered before: make a new one each time")
        _check_stack()
        self._entered = True
        runtime, owner = await self._prepare()
        self._maps = runtime.waiter.open_maps()
        self._runtime = runtime
        self._state = owner
        self._opened = perf_counter()
        self._queue = owner.queue = QueueState(runtime, owner, runtime.kinds[owner.device], None)
        if self._item is None or self._item.worker is None:
            self._nest = Nest(runtime.loop)
            await self._nest.open()
        else:
            self._nest = self._item.worker.nest
        self._takes_tasks = True
        if self._item is None and (self._priority is not None or owner.priority):
            self._around = (ambient.get(),)
            ambient.set((runtime.context, owner.priority))
        return self

    async def _prepare(self) -> tuple[Runtime, ScopeState]:
        assert self._parent is not None
        runtime, above = self._parent._runtime, self._parent._state
        runtime.check()
        item = self._item
        if item is not None and item.account is not None:
            account = item.account
        else:
            account = Account(above.account) if self._reserve else above.account
        above.check_admits()
        priority = above.priority if self._priority is None else self._priority
        if self._reserve:
            await runtime.allocator.reserve(above, account, self._reserve, runtime.check, priority)
        runtime.context.serial += 1
        label = (
            f"scope #{runtime.context.serial}" if self._name is None else f"scope {self._name!r}"
        )
        owner = ScopeState(label, above, account, self._device)
        owner.priority = priority
        if item is not None:
            owner.adopted, item.scope = item.adopted, owner
        above.children[owner] = self._parent._children[self] = None
        runtime.context.scopes += 1
        return runtime, owner

    @atomic
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        __tracebackhide__ = True
        runtime, owner, nest, outcome = self._runtime, self._state, self._nest, error
        if not nest.is_lent:
            self._takes_tasks = nest.has_tasks  # Those may start others until the last has ended.
            outcome = await nest.join(error, traceback)
            runtime.loop.begin_turn()
        self._takes_tasks = False
        was_sound = not runtime.dispatcher.abandoned
        with CloseDeadline(runtime.dispatcher, runtime.waiter.close_timeout) as deadline:
            try:
                outcome, errors = await self._empty(outcome, deadline)
            except BaseException as fault:
                owner.closing, errors = True, [fault]
                runtime.dispatcher.break_down(fault)
            try:
                outcome = await self._finish(outcome, errors, deadline)
            except BaseException as fault:
                errors.append(fault)
        loss = runtime.order.loss
        timed_out = was_sound and runtime.dispatcher.abandoned
        if timed_out and loss is not None and not errors:
            loss.see(None)
            errors.append(loss.error)
        if loss is not None and isinstance(loss.error, CtrlCLoss):
            timed_out = False
            if outcome is not None and is_cancellation(outcome):  # That is how Ctrl-C travels.
                errors = [error for error in errors if not isinstance(error, DeviceError)]
        owner.closed, owner.queue = True, None
        if self._around is not None:
            ambient.set(*self._around)
        while self._callbacks:
            try:
                self._callbacks.pop()()
            except BaseException as raised:
                errors.append(raised)
        if not nest.is_lent or nest.cancel_scope.cancel_called:
            outcome = nest.leave(outcome if nest.is_joined else await nest.join(outcome))
        else:  # Whoever has kept this scope must not reach the next one's.
            self._has_nest = False
        if timed_out and outcome is not None and will_repeat(outcome):
            outcome = None  # close_timeout raises, and the next checkpoint cancels again.
        if errors:
            outcome = combine(outcome, errors, group=nest.has_tasks)
        if outcome is None and self._evicted:
            outcome = ClosedError(f"{owner.label} was cancelled, because its parent ended early")
        try:
            if outcome is not None and outcome is not error:
                context = outcome.__context__
                try:
                    raise outcome
                finally:
                    outcome.__context__ = context
            return outcome is None
        finally:
            del outcome, error, errors  # A traceback keeps this frame.

    async def _empty(
        self, outcome: BaseException | None, deadline: CloseDeadline
    ) -> tuple[BaseException | None, list[BaseException]]:
        """See the children out, and then close the resources."""
        runtime, owner = self._runtime, self._state
        for signal in owner.applicants:
            signal.wake()
        owner.admits = False
        if owner.children:
            outcome = await self._join_children(outcome, deadline)
        owner.closing = True
        runtime.allocator.line.look_again()
        early = outcome is not None or self._nest.cancel_scope.cancel_called
        from_outside = (
            outcome is not None
            and is_cancellation(outcome)
            and (self._evicted or not self._nest.cancel_scope.cancel_called)
        )
        return await tear_down(
            runtime, owner, deadline, outcome, early=early, cancelled_from_outside=from_outside
        )

    async def _join_children(
        self, outcome: BaseException | None, deadline: CloseDeadline
    ) -> BaseException | None:
        """Wait for child scopes that other tasks have open. Cancel them if this one ends early."""
        children = self._children
        self._childless = childless = Signal(self._runtime.loop)

        async def wait() -> None:
            while children:
                await childless.wait()

        if outcome is None:
            try:
                await wait()
                return None
            except BaseException as interruption:
                drop_cancelled_frames(interruption)
                outcome = interruption
        for child in children:
            child._evicted = True
            child._nest.cancel_scope.cancel()
        return await deadline.wait_shielded(wait, outcome)

    async def _finish(
        self, outcome: BaseException | None, errors: list[BaseException], deadline: CloseDeadline
    ) -> BaseException | None:
        """Do what is left once the resources have closed."""
        assert self._parent is not None
        runtime, owner, above = self._runtime, self._state, self._parent._state
        del above.children[owner], self._parent._children[self]
        runtime.context.scopes -= 1
        for storage in cast("Iterable[Allocation]", owner.written or ()):
            if not storage.state:
                storage.note_write(above)
        if owner.has_account:
            owner.account.end()
        if self._reserve:
            runtime.allocator.note_item_end()
        runtime.allocator.line.look_again()
        if not above.children and self._parent._childless is not None:
            self._parent._childless.wake()
        if runtime.dispatcher.trace is not None:
            runtime.dispatcher.trace.scope(owner.label, self._opened)
        return outcome


def has_had_tasks(block: ScopeBase) -> bool:
    return block._nest.has_tasks


def runtime_behind(scope: ScopeBase) -> Runtime:
    return scope._runtime


def state_behind(scope: ScopeBase) -> ScopeState:
    return scope._state


def _check_stack() -> None:
    """Stop a runaway recursion here, while the scopes around it still have room to end."""
    try:
        sys._getframe(sys.getrecursionlimit() // 4)
    except ValueError:
        return
    # Under a tracer a frame may count twice, so the room on a deep stack is found by trying it.
    _descend(_TEARDOWN_FRAMES)


def _descend(frames: int) -> None:
    if frames:
        _descend(frames - 1)
