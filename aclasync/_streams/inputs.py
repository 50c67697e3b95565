"""What a stream takes as its input, and how it begins to read that."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterable, Iterable, Iterator, MappingView
from typing import TypeVar

import numpy as np

from .. import _backend
from .._resources.array import Array
from .._resources.host_arrays import is_of_h5py

T = TypeVar("T")

_INERT = (list, tuple, range, np.ndarray, np.memmap, itertools.repeat)


def is_iterable(items: object) -> bool:
    """Python also iterates over what has only ``__getitem__``, as zarr's arrays do.

    Device memory has that too, but only for its views.
    """
    if isinstance(items, Iterable):
        return True
    if isinstance(items, (AsyncIterable, np.generic, Array)) or _backend.is_memory(items):
        return False
    return hasattr(type(items), "__getitem__")


def is_inert(items: object) -> bool:
    """Whether iterating over it runs none of the user's code, so that nothing is refilled."""
    return type(items) in _INERT


def iterate(items: Iterable[T]) -> Iterator[T]:
    """The views of an h5py group are listed first, since they keep h5py's lock between items."""
    return iter(list(items) if isinstance(items, MappingView) and is_of_h5py(items) else items)
