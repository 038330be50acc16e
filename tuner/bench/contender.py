"""A server under test: started as its own process on loopback, and timed at the client."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil
from pydantic import BaseModel

from spectune.runtime.errors import SpectuneError

SERVE = [sys.executable, "-m", "spectune.tuner", "serve"]

_STOP_SECONDS = 30


class Contender(BaseModel):
    name: str
    command: list[str]
    """Without --host and --port."""
    has_draft_model: bool

    @property
    def is_own(self) -> bool:
        return self.command[1 : len(SERVE)] == SERVE[1:]


class Result(BaseModel):
    """One contender's answer to one prompt."""

    contender: str
    prompt: int
    task: str
    text: str
    tokens: int
    first_token_seconds: float
    seconds: float
    drafted_tokens: int
    accepted_tokens: int
    peak_memory_bytes: int


@dataclass(frozen=True, slots=True)
class Server:
    name: str
    process: subprocess.Popen[bytes]
    client: httpx.Client
    log: Path

    def answer(self, number: int, task: str, request: dict[str, object]) -> Result:
        body = request | {"stream": True}
        timings: dict[str, int] = {}
        text, first_token_at, started = "", 0.0, time.perf_counter()
        try:
            for chunk in self._chunks(body):
                first_token_at = first_token_at or time.perf_counter()
                text += "".join(each["delta"].get("content") or "" for each in chunk["choices"])
                timings = chunk.get("timings", timings)
            return Result(
                contender=self.name,
                prompt=number,
                task=task,
                text=text,
                tokens=timings["predicted_n"],
                first_token_seconds=first_token_at - started,
                seconds=time.perf_counter() - started,
                drafted_tokens=timings.get("draft_n", 0),
                accepted_tokens=timings.get("draft_n_accepted", 0),
                peak_memory_bytes=_peak_memory_bytes(self.process.pid),
            )
        except (httpx.HTTPError, KeyError, ValueError) as error:
            raise SpectuneError(
                f"{self.name} failed on prompt {number + 1}: {error!r}. See {self.log}."
            ) from error

    def _chunks(self, body: dict[str, object]) -> Iterator[dict[str, Any]]:
        with self.client.stream("POST", "/v1/chat/completions", json=body) as response:
            if response.is_error:
                raise ValueError(response.read().decode(errors="replace"))
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))


@contextmanager
def running(contender: Contender, log: Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    command = [*contender.command, "--host", "127.0.0.1", "--port", str(port)]
    # The command says everything, so that it can be saved with the results and run again.
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("SPECTUNE_", "LLAMA_"))}
    with (
        log.open("ab") as output,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as client,
    ):
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=variables
        )
        try:
            server = Server(contender.name, process, client, log)
            _wait_until_ready(server)
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()


def _wait_until_ready(server: Server) -> None:
    while server.process.poll() is None:
        with suppress(httpx.TransportError):
            if server.client.get("/health").is_success:
                return
        time.sleep(0.2)
    last = server.log.read_text(errors="replace").strip().rpartition("\n")[2]
    raise SpectuneError(f"{server.name} did not start: {last} (see {server.log})")


def _peak_memory_bytes(pid: int) -> int:
    """Linux keeps the high-water mark. Elsewhere this is the size at the end of the answer."""
    with suppress(OSError):
        if peak := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(peak[1]) * 1024
    return int(psutil.Process(pid).memory_info().rss)
