"""How much memory the host is taken to have."""

import pytest

from aclasync import Context, Target
from aclasync._backend import host


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/a/b", "a/memory.max"), ("4:memory:/docker/x", "memory/memory.limit_in_bytes")],
)
async def test_default_limits_follow_the_container(tmp_path, monkeypatch, line, file):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "memory").mkdir()
    (tmp_path / "a/b/memory.max").write_text("max\n")
    (tmp_path / file).write_text(f"{1 << 28}\n")
    (tmp_path / "cgroup").write_text(f"3:cpu,cpuacct:/\n{line}\n")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "cgroup")
    host.physical_memory.cache_clear()
    try:
        async with Context(Target.CPU) as ctx:
            assert ctx.statistics().memory_limit == 1 << 28
    finally:
        host.physical_memory.cache_clear()
