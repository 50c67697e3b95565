"""The examples on frames, run through their command lines."""

import csv
import os
import re
import runpy
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from ..helpers.device import IS_OCLGRIND
from ..helpers.patches import force_staging
from ..helpers.paths import ROOT
from ..helpers.processes import run_python

pytest.importorskip("skimage")
pytest.importorskip("rich")
pytest.importorskip("matplotlib")

import skimage.data
import tifffile
from PIL import Image, ImageOps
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


def oriented(value):
    return tiff(WIDE, extratags=[(274, "H", 1, value)])


def upright(value):
    picture = Image.fromarray(PIECE)
    picture.getexif()[0x0112] = value
    return np.asarray(ImageOps.exif_transpose(picture))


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
    "lzw.tif": (pillow(WIDE, compression="tiff_lzw"), PIECE),
    "white-is-zero.tif": (tiff(255 - PIECE, photometric="miniswhite"), PIECE),
    "16-bit-rgb.tif": (tiff(np.dstack([WIDE] * 3)), PIECE),
    "planar.tif": (tiff(COLOUR.transpose(2, 0, 1), photometric="rgb", planarconfig=2), LUMA),
    "signed.tif": (tiff((PIECE.astype(int) - 100).astype(np.int8)), PIECE),
    "big-endian.tif": (tiff(WIDE, byteorder=">"), PIECE),
    "float32.tif": (tiff(PIECE * np.float32(1e-9), byteorder=">", compression="zlib"), PIECE),
    "float64.tiff": (tiff(PIECE - 1e12, bigtiff=True, tile=(16, 16)), PIECE),
    "holes.tif": (tiff(np.where(MASK, np.nan, PIECE)), np.where(MASK, PIECE.min(), PIECE)),
    "16-bit-white-is-zero.tif": (tiff(~WIDE, photometric="miniswhite"), PIECE),
    "float-white-is-zero.tif": (tiff(PIECE / np.float32(-8), photometric="miniswhite"), PIECE),
    "1-bit-white-is-zero.tif": (tiff(~MASK, photometric="miniswhite"), MASK),
    "16-bit-palette.tif": (
        tiff(~WIDE, photometric="palette", colormap=~np.indices((3, 65536), np.uint16)[1]),
        PIECE,
    ),
    "premultiplied.tif": (
        tiff(np.dstack([PIECE / 512, OTHER / 255]), photometric=1, extrasamples=["assocalpha"]),
        PIECE / 512 + 1 - OTHER / 255,
    ),
    "lzw-rgb.tif": (pillow(COLOUR, compression="tiff_lzw"), LUMA),
    "lzw-white-is-zero.tif": (pillow(~WIDE, compression="tiff_lzw", tiffinfo={262: 0}), PIECE),
    "packbits.tif": (pillow(PIECE, compression="packbits"), PIECE),
    "big.btf": (tiff(WIDE, bigtiff=True), PIECE),
    **{f"orientation-{value}.tif": (oriented(value), upright(value)) for value in range(1, 9)},
}


@pytest.mark.parametrize("name", FORMS)
def test_a_frame_decodes_to_its_grey_levels(name, folder):
    from sources import find_frames

    write, levels = FORMS[name]
    write(folder / name)
    (frame,) = find_frames(folder)
    np.testing.assert_allclose(frame.load(), stretched(levels), atol=1e-6)


STACK = np.stack([np.roll(WIDE, shift, axis=0) for shift in range(6)])
PAGES = {f".page{number}": page for number, page in enumerate(STACK, 1)}
BANDS = {f".band{number}": band for number, band in enumerate(STACK[:5], 1)}
INTERLEAVED = {"photometric": "minisblack", "planarconfig": "contig"}
PLANAR = {"photometric": "minisblack", "planarconfig": "separate"}


def series(*parts, **options):
    """Write several arrays, each with its own options."""

    def write(path):
        with tifffile.TiffWriter(path, **options) as writer:
            for array, own in parts:
                writer.write(array, **{"photometric": "minisblack"} | own)

    return write


