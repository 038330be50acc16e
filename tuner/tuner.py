"""Joins the bandit to the engine: a `Plan` for each step, and a lesson from each `Step`."""

import math
import threading
from collections.abc import Sequence
from typing import Literal

from spectune.bandit.cost import Costs
from spectune.bandit.policy import OFF, Choice, Situation
from spectune.runtime.request import Request
from spectune.runtime.step import DrafterName, Drafting, Plan, Step
from spectune.tuner.adaptive import AdaptiveRule
from spectune.tuner.arms import FixedRule, Roster, SoundingRule
from spectune.tuner.config import TunerConfig
from spectune.tuner.learner import Learner
from spectune.tuner.lesson import Lesson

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
        self.costs = Costs()
        self.learners = {regime: Learner(config, self.roster) for regime in REGIMES}
        self.choice = Choice(OFF, "exploit")
        """The choice behind the latest plan."""
        self._plans = [Plan(each.name, FixedRule(each)) for each in self.roster.fixed]
        self._lessons: dict[Request, Lesson] = {}
        self._conversation_tokens = 0
        self.lock = threading.RLock()
        """Held by the loop while it chooses and updates, and by any other thread that reads."""
        self.reprice(0)

    @property
    def steps(self) -> int:
        return sum(learner.served.steps for learner in self.learners.values())

    def reprice(self, depth: int) -> None:
        self.prices = self.costs.prices(depth)
        self._hopeful_prices = self.costs.discounted(self.prices, depth, self.config.optimism)

    def choose(self, load: Sequence[Drafting]) -> Plan:
        if not load:
            self.choice = Choice(OFF, "exploit")
            return self._plans[OFF]
        drafting = load[0]
        lesson = self._lesson(drafting.request)
        tokens_left = self._tokens_left(drafting.request, lesson)
        can_probe = lesson.generated >= self.config.probe_tokens
        situation = Situation(self._toll(drafting.backlog("model")), tokens_left, can_probe)
        if self.config.tune and not self.costs.draft.is_timed and situation.toll_passes < math.inf:
            self.choice = Choice(OFF, "explore")
            return Plan(self.roster.names[OFF], SoundingRule())
        self.choice = lesson.learner.bandit.choose(situation)
        if self.choice.arm != self.roster.adaptive:
            return self._plans[self.choice.arm]
        rule = AdaptiveRule(
            lesson.odds,
            lesson.rate,
            lesson.gain,
            self.prices,
            self._hopeful_prices,
            tokens_left,
            self.config.adaptive_n_max,
        )
        return Plan(self.roster.names[self.choice.arm], rule)

    def update(self, step: Step) -> None:
        if step.is_prefill:
            self._note_prefill(step)
        else:
            self._learn(step)
        for round_ in step.rounds:
            if round_.finish_reason:
                self.close(round_.request, was_cut=round_.finish_reason == "length")

    def close(self, request: Request, was_cut: bool = True) -> None:
        """Ends a request's lesson, whether it finished or was cancelled."""
        if lesson := self._lessons.pop(request, None):
            lesson.close(self._hopeful_prices)
            lesson.learner.horizon.observe(len(request.prompt), lesson.generated, was_cut)
            self._conversation_tokens += lesson.generated

    def target_only_seconds(self, step: Step) -> float:
        """What the latest step's tokens would have taken with no draft."""
        return step.tokens * self.prices.pass_seconds

    def _note_prefill(self, step: Step) -> None:
        for round_ in step.rounds:
            lesson = self._lesson(round_.request)
            if not lesson.has_begun:
                is_follow_up = step.depth * 2 >= len(round_.request.prompt)
                self._conversation_tokens = min(
                    self._conversation_tokens, step.depth * is_follow_up
                )
                lesson.has_begun = True
            lesson.generated += len(round_.tokens)
            lesson.learner.served.prompt_tokens += round_.prefill_tokens

    def _learn(self, step: Step) -> None:
        draft_passes = [(each.width, each.seconds) for each in step.draft_passes]
        other_seconds = step.seconds - sum(seconds for _, seconds in draft_passes)
        self.costs.observe(step.depth, step.width, other_seconds, draft_passes)
        self.reprice(step.depth)
        prices = self.prices
        passes = prices.verify.item(step.width - 1)
        passes += sum(prices.read(width) for width, _ in draft_passes)
        # Reading a backlog is paid for by the rest of the request, not by this one step.
        toll = sum(
            self._toll(width) for width, _ in draft_passes if width > self.config.probe_tokens
        )

        (round_,) = step.rounds
        lesson = self._lesson(round_.request)
        served, probes = lesson.learner.served, lesson.learner.bandit.probes
        served.steps += 1
        served.tokens += step.tokens
        served.seconds += min(step.seconds, _STALL_RATIO * passes * prices.pass_seconds)
        served.target_only_seconds += self.target_only_seconds(step)
        served.depth_tokens += step.depth
        if self.choice.motive == "probe":
            probes.probed(max(0.0, passes - step.tokens))
        else:
            probes.served(passes)
        lesson.learn(round_, self.choice.arm, passes - toll, self._hopeful_prices)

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

    def _tokens_left(self, request: Request, lesson: Lesson) -> float:
        limit = math.inf if request.max_tokens is None else request.max_tokens - lesson.generated
        left = lesson.learner.horizon.tokens_left(len(request.prompt), lesson.generated, limit)
        # What the draft model reads stays cached for the next turn, and a conversation is likely
        # to last about as long again as it already has.
        return left + self._conversation_tokens
