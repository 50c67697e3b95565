"""Makes the copies that an input's items need, and passes on what is read into them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import numpy as np

from .._core.errors import InvalidObjectStateError
from .._core.layout import Layout
from .._core.types import MIB, NDArray
from .._engine.loop import Signal
from .._memory.input_copies import InputCopy
from .._memory.staging import INLINE
from .._runtime.runtime import Runtime
from .snapshot import Snapshot

T = TypeVar("T")
_SHARED_FROM = 64 * MIB  # Items share the copy of an array this large for as long as it is true.
_OVERLAP_EFFORT = 1000  # It bounds NumPy's search for a shared byte.


class Copier:
    """The copies of one input. A *step* is the taking of one item, until it has its copies.

    A read into a copy also writes the original, which the input may be refilling. So those writes
    wait for a step where they can, and where they cannot, the step's item is checked.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.keeps_writes_out = False
        self.writing: list[NDArray] = []
        self._written: list[NDArray] = []  # These were written in the current step.
        self._runtime = runtime
        self._change = Signal(runtime.loop)
        self._large: list[tuple[NDArray, NDArray]] = []  # Each original has its latest copy.

    def begin_step(self) -> None:
        """Safe in any thread: a write that begins between these two lines is noted either way."""
        self._written = []
        self._written.extend(self.writing)

    def end_step(self) -> None:
        self.keeps_writes_out = False
        self._change.wake()

    async def wait_for_writes(self) -> None:
        while self.writing:
            await self._change.wait()

    async def copy(self, snapshot: Snapshot) -> None:
        """Copy into pinned memory, so that an upload needs no staging."""
        runtime, self.keeps_writes_out = self._runtime, True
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
        if is_much or must_pin or snapshot.others:
            await self._on_a_thread("copy an item", copy_on_threads)
        else:
            for made, original in pairs:
                made[...] = original
        self._adopt(snapshot)

    def copy_here(self, snapshot: Snapshot) -> None:
        """Make the copies on the calling thread, which is not the loop's."""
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
            if any(_overlap(each.original, written) for written in self._written):
                raise InvalidObjectStateError(
                    "an earlier item has read into memory that the input was giving to this one: "
                    "read into another array, or pass copy=False if the input does not refill it"
                )

    async def _pass_on(self, copy: InputCopy, part: NDArray) -> None:
        loop, interruption = self._runtime.loop, None
        while self.keeps_writes_out:  # That lasts only as long as a copy takes.
            interruption = await loop.shielded(self._change.wait, interruption)
        self.writing.append(original := copy.original)
        self._written.append(original)
        try:
            if copy.shown.nbytes <= INLINE:
                copy.write_through(part)
            else:
                await self._runtime.waiter.offload_in_spite_of_all(
                    self._runtime.transfer_threads,
                    "pass a read on",
                    partial(copy.write_through, part),
                )
        finally:
            del self.writing[[id(array) for array in self.writing].index(id(original))]
            self._change.wake()
        if interruption is not None:
            raise interruption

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


def _overlap(one: NDArray, other: NDArray) -> bool:
    try:
        # NumPy documents any effort, though its types allow only two.
        return np.shares_memory(one, other, _OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
