"""Rules that open and end scopes, and that make, hold, move and close resources."""

import contextlib
import functools

import anyio.lowlevel
import numpy as np
import pyopencl as cl
import pytest
import trio
from hypothesis import strategies as st

from aclasync import (
    InvalidArgumentError,
    InvalidObjectStateError,
    LeakError,
    OutOfMemoryError,
    UnsupportedConfigError,
)

from ..fake import SOURCE
from .machine import LIMIT, ROW_BYTES, WIDTH, numbers, pick, picks, step
from .model import CLOSED, DOOMED, DRAINING, OPEN, Memory
from .ordering import Commands, bursts
from .world import Boom

_MAX_SCOPES = 7
_MAX_ARRAYS = 6
rows = st.sampled_from([2, 3, 4])
endings = st.sampled_from(["by error", "normally", "by its cancel scope", "from outside"])


class Scopes(Commands):
    """Scopes and queues: where commands come from, and what withdraws them."""

    @step(parent=picks, reserve=st.sampled_from([0, 2, 5, 9, 17]), device=picks, burst=bursts)
    async def open_scope(self, parent, reserve, device, burst):
        await self.world.settle()
        await self.apply_for_scope(pick(self.scopes(), parent), reserve, device)
        self.call_all(burst)

    async def apply_for_scope(self, parent, reserve, device=0):
        world = self.world
        reserve *= ROW_BYTES if world.limit else 0
        if reserve > parent.sponsor().reserved and reserve > parent.room():
            with pytest.raises(OutOfMemoryError):
                await parent.real.open_scope(reserve=reserve).__aenter__()
        elif len(world.root.family()) < _MAX_SCOPES:
            ahead = world.contenders(parent.sponsor())
            scope = await self.add_scope(parent, reserve, device, self.sharing.priority())
            ahead = [other for other in ahead if other.priority >= scope.priority]
            if ahead and 0 < reserve <= scope.lender.reserved:
                assert scope.state != OPEN, f"{scope} overtook {ahead}"

    @step(number=picks, how=endings, burst=bursts)
    async def end_scope(self, number, how, burst):
        """The commands of ``burst`` are still in flight as it ends."""
        scope = pick(self.world.root.family()[1:], number)
        self.call_all(burst)
        if scope is not None:
            can_choose = scope.state == OPEN or how == "by its cancel scope"
            self.world.end(scope, how if can_choose else "from outside")

    @step(scope=picks, device=picks, out_of_order=st.booleans(), profiling=st.booleans())
    async def make_queue(self, scope, device, out_of_order, profiling):
        scope = pick(self.scopes(), scope)
        options = {"device": device % self.devices} if self.has_driver else {}
        options |= {"out_of_order": out_of_order and self.can_reorder, "profiling": profiling}
        self.world.add("queue", await scope.real.queue(**options), scope)
        return True


