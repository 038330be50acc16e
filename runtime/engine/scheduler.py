"""Which requests have room in the context, and how much of their prompts the next batch takes."""

from collections.abc import Iterable

from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.runtime.engine.scoring import scored_feeds
from spectune.runtime.kvcache.checkpoints import CheckpointPosition, checkpoint_positions
from spectune.runtime.kvcache.manager import KVCacheManager
from spectune.runtime.model import Context, Feed
from spectune.runtime.sampling.sequence import Sequence

_PAUSE_SECONDS = 0.25
"""About how long a stream waits for its next token while another request's prompt is prefilled."""
_TILE_TOKENS = 64
"""The CPU's flash attention works in tiles of this many."""
_MIN_CHUNK_TOKENS = 2 * _TILE_TOKENS
"""A narrower batch prefills much less efficiently."""


class Scheduler:
    """Any request may fill the context. When it is full the newest waits, and later goes on."""

    def __init__(self, target: Context, cache: KVCacheManager) -> None:
        self.running: list[Sequence] = []
        self.prefilling: list[Sequence] = []
        """Those with a prompt to prefill, or whose text was dropped while they waited."""
        self.busy_slots: set[int] = set()
        self._target = target
        self._cache = cache
        self._free_cells = target.size
        """The cells that no running request needs. Idle conversations may still be in them."""
        self._prefill_tokens_per_second = 0.0
        self._checkpoints_due: dict[int, list[CheckpointPosition]] = {}
        """For each slot, in order."""

    def update(self, sequences: Iterable[Sequence]) -> None:
        """Decides which requests run, given all of them, oldest first."""
        running_before = self.running
        sources = self._admit(sequences, running_before)
        newcomers = [sequence for sequence in self.running if sequence not in running_before]
        for sequence in newcomers:
            self._start(sequence, sources.get(sequence))
        if newcomers:
            self._admit(self.running, self.running)  # A copy may have failed.
        self.prefilling = [sequence for sequence in self.running if self._prefills(sequence)]

    def draft_room(self) -> int:
        """Returns the most tokens that each request may draft.

        The shares are even, so that no mixture of rules can overfill the batch or the context.
        """
        free_rows = min(MAX_DRAFT_TOKENS + 1, self._target.batch_size) - len(self.running)
        share = min(free_rows, self._free_cells) // max(1, len(self.running))
        return min(share, self._target.max_rows - 1)

    def prefill_chunks(self, decoding_tokens: int) -> dict[Sequence, Feed]:
        """Returns what to prefill in a batch that holds so many tokens of running answers.

        The shortest prompt goes first, so that a side request does not wait for a long one. A chunk
        ends where a checkpoint is due, which is taken before the next chunk.
        """
        free_tokens = self._batch_limit(decoding_tokens) - decoding_tokens
        feeds = {}
        for sequence in sorted(self.prefilling, key=self._uncached_tokens):
            start = len(self._target.cached[sequence.slot])
            self._take_due_checkpoints(sequence.slot, start)
            end = min(start + free_tokens, self._next_stop(sequence))
            if chunk := sequence.tokens[start:end]:
                is_last = start + len(chunk) == len(sequence.tokens)
                feeds[sequence] = Feed(sequence.slot, chunk, rows=int(is_last))
                free_tokens -= len(chunk)
        return feeds | scored_feeds(self._target, feeds, decoding_tokens)

    def note_prefill(self, width: int, seconds: float) -> None:
        if width >= _TILE_TOKENS and seconds > 0:
            self._prefill_tokens_per_second = width / seconds

    def _batch_limit(self, decoding_tokens: int) -> int:
        if not decoding_tokens:
            return self._target.batch_size
        tiles = int(self._prefill_tokens_per_second * _PAUSE_SECONDS) // _TILE_TOKENS
        return min(self._target.batch_size, max(tiles * _TILE_TOKENS, _MIN_CHUNK_TOKENS))

    def _admit(
        self, sequences: Iterable[Sequence], running_before: list[Sequence]
    ) -> dict[Sequence, int]:
        """Runs those that fit. Returns, for each that fits only as a copy, the slot to copy."""
        self.running = []
        self._free_cells = self._target.size
        continuing_slots: set[int] = set()
        sources = {}
        for sequence in sequences:
            cells = len(sequence.tokens)
            is_continuing = sequence in running_before
            if is_continuing:
                cells -= self._target.cells.common(sequence.slot, continuing_slots)
            elif cells > self._free_cells and not sequence.generated and not sequence.is_scoring:
                source = self._cache.best_source(sequence, continuing_slots)
                sources[sequence] = source.slot
                cells -= source.saved_cells
            if cells > self._free_cells:
                continue
            self.running.append(sequence)
            self._free_cells -= cells
            if is_continuing:
                continuing_slots.add(sequence.slot)
        self.busy_slots = {sequence.slot for sequence in self.running}
        return sources

    def _start(self, sequence: Sequence, source: int | None) -> None:
        fork_position = self._cache.claim(sequence, self.busy_slots, source)
        if sequence.is_scoring:  # The cache holds no logits, so what it lacks is read again.
            self._target.keep(sequence.slot, sequence.scored)
        positions = checkpoint_positions(self._target, sequence, fork_position)
        self._checkpoints_due[sequence.slot] = positions

    def _take_due_checkpoints(self, slot: int, cached_tokens: int) -> None:
        due = self._checkpoints_due[slot]
        while due and due[0].tokens <= cached_tokens:
            self._cache.checkpoint(slot, due.pop(0).is_opening)

    def _next_stop(self, sequence: Sequence) -> int:
        due = self._checkpoints_due[sequence.slot]
        return due[0].tokens if due else len(sequence.tokens)

    def _prefills(self, sequence: Sequence) -> bool:
        return not sequence.generated or self._uncached_tokens(sequence) > 1

    def _uncached_tokens(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - len(self._target.cached[sequence.slot])
