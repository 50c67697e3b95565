"""How a task makes a transfer, and waits for as much of it as it must."""

from __future__ import annotations

from functools import partial
from time import perf_counter

from .._core.ledger import Ledger
from .._memory.transfer import Transfer
from .._runtime.runtime import Runtime


async def see_through(runtime: Runtime, transfer: Transfer, owner: Ledger | None) -> None:
    """Make a transfer. Once this has returned or raised, it does not touch its array."""
    if (point := runtime.transfers.start(transfer, owner)) is None:
        if perf_counter() > runtime.loop.turn_ends:
            await runtime.loop.give_way(shielded=True)
        return
    try:
        await runtime.waiter.wait_or_withdraw(point, transfer.up, transfer.leave)
        transfer.complete()
    finally:
        transfer.release()


async def stage_first(runtime: Runtime, transfer: Transfer) -> None:
    """Have a thread copy an upload's array into memory that is the transfer's own."""
    transfers = runtime.transfers
    copy = partial(
        transfers.stage, staged := runtime.host.empty(transfer.part.layout), transfer.array
    )
    await runtime.waiter.offload_to_the_end(runtime.transfer_threads, "stage an upload", copy)
    transfers.staging.moved_on_loop += staged.nbytes
    transfer.array, transfer.is_ours = staged, True
