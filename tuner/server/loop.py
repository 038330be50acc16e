"""The one thread that owns the models. Handlers put jobs in and read replies out."""

import queue
import threading
import time
from contextlib import suppress
from typing import Protocol

import structlog

from spectune.runtime.draft_context import DraftContext
from spectune.runtime.engine import Engine
from spectune.runtime.errors import SpectuneError
from spectune.runtime.pipeline import Pipeline
from spectune.runtime.plan import Plan
from spectune.runtime.step import Step
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.server.job import Job, Reply
from spectune.tuner.server.running import RunningJobs
from spectune.tuner.telemetry.history import History
from spectune.tuner.telemetry.journal import Journal
from spectune.tuner.telemetry.metrics import Metrics

_log = structlog.get_logger()


class Observer(Protocol):
    def observe(self, step: Step) -> None: ...


class Loop:
    def __init__(self, engine: Engine, tuner: Tuner, metrics: Metrics, summary_steps: int) -> None:
        self.engine = engine
        self.tuner = tuner
        self.history = History(tuner)
        self.waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        journal = Journal(tuner, summary_steps)
        self._running = RunningJobs(engine, tuner, [metrics, journal])
        # The tuner is first, because the others measure a step against what it has learned.
        self.observers: list[Observer] = [
            tuner,
            metrics.watch_tuner(tuner),
            self.history,
            journal,
            self._running,
        ]
        self._pipeline = Pipeline(engine, self._choose, self._observe)
        self._stopping = threading.Event()
        self._busy_since: float | None = None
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
                with suppress(Exception):  # What was generated before the fault is still sent.
                    self._pipeline.settle()
                self._running.fail(Reply(error=f"Generation failed. {reason}"))

    def turn(self) -> None:
        self._pipeline.turn()

    def stop(self) -> None:
        """Makes `run` return after the step that it is in. Any thread may call this."""
        self._stopping.set()
        self.waiting.put(None)

    def admit(self) -> bool:
        """Waits until there is work, and says whether to do it."""
        self._busy_since = time.monotonic()
        if self._running.has_cancelled:
            self._pipeline.settle()
            self._running.drop_cancelled()
        while not self._stopping.is_set() and self.engine.has_free_slot:
            if self._running and self.waiting.empty():
                break
            if job := self._wait():
                self._pipeline.replan()
                self._running.start(job)
        return not self._stopping.is_set()

    def _choose(self, load: list[DraftContext]) -> Plan:
        with self.tuner.lock:
            return self.tuner.choose(load)

    def _observe(self, step: Step) -> None:
        with self.tuner.lock:
            for observer in self.observers:
                observer.observe(step)

    def _wait(self) -> Job | None:
        self._busy_since = None
        job = self.waiting.get()
        self._busy_since = time.monotonic()
        return job
