"""Kernel signatures: what each parameter takes, and which sizes a launch may have. Pure logic."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Final, NamedTuple

import numpy as np

from .command import READ, UPDATE
from .errors import InvalidArgumentError
from .layout import Layout
from .structs import Struct, find_mismatch, may_hold
from .types import DType, Shape, as_ints
from .values import has_fields, packer, part_of_complex

SCALARS: Final[Mapping[str, DType]] = {
    name: np.dtype(code)
    for name, code in {
        "char": "i1",
        "uchar": "u1",
        "short": "i2",
        "ushort": "u2",
        "int": "i4",
        "uint": "u4",
        "long": "i8",
        "ulong": "u8",
        "half": "f2",
        "float": "f4",
        "double": "f8",
        "bool": "?",
    }.items()
}
WIDTHS: Final = ("", "2", "3", "4", "8", "16")
# OpenCL has no vectors of bool, so a name such as bool4 is the user's own.
_BUILT_IN = re.compile(rf"(?!bool\d)({'|'.join(SCALARS)})({'|'.join(WIDTHS)})")
_IMAGE = re.compile(r"image[123]d(_array|_buffer)?(_msaa)?(_depth)?_t")
# These types hold plain numbers, but the compiler cannot be asked which: the complex ones are
# structs to it, and it will not compare the atomic ones.
_ALIASES = {"cfloat_t": "float2", "cdouble_t": "double2"} | {
    f"atomic_{name}": name for name in ("int", "uint", "long", "ulong", "float", "double")
}

# The name of the hidden parameter that a kernel gets where the compiler needs it to have one.
FILLER: Final = "aclasync_filler"

_MAX_LAYOUTS = 256

POINTER: Final = 0
VALUE: Final = 1
LOCAL: Final = 2
IMAGE: Final = 3
SAMPLER: Final = 4


class Grid(NamedTuple):
    """The sizes of a launch."""

    total: Shape
    local: Shape | None
    offset: Shape | None
    items: int


class Declaration(NamedTuple):
    """One parameter, as the compiler reports it."""

    name: str
    type_name: str
    """The type as it was written, without a pointer's star."""
    space: str
    """The address space: global, constant, local or private."""
    read_only: bool
    resolved: str | None = None
    """The built-in type that a typedef stands for, or that an array holds."""
    size: int | None = None
    """The size of a type that is not built in, if the compiler tells it."""
    alignment: int | None = None
    """The alignment of such a type."""
    struct: Struct | None = None
    """The struct that the type is, or is an array of, if the source shows its members."""


class KernelInfo(NamedTuple):
    """A kernel's signature, and its limits on each device of the context."""

    name: str
    symbol: str
    """The driver's name for the kernel, which may differ from the user's."""
    declarations: Sequence[Declaration]
    required_size: Sequence[int]
    """The kernel's ``reqd_work_group_size``, or zeros if it has none."""
    max_group: Sequence[int]
    local_bytes: Sequence[int]
    private_bytes: int
    preferred_multiples: Sequence[int] = (1,)
    cuts_large_grids: bool = False
    """With no local size, its driver may run only a part of an axis of 2**32 items or more."""

    @property
    def parameters(self) -> list[Declaration]:
        """The declarations that the user wrote."""
        return [declared for declared in self.declarations if declared.name != FILLER]


def needs_probe(type_name: str) -> bool:
    """Whether only the compiler can tell what the type is."""
    return not (
        _BUILT_IN.fullmatch(type_name)
        or type_name in ("void", "sampler_t", *_ALIASES)
        or _IMAGE.fullmatch(type_name)
    )


def numbers_in(type_name: str) -> tuple[DType, int] | None:
    """Return the dtype and the number of lanes of a built-in scalar or vector."""
    match = _BUILT_IN.fullmatch(_ALIASES.get(type_name, type_name))
    return None if match is None else (SCALARS[match[1]], int(match[2] or 1))


def _vector_size(scalar: DType, lanes: int) -> int:
    return scalar.itemsize * (4 if lanes == 3 else lanes)


