"""A fork server prepares once, and then forks a process for each job.

The kernel ends a process that outruns its CPU time or memory, even inside native code. Each ends by
itself when the daemon closes its socket.
"""

import gc
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.channel import Limits, Reply

_STACK_BYTES = 64 * 2**20
"""llguidance follows a chain of rules on the C stack, at about 3 kB a link."""
_PYTHON_FRAMES = 10_000

Step = Callable[[Any], object]
"""Answers a job's later questions."""


class Program(Protocol):
    def prepare(self, setup: Any) -> object:
        """Runs in the fork server. What it returns goes to the daemon."""

    def start(self, job: Any) -> tuple[object, Step | None]:
        """Runs in the job's own process, which then ends unless it has a step."""


def run_fork_server(program: Program) -> None:
    # A terminal and systemd signal every process, and the daemon still has answers to finish.
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGCHLD:
        signal.signal(number, signal.SIG_IGN)
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_STACK, _STACK_BYTES)
    sys.setrecursionlimit(_PYTHON_FRAMES)
    with Connection(os.dup(0)) as daemon:
        _begin(daemon, program.prepare)
    gc.freeze()  # Or a collection would copy every page.
    control_socket = socket.socket(fileno=0)
    while True:
        _, descriptors, _, _ = socket.recv_fds(control_socket, bufsize=1, maxfds=1)
        if not descriptors:
            return
        with Connection(descriptors[0]) as daemon, suppress(OSError):
            if not os.fork():
                try:
                    control_socket.close()
                    _serve(daemon, program)
                finally:
                    os._exit(0)


def _serve(daemon: Connection, program: Program) -> None:
    steps: list[Step] = []

    def start(job: object) -> object:
        outcome, step = program.start(job)
        if step:
            steps.append(step)
        return outcome

    limits = _begin(daemon, start)
    saved_seconds = limits.step_seconds
    last_cpu_seconds = time.process_time()
    while steps:
        tokens, question = daemon.recv()
        cpu_seconds = time.process_time()
        spent_seconds = cpu_seconds - last_cpu_seconds
        last_cpu_seconds = cpu_seconds
        saved_seconds += tokens * limits.token_seconds - spent_seconds
        saved_seconds = min(saved_seconds, limits.step_seconds)
        if saved_seconds <= 0:
            return
        _answer(daemon, partial(steps[0], question), saved_seconds)


def _begin(daemon: Connection, work: Callable[[Any], object]) -> Limits:
    message: tuple[Limits, object] = daemon.recv()
    limits, job = message
    _limit_growth(limits.memory_bytes)
    daemon.send((Reply.STARTED, os.getpid()))
    _answer(daemon, partial(work, job), limits.start_seconds)
    return limits


def _answer(daemon: Connection, work: Callable[[], object], seconds: float) -> None:
    signal.setitimer(signal.ITIMER_PROF, seconds)  # Nothing handles its signal.
    try:
        reply = Reply.DONE, work()
    except RequestError as error:
        message = str(error).encode(errors="replace").decode()
        reply = Reply.FAILED, type(error)(message)
    except MemoryError:
        raise
    except Exception as error:
        reply = Reply.FAILED, f"spectune met a {type(error).__name__} in it."
    signal.setitimer(signal.ITIMER_PROF, 0)
    daemon.send(reply)


def _limit_growth(memory_bytes: int) -> None:
    """Limits writable memory. Address space would also count a GPU's libraries, of gigabytes."""
    with suppress(OSError):  # Only Linux has this file.
        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        _limit(resource.RLIMIT_DATA, data_pages * resource.getpagesize() + memory_bytes)


def _limit(kind: int, amount: int) -> None:
    with suppress(ValueError, OSError):  # The hard limit is lower.
        _, hard_limit = resource.getrlimit(kind)
        resource.setrlimit(kind, (amount, hard_limit))