def metamorph(path):
    planes = (1, 1, 2460000, 0, 2460000, 0) * 6  # each one's distance, and two dates
    tags = [(33628, "I", 2, (0, 0)), (33629, "2I", 18, planes)]
    tifffile.imwrite(path, STACK[0], metadata=None, extratags=tags, byteorder="<")
    entry = struct.Struct("<HHI").pack  # MetaMorph counts planes here, rather than fractions
    path.write_bytes(path.read_bytes().replace(entry(33629, 5, 18), entry(33629, 5, 6)))
    with path.open("ab") as file:
        file.write(STACK[1:].astype("<u2").tobytes())


# How to write a file, and the grey levels of each frame by the end of its name.
STACKS = {
    "plain": (tiff(STACK, metadata=None), PAGES),
    "imagej": (tiff(STACK, imagej=True), PAGES),
    "imagej-one-entry": (tiff(STACK, imagej=True, truncate=True, byteorder=">"), PAGES),
    "imagej-compressed": (tiff(STACK, imagej=True, compression="zlib"), PAGES),
    "hyperstack": (tiff(STACK.reshape(3, 1, 2, 21, 13), imagej=True), PAGES),
    "hyperstack-one-entry": (
        tiff(STACK.reshape(3, 1, 2, 21, 13).astype("f4"), imagej=True, truncate=True),
        PAGES,
    ),
    "imagej-rgb-one-entry": (
        tiff(np.stack([COLOUR, GREY]), imagej=True, truncate=True),
        {".page1": LUMA, ".page2": PIECE},
    ),
    "one-entry": (tiff(STACK, truncate=True), PAGES),
    "metamorph": (metamorph, PAGES),
    "ome": (tiff(STACK.reshape(3, 2, 21, 13), ome=True, bigtiff=True, byteorder=">"), PAGES),
    "ome-series": (series((STACK[:2], {}), (STACK[2:], {"tile": (16, 16)}), ome=True), PAGES),
    "series": (
        series((STACK[:2], {}), (STACK[2:], {"truncate": True}), (PIECE[:9], {})),
        PAGES | {".page7": PIECE[:9]},
    ),
    "pyramid": (
        series((STACK, {"subifds": 1}), (STACK[:, ::2, ::2], {"subfiletype": 1}), ome=True),
        PAGES,
    ),
    "thumbnail": (series((PIECE[::4, ::4], {"subfiletype": 1}), (STACK, {})), PAGES),
    "halves": (
        series(*[(WIDE[:20:n, :12:n], {"metadata": None}) for n in (1, 2, 4, 1)]),
        {f".page{page}": WIDE[:20:n, :12:n] for page, n in enumerate((1, 2, 4, 1), 1)},
    ),
    "picture-under-its-thumbnail": (
        series((PIECE[::4, ::4], {"subfiletype": 1, "subifds": 1}), (PIECE, {})),
        {"": PIECE},
    ),
    "volume": (tiff(STACK, volumetric=True), PAGES),
    "tiled-volume": (tiff(STACK, volumetric=True, tile=(4, 16, 16), compression="zlib"), PAGES),
    "planar-bands": (tiff(STACK[:5], **PLANAR), BANDS),
    "interleaved-bands": (tiff(np.dstack(STACK[:5]), **INTERLEAVED), BANDS),
    "planar-strips": (tiff(STACK[:5], **PLANAR, compression="zlib", rowsperstrip=4), BANDS),
    "interleaved-tiles": (tiff(np.dstack(STACK[:5]), **INTERLEAVED, tile=(16, 16)), BANDS),
    "pages-of-bands": (
        tiff(STACK.reshape(3, 2, 21, 13), **PLANAR),
        {f".page{n // 2 + 1}.band{n % 2 + 1}": STACK[n] for n in range(6)},
    ),
    "rgb-and-more": (
        tiff(np.dstack([COLOUR, PIECE, OTHER]), photometric="rgb", extrasamples=[0, 0]),
        {"": LUMA, ".band4": PIECE, ".band5": OTHER},
    ),
}


