"""The lifetime of a recording, with what was recorded and what its calls have prepared."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .._backend.protocol import DriverKernel
from .._core.command import READ, Use
from .._core.errors import InvalidArgumentError
from .._core.lifetime import Lifetime, ScopeState
from .._core.lines import Line
from .._memory.storage import Storage
from .._resources.array import view_behind
from .._resources.view import View
from .._runtime.runtime import Runtime
from .contract import check_answers
from .operations import Argument, Live, Operation, Recorded, places_in
from .script import Form, Script
from .stand_ins import Values

_MAX_SCRIPTS = 16


@dataclass(frozen=True, slots=True)
class Binding:
    """A script, with the tensors of one call."""

    script: Script
    storages: Sequence[Storage]  # for each of the script's memories from outside
    shifts: tuple[int, ...]  # The script's offsets in each count from here.
    uses: Sequence[Use]
    keeps: Sequence[Lifetime]
    views: dict[int, View]  # These are listed by their place in the table of tensors.


class RecordingState(Lifetime):
    """What is behind a `Recording`."""

    first_script: Script  # that of the examples

    def __init__(
        self,
        runtime: Runtime,
        owner: ScopeState,
        name: object,
        origin: Line | None,
        recorded: Recorded,
        needs: tuple[Lifetime, ...],
    ) -> None:
        super().__init__(owner, "recording", name, origin)
        self.need(needs)
        self.runtime = runtime
        self.recorded = recorded
        # Each launch has a kernel of its own, which keeps its arguments. They go by its id.
        self.kernels: dict[int, DriverKernel] = {}
        table = list(enumerate(recorded.tensors))
        # This has the place in the table, and the position among the values, of each argument.
        self.tensors = [(place, o.position) for place, o in table if isinstance(o, Argument)]
        self._live = {place: o.view for place, o in table if isinstance(o, Live)}
        self._scripts: OrderedDict[object, Script] = OrderedDict()
        self._bindings: OrderedDict[object, Binding] = OrderedDict()

    def check_with(self, examples: Values) -> None:
        """Make the script for the examples, and see that one call's temporaries can ever fit."""
        self.first_script = script = self.bind(examples, self.owner.device).script
        if not self.runtime.settings.spill_limit:
            self.runtime.check_limit(sum(script.block_sizes), f"a call of {self.label}")

    def bind(self, values: Values, device: int) -> Binding:
        """Return the script for a call's tensors. Loops come back to the same, so it is kept."""
        views = [view_behind(values[position]) for _, position in self.tensors]
        key: list[object] = [device]
        for view in views:
            view.use(self.runtime, READ)
            key += (view.storage, view.layout.offset, view.readonly)
        if (binding := self._bindings.get(known := tuple(key))) is None:
            if len(self._bindings) >= _MAX_SCRIPTS:
                self._bindings.popitem(last=False)
            places = [place for place, _ in self.tensors]
            outside = self._live | dict(zip(places, views, strict=True))
            check_answers(self.label, self.recorded, outside)
            binding = self._bindings[known] = self._bind(None, outside, device)
        return binding

    def bind_one(self, operation: Operation, views: dict[int, View], device: int) -> Binding:
        """Return a script of one operation. ``views`` has real tensors for the temporaries too."""
        own = {place: views[place] for place in places_in([operation])}
        return self._bind(operation, own, device)

    def _bind(self, only: Operation | None, outside: dict[int, View], device: int) -> Binding:
        roots: dict[Storage, list[int]] = {}
        for place, view in outside.items():
            roots.setdefault(view.storage, []).append(place)
        forms = {}
        for place, view in outside.items():
            storage, offset = view.storage, view.layout.offset
            sharers = roots[storage]
            can_move = len(sharers) == 1 and not offset % self.runtime.alignment
            forms[place] = Form(sharers[0], 0 if can_move else offset, view.readonly, storage.skew)
        script = self._script_for(only, outside, forms, device)
        shift = {place: view.layout.offset - forms[place].offset for place, view in outside.items()}
        uses = [
            (outside[place].storage, lo + shift[place], hi + shift[place], mode)
            for place, lo, hi, mode in script.uses
        ]
        for storage, _, _, mode in uses:
            if storage.frozen and mode != READ:
                raise InvalidArgumentError(
                    f"{storage.label} cannot be written: its memory is read-only"
                )
        storages = [outside[place].storage for place in script.outside.values()]
        shifts = tuple([shift[place] for place in script.outside.values()])
        return Binding(script, storages, shifts, uses, [self, *roots], outside)

    def _script_for(
        self, only: Operation | None, outside: dict[int, View], forms: dict[int, Form], device: int
    ) -> Script:
        if (script := self._scripts.get(key := (id(only), device, *forms.values()))) is None:
            recorded = self.recorded if only is None else replace(self.recorded, operations=[only])
            tensors = {place: (view, forms[place]) for place, view in outside.items()}
            script = Script(self.runtime, device, recorded, tensors, self.kernels)
            if len(self._scripts) >= _MAX_SCRIPTS:
                self._scripts.popitem(last=False)
            self._scripts[key] = script
        return script

    def dispose(self) -> None:
        while self.kernels:
            self.runtime.releaser.discard(self.kernels.popitem()[1])
        self._scripts.clear()
        self._bindings.clear()
