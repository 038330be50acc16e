"""No belief about a cost locks itself in, and probes move on. Costs are modelled."""

import random
import statistics
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest

from spectune.runtime.request import Pinned, Request
from spectune.runtime.sampling_params import GREEDY, Sampling
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.export.report import make_report
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.state.snapshot import restore, snapshot
from spectune.tuner.tools.replay import Replay
from support.engines import END, letter_engine, one_step
from support.traces import CHEAP_WIDTH, COSTLY_WIDTH, JAGGED, edits, prose, recorded

pytestmark = pytest.mark.slow

NO_MODEL = JAGGED.model_copy(update={"draft_ms": None})


def restarted(replay, costs, **options):
    state = snapshot(replay.tuner, make_report(replay.tuner, Path("target"), None))
    again = Replay(costs, replay.tuner.config, **options)
    restore(again.tuner, state)
    return again


def speedup_after(replay, first, then):
    replay.run(first)
    replay.score.by_task.clear()
    return replay.run(then).speedups()["all"]


@pytest.mark.parametrize("clients", [1, 2])
@pytest.mark.parametrize("exponent", [1.0, 1.4])
def test_widths_that_were_saved_as_costly_are_tried_again_and_drafting_resumes(exponent, clients):
    misled = Replay(NO_MODEL, TunerConfig())
    for width in [1, 2, 4, 8, 17] * 40:
        misled.tuner.costs.model.observe(0, width, 0.1 * width**exponent, [])
    replay = restarted(misled, NO_MODEL, clients=clients)
    assert replay.tuner.costs.expected.verify[16] <= 18
    texts = edits(8), edits(4, seed=1)
    unmisled = Replay(NO_MODEL, TunerConfig(), clients=clients)
    assert speedup_after(replay, *texts) > 0.93 * speedup_after(unmisled, *texts)


@pytest.mark.parametrize("seed", range(6))
def test_a_cold_start_on_a_busy_machine_does_not_stop_drafting_for_good(seed):
    replay, generator = Replay(NO_MODEL, TunerConfig(), seed=seed), random.Random(seed)
    target, decode = replay.engine.target, replay.engine.target.run

    def decode_while_busy(feeds):
        """A wide pass needs every core, so it suffers most."""
        replay.clock.slowdown = generator.uniform(2, 6) if len(feeds[0].tokens) > 1 else 1
        return decode(feeds)

    target.run = decode_while_busy
    replay.run(recorded()[:2])
    target.run, replay.clock.slowdown = decode, 1
    assert speedup_after(replay, edits(8, seed=1), edits(4, seed=2)) > 2.2
    assert statistics.median(replay.tuner.costs.expected.verify[12:20]) < 10


@pytest.mark.parametrize("arms", ["all", "fixed"])
def test_a_draft_model_that_was_first_timed_at_a_bad_moment_is_timed_again(arms):
    slow = {"draft_ms": {1: 60, 32: 90}, "draft_prefill_ms_per_token": 40}
    misled = Replay(CHEAP_WIDTH.model_copy(update=slow), TunerConfig(arms=arms))
    misled.run(prose(1, prompt=300, acceptance=0.85))
    texts = (prose(4, seed=seed, prompt=300, acceptance=0.85) for seed in (1, 2))
    assert speedup_after(restarted(misled, CHEAP_WIDTH), *texts) > 1.8


@pytest.mark.parametrize("clients", [1, 4])
def test_retrying_widths_that_really_are_costly_costs_under_a_hundredth(clients):
    replay = Replay(
        COSTLY_WIDTH.model_copy(update={"draft_ms": None}), TunerConfig(), clients=clients
    )
    widths = Counter(step.width for step in replay.steps(prose(48)) if not step.is_prefill)
    assert sum(width > clients for width in widths) > 1
    assert replay.score.speedups()["all"] > 0.99


@pytest.mark.parametrize("is_due", [False, True])
def test_probes_advance_beside_a_pinned_request(is_due):
    engine, motives = letter_engine(slots=2, blur=9), []
    config = TunerConfig(arms="fixed", probe_steps=40, probe_share=0.5, tuner_seed=0)
    tuner, endless = (
        Tuner(config, {"model": engine.traits["model"]}),
        Sampling(GREEDY.temperature, logit_bias={END: -100}),
    )

    probes, waiting = tuner.regimes["greedy"].bandit.probes, [Pinned(0)]

    def update(step):
        if len(step.rounds) == 2:
            motives.append("retry" if step.plan.retry else step.plan.motive)
        tuner.observe(step)
        if waiting and tuner.steps > 100 and probes.is_due == is_due:
            engine.add(Request((3,), 700, endless, pinned=waiting.pop()))

    engine.add(Request((1, 2), 700, endless))
    while engine.sequences:
        update(one_step(engine, tuner.choose(engine.tuned_requests())))
    probed = [number for number, motive in enumerate(motives) if motive == "probe"]
    assert len(probed) > 3
    assert min(later - earlier for earlier, later in pairwise(probed)) >= 40
