"""What a hybrid model pays to verify a draft and take part of it back, in its own single passes.

Run it with `.venv/bin/python benchmarks/rollback.py MODEL`, on an idle machine. Steps are timed in
runs, since one step's accepted tokens may be replayed in the next. Stock has enough snapshots.
"""

import time
from contextlib import ExitStack, closing
from pathlib import Path

import click
import numpy as np
from passes import SETTLE_SECONDS, spread

from spectune.runtime.backends.llama.context import LlamaContext
from spectune.runtime.backends.llama.ggml.selftest import best_instruction_set
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.model import Feed
from spectune.tuner.loading.calibration import fill
from spectune.tuner.loading.hardware import usable_cores

DEPTH = 16
STEPS = 4


def step_seconds(context: LlamaContext, width: int, rejected: int) -> float:
    fill(context, DEPTH)
    time.sleep(SETTLE_SECONDS)
    times = []
    for _ in range(1 + STEPS):  # The first builds the graph, and has nothing to replay.
        context.decode([Feed(0, list(range(40, 40 + width)), width)])
        context.keep(0, len(context.cached[0]) - rejected)
        times.append(time.perf_counter())
    return (times[-1] - times[0]) / STEPS


@click.command()
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.option("--width", default=8, show_default=True)
@click.option("--rejected", default=5, show_default=True)
@click.option("--rounds", default=7, show_default=True)
@click.option("--threads", default=usable_cores())
def main(model: Path, width: int, rejected: int, rounds: int, threads: int) -> None:
    with ExitStack() as stack:
        contexts = {}
        for name, instructions in ("own", best_instruction_set()), ("stock", None):
            weights = stack.enter_context(closing(Weights(model, instructions=instructions)))
            context = LlamaContext(weights, size=512, threads=threads, snapshots=width - 1)
            contexts[name] = stack.enter_context(closing(context))
        steps = {"one token": (1, 0), "verified": (width, 0), "and rolled back": (width, rejected)}
        seconds = {(name, step): np.empty(rounds) for name in contexts for step in steps}
        for turn in range(rounds):
            for name, step in seconds:
                seconds[name, step][turn] = step_seconds(contexts[name], *steps[step])
    print("kernels | step | ms | in own single passes: median and quartiles")
    for (name, step), times in seconds.items():
        passes = spread(times / seconds["own", "one token"])
        print(name, step, f"{np.median(times) * 1e3:.1f}", passes, sep=" | ")


if __name__ == "__main__":
    main()
