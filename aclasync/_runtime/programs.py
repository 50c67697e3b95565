"""The programs that a context has loaded, so that building one again needs no driver call."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable

from .._backend.protocol import Compiled, DriverProgram
from .._backend.source import Source, Stamps, are_unchanged
from .._core.signature import Grid, Parameter
from .._memory.releases import Releaser

_MAX_UNUSED = 64  # This many stay loaded though no open `Program` has them.
_MAX_CALLS = 1024  # The arguments of this many builds are remembered.


class Loaded:
    """A program in the driver. All `Program` objects of one source share it."""

    def __init__(self, source: Source, compiled: Compiled, handle: DriverProgram) -> None:
        self.source = source
        self.compiled = compiled
        self.handle = handle
        self.indices = {info.name: index for index, info in enumerate(compiled.kernels)}
        self.users = 0
        self.grids: list[dict[object, Grid]] = [{} for _ in compiled.kernels]  # that were checked
        self._parameters: dict[int, list[Parameter]] = {}

    def parameters(self, index: int) -> list[Parameter]:
        if index not in self._parameters:
            self._parameters[index] = list(map(Parameter, self.compiled.kernels[index].parameters))
        return self._parameters[index]


class Programs:
    """Finds a program by its whole text, or more quickly by the arguments that gave that text."""

    def __init__(self, releaser: Releaser) -> None:
        self._releaser = releaser
        self._by_text: dict[Hashable, Loaded] = {}
        self._by_call: dict[Hashable, tuple[Hashable, Stamps]] = {}
        self._unused: OrderedDict[Loaded, None] = OrderedDict()

    def for_call(self, call: Hashable) -> Loaded | None:
        if (known := self._by_call.get(call)) is None or not are_unchanged(known[1]):
            return None
        return self._by_text.get(known[0])

    def for_source(self, source: Source) -> Loaded | None:
        """Safe in any thread."""
        return self._by_text.get(_key(source))

    def remember(self, call: Hashable, source: Source, loaded: Loaded) -> None:
        """Keep it for later builds, unless sharing it could change what they do."""
        if source.folders or loaded.compiled.has_variables:
            return
        self._by_text.setdefault(key := _key(loaded.source), loaded)
        if call is not None and source.stamps is not None:
            if len(self._by_call) >= _MAX_CALLS:
                self._by_call.clear()
            self._by_call[call] = (key, source.stamps)

    def take(self, loaded: Loaded) -> None:
        loaded.users += 1
        self._unused.pop(loaded, None)

    def give(self, loaded: Loaded) -> None:
        loaded.users -= 1
        if loaded.users:
            return
        if self.for_source(loaded.source) is loaded:
            self._unused[loaded] = None
            if len(self._unused) <= _MAX_UNUSED:
                return
            loaded, _ = self._unused.popitem(last=False)
            del self._by_text[_key(loaded.source)]
        self._releaser.discard(loaded.handle)


def _key(source: Source) -> Hashable:
    return source.text, source.options, *source.headers, None, *source.names
