"""Tells whether two Python values are the same to the last bit, which ``==`` does not."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import numpy as np

_EXACT = (str, bytes, int, range, PurePath, np.dtype, type(None))


def fingerprint(value: Any, other: Callable[[object], object] = id) -> object:
    """Return what is equal only for the same data. 1 and 1.0 differ, and a NaN equals itself.

    ``other`` stands in for it with objects that are neither data nor containers.
    """
    kind = type(value)  # With isinstance(), a stand-in would pass for what it stands for.
    if issubclass(kind, (np.ndarray, np.generic)):
        return kind, value.dtype, value.shape, value.tobytes()
    if issubclass(kind, _EXACT):
        return kind, value
    if issubclass(kind, numbers.Number):
        return kind, repr(value)
    if issubclass(kind, (tuple, list)):
        return kind.__name__, [fingerprint(member, other) for member in value]
    if issubclass(kind, dict):
        return kind.__name__, fingerprint(list(value.items()), other)
    return other(value)


def is_constant(value: Any) -> bool:
    """Whether it is data that cannot change, so that an equal object serves as well."""
    kind = type(value)
    if issubclass(kind, tuple):
        return all(map(is_constant, value))
    return issubclass(kind, (*_EXACT, numbers.Number, np.bool_))
