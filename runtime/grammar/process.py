"""The daemon's side of the processes in `host.py`."""

import os
import select
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from spectune.runtime.errors import RequestError
from spectune.runtime.grammar import channel
from spectune.runtime.grammar.channel import Pieces, Reply
from spectune.runtime.grammar.source import unusable
from spectune.runtime.llama.vocabulary import LlamaVocabulary

_ANCHOR = b"\n"
_STEP_PATIENCE_SECONDS = 5
_PATIENCE_SECONDS = 60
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
                socket.send_fds(self._running[1], [b"."], [theirs.fileno()])
                return Process(ours.detach(), self)
        except OSError as error:
            raise RuntimeError(f"A process for the grammar cannot be started: {error}") from error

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
        stop = weakref.finalize(door, _stop, program)
        try:
            greeted = Process(os.dup(door.fileno()), self)
            greeted.ask(Pieces(self._pieces, vocabulary.end_tokens), is_step=False)
        except RequestError as error:
            stop()
            raise OSError(f"`{program.args!r}` ended with {program.returncode}") from error
        return program, door


class Process:
    """It ends when this object is dropped."""

    def __init__(self, descriptor: int, host: Host) -> None:
        self._connection = Connection(descriptor)
        self._host = host
        self._ready = select.poll()
        self._ready.register(descriptor, select.POLLIN)
        self._fault = ""

    def ask(self, question: object, is_step: bool = True) -> Any:
        """After one error, every question gets the same."""
        if not self._fault:
            try:
                kind, value = self._exchange(question, is_step)
            except (EOFError, OSError):
                kind, value = Reply.FAILED, _too_costly(is_step)
            if kind is Reply.DONE:
                return value
            self._fault = value
            self._connection.close()
        raise RequestError(self._fault)

    def _exchange(self, message: object, is_step: bool) -> tuple[Reply, Any]:
        while True:
            self._connection.send(message)
            # Counted in short waits, so that a pause of the whole daemon uses up only one.
            waits = range(_STEP_PATIENCE_SECONDS if is_step else _PATIENCE_SECONDS)
            if not any(self._ready.poll(1000) for _ in waits):
                return Reply.FAILED, str(unusable(f"its process was silent for {len(waits)} s."))
            kind, value = self._connection.recv()
            if kind is not Reply.TOKENIZE:
                return kind, value
            message = self._host.usual_tokens(value)


def _too_costly(is_step: bool) -> str:
    time = f"{channel.COMPILE_SECONDS:g} s to compile"
    if is_step:
        time = f"{channel.STEP_SECONDS:g} s at once or {channel.TOKEN_SECONDS:g} s a token"
    memory = f"{channel.MEMORY_BYTES >> 20} MiB"
    return str(unusable(f"it is too costly, over the limit of {time}, or {memory}. Simplify it."))


def _stop(program: subprocess.Popen[bytes]) -> None:
    program.kill()
    program.wait()
