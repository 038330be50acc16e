"""A run of tokens that can be searched for earlier uses of a suffix."""

from collections.abc import Iterable

import numpy as np

MAX_MATCH_TOKENS = 32
"""A longer match is no better a predictor, so matches are measured only this far."""
_MAX_CANDIDATES = 40
_BOUNDARY = -1

Use = tuple[int, int, int, "Corpus"]
"""An earlier use of a suffix holds the number of tokens matched, the position after them, the token
there, and the corpus. A search makes so many that a named tuple's cost would show."""


class Corpus:
    """It is searched by one vectorised scan, which needs no index to build, bound or evict from."""

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        # The leading boundaries let a match look back without a bounds check.
        self._tokens = np.full(MAX_MATCH_TOKENS, _BOUNDARY, np.int32)
        self._size = MAX_MATCH_TOKENS
        self.extend(list(tokens))

    def __len__(self) -> int:
        return self._size - MAX_MATCH_TOKENS

    def at(self, position: int) -> int | None:
        """Returns the token at that position, or None past the end of a document."""
        token = self._tokens.item(position) if position < self._size else _BOUNDARY
        return None if token == _BOUNDARY else token

    def extend(self, tokens: list[int]) -> None:
        end = self._size + len(tokens)
        if end > len(self._tokens):
            self._tokens = np.resize(self._tokens, end * 3 // 2)
        self._tokens[self._size : end] = tokens
        self._size = end

    def append(self, token: int) -> None:
        if self._size == len(self._tokens):
            self._tokens = np.resize(self._tokens, self._size * 3 // 2)
        self._tokens[self._size] = token
        self._size += 1

    def add_document(self, tokens: list[int], limit: int) -> None:
        """Appends a text that no match runs into or out of, keeping the newest `limit` tokens."""
        self.extend([*tokens, _BOUNDARY])
        if len(self) > limit:
            newest = self._tokens[self._size - limit : self._size]
            self._size = MAX_MATCH_TOKENS + limit
            self._tokens[MAX_MATCH_TOKENS : self._size] = newest

    def find(self, suffix: list[int], most: int) -> list[Use]:
        """Returns up to `most` earlier uses of the suffix, the longest and newest first."""
        tokens = self._tokens
        backwards = suffix[: -MAX_MATCH_TOKENS - 1 : -1]
        max_length = len(backwards)

        # Every candidate in `ends` matches the last `matched_length` tokens of the suffix.
        (ends,) = (tokens[: self._size - 1] == backwards[0]).nonzero()
        matched_length = 1
        while len(ends) > _MAX_CANDIDATES and matched_length < max_length:
            longer = ends[tokens[ends - matched_length] == backwards[matched_length]]
            if not len(longer):
                ends = ends[-most:]  # They all match as far, so the newest win.
                break
            ends = longer
            matched_length += 1

        # So few are left that plain Python beats the fixed cost of more numpy calls.
        text = tokens.data
        uses: list[Use] = []
        for end in ends[-_MAX_CANDIDATES:].tolist():
            length = matched_length
            while length < max_length and text[end - length] == backwards[length]:
                length += 1
            next_token = text[end + 1]
            if next_token != _BOUNDARY:
                uses.append((length, end + 1, next_token, self))
        uses.sort(reverse=True)
        return uses[:most]
