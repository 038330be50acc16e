"""The chance that the target accepts a guess, for each kind of guess."""

import math
from typing import NamedTuple

from spectune.bandit.calibration import Calibrator, logistic, logit
from spectune.bandit.lookahead import Outlook
from spectune.runtime.drafters.corpus import MAX_MATCH_TOKENS
from spectune.runtime.step import DrafterName, Guess

FREE_DRAFTERS: tuple[DrafterName, ...] = ("suffix", "datastore", "recycled")
"""Those that run no model, and are graded at every token whether or not they drafted it."""

# Where each calibrator starts, one weight for each feature below. A few hundred tokens outweigh it.
_PRIORS = {
    "copy": [-0.7, 0.75, 1.2, 0.6, -1.0, 1.2, 0.4],
    "copy rival": [-0.8, 0.8, 0.0, -0.5],
    "datastore": [-1.2, 0.8, 0.3, 0.0, 0.0],
    "recycled": [-1.0, 0.8, 0.8, -0.8, -0.2],
    "pooled": [-0.2, 1.0, 0.0, 1.0, 1.0],
    "pooled copy": [-0.2, 1.0, 0.0, 1.0, 0.5],
    "both": [0.7, 0.8, 0.2],
    "model": [-0.2, 0.9, -0.1],
    "model rival": [0.0, 0.9],
    "outvoted copy": [-2.0, -0.5, 0.6],
}
_SHIFT_RATE = 0.3
"""How far one surprise moves this request's log odds for that kind of guess."""
_SHIFT_RATES = {
    "copy rival": 0.1,
    "model rival": 0.1,
    "datastore": 0.1,
    "recycled": 0.1,
    "pooled": 0,
    "pooled copy": 0,
}
"""Less for the kinds that are bet on several times at each position."""
_SHIFT_KEPT = 0.99
_MIN_CHANCE = 0.01
_MAX_SHARE = 0.95
"""A few tokens of context are never proof, however unanimous the vote."""


class Bet(NamedTuple):
    guess: Guess
    chance: float


class Odds:
    """What has been learned from all requests."""

    def __init__(self) -> None:
        self.calibrators = {kind: Calibrator(prior) for kind, prior in _PRIORS.items()}
        self.outlook = Outlook()


