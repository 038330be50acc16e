"""The first answer is drafted well: costs are timed beforehand, and acceptance has a prior."""

import itertools
from copy import deepcopy

import pytest

from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY
from spectune.tuner.config import Config, TunerConfig
from spectune.tuner.loading import models
from spectune.tuner.policy.acceptance.prior import prior_of
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.survey import survey
from spectune.tuner.tools.replay import FixedSearch, Replay
from spectune.tuner.tools.traces import CostTable
from support.engines import run_tuned, tokens_of
from support.traces import CHEAP_WIDTH, COSTLY_WIDTH, GPU, JAGGED, prose, recorded

ROOFLINE = CostTable(
    verify_ms={1: 60, 4: 70, 8: 105, 16: 205, 32: 400},
    draft_ms={1: 7, 2: 7.5, 32: 46},
    draft_prefill_ms_per_token=1.1,
)
SLOW_DRAFT = ROOFLINE.model_copy(
    update={"draft_ms": {1: 22, 2: 24, 32: 180}, "draft_prefill_ms_per_token": 5}
)
NO_MODEL = COSTLY_WIDTH.model_copy(update={"draft_ms": None})


def surveyed(costs):
    replay = Replay(costs, TunerConfig(), noise=0.03)
    next(replay.steps(prose(1)))
    return replay.tuner.costs.expected


@pytest.mark.parametrize("costs", [ROOFLINE, CHEAP_WIDTH, COSTLY_WIDTH, GPU])
def test_costs_are_known_before_the_first_token(costs):
    believed = surveyed(costs)
    single = costs.verify_seconds(1)
    for width in 2, 4, 8:
        truth = costs.verify_seconds(width) / single
        assert believed.verify[width - 1] == pytest.approx(truth, rel=0.2)
    assert believed.draft_pass("model", 1) == pytest.approx(
        costs.draft_seconds(1) / single, rel=0.6
    )


def test_a_slow_model_is_timed_for_only_a_pass_or_two():
    replay = Replay(CostTable(verify_ms={1: 900, 8: 1500}), TunerConfig(), noise=0)
    next(replay.steps(prose(1, prompt=1)))
    prefill_seconds = 1.5 + 0.9
    assert replay.clock.true_seconds - prefill_seconds < 2.5


@pytest.mark.parametrize(
    ("costs", "acceptance", "floor"),
    [
        (ROOFLINE, 0.5, 1.1),
        (JAGGED, 0.5, 1),
        (NO_MODEL, 0.5, 0.98),
        (SLOW_DRAFT, 0.7, 1),
        (SLOW_DRAFT, 0.5, 0.92),  # Only its catch-up can show that such a model does not pay.
    ],
)
def test_the_first_fifty_steps_keep_up_with_target_only(costs, acceptance, floor):
    speedups = []
    for seed in range(6):
        replay = Replay(costs, TunerConfig(), seed=seed, noise=0.05)
        list(itertools.islice(replay.steps(prose(1, seed=seed, acceptance=acceptance)), 51))
        speedups.append(replay.score.speedups()["all"])
    assert sum(speedups) / len(speedups) > floor


@pytest.mark.slow
def test_first_answers_are_as_quick_as_under_the_best_fixed_setting():
    traces = [trace for trace in recorded() if len(trace.prompt_tokens) < 200]
    fixed = FixedSearch(traces, ROOFLINE).without_lookup().score
    scores = [Replay(ROOFLINE, TunerConfig(), noise=0.05).run([trace]) for trace in traces]
    assert sum(score.by_task["all"].seconds for score in scores) < fixed.by_task["all"].seconds


@pytest.mark.parametrize("regime", ["greedy", "sampled"])
def test_the_prior_fits_todays_features(regime):
    temperature = 0.8 * (regime == "sampled")
    traces = [trace.model_copy(update={"temperature": temperature}) for trace in recorded()[:2]]
    replay = Replay(CHEAP_WIDTH, TunerConfig())
    replay.run(traces)
    prior = prior_of(regime)
    acceptance = replay.tuner.regimes[regime].acceptance
    assert len(acceptance.regressions) >= 4
    for kind, regression in acceptance.regressions.items():
        assert len(prior.weights[acceptance.prior_kind(kind)]) == len(regression.weights)
    assert len(prior.histogram) == acceptance.histograms["model"].counts.size


def test_timing_real_models_leaves_nothing_behind(tiny_model, tmp_path):
    config = Config(model=tiny_model, model_draft=tiny_model, state_dir=tmp_path, threads=1)
    engine = models.load(config).engine(config)
    request = Request((1, 5, 9), 20, GREEDY)
    before = tokens_of(run_tuned(engine, request, Tuner(config, engine.traits)))
    tuner = Tuner(config, engine.traits)
    cached = deepcopy(engine.target.cached)
    survey(engine, tuner)
    assert tuner.costs.model.verify.is_timed
    assert tuner.costs.model.draft["model"].is_timed
    assert engine.target.cached == cached
    assert (engine.sequences, tuner.steps) == ({}, 0)
    assert tokens_of(run_tuned(engine, request, tuner)) == before


@pytest.mark.parametrize("slow_passes", [1, 3, 6, 100])
@pytest.mark.parametrize("floor_ms", [100, 200])
def test_a_disturbed_survey_does_not_make_width_look_free(slow_passes, floor_ms):
    """Memory is slow just after a load, which holds up narrow passes and not wide ones."""

    def first_answer(slow_passes, seed):
        replay = Replay(ROOFLINE, TunerConfig(), seed=seed, noise=0.05)
        run, passes = replay.target.run, itertools.count()

        def disturbed(feeds):
            usual_ms = 1000 * ROOFLINE.verify_seconds(len(feeds[0].tokens))
            is_slow = next(passes) <= slow_passes
            replay.clock.slowdown = max(1, floor_ms / usual_ms) if is_slow else 1
            return run(feeds)

        replay.target.run = disturbed
        replay.survey()
        replay.target.run, replay.clock.slowdown = run, 1
        speedup = replay.run(prose(1, seed=seed, answer=96, acceptance=0.6)).speedups()["all"]
        served = replay.tuner.regimes["greedy"].served
        assert served.target_only_seconds / served.seconds == pytest.approx(speedup, rel=0.2)
        return speedup

    disturbed, calm = (sum(first_answer(n, seed) for seed in range(4)) for n in (slow_passes, -1))
    assert disturbed > 0.9 * calm
