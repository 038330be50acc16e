"""Whether one client's worst requests hold up another's stream, or `/health`.

Run it on Linux with `.venv/bin/python benchmarks/isolation.py`. It takes under two minutes. The
daemon has the 135M model, one thread and one slot, and 2 GiB of address space.
"""

import json
import random
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx

from spectune.tuner.config import DEFAULT_DRAFT

CAP_BYTES = 2 * 2**30
SECONDS, QUIET_SECONDS, POLL_SECONDS = 3.0, 2.0, 0.02
PERIOD_SECONDS = 1.0
"""An input is sent again this long after it was last sent, or else as soon as it is answered."""
REPEATS = 5
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
WORDS = "river lamp orchard engine winter ladder copper harbour violin meadow signal bread."
STREAM = {"prompt": "1, 2,", "stream": True, "ignore_eos": True, "speculative.n_max": 0}


class Daemon:
    def __init__(self, process: subprocess.Popen[bytes], port: int) -> None:
        self.process, self.port = process, port
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)

    def connect(self, data: bytes = b"") -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(data)
        return connection

    def status_of(self, request: bytes) -> str:
        """A stream's status comes as soon as it is queued, and then this hangs up."""
        with self.connect(request) as connection:
            return connection.recv(12)[9:].decode()

    def mebibytes(self, field: str) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) / 1024

    def forget_peak(self) -> float:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")
        return self.mebibytes("VmRSS")


@dataclass(frozen=True)
class Window:
    health_seconds: list[float]
    arrivals: list[float]
    """Of the stream's tokens."""
    more_mebibytes: float

    @property
    def rate(self) -> float:
        return (len(self.arrivals) - 1) / (self.arrivals[-1] - self.arrivals[0])

    @property
    def gap(self) -> float:
        return max(later - earlier for earlier, later in pairwise(self.arrivals))


