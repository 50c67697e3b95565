"""Finds the values from outside that a recorded function reads, by following the names in its code.

A name is followed through attributes and constant keys, as far as the code spells it out. Where the
code then passes the value on, or loops over it, all that is in it counts as read. For an object
that means those of its attributes that the code takes from anything whose name is not known.
"""

from __future__ import annotations

import contextlib
import enum
import inspect
import pickle
import re
import sys
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, KeysView, Mapping, Sequence, ValuesView
from contextvars import ContextVar
from functools import cached_property, partial
from importlib.util import resolve_name
from operator import getitem
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple, cast

import numpy as np

from .._resources.array import Array
from .._resources.host_arrays import is_lazy, is_lazy_array, shows_memory, type_name
from .._resources.interception import cannot_record
from .fingerprints import fingerprint, is_constant
from .introspection import (
    is_generator,
    is_installed,
    is_method,
    overrides,
    package_of,
    records_in,
    stored_in,
    value_of,
    variable_behind,
)
from .operations import Upload
from .outside import MISSING, Computed, Get, Members, Name, Outside, is_ours
from .outside_arrays import OutsideArrays
from .reads import COMPARISONS, FORM, Step, reads_of
from .stand_ins import OPERATORS, StandIn

# These packages have none of a program's own code or settings.
_FOUNDATIONS = frozenset([*sys.stdlib_module_names, "aclasync", "anyio", "numpy", "trio"])
_PROTOCOLS = (
    "abs array bool call contains enter float format getattr getitem index int invert iter len "
    "missing neg next pos reversed round str"
)
_IN_PLACE = [f"i{name}" for name in OPERATORS]
_ADDING = frozenset(["add", "append", "appendleft", "extend"])  # These only write to a container.
_CONTAINERS = (
    dict,
    list,
    tuple,
    deque,
    set,
    frozenset,
    ChainMap,
    MappingProxyType,
    UserDict,
    UserList,
    KeysView,
    ValuesView,
)
# Python itself calls these, where the code has no name for them.
_SPECIAL = frozenset(f"__{name}__" for name in _PROTOCOLS.split() + OPERATORS + _IN_PLACE)
_FIELD = re.compile(r"\{\w*((?:\.\w+)+)")  # A template reads these attributes, as in "{c.gain}".
_DEEPEST_NEW = 3  # An attribute may give a new object each time, which has another such, and so on.
_UNKNOWN = object()  # The survey cannot tell what this is, or need not look into it.


class _Argument(NamedTuple):
    """What the recorder gives the function. The contract checks it, so the survey does not."""

    value: object


class _Passed(NamedTuple):
    """An object that is passed on, with the attributes that it has, and those already watched."""

    name: Name
    value: object
    has: set[str]
    watched: set[str]


