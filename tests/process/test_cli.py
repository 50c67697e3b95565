"""The command line. The doctor's faults are planted in the child processes that it starts."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap

import pytest

import aclasync
from aclasync.cli import main

from ..helpers.device import HAS_OWN_LINKER, needs_linker
from ..helpers.paths import ROOT
from ..helpers.processes import run_python

only_pocl = pytest.mark.skipif(
    {device.platform.name for device in aclasync.devices()} != {"Portable Computing Language"},
    reason="PoCL is not the only driver",
)
NO_DRIVER = {"OCL_ICD_VENDORS": "/nonexistent", "OCL_ICD_FILENAMES": None}


def command(*args, env=None):
    return subprocess.run(
        [sys.executable, "-W", "error", "-m", "aclasync", *args],
        env={k: v for k, v in (os.environ | (env or {})).items() if v is not None},
        cwd=ROOT,
        timeout=150,
        capture_output=True,
        text=True,
    )


@pytest.fixture
def doctor(monkeypatch, tmp_path, capsys):
    """Run the doctor, with ``fault`` run first in each child. Returns its status and report."""
    monkeypatch.setenv("POCL_DEVICES", "pthread")
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)

    def run(*args, fault=None, **env):
        if fault is not None:
            prelude = "import os, signal, sys, aclasync\n"
            (tmp_path / "sitecustomize.py").write_text(prelude + textwrap.dedent(fault))
            monkeypatch.syspath_prepend(tmp_path)
        for name, value in env.items():
            monkeypatch.setenv(name, str(value))
        return main(["doctor", *args]), capsys.readouterr().out

    return run


def test_devices_prints_a_table(capsys):
    assert main(["devices"]) == 0
    header, *rows = capsys.readouterr().out.splitlines()
    for index, (row, device) in enumerate(zip(rows, aclasync.devices(), strict=True)):
        assert row.startswith(f"{index} ")
        assert row[header.index("name") :].startswith(device.name.strip())
        assert row[header.index("platform") :].startswith(device.platform.name)


def test_devices_prints_json(capsys):
    assert main(["devices", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [(r["index"], r["name"], r["memory"], r["float64"]) for r in rows] == [
        (index, d.name.strip(), d.global_mem_size, "cl_khr_fp64" in d.extensions)
        for index, d in enumerate(aclasync.devices())
    ]
    assert rows[0]["type"] == ("CPU" if aclasync.devices()[0].type & 2 else "GPU")


@pytest.mark.parametrize(("args", "out", "err"), [([], "", "doctor"), (["--json"], "[]\n", "")])
def test_devices_with_no_driver(args, out, err):
    result = command("devices", *args, env=NO_DRIVER)
    assert (result.returncode, result.stdout) == (0, out)
    assert err in result.stderr if err else not result.stderr


@pytest.mark.parametrize(
    "args",
    [[], ["repair"], *[["doctor", f"--timeout={t}"] for t in ("0", "-1", "nan", "inf", "x")]],
)
def test_bad_arguments_get_the_usage(args, capsys):
    with pytest.raises(SystemExit) as caught:
        main(args)
    assert caught.value.code == 2
    assert "usage: aclasync" in capsys.readouterr().err


def test_doctor_passes_a_working_machine(doctor):
    status, report = doctor()
    assert f"ok      0: {aclasync.devices()[0].name.strip()}" in report
    assert "FAILED" not in report
    assert status == 0


def test_doctor_with_no_driver_exits_with_1():
    result = command("doctor", env=NO_DRIVER)
    assert result.returncode == 1
    assert "pip install 'aclasync[pocl]'" in result.stdout
    assert "OCL_ICD_VENDORS=/nonexistent" in result.stdout


# No folder can be made in /dev/null, and no file in /proc/sys, not even by the superuser.
@only_pocl
@pytest.mark.parametrize(
    ("env", "problem", "variable"),
    [
        ({"POCL_CACHE_DIR": "/dev/null/a"}, "folder '/dev/null/a'", "POCL_CACHE_DIR"),
        ({"XDG_CACHE_HOME": "/dev/null/a"}, "folder '/dev/null/a/pocl", "POCL_CACHE_DIR"),
        ({"HOME": "/dev/null"}, "folder '/dev/null/.cache/pocl", "POCL_CACHE_DIR"),
        ({"POCL_CACHE_DIR": "/proc/sys"}, "folder '/proc/sys'", "POCL_CACHE_DIR"),
        ({"POCL_DEVICES": "misspelt"}, "PoCL is installed", "POCL_DEVICES"),
    ],
)
def test_a_setting_that_stops_pocl_is_named(doctor, monkeypatch, tmp_path, env, problem, variable):
    code = """
        import aclasync, trio

        async def main():
            async with aclasync.Context() as ctx:
                await ctx.build("__kernel void nothing(void) {}")

        trio.run(main)
    """
    # The doctor compiles afresh, and this program will load a binary from aclasync's cache.
    monkeypatch.setenv("ACLASYNC_CACHE_DIR", str(tmp_path))
    assert run_python(code, env={"POCL_DEVICES": "pthread"}, cwd=ROOT).returncode == 0
    for name in ("POCL_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    status, report = doctor(**env)
    assert status == 1
    assert re.search(f"problem: .*{problem}.*\n +fix: .*{variable}", report), report
    error = run_python(code, cwd=ROOT).stderr
    assert re.search(f"{problem}.*{variable}", error), error
    assert "pip install" not in report + error


@pytest.mark.skipif(not HAS_OWN_LINKER, reason="only one build of PoCL links by itself")
def test_a_pocl_with_its_own_linker_runs_kernels_without_ld(doctor, tmp_path):
    status, report = doctor(PATH=tmp_path)
    assert status == 0, report


@needs_linker
def test_doctor_names_a_missing_linker(doctor, tmp_path):
    status, report = doctor(PATH=tmp_path)
    assert status == 1
    assert "ld, which is missing" in report
    assert "binutils" in report


@needs_linker
def test_doctor_names_a_missing_libgcc(doctor, tmp_path):
    linker = tmp_path / "ld"
    linker.write_text(f"#!/bin/sh\nLC_ALL=C exec {shutil.which('ld')} -nostdlib -shared -lgcc\n")
    linker.chmod(0o755)
    status, report = doctor(PATH=tmp_path)
    assert status == 1
    assert "problem: the linker cannot find libgcc" in report
    assert "install gcc" in report


CRASH = "lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL)"


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (f"aclasync.devices = {CRASH}", ["crashed while loading the drivers", "OCL_ICD_VENDORS"]),
        (
            "aclasync.Context.build = lambda *a, **k: [os.write(2, b'oops \\xff'), os._exit(0)]",
            ["crashed while building a kernel: exit status 0", "| oops", "reinstall"],
        ),
        (
            "aclasync.Context.launch = lambda *args, **kwargs: None",
            ["wrong data, and no error: 256 of 256 values"],
        ),
    ],
    ids=["crash", "exit", "wrong data"],
)
def test_doctor_explains(doctor, fault, expected):
    status, report = doctor(fault=fault)
    assert status == 1
    for words in expected:
        assert words in report


@pytest.mark.parametrize(
    ("error", "is_the_drivers"),
    [
        ("AttributeError('no O_PATH')", False),
        ("ExceptionGroup('', [aclasync.DeviceError('refused')])", True),
        ("aclasync.DeviceLostError('lost') from KeyError('a bug')", False),
    ],
)
def test_doctor_blames_the_driver_only_for_its_own_errors(doctor, error, is_the_drivers):
    fault = f"""
        def fail(*args, **kwargs):
            raise {error}
        aclasync.Context.__aenter__ = fail
    """
    status, report = doctor(fault=fault)
    assert status == 1
    assert ("reinstall this driver" in report) == is_the_drivers
    assert ("release of this Python" in report) != is_the_drivers


def test_doctor_ends_a_child_that_hangs(doctor):
    status, report = doctor("--timeout=1", fault="aclasync.devices = signal.pause")
    assert status == 1
    assert "it hung while" in report
    assert "no answer in 1 s" in report


def test_doctor_goes_on_after_a_failure_and_checks_the_default_choice(doctor):
    fault = """
        first = aclasync.devices()[0]
        aclasync.devices = lambda: [first, first]
        if sys.orig_argv[-2] == "0":
            aclasync.Context.build = lambda *args, **kwargs: 1 / 0
    """
    status, report = doctor(fault=fault, PYOPENCL_CTX="no such platform")
    assert status == 1
    assert "failed while building a kernel: ZeroDivisionError" in report
    assert f"ok      1: {aclasync.devices()[0].name.strip()}" in report
    assert "fix: Correct or unset PYOPENCL_CTX" in report
    assert "2 of 3 checks failed" in report
