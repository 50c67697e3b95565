"""Making resources, handing them on and closing them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import numpy as np
import pyopencl as cl

from aclasync import Context, Resource, Tensor

from ..harness import KERNELS, check
from .case import LARGE, PYOPENCL, Bench, Case, Entry, repeat, repeat_async


def _then_close(make: Callable[[], Awaitable[Resource]], theirs: Callable[[], object]) -> Case:
    """The peer's object is released as its last reference goes."""

    async def ours() -> bool:
        resource = await make()
        await resource.aclose()
        return resource.closed

    return Case(
        repeat_async(ours), {PYOPENCL: repeat(lambda: theirs() is not None)}, lambda _: True
    )


async def _tensor_then_close(
    make: Callable[[], Awaitable[Tensor]], theirs: Callable[[], cl.Buffer], contents: object
) -> Case:
    tensor = await make()
    check((await tensor.read() == contents).all(), "a new tensor")
    await tensor.aclose()
    return _then_close(make, theirs)


def _filled_buffer(bench: Bench, value: int) -> Callable[[], cl.Buffer]:
    plain, nbytes, pattern = bench.rig.plain, 4 * bench.size, np.int32(value)

    def make() -> cl.Buffer:
        buffer = cl.Buffer(plain.context, cl.mem_flags.READ_WRITE, nbytes)
        cl.enqueue_fill_buffer(plain.queue, buffer, pattern, 0, nbytes)
        return buffer

    return make


async def zeros(bench: Bench) -> Case:
    size = bench.items()
    return await _tensor_then_close(
        lambda: bench.scope.zeros(size, np.int32), _filled_buffer(bench, 0), 0
    )


async def empty(bench: Bench, *, allocate: bool = True) -> Case:
    """The tensor is used once, since a driver may give it no memory until then."""
    scope, size = bench.scope, bench.items()

    async def make() -> Tensor:
        tensor = await scope.empty(size, np.int32, allocate=allocate)
        if not allocate:
            await tensor.allocate()
        scope.fill(tensor, 5)
        return tensor

    return await _tensor_then_close(make, _filled_buffer(bench, 5), 5)


async def upload(bench: Bench) -> Case:
    data = bench.values(bench.items())
    return await _tensor_then_close(
        lambda: bench.scope.upload(data), lambda: bench.rig.plain.buffer(data), data
    )


async def import_memory(bench: Bench) -> Case:
    scope, data = bench.scope, bench.values(bench.items())
    buffer = cl.Buffer(scope.cl_context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data)

    async def make() -> Tensor:
        tensor = await scope.empty(data.shape, data.dtype, allocate=False)
        await tensor.import_memory(buffer)
        return tensor

    return Case((await _tensor_then_close(make, object, data)).ours, {}, lambda _: True)


async def empty_pinned(bench: Bench) -> Case:
    data = bench.values(bench.items())

    async def ours() -> np.ndarray:
        array = await bench.scope.empty_pinned(data.shape, data.dtype)
        array[...] = data
        return array

    peer = repeat(lambda: bench.rig.plain.pinned(data))
    return Case(repeat_async(ours), {PYOPENCL: peer}, lambda _: data)


async def pin(bench: Bench) -> Case:
    data = bench.values(bench.items())
    return Case(_then_close(lambda: bench.scope.pin(data), object).ours, {}, lambda _: True)


async def close_soon(bench: Bench) -> Case:
    scope, size = bench.scope, bench.items()
    theirs = _filled_buffer(bench, 5)

    async def ours() -> bool:
        scope.fill(tensor := await scope.empty(size, np.int32), 5)
        tensor.close_soon()
        return "open" not in repr(tensor)

    peer = repeat(lambda: theirs() is not None)
    return Case(repeat_async(ours), {PYOPENCL: peer}, lambda _: True)


async def sampler(bench: Bench) -> Case:
    settings = (True, cl.addressing_mode.CLAMP, cl.filter_mode.NEAREST)
    return _then_close(bench.scope.sampler, lambda: cl.Sampler(bench.rig.plain.context, *settings))


async def queue(bench: Bench) -> Case:
    return _then_close(bench.scope.queue, lambda: cl.CommandQueue(bench.rig.plain.context))


async def build_again(bench: Bench) -> Case:
    return _then_close(lambda: bench.scope.build(KERNELS), bench.rig.plain.build)


async def context(bench: Bench) -> Case:
    device = bench.scope.cl_device
    return _then_close(
        lambda: Context(device=device).open(), lambda: cl.CommandQueue(cl.Context([device]))
    )


async def open_scope(bench: Bench) -> Case:
    async def ours() -> bool:
        async with bench.scope.open_scope() as child:
            pass
        return child.closed

    return Case(repeat_async(ours), {}, lambda _: True)


async def scope_with_launch(bench: Bench) -> Case:
    """Open a scope, make a tensor, launch a kernel that writes it, and leave."""
    scope, kernel = bench.scope, bench.rig.program.affine
    data = bench.values(bench.items()).astype(np.float32)
    x = await scope.upload(data)

    async def ours(*, checks: bool = False) -> bool:
        async with scope.open_scope() as child:
            y = await child.empty(data.size, np.float32)
            event = child.launch(kernel, x, y, 2.0, global_size=data.size)
            if checks:
                check((await y.read() == 2 * data + 1).all(), "a launch in a scope")
        return event.done and y.closed

    await ours(checks=True)
    return Case(repeat_async(ours), {}, lambda _: True)


async def adopt(bench: Bench) -> Case:
    scope, size = bench.scope, bench.items()

    async def ours() -> bool:
        async with scope.open_scope() as child:
            tensor = scope.adopt(await child.empty(size, np.int32))
        survived = not tensor.closed
        await tensor.aclose()
        return survived

    return Case(repeat_async(ours), {}, lambda _: True)


async def retain(bench: Bench) -> Case:
    tensor = await bench.scope.empty(bench.items(), np.int32)

    def ours() -> int:
        tensor.retain().release()
        return tensor.refcount

    return Case(repeat(ours), {}, lambda _: 0)


ENTRIES = [
    Entry("zeros, close", zeros, on_gpu=0.7),
    Entry("large zeros, close", zeros, LARGE),
    Entry("upload, close", upload),
    Entry("large upload, close", upload, LARGE),
    Entry("allocate, fill, close", lambda bench: empty(bench, allocate=False)),
    Entry("import_memory, close", import_memory),
    Entry("empty_pinned", empty_pinned),
    Entry("large empty_pinned", empty_pinned, LARGE),
    Entry("empty, fill, close_soon", close_soon),
    Entry("pin, close", pin),
    Entry("large pin, close", pin, LARGE),
    Entry("sampler, close", sampler),
    Entry("queue, close", queue),
    Entry("cached build, close", build_again),
    Entry("open_scope", open_scope),
    Entry("open_scope, empty, adopt, close", adopt),
    Entry("retain, release", retain),
    Entry("open a context, close", context),
]
