"""Find and measure bright objects, with SciPy and kernels taking turns on the same tensors.

A host task is ordered like a kernel, by what it reads and writes. So the four steps are called one
after the other with no waiting, and one frame's SciPy steps overlap another's kernels.
"""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import command
import numpy as np
import trio
from numpy.typing import NDArray
from scipy import ndimage
from sources import Frame

from aclasync import Context, Program, Scope

SOURCE = Path(__file__).with_suffix(".cl")
LARGEST, SMALLEST = 71, 7  # the widths of an object, in pixels
CONTRAST = 50  # by which an object is brighter than its background, out of 255


def find_background(frame: NDArray[np.uint8], background: NDArray[np.uint8]) -> None:
    ndimage.grey_opening(frame, LARGEST, output=background)


def label_objects(mask: NDArray[np.bool_], labels: NDArray[np.int32]) -> None:
    solid = ndimage.binary_opening(ndimage.binary_fill_holes(mask), np.ones((SMALLEST, SMALLEST)))
    ndimage.label(solid, output=labels)


async def measure(program: Program, scope: Scope, pixels: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """Return the area of each object."""
    frame = await scope.upload(pixels)
    background = await scope.empty(frame.shape, np.uint8)
    mask = await scope.empty(frame.shape, np.bool_)
    labels = await scope.empty(frame.shape, np.int32)
    areas = await scope.zeros(frame.size // SMALLEST**2, np.uint32)  # no more objects would fit

    scope.run_host(find_background, reads=[frame], writes=[background])
    scope.launch(program.stand_out, frame, background, mask, CONTRAST, global_size=frame.size)
    scope.run_host(label_objects, reads=[mask], writes=[labels])
    scope.launch(program.measure, labels, areas, global_size=frame.size)

    found = await areas.read()  # the only wait; it would raise the error of any step above
    return found[found > 0]


def load(frame: Frame) -> NDArray[np.uint8]:
    return np.rint(frame.load() * 255).astype(np.uint8)


def check_and_save(
    frame: Frame, pixels: NDArray[np.uint8], areas: NDArray[np.uint32], out: Path
) -> command.Verdict:
    labels = np.empty(pixels.shape, np.int32)
    label_objects(ndimage.white_tophat(pixels, LARGEST) > CONTRAST, labels)
    np.savetxt(command.fresh(out / f"{frame.file_name}.areas.txt"), areas, "%d")
    is_right = np.array_equal(areas, np.bincount(labels.ravel())[1:])
    return is_right, f"{len(areas)} objects, covering {areas.sum()} pixels"


async def process(program: Program, out: Path, scope: Scope, frame: Frame) -> command.Verdict:
    pixels = await trio.to_thread.run_sync(load, frame)
    areas = await measure(program, scope, pixels)
    return await trio.to_thread.run_sync(check_and_save, frame, pixels, areas, out)


async def run(frames: Sequence[Frame], out: Path, device: str | None) -> bool:
    async with Context(device=device) as ctx:
        program = await ctx.build(SOURCE)
        async with ctx.stream(partial(process, program, out), frames) as verdicts:
            went_well = await command.report(frames, verdicts)
    return went_well


if __name__ == "__main__":
    sys.exit(command.main(run, __doc__, Path("out/host_tasks")))
