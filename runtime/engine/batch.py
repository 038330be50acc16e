"""One request's part of a batch, from its feed to its `Round`."""

from dataclasses import dataclass
from typing import Self

from spectune.runtime.draft import NO_DRAFT, Draft, Outcome
from spectune.runtime.drafters.pool import DraftContext, Timings
from spectune.runtime.engine import scoring
from spectune.runtime.engine.verify import Verdict, verify
from spectune.runtime.model import Context, Feed, Logprob, Row
from spectune.runtime.request import FinishReason
from spectune.runtime.step import Round


@dataclass(slots=True)
class Entry:
    context: DraftContext
    feed: Feed
    depth: int
    draft: Draft = NO_DRAFT
    prefill_tokens: int = 0
    _known: int = 0
    _tokens: tuple[int, ...] = ()
    _finish_reason: FinishReason | None = None
    _outcomes: tuple[Outcome, ...] = ()
    _verdict: Verdict | None = None
    _prompt_logprobs: tuple[Logprob, ...] = ()
    _unseen_rows: list[Row] | None = None

    @classmethod
    def decoding(cls, context: DraftContext, draft: Draft) -> Self:
        sequence = context.sequence
        tokens = [sequence.tokens[-1], *[node.token for node in draft.nodes]]
        parents = () if draft.is_chain else (-1, *[parent + 1 for parent in draft.parents])
        context.chain_length = None if parents else len(draft.nodes)
        feed = Feed(sequence.slot, tokens, len(tokens), parents)
        return cls(context, feed, len(sequence.tokens) - 1, draft)

    def while_running(self, timings: Timings) -> None:
        left, self.context.meanwhile = self.context.meanwhile, []
        if left:
            self.context.timings = Timings(timings.clock)  # Time beside a pass is not charged.
        for work in left:
            work()
        self.context.timings = timings

    def accept(self, rows: list[Row], may_wait: bool) -> bool:
        """Does what the next draft depends on, and says whether the request goes on."""
        sequence = self.context.sequence
        self._known = len(sequence.tokens)
        if sequence.is_scoring:
            self._prompt_logprobs = scoring.score(sequence, rows)
            rows = rows[len(self._prompt_logprobs) :]
        if rows and not sequence.tokens_left:
            sequence.finish_reason = "length"
        self._verdict = verify(sequence, self.draft, rows)
        self._tokens = tuple(sequence.tokens[self._known :])
        self._finish_reason = sequence.finish_reason
        goes_on = not (sequence.finish_reason or self._verdict.error)
        skips, self.context.skips_lookups = self.context.skips_lookups, False
        if skips and goes_on:
            self.context.update(may_wait=True)
            return True
        may_wait = may_wait and goes_on and bool(rows) and rows[0].is_lasting
        self.context.update(may_wait)
        if may_wait:
            self._unseen_rows = rows
            return True
        self._outcomes = self.context.take_outcomes()
        if rows:
            self.context.show_logits(self._known, self.draft, rows, is_charged=True)
        return goes_on

    def roll_back(self, target: Context) -> None:
        sequence, path = self.context.sequence, self._verdict and self._verdict.path
        if self.feed.parents:
            target.follow(sequence.slot, path[-1] + 1 if path else 0)
        if self.draft.nodes:
            target.keep(sequence.slot, len(sequence.tokens) - 1)

    def report(self) -> Round:
        """Does the rest. The next batch may be running by now."""
        sequence, verdict = self.context.sequence, self._verdict or Verdict()
        if self._unseen_rows:
            self._outcomes = self.context.take_outcomes()
            self.context.show_logits(self._known, self.draft, self._unseen_rows, is_charged=False)
        text = sequence.read(self._known + len(self._tokens))
        return Round(
            request=sequence.request,
            depth=self.depth,
            prefill_tokens=self.prefill_tokens,
            draft=self.draft,
            path=tuple(verdict.path),
            index=self._known - len(sequence.request.prompt),
            tokens=self._tokens,
            text=text,
            finish_reason=self._finish_reason,
            outcomes=self._outcomes,
            is_pinned=self.context.is_pinned,
            logprobs=tuple(verdict.logprobs),
            prompt_logprobs=self._prompt_logprobs,
            stop_string=sequence.transcript.stop if self._finish_reason else None,
            error=verdict.error,
        )