class RequestOdds:
    """The same, shifted by how each kind of guess has fared in one request.

    Given the `truth`, a method also learns from it. It returns the bets as they stood before.
    """

    def __init__(self, odds: Odds) -> None:
        self.outlook = Outlook(odds.outlook)
        self._calibrators = odds.calibrators
        # Long shots and likely guesses apart: the many long shots say little about the rest.
        self._shifts = {kind: [0.0, 0.0] for kind in _PRIORS}
        self._open_bets: list[tuple[str, list[float], float, Bet]] = []

    def free(self, guesses: list[Guess], truth: int | None = None) -> list[Bet]:
        """One bet for each token that the free drafters offer at a position, likeliest first."""
        offers = [
            [self._bet(*_free_kind(each, each is not guess)) for each in (guess, *guess.rivals)]
            for guess in guesses
        ]
        bets = offers[0] if len(offers) == 1 else self._pooled(offers)
        self._settle(truth)
        return _ranked(bets)

    def with_model(self, model: Guess, free: list[Bet], truth: int | None = None) -> list[Bet]:
        """The same, now that the draft model's guess is known too."""
        guess, copy = model.drawn or model, free[0] if free else None
        bets = [self._bet(*each) for each in _model_kinds(guess, copy)]
        if truth is not None:
            best = max(bets, key=lambda bet: bet.chance)
            self.outlook.observe(
                copy.chance if copy else 0.0, best.chance, best.guess.token == truth
            )
        # The others share what the favourites leave.
        left = max(0.0, 1 - sum(bet.chance for bet in bets))
        others = {each.token: Bet(each, chance * left) for each, chance in free[1:]}
        for rival in guess.rivals:
            bet = self._bet("model rival", rival, [1.0, logit(rival.confidence)])
            also = others[rival.token].chance if rival.token in others else 0.0
            others[rival.token] = Bet(rival, min(left, bet.chance + also))
        self._settle(truth)
        return _ranked(list((others | {bet.guess.token: bet for bet in bets}).values()))

    def _pooled(self, offers: list[list[Bet]]) -> list[Bet]:
        """Each token's best offer, raised where drafters agree and lowered where they differ."""
        backers: dict[int, list[Bet]] = {}
        for offer in offers:
            for bet in offer:
                backers.setdefault(bet.guess.token, []).append(bet)
        favourites, bets = [offer[0] for offer in offers], []
        for token, (best, *rest) in ((k, _by_chance(v)) for k, v in backers.items()):
            doubt = max(
                (
                    each.chance
                    for each in favourites
                    if each.guess.token != token and each.guess.drafter != best.guess.drafter
                ),
                default=0.0,
            )
            backing = sum(each.chance for each in rest)
            features = [
                1.0,
                logit(best.chance),
                bool(rest),
                math.sqrt(backing),
                math.log(1.01 - doubt),
            ]
            bets.append(
                self._bet(
                    "pooled copy" if best.guess.drafter == "suffix" else "pooled",
                    best.guess,
                    features,
                )
            )
        return bets

    def _bet(self, kind: str, guess: Guess, features: list[float]) -> Bet:
        log_odds = self._calibrators[kind].log_odds(features)
        bet = Bet(guess, logistic(log_odds + self._shifts[kind][log_odds > 0]))
        self._open_bets.append((kind, features, log_odds, bet))
        return bet

    def _settle(self, truth: int | None) -> None:
        """Only once all of a position's bets are made, or the first would give the rest away."""
        bets, self._open_bets = self._open_bets, []
        for kind, features, log_odds, (guess, chance) in bets if truth is not None else ():
            shifts, accepted = self._shifts[kind], guess.token == truth
            shift = shifts[log_odds > 0]
            self._calibrators[kind].observe(features, shift, accepted)
            shifts[log_odds > 0] = shift * _SHIFT_KEPT + _SHIFT_RATES.get(kind, _SHIFT_RATE) * (
                accepted - chance
            )


def _by_chance(bets: list[Bet]) -> list[Bet]:
    return sorted(bets, key=lambda bet: -bet.chance) if len(bets) > 1 else bets


def _ranked(bets: list[Bet]) -> list[Bet]:
    """Only one can be right, so each is held to what the likelier ones leave."""
    ranked, left = [], 1.0
    for guess, chance in _by_chance(bets):
        if min(chance, left) >= _MIN_CHANCE:
            ranked.append(Bet(guess, min(chance, left)))
            left -= chance
    return ranked


def _free_kind(guess: Guess, is_rival: bool) -> tuple[str, Guess, list[float]]:
    match_tokens, share = min(guess.match_tokens, MAX_MATCH_TOKENS), guess.confidence
    length = math.log(match_tokens)
    if guess.drafter != "suffix":
        vote, doubt = logit(_MAX_SHARE * share), 1 / guess.support
        return guess.drafter, guess, [1.0, vote, length, doubt, vote * doubt]
    if is_rival:
        return "copy rival", guess, [1.0, math.log(share), length, guess.remembered]
    features = [1.0, length, math.log(share), math.log(guess.support), guess.remembered]
    return "copy", guess, [*features, match_tokens == MAX_MATCH_TOKENS, share == 1]


def _model_kinds(guess: Guess, copy: Bet | None) -> list[tuple[str, Guess, list[float]]]:
    features = [1.0, logit(guess.confidence), logit(copy.chance if copy else 0.05)]
    if copy is None:
        return [("model", guess, features)]
    if copy.guess.token == guess.token:
        return [("both", guess, features)]
    return [("model", guess, features), ("outvoted copy", copy.guess, features)]
