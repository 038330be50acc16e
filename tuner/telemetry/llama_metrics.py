"""llama-server's `llamacpp:*` series, for the dashboards that are built on them."""

from collections import Counter
from collections.abc import Callable, Mapping

from spectune.runtime.step import Step
from spectune.tuner.telemetry.usage import Usage

_PER_POSITION = "spec_decode_num_accepted_tokens_per_pos_total"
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
    """It writes its own text: the client library would rename a counter without `_total`."""

    def __init__(self) -> None:
        self._totals = dict.fromkeys([*_COUNTERS, "rounds", "decoded"], 0.0)
        self._scraped = self._totals.copy()
        self._accepted_at: Counter[int] = Counter()
        self._waiting: Callable[[], int] = lambda: 0
        self._running = self._waiting

    def watch_load(self, waiting: Callable[[], int], running: Callable[[], int]) -> None:
        self._waiting, self._running = waiting, running

    def observe(self, step: Step) -> None:
        totals, tokens = self._totals, step.tokens
        totals["n_decode_total"] += 1
        totals["rounds"] += len(step.rounds)
        totals["tokens_predicted_total"] += tokens
        if step.is_prefill:
            totals["prompt_tokens_total"] += sum(each.prefill_tokens for each in step.rounds)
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
            held = len(usage.request.prompt) + usage.generated_tokens
            self._totals["n_tokens_max"] = max(self._totals["n_tokens_max"], held)
            self._totals["prompt_tokens_cached_total"] += usage.cached_tokens

    def exposition(self) -> str:
        """Each call starts the two speeds afresh."""
        totals = self._totals.copy()
        new = {name: value - self._scraped[name] for name, value in totals.items()}
        self._scraped = totals
        gauges = [
            _ratio(new["prompt_tokens_total"], new["prompt_seconds_total"]),
            _ratio(new["decoded"], new["tokens_predicted_seconds_total"]),
            self._running(),
            self._waiting(),
            _ratio(totals["rounds"], totals["n_decode_total"]),
        ]
        by_position = {f'{{position="{at}"}}': n for at, n in dict(self._accepted_at).items()}
        families = [
            *(_family(n, about, "counter", {"": totals[n]}) for n, about in _COUNTERS.items()),
            _family(_PER_POSITION, "Drafted tokens accepted, by position.", "counter", by_position),
            *(
                _family(name, about, "gauge", {"": value})
                for (name, about), value in zip(_GAUGES.items(), gauges, strict=True)
            ),
        ]
        return "".join(families)


def _ratio(amount: float, of: float) -> float:
    return amount / of if of else 0.0


def _family(name: str, about: str, kind: str, by_labels: Mapping[str, float]) -> str:
    name = f"llamacpp:{name}"
    samples = "".join(f"{name}{labels} {value}\n" for labels, value in by_labels.items())
    return f"# HELP {name} {about}\n# TYPE {name} {kind}\n{samples}"
