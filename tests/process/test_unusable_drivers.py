"""The default choice and the doctor, beside drivers that are too old or offer no device."""

import json
from types import SimpleNamespace

import pyopencl
import pytest

import aclasync
from aclasync import InvalidArgumentError, UnsupportedTargetError, cli
from aclasync._backend.opencl import discovery

CPU, GPU = pyopencl.device_type.CPU, pyopencl.device_type.GPU


class Stub(SimpleNamespace):
    __eq__, __hash__ = object.__eq__, object.__hash__


def platform_of(name, *devices):
    """Make a platform with a GPU for each name, version and number of compute units."""
    platform = Stub(name=name, version="OpenCL")
    common = {
        "type": GPU,
        "available": True,
        "host_unified_memory": False,
        "max_clock_frequency": 1,
    }
    members = [
        Stub(name=n, version=f"OpenCL {v}", max_compute_units=units, platform=platform, **common)
        for n, v, units in devices
    ]
    platform.get_devices = lambda: members
    return platform


CLOVER = platform_of("Clover", ("Radeon RX", "1.1 Mesa", 64))
RUSTICL = platform_of("rusticl", ("Radeon RX", "3.0", 1))


@pytest.fixture
def install(monkeypatch):
    for name in ("PYOPENCL_CTX", "RUSTICL_ENABLE"):
        monkeypatch.delenv(name, raising=False)
    return lambda *platforms: monkeypatch.setattr(pyopencl, "get_platforms", lambda: platforms)


@pytest.mark.parametrize("choice", [None, GPU, pyopencl.device_type.ALL, "radeon", [GPU]])
def test_a_usable_device_is_chosen_before_a_larger_old_one(install, choice):
    install(CLOVER, RUSTICL)
    assert discovery.choose(choice) == RUSTICL.get_devices()


@pytest.mark.parametrize(
    ("gpus", "cpus", "choice", "positions"),
    [
        (1, 1, CPU, [1]),
        (2, 1, CPU, [2]),  # It is the same device either way.
        (4, 0, GPU, [0, 1, 2, 3]),
        (3, 0, CPU, None),
        (3, 1, CPU, None),
        (0, 3, CPU, None),
        (5, 0, GPU, None),
        (4, 1, [GPU], None),
    ],
)
def test_a_type_that_is_also_a_position_is_refused(install, gpus, cpus, choice, positions):
    platform = platform_of("Many", *[(f"chip {n}", "3.0", 1) for n in range(gpus + cpus)])
    for device in platform.get_devices()[gpus:]:
        device.type = CPU
    install(platform)
    if positions is None:
        with pytest.raises(InvalidArgumentError, match=r"ambiguous.*devices\(\)\[\d\].*d\.type &"):
            discovery.choose(choice)
    else:
        assert discovery.choose(choice) == [aclasync.devices()[n] for n in positions]


def test_an_old_gpu_is_listed_after_the_real_devices(install):
    real = aclasync.devices()
    install(CLOVER, *pyopencl.get_platforms())
    assert aclasync.devices() == real + CLOVER.get_devices()


@pytest.mark.parametrize("choice", [None, GPU, "clover"])
def test_an_old_device_alone_is_refused_with_the_way_out(install, choice):
    install(CLOVER, platform_of("rusticl"))
    with pytest.raises(UnsupportedTargetError, match=r"needs 1\.2.*RUSTICL_ENABLE"):
        discovery.describe(*discovery.choose(choice))


@pytest.mark.parametrize("has_usable", [False, True])
def test_doctor_explains_each_driver(install, has_usable, monkeypatch, tmp_path, capsys):
    def run_child(job, timeout):
        if job != "list":
            assert job == "0"
            return cli._Run(0, {"step": "exiting", "wrong": None}, "")
        cli._child(job, str(tmp_path / "notes"))
        lines = (tmp_path / "notes").read_text().splitlines()
        return cli._Run(0, {k: v for line in lines for k, v in json.loads(line).items()}, "")

    def rows():
        return [{"index": n, "name": d.name} for n, d in enumerate(aclasync.devices())]

    usable = [platform_of("New", ("Good", "3.0", 1))] * has_usable
    install(CLOVER, platform_of("rusticl"), platform_of("Other"), *usable)
    monkeypatch.setattr(cli, "_run_child", run_child)
    monkeypatch.setattr(cli, "_describe_devices", rows)
    assert cli.main(["doctor"]) == (0 if has_usable else 1)
    report = capsys.readouterr().out
    verdict = "unused" if has_usable else "FAILED"
    for title in ("rusticl", "Other", f"{int(has_usable)}: Radeon RX"):
        assert f"{verdict}  {title}\n" in report
    for words in ("fix: set RUSTICL_ENABLE", "'Other' is installed", "needs 1.2"):
        assert words in report
    assert ("ok      0: Good" in report) == has_usable
    assert ("Install your GPU's" in report) != has_usable
