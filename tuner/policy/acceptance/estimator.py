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
from spectune.tuner.policy.acceptance.logistic import LogisticRegression, logistic
from spectune.tuner.policy.drafter_set import DrafterSet
from spectune.tuner.policy.drafting.stopping import AcceptanceHistogram

_OFFSET_RATE = 0.2
"""How far one surprise moves a request's log odds."""
_MIN_PROBABILITY = 0.01


class Candidate(NamedTuple):
    proposal: DraftToken
    probability: float


_probability = itemgetter(1)


def is_foreseen(token: int, ranked: list[Candidate]) -> bool:
    return bool(ranked) and ranked[0].proposal.token == token and ranked[0].probability > 0.5


class AcceptanceModel:
    """What has been learned from all requests."""

    def __init__(self, drafters: DrafterSet) -> None:
        self.drafters = drafters
        self.regressions: dict[str, LogisticRegression] = {}
        """By kind of token. Each is made when its first token is seen."""
        self.histograms = {name: AcceptanceHistogram() for name in drafters.models}


class RequestAcceptance:
    """The same, offset by how each kind of token has fared in one request.

    Given the `target_token`, a method also learns from it. It returns the earlier estimates.
    """

    def __init__(self, model: AcceptanceModel) -> None:
        self.histograms = {n: AcceptanceHistogram(each) for n, each in model.histograms.items()}
        self._traits = model.drafters.traits
        self._regressions = model.regressions
        # Long shots and likely tokens apart: the many long shots say little about the rest.
        self._offsets: defaultdict[tuple[str, bool], float] = defaultdict(float)
        self._estimates: list[tuple[tuple[str, bool], list[float], Candidate]] = []
        self._target_token: int | None = None

    def of_lookups(
        self, proposals: list[DraftToken], target_token: int | None = None, may_fork: bool = True
    ) -> list[Candidate]:
        """One candidate for each token that those drafters offer, likeliest first.

        A draft that cannot fork has no use for their alternatives.
        """
        self._target_token, offers = target_token, []
        for best in proposals:
            features = self._traits[best.drafter].features
            offers.append(offer := [self._estimate(best, *features(best, False))])
            for other in best.alternatives if may_fork else ():
                offer.append(self._estimate(other, *features(other, True)))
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
        """The same, now that a model's proposal is known too."""
        self._target_token = target_token
        best, lookup = proposal.coupled or proposal, looked_up[0] if looked_up else None
        before = lookup.probability if lookup else _MIN_PROBABILITY
        kind, values = self._traits[best.drafter].features(best, False)
        values = [*values, log_odds(before)]
        if lookup and lookup.proposal.token == best.token:
            favourites = [self._estimate(best, f"{kind} agreed", values)]
        else:
            favourites = [self._estimate(best, kind, values)]
            if lookup:
                favourites.append(self._estimate(lookup.proposal, f"{kind} outvoted", values, -1))
        if not may_fork and target_token is None:
            return [max(favourites, key=_probability)]
        # The others share what the favourites leave.
        left = max(0.0, 1 - sum(map(_probability, favourites)))
        by_token = {each.token: Candidate(each, share * left) for each, share in looked_up[1:]}
        for other in best.alternatives if may_fork else ():
            features = self._traits[other.drafter].features(other, True)
            probability = self._estimate(other, *features).probability
            probability += by_token[other.token].probability if other.token in by_token else 0.0
            by_token[other.token] = Candidate(other, min(left, probability))
        by_token |= {each.proposal.token: each for each in favourites}
        if target_token is not None:
            leader, after = max(favourites, key=_probability)
            self.histograms[best.drafter].observe(before, after, leader.token == target_token)
        self._learn()
        return _ranked(by_token.values())

    def _pooled(self, offers: list[list[Candidate]]) -> list[Candidate]:
        """Each token's best offer, with how far the other drafters back it or differ from it."""
        backers: dict[int, list[Candidate]] = {}
        for each in sorted(chain(*offers), key=_probability, reverse=True):
            backers.setdefault(each.proposal.token, []).append(each)
        pool, favourites = [], [each[0] for each in offers]
        for token, ((proposal, probability), *others) in backers.items():
            doubt = 0.0
            for favourite, against in favourites:
                is_rival = favourite.token != token and favourite.drafter != proposal.drafter
                doubt = against if is_rival and against > doubt else doubt
            backing = math.sqrt(sum(map(_probability, others))) if others else 0.0
            room = math.log(1 + _MIN_PROBABILITY - doubt)
            values = [log_odds(probability), bool(others), backing, room]
            pool.append(self._estimate(proposal, "pooled " + proposal.drafter, values))
        return pool

    def _estimate(
        self, proposal: DraftToken, kind: str, values: list[float], first_weight: float = 1
    ) -> Candidate:
        features, regression = [1.0, *values], self._regressions.get(kind)
        if regression is None or len(regression.weights) != len(features):
            prior = [0.0, first_weight, *[0.0] * len(values)][: len(features)]
            regression = self._regressions[kind] = LogisticRegression(prior)
        estimate = regression.log_odds(features)
        key = kind, estimate > 0
        candidate = Candidate(proposal, logistic(estimate + self._offsets[key]))
        if self._target_token is not None:
            self._estimates.append((key, features, candidate))
        return candidate

    def _learn(self) -> None:
        """Only once a position's estimates are all made, or the first would give the rest away."""
        for key, features, (proposal, probability) in self._estimates:
            offset, accepted = self._offsets[key], proposal.token == self._target_token
            self._regressions[key[0]].observe(features, offset, accepted)
            surprise = accepted - probability
            self._offsets[key] = offset * fading.KEPT_IN_A_REQUEST + _OFFSET_RATE * surprise
        self._estimates.clear()


def _ranked(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Only one can be right, so each is held to what the likelier ones leave."""
    ranked, left = [], 1.0
    for each in sorted(candidates, key=_probability, reverse=True):
        if each.probability < _MIN_PROBABILITY or left < _MIN_PROBABILITY:
            break
        ranked.append(each if each.probability <= left else Candidate(each.proposal, left))
        left -= each.probability
    return ranked
