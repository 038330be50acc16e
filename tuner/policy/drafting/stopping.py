"""When to stop drafting: is one more pass of a drafter's model worth its price?

The cost curve is jagged, so a token that does not pay by itself can pay by leading to a cheap
width. Dynamic programming over a draft's length n and its reach r finds out:

    worth(n, r) = r + max(stop(n), mean over p of max(worth(n + 1, r × p), stop(n)) - price)

stop(n) is the value of verifying n tokens (`objective.py`), and p is the next token's probability,
which is distributed as in the `AcceptanceHistogram`.
"""

import numpy as np

from spectune.tuner.policy.acceptance.histogram import (
    BINS,
    CENTRES,
    AcceptanceHistogram,
    lookup_bin,
)

_REACH_STEPS = 16

_REACHES = np.linspace(0, 1, _REACH_STEPS + 1)
# [probability, reach before, reach after], interpolated onto the grid.
_MOVES = np.maximum(0, 1 - _REACH_STEPS * abs(np.outer(CENTRES, _REACHES)[..., None] - _REACHES))
_MOVES = _MOVES.reshape(BINS, -1)


class StoppingValues:
    """Values are in tokens, and leave out the ones that are already in the draft."""

    def __init__(
        self, histogram: AcceptanceHistogram, stop_values: list[float], pass_price: float
    ) -> None:
        """Verifying n draft tokens is worth `stop_values[n]`, and asking costs `pass_price`."""
        counts = histogram.counts + histogram.prior
        anywhere = counts.sum(axis=0)
        self._shares: list[list[tuple[float, float]]] = [
            list(zip(shares, CENTRES, strict=True))[::-1]
            for shares in (anywhere / anywhere.sum(axis=1, keepdims=True)).tolist()
        ]
        """By the lookups' probability: how often each probability follows, the highest first."""
        in_a_run = counts[1] / counts[1].sum()
        moves = (in_a_run.sum(axis=0) @ _MOVES).reshape(_REACH_STEPS + 1, -1)
        # Where a looked-up token is near certain, the model is not asked.
        mean_price = pass_price * (1 - in_a_run[-1].sum())
        worth = _REACHES + stop_values[-1]
        self._worth: list[list[float]] = [worth.tolist()]
        for stop in stop_values[-2:0:-1]:
            going_on = moves @ np.maximum(worth, stop) - mean_price
            worth = _REACHES + np.maximum(going_on, stop)
            self._worth.append(worth.tolist())
        self._worth.reverse()

    @property
    def max_length(self) -> int:
        return len(self._worth)

    def value_of_taking(self, length: int, reach: float) -> float:
        """Returns the value of a token after `length` others, and of all that it leads to."""
        worth = self._worth[length]
        place = reach * _REACH_STEPS
        below = min(int(place), _REACH_STEPS - 1)
        return worth[below] + (worth[below + 1] - worth[below]) * (place - below)

    def value_of_asking(self, length: int, reach: float, before: float, fallback: float) -> float:
        """Returns the value of asking the model for that token, if asking were free.

        The lookups' token there has the probability `before`. Stopping is worth `fallback`.
        """
        worth = self._worth[length]
        value = fallback
        for share, probability in self._shares[lookup_bin(before)]:
            # This is `value_of_taking`, written out because a device waits for this loop.
            place = reach * probability * _REACH_STEPS
            below = int(place)
            gain = worth[below] + (worth[below + 1] - worth[below]) * (place - below) - fallback
            if gain <= 0:  # And so it is for every lower probability.
                break
            value += share * gain
        return value
