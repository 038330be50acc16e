"""Prometheus metrics. Every series exists from the start, and no label holds a user's text."""

from collections.abc import Callable
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    ProcessCollector,
    disable_created_metrics,
)

from spectune.tuner.config.kernel_set import KernelSet
from spectune.tuner.loading.model_file import ModelFile
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.telemetry.arm_metrics import ArmCollector
from spectune.tuner.telemetry.client_metrics import ClientMetrics
from spectune.tuner.telemetry.llama_metrics import LlamaMetrics
from spectune.tuner.telemetry.series import Series
from spectune.tuner.telemetry.step_metrics import StepMetrics
from spectune.tuner.telemetry.usage import Ending, Usage
from spectune.tuner.util.logs import dropped_lines

_WAIT_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_REQUEST_BUCKETS = (*_WAIT_BUCKETS[2:], 600, 1800)
_TOKEN_BUCKETS = (
    0.001,
    0.002,
    0.005,
    0.01,
    0.015,
    0.02,
    0.03,
    0.05,
    0.075,
    0.1,
    0.15,
    0.25,
    0.5,
    1,
)
"""These are close together, because a speed-up of a third has to show."""

disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    def __init__(self, request_speed_weight: float) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._speed_weight = request_speed_weight
        self._mean_speed: float | None = None
        series = Series(self.registry)
        self._series = series

        self._requests = series.counters(
            "requests", "Requests ended.", label="outcome", values=get_args(Ending)
        )
        self._cached_tokens = series.counter(
            "prompt_tokens_cached", "Prompt tokens found in the cache."
        )
        self._steps = StepMetrics(series)
        self.llama = LlamaMetrics()
        self.clients = ClientMetrics(series)
        self.save_failures = series.counter(
            "state_save_failures", "Failed attempts to save the state."
        )
        series.reading("log_lines_dropped", "Log lines that stderr would not take.", dropped_lines)
        self._request_speed = series.gauge(
            "request_tokens_per_second", "Moving average over requests."
        )
        self._waiting = series.gauge("requests_waiting", "Requests in the queue.")
        self.queue_limit = series.gauge("queue_limit_requests", "The most that may wait.")
        self._files = series.gauge(
            "model_file_info", "Each model's file.", "role", "file", "bytes", "fingerprint"
        )
        self._running = series.gauge("requests_running", "Requests being generated.")
        self._busy = series.gauge(
            "step_running_seconds", "How long the present step has run; 0 if idle."
        )
        self._kernels = series.gauge(
            "kernels_info", "Each model's CPU kernels.", "role", "kernels", "instructions"
        )
        self._queue_seconds = series.histogram(
            "request_queue", "From arrival until there is room.", _WAIT_BUCKETS
        )
        self._first_token_seconds = series.histogram(
            "time_to_first_token", "From arrival.", _WAIT_BUCKETS
        )
        self._token_seconds = series.histogram(
            "time_per_output_token", "A request's mean.", _TOKEN_BUCKETS
        )
        self._duration_seconds = series.histogram(
            "request_duration", "From arrival to the end.", _REQUEST_BUCKETS
        )

    def watch_load(
        self, waiting: Callable[[], int], running: Callable[[], int], busy: Callable[[], float]
    ) -> None:
        self._waiting.set_function(waiting)
        self._running.set_function(running)
        self._busy.set_function(busy)
        self.llama.watch_load(waiting, running)

    def watch_tuner(self, tuner: Tuner) -> StepMetrics:
        """Adds the series that depend on the arms, once the models are loaded."""
        self._steps.watch(tuner)
        self.registry.register(ArmCollector(tuner))
        return self._steps

    def watch_tiles(self, encoded: Callable[[], int]) -> None:
        self._series.reading(
            "image_tiles_encoded", "Tiles that the projector has encoded.", encoded
        )

    def name_devices(self, devices: dict[str, str]) -> None:
        model_info = self._series.gauge("model_info", "Where each model runs.", "role", "device")
        for role, device in devices.items():
            model_info.labels(role, device).set(1)

    def name_files(self, by_role: dict[str, ModelFile]) -> None:
        for role, file in by_role.items():
            self._files.labels(role, file.name, file.bytes, file.fingerprint).set(1)

    def name_kernels(self, by_role: dict[str, KernelSet]) -> None:
        for role, kernels in by_role.items():
            self._kernels.labels(role, kernels.name, kernels.instructions or "").set(1)

    def finished(self, usage: Usage, ending: Ending) -> None:
        self._requests[ending].inc()
        self.llama.finished(usage)
        self.clients.finished(usage)
        self._cached_tokens.inc(usage.cached_tokens)
        if usage.started_at:
            self._queue_seconds.observe(usage.started_at - usage.queued_at)
        if ending in ("stop", "length"):
            self._duration_seconds.observe(usage.last_token_at - usage.queued_at)
        if usage.generated_tokens:
            self._first_token_seconds.observe(usage.first_token_at - usage.queued_at)
        if speed := usage.tokens_per_second:
            self._token_seconds.observe(1 / speed)
            before = speed if self._mean_speed is None else self._mean_speed
            self._mean_speed = before + self._speed_weight * (speed - before)
            self._request_speed.set(self._mean_speed)
