"""Makes each step's `Plan`: it times again what is stale, or else asks the bandit for an arm."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from spectune.bandit.bandit import OFF, Situation
from spectune.runtime.plan import Plan, RequestView, Rule
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.costs.step_costs import StepCosts
from spectune.tuner.policy.drafting.adaptive import AdaptiveRule
from spectune.tuner.policy.drafting.objective import Objective
from spectune.tuner.policy.drafting.request_stats import RequestStats, mean_speedup
from spectune.tuner.policy.drafting.rules import (
    CostProbe,
    LookaheadRule,
    NoDraft,
    PaddedRule,
    rule_of,
)
from spectune.tuner.policy.scoring.arms import ADAPTIVE, Arms

_MAX_RETRIED_LENGTH = 15
_CAUGHT_UP_TOKENS = 4
"""A drafter this close to the text has no catch-up to speak of."""

Requests = Mapping[RequestView, RequestStats]
"""Oldest first."""


class Planner:
    def __init__(self, config: TunerConfig, arms: Arms, costs: StepCosts) -> None:
        self._config = config
        self._arms = arms
        self._costs = costs
        self._models = arms.drafters.models
        self._off = arms.names[OFF]

    def plan(self, requests: Requests, *, may_probe: bool) -> Plan:
        """The oldest request's bandit chooses for the whole batch."""
        if not requests:
            return Plan(self._off, NoDraft())
        oldest_stats = next(iter(requests.values()))
        bandit = oldest_stats.load.bandit
        is_retry_due = may_probe and bandit.is_choosing and self._costs.retries.is_due
        if is_retry_due and (plan := self._retry(requests)):
            return plan

        can_probe = may_probe and oldest_stats.generated >= self._config.probe_tokens
        arm, motive = bandit.choose(self._situation(requests, can_probe))
        rule = self._rule_of(arm, requests)
        is_trial = motive != "exploit" and arm not in (bandit.leader, self._arms.adaptive)
        if is_trial and self._costs.optimistic.wants_steady_shape:
            rule = PaddedRule(rule)
        return Plan(self._arms.names[arm], rule, motive)

    def _rule_of(self, arm: int, requests: Requests) -> Rule:
        if arm != self._arms.adaptive:
            model = self._arms.drafter_of(arm)
            return rule_of(self._arms.fixed[arm], model=model, lookup=self._arms.drafters.ngram)
        if self._config.pinned_lookahead:
            return LookaheadRule()
        max_depth = self._config.adaptive_n_max
        objective = Objective(
            self._costs.expected,
            self._costs.optimistic,
            requests=len(requests),
            speedup=mean_speedup(requests.values()),
            max_depth=max_depth,
        )
        tree_tokens = self._config.tree_tokens
        return AdaptiveRule(requests, objective, max_depth=max_depth, tree_tokens=tree_tokens)

    def _situation(self, requests: Requests, can_probe: bool) -> Situation:
        """Describes the mean request to the bandit."""
        costs = self._costs.expected
        plain_step_passes = len(requests) * costs.token_passes(len(requests))
        catch_up_by_model = [0.0]  # The first is for the arms that need no model.
        for model in self._models:
            lags = [lag for view in requests if (lag := view.catch_up_tokens(model)) is not None]
            passes = sum(costs.catch_up(model, lag) for lag in lags if lag > _CAUGHT_UP_TOKENS)
            catch_up_by_model.append(passes / plain_step_passes if lags else math.inf)
        return Situation(
            catch_up_passes=np.array(catch_up_by_model)[self._arms.table.model_of],
            tokens_left=sum(stats.tokens_left for stats in requests.values()) / len(requests),
            can_probe=can_probe,
        )

    def _retry(self, requests: Requests) -> Plan | None:
        """Plans to time what has gone unused for longest, whatever it is believed to cost."""
        max_depths = [view.max_depth for view in requests]
        max_length = min(_MAX_RETRIED_LENGTH, self._arms.max_length, *max_depths)
        if not max_length:
            return None
        oldest_view = next(iter(requests))
        idle_models = [
            model
            for model in self._models
            if (oldest_view.catch_up_tokens(model) or 0) > _CAUGHT_UP_TOKENS
        ]
        retry = self._costs.pick_retry(len(requests), max_length, idle_models)
        if not retry:
            return None
        if isinstance(retry, str):
            return Plan(self._off, CostProbe(retry), "probe", retry)
        length = retry // len(requests) - 1
        if self._arms.adaptive is None or not length:
            return Plan(self._off, PaddedRule(NoDraft(), length), "probe", retry)
        rule = PaddedRule(self._filling_rule(requests, length), length)
        return Plan(ADAPTIVE, rule, "probe", retry)

    def _filling_rule(self, requests: Requests, length: int) -> Rule:
        """A retry's width is paid for anyway, so the best candidates fill it for nothing."""
        costs = replace(self._costs.expected, idle_seconds=0.0)
        free_width = replace(costs, verify=np.ones_like(costs.verify), change=(0.0, 0.0))
        objective = Objective(
            costs,
            free_width,
            requests=len(requests),
            speedup=mean_speedup(requests.values()),
            max_depth=length,
        )
        tree_tokens = min(length, self._config.tree_tokens)
        return AdaptiveRule(requests, objective, max_depth=length, tree_tokens=tree_tokens)
