"""The fake driver catches each thing that it is there to catch, and allows what is legal."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from aclasync import AclError, Context, DeviceError, OutOfMemoryError
from aclasync._backend.protocol import Driver, HostBytes, Window
from aclasync._backend.source import Source
from aclasync._core.layout import Box
from aclasync._engine.inbox import Inbox
from aclasync._engine.submission import Submitter
from aclasync._memory import pool as _pool

from ..fake import KERNELS, SOURCE, Violation, fake_driver
from ..fake.device import GARBAGE
from ..fake.driver import QUEUE_DEPTH, FakeDriver, Gate

ALL = Box(0, 1024)


class Rig:
    """A fake driver with some objects. The test's thread plays the loop, with the gate held."""

    def __init__(self, fake, workers):
        self.fake = fake
        self.workers = workers
        self.driver = driver = workers.submit(FakeDriver, fake).result()
        self.gate = Gate()
        driver.dispatcher = SimpleNamespace(inbox=SimpleNamespace(gate=self.gate), abandoned=False)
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

    def fill(self, memory, queue, box=ALL, value=b"\1"):
        self.driver.fill(memory, box, value, queue, self.events)
        return self.events[-1]

    def fill_with_no_event(self, memory, queue):
        self.driver.fill(memory, ALL, b"\1", queue, None)

    def move(self, memory, queue, *, up, host=None):
        host = HostBytes(self.host if host is None else host)
        self.driver.start_transfer(memory, ALL, host, up, queue, self.events)
        return self.events[-1]

    def launch(self, name, memory, items=256):
        values, grid = [memory, bytes(4)], ((items,), None, None)
        self.driver.launch(self.kernels[name], values, grid, self.one, self.events)
        return self.events[-1]

    def mark(self, queue):
        self.events.append(self.driver.mark(queue))
        return self.events[-1]

    def queue(self, *, out_of_order):
        return self.driver.create_queue(0, out_of_order, False)

    def release_last_event(self):
        self.driver.release_events([self.events.pop()])

    def wait(self, event):
        self.driver.flush(event.op.queue)
        while not self.driver.is_done(event):
            pass

    def ends(self, event):
        """Whether it ends once everything that may run has run."""
        with self.fake.changed:
            self.driver.device.flush()
            while self.driver.device.step():
                pass
        return self.driver.is_done(event)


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
    queue = rig.queue(out_of_order=True)
    rig.fill(rig.a, queue)
    rig.fill(rig.a, queue)


@breach("race: fill and fill .* same bytes")
def two_queues_with_no_events(rig):
    rig.fill_with_no_event(rig.a, rig.one)
    rig.fill_with_no_event(rig.a, rig.two)


@breach("race: fill and fill .* same bytes")
def marker_in_the_place_of_a_barrier(rig):
    queue = rig.queue(out_of_order=True)
    rig.fill(rig.a, queue)
    rig.mark(queue)
    rig.fill(rig.a, queue)


@breach("race: fill and fill .* same bytes")
def barrier_behind_another_queue_only(rig):
    queue = rig.queue(out_of_order=True)
    rig.fill(rig.a, queue)
    rig.driver.follow(queue, [rig.fill(rig.b, rig.one)])
    rig.fill(rig.a, queue)


@breach("race: fill and fill .* same bytes")
def barrier_behind_too_early_a_marker(rig):
    marker = rig.mark(rig.one)
    rig.fill(rig.a, rig.one)
    rig.driver.follow(rig.two, [marker])
    rig.fill(rig.a, rig.two)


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
        rig.release_last_event()


@breach("releasing an unfinished transfer's event")
def unfinished_transfer_released(rig):
    rig.move(rig.a, rig.one, up=True)
    rig.release_last_event()


@breach("1 events are unreleased at close")
def forgotten_event(rig):
    rig.driver.fill(rig.a, ALL, b"\1", rig.one, [])


@breach("1 events are unreleased at close")
def forgotten_marker(rig):
    rig.driver.mark(rig.one)


@breach("double release of an event")
def event_released_twice(rig):
    rig.driver.release_events([rig.fill(rig.a, rig.one)])


@breach("use after release: a barrier behind an event")
def released_event_in_a_wait_list(rig):
    event = rig.fill(rig.a, rig.one)
    rig.release_last_event()
    rig.driver.follow(rig.two, [event])


@breach("use after release: a wait for an event")
def released_event_acknowledged(rig):
    rig.wait(event := rig.fill(rig.a, rig.one))
    rig.release_last_event()
    rig.driver.acknowledge([event])


@breach("use after release: the status of an event")
def released_event_polled_on_the_loop(rig):
    event = rig.fill(rig.a, rig.one)
    rig.release_last_event()
    event.is_done()


@breach("a wait for a running command")
def running_command_acknowledged(rig):
    rig.driver.acknowledge([rig.fill(rig.a, rig.one)])


