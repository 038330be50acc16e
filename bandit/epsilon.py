"""The exploring half of epsilon-greedy."""

import random

import numpy as np

from spectune.bandit import Flags, Floats

_SHARPNESS = 40
"""An arm at 95% of another's speed is explored an eighth as often."""


class Explorer:
    """With probability `epsilon`, picks an open arm at random, favouring those that might be best.

    >>> explorer = Explorer(epsilon=0.15, seed=0)
    >>> sum(explorer.wants_to() for _ in range(1000))
    160
    """

    def __init__(self, *, epsilon: float, seed: int | None) -> None:
        self._epsilon = epsilon
        self._random = random.Random(seed)

    def wants_to(self) -> bool:
        return self._random.random() < self._epsilon

    def pick(self, is_open: Flags, speeds: Floats) -> int:
        arms = np.flatnonzero(is_open)
        weights = (speeds[arms] / speeds[arms].max()) ** _SHARPNESS
        return int(self._random.choices(arms.tolist(), weights.tolist())[0])
