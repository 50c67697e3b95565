"""The ``aclasync`` command: list the devices, and find out why one does not work.

A broken driver aborts or hangs its process, even while it is only being loaded. So ``doctor``
never touches one itself: child processes do, and note each step in a file before they take it.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
import pyopencl
import trio

from . import AclError, Context, __version__, devices
from ._backend.opencl import advice, discovery, pocl
from ._backend.opencl.advice import Finding

# A simulator sets every bit of the device type, and is listed as a CPU since that comes first.
_TYPES = {
    pyopencl.device_type.CPU: "CPU",
    pyopencl.device_type.GPU: "GPU",
    pyopencl.device_type.ACCELERATOR: "accelerator",
}
_MIB = 1 << 20
_OUTPUT_LINES = 10  # A failure shows this much of the end of the child's output.
_FIRST_STEP = "starting Python"

_SOURCE = """
__kernel void check(__global const uint *x, __global uint *y)
{ size_t i = get_global_id(0); y[i] = 3 * x[i] + SALT; }
"""

_CHANGE_DRIVER = "Update or reinstall this driver, or choose another with Context(device=...)."
_CHECK_PYTHON = (
    "The driver has reported no error: this comes from Python, the system or aclasync. Unless the "
    "output shows what to correct, try the newest release of this Python, and report the fault."
)
# An error about PoCL's settings states the problem, and after a colon the variable to set.
_POCL_ADVICE = re.compile(r"(PoCL (?:cannot|is installed).*): ([\w ]+ POCL_.*)")
_LINKER_MISSES = re.compile(r"(?:cannot find|unable to find library) (-l[\w+]+|\S*crt\w+\.o)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with ``argv``, by default the process's, and return its exit status."""
    parser = argparse.ArgumentParser(prog="aclasync", description="Inspect the OpenCL devices.")
    parser.add_argument("--version", action="version", version=f"aclasync {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    listing = commands.add_parser("devices", help="list the devices, the best first")
    listing.add_argument("--json", action="store_true", help="print JSON rather than a table")
    doctor = commands.add_parser("doctor", help="run a kernel on each device, and explain failures")
    doctor.add_argument(
        "--timeout",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="how long each check may take (default: %(default)g)",
    )
    args = parser.parse_args(argv)
    if args.command == "doctor":
        return _doctor(args.timeout)
    rows = _describe_devices()
    if args.json:
        print(json.dumps(rows, indent=2))
    elif rows:
        print(_table(rows))
    else:
        print("No OpenCL device was found. `aclasync doctor` says what to do.", file=sys.stderr)
    return 0


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"needs a positive number of seconds, not {text!r}")


class _DeviceRow(TypedDict):
    """One device, as ``aclasync devices --json`` prints it."""

    index: int
    name: str
    type: str
    platform: str
    version: str
    driver_version: str
    compute_units: int
    memory: int
    max_allocation: int
    local_memory: int
    float64: bool
    images: bool
    extensions: list[str]


def _describe_devices() -> list[_DeviceRow]:
    return [
        {
            "index": index,
            "name": device.name.strip(),
            "type": next((name for bit, name in _TYPES.items() if device.type & bit), "other"),
            "platform": device.platform.name.strip(),
            "version": device.version.strip(),
            "driver_version": device.driver_version.strip(),
            "compute_units": device.max_compute_units,
            "memory": device.global_mem_size,
            "max_allocation": device.max_mem_alloc_size,
            "local_memory": device.local_mem_size,
            "float64": bool(device.double_fp_config),
            "images": bool(device.image_support),
            "extensions": device.extensions.split(),
        }
        for index, device in enumerate(devices())
    ]


