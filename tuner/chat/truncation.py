"""Drops a conversation's oldest turns, for a request that asks for that in place of a refusal."""

from bisect import bisect_left
from collections.abc import Callable

from spectune.runtime.backends.llama.model.vocabulary import TooManyTokensError
from spectune.tuner.chat.composer import Composition


def truncated(
    from_turn: Callable[[int], Composition],
    starts: list[int],
    context_size: int,
    answer_tokens: int | None,
) -> Composition:
    """Returns the prompt from the earliest start that leaves room to answer, or else the last.

    The answer is given an eighth of the context, or what it asks for, up to half.
    """
    if not answer_tokens or answer_tokens < 0:
        answer_tokens = context_size // 8
    most_tokens = context_size - min(answer_tokens, context_size // 2)

    def fitting(start: int) -> Composition | None:
        try:
            composition = from_turn(start)
        except TooManyTokensError:
            return None
        return composition if len(composition.tokens) <= most_tokens else None

    if whole := fitting(starts[0]):
        return whole
    first_fitting = bisect_left(starts, True, lo=1, key=lambda start: bool(fitting(start)))
    return from_turn(starts[min(first_fitting, len(starts) - 1)])
