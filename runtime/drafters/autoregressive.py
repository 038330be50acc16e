"""Drafts a token a pass, with a multi-token-prediction (MTP) head or an EAGLE-3 head."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from spectune.runtime.draft import DraftToken, Outcome, Pass
from spectune.runtime.drafters import Query, Traits
from spectune.runtime.drafters.batching import in_batches
from spectune.runtime.drafters.head import HeadDrafter
from spectune.runtime.model import HeadFeed, HeadOutput, State, shared_prefix
from spectune.runtime.sampling.sequence import Sequence

if TYPE_CHECKING:  # Replay needs no llama.cpp.
    from spectune.runtime.backends.llama.heads.autoregressive import AutoregressiveHead

_ONE_PASS_TOKENS = 8
"""Up to here, a row of logits for every token is cheaper than a second pass."""


@dataclass(slots=True)
class _Progress:
    true_tokens: list[int] = field(default_factory=list)
    """The tokens of the text that the head has processed, each with the target's hidden state."""
    draft_tokens: list[int] = field(default_factory=list)
    """These follow, each with the head's hidden state. Even an accepted one is processed again."""
    head_states: list[State] = field(default_factory=list)
    """The head's hidden state after the last true token, and after each draft token."""
    proposals: dict[int, DraftToken] = field(default_factory=dict)
    """The key is the position in the text."""
    reported_to: int = 0
    """The first position whose outcome has not been returned."""


