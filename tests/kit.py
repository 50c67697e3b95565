"""Fixtures and checks for tests of data, where the event loop does not matter."""

import contextlib
import dataclasses
import math

import numpy as np
import pytest

from aclasync import Context
from aclasync._backend.opencl import discovery

from .conftest import DEVICE_FLAVOURS, _checked, _options
from .support import DEVICE

MIB = 1 << 20
DEVICES = tuple(DEVICE_FLAVOURS)
TARGETS = (*DEVICES, "cpu")

needs_images = pytest.mark.skipif(not DEVICE.image_support, reason="the device has no images")


@pytest.fixture(scope="module")
def trio_only():
    return "trio"


def one_context(*flavours):
    """Return the fixtures ``anyio_backend``, ``root`` and ``scope`` for a module.

    Its tests share a context of each flavour, since opening one is slow on a GPU, and each gets
    a scope of its own.
    """

    @pytest.fixture(scope="module", params=flavours or ["device"])
    async def root(request, anyio_backend):
        with pytest.MonkeyPatch.context() as patch:
            async for context in _checked(Context(**_options(request.param, patch))):
                patch.undo()
                yield context

    @pytest.fixture
    async def scope(root):
        async with root.open_scope() as child:
            yield child

    return trio_only, root, scope


def built(source):
    """Return a fixture for ``source``, built once in the module's context."""

    @pytest.fixture(scope="module")
    async def program(root):
        return await root.build(source)

    return program


def noise(shape, dtype=np.float32, seed=0):
    """Return values that every numeric dtype holds exactly, in no pattern that hides a shift."""
    values = np.random.default_rng(seed).integers(0, 128, shape, np.uint8)
    return np.asarray(values % 2 if np.dtype(dtype).kind == "b" else values).astype(dtype)


def ramp(shape, dtype=np.int32):
    return np.arange(math.prod(np.atleast_1d(shape))).astype(dtype).reshape(shape)


def assert_same(actual, expected, note=""):
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), note
    if not np.array_equal(actual, expected):
        np.testing.assert_array_equal(actual, expected, err_msg=str(note))


async def assert_holds(array, expected, note=""):
    assert_same(await array.read(), expected, note)


def random_key(rng, shape):
    """Return an index of integers and slices that selects at least one element."""
    key = []
    for length in shape:
        start, stop = sorted(rng.choice(length + 1, 2, replace=False).tolist())
        key.append([start, slice(start, stop), slice(start, stop), slice(None)][rng.integers(4)])
    return (*key, ...)


def limit_devices(monkeypatch, **limits):
    """Have the contexts that open from now on see devices with other limits."""
    describe = discovery.describe
    monkeypatch.setattr(
        discovery, "describe", lambda device: dataclasses.replace(describe(device), **limits)
    )


@contextlib.contextmanager
def refused(context, error, match=None):
    """Expect ``error``, and that the call leaves no resource, memory or command behind."""

    def holdings():
        now = context.statistics()
        return now.live_resources, now.bytes_in_use, now.bytes_reserved, now.open_scopes

    before, pending = holdings(), context.statistics().pending_commands
    with pytest.raises(error, match=match) as caught:
        yield caught
    assert holdings() == before
    assert context.statistics().pending_commands <= pending


async def answer_of(scope, source, **settings):
    """Build a source whose kernel ``answer`` stores one int, and return that."""
    program = await scope.build(source, **settings)
    out = await scope.empty((), np.int32)
    scope.launch(program.answer, out, global_size=1)
    return int(await out.read())


# The result of a run of these launches depends on their order.
STEP = """
__kernel void step_on(__global uint *to, __global const uint *from, uint k)
{ size_t i = get_global_id(0); to[i] = 3 * to[i] + from[i] + k; }
"""


async def check_call_order(scope, queues, steps=150):
    """Spread launches, copies and fills over ``queues``; compare with NumPy, in call order."""
    kernel = (await scope.build(STEP)).step_on
    rng = np.random.default_rng(0)
    models = [noise((3, row), np.uint32) for row in (128, 33)]  # aligned rows, and misaligned
    tensors = [await scope.upload(model) for model in models]
    for step in range(steps):
        queue, which = queues[rng.integers(len(queues))], rng.integers(2)
        tensor, model, (to, at) = tensors[which], models[which], rng.integers(3, size=2)
        if step % 10 == 3:
            queue.copyto(tensor[to, 1:], tensor[at, :-1])
            model[to, 1:] = model[at, :-1].copy()
        elif step % 10 == 7:
            queue.fill(tensor[to, 5:9], step)
            model[to, 5:9] = step
        else:
            queue.launch(kernel, tensor[to], tensor[at], step, global_size=model.shape[1])
            model[to] = 3 * model[to] + model[at] + step
    for tensor, model in zip(tensors, models, strict=True):
        await assert_holds(tensor, model)
