"""What Prometheus sees of the bandit, with the real loop on a modelled clock."""

import pytest

from spectune.tuner.config import TunerConfig
from spectune.tuner.telemetry.metrics import Metrics
from spectune.tuner.tools.replay import Replay
from support.traces import COSTLY_WIDTH, edits, prose


@pytest.fixture(scope="module")
def sample():
    """Reads a series after prose, then edits, then prose again."""
    replay = Replay(COSTLY_WIDTH, TunerConfig(arms="fixed", half_life_tokens=24))
    metrics = Metrics(request_speed_weight=0.1)
    step_metrics = metrics.watch_tuner(replay.tuner)
    for step in replay.steps(
        prose(8, acceptance=0.4) + edits(6) + prose(8, seed=1, acceptance=0.4)
    ):
        step_metrics.observe(step)
    return metrics.registry.get_sample_value


@pytest.mark.parametrize("event", ["quarantines", "recoveries", "resets"])
def test_a_change_of_task_shows_each_event_of_the_bandit(sample, event):
    assert sample(f"spectune_{event}_total", {"regime": "greedy"}) > 0
    assert sample(f"spectune_{event}_total", {"regime": "sampled"}) == 0


@pytest.mark.parametrize("kind", ["target_only", "draft", "exploratory", "probe"])
def test_it_shows_each_reason_to_choose_an_arm(sample, kind):
    assert sample("spectune_selections_total", {"kind": kind}) > 0
