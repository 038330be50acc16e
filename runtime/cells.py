"""Counts the cells of a cache, in which a prefix that is copied to another slot takes no more."""

from collections.abc import Collection

from spectune.runtime.draft import MAX_DRAFT_TOKENS


class Cells:
    """Every count is an upper bound, so a batch that it has room for also fits in llama.cpp."""

    def __init__(self, cached: list[list[int]], window: int = 0) -> None:
        """A slot with a sliding window may get its own copy of that, so it counts as unshared."""
        self._cached = cached
        self._window = window
        self._common: list[dict[int, int]] = [{} for _ in cached]
        """For each slot, how many of its first cells it has in common with each other one."""

    def shareable(self, count: int) -> int:
        """Returns how many cells a copy of so many tokens saves."""
        return max(0, count - self._window)

    def note_copy(self, source: int, slot: int) -> None:
        """Records that a slot which was empty now holds a prefix of the source's text."""
        count = self.shareable(len(self._cached[slot]))
        for other, common in (self._common[source] | {source: count}).items():
            self._set(slot, other, min(count, common))

    def note_cut(self, slot: int) -> None:
        count = len(self._cached[slot])
        for other, common in list(self._common[slot].items()):
            if count < common + self._window:
                self._set(slot, other, self.shareable(count))

    def common(self, slot: int, others: Collection[int]) -> int:
        """Returns how many of the slot's cells are also held by any of the others."""
        if not self._common[slot]:
            return 0
        counts = [count for other, count in self._common[slot].items() if other in others]
        return max(counts, default=0)

    def held(self) -> int:
        """Returns how many cells all the slots hold together."""
        if not any(self._common):
            return sum(map(len, self._cached))
        total = 0
        counted: set[int] = set()
        for slot, tokens in enumerate(self._cached):
            total += len(tokens) - self.common(slot, counted)
            counted.add(slot)
        return total

    def fit_unshared(self, size: int, slots: Collection[int]) -> bool:
        """Says whether those slots have as much room for drafts in a cache that shares no cell."""
        if not any(self.common(slot, slots) for slot in slots):
            return True
        cells = sum(len(self._cached[slot]) for slot in slots)
        return cells + len(self._cached) + MAX_DRAFT_TOKENS < size

    def _set(self, slot: int, other: int, count: int) -> None:
        for first, second in (slot, other), (other, slot):
            if count:
                self._common[first][second] = count
            else:
                self._common[first].pop(second, None)
