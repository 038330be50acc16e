"""Finds one request's candidates, and decides where a drafter's model is worth asking."""

from collections.abc import Mapping

from spectune.bandit.cost import Costs
from spectune.bandit.stopping import StoppingValues
from spectune.runtime.draft import DraftToken
from spectune.runtime.draft_context import DraftContext
from spectune.tuner.policy.acceptance import Candidate
from spectune.tuner.policy.chain import Chain
from spectune.tuner.policy.request_stats import RequestStats

_SURE_PROBABILITY = 0.95
"""A looked-up token this likely is taken with no thought of asking a model."""
_MAX_ASKED_TOKENS = 17
"""Deeper than this, only looked-up tokens are taken."""


class Proposer:
    """Lookups are asked at every node. A model is costly, so one is asked along one path."""

    def __init__(self, context: DraftContext, stats: RequestStats, depth: int) -> None:
        self.context = context
        self.depth = depth
        self.chain = Chain([], [])
        self._stats = stats
        self._candidates: dict[tuple[int, ...], list[Candidate]] = {}
        self._stopping: StoppingValues | None = None
        drafters = stats.regime.arms.drafters
        behind = {name: context.catch_up_tokens(name) for name in context.drafters}
        ready = {name: tokens for name, tokens in behind.items() if tokens is not None}
        self.models = {name: ready[name] for name in drafters.models if name in ready}
        """The catch-up tokens of each that could draft."""
        self._certain = [name for name in drafters.certain if name in ready]
        self._lookups = [name for name in drafters.lookups if name in ready]

    def candidates_after(self, path: list[DraftToken]) -> list[Candidate]:
        """Likeliest first."""
        if (key := _tokens(path)) not in self._candidates:
            self._candidates[key] = self._look_up(path) if len(path) < self.depth else []
        return self._candidates[key]

    def choose_model(
        self,
        values: list[float],
        optimistic_values: list[float],
        pass_values: Mapping[str, float],
        costs: Costs,
        rate: float,
        discount: float,
    ) -> str | None:
        """The one whose gain, in this step and the rest of the answer, best pays its catch-up.

        `discount` comes off each later token's gain, as far as other requests' text forecasts it.
        """
        looked_up = Chain(values, optimistic_values)
        while looked_up.is_open and (candidates := self.candidates_after(looked_up.path)):
            looked_up.add(candidates[0])
        tokens = 1 + looked_up.expected[looked_up.best_length]
        step_passes = -values[looked_up.best_length] / rate
        chosen, most_passes = None, 0.0
        for name, behind in self.models.items():
            histogram, gain = self._stats.acceptance.histograms[name], self._stats.gains[name]
            stopping = StoppingValues(histogram, values[:_MAX_ASKED_TOKENS], pass_values[name])
            advantage = max(0.0, _advantage(stopping, looked_up, pass_values[name]))
            # As if the lookups' step yielded that many more tokens in the same time.
            saved = step_passes * advantage / (advantage + tokens)
            # Staying caught up means processing the tokens that were looked up, too.
            gain.observe(saved - (tokens - 1) * costs.prefill_token(name), tokens, tokens)
            gain_a_token = gain.mean - discount * histogram.borrowed
            now, later = advantage / rate, max(0.0, gain_a_token) * self._stats.tokens_left
            if now and (passes := now + later - costs.catch_up(name, behind)) > most_passes:
                chosen, most_passes, self._stopping = name, passes, stopping
        self.chain = Chain(values, optimistic_values)
        return chosen

    def wants_model(self, pass_value: float) -> bool:
        """Grows the chain from lookups, up to the next position where the model is worth asking."""
        chain = self.chain
        while self._stopping and chain.is_open:
            candidates = self.candidates_after(chain.path)
            before = candidates[0].probability if candidates else 0.0
            if _should_ask(self._stopping, chain, before, pass_value):
                return True
            if not candidates:
                break
            chain.add(candidates[0])
        return False

    def take(self, proposal: DraftToken | None) -> None:
        """The model's answer at the end of the chain."""
        path, candidates = self.chain.path, []
        if proposal:
            candidates = self._stats.acceptance.with_model(proposal, self.candidates_after(path))
        self._candidates[_tokens(path)] = candidates
        if candidates:
            self.chain.add(candidates[0])
        else:
            self._stopping = None

    def _look_up(self, path: list[DraftToken]) -> list[Candidate]:
        for name in self._certain:
            if forced := self.context.propose(name, path):
                return [Candidate(forced, 1.0)]
        proposals = (self.context.propose(name, path) for name in self._lookups)
        return self._stats.acceptance.of_lookups([each for each in proposals if each])


def _tokens(path: list[DraftToken]) -> tuple[int, ...]:
    return tuple([each.token for each in path])


def _should_ask(stopping: StoppingValues, chain: Chain, before: float, pass_value: float) -> bool:
    """Whether the model's token is worth more than the looked-up one, and than stopping."""
    length, stop = len(chain.path), chain.best_value - chain.expected[-1]
    if length >= stopping.max_length or before > _SURE_PROBABILITY:
        return False
    taking = stopping.of_taking(length, chain.reach * before) if before else stop
    return stopping.of_asking(length, chain.reach, before, stop) - pass_value > max(taking, stop)


def _advantage(stopping: StoppingValues, looked_up: Chain, pass_value: float) -> float:
    """What asking the model, at the best place in the looked-up chain, adds to its value."""
    advantage, reach = 0.0, 1.0
    for length, before in enumerate([*looked_up.probabilities, 0.0][: stopping.max_length]):
        if before <= _SURE_PROBABILITY:
            stop = looked_up.best_value - looked_up.expected[length]
            advantage = max(advantage, stopping.of_asking(length, reach, before, stop) - stop)
        reach *= before
    return advantage - pass_value
