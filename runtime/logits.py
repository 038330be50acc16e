"""Reading a row of logits without copying or sorting the whole vocabulary."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.sampler import Floats, Sampler, Tokens, top_tokens
from spectune.runtime.step import MIN_SHARE, DraftToken, Logprob

# llama.cpp measures a draft's confidence among this many tokens. Using the same number is what
# lets an exported threshold carry over to llama-server.
CONFIDENCE_TOKENS = 10

_RIVALS = 3


@dataclass(frozen=True, slots=True)
class LogitRow:
    logits: NDArray[np.float32]

    def sample(self, sampler: Sampler, history: list[int]) -> int:
        return sampler.sample(self.logits, history)

    def guess(self, sampler: Sampler, position: int) -> DraftToken:
        tokens, logits = top_tokens(self.logits, CONFIDENCE_TOKENS)
        drawn = None
        if not sampler.sampling.is_greedy:
            scores = sampler.scores(tokens, logits, position)
            order = (-scores).argsort(kind="stable")
            drawn = model_guess(_shares(tokens[order], scores[order]))
        return model_guess(_shares(tokens, logits), drawn)

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        return _shares(*top_tokens(self.logits, count))

    def logprob(self, token: int, alternatives: int) -> Logprob:
        peak = self.logits.max()
        total = float(peak + np.log(np.exp(self.logits - peak).sum(dtype=np.float64)))
        tokens, logits = top_tokens(self.logits, max(1, alternatives))
        top = tuple(zip(tokens.tolist(), (logits - total).tolist(), strict=True))
        return Logprob(token, self.logits.item(token) - total, top[:alternatives])


def model_guess(shares: list[tuple[int, float]], drawn: DraftToken | None = None) -> DraftToken:
    rivals = (
        DraftToken("model", *each) for each in shares[1 : _RIVALS + 1] if each[1] >= MIN_SHARE
    )
    return DraftToken("model", *shares[0], drawn=drawn, rivals=tuple(rivals))


def _shares(tokens: Tokens, logits: Floats) -> list[tuple[int, float]]:
    values = logits.tolist()  # Ten numbers: plain Python beats numpy's cost for a call.
    weights = [math.exp(value - values[0]) for value in values]
    total = sum(weights)
    return [(token, weight / total) for token, weight in zip(tokens.tolist(), weights, strict=True)]
