"""How long a device waits between the end of one pass and the launch of the next, for each step.

    .venv/bin/python benchmarks/overhead.py [--costs FILE] [--rounds N]

The daemon's own loop serves recorded answers with its default drafters, on ready-made logits of
150,000 tokens. The runs with and without a draft model take turns.
"""

import gc
import json
import lzma
import statistics
from pathlib import Path
from typing import NamedTuple

import click
from ready_made import Clock, ReadyMade

from spectune.runtime.backends.recorded import RecordedVocabulary
from spectune.runtime.engine.engine import Engine
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY
from spectune.tuner.config import Config
from spectune.tuner.loading.drafters import Parts, make_drafters
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.server.job import Job
from spectune.tuner.server.loop import Loop
from spectune.tuner.telemetry.metrics import Metrics
from spectune.tuner.util import logs

DATA = Path(__file__).parent / "data"
TARGET_TOP_K = 80
DRAFT_TOP_K = 10


class Run(NamedTuple):
    idle_ms_a_step: float
    tokens_a_step: float
    tokens_a_second: float


def make_loop(clock: Clock, target: ReadyMade, draft: ReadyMade | None) -> Loop:
    config = Config()
    drafters = make_drafters(Parts(config, clock, draft))
    engine = Engine(target, RecordedVocabulary(), drafters, clock)
    metrics = Metrics(config.request_speed_weight)
    return Loop(engine, Tuner(config, engine.traits), metrics, config.summary_steps)


def measure(costs: Path, with_model: bool) -> Run:
    table = json.loads(costs.read_text())
    clock = Clock()
    picks_on_device = table.get("is_async", False)
    target = ReadyMade(clock, table, "verify", 63, TARGET_TOP_K * picks_on_device)
    draft = ReadyMade(clock, table, "draft", 0, DRAFT_TOP_K * picks_on_device)
    loop = make_loop(clock, target, draft if with_model else None)
    gc.collect()
    gc.freeze()  # As the daemon does.
    idle_seconds = seconds = steps = tokens = 0.0
    for line in lzma.decompress((DATA / "traces.jsonl.xz").read_bytes()).splitlines():
        target.trace = draft.trace = trace = json.loads(line)
        request = Request(tuple(trace["prompt_tokens"]), len(trace["output_tokens"]), GREEDY)
        loop.waiting.put(Job(request, lambda _: None))
        loop.admit()
        while loop.engine.is_prefilling:
            loop.step()
        clock.idle_seconds = 0.0
        started_at = clock()
        while loop.engine.sequences:
            loop.admit()
            loop.step()
            steps += 1
        idle_seconds += clock.idle_seconds
        seconds += clock() - started_at
        tokens += len(trace["output_tokens"]) - 1
    return Run(1000 * idle_seconds / steps, tokens / steps, tokens / seconds)


@click.command()
@click.option("--costs", type=click.Path(exists=True, path_type=Path), default=DATA / "gpu.json")
@click.option("--rounds", default=5, show_default=True)
def main(costs: Path, rounds: int) -> None:
    logs.configure("warning")
    runs: dict[bool, list[Run]] = {False: [], True: []}
    for _ in range(rounds):
        for with_model in runs:
            runs[with_model].append(measure(costs, with_model))
    for with_model, own_runs in runs.items():
        waits = [run.idle_ms_a_step for run in own_runs]
        print(
            f"{'With a' if with_model else 'No'} draft model: "
            f"{statistics.median(waits):.3f} ({min(waits):.3f} to {max(waits):.3f}) ms a step, "
            f"{statistics.fmean(run.tokens_a_step for run in own_runs):.2f} tokens a step, "
            f"{statistics.fmean(run.tokens_a_second for run in own_runs):.0f} modelled tokens/s"
        )


if __name__ == "__main__":
    main()
