"""Turns a race's results into speeds, with their spread."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

from spectune.bandit import Flags, Floats
from spectune.tuner.bench.contender import Result
from spectune.tuner.bench.lineup import TARGET_ONLY, TUNED
from spectune.tuner.bench.probe import Work
from spectune.tuner.bench.race import Heat, Race

ALL = "all"

Clock = Literal["decode", "from_first_token", "with_prefill"]
CLOCKS: tuple[Clock, ...] = ("decode", "from_first_token", "with_prefill")

_RESAMPLES = 2000


class Ratio(BaseModel):
    value: float
    low: float
    high: float
    """The ends of a 90% interval, from resampling the prompts, or the heats under load."""


class Speed(BaseModel):
    tokens_per_second: float
    speedup: Ratio
    """Over target-only."""
    tuned_over_it: Ratio


class DrafterStanding(Work):
    time_share: float
    """Of the contender's whole time. Verifying its guesses comes on top."""


class Standing(BaseModel):
    clocks: dict[Clock, dict[str, Speed]]
    """By clock and then by task. Several clients have only their total speed, `with_prefill`."""
    first_token_seconds: float
    """The median."""
    same_text: int
    """Prompts on which it wrote what target-only wrote."""
    drafted_tokens: int
    accepted_tokens: int
    peak_memory_bytes: int
    drafters: dict[str, DrafterStanding]
    worst_latency_seconds: dict[str, float]
    """By route. Like `drafters`, it is empty for a peer."""
    command: list[str]


class Standings(BaseModel):
    version: Literal[1] = 1
    prompts: int
    clients: int
    contenders: dict[str, Standing]


def tally(race: Race) -> Standings:
    results = {
        contender.name: sorted(
            (each for each in race.results if each.contender == contender.name),
            key=lambda each: each.prompt,
        )
        for contender in race.contenders
    }
    heats = {
        name: sorted(
            (each for each in race.heats if each.contender == name),
            key=lambda each: each.first_prompt,
        )
        for name in results
    }
    if race.clients == 1:
        speeds = {clock: _speeds(race, results, clock) for clock in CLOCKS}
    else:
        speeds = {"with_prefill": _total_speeds(heats)}
    standings = {}
    for contender in race.contenders:
        own = results[contender.name]
        standings[contender.name] = Standing(
            clocks={clock: each[contender.name] for clock, each in speeds.items()},
            first_token_seconds=float(np.median([each.first_token_seconds for each in own])),
            same_text=sum(a.text == b.text for a, b in zip(own, results[TARGET_ONLY], strict=True)),
            drafted_tokens=sum(each.drafted_tokens for each in own),
            accepted_tokens=sum(each.accepted_tokens for each in own),
            peak_memory_bytes=max(each.peak_memory_bytes for each in own),
            drafters=_drafters(heats[contender.name]),
            worst_latency_seconds=_worst_latencies(heats[contender.name]),
            command=contender.command,
        )
    return Standings(prompts=len(race.prompts), clients=race.clients, contenders=standings)


def _drafters(heats: list[Heat]) -> dict[str, DrafterStanding]:
    names = dict.fromkeys(name for heat in heats for name in heat.drafters)
    totals = {name: sum((h.drafters.get(name, Work()) for h in heats), Work()) for name in names}
    seconds = sum(heat.seconds for heat in heats)
    return {
        name: DrafterStanding(**dict(work), time_share=work.seconds / seconds)
        for name, work in totals.items()
    }


def _worst_latencies(heats: list[Heat]) -> dict[str, float]:
    routes = heats[0].worst_latency_seconds if heats else {}
    return {route: max(heat.worst_latency_seconds[route] for heat in heats) for route in routes}


def _total_speeds(heats: dict[str, list[Heat]]) -> dict[str, dict[str, Speed]]:
    """One client's prompt is read while another's answer is written, so no prefill comes off."""
    measured = {
        name: np.array([(each.tokens, each.seconds) for each in own]) for name, own in heats.items()
    }
    return _compare(measured, {ALL: np.ones(len(measured[TUNED]), dtype=bool)})


def _speeds(
    race: Race, results: dict[str, list[Result]], clock: Clock
) -> dict[str, dict[str, Speed]]:
    """The decode clock leaves out the target's reading of the prompt, and no more.

    It takes target-only's time to first token off every contender, so a draft model's reading
    counts whether it comes before the first token or after. With no draft model in the race,
    each contender's own first token says the same with less noise.
    """
    if clock == "decode" and not any(each.has_draft_model for each in race.contenders):
        clock = "from_first_token"

    def tokens_and_seconds(own: Result, plain: Result) -> tuple[int, float]:
        skipped = {"decode": plain.first_token_seconds, "from_first_token": own.first_token_seconds}
        return own.tokens, own.seconds - skipped.get(clock, 0.0)

    measured = {
        name: np.array(list(map(tokens_and_seconds, own, results[TARGET_ONLY])))
        for name, own in results.items()
    }
    tasks = np.array([each.task for each in race.prompts])
    masks = {task: tasks == task for task in sorted(set(tasks.tolist()) - {ALL})}
    return _compare(measured, {ALL: tasks == tasks, **masks})


def _compare(measured: dict[str, Floats], masks: dict[str, Flags]) -> dict[str, dict[str, Speed]]:
    return {
        name: {
            task: Speed(
                tokens_per_second=float(_speed(own[mask])),
                speedup=_ratio(own[mask], measured[TARGET_ONLY][mask]),
                tuned_over_it=_ratio(measured[TUNED][mask], own[mask]),
            )
            for task, mask in masks.items()
        }
        for name, own in measured.items()
    }


def _speed(tokens_and_seconds: Floats) -> Floats:
    """NaN, and so null in JSON, where noise in a long prefill has swallowed a short answer."""
    totals = tokens_and_seconds.sum(axis=-2)
    speed: Floats = totals[..., 0] / np.where(totals[..., 1] > 0, totals[..., 1], np.nan)
    return speed


def _ratio(own: Floats, rival: Floats) -> Ratio:
    draws = np.random.default_rng(0).integers(len(own), size=(_RESAMPLES, len(own)))
    ratios = _speed(own[draws]) / _speed(rival[draws])
    is_usable = np.isnan(ratios).mean() < 0.05
    low, high = np.nanquantile(ratios, [0.05, 0.95]) if is_usable else (np.nan, np.nan)
    return Ratio(value=float(_speed(own) / _speed(rival)), low=low, high=high)
