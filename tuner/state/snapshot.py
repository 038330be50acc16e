"""The tuner's way into its saved state, and out of it."""

from dataclasses import replace

import numpy as np

from spectune.tuner.policy.acceptance.logistic import LogisticRegression
from spectune.tuner.policy.acceptance.ratio import MovingRatio
from spectune.tuner.policy.costs.curve import CostCurve
from spectune.tuner.policy.export.report import Report
from spectune.tuner.policy.scoring.arms import Arms
from spectune.tuner.policy.scoring.regime_stats import LoadStats, RegimeStats
from spectune.tuner.policy.tuner import Tuner
from spectune.tuner.state.format import (
    STATE_VERSION,
    ArmState,
    Gaussian,
    LoadState,
    RegimeState,
    State,
    TotalsState,
    as_ratio,
)


def snapshot(tuner: Tuner, report: Report, earlier: State | None = None) -> State:
    """Returns what the tuner has learned, in the saved format.

    What `earlier` knows of settings that are not in today's grid is carried along.
    """
    regimes = {name: _regime_state(regime) for name, regime in tuner.regimes.items()}
    if earlier:
        for name, earlier_regime in earlier.learners.items():
            _carry_over(earlier_regime, regimes[name])
    model = tuner.costs.model
    return State(
        version=STATE_VERSION,
        report=report,
        verify_costs=_curve_state(model.verify),
        draft_costs={name: _curve_state(curve) for name, curve in model.draft.items()},
        learners=regimes,
        is_frozen=tuner.is_frozen,
    )


def restore(tuner: Tuner, state: State) -> None:
    model = tuner.costs.model
    _restore_curve(model.verify, state.verify_costs)
    for name, curve in model.draft.items():
        if saved_curve := state.draft_costs.get(name):
            _restore_curve(curve, saved_curve)
    tuner.costs.refresh(0)
    for name, saved_regime in state.learners.items():
        regime = tuner.regimes[name]
        _restore_regime(regime, saved_regime)
        saved_loads = {1: saved_regime} | saved_regime.loads
        for requests, saved_load in saved_loads.items():
            load = regime.at(requests, tuner.costs.expected)
            _restore_load(load, tuner.arms, saved_load)
    tuner.freeze(state.is_frozen)


def _carry_over(earlier: RegimeState, present: RegimeState) -> None:
    """Adds to `present` the arms and the totals that only `earlier` has."""
    present.arms = earlier.arms | present.arms
    present.totals = earlier.totals | present.totals
    for requests in earlier.loads.keys() & present.loads.keys():
        load = present.loads[requests]
        load.arms = earlier.loads[requests].arms | load.arms


def _curve_state(curve: CostCurve) -> Gaussian:
    return Gaussian(mean=curve.mean.tolist(), matrix=curve.covariance.tolist())


def _load_state(load: LoadStats, arms: Arms) -> LoadState:
    bandit = load.bandit
    samples = np.stack([bandit.board.tokens.T, bandit.board.passes.T], axis=-1).tolist()
    return LoadState(
        leader=arms.names[bandit.leader],
        arms={
            name: ArmState(
                speedup=as_ratio(bandit.speedups.item(arm)),
                is_scored=bandit.is_scored.item(arm),
                is_quarantined=bandit.quarantine.held.item(arm),
                samples=samples[arm],
            )
            for arm, name in enumerate(arms.names)
        },
        rate=as_ratio(load.speedup.mean),
        gain={name: gain.mean for name, gain in load.gains.items()},
    )


def _regime_state(regime: RegimeStats) -> RegimeState:
    acceptance = regime.acceptance
    loads = {requests: _load_state(load, regime.arms) for requests, load in regime.loads.items()}
    single_request = loads.pop(1)
    return RegimeState(
        **dict(single_request),
        loads=loads,
        totals=_totals_states(regime),
        served=replace(regime.served),
        calibrators={
            kind: Gaussian(mean=regression.weights, matrix=regression.precision.tolist())
            for kind, regression in acceptance.regressions.items()
        },
        outlook={
            name: histogram.counts.ravel().tolist()
            for name, histogram in acceptance.histograms.items()
        },
        answers=list(regime.lengths.answers),
    )


def _totals_states(regime: RegimeStats) -> dict[str, TotalsState]:
    """Returns the totals of each setting that has been scored on any step, by its name."""
    totals = regime.totals
    states = {}
    for row, setting in enumerate(regime.arms.scored):
        if totals.steps[row]:
            states[setting.name] = TotalsState(
                steps=totals.steps.item(row),
                tokens=totals.tokens.item(row),
                usage={item: count for item, count in enumerate(totals.usage[row]) if count},
                moments=totals.moments[row].tolist(),
            )
    return states


def _restore_curve(curve: CostCurve, state: Gaussian) -> None:
    curve.mean = np.array(state.mean)
    curve.covariance = np.array(state.matrix)


def _restore_load(load: LoadStats, arms: Arms, state: LoadState) -> None:
    bandit = load.bandit
    for arm, name in enumerate(arms.names):
        saved_arm = state.arms.get(name)
        if not saved_arm:
            continue
        bandit.speedups[arm] = saved_arm.speedup
        bandit.is_scored[arm] = saved_arm.is_scored
        bandit.quarantine.held[arm] = saved_arm.is_quarantined
        samples = saved_arm.samples[: len(bandit.board.tokens)]
        for row, (tokens, passes) in enumerate(samples):
            bandit.board.tokens[row, arm] = tokens
            bandit.board.passes[row, arm] = passes
    bandit.resume(arms.numbers.get(state.leader))
    load.speedup = MovingRatio(state.rate)
    load.gains = {name: MovingRatio(state.gain.get(name, 0.0)) for name in load.gains}


def _restore_regime(regime: RegimeStats, state: RegimeState) -> None:
    totals = regime.totals
    for row, setting in enumerate(regime.arms.scored):
        if saved_totals := state.totals.get(setting.name):
            totals.steps[row] = saved_totals.steps
            totals.tokens[row] = saved_totals.tokens
            totals.usage[row, list(saved_totals.usage)] = list(saved_totals.usage.values())
            totals.moments[row] = saved_totals.moments
    regime.served = replace(state.served)

    acceptance = regime.acceptance
    for kind, saved_regression in state.calibrators.items():
        regression = LogisticRegression(saved_regression.mean)
        regression.precision = np.array(saved_regression.matrix)
        acceptance.regressions[kind] = regression
    for name in acceptance.histograms.keys() & state.outlook.keys():
        acceptance.histograms[name].counts.flat[:] = state.outlook[name]
    for prompt_tokens, answer_tokens, was_cut in state.answers:
        regime.lengths.observe(prompt_tokens, answer_tokens, was_cut)
