"""The host's ends of transfers that the driver makes by itself, with no thread in between.

An array that the driver can reach is used as it is. Any other *bounces* through pinned memory.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from .._backend.protocol import HostBytes
from .._core.command import Kept
from .._core.layout import Layout
from .._core.types import NDArray
from .._core.values import check_fit
from .moves import bytes_of, has_same_bytes
from .pinned import RECYCLED_FROM
from .staging import INLINE, SmallBlock
from .transfer import Transfers


class Bounces:
    """Those of one call. `hosts` has the driver's bytes for each, in the order of adding."""

    def __init__(self, transfers: Transfers) -> None:
        self.hosts: list[HostBytes] = []
        self.chores: list[Callable[[], object]] = []  # A thread must do these before the call.
        self.error: Exception | None = None  # It has met this.
        self.pinnings: list[Kept] = []  # The call must keep these open.
        self.is_much = False  # A thread must call `deliver`.
        self._transfers = transfers
        self._blocks: list[SmallBlock] = []
        self._to_deliver = 0  # bytes
        self._deliveries: list[tuple[NDArray, NDArray, bool]] = []

    def upload(self, layout: Layout, array: NDArray, *, on_thread: bool) -> None:
        if self._take_as_it_is(layout, array, keeps_gaps=False):
            return
        if on_thread:
            self.upload_later(layout, lambda: array, False)
        else:
            self.add(layout, may_be_brief=True)[...] = array

    def upload_later(self, layout: Layout, get: Callable[[], NDArray], checked: bool) -> None:
        """Have the thread get the array, check that its values fit if need be, and copy it."""
        bounce = self.add(layout, may_be_brief=False)
        self.chores.append(lambda: self._copy(bounce, get(), checked))

    def read(
        self,
        layout: Layout,
        array: NDArray,
        checked: bool,
        *,
        may_write: bool,
        is_ours: bool = False,
    ) -> None:
        """Without ``may_write`` the array is touched only by `deliver`."""
        if may_write and not checked and self._take_as_it_is(layout, array, keeps_gaps=not is_ours):
            return
        self._deliveries.append((array, self.add(layout, may_be_brief=True), checked))
        self._to_deliver += layout.nbytes
        self.is_much = self._to_deliver > INLINE

    def add(self, layout: Layout, *, may_be_brief: bool) -> NDArray:
        """Return memory that the driver can reach. If it may be brief, it lasts until `close`."""
        transfers = self._transfers
        if transfers.is_shared or not layout.nbytes:
            array = transfers.host.empty(layout)
        elif may_be_brief and (block := transfers.staging.take_small(layout)) is not None:
            self._blocks.append(block)
            self.hosts.append(block)
            return block.view
        else:
            array = transfers.host.lease(taken := transfers.host.take(layout.nbytes), layout)
            transfers.staging.moved_on_loop += layout.nbytes
            if taken.pin is None:
                self.chores.append(partial(transfers.host.pin, array))
        self.hosts.append(HostBytes(bytes_of(array)))
        return array

    def _take_as_it_is(self, layout: Layout, array: NDArray, *, keeps_gaps: bool) -> bool:
        """Say whether the driver can use an array's own bytes, and note them if so."""
        transfers = self._transfers
        if not (transfers.is_shared or layout.nbytes >= RECYCLED_FROM):
            return False
        if not has_same_bytes(array, layout, keeps_gaps=keeps_gaps):
            return False
        if not (transfers.is_shared or transfers.host.is_pinned(array)):
            if transfers.ranges.all and (pinning := transfers.ranges.under(array)):
                self.pinnings.append(pinning)
            elif transfers.host.is_reused(array):
                self.chores.append(partial(transfers.host.pin, array))
            else:
                return False
        self.hosts.append(HostBytes(bytes_of(array)))
        return True

    def do_chores(self) -> None:
        """On a worker. It raises nothing, since the call that follows is to report the error."""
        try:
            for chore in self.chores:
                chore()
        except Exception as error:
            self.error = error
        self.chores = []

    def deliver(self) -> None:
        """Once the call has ended, copy what it has read to where that belongs."""
        for target, source, checked in self._deliveries:
            if self.is_much:
                self._copy(target, source, checked)
                continue
            if checked:
                check_fit(source, target.dtype)
            target[...] = source

    def _copy(self, target: NDArray, source: NDArray, checked: bool) -> None:
        if checked:
            check_fit(source, target.dtype)
        self._transfers.moves.copy(target, np.asarray(source))

    def close(self) -> None:
        """The driver is done with them all."""
        while self._blocks:
            (block := self._blocks.pop()).home.appendleft(block)
        self.hosts, self._deliveries = [], []
