"""Finding and choosing devices, and reading their limits."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import pyopencl as cl

from ..._core.choice import matching
from ..._core.errors import InvalidArgumentError, UnsupportedConfigError, UnsupportedTargetError
from ..._core.types import Shape
from ..host import physical_memory
from ..protocol import DeviceInfo
from . import advice, pocl
from .api import load_drivers, query_number

T = TypeVar("T")

_CL_CONTEXT_INTEROP_USER_SYNC = 0x1085  # pyopencl has no name for it.
# It lacks these two where it was built for OpenCL 1.2, as it is for macOS.
_CL_DEVICE_IMAGE_PITCH_ALIGNMENT = 0x104A
_CL_DEVICE_IMAGE_BASE_ADDRESS_ALIGNMENT = 0x104B
_BITS_PER_BYTE = 8

# pyopencl's device types are plain integers. DEFAULT is left out, since it is 1, which nearly
# always means the second device.
_TYPES = {
    getattr(cl.device_type, name): name for name in ("CPU", "GPU", "ACCELERATOR", "CUSTOM", "ALL")
}
_PROPERTIES = {
    "platform": cl.context_properties.PLATFORM,
    "interop_user_sync": _CL_CONTEXT_INTEROP_USER_SYNC,
}


def devices() -> list[cl.Device]:
    """Return this machine's ``pyopencl.Device`` objects, each once, the default choice first.

    Devices that are too old to be used come last. The list is empty where there is no driver. The
    first call loads the drivers, and so blocks.
    """
    load_drivers()
    found: dict[tuple[str, ...], list[cl.Device]] = {}
    for platform in _or_nothing(cl.get_platforms):
        members = [device for device in _or_nothing(platform.get_devices) if device.available]
        for device in members:
            pocl.name_unknown_cpu(device)
        found.setdefault((platform.name, platform.version, *[d.name for d in members]), members)
    return sorted((device for members in found.values() for device in members), key=_rank)


def _or_nothing(getter: Callable[[], Sequence[T]]) -> list[T]:
    try:
        return list(getter())
    except cl.Error:  # OpenCL reports an empty list as an error.
        return []


def refusal(device: cl.Device) -> advice.Finding | None:
    """Say why no context can be opened on ``device``, if that is so."""
    return advice.explain_old(device.name, device.version, device.platform.name)


def idle_drivers() -> dict[str, advice.Finding]:
    """Explain each platform that offers no device, by its name."""
    platforms = _or_nothing(cl.get_platforms)
    busy = {p.name for p in platforms if any(d.available for d in _or_nothing(p.get_devices))}
    return {p.name: advice.explain_idle(p.name) for p in platforms if p.name not in busy}


def _rank(device: cl.Device) -> tuple[int, ...]:
    """Sort separate GPUs first, then integrated GPUs, CPUs, simulators, others and the refused."""
    if refusal(device):
        return (4,)
    kinds = cl.device_type
    if device.type & kinds.CPU:
        return (2, bool(device.type & kinds.GPU))  # A simulator claims to be of every type.
    if not device.type & kinds.GPU:
        return (3,)
    power = device.max_compute_units * device.max_clock_frequency
    return (bool(device.host_unified_memory), -power)


def choose(choice: object) -> list[cl.Device]:
    """Return the devices for `Context`'s ``device``."""
    available = devices()
    if not available:
        raise _nothing_usable("no OpenCL device was found")
    if isinstance(choice, (list, tuple)):
        chosen = list(dict.fromkeys(d for item in choice for d in _match(item, available)))
        if len({device.platform for device in chosen}) != 1:
            raise InvalidArgumentError(
                f"a context takes one or more devices of one platform, not {list(choice)}"
            )
        return chosen
    if choice is not None:
        return _match(choice, available)
    if not (wish := os.environ.get("PYOPENCL_CTX")):
        if refused := refusal(available[0]):
            raise _nothing_usable(f"no usable OpenCL device was found. {': '.join(refused)}")
        return available[:1]
    try:
        return list(cl.choose_devices(interactive=False, answers=wish.split(":")))
    except (cl.Error, RuntimeError) as error:
        raise _no_match(f"PYOPENCL_CTX={wish!r} ({error})", available) from None


def _match(choice: object, available: list[cl.Device]) -> list[cl.Device]:
    if isinstance(choice, cl.Device):
        return [choice]
    if isinstance(choice, str) and not re.fullmatch("[0-9]", choice):
        positions = matching(choice, [(d.name, d.platform.name) for d in available])
        usable = [d for d in available if not refusal(d)]
        found = [usable[n] for n in matching(choice, [(d.name, d.platform.name) for d in usable])]
        found = (found or [available[position] for position in positions])[:1]
    elif isinstance(choice, int) and choice in _TYPES:
        found = [d for d in available if d.type & choice]
        # A refused device is kept only if it is the sole kind of match, for its error says why.
        found = [d for d in found if not refusal(d)] or found
        found = [d for d in found if d.platform == found[0].platform]
        if choice < len(available) and found != [available[choice]]:
            raise _ambiguous(choice, available[choice])
        if not found:
            meaning = f"pyopencl.device_type.{_TYPES[choice]}, not aclasync.devices()[{choice}]"
            raise _no_match(f"device={choice}, which means {meaning}", available)
    elif isinstance(choice, (str, numbers.Integral)) and not isinstance(choice, bool):
        raise InvalidArgumentError(
            f"device={choice!r} is not taken as a position: pass aclasync.devices()[{choice}]. An "
            f"integer must be one pyopencl.device_type out of {', '.join(_TYPES.values())}"
        )
    else:
        raise InvalidArgumentError(
            "device must be part of a name, a pyopencl.device_type, a pyopencl.Device or a list "
            f"of those, such as aclasync.devices()[0]; not {choice!r}"
        )
    if not found:
        raise _no_match(f"device={choice!r}", available)
    return found


