"""One `Context` for each worker of a ``distributed`` cluster. Needs ``aclasync[dask]``.

The context lives in a task on the worker's own event loop. Dask runs its tasks on threads, and
`run` carries their work over to that loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import itertools
import os
import socket
import threading
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

from distributed import Status, Worker, WorkerPlugin, get_worker

from . import (
    Context,
    InvalidArgumentError,
    InvalidObjectStateError,
    Scope,
    Target,
    UnsupportedTargetError,
    devices,
)

__all__ = ["ContextPlugin", "run", "shared"]

T = TypeVar("T")

# By worker id, since the workers of one process may be given one plugin object.
_keepers: dict[str, _Keeper] = {}


class ContextPlugin(WorkerPlugin):
    """Opens a context on every worker: ``client.register_plugin(ContextPlugin())``.

    The workers of a machine get different devices, and share them evenly if there are too few.
    A worker that replaces a dead one gets the device that became free.

    Args:
        prepare: ``await prepare(context)`` runs once on each worker, to build programs or upload
            constants. Tasks get its result from `shared`.
        device: Part of the name of the devices to use, or of their platform. By default the
            worker's ``PYOPENCL_CTX``, else the devices of the same kind as the best one.
        options: Further arguments for `Context`.
    """

    name = "aclasync"

    def __init__(
        self,
        prepare: Callable[[Context], Awaitable[object]] | None = None,
        *,
        device: str | None = None,
        **options: Any,
    ) -> None:
        if prepare is not None and not callable(prepare):
            raise InvalidArgumentError(f"prepare must be an async function, not {prepare!r}")
        if device is not None and not isinstance(device, str):
            raise InvalidArgumentError(f"device must be part of a name, not {device!r}")
        # An unopened context checks the arguments here, rather than on every worker.
        self._needs_device = Context(device=device, **options).target is Target.OPENCL
        self._prepare = prepare
        self._device = device
        self._options = options
        self._token = uuid.uuid4().hex

    async def setup(self, worker: Worker) -> None:
        """Open the worker's context. Dask calls this."""
        if worker.id in _keepers:
            raise InvalidObjectStateError("this worker has a ContextPlugin under another name")
        _keepers[worker.id] = keeper = _Keeper(self)
        await keeper.wait_open()

    async def teardown(self, worker: Worker) -> None:
        """Close it, cancelling the work in it if the worker is closing. Dask calls this."""
        if worker.id in _keepers and _keepers[worker.id].plugin is self:
            await _keepers.pop(worker.id).close(cancel=worker.status is Status.closing)

    def _candidates(self) -> list[Any]:
        """Return the devices to spread workers over. ``None`` leaves the choice to `Context`."""
        if not self._needs_device or (self._device is None and os.environ.get("PYOPENCL_CTX")):
            return [None]
        available = devices()
        if self._device is None:
            kinds = [(device.platform, device.type) for device in available]
            return [d for d in available if (d.platform, d.type) == kinds[0]] or [None]
        part = self._device.lower()
        if found := [d for d in available if part in f"{d.name}\n{d.platform.name}".lower()]:
            return found
        names = ", ".join(repr(device.name) for device in available) or "none"
        raise UnsupportedTargetError(f"no device matches {self._device!r}; this worker has {names}")


def run(fn: Callable[..., Awaitable[T]], /, *args: Any, reserve: int = 0, **kwargs: Any) -> T:
    """In a Dask task, return ``await fn(scope, *args, **kwargs)`` from the worker's context.

    ``scope`` is a new child scope with ``reserve``, and ends with the call: return NumPy arrays,
    not tensors. ``fn`` runs on the worker's event loop, so it must not block.
    """
    keeper = _find_keeper()
    return keeper.from_thread(keeper.in_scope(lambda scope: fn(scope, *args, **kwargs), reserve))


def shared() -> Any:
    """In a Dask task, return what the plugin's ``prepare`` returned on this worker."""
    keeper = _find_keeper()
    return keeper.from_thread(keeper.wait_open())


def _find_keeper() -> _Keeper:
    try:
        worker = get_worker()
    except ValueError:
        worker = None
    if worker is None or worker.thread_id == threading.get_ident():  # the loop would deadlock
        raise InvalidObjectStateError(
            "aclasync.dask.run and shared work only in a task of a distributed worker, and not "
            "in an async function: make the task a plain `def`, and pass on what shared() returns"
        )
    if (keeper := _keepers.get(worker.id)) is None:
        raise InvalidObjectStateError(
            "this worker has no context: call client.register_plugin(ContextPlugin()) first"
        )
    return keeper


class _Keeper:
    """The one task that enters and leaves a worker's context."""

    def __init__(self, plugin: ContextPlugin) -> None:
        self.plugin = plugin
        self._loop = asyncio.get_running_loop()
        self._opened = asyncio.Event()
        self._released = asyncio.Event()
        self._cancel = False
        self._task = asyncio.create_task(self._keep())
        self._task.add_done_callback(lambda _: self._opened.set())

    async def _keep(self) -> None:
        plugin = self.plugin
        candidates = await asyncio.to_thread(plugin._candidates)
        with _lowest_free_number(plugin._token) as number:
            device = candidates[number % len(candidates)]
            async with Context(device=device, **plugin._options) as self._context:
                self._shared = await plugin._prepare(self._context) if plugin._prepare else None
                self._opened.set()
                await self._released.wait()
                if self._cancel:
                    self._context.cancel_scope.cancel()

    async def wait_open(self) -> object:
        """Return what ``prepare`` returned, or raise what ended the context."""
        await self._opened.wait()
        if self._task.done():
            self._task.result()
            raise InvalidObjectStateError("this worker's context has closed")
        return self._shared

    async def in_scope(self, fn: Callable[[Scope], Awaitable[T]], reserve: int) -> T:
        await self.wait_open()
        async with self._context.open_scope(reserve=reserve) as scope:
            return await fn(scope)
        raise InvalidObjectStateError("the function cancelled its scope, and so has no result")

    def from_thread(self, call: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()

    async def close(self, *, cancel: bool) -> None:
        if self._task.done() and not hasattr(self, "_shared"):
            return  # it never opened, and setup has raised the reason
        self._cancel = cancel
        self._released.set()
        await self._task


@contextlib.contextmanager
def _lowest_free_number(token: str) -> Iterator[int]:
    """Hold the lowest number that nobody on this machine holds for ``token``.

    The claim is the name of a socket that never listens. Linux frees such a name however its
    process ends, and no file is left behind.
    """
    with socket.socket(socket.AF_UNIX) as claim:
        for number in itertools.count():
            try:
                claim.bind(f"\0aclasync-{token}-{number}")
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        yield number
