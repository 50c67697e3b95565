"""Decodes one frame of a TIFF, and no more of the file than that frame needs."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from pixels import Grey, from_array, from_pillow
from tiff_layout import CUT_SHORT, GREYS, Plane, alpha_band, colour_bands, open_tiff
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffPage

COLOUR_SPACES = *GREYS, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED
# For each value of the Orientation tag: whether to mirror the picture, then how often to turn it.
ORIENTATIONS = {2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}


def load_plane(path: Path, plane: Plane) -> Grey:
    if plane.fault:
        raise ValueError(plane.fault)
    with open_tiff(path) as tiff:
        tiff.filehandle.seek(plane.offset)
        entry = TiffPage(tiff, index=plane.index)
        if entry.dtype is None or entry.dtype.kind not in "buif":
            raise ValueError(
                f"its pixels are {entry.dtype or 'of no known type'}, not real numbers"
            )
        # tifffile's JPEG decoder turns interleaved YCbCr into RGB.
        is_jpeg = entry.compression == COMPRESSION.JPEG and entry.axes == "YXS"
        if not (
            entry.photometric in COLOUR_SPACES
            or (entry.photometric == PHOTOMETRIC.YCBCR and is_jpeg)
        ):
            kind = getattr(entry.photometric, "name", entry.photometric)
            return _load_by_pillow(
                path, entry, plane, f"its colour space, {kind}, is not supported"
            )
        try:
            _check_codecs(entry)
            return _load_by_tifffile(entry, plane)
        except ImportError:  # tifffile has stand-ins for some codecs, which fail only when called
            return _load_by_pillow(path, entry, plane, "it requires the 'imagecodecs' package")
        except NotImplementedError as error:
            return _load_by_pillow(path, entry, plane, str(error))


def _check_codecs(entry: TiffPage) -> None:
    """Report a missing codec in the way that tifffile reports the other things it cannot decode."""
    try:
        TIFF.DECOMPRESSORS[entry.compression]
        TIFF.UNPREDICTORS[entry.predictor]
    except KeyError as error:
        raise NotImplementedError(*error.args) from None


def _load_by_tifffile(entry: TiffPage, plane: Plane) -> Grey:
    bands = list(colour_bands(entry)) if plane.band is None else [plane.band]
    alpha = alpha_band(entry)
    read = _read_plain if entry.is_final and entry.dataoffsets[0] else _read_segments
    samples = read(entry, plane, bands if alpha is None else [*bands, alpha])
    mirror, turns = ORIENTATIONS.get(entry.tags.valueof("Orientation"), (0, 0))
    samples = np.rot90(samples[:, ::-1] if mirror else samples, turns)
    return np.ascontiguousarray(from_array(_as_shown(entry, plane, samples)))


def _read_plain(entry: TiffPage, plane: Plane, bands: list[int]) -> NDArray[Any]:
    """Copy ``bands`` out of pixels that lie in the file as they would in memory."""
    file, start = entry.parent.filehandle, entry.dataoffsets[0] + plane.skip
    if start + entry.nbytes > file.size:
        raise ValueError(CUT_SHORT)
    dtype = np.dtype(entry.dtype).newbyteorder(entry.parent.byteorder)
    layers = file.memmap_array(dtype, entry.shaped, start)[:, plane.depth]
    is_planar = len(layers) > 1
    return np.dstack([layers[n] if is_planar else layers[0, ..., n] for n in bands])


def _read_segments(entry: TiffPage, plane: Plane, bands: list[int]) -> NDArray[Any]:
    """Decode the strips or tiles that hold ``bands``. One entry can hold hundreds of frames."""
    file, is_planar = entry.parent.filehandle, entry.shaped[0] > 1
    count = math.prod(entry.chunked)
    if not 0 < count <= min(len(entry.dataoffsets), len(entry.databytecounts)):
        raise ValueError(CUT_SHORT)
    samples = np.full((entry.imagelength, entry.imagewidth, len(bands)), entry.nodata, entry.dtype)
    for index in range(count):
        _, (band, front, top, left, _), (deep, high, wide, _) = entry.decode(None, index)
        if (is_planar and band not in bands) or not front <= plane.depth < front + deep:
            continue
        offset, size = entry.dataoffsets[index], entry.databytecounts[index]
        if not (offset and size):  # a sparse file leaves out the tiles that hold no data
            continue
        if offset + size > file.size:
            raise ValueError(CUT_SHORT)
        file.seek(offset)
        segment, _, _ = entry.decode(file.read(size), index, jpegtables=entry.jpegtables)
        assert segment is not None
        window = samples[top : top + high, left : left + wide]
        segment = segment[plane.depth - front, : window.shape[0], : window.shape[1]]
        if is_planar:
            window[..., bands.index(band)] = segment[..., 0]
        else:
            window[...] = segment[..., bands]
    return samples


def _as_shown(entry: TiffPage, plane: Plane, samples: NDArray[Any]) -> NDArray[Any]:
    """Turn the stored values into grey or RGB, on a white ground if there is alpha."""
    alpha = alpha_band(entry)
    if alpha is None and entry.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
        return samples
    kind = samples.dtype.kind
    white = 1 if kind == "f" else 2 ** (entry.bitspersample - (kind == "i")) - 1
    values = np.divide(samples, white, dtype=np.float64)
    colours = values if alpha is None else values[..., :-1]
    if entry.photometric == PHOTOMETRIC.MINISWHITE:
        colours = 1 - colours
    elif entry.photometric == PHOTOMETRIC.SEPARATED and colours.shape[2] == 4:
        colours = (1 - colours[..., :3]) * (1 - colours[..., 3:])
    elif entry.photometric == PHOTOMETRIC.PALETTE and plane.band is None:
        if entry.colormap is None:
            raise ValueError("its palette is missing")
        colours = np.take(entry.colormap.T / 65535, samples[..., 0], axis=0)
    if alpha is None:
        return np.asarray(colours)
    opacity = values[..., -1:]
    is_multiplied = EXTRASAMPLE.ASSOCALPHA in entry.extrasamples
    return np.asarray((colours if is_multiplied else colours * opacity) + 1 - opacity)


def _load_by_pillow(path: Path, entry: TiffPage, plane: Plane, obstacle: str) -> Grey:
    """Pillow knows more colour spaces, and needs no imagecodecs for LZW, JPEG or fax pictures."""
    is_grey, dtype = entry.photometric in GREYS, np.dtype(entry.dtype)
    is_whole_entry = plane.band is None and not plane.skip and entry.imagedepth == 1
    # Pillow gives wrong values for these, and no error.
    is_swapped = entry.parent.byteorder == ">" and dtype.kind in "if" and dtype.itemsize > 1
    is_planar_grey = is_grey and entry.shaped[0] > 1
    if is_swapped or is_planar_grey or not is_whole_entry:
        raise ValueError(obstacle)
    try:
        with Image.open(path) as picture:
            picture.seek(plane.index)
            if not is_grey or dtype in (np.bool_, np.uint8):
                return from_pillow(picture)
            # For other greys, Pillow heeds neither the sign of the type nor min-is-white.
            samples = np.atleast_3d(np.asarray(picture)).astype(dtype)
            return from_array(_as_shown(entry, plane, samples))
    except (UnidentifiedImageError, SyntaxError):  # Pillow does not know this layout of pixels
        raise ValueError(obstacle) from None
