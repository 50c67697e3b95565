"""Runs a kernel on copies between guards. The methods that return what it holds block."""

from __future__ import annotations

import functools
import itertools
import secrets
import struct
import sys
from collections.abc import Sequence

import numpy as np

from .._backend.calls import Call, KernelCall, TransferCall
from .._backend.protocol import Argument, DriverKernel, Handle, Memory, Window
from .._commands.launch import Launch
from .._core.errors import KernelFaultError
from .._core.layout import Box
from .._core.signature import Grid
from .._core.types import NDArray
from .._memory.steps import fill_calls
from .._resources.view import View
from .copies import Copy, Pointer
from .workshop import Workshop

FLAG_BYTES = 8

# These are as in guards.cl.
_TILE = 4096
_SKIP, _LOAD, _BLANK, _COMPARE, _KEEP = range(5)
_JOB = struct.Struct("4Q8s3Q")

# The flag is raised while it holds the latest of these, so it is lowered with no driver call.
_tokens = itertools.count(secrets.randbits(63))


class Sandbox:
    """Its calls are gathered, and made together when something must be known of them."""

    def __init__(
        self,
        workshop: Workshop,
        launch: Launch,
        copies: Sequence[Copy],
        images: Sequence[View],
        flag: Memory,
        device: int,
        line: object,
        *,
        timed: bool = False,
    ) -> None:
        self.launch = launch
        self.copies = copies
        self.images = images
        self.line = line
        self.outputs = [copy for copy in copies if copy.writes]
        self._workshop = workshop
        self._flag = flag
        self._token = next(_tokens)
        self._device = device
        self._timed = timed
        self._tools = workshop.prepare()
        self._group = workshop.group_sizes[device]
        self._calls: list[Call] = []
        self._is_loaded = False
        self._values = values = launch.values.copy()
        for copy in copies:
            for pointer in copy.pointers:
                nbytes = pointer.view.layout.nbytes
                values[pointer.position] = Window(copy.arena, copy.offset_of(pointer), nbytes)

    @property
    def _queue(self) -> Handle:
        return self._workshop.queue(self._device, profiling=self._timed)

    def take_calls(self) -> list[Call]:
        """Return the calls so far, for the caller to make."""
        calls, self._calls = self._calls, []
        return calls

    def flush(self) -> list[float]:
        """Make the calls so far. Returns the seconds of each run among them, if it is timed."""
        calls = self.take_calls()
        return self._workshop.run(calls, self._queue, timed=self._timed) if calls else []

    # Setting the scene

    def paint(self, copy: Copy, world: int, lo: int, hi: int) -> None:
        self._calls += fill_calls(copy.arena, lo, hi, copy.patterns[world])

    def paint_guards(self, world: int) -> None:
        for copy in self.copies:
            self._walk(self._tools.stage, copy, copy.start, world, _SKIP, 0, copy.arena)

    def load(self, worlds: int | dict[Copy, int]) -> None:
        """Fill the copies, with a world's pattern for the bytes that were never written."""
        for copy in self.copies:
            self._stage(copy, 0, worlds if isinstance(worlds, int) else worlds[copy])
        self._is_loaded = True

    def enter(self, world: int) -> None:
        """Paint the guards and load the copies."""
        for copy in self.copies:
            self._stage(copy, copy.start, world)
        self._is_loaded = True

    def _stage(self, copy: Copy, reach: int, world: int) -> None:
        """This blocks only for a copy that is partly written."""
        if copy.unwritten is None:
            mode, other = _SKIP if copy.is_constant and self._is_loaded else _LOAD, copy.lo
        elif copy.is_partly_written:
            mode, other = _SKIP, 0
            data = self._download(copy.storage.memory, copy.lo, copy.lo + copy.nbytes)
            np.copyto(data, copy.blank(world), where=copy.unwritten.runs.mask(copy.nbytes))
            self._workshop.upload(copy.arena, copy.start, data, self._queue)
        else:
            mode, other = _BLANK, int.from_bytes((copy.blanks[world] * 8)[:8], sys.byteorder)
        self._walk(self._tools.stage, copy, reach, world, mode, other, copy.storage.memory)
        if not (copy.writes or copy.is_constant):
            self.keep(copy)

    def keep(self, copy: Copy) -> None:
        """Have later scans compare a copy with what it is now."""
        self._walk(self._tools.scan, copy, 0, 0, _KEEP, 0, copy.kept, self._flag)

    def run(self, grid: Grid | None = None) -> None:
        launch = self.launch
        self._calls.append(KernelCall(launch.kernel.handle, self._values, grid or launch.grid))

    def deliver(self) -> None:
        """Copy the outputs to their tensors, unless the flag is raised.

        Unaligned views come last, as they do in a plain launch.
        """
        unaligned = dict(self.launch.copied)
        for copy in sorted(self.outputs, key=lambda copy: copy.pointers[0].position in unaligned):
            for pointer in copy.pointers:
                if pointer.writes:
                    layout, start = pointer.view.layout, copy.offset_of(pointer)
                    end = start + layout.nbytes
                    job = _JOB.pack(start, start, end, end, b"", _LOAD, layout.offset, self._token)
                    values: list[Argument] = [copy.arena, job, copy.storage.memory, self._flag]
                    grid = _grid(-(-layout.nbytes // _TILE), self._group)
                    self._calls.append(KernelCall(self._tools.deliver, values, grid))

    # A quick look, on the device

    def lower_flag(self) -> None:
        self._token = next(_tokens)

    def scan(self, world: int, *, with_outputs: bool = False) -> None:
        """Raise the flag for a changed guard or input, or an output unlike the kept one."""
        self._scan(world, _COMPARE if with_outputs else _SKIP)

    def scan_and_keep(self, world: int) -> None:
        """Raise the flag for a changed guard or input, and keep the outputs."""
        self._scan(world, _KEEP)

    def _scan(self, world: int, output_mode: int) -> None:
        kernel = self._tools.scan
        for copy in self.copies:
            if not copy.is_constant:
                mode = output_mode if copy.writes else _COMPARE
                self._walk(kernel, copy, copy.start, world, mode, 0, copy.kept, self._flag)

    def _walk(
        self,
        kernel: DriverKernel,
        copy: Copy,
        reach: int,
        world: int,
        mode: int,
        other: int,
        *buffers: Memory,
    ) -> None:
        """Send a kernel of ``guards.cl`` over a copy, and ``reach`` bytes of each guard."""
        start, end = copy.start, copy.end
        tiles = 0 if mode == _SKIP else -(-copy.nbytes // _TILE)
        if reach:
            tiles += -(-reach // _TILE) - (-(end % _TILE + reach) // _TILE)
        if tiles:
            pattern = copy.patterns[world] * 8
            job = _JOB.pack(
                start - reach, start, end, end + reach, pattern, mode, other, self._token
            )
            grid = _grid(tiles, self._group)
            self._calls.append(KernelCall(kernel, [copy.arena, job, *buffers], grid))

    def fetch_flag(self) -> None:
        self._calls.append(TransferCall(self._flag, Box(0, FLAG_BYTES), self._workshop.flag, False))

    def was_flagged(self) -> bool:
        """Say what `fetch_flag` has brought, once its call has ended."""
        return self._workshop.flag.array[:FLAG_BYTES].view(np.uint64).item() == self._token

    def is_flagged(self) -> bool:
        self.fetch_flag()
        self.flush()
        return self.was_flagged()

    # A close look, on the host

    def _download(self, memory: Memory, lo: int, hi: int) -> NDArray:
        self.flush()
        return self._workshop.download(memory, Box(lo, hi - lo), self._queue)

    def contents(self, copy: Copy) -> NDArray:
        return self._download(copy.arena, copy.start, copy.end)

    def pixels(self, image: View) -> NDArray:
        self.flush()
        memory = image.storage.memory
        boxes = image.layout.boxes(memory.row)
        return np.concatenate([self._workshop.download(memory, box, self._queue) for box in boxes])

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
def _grid(groups: int, size: int) -> Grid:
    return Grid((groups * size,), (size,), None, groups * size)
