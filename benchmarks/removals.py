"""Every hand-set number of the policy and every mechanism, and what it is to go without each."""

from dataclasses import dataclass, field
from typing import Any

NEVER = 1e9


@dataclass(frozen=True)
class Removal:
    numbers: dict[str, float] = field(default_factory=dict)
    methods: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)


def _without(method: str) -> Removal:
    return Removal(methods={method: lambda *_: None})


def _never_skip(rule: Any, *arguments: Any) -> Any:
    return rule._draft(*arguments)


MECHANISMS = {
    "exploring": Removal(settings={"epsilon": 0}),
    "probes": Removal(settings={"probe_steps": int(NEVER)}),
    "quarantine": Removal(settings={"quarantine_below": 0}),
    "resets": Removal(settings={"change_steps": int(NEVER)}),
    "optimism": Removal(settings={"optimism": 0}),
    "trees": Removal(settings={"tree_tokens": 0}),
    "recycling": Removal(settings={"recycle": False}),
    "retries": _without("bandit.retry.RetrySchedule.pick"),
    "foreseeing lookups": _without("tuner.policy.proposer.Proposer.foresee"),
    "skipping searches": Removal(methods={"tuner.policy.adaptive.AdaptiveRule.draft": _never_skip}),
    "backoff": _without("tuner.policy.backoff.Backoff.observe"),
    "learning acceptance": _without("bandit.logistic.LogisticRegression.observe"),
    "learning histograms": _without("bandit.stopping.AcceptanceHistogram.observe"),
    "learning lengths": _without("bandit.length.AnswerLengths.observe"),
    "learning overhead": _without("tuner.policy.overhead.Overhead.observe"),
}

NUMBERS: dict[str, float] = {
    "bandit.budget._SHARE": 0,
    "bandit.budget._MAX_SECONDS": NEVER,
    "bandit.cost._FIRST_DRAFT_PASSES": 1,
    "bandit.cost._PREFILL_SD": 0,
    "bandit.cost._WARM_UP_RATIO": NEVER,
    "bandit.cost._SAMPLE_SECONDS": 0,
    "bandit.cost._STEADY_FROM_PASSES": NEVER,
    "bandit.cost._STEADY_DRAFT_WIDTH": 1,
    "bandit.cost._CHANGE_ERRORS": 0,
    "bandit.curve._CHANGE_SD": 1e-6,
    "bandit.curve._SLOPE_SD": 0,
    "bandit.curve._BEND_SD": 0,
    "bandit.curve._JAG_SD": 0,
    "bandit.curve._TOKEN_PASSES": 1,
    "bandit.curve._TIMING_SD": 0.01,
    "bandit.curve._PACE_DRIFT_SD": 0,
    "bandit.curve._OUTLIER_SDS": NEVER,
    "bandit.curve._MAX_PACE_JUMP": 0,
    "bandit.curve._REFUTING_RATIO": NEVER,
    "bandit.epsilon._SHARPNESS": 0,
    "bandit.estimate._HALF_LIVES_KEPT": 1,
    "bandit.estimate._PRIOR_SAMPLE_SD": 0,
    "bandit.length._USUAL_TOKENS": 0,
    "bandit.logistic._PRIOR_PRECISION": 0.01,
    "bandit.logistic._BATCH_OUTCOMES": 1,
    "bandit.memory.PRIOR_TOKENS": 1,
    "bandit.memory.KEPT_IN_A_REQUEST": 1,
    "bandit.policy._HOPED_SPEEDUP": 1,
    "bandit.policy._UPSET_RATIO": 1,
    "bandit.policy._UPSET_ERRORS": 0,
    "bandit.retry._STALE_STEPS": 1,
    "bandit.retry._SHARE": 1,
    "bandit.steady._LEARNING_RATE": 0,
    "bandit.stopping._REACH_STEPS": 1,
    "bandit.stopping._BINS": 2,
    "bandit.stopping._LOOKUP_BINS": 1,
    "tuner.policy.acceptance._OFFSET_RATE": 0,
    "tuner.policy.acceptance._MIN_PROBABILITY": 1e-6,
    "tuner.policy.adaptive._MIN_SPEEDUP": 1,
    "tuner.policy.adaptive._CAUTION": 0,
    "tuner.policy.chain._GOOD_PROBABILITY": 0,
    "tuner.policy.chain._RISE": 0,
    "tuner.policy.lookups.MIN_REACH": 0,
    "tuner.policy.proposer._MAX_ASKED_TOKENS": 64,
    "tuner.policy.scoring._COPY_BATCH_TOKENS": 1,
    "tuner.policy.tuner._CAUGHT_UP_TOKENS": 2,
}
"""The value that switches each off or, where none does, one far from it."""

BEYOND_REPLAY = {
    "The size of a stored array": [
        "bandit.cost.VERIFY_WIDTHS",
        "bandit.cost.DRAFT_WIDTHS",
        "bandit.length._REMEMBERED_ANSWERS",
    ],
    "A cost table has no depth": [
        "bandit.curve._DEPTH_SD",
        "bandit.curve._DEPTH_WIDTH_SD",
        "bandit.curve._DEPTH_SCALE_TOKENS",
    ],
    "It acts over days, or on a fault that tests hold": [
        "bandit.curve._FIRST_COST_SD",
        "bandit.curve._DRIFT_SD",
        "bandit.memory.KEPT_OVERALL",
        "tuner.policy.overhead.STALL_RATIO",
        "tuner.policy.tuner._MAX_RETRIED_LENGTH",
    ],
    "It acts only under load, where tests hold it": [
        "bandit.cost._RAGGED_RATIO",
        "tuner.policy.adaptive._SHARED_GAIN_DISCOUNT",
    ],
    "It shapes only `spectune best`": [
        "tuner.policy.report.THIN_STEPS",
        "tuner.policy.report._MIN_GAIN",
        "tuner.policy.report._STEP_SD",
        "tuner.policy.report._INTERVAL_ERRORS",
        "tuner.policy.report._MOST_ERROR",
        "tuner.policy.scoring._MAX_SAMPLE_WEIGHT",
    ],
}
