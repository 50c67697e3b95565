"""Every public call, small and large, on both loops, against pyopencl's fastest form."""

from .case import Options
from .measure import calls
from .verdict import summary

__all__ = ["Options", "calls", "summary"]
