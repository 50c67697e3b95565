"""What each platform does differently. No other module asks which vendor it has."""

from __future__ import annotations

from dataclasses import dataclass

import pyopencl

POCL_NAME = "Portable Computing Language"
# This is how the platform version begins in the builds of PoCL that pip installs. The newer one
# has a linker built in, which no query reveals.
_POCL_3_WHEEL = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, "
_POCL_7_WHEEL = "OpenCL 3.0 PoCL 7.2  Linux, Release, RELOC, LLVM 22.1.8, SLEEF, DISTRO, "


@dataclass(frozen=True, slots=True)
class Quirks:
    """The faults and needs of one platform. By default it has none, and promises nothing."""

    crashes_with_two_threads: bool = False
    """The driver crashes if two threads are inside it at once."""
    keeps_queues_after_finish: bool = False
    """The driver's threads hold references to a queue for a moment after ``clFinish`` returns."""
    exit_waits_for_kernels: bool = False
    """The driver's exit handler waits for every kernel, so an endless one hangs the process."""
    hides_sub_buffers: bool = False
    """A buffer's reference count leaves out its sub-buffers, which still use its host memory."""
    needs_kernel_parameter: bool = False
    """The assembler fails on the argument info of a kernel that has no parameters."""
    renames_kernels: bool = False
    """The compiler puts ``_cl_`` before the name of a kernel that is named like a built-in."""
    needs_linker: bool = False
    """The driver links a CPU's kernels with ``ld``, and without it aborts or skips them."""
    needs_cache_folder: bool = False
    """Every build fails, with no reason given, if PoCL's cache folder cannot be written."""
    binaries_compile_every_kernel: bool = False
    """Asking for binaries makes machine code for all kernels, which takes far longer than a build.

    Left alone, the driver does that for each kernel at its first launch.
    """
    allows_program_variables: bool = False
    """A program may have ``__global`` variables, though no option asked for OpenCL C 2.0."""
    mishandles_opaque_typedefs: bool = False
    """The driver crashes on a sampler, and misreads an image, whose type has another name."""
    misreads_single_half_images: bool = False
    """The driver lists the image format with one ``float16`` channel, but reads it wrongly."""
    crashes_on_lone_buffer_images: bool = False
    """A launch crashes if its only memory is one image of a buffer."""
    crashes_on_shaped_sub_buffers: bool = False
    """A copy of a rectangle or of pixels crashes if it is to or from a sub-buffer."""
    refuses_unknown_cpus: bool = False
    """The compiler calls a CPU that is newer than itself "generic", and builds nothing for it."""
    makes_queues_slowly: bool = False
    """Creating a queue takes milliseconds, since it starts a thread or sets up the hardware."""
    printf_blocks: bool = False
    """The launch of a kernel that calls ``printf`` returns only once the kernel has ended."""
    markers_tell_failures: bool = False
    """A command's failure is known to show in every later event of its queue.

    Elsewhere each command needs an event of its own: ROCm, for one, tells nothing else.
    """

    hides_resets: bool = False
    """After a reset of the GPU a command's status stays as it was. Only a wait reports it."""
    copies_host_buffers: bool = False
    """A buffer over host memory may get a copy on the device, which a map writes back over it.

    Pinning by such a buffer would take device memory, and could undo the host's writes.
    """
    misplaces_sub_buffers_for_images: bool = False
    """An image of a sub-buffer shows its parent's start, and a copy from one starts too late."""
    locks_running_events: bool = False
    """Reading a command's status blocks while the driver's thread works on that command."""
    may_count_offsets_in_pixels: bool = False
    """Some versions take the offset of a copy from an image to a buffer as pixels, not bytes."""
    cuts_large_grids: bool = False
    """With no local size, the driver may cut a global size to 32 bits, and report success."""
    wants_whole_rows: bool = False
    """A rectangle is refused unless its buffer is as large as all its rows with their gaps."""


def quirks_of(device: pyopencl.Device) -> Quirks:
    """Return the quirks of the platform that ``device`` belongs to."""
    platform = device.platform
    name = platform.name
    if name == POCL_NAME:
        version = platform.version
        is_version_3 = "PoCL 3." in version
        return Quirks(
            keeps_queues_after_finish=True,
            renames_kernels=True,
            needs_linker=not version.startswith(_POCL_7_WHEEL),
            needs_cache_folder=True,
            binaries_compile_every_kernel=True,
            allows_program_variables=not is_version_3,
            mishandles_opaque_typedefs=not is_version_3,
            misreads_single_half_images=is_version_3,
            crashes_on_lone_buffer_images=is_version_3,
            crashes_on_shaped_sub_buffers=is_version_3,
            refuses_unknown_cpus=version.startswith(_POCL_3_WHEEL),
        )
    if "NVIDIA" in name:
        return Quirks(
            needs_kernel_parameter=True, markers_tell_failures=True, wants_whole_rows=True
        )
    if name == "Oclgrind":
        return Quirks(crashes_with_two_threads=True)
    if "Intel" in name and device.type & pyopencl.device_type.GPU:
        return Quirks(
            makes_queues_slowly=True,
            printf_blocks=True,
            hides_resets=True,
            cuts_large_grids=True,
            copies_host_buffers=True,
        )
    if "Intel" in name:
        return Quirks(exit_waits_for_kernels=True, hides_sub_buffers=True)
    if name == "AMD Accelerated Parallel Processing":
        return Quirks(makes_queues_slowly=True, printf_blocks=True, cuts_large_grids=True)
    if name == "rusticl":
        return Quirks(
            locks_running_events=True,
            makes_queues_slowly=True,
            copies_host_buffers=True,
            misplaces_sub_buffers_for_images=True,
            may_count_offsets_in_pixels=True,
            cuts_large_grids=True,
        )
    # Any other driver gets every precaution that costs only time, or that prevents a wrong result.
    return Quirks(
        makes_queues_slowly=True,
        printf_blocks=True,
        copies_host_buffers=True,
        cuts_large_grids=True,
    )
