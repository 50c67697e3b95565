"""The sweeps are worth only as much as their programs cover."""

import inspect
import sys

import anyio

import aclasync

from .calls import Calls, on_cpu_devices
from .lab import Failing, Lab
from .programs import PROGRAMS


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