class AutoregressiveDrafter(HeadDrafter):
    """Like a draft model, it catches up only when asked, and proposes in hindsight as it does."""

    def __init__(
        self, head: "AutoregressiveHead", clock: Callable[[], float], hindsight_tokens: int
    ) -> None:
        super().__init__(head.target, head.hidden.slots, head.hidden.width)
        self.name = head.kind
        self.traits = Traits(
            runs_model=True, max_depth=head.max_depth, spec_type=f"draft-{head.kind}"
        )
        self._head = head
        self._clock = clock
        self._hindsight_tokens = min(hindsight_tokens, head.target.max_rows)
        self._progress = [_Progress() for _ in head.target.cached]
        for slot in range(len(self._progress)):
            head.cut(slot, 0)

    def start(self, sequence: Sequence) -> None:
        super().start(sequence)
        self._progress[sequence.slot].reported_to = len(sequence.tokens) + 1

    def catch_up_tokens(self, sequence: Sequence) -> int | None:
        processed_tokens = len(self._progress[sequence.slot].true_tokens)
        start = max(processed_tokens, self._first_with_state(sequence.slot))
        return max(1, len(sequence.tokens) - start)

    def catch_up(self, sequence: Sequence, count: int, passes: list[Pass]) -> None:
        if not self._make_room():
            return
        count = min(count, self._rewind(sequence), self._target.batch_size)
        rows = count if count <= _ONE_PASS_TOKENS else 0
        if count:
            self._advance(sequence, count, rows=rows, passes=passes)

    def propose(self, queries: list[Query], passes: list[Pass]) -> list[DraftToken | None]:
        jobs = [self._answer(query.sequence, query.after, passes) for query in queries]
        return in_batches(jobs, partial(self._decode, passes), self._target.batch_size)

    def update(self, sequence: Sequence) -> list[Outcome]:
        progress = self._progress[sequence.slot]
        if not progress.proposals:
            return []
        text = sequence.tokens
        processed_tokens = len(progress.true_tokens)
        accepted_tokens = shared_prefix(progress.draft_tokens, text[processed_tokens:])
        last_position = min(processed_tokens + accepted_tokens, len(text) - 1)
        prompt_tokens = len(sequence.request.prompt)
        outcomes = [
            Outcome(position - prompt_tokens, proposal, text[position])
            for position, proposal in sorted(progress.proposals.items())
            if progress.reported_to <= position <= last_position
        ]
        progress.reported_to = max(progress.reported_to, last_position + 1)
        self.keep(sequence.slot, processed_tokens)
        return outcomes

    def finish(self, sequence: Sequence) -> None:
        super().finish(sequence)
        self.keep(sequence.slot, len(sequence.tokens))

    def keep(self, slot: int, count: int) -> None:
        """Goes back to at most `count` true tokens, with no draft token after them."""
        progress = self._progress[slot]
        if progress.draft_tokens or count < len(progress.true_tokens):
            self._head.cut(slot, min(count, len(progress.true_tokens)))
        del progress.true_tokens[count:]
        progress.draft_tokens.clear()
        progress.head_states.clear()
        progress.proposals.clear()

    def _answer(
        self, sequence: Sequence, after: list[int], passes: list[Pass]
    ) -> Generator[HeadFeed, HeadOutput, DraftToken | None]:
        """Feeds the head what it lacks of the text and of `after`, and proposes the next token."""
        if len(after) >= self._head.max_depth or not self._make_room():
            return None
        slot = sequence.slot
        progress = self._progress[slot]
        text_tokens = len(sequence.tokens)

        if not progress.head_states or len(progress.true_tokens) < text_tokens:
            rows = self._catch_up_to_rows(sequence, passes)
            if not rows:
                return None
            feed = self._text_feed(sequence, count=rows, rows=rows)
            output = yield feed
            self._record_output(sequence, feed, output)
            progress.true_tokens += feed.tokens

        shared_tokens = shared_prefix(progress.draft_tokens, after)
        if shared_tokens < len(after):
            if shared_tokens < len(progress.draft_tokens):
                self._head.cut(slot, text_tokens + shared_tokens)
                del progress.draft_tokens[shared_tokens:]
                del progress.head_states[shared_tokens + 1 :]
            for index, token in enumerate(after[shared_tokens:], start=shared_tokens):
                states = progress.head_states[-1:]
                feed = HeadFeed(slot, text_tokens + index, [token], states, rows=1, depth=index + 1)
                output = yield feed
                self._record_output(sequence, feed, output)
                progress.draft_tokens.append(token)
        return progress.proposals[text_tokens + len(after)]

    def _catch_up_to_rows(self, sequence: Sequence, passes: list[Pass]) -> int:
        """Processes the tokens that need no row, in passes of their own. Returns how many do.

        None do if the request has just been swapped in, and the target has no state for it yet.
        """
        tokens_behind = self._rewind(sequence)
        if tokens_behind <= _ONE_PASS_TOKENS:
            return tokens_behind
        unreported_tokens = len(sequence.tokens) - self._progress[sequence.slot].reported_to + 1
        wanted_rows = min(unreported_tokens, self._hindsight_tokens)
        rows = min(max(wanted_rows, 1), tokens_behind)
        batch_size = self._target.batch_size
        for tokens_left in range(tokens_behind - rows, 0, -batch_size):
            if sequence.request.cancelled.is_set():
                return 0
            self._advance(sequence, min(tokens_left, batch_size), rows=0, passes=passes)
        return rows

    def _rewind(self, sequence: Sequence) -> int:
        """Drops the draft, and returns how many tokens of the text the head must then process.

        The last true token is always processed again.
        """
        slot = sequence.slot
        text = sequence.tokens
        for other_slot, cached in enumerate(self._target.cached):
            # The caches are of one size, so what the target has let go of must go here too.
            if len(self._progress[other_slot].true_tokens) > len(cached) + 1:
                self.keep(other_slot, len(cached))
        self.keep(slot, len(text) - 1)
        true_tokens = self._progress[slot].true_tokens
        first_position = self._first_with_state(slot)
        if len(true_tokens) < first_position:
            self._head.cut(slot, 0)
            true_tokens += text[len(true_tokens) : first_position]
        return len(text) - len(true_tokens)

    def _first_with_state(self, slot: int) -> int:
        """Returns the first position that the head can process with a hidden state of the target's.

        The target keeps only so many states, and fewer from before a swap.
        """
        usable_states = len(self._head.hidden.slots[slot])
        if self._head.shares_cache:
            usable_states = min(usable_states, 1)
        missing_states = len(self._target.cached[slot]) - usable_states
        return missing_states + 1 if missing_states else self._head.first_position

    def _make_room(self) -> bool:
        """A head that reads the target's cache must find free cells there, though it fills none."""
        target = self._target
        if self._head.shares_cache:
            return target.cells.held() + len(target.cached) <= target.size
        return super()._make_room()

    def _advance(self, sequence: Sequence, count: int, *, rows: int, passes: list[Pass]) -> None:
        feed = self._text_feed(sequence, count, rows)
        self._decode(passes, [feed])
        self._progress[sequence.slot].true_tokens += feed.tokens

    def _text_feed(self, sequence: Sequence, count: int, rows: int) -> HeadFeed:
        """Returns the next `count` tokens of the text, with the target's hidden states."""
        slot = sequence.slot
        position = len(self._progress[slot].true_tokens)
        tokens_behind = len(sequence.tokens) - position
        newest_first = islice(reversed(self._head.hidden.slots[slot]), tokens_behind)
        states = list(newest_first)[::-1]
        if not position:  # Nothing comes before the first token.
            states.insert(0, np.zeros(self._head.hidden.width, np.float32))
        tokens = sequence.tokens[position : position + count]
        return HeadFeed(slot, position, tokens, states[:count], rows)

    def _record_output(self, sequence: Sequence, feed: HeadFeed, output: HeadOutput) -> None:
        progress = self._progress[sequence.slot]
        for position, row in enumerate(output.rows, start=feed.position + 1):
            if position >= min(progress.reported_to, len(sequence.tokens)):
                progress.proposals[position] = row.proposal(self.name, sequence.sampler, position)
        progress.head_states += output.last_state

    def _decode(self, passes: list[Pass], feeds: list[HeadFeed]) -> list[HeadOutput]:
        started_at = self._clock()
        outputs = self._head.decode(feeds)
        width = sum(len(feed.tokens) for feed in feeds)
        seconds = self._clock() - started_at
        passes.append(Pass(self.name, width, seconds, self._head.shapes.repeats))
        return outputs
