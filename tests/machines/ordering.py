"""Rules that call commands, hold them up, wait for them and cancel them."""

import functools

import anyio
import numpy as np
import pyopencl as cl
from hypothesis import strategies as st

from aclasync import InvalidObjectStateError

from ..fake import KERNELS
from ..helpers.host_tasks import Gate
from ..helpers.waiting import until
from .machine import OUT_OF_ORDER, WIDTH, Machine, forms, numbers, pick, picks, places, step
from .model import OVERWRITE, READ, UPDATE, Op, Use
from .world import has_ended, state_of

_KINDS = [
    *["bump", "add", "copy", "fill", "host task", "mix", "add_without_const", "first_row"],
    *["copy", "fill", "host task", "big_stack", "failure"],
]
_FOLLOWS = [None, None, None, None, "an event", "a user event"]
# Its kind, its queue, the shape of its operands, where they are, and what it waits for.
calls = st.tuples(st.sampled_from(_KINDS), picks, forms, places, places, st.sampled_from(_FOLLOWS))
bursts = st.lists(calls, max_size=4)
_MAX_BLOCKERS = 5


def assign(target, value):
    target[...] = value


async def _keep_open(op, leave):
    op.granted = op.is_open = True
    try:
        await leave.wait()
    finally:
        op.is_open = False


