"""A model's pass at each width: on our kernels, on stock, and in ik_llama.cpp.

Run it with `.venv/bin/python benchmarks/passes.py MODEL...`, on an idle machine. Contenders take
turns. Each peer runs with and without flash attention, and is judged by its faster at each width.
Up to 64 tokens a pass gives logits for all of them, as in verifying, and beyond that for the last.
"""

import runpy
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np

from spectune.bandit import Floats
from spectune.runtime.backends.llama.context import FlashAttention, LlamaContext
from spectune.runtime.backends.llama.ggml.selftest import best_instruction_set
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.tuner.loading.calibration import fill, time_pass
from spectune.tuner.loading.hardware import usable_cores

HERE = Path(__file__).parent
MOST_ROWS = 64
SETTLE_SECONDS = 0.03
"""A contender's threads spin for a while after its pass."""

Timer = Callable[[int, int], float]
"""Seconds, from a width and a number of rows of logits."""


class Engines(ExitStack):
    def __init__(self, model: Path, depth: int, size: int, threads: int) -> None:
        super().__init__()
        self._model, self._depth, self._size, self._threads = model, depth, size, threads

    def here(self, instructions: str | None, *attentions: FlashAttention) -> list[Timer]:
        weights = self.enter_context(closing(Weights(self._model, instructions=instructions)))
        timers: list[Timer] = []
        for each in attentions:
            made = LlamaContext(
                weights, size=self._size, threads=self._threads, flash_attention=each
            )
            fill(self.enter_context(closing(made)), self._depth)
            timers.append(partial(time_pass, made))
        return timers

    def ik(self, checkout: Path) -> list[Timer]:
        program = Path(self.enter_context(TemporaryDirectory()), "ik_pass")
        headers = [f"-isystem{checkout / each}" for each in ("include", "ggml/include")]
        libraries = [checkout / "build/src/libllama.so", checkout / "build/ggml/src/libggml.so"]
        link = ["-Wl,--no-as-needed", *(f"-Wl,-rpath,{each.parent},{each}" for each in libraries)]
        build = runpy.run_path(str(HERE.parent / "native/build.py"))["build"]
        build(program, [HERE / "ik_pass.cpp"], [], headers, link)
        command = list(map(str, [program, self._model, self._size, self._threads]))
        return [self._worker([*command, flash_attention]) for flash_attention in "01"]

    def _worker(self, command: list[str]) -> Timer:
        pipe = subprocess.PIPE
        worker = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
        )
        self.enter_context(worker)

        def seconds(width: int, rows: int) -> float:
            assert worker.stdin
            assert worker.stdout
            print(self._depth, width, rows, file=worker.stdin, flush=True)
            return float(next(line for line in worker.stdout if line[0].isdigit()))

        return seconds


def spread(ratios: np.ndarray) -> str:
    low, middle, high = np.percentile(ratios, [25, 50, 75])
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def race(contenders: dict[str, list[Timer]], widths: list[int], rounds: int) -> dict[str, Floats]:
    """Returns each contender's seconds by width and round, for its faster variant at each width."""
    seconds = {
        name: np.empty((len(widths), len(timers), rounds)) for name, timers in contenders.items()
    }
    for turn in range(-1, rounds):  # The first warms up, and the last overwrites it.
        for at, width in enumerate(widths):
            rows = width if width <= MOST_ROWS else 1
            for name, timers in contenders.items():
                for variant, timer in enumerate(timers):
                    time.sleep(SETTLE_SECONDS)
                    seconds[name][at, variant, turn] = timer(width, rows)
    return {
        name: np.array([min(variants, key=np.median) for variants in by_width])
        for name, by_width in seconds.items()
    }


def report(seconds: dict[str, Floats], widths: list[int]) -> None:
    own = seconds["own"]
    peers = [name for name in seconds if name != "own"]
    headings = [f"{name} ms | over own" for name in peers]
    print("width | own ms | in own single passes", *headings, sep=" | ")
    for at, width in enumerate(widths):
        cells = [str(width), f"{np.median(own[at]) * 1e3:.1f}", spread(own[at] / own[0])]
        for name in peers:
            theirs = seconds[name][at]
            cells += [f"{np.median(theirs) * 1e3:.1f}", spread(theirs / own[at])]
        print(*cells, sep=" | ", flush=True)


@click.command()
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--ik", type=click.Path(exists=True, path_type=Path), help="Its checkout, built.")
@click.option("--widths", default="1,2,4,8,16,32,64", show_default=True, help="Starting with 1.")
@click.option("--depth", default=128, show_default=True, help="Tokens in the cache.")
@click.option("--rounds", default=7, show_default=True)
@click.option("--threads", default=usable_cores())
def main(
    models: list[Path], ik: Path | None, widths: str, depth: int, rounds: int, threads: int
) -> None:
    sizes = [int(width) for width in widths.split(",")]
    print("Ratios are medians and quartiles over the rounds.")
    for model in models:
        print(model.name)
        with Engines(model, depth, depth + max(sizes), threads) as engines:
            contenders = {"own": engines.here(best_instruction_set(), "on")}
            contenders["stock"] = engines.here(None, "off", "on")
            if ik:
                contenders["ik"] = engines.ik(ik.resolve())
            report(race(contenders, sizes, rounds), sizes)


if __name__ == "__main__":
    main()
