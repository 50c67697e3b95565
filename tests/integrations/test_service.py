"""examples/service.py, on a real server at a free loopback port."""

import asyncio
import http.client
import io
import re
import signal
import socket
import struct
import subprocess
import sys
import zlib
from contextlib import asynccontextmanager

import numpy as np
import pytest

from ..helpers.host_tasks import Gate
from ..helpers.paths import ROOT
from ..helpers.waiting import until

httpx = pytest.importorskip("httpx")
uvicorn = pytest.importorskip("uvicorn")
ndimage = pytest.importorskip("scipy.ndimage")
Image = pytest.importorskip("PIL.Image")
pytest.importorskip("starlette")

SHAPE = 12, 17
RESERVE = 2 * 4 * SHAPE[0] * SHAPE[1]
COEFFICIENTS = 4 * (11 + 9)
NEVER = 1e6  # seconds


@pytest.fixture
def anyio_backend():
    return "asyncio"  # as uvicorn is


@pytest.fixture(autouse=True)
def _importable_and_quiet(monkeypatch, caplog):
    monkeypatch.syspath_prepend(ROOT / "examples")
    yield
    assert [record.getMessage() for record in caplog.get_records("call")] == []


def noise(seed, shape=SHAPE):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def encode(values, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(values).save(file, kind)
    return file.getvalue()


def assert_edges(png, values, blurs=1):
    blurred = (values - values.min()) / np.ptp(values)
    for _ in range(blurs):
        blurred = ndimage.gaussian_filter(blurred, 1.5, radius=5, mode="nearest")
    dx, dy = (ndimage.sobel(blurred, axis, mode="nearest") for axis in (0, 1))
    got = np.asarray(Image.open(io.BytesIO(png))) / 65535
    np.testing.assert_allclose(got, np.hypot(dx, dy) / 2, atol=2e-5)


class Client:
    """Talks to a running service, and can hold the requests that reach the device."""

    def __init__(self, service, http):
        self.service, self.http = service, http

    def post(self, body, route="/edges"):
        return asyncio.create_task(self.http.post(route, content=body))

    async def expect_right(self, values, kind="PNG", route="/edges"):
        response = await self.post(encode(values, kind), route)
        assert (response.status_code, response.headers["content-type"]) == (200, "image/png")
        assert_edges(response.content, values)

    async def health(self, *keys):
        report = (await self.http.get("/health")).raise_for_status().json()
        return tuple(report[key] for key in keys)

    @asynccontextmanager
    async def raw(self, length, body):
        """Send what httpx would not. The client hangs up as the block ends."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.http.base_url.port)
        head = f"POST /edges HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {length}\r\n\r\n"
        writer.write(head.encode() + body)
        try:
            yield reader
        finally:
            writer.close()
            await writer.wait_closed()

    async def until_waiting(self, count):
        await until(lambda: self.service.ctx.statistics().waiting_scopes == count)

    async def until_requests(self, count):
        await until(lambda: self.service.requests.total() == count)

    async def send_urgent(self, values):
        """Return the task of an urgent request, once that waits for the next batch."""
        waiting = self.service.batcher.waiting
        count = len(waiting)
        task = asyncio.create_task(self.expect_right(values, route="/urgent"))
        await until(lambda: len(waiting) > count)
        return task


@asynccontextmanager
async def serve(**limits):
    """Run the service, and check afterwards that nothing is left of its requests, or of it."""
    from service import Limits, Service

    service = Service(Limits(**{"timeout": NEVER, "memory_limit": 1 << 20} | limits))
    config = uvicorn.Config(service.app, lifespan="on", ws="none", log_config=None)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await until(lambda: server.started or serving.done())
            async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
                client = Client(service, http)
                keys = "live_resources", "bytes_in_use", "bytes_reserved", "open_scopes"
                assert await client.health(*keys) == (4, COEFFICIENTS, 0, 0)
                yield client
                await client.until_requests(0)
                assert await client.health(*keys) == (4, COEFFICIENTS, 0, 0)
        finally:
            server.should_exit = True
            await serving
    left = service.ctx.statistics()
    assert (left.live_resources, left.pending_commands, left.bytes_in_use) == (0, 0, 0)
    assert left.peak_bytes <= service.limits.memory_limit


@pytest.fixture
def hold(monkeypatch):
    """``hold(task)`` follows the next request's kernels with a host task, as hard to stop."""
    from batches import StackDetector

    tasks = []

    async def edges(self, scope, stack, blurs, real=StackDetector.edges):
        tensor = await real(self, scope, stack, blurs)
        if tasks:
            scope.run_host(tasks.pop(0), writes=[tensor])
        return tensor

    monkeypatch.setattr(StackDetector, "edges", edges)
    return tasks.append


@pytest.fixture
def deadlines(monkeypatch):
    """An event for each request, in order of arrival, which makes its time run out."""
    events = []

    async def sleep(seconds):
        events.append(asyncio.Event())
        await events[-1].wait()

    monkeypatch.setattr("service.sleep", sleep)
    return events


async def test_concurrent_requests_each_get_their_own_answer(device_options):
    async with serve(memory_limit=COEFFICIENTS + 3 * RESERVE) as client:
        await asyncio.gather(
            *[
                client.expect_right(noise(n, (3 + n, 19 - n)), "TIFF" if n % 2 else "PNG")
                for n in range(16)
            ]
        )


async def test_a_timeout_is_answered_while_the_work_drains(hold, deadlines):
    async with serve(max_requests=1) as client:
        with Gate() as gate:
            hold(gate)
            late = client.post(encode(noise(0)))
            await until(gate.entered.is_set)
            deadlines[0].set()
            assert (await late).status_code == 504
            busy = await client.health("requests", "open_scopes", "bytes_in_use")
            assert busy == (1, 1, COEFFICIENTS + RESERVE)
            assert (await client.post(encode(noise(1)))).status_code == 503
        await client.until_requests(0)
        await client.expect_right(noise(2))


async def test_the_real_clock_ends_a_request_that_cannot_finish():
    async with (
        serve(timeout=0.5, memory_limit=COEFFICIENTS + RESERVE) as client,
        client.service.ctx.open_scope(reserve=RESERVE),  # all the memory
        client.raw(len(body := encode(noise(0))), body) as waiting,
        client.raw(100, b"too little") as unfinished,
    ):
        assert b" 504 " in await waiting.readline()
        assert b" 408 " in await unfinished.readline()


async def test_a_full_service_with_timeouts_and_disconnects(hold, deadlines, device_options):
    body = encode(noise(0))
    async with serve(max_requests=7, memory_limit=COEFFICIENTS + 2 * RESERVE) as client:
        with Gate() as first, Gate() as second:
            hold(first)
            hold(second)
            patient = [asyncio.create_task(client.expect_right(noise(1)))]
            await until(first.entered.is_set)
            async with client.raw(len(body), body):  # leaves while on the device
                await until(second.entered.is_set)
                late = client.post(body)
                await client.until_waiting(1)
                patient += [asyncio.create_task(client.expect_right(noise(n))) for n in (2, 3)]
                await client.until_waiting(3)
                async with client.raw(len(body), body), client.raw(len(body), body[:50]):
                    await client.until_waiting(4)  # one leaves from the queue, one mid-body
                    await client.until_requests(7)
                    for refusal in await asyncio.gather(*[client.post(body) for _ in range(3)]):
                        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
            deadlines[2].set()
            assert (await late).status_code == 504
            await client.until_requests(4)
            assert await client.health("open_scopes", "waiting_scopes") == (2, 2)
            second.open()
            await asyncio.gather(*patient[1:])  # they pass the first, which is still held
            assert not patient[0].done()
        await patient[0]


async def test_urgent_requests_of_one_shape_share_a_batch(hold, deadlines, device_options):
    async with serve(max_urgent_pixels=3 * SHAPE[0] * SHAPE[1]) as client:
        batches, work = [], client.service.batcher.work
        client.service.batcher.work = lambda stack: batches.append(stack.shape) or work(stack)
        with Gate() as gate:
            hold(gate)
            running = client.post(encode(noise(0)), "/urgent")
            await until(gate.entered.is_set)
            waiting = client.post(encode(noise(0)), "/urgent")
            await until(lambda: client.service.batcher.waiting)
            for deadline, late in zip(deadlines, (running, waiting), strict=True):
                deadline.set()
                assert (await late).status_code == 504
            await client.until_requests(0)
            shapes = [SHAPE, (5, 40), SHAPE, SHAPE, SHAPE]
            tasks = [await client.send_urgent(noise(n, shape)) for n, shape in enumerate(shapes)]
        await asyncio.gather(*tasks)
        assert batches == [(1, *SHAPE), (3, *SHAPE), (1, 5, 40), (1, *SHAPE)]
        assert (await client.post(encode(noise(0, (25, 25))), "/urgent")).status_code == 413


@pytest.mark.parametrize("priority", [0, 1])
async def test_an_urgent_request_passes_bulk_requests_by_its_priority(hold, priority):
    limits = {"max_requests": 2, "memory_limit": COEFFICIENTS + RESERVE, "priority": priority}
    async with serve(**limits) as client:
        with Gate() as first, Gate() as second:
            hold(first)
            hold(second)
            tasks = [asyncio.create_task(client.expect_right(noise(n))) for n in (0, 1)]
            await until(first.entered.is_set)
            await client.until_waiting(1)  # The bulk route is now full.
            tasks.append(asyncio.create_task(client.expect_right(noise(2), route="/urgent")))
            await client.until_waiting(2)
            first.open()
            await until(second.entered.is_set)
            assert ("priority 1" in client.service.ctx.describe()) == bool(priority)
        await asyncio.gather(*tasks)


async def test_a_bulk_request_says_how_often_to_blur():
    async with serve(max_blurs=33) as client:
        body = encode(noise(0))
        assert_edges((await client.post(body, "/edges?blurs=33")).content, noise(0), 33)
        for blurs in ("0", "34", "-1", "1.5", "", "9" * 5000):
            response = await client.post(body, f"/edges?blurs={blurs}")
            assert (response.status_code, "from 1 to 33" in response.text) == (400, True)


def claiming(width, height):
    """A small PNG whose header claims another size."""
    png = encode(noise(0))
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


async def chunked(body):
    for start in range(0, len(body), 64):
        yield body[start : start + 64]


async def test_bad_bodies_are_refused_and_harm_nothing():
    png, two_pages, page = encode(noise(0)), io.BytesIO(), Image.new("L", (4, 4))
    page.save(two_pages, "TIFF", save_all=True, append_images=[page])
    cases = [
        (b"", 400, "must be a picture"),
        (b"<html></html>", 400, "must be a picture"),
        (encode(noise(0), "BMP"), 400, "PNG, JPEG, TIFF"),
        (png[:-80], 400, "truncated"),
        (encode(np.full(SHAPE, np.nan, np.float32), "TIFF"), 400, "no finite pixel"),
        (two_pages.getvalue(), 400, "several pictures"),
        (bytes(4097), 413, "4096 bytes"),
        (chunked(bytes(4097)), 413, "4096 bytes"),
        (encode(np.zeros((1000, 1000), np.uint8)), 413, "1000 x 1000"),
        (claiming(10_000, 10_000), 413, "pixels"),  # Pillow warns of this one
        (claiming(2**31 - 1, 2**31 - 1), 413, "pixels"),  # and refuses this one
    ]
    async with serve(max_bytes=4096, max_pixels=1000) as client:
        responses = await asyncio.gather(*[client.post(body) for body, _, _ in cases])
        for response, (_, status, cause) in zip(responses, cases, strict=True):
            assert (response.status_code, cause in response.text) == (status, True), response.text
        async with client.raw(1 << 40, b"") as reader:  # refused before any of it is sent
            assert b" 413 " in await reader.readline()
        assert_edges((await client.post(chunked(png))).content, noise(0))


@pytest.mark.parametrize(
    "limit", [{"max_pixels": SHAPE[0] * SHAPE[1]}, {"memory_limit": COEFFICIENTS + RESERVE}]
)
async def test_a_picture_may_reach_a_limit_but_not_pass_it(limit):
    async with serve(**limit) as client:
        await client.expect_right(noise(0))
        assert (
            await client.post(encode(noise(0, (1, SHAPE[0] * SHAPE[1] + 1))))
        ).status_code == 413


@pytest.mark.parametrize("route", ["/edges", "/urgent"])
async def test_a_failed_command_fails_its_request_alone(hold, caplog, route):
    def fail(array):
        raise ArithmeticError("planted")

    async with serve() as client:
        hold(fail)
        assert (await client.post(encode(noise(0)), route)).status_code == 500
        await until(lambda: "planted" in caplog.text)
        caplog.clear()
        await client.expect_right(noise(1), route=route)


def test_the_script_serves_on_loopback_until_ctrl_c():
    script = [sys.executable, "-W", "error", ROOT / "examples/service.py", "--port", "0"]
    with subprocess.Popen(script, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as server:
        try:
            ports = (re.search(rb"http://127\.0\.0\.1:(\d+)", line) for line in server.stderr)
            connection = http.client.HTTPConnection("127.0.0.1", int(next(filter(None, ports))[1]))
            connection.request("POST", "/edges", encode(noise(0)))
            assert_edges(connection.getresponse().read(), noise(0))
            connection.close()
        finally:
            server.send_signal(signal.SIGINT)
        assert b"Application shutdown complete" in server.stderr.read()
    assert server.returncode == 0