class Commands(Machine):
    """Calls to a queue, each with its counterpart in the model."""

    def call_all(self, burst):
        for kind, queue, form, target, source, follows in burst:
            queue = pick(self.queues(), queue)
            if kind == "failure" and self.can_crash and source[0] % 2:
                kind = "crash"
            if kind in KERNELS and self.has_driver:
                made = self._launch(kind, form if isinstance(form, int) else 6, target, source)
            elif kind in ("copy", "fill"):
                made = self._copy(form, target, source if kind == "copy" else None)
            else:
                made = self.host_task(form, target, source, fails=kind == "failure")
            if made is not None:
                self.submit(queue, *made, follows, source[0])

    def submit(self, queue, op, call, follows=None, number=0):
        """Make the call, which is ``call(real_queue, wait_for=...)``."""
        world = self.world
        op.queue, op.owner, op.caller = queue, queue.scope, queue.scope
        op.holds.add(queue)
        wait_for = []
        if follows == "an event":
            others = [other for other in world.history.ops if other.event is not None]
            op.after = [pick(others, number)] if others else []
            wait_for = [other.event for other in op.after]
        elif follows and self.has_pyopencl and op.release is None:
            wait_for = [user := cl.UserEvent(world.root.real.cl_context)]
            complete = cl.command_execution_status.COMPLETE
            op.release, op.external = functools.partial(user.set_status, complete), True
        try:
            op.event = call(queue.real, wait_for=wait_for)
        except InvalidObjectStateError as error:
            world.check_refusal(op, error)
            if op.release is not None:
                world.release(op)
        else:
            world.history.add(op)

    def _launch(self, name, length, target, source):
        program = pick(self.usable("program"), target[0])
        image = pick([r for r in self.usable("image") if r.real.ndim == 2], source[0])
        sampler = pick(self.usable("sampler"), source[0])
        if name == "first_row" and not (image and sampler):
            name = "add_without_const"
        length = min(length, WIDTH) if name == "first_row" else length
        y = self.operand(length, target, UPDATE, for_kernel=True)
        if program is None or y is None:
            return None
        k, effect = np.uint32(self.world.serial()), KERNELS[name].function
        is_loose = name == "add_without_const" and source[0] % 2
        x = self.operand(length, source, UPDATE if is_loose else READ, for_kernel=True)
        if x.use.overlaps(y.use):  # work-items would race, unless each has one element of both
            x = self.operand(length, target, UPDATE if is_loose else READ, for_kernel=True)
        holds = {program}
        if name == "first_row":
            pixels = Use(image, np.arange(image.real.size), READ)
            if pixels.overlaps(y.use):
                return None
            args, uses = [image.real, sampler.real, y.real], [pixels, y.use]
            effect = lambda image, y: assign(y, image[:length])  # noqa: E731
            holds.add(sampler)
        elif name == "crash":
            args, uses = [y.real], [y.use]
        elif name == "mix":
            args, uses = [x.real, y.real, y.real], [x.use, y.use, y.use]
        elif name in ("bump", "big_stack"):
            args, uses, effect = [y.real, k], [y.use], functools.partial(effect, k=k)
        else:
            first = x.real if is_loose or name == "add" else x.real.readonly()
            args, uses, effect = [first, y.real, k], [x.use, y.use], functools.partial(effect, k=k)
        scratch = sum(4 * length for use in uses if use.lo % WIDTH)
        op = Op(name, uses, effect, holds, broken=name == "crash" and length > 0, scratch=scratch)
        kernel = program.real[name]
        return op, lambda queue, **more: queue.launch(kernel, *args, global_size=length, **more)

    def _copy(self, form, target, source):
        """Return a copy, or a fill if there is no source."""
        if (y := self.operand(form, target, OVERWRITE)) is None:
            return None
        if source is None:
            k = self.world.serial()
            op = Op("fill", [y.use], lambda y: assign(y, k))
            return op, lambda queue, **more: queue.fill(y.real, k, **more)
        x = self.operand(form, source, READ)
        op = Op("copy", [y.use, x.use], assign, scratch=y.real.nbytes * self.has_driver)
        return op, lambda queue, **more: queue.copyto(y.real, x.real, **more)

    def host_task(self, form, target, source, *, fails=False, gated=False, writes=True):
        if (x := self.operand(form, source, READ)) is None:
            return None
        outputs = [self.operand(form, target, UPDATE)] * writes
        k = np.uint32(self.world.serial())

        def effect(x, *outputs):
            for y in outputs:
                y[...] = 7 * y + x + k

        def task(*arrays):
            op.inputs = [array.copy() for array in arrays]
            gate(*arrays)
            if fails:
                raise op.error

        op = Op("host task", [x.use, *[y.use for y in outputs]], effect, broken=fails)
        op.error = self.world.boom() if fails else None
        gate = Gate(effect)
        if gated:
            op.release = gate.open
        else:
            gate.open()
        operands = {"reads": [x.real], "writes": [y.real for y in outputs]}
        return op, lambda queue, **more: queue.run_host(task, **operands, **more)

    def has_room_for_blocker(self):
        return len(self.world.history.blockers()) < _MAX_BLOCKERS

    @step(burst=st.lists(calls, min_size=1, max_size=6))
    async def call_commands(self, burst):
        self.call_all(burst)
        return True

    @step(
        queue=picks,
        where=st.tuples(forms, places, places),
        kind=st.sampled_from(["writes", "writes", "only reads", "fails"]),
        burst=bursts,
    )
    async def hold_with_a_gate(self, queue, where, kind, burst):
        made = self.host_task(
            *where, fails=kind == "fails", gated=True, writes=kind != "only reads"
        )
        if made is not None and self.has_room_for_blocker():
            self.submit(pick(self.queues(), queue), *made)
        self.call_all(burst)
        return True

    @step(
        form=forms,
        place=places,
        mode=st.sampled_from(["rw", "r", "w"]),
        how=st.sampled_from(["async with", "unmap", "borrow"]),
        burst=bursts,
    )
    async def hold_with_a_map(self, form, place, mode, how, burst):
        world = self.world
        form = WIDTH if how == "borrow" and isinstance(form, tuple) else form
        part = self.operand(form, place, READ if mode == "r" else UPDATE)
        if part is None or not self.has_room_for_blocker():
            return
        leave, k = anyio.Event(), world.serial()
        effect = None if mode == "r" else lambda array: assign(array, k)
        op = Op(f"{mode} map", [part.use], effect, release=leave.set, is_map=True)
        is_aligned = not part.use.lo % WIDTH
        can_borrow = self.has_driver and hasattr(part.real, "borrow") and part.real.size
        if how == "borrow" and can_borrow and (is_aligned or world.limit is None):
            op.name = f"{mode} borrow"
            call = functools.partial(self._borrow, op, part.real, mode, k, leave)
        else:
            call = functools.partial(self._map, op, part.real, mode, how, leave)
        await world.start(op, call)
        await world.settle()
        self.call_all(burst)

    async def _map(self, op, real, mode, how, leave):
        async def use(array):
            op.inputs = [array.copy()]
            assert array.flags.writeable == (mode != "r")
            if op.effect is not None:
                op.effect(array)
            await _keep_open(op, leave)

        if how == "unmap":
            array = await real.map(mode)
            try:
                await use(array)
            finally:
                await real.unmap(array)
        else:
            async with real.map(mode) as array:
                await use(array)
        assert not array.flags.writeable
        if (resource := op.uses[0].resource).imported is None and resource.backing is None:
            resource.kept.append(array)

    async def _borrow(self, op, real, mode, k, leave):
        async with real.borrow(mode) as array:
            op.scratch = real.nbytes if op.uses[0].lo * 4 % self.alignment else 0
            if mode != "r":
                self.fill_as_a_library(array, k, array.queue)
            await _keep_open(op, leave)

    def fill_as_a_library(self, array, value, queue):
        """Enqueue a fill, and tell the array nothing of it."""
        if self.has_pyopencl:
            buffer, pattern = array.base_data, np.uint32(value)
            cl.enqueue_fill_buffer(queue, buffer, pattern, array.offset, array.nbytes)
        else:
            array.fill_on(queue, value)

    @step(outer=places, inner=places, burst=bursts)
    async def borrow_two_at_once(self, outer, inner, burst):
        """The inner one is written through the outer one's queue, which may be another scope's."""
        world, history = self.world, self.world.history
        await world.settle()
        x, y = (self.operand(WIDTH, (n, 0), UPDATE, for_kernel=True) for n, _ in (outer, inner))
        if not self.has_driver or x is None or x.use.memory is y.use.memory:
            return
        for part in (x, y):
            if history.holding(*part.use.resource.parts) or part.use.memory.invalid.any():
                return
        k = world.serial()
        async with x.real.borrow("r") as first:
            async with y.real.borrow() as second:
                self.fill_as_a_library(second, k, first.queue)
            contents = await y.real.read()
        assert (contents == k).all()
        caller = y.use.resource.scope
        history.add(Op("borrow", [y.use], lambda array: assign(array, k), caller=caller))
        history.pending.pop()
        self.call_all(burst)

    @step(number=picks, burst=st.lists(calls, max_size=2))
    async def release_a_holder(self, number, burst):
        """Open a gate, end a map or complete a user event, whether or not its turn has come."""
        ops = [op for op in self.world.history.pending if op.release is not None]
        if ops:
            self.world.release(pick(ops, number))
        self.call_all(burst)