@contextmanager
def capped_daemon() -> Iterator[Daemon]:
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        flags = f"-hf {DEFAULT_DRAFT} -c 2048 -np 1 -t 1 --max-queue 4 --port {port}".split()
        command = [sys.executable, "-m", "spectune.tuner", "serve", "--state-dir", folder, *flags]
        with subprocess.Popen(command, stderr=log) as process:
            resource.prlimit(process.pid, resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
            daemon = Daemon(process, port)
            try:
                while process.poll() is None:
                    with suppress(httpx.TransportError):
                        if daemon.http.get("/health").is_success:
                            break
                    time.sleep(0.1)
                yield daemon
            finally:
                if process.poll():
                    print(f"The daemon ended:\n{Path(log.name).read_text()[-1000:]}")
                process.kill()


def post(route: str, **body: Any) -> bytes:
    data = json.dumps({"stream": True, "max_tokens": 1, **body}).encode()
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


def prose(size: int) -> str:
    return " ".join(random.Random(0).choices(WORDS.split(), k=size // 6))[:size]


def messages(count: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Note {number}."} for number in range(count)]


def inputs(daemon: Daemon) -> dict[str, Callable[[], str]]:
    def sent(request: bytes) -> Callable[[], str]:
        return lambda: daemon.status_of(request)

    def left(request: bytes, count: int, seconds: float) -> Callable[[], str]:
        def send() -> str:
            with ExitStack() as clients:
                for _ in range(count):
                    clients.enter_context(daemon.connect(request))
                time.sleep(seconds)
            return "none read"

        return send

    short, long = post(TEXT, prompt="a"), prose(15_000_000)

    def queue_and_leave() -> str:
        return ", ".join(sorted({daemon.status_of(short) for _ in range(137)}))

    pattern = {"type": "string", "pattern": "a?" * 40_000}
    return {
        "400,000 wrong items": sent(post(TEXT, prompt=[1.5] * 400_000)),
        "1.5 million wrong items": sent(post(TEXT, prompt=[1.5] * 1_500_000)),
        "10,000 messages": sent(post(CHAT, messages=messages(10_000))),
        "15 MB of prose": sent(post(TEXT, prompt=long)),
        "15 MB of prose to /tokenize": sent(post("/tokenize", content=long)),
        "500 kB to /tokenize": sent(post("/tokenize", content=long[:500_000])),
        "Six of 10,000 messages, abandoned": left(post(CHAT, messages=messages(10_000)), 6, 0.3),
        "Six of 15 MB, abandoned": left(post("/tokenize", content=long), 6, 0.3),
        "137 that queue and hang up": queue_and_leave,
        "900 silent connections": left(b"", 900, SECONDS),
        '`"a"? ` 13,000 times in GBNF': sent(
            post(TEXT, prompt="a", grammar="root ::= " + '"a"? ' * 13_000)
        ),
        "`a?` 40,000 times in a pattern": sent(post(TEXT, prompt="a", json_schema=pattern)),
    }


@contextmanager
def watched(daemon: Daemon) -> Iterator[list[Window]]:
    """Streams a new answer and polls `/health` for as long as the block runs."""
    health, arrivals, result = list[float](), list[float](), list[Window]()
    flowing, done = threading.Event(), threading.Event()

    def stream() -> None:
        with daemon.http.stream("POST", TEXT, json=STREAM) as response:
            for line in response.iter_lines():
                if line.startswith("data:"):
                    arrivals.append(time.perf_counter())
                    flowing.set()
                    if done.is_set():
                        return

    def poll() -> None:
        while not done.wait(POLL_SECONDS):
            started = time.perf_counter()
            daemon.http.get("/health").raise_for_status()
            health.append(time.perf_counter() - started)

    with ThreadPoolExecutor() as pool:
        tasks = [pool.submit(stream)]
        flowing.wait(30)
        tasks.append(pool.submit(poll))
        before = daemon.forget_peak()
        try:
            yield result
        finally:
            done.set()
        for task in tasks:
            task.result()
    result.append(Window(health, arrivals, daemon.mebibytes("VmHWM") - before))


def quiet(daemon: Daemon) -> Window:
    with watched(daemon) as result:
        time.sleep(QUIET_SECONDS)
    return result[0]


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def health_of(seconds: list[float]) -> str:
    return f"{1000 * statistics.median(seconds):.1f}, {1000 * max(seconds):.0f}"


def isolation(daemon: Daemon) -> None:
    """Each input is compared with the quiet windows just before and after it."""
    cases = inputs(daemon)
    daemon.status_of(post(TEXT, prompt="a", grammar='root ::= "a"'))  # Indexes the vocabulary.
    quiets = [quiet(daemon)]
    heads = "/health ms: median, worst", "Rate / quiet", "Longest gap ms (/ quiet)", "More MiB"
    row("Input", "Status", "Seconds", *heads)
    row(*["---"] * 7)
    for name, send in cases.items():
        statuses, seconds = Counter[str](), []
        with watched(daemon) as result:
            ends = time.perf_counter() + SECONDS
            while (started := time.perf_counter()) < ends:
                statuses[send()] += 1
                seconds.append(time.perf_counter() - started)
                time.sleep(max(0, PERIOD_SECONDS - seconds[-1]))
        quiets.append(quiet(daemon))
        (window,), beside = result, quiets[-2:]
        row(
            name,
            "; ".join(statuses),
            f"{statistics.median(seconds):.2f}",
            health_of(window.health_seconds),
            f"{window.rate / statistics.mean(each.rate for each in beside):.2f}",
            f"{1000 * window.gap:.0f} ({window.gap / max(each.gap for each in beside):.1f})",
            f"{window.more_mebibytes:.0f}",
        )
    rates, gaps = [each.rate for each in quiets], [1000 * each.gap for each in quiets]
    row(
        f"Quiet, {len(quiets)} windows",
        *[""] * 2,
        health_of([seconds for each in quiets for seconds in each.health_seconds]),
        f"{min(rates):.0f} to {max(rates):.0f} tokens/s",
        f"{min(gaps):.0f} to {max(gaps):.0f}",
        "",
    )


def growth(daemon: Daemon) -> None:
    """On an idle daemon, through the routes that read a prompt whole and generate nothing."""
    kinds: dict[str, Callable[[int], bytes]] = {
        "1,000 messages": lambda n: post(f"{CHAT}/input_tokens", messages=messages(1000 * n)),
        "100 kB of prose": lambda n: post("/tokenize", content=prose(100_000 * n)),
        "30,000 token ids": lambda n: post("/detokenize", tokens=[300] * 30_000 * n),
        "30,000 wrong items": lambda n: post(TEXT, prompt=[1.5] * 30_000 * n),
    }
    row("Request", *(f"×{n}: ms (range), more MiB" for n in (1, 3, 10)), "Time, ×10 / ×1")
    row(*["---"] * 5)
    for name, make in kinds.items():
        cells, medians = [], []
        for request in map(make, (1, 3, 10)):
            before, times = daemon.forget_peak(), []
            for _ in range(REPEATS):
                started = time.perf_counter()
                daemon.status_of(request)
                times.append(1000 * (time.perf_counter() - started))
            medians.append(statistics.median(times))
            more = daemon.mebibytes("VmHWM") - before
            cells.append(f"{medians[-1]:.0f} ({min(times):.0f}-{max(times):.0f}), {more:.1f}")
        row(name, *cells, f"{medians[-1] / medians[0]:.1f}")


def main() -> None:
    with capped_daemon() as daemon:
        growth(daemon)  # First, while the heap has no room left over from larger requests.
        print()
        isolation(daemon)


if __name__ == "__main__":
    main()
