"""Contenders' speeds on each clock, as ratios with their spread. NaN, null in JSON, is none."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

from spectune.bandit import Flags, Floats
from spectune.tuner.tools.bench.contenders import TUNED
from spectune.tuner.tools.bench.race import Race

ALL = "all"

Clock = Literal["decode", "from_first_token", "with_prefill"]
CLOCKS: tuple[Clock, ...] = ("decode", "from_first_token", "with_prefill")

_RESAMPLES = 2000


class Ratio(BaseModel):
    value: float = np.nan
    low: float = np.nan
    high: float = np.nan
    """The ends of a 90% interval, from resampling the prompts, or the rounds under load."""


class Speed(BaseModel):
    tokens_per_second: float
    speedup: Ratio
    """Over the baseline."""
    over_reference: Ratio
    """Over the contender that drafts nothing on the same kernels: what drafting alone gives."""
    tuned_over_it: Ratio


def speeds(race: Race, baseline: str) -> dict[str, dict[Clock, dict[str, Speed]]]:
    """By contender, clock and task."""
    clocks: tuple[Clock, ...] = CLOCKS if race.clients == 1 else ("with_prefill",)
    by_clock = {clock: _compare(race, clock, baseline) for clock in clocks}
    return {
        each.name: {clock: by_clock[clock][each.name] for clock in clocks}
        for each in race.contenders
    }


def _compare(race: Race, clock: Clock, baseline: str) -> dict[str, dict[str, Speed]]:
    # With no draft model, each contender's own first token says the same with less noise.
    if clock == "decode" and not any(each.has_draft_model for each in race.contenders):
        clock = "from_first_token"
    measured = {each.name: _measure(race, each.name, clock) for each in race.contenders}

    def ratio(name: str, other: str | None, mask: Flags) -> Ratio:
        if name not in measured or other not in measured:
            return Ratio()
        if clock == "decode" and race.reference(name) != race.reference(other):
            return Ratio()
        return _ratio(measured[name][mask], measured[other][mask])

    return {
        name: {
            task: Speed(
                tokens_per_second=float(_speed(own[mask])),
                speedup=ratio(name, baseline, mask),
                over_reference=ratio(name, race.reference(name), mask),
                tuned_over_it=ratio(TUNED, name, mask),
            )
            for task, mask in _tasks(race, len(own)).items()
        }
        for name, own in measured.items()
    }


def _measure(race: Race, name: str, clock: Clock) -> Floats:
    """Tokens and seconds, a row for each prompt or round.

    The decode clock leaves out the target's prefill, and no more: it takes the reference's time to
    first token off, so a draft model's prefill counts whether it comes before the first token or
    after. Other kernels prefill at another speed, so theirs cannot stand in.
    """
    if race.clients > 1:
        # One client's prefill overlaps another's decoding, so it cannot be taken off.
        return np.array([(each.tokens, each.seconds) for each in race.rounds_of(name)])
    measured = np.array([(each.tokens, each.seconds) for each in race.results_of(name)], float)
    if clock != "with_prefill":
        whose = race.reference(name) if clock == "decode" else name
        measured[:, 1] -= [each.first_token_seconds for each in race.results_of(whose)] or np.nan
    return measured


def _tasks(race: Race, rows: int) -> dict[str, Flags]:
    """Each task's rows. A round mixes tasks."""
    tasks = np.array([each.task for each in race.prompts])
    names = sorted(set(tasks.tolist()) - {ALL}) if race.clients == 1 else []
    return {ALL: np.ones(rows, dtype=bool)} | {name: tasks == name for name in names}


def _speed(tokens_and_seconds: Floats) -> Floats:
    """NaN where noise in a long prefill has swallowed a short answer."""
    totals = tokens_and_seconds.sum(axis=-2)
    speed: Floats = totals[..., 0] / np.where(totals[..., 1] > 0, totals[..., 1], np.nan)
    return speed


def _ratio(own: Floats, other: Floats) -> Ratio:
    draws = np.random.default_rng(0).integers(len(own), size=(_RESAMPLES, len(own)))
    ratios = _speed(own[draws]) / _speed(other[draws])
    is_usable = np.isnan(ratios).mean() < 0.05
    low, high = np.nanquantile(ratios, [0.05, 0.95]) if is_usable else (np.nan, np.nan)
    return Ratio(value=float(_speed(own) / _speed(other)), low=low, high=high)
