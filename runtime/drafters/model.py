"""Drafts with a small model that shares the target's vocabulary."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial

from spectune.runtime.draft import DraftToken, Outcome, Pass
from spectune.runtime.drafters import Drafter, Query, Traits
from spectune.runtime.drafters.batching import in_batches
from spectune.runtime.kvcache.manager import Prefixes
from spectune.runtime.model import Context, Feed, Row, shared_prefix
from spectune.runtime.sampling.sequence import Sequence


@dataclass(slots=True)
class _Progress:
    true_tokens: int
    """How much of the slot's cache is known to be the true text."""
    reported_to: int
    """The first position whose outcome has not been returned."""
    proposals: dict[int, DraftToken] = field(default_factory=dict)
    """By position, each made on the cached tokens before it."""
    reserved: int = 0
    """How long the slot's cache will be when the present query is answered."""


class ModelDrafter(Drafter):
    """Processes nothing until it is asked, so a request that never uses it never pays for it.

    While it catches up it also proposes for the last `hindsight_tokens` of the output. Those are
    known already, so they tell the tuner how drafting would have fared, for a few rows of logits.
    """

    name = "model"
    traits = Traits(runs_model=True, spec_type="draft-simple")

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
        self._hindsight_tokens = min(hindsight_tokens, context.max_rows)
        self._progress: dict[int, _Progress] = {}

    def start(self, sequence: Sequence) -> None:
        self._prefixes.claim(sequence, self._progress)
        reusable = len(self._context.cached[sequence.slot])
        self._progress[sequence.slot] = _Progress(reusable, len(sequence.tokens) + 1)

    def catch_up_tokens(self, sequence: Sequence) -> int | None:
        if len(sequence.tokens) > self._space(sequence.slot):
            return None
        return max(1, len(sequence.tokens) - self._progress[sequence.slot].true_tokens)

    def catch_up(self, sequence: Sequence, count: int, passes: list[Pass]) -> None:
        slot, progress = sequence.slot, self._progress[sequence.slot]
        self._rewind(slot, progress.true_tokens)
        start = progress.true_tokens
        if chunk := sequence.tokens[start : min(start + count, self._space(slot))]:
            self._decode(passes, [], [Feed(slot, chunk, 1)])
            progress.true_tokens += len(chunk)

    def propose(self, queries: list[Query], passes: list[Pass]) -> list[DraftToken | None]:
        jobs = [self._answer(each.sequence, each.after, each.width) for each in queries]
        return in_batches(jobs, partial(self._decode, passes, queries), self._context.batch_size)

    def update(self, sequence: Sequence) -> list[Outcome]:
        progress, true = self._progress[sequence.slot], sequence.tokens
        if not progress.proposals:
            return []
        cached = self._context.cached[sequence.slot]
        progress.true_tokens = shared_prefix(cached, true, progress.true_tokens)
        last = min(progress.true_tokens, len(true) - 1)
        offset = len(sequence.request.prompt)
        outcomes = [
            Outcome(at - offset, proposal, true[at])
            for at, proposal in sorted(progress.proposals.items())
            if progress.reported_to <= at <= last
        ]
        progress.reported_to = max(progress.reported_to, last + 1)
        progress.proposals.clear()
        return outcomes

    def finish(self, sequence: Sequence) -> None:
        self._rewind(sequence.slot, self._progress[sequence.slot].true_tokens)
        del self._progress[sequence.slot]

    def _answer(
        self, sequence: Sequence, after: list[int], steady_width: int
    ) -> Generator[Feed, list[Row], DraftToken | None]:
        slot, true = sequence.slot, sequence.tokens
        position = len(true) + len(after)
        if position > self._space(slot):
            return None
        progress, cached = self._progress[slot], self._context.cached[slot]
        usable = progress.true_tokens
        if usable == len(true):
            usable += shared_prefix(cached[usable:], after)
        usable = min(usable, position - 1)
        rows = min(position - usable, position - progress.reported_to + 1, self._hindsight_tokens)
        rows, filled = max(rows, 1), 0
        if position - usable <= steady_width <= position and not self._context.is_recurrent:
            usable, filled = position - steady_width, steady_width  # With tokens it has seen.
        self._rewind(slot, usable)
        pending = true[len(cached) :] + after[max(0, len(cached) - len(true)) :]
        progress.reserved = position
        while pending and not sequence.request.cancelled.is_set():
            # The odd chunk goes first, so that the last one holds every row that is wanted.
            width = (len(pending) - 1) % self._context.batch_size + 1
            chunk, pending = pending[:width], pending[width:]
            wanted = 0 if pending else min(max(rows, filled), width)
            found = (yield Feed(slot, chunk, wanted))[-rows:]
            for at, row in enumerate(found, start=position - len(found) + 1):
                progress.proposals[at] = row.proposal(self.name, sequence.sampler, at)
            progress.true_tokens = min(len(cached), len(true))
        progress.reserved = 0
        return progress.proposals.get(position)

    def _decode(
        self, passes: list[Pass], queries: list[Query], feeds: list[Feed]
    ) -> list[list[Row]]:
        started, width = self._clock(), sum([len(each.tokens) for each in feeds])
        self._prefixes.make_room(width, self._progress)
        self._context.launch(feeds)
        try:
            for each in queries if self._context.is_async else ():
                if each.meanwhile:
                    each.meanwhile()
        finally:
            rows = self._context.collect()
        passes.append(Pass(self.name, width, self._clock() - started, self._context.repeats))
        return rows

    def _rewind(self, slot: int, count: int) -> None:
        self._context.keep(slot, count)
        progress = self._progress[slot]
        progress.true_tokens = min(progress.true_tokens, len(self._context.cached[slot]))

    def _space(self, slot: int) -> int:
        cached = self._context.cached
        space = self._context.size
        for other, progress in self._progress.items():
            if other != slot:
                space -= max(len(cached[other]), progress.reserved)
        return space
