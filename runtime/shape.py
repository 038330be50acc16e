"""Whether a batch can reuse the compute graph of the one before."""

from collections.abc import Hashable

SETTLED = 2
"""CUDA runs a new shape without a graph, captures one at its first repeat, and then replays it."""


class ShapeHistory:
    """Counts how often a model's latest shape has been repeated, up to `SETTLED`.

    >>> history = ShapeHistory()
    >>> [history.note(width) for width in (1, 1, 1, 1, 4, 1)]
    [0, 1, 2, 2, 0, 0]
    """

    def __init__(self) -> None:
        self.repeats = 0
        self._last: Hashable = None

    def note(self, shape: Hashable) -> int:
        self.repeats = min(self.repeats + 1, SETTLED) if shape == self._last else 0
        self._last = shape
        return self.repeats
