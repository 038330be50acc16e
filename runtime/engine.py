"""The one decode loop. Plain decoding is an empty draft, and one request is a batch of one."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from spectune.runtime.drafters import Drafter
from spectune.runtime.errors import ContextOverflowError, RequestError
from spectune.runtime.model import Context, Feed, Row, Vocabulary, shared_prefix
from spectune.runtime.request import Request
from spectune.runtime.sequence import Sequence
from spectune.runtime.step import Draft, DrafterName, Guess, Pass, Plan, Round, Step
from spectune.runtime.verify import verify

MAX_DRAFT_TOKENS = 63
"""With the token before it, a draft then fills the rows of logits that a context sets aside."""


@dataclass(slots=True)
class Desk:
    """One request's drafters during one step: the engine's side of `step.Drafting`."""

    sequence: Sequence
    drafters: Mapping[DrafterName, Drafter]
    room: int
    passes: list[Pass]

    @property
    def request(self) -> Request:
        return self.sequence.request

    def backlog(self, drafter: DrafterName) -> int | None:
        return self.drafters[drafter].backlog(self.sequence) if drafter in self.drafters else None

    def read(self, drafter: DrafterName, count: int) -> None:
        self.drafters[drafter].read(self.sequence, count, self.passes)

    def guess(self, drafter: DrafterName, after: list[Guess]) -> Guess | None:
        if drafter not in self.drafters or len(after) >= self.room:
            return None
        tokens = [each.token for each in after]
        guess = self.drafters[drafter].guess(self.sequence, tokens, self.passes)
        # An end token is never worth a row: the row before it yields it anyway.
        return None if guess is None or self.sequence.vocabulary.is_end(guess.token) else guess


class Engine:
    def __init__(
        self,
        target: Context,
        vocabulary: Vocabulary,
        drafters: Mapping[DrafterName, Drafter],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.target = target
        self.vocabulary = vocabulary
        self.drafters = drafters
        self.clock = clock
        self.sequences: dict[Request, Sequence] = {}

    @property
    def has_free_slot(self) -> bool:
        return len(self.sequences) < len(self.target.cached)

    @property
    def load(self) -> list[Desk]:
        """The requests that the next step will draft for: none while a prompt is being read."""
        return [] if self._readers() else self._desks([])

    def check(self, request: Request) -> None:
        if not request.prompt:
            raise RequestError("The prompt is empty.")
        if len(request.prompt) >= self.target.size:
            raise ContextOverflowError(len(request.prompt), self.target.size)

    def add(self, request: Request) -> int:
        """Starts a request in the free slot that holds most of it. Returns the tokens reused."""
        self.check(request)
        prompt, cached = list(request.prompt), self.target.cached
        free = set(range(len(cached))) - {each.slot for each in self.sequences.values()}
        shared, slot = max((shared_prefix(cached[slot], prompt), slot) for slot in free)
        # The last token is read again even if it is cached, because its logits are not.
        self.target.keep(slot, min(shared, len(prompt) - 1))
        sequence = Sequence(request, slot, self.vocabulary, self.target.size)
        self.sequences[request] = sequence
        for drafter in self.drafters.values():
            drafter.start(sequence)
        return len(cached[slot])

    def remove(self, request: Request) -> None:
        sequence = self.sequences.pop(request)
        for drafter in self.drafters.values():
            drafter.finish(sequence)

    def step(self, plan: Plan) -> Step:
        """Drafts, verifies in one batch and rolls back; or reads the next chunk of a prompt."""
        if readers := self._readers():
            return self._prefill(readers[0], plan)
        passes: list[Pass] = []
        desks, depth = self._desks(passes), sum(map(len, self.target.cached))
        started = self.clock()
        drafts = [plan.rule.draft(desk) if desk.room else Draft() for desk in desks]
        drafted = self.clock()
        batch = list(zip((desk.sequence for desk in desks), drafts, strict=True))
        rows = self.target.decode([_feed(sequence, draft) for sequence, draft in batch])
        verified = self.clock()
        rounds = tuple(self._accept(*each, found) for each, found in zip(batch, rows, strict=True))
        phase_seconds = {
            "draft": drafted - started,
            "verify": verified - drafted,
            "accept": self.clock() - verified,
        }
        return Step(plan.arm, rounds, depth, tuple(passes), phase_seconds)

    def _readers(self) -> list[Sequence]:
        return [each for each in self.sequences.values() if not each.generated]

    def _desks(self, passes: list[Pass]) -> list[Desk]:
        target, sequences = self.target, self.sequences.values()
        rows = min(MAX_DRAFT_TOKENS + 1, target.size - sum(map(len, target.cached)))
        share = min(rows, target.batch_size) // max(1, len(sequences))
        return [
            Desk(each, self.drafters, max(0, min(share, each.tokens_left) - 1), passes)
            for each in sequences
        ]

    def _prefill(self, sequence: Sequence, plan: Plan) -> Step:
        started, depth = self.clock(), len(self.target.cached[sequence.slot])
        chunk = sequence.tokens[depth : depth + self.target.batch_size]
        is_last = depth + len(chunk) == len(sequence.tokens)
        (rows,) = self.target.decode([Feed(sequence.slot, chunk, int(is_last))])
        if is_last and not sequence.tokens_left:
            sequence.finish("length")
        round_ = self._accept(sequence, Draft(), rows, prefill_tokens=len(chunk))
        return Step(plan.arm, (round_,), depth, (), {"prefill": self.clock() - started})

    def _accept(
        self, sequence: Sequence, draft: Draft, rows: list[Row], prefill_tokens: int = 0
    ) -> Round:
        index, known, accepted, text = sequence.generated, len(sequence.tokens), 0, ""
        if rows and not sequence.finish_reason:
            accepted, text = verify(sequence, draft, rows)
            self.target.keep(sequence.slot, len(sequence.tokens) - 1)
        graded = [each for drafter in self.drafters.values() for each in drafter.grade(sequence)]
        if sequence.finish_reason:
            self.remove(sequence.request)
        return Round(
            request=sequence.request,
            prefill_tokens=prefill_tokens,
            draft=draft,
            accepted=accepted,
            index=index,
            tokens=tuple(sequence.tokens[known:]),
            text=text,
            finish_reason=sequence.finish_reason,
            graded=tuple(graded),
        )


def _feed(sequence: Sequence, draft: Draft) -> Feed:
    tokens = [sequence.tokens[-1], *(guess.token for guess in draft.guesses)]
    return Feed(sequence.slot, tokens, len(tokens))
