"""Moving data between the host and the device."""

from __future__ import annotations

import numpy as np
import pyopencl as cl

from .. import pipelines
from ..harness import MIB
from .case import KIB, LARGE, PYOPENCL, TINY, Bench, Case, Entry, repeat, repeat_async


async def write(bench: Bench) -> Case:
    queue = bench.rig.plain.queue
    data, target = await bench.data()
    ours = repeat_async(lambda: target.tensor.write(data))
    peer = repeat(lambda: cl.enqueue_copy(queue, target.buffer, data))
    return Case(ours, {PYOPENCL: peer}, lambda _: data, target)


async def read_into(bench: Bench) -> Case:
    queue = bench.rig.plain.queue
    data, source = await bench.data()
    out, their_out = np.zeros_like(data), np.zeros_like(data)

    def theirs() -> np.ndarray:
        cl.enqueue_copy(queue, their_out, source.buffer)
        return their_out

    ours = repeat_async(lambda: source.tensor.read(out))
    return Case(ours, {PYOPENCL: repeat(theirs)}, lambda _: data)


async def read_new(bench: Bench) -> Case:
    data, source = await bench.data()
    peer = repeat(lambda: bench.rig.plain.fetch(source.buffer, np.int32))
    return Case(repeat_async(source.tensor.read), {PYOPENCL: peer}, lambda _: data)


async def map_tensor(bench: Bench) -> Case:
    queue, flags = bench.rig.plain.queue, cl.map_flags.READ | cl.map_flags.WRITE
    data, target = await bench.data()

    async def ours() -> None:
        async with target.tensor.map("rw") as array:
            array[0] += 1

    def theirs() -> None:
        array, _ = cl.enqueue_map_buffer(queue, target.buffer, flags, 0, data.shape, data.dtype)
        array[0] += 1
        array.base.release(queue)

    def expect(count: int) -> np.ndarray:
        return np.pad([count], (0, data.size - 1))

    return Case(repeat_async(ours), {PYOPENCL: repeat(theirs)}, expect, target)


async def region(bench: Bench) -> Case:
    """Write the left half of a table, and read it back."""
    queue, data = bench.rig.plain.queue, bench.values((16, bench.items() // 16))
    table, out = await bench.pair(np.tile(0 * data, 2)), np.zeros_like(data)
    width = data.strides[0]
    layout = {
        "buffer_origin": (0, 0),
        "host_origin": (0, 0),
        "region": (width, len(data)),
        "buffer_pitches": (2 * width,),
        "host_pitches": (width,),
    }

    async def ours() -> np.ndarray:
        half = table.tensor.region[:, : data.shape[1]]
        await half.write(data)
        return await half.read(out)

    def theirs() -> np.ndarray:
        cl.enqueue_copy(queue, table.buffer, data, **layout)
        cl.enqueue_copy(queue, out, table.buffer, **layout)
        return out

    return Case(repeat_async(ours), {PYOPENCL: repeat(theirs)}, lambda _: data)


async def image(bench: Bench) -> Case:
    """Make an image, write it, read it back and close it."""
    plain, side = bench.rig.plain, round(bench.items() ** 0.5)
    data = bench.values((side, side))
    out, layout = np.zeros_like(data), {"origin": (0, 0), "region": data.shape}
    form = cl.ImageFormat(cl.channel_order.R, cl.channel_type.SIGNED_INT32)

    async def ours() -> np.ndarray:
        made = await bench.scope.image(data.shape, data.dtype)
        await made.write(data)
        await made.read(out)
        await made.aclose()
        return out

    def theirs() -> np.ndarray:
        made = cl.create_image(plain.context, cl.mem_flags.READ_WRITE, form, data.shape)
        cl.enqueue_copy(plain.queue, made, data, **layout)
        cl.enqueue_copy(plain.queue, out, made, **layout)
        made.release()
        return out

    return Case(repeat_async(ours), {PYOPENCL: repeat(theirs)}, lambda _: data)


async def stream(bench: Bench) -> Case:
    inputs = pipelines.frames(4 * bench.items())
    ours, peer = [
        await pipelines.checked(form(bench.rig, inputs), inputs)
        for form in (pipelines.streamed, pipelines.serial)
    ]
    # A shorter run would mostly time the filling and draining of the pipeline.
    return Case(ours, {PYOPENCL: peer}, least_count=32)


ENTRIES = [
    Entry("write, 4 to 256 KiB", write, (4 * KIB, 256 * KIB), 0.5, 0.7),
    Entry("read, 4 to 256 KiB", read_into, (4 * KIB, 256 * KIB), 0.5, 0.7),
    Entry("read new, 4 bytes to 4 KiB", read_new, TINY, 0.5, 0.7),
    Entry("read new, 4 to 256 KiB", read_new, (4 * KIB, 256 * KIB), 0.5, 0.7),
    Entry("read new, 1 to 4 MiB", read_new, (MIB, 4 * MIB), 0.8, 0.7),
    Entry("read new, 8 to 16 MiB", read_new, (8 * MIB, 16 * MIB), 1.5, 0.7),
    Entry("large map", map_tensor, LARGE),
    Entry("large region: write, read", region, LARGE),
    Entry("image: make, write, read, close", image),
    Entry("large image: make, write, read, close", image, LARGE),
    Entry("stream, about 64 KiB", stream, (56 * KIB, 72 * KIB), 0.35),
    Entry("stream, about 1 MiB", stream, (896 * KIB, 1152 * KIB), 1.2, 0.8),
    Entry("stream, 4 to 8 MiB", stream, (4 * MIB, 8 * MIB), 3, 0.8),
    Entry("stream, 16 to 32 MiB", stream, LARGE, 4.5, 0.8),
]
