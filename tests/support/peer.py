"""A real llama-server."""

import os
import subprocess
from contextlib import contextmanager

import httpx

from support.daemon import eventually, free_port


@contextmanager
def running(program, log, *flags, env=None):
    port = free_port()
    with log.open("w") as output:
        command = [program, "--port", port, *flags]
        env = os.environ | {name: str(value) for name, value in (env or {}).items()}
        server = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=env)
    try:
        url = f"http://127.0.0.1:{port}"
        with httpx.Client(base_url=url, trust_env=False, timeout=120) as http:
            eventually(lambda: server.poll() is not None or _is_up(http))
            assert server.poll() is None, log.read_text(errors="replace")[-2000:]
            yield http
    finally:
        server.terminate()
        server.wait()


def _is_up(http):
    try:
        return http.get("/health").status_code == 200
    except httpx.TransportError:
        return False
