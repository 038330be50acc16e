"""Times again what is no longer used. A cost that looks high would otherwise never be checked."""

import math
from collections import defaultdict

Timed = int | str
"""One of the target's batch widths, or the name of a drafter."""

_STALE_STEPS = 64
_SHARE = 0.005
"""Of the time served."""


class RetrySchedule:
    """One retry at a time: the next waits until serving has paid for the last.

    A width that seems slower than that many single passes was probably timed on a busy machine,
    where retries run up the largest debts. So such a suspect waits at most until the run has
    doubled in length, which is ever rarer if it really is that costly. A pass with no draft is
    always a suspect, since no other timing can show that the whole curve is too flat.

    >>> retries = RetrySchedule()
    >>> for _ in range(100):
    ...     retries.served(1.0, timed=[1])
    >>> retries.pick([1, 4, 16], suspects=[])
    4
    >>> retries.retried(4, passes=1.5)
    >>> retries.is_due
    False
    """

    def __init__(self) -> None:
        self._steps = 0
        self._timed_at: defaultdict[Timed, int] = defaultdict(int)
        self._retried_at = 0
        self._debt_passes = 0.0

    @property
    def is_due(self) -> bool:
        return not self._debt_passes or self._steps >= 2 * self._retried_at

    def pick(self, choices: list[Timed], suspects: list[Timed]) -> Timed | None:
        """Picks the stalest. Narrow ones count as staler: they expose a wrong curve for less."""
        urgency = {}
        for timed in suspects if self._debt_passes else choices:
            age_steps = self._steps - self._timed_at[timed]
            width = timed if isinstance(timed, int) else 1
            if age_steps >= _STALE_STEPS:
                urgency[timed] = age_steps / math.sqrt(width)
        return max(urgency, key=urgency.__getitem__, default=None)

    def expire(self, timed: Timed) -> None:
        self._timed_at[timed] = min(self._timed_at[timed], self._steps - _STALE_STEPS)

    def served(self, passes: float, timed: list[Timed]) -> None:
        self._steps += 1
        self._debt_passes = max(0.0, self._debt_passes - _SHARE * passes)
        self._timed_at.update(dict.fromkeys(timed, self._steps))

    def retried(self, timed: Timed, passes: float) -> None:
        """`passes` is what the retry cost beyond an ordinary step."""
        self._timed_at[timed] = self._retried_at = self._steps
        self._debt_passes += max(0.0, passes)
