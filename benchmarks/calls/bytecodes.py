"""How many of aclasync's own bytecodes a call runs, which is steadier than its time.

Only the loop's thread is traced, on trio. A run ends once its last command has, so each call bears
its share of the retiring. Two things still depend on time: how often a wait polls, and whatever
aclasync does by the clock, since traced code is many times slower.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

import aclasync

from ..harness import GRID, OURS, Goal, Rig, Row
from ..ops_forms import FORMS
from . import commands, data, resources, small_ops
from .case import Bench, Case, Options
from .measure import checked_run

_PACKAGE = os.path.dirname(aclasync.__file__) + os.sep
_CALLS = 400
_BAND = (4 * GRID, 4 * GRID)


class _Tally:
    """The bytecodes of one function, and how often it was entered or resumed."""

    def __init__(self) -> None:
        self.bytecodes = 0
        self.entries = 0

    def trace(self, frame: FrameType, event: str, arg: object) -> None:
        if event == "opcode":
            self.bytecodes += 1


@contextlib.contextmanager
def _counting(tallies: defaultdict[tuple[str, str], _Tally]) -> Iterator[None]:
    """Add what this thread runs in the package to ``tallies``, by file and function."""

    def enter(frame: FrameType, event: str, arg: object) -> Callable[..., None] | None:
        code = frame.f_code
        if not code.co_filename.startswith(_PACKAGE):
            return None
        tally = tallies[code.co_filename, code.co_qualname]
        tally.entries += 1
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = tally.trace, False, True
        return tally.trace

    # Python 3.12 reports opcodes only if some frame has asked for them before the trace is set.
    sys._getframe().f_trace_opcodes = True
    sys.settrace(enter)
    try:
        yield
    finally:
        sys.settrace(None)


async def _launch(bench: Bench) -> Case:
    """Each launch has the same two tensors and another number."""
    scope, kernel = bench.scope, bench.rig.program.count
    values, step = await bench.data()
    total = await bench.pair(values)

    async def ours(count: int) -> None:
        for i in range(count):
            scope.launch(kernel, step.tensor, total.tensor, i, global_size=values.size)

    return Case(ours, {}, lambda count: values * np.int32(sum(range(count))), total)


# Each row has its case, and the most bytecodes that a call may take.
_ROWS = {
    "launch in a burst": (_launch, 500),
    "fill in a burst": (commands.fill, None),
    "copyto in a burst": (commands.copyto, None),
    "awaited launch": (partial(commands.launch_then, ending="await"), None),
    "small write": (data.write, 450),
    "small read": (data.read_into, None),
    "launch, then read": (partial(commands.launch_then, ending="read"), None),
    "small map": (data.map_tensor, None),
    "empty, fill, close": (resources.empty, None),
    "scope with one launch": (resources.scope_with_launch, None),
    "ops.elementwise": (partial(small_ops.call, form=FORMS["elementwise"]), None),
    "ops.sum": (partial(small_ops.call, form=FORMS["sum"]), None),
    "item of a stream": (data.stream, 4500),
}


async def _tallies(bench: Bench, case: Case) -> dict[tuple[str, str], _Tally]:
    tallies: defaultdict[tuple[str, str], _Tally] = defaultdict(_Tally)

    async def traced(count: int) -> Any:
        with _counting(tallies):
            result = await case.ours(count)
            await bench.scope.finish()
        return result

    await checked_run(bench, case, OURS, case.ours, _CALLS)  # This fills the caches and pools.
    await checked_run(bench, case, OURS, traced, _CALLS)
    return tallies


def _print_by_function(tallies: dict[tuple[str, str], _Tally]) -> None:
    """Print the figures for each call. Functions with under one bytecode are left out."""
    print(f"{'bytecodes':>11}{'entries':>9}")
    for (file, function), tally in sorted(tallies.items(), key=lambda item: -item[1].bytecodes):
        if tally.bytecodes >= _CALLS:
            figures = f"{tally.bytecodes / _CALLS:11.1f}{tally.entries / _CALLS:9.2f}"
            print(f"{figures}  {file.removeprefix(_PACKAGE)}: {function}")


async def bytecodes(rig: Rig, options: Options) -> AsyncIterator[Row]:
    for name, (set_up, most) in _ROWS.items():
        if not options.wants(name):
            continue
        async with rig.ctx.open_scope() as scope:
            bench = Bench(rig, scope, options.rng(name), _BAND)
            tallies = await _tallies(bench, await set_up(bench))
        count = sum(tally.bytecodes for tally in tallies.values()) / _CALLS
        yield Row(name, "bytecodes", {OURS: [count]}, [Goal("bytecodes", count, most=most)])
        if options.by_function:
            _print_by_function(tallies)
