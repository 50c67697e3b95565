"""Whether anything else can reach the host memory under an array."""

from __future__ import annotations

import sys

import numpy as np

from .pinned import Lease


def _references(box: list[object]) -> int:
    return sys.getrefcount(box[-1])


_ONLY_THE_BOX = _references([object()])


def other_references(box: list[object]) -> int:
    """Return how many references the last member of ``box`` has, apart from the box's own."""
    return _references(box) - _ONLY_THE_BOX


def under(value: object) -> object:
    """Return the object of which ``value`` is a view, or ``None``.

    Only these kinds are followed, since the ``base`` of a Cython array leads back to itself.
    """
    if isinstance(value, (np.ndarray, np.void)):
        return value.base
    return value.obj if isinstance(value, memoryview) else None


def owner_of(value: object) -> object:
    """Return the object that owns the memory of ``value``, which may be itself."""
    while (base := under(value)) is not None:
        value = base
    return value


def has_shared_base(value: object) -> bool:
    """Whether its memory can be reached other than through ``value`` itself.

    That is always so for another library's memory, whose owner may keep a plain pointer.
    """
    box = [value]
    while under(box[-1]) is not None:
        box = [under(box[-1])]
        if other_references(box) > 1:
            return True
    return not isinstance(box[-1], (np.ndarray, np.void, bytearray, Lease))
