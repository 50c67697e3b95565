"""What is behind a tensor, an image or a region: some elements of a storage."""

from __future__ import annotations

from collections.abc import Sequence
from threading import get_ident

from .._backend.protocol import ImageSlot
from .._core.command import PATCH, REPLACE, WRITES, Use
from .._core.errors import InvalidArgumentError
from .._core.layout import Layout
from .._core.lifetime import Lifetime
from .._core.types import NDArray
from .._memory.moves import Move
from .._memory.pool import NO_MEMORY
from .._memory.storage import Storage
from .._memory.transfer import Part, Transfer
from .._runtime.runtime import Runtime

_KEPT_ROWS = 1024


class View(Part):
    """The elements at ``layout``. ``lives`` has its lifetime, then that of any tensor under it.

    It is *plain* if it is dense, may be written, and is of memory from the pool. Only closing can
    make such a view unfit for a call.
    """

    __slots__ = ("image", "is_plain", "life", "readonly", "rows", "runtime")
    lives: tuple[Lifetime, ...]

    def __init__(
        self,
        runtime: Runtime,
        lives: tuple[Lifetime, ...],
        storage: Storage,
        layout: Layout,
        readonly: bool = False,
        image: ImageSlot | None = None,
    ) -> None:
        self.runtime = runtime
        self.life = lives[0]
        self.lives = lives
        self.storage = storage
        self.layout = layout
        self.readonly = readonly
        self.image = image
        self.is_plain = layout.dense and not readonly and storage.block is not None
        self.rows: dict[int, View] | None = None

    def row(self, index: int) -> View:
        """Return ``self[index]``. Loops come back to the same rows, so those are kept."""
        if self.rows is not None and (row := self.rows.get(index)) is not None:
            if self.life.state or self.runtime.thread != get_ident():
                self.runtime.check_open(self.life)
            return row
        row = self.derive(self.layout.row(index))
        if len(self.layout.shape) == len(self.storage.layout.shape):
            self.rows = self.rows or {}
            if len(self.rows) < _KEPT_ROWS:
                self.rows[index] = row
        return row

    def derive(self, layout: Layout, *, readonly: bool = False) -> View:
        self.runtime.check_open(self.life)
        return View(self.runtime, self.lives, self.storage, layout, self.readonly or readonly)

    def use(self, runtime: Runtime, mode: int) -> tuple[Storage, int, int, int]:
        """Check that a call of ``runtime`` may use the elements so, and return that use."""
        if self.life.state or self.runtime is not runtime or runtime.thread != get_ident():
            runtime.check_open(self.life)
        if not self.is_plain:
            mode = self._check_unusual(mode)
        return self.storage, self.layout.offset, self.layout.end, mode

    def _check_unusual(self, mode: int) -> int:
        if self.storage.memory is NO_MEMORY:
            self.storage.check_memory()
        if mode & WRITES and (self.readonly or self.storage.frozen):
            why = "this is a readonly() view" if self.readonly else "its memory is read-only"
            raise InvalidArgumentError(f"{self.life.label} cannot be written: {why}")
        return PATCH if mode == REPLACE and not self.layout.dense else mode

    def overlaps(self, other: View) -> bool:
        """Whether two views have a byte in common."""
        return self.storage is other.storage and self.layout.shares_bytes_with(other.layout)

    def move(self, array: NDArray, *, up: bool) -> Move:
        return Move(self.storage, self.layout, array, up)

    def transfer(self, verb: str, uses: Sequence[Use], array: NDArray, up: bool) -> Transfer:
        return Transfer(self.runtime.transfers, verb, self, uses, array, up)
