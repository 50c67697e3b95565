"""Whether a dtype describes a C struct whose members the compiler has told. Pure logic."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .types import DType
from .values import part_of_complex

_UNNAMED = re.compile(r"\bf\d+\b")  # NumPy gives such names to the fields of a dtype like "f4,i4".
_MEMBERS_SHOWN = 12


class Member(NamedTuple):
    """One member of a struct. It is an array or a vector if it is larger than its element."""

    name: str
    offset: int
    size: int
    element: str | Struct | None
    """A number's dtype, a struct, or ``None`` for anything else, such as a union."""


class Struct(NamedTuple):
    """A struct, with those of its members that the source shows."""

    size: int
    members: Sequence[Member]


class _Part(NamedTuple):
    """A member or a field, at any depth. Unless it is made of numbers, its ``number`` is None."""

    path: str
    start: int
    end: int
    number: DType | None


def find_mismatch(struct: Struct, dtype: DType) -> str | None:
    """Say why records of ``dtype`` are not ``struct``, or an array of it, if that is so.

    A field that has a member's name must start where that does, and a field that lies on a member
    must have its type. Other names, and fields in the struct's padding, are the user's affair.
    """
    ours = list(_parts_of_member(Member("", 0, dtype.itemsize, struct), "", 0))
    starts = {part.path: part.start for part in ours}
    numbers = [part for part in ours if part.number is not None]
    for field in _parts_of_field(dtype, "", 0):
        if starts.get(field.path, field.start) != field.start and not _UNNAMED.search(field.path):
            clash = f"field `{field.path}` is at byte {field.start}, not {starts[field.path]}"
        elif member := _first_clash(field, numbers):
            clash = (
                f"field `{field.path}` is {field.number} at byte {field.start}, where "
                f"`{member.path}` is {member.number}"
            )
        else:
            continue
        return f"{clash}; give the dtype the struct's fields ({_describe(numbers)})"
    return None


def may_hold(struct: Struct, dtype: DType) -> bool:
    """Whether any byte of ``struct`` may belong to a number of ``dtype``."""
    if sum(member.size for member in struct.members) < struct.size:
        return True  # The rest may be padding, but also members that a macro declares.
    return any(
        may_hold(element, dtype)
        if isinstance(element := member.element, Struct)
        else element is None or np.dtype(element) == _number_in(dtype)
        for member in struct.members
    )


def _first_clash(field: _Part, numbers: Sequence[_Part]) -> _Part | None:
    """Return the first of ``numbers``, which are in order, that reads ``field`` as another type."""
    if field.number is None:
        return None
    first = bisect.bisect_right(numbers, field.start, key=lambda member: member.end)
    last = bisect.bisect_left(numbers, field.end, key=lambda member: member.start)
    size = field.number.itemsize
    for member in numbers[first:last]:
        assert member.number is not None
        # Bools and chars of either sign are all used for flags, for text and as padding.
        is_alike = member.number == field.number or member.number.itemsize == size == 1
        if not is_alike or (field.start - member.start) % size:
            return member
    return None


def _parts_of_member(member: Member, path: str, start: int) -> Iterator[_Part]:
    element = member.element
    number = np.dtype(element) if isinstance(element, str) else None
    yield _Part(path, start, start + member.size, number)
    if isinstance(element, Struct):
        for index in range(member.size // element.size):
            for inner in element.members:
                place = start + index * element.size + inner.offset
                yield from _parts_of_member(inner, _path(path, index, inner.name), place)


def _parts_of_field(dtype: DType, path: str, start: int) -> Iterator[_Part]:
    element = dtype.base
    if not dtype.itemsize:
        return
    yield _Part(path, start, start + dtype.itemsize, _number_in(element))
    if element.fields is not None:
        for index in range(dtype.itemsize // element.itemsize):
            for name in element.names or ():
                inner, offset = element.fields[name][:2]
                place = start + index * element.itemsize + offset
                yield from _parts_of_field(inner, _path(path, index, name), place)


def _path(outer: str, index: int, name: str) -> str:
    """The first element has no index, so that an array of one is the same as its element."""
    outer = f"{outer}[{index}]" if index else outer
    return f"{outer}.{name}" if outer and name else outer or name


def _number_in(dtype: DType) -> DType | None:
    if dtype.kind == "c":
        return part_of_complex(dtype)
    return dtype.newbyteorder("=") if dtype.kind in "biuf" else None


def _describe(numbers: Sequence[_Part]) -> str:
    texts = []
    for path, start, end, number in numbers[:_MEMBERS_SHOWN]:
        assert number is not None
        count = (end - start) // number.itemsize
        texts.append(f"{path}: {f'{count} x ' * (count > 1)}{number} at {start}")
    return ", ".join(texts + ["..."] * (len(numbers) > _MEMBERS_SHOWN))