class Transfers(Commands):
    """Reads, writes and waits, as concurrent tasks."""

    @step(form=forms, place=places, into=st.sampled_from([None, "strided", "pinned"]))
    async def read(self, form, place, into):
        if source := self.operand(form, place, READ):
            out = into and await self._host_array(source.real.shape, into)
            await self.start_read(source, out)
        return True

    @step(form=forms, place=places, kind=st.sampled_from(["plain", "strided", "pinned"]))
    async def write(self, form, place, kind):
        if target := self.operand(form, place, OVERWRITE):
            await self._start_write(target, await self._host_array(target.real.shape, kind))
        return True

    async def _host_array(self, shape, kind):
        if kind == "pinned":
            return await self.world.root.real.empty_pinned(shape, np.uint32)
        return np.zeros(shape, ">u4")[::-1] if kind == "strided" else np.zeros(shape, np.uint32)

    async def _start_write(self, target, array):
        array[...] = contents = numbers(array.shape, self.world.serial())
        op = Op("write", [target.use], lambda y: assign(y, contents))
        await self.world.start(op, lambda: target.real.write(array), lambda: array.fill(0xDEAD))
        return op

    @step(number=picks, burst=bursts)
    async def cancel_a_task(self, number, burst):
        """Cancel a read, a write or a map that is held, or the block of a map that is open."""
        world = self.world
        await world.settle()
        if op := pick([op for op in world.history.pending if op.task is not None], number):
            op.task.cancel_scope.cancel()
            op.release = None if op.granted else op.release
            if world.is_calm:
                while not (op.granted or op.task.done):
                    await anyio.lowlevel.checkpoint()
                self.call_all(burst)

    @step(form=forms, place=places, burst=bursts, later=bursts)
    async def cancel_a_write_in_the_middle(self, form, place, burst, later):
        """Commands that follow a withdrawn write must still follow those before it."""
        world = self.world
        await world.settle()
        if target := self.operand(form, place, OVERWRITE):
            op = await self._start_write(target, np.zeros(target.real.shape, np.uint32))
            self.call_all(burst)
            await world.settle()
            if op in world.history.pending:
                op.task.cancel_scope.cancel()
                await world.settle()
            self.call_all(later)

    @step(form=forms, place=places, turns=st.integers(0, 4), pinned=st.booleans())
    async def cancel_a_write_that_may_have_begun(self, form, place, turns, pinned):
        world, history = self.world, self.world.history
        await world.settle()
        target = self.operand(form, place, OVERWRITE)
        if target is None or history.holding(*target.use.resource.parts):
            return
        if target.use.memory.invalid.any():
            return
        array = await self._host_array(target.real.shape, "pinned" if pinned else "plain")
        array[...] = new = numbers(array.shape, world.serial())

        async def write(task):
            await target.real.write(array)

        task = await world.spawn(write, lambda task: array.fill(0xDEAD))
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        task.cancel_scope.cancel()
        await until(lambda: task.done)
        assert task.error is None
        if not task.cancel_scope.cancelled_caught or np.array_equal(await target.real.read(), new):
            caller = target.use.resource.scope
            history.add(Op("write", [target.use], lambda y: assign(y, new), caller=caller))
            history.pending.pop()
        await self.start_read(self.operand(form, place, READ))

    @step(number=picks, cancelled=st.booleans())
    async def await_an_event(self, number, cancelled):
        world = self.world
        op = pick([op for op in world.history.ops if op.event is not None], number)
        if op is None:
            return

        def then(task):
            if task.cancel_scope.cancelled_caught:
                return
            assert has_ended(op)
            world.observe()
            if state_of(op.event) == "withdrawn":
                assert isinstance(task.error, InvalidObjectStateError)
            else:
                world.check_outcome(op, task.error)

        task = await world.spawn(lambda task: op.event.wait(), then)
        world.waits[task] = lambda: (cancelled or has_ended(op)) and op
        if cancelled:
            task.cancel_scope.cancel()

    @step(number=picks, swap=st.sampled_from([None, "in order", "out of order"]))
    async def finish_or_swap_a_queue(self, number, swap):
        world = self.world
        queue = pick(self.queues(), number)
        ops = world.history.holding(queue)

        async def call(task):
            if not (swap and self.has_pyopencl):
                return await queue.real.finish()
            flags = OUT_OF_ORDER if swap == "out of order" and self.can_reorder else 0
            context, device = world.root.real.cl_context, queue.real.cl_device
            await queue.real.set_cl_queue(ours := cl.CommandQueue(context, device, flags))
            assert queue.real.cl_queue == ours

        def then(task):
            world.observe()
            assert all(map(has_ended, ops)), f"{queue} did not wait for all of {ops}"
            if task.error is not None and queue.usable:
                assert any(op.fails and op.queue is queue for op in world.history.ops), task.error

        task = await world.spawn(call, then)
        world.waits[task] = lambda: all(map(has_ended, ops)) and queue
