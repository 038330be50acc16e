"""Rests a drafter whose searches take more time than its guesses save."""

from spectune.bandit.allowance import Allowance
from spectune.runtime.step import DrafterName, Step

_OPTIONAL: tuple[DrafterName, ...] = ("datastore", "recycled")
"""The draft model is asked only when that pays, and the suffix drafter costs too little to rest."""
_WEIGHING = 2.0
"""Weighing a drafter's guesses takes about as long again as finding them."""
_NET_SHARE = 0.5
"""Of an accepted token's time. The rest went on the width that the drafter's guesses took."""


class Thrift:
    def __init__(self, drafters: set[DrafterName]) -> None:
        self._allowances = {each: Allowance() for each in _OPTIONAL if each in drafters}

    @property
    def resting(self) -> frozenset[DrafterName]:
        """Those that the next request goes without."""
        return frozenset(name for name, each in self._allowances.items() if each.is_spent)

    def observe(self, step: Step, token_seconds: float) -> None:
        """`token_seconds` is what a token takes with no draft."""
        accepted = [each.draft.guesses[node].drafter for each in step.rounds for node in each.path]
        for name, allowance in self._allowances.items():
            saved_seconds = _NET_SHARE * accepted.count(name) * token_seconds
            spent_seconds = _WEIGHING * step.drafter_seconds.get(name, 0.0)
            allowance.settle(step.seconds, saved_seconds - spent_seconds)
