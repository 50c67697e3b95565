"""Programs, and the way from a source to one."""

from __future__ import annotations

import logging
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TypeAlias, cast

from .._backend.protocol import Compiled
from .._backend.source import Source, gather
from .._core.errors import InvalidArgumentError, NoSuchKernelError
from .._core.lifetime import Lifetime, ScopeState
from .._runtime.programs import Loaded
from .._runtime.runtime import Runtime
from .caller import caller
from .kernel import HasKernels, Kernel, KernelState
from .resource import Resource

_log = logging.getLogger("aclasync")

SourcePiece: TypeAlias = str | os.PathLike[str]


class _Reach:
    """A program and its kernels all refer to one of these, and nothing else does."""


class _ProgramLifetime(Lifetime):
    def __init__(self, runtime: Runtime, owner: ScopeState, loaded: Loaded) -> None:
        super().__init__(owner, "program", None, caller())
        self._programs, self._loaded = runtime.programs, loaded
        self._programs.take(loaded)

    def dispose(self) -> None:
        self._programs.give(self._loaded)


class Program(Resource, HasKernels):
    """Compiled source. Its kernels are ``program.name`` and ``program["name"]``."""

    def __init__(self, runtime: Runtime, owner: ScopeState, loaded: Loaded) -> None:
        self._loaded, self._reach = loaded, _Reach()
        self._kernels: dict[str, Kernel] = {}  # Each is made when it is first asked for.
        super().__init__(runtime, _ProgramLifetime(runtime, owner, loaded), self._reach)

    @property
    def kernels(self) -> Mapping[str, Kernel]:
        """Every kernel, by name."""
        return MappingProxyType({name: self[name] for name in self})

    @property
    def build_log(self) -> str:
        """The compiler's warnings."""
        return self._loaded.compiled.log

    def __getitem__(self, name: str) -> Kernel:
        loaded = self._loaded
        if not isinstance(name, str) or name not in loaded.indices:
            names = ", ".join(self) or "none"
            raise NoSuchKernelError(f"{self._life.label} has no kernel {name!r}; it has: {names}")
        if name not in self._kernels:
            position = loaded.indices[name]
            state = KernelState(self._runtime, self._life, loaded, position, self._reach)
            self._kernels[name] = Kernel(state)
        return self._kernels[name]

    def __getattr__(self, name: str) -> Kernel:
        kernel = self.__dict__[name] = self[name]
        return kernel

    def __dir__(self) -> Iterable[str]:
        return {*super().__dir__(), *self}

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaded.indices)

    def _details(self) -> tuple[str, ...]:
        return (f"kernels={list(self)}",)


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

    call, programs = _call_key(source, options, defines, folders), runtime.programs

    def compile() -> tuple[Source, Compiled]:
        gathered = gather(source, options, defines, [*folders, *driver.include_dirs])
        if runtime.settings.fast_math:
            gathered = gathered._replace(options=f"{gathered.options} -cl-fast-relaxed-math")
        known = programs.for_source(gathered)
        return gathered, driver.compile(gathered) if known is None else known.compiled

    await runtime.loop.pause()
    runtime.check()
    owner.check()
    if (loaded := runtime.programs.for_call(call)) is not None:
        return Program(runtime, owner, loaded)
    text, compiled = await runtime.waiter.offload(runtime.compilers, "compile a program", compile)
    if driver is not runtime.driver:  # set_cl_context() came in between.
        return await build(runtime, owner, source, options, defines, folders)
    runtime.check()
    owner.check()
    if (loaded := programs.for_source(text)) is None:
        handle = await runtime.create(owner, "load a program", partial(driver.load, compiled))
        loaded = Loaded(text, compiled, handle)
    programs.remember(call, text, loaded)
    program = Program(runtime, owner, loaded)
    _log.debug("built %r: %s", program, compiled.log)
    return program


def _call_key(
    source: object, options: object, defines: object, folders: list[SourcePiece]
) -> Hashable:
    """Return what is the same only for builds with the same arguments, or ``None`` for odd ones."""
    pieces = cast(
        "Sequence[SourcePiece]", source if isinstance(source, (list, tuple)) else [source]
    )
    try:
        key = (
            tuple([(os.fspath(piece), isinstance(piece, str)) for piece in pieces]),
            tuple(options) if isinstance(options, list) else options,
            # As 1 equals 1.0 and 0.0 equals -0.0, the values themselves would not do.
            tuple([(name, type(value), repr(value)) for name, value in defines.items()])
            if isinstance(defines, dict)
            else defines,
            tuple([os.fspath(folder) for folder in folders]),
        )
        hash(key)
    except TypeError:
        return None
    return key
