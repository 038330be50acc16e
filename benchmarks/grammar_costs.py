"""What a grammar costs: to compile, by the number of tools, and to follow, for each token.

Run it with `.venv/bin/python benchmarks/grammar_costs.py TEMPLATE`, where that Jinja file writes
Hermes calls, as Qwen 2.5's does.
"""

import json
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import psutil

from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.request import Constraint
from spectune.runtime.structured.grammar.source import Schema
from spectune.tuner.chat.composer import Composer
from spectune.tuner.chat.conversation import Conversation, Tool
from spectune.tuner.config import DEFAULT_DRAFT, Config
from spectune.tuner.loading.hub.pull import pull
from spectune.tuner.util.files import default_cache_dir

RUNS = 5


def tool(number: int) -> Tool:
    fields = {
        f"path_{number}": {"type": "string", "description": "Where the file is. " * 20},
        "text": {"type": "string", "description": "What to write in it. " * 20},
        "mode": {"enum": ["append", "replace", f"mode {number}"]},
        "lines": {"type": "array", "items": {"type": "integer", "maximum": 100 + number}},
    }
    parameters = {"type": "object", "properties": fields, "required": ["text"]}
    return Tool(f"tool_{number}", "It writes.", parameters)


def spread(samples: list[float], scale: float) -> str:
    middle, least, most = (each(samples) * scale for each in (statistics.median, min, max))
    return f"{middle:.0f} ({least:.0f} to {most:.0f})"


def calling(composer: Composer, count: int) -> Constraint:
    conversation = Conversation([{"role": "user", "content": "Hi"}], [*map(tool, range(count))])
    grammar = composer.compose(conversation).grammar
    if not grammar:
        sys.exit("That template writes no tool calls.")
    return composer.compiler.compile(grammar)


def seconds_a_token(constraint: Constraint, tokens: list[int]) -> float:
    start = time.perf_counter()
    for token in tokens:
        constraint.forced([])
        constraint.accept(token)
    return (time.perf_counter() - start) / len(tokens)


def main() -> None:
    weights = Weights(pull(DEFAULT_DRAFT, default_cache_dir()))
    composer = Composer(Config(chat_template_file=Path(sys.argv[1])), weights)
    text = "She wrote a program for a machine that was never built. " * 20
    answer = json.dumps({"text": text, "lines": [1]})
    call = f'<tool_call>\n{{"name": "tool_0", "arguments": {answer}}}'
    for name, compiled, text in [
        ("a schema", partial(composer.compiler.compile, Schema(tool(0).parameters)), answer),
        ("a call", partial(calling, composer, 10), call),
    ]:
        tokens = weights.vocabulary.tokenize(text, add_special=False)
        samples = [seconds_a_token(compiled(), tokens) for _ in range(RUNS)]
        print(f"A token of {name}: {spread(samples, 1e6)} µs")
    for count in 1, 10, 100, 500:
        samples = []
        for _ in range(RUNS):
            start = time.perf_counter()
            _held = calling(composer, count)
            samples.append(time.perf_counter() - start)
        newest = max(psutil.Process().children(recursive=True), key=lambda each: each.pid)
        size_bytes = sum(len(json.dumps(tool(number).parameters)) for number in range(count))
        print(
            f"{count:4} tools, {size_bytes / 1000:4.0f} kB: {spread(samples, 1e3)} ms,"
            f" {newest.memory_full_info().uss / 2**20:.0f} MiB"
        )
    weights.close()


if __name__ == "__main__":
    main()
