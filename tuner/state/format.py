"""The saved state's format.

Arms, settings, drafters and kinds of token are stored by name, so it outlives a change in any.
"""

from dataclasses import astuple
from typing import Annotated, Any, Final, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from spectune.tuner.policy.acceptance.histogram import AcceptanceHistogram
from spectune.tuner.policy.costs.model import CostModel, draft_curve
from spectune.tuner.policy.costs.table import COSTED_ITEMS, VERIFY_WIDTHS
from spectune.tuner.policy.export.report import Report
from spectune.tuner.policy.scoring.regime_stats import Regime, Served
from spectune.tuner.state.migration import from_version_1

STATE_VERSION: Final = 2

_MOST, _MOST_RATIO, _MOST_LOG = 1e18, 1e6, 30.0
"""Far beyond anything that is learned, and far short of anything that overflows."""
_ROUNDING = 1e-6

Amount = Annotated[float, Field(ge=0, le=_MOST)]
Ratio = Annotated[float, Field(ge=1 / _MOST_RATIO, le=_MOST_RATIO)]
Signed = Annotated[float, Field(ge=-_MOST_RATIO, le=_MOST_RATIO)]


def as_ratio(value: float) -> float:
    """Samples that are each in range can still have a ratio that is not."""
    return min(max(value, 1 / _MOST_RATIO), _MOST_RATIO)


class _Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Gaussian(_Stored):
    mean: list[Signed]
    matrix: list[list[Annotated[float, Field(ge=-_MOST, le=_MOST)]]]
    """A cost curve's covariance, or a regression's precision."""

    def fits(self, size: int) -> bool:
        return {len(self.mean), len(self.matrix), *map(len, self.matrix)} == {size}

    def has_eigenvalues_within(self, least: float, most: float) -> bool:
        matrix = np.array(self.matrix)
        if not matrix.size or not np.allclose(matrix, matrix.T, atol=_ROUNDING):
            return False
        values = np.linalg.eigvalsh(matrix)
        return bool(least <= values[0] and values[-1] <= most)

    @property
    def is_a_cost_curve(self) -> bool:
        is_near = max(map(abs, self.mean)) <= _MOST_LOG
        return is_near and self.has_eigenvalues_within(-_ROUNDING, _MOST_LOG**2)


class ArmState(_Stored):
    speedup: Ratio
    is_scored: bool
    is_quarantined: bool
    samples: list[tuple[Amount, Amount]]
    """Tokens and passes, newest first."""


class TotalsState(_Stored):
    steps: Amount
    tokens: Amount
    usage: dict[Annotated[int, Field(ge=0, lt=COSTED_ITEMS)], Amount]
    moments: tuple[Amount, Amount, Amount, Amount, Amount]


class LoadState(_Stored):
    leader: str
    arms: dict[str, ArmState]
    rate: Ratio
    """The adaptive arm's speed-up."""
    gain: dict[str, Signed]
    """By drafter."""


class RegimeState(LoadState):
    """The inherited fields are those of one request alone."""

    loads: dict[Annotated[int, Field(ge=2, le=VERIFY_WIDTHS)], LoadState] = {}
    totals: dict[str, TotalsState]
    served: Served
    calibrators: dict[str, Gaussian]
    """The acceptance model's regressions, by kind of token."""
    outlook: dict[str, list[Amount]]
    """Its histograms, by drafter."""
    answers: list[tuple[Annotated[int, Field(ge=1)], Annotated[int, Field(ge=0, le=_MOST)], bool]]

    @model_validator(mode="after")
    def _has_possible_sums(self) -> Self:
        served = self.served
        if not all(0 <= each <= _MOST for each in astuple(served)):
            raise ValueError("a sum of what was served is out of range")
        if served.steps and min(served.seconds, served.target_only_seconds) < 1e-9:
            raise ValueError("steps were served in no time")
        return self


class State(_Stored):
    version: Literal[2]
    report: Report
    """What `spectune best` prints, so that it needs neither the models nor the settings."""
    verify_costs: Gaussian
    draft_costs: dict[str, Gaussian]
    """By drafter."""
    learners: dict[Regime, RegimeState]
    is_frozen: bool = False

    @model_validator(mode="before")
    @classmethod
    def _migrates(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or stored.get("version") != 1:
            return stored
        try:
            return from_version_1(stored)
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"a part of format 1 is missing or damaged: {error}") from error

    @model_validator(mode="after")
    def _could_have_been_learned(self) -> Self:
        fits = [self.verify_costs.fits(len(CostModel().verify.mean))]
        fits += [each.fits(len(draft_curve().mean)) for each in self.draft_costs.values()]
        for regime in self.learners.values():
            fits += [len(e) == AcceptanceHistogram().counts.size for e in regime.outlook.values()]
            fits += [each.fits(len(each.mean)) for each in regime.calibrators.values()]
        if not all(fits):
            raise ValueError("an array has the wrong size")
        if not all(e.is_a_cost_curve for e in (self.verify_costs, *self.draft_costs.values())):
            raise ValueError("a cost curve holds impossible numbers")
        regressions = (e for regime in self.learners.values() for e in regime.calibrators.values())
        if not all(each.has_eigenvalues_within(_ROUNDING, _MOST) for each in regressions):
            raise ValueError("an acceptance model holds impossible numbers")
        return self
