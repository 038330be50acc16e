"""A ratio of recent sums, such as tokens over passes."""

from spectune.tuner.policy import fading


class MovingRatio:
    """Both sums fade token by token.

    >>> overall = MovingRatio(1.0)
    >>> request = overall.for_request()
    >>> for _ in range(100):
    ...     request.observe(3, 1, tokens=3)
    >>> round(request.mean, 1), round(overall.mean, 1)
    (3.0, 2.5)
    """

    def __init__(
        self, mean: float, weight: float = fading.PRIOR_TOKENS, overall: "MovingRatio | None" = None
    ) -> None:
        self.above = mean * weight
        self.below = weight
        self._overall = overall

    @property
    def mean(self) -> float:
        return self.above / self.below

    def for_request(self) -> "MovingRatio":
        """Returns a ratio that starts from this one, fades sooner, and teaches this one too."""
        return MovingRatio(self.mean, min(self.below, fading.PRIOR_TOKENS), overall=self)

    def observe(self, above: float, below: float, tokens: float) -> None:
        kept = (fading.KEPT_IN_A_REQUEST if self._overall else fading.KEPT_OVERALL) ** tokens
        self.above = self.above * kept + above
        self.below = self.below * kept + below
        if self._overall:
            self._overall.observe(above, below, tokens)