class Resources(Scopes):
    """Every kind of resource, from its making to its end."""

    async def _charge(self, scope, nbytes, make):
        """Return ``await make()``, or ``None`` if the model says that there is no room for it."""
        if nbytes <= scope.room():
            return await make()
        if not self._closing():  # or it might wait: see `allocate_what_is_coming_back`
            with pytest.raises(OutOfMemoryError):
                await make()
        return None

    def _closing(self):
        live = [resource for resource in self.world.resources if resource.state != CLOSED]
        scopes = [scope for scope in self.world.root.family() if scope.state == DRAINING]
        return [resource for resource in live if not resource.usable] + scopes

    @step(scope=picks, rows=rows, how=st.sampled_from(["upload", "zeros", "no memory"]))
    async def make_tensor(self, scope, rows, how):
        world, scope, shape = self.world, pick(self.scopes(), scope), (rows, WIDTH)
        if len(self.arrays()) >= _MAX_ARRAYS:
            return
        if how == "no memory":
            world.add("tensor", await scope.real.empty(shape, "u4", allocate=False), scope)
        elif how == "upload":
            await self._charge(scope, rows * ROW_BYTES, lambda: self.add_tensor(scope, rows))
        else:
            real = await self._charge(
                scope, rows * ROW_BYTES, lambda: scope.real.zeros(shape, "u4")
            )
            if real is not None:
                memory = Memory(np.zeros(shape, "u4"), scope)
                world.add("tensor", real, scope, memory=memory, charged=real.nbytes)

    @step(scope=picks, how=st.sampled_from(["allocate", "import an array", "import a buffer"]))
    async def give_memory(self, scope, how):
        world, scope = self.world, pick(self.scopes(), scope)
        tensor = pick([tensor for tensor in self.usable("tensor") if tensor.memory is None], 0)
        if tensor is None:
            real = await scope.real.empty((2, WIDTH), "u4", allocate=False)
            tensor = world.add("tensor", real, scope)
        real, contents = tensor.real, numbers(tensor.real.shape, world.serial())
        with pytest.raises(InvalidObjectStateError, match="no memory"):
            await real.read()
        if how == "import a buffer" and self.has_pyopencl:
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
            await real.import_memory(cl.Buffer(world.root.real.cl_context, flags, hostbuf=contents))
        elif how == "import an array":
            try:
                await real.import_memory(contents)
            except UnsupportedConfigError:
                assert not self.shares_memory
                return
            tensor.imported = contents
        else:

            async def allocate():
                await real.allocate()
                await real.write(contents)
                return True

            if not await self._charge(tensor.scope, real.nbytes, allocate):
                return
            tensor.charged = real.nbytes
        tensor.is_imported = not tensor.charged
        tensor.memory = Memory(contents, tensor.scope if tensor.charged else None)

    @step(
        scope=picks,
        rows=rows,
        backing=st.none() | picks,
        then=st.sampled_from([None, "adopt", "close its tensor"]),
    )
    async def make_image(self, scope, rows, backing, then):
        world, scope = self.world, pick(self.scopes(), scope)
        if not self.has_driver or len(self.arrays()) >= _MAX_ARRAYS:
            return
        tensors = [t for t in self.arrays() if t.kind == "tensor" and t.scope in scope.lineage()]
        tensors = [tensor for tensor in tensors if tensor.imported is None]
        if backing is not None and (tensor := pick(tensors, backing)):
            try:
                real = await scope.real.image(tensor.real.shape, "u4", tensor=tensor.real)
            except UnsupportedConfigError:  # few devices make 2D images of a buffer
                real = await scope.real.image(tensor.real.size, "u4", tensor=tensor.real)
            image = world.add("image", real, scope, memory=tensor.memory, backing=tensor)
            if then == "adopt":
                self._adopt(world.root, image)
            elif then:
                tensor.state = DOOMED
                await tensor.real.aclose()
        else:
            make = functools.partial(scope.real.image, (rows, WIDTH), "u4")
            if (real := await self._charge(scope, rows * ROW_BYTES, make)) is not None:
                await real.write(contents := numbers(real.shape, world.serial()))
                world.add("image", real, scope, memory=Memory(contents, scope), charged=real.nbytes)
        if not self.usable("sampler"):
            world.add("sampler", await scope.real.sampler(normalized=False), scope)

    @step(scope=picks, rows=rows, kept=st.sampled_from([None, "map", "borrow"]))
    async def close_a_tensor_and_make_its_like(self, scope, rows, kept):
        """The second may get the memory of the first, unless an array still shows that."""
        scope = pick(self.scopes(), scope)
        if scope.room() < rows * ROW_BYTES or self.world.line or len(self.arrays()) >= _MAX_ARRAYS:
            return
        first, slice_ = await self.add_tensor(scope, rows), None
        if kept == "map":
            async with first.real.map("r") as array:
                first.kept.append(array[1:])
        elif kept == "borrow" and self.has_pyopencl:
            async with first.real.borrow("r") as array:
                slice_ = array[:1]
        first.state = DOOMED
        await first.real.aclose()
        second = await self.add_tensor(scope, rows)
        if slice_ is not None:
            self.fill_as_a_library(slice_, 0xDEAD, slice_.queue)
            slice_.queue.finish()
            await self.audit(second)

    @step(scope=picks)
    async def make_program(self, scope):
        if self.has_driver and len(self.usable("program")) < 2:
            scope = pick(self.scopes(), scope)
            self.world.add("program", await scope.real.build(SOURCE), scope)

    @step(number=picks, leaks=st.booleans())
    async def retain(self, number, leaks):
        if resource := pick(self.usable(), number):
            assert resource.real.retain() is resource.real
            resource.retains += 1
            if leaks:
                await self._aclose(resource)

    @step(number=picks)
    async def release(self, number):
        if resource := pick([r for r in self.world.resources if r.retains], number):
            resource.retains -= 1
            resource.real.release()
        elif resource := pick(self.world.resources, number):
            with pytest.raises(InvalidObjectStateError):
                resource.real.release()

    @step(heir=picks, number=picks)
    async def adopt(self, heir, number):
        resource = pick([r for r in self.usable() if r.scope is not self.world.root], number)
        if resource is None:
            return
        heir = pick([scope for scope in self.scopes() if scope is not resource.scope], heir)
        if heir not in resource.scope.lineage():
            with pytest.raises(InvalidArgumentError):
                heir.real.adopt(resource.real)
            heir = self.world.root
        self._adopt(heir, resource)

    def _adopt(self, heir, resource):
        assert heir.real.adopt(resource.real) is resource.real
        for part in (*resource.parts, *resource.needs):
            if heir in part.scope.lineage():
                part.move_to(heir)

    @step(number=picks, cancelled=st.booleans(), burst=bursts)
    async def aclose(self, number, cancelled, burst):
        """The commands of ``burst`` are still in flight as it begins."""
        if resource := pick(self.usable(), number):
            await self._aclose(resource, cancelled, burst)

    async def _aclose(self, resource, cancelled=False, burst=()):
        world = self.world
        is_kept = bool(world.dependents_of(resource))  # Then it closes with the last of those.

        async def close(task):
            self.call_all(burst)
            resource.state = DOOMED
            await resource.real.aclose()

        def then(task):
            if task.cancel_scope.cancelled_caught or is_kept:
                assert task.error is None
            elif resource.retains or world.history.maps(resource):
                assert isinstance(task.error, LeakError), f"{resource} leaked in silence"
                resource.reported = True
            else:
                assert task.error is None, task.error
                assert resource.state == CLOSED

        task = await world.spawn(close, then)
        world.waits[task] = lambda: (cancelled or is_kept or world.can_close(resource)) and resource
        if cancelled:
            task.cancel_scope.cancel()

    @step(number=picks)
    async def use_what_is_closing(self, number):
        world = self.world
        await world.settle()
        if (resource := pick([r for r in world.resources if not r.usable], number)) is None:
            return
        root, real = world.root.real, resource.real
        uses = [real.retain, lambda: root.adopt(real)]
        if resource.kind in ("tensor", "image"):
            uses += [real.map, lambda: root.fill(real, 1), lambda: root.run_host(id, reads=[real])]
        elif resource.kind == "queue":
            uses.append(lambda: real.run_host(int))
        elif resource.kind == "program":
            uses.append(lambda: root.launch(real.bump, None, 1, global_size=0))
        elif resource.kind == "recording":
            uses.append(lambda: root.replay(real))
        program = pick(self.usable("program"), 0)
        if resource.kind == "tensor" and program is not None:
            uses.append(lambda: root.launch(program.real.bump, real, 1, global_size=1))
        for use in uses:
            with pytest.raises(trio.ClosedResourceError):
                use()


