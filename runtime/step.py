"""What comes out of the engine: one `Step`, with a `Round` for each request."""

from collections.abc import Mapping
from dataclasses import dataclass

from spectune.runtime.draft import Draft, Outcome, Pass
from spectune.runtime.model import Logprob
from spectune.runtime.plan import Plan
from spectune.runtime.request import FinishReason, Request


@dataclass(slots=True)
class Round:
    """One request's share of a step."""

    request: Request
    depth: int
    """Its tokens that were in the cache before the step."""
    prefill_tokens: int
    draft: Draft
    path: tuple[int, ...]
    """The indices of the nodes that were accepted."""
    index: int
    """Position of `tokens[0]` in the request's output."""
    tokens: tuple[int, ...]
    text: str
    finish_reason: FinishReason | None
    outcomes: tuple[Outcome, ...]
    is_pinned: bool = False
    """Whether the request's own setting made the draft, and not the plan's rule."""
    logprobs: tuple[Logprob, ...] = ()
    prompt_logprobs: tuple[Logprob, ...] = ()
    """Of the prompt's next tokens, if the request scores them."""
    stop_string: str | None = None
    error: str | None = None
    """Why the request cannot go on. The others in the step are unharmed."""

    @property
    def accepted(self) -> int:
        return len(self.path)

    @property
    def reached(self) -> int:
        """Positions at which a draft token was verified: the accepted ones, and any miss."""
        last = self.path[-1] if self.path else -1
        return len(self.path) + (last in self.draft.parents and len(self.tokens) > len(self.path))


@dataclass(slots=True)
class Step:
    """The single record of what happened. It goes one way, to the loop's observers."""

    plan: Plan
    rounds: tuple[Round, ...]
    depth: int
    """Tokens of context behind the batch."""
    width: int
    """Tokens in the batch."""
    repeats: int
    """Of the batch's shape, as `ShapeHistory` counts them."""
    is_async: bool
    """Whether the host was free while the target ran."""
    is_prefill: bool
    """In such a step the other requests get one token each, with no draft."""
    draft_passes: tuple[Pass, ...]
    phase_seconds: Mapping[str, float]
    drafter_seconds: Mapping[str, float]
    """Each drafter's part of the step: starting, proposing, catching up and updating."""
    update_seconds: float
    """The drafters' part of the accept phase."""
    start_seconds: float
    """In no phase: the drafters' taking on of new requests."""
    between_seconds: float
    """In no phase: how long the tuner and the other observers kept it waiting for its turn."""

    @property
    def arm(self) -> str:
        return self.plan.arm

    @property
    def tokens(self) -> int:
        return sum(len(each.tokens) for each in self.rounds)

    @property
    def seconds(self) -> float:
        return sum(self.phase_seconds.values()) + self.start_seconds + self.between_seconds

    @property
    def target_seconds(self) -> float:
        """Verifying, sampling and rolling back. All the rest is the cost of drafting."""
        phases = self.phase_seconds
        return sum(phases.values()) - phases.get("draft", 0.0) - self.update_seconds
