"""The test's side of the fake: holds, injected faults, and the record of violations."""

import random
import threading
import traceback
from dataclasses import dataclass

from aclasync._backend.opencl.api import failure

# The OpenCL code of each fault. "status" accepts a command, which then fails as it runs.
FAULTS = {"memory": -4, "resources": -5, "status": -5, "lost": -9999}
COMMAND_CALLS = ("launch", "copy", "fill", "start_transfer", "transfer", "mark")


class Violation(AssertionError):
    """The package broke a rule of the driver."""


class Hold:
    """Keeps commands from ending, or slow calls from returning, until `release` or its exit."""

    def __init__(self, fake, names):
        self.entered = threading.Event()
        self.names = names
        self._fake = fake

    def release(self):
        with self._fake.changed:
            if self in self._fake.holds:
                self._fake.holds.remove(self)
            self._fake.changed.notify_all()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.release()


@dataclass
class Injection:
    fault: str
    call: str | None
    skip: int
    times: float
    hit: str | None = None  # the last call that it failed


class Fake:
    """A machine with ``devices`` GPUs, each of which claims ``memory`` bytes.

    With ``contagious``, a command fails if one in its wait list did, as OpenCL allows. With
    ``sluggish``, none ends while only the loop polls, so every wait goes to sleep. With
    ``slow_queues``, making a queue is a slow call. With ``hides_resets``, the driver says that it
    reports a `reset` only to a call that waits. If a command that has no event fails, so do those
    after it in its queue, up to one that has. Without ``markers_tell_failures`` they succeed, as
    on ROCm, and nothing shows the failure.
    """

    def __init__(
        self,
        seed=0,
        devices=1,
        memory=1 << 30,
        contagious=False,
        sluggish=False,
        slow_queues=False,
        hides_resets=False,
        markers_tell_failures=True,
    ):
        self.random = random.Random(seed)
        self.devices = devices
        self.memory = memory
        self.capacity = memory  # what can really be allocated: lower it to play another process
        self.contagious = contagious
        self.sluggish = sluggish
        self.slow_queues = slow_queues
        self.hides_resets = hides_resets
        self.markers_tell_failures = markers_tell_failures
        self.was_reset = False
        self.changed = threading.Condition()  # also the lock of the whole fake
        self.violations = []
        self.calls = []  # the name of each call that can fail, in order
        self.ran = []  # the name and device of each command that has run, in order
        self.drivers = []
        self.holds = []
        self.accounted = set()
        self.lost = False
        self._injections = []

    def hold(self, *names):
        """Hold commands or slow calls by name; with no name, all commands.

        A command has its kernel's name, or is a "copy", "fill", "upload", "download" or "marker".
        A slow call has its method's name, such as "compile", "pin" or "release", or is "open".
        """
        with self.changed:
            self.holds.append(hold := Hold(self, names))
        return hold

    def inject(self, fault, *, call=None, skip=0, times=1):
        """After ``skip`` more calls, or calls of the method ``call``, fail ``times`` of them."""
        assert fault in FAULTS
        with self.changed:
            self._injections.append(injection := Injection(fault, call, skip, times))
        return injection

    def lose(self):
        """Lose the device: nothing more runs, and every call fails."""
        with self.changed:
            self.lost = True
            for driver in self.drivers:
                driver.device.drop_all()
            self.changed.notify_all()

    def reset(self):
        """Reset the GPU: nothing more runs and no status changes, until a wait finds it lost."""
        with self.changed:
            self.was_reset = True
            self.changed.notify_all()

    def reclaim(self, array):
        """Say that the call which was given ``array`` has ended, so no command may have it."""
        with self.changed:
            for driver in self.drivers:
                for op in driver.device.touching(array):
                    self.violate(f"{op.name} has host memory after its call returned")

    def live(self, kind=None):
        """Return the unreleased objects: "buffer", "image", "pin", "program", "queue"..."""
        with self.changed:
            return [o for d in self.drivers for o in d.objects if kind in (None, o.kind)]

    def check(self):
        if self.violations:
            raise Violation("\n".join(self.violations[:3]))

    # For the driver

    def violate(self, message):
        stack = "".join(traceback.format_stack(limit=10)[:-1])
        self.violations.append(f"{message}, on {threading.current_thread().name}:\n{stack}")

    def is_held(self, name, *, command):
        holds = [h for h in self.holds if name in h.names or (command and not h.names)]
        for hold in holds:
            hold.entered.set()
        return bool(holds)

    def count(self, call):
        """Count a call and raise its fault. Returns whether its command is to fail later."""
        self.calls.append(call)
        fault = None
        for injection in self._injections:
            applies = injection.fault != "status" or call in COMMAND_CALLS
            if applies and injection.call in (None, call) and injection.times:
                injection.skip -= 1
                if injection.skip < 0:
                    injection.times -= 1
                    injection.hit, fault = call, injection.fault
        if fault == "lost":
            self.lose()
        self.check_device(call)
        if fault in ("memory", "resources"):
            raise failure(call, FAULTS[fault])
        return fault == "status"

    def check_device(self, what):
        if self.lost:
            raise failure(what, FAULTS["lost"])

    def let_go(self):
        for hold in tuple(self.holds):
            hold.release()

    def check_closed(self):
        for driver in self.drivers:
            if not driver.closed and not (driver.dispatcher and driver.dispatcher.abandoned):
                self.violate("a context was never closed")
        self.check()
