"""Writes the tuner's prior beliefs about acceptance, from the traces that it is developed on.

Run it with `.venv/bin/python scripts/fit_prior.py` after changing a drafter's features. No race
uses those traces' prompts.
"""

import json
import lzma
from pathlib import Path

from spectune.runtime.drafters.model import ModelDrafter
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.acceptance import prior
from spectune.tuner.policy.acceptance.estimator import AcceptanceModel
from spectune.tuner.tools.replay import Replay
from spectune.tuner.tools.traces import CostTable, Trace

TRACES = Path(__file__).parents[1] / "benchmarks" / "data" / "traces.jsonl.xz"
COSTS = CostTable(verify_ms={1: 100, 4: 110, 32: 300}, draft_ms={1: 0.1, 32: 0.2})
"""The draft model is nearly free, so that it is asked everywhere."""
ROUNDS = 2
MIN_SHARE = 0.001
"""No cell of a histogram is ruled out."""


def as_prior(acceptance: AcceptanceModel) -> prior.Prior:
    counts = acceptance.histograms[ModelDrafter.name].counts.ravel()
    return prior.Prior(
        weights={
            acceptance.prior_kind(kind): [round(weight, 2) for weight in regression.weights]
            for kind, regression in sorted(acceptance.regressions.items())
        },
        histogram=(counts / counts.sum()).clip(MIN_SHARE).round(3).tolist(),
    )


def main() -> None:
    with lzma.open(TRACES, "rt") as lines:
        traces = [Trace.model_validate_json(line) for line in lines]
    tuner = None
    for _ in range(ROUNDS):
        replay = Replay(COSTS, TunerConfig(epsilon=0), noise=0)
        if tuner:  # The drafters forget the answers, and the tuner goes on.
            replay.tuner = tuner
        replay.run(traces)
        tuner = replay.tuner
    priors = {name: as_prior(stats.acceptance) for name, stats in replay.tuner.regimes.items()}
    text = json.dumps({name: fitted.model_dump() for name, fitted in priors.items()})
    Path(str(prior.FILE)).write_text(text.replace("], ", "],\n").replace("}, ", "},\n") + "\n")


if __name__ == "__main__":
    main()
