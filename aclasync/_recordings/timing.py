"""What a backlog counts of a script: each driver call, just as it would count a plain one."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from .._backend.calls import Call, CopyCall, FillCall, KernelCall
from .._core.costs import Cost, Mix, cost_of, mix_of
from .._memory.transfer import transfer_cost
from .script import HostStage, Script, Stage

_MAX_TIMINGS = 64  # for each script


class Timing:
    """The costs of a script's calls, with ``numbers`` or others of their powers of two."""

    def __init__(self, script: Script, numbers: Sequence[bytes]) -> None:
        self._stages = [_costs_of(stage, numbers) for stage in script.stages]
        self._units: Counter[Hashable] = Counter()
        self.count = 0  # One round of one item has this many calls that count.
        for costs, runs in zip(self._stages, script.runs, strict=True):
            for cost in filter(None, costs) if runs else ():
                self._units[cost.kind] += runs * cost.units
                self.count += runs

    def of_rounds(self, rounds: int) -> Mix | None:
        return mix_of({kind: rounds * units for kind, units in self._units.items()})

    def of_each(self, script: Script, items: int, times: int) -> Iterator[Cost | None]:
        """Yield the cost of each call of a playback in turn, and then ``None`` for ever."""
        parts = [
            costs * (1 if isinstance(stage, HostStage) and stage.is_stacked else items)
            for stage, costs in zip(script.stages, self._stages, strict=True)
        ]
        return itertools.chain(script.in_order(parts, times), itertools.repeat(None))


def timing_of(script: Script, numbers: Sequence[bytes]) -> Timing:
    if (timing := script.timings.get(key := cost_of(None, 0, numbers).kind)) is None:
        if len(script.timings) >= _MAX_TIMINGS:
            script.timings.clear()
        timing = script.timings[key] = Timing(script, numbers)
    return timing


def _costs_of(stage: Stage, numbers: Sequence[bytes]) -> list[Cost | None]:
    if isinstance(stage, HostStage):
        return [transfer_cost(stage.up, box.nbytes) for box in stage.boxes]
    return [_cost_of(call, stage, numbers) for call in stage.calls]


def _cost_of(call: Call, stage: Stage, numbers: Sequence[bytes]) -> Cost:
    if isinstance(call, KernelCall):
        values = [
            numbers[stage.holes[at]] if at in stage.holes else value
            for at, value in enumerate(call.values)
        ]
        return cost_of(stage.kernel, call.grid.items, values)
    if isinstance(call, FillCall):
        return cost_of("fill", call.box.nbytes)
    assert isinstance(call, CopyCall)
    return cost_of("copy", call.to.nbytes)
