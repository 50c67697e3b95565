"""Compiles sources to binaries, and reads the kernels' signatures.

A driver may lock a context for the whole of a build. So each build has a context of its own, and
the user's context only loads the result: the binaries, or where those are dear, the same source
again, which the driver then finds in its own cache.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import re
import struct
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyopencl as cl

from ..._core.errors import BuildError, DeviceError, DeviceLostError, OutOfMemoryError
from ..._core.signature import Declaration, KernelInfo, needs_probe
from .. import cache
from ..definitions import find_structs
from ..protocol import Compiled
from ..source import Source, make_scratch
from ..system import after_fork
from .api import SLOW, call, create, failure, pointers, query, sizes
from .pocl import check_cache, check_linker, check_typedefs, keeps_builds
from .probes import ProbedType, Probes
from .quirks import Quirks, quirks_of

# Every build may include pyopencl's own headers, such as pyopencl-complex.h.
INCLUDE_DIR = Path(cl.__file__).with_name("cl")

_SPACES = {
    getattr(cl.kernel_arg_address_qualifier, space.upper()): space
    for space in ("global", "local", "constant", "private")
}
# Drivers take further build options from these variables, so they are part of the cache's key.
_FLAG_VARIABLES = (
    "AMD_OCL_BUILD_OPTIONS",
    "AMD_OCL_BUILD_OPTIONS_APPEND",
    "OCLGRIND_BUILD_OPTIONS",
    "POCL_EXTRA_BUILD_FLAGS",
)
# pyopencl lacks this name where it was built for OpenCL 1.2, as it is for macOS.
_CL_PROGRAM_BUILD_GLOBAL_VARIABLE_TOTAL_SIZE = 0x1185
_compiling: set[threading.Event] = set()


@atexit.register
def _wait_for_compilers() -> None:
    """Delay the exit, since a compiler that is at work would crash as its library is unloaded."""
    for finished in tuple(_compiling):
        finished.wait()


after_fork(_compiling.clear)


@contextlib.contextmanager
def _compiler_at_work() -> Iterator[contextlib.ExitStack]:
    """Keep the process from exiting until the block has ended, and its stack has been unwound."""
    _compiling.add(finished := threading.Event())
    try:
        with contextlib.ExitStack() as stack:
            yield stack
    finally:
        _compiling.remove(finished)
        finished.set()


def compile_for(devices: Sequence[cl.Device], source: Source) -> Compiled:
    """Return the program for ``devices`` from the cache, or else compile it and store it."""
    quirks = quirks_of(devices[0])
    check_linker(quirks, devices[0])
    # Loading holds the gate, so it may only build a source that the driver's cache will answer for.
    # That cache never does for a source with folders, whose headers could also change meanwhile.
    loads_source = quirks.binaries_compile_every_kernel and keeps_builds() and not source.folders
    identity = [(d.name, d.version, d.driver_version, d.platform.version) for d in devices]
    flags = [os.environ.get(variable) for variable in _FLAG_VARIABLES]
    entry = cache.entry_for(
        source.text, source.headers, source.options, identity, flags, loads_source
    )
    # PoCL's own cache goes by the preprocessed text, so it could give the log of a source that
    # differs only in comments or directives. The typedef makes each source's text unique.
    source = source._replace(text=f"{source.text}typedef int aclasync_{entry.stem};\n")
    if quirks.needs_kernel_parameter:
        source = source.with_filler_parameters()
    if (compiled := cache.load(entry)) is None:
        with _compiler_at_work() as stack:
            compiled = _Scratch(devices, quirks, source, stack, not loads_source).compile()
        if not source.folders:
            cache.store(entry, compiled)
    elif loads_source:
        # The driver's cache may have lost the build, and this is the place to wait for a new one.
        with _compiler_at_work() as stack:
            _Scratch(devices, quirks, source, stack, False).fill_drivers_cache()
    log = source.restore_names(compiled.log)
    may_print = bool(source.folders) or any("printf" in t for t in (source.text, *source.headers))
    kernels = [k._replace(cuts_large_grids=quirks.cuts_large_grids) for k in compiled.kernels]
    return compiled._replace(
        kernels=kernels, log=log, may_print=may_print, source=source if loads_source else None
    )


def _check_for_memory(code: int) -> None:
    """Raise the error of a build that has failed through no fault of its source."""
    error = failure("clBuildProgram", code)
    if isinstance(error, (OutOfMemoryError, DeviceLostError)):
        raise error


def _failed(code: int, log: str) -> str:
    """Intel's GPU driver, for one, has other codes for an undefined function or too much memory."""
    if code == cl.status_code.BUILD_PROGRAM_FAILURE:
        return f"failed:\n{log}"
    return f"failed:\n{log}\n{failure('clBuildProgram', code)}"


def _log_of(program: int, devices: Sequence[cl.Device]) -> str:
    code = cl.program_build_info.LOG
    logs = [_text(query("GetProgramBuildInfo", program, d.int_ptr, code)) for d in devices]
    return "\n".join(dict.fromkeys(logs)).strip()


