"""The nouns of the decode loop: a `Plan` goes in, a `Step` comes out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol, Self

from spectune.runtime.request import Request

DrafterName = Literal["model", "suffix"]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Guess:
    """What one drafter expects at one position."""

    drafter: DrafterName
    token: int
    confidence: float
    """A model's probability among its ten best tokens; a copy's share of the earlier uses' vote."""
    match_tokens: int = 0
    """For a copy, how many tokens before it match the text it is copied from."""
    support: int = 0
    """For a copy, how many earlier uses went on with this token."""
    remembered: bool = False
    """For a copy, whether it comes from an earlier request's output."""
    drawn: "Guess | None" = None
    """For a sampled request, the model's guess once it is shown the target's random draw."""


@dataclass(frozen=True, slots=True)
class Draft:
    """Guesses to verify, each with its parent's index; -1 is the last true token."""

    guesses: tuple[Guess, ...] = ()
    parents: tuple[int, ...] = ()

    @classmethod
    def chain(cls, guesses: list[Guess]) -> Self:
        return cls(tuple(guesses), tuple(range(-1, len(guesses) - 1)))


class Drafting(Protocol):
    """One request's drafters, as a rule sees them during one step."""

    @property
    def request(self) -> Request: ...

    @property
    def room(self) -> int:
        """The most guesses that this step can use."""

    def backlog(self, drafter: DrafterName) -> int | None:
        """Tokens that the drafter must read before its first guess; None if it cannot draft."""

    def read(self, drafter: DrafterName, count: int) -> None:
        """Has the drafter read so much of its backlog, in one pass."""

    def guess(self, drafter: DrafterName, after: list[Guess]) -> Guess | None:
        """The drafter's guess for the position that follows the guesses in `after`."""


class Rule(Protocol):
    """Asks for guesses one by one, deciding after each whether to go on and with which drafter."""

    def draft(self, drafting: Drafting) -> Draft: ...


@dataclass(frozen=True, slots=True)
class Plan:
    arm: str
    rule: Rule


@dataclass(frozen=True, slots=True)
class Graded:
    """A guess that was made on the true text, beside the token that really came."""

    index: int
    """Position in the request's output."""
    guess: Guess
    truth: int


@dataclass(frozen=True, slots=True)
class Pass:
    """One run of the draft model."""

    width: int
    seconds: float


@dataclass(frozen=True, slots=True)
class Round:
    """One request's share of a step."""

    request: Request
    prefill_tokens: int
    draft: Draft
    accepted: int
    index: int
    """Position of `tokens[0]` in the request's output."""
    tokens: tuple[int, ...]
    text: str
    finish_reason: FinishReason | None
    graded: tuple[Graded, ...]


@dataclass(frozen=True, slots=True)
class Step:
    """The single record of what happened, read by replies, logs, metrics and learning."""

    arm: str
    rounds: tuple[Round, ...]
    depth: int
    """Tokens of context behind the batch."""
    draft_passes: tuple[Pass, ...] = ()
    phase_seconds: Mapping[str, float] = field(default_factory=dict)

    @property
    def is_prefill(self) -> bool:
        return any(each.prefill_tokens for each in self.rounds)

    @property
    def width(self) -> int:
        return sum(each.prefill_tokens or 1 + len(each.draft.guesses) for each in self.rounds)

    @property
    def tokens(self) -> int:
        return sum(len(each.tokens) for each in self.rounds)

    @property
    def seconds(self) -> float:
        return sum(self.phase_seconds.values())
