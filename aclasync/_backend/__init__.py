"""The only part that knows OpenCL.

The rest of the package reaches it through `protocol`, and through these few functions, which
need no context.
"""

from .opencl.api import FORK_ADVICE, keep_for_ever
from .opencl.discovery import devices, read_properties
from .opencl.driver import open_context, share_context
from .opencl.foreign import ForeignEvent, is_array, is_event, is_memory

__all__ = [
    "FORK_ADVICE",
    "ForeignEvent",
    "devices",
    "is_array",
    "is_event",
    "is_memory",
    "keep_for_ever",
    "open_context",
    "read_properties",
    "share_context",
]
