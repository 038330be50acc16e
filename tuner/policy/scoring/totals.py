"""Long-run totals for each fixed setting. A task change does not clear them."""

import numpy as np

from spectune.bandit import Floats
from spectune.tuner.policy.costs.table import COSTED_ITEMS, Costs
from spectune.tuner.policy.scoring.shadow import Tally


class Totals:
    """Keeps counts of passes and not seconds, so that old text is judged at today's costs."""

    def __init__(self, settings: int) -> None:
        self.steps: Floats = np.zeros(settings)
        self.tokens: Floats = np.zeros(settings)
        self.usage: Floats = np.zeros((settings, COSTED_ITEMS))
        self.moments: Floats = np.zeros((settings, 5))
        """Sums over samples of t, p, t², tp and p², for t tokens that took p passes."""

    def add(self, rows: slice, tally: Tally, passes: Floats, weight: float = 1.0) -> None:
        """`weight` lets a sample stand for the text around it that was not scored."""
        self.steps[rows] += tally.steps
        self.usage[rows] += tally.usage * weight
        tokens = tally.tokens * weight
        passes = passes * weight
        self.tokens[rows] += tokens
        self.moments[rows] += np.array([tokens, passes, tokens**2, tokens * passes, passes**2]).T

    def passes_a_token(self, rows: slice, costs: Costs, drafter: str | None) -> Floats:
        """NaN for a setting that was never scored."""
        with np.errstate(invalid="ignore"):
            return costs.of(self.usage[rows], drafter) / self.tokens[rows]

    def errors(self) -> Floats:
        """The standard error of each setting's log speed, from the variety of the text."""
        t, p, tt, tp, pp = self.moments.T
        with np.errstate(divide="ignore", invalid="ignore"):
            errors: Floats = np.sqrt(np.maximum(0, tt / t**2 - 2 * tp / (t * p) + pp / p**2))
        return errors
