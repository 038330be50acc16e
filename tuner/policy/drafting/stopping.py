"""When to stop drafting: is one more pass of a drafter's model worth its cost?

A draft is worth its expected tokens, less the tokens that the same time would yield at the
current rate. The cost curve is jagged, so a token that does not pay by itself can pay by leading
to a cheap width. Dynamic programming over (draft length, probability of getting that far) finds
out. That probability is called the reach.
"""

from bisect import bisect

import numpy as np

from spectune.bandit import Floats
from spectune.tuner.policy import fading

_REACH_STEPS = 16
_BINS, _LOOKUP_BINS = 8, 4

_REACHES = np.linspace(0, 1, _REACH_STEPS + 1)
# Closer together near 1, where a small difference decides how long a draft gets.
_POINTS = 1 - np.linspace(1, 0, 2 * _BINS + 1) ** 2
_CENTRES: list[float] = _POINTS[1::2].tolist()
_EDGES: list[float] = _POINTS[2:-1:2].tolist()
# [probability, reach before, reach after], interpolated onto the grid.
_MOVES = np.maximum(0, 1 - _REACH_STEPS * abs(np.outer(_CENTRES, _REACHES)[..., None] - _REACHES))
_MOVES = _MOVES.reshape(_BINS, -1)


def _lookup_bin(probability: float) -> int:
    return min(int(probability * _LOOKUP_BINS), _LOOKUP_BINS - 1)


class AcceptanceHistogram:
    """How likely the best token was once the model had been asked, by how likely it was before.

    Easy tokens come in runs, so positions that follow a hit are counted apart: those are the ones
    that a draft goes on with.
    """

    def __init__(self, overall: "AcceptanceHistogram | None" = None) -> None:
        """A request's histogram starts from the `overall` one, and teaches it too."""
        floors = np.arange(_LOOKUP_BINS)[:, None] / _LOOKUP_BINS
        prior = overall.counts + overall.prior if overall else np.stack([floors <= _CENTRES] * 2)
        self.prior: Floats = fading.PRIOR_TOKENS * prior / prior.sum()
        self.counts: Floats = np.zeros_like(self.prior)
        """By whether a run is on, the probability before, and the probability after."""
        self._overall = overall
        self._in_a_run = False

    @property
    def borrowed(self) -> float:
        """The share that comes from other requests."""
        return fading.PRIOR_TOKENS / (fading.PRIOR_TOKENS + float(self.counts.sum()))

    def observe(self, before: float, after: float, accepted: bool) -> None:
        cell = int(self._in_a_run), _lookup_bin(before), bisect(_EDGES, after)
        self._in_a_run = accepted
        self.counts *= fading.KEPT_IN_A_REQUEST
        self.counts[cell] += 1
        if self._overall:
            self._overall.counts *= fading.KEPT_OVERALL
            self._overall.counts[cell] += 1


class StoppingValues:
    """Values are in tokens, and leave out the ones that are already in the draft."""

    def __init__(
        self, histogram: AcceptanceHistogram, stop_values: list[float], pass_value: float
    ) -> None:
        """Verifying n draft tokens is worth `stop_values[n]`, and asking costs `pass_value`."""
        counts = histogram.counts + histogram.prior
        anywhere = counts.sum(axis=0)
        self._shares: list[list[tuple[float, float]]] = [
            list(zip(shares, _CENTRES, strict=True))[::-1]
            for shares in (anywhere / anywhere.sum(axis=1, keepdims=True)).tolist()
        ]
        in_a_run = counts[1] / counts[1].sum()
        moves = (in_a_run.sum(axis=0) @ _MOVES).reshape(_REACH_STEPS + 1, -1)
        # Where a looked-up token is near certain, the model is not asked.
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
        """Of token number `length` + 1, which has that reach, and of all that it leads to."""
        worth, place = self._worth[length], reach * _REACH_STEPS
        below = min(int(place), _REACH_STEPS - 1)
        return float(worth[below] + (worth[below + 1] - worth[below]) * (place - below))

    def of_asking(self, length: int, reach: float, before: float, fallback: float) -> float:
        """Of asking the model for that token, if it were free. Stopping is worth `fallback`."""
        value, worth = fallback, self._worth[length]
        for share, probability in self._shares[_lookup_bin(before)]:
            below = int(place := reach * probability * _REACH_STEPS)
            better = worth[below] + (worth[below + 1] - worth[below]) * (place - below) - fallback
            if better <= 0:  # And so it is for every lower probability.
                break
            value += share * better
        return value
