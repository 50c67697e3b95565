"""Facts about the device under test. Importing this module needs an OpenCL driver."""

import numpy as np
import pyopencl as cl
import pytest

from aclasync._backend.opencl.discovery import choose

DEVICE = choose(None)[0]
IS_OCLGRIND = "Oclgrind" in DEVICE.platform.name
IS_POCL = DEVICE.platform.name == "Portable Computing Language"
# Of the builds of PoCL that the tests run on, only pip's 7.2 has a linker of its own.
HAS_OWN_LINKER = IS_POCL and DEVICE.driver_version == "7.2"
IS_RUSTICL = DEVICE.platform.name == "rusticl"
IS_CPU_DEVICE = bool(DEVICE.type & cl.device_type.CPU) and not IS_OCLGRIND

# "staged" makes a CPU device move data as a GPU does, through staging blocks and driver calls.
DEVICE_FLAVOURS = ["device", "staged"] if IS_CPU_DEVICE else ["device"]
TARGETS = [*DEVICE_FLAVOURS, "cpu"]

# rusticl 25 has an empty log after every build that succeeds.
KEEPS_WARNINGS = not IS_RUSTICL

needs_float64 = pytest.mark.skipif(not DEVICE.double_fp_config, reason="the device has no float64")
needs_linker = pytest.mark.skipif(not IS_POCL or HAS_OWN_LINKER, reason="the driver needs no ld")
needs_images = pytest.mark.skipif(not DEVICE.image_support, reason="the device has no images")


def skip_unless_supported(dtype):
    if np.dtype(dtype) in (np.float64, np.complex128) and not DEVICE.double_fp_config:
        pytest.skip("the device has no float64")
