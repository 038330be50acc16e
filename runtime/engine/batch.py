"""One request's part of a batch, from its feed to its `Round`."""

from dataclasses import dataclass, field
from typing import Self

from spectune.runtime.draft import NO_DRAFT, Draft, Outcome
from spectune.runtime.drafters.running import RunningRequest
from spectune.runtime.engine import scoring
from spectune.runtime.engine.verify import Verdict, verify
from spectune.runtime.model import Context, Feed, Logprob, Row
from spectune.runtime.request import FinishReason
from spectune.runtime.step import Round


@dataclass(slots=True)
class BatchItem:
    running: RunningRequest
    feed: Feed
    depth: int
    """The request's tokens that were in the cache before the step."""
    draft: Draft = NO_DRAFT
    prefill_tokens: int = 0
    # The sequence may have gone on by the time of the report, so `accept` notes these.
    _known_tokens: int = 0
    _new_tokens: tuple[int, ...] = ()
    _finish_reason: FinishReason | None = None
    _verdict: Verdict = field(default_factory=Verdict)
    _prompt_logprobs: tuple[Logprob, ...] = ()
    _outcomes: tuple[Outcome, ...] = ()
    _deferred_rows: list[Row] | None = None

    @classmethod
    def decoding(cls, running: RunningRequest, draft: Draft) -> Self:
        """The feed is the last true token, and then the draft."""
        sequence = running.sequence
        tokens = [sequence.tokens[-1], *[node.token for node in draft.nodes]]
        parents: tuple[int, ...] = ()
        if not draft.is_chain:
            parents = (-1, *[parent + 1 for parent in draft.parents])
        running.note_draft(draft)
        feed = Feed(sequence.slot, tokens, rows=len(tokens), parents=parents)
        return cls(running, feed, depth=len(sequence.tokens) - 1, draft=draft)

    @property
    def has_ended(self) -> bool:
        return bool(self._finish_reason or self._verdict.error)

    def accept(self, rows: list[Row], *, may_defer: bool) -> None:
        """Verifies the draft, and has the drafters follow the text.

        With `may_defer`, whatever the next draft can do without is left for `report`.
        """
        sequence = self.running.sequence
        self._known_tokens = len(sequence.tokens)
        if sequence.is_scoring:
            self._prompt_logprobs = scoring.score(sequence, rows)
            rows = rows[len(self._prompt_logprobs) :]
        self._verdict = verify(sequence, self.draft, rows)
        self._new_tokens = tuple(sequence.tokens[self._known_tokens :])
        self._finish_reason = sequence.finish_reason

        if may_defer and not self.has_ended and rows and rows[0].is_lasting:
            self.running.update_drafters(defers_lookups=True)
            self._deferred_rows = rows
            return
        self.running.update_drafters(defers_lookups=False)
        self._outcomes = self.running.take_outcomes()
        if rows:
            self.running.show_logits(self._known_tokens, self.draft, rows, is_charged=True)

    def roll_back(self, target: Context) -> None:
        """Takes the draft's rejected tokens out of the target's cache."""
        sequence = self.running.sequence
        if self.feed.parents:
            path = self._verdict.path
            last_node = path[-1] if path else -1
            target.follow(sequence.slot, last_node + 1)
        if self.draft.nodes:
            target.keep(sequence.slot, len(sequence.tokens) - 1)

    def report(self) -> Round:
        """Does what was deferred, and detokenizes. The next batch may be running by now."""
        running = self.running
        sequence = running.sequence
        if rows := self._deferred_rows:
            self._outcomes = running.take_outcomes()
            running.show_logits(self._known_tokens, self.draft, rows, is_charged=False)
        text = sequence.read(self._known_tokens + len(self._new_tokens))
        return Round(
            request=sequence.request,
            depth=self.depth,
            prefill_tokens=self.prefill_tokens,
            draft=self.draft,
            path=tuple(self._verdict.path),
            index=self._known_tokens - len(sequence.request.prompt),
            tokens=self._new_tokens,
            text=text,
            finish_reason=self._finish_reason,
            outcomes=self._outcomes,
            is_pinned=running.is_pinned,
            logprobs=tuple(self._verdict.logprobs),
            prompt_logprobs=self._prompt_logprobs,
            stop_string=sequence.transcript.stop if self._finish_reason else None,
            error=self._verdict.error,
        )
