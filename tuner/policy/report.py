"""Which setting llama-server should be given, judged by the long-run totals."""

import math
from pathlib import Path
from statistics import NormalDist
from typing import Literal

import numpy as np
from pydantic import BaseModel

from spectune.bandit import Floats
from spectune.bandit.cost import VERIFY_WIDTHS, Prices
from spectune.bandit.shadow import Setting
from spectune.tuner.policy.learner import Learner
from spectune.tuner.policy.tuner import Regime, Tuner

THIN_STEPS = 200
"""With fewer steps than this behind the winner, the text so far decides more than the setting."""

_MIN_GAIN = 1.02
"""A setting with one more moving part has to win by this much."""
_STEP_SD = 0.5
"""The luck in one step's log speed. A few samples are too few to show their own spread."""
_INTERVAL_ERRORS = NormalDist().inv_cdf(0.975)


DraftKind = Literal["model", "mtp"]


class Ngram(BaseModel):
    type: Literal["ngram-simple"] = "ngram-simple"
    size_n: int
    size_m: int


class Entry(BaseModel):
    """One fixed setting, as it would have done on the text served."""

    name: str
    draft: Literal["model", "off"]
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
    draft_model: str | None
    draft_kind: DraftKind = "model"
    """With mtp, an entry's `model` is the target's own multi-token-prediction head."""
    regime: Regime
    """The kind of request that most tokens came from. Only those are reported on."""
    served_steps: int
    tuned_speedup: float | None
    winner: Entry | None
    others: list[Entry]
    """Fastest first. These and the winner are priced for stock kernels, which llama-server has."""
    own_winner: Entry | None = None
    """The winner on our own kernels, if those are what ran."""


def make_report(
    tuner: Tuner,
    target_model: Path,
    draft_model: Path | None,
    draft_kind: DraftKind = "model",
    stock_curve: Floats | None = None,
) -> Report:
    """`stock_curve` is what each width costs on stock kernels, if the tuner ran on our own."""
    regime, learner = max(tuner.learners.items(), key=lambda item: item[1].served.tokens)
    served, entries, own_winner = learner.served, [], None
    if served.steps:
        prices = tuner.costs.prices(served.depth_tokens // served.steps)
        entries = _entries(tuner, learner, prices)
        if stock_curve is not None:
            own_winner = max(entries, key=_merit, default=None)
            entries = _entries(tuner, learner, prices.at_least(stock_curve))
    winner = max(entries, key=_merit, default=None)
    return Report(
        target_model=str(target_model),
        draft_model=str(draft_model) if draft_model else None,
        draft_kind=draft_kind,
        regime=regime,
        served_steps=served.steps,
        tuned_speedup=served.target_only_seconds / served.seconds if served.seconds else None,
        winner=winner,
        others=sorted((each for each in entries if each is not winner), key=lambda e: -e.speedup),
        own_winner=own_winner,
    )


def _merit(entry: Entry) -> float:
    """Halfway to the lower bound, so that no setting wins on a width that was never timed."""
    parts = (entry.draft == "model") + (entry.ngram is not None)
    return math.sqrt(entry.speedup * entry.speedup_low) / _MIN_GAIN**parts


def _entries(tuner: Tuner, learner: Learner, prices: Prices) -> list[Entry]:
    served, totals, settings = learner.served, learner.totals, learner.roster.exportable
    # A fixed setting's draft model reads every prompt, whether or not that pays.
    reading = served.prompt_tokens * prices.bulk_token / served.tokens
    searching = served.suffix_seconds / served.target_only_seconds
    passes = totals.passes_a_token(prices)
    passes += [reading * bool(each.n_max) + searching * bool(each.ngram_n) for each in settings]
    errors = np.hypot(totals.errors(), _cost_errors(tuner, totals.usage, prices))
    drafts = np.array([each != Setting() for each in settings])
    errors = np.hypot(errors, drafts * _STEP_SD / np.sqrt(np.maximum(totals.steps, 1)))
    target_only_speed = served.tokens / served.target_only_seconds
    return [
        _entry(setting, 1 / passes[row], errors[row], target_only_speed, int(totals.steps[row]))
        for row, setting in enumerate(settings)
        if totals.steps[row]
    ]


def _cost_errors(tuner: Tuner, usage: Floats, prices: Prices) -> Floats:
    """The standard error of each setting's log cost over target-only's, from the verify curve."""
    with np.errstate(invalid="ignore"):
        shares = usage[:, :VERIFY_WIDTHS] * prices.verify / prices.of(usage)[:, None]
    shares[:, 0] -= shares.sum(axis=1)
    covariance = tuner.costs.verify.covariance[:VERIFY_WIDTHS, :VERIFY_WIDTHS]
    errors: Floats = np.sqrt(np.abs((shares @ covariance * shares).sum(axis=1)))
    return errors


def _entry(setting: Setting, speedup: float, error: float, speed: float, steps: int) -> Entry:
    spread = math.exp(_INTERVAL_ERRORS * error)
    return Entry(
        name=setting.name,
        draft="model" if setting.n_max else "off",
        n_max=setting.n_max,
        p_min=setting.p_min,
        ngram=Ngram(size_n=setting.ngram_n, size_m=setting.ngram_m) if setting.ngram_n else None,
        tokens_per_second=speedup * speed,
        speedup=speedup,
        speedup_low=speedup / spread,
        speedup_high=speedup * spread,
        steps=steps,
    )
