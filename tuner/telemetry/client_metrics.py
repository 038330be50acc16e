"""What each key has used, and what was refused."""

from collections.abc import Iterable

from spectune.tuner.config.keys import UNNAMED
from spectune.tuner.telemetry.series import Series
from spectune.tuner.telemetry.usage import Usage

CAUSES = {
    400: ("bad_request", "context_overflow"),
    401: ("bad_key",),
    403: ("foreign_origin",),
    404: ("no_such_route",),
    405: ("wrong_method",),
    408: ("slow_body",),
    413: ("large_body",),
    422: ("schema_violation",),
    429: ("queue_full", "too_many_bodies"),
    501: ("not_supported",),
    503: ("unavailable", "loading", "stopping"),
}
"""Why a request may get each status. The first holds unless the refusal names another."""

_MAX_NAMES = 100
_OTHER = "other"


class ClientMetrics:
    def __init__(self, series: Series) -> None:
        self._requests = series.counter("key_requests", "Requests ended.", "key")
        self._prompt_tokens = series.counter("key_prompt_tokens", "Tokens prefilled.", "key")
        self._generated = series.counter("key_generation_tokens", "Tokens generated.", "key")
        self._queue_seconds = series.counter("key_queue_seconds", "Time in the queue.", "key")
        self._refusals = series.counter("refusals", "Requests refused.", "status", "cause")
        self.failures = series.counter("failures", "Requests that failed through our fault.")
        self.failed_reloads = series.counter("reload_failures", "Reloads that changed nothing.")
        self._names: set[str] = set()
        self.name_keys([UNNAMED])
        for status, causes in CAUSES.items():
            for cause in causes:
                self._refusals.labels(status, cause)

    def name_keys(self, names: Iterable[str]) -> None:
        """Starts their series. Past the limit, which holds over all reloads, names share one."""
        for name in names:
            if len(self._names) <= _MAX_NAMES:
                self._names.add(name)
            for counter in self._requests, self._prompt_tokens, self._generated:
                counter.labels(self._label(name))
            self._queue_seconds.labels(self._label(name))

    def refused(self, status: int, cause: str) -> None:
        self._refusals.labels(status, cause).inc()

    def finished(self, usage: Usage) -> None:
        label = self._label(usage.caller.key_name or UNNAMED)
        self._requests.labels(label).inc()
        self._prompt_tokens.labels(label).inc(usage.prefilled_tokens)
        self._generated.labels(label).inc(usage.generated_tokens)
        self._queue_seconds.labels(label).inc(max(0.0, usage.queue_seconds))

    def _label(self, name: str) -> str:
        return name if name in self._names else _OTHER
