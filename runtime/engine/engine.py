"""The one decode loop. Plain decoding is an empty draft, and one request is a batch of one."""

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from spectune.runtime.draft import MAX_DRAFT_TOKENS, NO_DRAFT
from spectune.runtime.drafters import Drafter, Traits
from spectune.runtime.drafters.pool import DraftContext, Timings, fixed_drafts
from spectune.runtime.engine import scoring
from spectune.runtime.engine.batch import Entry
from spectune.runtime.engine.pending_step import Flight
from spectune.runtime.engine.scheduler import Schedule
from spectune.runtime.errors import ContextOverflowError, RequestError
from spectune.runtime.kvcache.manager import Prefixes
from spectune.runtime.model import Context, Vocabulary
from spectune.runtime.plan import Plan
from spectune.runtime.request import Request
from spectune.runtime.sampling.sequence import Sequence
from spectune.runtime.step import Step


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
        self.faults: dict[Request, Exception] = {}
        """Requests whose own part of a step has raised, until the caller takes them out."""
        self._alone: list[Sequence] = []
        self._pinned_drafter = next((n for n, t in self.traits.items() if t.runs_model), "")
        self._contexts: dict[Sequence, DraftContext] = {}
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
    def is_prefilling(self) -> bool:
        return bool(self._schedule.prefilling)

    @property
    def load(self) -> list[DraftContext]:
        """The requests that the next plan will draft for: none during a prefill."""
        contexts = [] if self._schedule.prefilling else self._running(self._starts)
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
        slot = self._prefixes.best_slot(free, request)
        sequence = Sequence(request, slot, self.vocabulary, self.target.size)
        self.target.want_whole_rows(slot, sequence.needs_whole_rows)
        is_pinned = self._is_pinned(request)
        names = [self._pinned_drafter] if is_pinned else list(self.drafters)
        drafters = {name: self.drafters[name] for name in names if name and name not in without}
        self._contexts[sequence] = DraftContext(sequence, drafters, is_pinned, self._starts)
        self.sequences[request] = sequence
        for name, drafter in drafters.items():
            started = self.clock()
            drafter.start(sequence)
            self._starts.charge(name, started)
        self._schedule.update(self.sequences.values())
        self._ended_at = None  # Waiting for a request and finding its prefix are part of no step.

    def remove(self, request: Request) -> None:
        sequence = self.sequences.pop(request)
        for drafter in self._contexts.pop(sequence).drafters.values():
            try:
                drafter.finish(sequence)
            except Exception as error:
                self.faults.setdefault(request, error)
        if not self.sequences:
            self._starts = Timings(self.clock)
        self._alone = [each for each in self._alone if each is not sequence]
        self._schedule.update(self._alone or self.sequences.values())

    def recover(self) -> None:
        """After a step has raised. Its drafters may be anywhere, so the requests go on without."""
        for sequence, context in self._contexts.items():
            for drafter in context.drafters.values():
                with suppress(Exception):
                    drafter.finish(sequence)
            self._contexts[sequence] = DraftContext(sequence, {}, context.is_pinned, self._starts)
            if len(self.target.cached[sequence.slot]) >= len(sequence.tokens):
                self.target.keep(sequence.slot, 0)  # It holds a batch that was never verified.
        self._schedule.update(self._alone or self.sequences.values())
        self._ended_at = None

    def isolate(self, request: Request | None) -> None:
        """Sets all the other requests aside, until it is called with None."""
        self._alone = [self.sequences[request]] if request else []
        self._schedule.update(self._alone or self.sequences.values())

    def step(self, plan: Plan) -> Step:
        """One whole step. A `Pipeline` takes the same parts, and overlaps them."""
        flight = self.launch(plan)
        self.collect(flight)
        step = flight.report()
        if self.faults:
            raise self.faults.popitem()[1]
        return step

    def launch(self, plan: Plan) -> Flight:
        """Drafts, or takes a chunk of the prompts, and starts the target on that batch."""
        started, is_prefill, target = self.clock(), bool(self._schedule.prefilling), self.target
        timings = Timings(self.clock)
        if not is_prefill:
            timings, self._starts = self._starts, timings
        start_seconds, contexts = sum(timings.seconds.values()), self._running(timings)
        entries = self._prefill(contexts) if is_prefill else self._draft(contexts, plan)
        feeds = [each.feed for each in entries]
        width = sum([len(each.tokens) for each in feeds])
        self._schedule.make_room(width)
        depth, launched = sum(map(len, target.cached)), self.clock()
        target.launch(feeds)
        between_seconds = 0.0 if self._ended_at is None else started - self._ended_at
        shape = depth, width, target.repeats, is_prefill, target.is_async and not is_prefill
        seconds = start_seconds, between_seconds, [started, launched]
        return Flight(plan, entries, timings, *shape, *seconds, self.faults)

    def collect(self, flight: Flight) -> None:
        """Waits for the target, verifies each draft and rolls the rest back."""
        failed: dict[Request, Exception] = {}
        for entry in flight.entries:
            try:
                entry.while_running(flight.timings)
            except Exception as error:
                failed[entry.context.request] = error
        rows, ending = self.target.collect(), []
        flight.times.append(self.clock())
        for entry, own in zip(flight.entries, rows, strict=True):
            try:
                if not entry.accept(own, flight.overlaps):
                    ending.append(entry.context.request)
            except Exception as error:
                failed.setdefault(entry.context.request, error)
        # Only now, because rolling back can run the model, which would overwrite the rows.
        for entry in flight.entries:
            try:
                entry.roll_back(self.target)
            except Exception as error:
                failed.setdefault(entry.context.request, error)
        if failed:
            self.faults |= failed
            flight.entries = [each for each in flight.entries if each.context.request not in failed]
            ending = list(dict.fromkeys([*ending, *failed]))
            for request in failed:
                self.target.keep(self.sequences[request].slot, 0)
        self._ended_at = self.clock()
        flight.times.append(self._ended_at)
        if flight.is_prefill:
            self._schedule.note_prefill(flight.width, self._ended_at - flight.times[0])
        before = self._schedule.running
        for request in ending:
            self.remove(request)
        self._schedule.update(self._alone or self.sequences.values())
        flight.changes_load = before != self._schedule.running

    def _is_pinned(self, request: Request) -> bool:
        """With no draft model, a request's own length is only a limit on the plan's drafts."""
        pinned = request.pinned
        return pinned is not None and bool(not pinned.n_max or self._pinned_drafter)

    def _running(self, timings: Timings) -> list[DraftContext]:
        running, target = self._schedule.running, self.target
        rows = min(MAX_DRAFT_TOKENS + 1, target.batch_size) - len(running)
        # Shared evenly, so that no mixture of rules can overfill the batch or the context.
        share = min(min(rows, self._schedule.room) // max(1, len(running)), target.max_rows - 1)
        contexts = [self._contexts[each] for each in running]
        for each in contexts:
            pinned = each.sequence.request.pinned
            each.room = min(share, pinned.n_max) if pinned else share
            each.max_depth = min(each.room, each.sequence.tokens_left - 1)
            each.branches, each.timings = target.branches, timings
        return contexts

    def _prefill(self, contexts: list[DraftContext]) -> list[Entry]:
        prefilling = self._schedule.prefilling
        batch = [Entry.decoding(e, NO_DRAFT) for e in contexts if e.sequence not in prefilling]
        chunks = self._schedule.chunks(len(batch))
        chunks |= scoring.feeds(self.target, chunks, len(batch))
        for context in contexts:
            if feed := chunks.get(context.sequence):
                depth = len(self.target.cached[feed.slot])
                batch.append(Entry(context, feed, depth, prefill_tokens=len(feed.tokens)))
        return batch

    def _draft(self, contexts: list[DraftContext], plan: Plan) -> list[Entry]:
        batch: list[Entry] = []
        load, width = [each for each in contexts if not each.is_pinned], len(contexts)
        if len(load) < len(contexts):
            pinned = [each for each in contexts if each.is_pinned]
            limits = [(own.n_max, own.p_min) for each in pinned if (own := each.request.pinned)]
            batch += map(Entry.decoding, pinned, fixed_drafts(self._pinned_drafter, pinned, limits))
            width += sum(len(each.draft.nodes) for each in batch)
        if load:
            batch += map(Entry.decoding, load, plan.rule.draft(load, width))
        return batch
