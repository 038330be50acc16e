"""The one decode loop. Plain decoding is an empty draft, and one request is a batch of one."""

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from spectune.runtime.draft import NO_DRAFT, Work
from spectune.runtime.drafters import Drafter, Traits
from spectune.runtime.drafters.pool import DrafterPool
from spectune.runtime.drafters.running import RunningRequest
from spectune.runtime.engine.batch import BatchItem
from spectune.runtime.engine.pending_step import PendingStep
from spectune.runtime.engine.scheduler import Scheduler
from spectune.runtime.engine.timer import PhaseTimer
from spectune.runtime.errors import ContextOverflowError, RequestError
from spectune.runtime.kvcache.disk import Disk
from spectune.runtime.kvcache.manager import KVCacheManager
from spectune.runtime.model import Context, Row, Vocabulary
from spectune.runtime.plan import Plan, RequestView
from spectune.runtime.request import Request
from spectune.runtime.sampling.sequence import Sequence

_MOVING_SHARE = 0.25
"""Between two steps, the cache may copy for this share of the first one's time."""
_MOVING_SECONDS = 0.01
"""With no step to run it copies for so long, and then new requests get a look."""


class Engine:
    """Holds the requests, and runs one step of them all. A `Pipeline` says when."""

    def __init__(
        self,
        target: Context,
        vocabulary: Vocabulary,
        drafters: Iterable[Drafter],
        clock: Callable[[], float] = time.perf_counter,
        ram_bytes: float = 0,
        disk: Disk | None = None,
        spare_slots: int = 0,
    ) -> None:
        """Idle conversations may take `ram_bytes` outside the contexts.

        The target's last `spare_slots` are for a client that would otherwise wait for others.
        """
        self.parallel = len(target.cached) - spare_slots
        self.target = target
        self.vocabulary = vocabulary
        self.drafters = {drafter.name: drafter for drafter in drafters}
        self.clock = clock
        self.sequences: dict[Request, Sequence] = {}
        self.cache = KVCacheManager(target, self.drafters, ram_bytes, disk, spare_slots)
        self._pool = DrafterPool(self.drafters, clock)
        self._scheduler = Scheduler(target, self.cache)
        self._isolated: Request | None = None
        self._last_step_ended_at: float | None = None
        self._last_step_seconds = 0.0

    @property
    def traits(self) -> dict[str, Traits]:
        return {name: drafter.traits for name, drafter in self.drafters.items()}

    @property
    def free_slots(self) -> set[int]:
        taken = {sequence.slot for sequence in self.sequences.values()}
        return set(range(len(self.target.cached))).difference(taken, self.cache.reserved_slots)

    @property
    def has_free_slot(self) -> bool:
        return len(self.sequences) + len(self.cache.reserved_slots) < self.parallel

    def has_room_for(self, request: Request) -> bool:
        """A spare slot is for a client with nothing running, or with nothing as urgent."""
        if self.has_free_slot:
            return True
        is_first_in_turn = all(
            running.client != request.client or running.priority > request.priority
            for running in self.sequences
        )
        return is_first_in_turn and bool(self.free_slots)

    def requests_of(self, client: str) -> int:
        return sum(request.client == client for request in self.sequences)

    @property
    def can_step(self) -> bool:
        """Whether any request is ready for a pass. All may be waiting for `move_conversations`."""
        return bool(self._scheduler.prefilling or self._scheduler.decoding)

    @property
    def is_prefilling(self) -> bool:
        """Whether there are requests, and the next step will not be one with drafts."""
        return bool(self.sequences) and not self._scheduler.decodes_next

    @property
    def has_moves(self) -> bool:
        """Whether `move_conversations` has work. No chore comes before a first step."""
        is_chores_turn = self._last_step_ended_at is not None or not self.sequences
        return self.cache.is_awaited or (self.cache.has_chores and is_chores_turn)

    def tuned_requests(self) -> list[RequestView]:
        """Returns the requests that the next plan will draft for. A prefill has none."""
        if self.is_prefilling:
            return []
        return [running for running in self._decoding_requests() if not running.is_pinned]

    def move_conversations(self) -> None:
        """Gives the cache's copies a turn. They wait for a disk only if that delays no answer."""
        seconds = _MOVING_SHARE * self._last_step_seconds if self.can_step else _MOVING_SECONDS
        may_wait = not self.can_step or (self.cache.is_awaited and not self._scheduler.decoding)
        self._last_step_ended_at = None
        try:
            self.cache.work(self.clock, seconds, may_wait=may_wait)
        finally:
            self._reschedule()

    def step(self, plan: Plan, *, idle_work: Work, is_overlapped: bool) -> PendingStep:
        """Runs one pass of the target, and calls `idle_work` once that has been launched."""
        pending = self._begin(plan, is_overlapped)
        with pending.timer.phase("draft"):
            if pending.is_prefill:
                self._add_prefill_chunks(pending)
            else:
                self._add_drafts(pending)
            self._make_room(pending)
        with pending.timer.phase("verify"):
            rows = self._run_target(pending, idle_work)
        with pending.timer.phase("accept"):
            self._accept(pending, rows)
            self._roll_back(pending)
        self._finish(pending)
        return pending

    def check(self, request: Request) -> None:
        if not request.prompt:
            raise RequestError("The prompt is empty.")
        if len(request.prompt) >= self.target.size:
            raise ContextOverflowError(len(request.prompt), self.target.size)

    def add(self, request: Request, without: Collection[str] = ()) -> None:
        """Starts a request in a free slot, with every drafter but those named in `without`."""
        self.check(request)
        usual_slots = self.free_slots.intersection(range(self.parallel))
        slot = self.cache.best_slot(usual_slots or self.free_slots, request)
        sequence = Sequence(request, slot, self.vocabulary, self.target.size)
        self.target.want_whole_rows(slot, sequence.needs_whole_rows)
        self.sequences[request] = sequence
        self._pool.start(sequence, without)
        self._reschedule()
        # Waiting for a request and finding its prefix are part of no step.
        self._last_step_ended_at = None

    def remove(self, request: Request) -> None:
        """The request is gone even if a drafter raises as it lets go."""
        del self.sequences[request]
        try:
            self._pool.finish(request)
        finally:
            self._reschedule()

    def recover(self) -> None:
        """Call it after a step has raised. Drafters may be in any state, so requests lose them."""
        self._scheduler.update([])  # Each request claims its slot afresh.
        for request, sequence in self.sequences.items():
            with suppress(Exception):
                self._pool[request].drop_drafters()
            holds_unverified_batch = len(self.target.cached[sequence.slot]) >= len(sequence.tokens)
            if holds_unverified_batch:
                self.target.keep(sequence.slot, 0)
        self._reschedule()
        self._last_step_ended_at = None

    def isolate(self, request: Request | None) -> None:
        """Sets all the other requests aside, until that one ends or this is called with None."""
        self._isolated = request
        self._reschedule()

    def _begin(self, plan: Plan, is_overlapped: bool) -> PendingStep:
        timer = PhaseTimer(self.clock)
        is_prefill = self.is_prefilling
        between_seconds = 0.0
        if self._last_step_ended_at is not None:
            between_seconds = timer.started_at - self._last_step_ended_at
        return PendingStep(
            plan=plan,
            is_prefill=is_prefill,
            is_overlapped=is_overlapped,
            timer=timer,
            timings=self._pool.stopwatch.begin_step(is_prefill),
            between_seconds=between_seconds,
        )

    def _add_prefill_chunks(self, pending: PendingStep) -> None:
        """Each request that is already answering gets one token beside them, with no draft."""
        scheduler = self._scheduler
        for running in self._decoding_requests():
            pending.items.append(BatchItem.decoding(running, NO_DRAFT))
        chunks = scheduler.prefills.chunks(scheduler.prefilling, len(pending.items))
        for sequence in scheduler.prefilling:
            if feed := chunks.get(sequence):
                running = self._pool[sequence.request]
                depth = len(self.target.cached[feed.slot])
                item = BatchItem(running, feed, depth, prefill_tokens=len(feed.tokens))
                pending.items.append(item)

    def _add_drafts(self, pending: PendingStep) -> None:
        """Requests that pin their own setting go first, and the plan's rule drafts for the rest."""
        requests = self._decoding_requests()
        width = len(requests)
        if pinned := [running for running in requests if running.is_pinned]:
            drafts = self._pool.pinned_drafts(pinned)
            pending.items += map(BatchItem.decoding, pinned, drafts)
            width += sum(len(draft.nodes) for draft in drafts)
        if tuned := [running for running in requests if not running.is_pinned]:
            decision = pending.plan.rule.decide(tuned, self._pool, width)
            pending.items += map(BatchItem.decoding, tuned, decision.drafts)
            pending.idle_work = decision.idle_work

    def _make_room(self, pending: PendingStep) -> None:
        pending.width = sum([len(item.feed.tokens) for item in pending.items])
        self.cache.make_room(pending.width)
        pending.depth = sum([item.depth for item in pending.items])

    def _run_target(self, pending: PendingStep, idle_work: Work) -> list[list[Row]]:
        self.target.launch([item.feed for item in pending.items])
        pending.repeats = self.target.repeats
        try:
            idle_work()
            self._pool.stopwatch.run_uncharged(pending.idle_work)
        except Exception as error:  # The pass is still verified, so that no request loses work.
            pending.idle_work_error = error
        return self.target.collect()

    def _accept(self, pending: PendingStep, rows: list[list[Row]]) -> None:
        for item, item_rows in zip(pending.items, rows, strict=True):
            try:
                item.accept(item_rows, may_defer=pending.is_overlapped)
            except Exception as error:
                pending.failures[item.running.request] = error

    def _roll_back(self, pending: PendingStep) -> None:
        """This waits for every request's `accept`: it can run the model, which overwrites rows."""
        for item in pending.items:
            try:
                item.roll_back(self.target)
            except Exception as error:
                pending.failures.setdefault(item.running.request, error)
        for request in pending.failures:
            self.target.keep(self.sequences[request].slot, 0)

    def _finish(self, pending: PendingStep) -> None:
        """Removes the requests that have ended or failed, which may let others run."""
        self._last_step_ended_at = pending.timer.ended_at
        self._last_step_seconds = pending.timer.seconds
        if pending.is_prefill:
            self._scheduler.note_prefill(pending.width, pending.timer.seconds)
        else:
            self._scheduler.note_decode(pending.timer.seconds)
        decoding_before = self._scheduler.decoding
        for item in pending.items:
            request = item.running.request
            if item.has_ended or request in pending.failures:
                del self.sequences[request]
                try:
                    self._pool.finish(request)
                except Exception as error:
                    pending.failures.setdefault(request, error)
        self._reschedule()
        pending.changes_requests = decoding_before != self._scheduler.decoding or self.is_prefilling

    def _decoding_requests(self) -> list[RunningRequest]:
        """Returns them with this step's limits on their drafts."""
        room = self._scheduler.draft_room()
        branches = self.target.branches
        requests = [self._pool[sequence.request] for sequence in self._scheduler.decoding]
        for running in requests:
            running.limit_draft(room, branches)
        return requests

    def _reschedule(self) -> None:
        if self._isolated in self.sequences:
            self._scheduler.update([self.sequences[self._isolated]])
        else:
            self._isolated = None
            self._scheduler.update(self.sequences.values())
