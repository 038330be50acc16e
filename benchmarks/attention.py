"""How attention over a deep context scales with threads, on our kernels and on stock.

Run it with `.venv/bin/python benchmarks/attention.py`, on an idle machine. The layers have an 8B's
32 heads of 128, and there are enough of them that their caches do not fit in the CPU's.
"""

import time
from contextlib import ExitStack

import click
import numpy as np
from passes import SETTLE_SECONDS, spread

from spectune.runtime.backends.llama.ggml.graph import Graph
from spectune.runtime.backends.llama.ggml.selftest import best_instruction_set
from spectune.tuner.loading.hardware import usable_cores

HEADS = 32
HEAD_SIZE = 128
LAYERS = 8


class Layers(Graph):
    def __init__(
        self, instructions: str | None, threads: int, cache: np.ndarray, width: int
    ) -> None:
        """The cache is [cell, head, size], as llama.cpp lays it out."""
        super().__init__(instructions, threads)
        depth, cache_heads, _ = cache.shape
        queries = np.random.default_rng(1).standard_normal((HEADS, width, HEAD_SIZE), np.float32)
        mask = np.triu(np.full((width, depth), -np.inf, np.float16), depth - width + 1)
        strides = (cache.strides[0], cache.strides[1])

        def by_head() -> int:
            stored = self.tensor(cache)
            return self.call("view_3d", stored, HEAD_SIZE, depth, cache_heads, *strides, 0)

        results = []
        for _ in range(LAYERS):
            inputs = (self.tensor(queries), by_head(), by_head(), self.tensor(mask))
            results.append(self.call("flash_attn_ext", *inputs, HEAD_SIZE**-0.5, 0.0, 0.0))
        self._plan = self.build(*results)

    def seconds(self) -> float:
        time.sleep(SETTLE_SECONDS)
        started = time.perf_counter()
        self.run(self._plan)
        return (time.perf_counter() - started) / LAYERS


@click.command()
@click.option("--cache-heads", default=1, show_default=True)
@click.option("--depth", default=16000, show_default=True)
@click.option("--width", default=1, show_default=True)
@click.option("--rounds", default=15, show_default=True)
@click.option("--threads", default=usable_cores(), help="To compare with one.")
def main(cache_heads: int, depth: int, width: int, rounds: int, threads: int) -> None:
    shape = (depth, cache_heads, HEAD_SIZE)
    cache = np.random.default_rng(0).standard_normal(shape).astype(np.float16)
    kernels = {"own": best_instruction_set(), "stock": None}
    with ExitStack() as stack:
        contenders = {
            (name, count): stack.enter_context(Layers(instructions, count, cache, width))
            for name, instructions in kernels.items()
            for count in (1, threads)
        }
        seconds = {key: np.empty(rounds) for key in contenders}
        for turn in range(-1, rounds):  # The first warms up, and the last overwrites it.
            for key, layers in contenders.items():
                seconds[key][turn] = layers.seconds()
    print("kernels | threads | ms a layer | speed over one thread: median and quartiles")
    for (name, count), times in seconds.items():
        gain = spread(seconds[name, 1] / times)
        print(name, count, f"{np.median(times) * 1e3:.2f}", gain, sep=" | ")


if __name__ == "__main__":
    main()
