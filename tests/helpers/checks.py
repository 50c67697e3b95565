"""Assertions about results, and about calls that are refused."""

import contextlib

import numpy as np
import pytest

from .data import noise
from .programs import STEP


def assert_same(actual, expected, note=""):
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), note
    if not np.array_equal(actual, expected):
        np.testing.assert_array_equal(actual, expected, err_msg=str(note))


async def assert_holds(array, expected, note=""):
    assert_same(await array.read(), expected, note)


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
