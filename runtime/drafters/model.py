"""Drafts with a small model that shares the target's vocabulary."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from functools import partial

from spectune.runtime.draft import DraftToken, Outcome, Pass
from spectune.runtime.drafters import Drafter, Query, Traits
from spectune.runtime.drafters.batching import in_batches
from spectune.runtime.kvcache.conversation import DrafterState
from spectune.runtime.model import Context, Feed, Row, shared_prefix
from spectune.runtime.retention import reach
from spectune.runtime.sampling.sequence import Sequence

RECENT_TOKENS = 512
"""The default for how much of a long text a draft model starts from."""
_OPENING_TOKENS = 4
"""These always stay, since attention rests on a text's first tokens (Xiao et al., 2023)."""
_MAX_BEHIND = 2
_MAX_HELD = 4
"""It starts afresh when it is so many times the recent tokens behind, or would hold so many."""


@dataclass(slots=True)
class _Slot:
    """Counts and positions here are in the draft model's text, unless they say otherwise."""

    is_running: bool = False
    skipped: int = 0
    """How many of the request's tokens its text leaves out, after the opening."""
    true_tokens: int = 0
    """How much of the slot's cache is known to be the true text."""
    reported_to: int = 0
    """The first position of the request whose outcome has not been returned."""
    proposals: dict[int, DraftToken] = field(default_factory=dict)
    """By position, each made on the cached tokens before it."""
    reserved_tokens: int = 0
    """How long the slot's cache will be when the present query is answered."""


