"""Reading a row of logits without copying or sorting the whole vocabulary."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.draft import MIN_SHARE, DraftToken
from spectune.runtime.model import Logprob
from spectune.runtime.sampler import Floats, Sampler, Tokens, top_tokens

# llama.cpp measures a draft's confidence among this many tokens. Using the same number is what
# lets an exported threshold carry over to llama-server.
CONFIDENCE_TOKENS = 10

_ALTERNATIVES = 3


@dataclass(frozen=True, slots=True)
class LogitRow:
    logits: NDArray[np.float32]

    def sample(self, sampler: Sampler, history: list[int]) -> int:
        return sampler.sample(self.logits, history)

    def proposal(self, drafter: str, sampler: Sampler, position: int) -> DraftToken:
        tokens, logits = top_tokens(self.logits, CONFIDENCE_TOKENS)
        coupled = None
        if not sampler.sampling.is_greedy:
            scores = sampler.scores(tokens, logits, position)
            order = (-scores).argsort(kind="stable")
            coupled = model_proposal(drafter, _shares(tokens[order], scores[order]))
        return model_proposal(drafter, _shares(tokens, logits), coupled)

    def likeliest(self, count: int) -> list[tuple[int, float]]:
        return _shares(*top_tokens(self.logits, count))

    def logprob(self, token: int, alternatives: int) -> Logprob:
        peak = self.logits.max()
        total = float(peak + np.log(np.exp(self.logits - peak).sum(dtype=np.float64)))
        tokens, logits = top_tokens(self.logits, max(1, alternatives))
        top = tuple(zip(tokens.tolist(), (logits - total).tolist(), strict=True))
        return Logprob(token, self.logits.item(token) - total, top[:alternatives])


def model_proposal(
    drafter: str, shares: list[tuple[int, float]], coupled: DraftToken | None = None
) -> DraftToken:
    others = shares[1 : _ALTERNATIVES + 1]
    alternatives = tuple(DraftToken(drafter, *each) for each in others if each[1] >= MIN_SHARE)
    return DraftToken(drafter, *shares[0], coupled=coupled, alternatives=alternatives)


def _shares(tokens: Tokens, logits: Floats) -> list[tuple[int, float]]:
    values = logits.tolist()  # Ten numbers: plain Python beats numpy's cost for a call.
    weights = [math.exp(value - values[0]) for value in values]
    total = sum(weights)
    return [(token, weight / total) for token, weight in zip(tokens.tolist(), weights, strict=True)]
