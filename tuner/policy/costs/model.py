"""The cost of everything that an arm can do. It belongs to the machine, never to the text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from spectune.bandit import Floats
from spectune.tuner.policy.costs.curve import SETTLED, CostCurve

VERIFY_WIDTHS = 64
DRAFT_WIDTHS = 32
"""Beyond this a drafter's model is prefilling, at a cost a token."""
VERIFY_CHANGES = VERIFY_WIDTHS + DRAFT_WIDTHS
DRAFT_CHANGES = VERIFY_CHANGES + SETTLED
COSTED_ITEMS = DRAFT_CHANGES + SETTLED
"""Where counts start in a row of usage: each model's passes by width, and then by repeats."""
PREFILL_WIDTH = DRAFT_WIDTHS + 1

_FIRST_DRAFT_PASSES = 0.1
_PREFILL_SD = 0.7
_WARM_UP_RATIO = 1.6
_SAMPLE_SECONDS = 0.2
_STEADY_FROM_PASSES = 0.15
"""A change that costs less is not worth giving up trees for."""
_STEADY_DRAFT_WIDTH = 4
_CHANGE_ERRORS = 2.5
_RAGGED_RATIO = 1.1
"""Requests' drafts differ in length, so they share passes and cheap widths only in part."""
_CEILINGS = np.arange(1, VERIFY_WIDTHS + 1) + 1.0
"""A batch costs no more than a pass for each token, and one to roll back."""

DraftPass = tuple[str, int, float, int]
"""The drafter, the width, the seconds and the repeats of the shape."""


@dataclass(frozen=True, slots=True)
class Costs:
    """In passes. `verify[n]` checks a draft of n tokens; `draft[name][n]` processes n + 1."""

    pass_seconds: float
    verify: Floats
    draft: Mapping[str, Floats]
    measured: Floats
    """`verify` with no ceiling, for booking a step that was run."""
    change: tuple[float, float]
    draft_change: Mapping[str, tuple[float, float]]
    """What a new shape adds to its first pass and its second. The curves leave that out."""
    upkeep: float = 0.0
    """What a request's step takes outside the models under any arm, even with no draft."""
    search: float = 0.0
    """What the adaptive arm adds to that."""

    @property
    def overhead(self) -> float:
        return self.upkeep + self.search

    @property
    def wants_steady_shape(self) -> bool:
        return sum(self.change) > _STEADY_FROM_PASSES

    def draft_pass(self, drafter: str, tokens: int) -> float:
        if tokens > DRAFT_WIDTHS:
            return tokens * self.prefill_token(drafter)
        return self.draft[drafter].item(tokens - 1)

    def prefill_token(self, drafter: str) -> float:
        return self.draft[drafter].item(-1) / PREFILL_WIDTH

    def catch_up(self, drafter: str, tokens: int) -> float:
        """What so many tokens add to the pass that yields the drafter's next proposal."""
        if tokens <= (width := self.draft_width(drafter)):
            return 0.0
        first, second = self.draft_change[drafter]
        wider = self.draft_pass(drafter, tokens) - self.draft_pass(drafter, width)
        return max(0.0, wider + 2 * first + second)  # There, and back.

    def draft_width(self, drafter: str) -> int:
        """What to fill its passes out to, so that a short catch-up is no change of shape."""
        share = sum(self.draft_change[drafter]) / self.draft_pass(drafter, 1)
        is_worth = self.wants_steady_shape and share > _STEADY_DRAFT_WIDTH * _STEADY_FROM_PASSES
        return _STEADY_DRAFT_WIDTH if is_worth else 1

    def token_passes(self, requests: int) -> float:
        """One request's share of a step with no draft."""
        return self.measured.item(requests - 1) / requests

    def shared_by(self, requests: int) -> "Costs":
        """One request's share when so many draft, in units of its share with no draft."""
        if requests == 1:
            return self
        unit = self.token_passes(requests)

        def share(curve: Floats) -> Floats:
            widths = requests * np.arange(1, len(curve) + 1)
            # A batch too wide to have been timed costs in proportion.
            total = curve[np.minimum(widths, len(curve)) - 1] * np.maximum(1, widths / len(curve))
            shares: Floats = _RAGGED_RATIO * total / (requests * unit)
            return shares

        draft = {name: share(curve) for name, curve in self.draft.items()}
        curves = share(self.verify), draft, share(self.measured)
        shared = 1 / (requests * unit)
        draft_change = {name: _scaled(each, shared) for name, each in self.draft_change.items()}
        changes, own = (_scaled(self.change, shared), draft_change), (self.upkeep, self.search)
        return Costs(self.pass_seconds * unit, *curves, *changes, *_scaled(own, 1 / unit))

    def at_least(self, curve: Floats) -> "Costs":
        """On kernels whose products cost `curve`. The drafters' width grows costlier alike.

        No width gets cheaper: attention and experts, which such a curve leaves out, cost there too.
        """
        verify = np.maximum(self.verify, curve)
        growth = (verify / self.verify)[[*range(DRAFT_WIDTHS), -1]]
        return replace(self, verify=verify, draft={n: c * growth for n, c in self.draft.items()})

    def of(self, usage: Floats, drafter: str | None = None) -> Floats:
        """Of rows of `COSTED_ITEMS` counts."""
        passes: Floats = usage[..., :VERIFY_WIDTHS] @ self.verify
        passes += usage[..., VERIFY_CHANGES:DRAFT_CHANGES] @ self.change
        if drafter is not None:
            passes += usage[..., VERIFY_WIDTHS:VERIFY_CHANGES] @ self.draft[drafter][:DRAFT_WIDTHS]
            passes += usage[..., DRAFT_CHANGES:] @ self.draft_change[drafter]
        return passes


