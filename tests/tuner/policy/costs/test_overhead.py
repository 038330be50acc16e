"""Time that is spent outside the models is in every figure. The clock is virtual."""

from pathlib import Path

import pytest

from spectune.runtime.request import Request
from spectune.runtime.sampling_params import GREEDY
from spectune.tuner.config import TunerConfig
from spectune.tuner.policy.export.report import make_report
from spectune.tuner.server.job import Job
from spectune.tuner.server.loop import Loop
from spectune.tuner.telemetry.metrics import Metrics
from spectune.tuner.tools.replay import Replay, _recording
from support.traces import JAGGED, edits, prose

NO_MODEL = JAGGED.model_copy(update={"draft_ms": None})
PASS_SECONDS = 0.1


def slowed(replay, owner, method, seconds):
    plain = getattr(owner, method)
    setattr(owner, method, lambda *each: replay.clock.spend(seconds) or plain(*each))


def served(replay, traces, metrics=None):
    """Runs the daemon's own loop. Returns it, its jobs and the true speed-up."""
    loop, jobs = Loop(replay.engine, replay.tuner, metrics or Metrics(0.1), 10**6), []
    replay.survey()
    started_at = replay.clock.true_seconds
    for trace in traces:
        jobs.append(Job(Request(tuple(trace.prompt_tokens), 160, GREEDY), lambda reply: None))
        replay.engine.target.recordings[0] = _recording(trace, 160)
        loop.waiting.put(jobs[-1])
        loop.admit()
        while replay.engine.sequences:
            loop.step()
    prefill_seconds = sum(NO_MODEL.verify_seconds(len(each.prompt_tokens)) for each in traces)
    tokens = sum(each.generated_tokens - 1 for each in jobs)
    seconds = replay.clock.true_seconds - started_at - prefill_seconds
    return loop, jobs, tokens * PASS_SECONDS / seconds


@pytest.mark.parametrize("text", [prose, edits])
@pytest.mark.parametrize(
    ("method", "seconds"),
    [("propose", 0.025), ("update", 0.025), ("start", 0.8), ("choose", 0.025), ("observe", 0.025)],
)
def test_time_outside_the_models_is_in_every_speed_up(text, method, seconds):
    replay = Replay(NO_MODEL, TunerConfig(), noise=0)
    tuner = replay.tuner
    slowed(
        replay,
        tuner if hasattr(tuner, method) else replay.engine.drafters["suffix"],
        method,
        seconds,
    )
    metrics = Metrics(0.1)
    loop, jobs, actual = served(replay, text(4), metrics)
    recent = loop.history.counts.recent

    def metric(name):
        return metrics.registry.get_sample_value(f"spectune_{name}")

    figures = [
        make_report(tuner, Path("target"), None).tuned_speedup,
        metric("speedup_ratio"),
        metric("target_only_seconds_total") / metric("decode_seconds_total"),
        sum(job.generated_tokens - 1 for job in jobs)
        * PASS_SECONDS
        / sum(job.draft_seconds + job.target_seconds for job in jobs),
    ]
    # Searching for each token of a long draft makes the surveyed curve wrong for a while.
    slack = 3 if (method, text) == ("propose", edits) else 1
    assert figures == pytest.approx([actual] * len(figures), rel=0.06 * slack)
    assert recent.target_only_seconds / recent.seconds == pytest.approx(actual, rel=0.12)
    assert tuner.costs.expected.pass_seconds == pytest.approx(PASS_SECONDS, rel=0.05 * slack)


@pytest.mark.parametrize(("method", "off"), [("propose", 1.0), ("update", 0.8)])
def test_a_drafter_that_proposes_nothing_counts_against_the_arms_that_pay_for_it(method, off):
    replay = Replay(NO_MODEL, TunerConfig(), noise=0)
    slowed(replay, replay.engine.drafters["suffix"], method, PASS_SECONDS / 4)
    _, jobs, _ = served(replay, prose(3))
    speedups = replay.tuner.regimes["greedy"].bandit.speedups
    assert speedups.tolist() == pytest.approx([off, 0.8], rel=0.03)
    assert jobs[-1].target_seconds / jobs[-1].target_calls == pytest.approx(PASS_SECONDS, rel=0.05)
    report = make_report(replay.tuner, Path("target"), None)
    assert (report.winner.name, report.winner.speedup) == ("off", pytest.approx(1))
    assert report.winner.tokens_per_second == pytest.approx(1 / PASS_SECONDS, rel=0.02)
    assert all(each.speedup < 0.97 for each in report.others)
