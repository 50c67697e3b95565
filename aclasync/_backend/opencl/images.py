"""Image formats and descriptors, in OpenCL's terms."""

from __future__ import annotations

import struct

import numpy as np
import pyopencl as cl

from ..._core.types import DType
from ..protocol import ImageSpec
from .quirks import quirks_of

_CL_IMAGE_FORMAT = struct.Struct("II")
_CL_IMAGE_DESC = struct.Struct("I6NIIP")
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


def _object_type(kind: str) -> cl.mem_object_type:
    object_type: cl.mem_object_type = getattr(cl.mem_object_type, kind.removesuffix("_t").upper())
    return object_type


def formats(context: cl.Context, kind: str) -> set[tuple[DType, int, bool]]:
    """Return the dtype, the channels and the normalization of each format that works."""
    listed = cl.get_supported_image_formats(context, cl.mem_flags.READ_WRITE, _object_type(kind))
    offered = {(format.channel_order, format.channel_data_type) for format in listed}
    if quirks_of(context.devices[0]).misreads_single_half_images:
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
    width, height, depth = (*reversed(lengths), 0, 0)[:3]
    slice_pitch = mip_levels = samples = 0
    format = _CL_IMAGE_FORMAT.pack(_ORDERS[spec.channels], _TYPES[spec.dtype, spec.normalized])
    descriptor = _CL_IMAGE_DESC.pack(
        _object_type(spec.kind),
        width,
        height,
        depth,
        layers,
        spec.row_pitch,
        slice_pitch,
        mip_levels,
        samples,
        buffer,
    )
    return format, descriptor
