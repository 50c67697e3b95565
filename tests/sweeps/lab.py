"""One run of a program, and all that must hold after it, however it ended."""

import contextlib
import itertools
import threading

import numpy as np

from aclasync import AclError, BuildError, Context, DeviceError, Event, OutOfMemoryError

from ..fake import FAULTS, KERNELS
from ..helpers.waiting import until

SIZE = 512
START = np.arange(SIZE, dtype=np.uint32)
SOURCE = "".join(KERNELS[name].source for name in ("add", "bump", "big_stack"))
LIMIT = 4 * START.nbytes
MAYBE = object()


class Lab:
    """Gives a program ``x``, a tensor that outlives it, and keeps the oracle for ``x``."""

    def __init__(self, program, fake=None):
        self.program = program
        self.fake = fake
        self.contexts = []
        self.cl_contexts = []
        self.audited = False
        self.unreadable = None  # the error from reading x afterwards
        self.withdrawn = False  # whether one of the commands that write x was
        self.stopped = False  # This says whether a long replay that writes x ended between rounds.
        self.bystanders = []  # These pairs are a tensor that nothing writes, and its contents.
        self.wrong = []
        self.value = START  # of x, if all has gone well so far
        self._changes = []
        self._returned = []
        self._made = []  # These are kept, since one that is dropped may close during a later call.

    # For programs

    def context(self, **options):
        self.contexts.append(context := Context(**options))
        return context

    def changes(self, outcome, change, *, replaces=False):
        """Note that the event ``outcome`` applies ``change`` to a copy of the contents of x."""
        self.value = _apply(change, self.value)
        self._changes.append([outcome, change, replaces])
        return outcome

    @contextlib.contextmanager
    def changing(self, change, *, replaces=False):
        """The same for a block, which may or may not have done it if it raises."""
        self.changes(MAYBE, change, replaces=replaces)
        entry = self._changes[-1]
        yield
        entry[0] = None

    def bump(self, queue, k, part=slice(None), kernel="bump", **options):
        def change(x):
            x[part] = 3 * x[part] + k

        view = self.x[part]
        event = queue.launch(self.kernels[kernel], view, k, global_size=view.size, **options)
        return self.changes(event, change)

    async def write(self, array, part=slice(None)):
        values = array.astype(np.uint32)
        is_whole = array.size == SIZE
        with self.lending(array), self.changing(assign(values, part), replaces=is_whole):
            await self.x[part].write(array)

    @contextlib.contextmanager
    def lending(self, array):
        """Spoil ``array`` when the block ends. From then on nothing may read it or write it."""
        try:
            yield array
        finally:
            if self.fake is not None:
                self.fake.reclaim(array)
            array[...] = 99
            self._returned.append(array)

    async def make(self, call):
        """Await a call that makes a resource, and check that it leaves none if it raises."""
        before = self.contexts[0].refcount
        try:
            self._made.append(await call)
            return self._made[-1]
        except BaseException:
            self.expect(self.contexts[0].refcount, before)
            raise

    def expect(self, got, wanted):
        if not np.array_equal(got, wanted):
            self.wrong.append(f"got {got}, not {wanted}")

    # For sweeps

    async def run(self, disturbed):
        """Run the program inside the async context manager ``disturbed``, then audit."""
        if self.program.bare:
            async with disturbed:
                await self.program(self)
            return
        async with self.context(memory_limit=LIMIT, spill_limit=self.program.spill_limit) as ctx:
            self.cl_contexts.append(ctx.cl_context)
            if self.program.prepare:
                await self.program.prepare(self, ctx)
            self.x = await ctx.upload(START)
            if self.program.kernels:
                self.kernels = await ctx.build(SOURCE)
            before = _books(ctx)
            async with disturbed, ctx.open_scope() as scope:
                await self.program(self, scope)
            # A tensor that is still on the move counts twice.
            if self.program.spill_limit or ctx.statistics().bytes_set_aside:
                await until(lambda: _books(ctx)[1] <= before[1])
            assert _books(ctx) == before, (_books(ctx), before)
            await self._audit_contents()
            if not disturbed.lost:  # the whole limit is there to be had again
                for tensor, contents in self.bystanders:
                    self.expect(await tensor.read(), contents)
                    await tensor.aclose()
                assert self._changes or self.unreadable is None, "x is lost, though never written"
                await ctx.empty(LIMIT - START.nbytes, np.uint8)
            self.audited = True

    async def _audit_contents(self):
        possible = [START]  # None stands for invalid contents
        ran = False
        for outcome, change, replaces in self._changes:
            changed = [_apply(change, START if replaces else value) for value in possible]
            if outcome is MAYBE:
                changed += possible
            elif isinstance(outcome, Event):
                try:
                    await outcome
                except AclError as error:
                    self.withdrawn |= "withdrawn" in str(error)
                    self.stopped |= "stopped between rounds" in str(error)
                    changed = possible if "withdrawn" in str(error) else [None]
                else:
                    ran = True
            possible = changed
        try:
            got = await self.x.read()
        except AclError as error:
            self.unreadable = error
        else:
            assert not (ran and self.withdrawn), "x holds the result of only some of its commands"
            assert any(np.array_equal(got, value) for value in possible), (got, possible)

    def audit_end(self):
        assert not self.wrong, self.wrong
        assert all((array == 99).all() for array in self._returned)
        for context in self.contexts:
            if "not open" not in repr(context):
                assert context.closed
                assert _books(context) == (0, 0, 0, 0, 0, 0)
                left = context.statistics()
                assert (left.bytes_pooled, left.bytes_pinned, left.bytes_recycled) == (0, 0, 0)


