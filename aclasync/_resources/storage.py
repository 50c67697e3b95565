"""The memory under a tensor or an image, with its hazards."""

from __future__ import annotations

from bisect import bisect_left
from functools import partial
from typing import Any

import numpy as np

from .._backend.protocol import Memory, address_of
from .._core.errors import InvalidArgumentError, InvalidObjectStateError, UnsupportedConfigError
from .._core.hazards import Hazards, InvalidRanges
from .._core.layout import Layout
from .._core.scope_state import ScopeState
from .._core.types import NDArray, format_bytes
from .._core.values import as_array
from .._memory.pinned import Lease, lease_under
from .._memory.pool import Block
from .._memory.runtime import Runtime
from .._memory.transfer import Transfer
from .resource import Lifetime

_NOTHING = Memory(np.empty(0, np.uint8))  # drivers refuse buffers of no bytes


class Storage(Lifetime):
    """A lifetime that has bytes."""

    __slots__ = (
        "block",
        "device",
        "frozen",
        "hazards",
        "invalid",
        "is_imported",
        "layout",
        "memory",
        "plain",
        "skew",
        "writer",
    )

    def __init__(self, runtime: Runtime, owner: ScopeState, kind: str, name: Any, layout: Layout):
        super().__init__(runtime, owner, kind, name)
        self.layout = layout
        self.device = owner.device  # whose queues carry its transfers
        self.hazards = Hazards(layout.nbytes, coarse=runtime.coarse)
        self.invalid = InvalidRanges()
        self.block: Block | None = None
        self.memory: Any = None
        self.plain = False  # a kernel can take `memory` with no more checks
        self.writer: ScopeState | None = None  # whose write to it ran last
        self.is_imported = False
        self.frozen = False  # imported from memory that may not be written
        self.skew = 0  # how far imported memory starts past the device's alignment

    def check_memory(self) -> None:
        if self.memory is None:
            raise InvalidObjectStateError(
                f"{self.label} has no memory: await allocate() or import_memory() first"
            )

    def check_vacant(self) -> None:
        self.check()
        if self.memory is not None:
            raise InvalidObjectStateError(f"{self.label} has memory already")

    def fill_with(self, block: Block | None) -> None:
        """Take a block of the pool, or ``None`` for no bytes at all."""
        if block is None:
            self.memory = _NOTHING
            return
        self.block, self.memory, self.charged, self.plain = block, block.memory, block.nbytes, True
        self.dispose = self._give_back

    def _give_back(self) -> None:
        assert self.block is not None
        block, self.block, self.memory, self.charged = self.block, None, None, 0
        self.runtime.pool.give(block)

    def move_to(self, heir: ScopeState) -> None:
        if self.block is not None and self.block.account is not None:
            self.block.account.hand_up(self.block.nbytes, heir.account)
            self.block.account = heir.account
        super().move_to(heir)

    def view(self, layout: Layout) -> NDArray:
        """Show shared bytes to a user. While the array lives, no other tensor gets them."""
        if self.block is None:
            return layout.over(self.memory.host)
        token = object()
        self.block.leases.add(token)
        lease = Lease(self.memory.host, None, partial(self.block.leases.discard, token))
        return layout.over(np.asarray(lease))

    def never_reuse(self) -> None:
        """A user has its driver object, and nobody can tell when their work on that ends."""
        if self.block is not None:
            self.block.leases.add(None)

    def mover(self, layout: Layout, array: NDArray, *, up: bool, checked: bool = False) -> Any:
        """Return the ``run`` of a command that moves the elements at ``layout``."""
        transfer = Transfer(self.memory, layout, self.device, array, up, checked)
        return partial(self.runtime.transfers.start, transfer)

    def share(self, source: Any) -> None:
        """Use a NumPy array's or a pyopencl buffer's memory."""
        if isinstance(source, np.ndarray):
            self._share_array(as_array(source))
            return
        if self.runtime.driver is None:
            raise InvalidArgumentError(f"Target.CPU imports NumPy arrays, not {source!r}")
        shared = self.runtime.driver.share_buffer(source)
        try:
            if shared.nbytes < self.layout.nbytes:
                raise InvalidArgumentError(
                    f"{self.label} needs {format_bytes(self.layout.nbytes)}, "
                    f"but the buffer has {format_bytes(shared.nbytes)}"
                )
            self._check_unclaimed(shared.root, shared.start)
        except BaseException:
            self.runtime.pool.discard(shared.memory)
            raise
        self._claim(shared.memory, shared.root, shared.start, shared.read_only)

    def _share_array(self, array: NDArray) -> None:
        layout, runtime = self.layout, self.runtime
        if array.dtype != layout.dtype or array.nbytes != layout.nbytes:
            raise InvalidArgumentError(
                f"{self.label} has shape {layout.shape} and dtype {layout.dtype}, but the array "
                f"has shape {array.shape} and dtype {array.dtype}"
            )
        if not (array.flags.c_contiguous and array.flags.aligned):
            raise InvalidArgumentError(
                "only an aligned, C-contiguous array can be shared; upload() copies any other"
            )
        if (lease := lease_under(array)) is not None and lease.block is None:
            raise InvalidArgumentError(
                "that array is from a map, so it overlaps another tensor: take views of that tensor"
            )
        if not runtime.backend.shared:
            raise UnsupportedConfigError(
                f"{runtime.devices[0].name} does not share memory with the host, so it cannot "
                "import a NumPy array; upload() copies it"
            )
        if not array.nbytes:
            self.fill_with(None)
            return
        start = address_of(array)
        self._check_unclaimed(0, start)
        memory = runtime.backend.share_array(array.reshape(-1).view(np.uint8))
        self.skew = start % runtime.alignment
        self._claim(memory, 0, start, not array.flags.writeable)

    def _check_unclaimed(self, root: int, start: int) -> None:
        claims = self.runtime.imports.get(root, [])
        index = bisect_left(claims, (start + self.layout.nbytes,))
        if index and claims[index - 1][1] > start:
            raise InvalidArgumentError(
                f"that memory overlaps what {claims[index - 1][2]} has imported, and two tensors "
                "would not keep order on it: import it once, and take views"
            )

    def _claim(self, memory: Memory, root: int, start: int, frozen: bool) -> None:
        imports, claim = self.runtime.imports, (start, start + self.layout.nbytes, self.label)
        claims = imports.setdefault(root, [])
        claims.insert(bisect_left(claims, claim), claim)
        self.memory, self.frozen, self.is_imported = memory, frozen, True

        def dispose() -> None:
            del claims[bisect_left(claims, claim)]
            if not claims:
                del imports[root]
            self.memory = None
            self.runtime.pool.discard(memory)

        self.dispose = dispose
