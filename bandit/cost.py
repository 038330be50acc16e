"""The price of everything that an arm can do. It belongs to the machine, never to the text."""

from dataclasses import dataclass
from statistics import median

import numpy as np

from spectune.bandit import Floats
from spectune.bandit.curve import CostCurve

VERIFY_WIDTHS = 64
DRAFT_WIDTHS = 32
"""Beyond this the draft model is reading in bulk, at a price a token."""
PRICED_ITEMS = VERIFY_WIDTHS + DRAFT_WIDTHS

_BULK = DRAFT_WIDTHS + 1
_FIRST_GUESS_DRAFT_PASSES = 0.1
_WARM_UP_RATIO = 1.6
_SAMPLE_SECONDS = 0.06


@dataclass(frozen=True, slots=True)
class Prices:
    """In passes. `verify[n]` checks a draft of n tokens; `draft[n]` reads n + 1 tokens."""

    pass_seconds: float
    verify: Floats
    draft: Floats
    bulk_token: float

    def read(self, tokens: int) -> float:
        """What the draft model takes to read so many tokens and guess the next."""
        return self.draft.item(tokens - 1) if tokens <= DRAFT_WIDTHS else tokens * self.bulk_token

    def of(self, usage: Floats) -> Floats:
        """Prices counts of verify passes and then draft passes, each by width."""
        return usage[..., :VERIFY_WIDTHS] @ self.verify + usage[..., VERIFY_WIDTHS:] @ self.draft


class Costs:
    def __init__(self) -> None:
        self.verify = CostCurve(VERIFY_WIDTHS)
        # In passes, so that it stays true while it sits idle and the machine changes pace.
        self.draft = CostCurve(_BULK, _FIRST_GUESS_DRAFT_PASSES, first_guess_sd=1.0)
        self.draft.doubt(_BULK, 0.7)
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
        self, depth: int, width: int, seconds: float, draft_passes: list[tuple[int, float]]
    ) -> None:
        """Takes one step's timings. `seconds` is all of the step but the draft model's passes."""
        if not self._is_warming_up(depth, width, seconds):
            self.verify.observe(width, depth, seconds)
        if not draft_passes:
            return
        pass_seconds = self.verify.estimate(depth).item(0)
        by_width: dict[int, list[float]] = {}
        for read, spent in draft_passes:
            scaled = spent * _BULK / read if read > _BULK else spent
            by_width.setdefault(min(read, _BULK), []).append(scaled)
        for read, timings in by_width.items():
            self.draft.observe(read, depth, median(timings) / pass_seconds)

    def prices(self, depth: int) -> Prices:
        verify, draft = self.verify.estimate(depth), self.draft.estimate(depth)
        pass_seconds = verify.item(0)
        bulk_token = draft.item(-1) / _BULK
        return Prices(pass_seconds, verify / pass_seconds, draft[:DRAFT_WIDTHS], bulk_token)

    def discounted(self, prices: Prices, depth: int, optimism: float) -> Prices:
        """Takes so many spreads off each verify width, so that the doubtful ones get timed."""
        verify = prices.verify * np.exp(-optimism * self.verify.spread(depth))
        return Prices(prices.pass_seconds, verify, prices.draft, prices.bulk_token)

    def _is_warming_up(self, depth: int, width: int, seconds: float) -> bool:
        """A backend may load kernels for a new width. If believed, that would be its last try."""
        if width in self._widths_run:
            return False
        self._widths_run.add(width)
        expected_seconds = self.verify.estimate(depth).item(width - 1)
        return self.verify.is_timed and seconds > _WARM_UP_RATIO * expected_seconds
