"""Turns what is known of a draft token into its probability of being accepted."""

import math
from operator import mul

import numpy as np

from spectune.bandit import Floats
from spectune.tuner.policy import fading

_PRIOR_PRECISION = 1.0
_BATCH_OUTCOMES = 16


def logistic(log_odds: float) -> float:
    return 0.5 + 0.5 * math.tanh(log_odds / 2)


class LogisticRegression:
    """Online: one Newton step for each batch of outcomes.

    >>> regression = LogisticRegression([0.0])
    >>> for accepted in [True, True, True, False] * 200:
    ...     regression.observe([1.0], 0.0, accepted)
    >>> round(logistic(regression.log_odds([1.0])), 2)
    0.75
    """

    def __init__(self, prior: list[float]) -> None:
        self.weights = list(prior)
        self.precision: Floats = np.eye(len(prior)) * _PRIOR_PRECISION
        self._batch: list[list[float]] = []

    def log_odds(self, features: list[float]) -> float:
        total: float = sum(map(mul, self.weights, features))
        return total

    def observe(self, features: list[float], offset: float, accepted: bool) -> None:
        """`offset` is what the request's own run of luck added to the log odds."""
        self._batch.append([*features, offset, accepted])
        if len(self._batch) >= _BATCH_OUTCOMES:
            self._learn(np.array(self._batch))
            self._batch.clear()

    def _learn(self, batch: Floats) -> None:
        features = batch[:, :-2]
        offsets = batch[:, -2]
        accepted = batch[:, -1]
        predicted = 0.5 + 0.5 * np.tanh((features @ self.weights + offsets) / 2)
        kept = fading.KEPT_OVERALL ** len(batch)
        self.precision *= kept
        self.precision += np.eye(len(self.weights)) * _PRIOR_PRECISION * (1 - kept)
        self.precision += features.T @ (features * (predicted * (1 - predicted))[:, None])
        change = np.linalg.solve(self.precision, features.T @ (accepted - predicted))
        self.weights = (self.weights + change).tolist()
