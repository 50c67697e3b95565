"""The OpenCL back end, and the only importer of pyopencl."""

from .api import FORK_ADVICE, keep_for_ever
from .compiler import INCLUDE_DIR
from .discovery import devices, read_properties
from .driver import open_context, share_context
from .foreign import flush_foreign, is_array, is_event, is_foreign_done, is_same, let_go, local_size

__all__ = [
    "FORK_ADVICE",
    "INCLUDE_DIR",
    "devices",
    "flush_foreign",
    "is_array",
    "is_event",
    "is_foreign_done",
    "is_same",
    "keep_for_ever",
    "let_go",
    "local_size",
    "open_context",
    "read_properties",
    "share_context",
]
