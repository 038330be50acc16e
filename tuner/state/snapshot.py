"""The state's format, and the tuner's way into and out of it.

Arms, settings and kinds of guess are stored by name, so the state outlives a change in any.
"""

from dataclasses import replace
from typing import Annotated, Final, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from spectune.bandit.cost import PRICED_ITEMS, Costs
from spectune.bandit.curve import CostCurve
from spectune.bandit.pace import Pace
from spectune.tuner.policy.learner import Learner, Served
from spectune.tuner.policy.odds import Odds
from spectune.tuner.policy.report import Report
from spectune.tuner.policy.tuner import Regime, Tuner

STATE_VERSION: Final = 1

Amount = Annotated[float, Field(ge=0)]


class _Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Gaussian(_Stored):
    mean: list[float]
    matrix: list[list[float]]
    """A cost curve's covariance, or a calibrator's precision."""

    def fits(self, size: int) -> bool:
        return {len(self.mean), len(self.matrix), *map(len, self.matrix)} == {size}


class ArmState(_Stored):
    speedup: Annotated[float, Field(gt=0)]
    is_scored: bool
    is_quarantined: bool
    samples: list[tuple[Amount, Amount]]
    """Tokens and passes, newest first."""


class TotalsState(_Stored):
    steps: Amount
    tokens: Amount
    usage: dict[Annotated[int, Field(ge=0, lt=PRICED_ITEMS)], Amount]
    moments: tuple[float, float, float, float, float]


class LearnerState(_Stored):
    leader: str
    arms: dict[str, ArmState]
    totals: dict[str, TotalsState]
    served: Served
    calibrators: dict[str, Gaussian]
    outlook: list[Amount]
    rate: Annotated[float, Field(gt=0)]
    gain: float
    answers: list[tuple[Annotated[int, Field(ge=1)], int, bool]]


class State(_Stored):
    version: Literal[1]
    report: Report
    """What `spectune best` prints, so that it needs neither the models nor the settings."""
    verify_costs: Gaussian
    draft_costs: Gaussian
    learners: dict[Regime, LearnerState]

    @model_validator(mode="after")
    def _has_the_right_shapes(self) -> Self:
        costs, odds = Costs(), Odds()
        fits = [
            self.verify_costs.fits(len(costs.verify.mean)),
            self.draft_costs.fits(len(costs.draft.mean)),
        ]
        for learner in self.learners.values():
            fits.append(len(learner.outlook) == odds.outlook.counts.size)
            fits += [
                learner.calibrators[kind].fits(len(each.weights))
                for kind, each in odds.calibrators.items()
                if kind in learner.calibrators
            ]
        if not all(fits):
            raise ValueError("an array has the wrong size")
        return self


def snapshot(tuner: Tuner, report: Report, earlier: State | None = None) -> State:
    """What `earlier` knows of settings that are not in today's grid is carried along."""
    learners = {regime: _learner_state(each) for regime, each in tuner.learners.items()}
    for regime, before in earlier.learners.items() if earlier else ():
        learners[regime].arms = before.arms | learners[regime].arms
        learners[regime].totals = before.totals | learners[regime].totals
    return State(
        version=STATE_VERSION,
        report=report,
        verify_costs=_curve_state(tuner.costs.verify),
        draft_costs=_curve_state(tuner.costs.draft),
        learners=learners,
    )


def restore(tuner: Tuner, state: State) -> None:
    costs = tuner.costs
    for curve, stored in (costs.verify, state.verify_costs), (costs.draft, state.draft_costs):
        curve.mean, curve.covariance = np.array(stored.mean), np.array(stored.matrix)
    tuner.reprice(0)
    for regime, learner in state.learners.items():
        _restore_arms(tuner.learners[regime], learner)
        _restore_text(tuner.learners[regime], learner)


def _curve_state(curve: CostCurve) -> Gaussian:
    return Gaussian(mean=curve.mean.tolist(), matrix=curve.covariance.tolist())


def _learner_state(learner: Learner) -> LearnerState:
    bandit, totals, roster = learner.bandit, learner.totals, learner.roster
    samples = np.stack([bandit.board.tokens.T, bandit.board.passes.T], axis=-1).tolist()
    return LearnerState(
        leader=roster.names[bandit.leader],
        arms={
            name: ArmState(
                speedup=bandit.speedups.item(arm),
                is_scored=bandit.is_scored.item(arm),
                is_quarantined=bandit.quarantine.held.item(arm),
                samples=samples[arm],
            )
            for arm, name in enumerate(roster.names)
        },
        totals={
            setting.name: TotalsState(
                steps=totals.steps.item(row),
                tokens=totals.tokens.item(row),
                usage={item: count for item, count in enumerate(totals.usage[row]) if count},
                moments=totals.moments[row].tolist(),
            )
            for row, setting in enumerate(roster.exportable)
            if totals.steps[row]
        },
        served=replace(learner.served),
        calibrators={
            kind: Gaussian(mean=each.weights, matrix=each.precision.tolist())
            for kind, each in learner.odds.calibrators.items()
        },
        outlook=learner.odds.outlook.counts.ravel().tolist(),
        rate=learner.rate.mean,
        gain=learner.gain.mean,
        answers=list(learner.horizon.answers),
    )


def _restore_arms(learner: Learner, state: LearnerState) -> None:
    bandit, totals, roster = learner.bandit, learner.totals, learner.roster
    for arm, name in enumerate(roster.names):
        if stored := state.arms.get(name):
            bandit.speedups[arm], bandit.is_scored[arm] = stored.speedup, stored.is_scored
            bandit.quarantine.held[arm] = stored.is_quarantined
            for row, sample in enumerate(stored.samples[: len(bandit.board.tokens)]):
                bandit.board.tokens[row, arm], bandit.board.passes[row, arm] = sample
    bandit.resume(roster.names.index(state.leader) if state.leader in roster.names else None)
    for row, setting in enumerate(roster.exportable):
        if kept := state.totals.get(setting.name):
            totals.steps[row], totals.tokens[row] = kept.steps, kept.tokens
            totals.usage[row, list(kept.usage)] = list(kept.usage.values())
            totals.moments[row] = kept.moments


def _restore_text(learner: Learner, state: LearnerState) -> None:
    learner.served = replace(state.served)
    for kind, calibrator in learner.odds.calibrators.items():
        if stored := state.calibrators.get(kind):
            calibrator.weights, calibrator.precision = list(stored.mean), np.array(stored.matrix)
    learner.odds.outlook.counts.flat[:] = state.outlook
    learner.rate, learner.gain = Pace(state.rate), Pace(state.gain)
    for answer in state.answers:
        learner.horizon.observe(*answer)
