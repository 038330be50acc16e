"""Threads for the work that a request needs before and after it is generated."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal, NamedTuple, TypeVar

from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.cancellation import checking

SMALL_BYTES = 2**16

_THREADS_BY_MAX_BYTES = {SMALL_BYTES: 4, 2**20: 2, 2**63: 1}
"""Each kind of work has so many threads for inputs of up to each size."""
_MAX_SECONDS = 10.0
_FREE_SECONDS = 0.01
"""Work never rests within this much processor time, which is enough for a chat's request."""
_BRIEF_SECONDS = 0.1
"""Within this much, which is enough for an agent's request, work rests no longer than it runs."""
_SLICE_SECONDS = 0.002
_CORE_SHARE = 0.1
"""While the engine is busy, all long work together gets this share of one core."""
_UNPACED_BYTES = 2**20
_UPLOAD_BYTES_PER_SECOND = 2**24
"""While the engine is busy, all bodies that are past `_UNPACED_BYTES` share this rate."""

Kind = Literal["body", "grammar", "answer"]

_Result = TypeVar("_Result")


class Lane(NamedTuple):
    """Work waits only behind work of its own kind and size."""

    kind: Kind
    max_bytes: int


def lane_of(size_bytes: int, kind: Kind = "body") -> Lane:
    max_bytes = next(limit for limit in _THREADS_BY_MAX_BYTES if size_bytes <= limit)
    return Lane(kind, max_bytes)


def _new_semaphores() -> dict[int, asyncio.Semaphore]:
    return {limit: asyncio.Semaphore(threads) for limit, threads in _THREADS_BY_MAX_BYTES.items()}


class Background:
    """Runs work on threads, and makes long work rest at its cancellation points.

    The engine takes the GIL back dozens of times in a step, and would wait 5 ms each time for a
    thread that never lets go of it.
    """

    def __init__(self, is_engine_busy: Callable[[], bool]) -> None:
        self.threads = 0
        self._uploads_until = 0.0
        self._is_engine_busy = is_engine_busy
        self._semaphores = defaultdict[Kind, dict[int, asyncio.Semaphore]](_new_semaphores)

    async def run(
        self, lane: Lane, work: Callable[[], _Result], max_seconds: float = _MAX_SECONDS
    ) -> _Result:
        """Returns the work's result, once one of the lane's threads has run it.

        If this is cancelled, the work ends at its next cancellation point, or never starts.
        """
        semaphore = self._semaphore(lane)
        dropped = threading.Event()
        outcome: Future[_Result] = Future()

        def run_on_thread(outcome: Future[_Result]) -> None:
            try:
                throttle = _Throttle(self._rest_ratio, dropped, max_seconds)
                with checking(throttle.check):
                    outcome.set_result(work())
            except RequestError as error:  # Its frames and its causes hold the whole body.
                error.__cause__ = None
                error.__context__ = None
                outcome.set_exception(error.with_traceback(None))
            except Exception as error:
                outcome.set_exception(error)
            except BaseException as error:  # A panic in a Rust library is one.
                outcome.set_exception(RuntimeError(repr(error)))

        def release(ended: asyncio.Future[_Result]) -> None:
            self.threads -= 1
            semaphore.release()
            ended.exception()  # Nobody else retrieves the exception of dropped work.

        await semaphore.acquire()
        self.threads += 1
        ended = asyncio.wrap_future(outcome)
        ended.add_done_callback(release)
        try:
            # Not a pool's thread, which the interpreter would wait for at its exit.
            threading.Thread(
                target=run_on_thread, args=[outcome], name=lane.kind, daemon=True
            ).start()
        except RuntimeError as error:
            outcome.set_exception(error)
        try:
            await asyncio.wait([ended])
            return ended.result()
        finally:
            dropped.set()
            del outcome, ended

    def is_full(self, lane: Lane) -> bool:
        return self._semaphore(lane).locked()

    async def pace_upload(self, body_bytes: int, chunk_bytes: int) -> float:
        """Waits after a chunk of a large body, since reading takes the event loop's time.

        Returns the seconds that it waited.
        """
        if body_bytes <= _UNPACED_BYTES or not self._is_engine_busy():
            return 0.0
        now = time.monotonic()
        self._uploads_until = max(now, self._uploads_until) + chunk_bytes / _UPLOAD_BYTES_PER_SECOND
        wait_seconds = self._uploads_until - now
        await asyncio.sleep(wait_seconds)
        return wait_seconds

    def _semaphore(self, lane: Lane) -> asyncio.Semaphore:
        return self._semaphores[lane.kind][lane.max_bytes]

    def _rest_ratio(self) -> float:
        """Returns the seconds that a thread should rest for each second of work."""
        return self.threads / _CORE_SHARE - 1 if self._is_engine_busy() else 0.0


class _Throttle:
    """Counts the processor time of the thread that made it, and makes that thread rest or stop."""

    def __init__(
        self, rest_ratio: Callable[[], float], dropped: threading.Event, max_seconds: float
    ) -> None:
        self._rest_ratio = rest_ratio
        self._dropped = dropped
        self._max_seconds = max_seconds
        self._started = time.thread_time()
        self._rested_for_seconds = _FREE_SECONDS
        self._next_check_at = 0.0

    def check(self) -> None:
        if time.monotonic() < self._next_check_at:
            return
        used_seconds = time.thread_time() - self._started
        if used_seconds > self._max_seconds:
            raise RequestError(
                f"Checking this request, its chat template and its tokens took over "
                f"{self._max_seconds:g} seconds. Send fewer messages, or less text."
            )
        unrested_seconds = used_seconds - self._rested_for_seconds
        self._rested_for_seconds = max(used_seconds, self._rested_for_seconds)
        rest_ratio = self._rest_ratio()
        if used_seconds <= _BRIEF_SECONDS:
            rest_ratio = min(1.0, rest_ratio)
        rest_seconds = max(0.0, unrested_seconds * rest_ratio)
        if self._dropped.wait(rest_seconds):
            raise RequestError("The request was dropped.")
        self._next_check_at = time.monotonic() + _SLICE_SECONDS
