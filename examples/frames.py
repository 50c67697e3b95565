"""Stream a folder of frames through a blur, an edge filter and a histogram on an OpenCL device.

Several frames are in flight at once, so decoding, transfers, kernels and saving overlap while the
event loop stays free. Every result is checked against SciPy.
"""

import csv
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import command
import numpy as np
import sheet
import trio
from edges import BINS, RADIUS, SIGMA, SOBEL, EdgeDetector
from numpy.typing import NDArray
from pixels import Grey, to_png
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from scipy import ndimage
from sources import Frame, UnreadableError

from aclasync import Context, Scope

TOLERANCE = 1e-5  # float32 rounding over some 30 terms, on values from 0 to 1
REPEATS = 32  # of one frame, to time the device's part alone


@dataclass(frozen=True)
class Result:
    frame: Frame
    pixels: int
    error: float  # the largest difference from SciPy
    is_right: bool
    counts: NDArray[np.uint32]
    entry: sheet.Entry | None


class Heartbeat:
    """Asks to wake every millisecond, and remembers the longest that it was kept waiting."""

    longest_stall = 0.0

    async def run(self) -> None:
        while True:
            due = time.perf_counter() + 0.001
            await trio.sleep(0.001)
            self.longest_stall = max(self.longest_stall, time.perf_counter() - due)


async def detect(
    detector: EdgeDetector, scope: Scope, grey: Grey
) -> tuple[Grey, NDArray[np.uint32]]:
    """The device's part. The tensors are closed with ``scope``; the arrays are the caller's."""
    edges = await detector.edges(scope, grey)
    counts = await detector.histogram(scope, edges)
    return await edges.read(), await counts.read()


def reference(grey: Grey) -> NDArray[np.float64]:
    """The same edges by SciPy, in double precision."""
    blurred = ndimage.gaussian_filter(grey, SIGMA, radius=RADIUS, mode="nearest", output=float)
    dx, dy = (ndimage.correlate(blurred, weights, mode="nearest") for weights in (SOBEL, SOBEL.T))
    return np.asarray(np.hypot(dx, dy).clip(max=1))


def check_and_save(
    frame: Frame, grey: Grey, edges: Grey, counts: NDArray[np.uint32], out: Path
) -> Result:
    error = float(np.abs(edges - reference(grey)).max())
    is_right = error <= TOLERANCE and np.array_equal(counts, np.histogram(edges, BINS, (0, 1))[0])
    command.fresh(out / f"{frame.file_name}.edges.png").write_bytes(to_png(edges))
    entry = sheet.Entry(frame.label, sheet.thumbnail(grey), sheet.thumbnail(edges), counts)
    return Result(frame, grey.size, error, is_right, counts, entry)


async def process_all(
    ctx: Context, detector: EdgeDetector, frames: Sequence[Frame], out: Path, console: Console
) -> list[Result]:
    cores = trio.CapacityLimiter(os.cpu_count() or 1)

    async def process(scope: Scope, frame: Frame) -> Result:
        grey = await trio.to_thread.run_sync(frame.load, limiter=cores)
        edges, counts = await detect(detector, scope, grey)
        finish = partial(check_and_save, frame, grey, edges, counts, out)
        return await trio.to_thread.run_sync(finish, limiter=cores)

    done: list[Result] = []
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console) as progress:
        async with ctx.stream(process, frames) as results:
            for frame in progress.track(frames, description="frames"):
                try:
                    result = await anext(results)
                except UnreadableError as error:  # raised in that frame's place; the rest go on
                    console.print(str(error), style="yellow")
                    continue
                if not result.is_right:
                    console.print(f"MISMATCH in {frame.name}", style="red")
                if len(done) >= sheet.MOST:  # so that a long run keeps no more pictures
                    result = replace(result, entry=None)
                done.append(result)
    return done


async def time_device(ctx: Context, detector: EdgeDetector, frame: Frame) -> float:
    """Return the pixels a second of upload, kernels and download, for copies of one frame."""
    grey = await trio.to_thread.run_sync(frame.load)
    start = time.perf_counter()
    async with ctx.stream(partial(detect, detector), [grey] * REPEATS) as results:
        pixels = sum([edges.size async for edges, _ in results])
    return pixels / (time.perf_counter() - start)


def save_summary(results: Sequence[Result], out: Path) -> None:
    with command.fresh(out / "histograms.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["frame", *(index / BINS for index in range(BINS))])
        table.writerows([result.frame.name, *result.counts] for result in results)
    entries = [result.entry for result in results if result.entry]
    heading = f"{len(entries)} of {len(results)} frames: input, edges, histogram of edges (log)"
    sheet.draw(entries, heading, command.fresh(out / "contact-sheet.png"))


async def run(frames: Sequence[Frame], out: Path, device: str | None) -> bool:
    """Process ``frames`` and report. Returns whether every result is right."""
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    heartbeat = Heartbeat()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(heartbeat.run)
        async with Context(device=device) as ctx:
            console.print(f"device:         {ctx.cl_device.name} ({ctx.cl_device.platform.name})")
            detector = await EdgeDetector.create(ctx)
            start = time.perf_counter()
            results = await process_all(ctx, detector, frames, out, console)
            seconds, staged = time.perf_counter() - start, ctx.statistics().bytes_staged
            if results:
                largest = max(results, key=lambda result: result.pixels).frame
                device_rate = await time_device(ctx, detector, largest)
        nursery.cancel_scope.cancel()
    if not results:
        console.print("no frame could be read", style="red")
        return False

    await trio.to_thread.run_sync(save_summary, results, out)
    right = sum(result.is_right for result in results)
    megapixels = sum(result.pixels for result in results) / 1e6
    console.print(
        f"frames:         {right} match SciPy, {len(results) - right} do not, "
        f"{len(frames) - len(results)} unreadable "
        f"(largest difference {np.max([result.error for result in results]):.1e})\n"
        f"throughput:     {len(results) / seconds:.1f} frames/s, {megapixels / seconds:.1f} "
        "megapixels/s with decoding, the SciPy check and saving\n"
        f"                {device_rate / 1e6:.1f} megapixels/s for upload, kernels and download "
        f"alone ({largest.name}, {REPEATS} times)\n"
        f"pinned staging: {staged:,} bytes{'' if staged else ' (no transfer needed it)'}\n"
        f"longest stall:  {heartbeat.longest_stall * 1e3:.1f} ms of the event loop, "
        "from opening the context to closing it\n"
        f"results:        {out}, with contact-sheet.png and histograms.csv"
    )
    if frames[0].credit:
        console.print("pictures:       from scikit-image; the contact sheet credits each")
    return right == len(results)


if __name__ == "__main__":
    sys.exit(command.main(run, __doc__, Path("out/frames")))
