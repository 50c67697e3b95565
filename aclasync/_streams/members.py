"""What is inside an item or a result."""

from __future__ import annotations

import ctypes
import enum
import gc
import inspect
import io
import os
from collections import OrderedDict, deque
from collections.abc import Iterator, KeysView, ValuesView
from functools import cached_property, partial
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from .._core.lifetime import Lifetime
from .._recordings.introspection import is_installed
from .._resources.resource import Resource, life_of

# The objects of these packages are there to be shared, as a queue, a lock or an open file is.
_SHARING = (
    "aclasync anyio asyncio builtins concurrent contextvars h5py logging multiprocessing queue "
    "socket sqlite3 tarfile tempfile thread threading tifffile trio typing weakref zarr zipfile"
)
_SHARING_PACKAGES = frozenset(_SHARING.split())
_SHARING_TYPES = (type, ModuleType, BaseException, io.IOBase, ctypes.CDLL)
_CONSTANT_TYPES = (enum.Enum, PurePath, os.DirEntry)
_PLAIN_BASES = {"abc", "builtins", "collections", "collections.abc", "numpy", "typing"}
_METHODS = (MethodType, BuiltinMethodType)
_DICT_VIEWS = [
    type(getattr(mapping, name)())
    for mapping in (dict[str, int](), OrderedDict[str, int]())
    for name in ("keys", "values", "items")
]
_WRAPPERS = frozenset([MappingProxyType, partial, *_METHODS, *_DICT_VIEWS])
_IMMUTABLE_TYPE = 1 << 8  # No class that is written in Python has this flag.


def is_container(value: object) -> bool:
    if type(value) is np.ndarray:
        return bool(value.dtype == object)
    return isinstance(value, (tuple, list, dict, set, frozenset, deque))


def is_wrapper(value: object) -> bool:
    """Whether it is a built-in object that only leads to others, as a method does to its object."""
    return type(value) in _WRAPPERS


def is_handle(value: object) -> bool:
    """Whether it is code, or is there to be shared. Nothing is looked for inside it."""
    package = type(value).__module__.partition(".")[0].lstrip("_")
    if package in _SHARING_PACKAGES or isinstance(value, (_SHARING_TYPES, _CONSTANT_TYPES)):
        return True
    return callable(value) and inspect.isroutine(value)


def is_compiled(kind: type) -> bool:
    """Whether its objects may have state that is in none of their attributes."""
    return any(
        base.__flags__ & _IMMUTABLE_TYPE or inspect.isbuiltin(vars(base).get("__new__"))
        for base in kind.__mro__
        if base not in (object, SimpleNamespace)
    )


def attributes(value: object) -> dict[str, object]:
    """Return an object's attributes and slots."""
    if is_handle(value):
        return {}
    state = object.__getstate__(value)  # This has its attributes, its slots, or a pair of both.
    parts = state if isinstance(state, tuple) else (state,)
    return {name: each for part in parts if isinstance(part, dict) for name, each in part.items()}


def set_attribute(value: object, name: str, member: object) -> None:
    """Store it where `attributes` has found it, without running any of the object's code."""
    if isinstance(slot := getattr(type(value), name, None), MemberDescriptorType):
        slot.__set__(value, member)
    else:
        vars(value)[name] = member


def members(value: Any) -> list[object]:
    """Return what a container, a wrapper or an object with attributes holds."""
    if isinstance(value, (tuple, list, set, frozenset, deque)):
        return list(value)
    if is_container(value):
        return list(value.values() if isinstance(value, dict) else value.flat)
    if not is_wrapper(value):
        return list(attributes(value).values())
    if type(value) is partial:
        return [value.func, value.args, value.keywords, vars(value)]
    # Only the collector tells which mapping is behind a view.
    return [value.__self__] if type(value) in _METHODS else gc.get_referents(value)


def added_attributes(value: object) -> dict[str, object]:
    """Return what the program's own subclass of a container or of a NumPy array has added.

    A library's subclass keeps units and caches there, which are left to its own way of copying.
    """
    kind = type(value)
    if not (is_container(value) or isinstance(value, np.ndarray)) or is_installed(kind.__module__):
        return {}
    libraries = {base.__module__ for base in kind.__mro__ if is_installed(base.__module__)}
    return attributes(value) if libraries <= _PLAIN_BASES else {}


def own_members(value: object) -> list[object]:
    """Leave out what a ``cached_property`` keeps, since reading that is no write."""
    is_subclass = is_container(value) or isinstance(value, np.ndarray)
    state = added_attributes(value) if is_subclass else attributes(value)
    return (members(value) if is_container(value) else []) + [
        member
        for name, member in state.items()
        if not isinstance(getattr(type(value), name, None), cached_property)
    ]


def rewrapped(like: Any, new: list[Any]) -> object:
    """Return a wrapper such as ``like``, with ``new`` in the place of its `members`."""
    if type(like) is partial:
        vars(made := partial(new[0], *new[1], **new[2])).update(new[3])
        return made
    if type(like) is MethodType:
        return MethodType(like.__func__, new[0])
    if type(like) is BuiltinMethodType:
        return getattr(new[0], like.__name__)
    if type(like) is MappingProxyType:
        return MappingProxyType(new[0])
    if isinstance(like, KeysView):
        return new[0].keys()
    return new[0].values() if isinstance(like, ValuesView) else new[0].items()


def lives_in(value: object) -> Iterator[Lifetime]:
    """Yield the lifetimes of the resources in a value, and of those that they keep alive."""
    stack, seen = [value], {}
    while stack:
        if isinstance(value := stack.pop(), Resource):
            yield from (life_of(value), *life_of(value).needs)
        elif id(value) not in seen:
            seen[id(value)] = value
            stack += members(value)
