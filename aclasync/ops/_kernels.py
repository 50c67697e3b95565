"""Builds the kernels of a scope, gives them their geometry, and launches them."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Awaitable, Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import pyopencl as cl
import sniffio
import trio
from numpy.typing import NDArray

from .. import BuildError, Event, InvalidArgumentError, Kernel, Scope
from ._addresses import NUMBERS_TOGETHER, Source
from ._arithmetic import fits
from ._source import Device

P = TypeVar("P")

_MAX_PLANS = 512  # A table of plans is emptied when it has this many. A scope keeps its kernels.
TURN = 200e-6  # seconds
_turn_ends = 0.0


class Launch(NamedTuple):
    """A kernel's source with its geometry. It belongs to no scope."""

    source: Source
    geometry: Sequence[NDArray[np.integer[Any]]]
    items: int
    group: int

    def run(self, shelf: Shelf, operands: Mapping[str, Any], *own: object) -> Event:
        """``own`` are the arguments that follow those of the operands."""
        source, geometry, items, group = self
        kernel, args = shelf.kernels[source.code], [operands[each[0]] for each in source.arguments]
        try:
            return shelf.scope.launch(
                kernel, *args, *own, *geometry, global_size=items, local_size=group
            )
        except InvalidArgumentError as error:
            for name, _, dtype in source.arguments:
                number = operands[name]
                if type(number) is int and dtype.kind in "iu" and not fits(number, dtype):
                    raise InvalidArgumentError(
                        f"{error}; a Python int takes the type of what it meets, so pass {name} as "
                        "an np.int64, an np.uint64 or a float"
                    ) from None
            raise


def with_geometry(source: Source, numbers: Mapping[str, int], groups: int, group: int) -> Launch:
    values = [numbers[name] for name in source.numbers]
    values += [0] * (-len(values) % NUMBERS_TOGETHER)
    vectors = np.array(values, np.int64 if source.wide else np.int32).reshape(-1, NUMBERS_TOGETHER)
    return Launch(source, tuple(vectors), groups * group, group)


class Shelf:
    """What one scope keeps until it closes. A *plan* has the launches for one form of a call."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.device = describe(scope.cl_device)
        self.kernels: dict[str, Kernel] = {}  # by their source
        self.plans: dict[object, Any] = {}  # It has the kernels for these.

    async def plan(self, key: object, make: Callable[..., Awaitable[P]], *args: object) -> P:
        """Return what ``make(builder, *args)`` does, or did for another scope.

        Each item of a stream has a new scope, and planning takes longer than a small item.
        """
        plan, limits = _known.get((self.device, key), (None, None))
        if limits is None or not await self._has_limits(limits):
            plan = await make(builder := Builder(self), *args)
            _keep(_known, (self.device, key), (plan, builder.limits))
        _keep(self.plans, key, plan)
        return cast("P", plan)

    async def _has_limits(self, limits: Mapping[str, int]) -> bool:
        for code, limit in limits.items():
            if (await self.build(code)).max_work_group_size != limit:
                return False
        return True

    async def build(self, code: str) -> Kernel:
        if code not in self.kernels:
            program = await self.scope.build(code)
            (name,) = program
            if self.kernels.setdefault(code, kernel := program[name]) is not kernel:
                program.close_soon()  # Another task has built the same meanwhile.
        return self.kernels[code]


class Builder:
    """Builds the kernels of one plan, and notes all that the plan has learnt from those."""

    def __init__(self, shelf: Shelf) -> None:
        self.device = shelf.device
        self.limits: dict[str, int] = {}  # Each source has the largest group of its kernel.
        self._shelf = shelf

    async def group_for(self, source: Source, best: int, texts: Sequence[str]) -> int:
        """Return the size of a work-group. ``texts`` are the user's, for an error."""
        try:
            kernel = await self._shelf.build(source.code)
        except BuildError as error:
            shown = "\n".join(textwrap.indent(text, "    ") for text in texts)
            raise BuildError(f"cannot compile:\n{shown}\n{error.log}", error.log) from None
        self.limits[source.code] = limit = kernel.max_work_group_size
        return min(best, 1 << limit.bit_length() - 1)


_shelves: dict[Scope, Shelf] = {}
_known: dict[object, tuple[object, Mapping[str, int]]] = {}  # Each plan has its builder's limits.


def shelf_of(scope: Scope) -> Shelf:
    if not isinstance(scope, Scope):
        raise InvalidArgumentError(f"ops takes a scope first, not {type(scope).__name__}")
    if (shelf := _shelves.get(scope)) is None:
        shelf = _shelves[scope] = Shelf(scope)
        scope.on_close(lambda: _shelves.pop(scope, None))
    return shelf


def _keep(plans: dict[object, Any], key: object, plan: object) -> None:
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plans[key] = plan


@functools.lru_cache
def describe(device: cl.Device) -> Device:
    return Device(bool(device.type & cl.device_type.CPU), "cl_khr_fp64" in device.extensions)


def checkpoint() -> Awaitable[None]:
    """Be a point of cancellation, and yield once in a turn, as the calls of a scope do."""
    global _turn_ends
    lowlevel: Any = trio.lowlevel
    if sniffio.current_async_library() != "trio":
        import anyio.lowlevel as lowlevel  # Only programs on asyncio need to have it.
    if (now := perf_counter()) < _turn_ends:
        return cast("Awaitable[None]", lowlevel.checkpoint_if_cancelled())
    _turn_ends = now + TURN
    return cast("Awaitable[None]", lowlevel.checkpoint())
