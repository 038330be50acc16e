import random

import numpy as np
import pytest

from spectune.tuner.policy.costs.curve import CostCurve
from spectune.tuner.policy.costs.model import CostModel

JAGGED = {1: 0.15, 2: 0.15, 3: 0.26, 4: 0.25, 7: 0.40, 8: 0.34}


def taught(rounds=60):
    curve, generator = CostCurve(16), random.Random(0)
    for _ in range(rounds):
        for width, seconds in JAGGED.items():
            curve.observe(width, 0, seconds * generator.lognormvariate(0, 0.1))
    return curve


def shape(curve):
    costs = curve.estimate(0)
    return [costs[width - 1] / costs[0] for width in JAGGED]


def test_a_jagged_curve_is_learned_and_not_smoothed():
    assert shape(taught()) == pytest.approx([each / 0.15 for each in JAGGED.values()], rel=0.06)


def test_one_very_slow_pass_hardly_moves_the_curve():
    curve = taught()
    before = shape(curve)
    curve.observe(4, 0, 600.0)
    assert shape(curve) == pytest.approx(before, rel=0.01)


def test_a_slower_machine_moves_every_width_though_only_one_is_timed():
    curve = taught()
    before = shape(curve)
    for _ in range(30):
        curve.observe(4, 0, 3 * JAGGED[4])
    assert shape(curve) == pytest.approx(before, rel=0.08)
    assert curve.estimate(0)[0] == pytest.approx(3 * JAGGED[1], rel=0.1)


def test_a_width_that_was_never_timed_is_more_doubtful():
    spread = taught().spread(0)
    assert spread[11] > 2 * spread[3]


def test_depth_is_learned_so_a_short_context_is_costed_right_at_once():
    curve = CostCurve(4)
    for depth in [100, 6000] * 20:
        for _ in range(10):
            curve.observe(1, depth, 0.1 + depth * 2e-5)
    assert curve.estimate(100)[0] == pytest.approx(0.102, rel=0.08)


def test_an_idle_draft_models_cost_follows_the_machine():
    model = CostModel(["model"])
    for _ in range(50):
        model.observe(0, 1, 0.1, [("model", 1, 0.01, 2), ("model", 200, 0.4, 2)])
    for _ in range(50):
        model.observe(0, 1, 0.3, [])
    costs = model.costs(0)
    assert costs.pass_seconds == pytest.approx(0.3, rel=0.05)
    assert costs.draft_pass("model", 1) == pytest.approx(0.1, rel=0.1)
    assert costs.draft_pass("model", 1000) == pytest.approx(20, rel=0.1)


def test_the_filter_stays_sound_over_many_wild_timings():
    curve, generator = CostCurve(64), random.Random(1)
    for _ in range(20_000):
        seconds = generator.choice([0.0, 1e4, *[generator.lognormvariate(-3, 1)] * 8])
        curve.observe(generator.randint(1, 64), generator.randrange(10**5), seconds)
    assert np.linalg.eigvalsh(curve.covariance).min() > 0
    assert np.isfinite(curve.estimate(10**5)).all()


def test_no_width_is_costed_far_above_that_many_single_passes():
    model = CostModel()
    for width, seconds in [(1, 0.1), (4, 3.0)] * 20:
        model.observe(0, width, seconds, [])
    costs = model.costs(0)
    for each in costs, model.optimistic(costs, 0, 0.75):
        assert (each.verify <= np.arange(2, 66)).all()
    assert costs.measured[3] > 20


@pytest.mark.parametrize(("seconds", "passes"), [(0.8, 8), (4.0, 40), (400.0, 40)])
def test_one_quick_retry_outweighs_many_slow_timings_and_a_slow_one_does_not(seconds, passes):
    model = CostModel()
    for width, slow_seconds in [(1, 0.1), (16, 4.0)] * 50:
        model.observe(0, width, slow_seconds, [])
    model.observe(0, 16, seconds, [], retry=16)
    assert model.costs(0).measured[15] == pytest.approx(passes, rel=0.1)


def test_a_slow_first_pass_at_a_width_is_not_believed_but_a_second_is():
    model = CostModel()
    for _ in range(20):
        model.observe(0, 1, 0.1)
    before = model.costs(0).verify[3]
    model.observe(0, 4, 2.0)
    assert model.costs(0).verify[3] == before
    model.observe(0, 4, 2.0)
    assert model.costs(0).verify[3] > 1.5 * before
