"""A live context beside its model.

Nothing here depends on timing. `World.observe` checks that what has happened was allowed, and
`World.settle` waits until all that must happen has: what is left then is held by a gate, a map
or a user event, and every count is known exactly.
"""

import itertools
import logging
import os
import re
import time
import types
from functools import partial

import anyio
import numpy as np
import trio

from aclasync import DeviceError, InvalidObjectStateError, LeakError, OutOfMemoryError

from .model import CLOSED, DOOMED, DRAINING, ENDING, OPEN, History, Resource, Scope

# Seconds after which something that must happen counts as a hang.
PATIENCE = float(os.environ.get("MACHINE_PATIENCE", 60))
FAILURES = (InvalidObjectStateError, DeviceError, OutOfMemoryError)
_HOLDERS = re.compile(r"\nThe largest holders are:(\n  .*)+")  # This ends an OutOfMemoryError.


class Boom(Exception):
    """An error that a rule raises on purpose. Its text is unique."""


class Task:
    """A concurrent call that can be cancelled."""

    def __init__(self):
        self.cancel_scope = anyio.CancelScope()
        self.done = False
        self.error = None


@types.coroutine
def after_first_yield(coroutine, callback):
    """Await ``coroutine``. Call back as it first yields or returns, before any other task runs."""
    step = partial(coroutine.send, None)
    for count in itertools.count():
        try:
            request = step()
        except StopIteration as stop:
            if not count:
                callback()
            return stop.value
        if not count:
            callback()
        try:
            step = partial(coroutine.send, (yield request))
        except BaseException as thrown:
            step = partial(coroutine.throw, thrown)


def state_of(event):
    """Unlike ``done`` or an ``await``, this neither polls nor counts as seeing a failure."""
    return repr(event).rpartition(": ")[2].rstrip(">")


def has_ended(op):
    if op.is_spoiler:
        return False  # nothing shows when it ends, so the model drops it once nothing holds it
    if op.event is None:
        return op.task.done
    return state_of(op.event) in ("done", "failed", "withdrawn")


def text_of(error):
    """Return every error and note in ``error``, one to a line."""
    if isinstance(error, BaseExceptionGroup):
        lines = [text_of(member) for member in error.exceptions]
    else:
        lines = [] if error is None else [f"{type(error).__name__}: {error}"]
    notes = [n for n in getattr(error, "__notes__", ()) if not n.startswith("It was raised at:")]
    notes = [note.removeprefix("The teardown also met ") for note in notes]
    return _HOLDERS.sub("", "\n".join(lines + notes))


