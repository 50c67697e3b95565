"""Closes the resources that users have dropped, so that their memory serves new ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from .._core.by_size import BySize
from .._core.lifetime import ContextState, Lifetime, Watch
from .._engine.loop import atomic
from .pool import Pool
from .storage import Storage


class Reclaimer:
    """``on_drop`` is called in any thread when a resource becomes unreachable."""

    def __init__(self, context: ContextState, pool: Pool, on_drop: Callable[[], None]) -> None:
        self._dropped = context.dropped
        self._seen = context.seen
        self._pool = pool
        self._on_drop = on_drop
        self._unreachable: BySize[Storage] = BySize()
        self._unreachable_bytes = 0

    def watch(self, face: object, life: Lifetime) -> None:
        """Close a new resource early if users drop ``face``, and close those that they have."""
        life.watch = watch = Watch(face, self._note_drop)
        watch.life = life
        if self._dropped:
            self._collect()

    @atomic
    def _note_drop(self, watch: Watch) -> None:
        """This is called in any thread, at any moment."""
        self._dropped.append(watch)
        self._on_drop()

    def close_unreachable(self, nbytes: int) -> bool:
        """Close one whose memory spares the pool a new block of this size, and say if there was."""
        if self._dropped and self._collect(nbytes):
            return True
        while self._unreachable_bytes and not self._pool.has(nbytes):
            alike = self._unreachable.smallest(nbytes, self._pool.roomiest(nbytes))
            if alike is None:
                # Those of other sizes must not pile up either, since the pool gives theirs back.
                is_much = self._unreachable_bytes > max(self._pool.in_use // 2, 1 << 24)
                return is_much and self.close_all_unreachable()
            if self._close(next(reversed(alike))):
                return True
        return False

    def close_all_unreachable(self) -> bool:
        """Say whether there were any."""
        had_some = self._collect()
        return any([had_some, *map(self._close, tuple(self._unreachable))])

    def close_as_last_resort(self) -> bool:
        """The same, with those that only the tracebacks of failures reach."""
        self._seen.drop_frames()
        return self.close_all_unreachable()

    def _collect(self, wanted: int = 0) -> bool:
        """Close what was dropped, and say whether any had memory.

        A buffer is only listed until it can spare a new one, as one of the ``wanted`` size does.
        """
        has_freed = False
        while self._dropped:
            storage = cast("Storage", life := self._dropped.popleft().life)
            if life.state:
                continue
            if not (nbytes := life.charged) or nbytes == wanted or not storage.is_buffer:
                life.close_unreachable()
                if nbytes and life.state:
                    has_freed, wanted = True, 0
            elif not storage.is_listed:
                self._unreachable.add(storage, storage.nbytes)
                self._unreachable_bytes += storage.nbytes
                storage.is_listed = storage.is_tracked = True
        return has_freed

    def _close(self, storage: Storage) -> bool:
        if storage.is_listed:  # Closing an earlier one may have closed this too.
            self.forget(storage)
        was_open = not storage.state
        storage.close_unreachable()
        return was_open and bool(storage.state)

    def forget(self, storage: Storage) -> None:
        self._unreachable.discard(storage, storage.nbytes)
        self._unreachable_bytes -= storage.nbytes
        storage.is_listed = False
