"""Prometheus metrics. Every series exists from the start, and no label holds a user's text."""

from collections.abc import Callable, Iterable
from typing import Literal, get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from spectune.runtime.step import DrafterName, Step
from spectune.tuner.arm_metrics import ArmCollector
from spectune.tuner.job import Job
from spectune.tuner.tuner import Tuner

Outcome = Literal["stop", "length", "cancelled", "error"]

_PHASES = ("prefill", "draft", "verify", "accept")
_KINDS = ("target_only", "draft", "exploratory", "probe")
_FIRST_TOKEN_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)

disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    def __init__(self, request_speed_weight: float) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._weight = request_speed_weight
        self._speed: float | None = None
        count, by, gauge = self._counter, self._counters, self._gauge

        self._requests = by("requests", "Requests ended.", "outcome", get_args(Outcome))
        self._prompt_tokens = count("prompt_tokens", "Prompt tokens that the target read.")
        self._cached_tokens = count("prompt_tokens_cached", "Prompt tokens found in the cache.")
        self._tokens = count("generation_tokens", "Tokens generated.")
        self._drafts = count("spec_decode_num_drafts", "Drafts verified.")
        self._drafted = count("spec_decode_num_draft_tokens", "Tokens drafted.")
        self._accepted = count("spec_decode_num_accepted_tokens", "Drafted tokens accepted.")
        drafters = get_args(DrafterName)
        self._drafted_by = by("drafter_draft_tokens", "Tokens drafted.", "drafter", drafters)
        self._accepted_by = by("drafter_accepted_tokens", "Tokens accepted.", "drafter", drafters)
        self._phases = by("phase_seconds", "Time in each phase of a step.", "phase", _PHASES)
        self._selections = by("selections", "Steps, by why their arm was chosen.", "kind", _KINDS)
        self._tuner_seconds = count("tuner_seconds", "Time spent choosing arms and learning.")
        self._probe_seconds = count("probe_seconds", "Time spent in probes.")
        self._decode_seconds = count("decode_seconds", "Time spent generating, prefill aside.")
        self._target_only_seconds = count(
            "target_only_seconds", "What that generating would have taken with no draft."
        )
        self.save_failures = count("state_save_failures", "Failed attempts to save the state.")
        self._request_speed = gauge("request_tokens_per_second", "Moving average over requests.")
        self._waiting = gauge("requests_waiting", "Requests in the queue.")
        self._running = gauge("requests_running", "Requests being generated.")
        self._first_token = Histogram(
            "spectune_time_to_first_token_seconds",
            "From a request's arrival, queueing included.",
            registry=self.registry,
            buckets=_FIRST_TOKEN_BUCKETS,
        )

    def watch_load(self, waiting: Callable[[], int], running: Callable[[], int]) -> None:
        self._waiting.set_function(waiting)
        self._running.set_function(running)

    def watch_tuner(self, tuner: Tuner, devices: dict[str, str]) -> None:
        """Adds the series that depend on the models, once they are loaded."""
        arms, by = tuner.roster.names, self._counters
        self._by_position = by(
            "spec_decode_num_accepted_tokens_per_pos",
            "Drafted tokens accepted at each position, from 0.",
            "position",
            map(str, range(tuner.roster.max_length)),
        )
        self._arm_pulls = by("arm_pulls", "Steps that each arm played.", "arm", arms)
        self._arm_tokens = by("arm_tokens", "Tokens from those steps.", "arm", arms)
        self._arm_seconds = by("arm_seconds", "Measured time in those steps.", "arm", arms)
        placed = self._gauge("model_info", "Where each model runs.", "role", "device")
        for role, device in devices.items():
            placed.labels(role, device).set(1)
        self.registry.register(ArmCollector(tuner))

    def observe(self, step: Step, tuner: Tuner, tuner_seconds: float) -> None:
        self._tokens.inc(step.tokens)
        self._tuner_seconds.inc(max(0.0, tuner_seconds))
        for phase, seconds in step.phase_seconds.items():
            self._phases[phase].inc(seconds)
        if step.is_prefill:
            self._prompt_tokens.inc(step.width)
            return
        self._observe_choice(step, tuner)
        self._decode_seconds.inc(step.seconds + max(0.0, tuner_seconds))
        self._target_only_seconds.inc(tuner.target_only_seconds(step))
        for round_ in step.rounds:
            if guesses := round_.draft.guesses:
                self._drafts.inc()
                self._drafted.inc(len(guesses))
                self._accepted.inc(round_.accepted)
            for position, guess in enumerate(guesses):
                self._drafted_by[guess.drafter].inc()
                if position < round_.accepted:
                    self._accepted_by[guess.drafter].inc()
                    self._by_position[str(position)].inc()

    def finished(self, job: Job, outcome: Outcome) -> None:
        self._requests[outcome].inc()
        self._cached_tokens.inc(job.cached_tokens)
        if job.generated_tokens:
            self._first_token.observe(job.first_token_at - job.queued_at)
        if speed := job.tokens_per_second:
            before = speed if self._speed is None else self._speed
            self._speed = before + self._weight * (speed - before)
            self._request_speed.set(self._speed)

    def _observe_choice(self, step: Step, tuner: Tuner) -> None:
        drafted = "draft" if step.width > len(step.rounds) or step.draft_passes else "target_only"
        kind = {"exploit": drafted, "explore": "exploratory", "probe": "probe"}[tuner.choice.motive]
        self._selections[kind].inc()
        self._arm_pulls[step.arm].inc()
        if kind == "probe":  # Its reading is not held against the arm.
            self._probe_seconds.inc(step.seconds)
        else:
            self._arm_tokens[step.arm].inc(step.tokens)
            self._arm_seconds[step.arm].inc(step.seconds)

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(f"spectune_{name}", about, labels, registry=self.registry)

    def _counters(
        self, name: str, about: str, label: str, values: Iterable[str]
    ) -> dict[str, Counter]:
        family = self._counter(name, about, label)
        return {value: family.labels(value) for value in values}

    def _gauge(self, name: str, about: str, *labels: str) -> Gauge:
        return Gauge(f"spectune_{name}", about, labels, registry=self.registry)
