"""Drafts with the multi-token-prediction (MTP) head inside the target."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from spectune.runtime.llama.context import LlamaContext
from spectune.runtime.llama.head import Head
from spectune.runtime.llama.hidden import HiddenStates, State
from spectune.runtime.model import shared_prefix
from spectune.runtime.sequence import Sequence
from spectune.runtime.step import DraftToken, Outcome, Pass

_ONE_PASS_TOKENS = 8
"""Up to here, a row of logits for every token is cheaper than a second pass."""


@dataclass(slots=True)
class _Progress:
    read: list[int] = field(default_factory=list)
    """True tokens, each read beside the target's own state."""
    ahead: list[int] = field(default_factory=list)
    """Guesses after those, read beside the head's. Even a right one has to be read again."""
    own_states: list[State] = field(default_factory=list)
    """The head's, after the last true token and after each guess."""
    guesses: dict[int, DraftToken] = field(default_factory=dict)
    graded_to: int = 0


class MtpDrafter:
    """As with a draft model, it reads nothing until asked, and guesses in hindsight as it does."""

    def __init__(
        self,
        target: LlamaContext,
        hidden: HiddenStates,
        head: Head,
        clock: Callable[[], float],
        hindsight_tokens: int,
    ) -> None:
        self._target = target
        self._hidden = hidden
        self._head = head
        self._clock = clock
        self._hindsight_tokens = hindsight_tokens
        self._progress = [_Progress() for _ in target.cached]
        for slot in range(len(target.cached)):
            head.cut(slot, 0)

    def start(self, sequence: Sequence) -> None:
        progress = self._progress[sequence.slot]
        self._cut(sequence.slot, shared_prefix(progress.read, sequence.tokens))
        progress.graded_to = len(sequence.tokens) + 1

    def backlog(self, sequence: Sequence) -> int | None:
        start = max(len(self._progress[sequence.slot].read), self._first_readable(sequence.slot))
        return max(1, len(sequence.tokens) - start)

    def read(self, sequence: Sequence, count: int, passes: list[Pass]) -> None:
        if (count := min(count, self._unread(sequence) - 1, self._target.batch_size)) > 0:
            self._read(sequence, count, 1, passes)
            self._progress[sequence.slot].guesses.clear()

    def guess(self, sequence: Sequence, after: list[int], passes: list[Pass]) -> DraftToken | None:
        progress, known = self._progress[sequence.slot], len(sequence.tokens)
        if not progress.own_states or len(progress.read) < known:
            self._catch_up(sequence, passes)
        if not progress.own_states:
            return None
        if (shared := shared_prefix(progress.ahead, after)) < len(after):
            if shared < len(progress.ahead):
                self._head.cut(sequence.slot, known + shared)
                del progress.ahead[shared:], progress.own_states[shared + 1 :]
            for token in after[shared:]:
                self._run(sequence, [token], progress.own_states[-1:], 1, passes)
                progress.ahead.append(token)
                progress.own_states.append(self._head.last_state())
        return progress.guesses[known + len(after)]

    def grade(self, sequence: Sequence) -> list[Outcome]:
        progress, true = self._progress[sequence.slot], sequence.tokens
        if not progress.guesses:
            return []
        read, offset = len(progress.read), len(sequence.request.prompt)
        last = min(read + shared_prefix(progress.ahead, true[read:]), len(true) - 1)
        graded = [
            Outcome(at - offset, guess, true[at])
            for at, guess in sorted(progress.guesses.items())
            if progress.graded_to <= at <= last
        ]
        progress.graded_to = max(progress.graded_to, last + 1)
        self._cut(sequence.slot, read)
        return graded

    def finish(self, sequence: Sequence) -> None:
        self._cut(sequence.slot, len(sequence.tokens))

    def _catch_up(self, sequence: Sequence, passes: list[Pass]) -> None:
        progress, unread = self._progress[sequence.slot], self._unread(sequence)
        if not unread:  # It has just come back from RAM, and the target has no state for it yet.
            return
        wanted = min(len(sequence.tokens) - progress.graded_to + 1, self._hindsight_tokens)
        last = unread if unread <= _ONE_PASS_TOKENS else min(max(wanted, 1), unread)
        for left in range(unread - last, 0, -self._target.batch_size):
            if sequence.request.cancelled.is_set():
                return
            self._read(sequence, min(left, self._target.batch_size), 0, passes)
        self._read(sequence, last, last, passes)
        progress.own_states.append(self._head.last_state())

    def _unread(self, sequence: Sequence) -> int:
        """Gets ready to read. The last true token is always read again."""
        slot, true = sequence.slot, sequence.tokens
        for other, cached in enumerate(self._target.cached):
            # The caches are of one size, so what the target has let go of must go here too.
            if len(self._progress[other].read) > len(cached) + 1:
                self._cut(other, len(cached))
        self._cut(slot, len(true) - 1)
        read = self._progress[slot].read
        if len(read) < (first := self._first_readable(slot)):
            self._head.cut(slot, 0)
            read[:] = true[:first]
        return len(true) - len(read)

    def _first_readable(self, slot: int) -> int:
        """The target keeps only so many states, and none from before a conversation was parked."""
        missing = len(self._target.cached[slot]) - len(self._hidden.slots[slot])
        return missing + 1 if missing else 0

    def _read(self, sequence: Sequence, count: int, rows: int, passes: list[Pass]) -> None:
        read = self._progress[sequence.slot].read
        tokens = sequence.tokens[len(read) : len(read) + count]
        behind = len(sequence.tokens) - len(read)
        states = list(islice(reversed(self._hidden.slots[sequence.slot]), behind))[::-1]
        if not read:  # Nothing comes before the first token.
            states.insert(0, np.zeros(self._head.width, np.float32))
        self._run(sequence, tokens, states[:count], rows, passes)
        read += tokens

    def _run(
        self,
        sequence: Sequence,
        tokens: list[int],
        states: list[State],
        rows: int,
        passes: list[Pass],
    ) -> None:
        progress, started = self._progress[sequence.slot], self._clock()
        position = len(progress.read) + len(progress.ahead)
        found = self._head.decode(sequence.slot, position, tokens, states, rows)
        for at, row in enumerate(found, start=position + len(tokens) - rows + 1):
            if at >= min(progress.graded_to, len(sequence.tokens)):
                progress.guesses[at] = row.guess(sequence.sampler, at)
        passes.append(Pass(len(tokens), self._clock() - started))

    def _cut(self, slot: int, count: int) -> None:
        """Back to at most `count` true tokens, with no guess after them."""
        progress = self._progress[slot]
        if progress.ahead or count < len(progress.read):
            self._head.cut(slot, min(count, len(progress.read)))
        del progress.read[count:]
        progress.ahead.clear()
        progress.own_states.clear()
        progress.guesses.clear()
