"""How long a device waits between the end of one pass and the launch of the next, for each step.

    .venv/bin/python benchmarks/overhead.py [--costs FILE] [--against CHECKOUT_OF_6584c26]

The daemon's own loop serves recorded answers with its default drafters, on ready-made logits of
150,000 tokens. Each run is a process of its own, and the contenders take turns.
"""

import gc
import json
import lzma
import os
import statistics
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import click
from ready_made import Clock, ReadyMade

from spectune.runtime.backends.recorded import RecordedVocabulary
from spectune.runtime.drafters.model import ModelDrafter
from spectune.runtime.engine.engine import Engine
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY
from spectune.tuner.config import Config

DATA = Path(__file__).parent / "data"
TARGET_TOP_K, DRAFT_TOP_K = 80, 10


def tuner_module(name: str) -> Any:
    return import_module(f"spectune.tuner.{name}")


def todays_loop(clock: Clock, target: ReadyMade, draft: ReadyMade | None) -> tuple[Any, Any]:
    tuner_module("util.logs").configure("warning")
    config, drafters = Config(), tuner_module("loading.drafters")
    made = drafters.make_drafters(drafters.Parts(config, clock, draft))
    engine = Engine(target, RecordedVocabulary(), made, clock)
    tuner = tuner_module("policy.tuner").Tuner(config, engine.traits)
    metrics = tuner_module("telemetry.metrics").Metrics(config.request_speed_weight)
    loop = tuner_module("server.loop").Loop(engine, tuner, metrics, config.summary_steps)
    return loop, tuner_module("server.job").Job


def released_loop(clock: Clock, target: ReadyMade, draft: ReadyMade | None) -> tuple[Any, Any]:
    tuner_module("logs").configure("warning")
    config = Config()
    model = ModelDrafter(draft, clock, config.probe_tokens) if draft else None
    made = tuner_module("drafting").make_drafters(config, model, None)
    engine = Engine(target, RecordedVocabulary(), made, clock)
    tuner = tuner_module("tuner").Tuner(config, {*made})
    metrics = tuner_module("metrics").Metrics(config.request_speed_weight)
    metrics.watch_tuner(tuner, {})
    journal = tuner_module("journal").Journal(config.summary_steps)
    return tuner_module("loop").Loop(engine, tuner, metrics, journal), tuner_module("job").Job


def measure(costs: Path, with_model: bool, is_released: bool) -> dict[str, float]:
    table, clock = json.loads(costs.read_text()), Clock()
    picks = table.get("is_async", False) and not is_released
    target = ReadyMade(clock, table, "verify", 63, TARGET_TOP_K * picks)
    draft = ReadyMade(clock, table, "draft", 0, DRAFT_TOP_K * picks)
    make = released_loop if is_released else todays_loop
    loop, job = make(clock, target, draft if with_model else None)
    gc.collect()
    gc.freeze()  # As the daemon does.
    idle_seconds = seconds = steps = tokens = 0.0
    for line in lzma.decompress((DATA / "traces.jsonl.xz").read_bytes()).splitlines():
        target.trace = draft.trace = trace = json.loads(line)
        request = Request(tuple(trace["prompt_tokens"]), len(trace["output_tokens"]), GREEDY)
        loop.waiting.put(job(request, lambda _: None))
        loop.admit()
        while loop.engine.sequences and not loop.engine.load:
            loop.turn()
        clock.idle_seconds, started = 0.0, clock()
        while loop.engine.sequences:
            loop.admit()
            loop.turn()
            steps += 1
        idle_seconds += clock.idle_seconds
        seconds += clock() - started
        tokens += len(trace["output_tokens"]) - 1
    return {"ms": 1000 * idle_seconds / steps, "tokens": tokens / steps, "speed": tokens / seconds}


def in_a_process(costs: Path, with_model: bool, checkout: Path | None) -> dict[str, float]:
    arguments = f"Path({str(costs)!r}), {with_model}, {bool(checkout)}"
    program = f"from overhead import *; print(json.dumps(measure({arguments})))"
    paths = [Path(__file__).parent, *([checkout / ".mypy"] if checkout else [])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment)
    return dict(json.loads(printed))


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})"


@click.command()
@click.option("--costs", type=click.Path(exists=True, path_type=Path), default=DATA / "gpu.json")
@click.option("--against", type=click.Path(exists=True, path_type=Path))
@click.option("--rounds", default=5, show_default=True)
def main(costs: Path, against: Path | None, rounds: int) -> None:
    contenders = {"now": None} | ({"released": against} if against else {})
    for with_model in False, True:
        turns = [
            {name: in_a_process(costs, with_model, each) for name, each in contenders.items()}
            for _ in range(rounds)
        ]
        print("With a draft model" if with_model else "No draft model")
        for name in contenders:
            ms, tokens, speed = zip(*(each[name].values() for each in turns), strict=True)
            print(
                f"  {name}: {spread(list(ms))} ms a step, {statistics.fmean(tokens):.2f} tokens a "
                f"step, {statistics.fmean(speed):.0f} modelled tokens/s"
            )
        if against:
            print(f"  ratio: {spread([e['now']['ms'] / e['released']['ms'] for e in turns])}")


if __name__ == "__main__":
    main()
