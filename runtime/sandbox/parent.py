"""The daemon's side of the processes in `child.py`."""

import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.cancellation import cancellation_point
from spectune.runtime.sandbox.channel import HelperError, Limits, Reply, TooCostlyError

_SERVER_LIMITS = Limits(start_seconds=20.0, step_seconds=0.0, token_seconds=0.0, memory_bytes=2**31)
_ATTEMPTS = 3
"""How often to try to start a process. The kernel may kill any of them when memory is short."""
_POLL_MILLISECONDS = 50
_STEP_PATIENCE_SECONDS = 3
_START_PATIENCE_SECONDS = 60
"""These bound the wait for a process that is paused or starved, whose own clock stands still."""


class _EndedError(TooCostlyError):
    """A process ended without an answer: it outran a limit, or something else killed it."""


class ForkServer:
    """Runs `module`, and runs it again if it has died. Any thread may use it."""

    def __init__(self, module: str, subject: str, setup: object) -> None:
        """`subject` is what an error says cannot be used."""
        self.outage = ""
        """Why the server could not be started the last time that was tried."""
        self._module = module
        self._subject = subject
        self._setup = setup
        self._lock = threading.RLock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._prepared: Any = None
        self._refusal = ""

    def prepared(self) -> Any:
        """Returns what the program made of its setup. After one refusal, it is not asked again."""
        with self._lock:
            if self._refusal:
                raise RequestError(self._refusal)
            if self._running and self._running[0].poll() is None:
                return self._prepared
            for _ in range(_ATTEMPTS):
                try:
                    self._launch()
                except (HelperError, OSError, MemoryError) as error:
                    self.outage = f"The helper process {self._module} does not start: {error!r}"
                else:
                    self.outage = ""
                    return self._prepared
            raise HelperError(self.outage)

    def start(
        self,
        job: object,
        limits: Limits,
        subject: str = "",
        check: Callable[[], None] = cancellation_point,
    ) -> tuple[Any, "Process"]:
        """Forks a process for the job. Returns its first answer, and the process.

        If `check` raises during the wait, the process is killed.
        """
        attempts_left = _ATTEMPTS
        while True:
            attempts_left -= 1
            started = time.monotonic()
            try:
                process = self._fork(subject or self._subject)
                return process.start(job, limits, check), process
            except (HelperError, _EndedError):
                has_used_its_time = time.monotonic() - started >= limits.start_seconds
                if has_used_its_time or not attempts_left:
                    raise

    def _fork(self, subject: str) -> "Process":
        try:
            ours, theirs = socket.socketpair()
            with self._lock, ours, theirs:
                self.prepared()
                assert self._running
                patience = struct.pack("ll", _START_PATIENCE_SECONDS, 0)
                ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, patience)
                program, control_socket = self._running
                try:
                    socket.send_fds(control_socket, [b"."], [theirs.fileno()])
                except ConnectionError:
                    _stop(program)  # It is dying, and would pass for alive until it is dead.
                    raise
                return Process(ours.detach(), subject)
        except OSError as error:
            raise HelperError(f"A helper process could not be forked: {error}") from error

    def _launch(self) -> None:
        self._running = None
        control_socket, theirs = socket.socketpair()
        with theirs:
            program = subprocess.Popen(
                [sys.executable, "-P", "-m", self._module],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # A library's last words can quote a request.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        weakref.finalize(control_socket, _stop, program)
        try:
            process = Process(os.dup(control_socket.fileno()), self._subject)
            self._prepared = process.start(self._setup, _SERVER_LIMITS, lambda: None)
        except RequestError as error:
            if isinstance(error, _EndedError) and program.wait() != -signal.SIGPROF:
                raise HelperError(f"it ended with the status {program.returncode}") from None
            self._refusal = str(error)
            raise
        self._running = program, control_socket


class Process:
    """A helper process, which ends when this object is dropped."""

    _limits: Limits

    def __init__(self, descriptor: int, subject: str) -> None:
        self._connection = Connection(descriptor)
        self._subject = subject
        self._ready = select.poll()
        self._ready.register(descriptor, select.POLLIN)
        self._id = 0
        self._fault = ""

    def start(self, job: object, limits: Limits, check: Callable[[], None]) -> Any:
        """Asks the first question."""
        self._limits = limits
        try:
            return self._exchange((limits, job), _START_PATIENCE_SECONDS, check)
        except BaseException as error:
            self._connection.close()  # The traceback may keep this object for long.
            if not isinstance(error, EOFError | OSError):
                raise
            if not self._id:
                raise HelperError("A helper process ended before it had its job.") from error
            raise self._ended(f"{limits.start_seconds:.1f} s") from error

    def step(self, question: object, tokens: int) -> Any:
        """`tokens` is how many the answer has gained. After one error, each question gets it."""
        if not self._fault:
            try:
                return self._exchange((tokens, question), _STEP_PATIENCE_SECONDS, lambda: None)
            except RequestError as error:
                self._fault = str(error)
            except (EOFError, OSError):
                limits = self._limits
                pace = f"{limits.step_seconds:g} s at once, {limits.token_seconds:g} s a token"
                self._fault = str(self._ended(pace))
            self._connection.close()
        raise RequestError(self._fault)

    def _exchange(self, question: object, seconds: int, check: Callable[[], None]) -> Any:
        self._connection.send(question)
        while True:
            self._wait(seconds, check)
            match self._connection.recv():
                case Reply.DONE, value:
                    return value
                case Reply.STARTED, number:
                    self._id = number
                case _, str(cause):
                    raise RequestError(f"{self._subject} cannot be used: {cause}")
                case _, error:
                    raise error

    def _wait(self, seconds: int, check: Callable[[], None]) -> None:
        try:
            # Counted in short waits, so that a pause of the whole daemon uses up only one.
            for _ in range(seconds * 1000 // _POLL_MILLISECONDS):
                if self._ready.poll(_POLL_MILLISECONDS):
                    return
                check()
            cause = f"its process was silent for {seconds} s."
            raise _EndedError(f"{self._subject} cannot be used: {cause}")
        except BaseException:
            if self._id and not self._ready.poll(0):  # Its socket is open, so the id is its own.
                with suppress(ProcessLookupError):
                    os.kill(self._id, signal.SIGKILL)
            raise

    def _ended(self, time_limit: str) -> _EndedError:
        limits = f"The limits are {time_limit} and {self._limits.memory_bytes >> 20} MiB"
        return _EndedError(
            f"{self._subject} cannot be used: it is too costly. {limits}. Simplify it, "
            "or send it again if the machine is short of memory and killed its process."
        )


def _stop(program: subprocess.Popen[bytes]) -> None:
    program.kill()
    program.wait()
