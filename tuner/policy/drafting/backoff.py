"""Rests a drafter whose searches take more time than its tokens save."""

from collections import defaultdict

from spectune.runtime.step import Step
from spectune.tuner.policy.costs.table import Costs
from spectune.tuner.policy.drafter_set import DrafterSet
from spectune.tuner.policy.drafting.budget import TimeBudget


class Backoff:
    def __init__(self, drafters: DrafterSet) -> None:
        self._budgets = {name: TimeBudget() for name in drafters.optional}
        self._always_on = set(drafters.lookups) - set(drafters.optional)

    @property
    def resting(self) -> frozenset[str]:
        """The drafters that the next request goes without."""
        return frozenset(name for name, budget in self._budgets.items() if budget.is_spent)

    def observe(self, step: Step, costs: Costs) -> None:
        if not self._budgets:
            return
        saved_passes = self._saved_passes(step, costs)
        for name, budget in self._budgets.items():
            spent_seconds = step.drafter_seconds.get(name, 0.0)
            budget.settle(step.seconds, saved_passes[name] * costs.pass_seconds - spent_seconds)

    def _saved_passes(self, step: Step, costs: Costs) -> defaultdict[str, float]:
        """An accepted token saves its drafter a token's cost, and each node pays for its width."""
        saved_passes: defaultdict[str, float] = defaultdict(float)
        requests = len(step.rounds)
        drafted_tokens = step.width - requests
        if not drafted_tokens:
            return saved_passes
        plain_passes = costs.verify.item(requests - 1)
        node_passes = (costs.verify.item(step.width - 1) - plain_passes) / drafted_tokens
        for round_ in step.rounds:
            # What a lookup that never rests proposed too would have been drafted anyway.
            known_anyway = {
                outcome.position - round_.index
                for outcome in round_.outcomes
                if outcome.proposal.drafter in self._always_on and outcome.is_hit
            }
            position_of = {node: position for position, node in enumerate(round_.path)}
            for node, proposal in enumerate(round_.draft.nodes):
                if position_of.get(node) in known_anyway:
                    continue
                if node in position_of:
                    saved_passes[proposal.drafter] += plain_passes / requests
                saved_passes[proposal.drafter] -= node_passes
        return saved_passes
