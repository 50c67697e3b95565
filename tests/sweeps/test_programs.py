"""The sweeps are worth only as much as their programs cover."""

import inspect
import sys

import anyio

import aclasync
from aclasync._recordings import portions

from ..helpers import knobs
from .calls import Calls, on_cpu_devices
from .lab import Failing, Lab
from .programs import LONG, PROGRAMS


def public_async_calls():
    for name in aclasync.__all__:
        thing = getattr(aclasync, name)
        members = inspect.getmembers(thing) if inspect.isclass(thing) else [(name, thing)]
        for member, value in members:
            is_public = not member.startswith("_") or member.endswith("__")
            if is_public and inspect.iscoroutinefunction(value):
                yield inspect.unwrap(value).__code__


@on_cpu_devices
def test_the_programs_make_every_public_async_call(monkeypatch):
    calls, made = Calls(monkeypatch), set()
    previous = sys.getprofile()
    sys.setprofile(lambda frame, event, arg: made.add(frame.f_code))
    try:
        for program in PROGRAMS.values():
            never = Failing("memory", lambda: calls.inject("memory", skip=float("inf")))
            anyio.run(Lab(program).run, never, backend="trio")
            assert not never.errors
    finally:
        sys.setprofile(previous)
    wanted = set(public_async_calls())
    assert len(wanted) > 20
    assert not {code.co_qualname for code in wanted - made}


@on_cpu_devices
def test_faults_reach_the_copies_of_kernels_and_the_bound_calls(monkeypatch):
    """A bound call keeps its C function, which must be the one that can be failed."""
    calls = Calls(monkeypatch)

    def arm():
        return calls.inject("memory", skip=float("inf"))

    def offered_by(name):
        anyio.run(Lab(PROGRAMS[name]).run, never := Failing("memory", arm), backend="trio")
        assert not never.errors
        offered = calls.offered.copy()
        calls.check_balance()
        return offered

    offered = offered_by("long_replay")
    assert (offered["CreateKernel"], offered["EnqueueNDRangeKernel"]) == (1, LONG)
    assert LONG > portions.PORTION
    offered = offered_by("recorded_small_calls")
    assert (offered["CreateKernel"], offered["EnqueueNDRangeKernel"]) == (2, 4)
    knobs.set_turn(monkeypatch, 600)  # The groups are then filled before any starts.
    assert offered_by("recorded_stream_in_groups")["EnqueueWriteBuffer"] == 3  # It has five items.
