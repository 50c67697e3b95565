"""Where the examples' frames come from: a folder of yours, or the pictures inside scikit-image."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path

from PIL import Image
from pixels import Grey, from_pillow
from tiffs import find_pictures

TIFF = (".tif", ".tiff", ".btf", ".tf8")
SUFFIXES = (".png", *TIFF, ".jpg", ".jpeg")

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
    """A file, or one page or band of a TIFF that has several."""

    path: Path
    decode: Callable[[], Grey]
    part: str = ""  # such as ".page2.band5"
    credit: str = ""

    @property
    def file_name(self) -> str:
        """A name that no other frame of its folder has: the suffix is part of it."""
        return self.path.name + self.part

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
            return self.decode()
        except Exception as error:  # decoders raise all kinds of errors for a damaged file
            raise UnreadableError(f"cannot read {self.name}: {error}") from error


def _picture(path: Path, credit: str = "") -> Frame:
    def decode() -> Grey:
        with Image.open(path) as picture:
            return from_pillow(picture)

    return Frame(path, decode, credit=credit)


def _refuse(reason: str) -> Grey:
    raise ValueError(reason)


def _frames_of(path: Path) -> Iterator[Frame]:
    if path.suffix.lower() not in TIFF:
        yield _picture(path)
        return
    try:
        pictures = find_pictures(path)
    except Exception as error:  # The file is reported in its turn, as any unreadable frame is.
        yield Frame(path, partial(_refuse, f"it is cut short, damaged or no usual TIFF: {error}"))
        return
    for number, picture in enumerate(pictures, 1):
        page = f".page{number}" if len(pictures) > 1 else ""
        yield from (Frame(path, decode, page + band) for band, decode in picture.items())


def find_frames(folder: Path | None) -> list[Frame]:
    """List the frames of ``folder``, or the samples. Ends the program if there are none."""
    if folder is None:
        data = Path(str(files("skimage") / "data"))
        return [_picture(data / name, credit) for name, credit in SAMPLES.items()]
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise SystemExit(f"cannot list the folder {folder}: {error.strerror}") from None
    frames = [
        frame
        for path in paths
        if path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and not path.is_dir()
        for frame in _frames_of(path)
    ]
    if not frames:
        raise SystemExit(f"no frames in {folder}: it has no file ending in {', '.join(SUFFIXES)}")
    return frames
