"""Reading a row of logits without copying, sorting or exponentiating the whole vocabulary."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.sampler import Sampler, softmax, top_tokens
from spectune.runtime.step import Guess

# llama.cpp measures a draft's confidence among this many tokens. Using the same number is what
# lets an exported threshold carry over to llama-server.
CONFIDENCE_TOKENS = 10


@dataclass(frozen=True, slots=True)
class LogitRow:
    logits: NDArray[np.float32]

    def sample(self, sampler: Sampler, history: list[int]) -> int:
        return sampler.sample(self.logits, history)

    def guess(self, sampler: Sampler, position: int) -> Guess:
        tokens, logits = top_tokens(self.logits, CONFIDENCE_TOKENS)
        drawn = None
        if not sampler.sampling.is_greedy:
            scores = sampler.scores(tokens, logits, position)
            best = scores.argmax()
            drawn = Guess("model", int(tokens[best]), float(softmax(scores)[best]))
        values = logits.tolist()  # Ten numbers: plain Python beats numpy's cost for a call.
        confidence = 1 / sum(math.exp(value - values[0]) for value in values)
        return Guess("model", int(tokens[0]), confidence, drawn=drawn)
