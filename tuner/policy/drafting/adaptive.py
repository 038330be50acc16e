"""The adaptive arm: chooses the drafters, the shape and the width of a draft, token by token."""

from collections.abc import Mapping, Sequence
from operator import add

import numpy as np

from spectune.bandit import Floats
from spectune.runtime.draft import NO_DRAFT, Draft
from spectune.runtime.drafters.pool import DraftContext
from spectune.tuner.policy.costs.model import Costs
from spectune.tuner.policy.drafting.asking import ModelAsker
from spectune.tuner.policy.drafting.lookahead import filled
from spectune.tuner.policy.drafting.proposer import Proposer, Values
from spectune.tuner.policy.drafting.request_stats import RequestStats
from spectune.tuner.policy.drafting.rules import padded
from spectune.tuner.policy.drafting.steady import choose_lengths
from spectune.tuner.policy.drafting.tree import Tree, TreeBuilder

_MIN_SPEEDUP = 1.05
"""A token that looks just worth drafting has, more often than not, been overrated. This floor on
the current rate keeps such tokens from adding up to less than target-only."""
_CAUTION = 4.0
"""How sharply that floor rises while a request runs slower than target-only."""
_SHARED_GAIN_DISCOUNT = 0.05
"""Passes a token. Under load, a model's gain is forecast as if every request shared its passes."""


class AdaptiveRule:
    """Maximises expected tokens, less the tokens that the cost would yield at the current rate.

    It is made while the last pass runs, so all that does not depend on the next token is done here.
    """

    def __init__(
        self,
        load: Mapping[DraftContext, RequestStats],
        costs: Costs,
        optimistic: Costs,
        max_depth: int,
        tree_tokens: int,
        is_async: bool,
    ) -> None:
        requests, first = len(load), next(iter(load.values()))
        speedup = mean_speedup(list(load.values()))
        self._may_skip, self._was_idle = speedup - 1 < 2 * costs.overhead, False
        speedup = max(speedup, _MIN_SPEEDUP + _CAUTION * max(0.0, 1 - speedup))
        self._rate = speedup / (costs.token_passes(requests) + costs.overhead)
        self._costs, self._max_depth, self._tree_tokens = costs, max_depth, tree_tokens
        self._drafters = first.regime.arms.drafters
        self._steady = [each.steady for each in load.values() if optimistic.wants_steady_shape]
        self._price = self._rate * sum(optimistic.change)
        self._width_values = (-self._rate * optimistic.verify).tolist()
        # Unless its shape is held, a batch with a draft is taken to be a change.
        self._change_value = 0.0 if self._steady else -self._rate * costs.change[0]
        self._asker = ModelAsker(self._drafters, costs, self._rate, bool(self._steady))
        for each in self._steady:
            each.learn(self._price)
        values = Values(
            self._shares(costs.verify, requests),
            self._shares(optimistic.verify, requests),
            {name: self._asker.pass_value(name, requests) for name in self._drafters.models},
            self._rate,
            _SHARED_GAIN_DISCOUNT * (requests > 1 and not self._steady),
        )
        self._may_fork = bool(tree_tokens and next(iter(load)).branches and not self._steady)
        self._proposers = [
            Proposer(*each, values, self._may_fork, is_async) for each in load.items()
        ]

    def draft(self, load: Sequence[DraftContext], width: int) -> list[Draft]:
        """Where searching does not pay for its time, one empty draft does for the plan's rest."""
        if self._may_skip and self._was_idle:
            for each in load:
                each.skips_lookups = True
            return [NO_DRAFT] * len(load)
        drafts = self._draft(load, width)
        self._was_idle = drafts.count(NO_DRAFT) == len(drafts)
        return drafts

    def _draft(self, load: Sequence[DraftContext], width: int) -> list[Draft]:
        most = self._tree_tokens if self._may_fork else self._max_depth
        for each in self._proposers:
            each.begin(min(most, self._max_depth, each.context.max_depth))
        if self._drafters.models:
            self._asker.ask(self._proposers)
        if self._steady:
            return self._steady_chains(load, width)
        quotas = self._drafters.quotas
        trees = [
            Tree(each.candidates_after, min(most, each.context.room), each.depth, dict(quotas))
            for each in self._proposers
        ]
        values = self._width_values[width - 1 : width + sum([each.room for each in trees])]
        # After a step with no draft there is also the change back.
        values[0] -= self._change_value * (1 + (load[0].chain_length == 0))
        drafts = TreeBuilder(trees, load[0].branches if self._may_fork else 0).drafts(values)
        if self._may_fork and (rider := self._drafters.rider):
            return filled(rider, load, drafts, width, self._costs.verify)
        return drafts

    def _steady_chains(self, load: Sequence[DraftContext], width: int) -> list[Draft]:
        """As a rule each request keeps its last length. A tree would be a new shape."""
        rooms = [min(self._max_depth, each.room) for each in load]
        last = [min(each.chain_length or 0, room) for each, room in zip(load, rooms, strict=True)]
        chains, totals = [each.likely_chain() for each in self._proposers], []
        for chain, steady, own, room in zip(chains, self._steady, last, rooms, strict=True):
            start = width - 1 + sum(last) - own
            expected = chain.expected + chain.expected[-1:] * room
            values = self._width_values[start : start + room + 1]
            totals.append(steady.totals(list(map(add, values, expected))))
        is_held = last == [each.chain_length for each in load]
        lengths = choose_lengths(totals, last if is_held else None, self._price)
        for each, length in zip(self._proposers, lengths, strict=True):
            each.foresee(length, self._costs.pass_seconds)
        return [
            padded(Draft.chain(chain.path[:length]), length, context)
            for chain, length, context in zip(chains, lengths, load, strict=True)
        ]

    def _shares(self, verify: Floats, requests: int) -> list[float]:
        """One request's, by its draft's length, if the others' are as long.

        A draft can always be padded out to a wider batch that happens to be cheaper.
        """
        values = -self._rate * verify[requests - 1 :]
        values[1:] += self._change_value
        padded_values = np.maximum.accumulate(values[::-1])[::-1]
        shares: list[float] = (padded_values[::requests] / requests).tolist()
        return shares[: self._max_depth + 1]


def mean_speedup(stats: list[RequestStats]) -> float:
    """Over drafting nothing at the same load, lately."""
    return sum([each.speedup.mean for each in stats]) / len(stats)
