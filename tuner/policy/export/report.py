"""Which setting llama-server should be given, judged by the long-run totals."""

import math
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, model_validator

from spectune.bandit import Floats
from spectune.tuner.policy.costs.table import VERIFY_WIDTHS, Costs, Stock
from spectune.tuner.policy.scoring.regime_stats import Regime, RegimeStats
from spectune.tuner.policy.scoring.shadow import Setting
from spectune.tuner.policy.tuner import Tuner

THIN_STEPS = 200
"""With fewer steps than this behind the winner, the text so far decides more than the setting."""

_MIN_GAIN = 1.02
"""A setting with one more moving part has to win by this much."""
_STEP_SD = 0.5
"""The luck in one step's log speed. A few samples are too few to show their own spread."""
_INTERVAL_ERRORS = 1.96
"""Standard errors in half of a 95% interval."""
_MOST_ERROR = 10.0
"""In a log speed. Such an interval says nothing already, and a far wider one overflows."""


class _Estimate(NamedTuple):
    speedup: float
    error: float
    """The standard error of its logarithm."""
    steps: int


_NO_EVIDENCE = _Estimate(1.0, _STEP_SD, 0)


class Ngram(BaseModel):
    type: Literal["ngram-simple"] = "ngram-simple"
    size_n: int
    size_m: int


class Entry(BaseModel):
    """One fixed setting, as it would have done on the text served."""

    name: str
    draft: Literal["model", "off"]
    spec_type: str | None = None
    """llama-server's name for that model's kind of drafting."""
    n_max: int
    p_min: float
    ngram: Ngram | None
    tokens_per_second: float
    speedup: float
    speedup_low: float
    speedup_high: float
    """The ends of a 95% interval, from the variety of the text and the doubt about the costs."""
    steps: int


class Report(BaseModel):
    target_model: str
    target_fingerprint: str | None = None
    """Of that file's contents when it was served."""
    settings: dict[str, Any] = {}
    """Those that the user had set, and that bear on the speed."""
    draft_model: str | None
    draft_kind: Literal["model", "mtp"] = "model"
    """It is mtp if the target's multi-token-prediction head is the first drafter with a model."""
    draft_type: str = "draft-simple"
    """llama-server's `--spec-type` for the file in `draft_model`."""
    regime: Regime
    """The kind of request that took the most time. The figures are for all kinds together."""
    steps_by_regime: dict[Regime, int] = {}
    served_steps: int
    tuned_speedup: float | None
    winner: Entry | None
    others: list[Entry]
    """Fastest first. These and the winner are costed for stock kernels, which llama-server has."""
    own_winner: Entry | None = None
    """The winner on our own kernels, if those are what ran."""

    @model_validator(mode="after")
    def _names_each_spec_type(self) -> Self:
        """An earlier release, in a file or at the end of a URL, gave only `draft_kind`."""
        for entry in filter(None, [self.winner, self.own_winner, *self.others]):
            if entry.draft == "model" and not entry.spec_type:
                entry.spec_type = "draft-mtp" if self.draft_kind == "mtp" else "draft-simple"
        return self


def make_report(
    tuner: Tuner, target_model: Path, draft_model: Path | None, stock: Stock | None = None
) -> Report:
    """`stock` is given if the tuner ran on our own kernels."""
    regime = max(tuner.regimes, key=lambda name: tuner.regimes[name].served.target_only_seconds)
    used = {name: stats for name, stats in tuner.regimes.items() if stats.served.steps}
    entries, own_winner = _overall_entries(tuner, list(used.values()), None), None
    if stock:
        own_winner = max(entries, key=_merit, default=None)
        entries = _overall_entries(tuner, list(used.values()), stock)
    seconds = sum(stats.served.seconds for stats in used.values())
    target_only_seconds = sum(stats.served.target_only_seconds for stats in used.values())
    spec_types = [tuner.drafters.traits[name].spec_type for name in tuner.drafters.models]
    winner = max(entries, key=_merit, default=None)
    return Report(
        target_model=str(target_model),
        draft_model=str(draft_model) if draft_model else None,
        draft_kind="mtp" if spec_types[:1] == ["draft-mtp"] else "model",
        draft_type=spec_types[0]
        if draft_model and spec_types and spec_types[0]
        else "draft-simple",
        regime=regime,
        steps_by_regime={name: stats.served.steps for name, stats in used.items()},
        served_steps=sum(stats.served.steps for stats in used.values()),
        tuned_speedup=target_only_seconds / seconds if seconds else None,
        winner=winner,
        others=sorted((each for each in entries if each is not winner), key=lambda e: -e.speedup),
        own_winner=own_winner,
    )


