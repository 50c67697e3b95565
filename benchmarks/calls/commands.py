"""Commands for the device and for the host, and waiting for them."""

from __future__ import annotations

from functools import partial

import anyio
import numpy as np
import pyopencl as cl
import sniffio
import trio

import aclasync

from .case import LARGE, PYOPENCL, TO_THREAD, Bench, Case, Entry, Work, repeat, repeat_async

_TENSORS = 7
_ROWS = 64


async def launch(bench: Bench, *, form: str = "by position") -> Case:
    """Each launch has another scalar and other tensors, and all of them add up in the target."""
    scope, queue, size = bench.scope, bench.rig.plain.queue, bench.items()
    kernel, theirs = bench.rig.program.add, bench.rig.plain.kernel("add", np.int32)
    data = bench.values(size)
    pairs = [await bench.pair(data * (i + 1)) for i in range(_TENSORS)]
    tensors, buffers = [p.tensor for p in pairs], [p.buffer for p in pairs]
    total = await bench.pair(data)
    with_total = kernel.bind(total=total.tensor)

    async def by_position(count: int) -> None:
        for i in range(count):
            x, y = tensors[i % _TENSORS], tensors[(i + 1) % _TENSORS]
            scope.launch(kernel, x, y, total.tensor, i, global_size=size)

    async def by_name(count: int) -> None:
        for i in range(count):
            x, y = tensors[i % _TENSORS], tensors[(i + 1) % _TENSORS]
            scope.launch(kernel, x=x, y=y, total=total.tensor, times=i, global_size=size)

    async def bound(count: int) -> None:
        for i in range(count):
            x, y = tensors[i % _TENSORS], tensors[(i + 1) % _TENSORS]
            scope.launch(with_total, x, y, i, global_size=size)

    async def peer(count: int) -> None:
        for i in range(count):
            x, y = buffers[i % _TENSORS], buffers[(i + 1) % _TENSORS]
            theirs(queue, (size,), None, x, y, total.buffer, i)

    def expect(count: int) -> np.ndarray:
        factor = sum(i * (i % _TENSORS + 1) + (i + 1) % _TENSORS + 1 for i in range(count))
        return (data * np.int64(factor)).astype(np.int32)

    ours = {"by position": by_position, "by name": by_name, "bound": bound}[form]
    return Case(ours, {PYOPENCL: peer}, expect, total)


async def fill(bench: Bench) -> Case:
    scope, queue = bench.scope, bench.rig.plain.queue
    data, target = await bench.data()

    async def ours(count: int) -> None:
        for i in range(count):
            scope.fill(target.tensor, i + 1)

    async def peer(count: int) -> None:
        for i in range(count):
            cl.enqueue_fill_buffer(queue, target.buffer, np.int32(i + 1), 0, data.nbytes)

    return Case(ours, {PYOPENCL: peer}, lambda count: count, target)


async def copyto(bench: Bench) -> Case:
    scope, queue = bench.scope, bench.rig.plain.queue
    data, first = await bench.data()
    sources, target = [first, await bench.pair(data + 1)], await bench.pair(data)

    async def ours(count: int) -> None:
        for i in range(count):
            scope.copyto(target.tensor, sources[i % 2].tensor)

    async def peer(count: int) -> None:
        for i in range(count):
            cl.enqueue_copy(queue, target.buffer, sources[i % 2].buffer, byte_count=data.nbytes)

    return Case(ours, {PYOPENCL: peer}, lambda count: data + (count - 1) % 2, target)