def _log_if_any(program: int, devices: Sequence[cl.Device]) -> str:
    """A build that failed before it began may have no log to ask for."""
    try:
        return _log_of(program, devices)
    except DeviceError:
        return ""


def _create_from_text(context: int, text: str) -> int:
    string = ctypes.c_char_p(text.encode(errors="replace"))
    return create(SLOW, "CreateProgramWithSource", context, 1, ctypes.byref(string), None)


def _with_argument_info(options: str) -> bytes:
    return f"-cl-kernel-arg-info {options}".strip().encode()


def _text(raw: bytes) -> str:
    return raw.rstrip(b"\0").decode(errors="replace")


def _number(raw: bytes) -> int:
    return int.from_bytes(raw, sys.byteorder)


class _Scratch:
    """One build. ``stack`` releases all that it makes."""

    def __init__(
        self,
        devices: Sequence[cl.Device],
        quirks: Quirks,
        source: Source,
        stack: contextlib.ExitStack,
        wants_binaries: bool,
    ) -> None:
        self._wants_binaries = wants_binaries
        self._quirks = quirks
        self._devices = devices
        self._source = source
        self._stack = stack
        self._ids = pointers([device.int_ptr for device in devices])
        self._text, self._options = source.write_headers(stack.enter_context(make_scratch()))
        self._context = self._create("Context", None, len(devices), self._ids, None, None)

    def _create(self, kind: str, *args: object) -> int:
        return self._own(kind, create(SLOW, f"Create{kind}", *args))

    def _own(self, kind: str, pointer: int) -> int:
        self._stack.callback(SLOW[f"Release{kind}"], pointer)
        return pointer

    def fill_drivers_cache(self) -> None:
        self._build(self._text, self._options)

    def compile(self) -> Compiled:
        program, log = self._build(self._text, self._options)
        symbols = ""
        if self._has_kernels(program):
            symbols = _text(query("GetProgramInfo", program, cl.program_info.KERNEL_NAMES))
        has_variables = self._source.allows_variables or self._has_variables(program)
        kernels = [self._inspect(program, symbol) for symbol in symbols.split(";") if symbol]
        names = {d.type_name for kernel in kernels for d in kernel.declarations if not d.resolved}
        types = dict(self._resolve(sorted(filter(needs_probe, names))))
        for index, kernel in enumerate(kernels):
            resolved = [
                d._replace(**types[d.type_name]._asdict()) if d.type_name in types else d
                for d in kernel.declarations
            ]
            kernels[index] = kernel._replace(declarations=resolved)
        check_typedefs(self._quirks, kernels)
        binaries = self._binaries(program) if self._wants_binaries else []
        return Compiled(kernels, binaries, log, self._source.options, has_variables)

    def _has_kernels(self, program: int) -> bool:
        """Whether the program has any kernel, which must be known before their names are asked for.

        NVIDIA crashes if it is asked for the names of no kernels. Intel gives an error for a count
        of none.
        """
        try:
            return _number(query("GetProgramInfo", program, cl.program_info.NUM_KERNELS)) > 0
        except DeviceError as error:
            if error.code != cl.status_code.INVALID_PROGRAM_EXECUTABLE:
                raise
            return False

    def _has_variables(self, program: int) -> bool:
        """Whether the program has ``__global`` variables that its options give no sign of."""
        code = _CL_PROGRAM_BUILD_GLOBAL_VARIABLE_TOTAL_SIZE
        return self._quirks.allows_program_variables and any(
            _number(query("GetProgramBuildInfo", program, d.int_ptr, code)) for d in self._devices
        )

    def _build(self, text: str, options: str) -> tuple[int, str]:
        program = self._own("Program", _create_from_text(self._context, text))
        code = SLOW["BuildProgram"](program, 0, None, _with_argument_info(options), None, None)
        _check_for_memory(code)
        log = (_log_if_any if code else _log_of)(program, self._devices)
        if code:
            check_cache(self._quirks)
            log = self._source.restore_names(log)
            given = f" with the options {self._source.options}" if self._source.options else ""
            raise BuildError(
                f"the build for {self._devices[0].name}{given} {_failed(code, log)}", log
            )
        return program, log

    def _inspect(self, program: int, symbol: str) -> KernelInfo:
        try:
            kernel = self._create("Kernel", program, symbol.encode())
        except DeviceError as error:
            if error.code != cl.status_code.INVALID_KERNEL_NAME:
                raise
            raise BuildError(f"kernel {symbol} calls a function that is not defined") from None

        def per_device(name: str) -> list[bytes]:
            code = getattr(cl.kernel_work_group_info, name)
            return [query("GetKernelWorkGroupInfo", kernel, d.int_ptr, code) for d in self._devices]

        # A symbol that the source itself spells out was not renamed, even if it has the prefix.
        is_renamed = self._quirks.renames_kernels and symbol not in self._text
        return KernelInfo(
            symbol.removeprefix("_cl_") if is_renamed else symbol,
            symbol,
            self._declarations(kernel),
            struct.unpack("3N", per_device("COMPILE_WORK_GROUP_SIZE")[0]),
            list(map(_number, per_device("WORK_GROUP_SIZE"))),
            list(map(_number, per_device("LOCAL_MEM_SIZE"))),
            max(map(_number, per_device("PRIVATE_MEM_SIZE"))),
            list(map(_number, per_device("PREFERRED_WORK_GROUP_SIZE_MULTIPLE"))),
        )

    def _declarations(self, kernel: int) -> list[Declaration]:
        declarations = []
        for index in range(_number(query("GetKernelInfo", kernel, cl.kernel_info.NUM_ARGS))):
            name, type_name, space, access, qualifiers = (
                query("GetKernelArgInfo", kernel, index, getattr(cl.kernel_arg_info, what))
                for what in (
                    "NAME",
                    "TYPE_NAME",
                    "ADDRESS_QUALIFIER",
                    "ACCESS_QUALIFIER",
                    "TYPE_QUALIFIER",
                )
            )
            declared = Declaration(
                _text(name).removeprefix("_cl_"),
                _text(type_name).removesuffix("*").strip(),
                _SPACES[_number(space)],
                _SPACES[_number(space)] == "constant"
                or bool(_number(qualifiers) & cl.kernel_arg_type_qualifier.CONST),
            )
            # Only an image has an access qualifier, so this also finds one behind a typedef.
            if _number(access) != cl.kernel_arg_access_qualifier.NONE:
                declared = declared._replace(
                    read_only=_number(access) == cl.kernel_arg_access_qualifier.READ_ONLY,
                    resolved="image_t" if needs_probe(declared.type_name) else None,
                )
            declarations.append(declared)
        return declarations

    def _resolve(self, names: Sequence[str]) -> Iterator[tuple[str, ProbedType]]:
        """Have the compiler tell what each of these types is."""
        if not names:
            return
        definitions = find_structs([self._source.text, *self._source.headers], names)
        try:
            yield from self._ask(Probes(self._source, names, definitions))
        except BuildError:
            # A type with no size, such as an incomplete struct, fails the whole build. Asking about
            # each half in turn finds the answers for the other types.
            if len(names) > 1:
                yield from self._resolve(names[::2])
                yield from self._resolve(names[1::2])
            elif definitions:  # A macro may have made something else look like a member.
                with contextlib.suppress(BuildError):
                    yield from self._ask(Probes(self._source, names, ()))

    def _ask(self, probes: Probes) -> Iterator[tuple[str, ProbedType]]:
        scratch = self._stack.enter_context(make_scratch())
        program, _ = self._build(*probes.source.write_headers(scratch))
        lengths = []
        for symbol in probes.kernels:
            kernel = self._create("Kernel", program, symbol.encode())
            reported = query("GetKernelArgInfo", kernel, 0, cl.kernel_arg_info.TYPE_NAME)
            match = re.search(rb"\[(\d+)\]", reported)
            lengths.append(int(match[1]) if match else 0)
        return probes.read(lengths)

    def _binaries(self, program: int) -> list[bytes]:
        raw = query("GetProgramInfo", program, cl.program_info.BINARY_SIZES)
        buffers = [ctypes.create_string_buffer(n) for (n,) in struct.iter_unpack("N", raw)]
        places = pointers([ctypes.addressof(buffer) for buffer in buffers])
        code = cl.program_info.BINARIES
        call(SLOW, "GetProgramInfo", program, code, ctypes.sizeof(places), places, None)
        return [buffer.raw for buffer in buffers]


