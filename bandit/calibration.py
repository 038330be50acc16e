"""Turns what is known about a guess into its chance of being accepted."""

import math
from operator import mul

import numpy as np

from spectune.bandit import Floats

_PRIOR_PRECISION = 6.0
_HALF_LIFE_GUESSES = 4000
_BATCH_GUESSES = 16


def logit(chance: float) -> float:
    chance = min(max(chance, 0.002), 0.998)
    return math.log(chance / (1 - chance))


def logistic(log_odds: float) -> float:
    return 1 / (1 + math.exp(-max(log_odds, -30)))


class Calibrator:
    """Online logistic regression: one Newton step for each batch of outcomes.

    >>> calibrator = Calibrator([0.0])
    >>> for accepted in [True, True, True, False] * 200:
    ...     calibrator.observe([1.0], 0.0, accepted)
    >>> round(logistic(calibrator.log_odds([1.0])), 1)
    0.7
    """

    def __init__(self, prior: list[float]) -> None:
        self.weights = list(prior)
        self.precision: Floats = np.eye(len(prior)) * _PRIOR_PRECISION
        self._batch: list[list[float]] = []

    def log_odds(self, features: list[float]) -> float:
        return float(sum(map(mul, self.weights, features)))

    def observe(self, features: list[float], shift: float, accepted: bool) -> None:
        """`shift` is what the request's own run of luck added to the log odds."""
        self._batch.append([*features, shift, accepted])
        if len(self._batch) >= _BATCH_GUESSES:
            self._learn(np.array(self._batch))
            self._batch.clear()

    def _learn(self, batch: Floats) -> None:
        features, shifts, accepted = batch[:, :-2], batch[:, -2], batch[:, -1]
        chances = 0.5 + 0.5 * np.tanh((features @ self.weights + shifts) / 2)
        kept = 0.5 ** (len(batch) / _HALF_LIFE_GUESSES)
        self.precision *= kept
        self.precision += np.eye(len(self.weights)) * _PRIOR_PRECISION * (1 - kept)
        self.precision += features.T @ (features * (chances * (1 - chances))[:, None])
        change = np.linalg.solve(self.precision, features.T @ (accepted - chances))
        self.weights = (self.weights + change).tolist()
