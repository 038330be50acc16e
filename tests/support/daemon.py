"""The real program, run as a user runs it."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
SPECTUNE = [sys.executable, "-m", "spectune.tuner"]
TAKE_TERMINAL = "os.login_tty(0)"
HEAR_CTRL_C = "signal.signal(signal.SIGINT, signal.SIG_DFL)"
"""A shell starts its background jobs, which a test run may be, with SIGINT ignored."""


def environment(extra=None):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("SPECTUNE_", "NOTIFY_"))}
    return kept | {name: str(value) for name, value in (extra or {}).items()}


def spectune_after(*statements):
    """The command, in a process that first runs those statements.

    A `preexec_fn` would fork the tests' process, which Linux refuses once its heap is large.
    """
    start = "os.execv(sys.argv[1], sys.argv[1:])"
    program = "; ".join(["import os, resource, signal, sys", *statements, start])
    return [sys.executable, "-c", program, *SPECTUNE]


def spectune(*arguments, env=None, command=SPECTUNE, **options):
    return subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=environment(env),
        timeout=600,
        **options,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        return vacant.getsockname()[1]


def eventually(condition):
    """Waits for something that must happen. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 180
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Daemon:
    def __init__(self, folder, *flags, env=None, wait=True, command=SPECTUNE):
        port = free_port()
        self.state_dir = folder / "state"
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self._log = folder / f"{port}.log"
        arguments = ["serve", "--port", port, "--state-dir", self.state_dir, *flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)], stderr=log, env=environment(env), cwd=folder
            )
        if wait:
            eventually(lambda: self.status() == 200)

    @property
    def log(self):
        return self._log.read_text()

    def events(self, name):
        """The log's lines of that event."""
        lines = (json.loads(line) for line in self.log.split("\n")[:-1] if line.startswith("{"))
        return [line for line in lines if line["event"] == name]

    def status(self):
        assert self.process.poll() is None, self.log
        try:
            return self.http.get("/health").status_code
        except httpx.TransportError:
            return None

    def post(self, route, **body):
        response = self.http.post(route, json={"temperature": 0, **body})
        assert response.status_code == 200, response.text
        return response.json()

    def chat(self, prompt, **body):
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self.post("/v1/chat/completions", messages=messages, **body)

    def complete(self, prompt, **body):
        return self.post("/v1/completions", prompt=prompt, **body)

    def stream(self, route, **body):
        """The chunks of a streamed answer. Each is checked to be valid UTF-8 by itself."""
        response = self.http.post(route, json={"temperature": 0, "stream": True, **body})
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, done, rest = response.content.split(b"\n\n")
        assert (done, rest) == (b"data: [DONE]", b"")
        return [json.loads(each.removeprefix(b"data: ")) for each in events if each[:1] != b":"]

    def metric(self, name, **labels):
        """The sum of the series that have these labels. There must be one."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"spectune_{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"no series {name} {labels}"
        return sum(values)

    def stop(self):
        self.process.terminate()
        return self.process.wait(120)

    def kill(self):
        self.http.close()
        self.process.kill()
        self.process.wait()