def check_frames(folder, expected, atol=1e-6):
    from sources import find_frames

    frames = find_frames(folder)
    assert [frame.name for frame in frames] == [f"a.tif{part}" for part in expected]
    for frame, levels in zip(frames, expected.values(), strict=True):
        np.testing.assert_allclose(frame.load(), stretched(levels), atol=atol)


def outcomes(folder):
    """Each frame's grey levels, or the message of its error."""
    from sources import UnreadableError, find_frames

    for frame in find_frames(folder):
        try:
            yield frame.load()
        except UnreadableError as error:
            yield str(error)


@pytest.mark.parametrize("kind", STACKS)
def test_a_tiff_gives_every_frame(kind, folder):
    write, expected = STACKS[kind]
    write(folder / "a.tif")
    check_frames(folder, expected)


@pytest.mark.parametrize("compression", ["lzw", "zstd", "zlib"])
def test_compressed_float_bands_give_every_frame(compression, folder):
    pytest.importorskip("imagecodecs")
    options = {"compression": compression, "predictor": True, "byteorder": ">"}
    tifffile.imwrite(folder / "a.tif", STACK[:5].astype("f4"), **PLANAR, **options)
    check_frames(folder, BANDS)


@pytest.mark.parametrize("mode", ["L", "RGB", "YCbCr"])
def test_a_jpeg_stack_gives_every_frame(mode, folder):
    first, second = (Image.fromarray(page).convert(mode) for page in (PIECE, OTHER))
    options = {"compression": "jpeg", "quality": 100, "save_all": True, "append_images": [second]}
    first.save(folder / "a.tif", **options)
    check_frames(folder, {".page1": PIECE, ".page2": OTHER}, atol=3 / np.ptp(PIECE))


def test_without_imagecodecs_a_tiff_is_read_right_or_names_the_package(folder, tmp_path):
    pytest.importorskip("imagecodecs")
    readable = {"plain": tiff(WIDE), "deflate": tiff(WIDE, compression="zlib", predictor=True)}
    refused = {"lzw": tiff(WIDE, compression="lzw"), "jpeg": tiff(PIECE, compression="jpeg")}
    for name, write in (readable | refused).items():
        write(folder / f"{name}.tif")
    program = f"""
        import pathlib, sys
        sys.modules["imagecodecs"] = None
        import numpy, sources
        for frame in sources.find_frames(pathlib.Path({str(folder)!r})):
            try:
                numpy.save(pathlib.Path({str(tmp_path)!r}, frame.name), frame.load())
            except sources.UnreadableError as error:
                print(error)
    """
    done = run_python(program, cwd=EXAMPLES)
    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"cannot read (.*?)\.tif.*imagecodecs", done.stdout)) == set(refused)
    for name in readable:
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.tif.npy"), stretched(PIECE), 0, 1e-6)


@pytest.mark.parametrize(
    "options",
    [{"imagej": True, "truncate": True}, {"ome": True, "compression": "zlib"}],
    ids=["one-entry", "ome"],
)
def test_a_frame_is_read_without_the_rest_of_its_stack(folder, options):
    from sources import find_frames

    stack = np.broadcast_to(np.resize(WIDE, (128, 256)), (200, 128, 256))
    tifffile.imwrite(folder / "a.tif", stack, **options)
    find_frames(folder)[0].load()  # so that no import is counted
    tracemalloc.start()
    try:
        frames = find_frames(folder)
        last = frames[-1].load()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(frames) == len(stack)
    assert peak < stack.nbytes / 5
    np.testing.assert_allclose(last, stretched(stack[-1]), atol=1e-6)


