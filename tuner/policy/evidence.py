"""The kinds of guess, and what is known of each before the target has spoken."""

import math
from typing import NamedTuple

from spectune.bandit.calibration import logit
from spectune.runtime.drafters.corpus import MAX_MATCH_TOKENS
from spectune.runtime.step import DraftToken


class Kind(NamedTuple):
    prior: list[float]
    """One weight for each feature below. A few hundred tokens outweigh it."""
    shift_rate: float
    """How far one surprise moves a request's log odds. Less where a position has several bets."""


KINDS = {
    "copy": Kind([-0.7, 0.75, 1.2, 0.6, -1.0, 1.2, 0.4], 0.3),
    "copy rival": Kind([-0.8, 0.8, 0.0, -0.5], 0.1),
    "datastore": Kind([-1.2, 0.8, 0.3, 0.0, 0.0], 0.1),
    "recycled": Kind([-1.0, 0.8, 0.8, -0.8, -0.2], 0.1),
    "pooled": Kind([-0.2, 1.0, 0.0, 1.0, 1.0], 0.0),
    "pooled copy": Kind([-0.2, 1.0, 0.0, 1.0, 0.5], 0.0),
    "model": Kind([-0.2, 0.9, -0.1], 0.3),
    "model rival": Kind([0.0, 0.9], 0.1),
    "both": Kind([0.7, 0.8, 0.2], 0.3),
    "outvoted copy": Kind([-2.0, -0.5, 0.6], 0.3),
}
"""Saved state knows them by these names."""

_MAX_SHARE = 0.95
"""A few tokens of context are never proof, however unanimous the vote."""


class Bet(NamedTuple):
    guess: DraftToken
    chance: float


class Evidence(NamedTuple):
    kind: str
    guess: DraftToken
    features: list[float]


def of_free(guess: DraftToken, is_rival: bool) -> Evidence:
    """A guess that was looked up, as if its drafter were the only one."""
    match_tokens, share = min(guess.match_tokens, MAX_MATCH_TOKENS), guess.confidence
    length = math.log(match_tokens)
    if guess.drafter != "suffix":
        vote, doubt = logit(_MAX_SHARE * share), 1 / guess.support
        return Evidence(guess.drafter, guess, [1.0, vote, length, doubt, vote * doubt])
    if is_rival:
        return Evidence("copy rival", guess, [1.0, math.log(share), length, guess.from_memory])
    features = [1.0, length, math.log(share), math.log(guess.support), guess.from_memory]
    return Evidence("copy", guess, [*features, match_tokens == MAX_MATCH_TOKENS, share == 1])


def of_pool(offers: list[list[Bet]]) -> list[Evidence]:
    """Each token's best offer, with how far the other drafters back it and how far they differ."""
    backers: dict[int, list[Bet]] = {}
    for bet in sorted((bet for offer in offers for bet in offer), key=chance_of, reverse=True):
        backers.setdefault(bet.guess.token, []).append(bet)
    favourites, pool = [offer[0] for offer in offers], []
    for token, ((guess, chance), *others) in backers.items():
        doubt = 0.0
        for rival, rival_chance in favourites:
            if rival.token != token and rival.drafter != guess.drafter:
                doubt = max(doubt, rival_chance)
        backing = math.sqrt(sum(map(chance_of, others)))
        features = [1.0, logit(chance), bool(others), backing, math.log(1.01 - doubt)]
        pool.append(
            Evidence("pooled copy" if guess.drafter == "suffix" else "pooled", guess, features)
        )
    return pool


def of_model(guess: DraftToken, free: Bet | None) -> list[Evidence]:
    """The model's favourite beside the best free guess, and that guess if they differ."""
    features = [1.0, logit(guess.confidence), logit(free.chance if free else 0.05)]
    if free is None:
        return [Evidence("model", guess, features)]
    if free.guess.token == guess.token:
        return [Evidence("both", guess, features)]
    return [Evidence("model", guess, features), Evidence("outvoted copy", free.guess, features)]


def of_model_rival(guess: DraftToken) -> Evidence:
    return Evidence("model rival", guess, [1.0, logit(guess.confidence)])


def chance_of(bet: Bet) -> float:
    return bet.chance
