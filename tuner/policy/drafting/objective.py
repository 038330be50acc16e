"""The adaptive arm's objective, which decides the length and shape of its drafts.

The aim is the most tokens a second in the long run. A step that takes longer must therefore yield
at least what that time yields on average, so the arm picks the drafts with the largest

    value = sum of weight × reach(token)  -  rate × (verify(width) + change + drafting)

reach(token)   The probability that the token and all before it in the draft are accepted.
               The sum is the expected number of accepted tokens. `acceptance/` estimates it.
weight         It is 1, unless the request gets more tokens a step than the batch's mean. Then it is
               the mean over its own, so that its long drafts do not slow the others to a crawl.
verify(width)  What the target's pass costs with that many tokens in the batch. `costs/` learns it.
               A width that is doubtful is discounted, so that it gets tried and timed.
change         What it adds if the batch has another shape than the last. That matters on a GPU.
drafting       What the passes of a drafter's model cost. It is weighed before each such pass, and
               is spent by the time that the length is chosen.
rate           The tokens that the arm has lately yielded for each pass of cost. Its floor is a
               little above target-only's.

Costs are in passes: multiples of the target's time for one token. So values are in tokens.

Take a rate of 1.5, and three looked-up tokens that are each accepted with probability 0.8, 0.6 and
0.5 if they are reached:

    length   reach of the last   expected tokens   verify   value
    0                            0                 1.0      0    - 1.5 × 1.0 = -1.50
    1        0.8                 0.8               1.1      0.8  - 1.5 × 1.1 = -0.85
    2        0.48                1.28              1.2      1.28 - 1.5 × 1.2 = -0.52   the best
    3        0.24                1.52              1.6      1.52 - 1.5 × 1.6 = -0.88

>>> from spectune.runtime.draft import DraftToken
>>> from spectune.tuner.policy.acceptance.estimator import Candidate
>>> from spectune.tuner.policy.drafting.chain import Chain
>>> length_values = [-1.5 * cost for cost in (1.0, 1.1, 1.2, 1.6)]
>>> chain = Chain(length_values, length_values)
>>> for probability in 0.8, 0.6, 0.5:
...     chain.add(Candidate(DraftToken("suffix", 7, 1.0), probability))
>>> chain.best_length, round(chain.best_value, 2)
(2, -0.52)

This file works out the second term. `stopping.py` decides, from a `Chain` like that one, whether
one more pass of a drafter's model would raise the value. The final maximum is taken in
`TreeBuilder.drafts`, or in `steady.choose_lengths` where the batch holds its shape.
"""

from copy import copy

import numpy as np

from spectune.bandit import Floats
from spectune.tuner.policy.costs.table import Costs

_MIN_SPEEDUP = 1.05
"""A token that looks just worth drafting has, more often than not, been overrated. This floor on
the rate keeps such tokens from adding up to less than target-only."""


class Objective:
    """Turns costs in passes into tokens: a `value` is added to the total, a `price` subtracted."""

    def __init__(
        self, costs: Costs, optimistic: Costs, *, requests: int, speedup: float, max_depth: int
    ) -> None:
        """`optimistic` discounts doubtful widths, so that they get tried and timed."""
        self.costs = costs
        self._requests = requests
        self._max_depth = max_depth

        self.rate = max(speedup, _MIN_SPEEDUP) / (costs.token_passes(requests) + costs.overhead)
        self.width_values: list[float] = (-self.rate * optimistic.verify).tolist()
        """The value of verifying a batch, by its width less one."""

        self.holds_shape = optimistic.wants_steady_shape
        """Whether a change of the batch's shape costs enough to be worth avoiding."""
        self.change_price = self.rate * sum(optimistic.change)
        self.change_value = 0.0 if self.holds_shape else -self.rate * costs.change[0]
        """Unless its shape is held, any batch with a draft is taken to be a change."""

        self.length_values = self._request_values(costs.verify)
        self.optimistic_length_values = self._request_values(optimistic.verify)
        self.pass_prices = {name: self.pass_price(name, requests) for name in costs.draft}

    def for_request(self, weight: float) -> "Objective":
        """Returns it in the tokens of a request whose every token counts `weight` times."""
        if weight == 1:
            return self
        weighted = copy(self)
        weighted.rate = self.rate / weight
        weighted.length_values = [value / weight for value in self.length_values]
        weighted.optimistic_length_values = [
            value / weight for value in self.optimistic_length_values
        ]
        weighted.pass_prices = {name: price / weight for name, price in self.pass_prices.items()}
        return weighted

    def pass_price(self, drafter: str, requests: int) -> float:
        """Returns what each of so many requests pays for a shared pass of the drafter's."""
        passes = self.costs.draft_pass(drafter, requests * self.costs.draft_width(drafter))
        if requests > 1 and not self.holds_shape:  # They drop out, so its shape seldom lasts.
            passes += self.costs.draft_change[drafter][0]
        return self.rate * passes / requests

    def _request_values(self, verify: Floats) -> list[float]:
        """Returns one request's share of the verify term for each length of its draft.

        It assumes that every request drafts as many tokens. A draft can always be padded out to a
        wider batch that happens to be cheaper.
        """
        values = -self.rate * verify[self._requests - 1 :]
        values[1:] += self.change_value
        best_when_padded = np.maximum.accumulate(values[::-1])[::-1]
        shares: list[float] = (best_when_padded[:: self._requests] / self._requests).tolist()
        return shares[: self._max_depth + 1]
