"""Turns a kernel call into a command: the check and conversion of each argument."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import index
from typing import Any

import numpy as np

from .._backend import opencl
from .._backend.protocol import Enqueue, Memory, Window
from .._core.command import READ, UPDATE, Command, Use
from .._core.errors import AclError, InvalidArgumentError
from .._core.layout import Box
from .._core.signature import IMAGE, LOCAL, POINTER, VALUE, Grid, Parameter
from .._core.types import Local
from .._memory.runtime import Runtime
from .._memory.steps import plan
from .._resources.array import Region
from .._resources.image import Image, Sampler
from .._resources.program import Kernel
from .._resources.resource import Lifetime
from .._resources.tensor import Tensor


class _Bounce:
    """A view that is off the device's alignment, so that the kernel gets a copy of it."""

    __slots__ = ("use",)

    def __init__(self, use: Use) -> None:
        self.use = use


def make_launch(
    channel: Any, kernel: Kernel, args: Sequence[Any], sizes: tuple[Any, Any, Any, int]
) -> Command:
    """Check a launch on the queue whose lifetime is ``channel``. This is the hottest path."""
    runtime, parameters = channel.runtime, kernel._parameters
    if kernel._life.state or kernel._life.runtime is not runtime:
        kernel._life.check(runtime)
    if len(args) != len(parameters):
        raise InvalidArgumentError(
            f"{kernel._signature()} takes {len(parameters)} arguments, but got {len(args)}"
        )
    try:
        grid = kernel._grids[sizes]
        if type(sizes[0]) is not int or sizes[1] is not None or sizes[2] is not None:
            # 4.0 equals 4, and so finds its entry. For what is no integer, index() raises.
            for size in sizes:
                if type(size) is tuple:
                    for number in size:
                        index(number)
                elif size is not None:
                    index(size)
    except (KeyError, TypeError):
        grid = kernel._grid(sizes)
    values: list[Any] = []
    uses: list[Use] = []
    holds: dict[Lifetime, None] = {channel: None, kernel._life: None}
    unusual = bool(kernel._cold)
    try:
        for parameter, arg in zip(parameters, args):  # noqa: B905
            if parameter.kind == VALUE:
                values.append(parameter.pack(arg))
                continue
            if type(arg) is Tensor and parameter.kind == POINTER:
                storage, layout = arg._storage, arg._layout
                # This is a short cut for the tensors that `_bind_tensor` would pass as they are.
                if (
                    storage.plain
                    and storage.runtime is runtime
                    and not (storage.state or layout.offset or parameter.constant)
                    and layout.dtype in parameter.accepted
                    and (nbytes := layout.nbytes)
                    and not nbytes % parameter.size
                    and not (parameter.has_row_rule and parameter.straddles_rows(layout))
                ):
                    reads, updates = arg._uses or arg._remember_uses()
                    uses.append(reads if parameter.read_only else updates)
                    holds[storage] = None
                    values.append(storage.memory)
                    continue
            values.append(_bind(runtime, sizes[3], parameter, arg, uses, holds))
            unusual = True
    except ValueError as error:
        if isinstance(error, AclError) and not isinstance(error, InvalidArgumentError):
            raise
        raise InvalidArgumentError(
            f"argument {len(values)} of kernel {kernel.name}, `{parameter.text}`: {error}"
        ) from None
    run = partial(runtime.driver.launch, kernel._handle, values, grid)
    lane = channel.lane or channel.take_lane()
    command = Command(kernel._label, run, lane, uses, holds, channel.owner, False)
    if unusual:
        kernel._check_local_memory(sum([v for v in values if type(v) is int]), sizes[3])
        if sizes[3] in kernel._cold or any(type(value) is _Bounce for value in values):
            _plan(runtime, command, kernel, values, grid)
    if 0 in grid[0]:
        command.run, command.waits_for_completion = None, True
    return command


