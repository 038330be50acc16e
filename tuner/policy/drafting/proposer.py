"""Finds one request's candidates, and decides where a drafter's model is worth asking."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from spectune.runtime.draft import DraftToken
from spectune.runtime.drafters.pool import DraftContext
from spectune.tuner.policy.acceptance.estimator import Candidate, is_foreseen
from spectune.tuner.policy.costs.model import Costs
from spectune.tuner.policy.drafting import lookups
from spectune.tuner.policy.drafting.chain import Chain
from spectune.tuner.policy.drafting.lookups import Path
from spectune.tuner.policy.drafting.request_stats import RequestStats
from spectune.tuner.policy.drafting.stopping import StoppingValues

_MAX_ASKED_TOKENS = 17
"""Deeper than this, only looked-up tokens are taken."""


class Values(NamedTuple):
    """In tokens, for one request."""

    stop: list[float]
    optimistic: list[float]
    """As a `Chain` takes them."""
    of_a_pass: Mapping[str, float]
    rate: float
    """Tokens a pass."""
    discount: float
    """Comes off each later token's gain, as far as other requests' text forecasts it."""


class Proposer:
    """Lookups are asked at every node. A model is costly, so one is asked along one path."""

    def __init__(
        self,
        context: DraftContext,
        stats: RequestStats,
        values: Values,
        may_fork: bool,
        is_async: bool,
    ) -> None:
        self.context = context
        self._stats, self._values, self._may_fork = stats, values, may_fork
        self._is_async = is_async
        stats.lookups.prepare(context)
        stop_values, histograms = values.stop[:_MAX_ASKED_TOKENS], stats.acceptance.histograms
        self._traits = traits = stats.regime.arms.drafters.traits
        self._models = {
            name: StoppingValues(
                histograms[name],
                stop_values[: traits[name].max_depth + 1],
                values.of_a_pass[name] * (traits[name].block_tokens == 1),
            )
            for name in histograms
            if context.catch_up_tokens(name) is not None
        }

    def begin(self, depth: int) -> None:
        """Starts on a draft with at most so many tokens on one path."""
        self.depth, self.chain = depth, Chain(self._values.stop, self._values.optimistic)
        self._is_copying = True
        """Whether the lookups foresaw the chain's last token, and so may well know the next."""
        self._looked_up: dict[Path, list[Candidate]] = {}
        self._answered: dict[Path, list[Candidate]] = {}
        self._stopping: StoppingValues | None = None

    def candidates_after(self, path: list[DraftToken]) -> list[Candidate]:
        """Likeliest first, with the model's answer where it has been asked."""
        key = _tokens(path)
        return self._answered[key] if key in self._answered else self._lookups_after(key)

    def look_ahead(self) -> None:
        """What `take` will need. It can be done while the model runs."""
        self.candidates_after(self.chain.path)

    def choose_model(self, costs: Costs) -> str | None:
        """On a device, models are weighed while the target runs, for the step after."""
        if self._is_async:
            self.context.meanwhile.append(partial(self._weigh_models, costs))
            self._is_copying = self._stats.is_copying
        else:
            self._weigh_models(costs)
        self._stopping = self._models.get(self._stats.model or "")
        return self._stats.model if self._stopping else None

    def likely_chain(self) -> Chain:
        """For a width that is paid for anyway: as far as is worth the search."""
        chain = self.chain
        while chain.reach > lookups.MIN_REACH and (candidates := self.candidates_after(chain.path)):
            chain.add(candidates[0])
        return chain

    def foresee(self, length: int, pass_seconds: float) -> None:
        """Leaves the next step's likeliest lookups to be done while that much is verified."""
        if self._is_async:
            draft = list(map(Candidate, self.chain.path[:length], self.chain.probabilities))
            deadline = self.context.timings.clock() + pass_seconds
            self.context.meanwhile.append(
                partial(self._stats.lookups.foresee, self.context, draft, deadline)
            )

    def price(self, pass_value: float) -> float:
        """Of the model's next token. The first of a block has paid for the rest."""
        is_paid = self._answered and self._traits[self._stats.model or ""].block_tokens > 1
        return 0.0 if is_paid else pass_value

    def wants_model(self, pass_value: float) -> bool:
        """Grows the chain from lookups, up to the next position where the model is worth asking."""
        chain, pass_value = self.chain, self.price(pass_value)
        while self._stopping and len(chain.path) < self.depth and chain.is_open:
            if not self._is_copying:
                return _gain_of_asking(self._stopping, chain, 0.0) > pass_value
            candidates = self.candidates_after(chain.path)
            before = candidates[0].probability if candidates else 0.0
            if _gain_of_asking(self._stopping, chain, before) > pass_value:
                return True
            if not candidates:
                break
            chain.add(candidates[0])
        return False

    @property
    def can_ask(self) -> bool:
        return self._stopping is not None and len(self.chain.path) < self.depth

    def is_copying_ahead_of(self, drafter: str, tokens: int) -> bool:
        """Whether it is in a run of copies that has left the model more than that far behind."""
        if (self.context.catch_up_tokens(drafter) or 0) <= tokens:
            return False
        return any(each.probability > 0.5 for each in self._lookups_after(())[:1])

    def gain_of_asking(self) -> float:
        """At the end of the chain as it stands."""
        candidates = self.candidates_after(self.chain.path) if self._is_copying else []
        before = candidates[0].probability if candidates else 0.0
        return _gain_of_asking(self._stopping, self.chain, before) if self._stopping else 0.0

    def take(self, proposal: DraftToken | None) -> None:
        """The model's answer at the end of the chain."""
        path, candidates = self.chain.path, []
        if proposal:
            looked_up, acceptance = self.candidates_after(path), self._stats.acceptance
            candidates = acceptance.with_model(proposal, looked_up, may_fork=self._may_fork)
            self._is_copying = not self._is_async or is_foreseen(proposal.token, looked_up)
        self._answered[_tokens(path)] = candidates
        if candidates:
            self.chain.add(candidates[0])
        else:
            self._stopping = None

    def _lookups_after(self, path: Path) -> list[Candidate]:
        if (found := self._looked_up.get(path)) is None:
            has_room = len(path) < self.depth
            found = (
                self._stats.lookups.after(self.context, path, self._may_fork) if has_room else []
            )
            self._looked_up[path] = found
        return found

    def _weigh_models(self, costs: Costs) -> None:
        """Picks the one whose gain, now and in the rest of the answer, best pays its catch-up."""
        stop_values, optimistic_values, pass_values, rate, discount = self._values
        looked_up = Chain(stop_values, optimistic_values)
        while (not self._is_async or looked_up.reach > lookups.MIN_REACH) and looked_up.is_open:
            if not (candidates := self._lookups_after(_tokens(looked_up.path))):
                break
            looked_up.add(candidates[0])
        tokens = 1 + looked_up.expected[looked_up.best_length]
        step_passes = -stop_values[looked_up.best_length] / rate
        chosen, most_passes = None, 0.0
        for name, stopping in self._models.items():
            if not self.depth or (behind := self.context.catch_up_tokens(name)) is None:
                continue
            histogram, gain = self._stats.acceptance.histograms[name], self._stats.gains[name]
            advantage = max(0.0, _advantage(stopping, looked_up, pass_values[name]))
            # As if the lookups' step yielded that many more tokens in the same time.
            saved = step_passes * advantage / (advantage + tokens)
            # Staying caught up means processing the tokens that were looked up, too.
            gain.observe(saved - (tokens - 1) * costs.prefill_token(name), tokens, tokens)
            gain_a_token = gain.mean - (discount and discount * histogram.borrowed)
            now, later = advantage / rate, max(0.0, gain_a_token) * self._stats.tokens_left
            # The next step's text is not this one's, so there only the long run counts.
            if (now or self._is_async) and (
                passes := now + later - costs.catch_up(name, behind)
            ) > most_passes:
                chosen, most_passes = name, passes
        self._stats.model = chosen


def _tokens(path: list[DraftToken]) -> Path:
    return tuple([each.token for each in path])


def _gain_of_asking(stopping: StoppingValues, chain: Chain, before: float) -> float:
    """How much more the model's token is worth than the looked-up one, or than stopping."""
    length, stop = len(chain.path), chain.best_value - chain.expected[-1]
    if length >= stopping.max_length:
        return 0.0
    taking = stopping.of_taking(length, chain.reach * before) if before else stop
    return stopping.of_asking(length, chain.reach, before, stop) - max(taking, stop)


def _advantage(stopping: StoppingValues, looked_up: Chain, pass_value: float) -> float:
    """What asking the model, at the best place in the looked-up chain, adds to its value."""
    advantage, reach = 0.0, 1.0
    for length, before in enumerate([*looked_up.probabilities, 0.0][: stopping.max_length]):
        stop = looked_up.best_value - looked_up.expected[length]
        advantage = max(advantage, stopping.of_asking(length, reach, before, stop) - stop)
        reach *= before
    return advantage - pass_value
