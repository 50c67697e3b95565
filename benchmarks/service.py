"""Drive examples/service.py over HTTP, and plot the urgent route's latency against the bulk load.

It starts the server itself, on 127.0.0.1: once with priorities, and once without.
"""

from __future__ import annotations

import argparse
import io
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from time import perf_counter, sleep
from typing import NamedTuple

import numpy as np
import pyopencl as cl
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter
from PIL import Image
from scipy import ndimage

import aclasync

from .harness import check
from .report import machine

_SERVICE = Path(__file__).parents[1] / "examples" / "service.py"
_MODES = {"with priorities": 1, "without priorities": 0}
_URGENT_CLIENTS, _URGENT_SIDE = 2, 64
_PAUSE = 0.005  # An urgent client waits this many seconds between its requests.
_HEADER = (
    "| server | bulk clients | urgent requests | median, ms | 95%, ms | bulk requests a second |\n"
    "| --- | --- | --- | --- | --- | --- |"
)


class Result(NamedTuple):
    clients: int
    latencies: list[float]  # These are in milliseconds.
    bulk_rate: float


class Job:
    """A request and its right answer.

    The picture is a profile along x plus one along y, so SciPy need only blur the two profiles.
    """

    def __init__(self, route: str, side: int, blurs: int, seed: int) -> None:
        self._path = f"{route}?blurs={blurs}"
        levels = np.random.default_rng(seed).integers(0, 128, (2, 8), np.uint8)
        profiles = levels[:, np.arange(side) * 8 // side]
        picture, file = np.add.outer(*profiles), io.BytesIO()
        Image.fromarray(picture).save(file, "PNG")
        self._body = file.getvalue()
        blurred = profiles / np.ptp(picture)
        for _ in range(blurs):
            blurred = ndimage.gaussian_filter1d(blurred, 1.5, radius=5, mode="nearest")
        down, across = ndimage.correlate1d(blurred, [-2, 0, 2], mode="nearest")
        self._edges = np.minimum(np.hypot.outer(down, across), 1)
        self._right_answers: set[bytes] = set()  # Decoding each anew would hold up the clients.

    def send(self, connection: HTTPConnection) -> float:
        """Check the answer, and return the seconds that it took to come."""
        began = perf_counter()
        connection.request("POST", self._path, self._body)
        response = connection.getresponse()
        answer, seconds = response.read(), perf_counter() - began
        if response.status != 200:
            raise SystemExit(f"{self._path} gave {response.status}: {answer!r}")
        if answer not in self._right_answers:
            edges = np.asarray(Image.open(io.BytesIO(answer))) / 65535
            check(np.allclose(edges, self._edges, rtol=1e-3, atol=5e-5), self._path)
            self._right_answers.add(answer)
        return seconds


@contextmanager
def _server(device: cl.Device, priority: int, clients: int, blurs: int) -> Iterator[int]:
    """Run the example in a process of its own, and yield its port."""
    options = {"port": 0, "device": device.name.strip(), "priority": priority, "timeout": 60}
    options |= {"max-requests": 2 * (clients + _URGENT_CLIENTS), "max-blurs": blurs}
    command = [sys.executable, str(_SERVICE), *(f"--{k}={v}" for k, v in options.items())]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as server:
        assert server.stderr is not None
        log = ""
        try:
            while not (address := re.search(r"http://127\.0\.0\.1:(\d+)", log)):
                if not (line := server.stderr.readline()):
                    raise SystemExit("the service did not start")
                log += line
            yield int(address[1])
        finally:
            server.send_signal(signal.SIGINT)
            log += server.communicate()[1]
            if server.returncode or "ERROR" in log:
                print(log, file=sys.stderr)


def _connect(port: int) -> closing[HTTPConnection]:
    return closing(HTTPConnection("127.0.0.1", port, timeout=60))


def _measure(port: int, urgent: list[Job], bulk: Job, clients: int, seconds: float) -> Result:
    """Each client sends its next request once it has the answer to the last."""
    stop = threading.Event()

    def keep_sending(job: Job, pause: float) -> list[float]:
        with _connect(port) as connection:
            times = [job.send(connection)]
            while not stop.wait(pause):
                times.append(job.send(connection))
        return times

    began = perf_counter()
    with ThreadPoolExecutor(clients + len(urgent)) as threads:
        try:
            loads = [threads.submit(keep_sending, bulk, 0) for _ in range(clients)]
            sleep(seconds / 5 if clients else 0)  # The bulk work reaches the device first.
            probes = [threads.submit(keep_sending, job, _PAUSE) for job in urgent]
            sleep(seconds)
        finally:
            stop.set()
    rate = sum(len(load.result()) for load in loads) / (perf_counter() - began)
    return Result(clients, [1e3 * time for probe in probes for time in probe.result()], rate)


def _plot(results: dict[str, list[Result]], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title)
    latency, bulk = figure.subplots(1, 2, sharex=True)
    for number, (mode, rows) in enumerate(results.items()):
        clients, colour = [row.clients for row in rows], f"C{number}"
        for name, percent, style in (("median", 50, "o-"), ("95%", 95, "^--")):
            times = [np.percentile(row.latencies, percent) for row in rows]
            latency.plot(clients, times, style, color=colour, label=f"{mode}, {name}")
        bulk.plot(clients, [row.bulk_rate for row in rows], "o-", color=colour, label=mode)
        bulk.set_xticks(clients)
    latency.set(xlabel="bulk clients", ylabel="latency of an urgent request, ms", yscale="log")
    bulk.set(xlabel="bulk clients", ylabel="bulk requests a second", ylim=0)
    latency.yaxis.set(major_formatter="{x:g}", minor_formatter=LogFormatter())
    latency.legend()
    bulk.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.service", description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[0, 2, 6, 12], help="of bulk")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each load")
    parser.add_argument("--side", type=int, help="of a bulk picture: 2048 on a GPU, else 768")
    parser.add_argument("--blurs", type=int, help="of a bulk picture: 4000 on a GPU, else 12")
    parser.add_argument("--out", type=Path, default=Path("out/service"), help="without a suffix")
    args = parser.parse_args()
    device = aclasync.devices()[0]
    side, blurs = (2048, 4000) if device.type & cl.device_type.GPU else (768, 12)
    side, blurs = args.side or side, args.blurs or blurs
    bulk = Job("/edges", side, blurs, seed=0)
    urgent = [Job("/urgent", _URGENT_SIDE, 1, seed=1 + n) for n in range(_URGENT_CLIENTS)]
    load = f"A bulk request blurs {side} x {side} pixels {blurs} times."
    lines = [machine(device), "", load, "", _HEADER]
    print(*lines, sep="\n")
    results: dict[str, list[Result]] = {mode: [] for mode in _MODES}
    for mode, priority in _MODES.items():
        with _server(device, priority, max(args.clients), blurs) as port:
            _measure(port, urgent, bulk, 1, 0.3)  # A kernel's first launch may compile it.
            for clients in args.clients:
                results[mode].append(row := _measure(port, urgent, bulk, clients, args.seconds))
                median, high = np.percentile(row.latencies, [50, 95])
                lines.append(
                    f"| {mode} | {clients} | {len(row.latencies)} | {median:.1f} | {high:.1f} "
                    f"| {row.bulk_rate:.1f} |"
                )
                print(lines[-1], flush=True)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.with_suffix(".md").write_text("\n".join([*lines, ""]), "utf-8")
    _plot(results, device.name.strip(), args.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
