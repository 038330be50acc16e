"""How much longer an answer is likely to run, which decides what catch-up is worth its cost."""

import math
from collections import deque
from typing import NamedTuple

_PRIOR_TOKENS = 100.0
_FIRST_STAKE_TOKENS, _STAKE_GROWTH = 48, 2
"""Many answers are short, and waiting to see costs little. So an answer is trusted to go on only
in proportion to how far it has come."""
_REMEMBERED_ANSWERS = 64
_PROMPT_LIKENESS_SD = 0.4
"""Prompts of like length tend to come from the same job, and get answers of like length."""


class _Answer(NamedTuple):
    prompt_tokens: int
    tokens: int
    was_cut: bool


class AnswerLengths:
    """The mean of what was left of earlier answers, once they had come this far.

    >>> lengths = AnswerLengths()
    >>> for _ in range(30):
    ...     lengths.observe(prompt_tokens=900, tokens=10, was_cut=False)
    >>> round(lengths.tokens_left(900, generated=0, limit=500))
    13
    """

    def __init__(self) -> None:
        self.answers: deque[_Answer] = deque(maxlen=_REMEMBERED_ANSWERS)

    def observe(self, prompt_tokens: int, tokens: int, was_cut: bool) -> None:
        self.answers.append(_Answer(prompt_tokens, tokens, was_cut))

    def tokens_left(self, prompt_tokens: int, generated: int, limit: float) -> float:
        total, weights = min(limit, _PRIOR_TOKENS + generated / 2), 1.0
        for answer in self.answers:
            if answer.tokens > generated:
                unlike = math.log(answer.prompt_tokens / prompt_tokens) / _PROMPT_LIKENESS_SD
                weight = math.exp(-(unlike**2) / 2)
                left = answer.tokens - generated + answer.was_cut * _PRIOR_TOKENS
                total, weights = total + weight * min(limit, left), weights + weight
        return min(total / weights, _FIRST_STAKE_TOKENS + _STAKE_GROWTH * generated)
