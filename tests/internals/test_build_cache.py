"""The cache of compiled programs: quick, never stale, and harmless when it is broken."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from aclasync import BuildError, InvalidArgumentError
from aclasync._backend.opencl import compiler
from aclasync._runtime.programs import Programs

from ..helpers.contexts import one_context
from ..helpers.device import IS_POCL
from ..helpers.paths import ROOT
from ..helpers.processes import run_python
from ..helpers.programs import answer_of

anyio_backend, root, scope = one_context()

SOURCE = "__kernel void answer(__global int *out) { out[0] = 42; }"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ACLASYNC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """A list that grows each time that the compiler is used."""
    calls, compile = [], compiler._Scratch.compile
    monkeypatch.setattr(compiler._Scratch, "compile", lambda self: calls.append(1) or compile(self))
    return calls


async def test_a_second_build_needs_no_compiler_and_keeps_the_signature(scope, compiles):
    source = "typedef uchar byte; __kernel void put(__global byte *out, byte value) {*out = value;}"
    first, second = await scope.build(source), await scope.build(source)
    assert len(compiles) == 1
    assert second.build_log == first.build_log
    await first.aclose()
    out = await scope.empty((), "u1")
    with pytest.raises(InvalidArgumentError, match="256 is outside"):
        scope.launch(second.put, out, 256, global_size=1)
    scope.launch(second.put, out, 7.0, global_size=1)
    assert await out.read() == 7


async def test_whatever_changes_the_program_builds_it_again(scope, tmp_path, compiles):
    main, outer, inner = (tmp_path / name for name in ("main.cl", "outer.h", "lib/inner.h"))
    main.write_text("""#include "outer.h"
        __kernel void answer(__global int *out) {
            out[0] = INNER + GIVEN + 100 * (__OPENCL_C_VERSION__ == 110);
        }""")
    outer.write_text('#include "inner.h"')
    inner.parent.mkdir()

    async def answer(given, **settings):
        defines = {"GIVEN": given}
        return await answer_of(scope, main, defines=defines, include_dirs=inner.parent, **settings)

    inner.write_text("#define INNER 1")
    assert await answer(10) == 11
    inner.write_text("#define INNER 2")
    assert await answer(10) == 12
    assert await answer(20) == 22
    assert await answer(20, options="-cl-std=CL1.1") == 122
    (tmp_path / "inner.h").write_text("#define INNER 1")  # which hides the other
    assert await answer(10) == 11
    assert len(compiles) == 4


@pytest.fixture(autouse=True)
def no_loaded_programs(monkeypatch):
    """Each build goes to the disk, as the first in a context does."""
    monkeypatch.setattr(Programs, "remember", lambda *args: None)
    for name in ("for_call", "for_source"):
        monkeypatch.setattr(Programs, name, lambda *args: None)


async def test_a_header_that_appears_mends_a_failed_build(scope, tmp_path):
    source = '#include "late.h"'
    with pytest.raises(BuildError, match=r"late\.h"):
        await scope.build(source, include_dirs=[tmp_path])
    (tmp_path / "late.h").write_text(SOURCE)
    assert await answer_of(scope, source, include_dirs=[tmp_path]) == 42


async def test_a_corrupt_entry_is_replaced(scope, cache, compiles):
    await scope.build(SOURCE)
    (entry,) = cache.iterdir()
    sound = entry.read_bytes()
    middle = len(sound) // 2
    flipped = sound[:middle] + bytes([sound[middle] ^ 1]) + sound[middle + 1 :]
    for count, content in enumerate([b"", sound[:middle], flipped], 2):
        entry.write_bytes(content)
        assert await answer_of(scope, SOURCE) == 42
        await scope.build(SOURCE)
        assert len(compiles) == count


async def test_a_cache_that_cannot_be_written_costs_only_time(scope, cache, compiles):
    cache.write_text("a file where the folder should be, which stops the superuser too")
    assert [await answer_of(scope, SOURCE) for _ in range(2)] == [42, 42]
    assert len(compiles) == 2


async def test_eight_processes_share_one_cache(scope, cache, compiles):
    code = f"""
        import trio
        from aclasync import Context

        async def main():
            async with Context() as ctx:
                program, out = await ctx.build({SOURCE!r}), await ctx.empty((), "i4")
                ctx.launch(program.answer, out, global_size=1)
                print(await out.read())

        trio.run(main)
    """
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: run_python(code, cwd=ROOT), range(8)))
    assert [(r.returncode, r.stdout) for r in results] == [(0, "42\n")] * 8, results
    assert len(list(cache.iterdir())) == 1
    assert await answer_of(scope, SOURCE) == 42
    assert not compiles


@pytest.mark.skipif(not IS_POCL, reason="it looks into PoCL's own cache")
def test_pocl_compiles_only_what_is_launched_and_nothing_behind_the_gate(tmp_path):
    (tmp_path / "answer.h").write_text(SOURCE)
    code = f"""
        import os, pathlib, trio
        from aclasync import Context
        from aclasync._backend.opencl.driver import ClDriver

        def found(pattern):
            return list(pathlib.Path(os.environ["POCL_CACHE_DIR"]).rglob(pattern))

        def load(*args, load=ClDriver.load):
            before = found("program.bc")
            program = load(*args)
            assert len(before) == 1 and found("program.bc") == before
            return program

        async def main():
            source = ['#include "answer.h"', "__kernel void unused(__global int *x) {{ *x = 1; }}"]
            async with Context() as ctx:
                program = await ctx.build(source, include_dirs={str(tmp_path)!r})
                out = await ctx.empty((), "i4")
                ctx.launch(program.answer, out, global_size=1)
                print(await out.read(), *[path.name for path in found("*.so")])

        ClDriver.load = load
        trio.run(main)
    """
    env = {"POCL_CACHE_DIR": str(tmp_path / "pocl"), "POCL_KERNEL_CACHE": "1"}
    for loses_its_cache in (False, True, False):
        result = run_python(code, cwd=ROOT, env=env)
        assert (result.returncode, result.stdout) == (0, "42 answer.so\n"), result
        if loses_its_cache:
            shutil.rmtree(tmp_path / "pocl")


async def test_without_the_drivers_cache_binaries_are_loaded(scope, monkeypatch):
    assert await answer_of(scope, SOURCE) == 42
    monkeypatch.setenv("POCL_KERNEL_CACHE", "0")
    loads = Mock(wraps=compiler._create_from_binaries)
    monkeypatch.setattr(compiler, "_create_from_binaries", loads)
    assert await answer_of(scope, SOURCE) == 42
    assert loads.call_count == 1
