"""The cost of everything that an arm can do, as it is believed to be at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from spectune.bandit import Floats
from spectune.runtime.shape import SETTLED

VERIFY_WIDTHS = 64
DRAFT_WIDTHS = 32
"""Beyond this a drafter's model is prefilling, at a cost a token."""
PREFILL_WIDTH = DRAFT_WIDTHS + 1

# A row of usage counts the target's passes by width, then the drafter's by width, then the target's
# first and second passes of a new shape, and then the drafter's. These are where its parts begin.
VERIFY_CHANGES = VERIFY_WIDTHS + DRAFT_WIDTHS
DRAFT_CHANGES = VERIFY_CHANGES + SETTLED
COSTED_ITEMS = DRAFT_CHANGES + SETTLED

_STEADY_FROM_PASSES = 0.15
"""A change that costs less is not worth giving up trees for."""
_STEADY_DRAFT_WIDTH = 4
_RAGGED_RATIO = 1.1
"""Requests' drafts differ in length, so they share passes and cheap widths only in part."""

Change = tuple[float, float]
"""What a new shape adds to its first pass and to its second. The curves leave that out."""


@dataclass(frozen=True, slots=True)
class Stock:
    """How llama-server's costs differ from those on our own kernels."""

    curve: Floats
    """What its matrix products cost at each width."""
    draft_sizes: Mapping[str, float] = field(default_factory=dict)
    """The size of a drafter's file, over that of the copy which we run."""


@dataclass(frozen=True, slots=True)
class Costs:
    """All but the seconds are in passes: multiples of the target's time for one token."""

    pass_seconds: float
    verify: Floats
    """`verify[n]` is the target's cost for a batch of n + 1 tokens."""
    draft: Mapping[str, Floats]
    """The same for each drafter's model."""
    measured: Floats
    """`verify` with no ceiling, for booking a step that was run."""
    change: Change
    draft_change: Mapping[str, Change]
    upkeep: float = 0.0
    """What a request's step takes outside the models under any arm, even with no draft."""
    search: float = 0.0
    """What the adaptive arm adds to that."""
    idle_seconds: float = 0.0
    """So much work on the host costs nothing, if it is done beside a pass of the target."""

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
        """Returns what so many tokens add to the pass that yields the drafter's next proposal."""
        usual_width = self.draft_width(drafter)
        if tokens <= usual_width:
            return 0.0
        wider = self.draft_pass(drafter, tokens) - self.draft_pass(drafter, usual_width)
        return max(0.0, wider + detour_passes(self.draft_change[drafter]))

    def draft_width(self, drafter: str) -> int:
        """Returns what to fill its passes out to, so that a short catch-up is no new shape."""
        if not self.wants_steady_shape:
            return 1
        change_share = sum(self.draft_change[drafter]) / self.draft_pass(drafter, 1)
        is_worth_it = change_share > _STEADY_DRAFT_WIDTH * _STEADY_FROM_PASSES
        return _STEADY_DRAFT_WIDTH if is_worth_it else 1

    def token_passes(self, requests: int) -> float:
        """Returns one request's share of a step with no draft."""
        return self.measured.item(requests - 1) / requests

    def shared_by(self, requests: int) -> "Costs":
        """Returns one request's share when so many draft, in units of its share with no draft."""
        if requests == 1:
            return self
        unit = self.token_passes(requests)
        change_factor = 1 / (requests * unit)

        def share(curve: Floats) -> Floats:
            widths = requests * np.arange(1, len(curve) + 1)
            # A batch too wide to have been timed costs in proportion.
            total = curve[np.minimum(widths, len(curve)) - 1] * np.maximum(1, widths / len(curve))
            shares: Floats = _RAGGED_RATIO * total / (requests * unit)
            return shares

        return Costs(
            pass_seconds=self.pass_seconds * unit,
            verify=share(self.verify),
            draft={name: share(curve) for name, curve in self.draft.items()},
            measured=share(self.measured),
            change=scaled(self.change, change_factor),
            draft_change={
                name: scaled(change, change_factor) for name, change in self.draft_change.items()
            },
            upkeep=self.upkeep / unit,
            search=self.search / unit,
        )

    def on_stock(self, stock: Stock) -> "Costs":
        """Returns the costs in llama-server, for the drafters too.

        No width gets cheaper: attention and experts, which that curve leaves out, cost there too.
        """
        verify = np.maximum(self.verify, stock.curve)
        growth = (verify / self.verify)[[*range(DRAFT_WIDTHS), -1]]
        draft = {
            name: own_curve * growth * stock.draft_sizes.get(name, 1)
            for name, own_curve in self.draft.items()
        }
        return replace(self, verify=verify, draft=draft)

    def of(self, usage: Floats, drafter: str | None = None) -> Floats:
        """Returns the passes that each row of usage adds up to."""
        passes: Floats = usage[..., :VERIFY_WIDTHS] @ self.verify
        passes += usage[..., VERIFY_CHANGES:DRAFT_CHANGES] @ self.change
        if drafter is not None:
            passes += usage[..., VERIFY_WIDTHS:VERIFY_CHANGES] @ self.draft[drafter][:DRAFT_WIDTHS]
            passes += usage[..., DRAFT_CHANGES:] @ self.draft_change[drafter]
        return passes


def scaled(change: Change, factor: float) -> Change:
    return change[0] * factor, change[1] * factor


def detour_passes(change: Change) -> float:
    """Returns what one pass of another shape pays: the shape changes, and changes back."""
    first, second = change
    return 2 * first + second


def change_passes(change: Change, repeats: int) -> float:
    """Returns what a pass pays for its shape, once that has been repeated so often."""
    return change[repeats] if repeats < SETTLED else 0.0
