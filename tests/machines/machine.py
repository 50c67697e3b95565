"""What every machine has: a context on a live loop, operands to choose from, and the last audit."""

import contextlib
import functools
import logging
from typing import Any, NamedTuple

import anyio
import numpy as np
import pyopencl as cl
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from aclasync import Context, Target
from aclasync._backend import protocol as _backend
from aclasync._commands import event
from aclasync._core import hazards as _hazards
from aclasync._engine import lanes as _lanes
from aclasync._engine import loop
from aclasync._memory import bounce, moves
from aclasync._memory import pinned as _pinned
from aclasync._memory import transfer as _transfer
from aclasync._recordings import portions, running, script
from aclasync._runtime import runtime

from ..fake import SOURCE, fake_driver
from ..helpers.device import DEVICE, IS_CPU_DEVICE, IS_POCL
from ..helpers.waiting import until
from .model import CLOSED, DOOMED, OPEN, READ, Memory, Op, Scope, Use
from .sharing import Sharing
from .world import PATIENCE, World

WIDTH = 128  # so that a row starts on every device's alignment, and no other cut does on all
ROW_BYTES = 4 * WIDTH
LIMIT = 16 * ROW_BYTES
OUT_OF_ORDER = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE

picks = st.integers(0, 5)
# How many elements in a run, or the rows and columns of a rectangle.
forms = st.sampled_from([WIDTH, 2 * WIDTH, 6, WIDTH + 6, (2, 6), (2, WIDTH - 1), 0])
# Which tensor or image, and where in it.
places = st.tuples(picks, st.sampled_from([0, WIDTH, 3, WIDTH - 3, 2 * WIDTH]))


class Operand(NamedTuple):
    real: Any
    use: Use


def step(**strategies):
    """Make a rule of an async method. It may return true to leave its work in flight."""

    def decorate(method):
        @functools.wraps(method)
        def run(self, **arguments):
            self.call(functools.partial(self.perform, method, arguments))

        return rule(**strategies)(run)

    return decorate


def pick(choices, number):
    """Choose among things that change from run to run, the youngest first."""
    return choices[-1 - number % len(choices)] if choices else None


def numbers(shape, seed):
    return (np.arange(np.prod(shape), dtype=np.uint32) + np.uint32(1000 * seed)).reshape(shape)


