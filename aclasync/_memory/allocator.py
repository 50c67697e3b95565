"""Who gets device memory, and when: the one place where a task or a command waits for it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol, cast

from .._backend.protocol import Backend
from .._core.budget import Account
from .._core.command import Command, Place, Point
from .._core.errors import AclError, DeviceLostError, InvalidObjectStateError, OutOfMemoryError
from .._core.failures import Refusal
from .._core.graph import behind_obstacles
from .._core.lifetime import Lifetime, ScopeState
from .._core.types import format_bytes
from .._engine.dispatch import Dispatcher
from .._engine.loop import Signal
from .._engine.steps import ThreadLimit
from .pool import Block, Pool
from .reclaim import Reclaimer
from .releases import Releaser
from .requests import Request, largest_holders
from .reservations import Reservations
from .spill import Mover, Spiller, Why

if TYPE_CHECKING:
    from .storage import Storage

_MAX_REFUSALS = 2  # The driver may refuse a command for ever, so it is retried only this often.


class Ahead(Protocol):
    """An item of a stream."""

    @property
    def account(self) -> Account: ...

    def lives(self) -> Iterable[Lifetime]:
        """Yield its resources, its input's and its result's."""


class Allocator:
    """The memory policy of one context."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        backend: Backend,
        root: ScopeState,
        threads: ThreadLimit,
        spill_limit: int,
        mover: Mover,
    ) -> None:
        self.releaser = Releaser(dispatcher, backend, threads, self._released)
        self.pool = Pool(backend, root.account, self.releaser, dispatcher.trace)
        self.reclaimer = Reclaimer(root.context, self.pool, self._note_drop)
        parts = (self.pool, self, mover)
        self.spiller = Spiller(dispatcher, root.context, spill_limit, parts)
        self.reservations = Reservations(dispatcher.loop, root, self)
        # Devices with separate memories each move whole buffers, so parts cannot run apart.
        self.moves_whole_buffers = len(backend.devices) > 1 and not backend.shared
        # The ranges of users' memory that tensors have, by their buffer; 0 is the host's memory.
        self.imports: dict[int, list[tuple[int, int, str]]] = {}
        self.watchers: dict[Signal, None] = {}  # These are woken whenever memory may have come.
        # Each open stream lists its items, the latest first, but for those of a given account.
        self.streams: dict[object, Callable[[Account], Iterable[Ahead]]] = {}
        self._dispatcher = dispatcher
        self._root = root
        self._context = root.context
        self._lines: dict[Hashable, OrderedDict[Request, None]] = {}
        self._will_serve = False
        self._lent: dict[Request, None] = {}  # Commands have these temporary buffers.
        self._waking: set[Request] = set()  # They have their answer, but their task has not run.
        self._put_off: dict[Command, Request] = {}  # They wait for theirs.
        # Each says whether a request that lacks so many bytes should wait for what it frees.
        self._ways: Sequence[Callable[[Request, int], bool]] = (
            self._commands_will_end,
            self._closings_will_end,
            self._item_can_wait,
            self._tasks_will_go_on,
            self.spiller.spill,
            self._streams_can_step_back,
        )

    def give(self, block: Block, points: Sequence[Point] = ()) -> None:
        """See `Pool.give`."""
        account = block.account
        self.pool.give(block, points)
        if self._lines or self.reservations.applicants or self._dispatcher.is_observed:
            self.announce(account)

    def _released(self) -> None:
        self.pool.sample()
        self.announce(self.pool.root)

    def _note_drop(self) -> None:
        """In any thread, learn that a tensor has become unreachable."""
        if self._lines or self.watchers:
            self._dispatcher.inbox.post(self.look_again)

    def close(self) -> None:
        self.releaser.close()
        self.pool.close()

    # For tasks

    def allocate_now(self, account: Account, nbytes: int, lane: Place | None) -> Block | None:
        """Return a buffer for a tensor, if one that was used before is to be had at once."""
        if self.spiller.absences:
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
    ) -> Block:
        """Return a buffer, or with ``key`` a block that may still need its memory."""
        signal = Signal(self._dispatcher.loop)
        request = Request(account, (nbytes,), what, signal.wake, key=key, check=check)
        request.lane = lane
        if not self.take(request):
            await self._dispatcher.loop.checkpoint()  # A task may be about to close something.
            await self._wait(request, signal)
        elif request.error is not None:
            check()
            raise request.error
        return request.blocks[0]

    async def give_way(self, check: Callable[[], None]) -> bool:
        """The driver has refused memory. Give it all that is unused; say whether there was any."""
        self.reclaimer.close_all_unreachable()
        if had_some := self.pool.give_way():
            signal = Signal(self._dispatcher.loop)
            await self._wait(Request(self.pool.root, (), "", signal.wake, check=check), signal)
        return had_some

    async def _wait(self, request: Request, signal: Signal) -> None:
        assert request.check is not None
        try:
            self._submit(request)
            while not request.is_answered:
                await signal.wait()
            request.check()
            if request.error is not None:
                raise request.error
        except BaseException:
            self.cancel(request)
            raise
        finally:
            if request in self._waking:
                self._waking.remove(request)
                self.look_again()

    # For commands

    def prepare(self, command: Command) -> None:
        """A user's command is about to be placed, and some of its tensors are away."""
        self.spiller.check(command)
        if self.spiller.lacks_room_to_swap(command):
            self.reclaimer.close_all_unreachable()
            may_clear = self._context.closing or self._lent or self.streams
            if (nbytes := self.spiller.lacks_room_to_swap(command)) and not may_clear:
                raise self.no_room(Request(self.pool.root, (nbytes,), command.label, self._serve))

    def settle(self, storage: Storage, what: str) -> None:
        """See that only calls which users know of can still use a tensor's memory."""
        if storage in self.spiller.absences:
            why = self.spiller.absences[storage].why.value
            raise InvalidObjectStateError(
                f"{storage.label} is on the host for now, {why}, and {what} cannot wait for it: "
                "take it inside `async with tensor.borrow()`"
            )
        is_unused = not (storage.commands or storage.images or storage.last_points())
        if is_unused and storage.block is not None and (earlier := storage.points_on_memory()):
            request = Request(storage.owner.account, (storage.charged,), what, self._serve)
            if self.take(request) and request.blocks:
                self.give(storage.block, earlier)
                storage.give_up_block()
                storage.earlier = ()
                storage.fill_with(request.blocks[0])
        # Users know nothing of these calls, and so cannot wait for them.
        hidden = [point for point in storage.points() if not point.is_counted]
        self._dispatcher.block_for([*hidden, *storage.earlier], what)

    def lend(
        self,
        command: Command,
        sizes: Sequence[int],
        what: str,
        favourites: Sequence[Block] = (),
        *,
        lane: Place | None = None,
        refuses: bool = False,
    ) -> Request:
        """Ask for temporary buffers. If they do not come at once, the command is retried later.

        If they cannot come, it fails; or, with ``refuses``, ends as if it had not been called.
        """

        def answer() -> None:
            del self._put_off[command]
            self.spiller.due.pop(command, None)
            if request.error is not None:
                command.error = Refusal(request.error) if refuses else request.error
            else:
                self._lent[request] = None
            self._dispatcher.retry(command)

        assert command.owner is not None
        request = Request(command.owner.account, sizes, what, answer, command=command)
        request.lane = lane
        request.favourites, self._put_off[command] = favourites, request
        self._submit(request)
        if request.blocks:
            del self._put_off[command]
            self._lent[request] = None
        elif request.is_answered:
            answer()
        return request

    def is_put_off(self, command: Command) -> bool:
        return command in self._put_off

    def is_next_to_borrow(self, command: Command) -> bool:
        """Whether it has waited longest for temporary buffers. Its tensors then stay."""
        if command not in self._put_off:
            return False
        wanted = (other for other, wish in self._put_off.items() if not _is_early(wish.account))
        return next(wanted, None) is command

    def retry_later(self, command: Command) -> bool:
        """The driver had no memory for a command. Say whether it will be tried again."""
        request = Request(self.pool.root, (), "", partial(self._dispatcher.retry, command))
        if not self.releaser.releasing:
            command.refusals += 1
            self.reclaimer.close_all_unreachable()
            if command.refusals > _MAX_REFUSALS:
                return False
            if not (self.pool.give_way() or self._make_room_on_device(request, command)):
                return False
        self._join_line(request)
        return True

    def _make_room_on_device(self, request: Request, command: Command) -> bool:
        """A GPU driver finds out only at a buffer's first use that the device is full."""
        if command.owner is None:
            return False
        request.account, request.command = command.owner.account, command
        nbytes = sum([life.charged for life in set(command.action.keeps)])
        return nbytes > 0 and any(way(request, nbytes) for way in self._ways[2:])

    def cancel(self, request: Request, points: Sequence[Point] | None = None) -> None:
        """Take a request out of its line, or its blocks back with the ``points`` of their use."""
        if self._lines and request in self._lines.get(request.line, ()):
            del self._lines[request.line][request]
            self._put_off.pop(cast("Command", request.command), None)
            self.look_again()
        self._lent.pop(request, None)
        while request.blocks:
            block = request.blocks.pop()
            self.give(block, block.points if points is None else points)

    def note_end(self, command: Command | None) -> None:
        """A command, or else some points, have ended while something waits for idle memory."""
        if command is not None:
            self.spiller.note_end(command)
        self.look_again()

    # The lines

    def announce(self, account: Account) -> None:
        """``account`` has more room than before."""
        if self.reservations.applicants:
            account.admit()
        self.look_again()

    def look_again(self) -> None:
        """Have the lines tried once the caller, who may free more, has finished."""
        for signal in self.watchers:
            signal.wake()
        if not self._will_serve and (self._lines or self._dispatcher.is_observed):
            self._will_serve = True
            self._dispatcher.inbox.post(self._serve)

    def wake_all(self) -> None:
        """The context is lost, which every waiter finds out as it looks again."""
        self.look_again()
        for signal in self.reservations.applicants:
            signal.wake()

    def _submit(self, request: Request) -> None:
        with self._dispatcher.paused():  # It must be in line before room comes for it.
            request.is_answered = self.decide(request)
            if not request.is_answered:
                self._join_line(request)

    def _join_line(self, request: Request) -> None:
        self._dispatcher.is_observed = True
        self._dispatcher.mark_all()
        self._lines.setdefault(request.line, OrderedDict())[request] = None

    def _serve(self) -> None:
        self._will_serve = False
        for name, line in tuple(self._lines.items()):
            while line and self.decide(request := next(iter(line))):
                del line[request]
                request.is_answered = True
                if request.check is not None and request.blocks:
                    self._waking.add(request)
                request.answer()
            if not line:
                del self._lines[name]
        if self._dispatcher.is_observed:
            if self._dispatcher.order.loss is None:
                self.spiller.serve(_is_early)
            is_awaited = self._lines or self.watchers or self.spiller.is_active
            self._dispatcher.is_observed = bool(is_awaited)

    def decide(self, request: Request) -> bool:
        """Give a request its blocks or its error, unless it should wait."""
        if self._dispatcher.order.loss is not None:
            return True
        try:
            if request.check is not None:
                request.check()
        except AclError as error:
            request.error = error
            return True
        loan = self._put_off.get(request.command) if request.command else None
        if loan is request and self.spiller.keeps_from_borrowing(cast("Command", request.command)):
            return False
        if self.take(request):
            return True
        if not request.sizes or (request.was_refused and self.releaser.releasing):
            return False
        nbytes = sum(request.sizes)
        missing = 0 if request.hollow else nbytes - request.account.room()
        if request.refusal is not None:
            will_come = any(way(request, nbytes) for way in self._ways[2:])
        elif missing > 0:
            will_come = self.room_will_come(request, missing)
        elif (missing := self.pool.shortfall(nbytes)) > 0:
            will_come = self._commands_will_end(request, missing) or self._closings_will_end(
                request, nbytes
            )
            will_come = will_come or self.spiller.shed_slack(request, missing)
        else:
            return False  # The pool is making room.
        if not will_come:
            request.error = request.error or request.refusal or self.no_room(request)
        return not will_come

    def take(self, request: Request) -> bool:
        """Give a request its blocks if they can be had now, or an error that no room would mend."""
        pool, sizes = self.pool, request.sizes
        if request.was_refused and self.releaser.releasing:
            return False
        if not sizes:
            is_early = request.command is not None and _is_early(request.account)
            return not (is_early or self.spiller.is_leaving or pool.give_way())
        if request.key is None:
            self.reclaimer.close_unreachable(sizes[0])
        if self.spiller.absences and self.spiller.must_let_closings_end(request, sum(sizes)):
            return False
        try:
            blocks = self._from_pool(request)
            if (
                blocks is None
                and self._lacks_room(request)
                and self.reclaimer.close_all_unreachable()
            ):
                blocks = self._from_pool(request)
        except OutOfMemoryError as error:
            self.reclaimer.close_all_unreachable()
            request.was_refused = True
            request.refusal = None if pool.give_way() else error.with_traceback(None)
            return False
        except AclError as error:
            if isinstance(error, DeviceLostError):
                self._dispatcher.lose(error)
            request.error = error.with_traceback(None)
            return True
        request.blocks, request.refusal = blocks or [], None
        return blocks is not None

    def _from_pool(self, request: Request) -> list[Block] | None:
        if request.hollow is not None:
            return [request.hollow] if self.pool.refill(request.hollow) else None
        return self.pool.take(
            request.sizes, request.account, request.key, request.favourites, request.lane
        )

    def _lacks_room(self, request: Request) -> bool:
        nbytes = sum(request.sizes)
        return nbytes > request.account.room() or self.pool.shortfall(nbytes) > 0

    def no_room(self, request: Request) -> OutOfMemoryError:
        pool, spiller = self.pool, self.spiller
        text = (
            f"no room for {request.what} of {format_bytes(sum(request.sizes))}: of the memory "
            f"limit of {format_bytes(pool.root.reserved)}, {format_bytes(pool.in_use)} are in use "
            f"and {format_bytes(request.account.room())} are free for this scope. "
        )
        if sum(request.sizes) <= request.account.room() and pool.slack > 0:
            text += f"Mapped or exported tensors keep {format_bytes(pool.slack)} of slack. "
        if spiller.limit:
            text += (
                f"Of the spill_limit of {format_bytes(spiller.limit)}, "
                f"{format_bytes(spiller.bytes_away[Why.SPILLED])} are in use. "
            )
        advice = "a larger spill_limit" if spiller.limit else "a spill_limit"
        return OutOfMemoryError(
            f"{text}Close tensors, give the context {advice}, or queue for memory with the "
            f"reserve= of open_scope() or stream().{largest_holders(self._root)}"
        )

    # The ways in which memory comes back

    def room_will_come(self, request: Request, missing: int) -> bool:
        return any(way(request, missing) for way in self._ways if request.error is None)

    def _commands_will_end(self, request: Request, missing: int) -> bool:
        return bool(self._lent)

    def _closings_will_end(self, request: Request, missing: int) -> bool:
        """Whether resources that close with no help from any user's task will free enough."""
        maps = self._context.maps
        for lives, ending in self._context.closing.values():
            if missing <= 0:
                break
            commands = (command for life in lives for command in life.commands)
            if request.check is None:  # Held commands may be waiting for the one that asks.
                will_end = next(commands, None) is None
            else:
                will_end = not (maps and behind_obstacles(commands, maps.__contains__))
            if will_end:
                missing -= sum(life.charged for life in lives if life.will_close)
                missing -= 0 if ending is None else max(ending.reserved - ending.used, 0)
        return missing <= 0

    def _item_can_wait(self, request: Request, missing: int) -> bool:
        """Earlier items of its stream will end, and their results will be taken."""
        owner = None if request.command is None else request.command.owner
        return _is_early(request.account if owner is None else owner.account)

    def _tasks_will_go_on(self, request: Request, missing: int) -> bool:
        """Blocks that are about to become tensors cannot be moved yet, but soon."""
        return bool(self._waking and (self.spiller.limit or self.streams))

    def _streams_can_step_back(self, request: Request, missing: int) -> bool:
        """Streams have only run ahead, so what their other items hold must not fail a request."""
        owner = None if request.command is None else request.command.owner
        account = request.account if owner is None else owner.account

        items = [item for others in self.streams.values() for item in others(account)]

        def set_aside(missing: int) -> bool:
            lives = (life for item in items for life in item.lives() if life.charged)
            return self.spiller.set_aside(request, missing, cast("Iterable[Storage]", lives))

        if not items or set_aside(missing):
            return bool(items)
        # The items can do without their reservations, since they get room in their turn.
        if not request.is_reservation and (reserved := [i for i in items if i.account.reserved]):
            reserved[0].account.reserve(0)
            self.look_again()
            return True
        return False


def _is_early(account: Account) -> bool:
    """Whether it is that of a stream's item for whose result nobody waits yet."""
    return any(a.is_wanted is not None and not a.is_wanted() for a in account.lineage())
