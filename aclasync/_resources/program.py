"""Programs and their kernels."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import index
from types import MappingProxyType
from typing import NoReturn, TypeAlias

from .._backend.protocol import Compiled, DriverKernel, DriverProgram
from .._backend.source import Source, gather
from .._core.errors import InvalidArgumentError, NoSuchKernelError
from .._core.lifetime import Lifetime
from .._core.scope_state import ScopeState
from .._core.signature import LOCAL, Grid, KernelInfo, Parameter, check_grid
from .._memory.runtime import Runtime
from .offset_entry import OffsetEntry
from .resource import HandleLifetime, Resource

_log = logging.getLogger("aclasync")
_MAX_GRIDS = 256

SourcePiece: TypeAlias = str | os.PathLike[str]


class KernelState:
    """What is behind a `Kernel`."""

    __slots__ = (
        "_entry",
        "_grids",
        "_source",
        "handle",
        "info",
        "label",
        "life",
        "parameters",
        "runtime",
        "takes_local",
    )

    def __init__(
        self,
        runtime: Runtime,
        life: Lifetime,
        source: Source,
        info: KernelInfo,
        handle: DriverKernel,
    ) -> None:
        self.runtime = runtime
        self.life = life
        self.info = info
        self.handle = handle
        self.label = f"kernel {info.name}"
        self.parameters = [Parameter(declared) for declared in info.parameters]
        self.takes_local = any(parameter.kind == LOCAL for parameter in self.parameters)
        self._grids: dict[object, Grid] = {}
        self._source = source
        self._entry: OffsetEntry | None = None

    def offset_entry(self) -> OffsetEntry:
        self._entry = self._entry or OffsetEntry(self.runtime, self.life, self._source, self.info)
        return self._entry

    @property
    def signature(self) -> str:
        return f"{self.info.name}({', '.join(parameter.text for parameter in self.parameters)})"

    def grid(self, total: object, local: object, offset: object, device: int) -> Grid:
        """Check a launch's sizes on a device. The same sizes give the very same object again."""
        key = (total, local, offset, device)
        try:
            grid = self._grids[key]
            if type(total) is not int or local is not None or offset is not None:
                _refuse_floats(key)
            return grid
        except (KeyError, TypeError):
            pass
        self.check_local_memory(0, device)
        grid = check_grid(self.info, device, self.runtime.devices[device].max_items, key[:3])
        if len(self._grids) >= _MAX_GRIDS:
            self._grids.clear()
        with contextlib.suppress(TypeError):  # Lists and arrays can change, and are no keys.
            self._grids[key] = grid
        return grid

    def check_local_memory(self, given: int, device: int) -> None:
        own, most = self.info.local_bytes[device], self.runtime.devices[device].local_memory
        if given + own > most:
            raise InvalidArgumentError(
                f"{self.label} would have {given + own} bytes of local memory ({own} of its "
                f"own and {given} in arguments), but the device has {most}"
            )


def _refuse_floats(sizes: tuple[object, ...]) -> None:
    """4.0 equals 4, and so finds its entry in a dict. This raises ``TypeError`` for it."""
    for size in sizes:
        for number in size if type(size) is tuple else () if size is None else (size,):
            index(number)


class Kernel:
    """One kernel of a `Program`, to give to `Queue.launch`."""

    __slots__ = ("_state",)

    def __init__(self, state: KernelState) -> None:
        self._state = state

    @property
    def name(self) -> str:
        """Its name in the source."""
        return self._state.info.name

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError(
            f"{self._state.label} belongs to its context, and cannot be copied or pickled: pass "
            "its source, and build that where it is needed"
        )

    def __repr__(self) -> str:
        return f"<kernel {self._state.signature}>"


class Program(Resource):
    """Compiled source. Its kernels are ``program.name`` and ``program["name"]``."""

    def __init__(
        self,
        runtime: Runtime,
        owner: ScopeState,
        source: Source,
        compiled: Compiled,
        handle: DriverProgram,
    ) -> None:
        super().__init__(runtime, HandleLifetime(runtime, owner, "program", None, handle))
        self._log = compiled.log
        self._kernels = {
            info.name: Kernel(KernelState(runtime, self._life, source, info, kernel))
            for info, kernel in zip(compiled.kernels, handle.kernels, strict=True)
        }
        for name, kernel in self._kernels.items():
            if not hasattr(Program, name):
                self.__dict__.setdefault(name, kernel)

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


def kernel_of(value: object) -> KernelState:
    """Return what is behind the kernel that the user meant by ``value``, or refuse it."""
    if isinstance(value, Kernel):
        return value._state
    # A kernel called `release`, say, is hidden by that method.
    if isinstance(program := getattr(value, "__self__", None), Program):
        return program[getattr(value, "__name__", "")]._state
    raise InvalidArgumentError(
        f"launch takes a kernel of a program from build(), such as program.name, not {value!r}"
    )


async def build(
    runtime: Runtime,
    owner: ScopeState,
    source: SourcePiece | Sequence[SourcePiece],
    options: str | Iterable[str],
    defines: Mapping[str, object] | None,
    include_dirs: SourcePiece | Iterable[SourcePiece],
) -> Program:
    driver = runtime.need_driver("build")
    if isinstance(include_dirs, (str, os.PathLike)):
        include_dirs = [include_dirs]
    for name, value in (("options", options), ("include_dirs", include_dirs)):
        if not isinstance(value, Iterable):
            raise InvalidArgumentError(f"{name} must be a list, not {value!r}")
    folders = list(include_dirs)  # The compiler may outlast a cancelled call, so it gets copies.
    options = options if isinstance(options, str) else list(options)
    defines = dict(defines) if isinstance(defines, Mapping) else defines
    source = list(source) if isinstance(source, list) else source

    def compile() -> tuple[Source, Compiled]:
        gathered = gather(source, options, defines, [*folders, *driver.include_dirs])
        if runtime.settings.fast_math:
            gathered = gathered._replace(options=f"{gathered.options} -cl-fast-relaxed-math")
        return gathered, driver.compile(gathered)

    await runtime.loop.check_cancelled()
    text, compiled = await runtime.waiter.offload(runtime.compilers, "compile a program", compile)
    if driver is not runtime.driver:  # set_cl_context() came in between.
        return await build(runtime, owner, source, options, defines, folders)
    handle = await runtime.create(owner, "load a program", partial(driver.load, compiled))
    program = Program(runtime, owner, text, compiled, handle)
    _log.debug("built %r: %s", program, compiled.log)
    return program
