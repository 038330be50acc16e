"""Joins the bandit to the engine: a `Plan` for each step, and a lesson from each `Step`."""

import math
import threading
from collections.abc import Sequence
from typing import Literal

from spectune.bandit.cost import Costs
from spectune.bandit.pace import Pace
from spectune.bandit.policy import OFF, Choice, Situation
from spectune.runtime.request import Request
from spectune.runtime.step import DrafterName, Drafting, Plan, Round, Step
from spectune.tuner.adaptive import AdaptiveRule, Beliefs
from spectune.tuner.arms import FixedRule, Roster, SoundingRule
from spectune.tuner.config import TunerConfig
from spectune.tuner.learner import Learner
from spectune.tuner.lesson import Lesson
from spectune.tuner.thrift import Thrift

Regime = Literal["greedy", "sampled"]
REGIMES: tuple[Regime, ...] = ("greedy", "sampled")

_STALL_RATIO = 10
"""A step counts as at most this many times its price: a suspended laptop is not a slow arm."""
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
        self.prices = self.costs.prices(depth)
        self._hopeful_prices = self.costs.discounted(self.prices, depth, self.config.optimism)

    def choose(self, load: Sequence[Drafting]) -> Plan:
        self.choice = Choice(OFF, "exploit")
        if not load:
            return self._plans[OFF]
        lesson, situation = self._lesson(load[0].request), self._situation(load[0])
        if self.config.tune and not self.costs.draft.is_timed and situation.toll_passes < math.inf:
            self.choice = Choice(OFF, "explore")
            return Plan(self.roster.names[OFF], SoundingRule())
        if len(load) == 1:
            self.choice = lesson.learner.bandit.choose(situation)
        else:
            self.choice = Choice(self._arm_for_crowd(lesson.learner, len(load)), "exploit")
        if self.choice.arm != self.roster.adaptive:
            return self._plans[self.choice.arm]
        rule = AdaptiveRule(
            {each.request: self._beliefs(each.request) for each in load},
            (lesson.rate if len(load) == 1 else self._crowd_speedup).mean,
            self.prices,
            self._hopeful_prices,
            self.config,
        )
        return Plan(self.roster.names[self.choice.arm], rule)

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
        self.learners = {regime: Learner(self.config, self.roster) for regime in REGIMES}
        self._lessons: dict[Request, Lesson] = {}
        self._crowd_speedup = Pace(1.0).for_request()
        self.reprice(0)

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
        other_seconds = step.seconds - sum(seconds for _, seconds in draft_passes)
        if self.costs.is_news(step.width, other_seconds) or draft_passes:
            self.costs.observe(step.depth, step.width, other_seconds, draft_passes)
            self.reprice(step.depth)
        self.revision += 1
        self.thrift.observe(step, self.prices)

    def _settle(self, step: Step) -> tuple[int, float] | None:
        """Books a step's time. Returns its arm and cost in passes, if one request had it alone."""
        prices, reads = self.prices, [each.width for each in step.draft_passes]
        passes = prices.verify.item(step.width - 1) + sum(map(prices.read, reads))
        seconds = min(step.seconds, _STALL_RATIO * passes * prices.pass_seconds)
        tuned, tokens = [each for each in step.rounds if not each.is_pinned], max(1, step.tokens)
        for round_ in tuned:
            served, share = self._lesson(round_.request).learner.served, len(round_.tokens) / tokens
            served.steps += 1
            served.tokens += len(round_.tokens)
            served.seconds += share * seconds
            served.target_only_seconds += share * self.target_only_seconds(step)
            served.depth_tokens += step.depth
        if len(tuned) < len(step.rounds) or not step.tokens:
            return None
        # Reading a backlog is paid for by the rest of the request, not by this one step.
        cost = passes - sum(self._toll(each) for each in reads if each > self.config.probe_tokens)
        if len(tuned) > 1:
            self._crowd_speedup.observe(self._target_only_passes(step), cost, tokens / len(tuned))
            return None
        probes = self._lesson(tuned[0].request).learner.bandit.probes
        if self.choice.motive == "probe":
            probes.probed(max(0.0, passes - tokens))
        else:
            probes.served(passes)
        return self.choice.arm, cost

    def _target_only_passes(self, step: Step) -> float:
        return step.tokens * self.prices.verify.item(len(step.rounds) - 1) / len(step.rounds)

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
