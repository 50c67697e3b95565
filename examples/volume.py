"""Blur an HDF5 volume that is larger than the device's memory, and check it against SciPy.

The volume streams through the device in slabs of planes, from code that is not async. The result
has the blurred volume, its maximum along the first axis, and statistics for each of its planes.
"""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import h5py
import numpy as np
from numpy.typing import NDArray
from rich.progress import track
from scipy import ndimage

from aclasync import AclError, Executor, Program, Scope, Tensor, ops

Slab = NDArray[np.float32]
Datasets = dict[str, NDArray[np.float32]]  # Each has one entry for each plane of a slab.

SOURCE = Path(__file__).with_suffix(".cl")
SIGMA, RADIUS = 1.0, 3
DEPTH = 2  # This many slabs are under way at once.
TOLERANCE = 1e-5  # This allows for float32's rounding, relative to the largest value.
SAMPLE_SHAPE = 250, 256, 256
MIB = 2**20
STATISTICS: dict[str, Callable[..., NDArray[np.float64]]] = {
    "min": np.nanmin,
    "max": np.nanmax,
    "mean": np.nanmean,
    "std": np.nanstd,
}


async def statistics(scope: Scope, x: Tensor) -> Datasets:
    """Return the statistics of each plane of ``x``. NaNs are left out."""
    # Each result has the shape (planes, 1, 1), so it broadcasts against the planes.
    reduce = partial(ops.reduce, scope, axis=(1, 2), keepdims=True, x=x)
    low = await reduce("x", "fmin(a, b)", np.nan, np.float32)
    high = await reduce("x", "fmax(a, b)", np.nan, np.float32)
    n = await reduce("!isnan(x)", "a + b", 0, np.float32)
    # Dividing first, and adding squares by hypot, keeps large values from overflowing.
    mean = await reduce("isnan(x) ? 0 : x / n", "a + b", 0, np.float32, n=n)
    deviation = "isnan(x) ? 0 : fabs(x - mean) / sqrt(n)"
    std = await reduce(deviation, "hypot(a, b)", 0, np.float32, mean=mean, n=n)
    undefined = "if (n == 0) mean = NAN; if (!isfinite(mean)) std = NAN"
    await ops.elementwise(scope, undefined, n=n, mean=mean, std=std)
    results = {"min": low, "max": high, "mean": mean, "std": std}
    return {name: await result.reshape(-1).read() for name, result in results.items()}


@dataclass(frozen=True)
class Blur:
    """What all slabs share on the device."""

    program: Program
    weights: Tensor
    brightest: Tensor

    @classmethod
    async def create(cls, scope: Scope, plane: tuple[int, int]) -> Self:
        weights = np.exp(-0.5 * (np.arange(-RADIUS, RADIUS + 1) / SIGMA) ** 2)
        brightest = await scope.empty(plane, np.float32, name="brightest")
        scope.fill(brightest, np.nan)  # fmax prefers any number to this.
        return cls(
            await scope.build(SOURCE, defines={"RADIUS": RADIUS}),
            await scope.upload(weights / weights.sum(), np.float32, name="weights"),
            brightest,
        )

    async def apply(self, scope: Scope, slab: Slab) -> Datasets:
        """Return the blurred planes of ``slab``, without its halos, and their statistics."""
        program, weights = self.program, self.weights
        planes, height, width = slab.shape[0] - 2 * RADIUS, *slab.shape[1:]
        source = await scope.upload(slab)
        a = await scope.empty((planes, height, width), np.float32)
        b = await scope.empty(a.shape, np.float32)
        scope.launch(program.blur_planes, source, a, weights, global_size=(height * width, planes))
        scope.launch(program.blur_within, a, b, weights, height, width, global_size=a.size)
        scope.launch(program.blur_within, b, a, weights, width, 1, global_size=a.size)
        top = await ops.reduce(scope, "x", "fmax(a, b)", np.nan, np.float32, axis=0, out=b[0], x=a)
        await ops.elementwise(scope, "y = fmax(y, top)", y=self.brightest, top=top)
        return {"blurred": await a.read(), **await statistics(scope, a)}


