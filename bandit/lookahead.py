"""Is one more pass of the draft model worth its price?

A draft is worth its expected tokens, less the tokens that the same time would yield at the
current rate. The cost curve is jagged, so a guess that does not pay by itself can pay by leading
to a cheap width. Dynamic programming over (draft length, chance of getting that far) finds out.
"""

from bisect import bisect

import numpy as np

from spectune.bandit import Floats

_GRID = 16
_REACHES = np.linspace(0, 1, _GRID + 1)
_CHANCES = np.array([0.1, 0.3, 0.5, 0.675, 0.8, 0.89, 0.955, 0.99])
_CHANCE_LIST: list[float] = _CHANCES.tolist()
_CHANCE_EDGES = [0.2, 0.4, 0.6, 0.75, 0.85, 0.93, 0.98]
_FREE_EDGES = [0.2, 0.45, 0.75]
# [chance, reach before, reach after], interpolated onto the grid.
_MOVES = np.maximum(0, 1 - _GRID * abs((_CHANCES[:, None] * _REACHES)[..., None] - _REACHES))
_HALF_LIFE_GUESSES = 300
_PRIOR_GUESSES = 8


class Outlook:
    """How good the model's guesses have lately turned out, by how good the free guess looked."""

    def __init__(self) -> None:
        floors = np.array([0, *_FREE_EDGES])[:, None]
        prior = (floors <= _CHANCES) * 1.0
        self.counts: Floats = _PRIOR_GUESSES * prior / prior.sum(axis=1, keepdims=True)
        self._prior = self.counts / 100

    def observe(self, free_chance: float, chance: float) -> None:
        self.counts *= 0.5 ** (1 / _HALF_LIFE_GUESSES)
        self.counts[bisect(_FREE_EDGES, free_chance), bisect(_CHANCE_EDGES, chance)] += 1

    def shares(self) -> tuple[Floats, Floats]:
        """The distribution of chances: for each kind of free guess, and overall."""
        counts = self.counts + self._prior
        return counts / counts.sum(axis=1, keepdims=True), counts.sum(axis=0) / counts.sum()


class Lookahead:
    """Values are in tokens, and leave out the guesses that are already in the draft."""

    def __init__(self, outlook: Outlook, stop_values: list[float], pass_value: float) -> None:
        """Verifying n guesses is worth `stop_values[n]`, and a draft pass costs `pass_value`."""
        by_free_guess, overall = outlook.shares()
        self._shares: list[list[float]] = by_free_guess.tolist()
        self._pass_value = pass_value
        moves = np.tensordot(overall, _MOVES, 1)
        worth = _REACHES + stop_values[-1]
        self._worth = [worth.tolist()]
        for stop in stop_values[-2:0:-1]:
            going_on = moves @ np.maximum(worth, stop) - pass_value
            worth = _REACHES + np.maximum(going_on, stop)
            self._worth.append(worth.tolist())
        self._worth.reverse()

    @property
    def max_length(self) -> int:
        return len(self._worth)

    def of_taking(self, length: int, reach: float) -> float:
        """Of guess number `length` + 1, accepted with chance `reach`, and of all it leads to."""
        worth, place = self._worth[length], min(reach, 0.99999) * _GRID
        below = int(place)
        return float(worth[below] + (worth[below + 1] - worth[below]) * (place - below))

    def of_asking(self, length: int, reach: float, free_chance: float, fallback: float) -> float:
        """Of paying for that guess. `fallback` is what stopping would still be worth."""
        shares = self._shares[bisect(_FREE_EDGES, free_chance)]
        return -self._pass_value + sum(
            share * max(fallback, self.of_taking(length, reach * chance))
            for share, chance in zip(shares, _CHANCE_LIST, strict=True)
        )
