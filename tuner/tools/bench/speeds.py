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
_HELD_BACK_RATIO = 20
"""An answer that comes this many times as fast as its server's usual was sent all at once."""


class Ratio(BaseModel):
    value: float = np.nan
    low: float = np.nan
    high: float = np.nan
    """The ends of a 90% interval, from resampling the prompts, or the rounds under load."""


class Speed(BaseModel):
    tokens_per_second: float
    speedup: Ratio
    """The speed over the baseline's."""
    over_reference: Ratio
    """The speed over target-only on the same kernels, which is what drafting alone gives."""
    tuned_over_it: Ratio


def speeds(race: Race, baseline: str) -> dict[str, dict[Clock, dict[str, Speed]]]:
    """Returns the speeds by contender, then by clock, then by task."""
    clocks: tuple[Clock, ...] = CLOCKS if race.clients == 1 else ("with_prefill",)
    by_clock = {clock: _compare(race, clock, baseline) for clock in clocks}
    return {
        contender.name: {clock: by_clock[clock][contender.name] for clock in clocks}
        for contender in race.contenders
    }


def _compare(race: Race, clock: Clock, baseline: str) -> dict[str, dict[str, Speed]]:
    # With no draft model, each contender's own first token says the same with less noise.
    if clock == "decode" and not any(contender.has_draft_model for contender in race.contenders):
        clock = "from_first_token"
    measured = {
        contender.name: _measure(race, contender.name, clock) for contender in race.contenders
    }
    tasks = _tasks(race, len(measured[baseline]))
    if clock != "with_prefill":
        is_streamed = _streamed(race)
        tasks = {task: mask & is_streamed for task, mask in tasks.items()}

    def ratio(name: str, other: str | None, mask: Flags) -> Ratio:
        if name not in measured or other not in measured or not mask.any():
            return Ratio()
        if clock == "decode" and race.reference(name) != race.reference(other):
            return Ratio()
        return _ratio(measured[name][mask], measured[other][mask])

    return {
        name: {
            task: Speed(
                tokens_per_second=float(_speed(rows[mask])),
                speedup=ratio(name, baseline, mask),
                over_reference=ratio(name, race.reference(name), mask),
                tuned_over_it=ratio(TUNED, name, mask),
            )
            for task, mask in tasks.items()
        }
        for name, rows in measured.items()
    }


def _measure(race: Race, name: str, clock: Clock) -> Floats:
    """Returns a contender's tokens and seconds, with a row for each prompt or round.

    The decode clock leaves out the target's prefill, and no more: it takes the reference's time to
    first token off, so a draft model's prefill counts whether it comes before the first token or
    after. Other kernels prefill at another speed, so theirs cannot stand in.
    """
    if race.clients > 1:
        # One client's prefill overlaps another's decoding, so it cannot be taken off.
        rounds = race.rounds_of(name)
        return np.array([(race_round.tokens, race_round.seconds) for race_round in rounds])
    answers = race.results_of(name)
    measured = np.array([(answer.tokens, answer.seconds) for answer in answers], float)
    if clock != "with_prefill":
        prefill_source = race.reference(name) if clock == "decode" else name
        prefill_seconds = [answer.first_token_seconds for answer in race.results_of(prefill_source)]
        measured[:, 1] -= prefill_seconds or np.nan
    return measured


def _streamed(race: Race) -> Flags:
    """Marks the prompts that every contender streamed. On the others, one has no first token."""
    is_streamed = np.ones(len(race.prompts), dtype=bool)
    for contender in race.contenders:
        tokens, seconds = _measure(race, contender.name, "from_first_token").T
        token_seconds = seconds / np.maximum(1, tokens)
        is_held_back = token_seconds * _HELD_BACK_RATIO < np.median(token_seconds)
        is_streamed &= ~is_held_back | (tokens <= _HELD_BACK_RATIO)
    return is_streamed


def _tasks(race: Race, rows: int) -> dict[str, Flags]:
    """Returns a mask of each task's rows. Several clients have only ALL, as a round mixes tasks."""
    masks = {ALL: np.ones(rows, dtype=bool)}
    if race.clients == 1:
        tasks = np.array([prompt.task for prompt in race.prompts])
        for name in sorted(set(tasks.tolist()) - {ALL}):
            masks[name] = tasks == name
    return masks


def _speed(tokens_and_seconds: Floats) -> Floats:
    """Returns tokens a second, or NaN where noise in a long prefill swallowed a short answer."""
    totals = tokens_and_seconds.sum(axis=-2)
    tokens = totals[..., 0]
    seconds = totals[..., 1]
    speed: Floats = tokens / np.where(seconds > 0, seconds, np.nan)
    return speed


def _ratio(rows: Floats, other_rows: Floats) -> Ratio:
    """Returns the ratio of two speeds, with a 90% interval from a paired bootstrap."""
    draws = np.random.default_rng(0).integers(len(rows), size=(_RESAMPLES, len(rows)))
    ratios = _speed(rows[draws]) / _speed(other_rows[draws])
    low = high = np.nan
    if np.isnan(ratios).mean() < 0.05:
        low, high = np.nanquantile(ratios, [0.05, 0.95])
    return Ratio(value=float(_speed(rows) / _speed(other_rows)), low=low, high=high)
