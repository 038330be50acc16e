"""The chance that the target accepts a guess, for each kind of guess."""

import math
from typing import NamedTuple

from spectune.bandit.calibration import Calibrator, logistic, logit
from spectune.bandit.lookahead import Outlook
from spectune.runtime.drafters.corpus import MAX_MATCH_TOKENS
from spectune.runtime.step import Guess

# Where each calibrator starts, one weight for each feature below. A few hundred tokens outweigh it.
_PRIORS = {
    "copy": [-0.7, 0.75, 1.2, 0.6, -1.0, 1.2, 0.4],
    "both": [0.7, 0.8, 0.2],
    "model": [-0.2, 0.9, -0.1],
    "outvoted copy": [-2.0, -0.5, 0.6],
}
_SHIFT_RATE = 0.3
"""How far one surprise moves this request's log odds for that kind of guess."""
_SHIFT_KEPT = 0.99


class Bet(NamedTuple):
    guess: Guess
    chance: float


class Odds:
    """What has been learned from all requests."""

    def __init__(self) -> None:
        self.calibrators = {kind: Calibrator(prior) for kind, prior in _PRIORS.items()}
        self.outlook = Outlook()


class RequestOdds:
    """The same, shifted by how each kind of guess has fared in one request."""

    def __init__(self, odds: Odds) -> None:
        self.outlook = Outlook(odds.outlook)
        self._calibrators = odds.calibrators
        # Long shots and likely guesses apart: the many long shots say little about the rest.
        self._shifts = {kind: [0.0, 0.0] for kind in _PRIORS}

    def copy(self, guess: Guess) -> Bet:
        return Bet(guess, self._chance("copy", _copy_features(guess)))

    def best(self, model: Guess, copy: Bet | None) -> Bet:
        """The likelier of the two drafters' guesses, now that both are known."""
        bets = [
            Bet(guess, self._chance(kind, features))
            for kind, guess, features in _kinds(model, copy)
        ]
        return max(bets, key=lambda bet: bet.chance)

    def learn_copy(self, guess: Guess, truth: int) -> Bet:
        """Returns the bet as it stood before the truth was known."""
        return Bet(guess, self._learn("copy", _copy_features(guess), guess.token == truth))

    def learn_model(self, model: Guess, copy: Bet | None, truth: int) -> None:
        chance, accepted = max(
            (self._learn(kind, features, guess.token == truth), guess.token == truth)
            for kind, guess, features in _kinds(model, copy)
        )
        self.outlook.observe(copy.chance if copy else 0.0, chance, accepted)

    def _chance(self, kind: str, features: list[float]) -> float:
        log_odds = self._calibrators[kind].log_odds(features)
        return logistic(log_odds + self._shifts[kind][log_odds > 0])

    def _learn(self, kind: str, features: list[float], accepted: bool) -> float:
        log_odds, shifts = self._calibrators[kind].log_odds(features), self._shifts[kind]
        shift = shifts[log_odds > 0]
        chance = logistic(log_odds + shift)
        self._calibrators[kind].observe(features, shift, accepted)
        shifts[log_odds > 0] = shift * _SHIFT_KEPT + _SHIFT_RATE * (accepted - chance)
        return chance


def _copy_features(guess: Guess) -> list[float]:
    match_tokens = min(guess.match_tokens, MAX_MATCH_TOKENS)
    return [
        1.0,
        math.log(match_tokens),
        math.log(guess.confidence),
        math.log(guess.support),
        guess.remembered,
        match_tokens == MAX_MATCH_TOKENS,
        guess.confidence == 1,
    ]


def _kinds(model: Guess, copy: Bet | None) -> list[tuple[str, Guess, list[float]]]:
    guess = model.drawn or model
    features = [1.0, logit(guess.confidence), logit(copy.chance if copy else 0.05)]
    if copy is None:
        return [("model", guess, features)]
    if copy.guess.token == guess.token:
        return [("both", guess, features)]
    return [("model", guess, features), ("outvoted copy", copy.guess, features)]