class Failing:
    """Has ``arm()`` inject a fault for the length of its block, and keeps the block's error."""

    def __init__(self, fault, arm):
        self.fault = fault
        self.errors = []
        self._arm = arm

    @property
    def lost(self):
        return self.fault == "lost" and self.injection.hit is not None

    async def __aenter__(self):
        self.injection = self._arm()

    async def __aexit__(self, kind, error, traceback):
        self.injection.times = 0
        self.errors += leaves(error)
        return all(isinstance(leaf, AclError) for leaf in self.errors)

    @property
    def lacks_memory(self):
        """A lack of resources is one of memory, where a C function creates something."""
        creates = str(self.injection.hit).startswith(("Create", "EnqueueMapBuffer"))
        return self.fault == "memory" or (self.fault == "resources" and creates)

    def is_behind(self, error):
        if self.fault == "resources" and self.injection.hit == "BuildProgram":
            is_it = isinstance(error, BuildError) and "OUT_OF_RESOURCES" in str(error)
        elif self.lacks_memory:
            is_it = isinstance(error, OutOfMemoryError)
        else:
            is_it = isinstance(error, DeviceError) and error.code == FAULTS[self.fault]
        return is_it or (error.__cause__ is not None and self.is_behind(error.__cause__))


def assign(values, part=slice(None)):
    def change(x):
        x[part] = values

    return change


def _apply(change, value):
    if value is not None:
        change(value := value.copy())
    return value


def _books(ctx):
    now = ctx.statistics()
    return (
        now.live_resources,
        now.bytes_in_use + now.bytes_spilled + now.bytes_set_aside,
        now.bytes_reserved,
        now.open_scopes,
        now.waiting_scopes,
        now.pending_commands,
    )


def leaves(error):
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in leaves(member)]
    return [] if error is None else [error]


def sweep(attempt):
    """Call ``attempt(n)`` for n = 0, 1, ... until it says that its program ended before n."""
    for n in itertools.count():
        before = set(threading.enumerate())
        try:
            reached = attempt(n)
            for thread in set(threading.enumerate()) - before:
                if thread.name.startswith("aclasync"):
                    thread.join(30)
                    assert not thread.is_alive()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):  # which would end the whole test run
                raise AssertionError(f"a stray KeyboardInterrupt at step {n}") from error
            error.add_note(f"at step {n} of the sweep")
            raise
        if not reached:
            return n
