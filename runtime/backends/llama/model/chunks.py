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
"""More than any token's text."""
_PLACES = [re.compile(each) for each in (r"(?<=\w) (?=\w)", r"(?<=\S)\s", r"(?<=\w)\W", r"(?s).")]
"""Where a token is likely to begin, likeliest first."""
_TRIES_A_KIND = 16

Tokenize = Callable[[str], list[int]]


def chunks(text: str, tokenize: Tokenize) -> Iterator[tuple[list[int], int]]:
    """The tokens of each, and where it ends.

    Each is tokenized behind the text that leads up to it, whose tokens are then left out. So it
    gets no space of SentencePiece's, and loses the white space that a special token strips.
    """
    start, lead, skipped = 0, 0, list[int]()
    while start < len(text):
        end, next_lead, next_skipped = _seam(text, start + _CHUNK_CHARACTERS, tokenize)
        tokens = tokenize(text[lead:end])
        is_joined = tokens[: len(skipped)] == skipped
        yield tokens[len(skipped) :] if is_joined else tokenize(text[start:end]), end
        start, lead, skipped = end, next_lead, next_skipped


def _seam(text: str, limit: int, tokenize: Tokenize) -> tuple[int, int, list[int]]:
    """A place before `limit` that no token crosses, and the start and the tokens of its lead."""
    if limit >= len(text):
        return len(text), len(text), []
    for kind in _PLACES:
        found = kind.finditer(text, limit - _SEARCH_CHARACTERS, limit)
        for place in itertools.islice(found, _TRIES_A_KIND):
            cancellation_point()
            at, lead = place.start(), place.start() - _CONTEXT_CHARACTERS
            before = tokenize(text[lead:at])
            if tokenize(text[lead : at + _CONTEXT_CHARACTERS])[: len(before)] == before:
                return at, lead, before
    return limit, limit, []