class Budget(Resources):
    """What only matters under a memory limit."""

    limits = st.just(LIMIT)

    @step(reserves=st.lists(st.sampled_from([12, 1, 6]), min_size=2, max_size=3))
    async def queue_for_memory(self, reserves):
        await self.world.settle()
        for reserve in reserves:
            await self.apply_for_scope(self.world.root, reserve)

    @step(number=picks, queue=picks, size=st.sampled_from([0, 1]))
    async def allocate_what_is_coming_back(self, number, queue, size):
        """An allocation waits for a tensor that is closing, but only if that makes room for it."""
        world, root = self.world, self.world.root
        await world.settle()
        tensor = pick([t for t in self.usable("tensor") if t.charged and not t.retains], number)
        is_simple = world.limit and not (world.line or self._closing() or world.history.pending)
        if (
            not (is_simple and tensor)
            or world.dependents_of(tensor)
            or tensor.scope.sponsor().parent
        ):
            return
        index = self.arrays().index(tensor)
        place = (len(self.arrays()) - 1 - index, 0)
        op, call = self.host_task(WIDTH, place, place, gated=True)
        if op.reads_invalid():
            return
        self.submit(pick(self.queues(), queue), op, call)
        nbytes = root.room() + tensor.charged + size
        tensor.state = DOOMED
        await world.spawn(lambda task: tensor.real.aclose(), lambda task: None)

        async def allocate(task):
            await (await root.real.empty(nbytes, "u1")).aclose()

        def then(task):
            assert isinstance(task.error, OutOfMemoryError if size else type(None)), task.error

        task = await world.spawn(allocate, then)
        world.waits[task] = lambda: (size or op.release is None) and "memory"
        await world.settle()
        world.release(op)

    @step(
        scope=picks,
        sizes=st.lists(st.sampled_from([1, 2, 3, None]), max_size=5),
        depth=st.integers(1, 4),
        taken=st.integers(1, 6),
        buffers=st.sampled_from([None, 1, 2]),
        adopts=st.booleans(),
    )
    async def stream(self, scope, sizes, depth, taken, buffers, adopts):
        """An item of no size fails. Only the first ``taken`` results are consumed.

        The input may refill a few ``buffers``. Whatever an item adopts is the stream's to close,
        unless it was delivered: `World.settle` counts the resources that are left.
        """
        await self.world.settle()
        scope = pick(self.scopes(), scope)
        if scope.room() < 3 * ROW_BYTES * (depth + 1 if adopts else 1) + ROW_BYTES:
            return
        shared = await scope.real.empty(WIDTH, "u4") if taken % 2 else None  # All items write it.

        def items():
            ring = [np.empty((3, WIDTH), np.uint32) for _ in range(buffers or len(sizes))]
            for index, rows in enumerate(sizes):
                frame = ring[index % len(ring)][: rows or 1]
                frame[...] = numbers(frame.shape, index)
                yield rows, frame

        async def work(child, item):
            await anyio.lowlevel.checkpoint()
            tensor = await child.upload(item[1])
            child.fill(tensor[0, :3], 7)
            if shared is not None:
                child.copyto(shared, tensor[0])
            if item[0] is None:
                raise Boom
            return scope.real.adopt(tensor) if adopts else await tensor.read()

        priority = self.sharing.priority()
        async with scope.real.stream(work, items(), depth=depth, priority=priority) as results:
            for index, rows in enumerate(sizes[:taken]):
                with pytest.raises(Boom) if rows is None else contextlib.nullcontext():
                    result = await anext(results)
                    expected = numbers((rows, WIDTH), index)
                    expected[0, :3] = 7
                    np.testing.assert_array_equal(
                        await result.read() if adopts else result, expected
                    )
                    if adopts:
                        await result.aclose()
        if shared is not None:
            await shared.aclose()
