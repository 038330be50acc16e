"""The daemon's side of the processes in `host.py`."""

import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from spectune.runtime.errors import RequestError
from spectune.runtime.grammar import channel
from spectune.runtime.grammar.channel import Pieces, Reply
from spectune.runtime.grammar.source import TooCostlyError, unusable
from spectune.runtime.llama.vocabulary import LlamaVocabulary

_ANCHOR = b"\n"
_NOT_STARTED = "The process for a grammar did not start"
_POLL_MILLISECONDS = 50
_STEP_PATIENCE_SECONDS = 3
_START_PATIENCE_SECONDS = 60
"""For a process that is paused or starved, whose own clock stands still."""


class Host:
    """Starts with the first grammar: indexing a large vocabulary takes a second."""

    def __init__(self, vocabulary: LlamaVocabulary, shown: Mapping[int, bytes]) -> None:
        self._vocabulary = vocabulary
        self._shown = shown
        self._lock = threading.Lock()
        self._pieces: list[bytes] = []
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def fork(self) -> "Process":
        try:
            ours, theirs = socket.socketpair()
            with self._lock, ours, theirs:
                if not self._running or self._running[0].poll() is not None:
                    self._running = self._start()
                patience = struct.pack("ll", _START_PATIENCE_SECONDS, 0)
                ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, patience)
                socket.send_fds(self._running[1], [b"."], [theirs.fileno()])
                return Process(ours.detach(), self)
        except OSError as error:
            raise RuntimeError(f"{_NOT_STARTED}: {error}") from error

    def usual_tokens(self, text: bytes) -> list[int] | None:
        """Tokens that spell exactly `text`, though tokenizers add a space or normalise."""
        for anchor in b"", _ANCHOR:
            tokens = self._vocabulary.tokenize((anchor + text).decode(), add_special=False)
            for start in range(3):
                pieces = [self._pieces[each] for each in tokens[start:]]
                if all(pieces) and b"".join(pieces) == text:
                    return tokens[start:]
        return None

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        vocabulary = self._vocabulary
        if not vocabulary.end_tokens:
            raise RequestError("This model has no end token, so it cannot obey a grammar.")
        self._pieces = self._pieces or [
            b"" if vocabulary.is_end(token) else self._shown.get(token) or vocabulary.piece(token)
            for token in range(vocabulary.size)
        ]
        door, theirs = socket.socketpair()
        with theirs:
            program = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.host"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # llguidance's last words can quote a schema.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        weakref.finalize(door, _stop, program)
        pieces = Pieces(self._pieces, vocabulary.end_tokens)
        Process(os.dup(door.fileno()), self).start(pieces, _START_PATIENCE_SECONDS)
        return program, door


class Process:
    """It ends when this object is dropped."""

    def __init__(self, descriptor: int, host: Host) -> None:
        self._connection = Connection(descriptor)
        self._host = host
        self._ready = select.poll()
        self._ready.register(descriptor, select.POLLIN)
        self._id = 0
        self._fault = ""

    def start(self, job: object, seconds: float, cancelled: threading.Event | None = None) -> Any:
        """Asks the first question, for which the process has `seconds` of CPU time."""
        try:
            return self._exchange(job, _START_PATIENCE_SECONDS, cancelled)
        except BaseException as error:
            self._connection.close()  # The traceback may keep this object for long.
            if not isinstance(error, EOFError | OSError):
                raise
            if not self._id:
                raise RuntimeError(f"{_NOT_STARTED}: it ended, or could not be forked.") from error
            raise TooCostlyError(_too_costly(f"{seconds:.1f} s to compile")) from error

    def step(self, question: object) -> Any:
        """After one error, every question gets the same."""
        if not self._fault:
            try:
                return self._exchange(question, _STEP_PATIENCE_SECONDS, None)
            except RequestError as error:
                self._fault = str(error)
            except (EOFError, OSError):
                time = f"{channel.STEP_SECONDS} s at once, {channel.TOKEN_SECONDS} s a token"
                self._fault = _too_costly(time)
            self._connection.close()
        raise RequestError(self._fault)

    def _exchange(self, question: object, seconds: int, cancelled: threading.Event | None) -> Any:
        self._connection.send(question)
        while True:
            self._wait(seconds, cancelled)
            match self._connection.recv():
                case Reply.DONE, value:
                    return value
                case Reply.TOKENIZE, text:
                    self._connection.send(self._host.usual_tokens(text))
                case Reply.STARTED, number:
                    self._id = number
                case _, error:
                    raise error

    def _wait(self, seconds: int, cancelled: threading.Event | None) -> None:
        # Counted in short waits, so that a pause of the whole daemon uses up only one.
        for _ in range(seconds * 1000 // _POLL_MILLISECONDS):
            if self._ready.poll(_POLL_MILLISECONDS):
                return
            if cancelled and cancelled.is_set():
                break
        if self._id:  # Its socket is still open, so the id is still its own.
            with suppress(ProcessLookupError):
                os.kill(self._id, signal.SIGKILL)
        if cancelled and cancelled.is_set():
            raise RequestError("The request was cancelled.")
        raise unusable(f"its process was silent for {seconds} s.")


def _too_costly(time: str) -> str:
    memory = f"{channel.MEMORY_BYTES >> 20} MiB"
    return str(unusable(f"it is too costly. The limits are {time} and {memory}. Simplify it."))


def _stop(program: subprocess.Popen[bytes]) -> None:
    program.kill()
    program.wait()
