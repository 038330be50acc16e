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
    """The log probabilities from the prompt's second token on, if the request scores its prompt."""
    slot: int = -1
    """The slot that it runs in, once it has started."""
    is_suspect: bool = False
    """Whether the job was in a step that failed through no one request's fault."""
    is_ready: bool = True
    """Whether it can start. A waiting job has no compiled grammar, which would hold a process."""
    on_next: Callable[[], None] | None = None
    """This is called once, when the job is next in line, to have the job made ready."""


class JobQueue:
    """Holds waiting jobs in order of arrival, but a job that is not ready lets others pass.

    Any thread may use it.
    """

    def __init__(self) -> None:
        self._jobs: dict[int, Job] = {}
        self._changed = threading.Condition()
        self._is_closed = False
        self._is_woken = False

    def qsize(self) -> int:
        return len(self._jobs)

    def has_ready(self) -> bool:
        if not self._jobs:
            return False
        with self._changed:
            return self._first_ready() is not None

    def put(self, job: Job) -> None:
        with self._changed:
            self._jobs[job.number] = job
            self._note_change()

    def make_ready(self, job: Job, request: Request) -> None:
        """Lets the job start. `request` is the job's request, with its grammar compiled."""
        with self._changed:
            job.request = request
            job.is_ready = True
            self._note_change()

    def remove(self, job: Job) -> bool:
        """Removes the job, and returns whether it was still waiting."""
        with self._changed:
            was_waiting = self._jobs.pop(job.number, None) is not None
            self._note_change()
            return was_waiting

    def get(self, *, waits: bool) -> Job | None:
        with self._changed:
            if waits:
                self._changed.wait_for(self._has_news)
            self._is_woken = False
            if job := self._first_ready():
                self.remove(job)
            return job

    def wake(self) -> None:
        """Makes the present or the next call of `get` return, even with no job."""
        with self._changed:
            self._is_woken = True
            self._changed.notify_all()

    def close(self) -> None:
        """Wakes every caller of `get`, and keeps later ones from waiting."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _has_news(self) -> bool:
        return self._is_closed or self._is_woken or self._first_ready() is not None

    def _first_ready(self) -> Job | None:
        return next((job for job in self._jobs.values() if job.is_ready), None)

    def _note_change(self) -> None:
        first = next(iter(self._jobs.values()), None)
        if first and (on_next := first.on_next):
            first.on_next = None
            on_next()
        self._changed.notify()
