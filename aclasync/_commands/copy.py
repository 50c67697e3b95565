"""Turns ``copyto`` and ``fill`` into commands."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from .._backend.protocol import Driver, Enqueue, Memory
from .._core.command import READ, REPLACE, Command, Use
from .._core.errors import InvalidArgumentError
from .._core.layout import Box, Layout
from .._core.types import NDArray
from .._core.values import packer
from .._memory.steps import Side, can_copy_directly, copy_steps, fill_steps, plan
from .._resources.array import Array, check_array
from .hosttask import make_host_task


def _command(channel: Any, label: str, uses: tuple[Use, ...], *arrays: Array) -> Command:
    holds = {channel: None} | {life: None for array in arrays for life in array._lives}
    return Command(label, None, None, uses, holds, channel.owner)


def _give_to_driver(channel: Any, command: Command, run: Callable[..., Any] | None) -> None:
    command.run, command.lane, command.waits_for_completion = (
        run,
        channel.lane or channel.take_lane(),
        False,
    )


def make_copy(channel: Any, dst: Any, src: Any) -> Command:
    runtime = channel.runtime
    target, source = check_array(dst, "dst"), check_array(src, "src")
    uses = (source._use(runtime, READ), target._use(runtime, REPLACE))
    if target.shape != source.shape or target.dtype != source.dtype:
        raise InvalidArgumentError(
            f"cannot copy {source._life.label}, {source.shape} of {source.dtype}, to "
            f"{target._life.label}, {target.shape} of {target.dtype}: copyto converts nothing, "
            "but reshape() and view() can make them agree"
        )
    label = f"copy of {source._life.label} to {target._life.label}"
    command = _command(channel, label, uses, target, source)
    if not target.nbytes:
        return command
    to, at = (target._storage.memory, target._layout), (source._storage.memory, source._layout)
    driver: Driver | None = runtime.driver
    if driver is None:
        command.run = target._mover(source._layout.over(at[0].host), up=True)
    elif not (to[0].is_copyable and at[0].is_copyable):
        command.run = make_host_task(channel, _assign, [source], [target]).run
    elif not can_copy_directly(to, at):
        _give_to_driver(channel, command, None)
        plan(runtime.allocator, command, partial(_through_scratch, driver, to, at), [target.nbytes])
    elif len(steps := list(islice(copy_steps(driver, to, at), 2))) == 1:
        _give_to_driver(channel, command, steps[0])
    else:
        _give_to_driver(channel, command, None)
        plan(runtime.allocator, command, lambda buffers: copy_steps(driver, to, at))
    return command


def _assign(source: NDArray, target: NDArray) -> None:
    target[...] = source.copy()  # they may overlap


def _through_scratch(
    driver: Driver, to: Side, at: Side, buffers: list[Memory]
) -> Iterator[Enqueue]:
    middle = (buffers[0], Layout(to[1].shape, to[1].dtype))
    yield from copy_steps(driver, middle, at)
    yield from copy_steps(driver, to, middle)


def make_fill(channel: Any, tensor: Any, value: Any) -> Command:
    target = check_array(tensor, "what is filled")
    use = target._use(channel.runtime, REPLACE)
    layout, memory = target._layout, target._storage.memory
    # An image, or a region of one, also takes a value for each channel.
    is_colour = isinstance(value, (tuple, list, np.ndarray)) and layout.dtype.names is None
    parts = list(value) if is_colour and getattr(value, "ndim", None) != 0 else [value]
    try:
        if len(parts) != 1 and (len(parts),) != layout.shape[-1:]:
            raise ValueError("it takes one value, or one for each place on its last axis")
        pattern = b"".join(map(packer(layout.dtype), parts))
    except ValueError as error:
        raise InvalidArgumentError(
            f"cannot fill {target._life.label}, of {layout.dtype}, with {value!r}: {error}"
        ) from None
    command = _command(channel, f"fill of {target._life.label}", (use,), target)
    if not layout.nbytes:
        return command
    driver = channel.runtime.driver
    if driver is not None and memory.row is None and layout.dense:
        steps = fill_steps(driver, memory, Box(layout.offset, layout.nbytes), pattern)
        if steps:
            _give_to_driver(channel, command, steps[0])
            if len(steps) > 1:
                plan(channel.runtime.allocator, command, lambda buffers: steps)
            return command
    row = np.frombuffer(pattern, layout.dtype).reshape(() if len(parts) == 1 else -1)
    command.run = target._mover(np.broadcast_to(row, layout.shape), up=True)
    return command
