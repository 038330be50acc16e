"""Sends a daemon a thousand short requests, and prints its resident memory along the way.

Run it with `.venv/bin/python benchmarks/memory.py`.
"""

import random
import sys
import tempfile
from pathlib import Path

import psutil

from spectune.tuner.config import DEFAULT_DRAFT
from spectune.tuner.tools.bench.contender import Contender, running

REQUESTS = 1000
WORDS = "river lamp orchard engine winter ladder copper harbour violin meadow signal bread"


def main() -> None:
    words = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        serve = [sys.executable, "-m", "spectune.tuner", "serve", "--state-dir", folder]
        daemon = Contender(
            name="135M", command=[*serve, "-hf", DEFAULT_DRAFT], has_draft_model=False
        )
        with running(daemon, Path(folder, "log")) as server:
            for number in range(1, REQUESTS + 1):
                prompt = " ".join(words.sample(WORDS.split(), 3))
                request = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 6}
                server.answer(number, "memory", dict(request))
                if number % 100 == 0:
                    resident = psutil.Process(server.process.pid).memory_info().rss
                    print(f"{number:5} requests: {resident / 2**20:.1f} MiB", flush=True)


if __name__ == "__main__":
    main()