def thickness_for(volume: h5py.Dataset, memory_limit: int) -> int:
    """Return how many planes a slab can have, so that `DEPTH` of them fit on the device."""
    _, height, width = volume.shape
    # The projection takes one plane. A slab takes its halos, and each other plane three times.
    # Two more numbers for each of those leave room for the five of a plane's statistics.
    planes = memory_limit // ((height * width + 2) * 4) - 1
    if os.environ.get("ACLASYNC_CHECK", "0") != "0":
        planes //= 4  # A checked launch needs room for copies of its tensors.
    return min(max((planes // DEPTH - 2 * RADIUS) // 3, 1), len(volume))


def slabs(volume: h5py.Dataset, thickness: int) -> Iterator[Slab]:
    """Read each slab with its halos. Beyond the volume's ends, those repeat its outermost plane."""
    for start in range(0, len(volume), thickness):
        stop = min(start + thickness, len(volume))
        planes = np.arange(start - RADIUS, stop + RADIUS).clip(0, len(volume) - 1)
        yield volume[planes[0] : planes[-1] + 1].astype(np.float32)[planes - planes[0]]


def blur_volume(gpu: Executor, volume: h5py.Dataset, thickness: int, results: h5py.File) -> None:
    results.create_dataset("blurred", volume.shape, np.float32)
    for name in STATISTICS:
        results.create_dataset(name, len(volume), np.float32)
    projection = results.create_dataset("projection", volume.shape[1:], np.float32)
    blur = gpu.run(Blur.create, projection.shape)
    example = next(slabs(volume, thickness))
    recording = gpu.run(Scope.record, blur.apply, example)
    # A thread reads the slabs, only as fast as this loop takes their results. A last slab that is
    # thinner than the example does not fit the recording, and so runs `blur.apply` itself.
    with gpu.stream(recording, slabs(volume, thickness), depth=DEPTH) as stream:
        for start in track(range(0, len(volume), thickness), "blurring"):
            for name, part in next(stream).items():
                results[name][start : start + thickness] = part
    gpu.run(lambda ctx: blur.brightest.read(out=projection))


def matches_scipy(volume: h5py.Dataset, thickness: int, results: h5py.File) -> bool:
    """Check what is in the file. That goes by blocks too, so the volume need not fit the host."""
    brightest = np.full(volume.shape[1:], np.nan, np.float32)
    for start in track(range(0, len(volume), thickness), "checking"):
        first, ours = max(start - RADIUS, 0), results["blurred"][start : start + thickness]
        block = volume[first : start + thickness + RADIUS].astype(np.float64)
        theirs = ndimage.gaussian_filter(block, SIGMA, radius=RADIUS, mode="nearest")
        allowed = TOLERANCE * np.abs(block).max(where=np.isfinite(block), initial=0)
        theirs = theirs[start - first :][: len(ours)]
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of a plane that is all NaN.
            wanted = {name: compute(theirs, axis=(1, 2)) for name, compute in STATISTICS.items()}
        for name, values in {"blurred": theirs, **wanted}.items():
            found = results[name][start : start + thickness]
            if not np.allclose(found, values, 0, allowed, equal_nan=True):
                return False
        brightest = np.fmax(brightest, np.fmax.reduce(ours))
    return np.array_equal(results["projection"], brightest, equal_nan=True)


def write_sample(path: Path) -> None:
    """Make a noisy scan of a ball, a plane at a time."""
    random = np.random.default_rng(0)
    zs, ys, xs = (np.linspace(-1, 1, length) for length in SAMPLE_SHAPE)
    path.unlink(missing_ok=True)
    with h5py.File(path, "w") as file:
        volume = file.create_dataset("volume", SAMPLE_SHAPE, np.uint16)
        for index, z in enumerate(zs):
            volume[index] = random.poisson(20 + 80 * (np.add.outer(ys**2, xs**2) + z**2 < 0.5))


def find_volume(file: h5py.File, name: str) -> h5py.Dataset:
    """Return the dataset ``name``. Ends the program if that is no volume."""
    if not isinstance(volume := file.get(name), h5py.Dataset):
        sys.exit(f"{file.filename} has no dataset {name!r}: name one with --dataset")
    if volume.ndim != 3 or not volume.size or volume.dtype.kind not in "buif":
        sys.exit(
            f"{name!r} must hold real numbers along three axes, "
            f"but has shape {volume.shape} and dtype {volume.dtype}"
        )
    return volume


def run(source: Path, name: str, target: Path, memory_limit: int, device: str | None) -> bool:
    """Blur, check and report. Returns whether the result is right."""
    with h5py.File(source) as file, Executor(device=device, memory_limit=memory_limit) as gpu:
        volume = find_volume(file, name)
        thickness = thickness_for(volume, memory_limit)
        target.unlink(missing_ok=True)  # An earlier result might be a link to some other file.
        with h5py.File(target, "w") as results:
            blur_volume(gpu, volume, thickness, results)
            is_right = matches_scipy(volume, thickness, results)
        print(
            f"{'ok' if is_right else 'MISMATCH'}  {volume.size * 4 / MIB:.1f} MiB of float32 went "
            f"through {memory_limit / MIB:.1f} MiB of device memory in slabs of {thickness} "
            f"planes, and {'matches' if is_right else 'differs from'} SciPy; the result is {target}"
        )
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="HDF5 (default: a made-up scan)")
    parser.add_argument("--dataset", default="volume", help="in the file (default: %(default)s)")
    parser.add_argument("--memory", type=int, help="in MiB (default: 512, or 32 with no file)")
    parser.add_argument("--out", type=Path, default=Path("out/volume"), help="for the result")
    parser.add_argument("--device", help="part of its name (default: the best GPU, else a CPU)")
    args = parser.parse_args()
    if args.memory is None:
        args.memory = 512 if args.file else 32
    if args.memory < 1:
        parser.error("--memory must be at least 1")
    source, target = args.file or args.out / "sample.h5", args.out / "blurred.h5"
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        if args.file is None:
            write_sample(source)
        if target.exists() and target.samefile(source):
            sys.exit(f"{target} is the volume itself: choose another folder with --out")
        is_right = run(source, args.dataset, target, args.memory * MIB, args.device)
    except* (AclError, OSError) as errors:
        sys.exit("\n".join(map(str, errors.exceptions)))
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
