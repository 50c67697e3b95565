"""Where the examples' frames come from: a folder of yours, or the pictures inside scikit-image."""

import json
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from pixels import Grey, from_array, from_pillow

TIFF = (".tif", ".tiff")
SUFFIXES = (".png", *TIFF, ".jpg", ".jpeg")
COLOURS: dict[int, int] = {tifffile.PHOTOMETRIC.MINISBLACK: 1, tifffile.PHOTOMETRIC.RGB: 3}

# As the documentation of skimage.data credits them.
SAMPLES = {
    "astronaut.png": "NASA, public domain",
    "brick.png": "CC0Textures, CC0",
    "camera.png": "Lav Varshney, CC0",
    "cell.png": "Paul Müller et al., CC0",
    "chelsea.png": "Stefan van der Walt, CC0",
    "coffee.png": "Rachel Michetti, CC0",
    "coins.png": "Brooklyn Museum, no known restrictions",
    "gravel.png": "CC0Textures, CC0",
    "hubble_deep_field.jpg": "NASA, public domain",
    "ihc.png": "CMMI, no known restrictions",
    "retina.jpg": "Mikael Häggström, CC0",
    "rocket.jpg": "SpaceX, public domain",
}


class UnreadableError(Exception):
    """A frame could not be decoded. The message names it."""


@dataclass(frozen=True)
class Frame:
    """A file, or one page of a TIFF that has several."""

    path: Path
    page: int | None = None
    credit: str = ""

    @property
    def file_name(self) -> str:
        """A name that no other frame of its folder has: the suffix is part of it."""
        return self.path.name + ("" if self.page is None else f".page{self.page + 1}")

    @property
    def name(self) -> str:
        """The same, safe to print even if the file system's name is not valid text."""
        return os.fsencode(self.file_name).decode(errors="replace")

    @property
    def label(self) -> str:
        return f"{self.name} ({self.credit})" if self.credit else self.name

    def load(self) -> Grey:
        """Decode it. This blocks, so call it on a thread."""
        try:
            if self.path.suffix.lower() in TIFF:
                return _load_tiff(self.path, self.page or 0)
            with Image.open(self.path) as picture:
                return from_pillow(picture)
        except Exception as error:  # decoders raise all kinds of errors for a damaged file
            raise UnreadableError(f"cannot read {self.name}: {error}") from error


def _load_tiff(path: Path, index: int) -> Grey:
    """tifffile reads every type of number; Pillow reads palettes, CMYK, LZW and JPEG."""
    with tifffile.TiffFile(path) as tiff:
        try:
            page = tiff.pages[index].aspage()
        except IndexError:
            raise ValueError("the file has no entry for that page") from None
        alpha = [kind for kind in page.extrasamples if kind == tifffile.EXTRASAMPLE.UNASSALPHA]
        if (
            COLOURS.get(page.photometric) == page.samplesperpixel - len(alpha)
            and page.compression in tifffile.TIFF.DECOMPRESSORS
            and page.predictor in tifffile.TIFF.UNPREDICTORS
            and page.bitspersample in (1, 8, 16, 32, 64)
            and page.axes in ("YX", "YXS", "SYX")
        ):
            samples = page.asarray()
            return from_array(np.moveaxis(samples, 0, -1) if page.axes == "SYX" else samples)
    with Image.open(path) as picture:
        picture.seek(index)
        return from_pillow(picture)


def _pages(path: Path) -> Iterable[int | None]:
    if path.suffix.lower() not in TIFF:
        return [None]
    count = 1
    # If it is damaged, loading it will say how.
    with suppress(Exception), tifffile.TiffFile(path) as tiff:
        count = len(tiff.pages)
        # A stack that was cut short still says how long it was: its lost pages are reported.
        if tiff.is_imagej:
            count = max(count, (tiff.imagej_metadata or {}).get("images", 0))
        elif tiff.is_shaped:
            shape = json.loads(tiff.pages.first.description)["shape"]
            count = max(count, math.prod(shape) // tiff.pages.first.size)
    return range(count) if count > 1 else [None]


def find_frames(folder: Path | None) -> list[Frame]:
    """List the frames of ``folder``, or the samples. Ends the program if there are none."""
    if folder is None:
        data = Path(str(files("skimage") / "data"))
        return [Frame(data / name, credit=credit) for name, credit in SAMPLES.items()]
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise SystemExit(f"cannot list the folder {folder}: {error.strerror}") from None
    frames = [
        Frame(path, page)
        for path in paths
        if path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and not path.is_dir()
        for page in _pages(path)
    ]
    if not frames:
        raise SystemExit(f"no frames in {folder}: it has no file ending in {', '.join(SUFFIXES)}")
    return frames
