"""How each token has come up in the text so far. The head has no attention, so it is told."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

WINDOW_TOKENS = 1024
MOST_MENTIONS = 192

_LONGEST_MATCH = 5
_RECENT_TOKENS = 8
_LATEST = 2 * (2 + _LONGEST_MATCH)
KINDS = _LATEST + 1
"""A token was seen long ago, or lately, or after the last 1 to 5 tokens. Each of those comes as
once and as more often. The last kind is the latest token itself."""


class Mentions(NamedTuple):
    tokens: NDArray[np.int32]
    kinds: NDArray[np.int8]

    @property
    def best_kind(self) -> int:
        return int((self.kinds % _LATEST).max())


def mentions(text: NDArray[np.int32]) -> Mentions:
    """Returns the tokens that might be repeated next, the most telling first.

    >>> mentions(np.array([7, 8, 9, 7, 8], np.int32))
    Mentions(tokens=array([8, 9, 7], dtype=int32), kinds=array([14,  6,  3], dtype=int8))
    """
    text = text[-WINDOW_TOKENS:]
    # A position's rank is 0 if it is old, 1 if it is recent, and 1 + n if the n tokens before it
    # are the text's last n.
    ranks = np.zeros(len(text), np.int8)
    ranks[-_RECENT_TOKENS:] = 1
    is_match = np.ones(len(text), bool)
    for length in range(1, min(_LONGEST_MATCH + 1, len(text))):
        is_match[length - 1] = False
        is_match[length:] &= text[:-length] == text[-length]
        ranks[is_match] = 1 + length
    order = np.argsort(-ranks, kind="stable")
    tokens, first_indices, counts = np.unique(text[order], return_index=True, return_counts=True)
    best_ranks = ranks[order[first_indices]]
    kinds = 2 * best_ranks + (counts > 1)
    kinds[tokens == text[-1]] = _LATEST
    kept = np.argsort(kinds, kind="stable")[::-1][:MOST_MENTIONS]  # A tie goes to the rarer.
    return Mentions(tokens[kept], kinds[kept])
