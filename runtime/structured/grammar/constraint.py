"""One request's place in its grammar."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.errors import RequestError
from spectune.runtime.sandbox.parent import Process


class GrammarConstraint:
    """Queries the grammar's process, and caches the replies: drafting and verifying ask alike."""

    def __init__(
        self,
        process: Process,
        size: int,
        end_tokens: frozenset[int],
        *,
        is_canonical: bool,
        start_fallback: Callable[[], Process] | None = None,
    ) -> None:
        """A canonical grammar allows a text that it forces only in its usual tokens.

        If the process fails, the answer goes on in the one that `start_fallback` returns.
        """
        self._start_fallback = start_fallback
        self._is_canonical = is_canonical
        self._process = process
        self._vocabulary_size = size
        self._end_tokens = end_tokens
        self._accepted: list[int] = []
        self._sent_count = 0
        """How many accepted tokens the process knows. The rest go along with the next query."""
        self._walks: dict[tuple[int, ...], tuple[bool, int | None]] = {}
        """For each draft: whether the grammar allows it, and the token that must follow it."""

    def allows(self, tokens: list[int]) -> bool:
        if not tokens:
            return True
        is_prefix_allowed, forced = self._walks.get(tuple(tokens[:-1]), (True, None))
        if forced is not None and self._is_canonical:
            return tokens[-1] == forced
        return is_prefix_allowed and (tokens[-1] == forced or self._walk(tokens)[0])

    def forced(self, after: list[int]) -> int | None:
        return self._walk(after)[1]

    def mask(self) -> NDArray[np.bool_]:
        bits, may_end = self._ask(None)
        size_bytes = bits.bit_length() // 8 + 1
        packed = np.frombuffer(bits.to_bytes(size_bytes, "little"), np.uint8)
        unpacked = np.unpackbits(packed, count=self._vocabulary_size, bitorder="little")
        mask = unpacked.view(np.bool_)
        mask[list(self._end_tokens)] = may_end
        return mask

    def accept(self, token: int) -> None:
        if token in self._end_tokens:
            return
        if not self.allows([token]):
            raise RequestError(f"The grammar does not allow token {token} here.")
        self._accepted.append(token)
        self._walks = {path[1:]: walk for path, walk in self._walks.items() if path[:1] == (token,)}

    def _walk(self, tokens: list[int]) -> tuple[bool, int | None]:
        path = tuple(tokens)
        if path not in self._walks:
            self._walks[path] = self._ask(tokens)
        return self._walks[path]

    def _ask(self, path: list[int] | None) -> Any:
        """Returns the process's walk of `path`, or its mask if there is no path."""
        unsent = self._accepted[self._sent_count :]
        self._sent_count = len(self._accepted)
        try:
            return self._process.step((unsent, path), len(unsent))
        except RequestError:
            if not self._start_fallback:
                raise
        start_fallback = self._start_fallback
        self._start_fallback = None
        self._process = start_fallback()
        self._sent_count = 0
        return self._ask(path)
