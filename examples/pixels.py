"""Turns pictures of any kind into grey levels from 0 to 1, and back. Call these on a thread."""

import io
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

Grey: TypeAlias = NDArray[np.float32]

LUMA = np.array([0.299, 0.587, 0.114])


def from_pillow(picture: Image.Image) -> Grey:
    """Decode a picture, the right way up. Pillow keeps 8 bits of each colour, and all of a grey."""
    # A camera's JPEG may hold previews too, and Pillow then calls it MPO.
    if getattr(picture, "is_animated", False) and picture.format != "MPO":
        raise ValueError(f"this {picture.format} holds several pictures, and only one can be used")
    picture = ImageOps.exif_transpose(picture)
    if not picture.mode.startswith(("I", "F")):
        plain = "L" if picture.mode in ("1", "L") else "RGB"
        picture = picture.convert("RGBA" if picture.has_transparency_data else plain)
    return from_array(np.asarray(picture))


def from_array(samples: NDArray[Any]) -> Grey:
    """Take grey or RGB, with or without alpha, and stretch it so that it spans 0 to 1.

    Stretching puts floats, and 12-bit data in a 16-bit file, on the scale of all the rest. What is
    transparent counts as white, and what is not finite as the darkest value.
    """
    samples = np.atleast_3d(samples)
    channels = samples.shape[2]
    if samples.dtype.kind not in "buif":
        raise ValueError(f"its pixels are {samples.dtype}, not real numbers")
    with np.errstate(invalid="ignore"):
        if channels < 3:
            grey = samples[..., 0].astype(np.float64)
        else:
            grey = np.einsum("yxc,c->yx", samples[..., :3], LUMA)
        if channels in (2, 4):
            white = np.iinfo(samples.dtype).max if samples.dtype.kind in "ui" else 1
            grey = white + (grey - white) * (samples[..., -1] / white)
    finite = np.isfinite(grey)
    if not finite.any():
        raise ValueError("it has no finite pixel")
    low, high = grey.min(where=finite, initial=np.inf), grey.max(where=finite, initial=-np.inf)
    grey[~finite] = low
    return np.asarray((grey - low) / (high - low or 1), np.float32)


def upright(grey: Grey, orientation: int) -> Grey:
    """Turn or mirror a picture as the value of its Orientation tag says."""
    picture = Image.fromarray(grey)
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    return np.array(ImageOps.exif_transpose(picture))


def to_png(grey: Grey) -> bytes:
    """Encode values from 0 to 1 as a 16-bit PNG."""
    levels = np.rint(np.clip(np.nan_to_num(grey), 0, 1) * 65535).astype(np.uint16)
    file = io.BytesIO()
    Image.fromarray(levels).save(file, "PNG", compress_level=1)
    return file.getvalue()
