"""macOS and Windows, simulated by taking from a Linux process all that they lack."""

import os
import platform
import subprocess
import sys
import textwrap
import tomllib
from types import SimpleNamespace

import pytest

from aclasync._backend import source
from aclasync._backend.opencl import advice, api

from ..helpers.paths import ROOT
from ..helpers.processes import run_python

IMPORTS = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

# Other libraries are imported first, since they would look for the real system's own modules.
SIMULATION = """
import asyncio, ctypes, mmap, os, platform, shutil, signal, sys, tempfile, zipfile
from pathlib import Path
import numpy as np, platformdirs, psutil, pyopencl, pyopencl.array, pytest, trio

total = psutil.virtual_memory()
psutil.virtual_memory = lambda: total
sys.platform = os.environ["SYSTEM"]
for module, name in (os, "sched_getaffinity"), (os, "O_PATH"), (mmap, "MADV_HUGEPAGE"):
    vars(module).pop(name, None)
del pyopencl.program_build_info.GLOBAL_VARIABLE_TOTAL_SIZE
if hasattr(pyopencl.device_info, "IMAGE_PITCH_ALIGNMENT"):  # The oldest pyopencl lacks it anyway.
    del pyopencl.device_info.IMAGE_PITCH_ALIGNMENT

def refuse(*args, **kwargs):
    raise PermissionError

@sys.addaudithook
def hide_linux_files(event, args):
    # Only the remedy for the Linux build of PoCL, which stands in for a driver here, may read any.
    if event in ("open", "os.symlink") and str(args[0]).startswith(("/proc", "/sys")):
        if str(args[0]) not in ("/proc/self/maps", "/proc/cpuinfo"):
            raise FileNotFoundError(args[0])

if sys.platform == "win32":
    del os.register_at_fork, os.fork, os.sysconf, mmap.MAP_PRIVATE, signal.SIGKILL
    os.symlink = refuse
    libraries = {"OpenCL.dll": pyopencl._cl.__file__, "ucrtbase.dll": None}
    load = ctypes.CDLL.__init__
    ctypes.CDLL.__init__ = lambda self, name: load(self, libraries[name])

import aclasync, aclasync.cli, aclasync.pytest_plugin

TEXT = '''
#include "direct.h"
#define NAME "indirect.h"
#include NAME
__kernel void add(__global int *x) { x[get_global_id(0)] += A + B; }
'''

async def main():
    Path("headers").mkdir()
    Path("headers/direct.h").write_text("#define A 1")
    Path("headers/indirect.h").write_text("#define B 2")
    Path("headers/bad.h").write_text("\\nnonsense")
    async with aclasync.Context() as ctx:
        program = await ctx.build(TEXT, include_dirs=["headers"])
        x = await ctx.upload(np.ones(1 << 19, np.int32))
        ctx.launch(program.add, x, global_size=x.size)
        assert (await x.read() == 4).all()
        with pytest.raises(aclasync.BuildError, match="headers/bad.h:2"):
            await ctx.build('#include "bad.h"\\n', include_dirs=["headers"])

trio.run(main)
"""


@pytest.mark.parametrize(("system", "name"), [("darwin", 'a "b" c'), ("win32", "John Doe")])
def test_a_program_runs(system, name, tmp_path_factory):
    folder = tmp_path_factory.mktemp("system")
    (temporary := folder / name).mkdir()
    env = {"SYSTEM": system, "TMPDIR": str(temporary), "PYTHONPATH": IMPORTS}
    result = run_python(SIMULATION, env=env, cwd=folder)
    assert result.returncode == 0, result.stderr
    assert not list(temporary.glob("aclasync*"))


def test_a_linux_python_that_was_built_without_o_path_builds(tmp_path):
    code = """
        import os
        vars(os).pop("O_PATH", None)
        import aclasync

        with aclasync.Executor() as gpu:
            print(*gpu.run(lambda ctx: ctx.build("__kernel void k(__global int *x) {}")))
    """
    result = run_python(code, env={"ACLASYNC_CACHE_DIR": str(tmp_path)})
    assert result.stdout == "k\n", result.stderr


def test_windows_keeps_the_backslashes_of_an_option(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        gathered = source.gather("#include NAME\n", r'-I C:\a\b -I "D:\c d"', None, [])
    assert [str(folder) for folder in gathered.folders[1:]] == [r"C:\a\b", r"D:\c d"]


@pytest.mark.parametrize("imported", ["opencl-1f.dll", "OpenCL.dll"])
def test_windows_uses_the_loader_that_pyopencl_imports(imported, monkeypatch, tmp_path):
    extension, libraries = tmp_path / "pyopencl/_cl.pyd", tmp_path / "pyopencl.libs"
    extension.parent.mkdir()
    extension.write_text(f"MZ\0{imported}\0")
    libraries.mkdir()
    for name in ("opencl-0a.dll", "opencl-1f.dll"):
        (libraries / name).touch()
    with monkeypatch.context() as patch:
        patch.setattr(api, "cl", SimpleNamespace(_cl=SimpleNamespace(__file__=str(extension))))
        patch.setattr(sys, "platform", "win32")
        found = api._find_library()
    assert found == (imported if imported == "OpenCL.dll" else str(libraries / imported))


@pytest.mark.parametrize(
    ("system", "machine", "libc", "words"),
    [
        ("linux", "x86_64", "glibc", "pip install 'aclasync[pocl]'"),
        ("linux", "x86_64", "", "pocl-opencl-icd"),
        ("linux", "aarch64", "glibc", "pocl-opencl-icd"),
        ("darwin", "x86_64", "", "conda install"),
        ("win32", "AMD64", "", "Intel's CPU Runtime"),
        ("win32", "ARM64", "", "Compatibility Pack"),
    ],
)
def test_install_advice_fits_the_machine(system, machine, libc, words, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        patch.setattr(platform, "machine", lambda: machine)
        patch.setattr(platform, "libc_ver", lambda: (libc, ""))
        text = advice.install_driver()
    assert words in text
    assert ("pip install" in text) == ("pip install" in words)


@pytest.mark.parametrize("is_broken", [False, True])
def test_the_plugin_spares_other_tests_where_pyopencl_cannot_load(is_broken, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    plugin = project["entry-points"]["pytest11"]["aclasync"]
    if is_broken:
        (tmp_path / "pyopencl.py").write_text("raise ImportError('DLL load failed')")
    tests = """
        def test_unrelated(): pass
        def test_related(acl_device): pass
    """
    (tmp_path / "test_it.py").write_text(textwrap.dedent(tests))
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-Werror",
            "--assert=plain",
            "-p",
            plugin,
            "--acl-device=0",
        ],
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": IMPORTS},
        cwd=tmp_path,
        timeout=120,
        capture_output=True,
        text=True,
    )
    assert ("1 passed, 1 error" if is_broken else "2 passed") in result.stdout, result
    assert ("DLL load failed" in result.stdout) == is_broken
