"""The one engine of streams and of an executor's jobs: a few workers that take items in turn."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Reversible
from contextvars import Context, copy_context
from typing import Protocol

from .._core.budget import Account
from .._core.lifetime import Lifetime, ScopeState
from .._engine.loop import (
    Nursery,
    Signal,
    atomic,
    drop_cancelled_frames,
    is_cancellation,
    will_repeat,
)
from .._engine.nest import Nest
from .._memory.requests import lives_below
from .._runtime.runtime import Runtime
from .members import lives_in
from .snapshot import Snapshot


class Item:
    """One value of an input, or one job, from when it is taken until its result is."""

    # A recording's item has no scope, and only the first of a group has an account and a worker.
    account: Account | None = None  # This measures its memory.
    adopted: list[Lifetime] | None = None  # It has handed these up.
    scope: ScopeState | None = None
    worker: Worker | None = None

    snapshot: Snapshot | None = None  # It has this in the place of what its input can still reach.
    device = 0
    has_returned = False  # Its function has, though its scope may not have ended.
    is_ready = False
    result: object = None
    make_result: Callable[[], object] | None = None  # This is called only once it is wanted.
    error: BaseException | None = None

    def __init__(self, index: int, value: object) -> None:
        self.index = index
        self.value = value

    @property
    def task(self) -> object:
        return None if self.worker is None else self.worker.task

    def lives(self) -> Iterator[Lifetime]:
        yield from self.adopted or ()
        if self.scope is not None:
            yield from tuple(lives_below(self.scope))
        yield from lives_in(self.value)

    def discard_result(self) -> None:
        """Close what it adopted and returned, since nobody else can any more."""
        result, self.result, self.make_result = self.result, None, None
        if not self.adopted:
            return
        was_cancelled = not self.has_returned and self.error is None
        for life in self.adopted if was_cancelled else {*self.adopted} & {*lives_in(result)}:
            life.close_soon()


class Worker:
    """A task that runs one item after another. Cancelling it ends it."""

    nest: Nest

    def __init__(self, runtime: Runtime) -> None:
        self.cancel_scope = runtime.loop.cancel_scope()
        self.bell = Signal(runtime.loop)
        self.task: object = None
        self.is_called = True  # It is about to look for items.


class Runner(Protocol):
    """What a window does with its items."""

    capacity: int  # One worker may take this many at a time.

    def run(self, worker: Worker, waiting: deque[Item]) -> Awaitable[None]:
        """Take at least the first of ``waiting``, and run it."""


class Window:
    """Starts items in the order of `add`, on up to ``most`` workers.

    ``members`` are the items whose tensors may be set aside for each other, the earliest first.
    """

    def __init__(
        self,
        runtime: Runtime,
        nursery: Nursery,
        runner: Runner,
        most: int,
        members: Reversible[Item],
    ) -> None:
        self.waiting: deque[Item] = deque()
        self.since = runtime.context.serial
        self.opener = runtime.loop.task()
        self.is_held = False  # No further item may start.
        self._runtime = runtime
        self._nursery = nursery
        self._runner = runner
        self._most = most
        self._members = members
        self._maps = runtime.waiter.open_maps()
        self._context = copy_context()  # Each item starts with these variables.
        self._workers: dict[Worker, None] = {}
        self._idle: list[Worker] = []
        self._called = 0  # This many workers are about to look for items.
        self._is_ending = False

    def add(self, item: Item) -> None:
        self.waiting.append(item)
        self.staff()

    def staff(self) -> None:
        """Call as many workers as the waiting items need."""
        while len(self.waiting) > self._called * self._runner.capacity and not self.is_held:
            if self._idle:
                worker = self._idle.pop()
                worker.is_called = True
                worker.bell.wake()
            elif len(self._workers) < self._most:
                self._hire(Worker(self._runtime))
            else:
                return
            self._called += 1

    def _hire(self, worker: Worker) -> None:
        self._workers[worker] = None
        self._runtime.allocator.items.crowds.setdefault(self, False)
        work, nursery = self._runtime.waiter.inside(self._maps, self._work), self._nursery
        self._context.run(lambda: nursery.start_soon(work, worker, name="aclasync worker"))

    def others(self, account: Account) -> list[Item]:
        own = set(account.lineage())
        return [item for item in reversed(self._members) if item.account not in own]

    def end(self, *, cancel: bool) -> None:
        """Let the workers go once no item waits, or else cancel them and start no other."""
        self._is_ending = True
        if cancel:
            self.waiting.clear()
        for worker in self._workers:
            worker.bell.wake()
            if cancel:
                worker.cancel_scope.cancel()

    def close(self) -> None:
        """Call this once the workers have gone."""
        self._runtime.allocator.items.crowds.pop(self, None)
        self._runtime.allocator.note_item_end()

    @atomic
    async def _work(self, worker: Worker) -> None:
        loop = self._runtime.loop
        worker.task = loop.task()
        try:
            with worker.cancel_scope:
                try:
                    while await self._serve_in_one_nest(worker):
                        pass
                except BaseException as error:
                    drop_cancelled_frames(error)
                    raise
        except BaseException as error:
            # Somebody has cancelled this task alone. On asyncio that would cancel its whole group.
            if not is_cancellation(error) or will_repeat(error):
                raise
        finally:
            del self._workers[worker]
            self._called -= worker.is_called
            if worker in self._idle:
                self._idle.remove(worker)
        if self.waiting:
            await loop.check_cancelled()  # If the whole window is cancelled, nobody follows it.
            self.staff()

    async def _serve_in_one_nest(self, worker: Worker) -> bool:
        """Run items until one has used the nest. Say whether the worker may go on with another."""
        worker.nest = nest = Nest(self._runtime.loop, is_lent=True)
        await nest.open()
        try:
            return await self._serve(worker, nest)
        except BaseException as error:
            if nest.is_left:
                raise
            if (outcome := nest.leave(await nest.join(error))) is error:
                raise
            raise outcome or error from None
        finally:
            outcome = None  # A cycle through this frame would keep the canceller's tensors alive.
            if not nest.is_left and (late := nest.leave(await nest.join(None))) is not None:
                raise late

    async def _serve(self, worker: Worker, nest: Nest) -> bool:
        loop, waiting, maps = self._runtime.loop, self.waiting, self._runtime.waiter.open_maps
        variables, open_maps = copy_context(), maps()
        while not nest.is_left:
            self._called -= worker.is_called
            worker.is_called = False
            if waiting and not self.is_held:
                await self._runner.run(worker, waiting)
                self._runtime.allocator.note_item_end()
                # What an item has left in the task must not reach the next.
                is_clean = _are_same(copy_context(), variables) and maps() == open_maps
                if not is_clean or worker.cancel_scope.cancel_called:
                    return False
                if waiting:
                    await loop.pause()
            elif self._is_ending and not waiting:
                return False
            else:
                self._idle.append(worker)
                await worker.bell.wait()
                if not worker.is_called:
                    self._idle.remove(worker)
        return True


def _are_same(now: Context, before: Context) -> bool:
    if len(now) != len(before):
        return False
    for variable, value in before.items():  # noqa: SIM110  (A generator takes twice as long.)
        if now.get(variable, now) is not value:
            return False
    return True