class Parameter:
    """The rules for one parameter. Its checks raise ``ValueError`` with the reason."""

    __slots__ = (
        "accepted",
        "accepted_layouts",
        "alignment",
        "constant",
        "element",
        "has_row_rule",
        "kind",
        "lanes",
        "mode",
        "name",
        "pack",
        "read_only",
        "scalar",
        "size",
        "struct",
        "text",
        "type_name",
        "whole_layouts",
    )

    def __init__(self, declared: Declaration) -> None:
        self.name = declared.name
        self.type_name = name = declared.resolved or declared.type_name
        self.element = declared.type_name  # Messages name the type as the user wrote it.
        self.read_only = declared.read_only
        self.constant = declared.space == "constant"
        # A dtype that has passed its check is remembered, so that later launches skip it.
        self.accepted: set[DType] = set()
        self.accepted_layouts: set[Layout] = set()
        self.whole_layouts: set[Layout] = set()  # For these it gets a tensor's buffer as it is.
        self.mode = READ if declared.read_only else UPDATE
        self.scalar: DType | None = None
        self.lanes = 1
        self.size = declared.size or 1
        self.alignment = declared.alignment  # It is None for a type with no size, such as void.
        self.struct = declared.struct
        if numbers := numbers_in(name):
            self.scalar, self.lanes = numbers
            self.size = declared.size or _vector_size(self.scalar, self.lanes)
        # It is easy to forget the padding of a 3-vector or a struct. The sign of that mistake is a
        # tensor whose rows do not line up with the elements, so such a tensor is refused.
        self.has_row_rule = self.lanes == 3 or (self.scalar is None and self.size > 1)
        self.kind: int
        if _IMAGE.fullmatch(name) or declared.resolved == "image_t":
            self.kind = IMAGE
        elif name == "sampler_t":
            self.kind = SAMPLER
        else:
            self.kind = {"private": VALUE, "local": LOCAL}.get(declared.space, POINTER)
        star = "*" if self.kind in (POINTER, LOCAL) else ""
        space = "__local " if self.kind == LOCAL else ""
        self.text = f"{space}{declared.type_name} {star}{declared.name}"
        self.pack: Callable[[object], bytes] = self._pack_struct
        if self.scalar is not None:
            self.pack = packer(self.scalar) if self.lanes == 1 else self._pack_vector

    def check_elements(self, layout: Layout) -> None:
        """Check a tensor for a pointer."""
        if layout in self.accepted_layouts:
            return
        if layout.dtype not in self.accepted:
            self._check_dtype(layout.dtype)
            self.accepted.add(layout.dtype)
        note = " (a 3-vector is four wide)" if self.lanes == 3 else ""
        if self.has_row_rule and self.straddles_rows(layout):
            raise ValueError(
                f"each {self.element} has {self.size} bytes{note}, but a row of the tensor, of "
                f"shape {layout.shape}, has {layout.shape[-1] * layout.dtype.itemsize}; pad the "
                "rows, or pass tensor.reshape(-1) if the elements do run across them"
            )
        if layout.nbytes % self.size:
            raise ValueError(
                f"the tensor's {layout.nbytes} bytes are not a whole number of "
                f"{self.size}-byte {self.element} elements{note}"
            )
        if len(self.accepted_layouts) >= _MAX_LAYOUTS:
            self.accepted_layouts.clear()
            self.whole_layouts.clear()
        self.accepted_layouts.add(layout)
        # A view from byte 0 needs no sub-buffer, unless its buffer may overflow constant memory.
        if layout.nbytes and not (layout.offset or self.constant):
            self.whole_layouts.add(layout)

    def straddles_rows(self, layout: Layout) -> bool:
        """Whether an element would start in the middle of one row and end in another."""
        if len(layout.shape) < 2:
            return False
        row = layout.shape[-1] * layout.dtype.itemsize
        return bool(row % self.size and self.size % row)

    def _check_dtype(self, dtype: DType) -> None:
        if self.scalar is not None:
            if not self._holds(dtype):
                raise ValueError(
                    f"it points to {self.scalar}, but the tensor holds {dtype}; convert the data, "
                    f"or pass tensor.view(dtype) with dtype {self.scalar} to use its bytes as "
                    "they are"
                )
        elif self.alignment is not None and (reason := self._misfit(dtype, self.alignment)):
            raise ValueError(
                f"each {self.element} has {self.size} bytes{reason}, or pass "
                "tensor.view(np.uint8) to use its bytes as they are"
            )

    def _holds(self, dtype: DType) -> bool:
        assert self.scalar is not None
        if has_fields(dtype):
            # pyopencl.cltypes writes a vector as a record with one field for each lane.
            return dtype.itemsize in (self.size, _vector_size(self.scalar, self.lanes)) and all(
                dtype[name].base == self.scalar for name in dtype.names or ()
            )
        if dtype.kind == "c":
            is_pair = self.lanes == 2 or self.size == dtype.itemsize
            return is_pair and part_of_complex(dtype) == self.scalar
        if "b" in (dtype.kind, self.scalar.kind):
            return dtype.itemsize == self.scalar.itemsize
        return dtype == self.scalar

    def _misfit(self, dtype: DType, alignment: int) -> str | None:
        """Say why ``dtype`` cannot make up a type that is not built in."""
        if dtype.names is not None:
            # A record may be smaller than the type if it is a vector of pyopencl.cltypes, which can
            # be one field of a struct, or if the type is an array of several records.
            is_part = dtype.names[:1] == ("s0",) or self.type_name.endswith("]")
            if dtype.itemsize == self.size or (is_part and not self.size % dtype.itemsize):
                mismatch = self._find_mismatch(dtype)
                return mismatch and f", but the tensor's {mismatch}"
            return f", but the tensor's records have {dtype.itemsize}; {self._advise(dtype)}"
        # No field is wider than its struct's alignment, unless the struct is packed, which makes
        # the alignment 1. Unsigned integers are exempt, since they often carry raw bits.
        width = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
        if self.size % width or (1 < alignment < width and dtype.kind != "u"):
            return (
                f" and an alignment of {alignment}, so it is not made of the tensor's "
                f"{dtype.itemsize}-byte {dtype}; convert the data"
            )
        is_raw = dtype.kind == "u" or width == 1
        if self.struct is not None and not (is_raw or may_hold(self.struct, dtype)):
            return f", none of which belong to a {dtype}; convert the data"
        return None

    def _find_mismatch(self, dtype: DType) -> str | None:
        if self.struct is None or dtype.itemsize % self.struct.size:
            return None
        return find_mismatch(self.struct, dtype)

    def _advise(self, dtype: DType) -> str:
        """Say how to bring records of ``dtype`` to the struct's size."""
        fields = [(name, dtype[name]) for name in dtype.names or ()] if has_fields(dtype) else []
        padded = np.dtype(fields, align=True)
        if padded.itemsize == self.size and not dtype.isalignedstruct:
            return (
                "use np.dtype(..., align=True), which pads fields as C does, or "
                "pyopencl.tools.match_dtype_to_c_struct"
            )
        return (
            "give the dtype the struct's field types and offsets (a vector is aligned to its "
            "size, and a 3-vector is four wide); pyopencl.tools.match_dtype_to_c_struct finds them"
        )

    def _pack_vector(self, value: object) -> bytes:
        assert self.scalar is not None
        if isinstance(value, (np.generic, np.ndarray)):
            if value.dtype == self.scalar and value.shape == (self.lanes,):
                return value.tobytes().ljust(self.size, b"\0")
            is_padded = value.dtype.names is not None and self.lanes == 3
            value = value.tolist()
            value = value[:3] if is_padded else value
        if isinstance(value, (int, float, complex)) and self.lanes == 2 and self.scalar.kind == "f":
            if not isinstance(value, complex) and self.type_name not in _ALIASES:
                raise ValueError(f"it takes a complex number or 2 numbers, not {value!r}")
            value = (value.real, value.imag)
        if not isinstance(value, (tuple, list)) or len(value) != self.lanes:
            raise ValueError(f"it takes {self.lanes} numbers, not {value!r}")
        return b"".join(map(packer(self.scalar), value)).ljust(self.size, b"\0")

    def _pack_struct(self, value: object) -> bytes:
        if (
            not isinstance(value, (np.void, np.ndarray))
            or value.dtype.kind != "V"
            or value.size != 1
            or value.dtype.hasobject
        ):
            raise ValueError(
                f"it takes an np.void of {self.size} bytes, such as "
                f"np.array(fields, dtype)[()], not {value!r}"
            )
        if value.nbytes != self.size:
            raise ValueError(
                f"it has {self.size} bytes, but the value has {value.nbytes}; "
                f"{self._advise(value.dtype)}"
            )
        if value.dtype not in self.accepted:
            if mismatch := self._find_mismatch(value.dtype):
                raise ValueError(
                    f"the value's {mismatch}, or pass np.void(value.tobytes()) to use its bytes as "
                    "they are"
                )
            self.accepted.add(value.dtype)
        return bytes(np.asarray(value).astype(value.dtype.newbyteorder("=")).tobytes())


