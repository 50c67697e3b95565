"""What a kernel gets for each argument that is not a number."""

from __future__ import annotations

from typing import Final, TypeAlias

from .._backend.protocol import Handle
from .._core.action import READ, UPDATE, Use
from .._core.lifetime import Lifetime
from .._core.signature import IMAGE, LOCAL, POINTER, Parameter
from .._core.types import Local
from .._memory.pool import NO_MEMORY
from .._memory.runtime import Runtime
from .array import Region, view_of
from .host_arrays import type_name, with_upload_hint
from .image import Image, Sampler, handle_of
from .resource import life_of
from .view import Operand, View

# The ways in which a kernel gets a tensor.
WHOLE: Final = 0  # It gets the storage's buffer.
WINDOW: Final = 1  # It gets a sub-buffer.
NULL: Final = 2  # The tensor has no bytes.
COPY: Final = 3  # The view is off the device's alignment, and needs a copy or an offset.

_MAX_OPERANDS = 64  # A view remembers its checks for this many parameters.

Bound: TypeAlias = Operand | Handle | bytes | int | None


def bind_tensor(runtime: Runtime, parameter: Parameter, view: View) -> Operand:
    """Check a tensor for a pointer. Only closing it can change the outcome, so that is kept."""
    storage, layout = view.storage, view.layout
    use = view.use(runtime, READ if parameter.read_only or view.readonly else UPDATE)
    parameter.check_elements(layout)
    if parameter.constant:
        most = min(device.constant_memory for device in runtime.devices)
        if layout.nbytes > most:
            raise ValueError(f"the device has {most} bytes of constant memory, not {layout.nbytes}")
    if not layout.nbytes:
        way = NULL
    elif layout.offset % runtime.alignment or storage.skew % (parameter.size & -parameter.size):
        way = COPY
    # A view that starts at 0 needs no sub-buffer, unless its buffer might overflow constant memory.
    elif not (layout.offset or parameter.constant):
        way = WHOLE
    else:
        way = WINDOW
    if len(view.operands) >= _MAX_OPERANDS:
        view.operands.clear()
    operand = Operand(storage, use, way)
    if storage.memory is not NO_MEMORY:  # Who may use a stand-in is checked each time.
        view.operands[parameter] = operand
    return operand


def bind_other(
    runtime: Runtime,
    parameter: Parameter,
    arg: object,
    uses: list[Use],
    holds: list[Lifetime],
) -> Bound:
    """Return the value for what is neither a number nor a tensor. Note what it uses and holds."""
    if parameter.kind == LOCAL:
        driver = runtime.need_driver("launch")
        if (nbytes := arg.nbytes if isinstance(arg, Local) else driver.local_size(arg)) is None:
            raise ValueError(f"it takes aclasync.Local(nbytes), not {type_name(arg)}")
        return nbytes
    if parameter.kind == POINTER:
        if arg is None:
            return None
        hint = "; copyto() it into one first" if isinstance(arg, Region) else ""
        raise ValueError(f"it takes a tensor or None, not {with_upload_hint(arg)}{hint}")
    if parameter.kind == IMAGE:
        if not isinstance(arg, Image) or parameter.type_name not in (arg.kind, "image_t"):
            given = f"an {arg.kind}" if isinstance(arg, Image) else type_name(arg)
            raise ValueError(f"it takes an image of that kind, not {given}")
        view = view_of(arg)
        uses.append(view.use(runtime, READ if parameter.read_only else UPDATE))
        holds += view.lives
        assert view.image is not None
        return view.image[0]
    if not isinstance(arg, Sampler):
        raise ValueError(f"it takes a sampler, not {type_name(arg)}")
    runtime.check_open(life_of(arg))
    holds.append(life_of(arg))
    return handle_of(arg)
