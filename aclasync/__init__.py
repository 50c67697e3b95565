"""An async resource manager for OpenCL, on trio or asyncio.

Everything public is here. The private modules import one way, from the top of this list down:

- plain values and pure logic: ``_errors``, ``_types``, ``_values``, ``_layout``, ``_source``,
  ``_signature``, ``_command``, ``_graph``, ``_hazards``, ``_failures``, ``_budget``, ``_owner``,
  ``_circles``, ``_withdrawal``
- the outside world: ``_loop``, ``_reporting``, ``_threads``, ``_backend``, ``_cache``,
  ``_opencl``, ``_host``
- the path of a command: ``_lanes``, ``_trace``, ``_order``, ``_dispatch``, ``_waiting``
- memory: ``_pool``, ``_allocator``, ``_pinned``, ``_steps``, ``_transfer``, and ``_runtime``, which
  joins all of the above
- resources: ``_resource``, ``_storage``, ``_loan``, ``_access``, ``_array``, ``_tensor``,
  ``_image``, ``_program``
- calls: ``_launch``, ``_hosttask``, ``_copy``, ``_event``, ``_queue``
- scopes: ``_teardown``, ``_nursery``, ``_refills``, ``_stream``, ``_scope``,
  ``_describe``, ``_context``
"""

from ._array import Array, Region
from ._context import Context
from ._errors import (
    AclError,
    BuildError,
    DeviceError,
    InvalidArgumentError,
    InvalidObjectStateError,
    InvalidTargetError,
    LeakError,
    OutOfMemoryError,
    Status,
    UnsupportedConfigError,
    UnsupportedTargetError,
)
from ._event import Event, wait
from ._image import Image, Sampler
from ._opencl import devices
from ._program import Kernel, Program
from ._queue import Queue
from ._resource import Resource
from ._scope import Scope
from ._stream import Stream
from ._tensor import Tensor
from ._types import ExecutionMode, Local, Statistics, Target

__version__ = "0.1.0"

__all__ = [
    "AclError",
    "Array",
    "BuildError",
    "Context",
    "DeviceError",
    "Event",
    "ExecutionMode",
    "Image",
    "InvalidArgumentError",
    "InvalidObjectStateError",
    "InvalidTargetError",
    "Kernel",
    "LeakError",
    "Local",
    "OutOfMemoryError",
    "Program",
    "Queue",
    "Region",
    "Resource",
    "Sampler",
    "Scope",
    "Statistics",
    "Status",
    "Stream",
    "Target",
    "Tensor",
    "UnsupportedConfigError",
    "UnsupportedTargetError",
    "devices",
    "wait",
]
