"""The price of a change of shape: learned from modelled timings, and then avoided."""

import statistics
from pathlib import Path

import pytest

from spectune.runtime.shape import SETTLED
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.export.report import make_report
from spectune.tuner.tools.replay import FixedSearch, Replay, Score
from support.traces import GPU, JAGGED, edits, prose, recorded

pytestmark = pytest.mark.slow

FREE_CHANGE = GPU.model_copy(update={"verify_change_ms": (0, 0), "draft_change_ms": (0, 0)})


def later_steps(replay, traces):
    steps = [each for each in replay.steps(traces) if not each.is_prefill]
    return steps[len(steps) // 2 :]


@pytest.mark.parametrize("seed", range(3))
def test_the_price_is_learned_for_the_target_and_the_drafter_and_shapes_are_then_held(seed):
    replay = Replay(GPU, TunerConfig(), seed=seed)
    steps = later_steps(replay, recorded())
    costs = replay.tuner.costs.expected
    assert costs.change[0] * costs.pass_seconds == pytest.approx(1.5e-3, rel=0.35)
    assert costs.draft_change["model"][0] * costs.pass_seconds == pytest.approx(0.75e-3, rel=0.35)
    assert sum(each.repeats == SETTLED for each in steps) > 0.55 * len(steps)
    passes = [each for step in steps for each in step.draft_passes]
    assert sum(each.repeats == SETTLED for each in passes) > 0.7 * len(passes)


@pytest.mark.parametrize("costs", [JAGGED, FREE_CHANGE], ids=["cpu", "gpu"])
def test_where_a_change_is_free_no_shape_is_held(costs):
    replay = Replay(costs, TunerConfig())
    steps = later_steps(replay, recorded())
    assert not replay.tuner.costs.optimistic.wants_steady_shape
    assert sum(each.repeats == 0 for each in steps) > 0.5 * len(steps)


@pytest.mark.parametrize("clients", [1, 4])
def test_it_beats_the_best_fixed_setting(clients):
    speedups = []
    for seed in range(4):
        replay = Replay(GPU, TunerConfig(), clients=clients, seed=seed)
        replay.run(prose(12, acceptance=0.7) + edits(4))
        replay.score = Score()
        speedups.append(replay.run(recorded()).speedups()["all"])
    fixed = FixedSearch(recorded(), GPU, clients).without_lookup()
    assert statistics.mean(speedups) > 1.02 * fixed.score.speedups()["all"]


def test_text_that_nothing_can_draft_is_not_padded():
    replay = Replay(GPU, TunerConfig())
    assert replay.run(prose(20, acceptance=0.05)).speedups()["all"] > 0.97


def test_a_round_takes_one_draft_pass_for_each_position_however_many_requests_draft():
    steps = later_steps(Replay(GPU, TunerConfig(), clients=4), prose(16, acceptance=0.8))
    full = [each for each in steps if len(each.rounds) == 4 and each.plan.motive == "exploit"]
    drafted = sum(n.drafter == "model" for s in full for e in s.rounds for n in e.draft.nodes)
    assert drafted > 3 * sum(len(each.draft_passes) for each in full)


def test_the_export_counts_a_thresholds_changes_of_length_against_it():
    def over_no_threshold(costs):
        replay = Replay(costs, TunerConfig(arms="fixed"))
        replay.run(prose(12, acceptance=0.7))
        report = make_report(replay.tuner, Path("target"), Path("draft"))
        speedups = {each.name: each.speedup for each in (report.winner, *report.others)}
        return speedups["n5-p0.5"] / speedups["n5-p0"]

    assert over_no_threshold(GPU) < over_no_threshold(FREE_CHANGE) - 0.08