class World:
    """``nested`` opens child scopes in their parent's tasks, and not in foreign ones."""

    def __init__(self, tasks, *, limit, nested, coarse):
        self.tasks = tasks
        self.limit = limit
        self.nested = nested
        self.history = History(coarse)
        self.root = Scope("the context", None, limit or 1 << 60)
        self.resources = []
        self.line = []  # scopes that wait for their reserve, in order
        self.waits = {}  # tasks that wait, each with a function that says whether it must end
        self.kept = []  # arrays that must never change again, each with a copy
        self.seen = ""  # every error that has been raised to the user
        self.logged = []  # errors of a teardown that a cancellation cannot carry
        self.faults = []  # failed checks in tasks and callbacks
        self._serials = itertools.count(1)
        self._tightest = self.root.reserved  # the least room that any scope had in this step

    def serial(self):
        return next(self._serials)

    def boom(self):
        return Boom(f"boom {self.serial()};")

    def see(self, error):
        self.seen += text_of(error)

    def note_log(self, record):
        if record.levelno >= logging.ERROR and record.exc_info:
            self.logged.append(record.exc_info[1])

    def keep(self, array):
        self.kept.append((array, array.copy()))

    def guarded(self, check, *args):
        try:
            check(*args)
        except Exception as fault:
            self.faults.append(fault)

    async def spawn(self, call, then, nursery=None):
        """Start ``call()``, and return once it has yielded. ``then(task)`` checks how it ended."""
        task, started = Task(), anyio.Event()

        async def run():
            try:
                with task.cancel_scope:
                    started.set()
                    await call(task)
            except Exception as error:
                task.error = error
            except BaseExceptionGroup as group:  # errors beside a parent's cancellation
                task.error, cancellation = group.split(Exception)
                raise cancellation from None
            finally:
                task.done = True
                self.guarded(then, task)
                self.see(task.error)

        (nursery or self.tasks).start_soon(run)
        await started.wait()
        return task

    # Commands

    async def start(self, op, call, finally_=None):
        """Run a read, a write or a map in a task of its own."""
        history = self.history

        async def run(task):
            op.task, op.caller = task, op.caller or op.uses[0].resource.scope
            await after_first_yield(call(), partial(history.add, op))

        def then(task):
            if finally_ is not None:
                finally_()
            if op not in history.pending:
                self.check_refusal(op, task.error)
            elif task.cancel_scope.cancelled_caught and not op.granted:
                history.withdraw([op])
            elif op.is_map and isinstance(task.error, trio.ClosedResourceError) and not op.granted:
                self._observe_scopes()
                assert not op.uses[0].resource.usable, f"{op} was refused: {task.error}"
                history.withdraw([op])

        await self.spawn(run, then)

    def check_refusal(self, op, error):
        self._observe_choices()
        assert isinstance(error, InvalidObjectStateError), f"{op} raised {error!r} at its call"
        assert op.reads_invalid(), f"{op} needs nothing invalid, but raised {error!r}"
        assert isinstance(error.__cause__, (Boom, *FAILURES))
        self.see(error)

    def check_outcome(self, op, error):
        if op.doomed:
            assert isinstance(error, InvalidObjectStateError), f"{op} is doomed, not {error!r}"
            assert isinstance(error.__cause__, (Boom, *FAILURES)), f"{error!r} has no cause"
        elif op.error is not None:
            assert error is op.error, f"{op} gave {error!r}"
        elif op.stopped:
            assert isinstance(error, (InvalidObjectStateError, OutOfMemoryError)), repr(error)
        elif op.broken:
            assert isinstance(error, (DeviceError, OutOfMemoryError)), f"{op} gave {error!r}"
        elif error is not None:
            raise AssertionError(f"{op} should have succeeded") from error

    def _observe_choices(self):
        """Bring the forecast up to date with what depends on timing."""
        self._observe_withdrawals()
        for op in self.history.pending:
            # A scope in line may have its reservation already, though its task has yet to run.
            taken = sum(scope.reserved for scope in self.line)
            is_short = op.event and op.scratch > max(
                min(self._tightest, op.owner.room()) - taken, 0
            )
            may_stop = op.may_stop and op.queue.scope.early
            if (is_short or may_stop) and not op.fails and state_of(op.event) == "failed":
                op.broken = True  # there was no room for its temporary copy
                op.stopped = may_stop
                self.history.replay()

    def _observe_withdrawals(self):
        history = self.history
        early = [op for op in history.pending if op.queue is not None and op.queue.scope.early]
        kept = [op for op in history.pending if op not in early or op.is_lasting]
        stuck = history.behind_a_hold(kept, surely=True) if early else ()
        for op in reversed(early):
            op.spared |= (op.is_lasting and op not in stuck) or any(
                later.may_need(op)
                and (later.spared or not later.queue or later.queue.scope is not op.queue.scope)
                for later in history.pending[history.pending.index(op) + 1 :]
            )
        gone = [op for op in history.pending if op.event and state_of(op.event) == "withdrawn"]
        for op in gone:
            scope = op.queue.scope
            assert scope.state != OPEN, f"{op} was withdrawn from the open {scope}"
            assert scope.early or op in history.stuck(*scope.resources), f"{op} was withdrawn"
            if op.is_lasting:
                is_stuck = op in history.behind_a_hold(history.pending, surely=False)
                assert is_stuck, f"{op} was withdrawn, though its result outlives {scope}"
            assert op.inputs is None, f"{op} was withdrawn after it had begun"
            reader = history.reader_of(op, gone)
            assert reader is None, f"{op} was withdrawn, though {reader} needs its result"
        if gone:
            history.spoil(gone)
            history.withdraw(gone)

    def _observe_commands(self):
        self._observe_choices()
        history = self.history
        held = history.held()
        for op in tuple(history.pending):
            if op.is_spoiler and op not in held:
                history.pending.remove(op)
            if op.inputs is not None or op.granted:
                assert op not in held, f"{op} began, though what it follows is held"
            if not has_ended(op):
                continue
            assert op not in held, f"{op} ended, though what it follows is held"
            if op.event is None:
                self.check_outcome(op, op.task.error)
            else:
                failed = state_of(op.event) == "failed"
                assert failed == op.fails, f"{op} ended as {op.event}"
            if op.inputs is not None:
                assert not op.doomed, f"{op} ran on invalid contents"
                for real, expected in zip(op.inputs, op.expected, strict=True):
                    np.testing.assert_array_equal(real, expected, f"what {op} saw")
            history.pending.remove(op)

    # Resources

    def add(self, kind, real, scope, **fields):
        label = repr(real)[1:].partition(":")[0]
        resource = Resource(kind, label, real, scope, self.serial(), **fields)
        self.resources.append(resource)
        scope.resources.append(resource)
        real.on_close(partial(self.guarded, self._closed, resource))
        return resource

    def dependents_of(self, resource):
        """Return the images and the recordings that keep ``resource`` alive."""
        live = [r for r in self.resources if r.state != CLOSED]
        return [r for r in live if r.backing is resource or resource in r.needs]

    def _closed(self, resource):
        scope, history = resource.scope, self.history
        assert resource.state != CLOSED, f"{resource} closed twice"
        assert resource.real.closed
        is_last = scope is self.root and scope.state != OPEN and not scope.children
        assert is_last or not resource.retains, f"{resource} closed while retained"
        assert not self.dependents_of(resource), f"{resource} closed under what needs it"
        self._observe_choices()
        waiting = history.held() | history.maps(resource)
        for op in [op for op in history.holding(resource) if not op.is_spoiler]:
            is_busy = not has_ended(op) if op.event else op in waiting and op.task.error is None
            assert not is_busy or has_been_cancelled(op), f"{resource} closed under {op}"
        if resource.state == OPEN:
            assert scope.state != OPEN, f"{resource} closed in an open scope"
            assert not [child for child in scope.children if child.state], f"{scope} has children"
            assert resource.serial < min(scope.swept, default=1 << 60), f"{resource} closed late"
            scope.swept.append(resource.serial)
        # A map that is being refused has yet to be taken out of the forecast.
        is_foreseen = all(op.granted for op in history.holding(resource) if op.is_map)
        if resource.imported is not None and is_foreseen:
            valid = ~resource.memory.invalid
            values = resource.imported.ravel()[valid]
            np.testing.assert_array_equal(values, resource.memory.values[valid], resource.label)
        for array in resource.kept:
            self.keep(array)
        resource.state = CLOSED
        scope.resources.remove(resource)

    # Scopes

    async def open(self, scope, make):
        """Hold ``async with make()`` open in a task, until `end` is called for it."""
        scope.leave = anyio.Event()
        parent, leaks = scope.parent, {}

        async def run(task):
            scope.task = task
            async with make() as scope.real:
                if scope in self.line:
                    self.line.remove(scope)
                scope.state = ENDING if scope.early else OPEN
                scope.queue = Resource("own queue", scope.name, scope.real, scope, 0)
                scope.resources.append(scope.queue)
                scope.real.on_close(partial(self.guarded, self._emptied, scope, leaks))
                await scope.leave.wait()
                if scope.error is not None:
                    raise scope.error

        if parent is not None:
            parent.children.append(scope)
        nursery = parent.real if self.nested and parent else None
        await self.spawn(run, lambda task: self._left(scope, leaks, task.error), nursery)

    def end(self, scope, how):
        if how == "normally":
            scope.leave.set()
        elif how == "by error":
            scope.error = self.boom()
            scope.leave.set()
        elif how == "by its cancel scope" and scope.state:
            scope.real.cancel_scope.cancel()
        else:
            scope.task.cancel_scope.cancel()
        for member in [scope] if how == "normally" else scope.family():
            member.early |= how != "normally"
            member.state = ENDING if member.state == OPEN else member.state

    def _emptied(self, scope, leaks):
        """Note in ``leaks`` what is left, and whether each must be reported."""
        history = self.history
        assert scope.state != OPEN, f"{scope} ended by itself"
        assert not [child for child in scope.children if child.state], f"{scope} has children"
        self._observe_choices()
        stuck, held = history.stuck(*scope.resources), history.held()
        for op in history.holding(*scope.resources):
            if op not in stuck and (not has_ended(op) if op.event else op in held):
                assert has_been_cancelled(op), f"{scope} did not wait for {op}"
        for resource in tuple(scope.resources):
            if resource.kind != "own queue":
                is_held = resource.retains or history.maps(resource)
                is_busy = not stuck.isdisjoint(history.holding(resource))
                assert is_held or is_busy or self.dependents_of(resource), (
                    f"{resource} is left open"
                )
                leaks[resource] = is_held and not resource.reported
            resource.state = DOOMED
            if scope.parent is not None:
                resource.move_to(self.root)
        for tensor in self.resources:
            is_closing = tensor.kind == "tensor" and tensor.state == DOOMED
            if is_closing and tensor.memory is not None and not self.dependents_of(tensor):
                tensor.memory.outlived.add(scope)
        for op in history.ops:
            if op.owner is scope and scope.parent and op in history.pending and not has_ended(op):
                op.owner = scope.parent
        scope.state = CLOSED
        if scope.parent is not None:
            scope.parent.children.remove(scope)

    def _left(self, scope, leaks, error):
        logged, self.logged = self.logged, []
        assert scope.early or not logged, f"{scope} logged what it should raise: {logged}"
        text = "\n".join(filter(None, map(text_of, [error, *logged])))
        if scope.state is None:
            if scope.parent is None:
                raise error
            if scope in self.line:
                self.line.remove(scope)
            scope.parent.children.remove(scope)
            scope.state = CLOSED
            if isinstance(error, OutOfMemoryError):  # a nested reserve does not always queue
                assert scope.lender is not self.root, f"{scope} did not wait its turn: {text}"
                assert scope.reserved > min(self._tightest, scope.parent.room()), text
            else:
                assert scope.early or scope.parent.state != OPEN, f"{scope} did not open: {text}"
            return
        assert scope.state == CLOSED, f"{scope} was left without closing: {text}"
        assert scope.real.closed
        if scope is self.root:
            leaks = {r: r.retains and not r.reported for r in self.resources}
        for resource, must in leaks.items():
            is_named = f"LeakError: {resource.label}, made at" in text
            assert is_named or not must, f"{scope} did not report the leak of {resource}: {text}"
            resource.reported |= is_named
        if scope.error is not None:
            assert str(scope.error) in text, f"{scope} lost the error that ended it: {text}"
            assert error is scope.error or self.nested, f"{error!r} is not bare"
        for op in self.history.ops:
            if op.owner is scope and op.error is not None and not op.doomed:
                assert str(op.error) in text + self.seen, f"the failure of {op} went unreported"
                is_repeated = f"Boom: {op.error}" in text and str(op.error) in self.seen
                assert not is_repeated, f"{op.error} was seen, yet raised again"
        for line in text.splitlines():
            if not self._is_expected(line, scope, leaks):
                raise AssertionError(f"{scope} raised {line}") from error
        self.seen += text

    def _is_expected(self, line, scope, leaks):
        kind, _, message = line.partition(": ")
        if kind == LeakError.__name__:
            return any(message.startswith(f"{resource.label},") for resource in leaks)
        if "its parent ended early" in message:
            return scope.parent.early
        if kind == Boom.__name__:
            return True
        is_failure = kind in [failure.__name__ for failure in FAILURES]
        is_failure |= line.startswith("in ") or message.startswith("no room for a temporary")
        return is_failure and any(op.broken for op in self.history.ops)

    def _observe_scopes(self):
        for scope in self.root.family():
            if scope.state == ENDING and ": closing," in repr(scope.real):
                scope.state = DRAINING

    # Comparing

    def observe(self):
        if self.faults:
            raise self.faults[0]
        self._observe_scopes()
        self._observe_commands()
        self.waits = {task: must_end for task, must_end in self.waits.items() if not task.done}

    def _awaited(self):
        """Yield what must still happen with no further help from the rules."""
        history = self.history
        held, blockers = history.held(), history.blockers()
        for op in history.pending:
            if op in held:
                scope = op.queue and op.queue.scope
                if scope and scope.early and scope.state == DRAINING and not op.spared:
                    yield f"{op} is withdrawn"
                if has_been_cancelled(op):
                    yield f"{op} returns after its cancellation"
            elif op not in blockers:
                yield f"{op} ends"
            elif op.inputs is None and not op.granted:
                yield f"{op} begins"
        yield from (f"a wait for {what} ends" for end in self.waits.values() if (what := end()))
        for scope in self.root.family():
            if scope.state == ENDING and not scope.children:
                yield f"{scope} begins to close"
            elif scope.state == DRAINING and self.can_close(*scope.resources):
                yield f"{scope} closes"
            elif scope.state is None and self._must_stop_waiting(scope):
                yield f"{scope} stops waiting"
            count = sum(resource.kind != "own queue" for resource in scope.resources)
            if scope.state and f", {count} resources," not in repr(scope.real):
                yield f"{scope.real} has {count} resources"
        for resource in self.resources:
            count = len(history.holding(resource)) + resource.retains
            if resource.state == DOOMED and not count and not self.dependents_of(resource):
                yield f"{resource} closes"
            if resource.state != CLOSED and resource.real.refcount != count:
                yield f"{resource.real} has refcount {count}"
        yield from self._wrong_statistics()

    def can_close(self, *resources):
        return self.history.stuck(*resources).issuperset(self.history.holding(*resources))

    def _must_stop_waiting(self, scope):
        parent = scope.parent
        if scope not in self.line or scope.early or (parent.state != OPEN and not self.nested):
            return True
        return self.contenders(scope.lender)[:1] == [scope] and parent.room() >= scope.reserved

    def contenders(self, lender):
        """Return the waiting scopes that no later equal may pass, by priority and then by arrival.

        The context lets those be passed that would not fit even if all its reservations ended.
        """
        line = [scope for scope in self.line if scope.lender is lender]
        line.sort(key=lambda scope: -scope.priority)
        if lender is not self.root:
            return line
        tenants = [scope for scope in lender.family() if scope.state and scope.lender is lender]
        attainable = lender.room() + sum(scope.reserved for scope in tenants)
        return [scope for scope in line if scope.reserved <= attainable]

    def _wrong_statistics(self):
        real, pending = self.root.real.statistics(), self.history.pending
        live = [resource for resource in self.resources if resource.state != CLOSED]
        charged = sum(resource.charged for resource in live)
        expected = {
            "live_resources": len(live),
            "pending_commands": len(pending),
            "open_scopes": len(self.root.family()) - len(self.line) - 1,
            "waiting_scopes": len(self.line),
            "bytes_in_use": charged + sum(op.scratch for op in pending if op.granted),
            "bytes_reserved": self.root.used() - charged,
        }
        for name, value in expected.items():
            if getattr(real, name) != value:
                yield f"{name} goes from {getattr(real, name)} to {value}"
        assert real.peak_bytes <= real.memory_limit, real

    async def settle(self):
        began = time.monotonic()
        for turn in itertools.count():
            self.observe()
            if (awaited := next(self._awaited(), None)) is None:
                break
            if time.monotonic() - began > PATIENCE:
                tree = self.root.real.describe() if self.root.real else ""
                model = f"The model has these pending: {self.history.pending}"
                raise AssertionError(f"waited in vain until {awaited}\n{tree}\n{model}")
            await anyio.sleep(0.001 if turn > 8 else 0)
        for array, copy in self.kept:
            np.testing.assert_array_equal(array, copy, "an array that the user kept has changed")
        assert self.root.used() <= self.root.reserved, "more is reserved than the limit allows"
        self._tightest = min(scope.room() for scope in self.root.family() if scope.state)

    @property
    def is_calm(self):
        """Whether the next rule can tell what it may do with no `settle` in between."""
        is_open = all(scope.state == OPEN for scope in self.root.family())
        return is_open and self.limit is None and all(r.state != DOOMED for r in self.resources)

    def release(self, op):
        release, op.release = op.release, None
        release()

    def release_all(self):
        for op in self.history.ops:
            if op.release is not None:
                self.release(op)


def has_been_cancelled(op):
    return op.task is not None and op.task.cancel_scope.cancel_called
