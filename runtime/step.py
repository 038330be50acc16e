"""The nouns of the decode loop: a `Plan` goes in, a `Step` comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, Self

from spectune.runtime.request import Request

DrafterName = Literal["model", "suffix", "datastore", "recycled", "grammar"]
FinishReason = Literal["stop", "length"]

MIN_SHARE = 0.02
"""A rival with less of its drafter's vote is not worth the time to weigh it."""


@dataclass(frozen=True, slots=True)
class DraftToken:
    """What one drafter expects at one position."""

    drafter: DrafterName
    token: int
    confidence: float
    """A model's probability among its ten best tokens; otherwise its share of the vote."""
    match_tokens: int = 0
    """For a guess that was looked up, how many tokens before it matched."""
    support: int = 0
    """For the same, how many earlier uses stand behind it."""
    from_memory: bool = False
    """For a copy, whether it comes from an earlier request's output."""
    drawn: "DraftToken | None" = None
    """For a sampled request, the model's guess once it is shown the target's random draw."""
    rivals: "tuple[DraftToken, ...]" = ()
    """The drafter's next choices for the same position, likeliest first."""


@dataclass(frozen=True, slots=True)
class Draft:
    """Guesses to verify, each after its parent, whose index it has; -1 is the last true token."""

    nodes: tuple[DraftToken, ...] = ()
    parents: tuple[int, ...] = ()

    @classmethod
    def chain(cls, nodes: list[DraftToken]) -> Self:
        return cls(tuple(nodes), tuple(range(-1, len(nodes) - 1)))

    @property
    def is_chain(self) -> bool:
        return all(parent == node - 1 for node, parent in enumerate(self.parents))


class Drafting(Protocol):
    """One request's drafters, as a rule sees them during one step."""

    @property
    def request(self) -> Request: ...

    @property
    def room(self) -> int:
        """The most guesses that this step can use."""

    @property
    def max_depth(self) -> int:
        """The most of them that could be accepted."""

    @property
    def branches(self) -> int:
        """How many times this step's drafts may fork, all requests together."""

    def backlog(self, drafter: DrafterName) -> int | None:
        """Tokens that the drafter must read before its first guess; None if it cannot draft."""

    def read(self, drafter: DrafterName, count: int) -> None:
        """Has the drafter read so much of its backlog, in one pass."""

    def guess(self, drafter: DrafterName, after: list[DraftToken]) -> DraftToken | None:
        """The drafter's guess for the position that follows the guesses in `after`."""


class Rule(Protocol):
    """Asks for guesses one by one, deciding after each whether to go on and with which drafter."""

    def draft(self, load: Sequence[Drafting], width: int) -> list[Draft]:
        """A draft for each request, in a batch that holds `width` tokens without them."""


def fixed_draft(drafting: Drafting, n_max: int, p_min: float) -> Draft:
    """Up to `n_max` of the draft model's guesses, while its confidence is at least `p_min`."""
    nodes: list[DraftToken] = []
    while len(nodes) < n_max:
        guess = drafting.guess("model", nodes)
        if guess is None or guess.confidence < p_min:
            break
        nodes.append(guess)
    return Draft.chain(nodes)


@dataclass(frozen=True, slots=True)
class Plan:
    arm: str
    rule: Rule


@dataclass(frozen=True, slots=True)
class Outcome:
    """A guess that was made on the true text, beside the token that really came."""

    index: int
    """Position in the request's output."""
    guess: DraftToken
    truth: int


@dataclass(frozen=True, slots=True)
class Pass:
    """One run of the draft model."""

    width: int
    seconds: float


class Logprob(NamedTuple):
    """The target's own, before any bias, penalty, grammar or temperature."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(frozen=True, slots=True)
class Round:
    """One request's share of a step."""

    request: Request
    depth: int
    """Its tokens that were in the cache before the step."""
    prefill_tokens: int
    draft: Draft
    path: tuple[int, ...]
    """The indices of the guesses that were accepted."""
    index: int
    """Position of `tokens[0]` in the request's output."""
    tokens: tuple[int, ...]
    text: str
    finish_reason: FinishReason | None
    graded: tuple[Outcome, ...]
    is_pinned: bool = False
    """Whether the request's own setting made the draft, and not the plan's rule."""
    logprobs: tuple[Logprob, ...] = ()
    stop_string: str | None = None
    error: str | None = None
    """Why the request cannot go on. The others in the step are unharmed."""

    @property
    def accepted(self) -> int:
        return len(self.path)

    @property
    def reached(self) -> int:
        """Positions at which a guess was put to the test: the accepted ones, and any miss."""
        last = self.path[-1] if self.path else -1
        return len(self.path) + (last in self.draft.parents and len(self.tokens) > len(self.path))


@dataclass(frozen=True, slots=True)
class Step:
    """The single record of what happened, read by replies, logs, metrics and learning."""

    arm: str
    rounds: tuple[Round, ...]
    depth: int
    """Tokens of context behind the batch."""
    draft_passes: tuple[Pass, ...] = ()
    phase_seconds: Mapping[str, float] = field(default_factory=dict)
    drafter_seconds: Mapping[DrafterName, float] = field(default_factory=dict)
    """Each drafter's part of those: guessing, catching up and being graded."""
    grading_seconds: float = 0.0
    """The drafters' part of the accept phase."""
    aside_seconds: float = 0.0
    """In no phase: the tuner's own time, and the drafters' taking on of new requests."""

    @property
    def is_prefill(self) -> bool:
        """Whether a prompt was read. The other requests then get one token each, with no draft."""
        return any(each.prefill_tokens for each in self.rounds)

    @property
    def width(self) -> int:
        return sum(each.prefill_tokens or 1 + len(each.draft.nodes) for each in self.rounds)

    @property
    def tokens(self) -> int:
        return sum(len(each.tokens) for each in self.rounds)

    @property
    def seconds(self) -> float:
        return sum(self.phase_seconds.values()) + self.aside_seconds

    @property
    def target_seconds(self) -> float:
        """Verifying, sampling and rolling back. All the rest is the price of drafting."""
        phases = self.phase_seconds
        return sum(phases.values()) - phases.get("draft", 0.0) - self.grading_seconds
