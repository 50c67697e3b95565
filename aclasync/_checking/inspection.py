"""Judges one launch, by running it in two worlds.

The worlds differ in what the guards and the unwritten bytes hold, so a right kernel gives the same
in both. That is found out on the device. Only if it does not, the results come to the host.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from .._core.errors import KernelFaultError
from .._core.runs import Mask, Runs
from .._core.types import NDArray
from .._memory.unwritten import Unwritten
from .._resources.view import View
from .copies import FIRST, SECOND, Copy
from .sandbox import Sandbox

# A difference counts only if it repeats exactly this often, as that of atomics does not.
_REPEATS = 10
_LOOKS = 3

_Output: TypeAlias = Copy | View  # It is a tensor's copy, or an image.
_Results: TypeAlias = dict[_Output, NDArray]  # Each output has its bytes.
_Masks: TypeAlias = dict[_Output, Mask]
_Scene: TypeAlias = Callable[[], object]  # It changes the first world, just before a run.


def look_quickly(box: Sandbox) -> None:
    """Gather the calls that run the launch, and deliver its outputs unless they raise the flag."""
    is_repeatable = box.launch.kernel.is_repeatable
    if is_repeatable:
        box.enter(SECOND)
        box.run()
        box.scan_and_keep(SECOND)
    box.enter(FIRST)
    box.run()
    box.scan(FIRST, with_outputs=is_repeatable)
    box.deliver()
    box.fetch_flag()


def look_closely(box: Sandbox) -> dict[Copy, Unwritten]:
    """After a run in the first world, raise the launch's fault or else deliver its outputs.

    This blocks. It returns the bytes of those that mean nothing.
    """
    box.refuse_stray_writes(FIRST)
    found = _CloseLook(box).judge() if box.launch.kernel.is_repeatable else {}
    box.lower_flag()
    box.deliver()
    box.flush()
    return found


class _CloseLook:
    """The sandbox has just run in the first world, and is left with the result of a whole run."""

    def __init__(self, box: Sandbox) -> None:
        self._box = box
        self._used: _Masks = {copy: copy.used_bytes() for copy in box.outputs}
        self._first = self._results()

    def judge(self) -> dict[Copy, Unwritten]:
        box = self._box
        second = self._run(self._second_guards, self._second_unwritten)
        box.refuse_stray_writes(SECOND)
        untouched = {copy: self._untouched(copy, self._first, second) for copy in box.outputs}
        computed: _Masks = {}
        differences = [self._differences(copy, second) & ~untouched[copy] for copy in box.outputs]
        differences += [self._differences(image, second) for image in box.images]
        if any(mask.any() for mask in differences):
            for _ in range(_LOOKS):  # A result that varies may look untouched by chance.
                pair = self._run(), self._run(self._second_unwritten)
                untouched = {c: mask & self._untouched(c, *pair) for c, mask in untouched.items()}
            if self._depends_on(self._second_guards):
                self._refuse_stray_read()
            if any(copy.unwritten for copy in box.copies):
                computed = self._depends_on(self._second_unwritten)
        found = {
            copy: self._describe(copy, untouched[copy], computed.get(copy)) for copy in box.outputs
        }
        self._run()
        return {copy: each for copy, each in found.items() if each is not None}

    def _second_guards(self) -> None:
        self._box.paint_guards(SECOND)

    def _second_unwritten(self) -> None:
        self._box.load(SECOND)

    def _run(self, *changes: _Scene) -> _Results:
        self._box.enter(FIRST)
        for change in changes:
            change()
        self._box.run()
        return self._results()

    def _results(self) -> _Results:
        box = self._box
        results: _Results = {copy: box.contents(copy) for copy in box.outputs}
        return results | {image: box.pixels(image) for image in box.images}

    def _differences(
        self, output: _Output, results: _Results, base: _Results | None = None
    ) -> Mask:
        differences: Mask = results[output] != (base or self._first)[output]
        return differences & self._used.get(output, True)

    def _untouched(self, copy: Copy, first: _Results, second: _Results) -> Mask:
        """Return the bytes that were never written, and that the kernel has left as they were."""
        if copy.unwritten is None:
            return np.zeros(copy.nbytes, bool)
        one, other = copy.blank(FIRST), copy.blank(SECOND)
        is_as_it_was: Mask = (first[copy] == one) & (second[copy] == other) & (one != other)
        return copy.unwritten.runs.mask(copy.nbytes) & is_as_it_was & self._used[copy]

    def _depends_on(self, change: _Scene) -> _Masks:
        """Return the bytes that a change decides, in outputs that nothing else makes differ."""
        changed = self._run(change)
        masks = {output: self._differences(output, changed) for output in changed}
        steady = [output for output, mask in masks.items() if mask.any()]
        for base, changes in [(self._first, ()), (changed, (change,))] * _REPEATS:
            if steady:
                again = self._run(*changes)
                steady = [each for each in steady if not self._differences(each, again, base).any()]
        return {output: masks[output] for output in steady}

    def _refuse_stray_read(self) -> None:
        box = self._box
        for copy in box.copies:
            for is_past, where in ((True, "past the end of"), (False, "before")):
                if (byte := self._nearest_that_matters(copy, is_past)) is not None:
                    raise box.fault(copy, byte, f"has a result that depends on a read {where}")
        raise KernelFaultError(
            f"{box.launch.label} has a result that depends on what it reads beyond several of its "
            f"arguments. The launch is at {box.line}",
            box.launch.kernel.info.name,
        )

    def _nearest_that_matters(self, copy: Copy, is_past: bool) -> int | None:
        """Return the nearest to the copy of the bytes in one guard that decide a result."""
        width = len(copy.patterns[FIRST])

        def change(count: int) -> _Scene:
            lo = copy.end if is_past else copy.start - count * width
            return partial(self._box.paint, copy, SECOND, lo, lo + count * width)

        def matters(count: int) -> bool:
            results = self._run(change(count))
            return any(self._differences(output, results).any() for output in outputs)

        if not (outputs := self._depends_on(change(most := copy.start // width))):
            return None
        count = bisect_left(range(most), True, 1, key=matters)
        return copy.end + (count - 1) * width if is_past else copy.start - count * width

    def _describe(self, copy: Copy, untouched: Mask, computed: Mask | None) -> Unwritten | None:
        if computed is None or not (computed & ~untouched).any():
            runs = Runs.of_mask(untouched)
            return copy.unwritten._replace(runs=runs) if copy.unwritten and runs else None
        sources = [source for source in self._box.copies if source.unwritten]
        if len(sources) > 1:
            sources = [each for each in sources if self._feeds(each, copy, untouched)] or sources
        causes = [source.unwritten for source in sources if source.unwritten]
        origins = [origin for cause in causes for origin in cause.origins]
        readers = [cause.reader for cause in causes if cause.reader]
        reader = readers[0] if readers else f"{self._box.launch.label} at {self._box.line}"
        return Unwritten(Runs.of_mask(computed | untouched), tuple(origins), reader)

    def _feeds(self, source: Copy, output: Copy, untouched: Mask) -> bool:
        worlds = {copy: SECOND if copy is source else FIRST for copy in self._box.copies}
        results = self._run(partial(self._box.load, worlds))
        return bool((self._differences(output, results) & ~untouched).any())
