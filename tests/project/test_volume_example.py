"""The volume example: its results and its messages, but never its speed."""

import sys

import numpy as np
import pytest

pytest.importorskip("h5py")
pytest.importorskip("rich")
pytest.importorskip("scipy")

import h5py
from scipy import ndimage

from examples import volume

from ..helpers.device import IS_OCLGRIND

RANDOM = np.random.default_rng(0)
SMALL = RANDOM.random((7, 5, 6), np.float32)
# Its last planes are all NaN once blurred, and its first have both NaNs and numbers.
HOLED = np.pad(SMALL.astype(float), ((0, 1), (0, 0), (0, 0)), constant_values=np.nan)
HOLED[0, 0, 0] = np.nan


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(*args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["volume.py", *map(str, args)])
        return volume.main()

    return run


@pytest.fixture
def scan(tmp_path):
    def scan(data, name="volume", **options):
        with h5py.File(path := tmp_path / "my scan.h5", "w") as file:
            file.create_dataset(name, data=data, **options)
        return path

    return scan


def assert_blurred(data, folder):
    """Compare with SciPy's filter of the whole volume, which has no halos to get wrong."""
    wanted = ndimage.gaussian_filter(data.astype(float), 1, radius=3, mode="nearest")
    with h5py.File(folder / "out/volume/blurred.h5") as file:
        np.testing.assert_allclose(file["blurred"], wanted, rtol=1e-5)
        np.testing.assert_allclose(file["projection"], np.fmax.reduce(wanted), rtol=1e-5)
        planes = np.ma.masked_invalid(wanted).reshape(len(wanted), -1)
        for name in ("min", "max", "mean", "std"):
            values = getattr(planes, name)(axis=1).filled(np.nan)
            np.testing.assert_allclose(file[name], values, atol=1e-6 * planes.max(), rtol=0)


@pytest.mark.skipif(IS_OCLGRIND, reason="a simulator is too slow for a whole volume")
def test_the_sample_goes_through_less_memory_than_it_has(run, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(volume, "SAMPLE_SHAPE", (100, 60, 70))
    assert run("--memory", 1) == 0
    output = capsys.readouterr().out
    assert "100%" in output
    assert "ok  1.6 MiB of float32 went through 1.0 MiB of device memory in slabs of 8" in output
    with h5py.File(tmp_path / "out/volume/sample.h5") as file:
        assert_blurred(file["volume"][...], tmp_path)


@pytest.mark.parametrize(
    ("data", "thickness"),
    [
        (SMALL, 1),
        ((SMALL * 60000).astype(">u2"), 3),
        (SMALL[:1, :1] > 0.5, 1),
        (HOLED, 5),
        ((SMALL + 1000) * 1e35, 3),
    ],
    ids=["thinner-than-a-halo", "short-last-slab", "one-row", "holes", "huge-and-far-from-zero"],
)
def test_any_volume_matches_scipy(run, scan, monkeypatch, tmp_path, data, thickness):
    monkeypatch.setattr(volume, "thickness_for", lambda *args: thickness)
    assert run(scan(data, "entry/data", compression="gzip"), "--dataset", "entry/data") == 0
    assert_blurred(data, tmp_path)


@pytest.mark.parametrize("name", ["blurred", "projection", "std"])
def test_a_wrong_result_fails_the_run(run, scan, capsys, monkeypatch, name):
    def spoil(gpu, data, thickness, results, real=volume.blur_volume):
        real(gpu, data, thickness, results)
        results[name][-1] -= 1e-3

    monkeypatch.setattr(volume, "blur_volume", spoil)
    assert run(scan(SMALL)) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_mistakes_are_explained(run, scan, tmp_path):
    for data, args, message in [
        (SMALL, ["--dataset", "other"], "has no dataset 'other'"),
        (SMALL[0], [], r"three axes, but has shape \(5, 6\)"),
        (SMALL * 1j, [], "real numbers.*complex64"),
        (SMALL, ["--device", "no such card"], "no such card"),
        (np.zeros((2, 300, 300), np.uint8), ["--memory", 1], "memory_limit"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run(scan(data), *args)
    with pytest.raises(SystemExit, match="No such file"):
        run("nowhere.h5")
    path = scan(SMALL).rename(tmp_path / "blurred.h5")
    before = path.read_bytes()
    with pytest.raises(SystemExit, match="is the volume itself"):
        run(path, "--out", ".")
    assert path.read_bytes() == before
