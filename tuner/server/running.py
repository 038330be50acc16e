"""The jobs that the engine is working on: it starts them, sends their replies and ends them."""

import time
from typing import Protocol

from spectune.runtime.engine import Engine
from spectune.runtime.request import Request
from spectune.runtime.step import Step
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.server.job import Job, Reply
from spectune.tuner.telemetry.usage import Ending, Usage


class EndObserver(Protocol):
    def finished(self, usage: Usage, ending: Ending) -> None: ...


class RunningJobs:
    def __init__(self, engine: Engine, tuner: Tuner, observers: list[EndObserver]) -> None:
        self._engine = engine
        self._tuner = tuner
        self._observers = observers
        self._jobs: dict[Request, Job] = {}

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def has_cancelled(self) -> bool:
        return any(each.cancelled.is_set() for each in self._jobs)

    def start(self, job: Job) -> None:
        self._jobs[job.request] = job
        if job.request.cancelled.is_set():
            self._end(job.request, "cancelled")
        else:
            job.started_at = time.perf_counter()
            self._engine.add(job.request, self._tuner.backoff.resting)

    def observe(self, step: Step) -> None:
        for round_ in step.rounds:
            job = self._jobs[round_.request]
            job.add(round_, step)
            reply = Reply(round_.text, round_.finish_reason, round=round_)
            if round_.error:
                self._end(round_.request, "error", Reply(error=round_.error, is_refusal=True))
            elif round_.finish_reason:
                self._end(round_.request, round_.finish_reason, reply)
            elif round_.tokens:
                job.send(reply)

    def drop_cancelled(self) -> None:
        for request in [each for each in self._jobs if each.cancelled.is_set()]:
            self._end(request, "cancelled")

    def fail(self, reply: Reply) -> None:
        for request in list(self._jobs):
            self._end(request, "error", reply)

    def _end(self, request: Request, ending: Ending, reply: Reply | None = None) -> None:
        job = self._jobs.pop(request)
        if request in self._engine.sequences:
            self._engine.remove(request)
        with self._tuner.lock:
            self._tuner.close(request)
        for observer in self._observers:
            observer.finished(job, ending)
        if reply:
            job.send(reply)
