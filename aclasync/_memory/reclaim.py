"""Memory that comes back with no wait: of tensors that nobody can reach, or that are closing.

A new tensor may *inherit* the block of a closing one, its *forerunner*, whose commands are still
pending. Its own commands then follow those.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from .._backend.protocol import Events
from .._core.action import PATCH, Action, Step
from .._core.by_size import BySize
from .._core.command import Command, Completion
from .._core.lifetime import Lifetime, Watch
from .._core.scope_state import Census, ScopeState
from .._core.states import DOOMED, SUBMITTED
from .._engine.dispatch import Dispatcher
from .._engine.lanes import Lane
from .._engine.loop import atomic
from .._engine.steps import DeviceAction, DeviceStep
from .pool import Block, Pool

if TYPE_CHECKING:
    from .storage import Storage

# Once a scope has this many closing tensors, new ones inherit. That costs a command each time.
_FEW = 2

_log = logging.getLogger("aclasync")


class _Handover(DeviceAction, DeviceStep):
    """Comes between the last uses of a forerunner and the first of its heir."""

    __slots__ = ("_has_succeeded",)

    def begin(self) -> Step:
        self._has_succeeded = False
        return self

    def complete(self) -> None:
        self._has_succeeded = True

    def release(self) -> None:
        if not self._has_succeeded:
            _log.warning("the marker for the %s failed, and has changed nothing", self.label)

    def submit(self, lane: Lane, after: Events) -> Completion:
        assert lane.driver is not None
        return lane.driver.mark((), lane.open(), after)


class Reclaimer:
    """``on_drop`` is called in any thread when a resource becomes unreachable."""

    def __init__(
        self, dispatcher: Dispatcher, census: Census, pool: Pool, on_drop: Callable[[], None]
    ) -> None:
        self.forerunners: dict[Storage, Storage] = {}  # by their heirs
        self._dispatcher = dispatcher
        self._census = census
        self._pool = pool
        self._on_drop = on_drop
        self._unreachable: BySize[Storage] = BySize()
        self._unreachable_bytes = 0
        self._closing: dict[ScopeState, BySize[Storage]] = {}
        self._heirs: dict[Storage, Storage] = {}

    # Resources that nobody can reach

    def watch(self, face: object, life: Lifetime) -> None:
        """Close a new resource early if users drop ``face``, and close those that they have."""
        life.watch = Watch(face, self._note_drop)
        life.watch.life = life
        self._collect()

    @atomic
    def _note_drop(self, watch: Watch) -> None:
        """This is called in any thread, at any moment."""
        self._census.dropped.append(watch)
        self._on_drop()

    def close_unreachable(self, nbytes: int) -> None:
        """Close those whose memory spares the pool a new block of this size."""
        self._collect()
        while self._unreachable and not self._pool.has(nbytes):
            alike = self._unreachable.smallest(nbytes, self._pool.roomiest(nbytes))
            if alike is None:
                # Those of other sizes must not pile up either, since the pool gives theirs back.
                if self._unreachable_bytes > max(self._pool.in_use // 2, 1 << 24):
                    self.close_all_unreachable()
                return
            storage = next(reversed(alike))
            if self._close(storage) and storage.commands:
                return

    def close_all_unreachable(self) -> bool:
        """Say whether there were any."""
        had_some = self._collect()
        return any([had_some, *map(self._close, tuple(self._unreachable))])

    def _collect(self) -> bool:
        """List the buffers that were dropped, close all the rest, and say whether any had memory.

        A buffer stays open until it can spare a new one, so that its commands can end meanwhile.
        """
        has_freed = False
        while self._census.dropped:
            storage = cast("Storage", life := self._census.dropped.popleft().life)
            if not (life.charged and storage.is_buffer):
                had_memory = bool(life.charged)
                life.close_unreachable()
                has_freed |= had_memory and bool(life.state)
            elif not storage.state and storage not in self._unreachable:
                self._unreachable.add(storage, storage.capacity)
                self._unreachable_bytes += storage.layout.nbytes
        return has_freed

    def _close(self, storage: Storage) -> bool:
        self._unlist(storage)
        was_open = not storage.state
        storage.close_unreachable()
        return was_open and bool(storage.state)

    def _unlist(self, storage: Storage) -> None:
        if storage in self._unreachable:
            self._unreachable.discard(storage)
            self._unreachable_bytes -= storage.layout.nbytes

    # Tensors that are closing

    def note_closing(self, storage: Storage) -> None:
        if storage.block is not None and storage.block.key is None:
            self._closing.setdefault(storage.owner, BySize()).add(storage, storage.capacity)

    def find_forerunner(self, owner: ScopeState, nbytes: int, *, may_wait: bool) -> Storage | None:
        """Return a closing tensor whose block a new one should inherit.

        Without ``may_wait``, it must be one all of whose commands the driver has.
        """
        if owner not in self._closing:
            return None
        self._dispatcher.poll()
        closing, has_room = self._closing.get(owner), owner.account.room() >= nbytes
        if closing is None or (has_room and (len(closing) < _FEW or self._pool.has(nbytes))):
            return None
        alike = closing.smallest(nbytes, nbytes + nbytes // (1 if has_room else 8))
        if alike is None:
            return None
        old = next(iter(alike))
        is_free = old.state == DOOMED and not (old.retains or old.maps or old.dependents)
        if not is_free or old.block is None or old.block.leases or old in self._census.away:
            self._unlist_closing(old)
            return None
        fits = owner.account.room() >= nbytes - old.block.nbytes
        return old if fits and (may_wait or has_begun(old)) else None

    def inherit(self, heir: Storage, old: Storage) -> None:
        """Whether the heir keeps the block is decided at its first use."""
        block = old.block
        assert block is not None
        self._unlist_closing(old)
        old.give_up_block()
        self._pool.resize(block, heir.layout.nbytes)
        heir.fill_with(block)
        self.forerunners[heir], self._heirs[old] = old, heir
        self._census.away.add(heir)

    def is_undecided(self, storage: Storage) -> bool:
        return storage in self.forerunners and not storage.commands

    def hand_back(self, heir: Storage, block: Block | None) -> None:
        """Return an unused heir's block to its forerunner, and give the heir another."""
        old, inherited = self.forerunners.pop(heir), heir.block
        del self._heirs[old]
        self._census.away.discard(heir)
        heir.give_up_block()
        old.fill_with(inherited)
        self.note_closing(old)
        if block is not None:
            heir.fill_with(block)

    def hand_over(self, heir: Storage, first: Command) -> None:
        """Have ``first``, and all later commands of an heir, follow those of its forerunner."""
        old = self.forerunners[heir]
        self._census.away.discard(heir)
        lane = (
            first.place if isinstance(first.place, Lane) and not first.place.out_of_order else None
        )
        uses = [(storage, 0, storage.layout.nbytes, PATCH) for storage in (old, heir)]
        action = (_Handover if lane else Action)(f"reuse of {old.label}", uses, (old, heir))
        command = Command(action, lane=lane)
        command.must_run = True
        self._census.detached.add(command)
        self._dispatcher.place(command)

    def forget(self, storage: Storage) -> None:
        """It is closing now. If its block is a forerunner's too, that gets it."""
        if storage in self.forerunners:
            self.hand_back(storage, None)
        if (heir := self._heirs.pop(storage, None)) is not None:
            del self.forerunners[heir]
            self._census.away.discard(heir)
        if self._unreachable:
            self._unlist(storage)
        if self._closing:
            self._unlist_closing(storage)

    def _unlist_closing(self, storage: Storage) -> None:
        if (closing := self._closing.get(storage.owner)) is not None:
            closing.discard(storage)
            if not closing:
                del self._closing[storage.owner]

    def note_move(self, storage: Storage) -> None:
        """It is about to get another owner."""
        self._unlist_closing(storage)


def has_begun(storage: Storage) -> bool:
    """Whether the driver has all of its commands, so that they end whatever users do."""
    return all(command.state == SUBMITTED for command in reversed(storage.commands))
