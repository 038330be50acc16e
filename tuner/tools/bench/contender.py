"""A server under test: started as its own process on loopback, and timed at the client."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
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
_HEALTH_POLL_SECONDS = 0.05
_QUIET_SECONDS = 0.05
_MAX_QUIET_WAITS = 20


class Contender(BaseModel):
    name: str
    command: list[str]
    """The command line lacks --host and --port, which are added when the server starts."""
    has_draft_model: bool
    is_ik: bool = False
    """Whether it is ik_llama.cpp's server, which has kernels of its own."""

    @property
    def is_own(self) -> bool:
        return self.command[1 : len(SERVE)] == SERVE[1:]

    @property
    def is_target_only(self) -> bool:
        if self.has_draft_model:
            return False
        if self.is_own and "--no-tune" not in self.command:
            return False
        return not re.search(r"--spec-type[ =](?!none)|--spec-default", " ".join(self.command))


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
    prompt_tokens: int | None = None
    """This is the server's count, which includes the template's tokens and any cached ones."""


@dataclass(frozen=True, slots=True)
class Server:
    name: str
    process: subprocess.Popen[bytes]
    client: httpx.Client
    log: Path
    load_seconds: float
    """The time from the start of the process until /health succeeded."""

    def answer(self, number: int, task: str, request: dict[str, object]) -> Result:
        body = request | {"stream": True, "stream_options": {"include_usage": True}}
        timings: dict[str, int] = {}
        usage: dict[str, int] = {}
        text = ""
        first_token_at = 0.0
        started = time.perf_counter()
        try:
            for chunk in self._chunks(body):
                first_token_at = first_token_at or time.perf_counter()
                text += "".join(_text_of(choice["delta"]) for choice in chunk["choices"])
                timings = chunk.get("timings", timings)
                usage = chunk.get("usage") or usage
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
                prompt_tokens=usage.get("prompt_tokens"),
            )
        except (httpx.HTTPError, KeyError, ValueError) as error:
            raise SpectuneError(
                f"{self.name} failed on prompt {number + 1}: {error!r}. See {self.log}."
            ) from error

    def resident_memory_bytes(self) -> int:
        return int(psutil.Process(self.process.pid).memory_info().rss)

    def suspend(self) -> None:
        """Suspends the server once it is idle. Unfinished clean-up would delay its next answer."""
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.process.pid)
            for _ in range(_MAX_QUIET_WAITS):
                before = process.cpu_times()
                time.sleep(_QUIET_SECONDS)
                if process.cpu_times() == before:
                    break
            process.suspend()

    def resume(self) -> None:
        _resume(self.process)

    def _chunks(self, body: dict[str, object]) -> Iterator[dict[str, Any]]:
        with self.client.stream("POST", "/v1/chat/completions", json=body) as response:
            if response.is_error:
                raise ValueError(response.read().decode(errors="replace"))
            for line in response.iter_lines():
                if line.startswith(('data: {"error"', "error: ")):
                    raise ValueError(line.partition(": ")[2])
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))


def _text_of(delta: dict[str, Any]) -> str:
    functions = (call.get("function", {}) for call in delta.get("tool_calls") or ())
    calls = [function.get("name", "") + function.get("arguments", "") for function in functions]
    return "".join([delta.get("content") or "", *calls])


@contextmanager
def running(
    contender: Contender, log: Path, variables: Mapping[str, str] | None = None
) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    command = [*contender.command, "--host", "127.0.0.1", "--port", str(port)]
    # The command says everything, so that it can be saved with the results and run again.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SPECTUNE_", "LLAMA_"))
    }
    # A resumed server may close an old connection just as a request arrives on it.
    limits = httpx.Limits(max_keepalive_connections=0)
    url = f"http://127.0.0.1:{port}"
    with (
        log.open("ab") as output,
        httpx.Client(base_url=url, timeout=None, trust_env=False, limits=limits) as client,
    ):
        started = time.perf_counter()
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**inherited, **(variables or {})},
            )
        except OSError as error:
            raise SpectuneError(f"Could not run {command[0]}: {error.strerror}.") from error
        try:
            if not _becomes_healthy(process, client):
                last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise SpectuneError(f"{contender.name} did not start: {last_line} (see {log})")
            yield Server(
                name=contender.name,
                process=process,
                client=client,
                log=log,
                load_seconds=time.perf_counter() - started,
            )
        finally:
            _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    _resume(process)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    process.kill()


def _becomes_healthy(process: subprocess.Popen[bytes], client: httpx.Client) -> bool:
    while process.poll() is None:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return True
        time.sleep(_HEALTH_POLL_SECONDS)
    return False


def _resume(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(process.pid).resume()


def _peak_memory_bytes(pid: int) -> int:
    """Returns the process's peak resident size on Linux, and its present size elsewhere."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text()
        if peak := re.search(r"VmHWM:\s*(\d+) kB", status):
            return int(peak[1]) * 1024
    return int(psutil.Process(pid).memory_info().rss)
