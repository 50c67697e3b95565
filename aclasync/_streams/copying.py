"""Makes the copies that an input's items need, and passes on what is read into them."""

from __future__ import annotations

import mmap
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import numpy as np

from .._core.layout import Layout
from .._core.types import MIB, NDArray
from .._memory.input_copies import InputCopy
from .._memory.reach import owner_of
from .._memory.staging import INLINE
from .._runtime.runtime import Runtime
from .snapshot import Snapshot
from .turnstile import Turnstile

T = TypeVar("T")
_SHARED_FROM = 64 * MIB  # Items share the copy of an array this large for as long as it is true.


class Copier:
    """The copies of one input."""

    def __init__(self, runtime: Runtime) -> None:
        self.turnstile = Turnstile(runtime)
        self._runtime = runtime
        self._large: list[tuple[NDArray, NDArray]] = []  # Each original has its latest copy.

    async def copy(self, snapshot: Snapshot) -> None:
        """Copy into pinned memory, so that an upload needs no staging."""
        runtime = self._runtime
        shared = await self._still_true(snapshot) if self._large else {}
        pairs, self._large = [], []
        for original in snapshot.arrays:
            if (made := shared.get(id(original))) is None:
                made = runtime.host.empty(Layout(original.shape, original.dtype))
                pairs.append((made, original))
            snapshot.add_copy(original, made)
            if original.nbytes >= _SHARED_FROM:
                snapshot.is_shared = True
                self._large.append((original, made))
        host = runtime.host

        def copy_on_threads() -> None:
            for made, original in pairs:
                runtime.transfers.stage(made, original)
            snapshot.copy_others()

        is_much = sum([made.nbytes for made, _ in pairs]) > INLINE
        must_pin = not runtime.backend.shared and any(
            host.is_reused(made) and not host.is_pinned(made) for made, _ in pairs
        )
        reads_a_file = any(isinstance(owner_of(original), mmap.mmap) for _, original in pairs)
        if is_much or must_pin or reads_a_file or snapshot.others:
            await self._on_a_thread("copy an item", copy_on_threads)
        else:
            for made, original in pairs:
                made[...] = original
        self._adopt(snapshot)

    def copy_here(self, snapshot: Snapshot) -> None:
        """Make the copies on the calling thread, which is not the loop's."""
        with self.turnstile.copying():
            for original in snapshot.arrays:
                snapshot.add_copy(original, np.array(original, order="C"))
            snapshot.copy_others()
            self._adopt(snapshot)

    async def _still_true(self, snapshot: Snapshot) -> dict[int, NDArray]:
        """Return the last item's large copies that can serve this one too, by the original's id."""
        again = [
            (original, made)
            for original in snapshot.arrays
            for before, made in self._large
            if before.__array_interface__ == original.__array_interface__
        ]
        found: dict[int, NDArray] = {}

        def compare() -> None:
            found.update({id(array): made for array, made in again if _are_equal(array, made)})

        if again:
            await self._on_a_thread("compare an item", compare)
        return found

    def _adopt(self, snapshot: Snapshot) -> None:
        for each in snapshot.copies:
            each.pass_on = self._pass_on
            self.turnstile.check(each.original)

    async def _pass_on(self, copy: InputCopy, part: NDArray) -> None:
        runtime, write = self._runtime, partial(copy.write_through, part)
        async with self.turnstile.writing(copy.original):
            if copy.shown.nbytes <= INLINE:
                write()
            else:
                threads = runtime.transfer_threads
                await runtime.waiter.offload_in_spite_of_all(threads, "pass a read on", write)

    async def guard(self, snapshot: Snapshot, call: Callable[[], Awaitable[T]]) -> T:
        """Run an item, and see that it loses no write to its copies."""
        try:
            with self._runtime.input_copies.listing(snapshot.copies):
                result = await call()
        except (ValueError, TypeError) as error:
            if (clearer := snapshot.explain(error)) is None:
                raise
            raise clearer from error
        if snapshot.bytes_to_check > INLINE:
            await self._on_a_thread("check an item", snapshot.check_unchanged)
        else:
            snapshot.check_unchanged()
        snapshot.unlock()
        return result

    async def _on_a_thread(self, label: str, fn: Callable[[], object]) -> None:
        await self._runtime.waiter.offload_to_the_end(self._runtime.transfer_threads, label, fn)


def _are_equal(array: NDArray, made: NDArray) -> bool:
    """Compare their bytes a piece at a time, so that a refilled buffer is found out at once."""
    layout = Layout(made.shape, made.dtype)
    pieces = zip(layout.pieces(array, MIB), layout.pieces(made, MIB), strict=True)
    return all(one.tobytes() == other.tobytes() for (_, one), (_, other) in pieces)
