"""Reads TIFF files with tifffile, a page at a time."""

import logging.handlers
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import tifffile
from numpy.typing import NDArray
from pixels import Grey, from_array, upright
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

# With these, tifffile neither opens the other files of a set nor guesses where pages are.
ONE_FILE = {"is_ome": False, "is_mmstack": False, "is_ndtiff": False, "is_scanimage": False}
GREYS = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE
COLOURS = {**dict.fromkeys(GREYS, 1), PHOTOMETRIC.RGB: 3}  # how many samples make the colour

# These are the frames of one picture: how to decode each, by the end of its name.
Picture: TypeAlias = dict[str, Callable[[], Grey]]


@dataclass(frozen=True, eq=False)
class Page:
    """Where a page is. With its header's offset, reading it needs no walk past the others."""

    path: Path
    header: int
    pixels: int | None  # This is their offset, in a stack whose pages share one header.


def find_pictures(path: Path) -> list[Picture]:
    """List the pictures of a file without decoding them. Raises if any might be missing."""
    # tifffile only logs most damage, and goes on with the pages that it has found.
    log = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    log.setLevel(logging.ERROR)
    tifffile.logger().addHandler(log)
    try:
        with TiffFile(path, **ONE_FILE) as tiff:
            if (pictures := list(_pictures(path, tiff))) and not log.buffer:
                _check_that_it_is_whole(tiff, len(pictures))
    finally:
        tifffile.logger().removeHandler(log)
    if log.buffer:
        raise ValueError(log.buffer[0].getMessage())
    if not pictures:
        raise ValueError("it has no page, other than thumbnails and masks")
    return pictures


def _check_that_it_is_whole(tiff: TiffFile, found: int) -> None:
    """Not every version of tifffile takes these two kinds of cut for an error."""
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise ValueError("its list of pages has no end")
    # ImageJ may count the samples of a pixel as images.
    promised = (tiff.imagej_metadata or {}).get("images", 0)
    if found * tiff.pages.first.samplesperpixel < promised:
        raise ValueError(f"it has {found} of its {promised} images")


def _pictures(path: Path, tiff: TiffFile) -> Iterator[Picture]:
    # ImageJ writes only the first page's header for a stack of over 4 GB.
    stacks = {series.keyframe.offset: series for series in tiff.series if series.is_truncated}
    for header in (each.aspage() for page in tiff.pages for each in (page, *(page.pages or ()))):
        if header.is_reduced or header.is_mask:
            continue
        starts, end = [None], max(np.add(header.dataoffsets, header.databytecounts))
        if (stack := stacks.get(header.offset)) is not None:
            end = stack.dataoffset + stack.nbytes
            starts = range(stack.dataoffset, end, header.nbytes)
        if end > tiff.filehandle.size:  # JPEG's decoder would make up the missing pixels.
            raise ValueError("its pixels go on past the end of the file")
        for page in (Page(path, header.offset, start) for start in starts):
            for depth in range(header.imagedepth):
                bands = _bands(header).items()
                yield {name: partial(_load, page, depth, band) for name, band in bands}


def _bands(header: TiffPage) -> dict[str, slice]:
    """The colours and their alpha are one frame, and each other sample is a frame of its own."""
    count, extras = header.samplesperpixel, header.extrasamples
    colours = COLOURS.get(header.photometric, count - len(extras))
    has_alpha = len(extras) == 1 and extras[0] != EXTRASAMPLE.UNSPECIFIED
    if colours + has_alpha == count:
        return {"": slice(0, count)}
    first = ".band1" if header.photometric in GREYS else ""
    others = {f".band{n + 1}": slice(n, n + 1) for n in range(colours, count)}
    return {first: slice(0, colours), **others}


@lru_cache(maxsize=2)  # The frames of a page are asked for one after the other.
def _decode(page: Page) -> tuple[TiffPage, NDArray[Any] | None, NDArray[Any]]:
    """Return a page's header, its palette, and its samples by depth, row, column and band."""
    with TiffFile(page.path, **ONE_FILE) as tiff:
        tiff.filehandle.seek(page.header)
        header = TiffPage(tiff, index=0)
        if page.pixels is None:
            samples = header.asarray()
        else:
            dtype = header.dtype.newbyteorder(tiff.byteorder)
            samples = tiff.filehandle.read_array(dtype, header.size, page.pixels)
        bands_last = np.moveaxis(samples.reshape(header.shaped), 0, -1)
        return header, header.colormap, bands_last.reshape(*header.shaped[1:4], -1)


def _load(page: Page, depth: int, band: slice) -> Grey:
    header, palette, volume = _decode(page)
    samples, space = volume[depth, ..., band], header.photometric
    is_alone = samples.shape[2] == 1
    # tifffile's JPEG decoder has turned interleaved YCbCr into RGB.
    is_decoded = header.compression == COMPRESSION.JPEG and header.axes == "YXS"
    # Grey levels are stretched afterwards, so these conversions leave out the value of white.
    if space == PHOTOMETRIC.MINISWHITE and is_alone:
        samples = -1.0 * samples
    elif space == PHOTOMETRIC.PALETTE and header.samplesperpixel == 1:
        samples = np.take(palette.T, samples[..., 0], axis=0)
    elif space not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and not (
        space == PHOTOMETRIC.YCBCR and is_decoded
    ):
        kind = f"{getattr(space, 'name', space)} with {header.samplesperpixel} samples a pixel"
        raise ValueError(f"its colours, {kind}, are not supported: convert it to grey or RGB")
    elif header.extrasamples == (EXTRASAMPLE.ASSOCALPHA,) and not is_alone:
        samples = 1.0 * samples[..., :-1] - samples[..., -1:]
    return upright(from_array(samples), header.tags.valueof("Orientation", 1))
