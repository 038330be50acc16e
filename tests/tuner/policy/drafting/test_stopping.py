import random

import pytest

from spectune.tuner.policy.acceptance.histogram import AcceptanceHistogram
from spectune.tuner.policy.acceptance.logistic import LogisticRegression, logistic
from spectune.tuner.policy.drafting.stopping import StoppingValues


def histogram_of(probability):
    histogram = AcceptanceHistogram(shares=1.0).for_request()
    for _ in range(300):
        histogram.observe(0.0, probability, accepted=True)
    return histogram


def gain_of_asking(probability, verify_passes):
    stop_values = [-each for each in verify_passes]
    stopping = StoppingValues(histogram_of(probability), stop_values, pass_price=0.1)
    return stopping.value_of_asking(0, 1.0, 0.0, stop_values[0]) - stop_values[0] - 0.1


def test_a_proposal_that_loses_by_itself_is_made_when_it_leads_to_a_cheap_width():
    assert gain_of_asking(0.99, [1, 2.2]) < 0
    assert gain_of_asking(0.99, [1, 2.2, 3.4, 2.2]) > 0.3


def test_a_poor_draft_model_is_not_asked():
    assert gain_of_asking(0.1, [1, 1.7, 2.4, 3.1]) < 0 < gain_of_asking(0.9, [1, 1.7, 2.4, 3.1])


def test_a_calibrator_finds_the_true_odds_from_a_wrong_prior():
    regression, generator = LogisticRegression([2.0, -1.0]), random.Random(0)
    for _ in range(6000):
        feature = generator.uniform(-2, 2)
        regression.observe([1, feature], 0, generator.random() < logistic(-0.5 + feature))
    assert regression.weights == pytest.approx([-0.5, 1], abs=0.15)
