"""The daemon's side of the processes in `child.py`."""

import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from spectune.runtime.checkpoints import checkpoint
from spectune.runtime.errors import RequestError
from spectune.runtime.processes.channel import Limits, Reply, TooCostlyError

_HOST_LIMITS = Limits(20.0, 0.0, 0.0, 2**31)
_NOT_STARTED = "A helper process did not start"
_POLL_MILLISECONDS = 50
_STEP_PATIENCE_SECONDS = 3
_START_PATIENCE_SECONDS = 60
"""For a process that is paused or starved, whose own clock stands still."""


class Host:
    """Runs `module`, and runs it again if it has died. Any thread may use it."""

    def __init__(self, module: str, subject: str, setup: Callable[[], object]) -> None:
        """`subject` is what an error says cannot be used."""
        self._module = module
        self._subject = subject
        self._setup = setup
        self._lock = threading.RLock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._prepared: Any = None
        self._fault = ""

    def prepared(self) -> Any:
        """What the program made of its setup. If it refused that once, it is not asked again."""
        with self._lock:
            if self._fault:
                raise RequestError(self._fault)
            door = self._launch()[1]
            if self._prepared is None:
                try:
                    process = Process(os.dup(door.fileno()), self._subject)
                    self._prepared = process.start(self._setup(), _HOST_LIMITS, lambda: None)
                except BaseException as error:
                    self._running = None
                    self._fault = str(error) if isinstance(error, RequestError) else ""
                    raise
            return self._prepared

    def fork(self, subject: str = "", answer: Callable[[Any], object] = id) -> "Process":
        """`answer` replies to the process's own questions."""
        try:
            ours, theirs = socket.socketpair()
            with self._lock, ours, theirs:
                self.prepared()
                patience = struct.pack("ll", _START_PATIENCE_SECONDS, 0)
                ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, patience)
                socket.send_fds(self._launch()[1], [b"."], [theirs.fileno()])
                return Process(ours.detach(), subject or self._subject, answer)
        except OSError as error:
            raise RuntimeError(f"{_NOT_STARTED}: {error}") from error

    def _launch(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        if not self._running or self._running[0].poll() is not None:
            door, theirs = socket.socketpair()
            with theirs:
                program = subprocess.Popen(
                    [sys.executable, "-P", "-m", self._module],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,  # A library's last words can quote a request.
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                )
            weakref.finalize(door, _stop, program)
            self._running, self._prepared = (program, door), None
        return self._running


class Process:
    """It ends when this object is dropped."""

    _limits: Limits

    def __init__(self, descriptor: int, subject: str, answer: Callable[[Any], object] = id) -> None:
        self._connection = Connection(descriptor)
        self._subject = subject
        self._answer = answer
        self._ready = select.poll()
        self._ready.register(descriptor, select.POLLIN)
        self._id = 0
        self._fault = ""

    def start(self, job: object, limits: Limits, check: Callable[[], None] = checkpoint) -> Any:
        """Asks the first question. If `check` raises during the wait, the process is killed."""
        self._limits = limits
        try:
            return self._exchange((limits, job), _START_PATIENCE_SECONDS, check)
        except BaseException as error:
            self._connection.close()  # The traceback may keep this object for long.
            if not isinstance(error, EOFError | OSError):
                raise
            if not self._id:
                raise RuntimeError(f"{_NOT_STARTED}: it ended, or could not be forked.") from error
            raise self._too_costly(f"{limits.start_seconds:.1f} s") from error

    def step(self, question: object, tokens: int) -> Any:
        """`tokens` is how many the answer has gained. After one error, each question gets it."""
        if not self._fault:
            try:
                return self._exchange((tokens, question), _STEP_PATIENCE_SECONDS, lambda: None)
            except RequestError as error:
                self._fault = str(error)
            except (EOFError, OSError):
                limits = self._limits
                time = f"{limits.step_seconds:g} s at once, {limits.token_seconds:g} s a token"
                self._fault = str(self._too_costly(time))
            self._connection.close()
        raise RequestError(self._fault)

    def _exchange(self, question: object, seconds: int, check: Callable[[], None]) -> Any:
        self._connection.send(question)
        while True:
            self._wait(seconds, check)
            match self._connection.recv():
                case Reply.DONE, value:
                    return value
                case Reply.QUESTION, asked:
                    self._connection.send(self._answer(asked))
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
            raise RequestError(f"{self._subject} cannot be used: {cause}")
        except BaseException:
            if self._id and not self._ready.poll(0):  # Its socket is open, so the id is its own.
                with suppress(ProcessLookupError):
                    os.kill(self._id, signal.SIGKILL)
            raise

    def _too_costly(self, time: str) -> TooCostlyError:
        limits = f"The limits are {time} and {self._limits.memory_bytes >> 20} MiB"
        return TooCostlyError(
            f"{self._subject} cannot be used: it is too costly. {limits}. Simplify it."
        )


def _stop(program: subprocess.Popen[bytes]) -> None:
    program.kill()
    program.wait()
