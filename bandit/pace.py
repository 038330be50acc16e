"""A ratio of recent sums, such as tokens over passes."""

_PRIOR_TOKENS = 32.0
"""A request's own text outweighs what earlier ones taught after about this many tokens."""
_KEPT_IN_A_REQUEST, _KEPT_OVERALL = 0.985, 0.999


class Pace:
    """Both sums fade token by token.

    >>> overall = Pace(1.0)
    >>> request = overall.for_request()
    >>> for _ in range(100):
    ...     request.observe(3, 1, tokens=3)
    >>> round(request.mean, 1), round(overall.mean, 1)
    (3.0, 2.6)
    """

    def __init__(self, mean: float, overall: "Pace | None" = None) -> None:
        self.above = mean * _PRIOR_TOKENS
        self.below = _PRIOR_TOKENS
        self._overall = overall

    @property
    def mean(self) -> float:
        return self.above / self.below

    def for_request(self) -> "Pace":
        """Starts from this one, and teaches it too."""
        return Pace(self.mean, self)

    def observe(self, above: float, below: float, tokens: float) -> None:
        kept = (_KEPT_IN_A_REQUEST if self._overall else _KEPT_OVERALL) ** tokens
        self.above, self.below = self.above * kept + above, self.below * kept + below
        if self._overall:
            self._overall.observe(above, below, tokens)
