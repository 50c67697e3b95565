"""How one array, container or object of an item is copied, whatever its kind."""

from __future__ import annotations

import copy
import ctypes
import io
import mmap
from collections import UserList
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._core.errors import InvalidArgumentError
from .._core.types import NDArray
from .._recordings.introspection import is_installed
from .._resources.host_arrays import is_host_array, type_name

WAY_OUT = "If the input leaves alone what it has yielded, pass copy=False"
_OF_ARRAYS = ("__array__", "__array_interface__", "__getitem__")
_COPYING = ("clone", "copy", "__copy__")


def copies_itself(value: object) -> bool:
    """Whether it is a library's array with a method for that.

    The copy of a list's wrapper, a model or a program's own class may well share the data.
    """
    if isinstance(value, (np.ndarray, np.void)):
        return True
    if isinstance(value, UserList) or not is_host_array(value):
        return False
    return any(
        is_installed(base.__module__)
        and any(hasattr(base, name) for name in _COPYING)
        and any(hasattr(base, name) for name in _OF_ARRAYS)
        for base in type(value).__mro__
    )


def is_pillow_image(value: object) -> bool:
    return any(base.__module__ == "PIL.Image" for base in type(value).__mro__)


def shallow_copy(value: Any) -> object:
    """The class of a tuple or a frozenset may take any arguments, so it is not called."""
    base: Any = next((kind for kind in (tuple, frozenset) if isinstance(value, kind)), None)
    return copy.copy(value) if base is None else base.__new__(type(value), value)


def duplicate(value: Any) -> Any:
    """Return a copy of an array with memory of its own, and of the same type if that can be."""
    for name in _COPYING:
        if hasattr(type(value), name):
            made = getattr(value, name)()
            if is_pillow_image(value) and hasattr(value, "filename"):  # Its copy forgets these.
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
