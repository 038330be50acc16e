"""One request's drafters during one step: the engine's side of `step.Drafting`."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from spectune.runtime.drafters import Drafter, Listener
from spectune.runtime.errors import RequestError
from spectune.runtime.model import Row
from spectune.runtime.request import Request
from spectune.runtime.sequence import Sequence
from spectune.runtime.step import Draft, DrafterName, DraftToken, Outcome, Pass


@dataclass(slots=True)
class Ledger:
    """What the drafters spend in one step."""

    clock: Callable[[], float]
    passes: list[Pass] = field(default_factory=list)
    seconds: defaultdict[DrafterName, float] = field(default_factory=lambda: defaultdict(float))
    grading_seconds: float = 0.0

    def charge(self, drafter: DrafterName, started: float) -> float:
        seconds = self.clock() - started
        self.seconds[drafter] += seconds
        return seconds


@dataclass(slots=True)
class Desk:
    sequence: Sequence
    drafters: Mapping[DrafterName, Drafter]
    room: int
    branches: int
    is_pinned: bool
    ledger: Ledger

    @property
    def request(self) -> Request:
        return self.sequence.request

    @property
    def max_depth(self) -> int:
        return min(self.room, self.sequence.tokens_left - 1)

    def backlog(self, drafter: DrafterName) -> int | None:
        return self.drafters[drafter].backlog(self.sequence) if drafter in self.drafters else None

    def read(self, drafter: DrafterName, count: int) -> None:
        started = self.ledger.clock()
        self.drafters[drafter].read(self.sequence, count, self.ledger.passes)
        self.ledger.charge(drafter, started)

    def guess(self, drafter: DrafterName, after: list[DraftToken]) -> DraftToken | None:
        if drafter not in self.drafters or len(after) >= self.max_depth:
            return None
        tokens, started = [each.token for each in after], self.ledger.clock()
        guess = self.drafters[drafter].guess(self.sequence, tokens, self.ledger.passes)
        self.ledger.charge(drafter, started)
        if guess and self.request.constraint:
            guess = self._within_grammar(guess, tokens)
        # An end token is never worth a row: the row before it yields it anyway.
        return None if guess is None or self.sequence.vocabulary.is_end(guess.token) else guess

    def grade(self, draft: Draft, rows: list[Row], known: int) -> tuple[Outcome, ...]:
        """Tells each drafter how the step ended. `known` is how long the text was before it."""
        graded: list[Outcome] = []
        for name, drafter in self.drafters.items():
            started = self.ledger.clock()
            graded += drafter.grade(self.sequence)
            if rows and isinstance(drafter, Listener):
                drafter.hear(self.sequence, known, draft, rows)
            self.ledger.grading_seconds += self.ledger.charge(name, started)
        return tuple(graded)

    def _within_grammar(self, guess: DraftToken, after: list[int]) -> DraftToken | None:
        """A rule may draft the guess or the one that was shown the draw, so both are filtered."""
        drawn = self._allowed(guess.drawn, after) if guess.drawn else None
        plain = self._allowed(guess, after) or drawn
        return replace(plain, drawn=drawn) if plain else None

    def _allowed(self, guess: DraftToken, after: list[int]) -> DraftToken | None:
        """The drafter's best choices among those that could be accepted."""
        constraint = self.request.constraint
        with suppress(RequestError):  # If the grammar has failed, verifying will say so.
            allowed = [
                each
                for each in (guess, *guess.rivals)
                if constraint and constraint.allows([*after, each.token])
            ]
            return replace(allowed[0], rivals=tuple(allowed[1:])) if allowed else None
        return None
