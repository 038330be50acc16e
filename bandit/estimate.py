"""How the arms compare on recent text."""

from typing import NamedTuple

import numpy as np

from spectune.bandit import Floats, Ints

_HALF_LIVES_KEPT = 4
_PRIOR_SAMPLE_SD = 0.15
"""Stands in for the spread between samples while there are too few to show their own."""


class Comparison(NamedTuple):
    """Each arm against one of them, on the samples that both were scored on."""

    ratio: Floats
    """Of speeds; NaN where they share no sample."""
    error: Floats
    """The standard error of the ratio's log."""
    samples: Ints

    def bound(self, errors: float) -> Floats:
        return self.ratio * np.exp(errors * self.error)


class Scoreboard:
    """Tokens and passes by arm, for each recent sample: a short stretch of one answer.

    Speed is total tokens over total cost. A mean of ratios would rank the arms differently from
    the wall clock.

    >>> board = Scoreboard(arms=2, half_life_samples=8)
    >>> board.add(board.open(), np.array([16.0, 16.0]), np.array([16.0, 8.0]))
    >>> board.compare(0).ratio.tolist()
    [1.0, 2.0]
    """

    def __init__(self, arms: int, half_life_samples: float) -> None:
        rows = max(_HALF_LIVES_KEPT, round(half_life_samples * _HALF_LIVES_KEPT))
        self.tokens: Floats = np.zeros((rows, arms))
        self.passes: Floats = np.zeros((rows, arms))
        self._weights = 0.5 ** (np.arange(rows)[:, None] / half_life_samples)
        self._newest = -1

    def open(self) -> int:
        """Starts a sample, in row 0, and returns its number."""
        for table in self.tokens, self.passes:
            table[1:] = table[:-1]
            table[0] = 0
        self._newest += 1
        return self._newest

    def add(self, sample: int, tokens: Floats, passes: Floats) -> None:
        if (row := self._newest - sample) < len(self.tokens):
            self.tokens[row] += tokens
            self.passes[row] += passes

    def add_one(self, sample: int, arm: int, tokens: float, passes: float) -> None:
        if (row := self._newest - sample) < len(self.tokens):
            self.tokens[row, arm] += tokens
            self.passes[row, arm] += passes

    def forget(self) -> None:
        self.tokens[:] = self.passes[:] = 0

    def forget_arm(self, arm: int) -> None:
        self.tokens[:, arm] = self.passes[:, arm] = 0

    def speed(self, arm: int) -> float:
        """Tokens a pass, for an arm that has been scored."""
        weights = self._weights[:, 0]
        return float(weights @ self.tokens[:, arm] / (weights @ self.passes[:, arm]))

    def compare(self, against: int) -> Comparison:
        shared = (self.tokens > 0) & (self.tokens[:, [against]] > 0)
        weights = self._weights * shared
        with np.errstate(divide="ignore", invalid="ignore"):
            speed, residual = _speed(self.tokens * weights, self.passes * weights)
            other_speed, other_residual = _speed(
                self.tokens[:, [against]] * weights, self.passes[:, [against]] * weights
            )
            effective = weights.sum(axis=0) ** 2 / np.square(weights).sum(axis=0)
            variance = np.square(residual - other_residual).sum(axis=0)
            variance += np.square(_PRIOR_SAMPLE_SD / effective)
            return Comparison(speed / other_speed, np.sqrt(variance), shared.sum(axis=0))


def _speed(tokens: Floats, passes: Floats) -> tuple[Floats, Floats]:
    """Each column's speed, and each row's pull on its log."""
    total_tokens = tokens.sum(axis=0)
    total_passes = passes.sum(axis=0)
    return total_tokens / total_passes, tokens / total_tokens - passes / total_passes
