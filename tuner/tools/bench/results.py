"""Turns a race's answers into each contender's figures."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

from spectune.tuner.tools.bench.contender import Contender, Result
from spectune.tuner.tools.bench.contenders import TARGET_ONLY
from spectune.tuner.tools.bench.probe import KernelSet, Work
from spectune.tuner.tools.bench.race import Race, RaceRound
from spectune.tuner.tools.bench.speeds import Clock, Speed, speeds


class DrafterResult(Work):
    time_share: float
    """The drafter's share of the contender's time. Verifying its draft tokens comes on top."""


class ContenderResult(BaseModel):
    clocks: dict[Clock, dict[str, Speed]]
    """The inner keys are tasks. Several clients have only their total speed, `with_prefill`."""
    kernels: KernelSet
    reference: str | None
    """The contender that drafts nothing on the same kernels, if the race has one."""
    first_token_seconds: float
    """This is the median over the prompts."""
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
    """The keys are routes. Like `drafters`, it is empty for a peer."""
    command: list[str]


class Results(BaseModel):
    version: Literal[1] = 1
    prompts: int
    clients: int
    baseline: str
    contenders: dict[str, ContenderResult]


def tally(race: Race, baseline: str = TARGET_ONLY) -> Results:
    clocks = speeds(race, baseline)
    contenders = {
        contender.name: _summarize(
            race, contender, baseline=baseline, clocks=clocks[contender.name]
        )
        for contender in race.contenders
    }
    return Results(
        prompts=len(race.prompts), clients=race.clients, baseline=baseline, contenders=contenders
    )


def _summarize(
    race: Race, contender: Contender, *, baseline: str, clocks: dict[Clock, dict[str, Speed]]
) -> ContenderResult:
    answers = race.results_of(contender.name)
    rounds = race.rounds_of(contender.name)
    process = race.process(contender.name)
    reference = race.reference(contender.name)
    return ContenderResult(
        clocks=clocks,
        kernels=process.kernels,
        reference=reference,
        first_token_seconds=float(np.median([answer.first_token_seconds for answer in answers])),
        same_text=_same_texts(answers, race.results_of(TARGET_ONLY)),
        same_text_as_reference=_same_texts(answers, race.results_of(reference)),
        other_prompts=_other_prompts(answers, race.results_of(baseline)),
        drafted_tokens=sum(answer.drafted_tokens for answer in answers),
        accepted_tokens=sum(answer.accepted_tokens for answer in answers),
        load_seconds=process.load_seconds,
        resident_memory_bytes=process.resident_memory_bytes,
        peak_memory_bytes=max(answer.peak_memory_bytes for answer in answers),
        drafters=_drafters(rounds),
        worst_latency_seconds=_worst_latencies(rounds),
        command=contender.command,
    )


def _same_texts(answers: list[Result], others: list[Result]) -> int | None:
    if not others:
        return None
    return sum(answer.text == other.text for answer, other in zip(answers, others, strict=True))


def _other_prompts(answers: list[Result], others: list[Result]) -> int:
    """Returns how many prompts both servers counted the tokens of, with different results."""
    mismatches = 0
    for answer, other in zip(answers, others, strict=True):
        lengths = {answer.prompt_tokens, other.prompt_tokens} - {None}
        if len(lengths) > 1:
            mismatches += 1
    return mismatches


def _drafters(rounds: list[RaceRound]) -> dict[str, DrafterResult]:
    totals: dict[str, Work] = {}
    for race_round in rounds:
        for name, work in race_round.drafters.items():
            totals[name] = totals.get(name, Work()) + work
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
