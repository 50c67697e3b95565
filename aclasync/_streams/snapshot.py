"""An item as it was when its input yielded it: copies of all that the input can still reach."""

from __future__ import annotations

import copy
import dataclasses
import gc
import io
import itertools
import math
import mmap
import pickle
from collections.abc import Callable, Collection, Iterable
from functools import partial
from operator import is_
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from .._core.errors import InvalidArgumentError
from .._core.types import KIB, MIB, NDArray
from .._memory.input_copies import InputCopy
from .._memory.reach import has_shared_base, other_references, owner_of
from .._recordings.stand_ins import rebuilt
from .._resources.array import Array, view_of
from .._resources.host_arrays import is_host_array, shows_memory
from .._resources.view import View
from .duplicates import (
    WAY_OUT,
    cannot_copy,
    copies_itself,
    duplicate,
    is_pillow_image,
    plain_view,
    refill,
    shallow_copy,
    twin_of,
)
from .members import (
    added_attributes,
    attributes,
    is_compiled,
    is_container,
    is_handle,
    is_wrapper,
    members,
    own_members,
    rewrapped,
    set_attribute,
)

# This returns what the item gets in the place of some member. With None, it gets that itself.
_Builder: TypeAlias = Callable[[], object] | None

_PAIRING = (zip, enumerate)
_ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), slice, range})
# An object's compiled methods may refuse a read-only array even to read it. So the copies of its
# small arrays are not locked, but compared afterwards.
_LEFT_UNLOCKED = 64 * KIB
# Read-only file mappings may be larger than the host's memory, so more than this is not copied.
_MOST_MAPPED = 64 * MIB
ADVICE = (
    "The item has a copy of what its input can still reach, so only read(out=) may write to it. "
    + WAY_OUT
)


def snapshot_of(box: list[Any], source: object) -> Snapshot | None:
    """Look at what ``source`` has just given, which only ``box`` holds here. Safe in any thread."""
    kind = type(box[0])
    is_array = kind is np.ndarray and not box[0].dtype.hasobject
    if kind in _ATOMS or (is_array and not _can_be_reached(box, False, 0)):
        return None
    snapshot = Snapshot(_spare_tuples(source))
    try:
        snapshot.build = snapshot.look_at(box, False, 0, False)
        if snapshot.mapped_bytes > _MOST_MAPPED:
            snapshot.forget_plan()
            snapshot = Snapshot(_spare_tuples(source), copies_mappings=False)
            snapshot.build = snapshot.look_at(box, False, 0, False)
    except Exception as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else repr(error)
        refusal = error if type(error) is InvalidArgumentError else cannot_copy(box[0], reason)
        snapshot.forget_plan()
        # The error belongs to this item rather than to the input, so the stream can go on.
        snapshot = Snapshot()
        snapshot.build = partial(_refuse, str(refusal))
    return snapshot if snapshot.build or snapshot.tensors else None


def needs_snapshot(box: list[Any], source: object) -> bool:
    """Whether `snapshot_of` gives one. This keeps no reference that a later look would count."""
    if (snapshot := snapshot_of(box, source)) is not None:
        snapshot.forget_plan()
    return snapshot is not None


def _spare_tuples(source: object) -> list[int]:
    """Return the ids of the tuples that zip and enumerate keep, only to use them again."""
    found, stack = [], [source]
    while stack:
        for part in gc.get_referents(each) if type(each := stack.pop()) in _PAIRING else ():
            if type(part) is tuple:
                found.append(id(part))
                stack += part
            else:
                stack.append(part)
    return found


def _can_be_reached(box: list[object], is_shared: bool, holders: int) -> bool:
    """Whether something but its ``holders`` may change the memory of the last in ``box``."""
    if not (is_shared or other_references(box) > holders or has_shared_base(box[-1])):
        return False
    return not isinstance(owner_of(box[-1]), bytes)


def _is_mapped_read_only(value: object) -> bool:
    if not isinstance(root := owner_of(value), mmap.mmap):
        return False
    with memoryview(root) as view:
        return view.readonly


