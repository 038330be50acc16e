"""The one thread that owns the models. Handlers put jobs in and read replies out."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

import structlog

from spectune.runtime.engine.engine import Engine
from spectune.runtime.engine.pipeline import Pipeline
from spectune.runtime.plan import Plan, RequestView
from spectune.runtime.step import Step
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.server.actions import Action, WaitingActions
from spectune.tuner.server.job import Job
from spectune.tuner.server.job_queue import JobQueue
from spectune.tuner.server.pauses import Pauses
from spectune.tuner.server.running import RunningJobs
from spectune.tuner.survey import survey
from spectune.tuner.telemetry.history import History
from spectune.tuner.telemetry.journal import Journal
from spectune.tuner.telemetry.metrics import Metrics
from spectune.tuner.telemetry.status import Prefill

_log = structlog.get_logger()


class Observer(Protocol):
    def observe(self, step: Step) -> None: ...


class Loop:
    def __init__(self, engine: Engine, tuner: Tuner, metrics: Metrics, summary_steps: int) -> None:
        self.engine = engine
        self.tuner = tuner
        self.history = History(tuner)
        self.waiting = JobQueue()
        self.actions = WaitingActions()
        self.pauses = Pauses(lambda: self._busy_since)
        self._running = RunningJobs(engine, tuner, metrics)
        # The tuner is first, because the others measure a step against what it has learned.
        self.observers: list[Observer] = [
            tuner,
            metrics.watch_tuner(tuner),
            metrics.llama,
            self.history,
            Journal(tuner, summary_steps),
            self._running,
        ]
        self.on_tuner_fault: Callable[[str], None] = lambda reason: None
        self._pipeline = Pipeline(engine, self._choose, self._observe)
        self._stopping = threading.Event()
        self._busy_since: float | None = None
        self._logged_failures: set[tuple[type, type]] = set()
        metrics.watch_load(self.waiting.qsize, self._running.__len__, lambda: self.busy_seconds)

    @property
    def busy_seconds(self) -> float:
        """Returns how long the present step has run, or 0 while idle. Any thread may ask."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    @property
    def fault(self) -> str:
        """Returns why the last request failed, if it was not to blame and none has run since."""
        return self._running.fault

    def prefills(self) -> list[Prefill]:
        return self._running.prefills()

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                if self.admit():
                    self.step()
            except Exception as error:  # One request's fault must not cost the others a daemon.
                _log.exception("a step failed")
                self._recover(error)

    def step(self) -> None:
        self._pipeline.step()

    def stop(self) -> None:
        """Makes `run` return after the step that it is in. Any thread may call this."""
        self._stopping.set()
        self.waiting.close()

    def act(self, action: Action) -> None:
        """Any thread may call this."""
        self.actions.add(action)
        self.waiting.wake()

    def withdraw(self, job: Job) -> None:
        """Takes a job out of the queue, if it is still there. Any thread may call this."""
        if self.waiting.remove(job):
            self._running.count(job, "cancelled")

    def admit(self) -> bool:
        """Starts waiting jobs until there is work to do. Returns False if the loop must stop."""
        self._busy_since = time.monotonic()
        while not self._stopping.is_set():
            if self._running.has_ended:
                self._pipeline.flush()
                self._running.drop_ended()
            self.actions.start_on_free_slots(self.engine)
            has_work = bool(self._running) or self.engine.has_moves
            if has_work and not self.waiting.can_start(self.engine):
                return True
            if job := self._take_job(waits=not has_work):
                self._pipeline.flush()  # Starting may take long, and no reply should wait.
                if not self._running:
                    self.survey_if_untimed()
                self._running.start(job)
        return False

    def survey_if_untimed(self) -> None:
        """Times the models after a cold start or a reset. No request may be running."""
        if self.tuner.costs.model.verify.is_timed:
            return
        try:
            survey(self.engine, self.tuner)
        except Exception:  # The first answers then do that job.
            _log.exception("could not time the models")

    def _recover(self, error: Exception) -> None:
        """Finds the request that made a step fail, by giving each request a step of its own."""
        engine = self.engine
        self._pipeline.flush()  # What was generated before the fault is still sent.
        running = self._running
        requests = [request for request in engine.sequences if request not in running.failures]
        for request in requests:
            try:
                engine.recover()
                engine.isolate(request)
                while engine.cache.is_awaited and not engine.can_step:
                    engine.move_conversations()
                self.step()
            except Exception as request_error:
                running.fail(request, request_error)
            self._pipeline.flush()
        if not running.failures:
            running.suspect(requests, error)
        running.drop_ended()
        try:
            engine.recover()
            engine.isolate(None)
        except Exception as context_error:
            for request in engine.sequences:
                running.fail(request, context_error)

    def _choose(self, views: list[RequestView]) -> Plan:
        with self.tuner.lock:
            try:
                return self.tuner.choose(views)
            except Exception as error:
                self.on_tuner_fault(repr(error))
                raise

    def _observe(self, measured: Step) -> None:
        for request, failure in measured.failures.items():
            self._running.fail(request, failure)
        if not measured.rounds:
            return
        step = self.pauses.taken_out_of(measured)
        if step is not measured:
            paused_seconds = measured.seconds - step.seconds
            self._running.skip(paused_seconds, until=time.perf_counter() - step.seconds)
        with self.tuner.lock:
            for observer in self.observers:
                try:
                    observer.observe(step)
                except Exception as error:  # The answers do not depend on it.
                    self._note_failure(observer, error)

    def _note_failure(self, observer: Observer, error: Exception) -> None:
        """Logs each kind of an observer's failure once, because it may come with every step."""
        kind = (type(observer), type(error))
        if kind not in self._logged_failures:
            self._logged_failures.add(kind)
            _log.exception("could not observe a step", observer=type(observer).__name__)
        if observer is self.tuner:
            self.on_tuner_fault(repr(error))

    def _take_job(self, *, waits: bool) -> Job | None:
        self._busy_since = None
        job = self.waiting.get(self.engine, waits=waits)
        self._busy_since = time.monotonic()
        return job
