"""A running request with its drafters, which it keeps in step with its text."""

from contextlib import ExitStack

from spectune.runtime.draft import Draft, Outcome
from spectune.runtime.drafters import Drafter
from spectune.runtime.drafters.timings import Stopwatch
from spectune.runtime.model import Row
from spectune.runtime.sampling.sequence import Sequence


class RunningRequest:
    """Rules see it only as a `RequestView`, which explains the limits on its draft."""

    def __init__(
        self,
        sequence: Sequence,
        drafters: dict[str, Drafter],
        stopwatch: Stopwatch,
        *,
        is_pinned: bool,
    ) -> None:
        self.sequence = sequence
        self.request = sequence.request
        self.tokens = sequence.tokens
        self.drafters = drafters
        self.is_pinned = is_pinned
        self.room = 0
        self.max_depth = 0
        self.branches = 0
        self.chain_length: int | None = None
        self._stopwatch = stopwatch
        self._stale_lookups: list[str] = []
        """The drafters that have yet to follow the last step."""
        self._outcomes: list[Outcome] = []

    def catch_up_tokens(self, drafter: str) -> int | None:
        if drafter not in self.drafters:
            return None
        return self.drafters[drafter].catch_up_tokens(self.sequence)

    def limit_draft(self, room: int, branches: int) -> None:
        if self.request.pinned:
            room = min(room, self.request.pinned.n_max)
        self.room = room
        self.max_depth = min(room, self.sequence.tokens_left - 1)
        self.branches = branches

    def note_draft(self, draft: Draft) -> None:
        self.chain_length = len(draft.nodes) if draft.is_chain else None

    def update_drafters(self, *, defers_lookups: bool) -> None:
        """Has each drafter follow the text. Deferred ones wait for `update_lookups`."""
        self._stale_lookups = []
        for name, drafter in self.drafters.items():
            if defers_lookups and not drafter.traits.runs_model:
                self._stale_lookups.append(name)
                continue
            started_at = self._stopwatch.clock()
            self._outcomes += drafter.update(self.sequence)
            self._stopwatch.charge_update(name, started_at)

    def update_lookups(self) -> None:
        while self._stale_lookups:
            drafter = self.drafters[self._stale_lookups.pop(0)]
            self._outcomes += drafter.update(self.sequence)

    def take_outcomes(self) -> tuple[Outcome, ...]:
        """Returns what became of the drafters' proposals since the last call."""
        self.update_lookups()
        outcomes = tuple(self._outcomes)
        self._outcomes.clear()
        return outcomes

    def show_logits(
        self, known_tokens: int, draft: Draft, rows: list[Row], *, is_charged: bool
    ) -> None:
        """Passes a step's rows to the drafters that read them. The text had `known_tokens` then."""
        for name, drafter in self.drafters.items():
            if drafter.traits.needs_logits:
                started_at = self._stopwatch.clock()
                drafter.observe_logits(self.sequence, known_tokens, draft, rows)
                if is_charged:
                    self._stopwatch.charge_update(name, started_at)

    def drop_drafters(self) -> None:
        """Has every drafter let go of the request, even if one of them raises."""
        drafters = self.drafters
        self.drafters = {}
        self._stale_lookups = []
        with ExitStack() as finishing:
            for drafter in drafters.values():
                finishing.callback(drafter.finish, self.sequence)
