"""Fixtures for testing your own kernels: ``acl_context``, ``acl_device`` and ``acl_options``.

Pytest loads this wherever aclasync is installed, so nothing here touches a driver or a test
until one of the fixtures, or ``--acl-device``, is used.

The context lives in a task of its own. Async plugins differ in which tasks run a fixture's setup,
its teardown and the test, and a scope that was open in one of those would cancel the plugin's own
code when a background task fails.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import pytest
import sniffio
import trio

from . import Context, devices

_CHOSEN = pytest.StashKey[dict[str, Any]]()

_NEEDS_A_LOOP = (
    "acl_context needs an `async def` test that is marked @pytest.mark.anyio (anyio's plugin) or "
    "@pytest.mark.trio (pytest-trio). With pytest-asyncio, set `asyncio_mode = auto`, or mark this "
    "test @pytest.mark.anyio in place of @pytest.mark.asyncio"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("aclasync").addoption(
        "--acl-device",
        action="append",
        default=[],
        metavar="DEVICE",
        help="run the tests that use acl_context or acl_device on this device: its number in "
        "`aclasync devices`, part of its or its platform's name, or 'all'. May be repeated",
    )


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if wishes := config.getoption("acl_device"):
        config.stash[_CHOSEN] = _choose(wishes)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    chosen = metafunc.config.stash.get(_CHOSEN, None)
    if chosen and "acl_device" in metafunc.fixturenames:
        metafunc.parametrize("acl_device", list(chosen.values()), indirect=True, ids=list(chosen))


def _choose(wishes: list[str]) -> dict[str, Any]:
    """Return each device that a wish matches once, by its test id."""
    available = list(enumerate(devices()))
    chosen: dict[str, Any] = {}
    for wish in wishes:
        found = {f"device{n}": device for n, device in available if _matches(wish, n, device)}
        if not found:
            names = ", ".join(f"{n}: {device.name}" for n, device in available)
            raise pytest.UsageError(
                f"--acl-device={wish} matches no device; this machine has "
                f"{names or 'none, and `aclasync doctor` says what to do'}"
            )
        chosen |= found
    return chosen


def _matches(wish: str, index: int, device: Any) -> bool:
    if wish.isdecimal():
        return int(wish) == index
    return wish == "all" or wish.lower() in f"{device.name}\n{device.platform.name}".lower()


@pytest.fixture
def acl_device(request: pytest.FixtureRequest) -> Any:
    """Each ``pyopencl.Device`` that ``--acl-device`` chose; else None, the default choice."""
    return getattr(request, "param", None)


@pytest.fixture
def acl_options() -> dict[str, Any]:
    """Further arguments for the ``Context`` of ``acl_context``. Override or parametrize it."""
    return {}


@pytest.fixture
async def acl_context(_acl_keeper: _Keeper) -> AsyncIterator[Context]:
    """An open ``aclasync.Context``. A leak, or a failure that nobody saw, fails the test."""
    await _acl_keeper.open()
    try:
        yield _acl_keeper.context
    finally:
        await _acl_keeper.close()


@pytest.fixture
def _acl_keeper(
    request: pytest.FixtureRequest,
    monkeypatch: pytest.MonkeyPatch,
    acl_device: Any,
    acl_options: dict[str, Any],
) -> _Keeper:
    """The part of ``acl_context`` that must come before an async plugin wraps the test."""
    if not _has_loop(request):
        pytest.fail(_NEEDS_A_LOOP, pytrace=False)
    keeper = _Keeper(Context(**{"device": acl_device} | acl_options))
    if inspect.iscoroutinefunction(test := request.node.obj):
        monkeypatch.setattr(request.node, "obj", keeper.watch(test))
    return keeper


def _has_loop(request: pytest.FixtureRequest) -> bool:
    """Whether some plugin will run an async fixture for this test."""
    if "anyio_backend" in request.fixturenames or request.node.get_closest_marker("trio"):
        return True
    config = request.config
    return (
        request.node.get_closest_marker("asyncio") is not None
        and config.getoption("asyncio_mode", "absent") != "absent"
        and (config.getoption("asyncio_mode") or config.getini("asyncio_mode")) == "auto"
    )


class _Keeper:
    """Keeps a context open in a task, and ties the test's fate to it as a block would."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._error: BaseException | None = None
        self._test_failed = False

    async def open(self) -> None:
        library: Any = trio
        if sniffio.current_async_library() == "trio":
            self._task: object = trio.lowlevel.spawn_system_task(self._keep)
        else:
            import anyio

            library = anyio
            self._task = asyncio.create_task(self._keep())
        self._opened, self._released, self._closed = (library.Event() for _ in range(3))
        self._test_scope = library.CancelScope()
        await self._opened.wait()
        self._raise_error()

    async def close(self) -> None:
        self._released.set()
        await self._closed.wait()
        self._raise_error()

    async def _keep(self) -> None:
        try:
            async with self.context:
                self._opened.set()
                await self._released.wait()
                if self._test_failed:  # it may never have told its tasks to stop
                    self.context.cancel_scope.cancel()
        except BaseException as error:
            self._error = error
            self._test_scope.cancel()
        self._opened.set()
        self._closed.set()

    def watch(self, test: Callable[..., Awaitable[object]]) -> Callable[..., Awaitable[object]]:
        """Wrap a test so that it ends, with the error, when one of the context's tasks fails."""

        @functools.wraps(test)
        async def watched(*args: object, **kwargs: object) -> object:
            __tracebackhide__ = True
            self._test_failed = True
            with self._test_scope:
                result = await test(*args, **kwargs)
                self._test_failed = False
                return result
            self._raise_error()
            return None

        return watched

    def _raise_error(self) -> None:
        __tracebackhide__ = True
        error, self._error = self._error, None
        if error is not None:
            raise error
