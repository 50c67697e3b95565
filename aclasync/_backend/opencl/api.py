"""OpenCL's C functions, reached through the ICD loader that pyopencl has loaded.

pyopencl keeps the GIL during calls that wait for the device, such as every release; frees
objects whenever their last reference goes; and opens an sqlite file for each kernel. So the
objects of a context are plain handles here. pyopencl supplies devices, and the objects that users
see.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Sequence
from ctypes import byref, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import pyopencl

from ..._core.errors import (
    AclError,
    DeviceError,
    DeviceLostError,
    InvalidObjectStateError,
    OutOfMemoryError,
)
from ..system import c_library

cl: Any = pyopencl

FORK_ADVICE = (
    "this process was forked after its parent had used aclasync, and would hang in the driver: "
    'start processes with multiprocessing.get_context("spawn")'
)

# The C types of the API. A function that returns an object gives its error code in one more
# parameter, which `_bind` adds.
_Error, _UInt, _Bool, _Flags, _Size = c_int32, c_uint32, c_uint32, c_uint64, c_size_t
_Object = _Address = c_void_p
_WAIT_LIST = (_UInt, _Address, _Address)  # its length, its events, and the place for a new event
_ANSWER = (_UInt, _Size, _Address, _Address)  # the question, the room, the answer, and its size
_RANGE = (_Size, _Size)  # an offset and a size
_REGION = (_Address, _Address)  # an origin and an extent, of three numbers each
_PITCHES = (_Size, _Size)  # of rows and of slices
_MOVE = (_Object, _Object, _Bool)  # a queue, a buffer or an image, and whether the call blocks
_COPY = (_Object, _Object, _Object)  # a queue, the source and the target
_MOVES = {
    "Buffer": (*_MOVE, *_RANGE, _Address),
    "BufferRect": (*_MOVE, _Address, *_REGION, *_PITCHES, *_PITCHES, _Address),
    "Image": (*_MOVE, *_REGION, *_PITCHES, _Address),
}
_ENQUEUES = {
    "BarrierWithWaitList": (_Object,),
    "CopyBuffer": (*_COPY, _Size, *_RANGE),
    "CopyBufferRect": (*_COPY, _Address, *_REGION, *_PITCHES, *_PITCHES),
    "CopyBufferToImage": (*_COPY, _Size, *_REGION),
    "CopyImage": (*_COPY, _Address, *_REGION),
    "CopyImageToBuffer": (*_COPY, *_REGION, _Size),
    "FillBuffer": (_Object, _Object, _Address, _Size, *_RANGE),
    "MarkerWithWaitList": (_Object,),
    "NDRangeKernel": (_Object, _Object, _UInt, _Address, _Address, _Address),
    "UnmapMemObject": (_Object, _Object, _Address),
    **{verb + kind: types for verb in ("Read", "Write") for kind, types in _MOVES.items()},
}
_KINDS = ("CommandQueue", "Context", "Event", "Kernel", "MemObject", "Program", "Sampler")
_RETURN_AN_ERROR: dict[str, tuple[Any, ...]] = {
    "BuildProgram": (_Object, _UInt, _Address, _Address, _Address, _Address),
    "Finish": (_Object,),
    "Flush": (_Object,),
    "GetCommandQueueInfo": (_Object, *_ANSWER),
    "GetDeviceInfo": (_Object, *_ANSWER),
    "GetEventInfo": (_Object, *_ANSWER),
    "GetEventProfilingInfo": (_Object, *_ANSWER),
    "GetKernelArgInfo": (_Object, _UInt, *_ANSWER),
    "GetKernelInfo": (_Object, *_ANSWER),
    "GetKernelWorkGroupInfo": (_Object, _Object, *_ANSWER),
    "GetMemObjectInfo": (_Object, *_ANSWER),
    "GetPlatformIDs": (_UInt, _Address, _Address),
    "GetProgramBuildInfo": (_Object, _Object, *_ANSWER),
    "GetProgramInfo": (_Object, *_ANSWER),
    "SetKernelArg": (_Object, _UInt, _Size, _Address),
    "SetMemObjectDestructorCallback": (_Object, _Address, _Address),
    "SetUserEventStatus": (_Object, c_int32),
    "WaitForEvents": (_UInt, _Address),
    **{f"Enqueue{name}": (*types, *_WAIT_LIST) for name, types in _ENQUEUES.items()},
    **{verb + kind: (_Object,) for verb in ("Retain", "Release") for kind in _KINDS},
}
_RETURN_AN_OBJECT: dict[str, tuple[Any, ...]] = {
    "CreateBuffer": (_Object, _Flags, _Size, _Address),
    "CreateCommandQueue": (_Object, _Object, _Flags),
    "CreateContext": (_Address, _UInt, _Address, _Address, _Address),
    "CreateImage": (_Object, _Flags, _Address, _Address, _Address),
    "CreateKernel": (_Object, _Address),
    "CreateProgramWithBinary": (_Object, _UInt, _Address, _Address, _Address, _Address),
    "CreateProgramWithSource": (_Object, _UInt, _Address, _Address),
    "CreateSampler": (_Object, _Bool, _UInt, _UInt),
    "CreateSubBuffer": (_Object, _Flags, _UInt, _Address),
    "EnqueueMapBuffer": (*_MOVE, _Flags, *_RANGE, *_WAIT_LIST),
}
# Small calls are made of these, so their callers pass C values, which saves the conversions.
_UNCONVERTED = (
    "EnqueueCopyBuffer",
    "EnqueueFillBuffer",
    "EnqueueMarkerWithWaitList",
    "EnqueueNDRangeKernel",
    "EnqueueReadBuffer",
    "EnqueueWriteBuffer",
    "Flush",
    "GetEventInfo",
    "ReleaseEvent",
    "SetKernelArg",
    "WaitForEvents",
)

# Codes after which nothing more will work. NVIDIA gives -9999 after a kernel's illegal access.
_FATAL = (-9999, cl.status_code.DEVICE_NOT_AVAILABLE, cl.status_code.INVALID_COMMAND_QUEUE)
_NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


def _bind(library: ctypes.CDLL) -> dict[str, Any]:
    functions = {}
    for name, parameters in (_RETURN_AN_ERROR | _RETURN_AN_OBJECT).items():
        functions[name] = function = library[f"cl{name}"]
        function.restype = _Object if name in _RETURN_AN_OBJECT else _Error
        if name not in _UNCONVERTED:
            function.argtypes = parameters + (_Address,) * (name in _RETURN_AN_OBJECT)
    return functions


def _find_library() -> str:
    """Name a library in which to look up the functions of the loader that pyopencl uses."""
    extension: str = cl._cl.__file__
    if sys.platform != "win32":
        # The search for a symbol goes on into the library that the extension was linked with: a
        # bundled loader, the system's, conda's, or Apple's framework.
        return extension
    # Windows searches one file only. pyopencl's wheel brings a loader with a hash in its name,
    # which the extension then names among its imports. Other builds use OpenCL.dll, and for that
    # bare name Windows returns the library that is already loaded.
    for bundled in Path(extension).parent.with_name("pyopencl.libs").glob("[Oo]pen[Cc][Ll]*.dll"):
        if bundled.name.lower().encode() in Path(extension).read_bytes().lower():
            return str(bundled)
    return "OpenCL.dll"


_LIBRARY = _find_library()
# The loop keeps the GIL during its quick calls: getting it back from a busy thread takes 5 ms.
QUICK = _bind(ctypes.PyDLL(_LIBRARY))
SLOW = _bind(ctypes.CDLL(_LIBRARY))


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


def creation_failure(what: str, code: int) -> AclError:
    """Where something is made, ``OUT_OF_RESOURCES`` is how Mesa and Intel say "no memory"."""
    if code == cl.status_code.OUT_OF_RESOURCES:
        return OutOfMemoryError(f"{failure(what, code)}: the device or the host is out of memory")
    return failure(what, code)


def call(library: dict[str, Any], name: str, *args: Any) -> None:
    if code := library[name](*args):
        raise failure(f"cl{name}", code)


def create(library: dict[str, Any], name: str, *args: Any) -> int:
    code = c_int32()
    pointer: int = library[name](*args, byref(code))
    if code.value:
        raise creation_failure(f"cl{name}", code.value)
    return pointer


def query(name: str, *args: Any) -> bytes:
    """Return all the bytes of a ``clGet...Info`` answer."""
    nbytes = c_size_t()
    call(SLOW, name, *args, 0, None, byref(nbytes))
    answer = ctypes.create_string_buffer(nbytes.value)
    call(SLOW, name, *args, nbytes, answer, None)
    return answer.raw


def query_number(name: str, *args: Any) -> int:
    """The same for an answer that is one integer, such as a size, a count or a status."""
    return int.from_bytes(query(name, *args), sys.byteorder, signed=True)


size = functools.lru_cache(1024)(c_size_t)


def pointers(values: Sequence[int]) -> Any:
    return (c_void_p * len(values))(*values)


def sizes(values: Sequence[int]) -> Any:
    return (c_size_t * len(values))(*values)


def keep_for_ever(thing: object) -> None:
    """Never free ``thing``, not even at exit: work that cannot be stopped may still use it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


_kept: dict[int, tuple[c_void_p, object]] = {}  # Each flag is set once its buffer has gone.
keep_for_ever(_kept)


def keep_with_buffer(buffer: int, thing: object) -> None:
    """Keep ``thing`` until the driver has destroyed ``buffer``, and `drop_kept` is called."""
    flag = c_void_p()
    _kept[id(flag)] = (flag, thing)
    # A driver may call back after Python has ended, so the callback must be C's. `strtod` finds no
    # number at the handle, and stores that address in the flag.
    call(SLOW, "SetMemObjectDestructorCallback", buffer, c_library().strtod, byref(flag))


def drop_kept() -> None:
    for key, (flag, _) in _kept.copy().items():
        if flag.value:
            _kept.pop(key, None)


def skip_exit_handlers_if(is_stuck: Callable[[], bool]) -> None:
    """Have the process end as soon as Python has, if ``is_stuck()`` by then."""

    @atexit.register
    def skip() -> None:
        libc = c_library()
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
