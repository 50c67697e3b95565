"""A build of a source that the context has loaded before."""

import os

import pytest

from ...helpers import gpu as helpers
from ...helpers import knobs
from ...helpers.gpu import START, equals
from ...helpers.programs import answer_of
from ...helpers.waiting import until

fake, gpu = helpers.fake, helpers.gpu
BUMP = "__kernel void bump() {} // again"


async def test_it_needs_no_driver_and_outlives_the_first_program(gpu):
    async with gpu.ctx.open_scope() as scope:
        first = await scope.build(BUMP)
    gpu.fake.calls.clear()
    second, third = await gpu.ctx.build(BUMP), await gpu.ctx.build(BUMP)
    assert not {"compile", "load"} & set(gpu.fake.calls)
    await third.aclose()
    assert first.closed
    gpu.ctx.launch(second.bump, gpu.x, 1, global_size=START.size)
    assert await equals(gpu.x, 3 * START + 1)


async def test_programs_that_nobody_can_reach_do_not_pile_up(gpu):
    kept = (await gpu.ctx.build(BUMP)).bump
    before = gpu.ctx.refcount
    for _ in range(50):
        await gpu.ctx.build(BUMP)
    assert gpu.ctx.refcount <= before + 1
    await gpu.ctx.launch(kept, gpu.x, 1, global_size=START.size)


async def test_only_so_many_unused_programs_stay_loaded(gpu, monkeypatch):
    async def needs_loading(n):
        gpu.fake.calls.clear()
        await (await gpu.ctx.build(BUMP, defines={"N": n})).aclose()
        return "load" in gpu.fake.calls

    knobs.set_kept_programs(monkeypatch, 2)
    knobs.set_idle_pool_age(monkeypatch, 0.001)
    before = len(gpu.fake.live("program"))
    assert [await needs_loading(n) for n in range(6)] == [True] * 6
    assert [await needs_loading(n) for n in (4, 5, 3)] == [False, False, True]
    await until(lambda: len(gpu.fake.live("program")) == before + 2)


@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize("tick", [-(10**12), 10**12])
async def test_an_edited_or_shadowed_header_builds_again(ctx, tmp_path, monkeypatch, tick):
    knobs.set_trusted_file_age(monkeypatch, tick)  # Files count as old, or else as too new.
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    source = '#include "n.h"\n__kernel void answer(__global int *out) { *out = N; }'
    for n, folder in ((1, 1), (2, 1), (3, 0)):
        (header := folders[folder] / "n.h").write_text(f"#define N {n}\n")
        os.utime(header, (n, n))
        for _ in range(2):
            assert await answer_of(ctx, source, include_dirs=folders) == n


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_defines_that_are_only_equal_are_told_apart(ctx):
    source = "__kernel void answer(__global int *out) { *out = N / 2 * 2; }"
    assert [await answer_of(ctx, source, defines={"N": n}) for n in (3, 3.0, 3)] == [2, 3, 2]
