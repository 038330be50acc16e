"""Which requests have room in the context, and whether the next step prefills or decodes."""

from collections.abc import Collection
from typing import NamedTuple
from weakref import WeakSet

from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.runtime.engine.prefills import Prefills
from spectune.runtime.engine.turns import in_turn
from spectune.runtime.kvcache.claim import Claim
from spectune.runtime.kvcache.conversation import WORTH_KEEPING_TOKENS
from spectune.runtime.kvcache.manager import KVCacheManager
from spectune.runtime.model import Context, shared_prefix
from spectune.runtime.sampling.sequence import Sequence


class _Newcomer(NamedTuple):
    sequence: Sequence
    source: int | None
    """The slot to copy, if it fits only by sharing that one's cells."""


class Scheduler:
    """Any request may fill the context. When it is full the last in turn waits, and later goes on.

    A running request first waits for its claim on the cache, then prefills, and then decodes.
    """

    def __init__(self, target: Context, cache: KVCacheManager) -> None:
        self.running: list[Sequence] = []
        self.prefilling: list[Sequence] = []
        """Those with a prompt to prefill, or whose text was dropped while they waited."""
        self.decoding: list[Sequence] = []
        self.prefills = Prefills(target, cache)
        self._target = target
        self._cache = cache
        self._claims: dict[Sequence, Claim] = {}
        self._copied = WeakSet[Sequence]()
        """Those that have been admitted as a copy."""
        self._free_cells = target.size
        """The cells that no running request needs. Idle conversations may still be in them."""
        self._owed_seconds = 0.0
        """How long the answers may run by themselves, with drafts, before the next prefill."""

    @property
    def decodes_next(self) -> bool:
        if not self.prefilling:
            return bool(self.decoding)
        return self._owed_seconds > 0 and not self.prefills.turns.is_newcomer_next

    def update(self, sequences: Collection[Sequence]) -> None:
        """Decides which requests run, given all of them, oldest first."""
        ordered = in_turn(sequences)
        while newcomer := self._admit(ordered):
            sequence, source = newcomer
            self._claims[sequence] = self._cache.claim(sequence, source)
            if source is not None:
                self._copied.add(sequence)
        ready = [sequence for sequence in self.running if sequence not in self._claims]
        self.prefilling = [sequence for sequence in ready if self._prefills(sequence)]
        self.decoding = [sequence for sequence in ready if sequence not in self.prefilling]
        self.prefills.note_waiting(self.prefilling)
        if not (self.prefilling and self.decoding):
            self._owed_seconds = 0.0

    def note_prefill(self, width: int, seconds: float) -> None:
        """Answers and prompts share the time by their numbers, but prompts get at least half."""
        self.prefills.note_speed(width, seconds)
        share = min(1.0, len(self.decoding) / len(self.prefilling))
        self._owed_seconds += share * seconds

    def note_decode(self, seconds: float) -> None:
        self._owed_seconds -= seconds

    def draft_room(self) -> int:
        """Returns the most tokens that each request may draft.

        The shares are even, so that no mixture of rules can overfill the batch or the context.
        """
        free_rows = min(MAX_DRAFT_TOKENS + 1, self._target.batch_size) - len(self.decoding)
        share = min(free_rows, self._free_cells) // max(1, len(self.decoding))
        return min(share, self._target.max_rows - 1)

    def _admit(self, sequences: list[Sequence]) -> _Newcomer | None:
        """Runs those that fit, but only one new one: the next may do better to wait for that."""
        self._start_claimed()
        running_before = self.running
        self.running = []
        self._free_cells = self._target.size
        settled_slots: set[int] = set()
        newcomer = None
        for sequence in sequences:
            cells = len(sequence.tokens)
            source = None
            is_new = sequence not in running_before
            is_settled = not is_new and sequence not in self._claims
            if is_new and (newcomer or self._waits_for_a_prefill(sequence)):
                continue
            if is_settled:
                cells -= self._target.cells.common(sequence.slot, settled_slots)
            elif cells > self._free_cells and self._may_copy(sequence):
                source, saved_cells = self._cache.best_source(sequence, settled_slots)
                cells -= saved_cells
            if cells > self._free_cells:
                continue
            self.running.append(sequence)
            self._free_cells -= cells
            if is_settled:
                settled_slots.add(sequence.slot)
            if is_new:
                newcomer = _Newcomer(sequence, source)
        self._note_running()
        return newcomer

    def _may_copy(self, sequence: Sequence) -> bool:
        """One whose copy has turned out too large waits until it fits by itself."""
        has_failed = sequence in self._copied and sequence not in self._claims
        return _is_plain_prompt(sequence) and not has_failed

    def _waits_for_a_prefill(self, sequence: Sequence) -> bool:
        """Says whether a request ahead is about to cache more of its prompt than anything has."""
        if not (_is_plain_prompt(sequence) and sequence.may_reuse_cache):
            return False
        for leader in self.running:
            if leader.generated or leader.request.owner != sequence.request.owner:
                continue
            shared_tokens = shared_prefix(leader.cache_tokens, sequence.cache_tokens[:-1])
            is_claiming = leader in self._claims
            if not is_claiming and len(self._target.cached[leader.slot]) >= shared_tokens:
                continue
            if shared_tokens >= self._cache.known_tokens(sequence) + WORTH_KEEPING_TOKENS:
                if not is_claiming:
                    self.prefills.stop_at(leader, shared_tokens)
                return True
        return False

    def _start_claimed(self) -> None:
        for sequence in list(self._claims):
            if not self._cache.is_claiming(sequence.slot):
                self.prefills.start(sequence, self._claims.pop(sequence).fork_position)

    def _note_running(self) -> None:
        for sequence in self._claims.keys() - self.running:
            del self._claims[sequence]
        wanted_cells = sum(map(self.prefills.uncached_tokens, self.running))
        self._cache.note_running({sequence.slot for sequence in self.running}, wanted_cells)

    def _prefills(self, sequence: Sequence) -> bool:
        return not sequence.generated or self.prefills.uncached_tokens(sequence) > 1


def _is_plain_prompt(sequence: Sequence) -> bool:
    return not sequence.generated and not sequence.is_scoring
