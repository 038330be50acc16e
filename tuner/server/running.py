"""The jobs that the engine is working on: it starts them, sends their replies and ends them."""

import time
from collections.abc import Collection

import structlog

from spectune.runtime.engine.engine import Engine
from spectune.runtime.errors import SpectuneError
from spectune.runtime.request import Request
from spectune.runtime.step import Step
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.server.job import Job, Reply
from spectune.tuner.telemetry.metrics import Metrics
from spectune.tuner.telemetry.status import Prefill
from spectune.tuner.telemetry.usage import Ending

_log = structlog.get_logger()


class RunningJobs:
    def __init__(self, engine: Engine, tuner: Tuner, metrics: Metrics) -> None:
        self._engine = engine
        self._tuner = tuner
        self._metrics = metrics
        self._jobs: dict[Request, Job] = {}
        self._failures: dict[Request, Exception] = {}
        self.fault = ""

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def failures(self) -> Collection[Request]:
        """Returns the requests that have failed and that `drop_ended` has not yet ended."""
        return self._failures

    @property
    def has_ended(self) -> bool:
        """Returns whether any request has been cancelled or has failed."""
        return bool(self._failures) or any(request.cancelled.is_set() for request in self._jobs)

    def prefills(self) -> list[Prefill]:
        """Returns the progress of the prompts that are partly prefilled. Any thread may ask."""
        jobs = list(self._jobs.values())
        return [job.prefill() for job in jobs if job.prefilled_tokens and not job.generated_tokens]

    def fail(self, request: Request, error: Exception) -> None:
        self._failures.setdefault(request, error)

    def start(self, job: Job) -> None:
        self._jobs[job.request] = job
        if job.request.cancelled.is_set():
            self._end(job.request, "cancelled")
            return
        job.started_at = time.perf_counter()
        try:
            self._engine.add(job.request, self._tuner.backoff.resting)
            job.slot = self._engine.sequences[job.request].slot
        except Exception as error:
            self.fail(job.request, error)

    def observe(self, step: Step) -> None:
        plain_seconds = self._plain_step_seconds(step)
        for round_ in step.rounds:
            if round_.request in self._failures:
                continue  # Some of its text may be missing.
            try:
                job = self._jobs[round_.request]
                job.add(round_, step, plain_seconds)
                job.prompt_logprobs += round_.prompt_logprobs
                if round_.tokens:
                    self.fault = ""
                reply = Reply(round_.text, round_.finish_reason, round=round_)
                if round_.error:
                    self._end(round_.request, "error", Reply(error=round_.error, is_refusal=True))
                elif round_.finish_reason:
                    self._end(round_.request, round_.finish_reason, reply)
                elif round_.tokens or job.shows_progress:
                    job.send(reply)
            except Exception as error:
                self.fail(round_.request, error)

    def skip(self, seconds: float, until: float) -> None:
        for job in self._jobs.values():
            job.skip(seconds, until)

    def suspect(self, requests: list[Request], error: Exception) -> None:
        """Marks requests that failed together but not alone. On a repeat, the newest one fails."""
        jobs = [self._jobs[request] for request in requests if request in self._jobs]
        if jobs and jobs[-1].is_suspect:
            self.fail(jobs[-1].request, error)
        for job in jobs:
            job.is_suspect = True

    def drop_ended(self) -> None:
        cancelled = [request for request in self._jobs if request.cancelled.is_set()]
        for request in cancelled:
            self._end(request, "cancelled")
        while self._failures:
            request, error = self._failures.popitem()
            job = self._jobs.get(request)
            _log.error("a request failed", id=job and job.caller.request_id, exc_info=error)
            reason = str(error) if isinstance(error, SpectuneError) else "See the daemon's log."
            self.fault = f"Generation fails with {type(error).__name__}. {reason}"
            if job:
                self._end(request, "error", Reply(error=f"Generation failed. {reason}"))

    def count(self, job: Job, ending: Ending) -> None:
        job.ending = ending
        self._metrics.finished(job, ending)

    def _plain_step_seconds(self, step: Step) -> float:
        """Returns what a step with no draft would take at this one's load."""
        if step.is_prefill or not step.tokens:
            return 0.0
        return self._tuner.target_only_seconds(step) * len(step.rounds) / step.tokens

    def _end(self, request: Request, ending: Ending, reply: Reply | None = None) -> None:
        job = self._jobs.pop(request)
        try:
            if request in self._engine.sequences:
                self._engine.remove(request)
        except Exception:
            _log.exception("a drafter could not let go of a request")
        try:
            with self._tuner.lock:
                self._tuner.close(request)
            self.count(job, ending)
        except Exception:  # Its client still gets its reply.
            _log.exception("could not close a request")
        if reply:
            job.send(reply)
