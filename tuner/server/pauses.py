"""Detects time in which the daemon, or a worker that it waits for, did not run at all."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import structlog

from spectune.runtime.step import Step
from spectune.tuner.policy.costs.overhead import STALL_RATIO

_BEAT_SECONDS = 0.25
_PAUSE_SECONDS = 1.0
"""This is the shortest pause that can be told from a busy machine."""
_LONG_STEP_SECONDS = 3.0
_STUCK_SECONDS = 60.0
_IDLE_SHARE = 0.1
"""A step that uses less than this share of one core is waiting, and not computing."""
_MIN_SECONDS = 1e-3

_log = structlog.get_logger()


class Pauses:
    """A thread beats steadily, so a missed beat shows that the whole process was stopped."""

    def __init__(
        self,
        busy_since: Callable[[], float | None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.awaited = ""
        """What a long step waits for, in words."""
        self._busy_since = busy_since
        self._clock = clock
        self._has_workers = False
        self._lock = threading.Lock()
        self._beat_at: float | None = None
        self._pauses: list[tuple[float, float]] = []
        """The end time and least length of each pause that is not yet taken out of a step."""
        self._last_seconds = 0.0
        self._last_width = 0
        """These two describe the last step that was not a prefill."""

    @property
    def long_step_seconds(self) -> float:
        """Returns how long the present step has run, or 0 until that is worth reporting."""
        since = self._busy_since()
        if since is None:
            return 0.0
        seconds = self._clock() - since
        return seconds if seconds >= _LONG_STEP_SECONDS else 0.0

    def begin(self, device: str, workers: Sequence[str]) -> None:
        """Expects a `beat` four times a second from now on."""
        self._has_workers = bool(workers)
        self.awaited = f"the worker {' or '.join(workers)}" if workers else f"a step on {device}"
        self._beat_at = self._clock()

    def watch(self, device: str, workers: Sequence[str]) -> None:
        """Beats for ever, on a thread of its own, and logs a step that seems to be waiting."""
        self.begin(device, workers)
        step_started_at = None
        cpu_seconds_before = 0.0
        has_warned = False
        while True:
            time.sleep(_BEAT_SECONDS)
            if self.beat():
                continue
            since = self._busy_since()
            if since != step_started_at:
                if has_warned:
                    _log.info("the wait is over", waited_for=self.awaited)
                step_started_at = since
                cpu_seconds_before = time.process_time()
                has_warned = False
            elif not has_warned:
                has_warned = self._warn_if_waiting(cpu_seconds_before)

    def _warn_if_waiting(self, cpu_seconds_before: float) -> bool:
        """Logs a long step that is idle or stuck, and returns whether it did."""
        seconds = self.long_step_seconds
        if not seconds:
            return False
        cpu_seconds = time.process_time() - cpu_seconds_before
        is_idle = cpu_seconds < _IDLE_SHARE * seconds
        if is_idle or seconds > _STUCK_SECONDS:
            _log.warning("still waiting", waiting_for=self.awaited, seconds=round(seconds))
            return True
        return False

    def beat(self) -> bool:
        """Notes that the process is running, and returns whether that ends a pause."""
        with self._lock:
            if self._beat_at is None:
                return False
            now = self._clock()
            pause_seconds = now - self._beat_at - _BEAT_SECONDS
            self._beat_at = now
            if pause_seconds < _PAUSE_SECONDS:
                return False
            self._pauses = [*self._pauses[-9:], (now, pause_seconds)]
        _log.warning("the daemon was paused", seconds=round(pause_seconds, 1))
        return True

    def taken_out_of(self, step: Step) -> Step:
        """Returns the step as it would have been with no pause in it."""
        seconds = step.seconds
        pause_seconds = self._pause_seconds(step) if seconds >= _PAUSE_SECONDS else 0.0
        if not step.is_prefill:
            self._last_seconds = seconds
            self._last_width = step.width
        return _shortened(step, pause_seconds) if pause_seconds > 0 else step

    def _pause_seconds(self, step: Step) -> float:
        stopped_seconds = self._stopped_within(step.seconds)
        if step.is_prefill or not self._last_width:
            return stopped_seconds
        if stopped_seconds:  # The beats give its length only to within one of them.
            excess_seconds = max(stopped_seconds, step.seconds - self._last_seconds)
            return min(excess_seconds, stopped_seconds + 2 * _BEAT_SECONDS)
        usual_seconds = self._last_seconds * max(1.0, step.width / self._last_width)
        verify_seconds = step.phase_seconds["verify"]
        if self._has_workers and verify_seconds > _PAUSE_SECONDS + STALL_RATIO * usual_seconds:
            return verify_seconds - usual_seconds
        return 0.0

    def _stopped_within(self, seconds: float) -> float:
        self.beat()  # This thread may be the first to wake.
        with self._lock:
            pauses = self._pauses
            self._pauses = []
        since = self._clock() - seconds - 2 * _BEAT_SECONDS
        return sum(length for ended_at, length in pauses if ended_at - length >= since)


def _shortened(step: Step, pause_seconds: float) -> Step:
    """Returns the step with the pause taken off its timings.

    The pause is in the step's longest part, and in each figure that covers most of that.
    """
    longest_seconds = max(*step.phase_seconds.values(), step.between_seconds, step.start_seconds)
    pause_seconds = min(pause_seconds, longest_seconds - _MIN_SECONDS)

    def unpaused(seconds: float) -> float:
        if seconds <= longest_seconds / 2:
            return seconds
        return max(seconds - pause_seconds, _MIN_SECONDS)

    phase_seconds = {name: unpaused(seconds) for name, seconds in step.phase_seconds.items()}
    drafter_seconds = {name: unpaused(seconds) for name, seconds in step.drafter_seconds.items()}
    draft_passes = tuple(
        draft_pass._replace(seconds=unpaused(draft_pass.seconds))
        for draft_pass in step.draft_passes
    )
    return replace(
        step,
        phase_seconds=phase_seconds,
        drafter_seconds=drafter_seconds,
        draft_passes=draft_passes,
        idle_seconds=unpaused(step.idle_seconds),
        update_seconds=unpaused(step.update_seconds),
        start_seconds=unpaused(step.start_seconds),
        between_seconds=unpaused(step.between_seconds),
    )
