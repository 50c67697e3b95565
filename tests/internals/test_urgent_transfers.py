"""Transfers on threads: who gets a thread first, and who a staging slot."""

import numpy as np
import pytest

from aclasync import Context
from aclasync._memory import moves, staging, transfer
from aclasync._runtime import runtime

from ..fake import fake_driver
from ..helpers.waiting import other_tasks, settled, until

PIECE = 1024
BULK, LATER, URGENT = 1, 2, 3  # Each tensor is filled with its own byte.


@pytest.mark.parametrize("is_urgent_at_once", [True, False])
async def test_an_urgent_transfer_waits_for_one_piece(monkeypatch, is_urgent_at_once):
    """There is one thread and one slot. A write may also become urgent as it waits."""
    for module in (staging, runtime):
        monkeypatch.setattr(module, "THREADS", 1)
    for name in ("INLINE", "INLINE_ALONE", "PIECE"):
        monkeypatch.setattr(transfer, name, PIECE // 2)
    monkeypatch.setattr(moves, "PIECE", PIECE)
    pieces = []

    async def write(value, priority):
        async with ctx.open_scope(priority=priority):
            await tensors[value].write(np.full(3 * PIECE, value, np.uint8))

    with fake_driver() as fake:
        async with Context() as ctx, ctx.open_scope(priority=1) as urgent:
            tensors = {n: await ctx.empty(3 * PIECE, np.uint8) for n in (BULK, LATER, URGENT)}
            slots, move = ctx._runtime.transfers.staging, fake.drivers[-1].transfer

            def note_piece(memory, box, host, up, queue):
                pieces.append(host[0])
                move(memory, box, host, up, queue)

            monkeypatch.setattr(fake.drivers[-1], "transfer", note_piece)
            async with other_tasks() as tasks:
                with fake.hold("transfer") as hold:
                    for value in (BULK, LATER, URGENT):
                        tasks.start_soon(write, value, int(value == URGENT and is_urgent_at_once))
                        await until(hold.entered.is_set)
                        await settled()
                    if not is_urgent_at_once:
                        urgent.fill(tensors[URGENT][:1], URGENT)
                    await until(lambda: slots.is_wanted_above(0))
            assert pieces == [BULK, *[URGENT] * 3, BULK, BULK, *[LATER] * 3]
            for value, tensor in tensors.items():
                assert (await tensor.read() == value).all()