@pytest.mark.parametrize("kind", ["imagej", "imagej-one-entry", "one-entry"])
def test_a_stack_that_was_cut_short_is_refused(folder, kind):
    path = folder / "a.tif"
    STACKS[kind][0](path)
    with tifffile.TiffFile(path) as file:
        start = file.pages.first.dataoffsets[0]
    os.truncate(path, start + STACK[:4].nbytes + 10)
    (error,) = outcomes(folder)
    assert error.startswith("cannot read a.tif: it is cut short")


def page_by_page(**options):
    return series(*[(page, {"metadata": None} | options) for page in STACK])


@pytest.mark.parametrize(
    "write",
    [
        *(STACKS[kind][0] for kind in ("plain", "imagej", "imagej-compressed", "ome")),
        *(STACKS[kind][0] for kind in ("imagej-one-entry", "metamorph")),
        page_by_page(),
        page_by_page(description="ImageJ=1.54\nimages=6\n"),
    ],
    ids=[
        "plain",
        "imagej",
        "imagej-compressed",
        "ome",
        "one-entry",
        "stk",
        "pages",
        "imagej-pages",
    ],
)
def test_a_cut_anywhere_gives_no_wrong_frame_and_loses_none_silently(folder, write):
    path = folder / "a.tif"
    write(path)
    for size in range(path.stat().st_size, 0, -37):
        os.truncate(path, size)
        results = list(outcomes(folder))
        errors = [result for result in results if isinstance(result, str)]
        assert errors or len(results) == len(STACK)
        assert all(re.match(r"cannot read a\.tif\S*: \S", error) for error in errors)
        for result, page in zip(results, STACK, strict=False):
            if not isinstance(result, str):
                np.testing.assert_allclose(result, stretched(page), atol=1e-6)


def test_a_damaged_page_does_not_take_the_others_with_it(folder):
    path = folder / "a.tif"
    tifffile.imwrite(path, STACK, compression="zlib")
    with tifffile.TiffFile(path) as file, path.open("r+b") as raw:
        raw.seek(file.pages[2].dataoffsets[0])
        raw.write(bytes(20))
    results = list(outcomes(folder))
    assert results.pop(2).startswith("cannot read a.tif.page3: ")
    np.testing.assert_allclose(results, [stretched(STACK[n]) for n in (0, 1, 3, 4, 5)], atol=1e-6)


def test_a_stale_shape_in_the_description_gives_no_wrong_frame(folder):
    """Versions of tifffile differ in whether that is an error."""
    tiff(PIECE, metadata=None, description='{"shape": [50, 50]}')(folder / "a.tif")
    (result,) = outcomes(folder)
    if isinstance(result, str):
        assert re.match(r"cannot read a\.tif: .*shape does not match", result)
    else:
        np.testing.assert_allclose(result, stretched(PIECE), atol=1e-6)


def animated(path):
    Image.fromarray(PIECE).save(path, save_all=True, append_images=[Image.fromarray(OTHER)])


# A file's name, how to write it, and what its refusal says.
REFUSED = {
    "complex.tif": (tiff(PIECE * 1j), "its pixels are complex128, not real numbers"),
    "cmyk.tif": (pillow(GREY, "CMYK"), "SEPARATED with 4 samples a pixel, are not supported"),
    "lab.tif": (tiff(COLOUR, photometric="cielab"), "CIELAB with 3 samples"),
    "palette-alpha.tif": (pillow(CUT_OUT, "PA"), "PALETTE with 2 samples"),
    "thumbnail.tif": (tiff(PIECE, subfiletype=1), "no page, other than thumbnails"),
    "other-json.tif": (tiff(STACK, metadata=None, description='{"shape": "round"}'), "no usual"),
    "animated.png": (animated, "this PNG holds several pictures"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_whole_is_refused(name, folder):
    write, reason = REFUSED[name]
    write(folder / name)
    (error,) = outcomes(folder)
    assert error.startswith(f"cannot read {name}: ")
    assert reason in error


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
    tifffile.imwrite(folder / "bands.tif", STACK[:5], **PLANAR)
    pictures |= {f"bands.tif{part}": values for part, values in BANDS.items()}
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
    force_staging(monkeypatch)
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
