"""The probability that the target accepts each of the tokens proposed for one position."""

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from spectune.runtime.draft import DraftToken
from spectune.runtime.drafters import log_odds
from spectune.tuner.policy import fading
from spectune.tuner.policy.acceptance.histogram import AcceptanceHistogram
from spectune.tuner.policy.acceptance.logistic import LogisticRegression, logistic
from spectune.tuner.policy.acceptance.prior import ANY_MODEL, Prior
from spectune.tuner.policy.drafter_set import DrafterSet

_OFFSET_RATE = 0.2
"""How far one surprise moves a request's log odds."""
_MIN_PROBABILITY = 0.01


class Candidate(NamedTuple):
    proposal: DraftToken
    probability: float


_probability = itemgetter(1)


def is_confident_hit(token: int, ranked: list[Candidate]) -> bool:
    """Says whether the likeliest candidate is that token, and was more likely than not."""
    return bool(ranked) and ranked[0].proposal.token == token and ranked[0].probability > 0.5


class _Estimate(NamedTuple):
    """One probability, kept until it can be learned from."""

    kind: str
    is_likely: bool
    features: list[float]
    candidate: Candidate


class AcceptanceModel:
    """What has been learned from all requests."""

    def __init__(self, drafters: DrafterSet, prior: Prior) -> None:
        self.drafters = drafters
        self.regressions: dict[str, LogisticRegression] = {}
        """By kind of token. Each is made when its first token is seen."""
        self.histograms = {name: AcceptanceHistogram(prior.histogram) for name in drafters.models}
        self._prior = prior

    def prior_kind(self, kind: str) -> str:
        """Returns the kind's name in the prior, which all drafters that run a model share."""
        drafter, space, role = kind.partition(" ")
        return ANY_MODEL + space + role if drafter in self.drafters.models else kind

    def start(self, kind: str, size: int, first_weight: float) -> LogisticRegression:
        """The log odds of a kind that has no prior start as `first_weight` × its first value."""
        weights = self._prior.weights.get(self.prior_kind(kind), [])
        if len(weights) != size:
            weights = [0.0, first_weight, *[0.0] * size][:size]
        self.regressions[kind] = LogisticRegression(weights)
        return self.regressions[kind]


