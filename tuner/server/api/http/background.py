"""Threads for the work that a request needs before and after it is generated."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal, TypeVar

from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.cancellation import checking

SMALL_BYTES = 2**16

_THREADS = {SMALL_BYTES: 4, 2**20: 2, 2**63: 1}
"""For each kind of work, by the most bytes that it is done on."""
_MAX_SECONDS = 10.0
_FREE_SECONDS, _BRIEF_SECONDS = 0.01, 0.1
"""A chat's request is done by the first, and never rests. An agent's is done by the second, and
rests no longer than it works."""
_SLICE_SECONDS = 0.002
_SHARE = 0.1
"""Of one core, for all long work together, while the engine has work of its own."""
_BRISK_BYTES, _BYTES_A_SECOND = 2**20, 2**24
"""Past the first, bodies are then read at this rate, all together."""

Kind = Literal["body", "grammar", "answer"]
Lane = tuple[Kind, int]

_Made = TypeVar("_Made")


def lane_of(size: int, kind: Kind = "body") -> Lane:
    """Work waits only behind work of its own kind and size."""
    return kind, next(most for most in _THREADS if size <= most)


class Background:
    """Long work rests at its checkpoints.

    The engine takes Python's lock back dozens of times in a step, and would wait 5 ms each time for
    a thread that never lets go of it.
    """

    def __init__(self, is_engine_busy: Callable[[], bool]) -> None:
        self.threads = 0
        self._uploads_until = 0.0
        self._is_engine_busy = is_engine_busy
        self._lanes: defaultdict[Kind, dict[int, asyncio.Semaphore]] = defaultdict(
            lambda: {most: asyncio.Semaphore(count) for most, count in _THREADS.items()}
        )

    async def run(
        self, lane: Lane, work: Callable[[], _Made], max_seconds: float = _MAX_SECONDS
    ) -> _Made:
        """If this is cancelled, the work ends at its next checkpoint, or never starts."""
        turns, dropped = self._lanes[lane[0]][lane[1]], threading.Event()
        outcome: Future[_Made] = Future()

        def run(outcome: Future[_Made]) -> None:
            try:
                with checking(_Pace(self._rest_ratio, dropped, max_seconds).check):
                    outcome.set_result(work())
            except RequestError as error:  # Its frames and its causes hold the whole body.
                error.__cause__ = error.__context__ = None
                outcome.set_exception(error.with_traceback(None))
            except Exception as error:
                outcome.set_exception(error)
            except BaseException as error:  # A panic in a Rust library is one.
                outcome.set_exception(RuntimeError(repr(error)))

        def release(ended: asyncio.Future[_Made]) -> None:
            self.threads -= 1
            turns.release()
            ended.exception()  # Nobody else looks at that of dropped work.

        await turns.acquire()
        self.threads += 1
        ended = asyncio.wrap_future(outcome)
        ended.add_done_callback(release)
        try:
            # Not a pool's thread, which the interpreter would wait for at its exit.
            threading.Thread(target=run, args=[outcome], name=lane[0], daemon=True).start()
        except RuntimeError as error:
            outcome.set_exception(error)
        try:
            await asyncio.wait([ended])
            return ended.result()
        finally:
            dropped.set()
            del outcome, ended

    def is_full(self, lane: Lane) -> bool:
        return self._lanes[lane[0]][lane[1]].locked()

    async def pace_upload(self, size: int, latest: int) -> float:
        """Reading takes the event loop's time. Waits, and says how long, after a body's chunk."""
        if size <= _BRISK_BYTES or not self._is_engine_busy():
            return 0.0
        now = time.monotonic()
        self._uploads_until = max(now, self._uploads_until) + latest / _BYTES_A_SECOND
        await asyncio.sleep(seconds := self._uploads_until - now)
        return seconds

    def _rest_ratio(self) -> float:
        return self.threads / _SHARE - 1 if self._is_engine_busy() else 0.0


class _Pace:
    """Counts the processor time of the thread that made it."""

    def __init__(
        self, rest_ratio: Callable[[], float], dropped: threading.Event, max_seconds: float
    ) -> None:
        self._rest_ratio = rest_ratio
        self._dropped = dropped
        self._max_seconds = max_seconds
        self._started = time.thread_time()
        self._rested_for = _FREE_SECONDS
        self._looks_at = 0.0

    def check(self) -> None:
        if time.monotonic() < self._looks_at:
            return
        used = time.thread_time() - self._started
        if used > self._max_seconds:
            raise RequestError(
                f"Checking this request, its chat template and its tokens took over "
                f"{self._max_seconds:g} seconds. Send fewer messages, or less text."
            )
        owed, self._rested_for = used - self._rested_for, max(used, self._rested_for)
        ratio = self._rest_ratio() if used > _BRIEF_SECONDS else min(1.0, self._rest_ratio())
        if self._dropped.wait(max(0.0, owed * ratio)):
            raise RequestError("The request was dropped.")
        self._looks_at = time.monotonic() + _SLICE_SECONDS