class ModelDrafter(Drafter):
    """Processes nothing until it is asked, so a request that never uses it never pays for it.

    While it catches up it also proposes for the last `hindsight_tokens` of the output. Those are
    known already, so they tell the tuner how drafting would have fared, for a few rows of logits.

    Of a long text it reads only the end. So it is soon ready, its passes stay cheap at any depth,
    and it drafts beyond the length that it was trained for. Lookups copy from further back.
    """

    name = "model"
    traits = Traits(runs_model=True, spec_type="draft-simple")

    def __init__(
        self,
        context: Context,
        clock: Callable[[], float],
        hindsight_tokens: int,
        recent_tokens: int = RECENT_TOKENS,
    ) -> None:
        # A recurrent state cannot take back a wrong guess for nothing.
        self.traits = replace(self.traits, takes_guesses=not context.is_recurrent)
        self._context = context
        self._clock = clock
        self._hindsight_tokens = min(hindsight_tokens, context.max_rows)
        self._recent_tokens = recent_tokens
        self._slots = [_Slot() for _ in context.cached]
        for slot in range(len(self._slots)):
            context.keep(slot, 0)

    def start(self, sequence: Sequence) -> None:
        state = self._slots[sequence.slot]
        state.is_running = True
        state.reported_to = len(sequence.tokens) + 1

    def catch_up_tokens(self, sequence: Sequence) -> int | None:
        state = self._slots[sequence.slot]
        skipped = self._tokens_to_skip(sequence)
        length = len(sequence.tokens) - skipped
        if length > self._space(sequence.slot):
            return None
        return max(1, length - state.true_tokens) if skipped == state.skipped else length

    def catch_up(self, sequence: Sequence, count: int, passes: list[Pass]) -> None:
        slot = sequence.slot
        state = self._slots[slot]
        text = self._text_to_draft_from(sequence)
        self._roll_back(slot, state.true_tokens)
        end = min(state.true_tokens + count, self._space(slot))
        if chunk := text[state.true_tokens : end]:
            self._decode(passes, [], [Feed(slot, chunk, rows=1)])
            state.true_tokens += len(chunk)

    def propose(self, queries: list[Query], passes: list[Pass]) -> list[DraftToken | None]:
        jobs = [self._answer(query) for query in queries]
        return in_batches(jobs, partial(self._decode, passes, queries), self._context.batch_size)

    def update(self, sequence: Sequence) -> list[Outcome]:
        state = self._slots[sequence.slot]
        if not state.proposals:
            return []
        text = _abridged(sequence.tokens, state.skipped)
        cached = self._context.cached[sequence.slot]
        state.true_tokens = shared_prefix(cached, text, state.true_tokens)
        first_position = state.reported_to - state.skipped
        last_position = min(state.true_tokens, len(text) - 1)
        output_start = len(sequence.request.prompt) - state.skipped
        outcomes = [
            Outcome(position - output_start, proposal, text[position])
            for position, proposal in sorted(state.proposals.items())
            if first_position <= position <= last_position
        ]
        state.reported_to = max(state.reported_to, state.skipped + last_position + 1)
        state.proposals.clear()
        return outcomes

    def finish(self, sequence: Sequence) -> None:
        state = self._slots[sequence.slot]
        state.is_running = False
        state.reserved_tokens = 0
        self._drop_drafts(sequence.slot)

    def keep(self, slot: int, count: int) -> None:
        state = self._slots[slot]
        state.proposals.clear()
        if count <= _OPENING_TOKENS + state.skipped:
            state.skipped = 0
            count = min(count, _OPENING_TOKENS)
        self._roll_back(slot, min(count - state.skipped, state.true_tokens))

    def copy(self, source: int, slot: int, count: int) -> None:
        state = self._slots[slot]
        skipped = self._slots[source].skipped
        count = min(count - skipped, self._slots[source].true_tokens)
        count = reach(count, self._context.floor(source), [])
        if count > _OPENING_TOKENS and skipped + count > state.skipped + state.true_tokens:
            self._context.copy(source, slot, count)
            state.skipped = skipped
            state.true_tokens = len(self._context.cached[slot])

    def state_bytes(self, slot: int) -> int:
        return self._context.state_bytes(slot) if self._slots[slot].true_tokens else 0

    def save(self, slot: int) -> DrafterState | None:
        state = self._slots[slot]
        self._drop_drafts(slot)
        if not state.true_tokens:
            return None
        end = state.skipped + state.true_tokens
        return DrafterState(state.skipped, end, self._context.save(slot))

    def load(self, slot: int, state: DrafterState, tokens: list[int]) -> None:
        self.keep(slot, 0)
        if self._make_room(state.end - state.start):
            text = _abridged(tokens, state.start)[: state.end - state.start]
            self._context.load(slot, text, state.data)
            self._slots[slot].skipped = state.start
            self._slots[slot].true_tokens = len(self._context.cached[slot])

    def _tokens_to_skip(self, sequence: Sequence) -> int:
        state = self._slots[sequence.slot]
        length = len(sequence.tokens)
        recent_tokens = self._recent_tokens
        held_tokens = length - state.skipped
        is_far_behind = held_tokens - state.true_tokens > _MAX_BEHIND * recent_tokens
        is_too_long = held_tokens > min(_MAX_HELD * recent_tokens, self._space(sequence.slot))
        is_too_short = state.skipped and held_tokens < recent_tokens // 2  # After a fork.
        if not (is_far_behind or is_too_long or is_too_short):
            return state.skipped
        return length - recent_tokens if length > _MAX_BEHIND * recent_tokens else 0

    def _text_to_draft_from(self, sequence: Sequence) -> list[int]:
        state = self._slots[sequence.slot]
        skipped = self._tokens_to_skip(sequence)
        if skipped != state.skipped:
            self.keep(sequence.slot, 0)
            state.skipped = skipped
        return _abridged(sequence.tokens, skipped)

    def _answer(self, query: Query) -> Generator[Feed, list[Row], DraftToken | None]:
        """Brings the cache up to the query's position, and proposes the token there."""
        sequence = query.sequence
        slot = sequence.slot
        text = self._text_to_draft_from(sequence)
        position = len(text) + len(query.after)
        if position > self._space(slot):
            return None
        state = self._slots[slot]
        cached = self._context.cached[slot]
        known_tokens = self._known_tokens(query)
        if known_tokens == position and position in state.proposals:
            return state.proposals[position]
        reused_tokens = min(known_tokens, position - 1)  # The last is decoded, for its logits.
        unreported_tokens = state.skipped + position - state.reported_to + 1
        read_rows = min(position - reused_tokens, unreported_tokens, self._hindsight_tokens)
        read_rows = max(read_rows, 1)
        asked_rows = read_rows
        if position - reused_tokens <= query.width <= position and not self._context.is_recurrent:
            # It fills the pass out with tokens that it has seen, so that its shape stays the same.
            reused_tokens = position - query.width
            asked_rows = max(read_rows, query.width)
        self._roll_back(slot, reused_tokens)

        pending = text[len(cached) :] + query.after[max(0, len(cached) - len(text)) :]
        end = position
        has_room = position < self._space(slot) and asked_rows < self._context.max_rows
        if query.guess is not None and has_room:
            pending.append(query.guess)
            end += 1
            read_rows += 1
            asked_rows += 1
        state.reserved_tokens = end
        while pending and not sequence.request.cancelled.is_set():
            # The odd chunk goes first, so that the last one holds every row that is wanted.
            width = (len(pending) - 1) % self._context.batch_size + 1
            chunk = pending[:width]
            pending = pending[width:]
            rows = yield Feed(slot, chunk, rows=0 if pending else min(asked_rows, width))
            rows = rows[-read_rows:]
            for row_position, row in enumerate(rows, start=end - len(rows) + 1):
                proposal = row.proposal(self.name, sequence.sampler, state.skipped + row_position)
                state.proposals[row_position] = proposal
            state.true_tokens = min(len(cached), len(text))
        state.reserved_tokens = 0
        return state.proposals.get(position)

    def _known_tokens(self, query: Query) -> int:
        """Returns how much of the text, and then of the query's path, is in the cache."""
        slot = query.sequence.slot
        state = self._slots[slot]
        count = state.true_tokens
        if state.skipped + count == len(query.sequence.tokens):
            count += shared_prefix(self._context.cached[slot][count:], query.after)
        return count

    def _decode(
        self, passes: list[Pass], queries: list[Query], feeds: list[Feed]
    ) -> list[list[Row]]:
        def idle_work() -> None:
            for query in queries:
                if query.idle_work:
                    query.idle_work()

        started_at = self._clock()
        width = sum([len(feed.tokens) for feed in feeds])
        self._make_room(width)
        rows = self._context.decode(feeds, idle_work)
        passes.append(Pass(self.name, width, self._clock() - started_at, self._context.repeats))
        return rows

    def _make_room(self, cells: int) -> bool:
        """Its context may be smaller than the target's, so it may have to forget idle slots."""
        context = self._context
        while context.size - context.cells.held() < cells:
            idle_slots = [
                slot
                for slot, state in enumerate(self._slots)
                if context.cached[slot] and not state.is_running
            ]
            if not idle_slots:
                return False
            self.keep(idle_slots[0], 0)
        return True

    def _drop_drafts(self, slot: int) -> None:
        state = self._slots[slot]
        state.proposals.clear()
        self._roll_back(slot, state.true_tokens)

    def _roll_back(self, slot: int, count: int) -> None:
        self._context.keep(slot, count)
        state = self._slots[slot]
        state.true_tokens = min(state.true_tokens, len(self._context.cached[slot]))

    def _space(self, slot: int) -> int:
        """Returns the most tokens that the slot may hold beside the other running requests."""
        space = self._context.size
        for other, state in enumerate(self._slots):
            if other != slot and state.is_running:
                space -= max(len(self._context.cached[other]), state.reserved_tokens)
        return space


def _abridged(tokens: list[int], skipped: int) -> list[int]:
    if not skipped:
        return tokens
    return tokens[:_OPENING_TOKENS] + tokens[_OPENING_TOKENS + skipped :]
