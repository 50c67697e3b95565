"""The plan of an elementwise call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from . import _source, _translate
from ._geometry import TILE, Axis, is_wide, joined, numbers_of, pattern_of, size_of, with_tiles
from ._kernels import Builder, Launch, with_geometry
from ._operands import Forms, axes_of, common_shape, refusal, signature_of

_GROUP = 256


class Mapping(NamedTuple):
    launch: Launch
    outputs: Sequence[str]


_translated = functools.lru_cache(512)(_translate.statements)


async def plan(builder: Builder, statements: str, forms: Forms) -> Mapping:
    device, shape, signature = builder.device, common_shape(forms, statements), signature_of(forms)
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
    group = await builder.group_for(source, _GROUP, [statements])
    groups = -(-elements // (_source.elements_for_each(device, function) * group))
    return Mapping(with_geometry(source, numbers, groups, group), function.outputs)
