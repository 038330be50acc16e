"""The share of a step that is spent outside llama.cpp, on the default pair.

Run it with `.venv/bin/python benchmarks/outside.py`, on an idle machine.
"""

import time
from typing import Any
from unittest.mock import patch

import llama_cpp

from spectune.runtime.request import GREEDY, Request
from spectune.tuner.chat.composer import Composer
from spectune.tuner.config import Config
from spectune.tuner.loading import models
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.server.job import Job
from spectune.tuner.server.loop import Loop
from spectune.tuner.telemetry.metrics import Metrics
from spectune.tuner.tools.bench.prompts import read_prompts
from spectune.tuner.util import logs

PROMPTS, ANSWER_TOKENS = 3, 96


def main() -> None:
    logs.configure("warning")
    config = Config()
    loaded = models.load(config)
    engine, metrics = loaded.engine(config), Metrics(config.request_speed_weight)
    tuner = Tuner(config, engine.traits)
    loop = Loop(engine, tuner, metrics, config.summary_steps)
    decode, inside = llama_cpp.llama_decode, list[float]()

    def timed_decode(context: Any, batch: Any) -> int:
        started = time.perf_counter()
        status: int = decode(context, batch)
        llama_cpp.llama_synchronize(context)
        inside.append(time.perf_counter() - started)
        return status

    for prompt in read_prompts(None)[:PROMPTS]:
        tokens = Composer(config, loaded.target.weights).prompt(
            [{"role": "user", "content": prompt.prompt}]
        )
        loop.waiting.put(Job(Request(tuple(tokens), ANSWER_TOKENS, GREEDY), lambda _: None))
        loop.admit()
        while not engine.load:
            loop.turn()
        inside.clear()
        started = time.perf_counter()
        with patch.object(llama_cpp, "llama_decode", timed_decode):
            while engine.sequences:
                loop.turn()
        print(f"{prompt.task}: {1 - sum(inside) / (time.perf_counter() - started):.1%} outside")


if __name__ == "__main__":
    main()
