"""How a task makes a transfer, and waits for as much of it as it must."""

from __future__ import annotations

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
