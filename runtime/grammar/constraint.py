"""One request's place in its grammar."""

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from spectune.runtime.errors import RequestError
from spectune.runtime.model import shared_prefix

_MAX_FAULT_CHARACTERS = 300


class GrammarConstraint:
    """Where the grammar leaves one way to go on, only the usual tokens for that text are allowed.

    Other tokenizations would be strange to the model, and a forced token would not be certain.
    """

    def __init__(self, matcher: LLMatcher, end_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._end_tokens = end_tokens
        # Draft tokens that the matcher has consumed past the text. Drafting and then verifying walk
        # the same tokens, so they stay until a question is about others.
        self._ahead: list[int] = []
        self._forced: dict[tuple[int, ...], int | None] = {}

    def allows(self, tokens: list[int]) -> bool:
        if tokens == self._ahead[: len(tokens)]:
            return True
        return self._seek(tokens[:-1]) and self._admits(tokens[-1])

    def forced(self, after: list[int]) -> int | None:
        return self._next_forced() if self._seek(after) else None

    def mask(self) -> NDArray[np.bool_]:
        self._seek([])
        mask: NDArray[np.bool_] = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        self._check()
        mask[list(self._end_tokens)] = self._matcher.is_accepting()
        return mask

    def accept(self, token: int) -> None:
        if token in self._end_tokens:
            return
        if self._ahead[:1] != [token] and not self._seek([token]):
            raise RequestError(f"The grammar does not allow token {token} here.")
        del self._ahead[0]
        self._forced.clear()

    def _seek(self, path: list[int]) -> bool:
        """Moves the matcher to the end of `path`, or as far as the grammar allows."""
        shared = shared_prefix(self._ahead, path)
        if surplus := len(self._ahead) - shared:
            self._matcher.rollback(surplus)
            del self._ahead[shared:]
        for token in path[shared:]:
            if token in self._end_tokens or not self._admits(token):
                return False
            self._matcher.consume_token(token)
            self._ahead.append(token)
        self._check()
        return True

    def _admits(self, token: int) -> bool:
        if token in self._end_tokens:
            return self._matcher.is_accepting()
        if (forced := self._next_forced()) is not None:
            return token == forced
        is_valid = not self._matcher.is_stopped() and self._matcher.validate_tokens([token]) == 1
        self._check()
        return is_valid

    def _next_forced(self) -> int | None:
        place = tuple(self._ahead)
        if place not in self._forced:
            self._forced[place] = next(iter(self._matcher.compute_ff_tokens()), None)
        return self._forced[place]

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"The grammar or schema cannot be used: {fault_of(self._matcher)}")


def fault_of(matcher: LLMatcher) -> str:
    """The first line: the others quote rules that the user did not write."""
    fault = matcher.get_error().partition("\n")[0]
    if fault.endswith("regex parse error:"):
        return f"a pattern is not valid: {matcher.get_error().rpartition('error: ')[2][:100]}"
    return "no text matches it." if fault == "NoExtensionBias" else fault[:_MAX_FAULT_CHARACTERS]
