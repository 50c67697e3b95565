"""Host tasks that hold up, change or fail the commands around them."""

import contextlib
import threading

from .errors import Boom

HOST_TASK_THREADS = 40  # The manual gives this cap on the host tasks that run at a time.


class Gate:
    """A host task that runs until the test opens it. It holds whatever depends on it.

    Use it as a context manager, so that a failed assertion opens it too.
    """

    def __init__(self, then=None):
        self.entered = threading.Event()
        self._opened = threading.Event()
        self._then = then

    def __call__(self, *arrays):
        self.entered.set()
        self._opened.wait()
        if self._then is not None:
            self._then(*arrays)

    def open(self):
        self._opened.set()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.open()


@contextlib.contextmanager
def held(queue, *tensors, then=None):
    """Hold up every later command on ``tensors``, until the gate opens or the block ends."""
    with Gate(then) as gate:
        gate.event = queue.run_host(gate, writes=tensors)
        yield gate


def explode(*arrays):
    raise Boom("it went wrong")


def nothing(*arrays):
    """A host task that only takes its place in the order."""


def affine(k, c):
    """Return the host task that does what the kernel of this name does."""

    def affine(array):
        array[...] = k * array + c

    return affine