def _ambiguous(choice: int, at_position: cl.Device) -> InvalidArgumentError:
    kind = f"pyopencl.device_type.{_TYPES[choice]}"
    return InvalidArgumentError(
        f"device={choice} is ambiguous on this machine: it is {kind}, and also the position of "
        f"{at_position.name.strip()!r}. For the position, pass aclasync.devices()[{choice}]; for "
        f"the type, a list such as [d for d in aclasync.devices() if d.type & {kind}]"
    )


def _no_match(what: str, available: list[cl.Device]) -> UnsupportedTargetError:
    names = ", ".join(repr(device.name) for device in available)
    message = f"no device matches {what}; this machine has {names}"
    return UnsupportedTargetError(". ".join([message, *map(": ".join, idle_drivers().values())]))


def _nothing_usable(message: str) -> UnsupportedTargetError:
    idle = idle_drivers()
    parts = [message, *map(": ".join, idle.values())]
    if pocl.PLATFORM not in idle:
        parts.append(f"{advice.install_driver()}; `aclasync doctor` checks the result")
    return UnsupportedTargetError(". ".join(parts))


def narrow(device: cl.Device, units: int) -> cl.Device:
    """Return a part of ``device`` with ``units`` compute units, or itself if it has no more."""
    if units >= device.max_compute_units:
        return device
    # pyopencl's stubs allow only the properties' names in this list, and not their values.
    partition: list[Any] = [cl.device_partition_property.EQUALLY, units]
    try:
        return device.create_sub_devices(partition)[0]
    except cl.Error:
        raise UnsupportedConfigError(
            f"{device.name} cannot be divided, so max_compute_units must be at least its "
            f"{device.max_compute_units}, not {units}"
        ) from None


def read_properties(properties: object) -> dict[int, int | cl.Platform]:
    """Check `Context`'s ``properties``, and return them by their number."""
    try:
        pairs = _as_dict(properties or ())
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"properties must be a mapping or a list of pairs, not {properties!r}"
        ) from None
    result: dict[int, int | cl.Platform] = {}
    for key, value in pairs.items():
        number = _PROPERTIES.get(key.lower()) if isinstance(key, str) else key
        if not isinstance(number, int) or number <= 0:
            raise InvalidArgumentError(
                f"{key!r} is neither a property's number nor one of {list(_PROPERTIES)}"
            )
        is_platform = number == cl.context_properties.PLATFORM
        if not isinstance(value, (cl.Platform, int)) or isinstance(value, int) == is_platform:
            kind = "a pyopencl.Platform" if is_platform else "an integer or a bool"
            raise InvalidArgumentError(f"the property {key!r} takes {kind}, not {value!r}")
        result[number] = value
    return result


def _as_dict(pairs: object) -> dict[object, object]:
    if not isinstance(pairs, Iterable):
        raise TypeError
    return dict(pairs.items() if isinstance(pairs, Mapping) else pairs)


def describe(device: cl.Device) -> DeviceInfo:
    if refused := refusal(device):
        raise UnsupportedTargetError(": ".join(refused))
    memory = device.global_mem_size
    is_on_host = device.type & cl.device_type.CPU or device.host_unified_memory
    image_limits: dict[str, Shape] = {}
    image_alignment = None
    if device.image_support:
        height, width = device.image2d_max_height, device.image2d_max_width
        layers = device.image_max_array_size
        image_limits = {
            "image1d_t": (width,),
            "image1d_buffer_t": (device.image_max_buffer_size,),
            "image1d_array_t": (layers, width),
            "image2d_t": (height, width),
            "image2d_array_t": (layers, height, width),
            "image3d_t": tuple(
                getattr(device, f"image3d_max_{axis}") for axis in ("depth", "height", "width")
            ),
        }
        if "cl_khr_image2d_from_buffer" in device.extensions.split():
            image_alignment = _image_alignment(device)
    return DeviceInfo(
        name=device.name.strip(),
        memory=min(memory, physical_memory()) if is_on_host else memory,
        max_allocation=device.max_mem_alloc_size,
        handle=device,
        alignment=device.mem_base_addr_align // _BITS_PER_BYTE,
        is_gpu=bool(device.type & cl.device_type.GPU),
        doubles=bool(device.double_fp_config),
        out_of_order=bool(
            device.queue_properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        ),
        max_items=tuple(device.max_work_item_sizes),
        local_memory=device.local_mem_size,
        constant_memory=device.max_constant_buffer_size,
        image_limits=image_limits,
        image_alignment=image_alignment,
    )


def _image_alignment(device: cl.Device) -> tuple[int, int]:
    names = _CL_DEVICE_IMAGE_PITCH_ALIGNMENT, _CL_DEVICE_IMAGE_BASE_ADDRESS_ALIGNMENT
    pitch, start = [query_number("GetDeviceInfo", device.int_ptr, name) or 1 for name in names]
    return pitch, start
