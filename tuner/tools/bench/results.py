"""Turns a race's answers into each contender's figures."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

from spectune.tuner.tools.bench.contender import Result
from spectune.tuner.tools.bench.contenders import TARGET_ONLY
from spectune.tuner.tools.bench.probe import KernelSet, Work
from spectune.tuner.tools.bench.race import Race, RaceRound
from spectune.tuner.tools.bench.speeds import Clock, Speed, speeds


class DrafterResult(Work):
    time_share: float
    """Of the contender's whole time. Verifying its draft tokens comes on top."""


class ContenderResult(BaseModel):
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
    drafters: dict[str, DrafterResult]
    worst_latency_seconds: dict[str, float]
    """By route. Like `drafters`, it is empty for a peer."""
    command: list[str]


class Results(BaseModel):
    version: Literal[1] = 1
    prompts: int
    clients: int
    baseline: str
    contenders: dict[str, ContenderResult]


def tally(race: Race, baseline: str = TARGET_ONLY) -> Results:
    clocks, results = speeds(race, baseline), {}
    for contender in race.contenders:
        name = contender.name
        own, rounds, process = race.results_of(name), race.rounds_of(name), race.process(name)
        reference = race.reference(name)
        results[name] = ContenderResult(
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
            drafters=_drafters(rounds),
            worst_latency_seconds=_worst_latencies(rounds),
            command=contender.command,
        )
    return Results(
        prompts=len(race.prompts), clients=race.clients, baseline=baseline, contenders=results
    )


def _same_texts(own: list[Result], other: list[Result]) -> int | None:
    return sum(a.text == b.text for a, b in zip(own, other, strict=True)) if other else None


def _other_prompts(own: list[Result], other: list[Result]) -> int:
    counts = ({a.prompt_tokens, b.prompt_tokens} for a, b in zip(own, other, strict=True))
    return sum(len(each - {None}) > 1 for each in counts)


def _drafters(rounds: list[RaceRound]) -> dict[str, DrafterResult]:
    names = dict.fromkeys(name for race_round in rounds for name in race_round.drafters)
    totals = {name: sum((h.drafters.get(name, Work()) for h in rounds), Work()) for name in names}
    seconds = sum(race_round.seconds for race_round in rounds)
    return {
        name: DrafterResult(**dict(work), time_share=work.seconds / seconds)
        for name, work in totals.items()
    }


def _worst_latencies(rounds: list[RaceRound]) -> dict[str, float]:
    routes = rounds[0].worst_latency_seconds if rounds else {}
    return {
        route: max(race_round.worst_latency_seconds[route] for race_round in rounds)
        for route in routes
    }
