"""Reductions and scans: how rows are shared among work-groups, and the passes that they take.

A row that is too long for one group is cut into chunks. A first pass then gives each chunk's total,
and those are reduced or scanned in their turn. On a GPU, a scan of a few chunks needs no such pass,
since one group takes them in turn. No step depends on timing, so results repeat.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import Tensor
from . import _source
from ._folds import later_fold
from ._geometry import Axis, divisor, is_wide, joined, numbers_of, pattern_of, power_of_two, size_of
from ._kernels import Builder, Launch, Shelf, with_geometry
from ._source import SHORT_ROWS, TURN, Fold
from ._types import DType, Shape, Signature

_MOST_TURNS = 16
_USUAL_TURNS = 4
_ENOUGH_GROUPS = 4096  # These keep the largest devices busy to the end.
_CACHED = 1 << 20  # So few elements are quick to read in any order.
_NEIGHBOURS = 64  # Where rows lie side by side, a group takes this many, to use whole lines.
_CHUNKS = 8  # A scan cuts rows of middling length into up to this many.


class Rows(NamedTuple):
    """The axes of a pass, with the strides of the signature's operands and then of ``out``."""

    kept: Sequence[Axis]
    along: Sequence[Axis]
    firsts: Sequence[int]
    main: int  # This is the largest operand, whose order in memory decides.

    @property
    def lie_side_by_side(self) -> bool:
        """Whether the main operand's nearest neighbour is in the next row, and not in its own."""
        down, right = [
            abs(axes[-1].strides[self.main]) or math.inf if axes else math.inf
            for axes in (self.kept, self.along)
        ]
        return down < right

    @property
    def is_wide(self) -> bool:
        # Rounded up to whole groups, either count may double.
        items = 2 * max(size_of(self.kept), size_of(self.along))
        return is_wide([*self.kept, *self.along], self.firsts, items)

    def numbers(self, blocks: int) -> dict[str, int]:
        wide = self.is_wide
        numbers = numbers_of("kept", self.kept, wide=wide) | numbers_of(
            "along", self.along, wide=wide
        )
        numbers |= {f"first{n}": first for n, first in enumerate(self.firsts)}
        return numbers | divisor("blocks", blocks, wide=wide)

    def into_totals(self) -> Rows:
        """Return the same rows with a table as ``out``, which has a line for each chunk."""
        kept, stride = list[Axis](), 1
        for length, strides in reversed(self.kept):
            kept.insert(0, Axis(length, (*strides[:-1], stride)))
            stride *= length
        along = [Axis(length, (*strides[:-1], 0)) for length, strides in self.along]
        return Rows(kept, along, (*self.firsts[:-1], 0), self.main)

    def of_totals(self, chunks: int, *, into_itself: bool) -> Rows:
        """Return the rows with that table as the operand, and perhaps as ``out`` too."""
        count, table = size_of(self.kept), self.into_totals().kept
        kept = [
            Axis(ours.length, (theirs.strides[-1], (theirs if into_itself else ours).strides[-1]))
            for ours, theirs in zip(self.kept, table, strict=True)
        ]
        along = [Axis(chunks, (count, count * into_itself))]
        return Rows(joined(kept, by=None), along, (0, 0 if into_itself else self.firsts[-1]), 0)


class Pass(NamedTuple):
    """One launch, and what must come before or after it."""

    launch: Launch
    tables: Sequence[tuple[Shape, DType]] = ()  # It needs the first, and further passes the rest.
    of_totals: Pass | None = None  # This takes the first table on.
    to_totals: Launch | None = None  # For a scan, this fills that first.

    def reduce(
        self,
        shelf: Shelf,
        operands: Mapping[str, Any],
        neutral: Any,
        tables: Sequence[Tensor],
        out: Tensor,
    ) -> None:
        self.launch.run(shelf, operands, tables[0] if tables else out, neutral)
        if self.of_totals is not None:
            self.of_totals.reduce(shelf, {"x": tables[0]}, neutral, tables[1:], out)

    def scan(
        self,
        shelf: Shelf,
        operands: Mapping[str, Any],
        neutral: Any,
        tables: Sequence[Tensor],
        out: Tensor,
        *more: Tensor,
    ) -> None:
        if self.to_totals is not None and self.of_totals is not None:
            self.to_totals.run(shelf, operands, tables[0], neutral)
            self.of_totals.scan(shelf, {"x": tables[0]}, neutral, tables[1:], tables[0])
        self.launch.run(shelf, operands, out, neutral, tables[0] if tables else None, *more)


def _tables(totals: int, fold: Fold, rest: Pass) -> list[tuple[Shape, DType]]:
    return [((totals, *fold.carried.shape), fold.carried.base), *rest.tables]


