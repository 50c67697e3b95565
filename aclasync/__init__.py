"""An async resource manager for OpenCL, on trio or asyncio.

Everything public is here. Each private package imports only from those before it: ``_core``,
``_backend``, ``_engine``, ``_memory``, ``_runtime``, ``_resources``, ``_commands``,
``_checking``, ``_recordings``, ``_streams``, ``_scopes`` and ``_executor``.
"""

from ._backend import devices
from ._commands.event import CallEvent, Event, wait
from ._core.errors import (
    AclError,
    BuildError,
    DeviceError,
    DeviceLostError,
    InvalidArgumentError,
    InvalidObjectStateError,
    InvalidTargetError,
    KernelFaultError,
    LeakError,
    OutOfMemoryError,
    Status,
    UnsupportedConfigError,
    UnsupportedTargetError,
)
from ._core.types import ExecutionMode, Local, Statistics, Target
from ._executor.executor import Executor
from ._recordings.recording import Recording
from ._resources.array import Array, Region
from ._resources.image import Image, Sampler
from ._resources.kernel import Kernel, KernelParameter
from ._resources.pinning import Pinning
from ._resources.program import Program
from ._resources.resource import Resource
from ._resources.tensor import Tensor
from ._scopes.context import Context
from ._scopes.queue import Queue
from ._scopes.scope import Scope
from ._streams.stream import Stream

__version__ = "0.1.0"

__all__ = [
    "AclError",
    "Array",
    "BuildError",
    "CallEvent",
    "Context",
    "DeviceError",
    "DeviceLostError",
    "Event",
    "ExecutionMode",
    "Executor",
    "Image",
    "InvalidArgumentError",
    "InvalidObjectStateError",
    "InvalidTargetError",
    "Kernel",
    "KernelFaultError",
    "KernelParameter",
    "LeakError",
    "Local",
    "OutOfMemoryError",
    "Pinning",
    "Program",
    "Queue",
    "Recording",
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

# Tracebacks, reprs and pickles should name the place from which users import these.
for _name in __all__:
    globals()[_name].__module__ = __name__
