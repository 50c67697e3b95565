"""The examples on frames, run through their command lines."""

import csv
import os
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

from .support import IS_OCLGRIND, ROOT

pytest.importorskip("skimage")
pytest.importorskip("rich")
pytest.importorskip("matplotlib")

import skimage.data
import tifffile
from PIL import Image
from scipy import ndimage

EXAMPLES = ROOT / "examples"
SCRIPTS = ["frames", "resample", "host_tasks"]

# A tiny piece of a real picture, with odd sides and neither black nor white in it.
PIECE = skimage.data.camera()[120:141, 230:243] // 2 + 20
OTHER = PIECE[::-1].copy()
GREY = np.dstack([PIECE] * 3)
MASK = np.median(PIECE) < PIECE
COLOUR = np.dstack([PIECE, OTHER, PIECE[:, ::-1]])
LUMA = COLOUR @ [0.299, 0.587, 0.114]
CUT_OUT = np.dstack([COLOUR, MASK * np.uint8(255)])
WIDE = PIECE.astype(np.uint16) + 4000  # its high byte alone shows nothing


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "my främe [s]"
    path.mkdir()
    return path


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run a script in this process. Returns its exit status or message, and its output."""

    def run(script, *args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [script, *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
        return stop.value.code, capsys.readouterr().out

    return run


def stretched(values):
    values = np.asarray(values, float)
    return (values - values.min()) / (np.ptp(values) or 1)


def edges_of(values):
    blurred = ndimage.gaussian_filter(stretched(values), 1.5, radius=5, mode="nearest")
    dx, dy = (ndimage.sobel(blurred, axis, mode="nearest") for axis in (0, 1))
    return np.minimum(np.hypot(dx, dy) / 2, 1)


def saved(path):
    with Image.open(path) as picture:
        return np.asarray(picture) / 65535


def pillow(array, mode=None, **options):
    return lambda path: Image.fromarray(array).convert(mode).save(path, **options)


def tiff(array, **options):
    return lambda path: tifffile.imwrite(path, array, **options)


def palette(path):
    picture = Image.fromarray(PIECE ^ 0x55)  # so that the indices are not the greys
    picture.putpalette(np.repeat(np.arange(256, dtype=np.uint8) ^ 0x55, 3))
    picture.save(path)


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    Image.fromarray(np.rot90(PIECE)).save(path, exif=exif)


# A file's name, how to write it, and the grey levels that it shows.
FORMS = {
    "grey.png": (pillow(PIECE), PIECE),
    "rgb.png": (pillow(COLOUR), LUMA),
    "rgba.png": (pillow(CUT_OUT), np.where(MASK, LUMA, 255)),
    "grey-alpha.png": (pillow(CUT_OUT[..., [0, 3]]), np.where(MASK, PIECE, 255)),
    "palette.png": (palette, PIECE),
    "1-bit.png": (pillow(MASK), MASK),
    "16-bit.png": (pillow(WIDE), PIECE),
    "turned.png": (turned, PIECE),
    "rgba.tif": (tiff(CUT_OUT), np.where(MASK, LUMA, 255)),
    "palette.tif": (palette, PIECE),
    "1-bit.tif": (pillow(MASK), MASK),
    "fax.tif": (pillow(MASK, compression="group4"), MASK),
    "cmyk.tif": (pillow(GREY, "CMYK"), PIECE),
    "lzw.tif": (pillow(WIDE, compression="tiff_lzw"), PIECE),
    "white-is-zero.tif": (tiff(255 - PIECE, photometric="miniswhite"), PIECE),
    "16-bit-rgb.tif": (tiff(np.dstack([WIDE] * 3)), PIECE),
    "planar.tif": (tiff(COLOUR.transpose(2, 0, 1), photometric="rgb", planarconfig=2), LUMA),
    "signed.tif": (tiff((PIECE.astype(int) - 100).astype(np.int8)), PIECE),
    "big-endian.tif": (tiff(WIDE, byteorder=">"), PIECE),
    "float32.tif": (tiff(PIECE * np.float32(1e-9), byteorder=">", compression="zlib"), PIECE),
    "float64.tiff": (tiff(PIECE - 1e12, bigtiff=True, tile=(16, 16)), PIECE),
    "holes.tif": (tiff(np.where(MASK, np.nan, PIECE)), np.where(MASK, PIECE.min(), PIECE)),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_frame_decodes_to_its_grey_levels(name, folder):
    from sources import find_frames

    write, levels = FORMS[name]
    write(folder / name)
    (frame,) = find_frames(folder)
    np.testing.assert_allclose(frame.load(), stretched(levels), atol=1e-6)


@pytest.mark.parametrize("imagej", [False, True])
def test_the_lost_pages_of_a_stack_are_reported(folder, imagej):
    from sources import UnreadableError, find_frames

    path = folder / "stack.tif"
    tifffile.imwrite(path, np.stack([WIDE] * 6), imagej=imagej)
    os.truncate(path, path.stat().st_size // 2)
    first, *_, last = find_frames(folder)
    np.testing.assert_allclose(first.load(), stretched(PIECE), atol=1e-6)
    with pytest.raises(UnreadableError, match=r"stack\.tif\.page6: the file has no entry"):
        last.load()


@pytest.mark.skipif(IS_OCLGRIND, reason="a simulator is too slow for whole pictures")
def test_the_demo_needs_no_arguments(tmp_path):
    demo = [sys.executable, "-W", "error", EXAMPLES / "frames.py"]
    done = subprocess.run(demo, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "12 match SciPy, 0 do not, 0 unreadable" in done.stdout
    for figure in ("device: +\\w", "[\\d.]+ frames/s", "staging: [\\d,]+ bytes", "stall: +[\\d.]+"):
        assert re.search(figure, done.stdout)
    out = tmp_path / "out/frames"
    edges = saved(out / "cell.png.edges.png")
    np.testing.assert_allclose(edges, edges_of(skimage.data.cell()), atol=2e-5)
    assert saved(out / "contact-sheet.png").std() > 0


def test_every_frame_of_a_mixed_folder_gets_its_own_result(run, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("sheet.MOST", 4)
    pictures = {
        "a.png": PIECE,
        "a.tif": OTHER,
        "A LOUD.PNG": PIECE.T,
        "[red] $x^$ é 図 :smile:.TIFF": OTHER.T,
        os.fsdecode(b"latin-\xe9.png"): PIECE[3:],
        "dot.png": PIECE[:1, :1],
        "row.png": PIECE[:1],
        "column.tif": PIECE[:, :1],
        "flat.png": PIECE * 0,
    }
    for name, values in pictures.items():
        Image.fromarray(values).save(folder / name)
    for page, values in enumerate([PIECE, OTHER[:9]], 1):
        tifffile.imwrite(folder / "stack.tif", values, append=True)
        pictures[f"stack.tif.page{page}"] = values
    unreadable = {
        "[b] cut short.png": (folder / "a.png").read_bytes()[:100],
        "cut short.tif": (folder / "a.tif").read_bytes()[:-100],
        "empty.tif": b"",
        "b.png": b"<html>404</html>",
    }
    for name, data in (unreadable | {"notes.txt": b"", "._a.png": b""}).items():
        (folder / name).write_bytes(data)
    (folder / "subfolder.png").mkdir()
    before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}

    status, output = run("frames", folder)

    assert status == 0
    assert f"{len(pictures)} match SciPy, 0 do not, {len(unreadable)} unreadable" in output
    assert sorted(re.findall("cannot read (.*?): ", output)) == sorted(unreadable)
    out = tmp_path / "out/frames"
    for name, values in pictures.items():
        np.testing.assert_allclose(saved(out / f"{name}.edges.png"), edges_of(values), atol=2e-5)
    with (out / "histograms.csv").open(encoding="utf-8") as file:
        totals = {name: sum(map(int, counts)) for name, *counts in list(csv.reader(file))[1:]}
    assert totals == {name.replace("\udce9", "\ufffd"): v.size for name, v in pictures.items()}
    assert before == {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_the_demo_counts_the_bytes_that_were_staged(run, folder, monkeypatch):
    monkeypatch.setattr("aclasync._opencl.driver.ClDriver._shares_memory", lambda *args: False)
    Image.fromarray(PIECE).save(folder / "a.png")
    status, output = run("frames", folder)
    assert status == 0
    assert int(re.search("staging: ([\\d,]+)", output)[1].replace(",", "")) >= PIECE.size * 4


def test_resample_turns_and_zooms_about_the_centre(run, folder, tmp_path):
    Image.fromarray(PIECE).save(folder / "a.png")
    Image.fromarray(PIECE[:1, :1]).save(folder / "dot.png")
    (folder / "b.png").touch()
    status, output = run("resample", folder)
    assert status == 0
    assert [line.split(":")[0] for line in output.splitlines()] == [
        "ok  a.png",
        "cannot read b.png",
        "ok  dot.png",
    ]
    rows, columns = np.indices(PIECE.shape)
    at = (columns - 6 + 1j * (rows - 10)) * np.exp(np.radians(20) * 1j) / 1.5 + (6 + 10j)
    expected = ndimage.map_coordinates(
        stretched(PIECE), [at.imag, at.real], order=1, mode="nearest"
    )
    warped = saved(tmp_path / "out/resample/a.png.warped.png")
    np.testing.assert_allclose(warped, expected, atol=2 / 256)


def two_boxes():
    frame = np.zeros((24, 30), np.uint8)
    frame[1:9, 2:12] = frame[12:23, 15:27] = frame[20, 3] = 200  # the last is a speck
    frame[15:18, 19:22] = 0  # a hole
    return frame


def test_host_tasks_measures_the_objects(run, folder, tmp_path):
    Image.fromarray(two_boxes()).save(folder / "boxes.png")
    Image.fromarray(PIECE[:2, :3]).save(folder / "tiny.png")
    status, output = run("host_tasks", folder)
    assert status == 0
    assert "ok  tiny.png: 0 objects" in output
    areas = (tmp_path / "out/host_tasks/boxes.png.areas.txt").read_text()
    assert areas.split() == [str(8 * 10), str(11 * 12)]


@pytest.mark.skipif(IS_OCLGRIND, reason="a simulator is too slow for whole pictures")
@pytest.mark.parametrize("script", ["resample", "host_tasks"])
def test_the_sample_pictures_match_scipy(run, script):
    status, output = run(script)
    assert status == 0
    assert [line.split()[0] for line in output.splitlines()] == ["ok"] * 12


@pytest.mark.parametrize(
    ("script", "kernel", "position", "wrong"),
    [
        ("frames", "blur", 3, (0, 1)),  # twice along columns
        ("frames", "histogram", 1, 700),  # the last few values are not counted
        ("resample", "warp", 3, (0.6265, -0.228, 8.09)),  # a twentieth of a pixel to one side
        ("host_tasks", "stand_out", 3, 255),
    ],
)
def test_a_wrong_result_fails_the_run(run, folder, monkeypatch, script, kernel, position, wrong):
    from aclasync import Scope

    def launch(scope, called, *args, real=Scope.launch, **sizes):
        if called.name == kernel:
            args = (*args[:position], wrong, *args[position + 1 :])
        return real(scope, called, *args, **sizes)

    monkeypatch.setattr(Scope, "launch", launch)
    monkeypatch.setattr("sheet.draw", lambda *args: None)
    Image.fromarray(two_boxes()).save(folder / "boxes.png")
    status, output = run(script, folder)
    assert status == 1
    assert re.search("MISMATCH.*boxes.png", output)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_folder_of_unreadable_frames_fails_the_run(run, folder, script):
    (folder / "a.png").touch()
    status, output = run(script, folder)
    assert status == 1
    assert "cannot read a.png" in output


def test_mistakes_on_the_command_line_are_explained(run, folder, tmp_path):
    assert "cannot list the folder nowhere: No such file" in run("frames", "nowhere")[0]
    assert f"no frames in {folder}" in run("frames", folder)[0]
    Image.fromarray(PIECE).save(folder / "a.png")
    assert "Not a directory" in run("frames", folder / "a.png")[0]
    assert "File exists" in run("frames", folder, "--out", folder / "a.png")[0]
    assert "no such card" in run("frames", folder, "--device", "no such card")[0]


def test_results_never_replace_frames(run, folder, tmp_path):
    frame = folder / "a.png"
    Image.fromarray(PIECE).save(frame)
    original = frame.read_bytes()
    (tmp_path / "alias").symlink_to(folder)
    links = tmp_path / "links"
    links.mkdir()
    (links / "a.png.warped.png").symlink_to(frame)
    for source, out in [(folder, folder), (folder, "alias"), (links, folder), (links, links)]:
        assert "choose another folder" in run("resample", source, "--out", out)[0]
    assert run("resample", folder, "--out", links)[0] == 0
    assert [path.read_bytes() for path in folder.iterdir()] == [original]
