"""What comes out of the engine: one `Step`, with a `Round` for each request."""

from collections.abc import Mapping
from dataclasses import dataclass

from spectune.runtime.draft import Draft, Outcome, Pass
from spectune.runtime.model import Logprob
from spectune.runtime.plan import Plan
from spectune.runtime.request import FinishReason, Request


@dataclass(frozen=True, slots=True)
class Round:
    """One request's share of a step."""

    request: Request
    depth: int
    """How many of the request's tokens were in the cache before the step."""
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
    """The log probabilities of the prompt's next tokens, if the request scores them."""
    stop_string: str | None = None
    error: str | None = None
    """Why the request cannot go on. The others in the step are unharmed."""

    @property
    def accepted(self) -> int:
        return len(self.path)

    @property
    def reached(self) -> int:
        """The positions at which a draft token was verified: the accepted ones, and any miss."""
        last_node = self.path[-1] if self.path else -1
        has_missed = last_node in self.draft.parents and len(self.tokens) > len(self.path)
        return len(self.path) + has_missed


@dataclass(frozen=True, slots=True)
class Step:
    """The single record of what happened. It goes one way, to the loop's observers."""

    plan: Plan
    rounds: tuple[Round, ...]
    failures: Mapping[Request, Exception]
    """The requests whose own part of the step raised. They have no round, and must be ended."""
    depth: int
    """Tokens of context behind the batch, over all of its requests."""
    width: int
    """Tokens in the batch."""
    repeats: int
    """How often the batch's shape has been repeated, as `ShapeHistory` counts it."""
    is_prefill: bool
    """In such a step the other requests get one token each, with no draft."""
    draft_passes: tuple[Pass, ...]
    phase_seconds: Mapping[str, float]
    """The time spent in "draft", "verify" and "accept". A prefill has the one phase "prefill"."""
    idle_seconds: float
    """How long the host was free to do other work while the target ran."""
    drafter_seconds: Mapping[str, float]
    """Each drafter's part of the step: starting, proposing, catching up and updating."""
    update_seconds: float
    """The drafters' part of the accept phase."""
    start_seconds: float
    """What the drafters spent on taking new requests on. It is in no phase."""
    between_seconds: float
    """How long the tuner and the other observers kept it waiting. It is in no phase."""

    def raise_failure(self) -> None:
        """Raises the first failure, for a caller that has no other requests to protect."""
        for error in self.failures.values():
            raise error

    @property
    def arm(self) -> str:
        return self.plan.arm

    @property
    def tokens(self) -> int:
        return sum(len(round_.tokens) for round_ in self.rounds)

    @property
    def seconds(self) -> float:
        return sum(self.phase_seconds.values()) + self.start_seconds + self.between_seconds

    @property
    def target_seconds(self) -> float:
        """The time spent verifying, sampling and rolling back. The rest is drafting's cost."""
        phases = self.phase_seconds
        return sum(phases.values()) - phases.get("draft", 0.0) - self.update_seconds
