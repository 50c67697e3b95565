"""Turns ``run_host`` into a command."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._core.command import READ, UPDATE, Command
from .._core.errors import InvalidArgumentError
from .._core.layout import Layout
from .._core.types import NDArray
from .._memory.runtime import Runtime
from .._memory.transfer import Transfer
from .._resources.array import Array, check_array
from .._resources.resource import check_callback
from .._resources.storage import Storage


def make_host_task(channel: Any, fn: Callable[..., object], reads: Any, writes: Any) -> Command:
    runtime = channel.runtime
    check_callback(fn, "a host task")
    inputs, outputs = _arrays(reads, "reads"), _arrays(writes, "writes")
    uses = [array._use(runtime, READ) for array in inputs]
    uses += [array._use(runtime, UPDATE) for array in outputs]
    holds = {channel: None} | {life: None for array in inputs + outputs for life in array._lives}
    label = f"host task {getattr(fn, '__name__', type(fn).__name__)}"
    run = partial(_start, runtime, fn, inputs, outputs)
    return Command(label, run, None, uses, holds, channel.owner)


def _arrays(value: Any, what: str) -> list[Array]:
    if isinstance(value, (Array, np.ndarray)) or not isinstance(value, Iterable):
        value = [value]
    return [check_array(item, f"each of {what}") for item in value]


def _start(
    runtime: Runtime, fn: Any, inputs: list[Array], outputs: list[Array], command: Command
) -> None:
    """On the loop, find host memory for each operand; then have a thread do the rest."""
    downloads: list[Transfer] = []
    mirrors = _mirror_aliases(runtime, inputs + outputs, outputs)
    views, uploads = [], []
    for index, array in enumerate(inputs + outputs):
        storage, layout = array._storage, array._layout
        if storage.memory.host is not None:
            view = storage.view(layout)
        else:
            if storage in mirrors and layout.nbytes:
                start, mirror = mirrors[storage]
                moved = Layout(layout.shape, layout.dtype, layout.offset - start, layout.strides)
                view = moved.over(mirror)
            else:
                view = runtime.host.empty(layout)
            downloads.append(_transfer(storage, layout, view, up=False))
        views.append(view.view())
        if index < len(inputs):
            views[-1].flags.writeable = False
        elif storage.memory.host is None:
            uploads.append(_transfer(storage, layout, view, up=True))
    run = partial(_run, runtime.transfers.run, fn, views, downloads, uploads)
    runtime.dispatcher.route(command, runtime.host_tasks, run)


def _mirror_aliases(
    runtime: Runtime, arrays: Sequence[Array], outputs: Sequence[Array]
) -> dict[Storage, tuple[int, NDArray]]:
    """Give operands that overlap one host copy, so that they alias as in shared memory."""
    mirrors = {}
    for storage in {array._storage for array in outputs if array._storage.memory.host is None}:
        spans = sorted(
            (array._layout.offset, array._layout.end)
            for array in arrays
            if array._storage is storage and array.nbytes
        )
        if any(later[0] < earlier[1] for earlier, later in itertools.pairwise(spans)):
            start, end = spans[0][0], max(end for _, end in spans)
            mirrors[storage] = (start, runtime.host.empty(Layout((end - start,), np.dtype("u1"))))
    return mirrors


def _transfer(storage: Storage, layout: Layout, array: NDArray, *, up: bool) -> Transfer:
    return Transfer(storage.memory, layout, storage.device, array, up)


def _run(
    move: Callable[[Transfer], None],
    fn: Any,
    views: list[NDArray],
    downloads: list[Transfer],
    uploads: list[Transfer],
) -> None:
    try:
        for transfer in downloads:
            move(transfer)
        if inspect.iscoroutine(result := fn(*views)):
            result.close()
            raise InvalidArgumentError("a host task runs on a thread, so it cannot be async")
        for transfer in uploads:
            move(transfer)
    finally:
        while views:
            views.pop().flags.writeable = False
