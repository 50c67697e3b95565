"""The device memory of one context, put together: what tensors and tasks ask of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence

from .._backend.protocol import Backend
from .._core.budget import Account
from .._core.command import Place, Point
from .._core.errors import InvalidObjectStateError
from .._core.lifetime import ScopeState
from .._core.states import HELD
from .._engine.loop import Signal
from .._engine.steps import ThreadLimit
from .._engine.waiting import Waiter
from .eviction import COMMANDS
from .items import Items
from .line import Attempt, Line
from .loans import Loans, after_refusal
from .pool import Block, Pool
from .reclaim import Reclaimer
from .releases import Releaser
from .requests import Request
from .reservations import Reservations
from .returns import Returns
from .room import Room
from .spill import Mover, Spiller
from .storage import Home, Storage


class Allocator(Home):
    """Gives tensors their blocks, and takes them back."""

    def __init__(
        self,
        waiter: Waiter,
        backend: Backend,
        root: ScopeState,
        threads: ThreadLimit,
        spill_limit: int,
        mover: Mover,
    ) -> None:
        dispatcher = waiter.dispatcher
        self.line = line = Line(dispatcher, self._is_moving, self._look_ahead)
        self.releaser = Releaser(dispatcher, backend, threads, self._note_release)
        self.pool = Pool(backend, root.account, self.releaser, dispatcher.trace)
        self.reclaimer = Reclaimer(root.context, self.pool, self._note_drop)
        self.spiller = Spiller(dispatcher, spill_limit, mover, self.give)
        self.items = items = Items(line, waiter)
        room = Room(dispatcher, root, self.pool, self.reclaimer, self.spiller, line, items)
        self.room = room
        self._returns = Returns(room, line)
        self.loans = Loans(dispatcher, room, self._returns, line, self.give)
        self.reservations = Reservations(dispatcher.loop, root, room, line)
        self.notes_blocks = spill_limit > 0
        # Devices with separate memories each move whole buffers, so parts cannot run apart.
        self.moves_whole_buffers = len(backend.devices) > 1 and not backend.shared
        self.imports = {}
        self._dispatcher = dispatcher

    def close(self) -> None:
        self.releaser.close()
        self.pool.close()

    # For tasks

    def allocate_now(self, account: Account, nbytes: int, lane: Place | None) -> Block | None:
        """Return a buffer for a tensor, if one that was used before is to be had at once."""
        if self.spiller.absences or self.line.is_claimed:
            return None
        block = self.pool.reuse(nbytes, account, lane)
        if block is None and self.reclaimer.close_unreachable(nbytes):
            return self.pool.reuse(nbytes, account, lane)
        return block

    async def allocate(
        self,
        account: Account,
        nbytes: int,
        what: str,
        check: Callable[[], None],
        *,
        key: Hashable = None,
        lane: Place | None = None,
        priority: int = 0,
    ) -> Block:
        """Return a buffer, or with ``key`` a block that may still need its memory."""
        request = Request(account, (nbytes,), what, check, key=key, lane=lane, priority=priority)
        if self.line.is_claimed or not self.room.take(request):
            await self._dispatcher.loop.checkpoint()  # A task may be about to close something.
            request.group = account, nbytes.bit_length()
            request.task = self._dispatcher.loop.task()
            await self._wait(request, self.room.find, check)
        elif request.error is not None:
            check()
            request.raise_error()
        return request.blocks[0]

    @contextlib.contextmanager
    def unowned(self, block: Block) -> Iterator[None]:
        """Have requests that lack room wait until this block is an image's, or has come back."""
        self.room.ways.waking.add(block)
        try:
            yield
        finally:
            self.room.ways.waking.remove(block)
            self.line.look_again()

    async def reserve(
        self,
        parent: ScopeState,
        account: Account,
        nbytes: int,
        check: Callable[[], None],
        priority: int,
    ) -> None:
        self.notes_blocks = True
        await self.reservations.reserve(parent, account, nbytes, check, priority)

    async def give_way(self, check: Callable[[], None]) -> bool:
        """The driver has refused memory. Give it all that is unused; say whether there was any."""
        self.reclaimer.close_all_unreachable()
        if had_some := self.pool.give_way():
            request = after_refusal(Request(self.pool.root, (), ""))
            await self._wait(request, self.loans.has_given_way, check)
        return had_some

    async def _wait(self, request: Request, attempt: Attempt, check: Callable[[], None]) -> None:
        signal, waking = Signal(self._dispatcher.loop), self.room.ways.waking

        def answer() -> None:
            if request.blocks:
                waking.add(request)
            signal.wake()

        request.answer = answer
        try:
            self.line.join(request, attempt)
            while request.is_waiting:
                await signal.wait()
            check()
            request.raise_error()
        except BaseException:
            self.loans.cancel(request)
            raise
        finally:
            request.answer = None
            if request in waking:
                waking.remove(request)
                self.line.look_again()

    def note_item_end(self) -> None:
        """A job, an item, a stream or a reservation has ended, and may have displaced tensors."""
        if self.spiller.parked:
            self._returns.recall()

    # For storages

    def give(self, block: Block, points: Sequence[Point] = ()) -> None:
        self.pool.give(block, points)
        if self.line.groups or self._dispatcher.is_observed:
            self.line.look_again()

    def note_block(self, storage: Storage) -> None:
        evictor = self.room.evictor
        if storage.block is None:
            evictor.resident.pop(storage, None)
            evictor.roomy.pop(storage, None)
            return
        if self.spiller.limit:
            evictor.resident[storage], storage.is_tracked = None, True
            storage.used = storage.context.latest = storage.context.latest + 1
        if storage.capacity > storage.charged:
            evictor.roomy[storage], storage.is_tracked = None, True
        if self.reservations.waiting:  # The first may now have to let others pass.
            self.line.look_again()

    def forget(self, storage: Storage) -> None:
        self.note_block(storage)
        if storage.is_listed:
            self.reclaimer.forget(storage)
        if storage in self.spiller.absences:
            self.line.look_again()
        self.spiller.forget(storage)

    def settle(self, storage: Storage) -> None:
        self.items.note_fixed(storage.owner.account)
        if (absence := self.spiller.absences.get(storage)) is not None:
            why = "within spill_limit" if absence.counts else "to make room for other work"
            advice = "take a tensor's inside `async with tensor.borrow()`"
            if storage.images:
                advice += ", and an image's right after image() or an awaited kernel on it"
            raise InvalidObjectStateError(
                f"{storage.label} is on the host for now, {why}, and cl_mem cannot wait for it: "
                f"{advice}"
            )
        is_unused = not (storage.commands or storage.images or storage.last_points())
        if is_unused and storage.block is not None and (earlier := storage.points_on_memory()):
            request = Request(storage.owner.account, (storage.charged,), "cl_mem")
            if self.room.take(request) and request.blocks:
                self.give(storage.block, earlier)
                storage.give_up_block()
                storage.earlier = ()
                storage.fill_with(request.blocks[0])
        # Users know nothing of these calls, and so cannot wait for them.
        hidden = [point for point in storage.points() if not point.is_counted]
        self._dispatcher.block_for([*hidden, *storage.earlier], "cl_mem")

    # For the line

    def note_end(self, point: Point | None) -> None:
        """That call, or else some others, have ended while something waits for idle memory."""
        if point is not None:
            self.loans.note_end(point)
        self.line.look_again()

    def _note_release(self) -> None:
        self.pool.sample()
        self.line.look_again()

    def _note_drop(self) -> None:
        """In any thread, learn that a tensor has become unreachable."""
        if self.line.groups:
            self._dispatcher.inbox.post(self.line.look_again)

    def _is_moving(self) -> bool:
        return bool(self.spiller.moves) or self.pool.is_releasing or self.pool.has_busy_blocks()

    def _look_ahead(self) -> bool:
        self._returns.note_departures()
        is_needed = self.line.has_claimant or self.line.first(COMMANDS) is not None
        has_more = is_needed or (not self.reservations.waiting and self._returns.fetch_ahead())
        self._returns.note_departures()
        admitted = self.room.evictor.admitted
        for command in [command for command in admitted if command.state != HELD]:
            del admitted[command]
        return has_more or bool(self.spiller.moves or admitted)
