"""The questions that a survey asks about Python's variables and objects."""

from __future__ import annotations

import random
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from functools import partial
from types import BuiltinMethodType, CellType, MemberDescriptorType, MethodType

import numpy as np

from .outside import MISSING, Get
from .reads import Read

_RECORD_MARKS = ("__dataclass_fields__", "__attrs_attrs__", "model_dump")


def variable_behind(
    read: Read, module: dict[str, object], cells: Mapping[str, CellType]
) -> Get | None:
    """Return how to get a variable of the module or the closure, if it is one and has a value."""
    if read.is_global:
        return partial(module.get, read.name, MISSING) if read.name in module else None
    if read.name in cells and cells[read.name] != CellType():
        return partial(getattr, cells[read.name], "cell_contents")
    return None


def value_of(variable: ContextVar[object]) -> object:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def overrides(kind: type, method: str) -> bool:
    return getattr(kind, method) is not getattr(object, method)


def stored_in(value: object) -> list[str]:
    """Return the names of an object's own attributes and slots."""
    slots = [
        attribute
        for base in type(value).__mro__
        for attribute, stored in vars(base).items()
        if isinstance(stored, MemberDescriptorType)
    ]
    return [*getattr(value, "__dict__", ()), *slots]


def records_in(value: object) -> list[object]:
    """Return the value or its members, as far as dataclasses, attrs or pydantic made them."""
    if isinstance(value, (list, tuple, dict)):
        values = list(value.values() if isinstance(value, dict) else value)
    else:
        values = [value]
    return [each for each in values if any(hasattr(type(each), mark) for mark in _RECORD_MARKS)]


def package_of(module: str) -> str:
    return module.partition(".")[0]


def is_installed(module: str) -> bool:
    """Whether a module is Python's or an installed library's, rather than the program's own."""
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    is_pythons = package_of(module) in sys.stdlib_module_names
    return is_pythons or "site-packages" in path or "dist-packages" in path


def is_method(value: object) -> bool:
    return type(value) in (MethodType, BuiltinMethodType)


def is_generator(value: object) -> bool:
    """Whether it makes random numbers from a state of its own."""
    if isinstance(value, random.Random):
        return not isinstance(value, random.SystemRandom)
    return isinstance(value, (np.random.Generator, np.random.RandomState))
