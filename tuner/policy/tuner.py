"""Joins the bandit to the engine: a `Plan` for each step, and a lesson from each `Step`."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from spectune.bandit.cost import DRAFT_WIDTHS, Costs
from spectune.bandit.pace import Pace
from spectune.bandit.policy import OFF, Choice, Situation
from spectune.bandit.retry import DRAFT_MODEL, RetrySchedule
from spectune.runtime.request import Request
from spectune.runtime.step import DrafterName, Drafting, Plan, Round, Step
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.adaptive import AdaptiveRule, Beliefs
from spectune.tuner.policy.arms import FixedRule, PaddedRule, Roster, SoundingRule
from spectune.tuner.policy.learner import Learner
from spectune.tuner.policy.lesson import Lesson
from spectune.tuner.policy.overhead import STALL_RATIO, Overhead
from spectune.tuner.policy.thrift import Thrift

Regime = Literal["greedy", "sampled"]
REGIMES: tuple[Regime, ...] = ("greedy", "sampled")

_RETRIED_LENGTHS = (0, 1, 3, 7, 15)
"""The curve infers the other widths from these."""
_CAUGHT_UP_TOKENS = 4
"""A draft model this close to the text is awake: playing it is no investment."""


def regime_of(request: Request) -> Regime:
    return "greedy" if request.sampling.is_greedy else "sampled"


class Tuner:
    """Costs belong to the machine and are shared. Greedy and sampled text are learned apart."""

    def __init__(self, config: TunerConfig, drafters: set[DrafterName]) -> None:
        self.config = config
        self.roster = Roster(config, drafters)
        self.choice = Choice(OFF, "exploit")
        """The choice behind the latest plan."""
        self.retry: int | None = None
        """The width that the latest plan is there to time, or `DRAFT_MODEL`."""
        self.revision = 0
        """Rises whenever there is something new to save."""
        self.lock = threading.RLock()
        """Held by the loop while it chooses and updates, and by any other thread that reads."""
        self.thrift = Thrift(drafters)
        self._conversation_tokens = 0
        self._plans = [Plan(each.name, FixedRule(each)) for each in self.roster.fixed]
        self._start_cold()

    @property
    def steps(self) -> int:
        return sum(learner.served.steps for learner in self.learners.values())

    @property
    def is_frozen(self) -> bool:
        return any(learner.bandit.is_frozen for learner in self.learners.values())

    def freeze(self, is_frozen: bool = True) -> None:
        """Holds each regime's leader. The arms are still scored, and the costs still learned."""
        for learner in self.learners.values():
            learner.bandit.is_frozen = is_frozen

    def unfreeze(self) -> None:
        self.freeze(False)

    def reset(self) -> None:
        """Forgets everything but the counts of events. Running requests go on."""
        before = self.learners
        self._start_cold()
        for regime, learner in self.learners.items():
            learner.bandit.succeed(before[regime].bandit)
        self.revision += 1

    def reprice(self, depth: int) -> None:
        self.prices = self.costs.prices(depth, self._overhead.upkeep, self._overhead.asking)
        self._hopeful_prices = self.costs.discounted(self.prices, depth, self.config.optimism)

    def choose(self, load: Sequence[Drafting]) -> Plan:
        self.choice, self.retry = Choice(OFF, "exploit"), None
        if not load:
            return self._plans[OFF]
        lesson, situation = self._lesson(load[0].request), self._situation(load[0])
        if self.config.tune and not self.costs.draft.is_timed and situation.toll_passes < math.inf:
            self.choice = Choice(OFF, "explore")
            return Plan(self.roster.names[OFF], SoundingRule())
        may_retry = lesson.learner.bandit.is_choosing and self._retries.is_due
        if may_retry and (plan := self._retry_plan(load, situation)):
            return plan
        if len(load) == 1:
            self.choice = lesson.learner.bandit.choose(situation)
        else:
            self.choice = Choice(self._arm_for_crowd(lesson.learner, len(load)), "exploit")
        if self.choice.arm != self.roster.adaptive:
            return self._plans[self.choice.arm]
        return Plan(self.roster.names[self.choice.arm], self._adaptive_rule(load))

    def update(self, step: Step) -> None:
        """A pinned request teaches only what its steps cost."""
        if not step.is_prefill:
            self._learn_costs(step)
        played = None if step.is_prefill else self._settle(step)
        for round_ in step.rounds:
            if round_.is_pinned:
                continue
            if round_.prefill_tokens:
                self._note_prefill(round_)
            else:
                self._lesson(round_.request).learn(round_, played, self._hopeful_prices)
            if round_.finish_reason:
                self.close(round_.request, was_cut=round_.finish_reason == "length")

    def close(self, request: Request, was_cut: bool = True) -> None:
        """Ends a request's lesson, whether it finished or was cancelled."""
        if lesson := self._lessons.pop(request, None):
            lesson.close(self._hopeful_prices)
            lesson.learner.horizon.observe(len(request.prompt), lesson.generated, was_cut)
            # Halved and not cleared, so that a side request does not end a conversation.
            self._conversation_tokens = max(
                self._conversation_tokens // 2, (lesson.earlier_tokens or 0) + lesson.generated
            )

    def target_only_seconds(self, step: Step) -> float:
        """What the latest step's tokens would have taken with no draft, at the same load."""
        return self._target_only_passes(step) * self.prices.pass_seconds

    def _start_cold(self) -> None:
        self.costs = Costs()
        self._overhead = Overhead()
        self._retries = RetrySchedule()
        self.learners = {regime: Learner(self.config, self.roster) for regime in REGIMES}
        self._lessons: dict[Request, Lesson] = {}
        self._crowd_speedup = Pace(1.0).for_request()
        self.reprice(0)

    def _adaptive_rule(self, load: Sequence[Drafting]) -> AdaptiveRule:
        beliefs = {each.request: self._beliefs(each.request) for each in load}
        speedup = self._speedup([each.request for each in load])
        return AdaptiveRule(beliefs, speedup, self.prices, self._hopeful_prices, self.config)

    def _speedup(self, requests: list[Request]) -> float:
        return (self._lesson(requests[0]).rate if len(requests) == 1 else self._crowd_speedup).mean

    def _retry_plan(self, load: Sequence[Drafting], situation: Situation) -> Plan | None:
        """A step that times what has gone unused for longest, whatever it is believed to cost."""
        prices, names = self.prices, self.roster.names
        longest = min(self.roster.max_length, *(each.max_depth for each in load))
        widths = [len(load) * (1 + each) for each in _RETRIED_LENGTHS if each <= longest]
        suspects = [width for width in widths if prices.measured.item(width - 1) > width]
        if 0 < situation.toll_passes < math.inf:
            widths.append(DRAFT_MODEL)
        self.retry = self._retries.pick(widths, suspects) if longest else None
        if self.retry is None:
            return None
        self.choice, length = Choice(OFF, "probe"), self.retry // len(load) - 1
        if self.retry == DRAFT_MODEL:
            return Plan(names[OFF], SoundingRule())
        if self.roster.adaptive is None or not length:
            return Plan(names[OFF], PaddedRule(self._plans[OFF].rule, length, "model"))
        # The width is paid for anyway, so the best guesses ride for nothing.
        self.choice, config = Choice(self.roster.adaptive, "probe"), self.config
        limits = {"adaptive_n_max": length, "tree_tokens": min(length, config.tree_tokens)}
        rule = replace(
            self._adaptive_rule(load),
            hopeful_prices=replace(prices, verify=np.ones_like(prices.verify)),
            config=config.model_copy(update=limits),
        )
        return Plan(names[self.choice.arm], PaddedRule(rule, length, "suffix"))

    def _arm_for_crowd(self, learner: Learner, requests: int) -> int:
        """The bandit's scores are for one request, so an arm that knows the load takes over."""
        if not learner.bandit.is_choosing:
            return learner.bandit.leader
        if self.roster.adaptive is not None:
            return self.roster.adaptive
        return learner.best_fixed_at(requests, self.prices)

    def _situation(self, drafting: Drafting) -> Situation:
        can_probe = self._lesson(drafting.request).generated >= self.config.probe_tokens
        toll = self._toll(drafting.backlog("model"))
        return Situation(toll, self._tokens_left(drafting.request), can_probe)

    def _beliefs(self, request: Request) -> Beliefs:
        lesson = self._lesson(request)
        return Beliefs(lesson.odds, lesson.gain, self._tokens_left(request))

    def _note_prefill(self, round_: Round) -> None:
        lesson = self._lesson(round_.request)
        if lesson.earlier_tokens is None:
            is_follow_up = round_.depth * 2 >= len(round_.request.prompt)
            lesson.earlier_tokens = min(self._conversation_tokens, round_.depth * is_follow_up)
        lesson.generated += len(round_.tokens)
        lesson.learner.served.prompt_tokens += round_.prefill_tokens

    def _learn_costs(self, step: Step) -> None:
        draft_passes = [(each.width, each.seconds) for each in step.draft_passes]
        is_adaptive = self.choice.arm == self.roster.adaptive
        seconds = self._overhead.verify_seconds(step, is_adaptive, self.prices.pass_seconds)
        if self.costs.is_news(step.width, seconds) or draft_passes or self.retry is not None:
            self.costs.observe(step.depth, step.width, seconds, draft_passes, self.retry)
            self.reprice(step.depth)
        self._overhead.observe(step, is_adaptive, self.prices.pass_seconds)
        self.revision += 1
        self.thrift.observe(step, self.prices)

    def _settle(self, step: Step) -> tuple[int, float] | None:
        """Books a step's time. Returns its arm and cost in passes, if one request had it alone."""
        prices, reads = self.prices, [each.width for each in step.draft_passes]
        passes = prices.measured.item(step.width - 1) + sum(map(prices.read, reads))
        tuned = [each for each in step.rounds if not each.is_pinned]
        if not tuned:
            return None
        overhead = prices.overhead * len(step.rounds)
        self._book_served(step, tuned, STALL_RATIO * (passes + overhead) * prices.pass_seconds)
        self._book_probing(step, tuned, passes)
        if len(tuned) < len(step.rounds) or not step.tokens or self.retry is not None:
            return None
        # Reading a backlog is paid for by the rest of the request, not by this one step.
        cost = passes - sum(self._toll(each) for each in reads if each > self.config.probe_tokens)
        if len(tuned) > 1:
            undrafted = self._target_only_passes(step) + step.tokens * prices.overhead
            self._crowd_speedup.observe(undrafted, cost + overhead, step.tokens / len(tuned))
            return None
        return self.choice.arm, cost

    def _book_served(self, step: Step, tuned: list[Round], max_seconds: float) -> None:
        seconds, tokens = min(step.seconds, max_seconds), max(1, step.tokens)
        suffix_seconds = min(step.drafter_seconds.get("suffix", 0.0), seconds)
        for round_ in tuned:
            served, share = self._lesson(round_.request).learner.served, len(round_.tokens) / tokens
            served.suffix_seconds += share * suffix_seconds
            served.steps += 1
            served.tokens += len(round_.tokens)
            served.seconds += share * seconds
            served.target_only_seconds += share * self.target_only_seconds(step)
            served.depth_tokens += step.depth

    def _book_probing(self, step: Step, tuned: list[Round], passes: float) -> None:
        """Probes and retries move on with every step, whichever requests share it."""
        yielded = self._target_only_passes(step)
        has_read_bulk = any(each.width > DRAFT_WIDTHS for each in step.draft_passes)
        self._retries.served(passes, [step.width, *[DRAFT_MODEL] * has_read_bulk])
        if self.retry is not None:
            speedup = max(1.0, self._speedup([each.request for each in tuned]))
            self._retries.retried(self.retry, passes - yielded / speedup)
        elif len(tuned) == 1:
            probes = self._lesson(tuned[0].request).learner.bandit.probes
            if self.choice.motive == "probe":
                probes.probed(max(0.0, passes - yielded))
            else:
                probes.served(passes / len(step.rounds))

    def _target_only_passes(self, step: Step) -> float:
        return step.tokens * self.prices.measured.item(len(step.rounds) - 1) / len(step.rounds)

    def _lesson(self, request: Request) -> Lesson:
        if request not in self._lessons:
            learner = self.learners[regime_of(request)]
            self._lessons[request] = Lesson(learner, self.config.sample_tokens)
        return self._lessons[request]

    def _toll(self, backlog: int | None) -> float:
        if backlog is None:
            return math.inf
        if backlog <= _CAUGHT_UP_TOKENS:
            return 0.0
        return max(0.0, self.prices.read(backlog) - self.prices.read(1))

    def _tokens_left(self, request: Request) -> float:
        lesson = self._lesson(request)
        limit = math.inf if request.max_tokens is None else request.max_tokens - lesson.generated
        left = lesson.learner.horizon.tokens_left(len(request.prompt), lesson.generated, limit)
        # What the draft model reads stays cached for the next turn, and a conversation is likely
        # to last about as long again as it already has.
        return left + (lesson.earlier_tokens or 0)