async def launch_on_rows(bench: Bench, *, aligned: bool) -> Case:
    scope, plain, queue = bench.scope, bench.rig.plain, bench.rig.plain.queue
    alignment = scope.cl_device.mem_base_addr_align // 32
    size = bench.items()
    size = bench.size = size + -size % alignment if aligned else size | 1
    # With an odd length, only the rows at multiples of the alignment are aligned. None is used.
    rows = [row for row in range(_ROWS) if aligned or row % alignment]
    data = bench.values(size)
    step, table = await bench.pair(data), await bench.pair(bench.values((_ROWS, size)))
    kernel, turn = bench.rig.program.count, len(rows)
    whole, shifted = plain.kernel("count", np.int32), plain.kernel("count_at", np.int32, np.int32)

    async def ours(count: int) -> None:
        for i in range(count):
            scope.launch(kernel, step.tensor, table.tensor[rows[i % turn]], 1, global_size=size)

    async def with_offset(count: int) -> None:
        for i in range(count):
            shifted(queue, (size,), None, step.buffer, table.buffer, rows[i % turn] * size, 1)

    async def with_parts(count: int) -> None:
        for i in range(count):
            whole(queue, (size,), None, step.buffer, parts[i % turn], 1)

    def expect(count: int) -> np.ndarray:
        return np.outer(np.bincount(np.resize(rows, count), minlength=_ROWS), data)

    peers = {f"{PYOPENCL} with an offset": with_offset}
    if aligned:
        parts = [table.buffer.get_sub_region(row * data.nbytes, data.nbytes) for row in rows]
        peers[f"{PYOPENCL} with sub-buffers"] = with_parts
    return Case(ours, peers, expect, table)


async def launch_then(bench: Bench, *, ending: str) -> Case:
    """Make a round trip: one launch, and then one of the ways to see that it has ended."""
    scope, queue = bench.scope, bench.rig.plain.queue
    kernel, theirs = bench.rig.program.count, bench.rig.plain.kernel("count", np.int32)
    data, step = await bench.data()
    total, size, out = await bench.pair(data), data.size, np.zeros_like(data)
    our_end, their_end = {
        "read": (
            lambda _: total.tensor.read(out),
            lambda _: cl.enqueue_copy(queue, out, total.buffer),
        ),
        "finish": (lambda _: scope.finish(), lambda _: queue.finish()),
        "await": (lambda event: event, cl.Event.wait),
        "wait": (aclasync.wait, cl.Event.wait),
    }[ending]
    ours = repeat_async(
        lambda: our_end(scope.launch(kernel, step.tensor, total.tensor, 1, global_size=size))
    )
    peer = repeat(lambda: their_end(theirs(queue, (size,), None, step.buffer, total.buffer, 1)))
    return Case(ours, {PYOPENCL: peer}, lambda count: count * data, total)


def _to_thread() -> dict[str, Work]:
    """Return the peer that does nothing on one of this loop's threads."""
    is_trio = sniffio.current_async_library() == "trio"
    run_sync = (trio if is_trio else anyio).to_thread.run_sync
    return {TO_THREAD: repeat_async(lambda: run_sync(bool))}


async def run_host(bench: Bench) -> Case:
    _, total = await bench.data()

    def add_one(array: np.ndarray) -> None:
        array += 1

    ours = repeat_async(lambda: bench.scope.run_host(add_one, writes=[total.tensor]))
    return Case(ours, _to_thread(), lambda count: count, total)


async def borrow(bench: Bench) -> Case:
    data, pair = await bench.data()

    async def once() -> int:
        async with pair.tensor.borrow() as array:
            return array.size

    return Case(repeat_async(once), _to_thread(), lambda _: data.size)


ENTRIES = [
    Entry("launch on aligned rows", partial(launch_on_rows, aligned=True), on_gpu=0.5, on_cpu=0.45),
    Entry("launch, then finish", partial(launch_then, ending="finish")),
    Entry("launch, then wait", partial(launch_then, ending="wait")),
    Entry("run_host", run_host, on_gpu=1 / 1.5),
    Entry("empty borrow", borrow, on_gpu=1 / 1.5),
    Entry("large launch", launch, LARGE),
    Entry("large fill", fill, LARGE),
    Entry("large copyto", copyto, LARGE),
]
