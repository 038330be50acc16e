"""What one of our own contenders says of itself: its kernels, its drafters' work, its latency."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Self

import httpx
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

WATCHED_ROUTES = ("/health", "/metrics")
STOCK = "stock"

_POLL_SECONDS = 5.0
"""Only our own contenders are polled, and on a small machine each answer takes a core from them."""
_SERIES = {
    "spectune_drafter_draft_tokens_total": "drafted_tokens",
    "spectune_drafter_accepted_tokens_total": "accepted_tokens",
    "spectune_drafter_seconds_total": "seconds",
}


class KernelSet(BaseModel):
    """The code that multiplies a contender's matrices."""

    name: str = STOCK
    """llama.cpp's are "stock", spectune's "own", and ik_llama.cpp's "ik"."""
    instructions: str | None = None


class Work(BaseModel):
    """What one drafter has drafted, how much of that was accepted, and how long it took."""

    drafted_tokens: int = 0
    accepted_tokens: int = 0
    seconds: float = 0.0

    def __add__(self, other: Self) -> Self:
        return self.model_validate({name: value + getattr(other, name) for name, value in self})

    def __sub__(self, other: Self) -> Self:
        return self.model_validate({name: value - getattr(other, name) for name, value in self})


class Findings(BaseModel):
    drafters: dict[str, Work] = {}
    worst_latency_seconds: dict[str, float] = {}
    """The keys are routes."""


def kernels_in_use(client: httpx.Client) -> KernelSet:
    status = client.get("/status").raise_for_status().json()
    return KernelSet.model_validate(status.get("kernels", {}))


@contextmanager
def probing(client: httpx.Client) -> Iterator[Findings]:
    """Yields findings that are filled in when the block ends, and cover only the block."""
    findings = Findings()
    before = _work(client)
    is_over = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        polling = pool.submit(_poll, client, is_over)
        try:
            yield findings
        finally:
            is_over.set()
    findings.worst_latency_seconds = polling.result()
    done = {name: work - before.get(name, Work()) for name, work in _work(client).items()}
    findings.drafters = {name: work for name, work in done.items() if work != Work()}


def _poll(client: httpx.Client, is_over: threading.Event) -> dict[str, float]:
    worst = dict.fromkeys(WATCHED_ROUTES, 0.0)
    while True:
        for route in worst:
            started = time.perf_counter()
            client.get(route).raise_for_status()
            worst[route] = max(worst[route], time.perf_counter() - started)
        if is_over.wait(_POLL_SECONDS):
            return worst


def _work(client: httpx.Client) -> dict[str, Work]:
    metrics = client.get("/metrics").raise_for_status().text
    by_drafter: dict[str, dict[str, float]] = {}
    for family in text_string_to_metric_families(metrics):
        for sample in family.samples:
            if field := _SERIES.get(sample.name):
                counters = by_drafter.setdefault(sample.labels["drafter"], {})
                counters[field] = sample.value
    return {name: Work.model_validate(counters) for name, counters in by_drafter.items()}
