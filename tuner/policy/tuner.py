"""Joins the bandit to the engine: it chooses each `Plan`, and learns from each `Step`."""

import threading
from collections.abc import Mapping, Sequence

from spectune.runtime.drafters import Traits
from spectune.runtime.plan import Plan, RequestView
from spectune.runtime.request import Request
from spectune.runtime.step import Round, Step
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.costs.experts import Experts
from spectune.tuner.policy.costs.step_costs import StepCosts
from spectune.tuner.policy.drafter_set import DrafterSet
from spectune.tuner.policy.drafting.backoff import Backoff
from spectune.tuner.policy.drafting.request_stats import RequestStats, mean_speedup
from spectune.tuner.policy.planner import Planner
from spectune.tuner.policy.scoring.arms import ADAPTIVE, Arms
from spectune.tuner.policy.scoring.regime_stats import REGIMES, RegimeStats, regime_of
from spectune.tuner.policy.scoring.scorer import Play
from spectune.tuner.policy.scoring.shares import add_to_served, plays_of


class Tuner:
    """There is a bandit for each regime (greedy or sampled) and load (requests in the batch)."""

    def __init__(
        self, config: TunerConfig, traits: Mapping[str, Traits], experts: Experts | None = None
    ) -> None:
        self.config = config
        self._experts = experts
        self.drafters = DrafterSet(traits)
        self.arms = Arms(config, self.drafters)
        self.backoff = Backoff(self.drafters)
        self.revision = 0
        """Rises whenever there is something new to save."""
        self.lock = threading.RLock()
        """Held by the loop while it chooses and observes, and by any other thread that reads."""
        self._conversation_tokens = 0
        """What the longest recent conversation has generated, over all of its turns."""
        self._unobserved_trial: Plan | None = None
        """The last plan, if it explores or probes and its step is not yet observed."""
        self._start_cold()

    @property
    def steps(self) -> int:
        return sum(regime.served.steps for regime in self.regimes.values())

    @property
    def is_frozen(self) -> bool:
        return any(regime.bandit.is_frozen for regime in self.regimes.values())

    def choose(self, views: Sequence[RequestView]) -> Plan:
        """It may be asked before the last step is observed. A trial then waits for the last's."""
        stats = self._stats_at_load([view.request for view in views])
        requests = dict(zip(views, stats, strict=True))
        plan = self._planner.plan(requests, may_probe=self._unobserved_trial is None)
        self._unobserved_trial = None if plan.motive == "exploit" else plan
        return plan

    def observe(self, step: Step) -> None:
        """A pinned request teaches only what its steps cost."""
        if step.plan is self._unobserved_trial:
            self._unobserved_trial = None
        tuned_rounds = [round_ for round_ in step.rounds if not round_.is_pinned]
        if not step.is_prefill:
            self.costs.observe(step, is_adaptive=step.arm == ADAPTIVE)
            self.backoff.observe(step, self.costs.expected)
            self.revision += 1
            if tuned_rounds:
                self._book(step, tuned_rounds)
        for round_, play in zip(tuned_rounds, self._plays(step, tuned_rounds), strict=True):
            if round_.prefill_tokens:
                self._note_prefill(round_)
            else:
                self._stats(round_.request).observe(round_, play, self.costs.optimistic)
            if round_.finish_reason:
                self.close(round_.request, was_cut=round_.finish_reason == "length")

    def close(self, request: Request, was_cut: bool = True) -> None:
        """Takes the last of a request, whether it finished or was cancelled."""
        stats = self._requests.pop(request, None)
        if not stats:
            return
        stats.close(was_cut, self.costs.optimistic)
        own_tokens = (stats.earlier_tokens or 0) + stats.generated
        # Halved and not cleared, so that a side request does not end a conversation.
        self._conversation_tokens = max(self._conversation_tokens // 2, own_tokens)

    def freeze(self, is_frozen: bool = True) -> None:
        """Holds each bandit's leader. The arms are still scored, and the costs still learned."""
        for regime in self.regimes.values():
            for bandit in regime.bandits:
                bandit.is_frozen = is_frozen

    def unfreeze(self) -> None:
        self.freeze(False)

    def reset(self) -> None:
        """Forgets everything but the counts of events. Running requests go on."""
        old_regimes = self.regimes
        self._start_cold()
        for name, regime in self.regimes.items():
            regime.bandit.succeed(old_regimes[name].bandits)
        self.revision += 1

    def target_only_seconds(self, step: Step) -> float:
        """Returns what the latest step's tokens would have taken with no draft, at that load."""
        return self.costs.target_only_seconds(step)

    def _start_cold(self) -> None:
        self.costs = StepCosts(self.drafters.models, self.config.optimism, self._experts)
        self.regimes = {regime: RegimeStats(regime, self.config, self.arms) for regime in REGIMES}
        self._planner = Planner(self.config, self.arms, self.costs)
        self._requests: dict[Request, RequestStats] = {}

    def _stats(self, request: Request) -> RequestStats:
        if request not in self._requests:
            self._requests[request] = RequestStats(request, self.regimes[regime_of(request)])
        return self._requests[request]

    def _stats_at_load(self, requests: list[Request]) -> list[RequestStats]:
        """Returns each request's statistics, moved to the load that they make together."""
        all_stats = [self._stats(request) for request in requests]
        for stats in all_stats:
            stats.move_to(stats.regime.at(len(requests), self.costs.expected))
        return all_stats

    def _note_prefill(self, round_: Round) -> None:
        stats = self._stats(round_.request)
        if stats.earlier_tokens is None:
            is_follow_up = round_.depth * 2 >= len(round_.request.prompt)
            stats.earlier_tokens = 0
            if is_follow_up:
                stats.earlier_tokens = min(self._conversation_tokens, round_.depth)
        stats.generated += len(round_.tokens)
        stats.regime.served.prompt_tokens += round_.prefill_tokens

    def _book(self, step: Step, rounds: list[Round]) -> None:
        """Adds a step to the long-run sums, and moves the schedules of probes and retries on."""
        all_stats = self._stats_at_load([round_.request for round_ in rounds])
        regimes = [stats.regime for stats in all_stats]
        add_to_served(step, list(zip(rounds, regimes, strict=True)), self.costs)
        self.costs.book_retries(step, mean_speedup(all_stats))
        if step.plan.retry:
            return
        probes = all_stats[0].load.bandit.probes
        passes = self.costs.passes(step)
        plain_step_passes = self.costs.expected.measured.item(len(step.rounds) - 1)
        if step.plan.motive == "probe":
            wasted_passes = max(0.0, passes - self.costs.target_only_passes(step))
            probes.probed(wasted_passes / plain_step_passes)
        else:
            probes.served(passes / plain_step_passes)

    def _plays(self, step: Step, rounds: list[Round]) -> list[Play]:
        """A step says something of its arm only if that arm drafted the whole batch."""
        has_pinned = len(rounds) < len(step.rounds)
        if step.is_prefill or step.plan.retry or has_pinned or not step.tokens:
            return [Play(len(rounds))] * len(rounds)
        return plays_of(step, self.arms.numbers[step.arm], self.costs, self.config.probe_tokens)
