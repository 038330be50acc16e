"""Times again what is no longer used. A cost that looks dear would otherwise never be checked."""

from collections import defaultdict
from collections.abc import Mapping

DRAFT_MODEL = 0
"""Stands for the draft model's costs among the target's batch widths."""

_STALE_STEPS = 64
_SHARE = 0.005
"""Of the time served."""


class RetrySchedule:
    """One retry at a time: the next waits until serving has paid for the last.

    >>> retries = RetrySchedule()
    >>> for _ in range(100):
    ...     retries.served(1.0, timed=[1])
    >>> retries.pick({1: 1.0, 4: 0.5, 16: 3.0})
    16
    >>> retries.retried(16, passes=8.0)
    >>> retries.is_due
    False
    """

    def __init__(self) -> None:
        self._steps = 0
        self._timed_at: defaultdict[int, int] = defaultdict(int)
        self._debt_passes = 0.0

    @property
    def is_due(self) -> bool:
        return not self._debt_passes

    def pick(self, dearness: Mapping[int, float]) -> int | None:
        """Of the stale widths, the one that has looked dearest for longest."""
        ages = {width: self._steps - self._timed_at[width] for width in dearness}
        stale = [width for width, age in ages.items() if age >= _STALE_STEPS]
        return max(stale, key=lambda width: ages[width] * dearness[width], default=None)

    def served(self, passes: float, timed: list[int]) -> None:
        self._steps += 1
        self._debt_passes = max(0.0, self._debt_passes - _SHARE * passes)
        self._timed_at.update(dict.fromkeys(timed, self._steps))

    def retried(self, width: int, passes: float) -> None:
        """`passes` is what the retry cost beyond an ordinary step."""
        self._timed_at[width] = self._steps
        self._debt_passes += max(0.0, passes)
