"""Drafts a block at a time, with DFlash or one of its variants."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from spectune.runtime.draft import DraftToken, Outcome, Pass
from spectune.runtime.drafters import Drafter, Query, Traits
from spectune.runtime.model import Anchor, Place, State
from spectune.runtime.sampling.sequence import Sequence
from spectune.runtime.shape import SETTLED

if TYPE_CHECKING:  # Replay needs no llama.cpp.
    from spectune.runtime.backends.llama.heads.block import BlockHead

_ONE_PASS_TOKENS = 32
"""Injecting up to so many counts as part of the block's pass. More are timed as a prefill."""


@dataclass(slots=True)
class _Progress:
    true: list[int] = field(default_factory=list)
    """The tokens whose states it has been given."""
    block: list[Place] | None = None
    known: int = 0
    """The length of the text that the block follows."""


class BlockDrafter(Drafter):
    """A step's first query pays for the block, and the rest read from it."""

    name = "dflash"

    def __init__(self, head: "BlockHead", clock: Callable[[], float]) -> None:
        depth = head.max_depth
        self.traits = Traits(
            runs_model=True, block_tokens=depth, max_depth=depth, spec_type="draft-dflash"
        )
        self._head = head
        self._target = head.target
        self._clock = clock
        self._progress = [_Progress() for _ in head.target.cached]
        for slot in range(len(self._progress)):
            head.cut(slot, 0)

    def catch_up_tokens(self, sequence: Sequence) -> int | None:
        behind = len(sequence.tokens) - 1 - len(self._progress[sequence.slot].true)
        return max(1, min(behind, len(self._head.hidden.slots[sequence.slot])))

    def catch_up(self, sequence: Sequence, count: int, passes: list[Pass]) -> None:
        self._run([sequence], count, self._head.max_depth, passes)

    def propose(self, queries: list[Query], passes: list[Pass]) -> list[DraftToken | None]:
        if fresh := [each for each in queries if self._progress[each.sequence.slot].block is None]:
            length = min(self._head.max_depth, max(each.length for each in fresh))
            blocks = self._run([each.sequence for each in fresh], self._target.size, length, passes)
            for each in fresh:
                progress = self._progress[each.sequence.slot]
                progress.block = blocks.get(each.sequence.slot, [])
                progress.known = len(each.sequence.tokens)
        return [self._proposal(each.sequence, each.after) for each in queries]

    def update(self, sequence: Sequence) -> list[Outcome]:
        progress, true, outcomes = self._progress[sequence.slot], sequence.tokens, []
        for at in range(progress.known, len(true)) if progress.block else ():
            if proposal := self._proposal(sequence, true[progress.known : at]):
                outcomes.append(Outcome(at - len(sequence.request.prompt), proposal, true[at]))
        progress.block = None
        return outcomes

    def finish(self, sequence: Sequence) -> None:
        self._progress[sequence.slot].block = None

    def keep(self, slot: int, count: int) -> None:
        true = self._progress[slot].true
        if count < len(true):
            self._head.cut(slot, count)
            del true[count:]

    def _proposal(self, sequence: Sequence, after: list[int]) -> DraftToken | None:
        progress = self._progress[sequence.slot]
        if not progress.block or len(after) >= len(progress.block):
            return None
        row_after, confidence = progress.block[len(after)]
        if not (row := row_after(after[-1] if after else -1)):
            return None
        proposal = row.proposal(self.name, sequence.sampler, progress.known + len(after))
        return proposal if confidence is None else proposal._replace(confidence=confidence)

    def _run(
        self, sequences: list[Sequence], most: int, length: int, passes: list[Pass]
    ) -> dict[int, list[Place]]:
        """Injects up to `most` states for each, and makes the blocks that follow them."""
        if not self._target.cells.fit_unshared(self._target.size):
            return {}  # The head's cache has the target's size, and its slots share no cells.
        started, runs, anchors = self._clock(), [], []
        for sequence in sequences:
            if states := self._waiting(sequence)[:most]:
                slot, true = sequence.slot, self._progress[sequence.slot].true
                runs.append((slot, len(true), states))
                true += sequence.tokens[len(true) : len(true) + len(states)]
                anchors.append(Anchor(slot, len(true), sequence.tokens[len(true)]))
        if not runs:
            return {}
        self._head.inject(runs)
        if (width := sum(len(states) for *_, states in runs)) > _ONE_PASS_TOKENS:
            passes.append(Pass(self.name, width, self._clock() - started, SETTLED))
            started, width = self._clock(), len(runs)
        blocks = self._head.blocks(anchors, length)
        # Injecting and drafting always take turns, so their changes of shape are in the curve.
        passes.append(Pass(self.name, width, self._clock() - started, SETTLED))
        return {each.slot: block for each, block in zip(anchors, blocks, strict=True)}

    def _waiting(self, sequence: Sequence) -> list[State]:
        """The states that it lacks, and at least the last. Without older ones, it starts afresh."""
        slot, cached = sequence.slot, len(sequence.tokens) - 1
        for other, tokens in enumerate(self._target.cached):
            # The caches are of one size, so what the target has let go of must go here too.
            self.keep(other, len(tokens) - (other == slot))
        true, states = self._progress[slot].true, self._head.hidden.slots[slot]
        if len(true) < (first := cached - len(states)):
            self._head.cut(slot, 0)
            true += sequence.tokens[len(true) : first]
        return list(islice(reversed(states), cached - len(true)))[::-1]
