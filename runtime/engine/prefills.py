"""Which prompts the next prefill takes tokens from, and how many."""

from spectune.runtime.engine.scoring import scored_feeds
from spectune.runtime.engine.turns import PrefillTurns
from spectune.runtime.kvcache.checkpoints import CheckpointPosition, checkpoint_positions
from spectune.runtime.kvcache.manager import KVCacheManager
from spectune.runtime.model import Context, Feed
from spectune.runtime.sampling.sequence import Sequence

_PAUSE_SECONDS = 0.25
"""About how long a request waits for another's chunk."""
_TILE_TOKENS = 64
"""The CPU's flash attention works in tiles of this many."""
_MIN_CHUNK_TOKENS = 2 * _TILE_TOKENS
"""A narrower batch prefills much less efficiently."""


class Prefills:
    """A client's shortest prompt goes first, so that a side request does not wait for a long one.

    But its oldest is owed a token for each that goes before it, so it gets at least half of them.
    """

    def __init__(self, target: Context, cache: KVCacheManager) -> None:
        self._target = target
        self._cache = cache
        self._tokens_per_second = 0.0
        self.turns = PrefillTurns()
        self._owed_tokens: dict[str, int] = {}
        """For each client that has several prompts."""
        self._checkpoints_due: dict[int, list[CheckpointPosition]] = {}
        """For each slot, in order."""

    def start(self, sequence: Sequence, fork_position: int) -> None:
        if sequence.is_scoring:  # The cache holds no logits, so what it lacks is read again.
            self._target.keep(sequence.slot, sequence.scored)
        positions = checkpoint_positions(self._target, sequence, fork_position)
        self._checkpoints_due[sequence.slot] = positions

    def stop_at(self, sequence: Sequence, position: int) -> None:
        """Ends a chunk there, for another request to start from, if it could not go back to it."""
        if self._target.retention.checkpoints:
            due = {*self._checkpoints_due[sequence.slot], CheckpointPosition(position, True)}
            self._checkpoints_due[sequence.slot] = sorted(due)

    def chunks(self, prefilling: list[Sequence], decoding_tokens: int) -> dict[Sequence, Feed]:
        """Returns what to prefill in a batch that holds so many tokens of running answers.

        `prefilling` is in turn. A chunk ends where a checkpoint is due, which is taken before the
        next chunk.
        """
        is_shared = bool(decoding_tokens) or len(prefilling) > 1
        free_tokens = self._batch_limit(is_shared) - decoding_tokens
        client = self.turns.take()
        prompts = [sequence for sequence in prefilling if sequence.request.client == client]
        oldest = prompts[0]
        order = sorted(prompts, key=self._urgency)
        owed_tokens = self._owed_tokens.pop(client, 0)
        if owed_tokens >= free_tokens:
            order.remove(oldest)
            order.insert(0, oldest)
        feeds = {}
        for sequence in order:
            if feed := self._chunk(sequence, free_tokens):
                feeds[sequence] = feed
                free_tokens -= len(feed.tokens)
                owed_tokens += -len(feed.tokens) if sequence is oldest else len(feed.tokens)
        if len(prompts) > 1:
            self._owed_tokens[client] = max(0, owed_tokens)
        return feeds | scored_feeds(self._target, feeds, decoding_tokens)

    def note_waiting(self, prefilling: list[Sequence]) -> None:
        clients = [sequence.request.client for sequence in prefilling]
        self.turns.update(clients)
        for client in self._owed_tokens.keys() - clients:
            del self._owed_tokens[client]

    def note_speed(self, width: int, seconds: float) -> None:
        if width >= _TILE_TOKENS and seconds > 0:
            self._tokens_per_second = width / seconds

    def uncached_tokens(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - len(self._target.cached[sequence.slot])

    def _urgency(self, sequence: Sequence) -> tuple[int, int]:
        return sequence.request.priority, self.uncached_tokens(sequence)

    def _chunk(self, sequence: Sequence, most_tokens: int) -> Feed | None:
        """A chunk is text, or else the cells of one tile."""
        start = len(self._target.cached[sequence.slot])
        tile = sequence.next_tile(start)
        due = self._checkpoints_due[sequence.slot]
        while due and due[0].tokens <= start and not (tile and tile.start < start):
            self._cache.checkpoint(sequence.slot, due.pop(0).is_opening)
        if most_tokens <= 0:
            return None
        self._cache.host_cache.shrink(sequence.slot)  # The context takes memory as it fills.
        if tile and tile.start <= start:
            end = min(start + most_tokens, tile.end) if tile.is_causal else tile.end
            return Feed(sequence.slot, sequence.cache_tokens[start:end], rows=0, tile=tile)
        end = min(start + most_tokens, tile.start if tile else len(sequence.tokens))
        if due:
            end = min(end, due[0].tokens)
        is_last = end == len(sequence.tokens)
        return Feed(sequence.slot, sequence.tokens[start:end], rows=int(is_last))

    def _batch_limit(self, is_shared: bool) -> int:
        if not is_shared:
            return self._target.batch_size
        tiles = int(self._tokens_per_second * _PAUSE_SECONDS) // _TILE_TOKENS
        return min(self._target.batch_size, max(tiles * _TILE_TOKENS, _MIN_CHUNK_TOKENS))
