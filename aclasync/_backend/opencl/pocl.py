"""Checks and remedies for PoCL's needs and faults. `Quirks` says where each one applies."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import pyopencl as cl

from ..._core.errors import UnsupportedConfigError
from ..._core.signature import KernelInfo
from ..system import c_library
from .api import query_number
from .handles import ClHandle
from .quirks import POCL_NAME, Quirks, quirks_of

PLATFORM = POCL_NAME

# This is the build of PoCL 3 that pip installs.
_WHEEL_LIBRARY = Path(cl.__file__).with_name(".libs") / "libpocl-21062cec.so"
# Its device structure has the pointer to the CPU's name at this offset.
_CPU_NAME_OFFSET = 640
# It has a kernel library for each of these CPUs, and chooses the first whose feature is present.
_CPUS = {"avx512f": b"skylake-avx512", "avx2": b"haswell", "avx": b"sandybridge", "sse2": b"x86-64"}

_LET_GO_SECONDS = 0.02
_LET_GO_PAUSE = 0.0002


def _explain_cache() -> str | None:
    """Say what to do if PoCL cannot write its cache folder. PoCL itself gives no reason.

    It offers no device if it cannot make the folder, and fails each build if it cannot write there.
    """
    if sys.platform == "win32" and "POCL_CACHE_DIR" not in os.environ:
        return None  # The default folder below is that of the other systems.
    home = os.environ.get("HOME")
    base = os.environ.get("XDG_CACHE_HOME") or ("/tmp" if home is None else f"{home}/.cache")
    folder = os.environ.get("POCL_CACHE_DIR", f"{base}/pocl/kcache")
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return (
            f"PoCL cannot write its cache folder {folder!r} ({error.strerror}): set POCL_CACHE_DIR "
            "to a folder that it can write"
        )
    return None


def check_cache(quirks: Quirks) -> None:
    """After a failed build, raise if the cause lies with PoCL's cache folder."""
    if quirks.needs_cache_folder and (advice := _explain_cache()):
        raise UnsupportedConfigError(advice)


def keeps_builds() -> bool:
    """Whether PoCL's cache is on, so that building the same text again takes only a moment."""
    return os.environ.get("POCL_KERNEL_CACHE", "1").startswith("1")


def explain_no_device() -> str:
    """Say what to do about a PoCL that is installed, yet offers no device."""
    return _explain_cache() or (
        "PoCL is installed, but offers no device: correct or unset POCL_DEVICES, or set "
        "POCL_DEBUG=error to have it say why"
    )


def check_linker(quirks: Quirks, device: cl.Device) -> None:
    """Without ``ld``, PoCL 3 aborts the process at the first launch, and 7.1 skips kernels."""
    if sys.platform == "win32":  # It has no `ld`, and PoCL links in another way there.
        return
    if quirks.needs_linker and device.type & cl.device_type.CPU and not shutil.which("ld"):
        raise UnsupportedConfigError(
            f"PoCL links every kernel with `ld`, which is not on PATH: install {build_tools()}"
        )


def build_tools() -> str:
    """Name what gives this system a linker, and the libraries that PoCL links a kernel with."""
    if sys.platform == "darwin":
        return "Apple's command line tools, with `xcode-select --install`"
    if sys.platform == "win32":
        return "the build tools that your build of PoCL asks for"
    return "binutils and gcc (on Debian and Ubuntu, `apt install gcc libc6-dev binutils`)"


def check_typedefs(quirks: Quirks, kernels: Sequence[KernelInfo]) -> None:
    """Refuse a typedef of an image or a sampler, if the driver would mishandle it."""
    if not quirks.mishandles_opaque_typedefs:
        return
    for kernel in kernels:
        for declared in kernel.declarations:
            if declared.resolved in ("image_t", "sampler_t"):
                raise UnsupportedConfigError(
                    f"this PoCL mishandles a typedef of an image or a sampler: in kernel "
                    f"{kernel.name}, declare `{declared.name}` with its own type"
                )


def wait_until_let_go(queues: Sequence[ClHandle]) -> None:
    """Give PoCL's threads a moment to drop their references, which outlast ``clFinish``.

    The last release is then ours, and the context's reference count is final when it has closed.
    The wait is bounded, because a user's own events may hold a queue for any length of time.
    """
    deadline = time.monotonic() + _LET_GO_SECONDS
    count = cl.command_queue_info.REFERENCE_COUNT
    for queue in queues:
        # The handle has one reference, and the pyopencl object that users were given has another.
        ours = 1 + (queue.exported is not None)
        while time.monotonic() < deadline:
            if query_number("GetCommandQueueInfo", queue.pointer, count) <= ours:
                break
            time.sleep(_LET_GO_PAUSE)


def name_unknown_cpu(device: cl.Device) -> None:
    """Make pip's PoCL 3 work on a CPU that is newer than its compiler, such as AMD's Zen 5.

    LLVM 14 calls such a CPU "generic", and then refuses every build for that name. No option or
    variable overrides the name, so it is replaced where the driver keeps it, by that of an older
    CPU with the same features. Any other build of PoCL, and any CPU that it knows, is left alone.
    """
    if not (
        device.version.endswith("x86_64-unknown-linux-gnu-generic")
        and quirks_of(device).refuses_unknown_cpus
        and str(_WHEEL_LIBRARY.resolve()).encode() in Path("/proc/self/maps").read_bytes()
    ):
        return
    field = device.int_ptr + _CPU_NAME_OFFSET
    if ctypes.c_char_p.from_address(field).value == b"generic":
        features = Path("/proc/cpuinfo").read_text().split()
        # The driver frees the name in the end, so it must come from C's allocator.
        strdup = c_library().strdup
        strdup.restype = ctypes.c_void_p
        name = next(name for feature, name in _CPUS.items() if feature in features)
        ctypes.c_void_p.from_address(field).value = strdup(name)
