"""The one decode loop. Plain decoding is an empty draft, and one request is a batch of one."""

import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from spectune.runtime.draft import MAX_DRAFT_TOKENS, Draft
from spectune.runtime.draft_context import DraftContext, Timings, fixed_drafts
from spectune.runtime.drafters import Drafter, Traits
from spectune.runtime.errors import ContextOverflowError, RequestError
from spectune.runtime.model import Context, Feed, Row, Vocabulary
from spectune.runtime.plan import Plan
from spectune.runtime.prefixes import Prefixes
from spectune.runtime.request import Request
from spectune.runtime.schedule import Schedule
from spectune.runtime.sequence import Sequence
from spectune.runtime.step import Round, Step
from spectune.runtime.verify import verify


class _Entry(NamedTuple):
    """One request's part of a batch."""

    context: DraftContext
    feed: Feed
    depth: int
    draft: Draft = Draft()
    prefill_tokens: int = 0


class Engine:
    def __init__(
        self,
        target: Context,
        vocabulary: Vocabulary,
        drafters: Iterable[Drafter],
        clock: Callable[[], float] = time.perf_counter,
        ram_bytes: float = 0,
    ) -> None:
        """`ram_bytes` is for the target's idle conversations."""
        self.target = target
        self.vocabulary = vocabulary
        self.drafters = {each.name: each for each in drafters}
        self.clock = clock
        self.sequences: dict[Request, Sequence] = {}
        self._pinned_drafter = next((n for n, t in self.traits.items() if t.runs_model), "")
        self._drafters_of: dict[Request, dict[str, Drafter]] = {}
        self._starts = Timings(clock)
        """What the drafters spent on taking requests on, until a decoding step reports it."""
        self._ended_at: float | None = None
        self._prefixes = Prefixes(target, ram_bytes)
        self._schedule = Schedule(target, self._prefixes)

    @property
    def traits(self) -> dict[str, Traits]:
        return {name: each.traits for name, each in self.drafters.items()}

    @property
    def has_free_slot(self) -> bool:
        return len(self.sequences) < len(self.target.cached)

    @property
    def load(self) -> list[DraftContext]:
        """The requests that the next plan will draft for: none during a prefill."""
        contexts = [] if self._schedule.prefilling else self._contexts(Timings(self.clock))
        return [each for each in contexts if not each.is_pinned]

    def check(self, request: Request) -> None:
        if not request.prompt:
            raise RequestError("The prompt is empty.")
        if len(request.prompt) >= self.target.size:
            raise ContextOverflowError(len(request.prompt), self.target.size)

    def add(self, request: Request, without: Collection[str] = ()) -> None:
        """Starts a request in a free slot, from as much of its prompt as is cached anywhere."""
        self.check(request)
        free = set(range(len(self.target.cached))) - {each.slot for each in self.sequences.values()}
        slot = self._prefixes.best_slot(free, list(request.prompt))
        sequence = Sequence(request, slot, self.vocabulary, self.target.size)
        names = [self._pinned_drafter] if self._is_pinned(request) else list(self.drafters)
        self._drafters_of[request] = {n: self.drafters[n] for n in names if n and n not in without}
        for name, drafter in self._drafters_of[request].items():
            started = self.clock()
            drafter.start(sequence)
            self._starts.charge(name, started)
        self.sequences[request] = sequence
        self._schedule.update(self.sequences.values())
        self._ended_at = None  # Waiting for a request and finding its prefix are part of no step.

    def remove(self, request: Request) -> None:
        sequence = self.sequences.pop(request)
        for drafter in self._drafters_of.pop(request).values():
            drafter.finish(sequence)
        if not self.sequences:
            self._starts = Timings(self.clock)
        self._schedule.update(self.sequences.values())

    def step(self, plan: Plan) -> Step:
        """Drafts, verifies in one batch and rolls back; or prefills a chunk of the prompts."""
        started, is_prefill = self.clock(), bool(self._schedule.prefilling)
        timings = Timings(self.clock)
        if not is_prefill:
            timings, self._starts = self._starts, timings
        start_seconds, contexts = sum(timings.seconds.values()), self._contexts(timings)
        batch = self._prefill(contexts) if is_prefill else self._draft(contexts, plan)
        drafted, width = self.clock(), sum(len(each.feed.tokens) for each in batch)
        self._schedule.make_room(width)
        depth = sum(map(len, self.target.cached))
        rows = self.target.decode([each.feed for each in batch])
        verified = self.clock()
        rounds = self._commit(batch, rows)
        ended = self.clock()
        if is_prefill:
            phases = {"prefill": ended - started}
            self._schedule.note_prefill(width, ended - started)
        else:
            phases = {"draft": drafted - started, "verify": verified - drafted}
            phases["accept"] = ended - verified
        between_seconds = 0.0 if self._ended_at is None else started - self._ended_at
        self._ended_at = ended
        self._retire(rounds)
        spent = phases, timings.seconds, timings.update_seconds, start_seconds, between_seconds
        return Step(plan, rounds, depth, width, is_prefill, tuple(timings.passes), *spent)

    def _is_pinned(self, request: Request) -> bool:
        """With no draft model, a request's own length is only a limit on the plan's drafts."""
        pinned = request.pinned
        return pinned is not None and bool(not pinned.n_max or self._pinned_drafter)

    def _contexts(self, timings: Timings) -> list[DraftContext]:
        running, target = self._schedule.running, self.target
        rows = min(MAX_DRAFT_TOKENS + 1, target.batch_size) - len(running)
        # Shared evenly, so that no mixture of rules can overfill the batch or the context.
        share = min(rows, self._schedule.room) // max(1, len(running))
        return [
            DraftContext(
                each,
                self._drafters_of[each.request],
                room := min(share, each.request.pinned.n_max) if each.request.pinned else share,
                min(room, each.tokens_left - 1),
                target.branches,
                self._is_pinned(each.request),
                timings,
            )
            for each in running
        ]

    def _prefill(self, contexts: list[DraftContext]) -> list[_Entry]:
        prefilling = self._schedule.prefilling
        batch = [self._entry(each, Draft()) for each in contexts if each.sequence not in prefilling]
        chunks = self._schedule.chunks(len(batch))
        for context in contexts:
            if feed := chunks.get(context.sequence):
                depth = len(self.target.cached[feed.slot])
                batch.append(_Entry(context, feed, depth, prefill_tokens=len(feed.tokens)))
        return batch

    def _draft(self, contexts: list[DraftContext], plan: Plan) -> list[_Entry]:
        batch: list[_Entry] = []
        if pinned := [each for each in contexts if each.is_pinned]:
            limits = [(own.n_max, own.p_min) for each in pinned if (own := each.request.pinned)]
            batch += map(self._entry, pinned, fixed_drafts(self._pinned_drafter, pinned, limits))
        if load := [each for each in contexts if not each.is_pinned]:
            width = len(contexts) + sum(len(each.draft.nodes) for each in batch)
            batch += map(self._entry, load, plan.rule.draft(load, width))
        return batch

    def _commit(self, batch: list[_Entry], rows: list[list[Row]]) -> tuple[Round, ...]:
        rounds = tuple(map(self._accept, batch, rows))
        # Only now, because rolling back can run the model, which would overwrite the rows.
        for entry, round_ in zip(batch, rounds, strict=True):
            self._roll_back(entry, round_)
        return rounds

    def _retire(self, rounds: tuple[Round, ...]) -> None:
        for round_ in rounds:
            if round_.finish_reason or round_.error:
                self.remove(round_.request)
        self._schedule.update(self.sequences.values())

    def _entry(self, context: DraftContext, draft: Draft) -> _Entry:
        sequence = context.sequence
        tokens = [sequence.tokens[-1], *(node.token for node in draft.nodes)]
        parents = () if draft.is_chain else (-1, *(parent + 1 for parent in draft.parents))
        feed = Feed(sequence.slot, tokens, len(tokens), parents)
        return _Entry(context, feed, len(sequence.tokens) - 1, draft)

    def _accept(self, entry: _Entry, rows: list[Row]) -> Round:
        sequence = entry.context.sequence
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
            outcomes=entry.context.update(entry.draft, rows, known),
            is_pinned=entry.context.is_pinned,
            logprobs=tuple(verdict.logprobs),
            stop_string=sequence.transcript.stop,
            error=verdict.error,
        )

    def _roll_back(self, entry: _Entry, round_: Round) -> None:
        sequence = entry.context.sequence
        if entry.feed.parents:
            self.target.follow(sequence.slot, round_.path[-1] + 1 if round_.path else 0)
        if entry.draft.nodes:
            self.target.keep(sequence.slot, len(sequence.tokens) - 1)
