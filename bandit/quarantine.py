"""Keeps slow arms out of exploration, on evidence."""

import numpy as np

from spectune.bandit import Flags
from spectune.bandit.estimate import Comparison


class Quarantine:
    """An arm goes in when even its upper bound is slow, and comes out when its estimate is not.

    >>> quarantine = Quarantine(3, below=0.9, min_samples=3, errors=2)
    >>> sure, unsure = 0.01, 0.2
    >>> quarantine.review(
    ...     Comparison(np.array([1, 0.8, 0.8]), np.array([0, sure, unsure]), np.full(3, 9))
    ... )
    >>> quarantine.held.tolist()
    [False, True, False]
    """

    def __init__(self, arms: int, *, below: float, min_samples: int, errors: float) -> None:
        self.held: Flags = np.zeros(arms, bool)
        self.quarantines = 0
        self.recoveries = 0
        self.errors = errors
        self._below = below
        self._min_samples = min_samples

    def is_judged(self, comparison: Comparison) -> Flags:
        return comparison.samples >= self._min_samples

    def review(self, against_best: Comparison) -> None:
        judged = self.is_judged(against_best)
        entering = judged & ~self.held & (against_best.bound(self.errors) < self._below)
        leaving = judged & self.held & (against_best.ratio >= self._below)
        self.held ^= entering | leaving
        self.quarantines += int(entering.sum())
        self.recoveries += int(leaving.sum())

    def release(self, arm: int) -> None:
        self.recoveries += int(self.held[arm])
        self.held[arm] = False

    def clear(self) -> None:
        self.held[:] = False
