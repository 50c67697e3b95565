"""The `Driver` protocol, with a check of every rule that its docstrings state."""

import contextlib
import itertools
import math
import re
import threading

import numpy as np

from aclasync import BuildError, InvalidArgumentError
from aclasync._backend.opencl.api import failure
from aclasync._backend.protocol import Compiled, DeviceInfo, ImageSlot, Window
from aclasync._core.layout import Box
from aclasync._core.signature import SCALARS, KernelInfo

from .control import FAULTS
from .device import Device, Op, Touch
from .kernels import KERNELS
from .objects import FakeEvent, FakeMemory, FakeQueue, Lent, Thing, lies_within

ALIGNMENT = 512
QUEUE_DEPTH = 340  # a further enqueue blocks
STACK = 1024  # a kernel with more private memory stalls at its first launch on each device
_IMAGE_KINDS = {"1d": 1, "1d_buffer": 1, "2d": 2, "1d_array": 2, "3d": 3, "2d_array": 3}


def on_loop():
    return not threading.current_thread().name.startswith("aclasync")


class Gate:
    """The dispatcher's gate, as a lock that knows who took it."""

    def __init__(self):
        self.holder = None  # a worker's thread, or "loop", which may pass it to a worker
        self._lock = threading.Lock()

    def acquire(self, blocking=True):
        if taken := self._lock.acquire(blocking):
            self.holder = "loop" if on_loop() else threading.current_thread()
        return taken

    def release(self):
        self.holder = None
        self._lock.release()

    def locked(self):
        return self._lock.locked()

    __enter__ = acquire

    def __exit__(self, *exc_info):
        self.release()


