"""Times everything in a step but the models, which are replaced by rows of ready-made logits.

Run it with `.venv/bin/python benchmarks/overhead.py`, on an idle machine.
"""

import statistics
import time
from collections.abc import Callable

import numpy as np

from spectune.runtime.draft import MAX_DRAFT_TOKENS
from spectune.runtime.drafters import Drafter
from spectune.runtime.drafters.model import ModelDrafter
from spectune.runtime.drafters.suffix import SuffixDrafter
from spectune.runtime.engine import Engine
from spectune.runtime.logits import LogitRow
from spectune.runtime.model import Feed, Row, path_to
from spectune.runtime.recorded import ListContext, RecordedVocabulary, VirtualClock
from spectune.runtime.request import GREEDY, Request
from spectune.tuner.config import Config
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.server.job import Job
from spectune.tuner.server.loop import Loop
from spectune.tuner.telemetry.metrics import Metrics
from spectune.tuner.util import logs

ANSWER_TOKENS = 3000
ROUNDS = 5
CASES = {"150,000-token vocabulary": (150_000, 500), "100,000 tokens of context": (49_152, 100_000)}


class ScriptedContext(ListContext):
    """Favours the script's token at each position, and keeps count of the time that it takes."""

    size = 2**20
    batch_size = 512
    branches = MAX_DRAFT_TOKENS

    def __init__(
        self, script: list[int], margins: list[float], vocabulary: int, spend: Callable[[int], None]
    ) -> None:
        super().__init__(slots=1)
        self.own_seconds = 0.0
        self._script, self._margins, self._spend = script, margins, spend
        noise = np.random.default_rng(0).normal(size=vocabulary).astype(np.float32)
        self._rows = np.tile(noise, (MAX_DRAFT_TOKENS + 1, 1))
        self._noise = noise

    def decode(self, feeds: list[Feed]) -> list[list[Row]]:
        started, (feed,) = time.perf_counter(), feeds
        start, count = len(self.cached[0]), len(feed.tokens)
        self.append(feed)
        rows: list[Row] = []
        for row, node in enumerate(range(count - feed.rows, count)):
            position = start + (len(path_to(node, feed.parents)) if feed.parents else node + 1)
            self._rows[row] = self._noise
            self._rows[row, self._script[position]] = 5 + self._margins[position]
            rows.append(LogitRow(self._rows[row]))
        self._spend(len(feed.tokens))
        self.own_seconds += time.perf_counter() - started
        return [rows]


def make_script(random: np.random.Generator, vocabulary: int, length: int) -> list[int]:
    """Zipf-distributed tokens, of which about a third repeat an earlier passage."""
    script: list[int] = []
    while len(script) < length:
        script += (random.zipf(1.2, 24) % vocabulary).tolist()
        start = int(random.integers(len(script)))
        script += script[start : start + int(random.integers(24))]
    return script


def measure(vocabulary: int, context: int, with_model: bool, seed: int) -> tuple[float, float]:
    """Milliseconds a step, and tokens a step."""
    random, clock, config = np.random.default_rng(seed), VirtualClock(0.1, seed), Config()
    script = make_script(random, vocabulary, context + ANSWER_TOKENS + MAX_DRAFT_TOKENS + 2)
    margins = random.uniform(0, 6, len(script))
    is_right = random.random(len(script)) < 0.4 + margins / 10
    proposed = np.where(is_right, script, (np.array(script) + 1) % vocabulary).tolist()
    target = ScriptedContext(
        script, [9.0] * len(script), vocabulary, lambda width: clock.spend(0.08 + 0.02 * width)
    )
    draft = ScriptedContext(
        proposed, margins.tolist(), vocabulary, lambda width: clock.spend(0.008 + 1e-5 * width)
    )
    drafters: list[Drafter] = [SuffixDrafter(config.memory_tokens)]
    if with_model:
        drafters.append(ModelDrafter(draft, clock, config.probe_tokens))
    engine = Engine(target, RecordedVocabulary(), drafters, clock)
    tuner = Tuner(config, engine.traits)
    metrics = Metrics(config.request_speed_weight)
    loop = Loop(engine, tuner, metrics, config.summary_steps)
    request = Request(tuple(script[:context]), ANSWER_TOKENS, GREEDY)
    loop.waiting.put(Job(request, lambda _: None))
    loop.admit()
    while not engine.load:
        loop.turn()
    started, target.own_seconds, steps = time.perf_counter(), 0.0, 0
    while engine.sequences:
        loop.turn()
        steps += 1
    seconds = time.perf_counter() - started - target.own_seconds - draft.own_seconds
    return 1000 * seconds / steps, ANSWER_TOKENS / steps


def main() -> None:
    logs.configure("warning")
    for name, (vocabulary, context) in CASES.items():
        for with_model in False, True:
            runs = [measure(vocabulary, context, with_model, seed) for seed in range(ROUNDS)]
            times, tokens = zip(*runs, strict=True)
            print(
                f"{name}, {'with' if with_model else 'no'} draft model: "
                f"{statistics.median(times):.2f} ms a step ({min(times):.2f} to {max(times):.2f}), "
                f"{statistics.fmean(tokens):.1f} tokens a step"
            )


if __name__ == "__main__":
    main()
