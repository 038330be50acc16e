"""Which draft length to hold, where a change of length has a price."""

from operator import add, getitem

import numpy as np

from spectune.bandit import Floats
from spectune.tuner.policy.costs.model import VERIFY_WIDTHS

_LEARNING_RATE = 0.2


class SteadyLength:
    """Relative value iteration, whose state is the length of the last draft.

    One step's gain seldom pays for a change, so choosing by that alone would stay wherever it
    started. A length's value says how well the steps to come will fare from there.

    >>> steady, lengths = SteadyLength(), [0]
    >>> for _ in range(20):
    ...     lengths = choose_lengths([steady.totals([0.0, 0.1, 0.2, 0.1])], lengths, price=0.5)
    ...     steady.learn(price=0.5)
    >>> lengths
    [2]
    """

    def __init__(self) -> None:
        self._values: list[float] = [0.0] * VERIFY_WIDTHS
        self._unlearned: list[float] = []

    def totals(self, worth: list[float]) -> list[float]:
        """Adds each length's value to what it would gain in this step, were it no change."""
        self._unlearned = list(map(add, worth, self._values))
        return self._unlearned

    def learn(self, price: float) -> None:
        if totals := self._unlearned:
            targets: Floats = np.full(VERIFY_WIDTHS, -price)
            targets[: len(totals)] = np.maximum(np.array(totals) - max(totals), -price)
            values, self._unlearned = np.array(self._values), []
            self._values = (values + _LEARNING_RATE * (targets - values)).tolist()


def choose_lengths(totals: list[list[float]], last: list[int] | None, price: float) -> list[int]:
    """One for each request. If any changes, the price is paid and all may."""
    best = list(map(max, totals))
    if last is not None and sum(best) - sum(map(getitem, totals, last)) <= price:
        return last
    return list(map(list.index, totals, best))
