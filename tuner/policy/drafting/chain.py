"""The likeliest path of a draft as it grows, and the length at which it is worth most."""

from dataclasses import dataclass, field

from spectune.runtime.draft import DraftToken
from spectune.tuner.policy.acceptance.estimator import Candidate

_GOOD_PROBABILITY = 0.7
_RISE = 0.3
"""A chain is given up when it would not pay even with tokens this good, and getting better."""


@dataclass(slots=True)
class Chain:
    stop_values: list[float]
    """What verifying each length is worth: less than nothing, as it takes time."""
    optimistic_values: list[float]
    """The same, with doubtful widths discounted."""
    path: list[DraftToken] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    expected: list[float] = field(default_factory=lambda: [0.0])
    """Tokens expected to be accepted, for each length."""
    reach: float = 1.0
    """The probability that every token so far is accepted."""
    best_length: int = 0

    @property
    def is_open(self) -> bool:
        """Whether a longer draft could be the best, if every token to come were a good one."""
        shortfall = self.best_value - self.expected[-1]
        probability = 1.0
        if self.path:
            probability = max(_GOOD_PROBABILITY, self.probabilities[-1])
        reach = self.reach
        hope = 0.0
        for value in self.optimistic_values[len(self.expected) :]:
            probability += (1 - probability) * _RISE
            reach *= probability
            hope += reach
            if hope + value > shortfall:
                return True
        return False

    @property
    def best_value(self) -> float:
        return self.expected[self.best_length] + self.stop_values[self.best_length]

    def values_if_padded(self, verify_values: list[float], weight: float) -> list[float]:
        """Returns the objective for each length, with padding beyond the chain's end."""
        expected = self.expected + self.expected[-1:] * len(verify_values)
        pairs = zip(verify_values, expected, strict=False)
        return [value + weight * tokens for value, tokens in pairs]

    def add(self, candidate: Candidate) -> None:
        self.path.append(candidate.proposal)
        self.probabilities.append(candidate.probability)
        self.reach *= candidate.probability
        self.expected.append(self.expected[-1] + self.reach)
        if self.expected[-1] + self.stop_values[len(self.path)] > self.best_value:
            self.best_length = len(self.path)
