"""What followed a match, as a weighted trie that is worked out only where it is walked."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.drafters.datastore.layout import SEPARATOR

_VALUE_BITS = 32
_FEW_USES = 24
"""Up to here, counting in Python takes less time than setting numpy to it."""


class Node:
    """Holds the uses of one run of tokens. At least one of them goes on."""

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
        self._ranking: Sequence[int] | None = None
        self._children: dict[int, Node | None] = {}
        self.match_tokens = match_tokens
        """This counts the suffix that was found, and the tokens from there to this node."""
        self.count = int(np.count_nonzero(self._following))
        """So many of the uses that were read reach this node and go on."""

    def likeliest(self, n: int) -> list[tuple[int, int]]:
        """Returns up to `n` next tokens with their counts, by falling count and then rising id."""
        if self._ranking is None:
            self._ranking = self._rank()
        return [(rank % 2**_VALUE_BITS - 1, -(rank >> _VALUE_BITS)) for rank in self._ranking[:n]]

    def child(self, token: int) -> "Node | None":
        """Returns the node after `token`.

        There is none if no use goes on from there, or if the continuation is as long as it may be.
        """
        if token not in self._children:
            self._children[token] = self._follow(token)
        return self._children[token]

    def _follow(self, token: int) -> "Node | None":
        if self._tokens_left <= 1 or token < 0:
            return None
        positions = self._positions[self._following == token + 1] + 1
        child = Node(self._text, positions, self.match_tokens + 1, self._tokens_left - 1)
        return child if child.count else None

    def _rank(self) -> Sequence[int]:
        """Returns the next values, the most frequent first, each packed with its count.

        The negated count is in the high bits and the value in the low, so a plain sort ranks them.
        """
        if len(self._following) <= _FEW_USES:
            values = self._following.tolist()
            distinct = set(values) - {SEPARATOR}
            return sorted([value - (values.count(value) << _VALUE_BITS) for value in distinct])
        # numpy sorts 32-bit numbers with vector instructions on more CPUs than 16-bit ones.
        going_on = np.sort(self._following.astype(np.uint32))[-self.count :]
        is_edge = np.concatenate(([True], going_on[1:] != going_on[:-1], [True]))
        edges = is_edge.nonzero()[0]
        starts = edges[:-1]
        counts = edges[1:] - starts
        return np.sort(going_on[starts] - (counts << _VALUE_BITS)).data