def _table(rows: list[_DeviceRow]) -> str:
    lines = [["#", "name", "type", "units", "memory", "platform", "driver"]]
    for row in rows:
        cells = [row["index"], row["name"], row["type"], row["compute_units"]]
        cells += [f"{row['memory'] // _MIB} MiB", row["platform"], row["driver_version"]]
        lines.append([str(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


# The doctor's own process


class _Notes(TypedDict, total=False):
    """What a child process had noted by the time that it ended."""

    step: str
    devices: list[_DeviceRow]
    idle: dict[str, list[str]]  # Each is a `Finding`, by the name of a platform with no device.
    refusals: list[list[str] | None]  # Each device has a `Finding` here if it cannot be used.
    error: str
    blames_driver: bool
    wrong: str | None


class _Run(NamedTuple):
    """How a child process ended."""

    status: int | None  # It is None if the process ran out of time.
    notes: _Notes
    output: str


def _doctor(timeout: float) -> int:
    print(f"aclasync {__version__}, Python {sys.version.split()[0]}", flush=True)
    run = _run_child("list", timeout)
    if problem := _judge_ending(run, timeout, advice.find_faulty_driver()):
        _report("drivers", problem, run.output)
        return 1
    # What cannot be used is only a failure where nothing else can be.
    verdict = "FAILED" if all(run.notes["refusals"]) else "unused"
    for name, finding in run.notes["idle"].items():
        _report(name, Finding(*finding), verdict=verdict)
    checks = {}
    for row, refusal in zip(run.notes["devices"], run.notes["refusals"], strict=True):
        title = f"{row['index']}: {row['name']}"
        if refusal:
            _report(title, Finding(*refusal), verdict=verdict)
        else:
            checks[str(row["index"])] = title
    if not checks:
        if pocl.PLATFORM not in run.notes["idle"]:
            _report("drivers", _lack_of_drivers(), run.output)
        return 1
    success = "Every usable device works." if any(run.notes["refusals"]) else "Every device works."
    if choice := os.environ.get("PYOPENCL_CTX"):
        checks["default"] = f"PYOPENCL_CTX={choice}"
    failures = 0
    for job, title in checks.items():
        run = _run_child(job, timeout)
        problem = _judge_device(run, timeout)
        _report(title, problem, run.output)
        failures += problem is not None
    print(f"{failures} of {len(checks)} checks failed." if failures else success)
    return int(failures > 0)


def _run_child(job: str, timeout: float) -> _Run:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        notes, log = Path(folder, "notes"), Path(folder, "log")
        notes.touch()
        code = "import sys, aclasync.cli; aclasync.cli._child(*sys.argv[1:])"
        # The output goes to a file, since a linker that the child started would keep a pipe open.
        with log.open("wb") as output:
            try:
                status = subprocess.run(
                    [sys.executable, "-P", "-c", code, job, notes],
                    env=os.environ
                    | {"ACLASYNC_CACHE_DIR": folder, "PYTHONPATH": os.pathsep.join(sys.path)},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    timeout=timeout,
                ).returncode
            except subprocess.TimeoutExpired:
                status = None
        noted: _Notes = {"step": _FIRST_STEP}
        for line in notes.read_text().splitlines():
            noted.update(json.loads(line))
        return _Run(status, noted, log.read_text(errors="backslashreplace"))


def _judge_ending(run: _Run, timeout: float, fix: str) -> Finding | None:
    """``fix`` is the advice for a fault of the driver's."""
    step = run.notes["step"]
    if step == _FIRST_STEP or not run.notes.get("blames_driver", True):
        fix = _CHECK_PYTHON
    if run.status is None:
        return Finding(
            f"it hung while {step}: no answer in {timeout:g} s",
            f"If the machine or the device is only busy, try a longer --timeout. {fix}",
        )
    if "error" in run.notes:
        return Finding(f"it failed while {step}: {run.notes['error']}", fix)
    if run.status < 0:
        return Finding(f"it crashed while {step}: {signal.strsignal(-run.status)}", fix)
    if run.status or step != "exiting":
        # Windows reports a crash as a large status, which is documented in hexadecimal.
        status = f"0x{run.status:X}" if run.status > 255 else run.status
        return Finding(f"it crashed while {step}: exit status {status}", fix)
    return None


def _lack_of_drivers() -> Finding:
    fix = advice.install_driver()
    if sys.platform != "win32" and (vendors := os.environ.get("OCL_ICD_VENDORS")):
        fix = f"OCL_ICD_VENDORS={vendors} hides every other driver: correct or unset it. {fix}"
    return Finding("no OpenCL driver offers a usable device", fix)


def _judge_device(run: _Run, timeout: float) -> Finding | None:
    problem = _judge_ending(run, timeout, _CHANGE_DRIVER)
    if problem is None and (wrong := run.notes["wrong"]):
        problem = Finding(f"it returned wrong data, and no error: {wrong}", _CHANGE_DRIVER)
    if problem is None:
        return None
    # A linker that is missing or fails shows as any of the above, depending on the driver.
    error = run.notes.get("error", "")
    if "`ld`" in error and not shutil.which("ld"):
        fix = f"Install {pocl.build_tools()}, and put ld on PATH."
        return Finding("this driver links each kernel with ld, which is missing", fix)
    if missing := dict.fromkeys(_LINKER_MISSES.findall(run.output + error)):
        what = f"the linker cannot find libgcc or the C library ({', '.join(missing)})"
        return Finding(what, f"Install {pocl.build_tools()}.")
    if match := _POCL_ADVICE.search(error):
        return Finding(*match.groups())
    if "PYOPENCL_CTX" in error:
        return problem._replace(fix="Correct or unset PYOPENCL_CTX.")
    return problem


def _report(title: str, problem: Finding | None, output: str = "", verdict: str = "FAILED") -> None:
    lines = [f"{'ok' if problem is None else verdict:8}{title}"]
    if problem is not None:
        lines += [*f"problem: {problem.problem}".splitlines(), f"fix: {problem.fix}"]
        lines += [f"| {line}" for line in output.strip().splitlines()[-_OUTPUT_LINES:]]
    print(*lines, sep="\n" + " " * 8, flush=True)


# The child processes


def _child(job: str, path: str) -> None:
    """Do ``job``: ``list``, or a check of the ``default`` device or of the one at an index."""

    def note(key: str, value: object) -> None:
        with open(path, "a") as file:
            print(json.dumps({key: value}), file=file)

    try:
        note("step", "loading the drivers")
        if job == "list":
            note("devices", _describe_devices())
            note("refusals", [discovery.refusal(device) for device in devices()])
            note("idle", discovery.idle_drivers())
        else:
            trio.run(_check, None if job == "default" else devices()[int(job)], note)
    except Exception as error:
        cause = _first_cause(error)
        note("error", f"{type(cause).__name__}: {cause}")
        note("blames_driver", blames_driver := isinstance(cause, (AclError, pyopencl.Error)))
        if not blames_driver:
            traceback.print_exception(cause)
    else:
        note("step", "exiting")


def _first_cause(error: BaseException) -> BaseException:
    """Look behind groups, and behind the errors that only report an earlier one."""
    if isinstance(error, BaseExceptionGroup):
        return _first_cause(error.exceptions[0])
    if isinstance(error, AclError) and error.__cause__ is not None:
        return _first_cause(error.__cause__)
    return error


async def _check(device: pyopencl.Device | None, note: Callable[[str, object], None]) -> None:
    # The source differs each time, so that no cache can stand in for the compiler and the linker.
    salt = secrets.randbits(31)
    values = np.arange(256, dtype=np.uint32)
    note("step", "opening a context")
    async with Context(device=device) as ctx:
        note("step", "building a kernel")
        program = await ctx.build(_SOURCE, defines={"SALT": salt})
        note("step", "running a kernel")
        x = await ctx.upload(values)
        y = await ctx.zeros(x.shape, x.dtype)
        ctx.launch(program.check, x, y, global_size=x.size)
        wrong = np.count_nonzero(await y.read() != 3 * values + salt)
        note("wrong", f"{wrong} of {values.size} values" if wrong else None)
        note("step", "closing the context")
