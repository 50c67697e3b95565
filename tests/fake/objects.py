"""The fake's handles."""

import numpy as np

from aclasync._backend.protocol import Memory, address_of

from .device import GARBAGE


class Thing:
    """A sampler, a program, a kernel or a pin."""

    def __init__(self, kind, **fields):
        self.kind = kind
        vars(self).update(fields)


class FakeQueue:
    kind = "queue"

    def __init__(self, device, out_of_order, profiling):
        self.device = device
        self.out_of_order = out_of_order
        self.profiling = profiling
        self.last = None
        self.barrier = None
        self.pending = 0


class FakeMemory(Memory):
    """A buffer, or with ``spec`` an image. ``root`` is the buffer under an image, or itself."""

    def __init__(self, nbytes, spec=None, backing=None):
        super().__init__()
        self.kind = "buffer" if spec is None else "image"
        self.spec = spec
        self.root = self if backing is None else backing.memory
        self.cost = nbytes if backing is None else 0
        if backing is None:
            self.bytes = np.full(nbytes, GARBAGE, np.uint8)
        else:
            self.bytes = backing.memory.bytes[backing.offset :][: backing.nbytes]
        if spec is not None:
            self.format = (spec.dtype, spec.channels, spec.normalized)
            self.pixel = spec.channels * spec.dtype.itemsize
            self.row = spec.shape[-1] * self.pixel

    def box(self, box):
        """Return the bytes of a box. NumPy refuses one that is out of bounds."""
        shape = (*[count for count, _ in box.repeats], box.width)
        strides = (*[stride for _, stride in box.repeats], 1)
        return np.ndarray(shape, np.uint8, self.bytes, box.offset, strides)

    def pixels(self):
        spec = self.spec
        rows = self.bytes.reshape(-1, spec.row_pitch or self.row)[:, : self.row]
        return rows.view(spec.dtype).reshape(*spec.shape, spec.channels)


class FakeEvent:
    """The package's handle of a command, which it must release once."""

    def __init__(self, driver, op):
        self.driver = driver
        self.op = op

    def is_done(self):
        return self.driver.is_done(self)

    def times(self):
        return self.driver.times(self)


class Lent:
    """Stands in for the ``pyopencl.array.Array`` of a borrow."""

    def __init__(self, driver, window, dtype, queue):
        self.events = []
        self.queue = queue
        self._driver = driver
        self._window = window
        self._dtype = dtype

    def fill(self, value):
        self.events.append(self.fill_on(self.queue, value))

    def fill_on(self, queue, value):
        pattern = np.array(value, self._dtype).tobytes()
        return self._driver.fill_for_user(self._window, pattern, queue)


def lies_within(inner, outer):
    start = address_of(inner) - address_of(outer)
    return 0 <= start <= outer.nbytes - inner.nbytes
