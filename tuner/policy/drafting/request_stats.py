"""What is learned of one request while it runs."""

import math
from collections.abc import Collection

from spectune.runtime.draft import MAX_DRAFT_TOKENS, DraftToken
from spectune.runtime.request import Request
from spectune.runtime.step import Round
from spectune.tuner.policy.acceptance.estimator import (
    Candidate,
    RequestAcceptance,
    is_confident_hit,
)
from spectune.tuner.policy.costs.table import Costs
from spectune.tuner.policy.drafting.lookups import Lookups
from spectune.tuner.policy.drafting.steady import SteadyLength
from spectune.tuner.policy.scoring.regime_stats import LoadStats, RegimeStats
from spectune.tuner.policy.scoring.scorer import Play, Scorer

_PACE_RATE = 0.1
"""The weight of one step in a request's pace."""


class RequestStats:
    def __init__(self, request: Request, regime: RegimeStats) -> None:
        self.regime = regime
        self.acceptance = RequestAcceptance(regime.acceptance)
        self.lookups = Lookups(regime.arms.drafters, self.acceptance)
        self.generated = 0
        self.earlier_tokens: int | None = None
        """What earlier turns of its conversation generated. None until its prefill begins."""
        self.pace = 1.0
        """The tokens that a step has lately given it."""
        self.steady = SteadyLength()
        self.model: str | None = None
        """The drafter whose model was last found worth asking."""
        self.is_copying = False
        """Whether the lookups knew the latest token, and were fairly sure of it."""
        self._request = request
        self._scorer = Scorer(regime)
        self._looked_up: dict[int, list[Candidate]] = {}
        self._enter(regime.loads[1])

    @property
    def tokens_left(self) -> float:
        """How many more tokens a drafter's catch-up would be good for."""
        request = self._request
        limit = math.inf if request.max_tokens is None else request.max_tokens - self.generated
        left = self.regime.lengths.tokens_left(self.generated, limit)
        # It stays cached for the next turn, and a conversation is likely to last about as long
        # again as it already has.
        return left + (self.earlier_tokens or 0)

    def move_to(self, load: LoadStats) -> None:
        if load is not self.load:
            self._enter(load)

    def observe(self, round_: Round, play: Play, costs: Costs) -> None:
        self.generated = round_.index + len(round_.tokens)
        self.pace += _PACE_RATE * (len(round_.tokens) - self.pace)
        if play.arm == self.regime.arms.adaptive:
            tokens = len(round_.tokens)
            overhead = costs.overhead / costs.token_passes(play.requests)
            self.speedup.observe(tokens * (1 + overhead), play.passes + overhead, tokens)
        if self.regime.arms.adaptive is not None:
            self._learn_acceptance(round_)
        self._scorer.observe(round_, play, self.load.bandit, costs)

    def close(self, was_cut: bool, costs: Costs) -> None:
        self._scorer.flush(costs)
        self.regime.lengths.observe(len(self._request.prompt), self.generated, was_cut)

    def _enter(self, load: LoadStats) -> None:
        self.load = load
        self.speedup = load.speedup.for_request()
        self.gains = {name: gain.for_request() for name, gain in load.gains.items()}

    def _learn_acceptance(self, round_: Round) -> None:
        """Learns from the lookups first, because a model's tokens are judged beside theirs."""
        drafters = self.regime.arms.drafters
        offered: dict[int, list[DraftToken]] = {}
        for position, proposal, _ in round_.outcomes:
            if proposal.drafter in drafters.lookups:
                offered.setdefault(position, []).append(proposal)
        for position, token in enumerate(round_.tokens, start=round_.index):
            # No model's outcome comes later than its hindsight and one draft.
            self._looked_up.pop(position - 2 * (MAX_DRAFT_TOKENS + 1), None)
            if position in offered:
                self._looked_up[position] = self.acceptance.of_lookups(offered[position], token)[:1]
            self.is_copying = is_confident_hit(token, self._looked_up.get(position, []))
        for position, proposal, token in round_.outcomes:
            if proposal.drafter in drafters.models:
                self.acceptance.with_model(proposal, self._looked_up.get(position, []), token)


def mean_speedup(requests: Collection[RequestStats]) -> float:
    """Returns the adaptive arm's recent speed over drafting nothing at the same load."""
    return sum([stats.speedup.mean for stats in requests]) / len(requests)


def fair_weights(requests: Collection[RequestStats]) -> list[float]:
    """Returns how much a token of each request counts: less, if it gets more than the others do.

    A proportionally fair scheduler would also raise the slower ones. That only wastes width here.
    """
    mean_pace = sum([stats.pace for stats in requests]) / len(requests)
    return [min(1.0, mean_pace / stats.pace) for stats in requests]
