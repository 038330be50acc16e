"""Which draft length to hold, where a change of length has a price."""

from operator import add

import numpy as np

from spectune.bandit import Floats
from spectune.tuner.policy.costs.table import VERIFY_WIDTHS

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

    def totals(self, step_values: list[float]) -> list[float]:
        """Adds each length's long-run value to its value in this step, were that no change."""
        self._unlearned = list(map(add, step_values, self._values))
        return self._unlearned

    def learn(self, price: float) -> None:
        """No length is worse than the best by more than the price of changing to that."""
        totals = self._unlearned
        if not totals:
            return
        self._unlearned = []
        targets: Floats = np.full(VERIFY_WIDTHS, -price)
        targets[: len(totals)] = np.maximum(np.array(totals) - max(totals), -price)
        values = np.array(self._values)
        self._values = (values + _LEARNING_RATE * (targets - values)).tolist()


def choose_lengths(totals: list[list[float]], last: list[int] | None, price: float) -> list[int]:
    """Returns a length for each request. If any changes, the price is paid and all may."""
    best_totals = [max(by_length) for by_length in totals]
    if last is not None:
        held_totals = [by_length[length] for by_length, length in zip(totals, last, strict=True)]
        if sum(best_totals) - sum(held_totals) <= price:
            return last
    return [by_length.index(max(by_length)) for by_length in totals]
