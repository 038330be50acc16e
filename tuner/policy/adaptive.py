"""The adaptive arm: chooses the drafters, the shape and the width of a draft, guess by guess."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from spectune.bandit import Floats
from spectune.bandit.cost import Prices
from spectune.bandit.lookahead import Lookahead
from spectune.bandit.pace import Pace
from spectune.runtime.request import Request
from spectune.runtime.step import Draft, DrafterName, Drafting, DraftToken
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.evidence import Bet
from spectune.tuner.policy.forest import Forest, Tree
from spectune.tuner.policy.odds import FREE_DRAFTERS, RequestOdds

_GOOD_CHANCE, _RISE = 0.7, 0.3
"""A chain is given up when it would not pay even with guesses this good, and getting better."""
_SURE_CHANCE = 0.95
"""A free guess this likely is taken with no thought of asking the draft model."""
_MAX_ASKED_TOKENS = 17
"""Deeper than this, only free guesses are taken."""
# A guess that looks just worth making is, more often than not, one whose chance was overrated.
# These three keep marginal bets from adding up to less than target-only.
_MIN_RATE = 1.05
_CAUTION = 4.0
"""How sharply that floor rises while a request runs slower than target-only."""
_BORROWED_GAIN_DISCOUNT = 0.05
"""Passes a token taken off a gain that is forecast from other requests' text."""


@dataclass(slots=True)
class _Chain:
    """The likeliest path as it grows, and the length at which it is worth most."""

    stop_values: list[float]
    """What verifying each length is worth: less than nothing, as it takes time."""
    hopeful_values: list[float]
    """The same, with doubtful widths discounted."""
    guesses: list[DraftToken] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    expected: list[float] = field(default_factory=lambda: [0.0])
    """Guesses expected to be accepted, for each length."""
    reach: float = 1.0
    """The chance that every guess so far is accepted."""
    best_length: int = 0

    @property
    def is_open(self) -> bool:
        """Whether a longer draft could be the best, if every guess to come were a good one."""
        shortfall = self.best_value - self.expected[-1]
        chance = max(_GOOD_CHANCE, self.chances[-1]) if self.chances else 1.0
        reach, hope = self.reach, 0.0
        for value in self.hopeful_values[len(self.expected) :]:
            chance += (1 - chance) * _RISE
            reach *= chance
            hope += reach
            if hope + value > shortfall:
                return True
        return False

    @property
    def best_value(self) -> float:
        return self.expected[self.best_length] + self.stop_values[self.best_length]

    def add(self, bet: Bet) -> None:
        self.nodes.append(bet.guess)
        self.chances.append(bet.chance)
        self.reach *= bet.chance
        self.expected.append(self.expected[-1] + self.reach)
        if self.expected[-1] + self.stop_values[len(self.nodes)] > self.best_value:
            self.best_length = len(self.nodes)


@dataclass(frozen=True, slots=True)
class Beliefs:
    """What the tuner expects of one request."""

    odds: RequestOdds
    gain: Pace
    """Passes a token that the draft model saves over free guesses, or would if it were read."""
    tokens_left: float


@dataclass(frozen=True, slots=True)
class AdaptiveRule:
    """Maximises expected tokens, less the tokens that the cost would yield at the current rate."""

    beliefs: Mapping[Request, Beliefs]
    speedup: float
    """Over drafting nothing at the same load, lately."""
    prices: Prices
    hopeful_prices: Prices
    config: TunerConfig

    def draft(self, load: Sequence[Drafting], width: int) -> list[Draft]:
        speedup = max(self.speedup, _MIN_RATE + _CAUTION * max(0.0, 1 - self.speedup))
        rate = speedup / (self.prices.verify.item(len(load) - 1) / len(load) + self.prices.overhead)
        config = self.config
        branches = load[0].branches if config.tree_tokens else 0
        most = config.tree_tokens if branches else config.adaptive_n_max
        rooms = [min(each.room, most) for each in load]
        widths = slice(width - 1, width + sum(rooms))
        prices, hopeful = self.prices.verify[widths], -rate * self.hopeful_prices.verify[widths]
        trees, taken = [], 0
        for drafting, room in zip(load, rooms, strict=True):
            depth = min(room, config.adaptive_n_max, drafting.max_depth)
            scout = _Scout(drafting, self.beliefs[drafting.request], self.prices, depth)
            if drafting.backlog("model") is not None:
                own = slice(taken, taken + depth + 1)
                values = _padded(-rate * prices[own])
                taken += scout.consult_model(values, _padded(hopeful[own]), rate)
            quotas: dict[DrafterName, int] = {"datastore": config.datastore_max_draft_tokens}
            trees.append(Tree(scout.bets_after, room, depth, quotas))
        return Forest(trees, branches).drafts(hopeful.tolist())


