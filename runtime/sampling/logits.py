"""Reading a row of logits without copying or sorting the whole vocabulary."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.draft import MIN_SHARE, DraftToken
from spectune.runtime.model import Floats, Logprob, Tokens, TokenSampler
from spectune.runtime.sampling.sampler import top_tokens

# llama.cpp measures a draft's confidence among this many tokens. Using the same number is what
# lets an exported threshold carry over to llama-server.
CONFIDENCE_TOKENS = 10

_ALTERNATIVES = 3


@dataclass(slots=True)
class LogitRow:
    """A row of logits for the whole vocabulary, as a view of the model's own buffer."""

    logits: NDArray[np.float32]
    is_lasting = False

    def sample(self, sampler: TokenSampler, history: list[int]) -> int:
        return sampler.sample(self.logits, history)

    def proposal(self, drafter: str, sampler: TokenSampler, position: int) -> DraftToken:
        tokens, logits = top_tokens(self.logits, CONFIDENCE_TOKENS)
        return _proposal(drafter, sampler, position=position, tokens=tokens, logits=logits)

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        tokens, logits = top_tokens(self.logits, count)
        return _shares(tokens, logits)

    def logprob(self, token: int, alternatives: int) -> Logprob:
        peak = self.logits.max()
        log_total = float(peak + np.log(np.exp(self.logits - peak).sum(dtype=np.float64)))
        tokens, logits = top_tokens(self.logits, max(1, alternatives))
        logprobs = logits - log_total
        top = tuple(zip(tokens.tolist(), logprobs.tolist(), strict=True))
        return Logprob(token, self.logits.item(token) - log_total, top[:alternatives])


@dataclass(slots=True)
class TopRow:
    """A row that holds only the likeliest tokens, which the device picked, in any order."""

    tokens: NDArray[np.int32]
    logits: NDArray[np.float32]
    is_lasting = True

    def sample(self, sampler: TokenSampler, history: list[int]) -> int:
        if sampler.bans:
            self.logits[np.isin(self.tokens, sampler.bans)] = -np.inf
        if not sampler.sampling.is_greedy:
            tokens, logits = self._top(sampler.sampling.top_k)
            return sampler.draw(tokens, logits, len(history))
        first_best = self.logits.argmax()
        last_best = ~self.logits[::-1].argmax()  # A negative index, counted from the end.
        token = self.tokens.item(first_best)
        if token == self.tokens.item(last_best):
            return token
        tokens, _ = self._top(1)  # It is a tie, which the lower id wins.
        return tokens.item(0)

    def proposal(self, drafter: str, sampler: TokenSampler, position: int) -> DraftToken:
        tokens, logits = self._top(CONFIDENCE_TOKENS)
        return _proposal(drafter, sampler, position=position, tokens=tokens, logits=logits)

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        tokens, logits = self._top(count)
        return _shares(tokens, logits)

    def logprob(self, token: int, alternatives: int) -> Logprob:
        raise TypeError("A log probability takes the whole row.")

    def _top(self, count: int) -> tuple[Tokens, Floats]:
        """Returns the best tokens and logits, as `top_tokens` would find them in the whole row."""
        order = np.lexsort((self.tokens, -self.logits))[:count]
        return self.tokens[order], self.logits[order].astype(np.float64)


def _proposal(
    drafter: str, sampler: TokenSampler, position: int, tokens: Tokens, logits: Floats
) -> DraftToken:
    coupled = None
    if not sampler.sampling.is_greedy:
        scores = sampler.scores(tokens, logits, position)
        order = (-scores).argsort(kind="stable")
        coupled = model_proposal(drafter, _shares(tokens[order], scores[order]))
    return model_proposal(drafter, _shares(tokens, logits), coupled)


def model_proposal(
    drafter: str, shares: list[tuple[int, float]], coupled: DraftToken | None = None
) -> DraftToken:
    best_token, best_share = shares[0]
    alternatives = [
        DraftToken(drafter, token, share)
        for token, share in shares[1 : _ALTERNATIVES + 1]
        if share >= MIN_SHARE
    ]
    return DraftToken(
        drafter, best_token, best_share, coupled=coupled, alternatives=tuple(alternatives)
    )


def _shares(tokens: Tokens, logits: Floats) -> list[tuple[int, float]]:
    values = logits.tolist()  # Ten numbers: plain Python beats numpy's cost for a call.
    peak = values[0]
    weights = [math.exp(value - peak) for value in values]
    total = sum(weights)
    return [(token, weight / total) for token, weight in zip(tokens.tolist(), weights, strict=True)]
