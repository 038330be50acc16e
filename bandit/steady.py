"""Which draft length to hold, where a change of length has a price."""

import numpy as np

from spectune.bandit import Floats
from spectune.bandit.cost import VERIFY_WIDTHS

_LEARNING_RATE = 0.2


class SteadyLength:
    """Relative value iteration, whose state is the length of the last draft.

    One step's gain seldom pays for a change, so choosing by that alone would stay wherever it
    started. A length's value says how well the steps to come will fare from there.

    >>> steady, length = SteadyLength(), 0
    >>> for _ in range(20):
    ...     length = steady.choose([0.0, 0.1, 0.2, 0.1], length, price=0.5)
    ...     steady.learn()
    >>> length
    2
    """

    def __init__(self) -> None:
        self.values: list[float] = [0.0] * VERIFY_WIDTHS
        self._unlearned: tuple[list[float], float] | None = None

    def choose(self, worth: list[float], last: int | None, price: float) -> int:
        """`worth` is what each length would gain in this step, were it no change."""
        totals = list(map(float.__add__, worth, self.values))
        self._unlearned, best = (totals, price), max(totals)
        if last is not None and last < len(totals) and totals[last] >= best - price:
            return last
        return totals.index(best)

    def learn(self) -> None:
        if self._unlearned:
            (totals, price), self._unlearned = self._unlearned, None
            targets: Floats = np.full(VERIFY_WIDTHS, -price)
            targets[: len(totals)] = np.maximum(np.array(totals) - max(totals), -price)
            values = np.array(self.values)
            self.values = (values + _LEARNING_RATE * (targets - values)).tolist()