class Survey:
    """Fills ``outside`` for a function that has been called with ``args``, and made ``uploads``."""

    def __init__(self, fn: object, args: Sequence[object], uploads: Sequence[Upload]) -> None:
        self.outside = Outside()
        self._arrays = OutsideArrays(self.outside, uploads)
        self._todo: deque[tuple[Name, object]] = deque()
        # These two keep each object alive, so that no other gets its id.
        self._seen: dict[object, object] = {}
        self._watched: dict[object, tuple[object, object]] = {}  # Each has a holder and a value.
        self._made_by: dict[int, Get] = {}  # for each value that is a new object every time
        self._depths: dict[int, int] = {}  # So many such values lead to each, itself included.
        self._packages: set[str] = set()  # Their code is followed, though they are installed.
        self._attributes = set(_SPECIAL)  # These are read from objects whose names are not known.
        self._optional: set[str] = set()  # An object that lacks one of these may get it later.
        self._reads_any_attribute = False  # The code gives such an object to vars() or the like.
        self._objects: list[_Passed] = []
        self._containers: dict[int, tuple[Name, Collection[object]]] = {}
        self._generators: list[tuple[Name, object, bytes]] = []
        self._follow(fn, [_Argument(arg) for arg in args], {}, is_recorded=True)
        self._finish()

    def own_change(self) -> str | None:
        """Say what the function has changed in a further call, of all that it reads."""
        for name, generator, state in self._generators:
            if pickle.dumps(generator) != state:
                return f"{name} has given random numbers"
        return self.outside.change(is_own=True)

    def watch_upload(self, first: Upload, second: Upload) -> None:
        """Take the same upload in two calls. An object that both have given is from outside."""
        given = second.given
        if given is not first.given or shows_memory(given):
            self._arrays.watch_uploaded(first, second)
        elif is_lazy(given):
            raise _cannot_see(given, "uploads", second.line)
        elif self._seen.get(id(given)) is not given:
            self._todo.append((Name(f"the {type_name(given)}", second.line), given))
            self._finish()

    def _finish(self) -> None:
        """Look into each value that is passed on. Further code may read further attributes."""
        while True:
            for passed in self._objects:
                name, value = passed.name, passed.value
                if self._reads_any_attribute and not isinstance(value, (type, ModuleType)):
                    self._attributes.update(stored_in(value))
                if any(overrides(type(value), each) for each in COMPARISONS & self._attributes):
                    self._read_all_attributes(name, value)
                for attribute in sorted(self._unwatched(passed)):
                    passed.watched.add(attribute)
                    self._todo.append(self._attribute(name, value, attribute))
            if not (self._todo or any(map(self._unwatched, self._objects))):
                break
            while self._todo:
                self._look_into(*self._todo.popleft())
        for key, (name, container) in self._containers.items():
            # A container that has been looked into as a whole is more than a cache.
            self.outside.add(Members(name, container, may_grow=key not in self._seen))
        self._containers.clear()
        self._arrays.finish()

    def _unwatched(self, passed: _Passed) -> set[str]:
        """An object with ``__getattr__`` is asked for nothing else, since it might make that up."""
        has = (
            passed.has
            if hasattr(type(passed.value), "__getattr__")
            else passed.has | self._optional
        )
        return (has & self._attributes) - passed.watched

    def _is_new(self, key: object, kept: object) -> bool:
        is_new = key not in self._seen
        self._seen.setdefault(key, kept)
        return is_new

    # Code

    def _follow(
        self,
        fn: Any,
        args: Sequence[object] = (),
        keywords: Mapping[str, object] = {},
        *,
        is_recorded: bool = False,
    ) -> bool:
        """Note what a call with these first arguments reads. Say whether its code was followed."""
        while not isinstance(fn, FunctionType):
            if isinstance(fn, partial):
                fn, args, keywords = fn.func, [*fn.args, *args], {**fn.keywords, **keywords}
            elif isinstance(fn, MethodType):
                fn, args = fn.__func__, [fn.__self__, *args]
            elif callable(fn) and isinstance(type(fn).__call__, FunctionType):
                fn, args = type(fn).__call__, [fn, *args]
            else:
                return False
        module = fn.__globals__.get("__name__", "__main__")
        if is_recorded or inspect.iscoroutinefunction(fn):  # It may make commands, wherever it is.
            self._packages.add(package_of(fn.__module__ or module))
        if not self._is_users(module):
            for overload in getattr(fn, "registry", {}).values():  # It is a singledispatch.
                self._follow(overload, args, keywords)
            wrapped = getattr(fn, "__wrapped__", None)
            return wrapped is not None and self._follow(wrapped, args, keywords)
        if self._is_new((id(fn), *map(id, [*args, *keywords.values()])), (fn, args, keywords)):
            self._read_function(fn, args, keywords)
        return True

    def _is_users(self, module: str) -> bool:
        """Whether a module is the program's own, rather than an installed library's."""
        package = package_of(module)
        if package in _FOUNDATIONS:
            return False
        return package in self._packages or not is_installed(module)

    def _read_function(
        self, fn: FunctionType, args: Sequence[object], keywords: Mapping[str, object]
    ) -> None:
        code = fn.__code__
        positional = code.co_varnames[: code.co_argcount]
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        known = dict(zip(reversed(positional), reversed(fn.__defaults__ or ()), strict=False))
        known |= fn.__kwdefaults__ or {}
        known |= zip(positional, args, strict=False)
        known |= keywords
        place = f"{code.co_filename}:{code.co_firstlineno}"
        extra = [(Name("*args", place), arg) for arg in args[len(positional) :]]
        extra += [(Name(key, place), known.pop(key)) for key in keywords if key not in parameters]
        self._todo += [(name, value) for name, value in extra if type(value) is not _Argument]
        get_code = partial(getattr, fn, "__code__")  # A notebook's autoreload replaces this.
        self._watch(Name(f"{fn.__name__}.__code__", place), fn, "__code__", get_code)
        cells = dict(zip(code.co_freevars, fn.__closure__ or (), strict=True))
        self._read_code(code, fn.__globals__, cells, known)
        if "super" in code.co_names:
            own = [cells["__class__"].cell_contents] if "__class__" in cells else []
            for base in {base for kind in [*own, *map(type, args[:1])] for base in kind.__mro__}:
                for method in filter(None, map(vars(base).get, code.co_names)):
                    if isinstance(method, (FunctionType, property)):
                        self._follow(getattr(method, "fget", method), args[:1])

    def _read_code(
        self,
        code: CodeType,
        module: dict[str, object],
        cells: Mapping[str, CellType],
        known: Mapping[str, object],
    ) -> None:
        reads = reads_of(code)
        self._attributes |= reads.attributes
        self._optional |= reads.optional
        self.outside.compares_identity |= reads.compares_identity
        self.outside.comparable |= {id(value): (value, repr(value)) for value in reads.compared}
        self._reads_any_attribute |= reads.matches_by_position
        for dots, imported in reads.imports:
            with contextlib.suppress(ImportError):
                imported = resolve_name("." * dots + imported, str(module.get("__package__")))
            for each in {imported, package_of(imported)} & sys.modules.keys():
                self._todo.append((Name(each, code.co_filename), sys.modules[each]))
        for read in reads.all:
            if read.name == "__class__":  # From Python 3.12 on, super() loads this.
                continue
            name = Name(read.name, f"{code.co_filename}:{read.line}")
            get = variable_behind(read, module, cells)
            if get is not None and read.steps == [(Step.ASSIGNED, None)]:
                continue
            if get is not None:
                holder = module if read.is_global else cells[read.name]
                self._take_steps(name, self._watch(name, holder, read.name, get), read.steps)
            elif not read.is_global:
                # A parameter may get another value later, so its attributes count for any object.
                self._take_steps(name, _UNKNOWN, read.steps)
                if read.name not in known and (Step.ANY_ATTRIBUTE, None) in read.steps:
                    self._reads_any_attribute = True
                if (Step.TYPE, None) in read.steps:
                    _refuse_type(name, [known.get(each) for each in reads.sources_of(read.name)])
                self._take_steps(name, known.get(read.name, _UNKNOWN), read.steps)
        for inner in code.co_consts:
            if isinstance(inner, str):
                self._read_template(inner)
            elif isinstance(inner, CodeType):
                free = inner.co_freevars
                inner_cells = {name: cells[name] for name in free if name in cells}
                inner_known = {name: known[name] for name in free if name in known}
                self._read_code(inner, module, inner_cells, inner_known)

    def _read_template(self, text: str) -> None:
        self._attributes.update("".join(_FIELD.findall(text)).split(".")[1:])

    # Names

    def _take_steps(self, name: Name, value: Any, steps: Sequence[tuple[Step, Any]]) -> None:
        if type(value) is _Argument:
            return
        for step, key in steps:
            if value is _UNKNOWN or is_ours(value):
                value = _UNKNOWN
                self._attributes |= {key} if step is Step.ATTRIBUTE else set()
            elif step is Step.ATTRIBUTE:
                name, value = self._attribute(name, value, key)
            elif step is Step.ITEM:
                name, value = self._item(name, value, key)
            elif step is Step.ANY_ATTRIBUTE:
                self._read_all_attributes(name, value)
            elif step is Step.LENGTH:
                length = Name(f"len({name.text})", name.place)
                value = self._watch(length, value, len, self._getter(len, value))
            elif step is not Step.CACHED:
                value = _UNKNOWN
            elif type(value) in (dict, defaultdict, OrderedDict):
                if self._is_new(("cache", id(value)), value):
                    self._look_into_container(name, value)
                value = _UNKNOWN
        self._todo.append((name, value))

    def _watch(self, name: Name, holder: object, key: object, get: Get) -> Any:
        """Have each call check what ``get`` takes from ``holder``, and return that."""
        if (place := (id(holder), key)) not in self._watched:
            self._watched[place] = (holder, self._start_watching(name, holder, get))
        return self._watched[place][1]

    def _start_watching(self, name: Name, holder: object, get: Get) -> object:
        try:
            value, again = get(), get()
        except Exception:  # The function has not come this way, or it would have failed too.
            return _UNKNOWN
        is_new = value is not again and not is_method(value)
        depth = self._depths.get(id(holder), 0) + is_new
        if value is again:
            self.outside.watch(name, get, value)
        elif not issubclass(type(value), np.ndarray) and fingerprint(value) == fingerprint(again):
            self.outside.add(Computed(name, get, value))
        elif depth <= _DEEPEST_NEW:
            self._made_by[id(value)] = get
        if depth > _DEEPEST_NEW:
            return _UNKNOWN
        self._depths.setdefault(id(value.__self__ if is_method(value) else value), depth)
        return value

    def _getter(self, take: Callable[..., object], holder: object, *args: object) -> Get:
        """Return how to take something from a holder, which each call may have to get anew."""
        if (make := self._made_by.get(id(holder))) is None:
            return partial(take, holder, *args)
        return lambda: take(make(), *args)

    def _attribute(self, name: Name, holder: Any, attribute: str) -> tuple[Name, object]:
        if isinstance(holder, np.ndarray) and attribute not in getattr(holder, "__dict__", ()):
            if attribute not in FORM:
                return self._passed_on(name, holder)
            self._arrays.watch_form(name, holder, self._made_by.get(id(holder), lambda: holder))
            return name, _UNKNOWN
        stored = inspect.getattr_static(holder, attribute, None)
        if isinstance(stored, cached_property):
            if isinstance(holder, type):  # The function may make objects of that class.
                self._follow(stored.func)
            return name, _UNKNOWN  # It has no value yet, so the function has not read it.
        if isinstance(stored, property) and self._follow(stored.fget, [holder]):
            return name, _UNKNOWN
        if isinstance(stored, FunctionType) and not isinstance(holder, (type, ModuleType)):
            self._watch_method(name.plus(f".{attribute}"), holder, attribute)
        if attribute == "model_dump":  # This is pydantic's asdict().
            self._read_all_attributes(name, holder)
        get = self._getter(getattr, holder, attribute, MISSING)
        if isinstance(holder, ModuleType) and package_of(holder.__name__) in _FOUNDATIONS:
            return name.plus(f".{attribute}"), get()
        value = self._watch(name.plus(f".{attribute}"), holder, attribute, get)
        is_plain = is_constant(value) or issubclass(type(value), (Mapping, np.ndarray))
        if not is_plain and self._hides_contents(holder):
            return self._passed_on(name, holder)  # It may lead to the contents, as `loc` does.
        is_its_method = is_method(value) and value.__self__ is holder
        return name if is_its_method else name.plus(f".{attribute}"), value

    def _watch_method(self, name: Name, holder: object, attribute: str) -> None:
        """A bound method is new each time, so watch the two places in which it may be replaced."""
        if self._is_users(type(holder).__module__):
            for place, get in (
                (type(holder), getattr),
                (getattr(holder, "__dict__", {}), dict.get),
            ):
                self._watch(name, place, attribute, partial(get, place, attribute, MISSING))

    def _item(self, name: Name, holder: Any, key: object) -> tuple[Name, object]:
        if isinstance(holder, dict):
            # This adds nothing to a defaultdict.
            get = self._getter(type(holder).get, holder, key, MISSING)
        elif isinstance(holder, (Mapping, Sequence, np.ndarray)):
            get = self._getter(getitem, holder, key)
        else:
            return self._passed_on(name, holder)
        name = name.plus(f"[{key!r}]")
        return name, self._watch(name, holder, (key,), get)

    def _passed_on(self, name: Name, value: object) -> tuple[Name, object]:
        """End a name at ``value``, all of which counts as read."""
        self._todo.append((name, value))
        return name, _UNKNOWN

    def _read_all_attributes(self, name: Name, value: object) -> None:
        for attribute in stored_in(value) if self._is_new(("all", id(value)), value) else ():
            self._todo.append(member := self._attribute(name, value, attribute))
            for record in records_in(member[1]):  # asdict() goes on into those.
                self._read_all_attributes(member[0], record)

    # Values

    def _look_into(self, name: Name, value: Any) -> None:
        if value is _UNKNOWN or issubclass(type(value), StandIn):
            return
        if isinstance(value, (Array, np.ndarray, enum.Enum)):
            self.outside.comparable.setdefault(id(value), (value, f"`{name.text}`"))
        if is_ours(value) or not self._is_new(id(value), value):
            return
        if type(value) is str:
            self._read_template(value)
        elif is_constant(value):
            if self._is_users(type(value).__module__):  # A named tuple or an enum may have methods.
                self._todo.append((name, type(value)))
        elif is_method(value):
            if not self._follow(value) and getattr(value, "__name__", "") not in _ADDING:
                self._todo.append((name, value.__self__))
        elif isinstance(value, (FunctionType, partial)):
            if not self._follow(value) and isinstance(value, partial):
                self._todo += [(name, part) for part in (value.func, value.args, value.keywords)]
        elif isinstance(value, ContextVar):
            name = name.plus(".get()")
            self._todo.append((name, self._watch(name, value, (), partial(value_of, value))))
        elif is_generator(value):
            self._generators.append((name, value, pickle.dumps(value)))
        elif shows_memory(value) or isinstance(value, np.void):
            self._arrays.watch_named(name, value, self._made_by.get(id(value), lambda: value))
        elif self._hides_contents(value):
            raise _cannot_see(value, f"reads `{name.text}`,", name.place)
        else:
            if isinstance(value, _CONTAINERS):
                self._look_into_container(name, value)
            self._look_into_object(name, value)

    def _hides_contents(self, value: object) -> bool:
        """Whether it is a library's lazy array. The program's own is an object like any other."""
        return is_lazy_array(value) and not self._is_users(type(value).__module__)

    def _look_into_container(self, name: Name, container: Collection[object]) -> None:
        if not isinstance(container, (tuple, frozenset)):
            self._containers[id(container)] = (name, container)
        pairs: Iterable[tuple[object, object]]
        pairs = list(container.items() if isinstance(container, Mapping) else enumerate(container))
        for key, member in pairs:
            if type(member) not in (int, float, str):
                self._depths.setdefault(id(member), self._depths.get(id(container), 0))
                self._todo.append((name.plus(f"[{key!r}]"), member))
            if not is_constant(key):
                self._todo.append((Name(f"a key of {name.text}", name.place), key))

    def _look_into_object(self, name: Name, value: Any) -> None:
        if isinstance(value, ModuleType) and not self._is_users(value.__name__):
            return
        is_class = isinstance(value, type)
        attributes = set() if is_class else set(getattr(value, "__dict__", ()))
        for base in (value if is_class else type(value)).__mro__:
            if self._is_users(base.__module__):
                attributes |= vars(base).keys()
            elif package_of(base.__module__) not in _FOUNDATIONS:
                attributes |= {k for k, v in vars(base).items() if inspect.iscoroutinefunction(v)}
        if is_class:
            for method in attributes & {"__new__", "__init__", "__post_init__"}:
                self._follow(getattr(value, method))
        if attributes:
            self._objects.append(_Passed(name, value, attributes, set()))


def _refuse_type(name: Name, sources: Sequence[object]) -> None:
    """Refuse type() of a variable that may be a stand-in, going by the parameters behind it."""
    if any(type(each) is _Argument and _has_stand_in(each.value) for each in sources):
        raise cannot_record(
            f"at {name.place} it takes type({name.text}), which may be a stand-in's: "
            "use isinstance()"
        )


def _has_stand_in(value: object) -> bool:
    if issubclass(type(value), (tuple, list, dict)):
        members = cast("Any", value.values() if isinstance(value, dict) else value)
        return any(map(_has_stand_in, members))
    return isinstance(value, StandIn)


def _cannot_see(lazy: object, does: str, line: str) -> Exception:
    return cannot_record(
        f"at {line} it {does} a {type_name(lazy)} from outside, whose changes no call could see: "
        "take what it needs of that before, or make it an argument"
    )
