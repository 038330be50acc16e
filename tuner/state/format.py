"""The saved state's format.

Arms, settings, drafters and kinds of token are stored by name, so it outlives a change in any.
"""

from typing import Annotated, Any, Final, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from spectune.bandit.cost import COSTED_ITEMS, VERIFY_WIDTHS, CostModel, draft_curve
from spectune.bandit.stopping import AcceptanceHistogram
from spectune.tuner.policy.regime_stats import Regime, Served
from spectune.tuner.policy.report import Report
from spectune.tuner.state.migration import from_version_1

STATE_VERSION: Final = 2

Amount = Annotated[float, Field(ge=0)]


class _Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Gaussian(_Stored):
    mean: list[float]
    matrix: list[list[float]]
    """A cost curve's covariance, or a regression's precision."""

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
    usage: dict[Annotated[int, Field(ge=0, lt=COSTED_ITEMS)], Amount]
    moments: tuple[float, float, float, float, float]


class LoadState(_Stored):
    leader: str
    arms: dict[str, ArmState]
    rate: Annotated[float, Field(gt=0)]
    """The adaptive arm's speed-up."""
    gain: dict[str, float]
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
    answers: list[tuple[Annotated[int, Field(ge=1)], int, bool]]


class State(_Stored):
    version: Literal[2]
    report: Report
    """What `spectune best` prints, so that it needs neither the models nor the settings."""
    verify_costs: Gaussian
    draft_costs: dict[str, Gaussian]
    """By drafter."""
    learners: dict[Regime, RegimeState]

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
    def _has_the_right_shapes(self) -> Self:
        fits = [self.verify_costs.fits(len(CostModel().verify.mean))]
        fits += [each.fits(len(draft_curve().mean)) for each in self.draft_costs.values()]
        for regime in self.learners.values():
            fits += [len(e) == AcceptanceHistogram().counts.size for e in regime.outlook.values()]
            fits += [each.fits(len(each.mean)) for each in regime.calibrators.values()]
        if not all(fits):
            raise ValueError("an array has the wrong size")
        return self
