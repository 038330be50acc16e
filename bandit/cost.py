"""The price of everything that an arm can do. It belongs to the machine, never to the text."""

from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from spectune.bandit import Floats
from spectune.bandit.curve import CostCurve
from spectune.bandit.retry import DRAFT_MODEL

VERIFY_WIDTHS = 64
DRAFT_WIDTHS = 32
"""Beyond this the draft model is reading in bulk, at a price a token."""
PRICED_ITEMS = VERIFY_WIDTHS + DRAFT_WIDTHS

_BULK = DRAFT_WIDTHS + 1
_FIRST_GUESS_DRAFT_PASSES = 0.1
_WARM_UP_RATIO = 1.6
_RETRY_SD = 0.06
"""Doubt that a retry adds to its width, so that one timing counts against many old ones."""
_SAMPLE_SECONDS = 0.06
_CEILINGS = np.arange(1, VERIFY_WIDTHS + 1) + 1.0
"""A batch is priced at no more than a pass for each token, and one to roll back."""


@dataclass(frozen=True, slots=True)
class Prices:
    """In passes. `verify[n]` checks a draft of n tokens; `draft[n]` reads n + 1 tokens."""

    pass_seconds: float
    verify: Floats
    draft: Floats
    bulk_token: float
    measured: Floats
    """`verify` with no ceiling, for booking a step that was run."""
    upkeep: float = 0.0
    """What a request's step takes outside the models under any arm, even with no draft."""
    asking: float = 0.0
    """What the adaptive arm adds to that."""

    @property
    def overhead(self) -> float:
        return self.upkeep + self.asking

    def read(self, tokens: int) -> float:
        """What the draft model takes to read so many tokens and guess the next."""
        return self.draft.item(tokens - 1) if tokens <= DRAFT_WIDTHS else tokens * self.bulk_token

    def at_least(self, curve: Floats) -> "Prices":
        """On kernels whose products cost `curve`. The draft model's width grows dearer alike.

        No width gets cheaper: attention and experts, which such a curve leaves out, cost there too.
        """
        verify = np.maximum(self.verify, curve)
        dearer = verify / self.verify
        draft, bulk_token = self.draft * dearer[:DRAFT_WIDTHS], self.bulk_token * dearer.item(-1)
        return replace(self, verify=verify, draft=draft, bulk_token=bulk_token)

    def of(self, usage: Floats) -> Floats:
        """Prices counts of verify passes and then draft passes, each by width."""
        return usage[..., :VERIFY_WIDTHS] @ self.verify + usage[..., VERIFY_WIDTHS:] @ self.draft


def _draft_curve() -> CostCurve:
    """In passes, so that it stays true while it sits idle and the machine changes pace."""
    curve = CostCurve(_BULK, _FIRST_GUESS_DRAFT_PASSES, first_guess_sd=1.0)
    curve.doubt(_BULK, 0.7)
    return curve


class Costs:
    def __init__(self) -> None:
        self.verify = CostCurve(VERIFY_WIDTHS)
        self.draft = _draft_curve()
        self._widths_run: set[int] = set()
        self._last_width, self._unheard_seconds = 0, 0.0

    def is_news(self, width: int, seconds: float) -> bool:
        """A run of quick passes at one width is only sampled, because learning takes time too."""
        self._unheard_seconds += seconds
        is_repeat = width == self._last_width and self._unheard_seconds < _SAMPLE_SECONDS
        if not is_repeat:
            self._last_width, self._unheard_seconds = width, 0.0
        return not is_repeat

    def observe(
        self,
        depth: int,
        width: int,
        seconds: float,
        draft_passes: list[tuple[int, float]],
        retry: int | None = None,
    ) -> None:
        """Takes one step's timings. `seconds` is the part that its width accounts for.

        A `retry` that comes in far below its estimate shows that the curve was learned at a bad
        moment, so that curve starts afresh.
        """
        if retry not in (None, DRAFT_MODEL):
            self._reconsider(depth, width, seconds)
        if not self._is_warming_up(depth, width, seconds):
            self.verify.observe(width, depth, seconds)
        if not draft_passes:
            return
        pass_seconds = self.verify.estimate(depth).item(0)
        by_width: dict[int, list[float]] = {}
        for read, spent in draft_passes:
            scaled = spent * _BULK / read if read > _BULK else spent
            by_width.setdefault(min(read, _BULK), []).append(scaled)
        passes = {read: median(timings) / pass_seconds for read, timings in by_width.items()}
        if retry == DRAFT_MODEL and any(
            self.draft.is_refuted(read, depth, cost) for read, cost in passes.items()
        ):
            self.draft = _draft_curve()
        for read, cost in passes.items():
            self.draft.observe(read, depth, cost)

    def prices(self, depth: int, upkeep: float = 0.0, asking: float = 0.0) -> Prices:
        verify, draft = self.verify.estimate(depth), self.draft.estimate(depth)
        pass_seconds = verify.item(0)
        measured, reading = verify / pass_seconds, (draft[:DRAFT_WIDTHS], draft.item(-1) / _BULK)
        capped = np.minimum(measured, _CEILINGS)
        return Prices(pass_seconds, capped, *reading, measured, upkeep, asking)

    def discounted(self, prices: Prices, depth: int, optimism: float) -> Prices:
        """Takes so many spreads off each verify width, so that the doubtful ones get timed."""
        verify = prices.measured * np.exp(-optimism * self.verify.spread(depth))
        return replace(prices, verify=np.minimum(verify, _CEILINGS))

    def _reconsider(self, depth: int, width: int, seconds: float) -> None:
        if not self.verify.is_refuted(width, depth, seconds):
            self.verify.doubt(width, _RETRY_SD)
            return
        pass_seconds = min(seconds, self.verify.estimate(depth).item(0))
        self.verify = CostCurve(VERIFY_WIDTHS)
        self.verify.observe(1, depth, pass_seconds)

    def _is_warming_up(self, depth: int, width: int, seconds: float) -> bool:
        """A backend may load kernels for a new width. If believed, that would be its last try."""
        if width in self._widths_run:
            return False
        self._widths_run.add(width)
        expected_seconds = self.verify.estimate(depth).item(width - 1)
        return self.verify.is_timed and seconds > _WARM_UP_RATIO * expected_seconds
