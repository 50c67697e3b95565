"""What is behind a tensor, an image or a region: some elements of a storage."""

from __future__ import annotations

from typing import Final

from .._backend.protocol import ImageSpec, Memory
from .._core.action import PATCH, REPLACE, WRITES, Use
from .._core.errors import InvalidArgumentError
from .._core.layout import Layout
from .._core.lifetime import Lifetime
from .._core.signature import Parameter
from .._core.types import NDArray
from .._memory.pool import NO_MEMORY
from .._memory.runtime import Runtime
from .._memory.storage import Storage
from .._memory.transfer import Move, Transfer

_KEPT_ROWS = 1024


class Operand:
    """A view that has passed the checks of one pointer parameter, and how a kernel gets it."""

    __slots__ = ("storage", "use", "way")

    def __init__(self, storage: Storage, use: Use, way: int) -> None:
        self.storage: Final = storage
        self.use: Final = use
        self.way: Final = way


class View:
    """The elements at ``layout``. ``lives`` has its lifetime, then that of any tensor under it."""

    __slots__ = (
        "image",
        "layout",
        "life",
        "lives",
        "operands",
        "readonly",
        "rows",
        "runtime",
        "storage",
    )

    def __init__(
        self,
        runtime: Runtime,
        lives: tuple[Lifetime, ...],
        storage: Storage,
        layout: Layout,
        readonly: bool = False,
        image: tuple[Memory, ImageSpec] | None = None,
    ) -> None:
        self.runtime = runtime
        self.life = lives[0]
        self.lives = lives
        self.storage = storage
        self.layout = layout
        self.readonly = readonly
        self.image = image
        self.operands: dict[Parameter, Operand] = {}  # Launches need not check these again.
        self.rows: dict[int, View] | None = {}  # A row that is kept keeps none of its own.

    def row(self, index: int) -> View:
        """Return ``self[index]``. Loops come back to the same rows, so their checks are kept."""
        row = None if self.rows is None else self.rows.get(index)
        if row is None:
            row = self.derive(self.layout.row(index))
            if self.rows is not None and len(self.rows) < _KEPT_ROWS:
                self.rows[index], row.rows = row, None
        else:
            self.runtime.check_open(self.life)
        return row

    def derive(self, layout: Layout, *, readonly: bool = False) -> View:
        self.runtime.check_open(self.life)
        return View(self.runtime, self.lives, self.storage, layout, self.readonly or readonly)

    def use(self, runtime: Runtime, mode: int) -> Use:
        """Check that a command of ``runtime`` may use the elements so, and return that use."""
        storage, layout = self.storage, self.layout
        runtime.check_open(self.life)
        if storage.memory is NO_MEMORY:
            storage.check_memory()
        if mode & WRITES:
            if self.readonly or storage.frozen:
                why = "this is a readonly() view" if self.readonly else "its memory is read-only"
                raise InvalidArgumentError(f"{self.life.label} cannot be written: {why}")
            if mode == REPLACE and not layout.dense:
                mode = PATCH
        return storage, layout.offset, layout.end, mode

    def overlaps(self, other: View) -> bool:
        """Whether two dense views have a byte in common."""
        ours, theirs = self.layout, other.layout
        has_common_offset = max(ours.offset, theirs.offset) < min(ours.end, theirs.end)
        return has_common_offset and self.storage is other.storage

    def move(
        self, array: NDArray, *, up: bool, checked: bool = False, is_ours: bool = False
    ) -> Move:
        return Move(self.storage, self.layout, array, up, checked, is_ours)

    def transfer(self, verb: str, use: Use, move: Move) -> Transfer:
        label = f"{verb} of {self.life.label}"
        runtime, holds = self.runtime, self.lives
        if runtime.pinned_ranges.all and (pinned := runtime.pinned_ranges.under(move.array)):
            move.is_pinned, holds = True, (*holds, pinned)
        return Transfer(label, (use,), holds, runtime.transfers, move)
