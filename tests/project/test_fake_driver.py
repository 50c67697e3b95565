"""The fake driver catches each thing that it is there to catch, and allows what is legal."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from aclasync import AclError, Context, DeviceError, OutOfMemoryError
from aclasync._backend.protocol import Driver, Window
from aclasync._backend.source import Source
from aclasync._core.layout import Box
from aclasync._engine import dispatch as _dispatch
from aclasync._memory import pool as _pool

from ..fake import KERNELS, SOURCE, Violation, fake_driver
from ..fake.driver import QUEUE_DEPTH, FakeDriver, Gate

ALL = Box(0, 1024)


class Rig:
    """A fake driver with some objects. The test's thread plays the loop, with the gate held."""

    def __init__(self, fake, workers):
        self.fake = fake
        self.workers = workers
        self.driver = driver = workers.submit(FakeDriver, fake).result()
        self.gate = Gate()
        driver.dispatcher = SimpleNamespace(gate=self.gate, abandoned=False)
        self.gate.acquire()
        self.a, self.b = driver.create_buffer(1024), driver.create_buffer(1024)
        self.one, self.two = (driver.create_queue(0, False, False) for _ in range(2))
        self.host = np.zeros(1024, np.uint8)
        self.pin = self.exclusive(driver.pin, self.host)
        compiled = self.slow(driver.compile, Source(SOURCE, (), "", ()))
        self.program = self.exclusive(driver.load, compiled)
        self.kernels = dict(zip(KERNELS, self.program.kernels, strict=True))
        fake.accounted.update([self.a, self.b, self.program])
        self.events = []

    def slow(self, fn, *args):
        return self.workers.submit(fn, *args).result()

    def exclusive(self, fn, *args):
        def call():
            with self.gate:
                return fn(*args)

        self.gate.release()
        try:
            return self.slow(call)
        finally:
            self.gate.acquire()

    @contextlib.contextmanager
    def stalled(self):
        """Keep an exclusive call under way."""
        with self.fake.hold("release") as hold:
            spare = self.driver.create_buffer(1)
            call = self.workers.submit(self.exclusive_on_worker, self.driver.release, spare)
            self.gate.release()
            hold.entered.wait()
            yield
        call.result()
        self.gate.acquire()

    def exclusive_on_worker(self, fn, *args):
        with self.gate:
            fn(*args)

    def keep(self, event):
        self.events.append(event)
        return event

    def fill(self, memory, queue, after=None, box=ALL, value=b"\1"):
        return self.keep(self.driver.fill(memory, box, value, queue, after))

    def move(self, memory, queue, *, up, host=None):
        host = self.host if host is None else host
        return self.keep(self.driver.start_transfer(memory, ALL, host, up, queue, None))

    def launch(self, name, memory, items=256):
        values, grid = [memory, bytes(4)], ((items,), None, None)
        return self.keep(self.driver.launch(self.kernels[name], values, grid, self.one, None))

    def wait(self, event):
        self.driver.flush(event.op.queue)
        while not self.driver.is_done(event):
            pass


@contextlib.contextmanager
def rigged(**options):
    with ThreadPoolExecutor(2, "aclasync worker") as workers, fake_driver(**options) as fake:
        rig = Rig(fake, workers)
        yield rig
        with contextlib.suppress(DeviceError):  # from a lost device
            rig.exclusive(rig.driver.close, rig.events)


BREACHES = {}


def breach(message):
    return lambda fn: BREACHES.setdefault(fn.__name__, (fn, message))


@breach("use after release: fill of a buffer")
def released_buffer(rig):
    rig.exclusive(rig.driver.release, rig.a)
    rig.fill(rig.a, rig.one)


@breach("use after release: launch of a program")
def released_program(rig):
    rig.exclusive(rig.driver.release, rig.program)
    rig.launch("bump", rig.a)


@breach("double release of a buffer")
def released_twice(rig):
    rig.exclusive(rig.driver.release, rig.a)
    rig.exclusive(rig.driver.release, rig.a)


@breach("release of a buffer under the running fill")
def released_under_a_command(rig):
    rig.fill(rig.a, rig.one)
    rig.exclusive(rig.driver.release, rig.a)


@breach("release of a pin under the running upload")
def unpinned_under_a_transfer(rig):
    rig.move(rig.a, rig.one, up=True)
    rig.exclusive(rig.driver.release, rig.pin)


