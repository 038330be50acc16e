"""An answer that obeys at least one of several constraints."""

from functools import reduce

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.request import Constraint


class EitherConstraint:
    def __init__(self, choices: list[Constraint]) -> None:
        self._choices = choices

    def allows(self, tokens: list[int]) -> bool:
        return any(choice.allows(tokens) for choice in self._choices)

    def forced(self, after: list[int]) -> int | None:
        tokens = {choice.forced(after) for choice in self._choices if choice.allows(after)}
        return tokens.pop() if len(tokens) == 1 else None

    def mask(self) -> NDArray[np.bool_]:
        return reduce(np.logical_or, (choice.mask() for choice in self._choices))

    def accept(self, token: int) -> None:
        remaining = [choice for choice in self._choices if choice.allows([token])]
        if remaining:
            self._choices = remaining
        for choice in self._choices:
            choice.accept(token)