class Planner(NamedTuple):
    """``texts`` are the user's, for an error."""

    builder: Builder
    texts: Sequence[str]

    async def reduction(self, fold: Fold, signature: Signature, rows: Rows) -> Pass:
        length, count = size_of(rows.along), size_of(rows.kept)
        across = group = self.builder.device.group
        if rows.lie_side_by_side and length * count > _CACHED:
            across //= min(power_of_two(count), _NEIGHBOURS)
        across = min(across, power_of_two(-(-length // TURN)))
        if count * across > _ENOUGH_GROUPS * group and not rows.lie_side_by_side:
            across = max(across // _USUAL_TURNS, min(across, TURN))  # The tree is then smaller.
        if (turns := -(-length // (across * TURN))) <= _MOST_TURNS:
            launch, chunks = await self._reducing(
                fold, signature, rows, across, turns * (length >= TURN)
            )
            if chunks == 1:
                return Pass(launch)
        share = turns * -(-count * across // group) // _ENOUGH_GROUPS
        partial = fold._replace(stored=fold.carried, result="total")
        launch, chunks = await self._reducing(
            partial,
            signature,
            rows.into_totals(),
            across,
            min(max(share, _USUAL_TURNS), _MOST_TURNS),
        )
        rest = await self.reduction(*later_fold(fold), rows.of_totals(chunks, into_itself=False))
        return Pass(launch, _tables(chunks * size_of(rows.kept), fold, rest), rest)

    async def _reducing(
        self, fold: Fold, signature: Signature, rows: Rows, across: int, turns: int
    ) -> tuple[Launch, int]:
        """Return a launch and its chunks. With no ``turns``, each item takes several whole rows."""
        device, patterns = self.builder.device, (pattern_of(rows.kept), pattern_of(rows.along))
        source = _source.reduce(device, fold, signature, *patterns, rows.is_wide)
        group = await self.builder.group_for(source, device.group, self.texts)
        if across > group:  # The device has smaller groups, whose items take more turns.
            across, turns = group, turns * across // group
        across = across if turns else 1
        busy = across * power_of_two(size_of(rows.kept))  # Any further items would have no row.
        group = min(group, max(busy, _NEIGHBOURS))
        in_a_group = group // across
        blocks = -(-size_of(rows.kept) // (in_a_group if turns else group * SHORT_ROWS))
        chunks = max(-(-size_of(rows.along) // (across * turns * TURN)), 1) if turns else 1
        numbers = rows.numbers(blocks) | _shifts(rows, in_a_group, across)
        numbers |= {"across": across, "across_bits": across.bit_length() - 1, "turns": turns}
        return with_geometry(source, numbers, blocks * chunks, group), chunks

    async def scan(
        self, fold: Fold, signature: Signature, rows: Rows, compresses: bool = False
    ) -> Pass:
        device, patterns = self.builder.device, (pattern_of(rows.kept), pattern_of(rows.along))
        group, each = device.group, _source.stretch_for(fold.carried)
        while True:
            source = _source.scan(
                device, fold, signature, *patterns, rows.is_wide, compresses, group, each
            )
            group = await self.builder.group_for(source, group, self.texts)
            if (tile := group * each) >= TURN:
                break
            each = TURN  # A tile must hold a turn, however small the groups.
        count, whole = size_of(rows.kept), power_of_two(size_of(rows.along))
        reach = device.scan_turns
        if rows.lie_side_by_side:  # A wide tile is read faster, but a narrow one may spare a pass.
            most = _NEIGHBOURS if whole * _NEIGHBOURS <= tile * reach else 2 * _NEIGHBOURS
        else:  # A row in several chunks leaves less of its tiles empty than a whole one would.
            most = max(tile // max(whole // min(reach, _CHUNKS), 2 * _NEIGHBOURS), 1)
        length = min(max(tile // min(power_of_two(count), most), TURN), whole)
        blocks, chunks = -(-count // (tile // length)), -(-size_of(rows.along) // length)
        numbers = rows.numbers(blocks) | _shifts(rows, tile // length, length)
        numbers |= {"length": length, "length_bits": length.bit_length() - 1}
        if chunks <= reach or not count:
            groups = blocks if chunks else 0  # On a CPU, a group always reads its first chunk.
            return Pass(with_geometry(source, numbers | {"turns": chunks}, groups, group))
        launch = with_geometry(source, numbers | {"turns": 1}, blocks * chunks, group)
        partial = fold._replace(stored=fold.carried)
        across = max(length // (TURN * _USUAL_TURNS), 1)
        turns = length // (across * TURN)
        to_totals, _ = await self._reducing(partial, signature, rows.into_totals(), across, turns)
        rest = await self.scan(*later_fold(partial), rows.of_totals(chunks, into_itself=True))
        return Pass(launch, _tables(chunks * count, fold, rest), rest, to_totals)


def _shifts(rows: Rows, count: int, across: int) -> dict[str, int]:
    """Neighbouring items take neighbouring rows, or else neighbouring places in one row."""
    if rows.lie_side_by_side:
        return {"row_shift": 0, "lane_shift": count.bit_length() - 1}
    return {"row_shift": across.bit_length() - 1, "lane_shift": 0}


def rows_of(
    axes: Sequence[Axis],
    chosen: Sequence[int],
    firsts: Sequence[int],
    main: int,
    *,
    keeps_order: bool,
) -> Rows:
    """Split the axes. Unless it ``keeps_order``, a row is walked as it lies in memory."""
    kept = [axis for n, axis in enumerate(axes) if n not in chosen]
    along = [axes[n] for n in chosen]
    return Rows(
        joined(kept, by=main), joined(along, by=None if keeps_order else main), firsts, main
    )
