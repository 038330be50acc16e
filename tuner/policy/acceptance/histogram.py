"""How sure a drafter's model tends to be, which says what asking it is worth before it is asked."""

from bisect import bisect

import numpy as np
from numpy.typing import ArrayLike

from spectune.bandit import Floats
from spectune.tuner.policy import fading

BINS = 8
_LOOKUP_BINS = 4
SHAPE = (2, _LOOKUP_BINS, BINS)

# Closer together near 1, where a small difference decides how long a draft gets.
_POINTS = 1 - np.linspace(1, 0, 2 * BINS + 1) ** 2
CENTRES: list[float] = _POINTS[1::2].tolist()
_EDGES: list[float] = _POINTS[2:-1:2].tolist()


def lookup_bin(probability: float) -> int:
    return min(int(probability * _LOOKUP_BINS), _LOOKUP_BINS - 1)


class AcceptanceHistogram:
    """How likely the best token was once the model had been asked, by how likely it was before.

    Easy tokens come in runs, so positions that follow a hit are counted apart: those are the ones
    that a draft goes on with.
    """

    def __init__(self, shares: ArrayLike, overall: "AcceptanceHistogram | None" = None) -> None:
        """`shares` are those of its cells before it has seen any token."""
        prior = np.resize(shares, SHAPE)
        self.prior: Floats = fading.PRIOR_TOKENS * prior / prior.sum()
        self.counts: Floats = np.zeros_like(self.prior)
        """By whether a run is on, the probability before, and the probability after."""
        self._overall = overall
        self._in_a_run = False

    def for_request(self) -> "AcceptanceHistogram":
        """Returns a histogram that starts from this one, fades sooner, and teaches this one too."""
        return AcceptanceHistogram(self.counts + self.borrowed * self.prior, overall=self)

    @property
    def borrowed(self) -> float:
        """The share that comes from other requests."""
        return fading.PRIOR_TOKENS / (fading.PRIOR_TOKENS + float(self.counts.sum()))

    def observe(self, before: float, after: float, accepted: bool) -> None:
        cell = (int(self._in_a_run), lookup_bin(before), bisect(_EDGES, after))
        self._in_a_run = accepted
        self.counts *= fading.KEPT_IN_A_REQUEST
        self.counts[cell] += 1
        if self._overall:
            self._overall.counts *= fading.KEPT_OVERALL
            self._overall.counts[cell] += 1
