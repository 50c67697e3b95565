"""Temporary copies of views that are off the device's alignment, for kernels and libraries."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from .._backend.calls import CopyCall
from .._backend.protocol import Memory
from .._core.command import UPDATE, Use
from .._core.layout import Box
from .._memory.storage import Storage

Span: TypeAlias = tuple[Storage, int, int]

_run = functools.lru_cache(1024)(Box)


def written_twice(modes: Mapping[Span, int], uses: Sequence[Use]) -> Storage | None:
    """Return a storage in which writing a copy back could undo the writes through another view."""
    for (storage, lo, hi), mode in modes.items():
        for other, a, b, how in uses:
            if (
                other is storage
                and mode == how == UPDATE
                and a < hi
                and lo < b
                and (a, b) != (lo, hi)
            ):
                return storage
    return None


def there_and_back(
    modes: Mapping[Span, int], copies: Mapping[Span, Memory]
) -> tuple[list[CopyCall], list[CopyCall]]:
    """Return the calls that fill the copies, and those that bring the written ones back."""
    there, back = [], []
    for (storage, lo, hi), buffer in copies.items():
        view, copy = _run(lo, hi - lo), _run(0, hi - lo)
        there.append(CopyCall(buffer, copy, storage.memory, view))
        if modes[storage, lo, hi] == UPDATE:
            back.append(CopyCall(storage.memory, view, buffer, copy))
    return there, back
