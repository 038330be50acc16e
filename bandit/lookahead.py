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
_MOVES = _MOVES.reshape(len(_CHANCES), -1)
_EASY_CHANCE = 0.75
_PRIOR_GUESSES = 24
_KEPT_OVERALL, _KEPT_IN_A_REQUEST = 0.9995, 0.98


class Outlook:
    """How good the model's guesses have turned out, by how good the free guess looked.

    Easy tokens come in runs, so guesses that follow an easy one are counted apart: those are the
    ones that a draft goes on with.
    """

    def __init__(self, overall: "Outlook | None" = None) -> None:
        """A request's outlook starts from the `overall` one, and teaches it too."""
        plausible = np.array([[[0], *([edge] for edge in _FREE_EDGES)]] * 2) <= _CHANCES
        prior = overall.counts + overall.prior if overall else plausible * 1.0
        self.prior: Floats = _PRIOR_GUESSES * prior / prior.sum()
        self.counts: Floats = np.zeros_like(prior)
        """By whether a run is on, the free guess's chance and the best guess's chance."""
        self._overall = overall
        self._in_a_run = False

    @property
    def borrowed(self) -> float:
        """The share of this outlook that comes from other requests."""
        return _PRIOR_GUESSES / (_PRIOR_GUESSES + float(self.counts.sum()))

    def observe(self, free_chance: float, chance: float, accepted: bool) -> None:
        cell = int(self._in_a_run), bisect(_FREE_EDGES, free_chance), bisect(_CHANCE_EDGES, chance)
        self._in_a_run = accepted and chance >= _EASY_CHANCE
        self.counts *= _KEPT_IN_A_REQUEST
        self.counts[cell] += 1
        if self._overall:
            self._overall.counts *= _KEPT_OVERALL
            self._overall.counts[cell] += 1


class Lookahead:
    """Values are in tokens, and leave out the guesses that are already in the draft."""

    def __init__(self, outlook: Outlook, stop_values: list[float], pass_value: float) -> None:
        """Verifying n guesses is worth `stop_values[n]`, and a draft pass costs `pass_value`."""
        counts = outlook.counts + outlook.prior
        anywhere = counts.sum(axis=0)
        self._shares: list[list[tuple[float, float]]] = [
            list(zip(shares, _CHANCE_LIST, strict=True))[::-1]
            for shares in (anywhere / anywhere.sum(axis=1, keepdims=True)).tolist()
        ]
        self._pass_value = pass_value
        in_a_run = counts[1] / counts[1].sum()
        moves = (in_a_run.sum(axis=0) @ _MOVES).reshape(_GRID + 1, -1)
        # Where the free guess is near certain, the model is not asked.
        mean_pass_value = pass_value * (1 - in_a_run[-1].sum())
        worth = _REACHES + stop_values[-1]
        self._worth = [worth.tolist()]
        for stop in stop_values[-2:0:-1]:
            going_on = moves @ np.maximum(worth, stop) - mean_pass_value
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
        value = fallback - self._pass_value
        for share, chance in self._shares[bisect(_FREE_EDGES, free_chance)]:
            better = self.of_taking(length, reach * chance) - fallback
            if better <= 0:  # And so it is for every lower chance.
                break
            value += share * better
        return value
