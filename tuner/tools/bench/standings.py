"""Turns a race's results into each contender's standing."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

from spectune.tuner.tools.bench.contender import Result
from spectune.tuner.tools.bench.lineup import TARGET_ONLY
from spectune.tuner.tools.bench.probe import KernelSet, Work
from spectune.tuner.tools.bench.race import Heat, Race
from spectune.tuner.tools.bench.speeds import Clock, Speed, speeds


class DrafterStanding(Work):
    time_share: float
    """Of the contender's whole time. Verifying its draft tokens comes on top."""


class Standing(BaseModel):
    clocks: dict[Clock, dict[str, Speed]]
    """By clock and then by task. Several clients have only their total speed, `with_prefill`."""
    kernels: KernelSet
    reference: str | None
    """The contender that drafts nothing on the same kernels, if the race has one."""
    first_token_seconds: float
    """The median."""
    same_text: int | None
    """Prompts on which it wrote what target-only wrote, if that raced."""
    same_text_as_reference: int | None
    other_prompts: int
    """Prompts that it tokenized to another length than the baseline did."""
    drafted_tokens: int
    accepted_tokens: int
    load_seconds: float | None
    resident_memory_bytes: int | None
    peak_memory_bytes: int
    drafters: dict[str, DrafterStanding]
    worst_latency_seconds: dict[str, float]
    """By route. Like `drafters`, it is empty for a peer."""
    command: list[str]


class Standings(BaseModel):
    version: Literal[1] = 1
    prompts: int
    clients: int
    baseline: str
    contenders: dict[str, Standing]


def tally(race: Race, baseline: str = TARGET_ONLY) -> Standings:
    clocks, standings = speeds(race, baseline), {}
    for contender in race.contenders:
        name = contender.name
        own, heats, process = race.results_of(name), race.heats_of(name), race.process(name)
        reference = race.reference(name)
        standings[name] = Standing(
            clocks=clocks[name],
            kernels=process.kernels,
            reference=reference,
            first_token_seconds=float(np.median([each.first_token_seconds for each in own])),
            same_text=_same_texts(own, race.results_of(TARGET_ONLY)),
            same_text_as_reference=_same_texts(own, race.results_of(reference)),
            other_prompts=_other_prompts(own, race.results_of(baseline)),
            drafted_tokens=sum(each.drafted_tokens for each in own),
            accepted_tokens=sum(each.accepted_tokens for each in own),
            load_seconds=process.load_seconds,
            resident_memory_bytes=process.resident_memory_bytes,
            peak_memory_bytes=max(each.peak_memory_bytes for each in own),
            drafters=_drafters(heats),
            worst_latency_seconds=_worst_latencies(heats),
            command=contender.command,
        )
    return Standings(
        prompts=len(race.prompts), clients=race.clients, baseline=baseline, contenders=standings
    )


def _same_texts(own: list[Result], other: list[Result]) -> int | None:
    return sum(a.text == b.text for a, b in zip(own, other, strict=True)) if other else None


def _other_prompts(own: list[Result], other: list[Result]) -> int:
    counts = ({a.prompt_tokens, b.prompt_tokens} for a, b in zip(own, other, strict=True))
    return sum(len(each - {None}) > 1 for each in counts)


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
