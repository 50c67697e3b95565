"""The device's side of the edge detector that frames.py and service.py share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from aclasync import Local, Program, Scope, Tensor

SOURCE = Path(__file__).with_name("edges.cl")
SIGMA, RADIUS = 1.5, 5
BINS = 256
# Sobel's weights, scaled so that a blurred step from black to white comes to about 1.
SOBEL = np.outer([1, 2, 1], [-1, 0, 1]) / 2

TILE = 16, 8  # a work-group of the filters
TEAM, SHARE = 64, 4096  # a work-group of the histogram, and how many values it counts


@dataclass(frozen=True)
class EdgeDetector:
    """A program and its coefficients: made once, then used from any number of child scopes.

    Kernels only read the coefficients, so frames that share them do not wait for each other.
    """

    program: Program
    gauss: Tensor
    sobel: Tensor

    @classmethod
    async def create(cls, scope: Scope) -> Self:
        """Make a detector that lives as long as ``scope``."""
        gauss = np.exp(-0.5 * (np.arange(-RADIUS, RADIUS + 1) / SIGMA) ** 2)
        return cls(
            await scope.build(SOURCE, defines={"RADIUS": RADIUS, "BINS": BINS}),
            await scope.upload(gauss / gauss.sum(), np.float32, name="gauss"),
            await scope.upload(SOBEL, np.float32, name="sobel"),
        )

    @staticmethod
    def memory_for(pixels: int) -> int:
        """The bytes of device memory that `edges` takes: two tensors of float32."""
        return 2 * pixels * np.dtype(np.float32).itemsize

    async def edges(self, scope: Scope, grey: NDArray[np.float32]) -> Tensor:
        """Blur ``grey`` and find its edges. Returns as soon as the kernels are launched."""
        frame = await scope.upload(grey, name="frame")
        spare = await scope.empty(frame.shape, frame.dtype, name="edges")
        size = frame.shape[::-1]  # OpenCL counts x first
        grid = [-(-length // tile) * tile for length, tile in zip(size, TILE, strict=True)]
        # No launch is awaited: each one follows those that use its tensors, as a read does too.
        for kernel, *args in (
            (self.program.blur, frame, spare, self.gauss, (1, 0)),
            (self.program.blur, spare, frame, self.gauss, (0, 1)),
            (self.program.gradient, frame, spare, self.sobel),
        ):
            scope.launch(kernel, *args, size, global_size=grid, local_size=TILE)
        return spare

    async def histogram(self, scope: Scope, values: Tensor) -> Tensor:
        """Count ``values`` in `BINS` equal bins from 0 to 1."""
        counts = await scope.zeros(BINS, np.uint32, name="histogram")
        teams = -(-values.size // SHARE)
        scope.launch(
            self.program.histogram,
            values,
            values.size,
            SHARE,
            counts,
            Local(counts.nbytes),
            global_size=teams * TEAM,
            local_size=TEAM,
        )
        return counts
