"""The program that indexes a vocabulary once, and then forks a process for each grammar.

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
from typing import Any

from spectune.runtime.errors import RequestError
from spectune.runtime.grammar import channel, schema
from spectune.runtime.grammar.channel import Reply
from spectune.runtime.grammar.matcher import Matcher, Tokenizer
from spectune.runtime.grammar.source import Grammar, unusable

_STACK_BYTES = 64 * 2**20
"""llguidance follows a chain of rules on the C stack, at about 3 kB a link."""
_PYTHON_FRAMES = 10_000


def main() -> None:
    # A terminal and systemd signal every process, and the daemon still has answers to finish.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGCHLD:
        signal.signal(number, signal.SIG_IGN)
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_STACK, _STACK_BYTES)
    sys.setrecursionlimit(_PYTHON_FRAMES)
    with Connection(os.dup(0)) as daemon:
        tokenizer = Tokenizer(daemon.recv())
        daemon.send((Reply.DONE, None))
    # Python's own expressions are then compiled once, and not in each process.
    schema.to_lark({"pattern": r"^([a-z\d]|.)+$"}, is_plain=False)
    gc.freeze()  # Or a collection would copy every page.
    door = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(door, 1, 1)[1]:
        with Connection(descriptors[0]) as daemon, suppress(OSError):
            if not os.fork():
                try:
                    door.close()
                    _Follower(daemon, tokenizer).serve()
                finally:
                    os._exit(0)


class _Follower:
    """Answers the daemon's questions about one grammar."""

    _matcher: Matcher

    def __init__(self, daemon: Connection, tokenizer: Tokenizer) -> None:
        self._daemon = daemon
        self._tokenizer = tokenizer
        tokenizer.consult(self._tokenize)

    def serve(self) -> None:
        with suppress(OSError), open("/proc/self/statm") as sizes:  # noqa: PTH123
            mapped_bytes = int(sizes.read().split()[0]) * resource.getpagesize()
            _limit(resource.RLIMIT_AS, mapped_bytes + channel.MEMORY_BYTES)
        seconds, *job = self._daemon.recv()
        self._daemon.send((Reply.STARTED, os.getpid()))
        self._answer(partial(self._compile, *job), seconds)
        saved_seconds, clock = channel.STEP_SECONDS, time.process_time()
        while True:
            accepted, path = self._daemon.recv()
            before, clock = clock, time.process_time()
            saved_seconds += len(accepted) * channel.TOKEN_SECONDS - (clock - before)
            saved_seconds = min(saved_seconds, channel.STEP_SECONDS)
            if saved_seconds <= 0:
                return
            self._answer(partial(self._step, accepted, path), saved_seconds)

    def _compile(self, grammar: Grammar, begun: bytes, is_plain: bool) -> object:
        self._matcher = Matcher(self._tokenizer, grammar, is_plain)
        if fits := self._matcher.begin(begun):
            self._matcher.mask()  # A grammar that no text can match fails here, not in the loop.
        return fits, self._matcher.loosened

    def _step(self, accepted: list[int], path: list[int] | None) -> object:
        if accepted:
            self._matcher.accept(accepted)
        return self._matcher.mask() if path is None else self._matcher.walk(path)

    def _answer(self, work: Callable[[], object], seconds: float) -> None:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Nothing handles its signal.
        try:
            reply = Reply.DONE, work()
        except RequestError as error:
            reply = Reply.FAILED, type(error)(str(error).encode(errors="replace").decode())
        except MemoryError:
            raise
        except Exception as error:
            reply = Reply.FAILED, unusable(f"spectune met a {type(error).__name__} in it.")
        self._daemon.send(reply)

    def _tokenize(self, text: bytes) -> Any:
        self._daemon.send((Reply.TOKENIZE, text))
        return self._daemon.recv()


def _limit(kind: int, amount: int) -> None:
    with suppress(ValueError, OSError):  # The hard limit is lower.
        resource.setrlimit(kind, (amount, resource.getrlimit(kind)[1]))


if __name__ == "__main__":
    main()
