"""What a kernel gets for each argument that is not a number."""

from __future__ import annotations

from typing import Final, TypeAlias

from .._backend.protocol import Argument
from .._core.command import READ, Use
from .._core.lifetime import Lifetime
from .._core.signature import IMAGE, LOCAL, POINTER, Parameter
from .._core.types import Local
from .._memory.storage import Storage
from .._runtime.runtime import Runtime
from .array import Region, view_of
from .host_arrays import type_name, with_upload_hint
from .image import Image, Sampler, handle_of
from .resource import life_of
from .view import View

# The ways in which a kernel gets a tensor.
WHOLE: Final = 0  # It gets the storage's buffer.
WINDOW: Final = 1  # It gets a sub-buffer.
NULL: Final = 2  # The tensor has no bytes.
COPY: Final = 3  # The view is off the device's alignment, and needs a copy.

TensorUse: TypeAlias = tuple[Storage, int, int, int]


def bind_tensor(runtime: Runtime, parameter: Parameter, view: View) -> tuple[TensorUse, int]:
    """Check a tensor for a pointer. Return its use, and the way in which the kernel gets it."""
    storage, layout = view.storage, view.layout
    use = view.use(runtime, READ if view.readonly else parameter.mode)
    parameter.check_elements(layout)
    if parameter.constant:
        most = min(device.constant_memory for device in runtime.devices)
        if layout.nbytes > most:
            raise ValueError(f"the device has {most} bytes of constant memory, not {layout.nbytes}")
    if not layout.nbytes:
        way = NULL
    elif layout.offset % runtime.alignment or (
        storage.skew and storage.skew % (parameter.size & -parameter.size)
    ):
        way = COPY
    else:
        way = WHOLE if layout in parameter.whole_layouts else WINDOW
    return use, way


def bind_other(
    runtime: Runtime,
    parameter: Parameter,
    arg: object,
    uses: list[Use],
    keeps: list[Lifetime],
) -> Argument:
    """Return the value for what is neither a number nor a tensor. Note what it uses and keeps."""
    if parameter.kind == LOCAL:
        driver = runtime.need_driver("launch")
        if (
            nbytes := arg.nbytes if isinstance(arg, Local) else driver.interop.local_size(arg)
        ) is None:
            raise ValueError(f"it takes aclasync.Local(nbytes), not {type_name(arg)}")
        return nbytes
    if parameter.kind == POINTER:
        if arg is None:
            return None
        hint = "; copyto() it into one first, or pass its span()" if isinstance(arg, Region) else ""
        raise ValueError(f"it takes a tensor or None, not {with_upload_hint(arg)}{hint}")
    if parameter.kind == IMAGE:
        if not isinstance(arg, Image) or parameter.type_name not in (arg.kind, "image_t"):
            given = f"an {arg.kind}" if isinstance(arg, Image) else type_name(arg)
            raise ValueError(f"it takes an image of that kind, not {given}")
        view = view_of(arg)
        uses.append(view.use(runtime, parameter.mode))
        keeps += view.lives
        return view.image
    if not isinstance(arg, Sampler):
        raise ValueError(f"it takes a sampler, not {type_name(arg)}")
    runtime.check_open(life_of(arg))
    keeps.append(life_of(arg))
    return handle_of(arg)
