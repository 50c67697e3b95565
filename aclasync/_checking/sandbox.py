"""Runs a kernel on copies between guards. Its methods block, and are for the workshop's thread."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence

import numpy as np

from .._backend.calls import Call, CopyCall, FillCall, KernelCall, TransferCall
from .._backend.protocol import DriverKernel, Memory, Window
from .._commands.launch import Launch
from .._core.errors import KernelFaultError
from .._core.layout import Box
from .._core.signature import Grid
from .._core.types import NDArray
from .._memory.steps import fill_calls
from .copies import NEAR, Copy, Pointer
from .workshop import Workshop

FLAG_BYTES = 16
_GROUP = 64  # One size serves all arenas, since some drivers compile for each.
_STRETCH = 64  # A work-item of guards.cl takes this many bytes.
_JOB = struct.Struct("4Q8sQ16x")  # This is the `ulong8` that guards.cl takes.


class Sandbox:
    """Its calls are gathered, and made together when something must be known of them."""

    def __init__(
        self,
        workshop: Workshop,
        launch: Launch,
        copies: Sequence[Copy],
        flag: Memory,
        device: int,
        line: object,
        *,
        timed: bool = False,
    ) -> None:
        self.launch = launch
        self.copies = copies
        self.line = line
        self.outputs = [copy for copy in copies if copy.writes]
        self._workshop = workshop
        self._flag = flag
        self._timed = timed
        self._queue = workshop.queue(device, profiling=timed)
        self._tools = workshop.prepare()
        self._calls: list[Call] = []
        self._is_loaded = False
        self._values = values = launch.values.copy()
        for copy in copies:
            for pointer in copy.pointers:
                nbytes = pointer.view.layout.nbytes
                values[pointer.position] = Window(copy.arena, copy.offset_of(pointer), nbytes)
        self.lower_flag()

    def flush(self) -> list[float]:
        """Make the calls so far. Returns the seconds of each run among them, if it is timed."""
        calls, self._calls = self._calls, []
        return self._workshop.run(calls, self._queue, timed=self._timed) if calls else []

    # Setting the scene

    def paint(self, copy: Copy, world: int, lo: int, hi: int) -> None:
        self._calls += fill_calls(copy.arena, lo, hi, copy.patterns[world])

    def paint_guards(self, world: int, *, only_near: bool = False) -> None:
        for copy in self.copies:
            self._walk(self._tools.paint, copy, world, only_near, False)

    def load(self, worlds: int | dict[Copy, int]) -> None:
        """Fill the copies, with a world's pattern for the bytes that were never written."""
        for copy in self.copies:
            world = worlds if isinstance(worlds, int) else worlds[copy]
            if copy.unwritten is None:
                if not (copy.is_constant and self._is_loaded):
                    self._copy(copy.arena, copy.start, copy.storage.memory, copy.lo, copy.nbytes)
            elif copy.unwritten.runs.is_range(0, copy.nbytes):
                self._calls += fill_calls(copy.arena, copy.start, copy.end, copy.blanks[world])
            else:
                data = self._download(copy.storage.memory, copy.lo, copy.lo + copy.nbytes)
                mask = copy.unwritten.runs.mask(copy.nbytes)
                np.copyto(data, copy.blank(world), where=mask)
                self._workshop.upload(copy.arena, copy.start, data, self._queue)
            if not (copy.writes or copy.is_constant):
                self.keep(copy)
        self._is_loaded = True

    def keep(self, copy: Copy) -> None:
        """Have later scans compare a copy with what it is now."""
        self._copy(copy.kept, 0, copy.arena, copy.start, copy.nbytes)

    def run(self, grid: Grid | None = None) -> None:
        launch = self.launch
        self._calls.append(KernelCall(launch.kernel.handle, self._values, grid or launch.grid))

    def write_back(self) -> None:
        """Unaligned views come last, as they do in a plain launch."""
        unaligned = dict(self.launch.copied)
        for copy in sorted(self.outputs, key=lambda copy: copy.pointers[0].position in unaligned):
            for pointer in copy.pointers:
                if pointer.writes:
                    layout, at = pointer.view.layout, copy.offset_of(pointer)
                    self._copy(copy.storage.memory, layout.offset, copy.arena, at, layout.nbytes)
        self.flush()

    def _copy(self, target: Memory, to: int, source: Memory, at: int, nbytes: int) -> None:
        self._calls.append(CopyCall(target, Box(to, nbytes), source, Box(at, nbytes)))

    # A quick look, on the device

    def lower_flag(self) -> None:
        self._calls.append(FillCall(self._flag, Box(0, FLAG_BYTES), bytes(FLAG_BYTES)))

    def scan(self, world: int, *, only_near: bool = False, with_outputs: bool = False) -> None:
        """Raise the flag for a changed guard or input, or an output unlike the kept one."""
        for copy in self.copies:
            if copy.is_constant:
                continue
            has_kept = with_outputs or not copy.writes
            self._walk(self._tools.scan, copy, world, only_near, has_kept, copy.kept, self._flag)

    def _walk(
        self,
        kernel: DriverKernel,
        copy: Copy,
        world: int,
        only_near: bool,
        has_kept: bool,
        *more: Memory,
    ) -> None:
        """Send a kernel of ``guards.cl`` over the guards, and with ``has_kept`` the copy too."""
        reach = min(NEAR, copy.start) if only_near else copy.start
        lo, hi = copy.start - reach, copy.end + reach
        job = _JOB.pack(lo, copy.start, copy.end, hi, copy.patterns[world] * 8, has_kept)
        if nbytes := 2 * reach + (copy.nbytes if has_kept else copy.nbytes % _STRETCH):
            grid = _grid(-(-nbytes // (_STRETCH * _GROUP)))
            self._calls.append(KernelCall(kernel, [copy.arena, job, *more], grid))

    def is_flagged(self) -> bool:
        self._calls.append(TransferCall(self._flag, Box(0, 4), self._workshop.flag, False))
        self.flush()
        return bool(self._workshop.flag.array[:4].any())

    # A close look, on the host

    def _download(self, memory: Memory, lo: int, hi: int) -> NDArray:
        self.flush()
        return self._workshop.download(memory, lo, hi, self._queue)

    def contents(self, copy: Copy) -> NDArray:
        return self._download(copy.arena, copy.start, copy.end)

    def refuse_stray_writes(self, world: int) -> None:
        """Raise for the first byte that the last run had no right to change."""
        for copy in self.copies:
            if copy.is_constant:
                continue
            for lo, hi, what in (
                (copy.end, copy.size, "past the end of"),
                (0, copy.start, "before"),
            ):
                changed = self._download(copy.arena, lo, hi) != copy.painted(world, hi - lo)
                if changed.any():
                    raise self.fault(copy, lo + int(changed.argmax()), f"writes {what}")
            if not copy.writes:
                changed = self.contents(copy) != self._download(copy.kept, 0, copy.nbytes)
                if changed.any():
                    at = copy.start + int(changed.argmax())
                    raise self.fault(copy, at, "writes through the readonly() view of")

    def fault(self, copy: Copy, byte: int, what: str) -> KernelFaultError:
        """Return the error for a byte of an arena, in the terms of the nearest pointer."""

        def distance(pointer: Pointer) -> tuple[int, bool]:
            start = copy.offset_of(pointer)
            gap = max(start - byte, byte + 1 - start - pointer.view.layout.nbytes, 0)
            return gap, pointer.parameter.read_only

        pointer, kernel = min(copy.pointers, key=distance), self.launch.kernel
        element = (byte - copy.offset_of(pointer)) // pointer.element_bytes
        view = pointer.view
        return KernelFaultError(
            f"{kernel.label} {what} argument {pointer.position}, `{pointer.parameter.text}`, at "
            f"element {element} of {view.layout.nbytes // pointer.element_bytes}. It got "
            f"{view.life.label} with shape {view.layout.shape}, and global_size "
            f"{self.launch.grid.total}{self._hint(view.layout.shape)}. "
            f"The launch is at {self.line}",
            kernel.info.name,
            pointer.parameter.name,
            element,
        )

    def _hint(self, shape: tuple[int, ...]) -> str:
        is_unreversed = self.launch.grid.total == shape != shape[::-1]
        return ", which is in the reverse of NumPy's order: use over=" if is_unreversed else ""


@functools.lru_cache
def _grid(groups: int) -> Grid:
    return Grid((groups * _GROUP,), (_GROUP,), None, groups * _GROUP)
