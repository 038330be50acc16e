"""Declares Prometheus series under our prefix, each existing from the start."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram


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

    def gauge(self, name: str, about: str, *labels: str) -> Gauge:
        return Gauge(f"spectune_{name}", about, labels, registry=self._registry)

    def histogram(self, name: str, about: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(
            f"spectune_{name}_seconds", about, registry=self._registry, buckets=buckets
        )
