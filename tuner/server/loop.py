"""The one thread that owns the models. Handlers put jobs in and read replies out."""

import queue
import threading
import time
from dataclasses import replace

import structlog

from spectune.runtime.engine import Engine
from spectune.runtime.errors import SpectuneError
from spectune.runtime.request import Request
from spectune.runtime.step import Step
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.server.job import Job, Reply
from spectune.tuner.telemetry.journal import Journal
from spectune.tuner.telemetry.metrics import Metrics, Outcome

_log = structlog.get_logger()


class Loop:
    def __init__(self, engine: Engine, tuner: Tuner, metrics: Metrics, journal: Journal) -> None:
        self.engine = engine
        self.tuner = tuner
        self.metrics = metrics
        self.journal = journal
        self.waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._running: dict[Request, Job] = {}
        self._stopping = threading.Event()
        self._busy_since: float | None = None
        self._learning_seconds = 0.0
        """A step cannot hold the time of learning from it, so the next one does."""
        metrics.watch_load(self.waiting.qsize, self._running.__len__, lambda: self.busy_seconds)

    @property
    def busy_seconds(self) -> float:
        """How long the present step has run; 0 while there is no work. Any thread may ask."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                if self.admit():
                    self.turn()
            except Exception as error:  # One request's fault must not cost the others a daemon.
                _log.exception("a step failed")
                reason = str(error) if isinstance(error, SpectuneError) else "See the daemon's log."
                for request in list(self._running):
                    self._end(request, "error", Reply(error=f"Generation failed. {reason}"))

    def turn(self) -> None:
        clock = self.engine.clock
        started = clock()
        with self.tuner.lock:
            plan = self.tuner.choose(self.engine.load)
        step = self.engine.step(plan)
        stepped = clock()
        choosing_seconds = max(0.0, stepped - started - sum(step.phase_seconds.values()))
        tuner_seconds = choosing_seconds + self._learning_seconds
        step = replace(step, aside_seconds=step.aside_seconds + tuner_seconds)
        with self.tuner.lock:
            self.tuner.update(step)
            self.metrics.observe(step, self.tuner, tuner_seconds)
            self.journal.observe(step, self.tuner)
        self._learning_seconds = clock() - stepped
        self._deliver(step)

    def stop(self) -> None:
        """Makes `run` return after the step that it is in. Any thread may call this."""
        self._stopping.set()
        self.waiting.put(None)

    def admit(self) -> bool:
        """Waits until there is work, and says whether to do it."""
        self._busy_since = time.monotonic()
        for request in [each for each in self._running if each.cancelled.is_set()]:
            self._end(request, "cancelled")
        while not self._stopping.is_set() and self.engine.has_free_slot:
            try:
                job = self.waiting.get_nowait() if self._running else self._wait()
            except queue.Empty:
                break
            if job and job.request.cancelled.is_set():
                self.metrics.finished(job, "cancelled")
            elif job:
                job.started_at = time.perf_counter()
                self._running[job.request] = job
                self.engine.add(job.request, self.tuner.thrift.resting)
        return not self._stopping.is_set()

    def _wait(self) -> Job | None:
        self._busy_since = None
        job = self.waiting.get()
        self._busy_since = time.monotonic()
        return job

    def _deliver(self, step: Step) -> None:
        for round_ in step.rounds:
            job = self._running[round_.request]
            job.add(round_, step)
            reply = Reply(round_.text, round_.finish_reason, round=round_)
            if round_.error:
                self._end(round_.request, "error", Reply(error=round_.error, is_refusal=True))
            elif round_.finish_reason:
                self._end(round_.request, round_.finish_reason, reply)
            elif round_.tokens:
                job.send(reply)

    def _end(self, request: Request, outcome: Outcome, reply: Reply | None = None) -> None:
        job = self._running.pop(request)
        if request in self.engine.sequences:
            self.engine.remove(request)
        with self.tuner.lock:
            self.tuner.close(request)
        self.metrics.finished(job, outcome)
        self.journal.finished(job, outcome)
        if reply:
            job.send(reply)
