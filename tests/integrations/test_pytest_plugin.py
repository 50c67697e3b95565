"""The pytest plugin, as its users meet it: in a pytest process of their own."""

import re

import pytest

import aclasync

from ..helpers.paths import ROOT

pytest_plugins = ["pytester"]

# The last word of a test's name is how it must end.
SUITE = """
import anyio
import numpy as np
import pytest

closed = []


@pytest.fixture
async def ones(acl_context):
    tensor = await acl_context.upload(np.ones(4, np.float32))
    tensor.retain()
    yield tensor
    tensor.release()


async def test_fixture_on_the_context_passes(acl_context, ones):
    assert (await ones.read()).sum() == 4
    assert acl_context.refcount == 1
    acl_context.on_close(lambda: closed.append(ones))


def test_closed_afterwards_passes():
    assert closed and all(tensor.closed for tensor in closed)


async def test_leak_errs(acl_context):
    (await acl_context.empty(4, np.int32, name="lost")).retain()


async def test_unseen_failure_errs(acl_context):
    acl_context.run_host(lambda: 1 / 0)


async def test_seen_failure_passes(acl_context):
    with pytest.raises(KeyError):
        await acl_context.run_host(lambda: {}[0])


async def test_task_that_raises_fails(acl_context):
    async def crash():
        raise OSError("from the background")

    acl_context.start_soon(crash)
    await anyio.sleep_forever()


async def test_going_on_after_the_context_was_cancelled_fails(acl_context):
    acl_context.cancel_scope.cancel()
    await acl_context.aclose()
    await anyio.wait_all_tasks_blocked()
    raise AssertionError("a clean close does not cut it short")


async def test_expected_leak_passes(acl_context):
    (await acl_context.empty(4, np.int32)).retain()
    with pytest.raises(Exception, match="retain"):
        await acl_context.aclose()


async def test_assertion_beside_an_endless_task_fails(acl_context):
    acl_context.start_soon(anyio.sleep_forever)
    assert acl_context.refcount == -1


@pytest.mark.parametrize("acl_options", [{"device": "no such device"}], ids=[""])
async def test_no_device_errs(acl_context):
    pass


class TestOptions:
    @pytest.fixture
    def acl_options(self):
        return {"memory_limit": 4096}

    async def test_method_passes(self, acl_context):
        assert acl_context.statistics().memory_limit == 4096
"""

TWO_TESTS = """
import aclasync

async def test_device(acl_context, acl_device, request):
    index = int(request.node.name.split("device")[-1].strip("]"))
    assert acl_context.devices == [acl_device] == [aclasync.devices()[index]]

def test_other():
    pass
"""
ON_ASYNCIO = "import pytest\n@pytest.fixture\ndef anyio_backend(): return 'asyncio'"
ANYIO = ["-p", "anyio.pytest_plugin"]
MARK_FOR_ANYIO = "\nimport pytest\npytestmark = pytest.mark.anyio"
PYTEST_ASYNCIO = [
    "-p",
    "pytest_asyncio.plugin",
    "-o",
    "asyncio_default_fixture_loop_scope=function",
]


@pytest.fixture
def run(pytester, monkeypatch):
    """Run a test file with this plugin, and no others than those in ``args``."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    monkeypatch.setenv("COLUMNS", "200")

    def run(source, *args):
        pytester.makepyfile(test_user=source)
        common = ["-p", "aclasync.pytest_plugin", "--assert=plain", "--tb=short", "-v", "-Werror"]
        return pytester.runpytest_subprocess(*common, *args, timeout=120)

    return run


@pytest.mark.parametrize(
    ("module", "args", "errs"),
    [
        ("anyio", ANYIO, "ERROR"),
        ("pytest_trio", ["-p", "pytest_trio.plugin", "-o", "trio_mode=true"], "FAILED"),
        ("pytest_asyncio", [*PYTEST_ASYNCIO, "-o", "asyncio_mode=auto"], "ERROR"),
    ],
    ids=["anyio", "pytest-trio", "pytest-asyncio"],
)
def test_outcomes(run, module, args, errs):
    pytest.importorskip(module)
    result = run(SUITE + (MARK_FOR_ANYIO if module == "anyio" else ""), *args)
    output = result.stdout.str()
    last = dict(re.findall(r"^test_user.py::(\S+) ([A-Z]+)", output, re.MULTILINE))
    assert {re.search(r"test_\w+", test)[0] for test in last} == set(re.findall(r"test_\w+", SUITE))
    expected = {"passes": "PASSED", "fails": "FAILED", "errs": errs}
    assert last == {test: expected[test.split("[")[0].split("_")[-1]] for test in last}
    for cause in ("LeakError: .*'lost'", "ZeroDivisionError", "background", "no device matches"):
        assert re.search(cause, output)
    assert result.ret == pytest.ExitCode.TESTS_FAILED


def test_a_test_with_no_loop_for_the_fixture_is_told_what_to_do(run):
    pytest.importorskip("pytest_asyncio")
    source = """
        import pytest

        @pytest.mark.asyncio
        async def test_strict_mode(acl_context): pass

        def test_plain(acl_context): pass

        @pytest.mark.anyio
        async def test_as_advised(acl_context):
            assert acl_context.refcount == 0
    """
    result = run(source, *PYTEST_ASYNCIO, "-p", "anyio.pytest_plugin")
    result.assert_outcomes(errors=2, passed=2)
    result.stdout.fnmatch_lines(
        ["acl_context needs*pytest-asyncio, set `asyncio_mode = auto`*"] * 2
    )


def test_it_loads_no_driver_until_it_is_used(run):
    source = """
        from pathlib import Path

        def test_unrelated():
            def libraries():
                lines = Path("/proc/self/maps").read_text().splitlines()
                return {line.split()[-1] for line in lines if ".so" in line}

            import aclasync
            before = libraries()
            aclasync.devices()
            assert libraries() > before
    """
    run(source).assert_outcomes(passed=1)


@pytest.mark.parametrize("how", ["all", "number", "number and name"])
def test_the_option_chooses_each_device_once(run, pytester, how):
    devices = aclasync.devices()
    everything, platform = range(len(devices)), devices[-1].platform
    wishes, expected = {
        "all": (["all"], everything),
        "number": ([everything[-1]], everything[-1:]),
        "number and name": (
            [everything[-1], platform.name.upper()],
            [n for n in everything if devices[n].platform == platform],
        ),
    }[how]
    pytester.makeconftest(ON_ASYNCIO)
    result = run(TWO_TESTS + MARK_FOR_ANYIO, *ANYIO, *[f"--acl-device={wish}" for wish in wishes])
    result.assert_outcomes(passed=len(expected) + 1)
    for index in expected:
        result.stdout.fnmatch_lines([f"*test_device?device{index}? PASSED*"])


def test_an_unknown_device_is_a_usage_error(run):
    result = run(TWO_TESTS, "--acl-device=all", "--acl-device=99")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "--acl-device=99 matches no device" in result.stderr.str()
    assert f"0: {aclasync.devices()[0].name}" in result.stderr.str()


def test_the_examples_in_the_manual_pass(run):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytest.md").read_text(), re.DOTALL)
    run("\n".join(blocks), "-p", "anyio.pytest_plugin").assert_outcomes(passed=4)