@breach("downloaded data is used, though nothing has waited")
def download_only_polled_for(rig):
    rig.move(rig.a, rig.one, up=False)
    rig.wait(marker := rig.mark(rig.one))
    rig.driver.check_acknowledged(marker)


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
    rig.driver.copy(rig.a, Box(0, 64), rig.a, Box(32, 64), rig.one, None)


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
    names = {*dir(Driver), *Driver.__annotations__}
    with rigged() as rig:
        assert not {name for name in names if name[0] != "_"} - set(dir(rig.driver))


def test_ordered_commands_do_not_race():
    with rigged() as rig:
        rig.fill(rig.a, rig.one)
        first = rig.fill(rig.a, rig.one)
        rig.driver.follow(rig.two, [first])
        rig.fill(rig.b, rig.two)
        last = rig.fill(rig.a, rig.two, value=b"\7")
        rig.driver.flush(rig.one)
        rig.wait(last)
        rig.wait(rig.move(rig.a, rig.one, up=False))
        assert (rig.host == 7).all()


@pytest.mark.parametrize("out_of_order", [False, True])
def test_barriers_hold_all_later_commands_behind_their_events(out_of_order):
    with rigged() as rig:
        queue = rig.queue(out_of_order=out_of_order)
        with rig.fake.hold("bump"):
            earlier = rig.fill(rig.b, queue, box=Box(0, 512))
            rig.launch("bump", rig.a)
            rig.driver.follow(queue, [rig.mark(rig.one)])
            later = [rig.fill(rig.b, queue, box=Box(512, 512))]
            rig.driver.follow(queue, [rig.mark(rig.two)])  # The first barrier still counts.
            later.append(rig.fill(rig.a, queue))
            assert rig.ends(earlier)
            assert not any(map(rig.ends, later))
        assert all(map(rig.ends, later))
        assert (rig.a.bytes == 1).all()


def test_only_a_barrier_or_a_marker_follows_earlier_commands_of_an_out_of_order_queue():
    with rigged() as rig:
        queue = rig.queue(out_of_order=True)
        with rig.fake.hold("upload"):
            rig.move(rig.a, queue, up=True)
            marker, beside = rig.mark(queue), rig.fill(rig.b, queue)
            rig.driver.follow(queue, ())
            behind = rig.fill(rig.a, queue)
            assert [rig.ends(event) for event in (marker, beside, behind)] == [False, True, False]
        assert rig.ends(marker)
        assert rig.ends(behind)
        assert (rig.a.bytes == 1).all()


def test_a_wait_for_a_marker_covers_the_downloads_before_it():
    with rigged() as rig:
        rig.driver.start_transfer(rig.a, ALL, HostBytes(rig.host), False, rig.one, None)
        rig.wait(marker := rig.mark(rig.one))
        rig.driver.acknowledge([marker])
        rig.driver.check_acknowledged(marker)
        assert (rig.host == GARBAGE).all()


@pytest.mark.parametrize("teller", ["marker", "command"])
def test_the_failure_of_a_command_with_no_event_shows_in_the_next_event_of_its_queue(teller):
    with rigged() as rig:
        earlier = rig.mark(rig.one)
        rig.fake.inject("status", call="fill")
        for _ in range(3):
            rig.fill_with_no_event(rig.a, rig.one)
        event = rig.mark(rig.one) if teller == "marker" else rig.fill(rig.a, rig.one)
        later, elsewhere = rig.mark(rig.one), rig.mark(rig.two)
        with pytest.raises(DeviceError):
            rig.wait(event)
        with pytest.raises(DeviceError):
            rig.driver.acknowledge([earlier, event])
        assert all(map(rig.ends, [earlier, later, elsewhere]))
        assert (rig.a.bytes == GARBAGE).all()


def test_where_markers_tell_no_failures_only_a_commands_own_event_does():
    with rigged(markers_tell_failures=False) as rig:
        assert not rig.driver.markers_tell_failures
        rig.wait(rig.fill(rig.a, rig.one))
        rig.fake.inject("status", call="fill")
        rig.fill_with_no_event(rig.a, rig.one)
        events = [rig.mark(rig.one), rig.fill(rig.b, rig.one)]
        assert all(map(rig.ends, events))
        rig.driver.acknowledge(events)
        assert (rig.a.bytes == GARBAGE).all()

        rig.fake.inject("status", call="fill")
        event = rig.fill(rig.a, rig.one)
        assert rig.ends(rig.mark(rig.one))
        with pytest.raises(DeviceError):
            rig.wait(event)


@pytest.mark.parametrize("contagious", [False, True])
def test_a_failure_crosses_a_barrier_only_if_it_is_contagious(contagious):
    with rigged(contagious=contagious) as rig:
        rig.fake.inject("status", call="fill")
        rig.driver.follow(rig.two, [rig.fill(rig.a, rig.one)])
        event = rig.fill(rig.b, rig.two)
        with pytest.raises(DeviceError) if contagious else contextlib.nullcontext():
            assert rig.ends(event)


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
        (Submitter, "follow", lambda submitter, lane, ahead: True, "race"),
        (_pool.Pool, "give", lambda pool, block: None, "buffer is unreleased"),
        (Inbox, "exclusive", lambda _: contextlib.nullcontext(), "without the gate"),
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
