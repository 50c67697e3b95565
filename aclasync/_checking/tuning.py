"""`Scope.tune`: times a kernel on copies with many work-group sizes, and remembers the best."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from time import perf_counter

from .._backend import cache
from .._commands.launch import Launch, launch_behind, make_launch
from .._core.command import READ, WRITES, Command
from .._core.errors import InvalidArgumentError
from .._core.failures import Refusal
from .._core.groups import candidates
from .._core.signature import LOCAL, Grid
from .._core.types import Shape
from .._memory.unwritten import Flow
from .._resources.kernel import KernelState
from .._resources.queue_state import QueueState
from .copies import FIRST, SECOND
from .sandbox import Sandbox
from .trial import Trial

_SURVEY_SECONDS = 0.8  # After this long no further size gets its first run,
_FINAL_SECONDS = 0.5  # and after this much more the best ones get no further run.
_FEWEST = 6  # This many sizes are tried however long it takes.
_FINALISTS = 12
_FINAL_ROUNDS = 25
_EQUAL_RUNS = 3  # A kernel must give the same result this often before any other is compared.
_NO_LOCAL_MEMORY = 8  # Drivers report a few bytes for a kernel that has none.


async def tune(
    queue: QueueState,
    kernel: KernelState,
    args: Sequence[object],
    total: object,
    round_up: bool,
    line: object,
) -> Shape:
    runtime, device = queue.runtime, queue.kind.device
    grid = kernel.grid(total, None, None, device, round_up)
    launch = launch_behind(make_launch(kernel, args, grid, queue))
    await runtime.loop.pause()
    if any(kernel.info.required_size):
        assert grid.local is not None
        return grid.local
    _check_comparable(launch, device)
    info, asked = runtime.devices[device], kernel.grid(total, None, None, device).total
    sizes = candidates(kernel.info, device, info.max_items, asked, round_up)
    tuning = _Tuning(launch, args, device, line, asked, sizes)
    entry = cache.entry_for(*tuning.identity(round_up), suffix="tuning")
    on_a_thread = partial(runtime.waiter.offload_to_the_end, runtime.host_tasks)
    known = await on_a_thread("look for a tuning", partial(cache.recall, entry))
    for size in sizes:
        if list(size) == known:
            return size
    runtime.check_open(queue)
    make_launch(kernel, args, grid, queue)  # An argument may have closed meanwhile.
    command = runtime.dispatcher.hold(Command(tuning, queue.owner))
    await runtime.waiter.wait_or_withdraw(command, on_interruption=tuning.stop)
    await on_a_thread("keep a tuning", partial(cache.remember, entry, tuning.best))
    return tuning.best


def _cannot_tune(launch: Launch, why: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"cannot tune {launch.label}: {why}")


def _check_comparable(launch: Launch, device: int) -> None:
    kernel = launch.kernel
    has_local = LOCAL in [parameter.kind for parameter in kernel.parameters]
    if not launch.grid.items:
        raise _cannot_tune(launch, "its global size has no items")
    if has_local or kernel.info.local_bytes[device] > _NO_LOCAL_MEMORY:
        raise _cannot_tune(
            launch,
            "it has local memory, which a work-group of another size could overrun. Build it "
            "for each size with defines=, and time those on a queue with profiling=True",
        )
    if any(mode & WRITES and lo < hi for _, lo, hi, mode in launch.other_uses):
        raise _cannot_tune(launch, "it writes an image, whose result cannot be compared on a copy")
    if not kernel.is_repeatable:
        raise _cannot_tune(launch, "its program prints or has variables, which no copy would undo")
    if not any(use[3] & WRITES for _, use in launch.pointers()):
        raise _cannot_tune(launch, "it writes to no tensor, so it has no result to compare")


class _Tuning(Trial):
    purpose = "the copies that tune() works on"
    flow = Flow(is_its_own=True)
    is_timed = True
    best: Shape
    _is_stopping = False

    def __init__(
        self,
        launch: Launch,
        args: Sequence[object],
        device: int,
        line: object,
        total: Shape,
        sizes: Sequence[Shape],
    ) -> None:
        uses = [(storage, lo, hi, READ) for storage, lo, hi, _ in launch.uses]
        super().__init__(f"tuning of {launch.label}", uses, launch, args, device, line)
        self._total = total
        self._sizes = sizes

    def identity(self, round_up: bool) -> list[object]:
        """Return all that decides the answer, apart from what the tensors hold."""
        kernel, runtime = self.launch.kernel, self.launch.kernel.runtime
        device = runtime.devices[self.device]
        pointers = [
            (
                each.position,
                copy.offset_of(each),
                each.view.layout.shape,
                str(each.view.layout.dtype),
            )
            for copy in self.copies
            for each in copy.pointers
        ]
        numbers = [value.hex() for value in self.launch.values if isinstance(value, bytes)]
        source = (kernel.source.text, kernel.source.headers, kernel.source.options)
        driver = device.handle and (device.handle.driver_version, device.handle.max_compute_units)
        return [
            device.name,
            driver,
            source,
            kernel.info.name,
            self._total,
            round_up,
            pointers,
            numbers,
        ]

    def stop(self) -> None:
        self._is_stopping = True

    def run(self, box: Sandbox) -> None:
        try:
            self._keep_reference(box)
            self.best = self._choose(box)
        except Exception as error:  # It has worked on copies, so no tensor is spoilt.
            raise Refusal(error) from None

    def _keep_reference(self, box: Sandbox) -> None:
        """That is the result of a launch with no ``local_size``."""
        box.paint_guards(FIRST)
        for number in range(_EQUAL_RUNS):
            box.load(FIRST)
            box.run()
            for copy in () if number else box.outputs:
                box.keep(copy)
            box.scan(FIRST, with_outputs=True)
        if box.is_flagged():
            box.refuse_stray_writes(FIRST)
            raise _cannot_tune(
                self.launch, "its result differs between equal runs, as atomics or a race can cause"
            )

    def _choose(self, box: Sandbox) -> Shape:
        times: dict[Shape, list[float]] = {}
        for size in self._while_there_is_time(self._sizes, _SURVEY_SECONDS, _FEWEST):
            if self._gives_the_same(box, size):  # Its first run may also have been compiled for.
                times[size] = self._time(box, [size, size])
        if not times:
            raise _cannot_tune(
                self.launch, "no work-group size gives the result that it has with none"
            )
        finalists = sorted(times, key=lambda size: min(times[size]))[:_FINALISTS]
        for _ in self._while_there_is_time([()] * _FINAL_ROUNDS, _FINAL_SECONDS, 1):
            for size, seconds in zip(finalists, self._time(box, finalists), strict=True):
                times[size].append(seconds)
        return min(finalists, key=lambda size: statistics.median(times[size]))

    def _while_there_is_time(
        self, sizes: Sequence[Shape], seconds: float, fewest: int
    ) -> Iterator[Shape]:
        end = perf_counter() + seconds
        for count, size in enumerate(sizes):
            if self._is_stopping or (count >= fewest and perf_counter() > end):
                return
            yield size

    def _grid(self, size: Shape) -> Grid:
        return self.launch.kernel.grid_of(self._total, size, None, self.device, True)

    def _gives_the_same(self, box: Sandbox, size: Shape) -> bool:
        box.lower_flag()
        box.load(FIRST)
        box.run(grid := self._grid(size))
        box.scan(FIRST, with_outputs=True)
        if grid.total != self._total:  # The further items may read the guards.
            box.paint_guards(SECOND)
            box.load(FIRST)
            box.run(grid)
            box.scan(SECOND, with_outputs=True)
            box.paint_guards(FIRST)
        if is_flagged := box.is_flagged():
            box.paint_guards(FIRST)
        return not is_flagged

    def _time(self, box: Sandbox, sizes: Sequence[Shape]) -> list[float]:
        for size in sizes:
            box.load(FIRST)
            box.run(self._grid(size))
        return box.flush()
