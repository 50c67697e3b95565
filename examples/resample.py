"""Rotate and zoom frames through an OpenCL image and a sampler, and check them against SciPy."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import command
import numpy as np
import trio
from numpy.typing import NDArray
from pixels import Grey, to_png
from scipy import ndimage
from sources import Frame

from aclasync import Context, Program, Sampler, Scope

SOURCE = Path(__file__).with_suffix(".cl")
ANGLE, ZOOM = np.radians(20), 1.5


def transform(shape: tuple[int, ...]) -> NDArray[np.float64]:
    """The 2x3 matrix from an output pixel's (row, column, 1) to its place in the input."""
    cos, sin = np.cos(ANGLE), np.sin(ANGLE)
    turn = np.array([[cos, sin], [-sin, cos]]) / ZOOM
    centre = (np.array(shape) - 1) / 2
    return np.column_stack([turn, centre - turn @ centre])


def tolerance(grey: Grey) -> float:
    """How far a right result may be from exact bilinear interpolation.

    A GPU keeps 8 bits of an interpolation weight, so along each axis it may sample 1/256 of a pixel
    from where it was asked to, and float32 coordinates add a little. That changes the value by at
    most that fraction of the largest step between neighbours.
    """
    slip = 1 / 256 + 4 * float(np.spacing(np.float32(max(grey.shape))))
    steps = sum(float(np.abs(np.diff(grey, axis=axis)).max(initial=0)) for axis in (0, 1))
    return slip * steps + 1e-6


def check_and_save(frame: Frame, grey: Grey, warped: Grey, out: Path) -> command.Verdict:
    expected = ndimage.affine_transform(grey, transform(grey.shape), order=1, mode="nearest")
    error, allowed = np.abs(warped - expected).max(), tolerance(grey)
    command.fresh(out / f"{frame.file_name}.warped.png").write_bytes(to_png(warped))
    return error <= allowed, f"differs from SciPy by {error:.1e}, of {allowed:.1e} allowed"


async def resample(
    program: Program, sampler: Sampler, out: Path, scope: Scope, frame: Frame
) -> command.Verdict:
    grey = await trio.to_thread.run_sync(frame.load)
    source = await scope.image(grey.shape, grey.dtype)
    await source.write(grey)
    output = await scope.empty(grey.shape, grey.dtype)
    to_y, to_x = map(tuple, transform(grey.shape)[:, [1, 0, 2]])  # OpenCL counts x first
    scope.launch(program.warp, source, sampler, output, to_x, to_y, global_size=grey.shape[::-1])
    return await trio.to_thread.run_sync(check_and_save, frame, grey, await output.read(), out)


async def run(frames: Sequence[Frame], out: Path, device: str | None) -> bool:
    async with Context(device=device) as ctx:
        program = await ctx.build(SOURCE)
        sampler = await ctx.sampler(normalized=False, addressing="clamp_to_edge", filter="linear")
        async with ctx.stream(partial(resample, program, sampler, out), frames) as verdicts:
            went_well = await command.report(frames, verdicts)
    return went_well


if __name__ == "__main__":
    sys.exit(command.main(run, __doc__, Path("out/resample")))
