"""Drafts a token a pass, with a multi-token-prediction (MTP) head or an EAGLE-3 head."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from spectune.runtime.draft import DraftToken, Outcome, Pass
from spectune.runtime.drafters import Drafter, Query, Traits
from spectune.runtime.drafters.batching import in_batches
from spectune.runtime.model import HeadFeed, HeadOutput, State, shared_prefix
from spectune.runtime.sampling.sequence import Sequence

if TYPE_CHECKING:  # Replay needs no llama.cpp.
    from spectune.runtime.backends.llama.heads.autoregressive import AutoregressiveHead

_ONE_PASS_TOKENS = 8
"""Up to here, a row of logits for every token is cheaper than a second pass."""


@dataclass(slots=True)
class _Progress:
    true: list[int] = field(default_factory=list)
    """Tokens of the text, each processed beside the target's own state."""
    ahead: list[int] = field(default_factory=list)
    """Draft tokens after those, beside the head's. Even a right one is processed again."""
    own_states: list[State] = field(default_factory=list)
    """The head's, after the last true token and after each draft token."""
    proposals: dict[int, DraftToken] = field(default_factory=dict)
    reported_to: int = 0


class AutoregressiveDrafter(Drafter):
    """Like a draft model, it catches up only when asked, and proposes in hindsight as it does."""

    def __init__(
        self, head: "AutoregressiveHead", clock: Callable[[], float], hindsight_tokens: int
    ) -> None:
        self.name = head.kind
        self.traits = Traits(
            runs_model=True, max_depth=head.max_depth, spec_type=f"draft-{head.kind}"
        )
        self._target = head.target
        self._head = head
        self._clock = clock
        self._hindsight_tokens = min(hindsight_tokens, head.target.max_rows)
        self._progress = [_Progress() for _ in head.target.cached]
        for slot in range(len(self._progress)):
            head.cut(slot, 0)

    def start(self, sequence: Sequence) -> None:
        self._progress[sequence.slot].reported_to = len(sequence.tokens) + 1

    def catch_up_tokens(self, sequence: Sequence) -> int | None:
        start = max(len(self._progress[sequence.slot].true), self._first_with_state(sequence.slot))
        return max(1, len(sequence.tokens) - start)

    def catch_up(self, sequence: Sequence, count: int, passes: list[Pass]) -> None:
        if not self._has_room:
            return
        count = min(count, self._rewind(sequence), self._target.batch_size)
        rows = count if count <= _ONE_PASS_TOKENS else 0
        if count:
            self._advance(sequence, count, rows, passes)

    def propose(self, queries: list[Query], passes: list[Pass]) -> list[DraftToken | None]:
        jobs = [self._answer(each.sequence, each.after, passes) for each in queries]
        return in_batches(jobs, partial(self._decode, passes), self._target.batch_size)

    def update(self, sequence: Sequence) -> list[Outcome]:
        progress, true = self._progress[sequence.slot], sequence.tokens
        if not progress.proposals:
            return []
        done, offset = len(progress.true), len(sequence.request.prompt)
        last = min(done + shared_prefix(progress.ahead, true[done:]), len(true) - 1)
        outcomes = [
            Outcome(at - offset, proposal, true[at])
            for at, proposal in sorted(progress.proposals.items())
            if progress.reported_to <= at <= last
        ]
        progress.reported_to = max(progress.reported_to, last + 1)
        self.keep(sequence.slot, done)
        return outcomes

    def finish(self, sequence: Sequence) -> None:
        self.keep(sequence.slot, len(sequence.tokens))

    def keep(self, slot: int, count: int) -> None:
        """Goes back to at most `count` true tokens, with no draft token after them."""
        progress = self._progress[slot]
        if progress.ahead or count < len(progress.true):
            self._head.cut(slot, min(count, len(progress.true)))
        del progress.true[count:]
        progress.ahead.clear()
        progress.own_states.clear()
        progress.proposals.clear()

    def _answer(
        self, sequence: Sequence, after: list[int], passes: list[Pass]
    ) -> Generator[HeadFeed, HeadOutput, DraftToken | None]:
        slot, progress, known = sequence.slot, self._progress[sequence.slot], len(sequence.tokens)
        if len(after) >= self._head.max_depth or not self._has_room:
            return None
        if not progress.own_states or len(progress.true) < known:
            if not (last := self._catch_up_to_rows(sequence, passes)):
                return None
            feed = self._true_feed(sequence, last, last)
            self._take(sequence, feed, (yield feed))
            progress.true += feed.tokens
        if (shared := shared_prefix(progress.ahead, after)) < len(after):
            if shared < len(progress.ahead):
                self._head.cut(slot, known + shared)
                del progress.ahead[shared:], progress.own_states[shared + 1 :]
            for at, token in enumerate(after[shared:], start=shared):
                feed = HeadFeed(slot, known + at, [token], progress.own_states[-1:], 1, at + 1)
                self._take(sequence, feed, (yield feed))
                progress.ahead.append(token)
        return progress.proposals[known + len(after)]

    def _catch_up_to_rows(self, sequence: Sequence, passes: list[Pass]) -> int:
        """Processes the tokens that need no row, in passes of their own. Returns how many do.

        None do if it has just come back from RAM, and the target has no state for it yet.
        """
        behind, reported_to = self._rewind(sequence), self._progress[sequence.slot].reported_to
        wanted = min(len(sequence.tokens) - reported_to + 1, self._hindsight_tokens)
        last = behind if behind <= _ONE_PASS_TOKENS else min(max(wanted, 1), behind)
        for left in range(behind - last, 0, -self._target.batch_size):
            if sequence.request.cancelled.is_set():
                return 0
            self._advance(sequence, min(left, self._target.batch_size), 0, passes)
        return last

    def _rewind(self, sequence: Sequence) -> int:
        """Returns how far behind it then is. The last true token is always processed again."""
        slot, text = sequence.slot, sequence.tokens
        for other, cached in enumerate(self._target.cached):
            # The caches are of one size, so what the target has let go of must go here too.
            if len(self._progress[other].true) > len(cached) + 1:
                self.keep(other, len(cached))
        self.keep(slot, len(text) - 1)
        true = self._progress[slot].true
        if len(true) < (first := self._first_with_state(slot)):
            self._head.cut(slot, 0)
            true += text[len(true) : first]
        return len(text) - len(true)

    def _first_with_state(self, slot: int) -> int:
        """The target keeps only so many states, and none from before a swap to RAM."""
        cached, states = len(self._target.cached[slot]), len(self._head.hidden.slots[slot])
        missing = cached - (min(states, 1) if self._head.shares_cache else states)
        return missing + 1 if missing else self._head.first_position

    @property
    def _has_room(self) -> bool:
        """A head that reads the target's cache must find free cells there, though it fills none.

        Any other has a cache of the target's size, in which slots share no cells.
        """
        target = self._target
        if self._head.shares_cache:
            return target.cells.held() + len(target.cached) <= target.size
        return target.cells.fit_unshared(target.size)

    def _advance(self, sequence: Sequence, count: int, rows: int, passes: list[Pass]) -> None:
        feed = self._true_feed(sequence, count, rows)
        self._decode(passes, [feed])
        self._progress[sequence.slot].true += feed.tokens

    def _true_feed(self, sequence: Sequence, count: int, rows: int) -> HeadFeed:
        slot, done = sequence.slot, len(self._progress[sequence.slot].true)
        behind = len(sequence.tokens) - done
        states = list(islice(reversed(self._head.hidden.slots[slot]), behind))[::-1]
        if not done:  # Nothing comes before the first token.
            states.insert(0, np.zeros(self._head.hidden.width, np.float32))
        return HeadFeed(slot, done, sequence.tokens[done : done + count], states[:count], rows)

    def _take(self, sequence: Sequence, feed: HeadFeed, output: HeadOutput) -> None:
        progress = self._progress[sequence.slot]
        for at, row in enumerate(output.rows, start=feed.position + 1):
            if at >= min(progress.reported_to, len(sequence.tokens)):
                progress.proposals[at] = row.proposal(self.name, sequence.sampler, at)
        progress.own_states += output.last_state

    def _decode(self, passes: list[Pass], feeds: list[HeadFeed]) -> list[HeadOutput]:
        started = self._clock()
        outputs = self._head.decode(feeds)
        width = sum(len(each.tokens) for each in feeds)
        passes.append(Pass(self.name, width, self._clock() - started, self._head.shapes.repeats))
        return outputs
