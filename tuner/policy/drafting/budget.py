"""Keeps something that may not pay from costing more than a trifle."""

_SHARE = 0.01
_MAX_SECONDS = 2.0
"""Neither a long run of gains nor one of losses is remembered beyond this."""


class TimeBudget:
    """It may spend what it saves, and a hundredth of the time served.

    >>> budget = TimeBudget()
    >>> budget.settle(served_seconds=10.0, saved_seconds=-0.5)
    >>> budget.is_spent
    True
    >>> budget.settle(served_seconds=50.0, saved_seconds=0.0)
    >>> budget.is_spent
    False
    """

    def __init__(self) -> None:
        self._seconds = 0.0

    @property
    def is_spent(self) -> bool:
        return self._seconds < 0

    def settle(self, served_seconds: float, saved_seconds: float) -> None:
        seconds = self._seconds + _SHARE * served_seconds + saved_seconds
        self._seconds = max(-_MAX_SECONDS, min(_MAX_SECONDS, seconds))