class _Scout:
    """Finds one request's bets. The draft model is dear, so it is asked along one path at most."""

    def __init__(self, drafting: Drafting, beliefs: Beliefs, prices: Prices, depth: int) -> None:
        self._drafting = drafting
        self._beliefs = beliefs
        self._prices = prices
        self._depth = depth
        self._bets: dict[tuple[int, ...], list[Bet]] = {}

    def bets_after(self, path: list[DraftToken]) -> list[Bet]:
        """Likeliest first."""
        if (key := _tokens(path)) not in self._bets:
            self._bets[key] = self._free_bets(path) if len(path) < self._depth else []
        return self._bets[key]

    def consult_model(self, values: list[float], hopeful: list[float], rate: float) -> int:
        """Asks the draft model wherever that pays. Returns the length of the best chain."""
        chain = _Chain(values, hopeful)
        while chain.is_open and (bets := self.bets_after(chain.nodes)):
            chain.add(bets[0])
        outlook, pass_value = self._beliefs.odds.outlook, rate * self._prices.read(1)
        lookahead = Lookahead(outlook, values[:_MAX_ASKED_TOKENS], pass_value)
        if self._is_worth_reading(_advantage(lookahead, chain) / rate, chain):
            chain = _Chain(values, hopeful)
            while chain.is_open and (bets := self._with_model(lookahead, chain)):
                chain.add(bets[0])
        return chain.best_length

    def _free_bets(self, path: list[DraftToken]) -> list[Bet]:
        if forced := self._drafting.guess("grammar", path):
            return [Bet(forced, 1.0)]
        guesses = (self._drafting.guess(each, path) for each in FREE_DRAFTERS)
        return self._beliefs.odds.free([each for each in guesses if each])

    def _with_model(self, lookahead: Lookahead, chain: _Chain) -> list[Bet]:
        bets = self.bets_after(chain.nodes)
        if not _should_ask(lookahead, chain, bets[0].chance if bets else 0.0):
            return bets
        guess = self._drafting.guess("model", chain.nodes)
        bets = self._beliefs.odds.with_model(guess, bets) if guess else []
        self._bets[_tokens(chain.nodes)] = bets
        return bets

    def _is_worth_reading(self, gain_passes: float, free: _Chain) -> bool:
        """Whether this step's gain, and the rest of the answer's, pay for the unread tokens."""
        prices, beliefs, tokens = self._prices, self._beliefs, 1 + free.expected[free.best_length]
        # Staying awake means reading the tokens that were copied, too.
        beliefs.gain.observe(gain_passes - (tokens - 1) * prices.bulk_token, tokens, tokens)
        gain_a_token = beliefs.gain.mean - _BORROWED_GAIN_DISCOUNT * beliefs.odds.outlook.borrowed
        later_passes = max(0.0, gain_a_token) * beliefs.tokens_left
        toll_passes = prices.read(self._drafting.backlog("model") or 1) - prices.read(1)
        return gain_passes > 0 and gain_passes + later_passes > toll_passes


def _tokens(path: list[DraftToken]) -> tuple[int, ...]:
    return tuple(each.token for each in path)


def _padded(values: Floats) -> list[float]:
    """A draft can always be padded out to a wider batch that happens to be cheaper."""
    best: list[float] = np.maximum.accumulate(values[::-1])[::-1].tolist()
    return best


def _should_ask(lookahead: Lookahead, chain: _Chain, free_chance: float) -> bool:
    """Whether the model's guess is worth more than taking the free one, and than stopping."""
    length, stopping = len(chain.nodes), chain.best_value - chain.expected[-1]
    if length >= lookahead.max_length or free_chance > _SURE_CHANCE:
        return False
    taking = lookahead.of_taking(length, chain.reach * free_chance) if free_chance else stopping
    return lookahead.of_asking(length, chain.reach, free_chance, stopping) > max(taking, stopping)


def _advantage(lookahead: Lookahead, free: _Chain) -> float:
    """What asking the model, at the best place in the free chain, adds to that chain's value."""
    advantage, reach = 0.0, 1.0
    for length, chance in enumerate([*free.chances, 0.0][: lookahead.max_length]):
        if chance <= _SURE_CHANCE:
            stopping = free.best_value - free.expected[length]
            asking = lookahead.of_asking(length, reach, chance, stopping)
            advantage = max(advantage, asking - stopping)
        reach *= chance
    return advantage
