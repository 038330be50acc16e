"""What followed a match, as a weighted trie that is worked out only where it is walked."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.datastore.layout import SEPARATOR

_FEW_USES = 48
"""Up to here, counting in Python takes less time than setting numpy to it."""


class Node:
    """The uses of one run of tokens. At least one of them goes on."""

    __slots__ = (
        "_children",
        "_following",
        "_positions",
        "_ranking",
        "_text",
        "_tokens_left",
        "count",
        "match_tokens",
    )

    def __init__(
        self,
        text: NDArray[np.unsignedinteger],
        positions: NDArray[np.intp],
        match_tokens: int,
        tokens_left: int,
    ) -> None:
        self._text = text
        self._positions = positions
        self._following = text.take(positions)
        self._tokens_left = tokens_left
        self._ranking: tuple[list[int], list[int]] | None = None
        self._children: dict[int, Node | None] = {}
        self.match_tokens = match_tokens
        """The suffix that was found, and the tokens from there to this node."""
        self.count = int(np.count_nonzero(self._following))
        """Uses that reach this node and go on, among those that were read."""

    def likeliest(self, n: int) -> list[tuple[int, int]]:
        """Up to `n` next tokens with their counts: the most frequent first, then the lowest id."""
        if self._ranking is None:
            self._ranking = self._rank()
        values, counts = self._ranking
        return [(value - 1, count) for value, count in zip(values[:n], counts, strict=False)]

    def child(self, token: int) -> "Node | None":
        """None if no use goes on after `token`, or the continuation is as long as it may be."""
        if token not in self._children:
            self._children[token] = self._follow(token)
        return self._children[token]

    def _follow(self, token: int) -> "Node | None":
        if self._tokens_left <= 1 or token < 0:
            return None
        positions = self._positions[self._following == token + 1] + 1
        child = Node(self._text, positions, self.match_tokens + 1, self._tokens_left - 1)
        return child if child.count else None

    def _rank(self) -> tuple[list[int], list[int]]:
        following = self._following
        if len(following) == 1:
            return following.tolist(), [1]
        if len(following) <= _FEW_USES:
            tally = Counter(following.tolist())
            del tally[SEPARATOR]
            ranked = sorted(sorted(tally), key=tally.__getitem__, reverse=True)
            return ranked, [tally[value] for value in ranked]
        # numpy sorts 32-bit numbers with vector instructions on more CPUs than 16-bit ones.
        going_on = following[following != SEPARATOR].astype(np.uint32)
        values, counts = np.unique(going_on, return_counts=True)
        ranks = np.argsort(-counts, kind="stable")
        return values[ranks].tolist(), counts[ranks].tolist()