class Machine(RuleBasedStateMachine):
    """``flavour`` is "device", "staged", "cpu" or "fake"."""

    limits = st.sampled_from([None, None, LIMIT])

    def __init__(self, portal, flavour):
        super().__init__()
        self.portal = portal
        self.flavour = flavour
        self.has_driver = flavour != "cpu"
        self.has_pyopencl = flavour in ("device", "staged")
        self.shares_memory = flavour == "cpu" or (flavour == "device" and IS_CPU_DEVICE)
        self.alignment = DEVICE.mem_base_addr_align // 8 if self.has_pyopencl else ROW_BYTES
        self.can_reorder = not self.has_pyopencl or bool(DEVICE.queue_properties & OUT_OF_ORDER)
        self.world = None
        self.is_sound = True
        self._exits = contextlib.ExitStack()

    def call(self, function):
        try:
            self.portal.start_task_soon(function).result(3 * PATIENCE)
        except BaseException:
            self.is_sound = False
            raise

    async def perform(self, method, arguments):
        if await method(self, **arguments) and self.world.is_calm:
            self.world.observe()
        else:
            await self.world.settle()

    @initialize(
        options=st.fixed_dictionaries(
            {
                "devices": st.sampled_from([1, 2]),
                "nested": st.booleans(),
                "cramped": st.booleans(),
                "on_error": st.sampled_from([False, False, True]),
                "turn": st.sampled_from([0, 1e6]),
                "seed": st.integers(0, 255),
            }
        ),
        data=st.data(),
    )
    def open_context(self, options, data):
        limit = data.draw(self.limits, label="memory_limit")
        self.devices = options["devices"]
        self.sharing = Sharing(options["seed"])
        # Calls that share a mark fail together, which the model does not follow.
        self.can_crash = self.flavour == "fake" and options["seed"] % 3 > 0
        if self.flavour == "fake":
            kind = {"devices": self.devices, "markers_tell_failures": not self.can_crash}
            self._exits.enter_context(fake_driver(seed=options["seed"], **kind))
        patch = self._exits.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(loop, "TURN", options["turn"])
        if options["seed"] % 2:  # The rules keep every event, and so each call would get a mark.
            patch.setattr(event, "ref", lambda _: _lanes.NO_EVENT)
        if options["cramped"]:
            self._shrink_thresholds()
        self._tasks = self._exits.enter_context(self._task_group())
        self.call(functools.partial(self._open, limit, options["nested"], options["on_error"]))

    def _shrink_thresholds(self):
        """Send small tensors and short programs down the paths of large and long ones."""
        patch = self._exits.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(_transfer, "INLINE", ROW_BYTES)
        patch.setattr(_transfer, "INLINE_ALONE", 2 * ROW_BYTES)
        patch.setattr(_transfer, "PIECE", ROW_BYTES // 2)
        patch.setattr(moves, "PIECE", ROW_BYTES // 2)
        patch.setattr(_pinned, "RECYCLED_FROM", ROW_BYTES)
        patch.setattr(script, "RECYCLED_FROM", ROW_BYTES)
        patch.setattr(bounce, "RECYCLED_FROM", ROW_BYTES)
        patch.setattr(bounce, "INLINE", ROW_BYTES)
        patch.setattr(running, "INLINE", ROW_BYTES)
        patch.setattr(portions, "_AHEAD", 1)
        patch.setattr(runtime, "SHARE", 2)
        patch.setattr(_lanes, "MAX_LANES", 2)
        patch.setattr(_hazards, "_SLACK", 0)
        patch.setattr(_hazards, "MANY", 1)
        patch.setattr(_backend, "LARGEST_FILL", ROW_BYTES)

    @contextlib.contextmanager
    def _task_group(self):
        async def hold(task_status):
            async with anyio.create_task_group() as tasks:
                task_status.started(tasks)
                await anyio.sleep_forever()

        async def stop():
            self.world.release_all()
            tasks.cancel_scope.cancel()
            await until(lambda: self.world.root.task.done)

        _, tasks = self.portal.start_task(hold)
        yield tasks
        self.portal.start_task_soon(stop).result(3 * PATIENCE)

    async def _open(self, limit, nested, on_error):
        options = {"memory_limit": limit, "close_timeout": 2 * PATIENCE, "mode": "fast_start"}
        options["backlog"] = self.sharing.backlog
        if self.flavour == "cpu":
            options["target"], self.devices = Target.CPU, 1
        elif self.has_pyopencl:
            options["device"] = (
                DEVICE.platform.get_devices()[: self.devices] if IS_POCL else [DEVICE]
            )
            self.devices = len(options["device"])
        coarse = self.devices > 1 and not self.shares_memory
        self.world = world = World(self._tasks, limit=limit, nested=nested, coarse=coarse)
        logger = logging.getLogger("aclasync")
        logger.addFilter(world.note_log)
        self._exits.callback(logger.removeFilter, world.note_log)
        context = Context(**options, on_error=world.see if on_error else None)
        await world.open(world.root, lambda: context)
        await until(lambda: world.root.state or world.faults)
        world.observe()
        await self.add_tensor(world.root, 3)
        if self.has_driver:
            world.add("program", await context.build(SOURCE), world.root)
        reserve = 4 * ROW_BYTES if limit else 0
        child = await self.add_scope(world.root, reserve, self.devices - 1, self.sharing.priority())
        await self.add_tensor(child, 2)
        await self.add_scope(child, priority=self.sharing.priority())

    def teardown(self):
        with self._exits:
            if self.world is not None and self.is_sound:
                self.call(self._close)

    async def _close(self):
        world, root = self.world, self.world.root
        await world.settle()
        world.release_all()
        await world.settle()
        for resource in self.arrays():
            await self.audit(resource)
        for scope in reversed(root.family()[1:]):
            if scope.state in (None, OPEN):
                world.end(scope, "normally" if scope.state else "from outside")
                await world.settle()
        for resource in root.resources:  # what is still held closes last, out of its turn
            if any(r.retains for r in (resource, *world.dependents_of(resource))):
                resource.state = DOOMED
        world.end(root, "normally")
        await until(lambda: root.task.done)
        world.observe()
        assert [resource for resource in world.resources if resource.state != CLOSED] == []
        left = root.real.statistics()
        assert (left.live_resources, left.pending_commands, left.open_scopes) == (0, 0, 0)
        assert (left.bytes_in_use, left.bytes_pooled, left.bytes_pinned) == (0, 0, 0)

    async def audit(self, resource):
        """Read every stretch that the model has as valid, and every other one."""
        invalid = resource.memory.invalid[: resource.real.size]
        if resource.kind == "tensor":
            cuts = [0, *np.flatnonzero(np.diff(invalid)) + 1, invalid.size]
            parts = [(b - a, a) for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
        else:
            parts = [(WIDTH, start) for start in range(0, invalid.size, WIDTH)]
        for length, start in parts:
            await self.start_read(self.part(resource, int(length), int(start), READ))
        await self.world.settle()

    async def start_read(self, source, out=None):
        op = Op("read", [source.use])

        async def read():
            result = await source.real.read(out)
            op.inputs = [result.copy()]
            if out is None and self.world.serial() % 2:  # the others' memory can be recycled
                self.world.keep(result)

        await self.world.start(op, read, None if out is None else lambda: self.world.keep(out))
        return op

    # Making things

    async def add_scope(self, parent, reserve=0, device=0, priority=None):
        world = self.world
        scope = Scope(f"scope {world.serial()}", parent, reserve, parent.sponsor())
        scope.priority = parent.priority if priority is None else priority
        if 0 < reserve <= scope.lender.reserved:
            world.line.append(scope)
        options = {"device": device % self.devices} if self.has_driver else {}
        make = functools.partial(
            parent.real.open_scope, reserve=reserve, name=scope.name, priority=priority, **options
        )
        await world.open(scope, make)
        await world.settle()
        return scope

    async def add_tensor(self, scope, rows):
        contents = numbers((rows, WIDTH), self.world.serial())
        real = await scope.real.upload(contents)
        return self.world.add(
            "tensor", real, scope, memory=Memory(contents, scope), charged=real.nbytes
        )

    # Choosing things

    def scopes(self):
        return [scope for scope in self.world.root.family() if scope.state == OPEN]

    def usable(self, *kinds):
        return [r for r in self.world.resources if r.usable and (r.kind in kinds or not kinds)]

    def arrays(self):
        return [resource for resource in self.usable() if resource.memory is not None]

    def queues(self):
        own = [scope.queue for scope in self.world.root.family() if scope.state]
        return [queue for queue in own if queue.usable] + self.usable("queue")

    def operand(self, form, place, mode, *, for_kernel=False):
        """Return a part of some tensor or image, of the shape ``form``, if any has one."""
        fits_image = not for_kernel and (form in (6, WIDTH) or isinstance(form, tuple))
        choices = [
            resource
            for resource in self.arrays()
            if resource.kind == "tensor"
            or (fits_image and (resource.real.ndim == 2 or isinstance(form, int)))
        ]
        resource = pick(choices, place[0])
        return resource and self.part(resource, form, place[1], mode)

    def part(self, resource, form, start, mode):
        real = resource.real
        index = np.arange(real.size).reshape(real.shape)
        row, column = divmod(start, WIDTH)
        if isinstance(form, tuple):
            row, column = min(row, len(index) - form[0]), min(column, WIDTH - form[1])
            key = np.s_[row : row + form[0], column : column + form[1]]
        elif resource.kind == "image" and real.ndim == 2:
            column = min(column, WIDTH - form)
            key = np.s_[min(row, len(index) - 1), column : column + form]
        else:
            start = min(start, real.size - form)
            key, index = np.s_[start : start + form], index.ravel()
            if resource.kind == "tensor":
                return Operand(real.reshape(-1)[key], Use(resource, index[key], mode))
        return Operand(real.region[key], Use(resource, index[key], mode))
