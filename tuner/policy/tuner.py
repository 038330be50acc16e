"""Joins the bandit to the engine: it chooses each `Plan`, and learns from each `Step`."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from spectune.bandit.bandit import OFF, Situation
from spectune.runtime.drafters import Traits
from spectune.runtime.drafters.pool import DraftContext
from spectune.runtime.plan import Plan, Rule
from spectune.runtime.request import Request
from spectune.runtime.step import Round, Step
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.costs.overhead import STALL_RATIO
from spectune.tuner.policy.costs.step_costs import StepCosts
from spectune.tuner.policy.drafter_set import DrafterSet
from spectune.tuner.policy.drafting.adaptive import AdaptiveRule, mean_speedup
from spectune.tuner.policy.drafting.backoff import Backoff
from spectune.tuner.policy.drafting.lookahead import LookaheadRule
from spectune.tuner.policy.drafting.request_stats import RequestStats
from spectune.tuner.policy.drafting.rules import CostProbe, FixedRule, NoDraft, PaddedRule
from spectune.tuner.policy.scoring.arms import ADAPTIVE, Arms
from spectune.tuner.policy.scoring.regime_stats import REGIMES, RegimeStats, regime_of
from spectune.tuner.policy.scoring.scorer import Play

_MAX_RETRIED_LENGTH = 15
_CAUGHT_UP_TOKENS = 4
"""A drafter this close to the text has no catch-up to speak of."""


class Tuner:
    """There is a bandit for each regime and load. The oldest request's chooses for the batch."""

    def __init__(self, config: TunerConfig, traits: Mapping[str, Traits]) -> None:
        self.config = config
        self.drafters = DrafterSet(traits)
        self.arms = Arms(config, self.drafters)
        self.backoff = Backoff(self.drafters)
        self.revision = 0
        """Rises whenever there is something new to save."""
        self.lock = threading.RLock()
        """Held by the loop while it chooses and observes, and by any other thread that reads."""
        self._conversation_tokens = 0
        self._awaits_probe = False
        self._rules: list[Rule] = [
            FixedRule(name, each.n_max, each.p_min)
            if (name := self.arms.drafter_of(arm))
            else NoDraft()
            for arm, each in enumerate(self.arms.fixed)
        ]
        self._start_cold()

    @property
    def steps(self) -> int:
        return sum(each.served.steps for each in self.regimes.values())

    @property
    def is_frozen(self) -> bool:
        return any(each.bandit.is_frozen for each in self.regimes.values())

    def freeze(self, is_frozen: bool = True) -> None:
        """Holds each bandit's leader. The arms are still scored, and the costs still learned."""
        for regime in self.regimes.values():
            for bandit in regime.bandits:
                bandit.is_frozen = is_frozen

    def unfreeze(self) -> None:
        self.freeze(False)

    def reset(self) -> None:
        """Forgets everything but the counts of events. Running requests go on."""
        before = self.regimes
        self._start_cold()
        for name, regime in self.regimes.items():
            regime.bandit.succeed(before[name].bandits)
        self.revision += 1

    def choose(self, load: Sequence[DraftContext]) -> Plan:
        """Beside a running pass, the last plan's step has not been observed yet."""
        plan = self._plan(load, may_probe=not self._awaits_probe)
        self._awaits_probe = self.costs.is_async and plan.motive != "exploit"
        return plan

    def observe(self, step: Step) -> None:
        """A pinned request teaches only what its steps cost."""
        tuned = [each for each in step.rounds if not each.is_pinned]
        if not step.is_prefill:
            self.costs.observe(step, step.arm == ADAPTIVE)
            self.backoff.observe(step, self.costs.expected)
            self.revision += 1
        if tuned and not step.is_prefill:
            self._book(step, tuned)
        for round_, play in zip(tuned, self._plays(step, tuned), strict=True):
            if round_.prefill_tokens:
                self._note_prefill(round_)
            else:
                self._stats(round_.request).observe(round_, play, self.costs.optimistic)
            if round_.finish_reason:
                self.close(round_.request, was_cut=round_.finish_reason == "length")

    def close(self, request: Request, was_cut: bool = True) -> None:
        """Takes the last of a request, whether it finished or was cancelled."""
        if stats := self._requests.pop(request, None):
            stats.close(was_cut, self.costs.optimistic)
            # Halved and not cleared, so that a side request does not end a conversation.
            self._conversation_tokens = max(
                self._conversation_tokens // 2, (stats.earlier_tokens or 0) + stats.generated
            )

    def target_only_seconds(self, step: Step) -> float:
        """What the latest step's tokens would have taken with no draft, at the same load."""
        return self.costs.target_only_passes(step) * self.costs.expected.pass_seconds

    def _plan(self, load: Sequence[DraftContext], may_probe: bool) -> Plan:
        off = self.arms.names[OFF]
        if not load:
            return Plan(off, self._rules[OFF])
        stats = self._stats_at([each.request for each in load])
        bandit, first = stats[0].load.bandit, load[0]
        behind = {name: first.catch_up_tokens(name) or 0 for name in self.drafters.models}
        for name, tokens in behind.items():
            if (
                may_probe
                and self.config.tune
                and tokens
                and not self.costs.model.draft[name].is_timed
            ):
                return Plan(off, CostProbe(name), "explore", is_once=True)
        if may_probe and bandit.is_choosing and self.costs.retries.is_due:
            idle = [name for name, tokens in behind.items() if tokens > _CAUGHT_UP_TOKENS]
            if plan := self._retry(load, stats, idle):
                return plan
        arm, motive = bandit.choose(self._situation(load, stats, may_probe))
        rule = self._rules[arm] if arm != self.arms.adaptive else self._adaptive_rule(load, stats)
        is_aside = arm not in (bandit.leader, self.arms.adaptive)
        if is_aside and motive != "exploit" and self.costs.optimistic.wants_steady_shape:
            rule = PaddedRule(rule)
        return Plan(self.arms.names[arm], rule, motive)

    def _start_cold(self) -> None:
        self.costs = StepCosts(self.drafters.models, self.config.optimism)
        self.regimes = {regime: RegimeStats(self.config, self.arms) for regime in REGIMES}
        self._requests: dict[Request, RequestStats] = {}

    def _stats(self, request: Request) -> RequestStats:
        if request not in self._requests:
            self._requests[request] = RequestStats(request, self.regimes[regime_of(request)])
        return self._requests[request]

    def _stats_at(self, requests: list[Request]) -> list[RequestStats]:
        """Each request's, at the load that they make together."""
        found = list(map(self._stats, requests))
        for stats in found:
            stats.move_to(stats.regime.at(len(requests), self.costs.expected))
        return found

    def _situation(
        self, load: Sequence[DraftContext], stats: list[RequestStats], may_probe: bool
    ) -> Situation:
        """Of the mean request."""
        costs, by_model = self.costs.expected, [0.0]
        unit = len(load) * costs.token_passes(len(load))
        for name in self.drafters.models:
            behind = [n for each in load if (n := each.catch_up_tokens(name)) is not None]
            passes = sum(costs.catch_up(name, n) for n in behind if n > _CAUGHT_UP_TOKENS)
            by_model.append(passes / unit if behind else math.inf)
        tokens_left = sum(each.tokens_left for each in stats) / len(stats)
        can_probe = may_probe and stats[0].generated >= self.config.probe_tokens
        return Situation(np.array(by_model)[self.arms.table.model_of], tokens_left, can_probe)

    def _adaptive_rule(self, load: Sequence[DraftContext], stats: list[RequestStats]) -> Rule:
        if self.config.pinned_lookahead:
            return LookaheadRule()
        costs = self.costs.expected, self.costs.optimistic
        limits = self.config.adaptive_n_max, self.config.tree_tokens
        return AdaptiveRule(
            dict(zip(load, stats, strict=True)), *costs, *limits, self.costs.is_async
        )

    def _retry(
        self, load: Sequence[DraftContext], stats: list[RequestStats], idle: list[str]
    ) -> Plan | None:
        """A step that times what has gone unused for longest, whatever it is believed to cost."""
        longest = min(_MAX_RETRIED_LENGTH, self.arms.max_length, *(e.max_depth for e in load))
        if not longest or not (retry := self.costs.pick_retry(len(load), longest, idle)):
            return None
        off = self.arms.names[OFF]
        if isinstance(retry, str):
            return Plan(off, CostProbe(retry), "probe", retry)
        length = retry // len(load) - 1
        if self.arms.adaptive is None or not length:
            return Plan(off, PaddedRule(self._rules[OFF], length), "probe", retry)
        # The width is paid for anyway, so the best candidates ride for nothing.
        costs, tree_tokens = self.costs.expected, min(length, self.config.tree_tokens)
        flat = replace(costs, verify=np.ones_like(costs.verify), change=(0.0, 0.0))
        rule = AdaptiveRule(
            dict(zip(load, stats, strict=True)), costs, flat, length, tree_tokens, False
        )
        return Plan(ADAPTIVE, PaddedRule(rule, length), "probe", retry)

    def _note_prefill(self, round_: Round) -> None:
        stats = self._stats(round_.request)
        if stats.earlier_tokens is None:
            is_follow_up = round_.depth * 2 >= len(round_.request.prompt)
            stats.earlier_tokens = min(self._conversation_tokens, round_.depth * is_follow_up)
        stats.generated += len(round_.tokens)
        stats.regime.served.prompt_tokens += round_.prefill_tokens

    def _book(self, step: Step, tuned: list[Round]) -> None:
        """Adds a step to the long-run sums, and moves the probes and retries on."""
        costs, passes = self.costs.expected, self.costs.passes(step)
        stats = self._stats_at([each.request for each in tuned])
        expected_seconds = (passes + costs.overhead * len(step.rounds)) * costs.pass_seconds
        seconds = min(step.seconds, STALL_RATIO * expected_seconds)
        searching_seconds = min(step.drafter_seconds.get(self.drafters.ngram or "", 0.0), seconds)
        for round_, each in zip(tuned, stats, strict=True):
            served, share = each.regime.served, len(round_.tokens) / max(1, step.tokens)
            served.steps += 1
            served.tokens += len(round_.tokens)
            served.seconds += share * seconds
            served.suffix_seconds += share * searching_seconds
            served.target_only_seconds += share * self.target_only_seconds(step)
            served.depth_tokens += step.depth
        self.costs.book_retries(step, mean_speedup(stats))
        if not step.plan.retry:
            probes, unit = stats[0].load.bandit.probes, costs.measured.item(len(step.rounds) - 1)
            if step.plan.motive == "probe":
                probes.probed(max(0.0, passes - self.costs.target_only_passes(step)) / unit)
            else:
                probes.served(passes / unit)

    def _plays(self, step: Step, tuned: list[Round]) -> list[Play]:
        """Shares out what a step cost beyond target-only, by the width that each request took."""
        requests, costs = len(tuned), self.costs.expected
        if step.is_prefill or step.plan.retry or requests < len(step.rounds) or not step.tokens:
            return [Play(requests)] * requests
        # A long catch-up is paid for by the rest of the answer, not by this one step.
        passes = self.costs.passes(step) - sum(
            costs.catch_up(each.drafter, each.width)
            for each in step.draft_passes
            if each.width > self.config.probe_tokens
        )
        extra, drafted = passes / costs.token_passes(requests) - requests, step.width - requests
        shares = [len(each.draft.nodes) / drafted if drafted else 1 / requests for each in tuned]
        # On a jagged curve a wide batch can be the cheaper one, but never a free one.
        return [Play(requests, self.arms.numbers[step.arm], max(1 + extra * e, e)) for e in shares]
