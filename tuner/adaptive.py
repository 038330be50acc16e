"""The adaptive arm: chooses the drafter and the length token by token."""

import math
from dataclasses import dataclass, field

import numpy as np

from spectune.bandit.cost import Prices
from spectune.bandit.lookahead import Lookahead
from spectune.runtime.step import Draft, Drafting, Guess
from spectune.tuner.odds import Bet, RequestOdds

_HOPELESS_REACH = 0.02
_MAX_ASKED_TOKENS = 20
"""Deeper than this, only free guesses are taken."""
_PRIOR_TOKENS = 12.0
"""A request's own text outweighs what earlier ones taught after about this many tokens."""
_KEPT_A_TOKEN = 0.97


@dataclass(slots=True)
class Pace:
    """Recent sums, which fade token by token."""

    tokens: float = _PRIOR_TOKENS
    passes: float = _PRIOR_TOKENS / 1.3
    gain_tokens: float = _PRIOR_TOKENS
    gain_passes: float = 0.0
    """What the draft model saved over free guesses alone, or would have saved had it been read."""

    @property
    def rate(self) -> float:
        return self.tokens / self.passes

    @property
    def gain_a_token(self) -> float:
        return self.gain_passes / self.gain_tokens

    def observe(self, tokens: int, passes: float, kept_a_token: float = _KEPT_A_TOKEN) -> None:
        kept = kept_a_token**tokens
        self.tokens, self.passes = self.tokens * kept + tokens, self.passes * kept + passes

    def observe_gain(self, tokens: float, passes: float, kept_a_token: float = _KEPT_A_TOKEN) -> None:
        kept = kept_a_token**tokens
        self.gain_tokens = self.gain_tokens * kept + tokens
        self.gain_passes = self.gain_passes * kept + passes

    def as_prior(self) -> "Pace":
        weight = _PRIOR_TOKENS
        return Pace(weight, weight / self.rate, weight, weight * self.gain_a_token)


@dataclass(slots=True)
class _Chain:
    """A draft as it grows, and the length at which it is worth most."""

    stop_values: list[float]
    guesses: list[Guess] = field(default_factory=list)
    reach: float = 1.0
    """The chance that every guess so far is accepted."""
    expected: float = 0.0
    best_length: int = 0
    best_value: float = -math.inf

    def __post_init__(self) -> None:
        self.best_value = self.stop_values[0]

    @property
    def is_open(self) -> bool:
        return len(self.guesses) + 1 < len(self.stop_values) and self.reach > _HOPELESS_REACH

    def add(self, bet: Bet) -> None:
        self.guesses.append(bet.guess)
        self.reach *= bet.chance
        self.expected += self.reach
        if (value := self.expected + self.stop_values[len(self.guesses)]) > self.best_value:
            self.best_length, self.best_value = len(self.guesses), value


@dataclass(slots=True)
class AdaptiveRule:
    """Maximises expected tokens less the current rate times the expected cost."""

    odds: RequestOdds
    pace: Pace
    overall_pace: Pace
    prices: Prices
    tokens_left: float
    max_length: int

    def draft(self, drafting: Drafting) -> Draft:
        verify = self.prices.verify[: min(drafting.room, self.max_length) + 1]
        # A draft can always be padded out to a wider batch that happens to be cheaper.
        cheapest = np.minimum.accumulate(verify[::-1])[::-1]
        stop_values = (-self.pace.rate * cheapest).tolist()
        chain, bets = _Chain(stop_values), []
        while chain.is_open and (bet := self._copy(drafting, chain)):
            chain.add(bet)
            bets.append(bet)
        if (backlog := drafting.backlog("model")) is not None:
            pass_value = self.pace.rate * self.prices.read(1)
            lookahead = Lookahead(self.odds.outlook, stop_values[:_MAX_ASKED_TOKENS], pass_value)
            if self._is_worth_reading(backlog, lookahead, chain, bets):
                chain = self._with_model(drafting, lookahead, _Chain(stop_values))
        guesses = chain.guesses[: chain.best_length + int(verify[chain.best_length :].argmin())]
        if guesses:
            guesses += guesses[-1:] * int(verify[len(guesses) :].argmin())
        return Draft.chain(guesses)

    def _copy(self, drafting: Drafting, chain: _Chain) -> Bet | None:
        guess = drafting.guess("suffix", chain.guesses)
        return self.odds.copy(guess) if guess else None

    def _is_worth_reading(
        self, backlog: int, lookahead: Lookahead, free: _Chain, bets: list[Bet]
    ) -> bool:
        """Whether this step's gain, and the rest of the answer's, pay for the unread tokens."""
        prices, reach, expected, best = self.prices, 1.0, 0.0, free.best_value
        chances = [*(bet.chance for bet in bets), 0.0][: lookahead.max_length]
        for length, chance in enumerate(chances):
            fallback = free.best_value - expected
            best = max(best, expected + lookahead.of_asking(length, reach, chance, fallback))
            reach *= chance
            expected += reach
        gain = (best - free.best_value) / self.pace.rate
        tokens = 1 + free.best_value - free.stop_values[free.best_length]
        upkeep = (tokens - 1) * prices.bulk_token
        self.pace.observe_gain(tokens, gain - upkeep)
        self.overall_pace.observe_gain(tokens, gain - upkeep, 0.999)
        toll = prices.read(backlog) - prices.read(1)
        return gain > 0 and gain + K['commit'] * max(0.0, self.pace.gain_a_token) * self.tokens_left > toll

    def _with_model(self, drafting: Drafting, lookahead: Lookahead, chain: _Chain) -> _Chain:
        while chain.is_open:
            bet, length = self._copy(drafting, chain), len(chain.guesses)
            if length < lookahead.max_length:
                chance, stopping = bet.chance if bet else 0.0, chain.best_value - chain.expected
                taking = lookahead.of_taking(length, chain.reach * chance) if bet else stopping
                if lookahead.of_asking(length, chain.reach, chance, stopping) > max(taking, stopping):
                    guess = drafting.guess("model", chain.guesses)
                    if guess is None:
                        break
                    bet = self.odds.best(guess, bet)
            if bet is None:
                break
            chain.add(bet)
        return chain
K={'commit':1.0}
