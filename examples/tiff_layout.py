"""Finds where each frame of a TIFF lies, without reading any pixels.

This goes by the file's chain of entries (IFDs) rather than by tifffile's series. A series can span
several files, which the folder lists anyway, and tifffile drops one whose file was cut short.
"""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

CUT_SHORT = "the file has no entry or no pixels for that page: it is cut short or damaged"
METAMORPH_PLANES = 33629  # a tag with one value for each page of the stack
GREYS = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE
COLOUR_BANDS: dict[int, int] = {
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}


@dataclass(frozen=True)
class Plane:
    """Where one frame lies. With the entry's offset, reading it needs no walk along the chain."""

    index: int = 0  # of its entry in the chain
    offset: int = 0  # of that entry in the file
    skip: int = 0  # bytes from the entry's own pixels to this page's, if a stack shares one entry
    depth: int = 0  # within an entry that holds a volume
    band: int | None = None  # None stands for the picture that the colour bands make together
    fault: str = ""  # why it cannot be read, if that is known already


def open_tiff(path: Path) -> TiffFile:
    # For ScanImage's files, tifffile would guess the entries instead of reading them.
    return TiffFile(path, is_scanimage=False)


def find_pages(path: Path) -> list[list[Plane]]:
    """List the planes of each page. A page that is lost has one plane, which says why."""
    try:
        with open_tiff(path) as tiff:
            # Thumbnails, overviews and masks only count in a file that has nothing else.
            pages = list(_pages(tiff, previews=False)) or list(_pages(tiff, previews=True))
    except Exception as error:  # tifffile raises all kinds of errors for a damaged file
        return [[Plane(fault=f"it is damaged, or is not a TIFF: {error}")]]
    return pages or [[Plane(fault=CUT_SHORT)]]


def colour_bands(entry: TiffPage) -> range:
    return range(min(COLOUR_BANDS.get(entry.photometric, 1), entry.samplesperpixel))


def alpha_band(entry: TiffPage) -> int | None:
    if (entry.photometric, entry.samplesperpixel, entry.extrasamples) == (PHOTOMETRIC.RGB, 4, ()):
        return 3  # some writers of RGBA leave the tag out
    first = entry.samplesperpixel - len(entry.extrasamples)
    kinds = enumerate(entry.extrasamples, first)
    return next((band for band, kind in kinds if band and kind != EXTRASAMPLE.UNSPECIFIED), None)


def _pages(tiff: TiffFile, *, previews: bool) -> Iterator[list[Plane]]:
    head = None  # the first entry of the current stack
    found = length = 0  # that stack's pages so far, and how many it says it has
    ends_well = True
    for index in range(len(tiff.pages)):
        try:
            entry = tiff.pages[index].aspage()
        except Exception as error:  # the other entries may still be sound
            yield [Plane(fault=f"its entry is cut short or damaged: {error}")]
            found, ends_well = found + 1, True
            continue
        ends_well = _next_offset(entry) == 0
        if (entry.is_reduced or entry.is_mask) and not previews:
            continue
        if found >= length:
            head, found, length, is_only_entry = entry, 0, 1, False
            with suppress(TypeError, ValueError):  # a garbled description harms no pixels
                length = _stack_length(entry)
                is_only_entry = _shape_note(entry).get("truncated", False)
        yield from _pages_of(entry)
        found += 1
        if entry is head and is_only_entry:
            yield from _pages_without_entries(entry, found, length)
            found = length
    if head is not None and found < length:
        yield from _pages_without_entries(head, found, length)
    elif not ends_well:
        yield [Plane(fault=f"{CUT_SHORT}, and any later pages are lost too")]


def _pages_of(entry: TiffPage, skip: int = 0) -> Iterator[list[Plane]]:
    """A picture is one frame, and each band that is neither colour nor alpha is another."""
    alpha = alpha_band(entry)
    extras = [n for n in range(len(colour_bands(entry)), entry.samplesperpixel) if n != alpha]
    bands = [0 if extras and entry.photometric in GREYS else None, *extras]
    for depth in range(entry.imagedepth):
        plane = Plane(entry.index, entry.offset, skip, depth)
        yield [replace(plane, band=band) for band in bands]


def _pages_without_entries(head: TiffPage, found: int, length: int) -> Iterator[list[Plane]]:
    """The rest of a stack whose pixels follow those of its first entry, as ImageJ writes them.

    A stack of over 4 GB has no other entry, and one that was cut short has lost the others. If an
    entry lies among those bytes, then the stack is laid out otherwise and they are not pixels.
    """
    start = min(head.dataoffsets, default=0)
    end = start + length * head.nbytes
    following = _next_offset(head)
    is_one_block = (
        head.is_final
        and not start <= head.offset < end
        and following is not None
        and not 0 < following < end
    )
    for number in range(found, length):
        if is_one_block:
            yield from _pages_of(head, number * head.nbytes)
        else:
            yield [Plane(fault=CUT_SHORT)]


def _stack_length(entry: TiffPage) -> int:
    """How many pages the stack that starts at ``entry`` says it has."""
    if entry.index == 0 and (imagej := entry.parent.imagej_metadata):
        # ImageJ counts channels as images, even where one entry holds them all as planar bands.
        bands = entry.shaped[0] if entry.shaped[0] == imagej.get("channels") else 1
        return int(imagej.get("images", 1)) // bands
    if METAMORPH_PLANES in entry.tags:
        return entry.tags[METAMORPH_PLANES].count
    # A shape that the page does not divide was left behind by a program that resized the picture.
    length, rest = divmod(math.prod(_shape_note(entry).get("shape", [0])), entry.size or 1)
    return 1 if rest else int(length)


def _shape_note(entry: TiffPage) -> dict[str, Any]:
    """What tifffile wrote about the array that starts at ``entry``, if it wrote the file."""
    return dict(json.loads(entry.shaped_description or "{}"))


def _next_offset(entry: TiffPage) -> int | None:
    """Where the next entry should be: 0 after the last one, and None if the file ends too soon.

    tifffile only logs a broken chain, and then gives the entries before the break as all there are.
    """
    file, form = entry.parent.filehandle, entry.parent.tiff
    order: Literal["little", "big"] = "little" if form.byteorder == "<" else "big"
    file.seek(entry.offset)
    tags = int.from_bytes(file.read(form.tagnosize), order)
    file.seek(entry.offset + form.tagnosize + tags * form.tagsize)
    link = file.read(form.offsetsize)
    return int.from_bytes(link, order) if len(link) == form.offsetsize else None
