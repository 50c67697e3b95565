"""With ``check=True``: which bytes of a tensor were never written, or depend on such bytes.

A call on a tensor that has any is always held, so that `follow` sees it in its turn.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

import numpy as np

from .._core.command import WRITES, Action
from .._core.errors import KernelFaultError
from .._core.layout import Layout
from .._core.runs import Mask, Runs
from .._core.types import DType
from .storage import Storage

_NAMED_ORIGINS = 3
_NONE = Runs.of_range(0, 0)


class Unwritten(NamedTuple):
    """Some bytes that mean nothing, and the tensors in which they were never written."""

    runs: Runs
    origins: tuple[str, ...]
    reader: str | None = None  # This launch has computed some of them from such bytes.


class Elements(Protocol):
    storage: Storage
    layout: Layout


class Flow(NamedTuple):
    """Where an action's data goes. Without one, all that it may write counts as written."""

    shown: Sequence[Elements] = ()  # The host gets these.
    edited: Sequence[Elements] = ()  # It gets these too, but may only be going to fill them.
    target: Elements | None = None  # These are written, with the elements of any source.
    source: Elements | None = None
    is_its_own: bool = False  # The action keeps the books itself.


def mark_new(storage: Storage, origin: str | None = None) -> None:
    """Note that nothing of a tensor has been written."""
    origin = origin or f"{storage.label}, made at {storage.origin}"
    put(storage, 0, storage.nbytes, Unwritten(Runs.of_range(0, storage.nbytes), (origin,)))


def within(storage: Storage, lo: int, hi: int) -> Unwritten | None:
    """Return those of a range, counted from its start."""
    whole = cast("Unwritten | None", storage.unwritten)
    if whole is None or not (runs := whole.runs.part(lo, hi)):
        return None
    return whole._replace(runs=runs)


def put(storage: Storage, lo: int, hi: int, new: Unwritten | None) -> None:
    """Say which bytes of a range mean nothing from now on."""
    old = cast("Unwritten | None", storage.unwritten)
    if (old is None and new is None) or storage.is_shown:
        return
    rest = _NONE if old is None else old.runs.replaced(lo, hi, _NONE)
    known = [each for each in (new, old if rest else None) if each is not None]
    runs = rest if new is None else rest.replaced(lo, hi, new.runs)
    if runs:
        origins = tuple(dict.fromkeys([origin for each in known for origin in each.origins]))
        reader = next((each.reader for each in known if each.reader), None)
        storage.unwritten, storage.lane = Unwritten(runs, origins[:_NAMED_ORIGINS], reader), None
    else:
        storage.unwritten = None


def follow(action: Action) -> None:
    """Keep the books for an action whose turn has come. Raise if it would show such bytes."""
    flow = cast("Flow | None", action.flow) or Flow()
    for elements in flow.shown:
        _refuse_to_show(action, elements, if_computed=False)
    for elements in flow.edited:
        _refuse_to_show(action, elements, if_computed=True)
    if flow.target is not None:
        _copy(flow.target, flow.source)
    elif flow.edited:
        for elements in flow.edited:  # The gaps between a region's elements stay as they are.
            _copy(elements, None)
    elif not flow.is_its_own:
        for storage, lo, hi, mode in action.uses:
            if mode & WRITES and storage.unwritten is not None:
                put(cast("Storage", storage), lo, hi, None)


def _bytes_of(layout: Layout, mask: Mask) -> Mask:
    """Return the part of a span's mask that the elements have, with a last axis for their bytes."""
    shape = (*layout.shape, layout.dtype.itemsize)
    return np.ndarray(shape, bool, mask, layout.first - layout.offset, (*layout.strides, 1))


def _mask_of(elements: Elements) -> tuple[Unwritten, Mask] | None:
    layout = elements.layout
    if (found := within(elements.storage, layout.offset, layout.end)) is None:
        return None
    return found, _bytes_of(layout, found.runs.mask(layout.end - layout.offset))


def _copy(target: Elements, source: Elements | None) -> None:
    to = target.layout
    if to.dense and (source is None or source.layout.dense):
        new = (
            None
            if source is None
            else within(source.storage, source.layout.offset, source.layout.end)
        )
        put(target.storage, to.offset, to.end, new)
        return
    theirs, ours = source and _mask_of(source), within(target.storage, to.offset, to.end)
    if (known := theirs[0] if theirs else ours) is None:
        return
    mask = (_NONE if ours is None else ours.runs).mask(to.end - to.offset)
    _bytes_of(to, mask)[...] = theirs[1] if theirs else False
    runs = Runs.of_mask(mask)
    put(target.storage, to.offset, to.end, known._replace(runs=runs) if runs else None)


_PADDING = re.compile(r"padding\d+")


def used_bytes(dtype: DType) -> Mask:
    """Return which bytes of an element are no padding. pyopencl names that of its 3-vectors so."""
    if dtype.fields is None:
        if dtype.subdtype is None:
            return np.ones(dtype.itemsize, bool)
        return np.resize(used_bytes(dtype.base), dtype.itemsize)
    used = np.zeros(dtype.itemsize, bool)
    for name in dtype.names or ():
        field, offset = dtype.fields[name][:2]
        if not _PADDING.fullmatch(name):
            used[offset : offset + field.itemsize] |= used_bytes(field)
    return used


def _refuse_to_show(action: Action, elements: Elements, *, if_computed: bool) -> None:
    whole = cast("Unwritten | None", elements.storage.unwritten)
    if whole is None or (if_computed and not whole.reader) or not (masked := _mask_of(elements)):
        return
    found, layout = masked[0], elements.layout
    bad = (masked[1] & used_bytes(layout.dtype)).any(axis=-1)
    if count := int(np.count_nonzero(bad)):
        first = int(bad.argmax())
        index = [int(n) for n in np.unravel_index(first, layout.shape)]
        origins = ", or of ".join(found.origins)
        cause = f"were computed by {found.reader}, from" if found.reader else "are"
        raise KernelFaultError(
            f"{action.label} would give the host {count} of {bad.size} elements that mean nothing, "
            f"the first at {index}. They {cause} bytes that were never written, of {origins}. "
            "Make it with zeros(), or let a grid cover it all",
            element=first,
        )
