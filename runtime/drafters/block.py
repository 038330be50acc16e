"""Drafts a block at a time, with DFlash or one of its variants."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from spectune.runtime.draft import DraftToken, Outcome, Pass
from spectune.runtime.drafters import Query, Traits
from spectune.runtime.drafters.head import HeadDrafter
from spectune.runtime.model import Anchor, Place, State
from spectune.runtime.sampling.sequence import Sequence
from spectune.runtime.shape import SETTLED

if TYPE_CHECKING:  # Replay needs no llama.cpp.
    from spectune.runtime.backends.llama.heads.block import BlockHead

_ONE_PASS_TOKENS = 32
"""Injecting up to so many counts as part of the block's pass. More are timed as a prefill."""


@dataclass(slots=True)
class _Progress:
    true_tokens: list[int] = field(default_factory=list)
    """The tokens whose hidden states the head has been given."""
    block: list[Place] | None = None
    block_start: int = 0
    """The length of the text that the block follows."""


class BlockDrafter(HeadDrafter):
    """A step's first query pays for the block, and the rest read from it."""

    name = "dflash"

    def __init__(self, head: "BlockHead", clock: Callable[[], float]) -> None:
        super().__init__(head.target, head.hidden.slots, head.hidden.width)
        depth = head.max_depth
        self.traits = Traits(
            runs_model=True, block_tokens=depth, max_depth=depth, spec_type="draft-dflash"
        )
        self._head = head
        self._clock = clock
        self._progress = [_Progress() for _ in head.target.cached]
        for slot in range(len(self._progress)):
            head.cut(slot, 0)

    def catch_up_tokens(self, sequence: Sequence) -> int | None:
        tokens_behind = len(sequence.tokens) - 1 - len(self._progress[sequence.slot].true_tokens)
        kept_states = len(self._head.hidden.slots[sequence.slot])
        return max(1, min(tokens_behind, kept_states))

    def catch_up(self, sequence: Sequence, count: int, passes: list[Pass]) -> None:
        self._draft_blocks([sequence], passes, max_states=count, length=self._head.max_depth)

    def propose(self, queries: list[Query], passes: list[Pass]) -> list[DraftToken | None]:
        first_queries = [
            query for query in queries if self._progress[query.sequence.slot].block is None
        ]
        if first_queries:
            self._start_blocks(first_queries, passes)
        return [self._proposal(query.sequence, query.after) for query in queries]

    def update(self, sequence: Sequence) -> list[Outcome]:
        progress = self._progress[sequence.slot]
        text = sequence.tokens
        outcomes = []
        if progress.block:
            prompt_tokens = len(sequence.request.prompt)
            for position in range(progress.block_start, len(text)):
                proposal = self._proposal(sequence, text[progress.block_start : position])
                if proposal:
                    outcomes.append(Outcome(position - prompt_tokens, proposal, text[position]))
        progress.block = None
        return outcomes

    def finish(self, sequence: Sequence) -> None:
        super().finish(sequence)
        self._progress[sequence.slot].block = None

    def keep(self, slot: int, count: int) -> None:
        true_tokens = self._progress[slot].true_tokens
        if count < len(true_tokens):
            self._head.cut(slot, count)
            del true_tokens[count:]

    def _start_blocks(self, queries: list[Query], passes: list[Pass]) -> None:
        """Gives each request its block for this step, or an empty one if none can be drafted."""
        wanted_length = max(query.length for query in queries)
        length = min(self._head.max_depth, wanted_length)
        sequences = [query.sequence for query in queries]
        blocks = self._draft_blocks(sequences, passes, max_states=self._target.size, length=length)
        for sequence in sequences:
            progress = self._progress[sequence.slot]
            progress.block = blocks.get(sequence.slot, [])
            progress.block_start = len(sequence.tokens)

    def _proposal(self, sequence: Sequence, after: list[int]) -> DraftToken | None:
        progress = self._progress[sequence.slot]
        if not progress.block or len(after) >= len(progress.block):
            return None
        row_after, confidence = progress.block[len(after)]
        previous_token = after[-1] if after else -1
        row = row_after(previous_token)
        if not row:
            return None
        proposal = row.proposal(self.name, sequence.sampler, progress.block_start + len(after))
        return proposal if confidence is None else proposal._replace(confidence=confidence)

    def _draft_blocks(
        self, sequences: list[Sequence], passes: list[Pass], *, max_states: int, length: int
    ) -> dict[int, list[Place]]:
        """Injects up to `max_states` states for each sequence. Returns the next blocks, by slot."""
        if not self._make_room():
            return {}
        started_at = self._clock()
        injections = []
        anchors = []
        for sequence in sequences:
            states = self._missing_states(sequence)[:max_states]
            if not states:
                continue
            true_tokens = self._progress[sequence.slot].true_tokens
            start = len(true_tokens)
            injections.append((sequence.slot, start, states))
            true_tokens += sequence.tokens[start : start + len(states)]
            end = len(true_tokens)
            anchors.append(Anchor(sequence.slot, end, sequence.tokens[end]))
        if not injections:
            return {}

        self._head.inject(injections)
        width = sum(len(states) for _, _, states in injections)
        if width > _ONE_PASS_TOKENS:
            passes.append(Pass(self.name, width, self._clock() - started_at, SETTLED))
            started_at = self._clock()
            width = len(injections)
        blocks = self._head.blocks(anchors, length)
        # Injecting and drafting always take turns, so their changes of shape are in the curve.
        passes.append(Pass(self.name, width, self._clock() - started_at, SETTLED))
        return {anchor.slot: block for anchor, block in zip(anchors, blocks, strict=True)}

    def _missing_states(self, sequence: Sequence) -> list[State]:
        """Returns the target's hidden states that the head lacks, and at least the last one.

        If the target no longer has the older ones, the head starts afresh.
        """
        slot = sequence.slot
        for other_slot, cached in enumerate(self._target.cached):
            # The caches are of one size, so what the target has let go of must go here too.
            kept_tokens = len(cached) - 1 if other_slot == slot else len(cached)
            self.keep(other_slot, kept_tokens)
        true_tokens = self._progress[slot].true_tokens
        states = self._head.hidden.slots[slot]
        cached_tokens = len(sequence.tokens) - 1
        first_with_state = cached_tokens - len(states)
        if len(true_tokens) < first_with_state:
            self._head.cut(slot, 0)
            true_tokens += sequence.tokens[len(true_tokens) : first_with_state]
        newest_first = islice(reversed(states), cached_tokens - len(true_tokens))
        return list(newest_first)[::-1]