def _scaled(pair: tuple[float, float], factor: float) -> tuple[float, float]:
    return pair[0] * factor, pair[1] * factor


def draft_curve() -> CostCurve:
    """In passes, so that it stays true while it sits idle and the machine changes pace."""
    curve = CostCurve(PREFILL_WIDTH, _FIRST_DRAFT_PASSES, first_cost_sd=1)
    curve.doubt(PREFILL_WIDTH, _PREFILL_SD)
    return curve


class CostModel:
    """A curve for the target, and one for each drafter that runs a model."""

    def __init__(self, drafters: Iterable[str] = ()) -> None:
        self.verify = CostCurve(VERIFY_WIDTHS)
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
        draft_passes: Sequence[DraftPass] = (),
        retry: int | str | None = None,
        repeats: int = SETTLED,
    ) -> None:
        """Takes one step's timings. `seconds` is the part that its width accounts for.

        A `retry` that comes in far below its estimate shows that the curve was learned at a bad
        moment, so that curve starts afresh.
        """
        if isinstance(retry, int) and self.verify.is_refuted(width, depth, seconds):
            pass_seconds = min(seconds, self.verify.estimate(depth).item(0))
            self.verify = CostCurve(VERIFY_WIDTHS)
            self.verify.observe(1, depth, pass_seconds)
        if not self._is_warming_up(depth, width, seconds):
            self.verify.observe(width, depth, seconds, repeats)
        if draft_passes:
            self._observe_drafters(depth, draft_passes, retry)

    def costs(self, depth: int, upkeep: float = 0.0, search: float = 0.0) -> Costs:
        verify = self.verify.estimate(depth)
        draft = {name: curve.estimate(depth) for name, curve in self.draft.items()}
        measured = verify / verify.item(0)
        capped = np.minimum(measured, _CEILINGS)
        draft_change = {n: _scaled(e.change(), draft[n].item(0)) for n, e in self.draft.items()}
        changes = self.verify.change(), draft_change
        return Costs(verify.item(0), capped, draft, measured, *changes, upkeep, search)

    def optimistic(self, costs: Costs, depth: int, optimism: float, is_async: bool) -> Costs:
        """Takes so many standard errors off each width, so that the doubtful ones get timed.

        The price of a change shows only if a shape is held. On a device that runs by itself it is
        taken to be high until it is known, and elsewhere to be low.
        """
        verify = costs.measured * np.exp(-optimism * self.verify.spread(depth))
        change = self.verify.change(_CHANGE_ERRORS if is_async else -_CHANGE_ERRORS)
        return replace(costs, verify=np.minimum(verify, _CEILINGS), change=change)

    def _observe_drafters(
        self, depth: int, draft_passes: Sequence[DraftPass], retry: int | str | None
    ) -> None:
        pass_seconds = self.verify.estimate(depth).item(0)
        timings: dict[tuple[str, int, int], list[float]] = {}
        for name, tokens, seconds, repeats in draft_passes:
            width = min(tokens, PREFILL_WIDTH)
            cost = seconds * width / tokens / pass_seconds
            timings.setdefault((name, width, repeats), []).append(cost)
        passes = [(*kind, median(each)) for kind, each in timings.items()]
        for name, width, _, cost in passes:
            if name == retry and self.draft[name].is_refuted(width, depth, cost):
                self.draft[name] = draft_curve()
                break
        for name, width, repeats, cost in passes:
            self.draft[name].observe(width, depth, cost, repeats)

    def _is_warming_up(self, depth: int, width: int, seconds: float) -> bool:
        """A backend may load kernels for a new width. If believed, that would be its last try."""
        if width in self._widths_run:
            return False
        self._widths_run.add(width)
        expected_seconds = self.verify.estimate(depth).item(width - 1)
        return self.verify.is_timed and seconds > _WARM_UP_RATIO * expected_seconds