class Snapshot:
    """It is planned by `look_at`. Somebody then fills the `arrays` and calls `copy_others`."""

    def __init__(self, spare_tuples: Collection[int] = (), *, copies_mappings: bool = True) -> None:
        self.build: _Builder = None
        self.arrays: list[NDArray] = []  # These are the originals, and their `copies` come first.
        self.others: list[Any] = []  # These are arrays of other kinds, which copy themselves.
        self.copies: list[InputCopy] = []
        self.tensors: list[tuple[View, bool]] = []  # Each says whether the input can reach it.
        self.is_shared = False  # Other items may have one of its copies too.
        self.bytes_to_check = 0  # Its copies that cannot be locked have this many.
        self.mapped_bytes = 0  # The read-only file mappings that it copies have this many.
        # These copies show no memory. Each comes with a test of whether it is as it was.
        self._sealed: list[tuple[object, Callable[[], bool]]] = []
        self._to_seal: set[int] = set()
        self._made: dict[int, object] = {}  # This has what the item gets, by the original's id.
        self._builders: dict[int, _Builder] = {}
        self._kept: list[object] = []  # These keep those ids from being used again.
        self._twins: list[object] = []  # These stand for containers and objects of the input's,
        self._first_members: list[list[object]] = []  # and each began with these.
        self._spare_tuples = spare_tuples
        self._copies_mappings = copies_mappings

    # Planning

    def look_at(
        self, box: list[Any], is_shared: bool, holders: int, is_within_object: bool
    ) -> _Builder:
        """Plan for the last member of ``box``. ``is_shared`` says that the input can reach it."""
        if type(box[-1]) in _ATOMS:
            return None
        if (key := id(box[-1])) not in self._builders:
            holders += key in self._spare_tuples
            is_shared = is_shared or other_references(box) > holders
            if type(box[-1]) is np.ndarray and not box[-1].dtype.hasobject:
                build = self._plan_array(box, is_shared, holders, is_within_object=is_within_object)
            else:
                # A member that leads back to this value gets what is about to be planned for it.
                self._builders[key] = partial(self._build_planned, key)
                build = self._plan(box, is_shared, holders, is_within_object)
            self._builders[key] = build
            self._kept.append(box[-1])
        return self._builders[key]

    def _plan(
        self, box: list[Any], is_shared: bool, holders: int, is_within_object: bool
    ) -> _Builder:
        if isinstance(box[-1], Array):
            view = view_of(box[-1])
            is_root = view.life.watch is not None and view.life.watch() is box[-1]
            self.tensors.append((view, (is_shared or not is_root) and not view.readonly))
            return None
        if is_container(box[-1]) or is_wrapper(box[-1]):
            if isinstance(box[-1], np.ndarray):  # It holds objects, as those of ragged data do.
                is_shared = is_shared or has_shared_base(box[-1])
            build = self._plan_container(box[-1], is_shared, is_within_object)
            return self._plan_subclass(box[-1], build, is_shared)
        if copies_itself(box[-1]):
            build = self._plan_array(box, is_shared, holders, is_within_object=is_within_object)
            return self._plan_subclass(box[-1], build, is_shared)
        if type(box[-1]) is io.BytesIO and is_shared and not box[-1].closed:
            return self._plan_array(box, is_shared, holders)
        is_array = is_host_array(box[-1]) and shows_memory(box[-1])
        if is_shared and is_compiled(type(box[-1])) and not is_array:
            return self._plan_compiled(box[-1])
        is_data = isinstance(box[-1], SimpleNamespace) or _is_record(box[-1])
        builders = self._plan_each(members(box[-1]), is_shared, is_within_object or not is_data)
        if is_array and (is_compiled(type(box[-1])) or not any(builders)):
            return self._plan_array(box, is_shared, holders)
        return self._plan_object(box[-1], builders, is_shared)

    def _plan_each(
        self, rest: list[object], is_shared: bool, is_within_object: bool
    ) -> list[_Builder]:
        """Plan for the members of one value. Their list is used up."""
        builders: list[_Builder] = []
        rest.reverse()
        if not _ATOMS.issuperset(map(type, rest)):
            while rest:
                builders.append(self.look_at(rest, is_shared, 1, is_within_object))
                rest.pop()
        return builders

    def _plan_container(self, value: object, is_shared: bool, is_within_object: bool) -> _Builder:
        builders = self._plan_each(members(value), is_shared, is_within_object)
        if isinstance(value, (tuple, frozenset)) or is_wrapper(value):
            return partial(self._build_frozen, value, builders) if any(builders) else None
        if not (is_shared or any(builders)):
            return None
        return partial(self._build_container, id(value), copy.copy(value), builders, is_shared)

    def _plan_subclass(self, value: object, build: _Builder, is_shared: bool) -> _Builder:
        """Add the attributes that a subclass has given a container or a NumPy array."""
        builders = self._plan_each(list(added_attributes(value).values()), is_shared, True)
        state = added_attributes(value)
        if not (state and (build or is_shared or any(builders))):
            return build
        make = build or (partial(shallow_copy, value) if is_shared else lambda: value)
        return partial(self._build_subclass, id(value), make, state, builders, is_shared)

    def _plan_object(self, value: object, builders: list[_Builder], is_shared: bool) -> _Builder:
        """An object that nothing else holds stays itself, and gets the copies of its members."""
        if not (is_shared or any(builders)) or is_handle(value):
            return None
        twin = twin_of(value) if is_shared else value
        if is_shared and twin is value:
            return None  # It says that it never changes.
        return partial(self._build_object, id(value), twin, attributes(value), builders, is_shared)

    def _plan_compiled(self, value: object) -> _Builder:
        """Only a pickle shows its state. One that is hashed by its value never changes."""
        is_constant = type(value).__hash__ not in (None, object.__hash__)
        if is_constant or (is_handle(value) and type(value) is not io.StringIO):
            return None
        try:
            made = pickle.loads(pickle.dumps(value))
            contents = pickle.dumps(made)
        except Exception as error:
            raise cannot_copy(value, f"it is compiled, and has no pickle ({error})") from None
        self._sealed.append((made, lambda: pickle.dumps(made) == contents))
        self.bytes_to_check += len(contents)
        return lambda: made

    def _plan_array(
        self, box: list[Any], is_shared: bool, holders: int, *, is_within_object: bool = False
    ) -> _Builder:
        if shows_memory(box[-1]) or isinstance(box[-1], np.void):
            if not _can_be_reached(box, is_shared, holders):
                return None
            if _is_mapped_read_only(box[-1]):
                if not self._copies_mappings:
                    return None
                self.mapped_bytes += np.asarray(box[-1]).nbytes
        elif not is_shared and is_pillow_image(box[-1]) and getattr(box[-1], "tile", None):
            return None  # It is a Pillow image that has yet to be decoded, and shares no memory.
        value = box[-1]
        if is_shared or isinstance(value, np.void):
            self._to_seal.add(id(value))
        is_plain = type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject
        if is_plain and not (is_within_object and value.nbytes <= _LEFT_UNLOCKED):
            self.arrays.append(np.asarray(value))
            self._kept.append(self.arrays[-1])
            return partial(self._made.__getitem__, id(self.arrays[-1]))
        self.others.append(value)
        return partial(self._made.__getitem__, id(value))

    # Copying

    def add_copy(self, original: NDArray, writable: NDArray) -> None:
        """Note the copy of one of the `arrays`."""
        self._made[id(original)] = shown = writable.view()
        shown.flags.writeable = False
        if original.flags.writeable:
            self.copies.append(InputCopy(original, shown, writable))

    def copy_others(self) -> None:
        for value in self.others:
            self._made[id(value)] = made = duplicate(value)
            if shows_memory(value) and (seen := plain_view(made)) is not None:
                self.copies.append(each := InputCopy(value, seen, seen))
                each.expected = seen.copy()
                self.bytes_to_check += seen.nbytes
            elif id(value) in self._to_seal and not shows_memory(value):
                self._seal(made)

    def _seal(self, made: Any) -> None:
        if isinstance(made, io.BytesIO):
            contents = made.getvalue()
            self._sealed.append((made, lambda: made.closed or made.getvalue() == contents))
        elif hasattr(type(made), "tobytes"):
            contents = made.tobytes()
            self._sealed.append((made, lambda: made.tobytes() == contents))
            self.bytes_to_check += len(contents)
        elif hasattr(type(made), "equals"):  # The arrays of pandas, xarray and Polars have this.
            self._sealed.append((made, partial(made.equals, duplicate(made))))
            self.bytes_to_check += 8 * math.prod(made.shape)

    def finish(self) -> object:
        """Return what the item gets, or raise why it cannot be made safe."""
        assert self.build is not None
        try:
            made = self.build()
            self._first_members = [own_members(twin) for twin in self._twins]
            return made
        finally:
            self.forget_plan()

    def forget_plan(self) -> None:
        """Let go of the originals at once. The plan is a cycle, which would wait for collection."""
        self.build, self._made, self._builders, self._kept, self.others = None, {}, {}, [], []

    def _build_planned(self, key: int) -> object:
        build = self._builders[key]
        return build() if build else next(each for each in self._kept if id(each) == key)

    def _build_frozen(self, value: Any, builders: list[_Builder]) -> object:
        if id(value) not in self._made:
            new = _built(members(value), builders)
            made = rewrapped(value, new) if is_wrapper(value) else rebuilt(value, new)
            self._made.setdefault(id(value), made)  # A member that leads back has made it first.
        return self._made[id(value)]

    def _build_container(
        self, key: int, twin: object, builders: list[_Builder], is_shared: bool
    ) -> object:
        if key not in self._made:
            self._made[key] = twin
            if any(builders):
                refill(twin, _built(members(twin), builders))
            if is_shared:
                self._twins.append(twin)
        return twin

    def _build_object(
        self,
        key: int,
        twin: object,
        state: dict[str, object],
        builders: list[_Builder],
        is_shared: bool,
    ) -> object:
        if key not in self._made:
            self._made[key] = twin
            for name, member in zip(state, _built(state.values(), builders), strict=True):
                set_attribute(twin, name, member)
            if is_shared:
                self._twins.append(twin)
        return twin

    def _build_subclass(
        self,
        key: int,
        make: Callable[[], object],
        state: dict[str, object],
        builders: list[_Builder],
        is_shared: bool,
    ) -> object:
        """``make`` notes its own result under ``key``, so this one goes under the negative."""
        twin = self._made[-key] if -key in self._made else make()
        return self._build_object(-key, twin, state, builders, is_shared)

    # Afterwards

    def check_unchanged(self) -> None:
        """Refuse writes that could not be stopped, and that the caller would never see."""
        changed = [
            type(made).__name__
            for made, before in zip(self._twins, self._first_members, strict=True)
            if len(now := own_members(made)) != len(before) or not all(map(is_, now, before))
        ]
        for each in self.copies:
            if each.expected is not None and each.expected.tobytes() != each.shown.tobytes():
                changed.append("array")
        changed += [
            type(made).__name__ for made, is_as_it_was in self._sealed if not is_as_it_was()
        ]
        if changed:
            raise InvalidArgumentError(
                f"the function has changed its item's {changed[0]}. {ADVICE}"
            )

    def explain(self, error: Exception) -> Exception | None:
        """Return a clearer error, if this one is from a write to a copy."""
        is_ours = self.arrays and "read-only" in str(error)
        return InvalidArgumentError(f"{error}. {ADVICE}") if is_ours else None

    def unlock(self) -> None:
        """The item has ended, so a copy that is its result is the consumer's to change."""
        for each in () if self.is_shared else self.copies:
            if each.expected is None:
                each.shown.flags.writeable = True


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(type(value)) and not is_host_array(value)


def _refuse(message: str) -> object:
    raise InvalidArgumentError(message)


def _built(originals: Iterable[object], builders: list[_Builder]) -> list[object]:
    pairs = itertools.zip_longest(originals, builders)
    return [member if build is None else build() for member, build in pairs]
