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
    """What `earlier` knows of settings that are not in today's grid is carried along."""
    regimes = {name: _regime_state(each) for name, each in tuner.regimes.items()}
    for name, before in earlier.learners.items() if earlier else ():
        now = regimes[name]
        now.arms, now.totals = before.arms | now.arms, before.totals | now.totals
        for load in before.loads.keys() & now.loads.keys():
            now.loads[load].arms = before.loads[load].arms | now.loads[load].arms
    model = tuner.costs.model
    return State(
        version=STATE_VERSION,
        report=report,
        verify_costs=_curve_state(model.verify),
        draft_costs={name: _curve_state(each) for name, each in model.draft.items()},
        learners=regimes,
        is_frozen=tuner.is_frozen,
    )


def restore(tuner: Tuner, state: State) -> None:
    model = tuner.costs.model
    curves = [(each, state.draft_costs.get(name)) for name, each in model.draft.items()]
    for curve, stored in (model.verify, state.verify_costs), *curves:
        if stored:
            curve.mean, curve.covariance = np.array(stored.mean), np.array(stored.matrix)
    tuner.costs.refresh(0)
    for name, saved in state.learners.items():
        regime = tuner.regimes[name]
        _restore_regime(regime, saved)
        for load, each in ({1: saved} | saved.loads).items():
            _restore_load(regime.at(load, tuner.costs.expected), tuner.arms, each)
    tuner.freeze(state.is_frozen)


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
        gain={name: each.mean for name, each in load.gains.items()},
    )


def _regime_state(regime: RegimeStats) -> RegimeState:
    totals, acceptance = regime.totals, regime.acceptance
    loads = {load: _load_state(each, regime.arms) for load, each in regime.loads.items()}
    return RegimeState(
        **dict(loads.pop(1)),
        loads=loads,
        totals={
            setting.name: TotalsState(
                steps=totals.steps.item(row),
                tokens=totals.tokens.item(row),
                usage={item: count for item, count in enumerate(totals.usage[row]) if count},
                moments=totals.moments[row].tolist(),
            )
            for row, setting in enumerate(regime.arms.scored)
            if totals.steps[row]
        },
        served=replace(regime.served),
        calibrators={
            kind: Gaussian(mean=each.weights, matrix=each.precision.tolist())
            for kind, each in acceptance.regressions.items()
        },
        outlook={name: e.counts.ravel().tolist() for name, e in acceptance.histograms.items()},
        answers=list(regime.lengths.answers),
    )


def _restore_load(load: LoadStats, arms: Arms, state: LoadState) -> None:
    bandit = load.bandit
    for arm, name in enumerate(arms.names):
        if stored := state.arms.get(name):
            bandit.speedups[arm], bandit.is_scored[arm] = stored.speedup, stored.is_scored
            bandit.quarantine.held[arm] = stored.is_quarantined
            for row, sample in enumerate(stored.samples[: len(bandit.board.tokens)]):
                bandit.board.tokens[row, arm], bandit.board.passes[row, arm] = sample
    bandit.resume(arms.numbers.get(state.leader))
    load.speedup = MovingRatio(state.rate)
    load.gains = {name: MovingRatio(state.gain.get(name, 0.0)) for name in load.gains}


def _restore_regime(regime: RegimeStats, state: RegimeState) -> None:
    totals, acceptance = regime.totals, regime.acceptance
    for row, setting in enumerate(regime.arms.scored):
        if kept := state.totals.get(setting.name):
            totals.steps[row], totals.tokens[row] = kept.steps, kept.tokens
            totals.usage[row, list(kept.usage)] = list(kept.usage.values())
            totals.moments[row] = kept.moments
    regime.served = replace(state.served)
    for kind, stored in state.calibrators.items():
        acceptance.regressions[kind] = LogisticRegression(stored.mean)
        acceptance.regressions[kind].precision = np.array(stored.matrix)
    for name in acceptance.histograms.keys() & state.outlook.keys():
        acceptance.histograms[name].counts.flat[:] = state.outlook[name]
    for answer in state.answers:
        regime.lengths.observe(*answer)