@breach("a sampler is unreleased at close")
def forgotten_object(rig):
    rig.driver.create_sampler(True, "clamp", "nearest")


@breach("race: fill and fill .* same bytes")
def two_queues(rig):
    rig.fill(rig.a, rig.one)
    rig.fill(rig.a, rig.two)


@breach("race: fill and fill .* same bytes")
def out_of_order_queue(rig):
    queue = rig.driver.create_queue(0, True, False)
    rig.fill(rig.a, queue)
    rig.fill(rig.a, queue)


@breach("race: fill and fill")
def ended_but_nobody_looked(rig):
    rig.fill(rig.a, rig.one)
    rig.exclusive(rig.driver.release, rig.b)  # which runs it
    rig.fill(rig.a, rig.two)


@breach("race: download and bump")
def transfer_beside_a_kernel(rig):
    rig.launch("bump", rig.a)
    rig.slow(rig.driver.transfer, rig.a, ALL, rig.host, False, rig.two)


@breach("race: upload and download")
def one_staging_block_for_two(rig):
    rig.move(rig.a, rig.one, up=False)
    rig.move(rig.b, rig.two, up=True)


@breach("race: .* one buffer on two devices")
def halves_on_two_devices(rig):
    rig.fill(rig.a, rig.one, box=Box(0, 512))
    rig.fill(rig.a, rig.driver.create_queue(1, False, False), box=Box(512, 512))


@breach("start_transfer of unpinned host memory")
def unpinned(rig):
    rig.move(rig.a, rig.one, up=True, host=np.zeros(1024, np.uint8))


@breach("upload has host memory after its call returned")
def transfer_outlives_its_call(rig):
    rig.move(rig.a, rig.one, up=True)
    rig.fake.reclaim(rig.host)


@breach("host memory changed under a running upload")
def source_reused_early(rig):
    rig.move(rig.a, rig.one, up=True)
    rig.host[5] = 1


@breach("340 are pending in a queue")
def overfull_queue(rig):
    for _ in range(QUEUE_DEPTH):
        rig.fill(rig.a, rig.one)
    assert not rig.fake.violations
    rig.fill(rig.a, rig.one)


@breach("finish is slow, and stalls the loop")
def slow_call_on_the_loop(rig):
    rig.driver.finish(rig.one)


@breach("launch is slow, and stalls the loop")
def big_stack_on_the_loop(rig):
    rig.launch("big_stack", rig.a)


@breach("fill stalls the loop, since release is under way")
def gated_call_during_an_exclusive_one(rig):
    with rig.stalled():
        rig.fill(rig.a, rig.one)


@breach("releasing an event stalls the loop, during release")
def event_released_during_an_exclusive_call(rig):
    rig.fill(rig.a, rig.one)
    with rig.stalled():
        rig.events.pop().release()


@breach("releasing an unfinished transfer's event")
def unfinished_transfer_released(rig):
    rig.move(rig.a, rig.one, up=True)
    rig.events.pop().release()


@breach("1 events are unreleased at close")
def forgotten_event(rig):
    rig.driver.fill(rig.a, ALL, b"\1", rig.one, ())


@breach("double release of an event")
def event_released_twice(rig):
    rig.fill(rig.a, rig.one).release()


@breach("use after release: fill behind an event")
def released_event_in_a_wait_list(rig):
    event = rig.driver.fill(rig.a, ALL, b"\1", rig.one, ())
    event.release()
    rig.fill(rig.a, rig.two, [event])


@breach("release without the gate")
def exclusive_call_without_the_gate(rig):
    rig.slow(rig.driver.release, rig.a)


@breach("fill without the gate")
def gated_call_without_the_gate(rig):
    rig.gate.release()
    rig.fill(rig.a, rig.one)
    rig.gate.acquire()


@breach("cannot use Window")
def misaligned_window(rig):
    rig.launch("bump", Window(rig.a, 4, 64), items=16)


@breach("overlaps")
def overlapping_copy(rig):
    rig.keep(rig.driver.copy(rig.a, Box(0, 64), rig.a, Box(32, 64), rig.one, None))


@pytest.mark.parametrize("name", BREACHES)
def test_it_catches(name):
    fn, message = BREACHES[name]
    with pytest.raises(Violation, match=message), rigged(devices=2) as rig:
        fn(rig)


