"""An answer that obeys at least one of several constraints."""

from functools import reduce

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.request import Constraint


class EitherConstraint:
    def __init__(self, choices: list[Constraint]) -> None:
        self._choices = choices

    def allows(self, tokens: list[int]) -> bool:
        return any(each.allows(tokens) for each in self._choices)

    def forced(self, after: list[int]) -> int | None:
        tokens = {each.forced(after) for each in self._choices if each.allows(after)}
        return tokens.pop() if len(tokens) == 1 else None

    def mask(self) -> NDArray[np.bool_]:
        return reduce(np.logical_or, (each.mask() for each in self._choices))

    def accept(self, token: int) -> None:
        self._choices = [each for each in self._choices if each.allows([token])] or self._choices
        for each in self._choices:
            each.accept(token)
