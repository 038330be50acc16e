"""The one decode loop. Plain decoding is an empty draft, and one request is a batch of one."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from spectune.runtime.desk import Desk, Ledger
from spectune.runtime.drafters import Drafter
from spectune.runtime.errors import ContextOverflowError, RequestError
from spectune.runtime.model import Context, Feed, Row, Vocabulary
from spectune.runtime.prefixes import Prefixes
from spectune.runtime.request import Request
from spectune.runtime.schedule import Schedule
from spectune.runtime.sequence import Sequence
from spectune.runtime.step import Draft, DrafterName, Plan, Round, Step, fixed_draft
from spectune.runtime.verify import verify

MAX_DRAFT_TOKENS = 63
"""With the token before it, a draft then fills the rows of logits that a context sets aside."""


class _Entry(NamedTuple):
    """One request's part of a batch."""

    desk: Desk
    feed: Feed
    depth: int
    draft: Draft = Draft()
    prefill_tokens: int = 0


class Engine:
    def __init__(
        self,
        target: Context,
        vocabulary: Vocabulary,
        drafters: Mapping[DrafterName, Drafter],
        clock: Callable[[], float] = time.perf_counter,
        ram_bytes: float = 0,
    ) -> None:
        """`ram_bytes` is for the target's idle conversations."""
        self.target = target
        self.vocabulary = vocabulary
        self.drafters = drafters
        self.clock = clock
        self.sequences: dict[Request, Sequence] = {}
        self._crews: dict[Request, dict[DrafterName, Drafter]] = {}
        """Each request's drafters."""
        self._starts: dict[Request, Ledger] = {}
        """What the drafters spent on taking a request on, until a decoding step reports it."""
        self._prefixes = Prefixes(target, ram_bytes)
        self._schedule = Schedule(target, self._prefixes)

    @property
    def has_free_slot(self) -> bool:
        return len(self.sequences) < len(self.target.cached)

    @property
    def load(self) -> list[Desk]:
        """The requests that the next plan will draft for: none while a prompt is being read."""
        desks = [] if self._schedule.readers else self._desks(Ledger(self.clock))
        return [each for each in desks if not each.is_pinned]

    def check(self, request: Request) -> None:
        if not request.prompt:
            raise RequestError("The prompt is empty.")
        if len(request.prompt) >= self.target.size:
            raise ContextOverflowError(len(request.prompt), self.target.size)

    def add(self, request: Request, without: Collection[DrafterName] = ()) -> None:
        """Starts a request in a free slot, from as much of its prompt as is cached anywhere."""
        self.check(request)
        free = set(range(len(self.target.cached))) - {each.slot for each in self.sequences.values()}
        slot = self._prefixes.best_slot(free, list(request.prompt))
        sequence = Sequence(request, slot, self.vocabulary, self.target.size)
        is_pinned = self._is_pinned(request)
        self._crews[request] = {
            name: each
            for name, each in self.drafters.items()
            if name not in without and (name == "model" or not is_pinned)
        }
        ledger = self._starts[request] = Ledger(self.clock)
        for name, drafter in self._crews[request].items():
            started = self.clock()
            drafter.start(sequence)
            ledger.charge(name, started)
        self.sequences[request] = sequence
        self._schedule.update(self.sequences.values())

    def remove(self, request: Request) -> None:
        sequence = self.sequences.pop(request)
        self._starts.pop(request, None)
        for drafter in self._crews.pop(request).values():
            drafter.finish(sequence)
        self._schedule.update(self.sequences.values())

    def step(self, plan: Plan) -> Step:
        """Drafts, verifies in one batch and rolls back; or reads the next chunk of the prompts."""
        ledger, started = Ledger(self.clock), self.clock()
        desks, is_prefill = self._desks(ledger), bool(self._schedule.readers)
        batch = self._read(desks) if is_prefill else self._draft(desks, plan)
        drafted, width = self.clock(), sum(len(each.feed.tokens) for each in batch)
        self._schedule.make_room(width)
        depth = sum(map(len, self.target.cached))
        rows = self.target.decode([each.feed for each in batch])
        verified = self.clock()
        rounds = tuple(map(self._accept, batch, rows))
        # Only now, because rolling back can run the model, which would overwrite the rows.
        for entry, round_ in zip(batch, rounds, strict=True):
            self._roll_back(entry, round_)
        ended = self.clock()
        phases = {
            "draft": drafted - started,
            "verify": verified - drafted,
            "accept": ended - verified,
        }
        if is_prefill:
            phases = {"prefill": ended - started}
            self._schedule.note_reading(width, ended - started)
        aside_seconds = 0.0 if is_prefill else self._book_starts(ledger)
        for round_ in rounds:
            if round_.finish_reason or round_.error:
                self.remove(round_.request)
        self._schedule.update(self.sequences.values())
        spent = phases, ledger.seconds, ledger.grading_seconds, aside_seconds
        return Step(plan.arm, rounds, depth, tuple(ledger.passes), *spent)

    def _book_starts(self, ledger: Ledger) -> float:
        spent = [each for start in self._starts.values() for each in start.seconds.items()]
        self._starts.clear()
        for name, seconds in spent:
            ledger.seconds[name] += seconds
        return sum(seconds for _, seconds in spent)

    def _is_pinned(self, request: Request) -> bool:
        """With no draft model, a request's own length is only a limit on the plan's drafts."""
        pinned = request.pinned
        return pinned is not None and (not pinned.n_max or "model" in self.drafters)

    def _desks(self, ledger: Ledger) -> list[Desk]:
        running, target = self._schedule.running, self.target
        rows = min(MAX_DRAFT_TOKENS + 1, target.batch_size) - len(running)
        # Shared evenly, so that no mixture of rules can overfill the batch or the context.
        share = min(rows, self._schedule.room) // max(1, len(running))
        return [
            Desk(
                each,
                self._crews[each.request],
                min(share, each.request.pinned.n_max) if each.request.pinned else share,
                target.branches,
                self._is_pinned(each.request),
                ledger,
            )
            for each in running
        ]

    def _read(self, desks: list[Desk]) -> list[_Entry]:
        readers = self._schedule.readers
        batch = [self._entry(each, Draft()) for each in desks if each.sequence not in readers]
        chunks = self._schedule.chunks(len(batch))
        for desk in desks:
            if feed := chunks.get(desk.sequence):
                depth = len(self.target.cached[feed.slot])
                batch.append(_Entry(desk, feed, depth, prefill_tokens=len(feed.tokens)))
        return batch

    def _draft(self, desks: list[Desk], plan: Plan) -> list[_Entry]:
        batch = [
            self._entry(each, fixed_draft(each, pinned.n_max, pinned.p_min))
            for each in desks
            if each.is_pinned and (pinned := each.request.pinned)
        ]
        if load := [each for each in desks if not each.is_pinned]:
            width = len(desks) + sum(len(each.draft.nodes) for each in batch)
            batch += map(self._entry, load, plan.rule.draft(load, width))
        return batch

    def _entry(self, desk: Desk, draft: Draft) -> _Entry:
        sequence = desk.sequence
        tokens = [sequence.tokens[-1], *(guess.token for guess in draft.nodes)]
        parents = () if draft.is_chain else (-1, *(parent + 1 for parent in draft.parents))
        feed = Feed(sequence.slot, tokens, len(tokens), parents)
        return _Entry(desk, feed, len(sequence.tokens) - 1, draft)

    def _accept(self, entry: _Entry, rows: list[Row]) -> Round:
        sequence = entry.desk.sequence
        index, known = sequence.generated, len(sequence.tokens)
        if rows and not sequence.tokens_left:
            sequence.finish("length")
        verdict = verify(sequence, entry.draft, rows)
        return Round(
            request=sequence.request,
            depth=entry.depth,
            prefill_tokens=entry.prefill_tokens,
            draft=entry.draft,
            path=tuple(verdict.path),
            index=index,
            tokens=tuple(sequence.tokens[known:]),
            text=verdict.text,
            finish_reason=sequence.finish_reason,
            graded=entry.desk.grade(entry.draft, rows, known),
            is_pinned=entry.desk.is_pinned,
            logprobs=tuple(verdict.logprobs),
            stop_string=sequence.transcript.stop,
            error=verdict.error,
        )

    def _roll_back(self, entry: _Entry, round_: Round) -> None:
        sequence = entry.desk.sequence
        if entry.feed.parents:
            self.target.follow(sequence.slot, round_.path[-1] + 1 if round_.path else 0)
        if entry.draft.nodes:
            self.target.keep(sequence.slot, len(sequence.tokens) - 1)
