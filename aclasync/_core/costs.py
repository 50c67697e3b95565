"""How long calls have taken, and so how long the like of them will. Pure logic."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

_MAX_KINDS = 4096
# The host notices each end a little late, so times within this factor of each other are averaged.
# To go by the slowest would leave the backlog part empty, and wake the loop more often.
_NOISE = 2


class Cost(NamedTuple):
    """Calls of one ``kind`` take a time that grows with their ``units``."""

    kind: Hashable
    units: int


class Mix(tuple[Cost, ...]):
    """The costs of calls that go to the driver as one, and so are timed together."""


Work: TypeAlias = Cost | Mix


def mix_of(units: Mapping[Hashable, int]) -> Mix | None:
    """Return the work of so many units of each kind, or ``None`` if there is none."""
    return Mix([Cost(*each) for each in units.items()]) if units else None


def cost_of(what: Hashable, size: int, numbers: Iterable[object] = ()) -> Cost:
    """Calls are alike if their sizes, and the numbers that they take, are of one power of two."""
    orders = [int.from_bytes(n, "little").bit_length() for n in numbers if type(n) is bytes]
    return Cost((what, size.bit_length(), *orders), max(size, 1))


class Costs:
    """Learns at once that calls have become much slower, and step by step that they are faster."""

    def __init__(self) -> None:
        self._seconds_per_unit: dict[Hashable, float] = {}

    def seconds(self, cost: Work) -> float:
        """A call of a new kind may take any time."""
        if isinstance(cost, Mix):
            return sum(map(self.seconds, cost))
        return self._seconds_per_unit.get(cost.kind, math.inf) * cost.units

    def learn(self, cost: Work, seconds: float, *, is_exact: bool) -> None:
        """Without ``is_exact`` the call may have ended much sooner than that."""
        if isinstance(cost, Mix):
            expected = self.seconds(cost)
            for part in cost:
                share = self.seconds(part) / expected if 0 < expected < math.inf else 1.0
                self.learn(part, seconds * share, is_exact=is_exact)
            return
        known, rate = self._seconds_per_unit.get(cost.kind), seconds / cost.units
        if known is None and len(self._seconds_per_unit) >= _MAX_KINDS:
            del self._seconds_per_unit[next(iter(self._seconds_per_unit))]
        if known is None or (rate > _NOISE * known and is_exact):
            self._seconds_per_unit[cost.kind] = rate
        elif rate < known / _NOISE:
            self._seconds_per_unit[cost.kind] = (known + rate) / 2
        elif rate < known or is_exact:
            self._seconds_per_unit[cost.kind] = (3 * known + rate) / 4
