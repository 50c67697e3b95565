"""OpenCL's C functions, reached through the ICD loader that pyopencl has loaded.

pyopencl keeps the GIL during calls that wait for the device, such as every release; frees
objects whenever their last reference goes; and opens an sqlite file for each kernel. So the
objects of a context are plain handles here. pyopencl supplies devices, events and the objects
that users see.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from ctypes import byref, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import pyopencl

from ..._core.errors import (
    AclError,
    DeviceError,
    DeviceLostError,
    InvalidObjectStateError,
    OutOfMemoryError,
)

cl: Any = pyopencl

FORK_ADVICE = (
    "this process was forked after its parent had used aclasync, and would hang in the driver: "
    'start processes with multiprocessing.get_context("spawn")'
)

# Each function's result and parameters: p for a pointer, u for a cl_uint, z for a size_t, and
# f for a bit field. A result of e is an error code; with p, the code is a last parameter.
_LIST = "upp"  # a wait list, and the place for the new event
_PROTOTYPES = {
    "BuildProgram": "e pupppp",
    "CreateBuffer": "p pfzp",
    "CreateCommandQueue": "p ppf",
    "CreateContext": "p puppp",
    "CreateImage": "p pfppp",
    "CreateKernel": "p pp",
    "CreateProgramWithBinary": "p pupppp",
    "CreateProgramWithSource": "p pupp",
    "CreateSampler": "p puuu",
    "CreateSubBuffer": "p pfup",
    "EnqueueBarrierWithWaitList": f"e p{_LIST}",
    "EnqueueCopyBuffer": f"e pppzzz{_LIST}",
    "EnqueueCopyBufferRect": f"e ppppppzzzz{_LIST}",
    "EnqueueCopyBufferToImage": f"e pppzpp{_LIST}",
    "EnqueueCopyImage": f"e pppppp{_LIST}",
    "EnqueueCopyImageToBuffer": f"e pppppz{_LIST}",
    "EnqueueFillBuffer": f"e pppzzz{_LIST}",
    "EnqueueMapBuffer": f"p ppufzz{_LIST}",
    "EnqueueMarkerWithWaitList": f"e p{_LIST}",
    "EnqueueNDRangeKernel": f"e ppuppp{_LIST}",
    "EnqueueReadBuffer": f"e ppuzzp{_LIST}",
    "EnqueueReadBufferRect": f"e ppupppzzzzp{_LIST}",
    "EnqueueReadImage": f"e ppuppzzp{_LIST}",
    "EnqueueUnmapMemObject": f"e ppp{_LIST}",
    "EnqueueWriteBuffer": f"e ppuzzp{_LIST}",
    "EnqueueWriteBufferRect": f"e ppupppzzzzp{_LIST}",
    "EnqueueWriteImage": f"e ppuppzzp{_LIST}",
    "Finish": "e p",
    "Flush": "e p",
    "GetCommandQueueInfo": "e puzpp",
    "GetDeviceInfo": "e puzpp",
    "GetKernelArgInfo": "e puuzpp",
    "GetKernelInfo": "e puzpp",
    "GetKernelWorkGroupInfo": "e ppuzpp",
    "GetPlatformIDs": "e upp",
    "GetProgramBuildInfo": "e ppuzpp",
    "GetProgramInfo": "e puzpp",
    "SetKernelArg": "e puzp",
    "WaitForEvents": "e up",
} | {
    f"{verb}{kind}": "e p"
    for verb in ("Retain", "Release")
    for kind in ("CommandQueue", "Context", "Event", "Kernel", "MemObject", "Program", "Sampler")
}
_TYPES: dict[str, Any] = {"p": c_void_p, "u": c_uint32, "z": c_size_t, "f": c_uint64, "e": c_int32}
# Every launch makes these calls, so their callers pass C values, which saves the conversions.
_UNCONVERTED = ("EnqueueNDRangeKernel", "Flush")

# Codes after which nothing more will work. NVIDIA gives -9999 after a kernel's illegal access.
_FATAL = (-9999, cl.status_code.DEVICE_NOT_AVAILABLE, cl.status_code.INVALID_COMMAND_QUEUE)
_NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


def _bind(library: ctypes.CDLL) -> dict[str, Any]:
    functions = {}
    for name, prototype in _PROTOTYPES.items():
        result, parameters = prototype.split()
        functions[name] = function = library[f"cl{name}"]
        function.restype = _TYPES[result]
        if name not in _UNCONVERTED:
            function.argtypes = [_TYPES[kind] for kind in parameters + "p" * (result == "p")]
    return functions


# The loop keeps the GIL during its quick calls: getting it back from a busy thread takes 5 ms.
QUICK = _bind(ctypes.PyDLL(cl._cl.__file__))
SLOW = _bind(ctypes.CDLL(cl._cl.__file__))


def keep_gil_in_all_calls() -> None:
    """For Oclgrind, a simulator that crashes when two threads are inside it."""
    SLOW.update(QUICK)


def failure(what: str, code: int, *, fatal: bool = False) -> AclError:
    message = f"{what} failed with {cl.status_code.to_string(code, 'error %d')}"
    if fatal or code in _FATAL:
        return DeviceLostError(message, code)
    if code in _NO_MEMORY:
        return OutOfMemoryError(f"{message}: the device or the host is out of memory")
    return DeviceError(message, code)


def call(library: dict[str, Any], name: str, *args: Any) -> None:
    if code := library[name](*args):
        raise failure(f"cl{name}", code)


def create(library: dict[str, Any], name: str, *args: Any) -> int:
    code = c_int32()
    pointer: int = library[name](*args, byref(code))
    if code.value:
        raise failure(f"cl{name}", code.value)
    return pointer


def enqueue(library: dict[str, Any], name: str, after: Sequence[Any] | None, *args: Any) -> int:
    """Call an enqueue function behind the pyopencl events ``after``; return the new event."""
    event = c_void_p()
    waits = pointers([other.int_ptr for other in after]) if after else None
    call(library, name, *args, len(after or ()), waits, byref(event))
    return event.value or 0


def query(name: str, *args: Any) -> bytes:
    """Return all the bytes of a ``clGet...Info`` answer."""
    size = c_size_t()
    call(SLOW, name, *args, 0, None, byref(size))
    answer = ctypes.create_string_buffer(size.value)
    call(SLOW, name, *args, size, answer, None)
    return answer.raw


def pointers(values: Sequence[int]) -> Any:
    return (c_void_p * len(values))(*values)


def sizes(values: Sequence[int]) -> Any:
    return (c_size_t * len(values))(*values)


def keep_for_ever(thing: object) -> None:
    """Never free ``thing``, not even at exit: work that cannot be stopped may still use it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def skip_exit_handlers_if(is_stuck: Callable[[], bool]) -> None:
    """Have the process end as soon as Python has, if ``is_stuck()`` by then."""

    @atexit.register
    def skip() -> None:
        libc = ctypes.CDLL(None)
        if is_stuck() and hasattr(libc, "on_exit"):
            libc.fflush(None)  # other libraries' buffered output, which `_exit` would drop
            libc.on_exit(libc._exit, None)  # glibc calls the last one first, with the exit status


@functools.cache
def _first_user() -> int:
    """The process that loaded the drivers."""
    return os.getpid()


def load_drivers() -> None:
    """Load them without the GIL, which takes NVIDIA half a second. Refuse a forked child."""
    if _first_user() != os.getpid():
        raise InvalidObjectStateError(FORK_ADVICE)
    SLOW["GetPlatformIDs"](0, None, byref(c_uint32()))
