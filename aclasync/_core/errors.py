"""The exceptions. Their statuses have the values of Arm Compute Library's ``AclStatus``."""

from __future__ import annotations

import enum

import trio


class Status(enum.IntEnum):
    """The kind of an `AclError`, numbered as in Arm Compute Library."""

    SUCCESS = 0
    RUNTIME_ERROR = 1
    OUT_OF_MEMORY = 2
    UNIMPLEMENTED = 3
    UNSUPPORTED_TARGET = 4
    INVALID_TARGET = 5
    INVALID_ARGUMENT = 6
    UNSUPPORTED_CONFIG = 7
    INVALID_OBJECT_STATE = 8


class AclError(Exception):
    """The base of every error that aclasync raises."""

    status: Status = Status.RUNTIME_ERROR


class InvalidArgumentError(AclError, ValueError, TypeError):
    """An argument has the wrong kind or value, or belongs to another context."""

    status = Status.INVALID_ARGUMENT


class InvalidTargetError(AclError, RuntimeError):
    """The call needs OpenCL, and the context has `Target.CPU`."""

    status = Status.INVALID_TARGET


class UnsupportedTargetError(AclError, RuntimeError, ValueError):
    """The target is unknown, or this machine has no working device for it."""

    status = Status.UNSUPPORTED_TARGET


class UnsupportedConfigError(AclError, RuntimeError, ValueError):
    """The request makes sense, but this device or context cannot meet it."""

    status = Status.UNSUPPORTED_CONFIG


class InvalidObjectStateError(AclError, RuntimeError):
    """The object is closed, has no memory or invalid contents, or the wait could never end."""

    status = Status.INVALID_OBJECT_STATE


class ClosedError(InvalidObjectStateError, trio.ClosedResourceError):
    """The object was used after it began to close."""


class NoSuchKernelError(InvalidArgumentError, AttributeError, LookupError):
    """The program has no kernel of that name."""


# MemoryError comes first, because Dask cannot unpickle the error with its bases the other way.
class OutOfMemoryError(MemoryError, AclError):
    """The memory limit, the device or the host has no room."""

    status = Status.OUT_OF_MEMORY


class DeviceError(AclError, RuntimeError):
    """The driver reported a failure. ``code`` is the OpenCL error code."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class DeviceLostError(DeviceError):
    """A failure after which the context can do no more work."""


class BuildError(AclError, RuntimeError):
    """The source did not compile. ``log`` is the compiler's output."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class KernelFaultError(AclError, RuntimeError):
    """With ``check=True``, a kernel has gone beyond an argument, or left data without a meaning.

    ``kernel`` and ``argument`` are names, and ``element`` is the index of the first bad one. Those
    that do not apply are ``None``.
    """

    def __init__(
        self,
        message: str,
        kernel: str | None = None,
        argument: str | None = None,
        element: int | None = None,
    ) -> None:
        super().__init__(message)
        self.kernel = kernel
        self.argument = argument
        self.element = element


class LeakError(AclError, RuntimeError):
    """A resource was still retained, mapped or borrowed when it had to close."""

    status = Status.INVALID_OBJECT_STATE
