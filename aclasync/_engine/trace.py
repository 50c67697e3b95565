"""The timeline of a run, in Chrome's trace format, which Perfetto opens."""

from __future__ import annotations

import itertools
import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from .._core.command import Command, Point
from .._core.errors import InvalidArgumentError
from .._core.states import COMMAND_STATES

MAX_RECORDS = 200_000  # Past this, the oldest go.
_MAX_ROWS = 32  # Further overlapping spans are left to the viewer to lay out.


class _Span(NamedTuple):
    track: str
    name: str
    start: float
    seconds: float
    args: dict[str, object]
    clock: int | None = None  # the device by whose clock it starts; else the host's


class _Sample(NamedTuple):
    time: float
    in_use: int
    pooled: int


@dataclass(slots=True)
class _Progress:
    """What is known of a pending command."""

    placed: float
    held_by: str | None
    started: float | None = None
    on_device: tuple[int, float] | None = None  # the device, and the start by its clock


@dataclass(slots=True)
class _Row:
    number: int
    busy_until: float = 0.0


class Trace:
    """Records what the dispatcher, the pool and the scopes report."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._origin = perf_counter()
        self._records: deque[_Span | _Sample] = deque(maxlen=MAX_RECORDS)
        self._count = 0
        self._offsets: dict[int, float] = {}  # from each device's clock to the host's
        self._open: dict[Point, _Progress] = {}

    def check_writable(self) -> None:
        """Find out before the run, rather than after it."""
        try:
            self._path.open("a").close()
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(f"cannot write the trace to {self._path}: {error}") from None

    def placed(self, command: Command) -> None:
        self._open[command] = _Progress(perf_counter(), None)

    def held(self, command: Command, deps: Sequence[Point]) -> None:
        if (progress := self._open.get(command)) is not None and progress.held_by is None:
            progress.held_by = deps[-1].label

    def backlogged(self, command: Command) -> None:
        if (progress := self._open.get(command)) is not None:
            progress.held_by = "the backlog"

    def started(self, command: Command) -> None:
        self._open[command].started = perf_counter()

    def sent(self, point: Point) -> None:
        now = perf_counter()
        self._open.setdefault(point, _Progress(now, None)).started = now

    def timed(self, command: Point, device: int, queued: float, began: float) -> None:
        """Note when the command was enqueued and when it began, by the device's clock."""
        progress = self._open[command]
        progress.on_device = (device, began)
        # This is too large by however long the enqueue took to return, so the least is the best.
        offset = (progress.started or progress.placed) - queued
        self._offsets[device] = min(offset, self._offsets.get(device, offset))

    def ended(self, command: Point) -> None:
        if (progress := self._open.pop(command, None)) is None:  # The order made it for itself.
            return
        now, placed = perf_counter(), progress.placed
        started = progress.started or now
        args: dict[str, object] = {"outcome": COMMAND_STATES[command.state]}
        args["held_us"] = (started - placed) * 1e6
        if progress.held_by is not None or started - placed > 1e-3:
            args["held_by"] = (
                progress.held_by or "a full queue, a busy thread or a slow driver call"
            )
            self._add(_Span("held", command.label, placed, started - placed, args))
        seconds = now - started if command.duration is None else command.duration
        track = "host" if command.place is None else command.place.name
        clock, began = progress.on_device or (None, started)
        self._add(_Span(track, command.label, began, seconds, args, clock))

    def scope(self, label: str, opened: float) -> None:
        self._add(_Span("scopes", label, opened, perf_counter() - opened, {}))

    def memory(self, in_use: int, pooled: int) -> None:
        self._add(_Sample(perf_counter(), in_use, pooled))

    def _add(self, record: _Span | _Sample) -> None:
        self._count += 1
        self._records.append(record)

    def write(self) -> None:
        """Write the file, one event at a time, so that no call keeps the GIL for long."""
        dropped = self._count - len(self._records)
        with self._path.open("w", encoding="utf-8") as file:
            file.write(f'{{"otherData": {{"dropped_records": {dropped}}}, "traceEvents": [\n')
            file.write(json.dumps(_named("process_name", 0, "aclasync")))
            for event in self._events():
                file.write(",\n" + json.dumps(event))
            file.write("\n]}\n")

    def _events(self) -> Iterator[dict[str, object]]:
        # Spans on one track must not overlap, so each track gets as many rows as it needs.
        rows: dict[str, list[_Row]] = {}
        numbers = itertools.count(1)
        records = [
            r._replace(start=r.start + self._offsets[r.clock])
            if isinstance(r, _Span) and r.clock is not None
            else r
            for r in self._records
        ]
        names = sorted({record.track for record in records if isinstance(record, _Span)})
        first_rows = {name: 2 + _MAX_ROWS * index for index, name in enumerate(names)}
        for record in sorted(records, key=lambda r: r.start if isinstance(r, _Span) else r.time):
            if isinstance(record, _Sample):
                values = {"in use": record.in_use, "pooled": record.pooled}
                time = self._micros(record.time)
                yield {"ph": "C", "pid": 1, "name": "memory", "ts": time, "args": values}
                continue
            start, length = self._micros(record.start), round(record.seconds * 1e6, 3)
            track = rows.setdefault(record.track, [])
            row = next((row for row in track[:_MAX_ROWS] if row.busy_until <= start), None)
            common = {"pid": 1, "name": record.name, "ts": start, "args": record.args}
            if row is None and len(track) >= _MAX_ROWS:
                pair = {"cat": record.track, "id": next(numbers)}
                yield {"ph": "b", **common, **pair}
                yield {"ph": "e", **common, **pair, "ts": start + length}
                continue
            if row is None:
                track.append(row := _Row(first_rows[record.track] + len(track)))
                suffix = f" ({len(track)})" if len(track) > 1 else ""
                yield _named("thread_name", row.number, record.track + suffix)
            row.busy_until = start + length + 0.002
            yield {"ph": "X", "tid": row.number, "cat": record.track, "dur": length, **common}

    def _micros(self, time: float) -> float:
        return round(max(time - self._origin, 0.0) * 1e6, 3)


def _named(what: str, row: int, name: str) -> dict[str, object]:
    return {"ph": "M", "pid": 1, "tid": row, "name": what, "args": {"name": name}}
