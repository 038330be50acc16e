"""Declares Prometheus series under our prefix, each existing from the start."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector


@dataclass(eq=False)
class _Reading(Collector):
    name: str
    about: str
    read: Callable[[], float]

    def collect(self) -> Iterable[Metric]:
        return [CounterMetricFamily(self.name, self.about, self.read())]


class Series:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry

    def counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(f"spectune_{name}", about, labels, registry=self._registry)

    def counters(
        self, name: str, about: str, label: str, values: Iterable[str]
    ) -> dict[str, Counter]:
        family = self.counter(name, about, label)
        return {value: family.labels(value) for value in values}

    def reading(self, name: str, about: str, read: Callable[[], float]) -> None:
        """A counter that is kept elsewhere."""
        self._registry.register(_Reading(f"spectune_{name}", about, read))

    def gauge(self, name: str, about: str, *labels: str) -> Gauge:
        return Gauge(f"spectune_{name}", about, labels, registry=self._registry)

    def histogram(self, name: str, about: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(
            f"spectune_{name}_seconds", about, registry=self._registry, buckets=buckets
        )
