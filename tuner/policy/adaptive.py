"""The adaptive arm: chooses the drafters, the shape and the width of a draft, token by token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from spectune.bandit import Floats
from spectune.bandit.cost import Costs
from spectune.runtime.draft import Draft
from spectune.runtime.draft_context import DraftContext, propose
from spectune.runtime.request import Request
from spectune.tuner.policy.drafter_set import DrafterSet
from spectune.tuner.policy.proposer import Proposer
from spectune.tuner.policy.request_stats import RequestStats
from spectune.tuner.policy.tree import Tree, TreeBuilder

_MIN_SPEEDUP = 1.05
"""A token that looks just worth drafting has, more often than not, been overrated. This floor on
the current rate keeps such tokens from adding up to less than target-only."""
_CAUTION = 4.0
"""How sharply that floor rises while a request runs slower than target-only."""
_SHARED_GAIN_DISCOUNT = 0.05
"""Passes a token. Under load, a model's gain is forecast as if every request shared its passes."""


@dataclass(frozen=True, slots=True)
class AdaptiveRule:
    """Maximises expected tokens, less the tokens that the cost would yield at the current rate."""

    drafters: DrafterSet
    stats: Mapping[Request, RequestStats]
    speedup: float
    """Over drafting nothing at the same load, lately."""
    costs: Costs
    optimistic_costs: Costs
    max_depth: int
    tree_tokens: int

    def draft(self, load: Sequence[DraftContext], width: int) -> list[Draft]:
        speedup = max(self.speedup, _MIN_SPEEDUP + _CAUTION * max(0.0, 1 - self.speedup))
        rate = speedup / (self.costs.token_passes(len(load)) + self.costs.overhead)
        branches = load[0].branches if self.tree_tokens else 0
        quotas = {name: each.max_draft_tokens for name, each in self.drafters.traits.items()}
        proposers, trees = [], []
        for context in load:
            room = min(context.room, self.tree_tokens if branches else self.max_depth)
            depth = min(room, self.max_depth, context.max_depth)
            proposers.append(Proposer(context, self.stats[context.request], depth))
            trees.append(Tree(proposers[-1].candidates_after, room, depth, dict(quotas)))
        widths = slice(width - 1, width + sum(each.room for each in trees))
        optimistic = -rate * self.optimistic_costs.verify[widths]
        if any(each.models for each in proposers):
            self._ask_models(proposers, -rate * self.costs.verify[widths], optimistic, rate)
        return TreeBuilder(trees, branches).drafts(optimistic.tolist())

    def _ask_models(
        self, proposers: list[Proposer], values: Floats, optimistic: Floats, rate: float
    ) -> None:
        """Requests that ask the same model go forward together, and share each of its passes."""
        requests = len(proposers)
        shares = _share(values, requests), _share(optimistic, requests)
        pass_values = {n: self._pass_value(n, requests, rate) for n in self.drafters.models}
        discount = _SHARED_GAIN_DISCOUNT * (requests > 1)
        groups: dict[str, list[Proposer]] = {}
        for each in proposers:
            own, own_optimistic = (share[: each.depth + 1] for share in shares)
            if name := each.choose_model(
                own, own_optimistic, pass_values, self.costs, rate, discount
            ):
                groups.setdefault(name, []).append(each)
        for name, asking in groups.items():
            while asking:
                pass_value = self._pass_value(name, len(asking), rate)
                willing = [each for each in asking if each.wants_model(pass_value)]
                if willing == asking:  # Otherwise fewer share the pass, and each must think again.
                    proposals = propose(name, {each.context: each.chain.path for each in asking})
                    for each in asking:
                        each.take(proposals.get(each.context))
                asking = willing

    def _pass_value(self, drafter: str, requests: int, rate: float) -> float:
        """What one request gives up for one token of that drafter's."""
        tokens = requests * self.drafters.traits[drafter].block_tokens
        return rate * self.costs.draft_pass(drafter, requests) / tokens


def _share(values: Floats, requests: int) -> list[float]:
    """One request's, by its draft's length, if the others' are as long.

    A draft can always be padded out to a wider batch that happens to be cheaper.
    """
    padded = np.maximum.accumulate(values[::-1])[::-1]
    shares: list[float] = (padded[::requests] / requests).tolist()
    return shares
