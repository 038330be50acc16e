"""How much longer an answer is likely to run, which decides what catch-up is worth its cost."""

from collections import deque
from typing import NamedTuple

from spectune.tuner.policy import fading

_USUAL_TOKENS = 100.0
_REMEMBERED_ANSWERS = 64


class _Answer(NamedTuple):
    prompt_tokens: int
    tokens: int
    was_cut: bool


class AnswerLengths:
    """The mean of what was left of earlier answers, once they had come this far.

    >>> lengths = AnswerLengths()
    >>> for _ in range(30):
    ...     lengths.observe(prompt_tokens=900, tokens=10, was_cut=False)
    >>> round(lengths.tokens_left(generated=0, limit=500))
    13
    """

    def __init__(self) -> None:
        self.answers: deque[_Answer] = deque(maxlen=_REMEMBERED_ANSWERS)

    def observe(self, prompt_tokens: int, tokens: int, was_cut: bool) -> None:
        self.answers.append(_Answer(prompt_tokens, tokens, was_cut))

    def tokens_left(self, generated: int, limit: float) -> float:
        rests = [
            min(limit, tokens - generated + was_cut * _USUAL_TOKENS)
            for _, tokens, was_cut in self.answers
            if tokens > generated
        ]
        rests.append(min(limit, _USUAL_TOKENS + generated / 2))
        # Many answers are short, and waiting to see costs little. So an answer is trusted to go on
        # only in proportion to how far it has come.
        return min(sum(rests) / len(rests), fading.PRIOR_TOKENS + 2 * generated)
