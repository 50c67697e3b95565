"""Small classes with the protocols of other libraries' arrays, which are too large to install."""

import numpy as np


class Torchlike:
    """It shows its memory through DLPack, and has a dtype and a size of its own kind."""

    dtype = "torch.int32"

    def __init__(self, array, *, problem=None, device=1):
        self.array, self.shape, self.problem, self.device = array, array.shape, problem, device

    def size(self):
        return self.shape

    def __getitem__(self, key):
        return Torchlike(self.array[key])

    def __len__(self):
        return len(self.array)

    def __dlpack_device__(self):
        if self.device is None:
            raise ValueError("unknown device type")
        return self.device, 0

    def __array__(self, dtype=None):
        if self.problem is not None:
            raise self.problem
        return self.array[...]


class Copying(Torchlike):
    """It has DLPack too, but gives NumPy a copy, as TensorFlow does."""

    def __array__(self, dtype=None):
        return self.array.copy()


class Table:
    """As with a DataFrame, it has no dtype, and an index picks a column."""

    def __init__(self, array):
        self.array, self.shape, self.loc = array, array.shape, Frames(array)

    def __getitem__(self, key):
        return self.array[:, key]

    def __len__(self):
        return len(self.array)

    def __array__(self, dtype=None, copy=None):
        return self.array


class Frames:
    """A sequence with no other protocol, as readers of videos are."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return np.asanyarray(self.rows[index])
