"""Builds the kernels of a scope, gives them their geometry, and launches them."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Awaitable, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import pyopencl as cl
import sniffio
import trio

from .. import BuildError, Event, InvalidArgumentError, Kernel, Scope
from ._addresses import NUMBERS_TOGETHER, Source
from ._arithmetic import fits
from ._source import Device

_MAX_PLANS = 512  # A scope forgets its plans when it has this many, but keeps its kernels.
TURN = 200e-6  # seconds
_turn_ends = 0.0


class Built(NamedTuple):
    kernel: Kernel
    group: int
    source: Source


class Launch(NamedTuple):
    """A kernel that has its geometry."""

    kernel: Kernel
    items: int
    group: int
    source: Source

    def run(self, scope: Scope, operands: Mapping[str, Any], *own: object) -> Event:
        """``own`` are the arguments that follow those of the operands."""
        kernel, items, group, source = self
        args = [operands[each[0]] for each in source.arguments]
        try:
            return scope.launch(kernel, *args, *own, global_size=items, local_size=group)
        except InvalidArgumentError as error:
            for name, _, dtype in source.arguments:
                number = operands[name]
                if type(number) is int and dtype.kind in "iu" and not fits(number, dtype):
                    raise InvalidArgumentError(
                        f"{error}; a Python int takes the type of what it meets, so pass {name} as "
                        "an np.int64, an np.uint64 or a float"
                    ) from None
            raise


class Shelf:
    """What one scope keeps until it closes. A *plan* has the launches for one form of a call."""

    def __init__(self, scope: Scope) -> None:
        self.device = describe(scope.cl_device)
        self.plans: dict[object, Any] = {}
        self._built: dict[str, Built] = {}

    def keep(self, key: object, plan: Any) -> Any:
        if len(self.plans) >= _MAX_PLANS:
            self.plans.clear()
        self.plans[key] = plan
        return plan

    async def build(self, scope: Scope, source: Source, group: int, texts: Sequence[str]) -> Built:
        """``group`` is the best size of a work-group. ``texts`` are the user's, for an error."""
        if (built := self._built.get(source.code)) is not None:
            return built._replace(source=source)
        try:
            program = await scope.build(source.code)
        except BuildError as error:
            shown = "\n".join(textwrap.indent(text, "    ") for text in texts)
            raise BuildError(f"cannot compile:\n{shown}\n{error.log}", error.log) from None
        (kernel,) = program.kernels.values()
        built = Built(kernel, min(group, 1 << kernel.max_work_group_size.bit_length() - 1), source)
        if (kept := self._built.setdefault(source.code, built)) is not built:
            program.close_soon()  # Another task has built the same meanwhile.
        return kept

    def clear(self) -> None:
        self.plans.clear()
        self._built.clear()


_shelves: WeakKeyDictionary[Scope, Shelf] = WeakKeyDictionary()


def shelf_of(scope: Scope) -> Shelf:
    if not isinstance(scope, Scope):
        raise InvalidArgumentError(f"ops takes a scope first, not {type(scope).__name__}")
    if (shelf := _shelves.get(scope)) is None:
        shelf = _shelves[scope] = Shelf(scope)
        scope.on_close(shelf.clear)  # A kernel may lead back to its scope, and so keep it alive.
    return shelf


def with_geometry(built: Built, numbers: Mapping[str, int], groups: int) -> Launch:
    values = [numbers[name] for name in built.source.numbers]
    values += [0] * (-len(values) % NUMBERS_TOGETHER)
    vectors = {
        f"acl_geometry{start // NUMBERS_TOGETHER}": values[start : start + NUMBERS_TOGETHER]
        for start in range(0, len(values), NUMBERS_TOGETHER)
    }
    return Launch(built.kernel.bind(**vectors), groups * built.group, built.group, built.source)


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
