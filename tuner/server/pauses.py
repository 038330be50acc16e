"""Time in which the daemon, or a worker that it waits for, did not run at all."""

import threading
import time
from collections.abc import Callable, Sequence

import structlog

from spectune.runtime.step import Step
from spectune.tuner.policy.costs.overhead import STALL_RATIO

_BEAT_SECONDS = 0.25
_PAUSE_SECONDS = 1.0
"""The shortest that is told from a busy machine."""
_LONG_STEP_SECONDS = 3.0
_STUCK_SECONDS = 60.0
_IDLE_SHARE = 0.1
"""Of one core. A step that uses less is waiting, and not computing."""
_LEAST_SECONDS = 1e-3

_log = structlog.get_logger()


class Pauses:
    """A thread beats steadily, so a missed beat shows that the whole process was stopped."""

    def __init__(self, busy_since: Callable[[], float | None]) -> None:
        self.awaited = ""
        """What a long step waits for, in words."""
        self._busy_since = busy_since
        self._has_workers = False
        self._lock = threading.Lock()
        self._beat_at: float | None = None
        self._pauses: list[tuple[float, float]] = []
        """When each that is not yet taken out ended, and how long it was at least."""
        self._last = (0.0, 0)
        """The seconds and the width of the last step that was no prefill."""

    @property
    def long_step_seconds(self) -> float:
        """How long the present step has run, once that is worth telling."""
        since = self._busy_since()
        seconds = 0.0 if since is None else time.monotonic() - since
        return seconds if seconds >= _LONG_STEP_SECONDS else 0.0

    def watch(self, device: str, workers: Sequence[str]) -> None:
        """Runs for ever, on a thread of its own."""
        self._has_workers = bool(workers)
        self.awaited = f"the worker {' or '.join(workers)}" if workers else f"a step on {device}"
        self._beat_at = time.monotonic()
        step, used, is_told = None, 0.0, False
        while True:
            time.sleep(_BEAT_SECONDS)
            if self._beat():
                continue
            if (since := self._busy_since()) != step:
                if is_told:
                    _log.info("the wait is over", waited_for=self.awaited)
                step, used, is_told = since, time.process_time(), False
            elif not is_told and (seconds := self.long_step_seconds):
                is_idle = time.process_time() - used < _IDLE_SHARE * seconds
                if is_told := is_idle or seconds > _STUCK_SECONDS:
                    _log.warning("still waiting", waiting_for=self.awaited, seconds=round(seconds))

    def take_out(self, step: Step) -> float:
        """Shortens a step by any pause in it, and says by how much."""
        (last_seconds, last_width), phases = self._last, step.phase_seconds
        seconds = sum(phases.values()) + step.between_seconds + step.start_seconds
        if not step.is_prefill:
            self._last = seconds, step.width
        if seconds < _PAUSE_SECONDS:
            return 0.0
        paused = self._stopped_within(seconds)
        if last_width and not step.is_prefill:
            usual = last_seconds * max(1.0, step.width / last_width)
            if paused:  # The beats give its length only to within one of them.
                paused = min(max(paused, seconds - last_seconds), paused + 2 * _BEAT_SECONDS)
            elif self._has_workers and phases["verify"] > _PAUSE_SECONDS + STALL_RATIO * usual:
                paused = phases["verify"] - usual
        return _shorten(step, paused) if paused > 0 else 0.0

    def _stopped_within(self, seconds: float) -> float:
        self._beat()  # This thread may be the first to wake.
        with self._lock:
            pauses, self._pauses = self._pauses, []
        since = time.monotonic() - seconds - 2 * _BEAT_SECONDS
        return sum(length for ended, length in pauses if ended - length >= since)

    def _beat(self) -> bool:
        """Says whether it ends a pause."""
        with self._lock:
            if self._beat_at is None:
                return False
            before, self._beat_at = self._beat_at, time.monotonic()
            if (length := self._beat_at - before - _BEAT_SECONDS) < _PAUSE_SECONDS:
                return False
            self._pauses = [*self._pauses[-9:], (self._beat_at, length)]
        _log.warning("the daemon was paused", seconds=round(length, 1))
        return True


def _shorten(step: Step, paused: float) -> float:
    """The pause is in the step's longest part, and in each figure that covers most of that."""
    before = step.seconds
    longest = max(*step.phase_seconds.values(), step.between_seconds, step.start_seconds)
    paused = min(paused, longest - _LEAST_SECONDS)

    def less(seconds: float) -> float:
        return max(seconds - paused, _LEAST_SECONDS) if seconds > longest / 2 else seconds

    step.phase_seconds = {name: less(each) for name, each in step.phase_seconds.items()}
    step.drafter_seconds = {name: less(each) for name, each in step.drafter_seconds.items()}
    step.draft_passes = tuple(e._replace(seconds=less(e.seconds)) for e in step.draft_passes)
    step.update_seconds = less(step.update_seconds)
    step.start_seconds, step.between_seconds = less(step.start_seconds), less(step.between_seconds)
    return before - step.seconds
