"""A run of tokens that can be searched for earlier uses of a suffix."""

from collections.abc import Iterable

import numpy as np

MAX_MATCH_TOKENS = 32
"""A longer match is no better a predictor, so matches are measured only this far."""
_MAX_CANDIDATES = 40
_BOUNDARY = -1

Use = tuple[int, int, int, "Corpus"]
"""Of a suffix: the tokens matched, the position after them, and the token there. A search makes so
many that a named tuple's cost would show."""


class Corpus:
    """Searched by one vectorised scan, which needs no index to build, bound or evict from."""

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        # The leading boundaries let a match look back without a bounds check.
        self._tokens = np.full(MAX_MATCH_TOKENS, _BOUNDARY, np.int32)
        self._size = MAX_MATCH_TOKENS
        self.extend(list(tokens))

    def __len__(self) -> int:
        return self._size - MAX_MATCH_TOKENS

    def at(self, position: int) -> int | None:
        """The token there, or None past the end of a document."""
        token = self._tokens.item(position) if position < self._size else _BOUNDARY
        return None if token == _BOUNDARY else token

    def extend(self, tokens: list[int]) -> None:
        end = self._size + len(tokens)
        if end > len(self._tokens):
            self._tokens = np.resize(self._tokens, end * 3 // 2)
        self._tokens[self._size : end] = tokens
        self._size = end

    def add_document(self, tokens: list[int], limit: int) -> None:
        """Appends a text that no match runs into or out of, keeping the newest `limit` tokens."""
        self.extend([*tokens, _BOUNDARY])
        if len(self) > limit:
            newest = self._tokens[self._size - limit : self._size]
            self._size = MAX_MATCH_TOKENS + limit
            self._tokens[MAX_MATCH_TOKENS : self._size] = newest

    def find(self, suffix: list[int], most: int) -> list[Use]:
        """Longest and newest first."""
        tokens, wanted = self._tokens, suffix[: -MAX_MATCH_TOKENS - 1 : -1]
        (ends,) = (tokens[: self._size - 1] == wanted[0]).nonzero()
        back, limit = 1, len(wanted)
        while len(ends) > _MAX_CANDIDATES and back < limit:
            longer = ends[tokens[ends - back] == wanted[back]]
            if not len(longer):
                ends = ends[-most:]  # They all match as far, so the newest win.
                break
            ends, back = longer, back + 1
        # So few are left that plain Python beats the fixed cost of more numpy calls.
        text, found = tokens.data, list[Use]()
        for end in ends[-_MAX_CANDIDATES:].tolist():
            length = back
            while length < limit and text[end - length] == wanted[length]:
                length += 1
            if (token := text[end + 1]) != _BOUNDARY:
                found.append((length, end + 1, token, self))
        found.sort(reverse=True)
        return found[:most]
