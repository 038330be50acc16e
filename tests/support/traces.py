"""Traces and cost tables for replay. The curves are modelled, after the shapes seen on machines."""

import random
from pathlib import Path

from spectune.tuner.tools.traces import CostTable, Trace, read_costs, read_traces

RECORDED = Path(__file__).parents[1] / "data" / "traces.jsonl"

CHEAP_WIDTH = CostTable(
    verify_ms={1: 20, 32: 32}, draft_ms={1: 2.5, 32: 3.5}, draft_prefill_ms_per_token=0.05
)
JAGGED = CostTable(
    verify_ms={1: 100, 2: 105, 3: 160, 4: 150, 7: 260, 8: 230, 15: 430, 16: 400, 32: 850},
    draft_ms={1: 9, 32: 90},
    draft_prefill_ms_per_token=2,
)
COSTLY_WIDTH = CostTable(
    verify_ms={1: 100, 2: 165, 4: 240, 8: 440, 16: 700, 32: 1300},
    draft_ms={1: 20, 32: 160},
    draft_prefill_ms_per_token=3.5,
)
GPU = read_costs(Path(__file__).parents[2] / "benchmarks" / "data" / "gpu.json")


def recorded():
    return read_traces(RECORDED)


def prose(count, *, seed=0, prompt=40, answer=160, acceptance=0.5):
    """Nothing to copy, and a draft model that is right so often, with calibrated confidence."""
    return [_trace(random.Random(f"p{seed} {n}"), prompt, answer, acceptance) for n in range(count)]


def edits(count, *, seed=0):
    """The answer repeats the prompt, with a token changed here and there."""
    traces = []
    for number in range(count):
        generator = random.Random(f"e{seed} {number}")
        trace = _trace(generator, 160, 160, 0.97)
        copied = [each if generator.random() < 0.97 else 1 for each in trace.output_tokens]
        traces.append(trace.model_copy(update={"task": "edit", "prompt_tokens": copied}))
    return traces


def _trace(generator, prompt, answer, acceptance):
    tokens = [generator.randrange(2, 30_000) for _ in range(prompt + answer)]
    output = tokens[prompt:]
    confidence = [generator.betavariate(3 * acceptance, 3 * (1 - acceptance)) for _ in output]
    proposals = [
        t if generator.random() < c else 0 for t, c in zip(output, confidence, strict=True)
    ]
    return Trace(
        task="prose",
        max_tokens=answer,
        prompt_tokens=tokens[:prompt],
        output_tokens=output,
        draft_tokens=proposals,
        draft_confidence=confidence,
    )
