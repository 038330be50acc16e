"""Which requests have room in the context, and how much of their prompts the next batch takes."""

from collections.abc import Iterable

from spectune.runtime.kvcache.checkpoints import Landmark, landmarks
from spectune.runtime.kvcache.manager import Prefixes
from spectune.runtime.model import Context, Feed
from spectune.runtime.sampling.sequence import Sequence

_PAUSE_SECONDS = 0.25
"""About how long a stream waits for its next token while another request's prompt is prefilled."""
_TILE_TOKENS = 64
"""The CPU's flash attention works in tiles of this many."""
_MIN_CHUNK_TOKENS = 2 * _TILE_TOKENS
"""A narrower batch prefills much less efficiently."""


class Schedule:
    """Any request may fill the context. When it is full the newest waits, and later goes on."""

    def __init__(self, target: Context, prefixes: Prefixes) -> None:
        self.running: list[Sequence] = []
        self.room = target.size
        """Tokens of context that no running request needs."""
        self._target = target
        self._prefixes = prefixes
        self._tokens_a_second = 0.0
        self._landmarks: dict[int, list[Landmark]] = {}

    @property
    def prefilling(self) -> list[Sequence]:
        """Those that have a prompt to prefill, or whose text was dropped while they waited."""
        return [each for each in self.running if not each.generated or self._uncached(each) > 1]

    def update(self, sequences: Iterable[Sequence]) -> None:
        """Takes every request, oldest first."""
        before = self.running
        sources = self._admit(sequences, before)
        if newcomers := [each for each in self.running if each not in before]:
            for sequence in newcomers:
                self._start(sequence, sources.get(sequence))
            self._admit(self.running, self.running)  # A copy may have failed.

    def chunks(self, width: int) -> dict[Sequence, Feed]:
        """What to prefill in a batch that holds `width` tokens of other requests' answers.

        The shortest prompt goes first, so that a side request does not wait for a long one. A chunk
        ends at a landmark, whose checkpoint is taken before the next.
        """
        limit = self._target.batch_size
        if width:
            paced = int(self._tokens_a_second * _PAUSE_SECONDS) // _TILE_TOKENS * _TILE_TOKENS
            limit = min(limit, max(paced, _MIN_CHUNK_TOKENS))
        feeds = {}
        for sequence in sorted(self.prefilling, key=self._uncached):
            start = len(self._target.cached[sequence.slot])
            end = min(start + limit - width, self._pass_landmarks(sequence, start))
            if chunk := sequence.tokens[start:end]:
                is_last = start + len(chunk) == len(sequence.tokens)
                feeds[sequence] = Feed(sequence.slot, chunk, int(is_last))
                width += len(chunk)
        return feeds

    def make_room(self, width: int) -> None:
        self._prefixes.make_room(width, self._busy())

    def note_prefill(self, width: int, seconds: float) -> None:
        if width >= _TILE_TOKENS and seconds > 0:
            self._tokens_a_second = width / seconds

    def _admit(self, sequences: Iterable[Sequence], before: list[Sequence]) -> dict[Sequence, int]:
        """Runs those that fit. Returns, for each that fits only as a copy, the slot to copy."""
        self.running, self.room = [], self._target.size
        going_on: set[int] = set()
        sources = {}
        for sequence in sequences:
            needed = len(sequence.tokens)
            if sequence in before:
                needed -= self._target.cells.common(sequence.slot, going_on)
            elif needed > self.room and not sequence.generated and not sequence.is_scoring:
                sources[sequence], saved = self._prefixes.best_source(sequence, going_on)
                needed -= saved
            if needed > self.room:
                continue
            self.running.append(sequence)
            self.room -= needed
            if sequence in before:
                going_on.add(sequence.slot)
        return sources

    def _start(self, sequence: Sequence, source: int | None) -> None:
        slot, tokens = sequence.slot, sequence.tokens
        fork = self._prefixes.claim(sequence, self._busy(), source)
        if sequence.is_scoring:  # The cache holds no logits, so what it lacks is read again.
            self._target.keep(slot, sequence.scored)
        self._landmarks[slot] = landmarks(self._target, slot, tokens, sequence.vocabulary, fork)

    def _pass_landmarks(self, sequence: Sequence, start: int) -> int:
        """Takes the checkpoint that is due at `start`, and returns where the next one is."""
        ahead = self._landmarks[sequence.slot]
        while ahead and ahead[0].tokens <= start:
            self._prefixes.checkpoint(sequence.slot, ahead.pop(0).is_opening)
        return ahead[0].tokens if ahead else len(sequence.tokens)

    def _uncached(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - len(self._target.cached[sequence.slot])

    def _busy(self) -> set[int]:
        return {each.slot for each in self.running}
