"""The types that public calls take and give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Protocol, SupportsIndex, TypeAlias

import numpy as np
import numpy.typing as npt

# A tensor's dtype is known only when the program runs, so these leave it open, as NumPy's do.
HostArray: TypeAlias = npt.NDArray[Any]
HostDType: TypeAlias = np.dtype[Any]

ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | npt.NDArray[np.integer[Any]]
Mode: TypeAlias = Literal["r", "w", "rw"]


class Store(Protocol):
    """An array that is kept elsewhere and written by assignment, such as an HDF5 dataset."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def dtype(self) -> npt.DTypeLike: ...

    def __setitem__(self, key: Any, values: Any, /) -> None: ...
