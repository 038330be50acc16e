"""A request on its way through the daemon, and the replies that the loop sends back."""

from collections.abc import Callable
from dataclasses import dataclass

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
