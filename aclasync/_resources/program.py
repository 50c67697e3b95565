"""Programs and their kernels."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

from .._backend import opencl
from .._backend.protocol import Compiled
from .._backend.source import gather
from .._core.errors import InvalidArgumentError, NoSuchKernelError
from .._core.scope_state import ScopeState
from .._core.signature import Grid, KernelInfo, Parameter, check_grid
from .._memory.runtime import Runtime
from .resource import Lifetime, Resource

_log = logging.getLogger("aclasync")

# A GPU driver enlarges every thread's stack at the first launch of a kernel that needs more
# private memory than it has set aside, and waits for all running kernels to do so.
_ROOMY_STACK = 256
_MAX_GRIDS = 256


class Kernel:
    """One kernel of a `Program`, to give to `Queue.launch`."""

    __slots__ = ("_cold", "_grids", "_handle", "_info", "_label", "_life", "_parameters")

    def __init__(self, life: Lifetime, info: KernelInfo, handle: Any) -> None:
        self._life = life
        self._info = info
        self._handle = handle
        self._label = f"kernel {info.name}"
        self._parameters = [Parameter(declared) for declared in info.parameters]
        self._grids: dict[Any, Grid] = {}
        is_deep = info.private_bytes > _ROOMY_STACK and not life.runtime.backend.shared
        # The devices on which its next launch may block.
        self._cold = set(range(len(life.runtime.devices)) if is_deep else ())

    @property
    def name(self) -> str:
        """Its name in the source."""
        return self._info.name

    def _grid(self, key: tuple[Any, Any, Any, int]) -> Grid:
        """Check a launch's sizes on a device, and remember the result."""
        device = key[3]
        self._check_local_memory(0, device)
        max_items = self._life.runtime.devices[device].max_items
        grid = check_grid(self._info, device, max_items, key[:3])
        if len(self._grids) >= _MAX_GRIDS:
            self._grids.clear()
        with contextlib.suppress(TypeError):  # lists and arrays can change, and are no keys
            self._grids[key] = grid
        return grid

    def _check_local_memory(self, given: int, device: int) -> None:
        own, most = self._info.local_bytes[device], self._life.runtime.devices[device].local_memory
        if given + own > most:
            raise InvalidArgumentError(
                f"kernel {self.name} would have {given + own} bytes of local memory ({own} of its "
                f"own and {given} in arguments), but the device has {most}"
            )

    def _signature(self) -> str:
        return f"{self.name}({', '.join(parameter.text for parameter in self._parameters)})"

    def __reduce__(self) -> Any:
        raise InvalidArgumentError(
            f"{self._label} belongs to its context, and cannot be copied or pickled: pass its "
            "source, and build that where it is needed"
        )

    def __repr__(self) -> str:
        return f"<kernel {self._signature()}>"


class Program(Resource):
    """Compiled source. Its kernels are ``program.name`` and ``program["name"]``."""

    def __init__(self, life: Lifetime, compiled: Compiled, handle: Any) -> None:
        self._life = life
        self._log = compiled.log
        self._kernels = {
            info.name: Kernel(life, info, kernel)
            for info, kernel in zip(compiled.kernels, handle.kernels, strict=True)
        }
        for name, kernel in self._kernels.items():
            if not hasattr(Program, name):
                self.__dict__.setdefault(name, kernel)
        life.dispose = partial(life.runtime.pool.discard, handle)

    @property
    def kernels(self) -> Mapping[str, Kernel]:
        """Every kernel, by name."""
        return MappingProxyType(self._kernels)

    @property
    def build_log(self) -> str:
        """The compiler's warnings."""
        return self._log

    def __getitem__(self, name: str) -> Kernel:
        if not isinstance(name, str) or name not in self._kernels:
            names = ", ".join(self._kernels) or "none"
            raise NoSuchKernelError(f"{self._life.label} has no kernel {name!r}; it has: {names}")
        return self._kernels[name]

    def __getattr__(self, name: str) -> Kernel:
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def _details(self) -> tuple[str, ...]:
        return (f"kernels={list(self._kernels)}",)


def as_kernel(value: Any) -> Kernel:
    """Return the kernel that the user meant by ``value``, or refuse it."""
    if isinstance(value, Kernel):
        return value
    program = getattr(value, "__self__", None)
    if isinstance(program, Program):  # a kernel called `release`, say, is hidden by that method
        return program[value.__name__]
    raise InvalidArgumentError(
        f"launch takes a kernel of a program from build(), such as program.name, not {value!r}"
    )


async def build(
    runtime: Runtime, owner: ScopeState, source: Any, options: Any, defines: Any, include_dirs: Any
) -> Program:
    driver = runtime.need_driver("build")
    if isinstance(include_dirs, (str, os.PathLike)):
        include_dirs = [include_dirs]
    for name, value in (("options", options), ("include_dirs", include_dirs)):
        if not isinstance(value, Iterable):
            raise InvalidArgumentError(f"{name} must be a list, not {value!r}")
    folders = list(include_dirs)  # the compiler may outlast a cancelled call, so it gets copies
    options = options if isinstance(options, str) else list(options)
    defines = dict(defines) if isinstance(defines, Mapping) else defines
    source = list(source) if isinstance(source, list) else source

    def compile() -> Compiled:
        gathered = gather(source, options, defines, [*folders, opencl.INCLUDE_DIR])
        if runtime.settings.fast_math:
            gathered = gathered._replace(options=f"{gathered.options} -cl-fast-relaxed-math")
        return driver.compile(gathered)

    await runtime.loop.check_cancelled()
    compiled = await runtime.waiter.offload(runtime.compilers, "compile a program", compile)
    if driver is not runtime.driver:  # set_cl_context() came in between
        return await build(runtime, owner, source, options, defines, folders)
    handle = await runtime.create(owner, "load a program", partial(driver.load, compiled))
    program = Program(Lifetime(runtime, owner, "program"), compiled, handle)
    _log.debug("built %r: %s", program, compiled.log)
    return program