def _merit(entry: Entry) -> float:
    """Halfway to the lower bound, so that no setting wins on a width that was never timed."""
    parts = (entry.draft == "model") + (entry.ngram is not None)
    return math.sqrt(entry.speedup * entry.speedup_low) / _MIN_GAIN**parts


def _overall_entries(tuner: Tuner, regimes: list[RegimeStats], stock: Stock | None) -> list[Entry]:
    """Each setting over all the traffic: its time is the sum of its times for each kind.

    If a kind of request has no evidence on a setting, the setting is taken to gain nothing there.
    """
    estimates = []
    for stats in regimes:
        costs = tuner.costs.model.costs(stats.served.depth_tokens // stats.served.steps)
        costs = costs.on_stock(stock) if stock else costs
        estimates.append(_estimates(tuner, stats, costs))
    plain_seconds = np.array([stats.served.target_only_seconds for stats in regimes])
    tokens = sum(stats.served.tokens for stats in regimes)
    entries = []
    for candidate in dict.fromkeys(key for each in estimates for key in each):
        speedups, errors, steps = np.array([e.get(candidate, _NO_EVIDENCE) for e in estimates]).T
        seconds = plain_seconds / speedups
        overall = _Estimate(
            speedup=plain_seconds.sum() / seconds.sum(),
            error=errors @ seconds / seconds.sum(),
            steps=int(steps.sum()),
        )
        entries.append(_entry(*candidate, overall, tokens / plain_seconds.sum()))
    return entries


def _estimates(
    tuner: Tuner, stats: RegimeStats, costs: Costs
) -> dict[tuple[Setting, str | None], _Estimate]:
    """By setting, and llama-server's name for its drafter."""
    served, totals, estimates = stats.served, stats.totals, {}
    searching = served.suffix_seconds / served.target_only_seconds
    text_errors = totals.errors()
    for drafter, group in tuner.arms.groups.items():
        spec_type = tuner.drafters.traits[drafter].spec_type if drafter else None
        if drafter and not spec_type:
            continue
        passes = totals.passes_a_token(group.rows, costs, drafter)
        if drafter:  # A fixed setting's drafter prefills every prompt, whether or not that pays.
            passes += served.prompt_tokens * costs.prefill_token(drafter) / served.tokens
        cost_errors = _cost_errors(tuner, totals.usage[group.rows], costs, drafter)
        errors, counts = np.hypot(text_errors[group.rows], cost_errors), totals.steps[group.rows]
        for setting, cost, error, steps in zip(
            group.grid.settings, passes, errors, counts, strict=True
        ):
            if steps:
                luck = _STEP_SD / math.sqrt(steps) * (setting != Setting())
                speedup = 1 / (cost + searching * bool(setting.ngram_n))
                estimate = _Estimate(speedup, math.hypot(error, luck), int(steps))
                estimates[setting, spec_type] = estimate
    return estimates


def _cost_errors(tuner: Tuner, usage: Floats, costs: Costs, drafter: str | None) -> Floats:
    """The standard error of each setting's log cost over target-only's, from the verify curve."""
    with np.errstate(invalid="ignore"):
        shares = usage[:, :VERIFY_WIDTHS] * costs.verify / costs.of(usage, drafter)[:, None]
    shares[:, 0] -= shares.sum(axis=1)
    covariance = tuner.costs.model.verify.covariance[:VERIFY_WIDTHS, :VERIFY_WIDTHS]
    errors: Floats = np.sqrt(np.abs((shares @ covariance * shares).sum(axis=1)))
    return errors


def _entry(setting: Setting, spec_type: str | None, estimate: _Estimate, speed: float) -> Entry:
    speedup, error, steps = estimate
    spread = math.exp(_INTERVAL_ERRORS * min(error, _MOST_ERROR))
    return Entry(
        name=setting.name,
        draft="model" if setting.n_max else "off",
        spec_type=spec_type,
        n_max=setting.n_max,
        p_min=setting.p_min,
        ngram=Ngram(size_n=setting.ngram_n, size_m=setting.ngram_m) if setting.ngram_n else None,
        tokens_per_second=speedup * speed,
        speedup=speedup,
        speedup_low=speedup / spread,
        speedup_high=speedup * spread,
        steps=steps,
    )
