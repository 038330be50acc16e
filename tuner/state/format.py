"""The saved state's format.

Arms, settings, drafters and kinds of token are stored by name, so it outlives a change in any.
"""

import math
from dataclasses import astuple
from typing import Annotated, Any, Final, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from spectune.tuner.policy.acceptance.histogram import SHAPE
from spectune.tuner.policy.costs.model import CostModel, draft_curve
from spectune.tuner.policy.costs.table import COSTED_ITEMS, VERIFY_WIDTHS
from spectune.tuner.policy.export.report import Report
from spectune.tuner.policy.scoring.regime_stats import Regime, Served
from spectune.tuner.state.migration import from_version_1

STATE_VERSION: Final = 2

# These three lie far beyond anything that is learned, and far short of anything that overflows.
_MAX_AMOUNT = 1e18
_MAX_RATIO = 1e6
_MAX_LOG = 30.0

_ROUNDING = 1e-6

Amount = Annotated[float, Field(ge=0, le=_MAX_AMOUNT)]
Ratio = Annotated[float, Field(ge=1 / _MAX_RATIO, le=_MAX_RATIO)]
Signed = Annotated[float, Field(ge=-_MAX_RATIO, le=_MAX_RATIO)]

_PromptTokens = Annotated[int, Field(ge=1)]
_AnswerTokens = Annotated[int, Field(ge=0, le=_MAX_AMOUNT)]


def as_ratio(value: float) -> float:
    """Clamps a ratio. Samples that are each in range can still have a ratio that is not."""
    return min(max(value, 1 / _MAX_RATIO), _MAX_RATIO)


class _Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Gaussian(_Stored):
    mean: list[Signed]
    matrix: list[list[Annotated[float, Field(ge=-_MAX_AMOUNT, le=_MAX_AMOUNT)]]]
    """A cost curve's covariance, or a regression's precision."""

    def fits(self, size: int) -> bool:
        if len(self.mean) != size or len(self.matrix) != size:
            return False
        return all(len(row) == size for row in self.matrix)

    def has_eigenvalues_within(self, least: float, most: float) -> bool:
        matrix = np.array(self.matrix)
        if not matrix.size or not np.allclose(matrix, matrix.T, atol=_ROUNDING):
            return False
        values = np.linalg.eigvalsh(matrix)
        return bool(least <= values[0] and values[-1] <= most)

    @property
    def is_a_cost_curve(self) -> bool:
        is_mean_in_range = max(map(abs, self.mean)) <= _MAX_LOG
        return is_mean_in_range and self.has_eigenvalues_within(-_ROUNDING, _MAX_LOG**2)


class ArmState(_Stored):
    speedup: Ratio
    is_scored: bool
    is_quarantined: bool
    samples: list[tuple[Amount, Amount]]
    """Each sample holds tokens and passes. The newest comes first."""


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
    """The key is the drafter's name."""


class RegimeState(LoadState):
    """The inherited fields are those of one request alone."""

    loads: dict[Annotated[int, Field(ge=2, le=VERIFY_WIDTHS)], LoadState] = {}
    totals: dict[str, TotalsState]
    served: Served
    calibrators: dict[str, Gaussian]
    """The acceptance model's regressions, by kind of token."""
    outlook: dict[str, list[Amount]]
    """The acceptance model's histograms, by drafter."""
    answers: list[tuple[_PromptTokens, _AnswerTokens, bool]]
    """The last item says whether the answer was cut short."""

    @model_validator(mode="after")
    def _has_possible_sums(self) -> Self:
        served = self.served
        if not all(0 <= total <= _MAX_AMOUNT for total in astuple(served)):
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
    """The key is the drafter's name."""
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
        if not self._has_right_sizes():
            raise ValueError("an array has the wrong size")
        for curve in self.verify_costs, *self.draft_costs.values():
            if not curve.is_a_cost_curve:
                raise ValueError("a cost curve holds impossible numbers")
        for regime in self.learners.values():
            for regression in regime.calibrators.values():
                if not regression.has_eigenvalues_within(_ROUNDING, _MAX_AMOUNT):
                    raise ValueError("an acceptance model holds impossible numbers")
        return self

    def _has_right_sizes(self) -> bool:
        draft_terms = len(draft_curve().mean)
        histogram_size = math.prod(SHAPE)
        fits = [self.verify_costs.fits(len(CostModel().verify.mean))]
        fits += [curve.fits(draft_terms) for curve in self.draft_costs.values()]
        for regime in self.learners.values():
            fits += [len(counts) == histogram_size for counts in regime.outlook.values()]
            for regression in regime.calibrators.values():
                fits.append(regression.fits(len(regression.mean)))
        return all(fits)
