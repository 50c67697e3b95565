"""What is inside an item or a result."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from types import ModuleType

import numpy as np

from .._core.lifetime import Lifetime
from .._resources.resource import Resource, life_of

# The objects of these show no attributes. A queue or a future is there to be shared.
_OPAQUE = frozenset(
    {"aclasync", "anyio", "asyncio", "builtins", "concurrent", "multiprocessing", "queue", "trio"}
)


def is_container(value: object) -> bool:
    if type(value) is np.ndarray:
        return bool(value.dtype == object)
    return isinstance(value, (tuple, list, dict, set, deque))


def attributes(value: object) -> dict[str, object]:
    """Return an object's attributes and slots. Whatever can be called counts as code."""
    library = type(value).__module__.partition(".")[0]
    if callable(value) or isinstance(value, ModuleType) or library in _OPAQUE:
        return {}
    state = object.__getstate__(value)  # This has its attributes, its slots, or a pair of both.
    parts = state if isinstance(state, tuple) else (state,)
    return {name: each for part in parts if isinstance(part, dict) for name, each in part.items()}


def members(value: object) -> list[object]:
    """Return what a container, or an object with attributes, holds."""
    if isinstance(value, (tuple, list, set, frozenset, deque)):
        return list(value)
    if isinstance(value, np.ndarray) and is_container(value):
        return list(value.flat)
    return list((value if isinstance(value, dict) else attributes(value)).values())


def lives_in(value: object) -> Iterator[Lifetime]:
    """Yield the lifetimes of the resources in a value, and of those that they keep alive."""
    stack, seen = [value], {}
    while stack:
        if isinstance(value := stack.pop(), Resource):
            yield from (life_of(value), *life_of(value).needs)
        elif id(value) not in seen:
            seen[id(value)] = value
            stack += members(value)
