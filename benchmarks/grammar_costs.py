"""What a grammar costs: to compile, by the number of tools, and to follow, for each token.

Run it with `.venv/bin/python benchmarks/grammar_costs.py`.
"""

import json
import statistics
import time

import psutil

from spectune.runtime.grammar.compiler import Compiler
from spectune.runtime.grammar.source import Schema
from spectune.runtime.llama.weights import Weights
from spectune.tuner.chat.formats import FORMATS
from spectune.tuner.chat.tools import Calling
from spectune.tuner.config import DEFAULT_DRAFT
from spectune.tuner.loading.hub.pull import pull
from spectune.tuner.util.files import default_cache_dir

RUNS = 5


def tool(number: int) -> Schema:
    fields = {
        f"path_{number}": {"type": "string", "description": "Where the file is. " * 20},
        "text": {"type": "string", "description": "What to write in it. " * 20},
        "mode": {"enum": ["append", "replace", f"mode {number}"]},
        "lines": {"type": "array", "items": {"type": "integer", "maximum": 100 + number}},
    }
    return Schema({"type": "object", "properties": fields, "required": ["text"]})


def spread(samples: list[float], scale: float) -> str:
    middle, least, most = (each(samples) * scale for each in (statistics.median, min, max))
    return f"{middle:.0f} ({least:.0f} to {most:.0f})"


def main() -> None:
    weights = Weights(pull(DEFAULT_DRAFT, default_cache_dir()))
    compiler = Compiler(weights.vocabulary)
    answer = {"text": "She wrote a program for a machine that was never built. " * 20, "lines": [1]}
    tokens = weights.vocabulary.tokenize(json.dumps(answer), add_special=False)
    samples = []
    for _ in range(RUNS):
        constraint, start = compiler.compile(tool(0)), time.perf_counter()
        for token in tokens:
            constraint.accept(token)
        samples.append((time.perf_counter() - start) / len(tokens))
    print(f"A token: {spread(samples, 1e6)} µs")
    for count in 1, 10, 100, 900:
        tools = {f"tool_{number}": tool(number) for number in range(count)}
        grammar = Calling(FORMATS[0], tools, is_required=False, is_parallel=True).grammar()
        samples = []
        for _ in range(RUNS):
            start = time.perf_counter()
            constraint = compiler.compile(grammar)
            samples.append(time.perf_counter() - start)
        newest = max(psutil.Process().children(recursive=True), key=lambda each: each.pid)
        size_bytes = sum(len(json.dumps(each.document)) for each in tools.values())
        print(
            f"{count:4} tools, {size_bytes / 1000:4.0f} kB: {spread(samples, 1e3)} ms,"
            f" {newest.memory_full_info().uss / 2**20:.0f} MiB"
        )
    weights.close()


if __name__ == "__main__":
    main()
