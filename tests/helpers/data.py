"""Arrays and indices to test with, and the short way to and from a tensor of integers."""

import math

import numpy as np

MIB = 1 << 20
LARGE = 3 << 19  # This many elements make a transfer need threads, and two staging blocks.


def noise(shape, dtype=np.float32, seed=0):
    """Return values that every numeric dtype holds exactly, in no pattern that hides a shift."""
    values = np.random.default_rng(seed).integers(0, 128, shape, np.uint8)
    return np.asarray(values % 2 if np.dtype(dtype).kind == "b" else values).astype(dtype)


def ramp(shape, dtype=np.int32):
    return np.arange(math.prod(np.atleast_1d(shape))).astype(dtype).reshape(shape)


def random_key(rng, shape):
    """Return an index of integers and slices that selects at least one element."""
    key = []
    for length in shape:
        start, stop = sorted(rng.choice(length + 1, 2, replace=False).tolist())
        key.append([start, slice(start, stop), slice(start, stop), slice(None)][rng.integers(4)])
    return (*key, ...)


def ints(scope, *numbers, name=None):
    return scope.upload(np.array(numbers, np.int32), name=name)


async def values(tensor):
    return (await tensor.read()).tolist()
