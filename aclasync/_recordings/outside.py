"""The values from outside a recorded function on which its commands depend, and their check."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Collection, Mapping
from operator import call, is_
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from .._core.types import NDArray
from .fingerprints import fingerprint, is_constant

MISSING = object()  # This is the value of an attribute or an item that is not there.

Get: TypeAlias = Callable[[], Any]


class Name(NamedTuple):
    """How the function's code spells a value, and the file and line where it does."""

    text: str
    place: str

    def plus(self, step: str) -> Name:
        return Name(self.text + step, self.place)

    def __str__(self) -> str:
        return f"`{self.text}`, which it reads at {self.place},"


class Check(Protocol):
    def change(self, *, is_own: bool) -> str | None:
        """Say what has changed, if anything has. ``is_own`` is as for `Outside.change`."""


class Outside:
    """Most checks are that a name still gives the very same object, which takes some 50 ns."""

    def __init__(self) -> None:
        self.compares_identity = False  # The function can tell whether two objects are one.
        # It could compare an argument with these. Each is listed by its id, with its name.
        self.comparable: dict[int, tuple[object, str]] = {}
        self._getters: list[Get] = []
        self._values: list[object] = []
        self._names: list[Name] = []
        self._checks: list[Check] = []

    def watch(self, name: Name, get: Get, value: object) -> None:
        """Check that ``get`` still gives ``value``, or an equal constant."""
        self._getters.append(get)
        self._values.append(value)
        self._names.append(name)

    def add(self, check: Check) -> None:
        self._checks.append(check)

    def include(self, inner: Outside) -> None:
        """Check what a recording that the function calls depends on, too."""
        self.compares_identity |= inner.compares_identity
        self.comparable |= inner.comparable
        self.add(inner)

    def change(self, *, is_own: bool = False) -> str | None:
        """Say what has changed, if anything has.

        With ``is_own``, the function itself has just been called. A name to which it has given a
        new object like the last, such as a temporary, is its own, and is checked no more.
        """
        try:
            are_same = all(map(is_, map(call, self._getters), self._values))
        except Exception:
            are_same = False
        if not are_same and (change := self._rebound(is_own)):
            return change
        for check in self._checks:
            if change := check.change(is_own=is_own):
                return change
        return None

    def _rebound(self, is_own: bool) -> str | None:
        for index in reversed(range(len(self._getters))):
            old, new = self._values[index], _try(self._getters[index])
            if _is_equal(old, new):
                self._values[index] = new
            elif is_own and _is_remade(old, new):
                del self._getters[index], self._values[index], self._names[index]
            else:
                return _describe(self._names[index], old, new)
        return None


class Computed:
    """A value that is a new object each time, such as an array's element."""

    def __init__(self, name: Name, get: Get, value: object) -> None:
        self._name, self._get, self._value = name, get, value
        self._fingerprint = fingerprint(value)

    def change(self, *, is_own: bool) -> str | None:
        if fingerprint(new := _try(self._get)) == self._fingerprint:
            return None
        return _describe(self._name, self._value, new)


class Contents:
    """The shape, the dtype and the bytes of an array, each of which can be set in place.

    It compares all the bytes, since nothing else shows every write, unless ``is_form_only``.
    """

    def __init__(
        self, name: object, get: Callable[[], NDArray], *, is_form_only: bool = False
    ) -> None:
        self._name, self._get, array = name, get, get()
        self._form = array.shape, array.dtype
        self._bytes = None if is_form_only else bytearray(array.ravel("K").view("u1").data)

    def change(self, *, is_own: bool) -> str | None:
        if not isinstance(array := _try(self._get), np.ndarray):
            return f"{self._name} is gone"
        if (form := (array.shape, array.dtype)) != self._form:
            then, now = (f"shape {shape} and dtype {dtype}" for shape, dtype in (self._form, form))
            return f"{self._name} had {then}, and now has {now}"
        # A bytearray compares itself with any buffer by memcmp, and makes no copy.
        if self._bytes is None or self._bytes.__eq__(array.ravel("K")) is True:
            return None
        return f"{self._name} has other contents"


class Members:
    """The members of a list or the like, or the keys and values of a dict.

    A dict that ``may_grow`` is a cache. The function asks it only for keys that it puts there
    itself, so further items change nothing.
    """

    def __init__(self, name: Name, container: Collection[object], *, may_grow: bool) -> None:
        self._name, self._container, self._may_grow = name, container, may_grow
        self._keys: list[object] | None = None
        self._live = container
        if isinstance(container, Mapping):
            self._keys, self._live = list(container), container.values()
        self._members = list(self._live)
        self._own: set[int] = set()  # The function makes the members at these places anew.

    def change(self, *, is_own: bool) -> str | None:
        container, members, keys = self._container, self._members, self._keys
        count = len(members)
        if len(container) != count and not (self._may_grow and len(container) > count):
            return f"{self._name} had {count} items, and now has {len(container)}"
        if keys and not all(map(is_, container, keys)) and list(container)[:count] != keys:
            return f"{self._name} has other keys, or has them in another order"
        if all(map(is_, self._live, members)):
            return None
        for index, (old, new) in enumerate(zip(members, self._live, strict=False)):
            if _is_equal(old, new):
                members[index] = new
            elif is_own and _is_remade(old, new):
                self._own.add(index)
            elif index not in self._own:
                return _describe(self._name.plus(f"[{keys[index] if keys else index!r}]"), old, new)
        return None


def _try(get: Get) -> Any:
    try:
        return get()
    except Exception:
        return MISSING


def _is_equal(old: object, new: object) -> bool:
    if old is new:
        return True
    return is_constant(old) and is_constant(new) and fingerprint(old) == fingerprint(new)


def is_ours(value: object) -> bool:
    """Whether it is one of aclasync's objects, which include the stand-ins."""
    return type(value).__module__.partition(".")[0] == "aclasync"


def _is_remade(old: object, new: object) -> bool:
    """Whether they differ only in aclasync's objects, which the comparison of calls covers."""

    def kind_or_id(value: object) -> object:
        return type(value) if is_ours(value) else id(value)

    return fingerprint(old, kind_or_id) == fingerprint(new, kind_or_id)


def _describe(name: Name, old: object, new: object) -> str:
    if new is MISSING:
        return f"{name} is gone"
    if is_constant(old) and is_constant(new):
        return f"{name} was {reprlib.repr(old)}, and is now {reprlib.repr(new)}"
    return f"{name} is now {'there' if old is MISSING else 'another object'}"
