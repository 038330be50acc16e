"""One request's place in its grammar."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.errors import RequestError
from spectune.runtime.processes.parent import Process


class GrammarConstraint:
    """Asks the grammar's process, and keeps the answers: drafting and verifying ask the same."""

    def __init__(
        self, process: Process, size: int, end_tokens: frozenset[int], is_canonical: bool = True
    ) -> None:
        """A canonical grammar allows a text that it forces only in its usual tokens."""
        self._is_canonical = is_canonical
        self._process = process
        self._size = size
        self._end_tokens = end_tokens
        self._untold: list[int] = []
        """Accepted tokens, which go along with the next question."""
        self._walks: dict[tuple[int, ...], tuple[bool, int | None]] = {}

    def allows(self, tokens: list[int]) -> bool:
        if not tokens:
            return True
        is_open, forced = self._walks.get(tuple(tokens[:-1]), (True, None))
        if forced is not None and self._is_canonical:
            return tokens[-1] == forced
        return is_open and (tokens[-1] == forced or self._walk(tokens)[0])

    def forced(self, after: list[int]) -> int | None:
        return self._walk(after)[1]

    def mask(self) -> NDArray[np.bool_]:
        bits, may_end = self._ask(None)
        ones = np.unpackbits(np.frombuffer(bits, np.uint8), count=self._size, bitorder="little")
        mask = ones.view(np.bool_)
        mask[list(self._end_tokens)] = may_end
        return mask

    def accept(self, token: int) -> None:
        if token in self._end_tokens:
            return
        if not self.allows([token]):
            raise RequestError(f"The grammar does not allow token {token} here.")
        self._untold.append(token)
        self._walks = {path[1:]: each for path, each in self._walks.items() if path[:1] == (token,)}

    def _walk(self, tokens: list[int]) -> tuple[bool, int | None]:
        if (path := tuple(tokens)) not in self._walks:
            self._walks[path] = self._ask(tokens)
        return self._walks[path]

    def _ask(self, path: list[int] | None) -> Any:
        accepted, self._untold = self._untold, []
        return self._process.step((accepted, path), len(accepted))
