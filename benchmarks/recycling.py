"""What recycling adds, with a real target's logits and a modelled clock.

    .venv/bin/python benchmarks/recycling.py -m MODEL --prompts PROMPTS --costs COSTS

Replay cannot tell: a trace holds no rejected row, and those are most of what is recycled. So the
tuner writes each answer on the real model, charged by the cost file. The same answers are then
replayed without recycling.
"""

from pathlib import Path

import click

from spectune.runtime.backends.recorded import VirtualClock
from spectune.runtime.engine.engine import Engine
from spectune.runtime.engine.pipeline import Pipeline
from spectune.runtime.model import Feed
from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY
from spectune.runtime.step import Step
from spectune.tuner.chat.composer import Composer
from spectune.tuner.cli.commands.options import max_tokens_option, prompts_option
from spectune.tuner.config import Config, ModelConfig, TunerConfig
from spectune.tuner.config.settings import with_config
from spectune.tuner.loading import models
from spectune.tuner.loading.drafters import Parts, make_drafters, open_datastore
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.tools.bench.prompts import read_prompts
from spectune.tuner.tools.replay import ALL, Replay, Score
from spectune.tuner.tools.traces import Trace, read_costs
from spectune.tuner.util import logs


@click.command()
@prompts_option
@max_tokens_option(192)
@click.option("--costs", type=click.Path(path_type=Path), required=True)
@with_config(ModelConfig, TunerConfig)
def main(prompts: Path | None, max_tokens: int, costs: Path, config: Config) -> None:
    logs.configure("warning")
    table = read_costs(costs).model_copy(update={"draft_ms": None})
    target, clock = models.load(config).target, VirtualClock(noise=0.1)
    launch = target.launch

    def charged(feeds: list[Feed]) -> None:
        clock.spend(table.verify_seconds(len(feeds[0].tokens)))
        launch(feeds)

    target.launch = charged  # type: ignore[method-assign]
    drafters = make_drafters(Parts(config, clock, store=open_datastore(config)))
    engine = Engine(target, target.weights.vocabulary, drafters, clock)
    tuner, composer = Tuner(config, engine.traits), Composer(config, target.weights)
    score, traces = Score(), []
    steps: list[Step] = []
    pipeline = Pipeline(engine, tuner.choose, steps.append)
    for each in read_prompts(prompts):
        prompt, output = composer.prompt([{"role": "user", "content": each.prompt}]), list[int]()
        engine.add(Request(tuple(prompt), max_tokens, GREEDY))
        while engine.sequences:
            started = clock.true_seconds
            pipeline.step()
            pipeline.flush()
            step = steps.pop()
            tuner.observe(step)
            output += step.rounds[0].tokens
            if not step.is_prefill:
                seconds = clock.true_seconds - started
                score.add(each.task, step.rounds[0], seconds, table.verify_seconds(1))
        traces.append(Trace(max_tokens=max_tokens, prompt_tokens=prompt, output_tokens=output))
    without = config.model_copy(update={"recycle": False})
    replayed = {f"without, seed {n}": Replay(table, without, seed=n).run(traces) for n in range(3)}
    for name, result in {"as set": score, **replayed}.items():
        print(
            f"{name}: {result.speedups()[ALL]:.3f}× target-only, "
            f"{result.tokens_a_step()[ALL]:.2f} tokens a step, "
            f"{result.shares_accepting_nothing()[ALL]:.0%} of steps accept nothing"
        )


if __name__ == "__main__":
    main()
