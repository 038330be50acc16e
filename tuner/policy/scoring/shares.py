"""Shares a step's cost and time out among its requests."""

from spectune.runtime.step import Round, Step
from spectune.tuner.policy.costs.overhead import STALL_RATIO
from spectune.tuner.policy.costs.step_costs import StepCosts
from spectune.tuner.policy.scoring.regime_stats import RegimeStats
from spectune.tuner.policy.scoring.scorer import Play


def plays_of(step: Step, arm: int, costs: StepCosts, hindsight_tokens: int) -> list[Play]:
    """Shares out what a step cost beyond target-only, by the width that each request took."""
    requests = len(step.rounds)
    passes = costs.passes(step)
    for run in step.draft_passes:
        # A long catch-up is paid for by the rest of the answer, not by this one step.
        if run.width > hindsight_tokens:
            passes -= costs.expected.catch_up(run.drafter, run.width)
    extra_passes = passes / costs.expected.token_passes(requests) - requests
    drafted_tokens = step.width - requests
    plays = []
    for round_ in step.rounds:
        share = len(round_.draft.nodes) / drafted_tokens if drafted_tokens else 1 / requests
        # On a jagged curve a wide batch can be the cheaper one, but never a free one.
        plays.append(Play(requests, arm, max(1 + extra_passes * share, share)))
    return plays


def add_to_served(step: Step, regimes: list[tuple[Round, RegimeStats]], costs: StepCosts) -> None:
    """Adds each round to its regime's long-run sums. The time is shared out by tokens."""
    expected = costs.expected
    expected_passes = costs.passes(step) + expected.overhead * len(step.rounds)
    seconds = min(step.seconds, STALL_RATIO * expected_passes * expected.pass_seconds)
    target_only_seconds = costs.target_only_seconds(step)
    for round_, regime in regimes:
        share = len(round_.tokens) / max(1, step.tokens)
        suffix_seconds = step.drafter_seconds.get(regime.arms.drafters.ngram or "", 0.0)
        served = regime.served
        served.steps += 1
        served.tokens += len(round_.tokens)
        served.seconds += share * seconds
        served.suffix_seconds += share * min(suffix_seconds, seconds)
        served.target_only_seconds += share * target_only_seconds
        served.depth_tokens += step.depth