def load_program(context: int, devices: Sequence[cl.Device], compiled: Compiled) -> int:
    """Return a built program in the user's ``context``."""
    try:
        if compiled.source is None:
            program = _create_from_binaries(context, devices, compiled.binaries)
            return _build_or_release(program, devices, compiled.options.encode())
        with _compiler_at_work() as stack:
            text, options = compiled.source.write_headers(stack.enter_context(make_scratch()))
            # The options are part of the key in the driver's cache, so they must be the same again.
            return _build_or_release(
                _create_from_text(context, text), devices, _with_argument_info(options)
            )
    except (BuildError, DeviceError):
        check_cache(quirks_of(devices[0]))
        raise


def _create_from_binaries(
    context: int, devices: Sequence[cl.Device], binaries: Sequence[bytes]
) -> int:
    return create(
        SLOW,
        "CreateProgramWithBinary",
        context,
        len(devices),
        pointers([device.int_ptr for device in devices]),
        sizes([len(binary) for binary in binaries]),
        (ctypes.c_char_p * len(binaries))(*binaries),
        None,
    )


def _build_or_release(program: int, devices: Sequence[cl.Device], options: bytes) -> int:
    try:
        if code := SLOW["BuildProgram"](program, 0, None, options, None, None):
            _check_for_memory(code)
            log = _log_if_any(program, devices)
            raise BuildError(f"loading the build for {devices[0].name} {_failed(code, log)}", log)
    except BaseException:
        SLOW["ReleaseProgram"](program)
        raise
    return program
