"""Every hand-set number of the policy and every mechanism, and what it is to go without each."""

from dataclasses import dataclass, field
from typing import Any

NEVER = 1e9


@dataclass(frozen=True)
class Removal:
    numbers: dict[str, Any] = field(default_factory=dict)
    methods: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)


def _without(method: str) -> Removal:
    return Removal(methods={method: lambda *_: None})


MECHANISMS = {
    "exploring": Removal(settings={"epsilon": 0}),
    "probes": Removal(settings={"probe_steps": int(NEVER)}),
    "quarantine": Removal(settings={"quarantine_below": 0}),
    "resets": Removal(settings={"change_steps": int(NEVER)}),
    "optimism": Removal(settings={"optimism": 0}),
    "trees": Removal(settings={"tree_tokens": 0}),
    "recycling": Removal(settings={"recycle": False}),
    "the survey": _without("tuner.tools.replay.Replay.survey"),
    "guesses": _without("tuner.policy.drafting.proposer.Proposer.guess"),
    "retries": _without("tuner.policy.costs.retry.RetrySchedule.pick"),
    "precomputed lookups": _without("tuner.policy.drafting.proposer.Proposer.plan_next_lookups"),
    "backoff": _without("tuner.policy.drafting.backoff.Backoff.observe"),
    "learning acceptance": _without("tuner.policy.acceptance.logistic.LogisticRegression.observe"),
    "learning histograms": _without(
        "tuner.policy.acceptance.histogram.AcceptanceHistogram.observe"
    ),
    "learning lengths": _without("tuner.policy.acceptance.length.AnswerLengths.observe"),
    "learning overhead": _without("tuner.policy.costs.overhead.Overhead.observe"),
}

NUMBERS: dict[str, Any] = {
    "tuner.policy.drafting.budget._SHARE": 0,
    "tuner.policy.drafting.budget._MAX_SECONDS": NEVER,
    "tuner.policy.costs.model._FIRST_DRAFT_PASSES": 1,
    "tuner.policy.costs.model._PREFILL_SD": 0,
    "tuner.policy.costs.model._WARM_UP_RATIO": NEVER,
    "tuner.policy.costs.model._SAMPLE_SECONDS": 0,
    "tuner.policy.costs.table._STEADY_FROM_PASSES": NEVER,
    "tuner.policy.costs.table._STEADY_DRAFT_WIDTH": 1,
    "tuner.policy.costs.model._CHANGE_ERRORS": 0,
    "tuner.policy.costs.curve._CHANGE_SD": 1e-6,
    "tuner.policy.costs.curve._SLOPE_SD": 0,
    "tuner.policy.costs.curve._BEND_SD": 0,
    "tuner.policy.costs.curve._JAG_SD": 0,
    "tuner.policy.costs.curve._TOKEN_PASSES": 1,
    "tuner.policy.costs.curve._TIMING_SD": 0.01,
    "tuner.policy.costs.curve._PACE_DRIFT_SD": 0,
    "tuner.policy.costs.curve._OUTLIER_SDS": NEVER,
    "tuner.policy.costs.curve._MAX_PACE_JUMP": 0,
    "tuner.policy.costs.curve._REFUTING_RATIO": NEVER,
    "bandit.epsilon._SHARPNESS": 0,
    "bandit.estimate._HALF_LIVES_KEPT": 1,
    "bandit.estimate._PRIOR_SAMPLE_SD": 0,
    "tuner.policy.acceptance.length._USUAL_TOKENS": 0,
    "tuner.policy.acceptance.logistic._PRIOR_PRECISION": 0.01,
    "tuner.policy.acceptance.logistic._BATCH_OUTCOMES": 1,
    "tuner.policy.fading.PRIOR_TOKENS": 1,
    "tuner.policy.fading.KEPT_IN_A_REQUEST": 1,
    "bandit.bandit._HOPED_SPEEDUP": 1,
    "bandit.bandit._UPSET_RATIO": 1,
    "bandit.bandit._UPSET_ERRORS": 0,
    "tuner.policy.costs.retry._STALE_STEPS": 1,
    "tuner.policy.costs.retry._SHARE": 1,
    "tuner.policy.drafting.steady._LEARNING_RATE": 0,
    "tuner.policy.drafting.stopping._REACH_STEPS": 1,
    "tuner.policy.acceptance.histogram.BINS": 2,
    "tuner.policy.acceptance.histogram._LOOKUP_BINS": 1,
    "tuner.policy.acceptance.estimator._OFFSET_RATE": 0,
    "tuner.policy.acceptance.estimator._MIN_PROBABILITY": 1e-6,
    "tuner.policy.drafting.objective._MIN_SPEEDUP": 1,
    "tuner.policy.drafting.chain._GOOD_PROBABILITY": 0,
    "tuner.policy.drafting.chain._RISE": 0,
    "tuner.policy.drafting.lookups.MIN_REACH": 0,
    "tuner.policy.drafting.model_choice._MAX_ASKED_TOKENS": 64,
    "tuner.policy.drafting.model_choice._DOUBT_PASSES": 0,
    "tuner.policy.scoring.scorer._COPY_BATCH_TOKENS": 1,
    "tuner.policy.planner._CAUGHT_UP_TOKENS": 2,
}
"""The value that switches each off or, where none does, one far from it."""

BEYOND_REPLAY = {
    "The size of a stored array": [
        "tuner.policy.costs.table.VERIFY_WIDTHS",
        "tuner.policy.costs.table.DRAFT_WIDTHS",
        "tuner.policy.acceptance.length._REMEMBERED_ANSWERS",
    ],
    "A cost table has no depth": [
        "tuner.policy.costs.curve._DEPTH_SD",
        "tuner.policy.costs.curve._DEPTH_WIDTH_SD",
        "tuner.policy.costs.curve._DEPTH_SCALE_TOKENS",
    ],
    "It acts over days, or on a fault that tests hold": [
        "tuner.policy.costs.curve._FIRST_COST_SD",
        "tuner.policy.costs.curve._DRIFT_SD",
        "tuner.policy.fading.KEPT_OVERALL",
        "tuner.policy.costs.overhead.STALL_RATIO",
        "tuner.policy.planner._MAX_RETRIED_LENGTH",
    ],
    "It acts only under load, where tests hold it": [
        "tuner.policy.costs.table._RAGGED_RATIO",
        "tuner.policy.drafting.request_stats._PACE_RATE",
    ],
    "It shapes only `spectune best`": [
        "tuner.policy.export.report.THIN_STEPS",
        "tuner.policy.export.report._MIN_GAIN",
        "tuner.policy.export.report._STEP_SD",
        "tuner.policy.export.report._INTERVAL_ERRORS",
        "tuner.policy.export.report._MOST_ERROR",
        "tuner.policy.scoring.scorer._MAX_SAMPLE_WEIGHT",
    ],
}
