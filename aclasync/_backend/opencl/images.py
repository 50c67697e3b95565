"""Image formats and descriptors, in OpenCL's terms."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from ..._core.types import DType
from ..protocol import ImageSpec
from .api import cl

_ORDERS = {1: cl.channel_order.R, 2: cl.channel_order.RG, 4: cl.channel_order.RGBA}
_TYPES: dict[tuple[DType, bool], int] = {
    (np.dtype(code), "NORM" in name): getattr(cl.channel_type, name)
    for name, code in {
        "UNSIGNED_INT8": "u1",
        "UNSIGNED_INT16": "u2",
        "UNSIGNED_INT32": "u4",
        "SIGNED_INT8": "i1",
        "SIGNED_INT16": "i2",
        "SIGNED_INT32": "i4",
        "UNORM_INT8": "u1",
        "UNORM_INT16": "u2",
        "SNORM_INT8": "i1",
        "SNORM_INT16": "i2",
        "HALF_FLOAT": "f2",
        "FLOAT": "f4",
    }.items()
}


def _object_type(kind: str) -> int:
    return int(getattr(cl.mem_object_type, kind.removesuffix("_t").upper()))


def formats(context: Any, kind: str) -> set[tuple[DType, int, bool]]:
    listed = cl.get_supported_image_formats(context, cl.mem_flags.READ_WRITE, _object_type(kind))
    offered = {(format.channel_order, format.channel_data_type) for format in listed}
    if "PoCL 3." in context.devices[0].platform.version:  # it lists this, and reads it wrongly
        offered.discard((_ORDERS[1], cl.channel_type.HALF_FLOAT))
    return {
        (dtype, channels, normalized)
        for (dtype, normalized), data_type in _TYPES.items()
        for channels, order in _ORDERS.items()
        if (order, data_type) in offered
    }


def format_and_descriptor(spec: ImageSpec, buffer: int) -> tuple[bytes, bytes]:
    """Return a ``cl_image_format`` and a ``cl_image_desc``."""
    layers, lengths = (spec.shape[0], spec.shape[1:]) if "array" in spec.kind else (0, spec.shape)
    extent = (*reversed(lengths), 0, 0)[:3]
    fields = (_object_type(spec.kind), *extent, layers, spec.row_pitch, 0, 0, 0, buffer)
    format = struct.pack("II", _ORDERS[spec.channels], _TYPES[spec.dtype, spec.normalized])
    return format, struct.pack("I6NIIP", *fields)
