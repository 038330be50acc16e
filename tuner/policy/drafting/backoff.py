"""Rests a drafter whose searches take more time than its tokens save."""

from collections import defaultdict

from spectune.runtime.step import Step
from spectune.tuner.policy.costs.model import Costs
from spectune.tuner.policy.drafter_set import DrafterSet
from spectune.tuner.policy.drafting.budget import TimeBudget


class Backoff:
    def __init__(self, drafters: DrafterSet) -> None:
        self._budgets = {each: TimeBudget() for each in drafters.optional}
        self._always_on = set(drafters.lookups) - set(drafters.optional)

    @property
    def resting(self) -> frozenset[str]:
        """Those that the next request goes without."""
        return frozenset(name for name, each in self._budgets.items() if each.is_spent)

    def observe(self, step: Step, costs: Costs) -> None:
        if not self._budgets:
            return
        requests, drafted_tokens = len(step.rounds), step.width - len(step.rounds)
        plain, drafted = costs.verify.item(requests - 1), costs.verify.item(step.width - 1)
        saved_passes: defaultdict[str, float] = defaultdict(float)
        for round_ in step.rounds if drafted_tokens else ():
            # What a lookup that never rests proposed too would have been drafted anyway.
            foreseen = {
                each.position - round_.index
                for each in round_.outcomes
                if each.proposal.drafter in self._always_on and each.is_hit
            }
            positions = {node: position for position, node in enumerate(round_.path)}
            for node, proposal in enumerate(round_.draft.nodes):
                if positions.get(node) not in foreseen:
                    saved_passes[proposal.drafter] += plain / requests * (node in positions)
                    saved_passes[proposal.drafter] -= (drafted - plain) / drafted_tokens
        for name, budget in self._budgets.items():
            spent_seconds = step.drafter_seconds.get(name, 0.0)
            budget.settle(step.seconds, saved_passes[name] * costs.pass_seconds - spent_seconds)
