"""The adaptive arm: chooses the drafter and the length token by token."""

from dataclasses import dataclass, field

import numpy as np

from spectune.bandit import Floats
from spectune.bandit.cost import Prices
from spectune.bandit.lookahead import Lookahead
from spectune.bandit.pace import Pace
from spectune.runtime.step import Draft, Drafting, Guess
from spectune.tuner.odds import Bet, RequestOdds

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
    """A draft as it grows, and the length at which it is worth most."""

    stop_values: list[float]
    """What verifying each length is worth: less than nothing, as it takes time."""
    hopeful_values: list[float]
    """The same, with doubtful widths discounted."""
    guesses: list[Guess] = field(default_factory=list)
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
        self.guesses.append(bet.guess)
        self.chances.append(bet.chance)
        self.reach *= bet.chance
        self.expected.append(self.expected[-1] + self.reach)
        if self.expected[-1] + self.stop_values[len(self.guesses)] > self.best_value:
            self.best_length = len(self.guesses)

    def cut(self, width_values: Floats) -> Draft:
        """The draft that is worth most, padded if a wider batch is cheaper."""
        if not self.guesses:
            return Draft()
        width_values[: len(self.expected)] += self.expected
        width_values[len(self.expected) :] += self.expected[-1]
        length = int(width_values.argmax())
        return Draft.chain((self.guesses + self.guesses[-1:] * length)[:length])


@dataclass(slots=True)
class AdaptiveRule:
    """Maximises expected tokens, less the tokens that the cost would yield at the current rate."""

    odds: RequestOdds
    rate: Pace
    """Tokens a pass."""
    gain: Pace
    """Passes a token that the draft model saves over free guesses, or would if it were read."""
    prices: Prices
    hopeful_prices: Prices
    tokens_left: float
    max_length: int

    def draft(self, drafting: Drafting) -> Draft:
        rate = max(self.rate.mean, _MIN_RATE + _CAUTION * max(0.0, 1 - self.rate.mean))
        widths = min(drafting.room, self.max_length) + 1
        hopeful = -rate * self.hopeful_prices.verify[:widths]
        values = _padded(-rate * self.prices.verify[:widths]), _padded(hopeful)
        chain = _Chain(*values)
        while chain.is_open and (bet := self._copy(drafting, chain)):
            chain.add(bet)
        if (backlog := drafting.backlog("model")) is not None:
            stop_values = chain.stop_values[:_MAX_ASKED_TOKENS]
            lookahead = Lookahead(self.odds.outlook, stop_values, rate * self.prices.read(1))
            if self._is_worth_reading(backlog, _advantage(lookahead, chain) / rate, chain):
                chain = self._with_model(drafting, lookahead, _Chain(*values))
        return chain.cut(hopeful)

    def _copy(self, drafting: Drafting, chain: _Chain) -> Bet | None:
        guess = drafting.guess("suffix", chain.guesses)
        return self.odds.copy(guess) if guess else None

    def _is_worth_reading(self, backlog: int, gain_passes: float, free: _Chain) -> bool:
        """Whether this step's gain, and the rest of the answer's, pay for the unread tokens."""
        prices, tokens = self.prices, 1 + free.expected[free.best_length]
        # Staying awake means reading the tokens that were copied, too.
        self.gain.observe(gain_passes - (tokens - 1) * prices.bulk_token, tokens, tokens)
        gain_a_token = self.gain.mean - _BORROWED_GAIN_DISCOUNT * self.odds.outlook.borrowed
        later_passes = max(0.0, gain_a_token) * self.tokens_left
        toll_passes = prices.read(backlog) - prices.read(1)
        return gain_passes > 0 and gain_passes + later_passes > toll_passes

    def _with_model(self, drafting: Drafting, lookahead: Lookahead, chain: _Chain) -> _Chain:
        while chain.is_open:
            bet = self._copy(drafting, chain)
            if _should_ask(lookahead, chain, bet.chance if bet else 0.0):
                guess = drafting.guess("model", chain.guesses)
                bet = self.odds.best(guess, bet) if guess else None
            if bet is None:
                break
            chain.add(bet)
        return chain


def _padded(values: Floats) -> list[float]:
    """A draft can always be padded out to a wider batch that happens to be cheaper."""
    best: list[float] = np.maximum.accumulate(values[::-1])[::-1].tolist()
    return best


def _should_ask(lookahead: Lookahead, chain: _Chain, free_chance: float) -> bool:
    """Whether the model's guess is worth more than taking the free one, and than stopping."""
    length, stopping = len(chain.guesses), chain.best_value - chain.expected[-1]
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
