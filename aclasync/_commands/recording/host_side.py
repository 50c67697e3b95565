"""The host's side of a recording's transfers: from the caller's arrays, and into the results."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from ..._core.command import Command
from ..._core.errors import OutOfMemoryError
from ..._core.layout import Layout
from ..._core.types import MIB, NDArray
from ..._core.values import check_fit
from ..._engine.steps import Once, ThreadLimit, ThreadStep
from ..._memory.moves import bytes_of
from ..._memory.pinned import RECYCLED_FROM
from ..._memory.pinned_ranges import PinnedRange
from ..._memory.staging import INLINE
from ..._resources.host_arrays import as_array
from ..._runtime.runtime import Runtime
from .plan import Detours
from .script import HostStage, Script
from .stand_ins import Values

ON_LOOP = 2 * MIB  # The loop copies this much for one command; a thread would take longer.
_SMALLEST_PIECE = 4 * MIB

# This is a target, its source, and whether the values must first be checked against the target.
_Copy: TypeAlias = tuple[NDArray, NDArray, bool]


class _Help(ThreadStep):
    def __init__(self, limit: ThreadLimit, fn: Callable[[], object], side: HostSide) -> None:
        super().__init__(limit)
        self._fn = fn
        self._side = side

    def run(self) -> None:
        self._fn()

    def release(self) -> None:
        self._side.helped(self)


class HostSide:
    """Moves the arrays of one playback's items. ``on_idle`` is called as the last helper ends."""

    def __init__(self, runtime: Runtime, script: Script, on_idle: Callable[[], None]) -> None:
        self.helpers: dict[_Help, Command] = {}
        self.error: BaseException | None = None  # the first of a helper's
        self.area: dict[HostStage, list[NDArray]] = {}  # for each transfer and each item
        self.pinnings: dict[PinnedRange, None] = {}  # The command holds these.
        self._runtime = runtime
        self._script = script
        self._on_idle = on_idle
        self._later: list[_Copy] = []  # `finish_taking_in` has these copies made.
        self._direct: dict[HostStage, dict[int, NDArray]] = {}  # The driver uses these bytes.
        self._results: list[tuple[HostStage, int, NDArray]] = []  # the large ones, with their item

    def help(self, limit: ThreadLimit, label: str, fn: Callable[[], object]) -> None:
        """Have a worker call ``fn``."""
        step = _Help(limit, fn, self)
        self.helpers[step] = command = Command(Once(label, step))
        self._runtime.dispatcher.place(command)

    def helped(self, step: _Help) -> None:
        command = self.helpers.pop(step)
        self.error = self.error or command.error
        if not self.helpers:
            self._on_idle()

    def note_pinnings(self, arrays: Iterable[object]) -> None:
        for array in arrays:
            if isinstance(array, np.ndarray) and (
                pinned := self._runtime.pinned_ranges.under(array)
            ):
                self.pinnings[pinned] = None

    def take_in(self, item: int, values: Values, *, may_keep: bool) -> None:
        """Copy an item's uploads to the area. With ``may_keep`` that can be later, or never."""
        script, copies, direct = self._script, [], []
        for stage in script.uploads:
            assert stage.array is not None
            array = stage.array(values)
            if may_keep and stage.layout.nbytes >= RECYCLED_FROM and self._is_direct(stage, array):
                direct.append((stage, array))
            else:
                copies.append((self.area[stage][item], array, stage.checked))
        # Several reads into the caller's arrays may overlap, and so are copied out in their order.
        if len(script.outs) == 1 and (out := script.outs[0]).array is not None:
            array = out.array(values)
            if out.layout.nbytes >= RECYCLED_FROM and self._is_direct(out, array):
                direct.append((out, array))
        if may_keep and script.upload_bytes >= RECYCLED_FROM:
            self._later += copies
        else:
            _copy(copies)
        for stage, array in direct:
            self._direct.setdefault(stage, {})[item] = bytes_of(array)

    def finish_taking_in(self) -> None:
        """All items are there. Make the copies that were put off."""
        copies, self._later = self._later, []
        if sum([target.nbytes for target, _, _ in copies]) > ON_LOOP:
            self._share_out("stage an upload", copies)
        else:
            self._copy_or_note(copies)

    def _copy_or_note(self, copies: Sequence[_Copy]) -> None:
        try:
            _copy(copies)
        except Exception as error:
            self.error = error

    def load(self, values: Values, positions: Sequence[int]) -> None:
        """Do the same on a worker, for the only item, whose arrays may have to be read first."""

        def load() -> None:
            for position in positions:
                values[position] = as_array(values[position])
            uploads = [(stage, stage.array) for stage in self._script.uploads if stage.array]
            _copy([(self.area[stage][0], get(values), stage.checked) for stage, get in uploads])

        self.help(self._runtime.host_tasks, "read an array", load)

    def _is_direct(self, stage: HostStage, array: NDArray) -> bool:
        """Whether the driver can use the array's own bytes."""
        is_plain = array.dtype == stage.layout.dtype and array.flags.c_contiguous
        return is_plain and (
            self._is_reachable(array) or any(pinned.covers(array) for pinned in self.pinnings)
        )

    def _is_reachable(self, array: NDArray) -> bool:
        return self._runtime.backend.shared or self._runtime.host.is_pinned(array)

    def make_results(self, count: int) -> None:
        """Get the arrays for large results, which the driver fills itself if they are pinned."""
        host, unpinned = self._runtime.host, []
        for stage in self._script.reads:
            if stage.array is None and stage.layout.nbytes >= RECYCLED_FROM:
                for item in range(count):
                    self._results.append((stage, item, array := host.empty(stage.layout)))
                    if self._is_reachable(array):
                        self._direct.setdefault(stage, {})[item] = bytes_of(array)
                    elif host.is_reused(array):
                        unpinned.append(self._results[-1])
        if unpinned:
            self.help(self._runtime.driver_threads, "pin memory", partial(self._pin, unpinned))

    def _pin(self, results: Sequence[tuple[HostStage, int, NDArray]]) -> None:
        with contextlib.suppress(OutOfMemoryError):  # The area serves as well.
            for stage, item, array in results:
                self._runtime.host.pin(array)
                self._direct.setdefault(stage, {})[item] = bytes_of(array)

    @property
    def detours(self) -> Detours:
        return self._direct

    def take_out(self, items: Sequence[Values]) -> None:
        """Once the device has ended, see to the large results and the callers' arrays."""
        copies: list[_Copy] = []
        for stage in self._script.reads:
            if stage.array is not None:
                direct = self._direct.get(stage, ())
                for item, values in enumerate(items):
                    if item not in direct:
                        copies.append((stage.array(values), self.area[stage][item], stage.checked))
        for stage, item, array in self._results:
            items[item][stage.position] = array
            if item not in self._direct.get(stage, ()):
                copies.append((array, self.area[stage][item], False))
        if not copies:
            return
        if sum([target.nbytes for target, _, _ in copies]) <= INLINE:
            self._copy_or_note(copies)  # The tensors are sound, so the command cannot fail by it.
        elif len(self._script.outs) > 1 or any(checked for _, _, checked in copies):
            self.help(self._runtime.transfer_threads, "copy results", partial(_copy, copies))
        else:
            self._share_out("copy a result", copies)

    def take_small_results(self, item: int, values: Values) -> None:
        """These are copied only when wanted, so that each can have the memory of the last."""
        for stage in self._script.small_reads:
            values[stage.position] = self.area[stage][item].copy()

    def _share_out(self, label: str, copies: Sequence[_Copy]) -> None:
        """Each part costs turns at the GIL, so there are several only while threads are idle."""
        limit = self._runtime.transfer_threads
        nbytes = sum([target.nbytes for target, _, _ in copies])
        idle = limit.share - limit.running - len(limit.backlog)
        parts = max(min((idle + 1) // 2, nbytes // _SMALLEST_PIECE), 1)
        pieces: list[_Copy] = []
        for target, source, checked in copies:
            layout, size = Layout(target.shape, target.dtype), -(-nbytes // parts)
            pairs = zip(layout.pieces(target, size), layout.pieces(source, size), strict=True)
            pieces += [(to, at, checked) for (_, to), (_, at) in pairs]
        with self._runtime.dispatcher.paused():  # None may end before all are counted.
            for part in range(min(parts, len(pieces))):
                self.help(limit, label, partial(_copy, pieces[part::parts]))

    def clear_up(self) -> None:
        """Let go of the arrays, so that their memory is recycled without the collector."""
        self.area, self._direct, self._results, self._later = {}, {}, [], []
        self._on_idle = _nothing


def _nothing() -> None:
    """Stands for a callback that is no longer wanted."""


def _copy(copies: Sequence[_Copy]) -> None:
    for target, source, checked in copies:
        if checked:
            check_fit(source, target.dtype)
        target[...] = source


def needs_a_thread(values: Values, positions: Sequence[int]) -> bool:
    """Whether reading one of these arrays may wait, as for a file."""
    for position in positions:
        array = values[position]
        if type(array) is np.ndarray:
            if type(array.base) is np.memmap:
                return True
        elif isinstance(array, np.memmap) or not isinstance(array, np.ndarray):
            return True
    return False
