"""Tokenizes a long text a chunk at a time.

One call to llama.cpp cannot be interrupted, takes memory many times the text's size, and takes
time that grows with the square of the number of special tokens.
"""

import itertools
import re
from collections.abc import Callable, Iterator

from spectune.runtime.sandbox.cancellation import cancellation_point

_CHUNK_CHARACTERS = 16384
_SEARCH_CHARACTERS = 2048
_CONTEXT_CHARACTERS = 256
"""This is longer than any token's text."""
_BOUNDARIES = [
    re.compile(pattern) for pattern in (r"(?<=\w) (?=\w)", r"(?<=\S)\s", r"(?<=\w)\W", r"(?s).")
]
"""These match where a token is likely to begin, likeliest first."""
_TRIES_PER_PATTERN = 16

Tokenize = Callable[[str], list[int]]


def chunks(text: str, tokenize: Tokenize) -> Iterator[tuple[list[int], int]]:
    """Yields each chunk's tokens, and where in the text the chunk ends.

    Each is tokenized behind the text that leads up to it, whose tokens are then left out. So it
    gets no space of SentencePiece's, and loses the white space that a special token strips.
    """
    start = 0
    lead_start = 0
    lead_tokens: list[int] = []
    while start < len(text):
        end, next_lead_start, next_lead_tokens = _cut(text, start + _CHUNK_CHARACTERS, tokenize)
        tokens = tokenize(text[lead_start:end])
        if tokens[: len(lead_tokens)] == lead_tokens:
            yield tokens[len(lead_tokens) :], end
        else:
            yield tokenize(text[start:end]), end
        start = end
        lead_start = next_lead_start
        lead_tokens = next_lead_tokens


def _cut(text: str, limit: int, tokenize: Tokenize) -> tuple[int, int, list[int]]:
    """Returns a place before `limit` that no token crosses, and its lead's start and tokens."""
    if limit >= len(text):
        return len(text), len(text), []
    for pattern in _BOUNDARIES:
        matches = pattern.finditer(text, limit - _SEARCH_CHARACTERS, limit)
        for match in itertools.islice(matches, _TRIES_PER_PATTERN):
            cancellation_point()
            cut = match.start()
            lead_start = cut - _CONTEXT_CHARACTERS
            lead_tokens = tokenize(text[lead_start:cut])
            tokens_across = tokenize(text[lead_start : cut + _CONTEXT_CHARACTERS])
            if tokens_across[: len(lead_tokens)] == lead_tokens:
                return cut, lead_start, lead_tokens
    return limit, limit, []
