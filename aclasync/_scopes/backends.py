"""Opening, replacing and closing the back end of a context."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from .. import _backend
from .._backend.protocol import Backend
from .._core.command import Command, Point
from .._core.errors import ClosedError
from .._core.lifetime import ScopeState
from .._engine.deadline import CloseDeadline
from .._engine.steps import Job, Once
from .._memory.staging import THREADS
from .._resources.queue_state import queue_of
from .._runtime.runtime import Runtime


async def open_backend(runtime: Runtime, make: Callable[[], Backend]) -> Backend:
    undo = partial(discard_backend, runtime)
    return await runtime.waiter.offload(runtime.driver_threads, "open the back end", make, undo)


def discard_backend(runtime: Runtime, backend: Backend) -> None:
    job = Job(runtime.driver_threads, partial(backend.close, ()))
    runtime.dispatcher.run_on_thread("close the back end", job)


def warm_up(runtime: Runtime) -> None:
    """On a worker, start the threads and get the staging memory ready."""
    runtime.dispatcher.workers.prestart(THREADS)
    if runtime.driver is not None:
        runtime.transfers.staging.prepare()


def replace_backend(runtime: Runtime, backend: Backend) -> Command:
    """Use ``backend`` from now on, and return the command that closes the old one."""
    closing = _detach(runtime)
    runtime.attach(backend)
    _reset_queues(runtime.root, len(backend.devices))
    return closing


def _reset_queues(scope: ScopeState, device_count: int) -> None:
    scope.device = scope.device if scope.device < device_count else 0
    queue_of(scope).reset(scope.device)
    for child in scope.children:
        _reset_queues(child, device_count)


def _backend_users(runtime: Runtime) -> list[Point]:
    """Return aclasync's own calls that use the back end. A compiler has a context of its own."""
    runtime.dispatcher.poll()  # This places those that were only posted.
    commands = [c for c in runtime.order.internal if c.place is not runtime.compilers]
    return [*commands, *runtime.dispatcher.points()]


def _detach(runtime: Runtime) -> Command:
    """Stop using the back end. Returns the command that closes it, after all its other users."""
    dispatcher, backend = runtime.dispatcher, runtime.backend
    host, staging = runtime.host, runtime.transfers.staging
    users = _backend_users(runtime)
    runtime.allocator.close()
    host.close()

    def close() -> None:
        with dispatcher.inbox.exclusive():
            try:
                backend.close(events)
            finally:
                dispatcher.keep_alive.clear()
                host.drop_memory()
                staging.close()

    events = dispatcher.take_events()
    command = Command(Once("close the back end", Job(runtime.driver_threads, close)))
    command.after, command.must_run = users, True
    dispatcher.place(command)
    return command


async def shut_down(
    runtime: Runtime,
    deadline: CloseDeadline,
    outcome: BaseException | None,
    errors: list[BaseException],
) -> BaseException | None:
    """Wait for all users of the back end, and close it if there is one."""
    dispatcher = runtime.dispatcher
    runtime.thread, runtime.closed = None, True
    deadline.extend()

    async def settle() -> None:
        while users := _backend_users(runtime):
            await runtime.waiter.wait_all(users, deadline)

    outcome = await deadline.wait_shielded(settle, outcome)
    if runtime.is_attached and not dispatcher.abandoned:
        was_sound = runtime.order.loss is None
        closing = _detach(runtime)
        outcome = await deadline.wait_shielded(settle, outcome)
        if closing.error is not None and was_sound:
            errors.append(closing.error)
    if runtime.is_attached and dispatcher.abandoned:
        runtime.allocator.close()
        runtime.host.close()
        _backend.keep_for_ever(runtime)
        if runtime.driver is not None:
            runtime.driver.abandon(dispatcher.left_running)
    for build in tuple(runtime.order.internal):
        dispatcher.finish(build, ClosedError("the context closed during the build"))
    dispatcher.watcher.stop()
    runtime.loop.close()
    return outcome
