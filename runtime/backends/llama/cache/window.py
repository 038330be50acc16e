"""The cache of sliding-window layers: a ring with room for each sequence's window, and a batch.

llama.cpp writes over a cell once it has left its sequence's window, unless two sequences share it.
"""

import llama_cpp

from spectune.runtime.backends.llama.cache.rollback import PARTIAL, Rollback
from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.runtime.model import Feed

_PADDING_CELLS = 256
_TOLERATED_TOKENS = 2 * MAX_DRAFT_TOKENS
"""A draft model may lack so many at the far end of its window: its own drafts push them out."""


def window_cells(params: llama_cpp.llama_context_params, window: int, sequences: int) -> int:
    """Returns the size that llama.cpp gives the ring, with so many sequence ids."""
    ring = params.n_ctx if params.swa_full else window * sequences + params.n_ubatch
    cells = min(params.n_ctx, ring)
    blocks = (cells + _PADDING_CELLS - 1) // _PADDING_CELLS
    return int(blocks * _PADDING_CELLS)


def free_sequences(params: llama_cpp.llama_context_params, window: int, slots: int) -> int:
    """Returns the most ids, up to those asked for, that need no larger ring than the slots do."""
    cells = window_cells(params, window, slots)
    counts = range(slots, params.n_seq_max + 1)
    return max(count for count in counts if window_cells(params, window, count) == cells)


class WindowRollback(Rollback):
    """Forgets by position as far back as the window is still cached, and then by checkpoints."""

    def __init__(
        self,
        handle: llama_cpp.llama_context_p,
        cached: list[list[int]],
        cells: int,
        *,
        drafts: bool,
    ) -> None:
        super().__init__(handle, cached)
        self._window: int = llama_cpp.llama_model_n_swa(llama_cpp.llama_get_model(handle))
        self._cells = cells
        self._is_ring = cells < llama_cpp.llama_n_ctx(handle)
        self._drafts = drafts
        self._sharing: set[int] = set()

    def floor(self, slot: int, *, once_saved: bool = False) -> int:
        # Even a full-size cache gives away cells that have left the window, and none is saved.
        count = len(self._cached[slot])
        oldest_saved = count - self._window if once_saved else 0
        oldest = max(self._oldest(slot), oldest_saved)
        if not oldest or self._drafts:
            return 0
        return min(count, oldest + self._window - 1)

    def rewind(self, slot: int, count: int) -> int:
        if self._drafts:
            # Reading one window again is not exact, but it drafts nearly as well as reading all.
            missing = self._oldest(slot) - max(0, count - self._window + 1)
            if missing > _TOLERATED_TOKENS:
                count = max(0, count - self._window)
        # A batch never takes the cells that its own first token needs.
        elif count < min(self.floor(slot), self.starts.get(slot, count + 1)):
            self._sharing.discard(slot)
            return self._restore(slot, count)
        return super().rewind(slot, count)

    def copy(self, source: int, slot: int) -> bool:
        self._sharing = {slot} if self._is_ring else set()
        return super().copy(source, slot)

    def detach(self, slot: int) -> bool:
        is_sharing = slot in self._sharing
        self._sharing = set()
        if is_sharing and self._cached[slot]:
            return self._rewrite(slot)
        return True

    def make_room(self, feeds: list[Feed]) -> bool:
        """A tree's branches share all of their slot's cells, also those behind the window."""
        forking = {feed.slot for feed in feeds if feed.parents}
        if not (forking and self._is_ring):
            return True
        held_cells = 0
        for slot, tokens in enumerate(self._cached):
            if slot in forking:
                held_cells += len(tokens) - self._oldest(slot)
            else:
                held_cells += min(len(tokens), self._window)
        width = sum(len(feed.tokens) for feed in feeds)
        if held_cells + width <= self._cells:
            return True
        return all(map(self._rewrite, forking))

    def _rewrite(self, slot: int) -> bool:
        """Leaves the slot its window alone, in cells of its own. llama.cpp has no other way."""
        self.starts.clear()
        try:
            return self._set(slot, self._get(slot, PARTIAL), PARTIAL)
        except MemoryError:
            return False

    def _oldest(self, slot: int) -> int:
        oldest: int = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        return oldest if oldest >= 0 else len(self._cached[slot])
