"""How long calls have taken, and so how long the like of them will. Pure logic."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

_MAX_KINDS = 4096


class Cost(NamedTuple):
    """Calls of one ``kind`` take a time that grows with their ``units``."""

    kind: Hashable
    units: int


def cost_of(what: Hashable, size: int, numbers: Iterable[object] = ()) -> Cost:
    """Calls are alike if their sizes, and the numbers that they take, are of one power of two."""
    orders = [int.from_bytes(n, "little").bit_length() for n in numbers if type(n) is bytes]
    return Cost((what, size.bit_length(), *orders), max(size, 1))


class Costs:
    """Learns at once that calls have become slower, and step by step that they are faster."""

    def __init__(self) -> None:
        self._seconds_per_unit: dict[Hashable, float] = {}

    def seconds(self, cost: Cost) -> float:
        """A call of a new kind may take any time."""
        return self._seconds_per_unit.get(cost.kind, math.inf) * cost.units

    def learn(self, cost: Cost, seconds: float, *, is_exact: bool) -> None:
        """Without ``is_exact`` the call may have ended much sooner than that."""
        known, rate = self._seconds_per_unit.get(cost.kind), seconds / cost.units
        if known is None and len(self._seconds_per_unit) >= _MAX_KINDS:
            del self._seconds_per_unit[next(iter(self._seconds_per_unit))]
        if known is None or (rate > known and is_exact):
            self._seconds_per_unit[cost.kind] = rate
        elif rate < known:
            self._seconds_per_unit[cost.kind] = (known + rate) / 2
