"""Learns each model's cost curve from the steps' timings."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from spectune.bandit import Floats
from spectune.runtime.draft import Pass
from spectune.runtime.shape import SETTLED
from spectune.tuner.policy.costs.curve import CostCurve
from spectune.tuner.policy.costs.experts import Experts
from spectune.tuner.policy.costs.table import (
    PREFILL_WIDTH,
    VERIFY_WIDTHS,
    Change,
    Costs,
    detour_passes,
    scaled,
)

_FIRST_DRAFT_PASSES = 0.1
_PREFILL_SD = 0.7
_WARM_UP_RATIO = 1.6
_SAMPLE_SECONDS = 0.2
_CHANGE_ERRORS = 2.5
_CATCH_UP_CHANGES = detour_passes((1, 1))
"""One pass that catches up is booked so many prices of a new shape."""
_CEILINGS = np.arange(1, VERIFY_WIDTHS + 1) + 1.0
"""A batch costs no more than a pass for each token, and one to roll back."""


def draft_curve() -> CostCurve:
    """Returns a curve in passes, which stays true while it sits idle and the pace changes."""
    curve = CostCurve(PREFILL_WIDTH, _FIRST_DRAFT_PASSES)
    curve.doubt(PREFILL_WIDTH, _PREFILL_SD)
    return curve


def _never_free(change: Change, passes: Floats, bookings: float = 1) -> Change:
    """Noise can make a new shape seem to save time. That may be half of a pass at most."""
    floor = -float(passes.min()) / (2 * bookings)
    return max(floor, change[0]), max(floor, change[1])


class CostModel:
    """A curve for the target, and one for each drafter that runs a model."""

    def __init__(self, drafters: Iterable[str] = (), experts: Experts | None = None) -> None:
        self._experts = experts
        self.verify = CostCurve(VERIFY_WIDTHS, experts=self._experts)
        self.draft = {name: draft_curve() for name in drafters}
        self._widths_run: set[int] = set()
        self._skipped_seconds = 0.0

    def is_news(self, repeats: int, seconds: float) -> bool:
        """A run of quick passes of one shape is only sampled, because learning takes time too."""
        self._skipped_seconds += seconds
        if repeats == SETTLED and self._skipped_seconds < _SAMPLE_SECONDS:
            return False
        self._skipped_seconds = 0.0 if repeats == SETTLED else _SAMPLE_SECONDS
        return True

    def observe(
        self,
        depth: int,
        width: int,
        seconds: float,
        draft_passes: Sequence[Pass] = (),
        retry: int | str | None = None,
        repeats: int = SETTLED,
    ) -> bool:
        """Takes one step's timings, and returns whether the target's was a surprise.

        `seconds` is the part of the step that its width accounts for.
        A `retry` that comes in far below its estimate shows that the curve was learned at a bad
        moment, so that curve starts afresh.
        """
        if isinstance(retry, int) and self.verify.is_refuted(width, depth, seconds):
            pass_seconds = min(seconds, self.verify.estimate(depth).item(0))
            self.verify = CostCurve(VERIFY_WIDTHS, experts=self._experts)
            self.verify.observe(1, depth, pass_seconds)
        elif retry == 1 and seconds < self.verify.estimate(depth).item(0):
            self.verify.doubt_slope()  # Slow wide passes may have been put down to the pace.
        is_surprise = False
        if not self._is_warming_up(depth, width, seconds):
            is_surprise = self.verify.observe(width, depth, seconds, repeats)
        if draft_passes:
            self._observe_drafters(depth, draft_passes, retry)
        return is_surprise

    def costs(
        self, depth: int, upkeep: float = 0.0, search: float = 0.0, idle_seconds: float = 0.0
    ) -> Costs:
        verify_seconds = self.verify.estimate(depth)
        pass_seconds = verify_seconds.item(0)
        measured = verify_seconds / pass_seconds
        draft = {name: curve.estimate(depth) for name, curve in self.draft.items()}
        draft_change = {}
        for name, curve in self.draft.items():
            change = scaled(curve.change(), draft[name].item(0))
            draft_change[name] = _never_free(change, draft[name], _CATCH_UP_CHANGES)
        return Costs(
            pass_seconds=pass_seconds,
            verify=np.minimum(measured, _CEILINGS),
            draft=draft,
            measured=measured,
            change=_never_free(self.verify.change(), measured),
            draft_change=draft_change,
            upkeep=upkeep,
            search=search,
            idle_seconds=min(idle_seconds, pass_seconds),
        )

    def optimistic(self, costs: Costs, depth: int, optimism: float) -> Costs:
        """Takes so many standard errors off each width, so that the doubtful ones get timed.

        The price of a change shows only if a shape is held. Where a pass leaves the host idle, as
        on a GPU, that price is taken to be high until it is known, and elsewhere to be low.
        """
        verify = costs.measured * np.exp(-optimism * self.verify.spread(depth))
        # It stops halfway to the cost of width 1, or padding would look free.
        halfway = verify.item(0) * np.sqrt(costs.measured)
        verify = np.maximum(verify, np.minimum(costs.measured, halfway))
        change = self.verify.change(_CHANGE_ERRORS if costs.idle_seconds else -_CHANGE_ERRORS)
        verify = np.minimum(verify, _CEILINGS)
        return replace(costs, verify=verify, change=_never_free(change, verify))

    def _observe_drafters(
        self, depth: int, draft_passes: Sequence[Pass], retry: int | str | None
    ) -> None:
        """Each kind of pass in the step counts once, at its median cost."""
        pass_seconds = self.verify.estimate(depth).item(0)
        timings: dict[tuple[str, int, int], list[float]] = {}
        for name, tokens, seconds, repeats in draft_passes:
            width = min(tokens, PREFILL_WIDTH)
            cost = seconds * width / tokens / pass_seconds
            timings.setdefault((name, width, repeats), []).append(cost)
        medians = {kind: median(costs) for kind, costs in timings.items()}
        for (name, width, _), cost in medians.items():
            if name == retry and self.draft[name].is_refuted(width, depth, cost):
                self.draft[name] = draft_curve()
                break
        for (name, width, repeats), cost in medians.items():
            self.draft[name].observe(width, depth, cost, repeats)

    def _is_warming_up(self, depth: int, width: int, seconds: float) -> bool:
        """A backend may load kernels for a new width. If believed, that would be its last try."""
        if width in self._widths_run:
            return False
        self._widths_run.add(width)
        expected_seconds = self.verify.estimate(depth).item(width - 1)
        return self.verify.is_timed and seconds > _WARM_UP_RATIO * expected_seconds
