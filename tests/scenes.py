"""Small pieces from which the behaviour tests set their scenes."""

import contextlib
import sys

import anyio
import numpy as np

from aclasync._backend.opencl.api import failure
from aclasync._backend.opencl.driver import ClDriver

from .support import Gate, until

SOURCE = """
__kernel void affine(__global int *x, int k, int c)
{ size_t i = get_global_id(0); x[i] = k * x[i] + c; }

__kernel void add_to(__global int *sum, __global const int *x)
{ size_t i = get_global_id(0); sum[i] += x[i]; }
"""


class Boom(Exception):
    """An error that nothing but a test raises."""


class DriverStatus:
    """Stands between aclasync and the driver's status of commands."""

    def __init__(self, monkeypatch):
        self.code = 0
        self.stalled = False
        is_done = ClDriver.is_done

        def read(driver, event):
            if not is_done(driver, event) or self.stalled:
                return False
            if self.code:
                raise failure("the command", self.code)
            return True

        monkeypatch.setattr(ClDriver, "is_done", read)


def explode(*arrays):
    raise Boom("it went wrong")


def nothing(*arrays):
    """A host task that only takes its place in the order."""


def affine(k, c):
    """Return the host task that does what the kernel of this name does."""

    def affine(array):
        array[...] = k * array + c

    return affine


def ints(scope, *numbers, name=None):
    return scope.upload(np.array(numbers, np.int32), name=name)


async def values(tensor):
    return (await tensor.read()).tolist()


def here():
    """Return the caller's file and line, as messages give them."""
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def notes(error):
    return "\n".join(getattr(error, "__notes__", ()))


def is_closing(thing):
    return "closing" in repr(thing)


@contextlib.contextmanager
def held(queue, *tensors, then=None):
    """Hold up every later command on ``tensors``, until the gate opens or the block ends."""
    with Gate(then) as gate:
        gate.event = queue.run_host(gate, writes=tensors)
        yield gate


@contextlib.asynccontextmanager
async def other_tasks():
    """A task group that is no scope's, from which a lone error comes bare."""
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as errors:
        if len(errors.exceptions) > 1:
            raise
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


async def settled():
    """Wait until every other task sleeps."""
    await anyio.sleep(0.001)  # on asyncio, the next line takes 0.1 s unless they do already
    await anyio.wait_all_tasks_blocked()


async def once(condition, *actions):
    """Call ``actions`` one by one after ``condition`` holds, each when all tasks have settled."""
    await until(condition)
    for action in actions:
        await settled()
        action()
