"""A request on its way through the daemon, and the replies that the loop sends back."""

from collections.abc import Callable
from dataclasses import dataclass, field

from spectune.runtime.model import Logprob
from spectune.runtime.request import FinishReason
from spectune.runtime.step import Round
from spectune.tuner.telemetry.usage import Usage


@dataclass(frozen=True, slots=True)
class Reply:
    text: str = ""
    finish_reason: FinishReason | None = None
    error: str | None = None
    round: Round | None = None
    is_refusal: bool = False
    """Whether the error is the request's own fault, such as a grammar that cannot go on."""

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.error)


@dataclass(slots=True)
class Job(Usage):
    send: Callable[[Reply], None]
    shows_progress: bool = False
    """Whether each chunk of its prefill gets a reply."""
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    """The log probabilities from the prompt's second token on, if the request scores its prompt."""
    slot: int = -1
    """The slot that it runs in, once it has started."""
    is_suspect: bool = False
    """Whether the job was in a step that failed through no one request's fault."""
    is_ready: bool = True
    """Whether it can start. A waiting job has no compiled grammar, which would hold a process."""
    on_next: Callable[[], None] | None = None
    """This is called once, when the job is its client's next, to have the job made ready."""
