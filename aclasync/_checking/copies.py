"""Which copies a launch needs, and what their guards are painted with."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

from .._backend.protocol import Memory
from .._commands.launch import Launch
from .._core.command import WRITES
from .._core.runs import Mask
from .._core.signature import IMAGE, Parameter
from .._core.structs import Struct
from .._core.types import KIB, DType, NDArray
from .._memory.storage import Storage
from .._memory.unwritten import Unwritten, used_bytes
from .._resources.array import view_of
from .._resources.view import View

_GUARD = 64 * KIB  # A guard has this many bytes, or as many as its copy if that is more.
_SALTS = 23
_BYTE = np.dtype(np.uint8)

# A kernel runs in two worlds, which differ in what guards and unwritten bytes hold.
FIRST: Final = 0
SECOND: Final = 1


class Pointer(NamedTuple):
    """One tensor among a kernel's arguments."""

    position: int
    parameter: Parameter
    view: View
    writes: bool

    @property
    def element_bytes(self) -> int:
        return self.parameter.size if self.parameter.size > 1 else self.view.layout.dtype.itemsize

    def used_bytes(self) -> Mask:
        """Return which of its bytes are no padding."""
        parameter, layout = self.parameter, self.view.layout
        used = np.resize(used_bytes(layout.dtype), layout.nbytes)
        if parameter.struct is not None:
            used &= np.resize(_used_by(parameter.struct), layout.nbytes)
        elif parameter.lanes == 3 and parameter.scalar is not None:
            used &= np.resize(np.repeat([True] * 3 + [False], parameter.scalar.itemsize), used.size)
        return used


class Copy:
    """The bytes of one or more pointers, which overlap, between two guards in an ``arena``."""

    arena: Memory
    kept: Memory  # Unless it is constant, this has the bytes that the arena's should equal.
    unwritten: Unwritten | None = None

    def __init__(self, pointers: Sequence[Pointer], most_bytes: int, step: int, salt: int) -> None:
        self.pointers = pointers
        self.storage: Storage = pointers[0].view.storage
        self.lo = min([pointer.view.layout.offset for pointer in pointers])
        self.nbytes = max([pointer.view.layout.end for pointer in pointers]) - self.lo
        self.writes = any(pointer.writes for pointer in pointers)
        self.is_constant = all(pointer.parameter.read_only for pointer in pointers)
        guard = max(_GUARD, self.nbytes + -self.nbytes % step)
        self.start = min(guard, max(most_bytes - self.nbytes, 0) // 2 // step * step)
        self.end = self.start + self.nbytes
        self.size = self.end + self.start
        scalar = pointers[0].parameter.scalar or pointers[0].view.layout.dtype
        self.patterns = _patterns(scalar if not self.nbytes % scalar.itemsize else _BYTE, salt)
        # Unwritten bytes get these. Those of the first world may stay in a result.
        self.blanks = self.patterns if scalar.kind == "f" else self.patterns[::-1]

    @property
    def is_partly_written(self) -> bool:
        return self.unwritten is not None and not self.unwritten.runs.is_range(0, self.nbytes)

    def offset_of(self, pointer: Pointer) -> int:
        """Return where a pointer points in the arena."""
        return self.start + pointer.view.layout.offset - self.lo

    def painted(self, world: int, nbytes: int) -> NDArray:
        """Return what a guard of that size holds."""
        return _repeated(self.patterns[world], nbytes)

    def blank(self, world: int) -> NDArray:
        """Return what the copy holds if none of it was ever written."""
        return _repeated(self.blanks[world], self.nbytes)

    def used_bytes(self) -> Mask:
        """Return which of its bytes the kernel may give a meaning."""
        used = np.zeros(self.nbytes, bool)
        for pointer in self.pointers:
            if pointer.writes:
                at = self.offset_of(pointer) - self.start
                used[at : at + pointer.view.layout.nbytes] |= pointer.used_bytes()
        return used


def copies_for(launch: Launch, args: Sequence[object]) -> list[Copy]:
    """Pointers that share memory in a plain launch share a copy, and so behave alike."""
    runtime, unaligned = launch.kernel.runtime, dict(launch.copied)
    pointers = [
        Pointer(at, launch.kernel.parameters[at], view_of(args[at]), bool(use[3] & WRITES))
        for at, use in launch.pointers()
    ]
    groups: dict[object, list[Pointer]] = {}
    reach: dict[Storage, tuple[int, int]] = {}  # Each has its latest group's start and end.
    for pointer in sorted(pointers, key=lambda pointer: pointer.view.layout.offset):
        storage, layout = pointer.view.storage, pointer.view.layout
        if pointer.position in unaligned:
            groups.setdefault((storage, layout.offset, layout.end), []).append(pointer)
            continue
        start, end = reach.get(storage, (0, 0))
        reach[storage] = (start if layout.offset < end else layout.offset, max(end, layout.end))
        groups.setdefault((storage, reach[storage][0]), []).append(pointer)
    step = max(runtime.alignment, 128)
    ordered = sorted(groups.values(), key=lambda group: group[0].position)
    return [
        Copy(group, runtime.max_allocation, step, index % _SALTS)
        for index, group in enumerate(ordered)
    ]


def written_images(launch: Launch, args: Sequence[object]) -> list[View]:
    """They get no copies, but their pixels are among the kernel's results."""
    pairs = zip(launch.kernel.parameters, args, strict=True)
    return [view_of(arg) for each, arg in pairs if each.kind == IMAGE and each.mode & WRITES]


def _repeated(pattern: bytes, nbytes: int) -> NDArray:
    return np.tile(np.frombuffer(pattern, np.uint8), -(-nbytes // len(pattern)))[:nbytes]


@functools.lru_cache(256)
def _patterns(dtype: DType, salt: int) -> tuple[bytes, bytes]:
    """Return a large number and a small one, so that sums, minima and maxima all notice.

    The first differs from copy to copy, or a kernel could copy one guard over another unseen. An
    integer may be a flag, so it is 0 in one world. It may also serve as an index, and is small
    enough to stay within the guards then.
    """
    width = dtype.itemsize
    if dtype.kind == "f":
        numbers = [-3.0 - salt / 8, (6e4 if width == 2 else 1e15) * (1 - salt / 64)]
    elif dtype.kind in "iu" and width > 1:
        numbers = [4000 + salt, 0]
    else:
        dtype, numbers = _BYTE, [(0x7E if dtype.kind == "i" else 0xFE) - salt, 0]
    first, second = np.array(numbers).astype(dtype)
    return first.tobytes(), second.tobytes()


def _used_by(struct: Struct) -> Mask:
    used = np.zeros(struct.size, bool)
    for member in struct.members:
        own = _used_by(member.element) if isinstance(member.element, Struct) else np.ones(1, bool)
        used[member.offset : member.offset + member.size] |= np.resize(own, member.size)
    return used
