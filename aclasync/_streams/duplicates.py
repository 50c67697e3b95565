"""How one array, container or object of an item is copied, whatever its kind."""

from __future__ import annotations

import copy
import ctypes
import io
import mmap
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._core.errors import InvalidArgumentError
from .._core.types import NDArray
from .._resources.host_arrays import is_host_array, type_name
from .members import is_compiled

WAY_OUT = "If the input leaves alone what it has yielded, pass copy=False"
_COPYING = ("clone", "copy", "__copy__")
# Their arrays are written in Python, and yet their copies share nothing that can change.
_COPYING_PACKAGES = frozenset(["PIL", "dask", "pandas", "xarray"])


def copies_itself(value: object) -> bool:
    """Whether it is a host array whose method for that can be trusted to copy the data too."""
    if isinstance(value, (np.ndarray, np.void)):
        return True
    kind = type(value)
    if not (any(hasattr(kind, name) for name in _COPYING) and is_host_array(value)):
        return False
    packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
    return is_compiled(kind) or not _COPYING_PACKAGES.isdisjoint(packages)


def duplicate(value: Any) -> Any:
    """Return a copy of an array with memory of its own, and of the same type if that can be."""
    for name in _COPYING:
        if hasattr(type(value), name):
            made = getattr(value, name)()
            if hasattr(value, "tile"):  # The copy of a Pillow image would forget its file.
                made.format, made.filename = value.format, value.filename
            return made
    if isinstance(value, io.BytesIO):
        return copy.copy(value)
    if isinstance(value, (ctypes.Array, ctypes.Structure, ctypes.Union)):
        return type(value).from_buffer_copy(value)
    if isinstance(value, mmap.mmap):
        (made := mmap.mmap(-1, len(value)))[:] = value
        return made
    array = (original := np.asarray(value)).copy()
    array.flags.writeable = original.flags.writeable
    return array.data if isinstance(value, memoryview) else array


def plain_view(made: object) -> NDArray | None:
    """Return its memory, unless that cannot be written or is not NumPy's to see."""
    try:
        array = np.asarray(made)
    except (TypeError, RuntimeError):
        return None
    return array if array.flags.writeable and not array.dtype.hasobject else None


def twin_of(value: Any) -> object:
    """Return an object of the same class, which has yet to get the attributes."""
    kind: Any = type(value)
    if hasattr(kind, "__copy__"):
        return value.__copy__()
    if hasattr(kind, "__del__"):
        raise cannot_copy(value, "its __del__ would also run for the copy")
    return (SimpleNamespace if isinstance(value, SimpleNamespace) else object).__new__(kind)


def cannot_copy(value: object, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the input can still change this item's {type_name(value)}, which cannot be copied: "
        f"{reason}. Yield only the data that the item needs. {WAY_OUT}"
    )


def refill(container: Any, new: list[object]) -> None:
    if isinstance(container, dict):
        for key, member in zip(list(container), new, strict=True):
            container[key] = member
    elif isinstance(container, np.ndarray):
        container[...] = np.fromiter(new, object, len(new)).reshape(container.shape)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(new)
