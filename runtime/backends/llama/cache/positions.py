"""llama.cpp knows a cell by its position, which after some families' images is not its index."""

from bisect import bisect_left

from spectune.runtime.images import shares_position


class Positions:
    """It reads each token once.

    >>> from spectune.runtime.images import cells_of
    >>> positions = Positions([[5, *cells_of(b"a cat", count=6, positions=3), 9]])
    >>> [positions.after(0, count) for count in (1, 7, 8)]
    [1, 4, 5]
    """

    def __init__(self, cached: list[list[int]]) -> None:
        self._cached = cached
        self._read_tokens = [0 for _ in cached]
        self._sharing: list[list[int]] = [[] for _ in cached]
        """For each slot, the indices of the cells that have no position of their own."""

    def after(self, slot: int, count: int) -> int:
        """Returns the position that follows the slot's first `count` tokens."""
        tokens = self._cached[slot]
        start = self._read_tokens[slot]
        if min(tokens[start:], default=0) < 0:
            unread = range(start, len(tokens))
            self._sharing[slot] += [index for index in unread if shares_position(tokens[index])]
        self._read_tokens[slot] = len(tokens)
        return count - bisect_left(self._sharing[slot], count)

    def note_cut(self, slot: int) -> None:
        count = min(len(self._cached[slot]), self._read_tokens[slot])
        self._read_tokens[slot] = count
        del self._sharing[slot][bisect_left(self._sharing[slot], count) :]
