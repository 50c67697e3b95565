"""The contact sheet of frames.py: each frame, its edges and their histogram."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image
from pixels import Grey

ACROSS = 3
MOST = 24  # frames on a sheet
SIDE = 256  # of a thumbnail, in pixels


@dataclass(frozen=True)
class Entry:
    title: str
    before: Grey
    after: Grey
    counts: NDArray[np.uint32]


def thumbnail(grey: Grey) -> Grey:
    picture = Image.fromarray(grey)
    picture.thumbnail((SIDE, SIDE), Image.Resampling.BOX)
    return np.asarray(picture)


def draw(entries: Sequence[Entry], heading: str, path: Path) -> None:
    across = min(ACROSS, len(entries))
    down = -(-len(entries) // across)
    height = 2.4 * down + 0.5
    figure = Figure(figsize=(6 * across, height))
    figure.suptitle(heading, y=1 - 0.1 / height, fontsize=10, parse_math=False)
    margins = {"left": 0.01, "right": 0.99, "top": 1 - 0.75 / height, "bottom": 0.3 / height}
    cells = figure.add_gridspec(down, across, wspace=0.06, hspace=0.35, **margins)
    for index, entry in enumerate(entries):
        panels = cells[index].subgridspec(1, 3, wspace=0.06)
        before, after, counts = (figure.add_subplot(panels[0, column]) for column in range(3))
        before.set_title(entry.title, loc="left", fontsize=9, parse_math=False)
        before.imshow(entry.before, cmap="gray", vmin=0, vmax=1)
        after.imshow(entry.after, cmap="magma", vmin=0)
        before.set_axis_off()
        after.set_axis_off()
        counts.stairs(np.log1p(entry.counts), np.linspace(0, 1, len(entry.counts) + 1), fill=True)
        counts.set(xticks=[0, 0.5, 1], yticks=[])
        counts.tick_params(labelsize=8)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script the font lacks
        figure.savefig(path, dpi=100)
