"""llama-server's `llamacpp:*` series, for the dashboards that are built on them."""

from collections import Counter
from collections.abc import Callable, Mapping

from spectune.runtime.step import Step
from spectune.tuner.telemetry.usage import Usage

_PER_POSITION = "spec_decode_num_accepted_tokens_per_pos_total"
_PER_POSITION_HELP = "Drafted tokens accepted, by position."
_COUNTERS = {
    "prompt_tokens_total": "Prompt tokens that the target prefilled.",
    "prompt_tokens_cached_total": "Prompt tokens found in the cache.",
    "prompt_seconds_total": "Time in prefill steps.",
    "tokens_predicted_total": "Tokens generated.",
    "tokens_predicted_seconds_total": "Each request's time in the other steps.",
    "n_decode_total": "Steps.",
    "n_tokens_max": "The most tokens that one request has held.",
    "spec_decode_num_draft_tokens_total": "Tokens drafted.",
    "spec_decode_num_accepted_tokens_total": "Drafted tokens accepted.",
    "spec_decode_num_drafts_total": "Drafts verified.",
}
_GAUGES = {
    "prompt_tokens_seconds": "Tokens prefilled a second, since the last scrape.",
    "predicted_tokens_seconds": "One request's tokens a second, since the last scrape.",
    "requests_processing": "Requests being generated.",
    "requests_deferred": "Requests in the queue.",
    "n_busy_slots_per_decode": "The mean number of requests in a step.",
}


class LlamaMetrics:
    """Writes the series as text, since the client library renames a counter without `_total`."""

    def __init__(self) -> None:
        self._totals = dict.fromkeys([*_COUNTERS, "rounds", "decoded"], 0.0)
        self._scraped = self._totals.copy()
        self._accepted_at: Counter[int] = Counter()
        self._waiting: Callable[[], int] = lambda: 0
        self._running = self._waiting

    def watch_load(self, waiting: Callable[[], int], running: Callable[[], int]) -> None:
        self._waiting = waiting
        self._running = running

    def observe(self, step: Step) -> None:
        totals = self._totals
        tokens = step.tokens
        totals["n_decode_total"] += 1
        totals["rounds"] += len(step.rounds)
        totals["tokens_predicted_total"] += tokens
        if step.is_prefill:
            totals["prompt_tokens_total"] += sum(round_.prefill_tokens for round_ in step.rounds)
            totals["prompt_seconds_total"] += step.seconds
            return
        totals["decoded"] += tokens
        totals["tokens_predicted_seconds_total"] += step.seconds * len(step.rounds)
        for round_ in step.rounds:
            if round_.draft.nodes:
                totals["spec_decode_num_drafts_total"] += 1
                totals["spec_decode_num_draft_tokens_total"] += len(round_.draft.nodes)
                totals["spec_decode_num_accepted_tokens_total"] += round_.accepted
                for position in range(round_.reached):
                    self._accepted_at[position] += position < round_.accepted

    def finished(self, usage: Usage) -> None:
        if usage.generated_tokens or usage.prefilled_tokens:
            held_tokens = len(usage.request.prompt) + usage.generated_tokens
            self._totals["n_tokens_max"] = max(self._totals["n_tokens_max"], held_tokens)
            self._totals["prompt_tokens_cached_total"] += usage.cached_tokens

    def exposition(self) -> str:
        """Returns every series in Prometheus's format. Each call starts the two speeds afresh."""
        totals = self._totals.copy()
        since_scrape = {name: value - self._scraped[name] for name, value in totals.items()}
        self._scraped = totals
        gauge_values = [
            _ratio(since_scrape["prompt_tokens_total"], since_scrape["prompt_seconds_total"]),
            _ratio(since_scrape["decoded"], since_scrape["tokens_predicted_seconds_total"]),
            self._running(),
            self._waiting(),
            _ratio(totals["rounds"], totals["n_decode_total"]),
        ]
        accepted_at = dict(self._accepted_at)  # The engine's thread may add to it meanwhile.
        by_position = {
            f'{{position="{position}"}}': count for position, count in accepted_at.items()
        }

        families = [
            _family(name, help_text, kind="counter", by_labels={"": totals[name]})
            for name, help_text in _COUNTERS.items()
        ]
        families.append(
            _family(_PER_POSITION, _PER_POSITION_HELP, kind="counter", by_labels=by_position)
        )
        for (name, help_text), value in zip(_GAUGES.items(), gauge_values, strict=True):
            families.append(_family(name, help_text, kind="gauge", by_labels={"": value}))
        return "".join(families)


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0


def _family(name: str, help_text: str, *, kind: str, by_labels: Mapping[str, float]) -> str:
    name = f"llamacpp:{name}"
    samples = "".join(f"{name}{labels} {value}\n" for labels, value in by_labels.items())
    return f"# HELP {name} {help_text}\n# TYPE {name} {kind}\n{samples}"
