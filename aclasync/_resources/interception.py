"""How a call finds out that its task is being recorded, and so must be noted down or refused."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from .._core.errors import InvalidArgumentError
from .._core.layout import Layout
from .._core.lifetime import Lifetime, ScopeState
from .._core.types import NDArray
from .._memory.storage import Storage
from .._runtime.runtime import Runtime
from .caller import caller
from .view import View

# Tasks that the recorded function starts inherit this, which is how their calls are noticed.
_current: ContextVar[Interceptor | None] = ContextVar("aclasync recorder", default=None)


def recorded_line() -> str:
    """Return the file and line that the function which is being recorded has come to."""
    return str(caller(("aclasync.", "numpy.")))


def cannot_record(reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"the function cannot be recorded: {reason}")


class Interceptor:
    """What resources need of a `Recorder`."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.task: object = None  # It is None unless the function is running.
        self.refusal: InvalidArgumentError | None = None  # the first, in case the function hides it

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        self.task, token = self.runtime.loop.task(), _current.set(self)
        self.runtime.recorders += 1
        try:
            yield
        finally:
            self.runtime.recorders -= 1
            self.task = None
            _current.reset(token)

    def refuse(self, what: str) -> InvalidArgumentError:
        """Return the error for a function that does ``what``."""
        error = cannot_record(f"at {recorded_line()} it {what}")
        self.refusal = self.refusal or error
        return error

    def new_tensor(self, owner: ScopeState, layout: Layout, name: object, allocate: bool) -> View:
        raise NotImplementedError

    def allocate(self, storage: Storage) -> None:
        raise NotImplementedError

    def check_closing(self, life: Lifetime) -> None:
        raise NotImplementedError

    def note_identity(self, view: View) -> None:
        raise NotImplementedError

    def note_readonly(self, view: View) -> None:
        raise NotImplementedError

    def overlaps(self, one: View, other: View) -> bool:
        raise NotImplementedError

    def read(self, view: View, out: object) -> NDArray:
        raise NotImplementedError

    async def write(self, view: View, array: object) -> None:
        raise NotImplementedError


def interceptor_of(runtime: Runtime) -> Interceptor | None:
    """Return what records the calling task. Hot paths first look at ``runtime.recorders``."""
    found = _current.get()
    if found is None or found.runtime is not runtime or found.task is None:
        return None
    runtime.check_thread()
    if found.task is not runtime.loop.task():
        raise found.refuse("makes a call in a task that it has started")
    return found


def refuse_if_recorded(runtime: Runtime, what: str) -> None:
    if runtime.recorders and (interceptor := interceptor_of(runtime)):
        raise interceptor.refuse(what)
