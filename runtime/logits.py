"""Reading a row of logits without copying, sorting or exponentiating the whole vocabulary."""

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
        return Guess("model", int(tokens[0]), float(softmax(logits)[0]), drawn=drawn)
