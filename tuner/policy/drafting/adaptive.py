"""The adaptive arm: chooses the drafters, the shape and the width of a draft, token by token.

It maximises the value that `objective.py` defines.
"""

from collections.abc import Mapping, Sequence

from spectune.runtime.draft import Draft
from spectune.runtime.plan import Decision, Drafters, RequestView
from spectune.tuner.policy.drafting.asking import ask_models
from spectune.tuner.policy.drafting.objective import Objective
from spectune.tuner.policy.drafting.proposer import Proposer
from spectune.tuner.policy.drafting.request_stats import RequestStats, fair_weights
from spectune.tuner.policy.drafting.rules import padded
from spectune.tuner.policy.drafting.steady import choose_lengths
from spectune.tuner.policy.drafting.tree import Tree, TreeBuilder


class AdaptiveRule:
    """On a GPU it is made during the last pass, so it does what it can before it has the token."""

    def __init__(
        self,
        requests: Mapping[RequestView, RequestStats],
        objective: Objective,
        *,
        max_depth: int,
        tree_tokens: int,
    ) -> None:
        first_view, first_stats = next(iter(requests.items()))
        self._objective = objective
        self._max_depth = max_depth
        self._drafter_set = first_stats.regime.arms.drafters
        self._may_fork = bool(tree_tokens and first_view.branches and not objective.holds_shape)
        self._max_tokens = tree_tokens if self._may_fork else max_depth
        self._steady_lengths = [stats.steady for stats in requests.values()]
        if objective.holds_shape:
            for steady in self._steady_lengths:
                steady.learn(objective.change_price)
        weights = fair_weights(requests.values())
        self._proposers = [
            Proposer(view, stats, objective, weight=weight, may_fork=self._may_fork)
            for (view, stats), weight in zip(requests.items(), weights, strict=True)
        ]

    def decide(self, views: Sequence[RequestView], drafters: Drafters, width: int) -> Decision:
        for proposer in self._proposers:
            depth = min(self._max_tokens, self._max_depth, proposer.view.max_depth)
            proposer.begin(drafters, depth)
        if self._drafter_set.models:
            ask_models(self._proposers, drafters, self._objective)
        if self._objective.holds_shape:
            drafts = self._steady_chains(views, width)
        else:
            drafts = self._best_trees(views, width)
        idle_work = [work for proposer in self._proposers for work in proposer.idle_work]
        return Decision(drafts, idle_work)

    def _best_trees(self, views: Sequence[RequestView], width: int) -> list[Draft]:
        trees = [
            Tree(
                candidates_after=proposer.candidates_after,
                room=min(self._max_tokens, proposer.view.room),
                max_depth=proposer.depth,
                quotas=dict(self._drafter_set.quotas),
                weight=proposer.weight,
            )
            for proposer in self._proposers
        ]
        most_nodes = sum([tree.room for tree in trees])
        values = self._objective.width_values[width - 1 : width + most_nodes]
        # Drafting nothing avoids a change of shape, and after no draft the change back as well.
        avoided_changes = 2 if views[0].chain_length == 0 else 1
        values[0] -= self._objective.change_value * avoided_changes
        branches = views[0].branches if self._may_fork else 0
        return TreeBuilder(trees, branches).drafts(values)

    def _steady_chains(self, views: Sequence[RequestView], width: int) -> list[Draft]:
        """As a rule each request keeps its last length. A tree would be a new shape."""
        rooms = [min(self._max_depth, view.room) for view in views]
        last_lengths = [min(view.chain_length or 0, self._max_depth, view.room) for view in views]
        chains = [proposer.likely_chain() for proposer in self._proposers]
        totals = []
        for number, chain in enumerate(chains):
            width_without_it = width + sum(last_lengths) - last_lengths[number]
            values = self._objective.width_values[
                width_without_it - 1 : width_without_it + rooms[number]
            ]
            step_values = chain.values_if_padded(values, self._proposers[number].weight)
            totals.append(self._steady_lengths[number].totals(step_values))
        can_hold = last_lengths == [view.chain_length for view in views]
        lengths = choose_lengths(
            totals, last_lengths if can_hold else None, self._objective.change_price
        )
        drafts = []
        for proposer, length in zip(self._proposers, lengths, strict=True):
            proposer.plan_next_lookups(length)
            drafts.append(padded(Draft.chain(proposer.chain.path[:length]), length, proposer.view))
        return drafts