class RequestAcceptance:
    """Estimates for one request, by logistic regression on each token's features:

        log odds = weights[kind] · features + offset[kind]

    All requests share the weights. The offset follows how that kind has fared in this request.
    Given the `target_token`, a method also learns from it, and returns the estimates from before.
    """

    def __init__(self, model: AcceptanceModel) -> None:
        self.histograms = {
            name: overall.for_request() for name, overall in model.histograms.items()
        }
        self._model = model
        self._traits = model.drafters.traits
        self._regressions = model.regressions
        # Long shots and likely tokens apart: the many long shots say little about the rest.
        self._offsets: defaultdict[tuple[str, bool], float] = defaultdict(float)
        self._estimates: list[_Estimate] = []
        self._target_token: int | None = None

    def of_lookups(
        self, proposals: list[DraftToken], target_token: int | None = None, may_fork: bool = True
    ) -> list[Candidate]:
        """Returns one candidate for each token that those drafters offer, likeliest first.

        A draft that cannot fork has no use for their alternatives.
        """
        self._target_token = target_token
        offers = []
        for favourite in proposals:
            features = self._traits[favourite.drafter].features
            offer = [self._estimate(favourite, *features(favourite, False))]
            if may_fork:
                for alternative in favourite.alternatives:
                    offer.append(self._estimate(alternative, *features(alternative, True)))
            offers.append(offer)
        candidates = offers[0] if len(offers) == 1 else self._pooled(offers)
        self._learn()
        return _ranked(candidates)

    def with_model(
        self,
        proposal: DraftToken,
        looked_up: list[Candidate],
        target_token: int | None = None,
        may_fork: bool = True,
    ) -> list[Candidate]:
        """Returns the candidates anew, now that a model's proposal is known too."""
        self._target_token = target_token
        proposal = proposal.coupled or proposal
        before = looked_up[0].probability if looked_up else _MIN_PROBABILITY
        favourites = self._favourites(proposal, looked_up, before)
        leader = max(favourites, key=_probability)
        if not may_fork and target_token is None:
            return [leader]

        # The others share what the favourites leave.
        left = max(0.0, 1 - sum(map(_probability, favourites)))
        by_token = {other.token: Candidate(other, share * left) for other, share in looked_up[1:]}
        for alternative in proposal.alternatives if may_fork else ():
            features = self._traits[alternative.drafter].features(alternative, True)
            probability = self._estimate(alternative, *features).probability
            if alternative.token in by_token:
                probability += by_token[alternative.token].probability
            by_token[alternative.token] = Candidate(alternative, min(left, probability))
        by_token |= {favourite.proposal.token: favourite for favourite in favourites}

        if target_token is not None:
            is_hit = leader.proposal.token == target_token
            self.histograms[proposal.drafter].observe(before, leader.probability, is_hit)
        self._learn()
        return _ranked(by_token.values())

    def _favourites(
        self, proposal: DraftToken, looked_up: list[Candidate], before: float
    ) -> list[Candidate]:
        """Estimates the model's token and, if that is another, the lookups' best."""
        kind, values = self._traits[proposal.drafter].features(proposal, False)
        values = [*values, log_odds(before)]
        if not looked_up:
            return [self._estimate(proposal, kind, values)]
        lookup = looked_up[0].proposal
        if lookup.token == proposal.token:
            return [self._estimate(proposal, f"{kind} agreed", values)]
        return [
            self._estimate(proposal, kind, values),
            self._estimate(lookup, f"{kind} outvoted", values, first_weight=-1),
        ]

    def _pooled(self, offers: list[list[Candidate]]) -> list[Candidate]:
        """Estimates each token's best offer anew, by how far other drafters back or oppose it."""
        backers: dict[int, list[Candidate]] = {}
        for candidate in sorted(chain(*offers), key=_probability, reverse=True):
            backers.setdefault(candidate.proposal.token, []).append(candidate)
        favourites = [offer[0] for offer in offers]
        pool = []
        for token, (best, *others) in backers.items():
            proposal = best.proposal
            opposition = 0.0
            for favourite, probability in favourites:
                is_rival = favourite.token != token and favourite.drafter != proposal.drafter
                if is_rival and probability > opposition:
                    opposition = probability
            backing = math.sqrt(sum(map(_probability, others)))
            room = math.log(1 + _MIN_PROBABILITY - opposition)
            values = [log_odds(best.probability), bool(others), backing, room]
            pool.append(self._estimate(proposal, "pooled " + proposal.drafter, values))
        return pool

    def _estimate(
        self, proposal: DraftToken, kind: str, values: list[float], first_weight: float = 1
    ) -> Candidate:
        features = [1.0, *values]
        regression = self._regressions.get(kind)
        if regression is None or len(regression.weights) != len(features):
            regression = self._model.start(kind, len(features), first_weight)
        shared_log_odds = regression.log_odds(features)
        is_likely = shared_log_odds > 0
        candidate = Candidate(proposal, logistic(shared_log_odds + self._offsets[kind, is_likely]))
        if self._target_token is not None:
            self._estimates.append(_Estimate(kind, is_likely, features, candidate))
        return candidate

    def _learn(self) -> None:
        """Waits for all of a position's estimates, or the first would give the rest away."""
        for kind, is_likely, features, candidate in self._estimates:
            offset = self._offsets[kind, is_likely]
            accepted = candidate.proposal.token == self._target_token
            self._regressions[kind].observe(features, offset, accepted)
            surprise = accepted - candidate.probability
            faded_offset = offset * fading.KEPT_IN_A_REQUEST
            self._offsets[kind, is_likely] = faded_offset + _OFFSET_RATE * surprise
        self._estimates.clear()


def _ranked(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Sorts them. Only one can be right, so each is held to what the likelier ones leave."""
    ranked = []
    left = 1.0
    for candidate in sorted(candidates, key=_probability, reverse=True):
        if candidate.probability < _MIN_PROBABILITY or left < _MIN_PROBABILITY:
            break
        if candidate.probability <= left:
            ranked.append(candidate)
        else:
            ranked.append(Candidate(candidate.proposal, left))
        left -= candidate.probability
    return ranked
