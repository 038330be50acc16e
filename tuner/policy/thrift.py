"""Rests a drafter whose searches take more time than its guesses save."""

from collections import defaultdict

from spectune.bandit.allowance import Allowance
from spectune.bandit.cost import Prices
from spectune.runtime.step import DrafterName, Step

_OPTIONAL: tuple[DrafterName, ...] = ("datastore", "recycled")
"""The draft model is asked only when that pays, and the suffix drafter costs too little to rest."""
_WEIGHING = 2.0
"""Weighing a drafter's guesses takes about as long again as finding them."""


class Thrift:
    def __init__(self, drafters: set[DrafterName]) -> None:
        self._allowances = {each: Allowance() for each in _OPTIONAL if each in drafters}

    @property
    def resting(self) -> frozenset[DrafterName]:
        """Those that the next request goes without."""
        return frozenset(name for name, each in self._allowances.items() if each.is_spent)

    def observe(self, step: Step, prices: Prices) -> None:
        if not self._allowances:
            return
        requests, guesses = len(step.rounds), step.width - len(step.rounds)
        plain, drafted = prices.verify.item(requests - 1), prices.verify.item(step.width - 1)
        saved_passes: defaultdict[DrafterName, float] = defaultdict(float)
        for round_ in step.rounds if guesses else ():
            # What the suffix drafter foresaw too would have been drafted anyway.
            foreseen = {
                each.index - round_.index
                for each in round_.graded
                if each.guess.drafter == "suffix" and each.guess.token == each.truth
            }
            positions = {node: position for position, node in enumerate(round_.path)}
            for node, guess in enumerate(round_.draft.nodes):
                if positions.get(node) not in foreseen:
                    saved_passes[guess.drafter] += plain / requests * (node in positions)
                    saved_passes[guess.drafter] -= (drafted - plain) / guesses
        for name, allowance in self._allowances.items():
            spent_seconds = _WEIGHING * step.drafter_seconds.get(name, 0.0)
            allowance.settle(step.seconds, saved_passes[name] * prices.pass_seconds - spent_seconds)
