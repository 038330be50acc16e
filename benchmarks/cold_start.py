"""The tuner's first steps after a cold start, over target-only on the same prompt.

Run it with `.venv/bin/python benchmarks/cold_start.py -m MODEL [-md DRAFT]`. Each prompt gets a
new tuner, which times the models as a daemon does, and the two take turns to go first.
"""

from pathlib import Path

import click
import numpy as np

from spectune.runtime.engine.engine import Engine
from spectune.runtime.engine.pipeline import Pipeline
from spectune.runtime.plan import Plan
from spectune.runtime.request import Pinned, Request
from spectune.runtime.sampling_params import GREEDY
from spectune.runtime.step import Step
from spectune.tuner.chat.composer import Composer
from spectune.tuner.cli.commands.options import prompts_option
from spectune.tuner.config import Config, ModelConfig
from spectune.tuner.config.settings import with_config
from spectune.tuner.loading import models
from spectune.tuner.policy.drafting.rules import NoDraft
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.server.experts import experts_of
from spectune.tuner.survey import survey
from spectune.tuner.tools.bench.prompts import read_prompts


def speed(engine: Engine, prompt: tuple[int, ...], tuner: Tuner | None, most_steps: int) -> float:
    """Returns tokens a second from the first token on. With no tuner, nothing is drafted."""
    steps: list[Step] = []

    def observe(step: Step) -> None:
        if tuner:
            tuner.observe(step)
        if not step.is_prefill:
            steps.append(step)

    request = Request(
        prompt, sampling=GREEDY, uses_memory=False, pinned=None if tuner else Pinned(0)
    )
    choose = tuner.choose if tuner else lambda _: Plan("off", NoDraft())
    pipeline = Pipeline(engine, choose, observe)
    engine.add(request)
    while engine.sequences and len(steps) < most_steps:
        pipeline.step()
    pipeline.flush()
    if engine.sequences:
        engine.remove(request)
    return sum(step.tokens for step in steps) / sum(step.seconds for step in steps)


@click.command()
@prompts_option
@click.option("--steps", default=50, show_default=True)
@with_config(ModelConfig)
def main(prompts: Path | None, steps: int, config: Config) -> None:
    loaded = models.load(config)
    engine = loaded.engine(config)
    composer = Composer(config, loaded.target.weights)
    ratios = []
    for number, prompt in enumerate(read_prompts(prompts)):
        tokens = tuple(composer.prompt(prompt.messages))
        tuner = Tuner(config, engine.traits, experts_of(loaded.target.weights))
        survey(engine, tuner)
        turns = (tuner, None) if number % 2 else (None, tuner)
        speeds = {turn: speed(engine, tokens, turn, steps) for turn in turns}
        ratios.append(speeds[tuner] / speeds[None])
        print(f"{prompt.task}: {ratios[-1]:.2f}", flush=True)
    logs = np.log(ratios)
    error = logs.std(ddof=1) / np.sqrt(len(logs))
    print(f"geometric mean {np.exp(logs.mean()):.3f} ± {error:.3f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
