"""Declares Prometheus series under our prefix, each existing from the start."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector


@dataclass(eq=False)
class _Reading(Collector):
    name: str
    help_text: str
    read: Callable[[], float]

    def collect(self) -> Iterable[Metric]:
        return [CounterMetricFamily(self.name, self.help_text, self.read())]


class Series:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry

    def counter(self, name: str, help_text: str, *labels: str) -> Counter:
        return Counter(f"spectune_{name}", help_text, labels, registry=self._registry)

    def counters(
        self, name: str, help_text: str, label: str, values: Iterable[str]
    ) -> dict[str, Counter]:
        family = self.counter(name, help_text, label)
        return {value: family.labels(value) for value in values}

    def reading(self, name: str, help_text: str, read: Callable[[], float]) -> None:
        """Declares a counter whose value is kept elsewhere, and read at each scrape."""
        self._registry.register(_Reading(f"spectune_{name}", help_text, read))

    def gauge(self, name: str, help_text: str, *labels: str) -> Gauge:
        return Gauge(f"spectune_{name}", help_text, labels, registry=self._registry)

    def histogram(self, name: str, help_text: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(
            f"spectune_{name}_seconds", help_text, registry=self._registry, buckets=buckets
        )
