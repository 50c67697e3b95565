"""A second entry point for a kernel that is often given unaligned views, built in the background.

Until it is there, and wherever it cannot be had, those views are passed as temporary copies.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from .._backend.entry_points import OFFSET_ENTRY, assumed_alignment, with_offsets
from .._backend.protocol import Compiled, DriverKernel, DriverProgram
from .._backend.source import Source
from .._core.errors import AclError
from .._core.lifetime import Lifetime
from .._core.signature import POINTER, KernelInfo, Parameter
from .._engine.lanes import ThreadLimit
from .._engine.steps import Job
from .._memory.runtime import Runtime

T = TypeVar("T")
_log = logging.getLogger("aclasync")

_WORTH_A_BUILD = 256  # This many launches on copies show that more will follow.


class _Background(Job[T | None]):
    """A job whose result goes to ``then`` on the loop. Its failure only leaves things slow."""

    __slots__ = ("_then",)

    def __init__(
        self, limit: ThreadLimit, fn: Callable[[], T | None], then: Callable[[T], None]
    ) -> None:
        super().__init__(limit, fn)
        self._then = then

    def run(self) -> None:
        try:
            super().run()
        except AclError as error:
            _log.debug("unaligned views stay copies: %s", error)

    def complete(self) -> None:
        if self.results and (result := self.results.pop()) is not None:
            self._then(result)


class OffsetEntry:
    """Once there is a ``handle``, it takes an offset for each of the parameters in ``pointers``."""

    def __init__(self, runtime: Runtime, program: Lifetime, source: Source, info: KernelInfo):
        self.handle: DriverKernel | None = None
        self.alignment = 0  # Each offset must be a multiple of this.
        self.pointers = [
            index
            for index, declared in enumerate(info.parameters)
            if declared.space == "global" and Parameter(declared).kind == POINTER
        ]
        self._runtime = runtime
        self._driver = runtime.need_driver("build")
        self._program = program
        self._source = source
        self._info = info
        self._misses = 0

    def miss(self) -> None:
        """Note a launch that needed copies."""
        self._misses += 1
        if self._misses == _WORTH_A_BUILD:
            job = _Background(self._runtime.compilers, self._compile, self._load)
            self._runtime.dispatcher.run_on_thread("compile an entry point", job)

    def _compile(self) -> Compiled | None:
        """On a worker."""
        info, alignment = self._info, assumed_alignment(self._source, self._info)
        if alignment is None or (source := with_offsets(self._source, info)) is None:
            return None
        self.alignment = alignment
        compiled = self._driver.compile(source)
        # It must take every launch that has passed the checks of the plain kernel.
        for entry in compiled.kernels:
            if entry.name == OFFSET_ENTRY:
                groups = zip(entry.max_group, info.max_group, strict=True)
                needs = zip(entry.local_bytes, info.local_bytes, strict=True)
                if all(new >= old for new, old in groups) and all(new <= old for new, old in needs):
                    return compiled
        return None

    def _load(self, compiled: Compiled) -> None:
        runtime = self._runtime
        if not self._program.state:
            load = partial(
                runtime.dispatcher.call_exclusively, partial(self._driver.load, compiled)
            )
            index = [info.name for info in compiled.kernels].index(OFFSET_ENTRY)
            job = _Background(runtime.driver_threads, load, partial(self._adopt, index))
            runtime.dispatcher.run_on_thread("load an entry point", job)

    def _adopt(self, index: int, loaded: DriverProgram) -> None:
        program, discard = self._program, partial(self._runtime.releaser.discard, loaded)
        if program.state:
            discard()
        else:
            program.callbacks = [*(program.callbacks or ()), discard]
            self.handle = loaded.kernels[index]
