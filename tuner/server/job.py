"""A request on its way through the daemon, and the replies that the loop sends back."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from spectune.runtime.model import Logprob
from spectune.runtime.request import FinishReason, Request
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
    """From the prompt's second token on, if the request scores it."""
    is_suspect: bool = False
    """Whether it was in a step that failed through no one request's fault."""


class JobQueue:
    """In order of arrival. Any thread may add a job, or take one out again."""

    def __init__(self) -> None:
        self._jobs: dict[Request, Job] = {}
        self._changed = threading.Condition()
        self._is_closed = False

    def qsize(self) -> int:
        return len(self._jobs)

    def put(self, job: Job) -> None:
        with self._changed:
            self._jobs[job.request] = job
            self._changed.notify()

    def remove(self, job: Job) -> bool:
        """Whether it was still waiting."""
        with self._changed:
            return self._jobs.pop(job.request, None) is not None

    def get(self, *, waits: bool) -> Job | None:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._is_closed or not waits)
            return self._jobs.pop(next(iter(self._jobs))) if self._jobs else None

    def close(self) -> None:
        """Nobody waits for a job from now on."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