class FakeDriver:
    """One context on the fake's devices."""

    shared = False
    include_dirs = ()
    has_lent = False
    polls_only_markers = False
    refuses_lone_buffer_images = False

    def __init__(self, fake):
        self.fake = fake
        self.makes_queues_slowly = fake.slow_queues
        self.hides_resets = fake.hides_resets
        self.markers_tell_failures = fake.markers_tell_failures
        self.device = Device(fake)
        self.objects = {}
        self.dispatcher = None  # until a runtime attaches it
        self.closed = False
        self.stalled = None  # the exclusive call that is under way
        self.events = set()  # those that the package has yet to release
        self.devices = [
            DeviceInfo(
                f"Fake GPU {index}",
                fake.memory,
                fake.memory,
                Thing("device"),
                ALIGNMENT,
                max_items=(1024, 1024, 64),
                local_memory=48 << 10,
                constant_memory=64 << 10,
                image_limits={f"image{k}_t": (4096,) * n for k, n in _IMAGE_KINDS.items()},
                image_alignment=(8, 8),
            )
            for index in range(fake.devices)
        ]
        with self._slow("open"):
            fake.count("open")
            fake.drivers.append(self)

    @property
    def driver(self):
        return self

    interop = driver

    # The rules

    def _check_alive(self, call, *things):
        if self.closed:
            self.fake.violate(f"use after release: {call} on a closed context")
        for thing in things:
            if thing not in self.objects:
                self.fake.violate(f"use after release: {call} of a {thing.kind}")

    def _check_gate(self, call, *holders):
        if self.dispatcher is not None and self.dispatcher.inbox.gate.holder not in holders:
            self.fake.violate(f"{call} without the gate")

    @contextlib.contextmanager
    def _gated(self, call, *things):
        with self.fake.changed:
            self._check_alive(call, *things)
            if on_loop() and self.stalled:
                self.fake.violate(f"{call} stalls the loop, since {self.stalled} is under way")
            self._check_gate(call, "loop", threading.current_thread())
            yield

    @contextlib.contextmanager
    def _slow(self, call):
        with self.fake.changed:
            if on_loop():
                self.fake.violate(f"{call} is slow, and stalls the loop")
            else:
                self.fake.changed.wait_for(lambda: not self.fake.is_held(call, command=False))
            yield

    @contextlib.contextmanager
    def _exclusive(self, call, *other_holders):
        """Keep the driver's lock until all commands have ended."""
        with self.fake.changed:
            self._check_gate(call, threading.current_thread(), *other_holders)
            self.stalled = call
            try:
                with self._slow(call):
                    if not on_loop():
                        running = tuple(self.device.pending)
                        self.device.flush()
                        self.device.run_until(lambda: all(op.ended for op in running))
                    yield
            finally:
                self.stalled = None

    def release_events(self, events):
        for event in events:
            self._release_event(event)

    def _release_event(self, event):
        with self.fake.changed:
            if event not in self.events:
                self.fake.violate("double release of an event")
            self.events.discard(event)
            if on_loop() and self.stalled:
                self.fake.violate(f"releasing an event stalls the loop, during {self.stalled}")
            if on_loop() and not event.op.ended and event.op.name in ("upload", "download"):
                self.fake.violate("releasing an unfinished transfer's event stalls the loop")
            self._check_gate("releasing an event", "loop", threading.current_thread())

    # Objects

    def _create(self, call, thing):
        self._check_alive(call)
        self.fake.count(call)
        used = sum(getattr(other, "cost", 0) for other in (thing, *self.objects))
        if getattr(thing, "cost", 0) and used > self.fake.capacity:
            raise failure(call, FAULTS["memory"])
        self.objects[thing] = None
        return thing

    def create_buffer(self, nbytes):
        with self.fake.changed:
            if not nbytes:
                self.fake.violate("a buffer of no bytes")
            return self._create("create_buffer", FakeMemory(nbytes))

    def share_array(self, array):
        self.fake.violate("share_array, though the device shares no memory with the host")

    def create_image(self, spec, backing):
        nbytes = math.prod(spec.shape) * spec.channels * spec.dtype.itemsize
        with self._gated("create_image", *[backing.memory] if backing else []):
            return self._create("create_image", FakeMemory(nbytes, spec, backing))

    def image_formats(self, kind):
        dtypes = map(np.dtype, ("u1", "u4", "i4", "f4"))
        return set(itertools.product(dtypes, (1, 2, 4), [False]))

    def create_sampler(self, normalized, addressing, filter):
        with self._gated("create_sampler"):
            return self._create("create_sampler", Thing("sampler"))

    def create_queue(self, device, out_of_order, profiling):
        is_gated = on_loop() and not self.makes_queues_slowly
        with self._gated("create_queue") if is_gated else self._slow("create_queue"):
            return self._create("create_queue", FakeQueue(device, out_of_order, profiling))

    def pin(self, host):
        with self._exclusive("pin"):
            if any(np.shares_memory(host, pin.host) for pin in self._pins()):
                self.fake.violate("memory is pinned twice")
            return self._create("pin", Thing("pin", host=host))

    def _pins(self):
        return [thing for thing in self.objects if thing.kind == "pin"]

    def compile(self, source):
        with self._slow("compile"):
            self.fake.count("compile")
        names = re.findall(r"__kernel void (\w+)", source.text)
        if unknown := [name for name in names if name not in KERNELS]:
            raise BuildError(f"the fake has no kernels {unknown}", "error: unknown kernel")
        limits = ((0, 0, 0), [1024] * len(self.devices), [0] * len(self.devices))
        infos = [
            KernelInfo(name, name, KERNELS[name].declarations, *limits, KERNELS[name].private_bytes)
            for name in names
        ]
        return Compiled(infos, [], "", source.options)

    def load(self, compiled):
        with self._exclusive("load"):
            program = Thing("program")
            program.kernels = [
                Thing("kernel", name=info.name, program=program, cold=self._cold_devices(info))
                for info in compiled.kernels
            ]
            return self._create("load", program)

    def copy_kernel(self, kernel):
        with self._slow("copy_kernel"):
            self._check_gate("copy_kernel", "loop", threading.current_thread())
            self._check_alive("copy_kernel", kernel.program)
            fields = {"name": kernel.name, "program": kernel.program, "cold": kernel.cold}
            return self._create("copy_kernel", Thing("kernel", **fields))

    def _cold_devices(self, info):
        is_cold = info.private_bytes > STACK or KERNELS[info.name].prints
        return set(range(len(self.devices)) if is_cold else ())

    def release(self, handle):
        with self.fake.changed:
            if handle not in self.objects:
                self.fake.violate(f"double release of a {handle.kind}")
            for op in self.device.using(handle):
                self.fake.violate(f"release of a {handle.kind} under the running {op.name}")
            with self._exclusive("release"):
                self.objects.pop(handle, None)
                self.fake.count("release")

    def close(self, events):
        with self._exclusive("close"):
            if self.closed:
                self.fake.violate("double release of a context")
            self.release_events(events)
            if self.events:
                self.fake.violate(f"{len(self.events)} events are unreleased at close")
            for thing in self.objects:
                if thing.kind not in ("queue", "pin") and thing not in self.fake.accounted:
                    self.fake.violate(f"a {thing.kind} is unreleased at close, and not in the pool")
            self.closed = True
            self.objects.clear()
            self.fake.count("close")

    def abandon(self, events):
        """Nothing of the fake's keeps a process from exiting."""

    # Commands

    def _enqueue(self, call, name, queue, work, touches, uses=(), after=()):
        uses = [queue, *uses, *[touch.memory for touch in touches if touch.memory]]
        self._check_alive(call, *uses)
        if queue.pending >= QUEUE_DEPTH:
            if on_loop():
                self.fake.violate(f"{call} stalls the loop: {queue.pending} are pending in a queue")
            else:
                self.device.flush(queue)
                self.device.run_until(lambda: queue.pending < QUEUE_DEPTH)
        op = Op(name, queue, work, touches, [event.op for event in after], uses)
        op.doomed = call != "user" and self.fake.count(call)
        self.device.add(op)
        return op

    def _track(self, op, events):
        op.is_tracked = events is not None
        if op.is_tracked:
            self.events.add(event := FakeEvent(self, op))
            events.append(event)

    def _touch(self, memory, box, writes):
        try:
            return Touch(memory.box(box), writes, memory.root)
        except (TypeError, ValueError):
            self.fake.violate(f"{box} is outside a {memory.kind} of {memory.bytes.size} bytes")
            raise

    def launch(self, kernel, values, grid, queue, events):
        definition = KERNELS[kernel.name]
        is_cold = queue.device in kernel.cold or definition.prints
        with self._exclusive("launch", "loop") if is_cold else self._gated("launch"):
            args, touches, uses = [], [], [kernel.program]
            for value, declared, writes in zip(
                values, definition.declarations, definition.writes, strict=True
            ):
                if isinstance(value, bytes):
                    value = np.frombuffer(value, SCALARS[declared.type_name])[0]
                elif isinstance(value, Thing):
                    uses.append(value)
                elif isinstance(value, ImageSlot):
                    uses.append(value := value.memory)
                    value, root = value.pixels(), value.root
                    touches.append(Touch(value.view(np.uint8), writes, root))
                elif isinstance(value, (FakeMemory, Window)):
                    dtype = SCALARS[declared.type_name]
                    touches.append(self._items(value, grid, dtype.itemsize, writes))
                    value = touches[-1].view.view(dtype)
                args.append(value)

            def work():
                return definition.function(*args)

            self._track(self._enqueue("launch", kernel.name, queue, work, touches, uses), events)
            if not definition.prints:
                kernel.cold.discard(queue.device)
            elif not on_loop():
                op = queue.last
                self.device.flush(queue)
                self.device.run_until(lambda: op.ended)

    def _items(self, value, grid, itemsize, writes):
        """Return the part of a pointer's memory that has one element for each work-item."""
        window = value if isinstance(value, Window) else Window(value, 0, value.bytes.size)
        start, nbytes = (grid[2] or [0])[0] * itemsize, math.prod(grid[0]) * itemsize
        if window.offset % ALIGNMENT or start + nbytes > window.nbytes:
            self.fake.violate(f"a launch over {grid} cannot use {window}")
        return self._touch(window.memory, Box(window.offset + start, nbytes), writes)

    def copy(self, dst, to, src, at, queue, events):
        with self._gated("copy", dst, src):
            target, source = self._touch(dst, to, True), self._touch(src, at, False)
            if None not in (dst.format, src.format) and dst.format != src.format:
                self.fake.violate("a copy between images of two formats")
            if to.extent != at.extent or np.shares_memory(target.view, source.view):
                self.fake.violate(f"a copy from {at} to {to} overlaps, or changes its extent")

            def work():
                target.view[...] = source.view

            op = self._enqueue("copy", "copy", queue, work, [target, source], [dst, src])
            self._track(op, events)

    def _filling(self, memory, box, pattern):
        if box.repeats or box.offset % len(pattern) or box.width % len(pattern):
            self.fake.violate(f"{box} cannot be filled with {len(pattern)} bytes")
        target = self._touch(memory, box, True)

        def work():
            target.view.reshape(-1, len(pattern))[...] = np.frombuffer(pattern, np.uint8)

        return work, [target]

    def fill(self, memory, box, pattern, queue, events):
        with self._gated("fill"):
            op = self._enqueue("fill", "fill", queue, *self._filling(memory, box, pattern))
            self._track(op, events)

    def _moving(self, call, memory, box, host, up, queue):
        """Return the arguments of `_enqueue` for a transfer."""
        ours = self._touch(memory, box, up)
        theirs = Touch(host.reshape(ours.view.shape), not up)
        name = "upload" if up else "download"
        pins = [pin for pin in self._pins() if lies_within(host, pin.host)]
        if not pins:  # even on a worker, NVIDIA's own staging blocks all launches
            self.fake.violate(f"{call} of unpinned host memory")
        before = theirs.view.copy()

        def work():
            if not np.array_equal(theirs.view, before):
                self.fake.violate(f"host memory changed under a running {name}")
            np.copyto(*(ours.view, theirs.view) if up else (theirs.view, ours.view))

        return call, name, queue, work, [ours, theirs], [memory, *pins]

    def start_transfer(self, memory, box, host, up, queue, events):
        with self._gated("start_transfer"):
            array = host.array[: box.nbytes]
            op = self._enqueue(*self._moving("start_transfer", memory, box, array, up, queue))
            self._track(op, events)

    def transfer(self, memory, box, host, up, queue):
        with self._slow("transfer"):
            op = self._enqueue(*self._moving("transfer", memory, box, host, up, queue))
            self.device.flush(queue)
            self.device.run_until(lambda: op.ended)
            self.device.wait(op)
            self._outcome(op)

    def mark(self, queue):
        with self._gated("mark"):
            self._track(self._enqueue("mark", "marker", queue, bool, []), events := [])
            return events[0]

    def follow(self, queue, ours, theirs=()):
        with self._gated("follow"):
            if not self.events.issuperset(ours):
                self.fake.violate("use after release: a barrier behind an event")
            op = self._enqueue("follow", "barrier", queue, bool, [], after=[*theirs, *ours])
            self._track(op, None)

    def flush(self, queue):
        with self._gated("flush", queue):
            self.fake.count("flush")
            self.device.flush(queue)

    def finish(self, queue):
        with self._slow("finish"):
            self._check_alive("finish", queue)
            self.fake.count("finish")
            ours = [op for op in self.device.pending if op.queue is queue]
            self.device.flush(queue)
            self.device.run_until(lambda: all(op.ended for op in ours))
            if self.fake.was_reset:
                raise failure("finish", FAULTS["resources"])
            self.device.see_queue(queue)
            for op in ours:
                self.device.wait(op)

    def is_done(self, event):
        with self.fake.changed:
            op = event.op
            if on_loop() and event not in self.events:  # The watcher may come a moment too late.
                self.fake.violate("use after release: the status of an event")
            if not (op.ended or (self.fake.sluggish and on_loop())):
                for _ in range(self.fake.random.choice((0, 0, 1, 1, 2, 8))):
                    self.device.step()
            if op.ended:
                self._outcome(op)
            return op.ended

    def acknowledge(self, events):
        with self.fake.changed:
            if not self.events.issuperset(events):
                self.fake.violate("use after release: a wait for an event")
            for event in events:
                if not event.op.ended:
                    self.fake.violate("a wait for a running command, which blocks the loop")
                self.device.wait(event.op)
            for event in events:
                self._outcome(event.op)

    def check_acknowledged(self, event):
        """The package is about to hand out the results of a command that has succeeded."""
        with self.fake.changed:
            if event.op.ended and not self.fake.lost and self.device.is_unwaited(event.op):
                self.fake.violate("downloaded data is used, though nothing has waited for it")

    def _outcome(self, op):
        self.fake.check_device("reading a command's status")
        self.device.see(op)
        if op.failed:
            raise failure("the command", FAULTS["status"])

    def times(self, event):
        if not (event.op.ended and event.op.queue.profiling):
            self.fake.violate("times of a command that has not ended, or was not profiled")
        return event.op.times

    # Users' objects. The fake has no pyopencl objects to give, and so takes none.

    def cl_context(self):
        return self

    def cl_queue(self, handle):
        return handle

    cl_buffer = cl_image = cl_sampler = cl_queue

    def cl_event(self, event):
        return event or Thing("event")

    def owns_event(self, event):
        return False

    def local_size(self, thing):
        return None

    def share_buffer(self, thing):
        raise InvalidArgumentError(f"{thing!r} belongs to another OpenCL context")

    share_queue = share_buffer

    def lend(self, window, shape, dtype, queue):
        with self._gated("lend") if self.has_lent else self._slow("lend"):
            self._check_gate("lend", "loop", threading.current_thread())
            self.has_lent = True
            self._check_alive("lend", queue, *[window.memory] if window.nbytes else [])
            self.fake.count("lend")
            return Lent(self, window, dtype, queue)

    def fill_for_user(self, window, pattern, queue):
        with self.fake.changed:
            box = Box(window.offset, window.nbytes)
            filling = self._filling(window.memory, box, pattern)
            return FakeEvent(self, self._enqueue("user", "fill", queue, *filling))

    def disarm(self, array):
        array.queue = None
        return array.events