def test_it_catches_a_context_that_is_never_closed():
    with (
        pytest.raises(Violation, match="never closed"),
        ThreadPoolExecutor(1, "aclasync worker") as workers,
        fake_driver() as fake,
    ):
        workers.submit(FakeDriver, fake).result()


def test_it_has_the_whole_protocol():
    assert not {name for name in dir(Driver) if name[0] != "_"} - set(dir(FakeDriver))


def test_ordered_commands_do_not_race():
    with rigged() as rig:
        rig.fill(rig.a, rig.one)
        first = rig.fill(rig.a, rig.one)
        rig.fill(rig.b, rig.two, [first])
        last = rig.fill(rig.a, rig.two, value=b"\7")
        rig.driver.flush(rig.one)
        rig.wait(last)
        rig.wait(rig.move(rig.a, rig.one, up=False))
        assert (rig.host == 7).all()


def test_nothing_runs_before_a_flush_or_under_a_hold():
    with rigged() as rig:
        event = rig.fill(rig.a, rig.one)
        assert not any(rig.driver.is_done(event) for _ in range(100))
        with rig.fake.hold("fill"):
            rig.driver.flush(rig.one)
            assert not any(rig.driver.is_done(event) for _ in range(100))
        assert any(rig.driver.is_done(event) for _ in range(100))


def test_the_seed_decides_among_all_legal_orders():
    def order(seed):
        with rigged(seed=seed) as rig:
            events = [rig.fill(rig.a, rig.one), rig.launch("bump", rig.a)]
            events.append(rig.move(rig.b, rig.two, up=True))
            rig.driver.flush(rig.two)
            for event in events:
                rig.wait(event)
            return " ".join(name for name, _ in rig.fake.ran)

    orders = [order(seed) for seed in range(20)]
    assert set(orders) == {"upload fill bump", "fill upload bump", "fill bump upload"}
    assert orders[:5] == [order(seed) for seed in range(5)]


def test_an_exclusive_call_waits_for_running_commands():
    with rigged() as rig:
        with rig.fake.hold("bump"):
            rig.launch("bump", rig.a)
            rig.gate.release()
            call = rig.workers.submit(rig.exclusive_on_worker, rig.driver.release, rig.b)
            while rig.driver.stalled is None:
                threading.Event().wait(0.001)
            with rig.fake.changed:
                assert rig.b in rig.fake.live()
        call.result()
        rig.gate.acquire()
        assert rig.fake.ran == [("bump", 0)]


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("memory", OutOfMemoryError),
        ("resources", DeviceError),
        ("status", DeviceError),
        ("lost", DeviceError),
    ],
)
def test_a_fault_hits_the_chosen_call(fault, error):
    with rigged() as rig:
        injection = rig.fake.inject(fault, call="fill", skip=1)
        rig.wait(rig.fill(rig.a, rig.one))
        with pytest.raises(error):
            rig.wait(rig.fill(rig.a, rig.one))
        assert injection.hit == "fill"
        with pytest.raises(error) if fault == "lost" else contextlib.nullcontext():
            rig.wait(rig.fill(rig.a, rig.one))


async def _use_a_context():
    with contextlib.suppress(AclError):
        async with Context() as ctx:
            tensor, queue = await ctx.zeros(8, np.uint32), await ctx.queue()
            ctx.fill(tensor, 1)
            await queue.fill(tensor, 2)


@pytest.mark.parametrize(
    ("where", "name", "planted", "message"),
    [
        (_dispatch, "_events_before", lambda command, lane: (), "race"),
        (_pool.Pool, "give", lambda pool, block: None, "buffer is unreleased"),
        (_dispatch.Dispatcher, "exclusive", lambda _: contextlib.nullcontext(), "without the gate"),
    ],
)
async def test_it_catches_a_bug_in_the_package(monkeypatch, where, name, planted, message):
    with fake_driver():
        await _use_a_context()
    monkeypatch.setattr(where, name, planted)
    with pytest.raises(Violation, match=message), fake_driver():
        await _use_a_context()


def test_a_violation_outranks_the_error_that_it_caused():
    with pytest.raises(Violation, match="is outside a buffer"), rigged() as rig:
        rig.fill(rig.a, rig.one, box=Box(1000, 100))
