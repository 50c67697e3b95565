"""Plain public values, and the checks of plain arguments."""

from __future__ import annotations

import enum
import operator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from .errors import InvalidArgumentError

# A bare np.generic would mean np.generic[Any]. The quotes are for NumPy versions in which the class
# cannot be subscripted.
NDArray: TypeAlias = "npt.NDArray[np.generic[object]]"
DType: TypeAlias = "np.dtype[np.generic[object]]"
Shape: TypeAlias = tuple[int, ...]

KIB = 1 << 10
MIB = 1 << 20


class Target(enum.Enum):
    """Where a context keeps its tensors."""

    CPU = "cpu"
    """Host memory and host tasks, with no driver."""
    OPENCL = "opencl"
    """An OpenCL device."""


class ExecutionMode(enum.Enum):
    """When a context starts its threads and pins its staging memory."""

    FAST_RERUN = "fast_rerun"
    """As it opens."""
    FAST_START = "fast_start"
    """At first use."""


@dataclass(frozen=True, slots=True)
class Local:
    """The argument for a ``__local`` pointer: ``nbytes`` for each work-group."""

    nbytes: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "nbytes", as_int(self.nbytes, "the size of Local", minimum=1))


@dataclass(frozen=True, slots=True)
class Statistics:
    """A snapshot of a context, from `Context.statistics`."""

    bytes_in_use: int
    """The bytes asked for by the tensors and images on the device, and by temporary copies."""
    bytes_pooled: int
    """Device memory that is not yet back with the driver, though nothing asked for it."""
    bytes_reserved: int
    """Memory that scopes have reserved and are not using."""
    peak_bytes: int
    """The most that `bytes_in_use` and `bytes_pooled` have ever come to together."""
    memory_limit: int
    """The limit that was given, or else the device's memory."""
    bytes_pinned: int
    """Host memory that is pinned."""
    bytes_recycled: int
    """Host memory that waits to be used for another result."""
    bytes_staged: int
    """How much has moved through staging blocks so far."""
    live_resources: int
    """The same as `Context.refcount`."""
    open_scopes: int
    """Scopes that are open below the context."""
    waiting_scopes: int
    """Scopes that wait for their ``reserve``."""
    pending_commands: int
    """Commands that are held or running, open maps included."""
    threads: int
    """Worker threads that were started."""
    bytes_spilled: int
    """Tensors that are on the host, or on their way, within ``spill_limit``."""
    bytes_set_aside: int
    """Tensors that are on the host for a moment, because a stream ran ahead or to shed slack."""


def index_or_none(value: object) -> int | None:
    """Return the integer that ``value`` stands for as an index, if it stands for one."""
    try:
        return operator.index(value) if hasattr(value, "__index__") else None
    except TypeError:  # Every array has the method, but it works only for a single integer.
        return None


def as_int(value: object, what: str, *, minimum: int = 0) -> int:
    """Return ``value`` as an ``int``, or refuse it."""
    number = value if type(value) is int else index_or_none(value)
    if number is None:
        raise InvalidArgumentError(f"{what} must be an integer, not {value!r}")
    if number < minimum:
        raise InvalidArgumentError(f"{what} must be at least {minimum}, not {number}")
    return number


def as_priority(value: object) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise InvalidArgumentError(f"priority must be an integer, not {value!r}")
    return operator.index(value)  # type: ignore[arg-type]


def as_ints(value: object, what: str, *, minimum: int = 0) -> Shape:
    """Return one integer, or a sequence of them, as a tuple."""
    if isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim):
        what = f"each number in {what}"
        return tuple([as_int(n, what, minimum=minimum) for n in value])
    return (as_int(value, what, minimum=minimum),)


def format_bytes(nbytes: int) -> str:
    """Write a size exactly, and also in MiB where that helps."""
    if MIB <= nbytes < 1 << 64:
        return f"{nbytes} bytes ({nbytes / MIB:.1f} MiB)"
    return f"{nbytes} bytes"