def _bind(
    runtime: Runtime,
    device: int,
    parameter: Parameter,
    arg: Any,
    uses: list[Use],
    holds: dict[Lifetime, None],
) -> Any:
    """Return the value for any argument but a number, and note what it uses and holds."""
    given = type(arg).__name__
    if parameter.kind == LOCAL:
        if (nbytes := arg.nbytes if isinstance(arg, Local) else opencl.local_size(arg)) is None:
            raise ValueError(f"it takes aclasync.Local(nbytes), not {given}")
        return nbytes
    if parameter.kind == POINTER:
        if arg is None:
            return None
        if not isinstance(arg, Tensor):
            hints = {np.ndarray: "; upload() it first", Region: "; copyto() it into one first"}
            raise ValueError(f"it takes a tensor or None, not {given}{hints.get(type(arg), '')}")
        use = arg._use(runtime, READ if parameter.read_only or arg._readonly else UPDATE)
        uses.append(use)
        holds[arg._storage] = None
        return _bind_tensor(runtime, device, parameter, arg, use)
    if parameter.kind == IMAGE:
        if not isinstance(arg, Image) or parameter.type_name not in (arg.kind, "image_t"):
            given = f"an {arg.kind}" if isinstance(arg, Image) else given
            raise ValueError(f"it takes an image of that kind, not {given}")
        uses.append(arg._use(runtime, READ if parameter.read_only else UPDATE))
        holds.update(dict.fromkeys(arg._lives))
        return arg._handle
    if not isinstance(arg, Sampler):
        raise ValueError(f"it takes a sampler, not {given}")
    arg._life.check(runtime)
    holds[arg._life] = None
    return arg._handle


def _bind_tensor(runtime: Runtime, device: int, parameter: Parameter, arg: Tensor, use: Use) -> Any:
    storage, layout = arg._storage, arg._layout
    parameter.check_elements(layout)
    if parameter.constant and layout.nbytes > (most := runtime.devices[device].constant_memory):
        raise ValueError(f"the device has {most} bytes of constant memory, not {layout.nbytes}")
    if not layout.nbytes:
        return None
    if layout.offset % runtime.alignment or storage.skew % (parameter.size & -parameter.size):
        return _Bounce(use)
    # A view that starts at 0 needs no sub-buffer, unless its base might overflow constant memory.
    if layout.nbytes == storage.layout.nbytes or not (layout.offset or parameter.constant):
        return storage.memory
    return Window(storage.memory, layout.offset, layout.nbytes)


def _plan(
    runtime: Runtime, command: Command, kernel: Kernel, values: list[Any], grid: Grid
) -> None:
    """Put copies to and from aligned buffers around the launch."""
    driver, device = runtime.need_driver("launch"), command.lane.kind[0]
    modes: dict[tuple[Any, int, int], int] = {}  # the same view, given twice, gets one copy
    for value in values:
        if type(value) is _Bounce:
            modes[value.use[:3]] = modes.get(value.use[:3], READ) | value.use[3]
    for (storage, lo, hi), mode in modes.items():
        for other, a, b, how in command.uses:
            overlaps = other is storage and a < hi and lo < b and (a, b) != (lo, hi)
            if overlaps and mode == how == UPDATE:
                raise InvalidArgumentError(
                    f"kernel {kernel.name} writes two overlapping views of {storage.label}, and "
                    "one starts off the device's alignment, so it is copied: pass one view and an "
                    "offset, or mark an input with readonly()"
                )

    def launch(values: list[Any], queue: Any, after: Any) -> Any:
        event = driver.launch(kernel._handle, values, grid, queue, after)
        kernel._cold.discard(device)
        return event

    def make_steps(buffers: list[Memory]) -> list[Enqueue]:
        copies = dict(zip(modes, buffers, strict=True))
        bound = [copies[value.use[:3]] if type(value) is _Bounce else value for value in values]
        before: list[Enqueue] = []
        after: list[Enqueue] = []
        for (storage, lo, hi), buffer in copies.items():
            view, copy = (storage.memory, Box(lo, hi - lo)), (buffer, Box(0, hi - lo))
            before.append(partial(driver.copy, *copy, *view))
            if modes[storage, lo, hi] == UPDATE:
                after.append(partial(driver.copy, *view, *copy))
        return [*before, partial(launch, bound), *after]

    plan(
        runtime.allocator,
        command,
        make_steps,
        [hi - lo for _, lo, hi in modes],
        lambda: device in kernel._cold,
    )
