"""The plan of an elementwise call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from .. import Scope
from . import _source, _translate
from ._addresses import Source
from ._geometry import TILE, Axis, is_wide, joined, numbers_of, pattern_of, size_of, with_tiles
from ._kernels import Launch, Shelf, with_geometry
from ._operands import Forms, axes_of, common_shape, refusal, signature_of
from ._source import Device

_GROUP = 256


class Mapping(NamedTuple):
    launch: Launch
    outputs: Sequence[str]


async def plan(scope: Scope, shelf: Shelf, statements: str, forms: Forms) -> Mapping:
    source, numbers, work, outputs = _lay_out(shelf.device, statements, forms)
    built = await shelf.build(scope, source, _GROUP, [statements])
    return Mapping(with_geometry(built, numbers, -(-work // built.group)), outputs)


_translated = functools.lru_cache(512)(_translate.statements)


@functools.lru_cache(512)
def _lay_out(
    device: Device, statements: str, forms: Forms
) -> tuple[Source, dict[str, int], int, Sequence[str]]:
    """Return the source, its numbers, its work-items and its outputs, for any scope."""
    shape, signature = common_shape(forms, statements), signature_of(forms)
    function = _translated(statements, signature, device.has_doubles)
    for form in forms:
        if form.name in function.outputs and form.shape != shape:
            reason = (
                f"the output {form.name} has shape {form.shape}, but the operands broadcast to "
                f"{shape}, so several elements would assign to one; use reduce()"
            )
            raise refusal(reason, statements, forms, form.name)
    names = [form.name for form in forms]
    axes = joined(axes_of(forms, shape), by=names.index(function.outputs[0]))
    axes, tiled = with_tiles(axes, [n for n, form in enumerate(forms) if form.shape])
    tiles = [*axes[:-2], *[Axis(-(-axis.length // TILE), ()) for axis in axes[-2:]]]
    elements = size_of(tiles) * TILE * TILE if tiled else size_of(axes)
    firsts = [form.first for form in forms]
    wide = is_wide(axes, firsts, elements)
    numbers = numbers_of("all", axes, wide=wide) | numbers_of("tiles", tiles, wide=wide)
    numbers |= {f"first{n}": first for n, first in enumerate(firsts)}
    source = _source.elementwise(device, function, signature, pattern_of(axes), tiled, wide)
    return (
        source,
        numbers,
        -(-elements // _source.elements_for_each(device, function)),
        function.outputs,
    )
