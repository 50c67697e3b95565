"""Backs a tensor with a user's own memory."""

from __future__ import annotations

from bisect import bisect_left

import numpy as np

from .._backend.opencl.public import ClBuffer
from .._backend.protocol import address_of
from .._core.errors import InvalidArgumentError, UnsupportedConfigError
from .._core.types import NDArray, format_bytes
from .._memory.pinned import lease_under
from .._memory.storage import Storage
from .._runtime.runtime import Runtime
from .host_arrays import own_memory

_HOST = 0  # Claims on the host's memory are listed as those on this buffer.


def import_into(runtime: Runtime, storage: Storage, source: object) -> None:
    """Have ``storage`` use a host array's or a pyopencl buffer's memory."""
    if not isinstance(source, ClBuffer):
        array = own_memory(source, "import_memory", "a pyopencl.Buffer, or ")
        _import_array(runtime, storage, array)
        return
    if runtime.driver is None:
        raise InvalidArgumentError(f"Target.CPU imports host arrays, not {source!r}")
    shared = runtime.driver.interop.share_buffer(source)
    try:
        if shared.nbytes < storage.layout.nbytes:
            raise InvalidArgumentError(
                f"{storage.label} needs {format_bytes(storage.layout.nbytes)}, "
                f"but the buffer has {format_bytes(shared.nbytes)}"
            )
        _check_unclaimed(runtime, shared.root, shared.start, storage.layout.nbytes)
    except BaseException:
        runtime.releaser.discard(shared.memory)
        raise
    storage.claim(shared.memory, shared.root, shared.start, frozen=shared.read_only)


def _import_array(runtime: Runtime, storage: Storage, array: NDArray) -> None:
    layout = storage.layout
    if array.dtype != layout.dtype or array.nbytes != layout.nbytes:
        raise InvalidArgumentError(
            f"{storage.label} has shape {layout.shape} and dtype {layout.dtype}, but the array "
            f"has shape {array.shape} and dtype {array.dtype}"
        )
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise InvalidArgumentError(
            "only an aligned, C-contiguous array can be shared; upload() copies any other"
        )
    if (lease := lease_under(array)) is not None and lease.block is None:
        raise InvalidArgumentError(
            "that array is from a map, so it overlaps another tensor: take views of that tensor"
        )
    if not runtime.backend.shared:
        raise UnsupportedConfigError(
            f"{runtime.devices[0].name} does not share memory with the host, so it cannot "
            "import a host array; upload() copies it"
        )
    if not array.nbytes:
        storage.fill_with(None)
        return
    start = address_of(array)
    _check_unclaimed(runtime, _HOST, start, array.nbytes)
    memory = runtime.backend.share_array(array.reshape(-1).view(np.uint8))
    storage.skew = start % runtime.alignment
    storage.claim(memory, _HOST, start, frozen=not array.flags.writeable)


def _check_unclaimed(runtime: Runtime, root: int, start: int, nbytes: int) -> None:
    claims = runtime.allocator.imports.get(root, [])
    index = bisect_left(claims, (start + nbytes,))
    if index and claims[index - 1][1] > start:
        raise InvalidArgumentError(
            f"that memory overlaps what {claims[index - 1][2]} has imported, and two tensors "
            "would not keep order on it: import it once, and take views"
        )
