"""Drafts with a small model that shares the target's vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass, field

from spectune.runtime.model import Context, Feed, Row, shared_prefix
from spectune.runtime.prefixes import Prefixes
from spectune.runtime.sequence import Sequence
from spectune.runtime.step import DraftToken, Outcome, Pass


@dataclass(slots=True)
class _Progress:
    true_tokens: int
    """How much of the slot's cache is known to be the true text."""
    graded_to: int
    guesses: dict[int, DraftToken] = field(default_factory=dict)
    """By position, each made on the cached tokens before it."""


class ModelDrafter:
    """Reads nothing until it is asked, so a request that never uses it never pays for it.

    While it catches up it also guesses at the last `hindsight_tokens` of the output. Their truth
    is known, so they tell the tuner how drafting would have fared, for the price of a few rows.
    """

    def __init__(
        self,
        context: Context,
        clock: Callable[[], float],
        hindsight_tokens: int,
        ram_bytes: float = 0,
    ) -> None:
        self._context = context
        self._prefixes = Prefixes(context, ram_bytes)
        self._clock = clock
        self._hindsight_tokens = hindsight_tokens
        self._progress: dict[int, _Progress] = {}

    def start(self, sequence: Sequence) -> None:
        self._prefixes.claim(sequence.slot, sequence.tokens, self._progress)
        reusable = len(self._context.cached[sequence.slot])
        self._progress[sequence.slot] = _Progress(reusable, len(sequence.tokens) + 1)

    def backlog(self, sequence: Sequence) -> int | None:
        if len(sequence.tokens) > self._space(sequence.slot):
            return None
        return max(1, len(sequence.tokens) - self._progress[sequence.slot].true_tokens)

    def read(self, sequence: Sequence, count: int, passes: list[Pass]) -> None:
        slot, progress = sequence.slot, self._progress[sequence.slot]
        self._rewind(slot, progress.true_tokens)
        start = progress.true_tokens
        if chunk := sequence.tokens[start : min(start + count, self._space(slot))]:
            started = self._clock()
            self._decode(Feed(slot, chunk, 1))
            progress.true_tokens += len(chunk)
            passes.append(Pass(len(chunk), self._clock() - started))

    def guess(self, sequence: Sequence, after: list[int], passes: list[Pass]) -> DraftToken | None:
        slot, true = sequence.slot, sequence.tokens
        position = len(true) + len(after)
        if position > self._space(slot):
            return None
        progress, cached = self._progress[slot], self._context.cached[slot]
        usable = progress.true_tokens
        if usable == len(true):
            usable += shared_prefix(cached[usable:], after)
        self._rewind(slot, min(usable, position - 1))
        unread = true[len(cached) :] + after[max(0, len(cached) - len(true)) :]
        rows = min(len(unread), position - progress.graded_to + 1, self._hindsight_tokens)
        while unread and not sequence.request.cancelled.is_set():
            # The odd chunk goes first, so that the last one holds every row that is wanted.
            width = (len(unread) - 1) % self._context.batch_size + 1
            chunk, unread = unread[:width], unread[width:]
            wanted = 0 if unread else min(max(rows, 1), width)
            started = self._clock()
            found = self._decode(Feed(slot, chunk, wanted))
            for at, row in enumerate(found, start=position - wanted + 1):
                progress.guesses[at] = row.guess(sequence.sampler, at)
            progress.true_tokens = min(len(cached), len(true))
            passes.append(Pass(width, self._clock() - started))
        return progress.guesses.get(position)

    def grade(self, sequence: Sequence) -> list[Outcome]:
        progress, true = self._progress[sequence.slot], sequence.tokens
        if not progress.guesses:
            return []
        cached = self._context.cached[sequence.slot]
        progress.true_tokens = shared_prefix(cached, true, progress.true_tokens)
        last = min(progress.true_tokens, len(true) - 1)
        offset = len(sequence.request.prompt)
        graded = [
            Outcome(at - offset, guess, true[at])
            for at, guess in sorted(progress.guesses.items())
            if progress.graded_to <= at <= last
        ]
        progress.graded_to = max(progress.graded_to, last + 1)
        progress.guesses.clear()
        return graded

    def finish(self, sequence: Sequence) -> None:
        self._rewind(sequence.slot, self._progress[sequence.slot].true_tokens)
        del self._progress[sequence.slot]

    def _decode(self, feed: Feed) -> list[Row]:
        self._prefixes.make_room(len(feed.tokens), self._progress)
        return self._context.decode([feed])[0]

    def _rewind(self, slot: int, count: int) -> None:
        self._context.keep(slot, count)
        progress = self._progress[slot]
        progress.true_tokens = min(progress.true_tokens, len(self._context.cached[slot]))

    def _space(self, slot: int) -> int:
        cached = self._context.cached
        return self._context.size - sum(
            len(cached[each]) for each in self._progress if each != slot
        )