def check_grid(
    kernel: KernelInfo,
    device: int,
    max_items: Shape,
    sizes: tuple[object, object, object],
    round_up: bool = False,
) -> Grid:
    """Check a launch's global size, local size and offset, and return them as tuples."""

    def refuse(reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"cannot launch kernel {kernel.name}: {reason}")

    total = as_ints(sizes[0], "global_size")
    local = None if sizes[1] is None else as_ints(sizes[1], "local_size", minimum=1)
    offset = None if sizes[2] is None else as_ints(sizes[2], "global_offset")
    if not 1 <= len(total) <= 3:
        raise refuse(f"global_size {total} must have 1 to 3 dimensions")
    for name, other in (("local_size", local), ("global_offset", offset)):
        if other is not None and len(other) != len(total):
            raise refuse(f"{name} {other} and global_size {total} differ in length")
    items = 1
    for size, start in zip(total, offset or (0,) * len(total), strict=True):
        items *= size
        if max(items, size + start) >= 1 << 63:
            raise refuse(f"global_size {total} and its offset must stay below 2**63")
    if any(required := tuple(kernel.required_size)):
        local = local or required[: len(total)]
        if (*local, 1, 1)[:3] != required:
            raise refuse(f"local_size {local} is not its reqd_work_group_size {required}")
    if local is None and kernel.cuts_large_grids and items and max(total) >= 1 << 32:
        raise refuse(
            f"global_size {total} has 2**32 items or more on one axis, of which this driver may "
            "run only a part: launch pieces with global_offset, or let each item do more"
        )
    if local is not None:
        rounded = tuple(size + -size % group for size, group in zip(total, local, strict=True))
        if rounded != total and not round_up:
            raise refuse(
                f"global_size {total} is not a multiple of local_size {local}; if the kernel "
                "checks its bounds, pass round_up=True"
            )
        total = rounded
        most = kernel.max_group[device]
        if math.prod(local) > most or any(map(int.__gt__, local, max_items)):
            raise refuse(
                f"local_size {local} is too large: a work-group may have {most} items, "
                f"and at most {max_items} along each axis"
            )
    return Grid(total, local, offset, math.prod(total))
