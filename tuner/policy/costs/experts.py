"""A mixture of experts reads more weights in a wider pass, since its tokens wake different ones."""

from dataclasses import dataclass

import numpy as np

from spectune.bandit import Floats


@dataclass(frozen=True, slots=True)
class Experts:
    count: int
    used: int
    """By one token, in each layer."""
    expert_bytes: int
    """Of all the experts."""
    other_bytes: int
    """Of the matrices that every token meets."""

    def reading(self, widths: int) -> Floats:
        """Returns the bytes that each width reads, over one token's, if tokens choose freely.

        >>> Experts(count=4, used=2, expert_bytes=200, other_bytes=100).reading(3).tolist()
        [1.0, 1.25, 1.375]
        """
        asleep = (1 - self.used / self.count) ** np.arange(1, widths + 1)
        read_bytes = self.other_bytes + self.expert_bytes * (1 - asleep)
        passes: Floats = read_bytes / read_bytes[0]
        return passes
