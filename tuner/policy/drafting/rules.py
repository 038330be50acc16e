"""The rule of a fixed arm, and those that pad a draft or time something."""

from collections.abc import Sequence
from dataclasses import dataclass

from spectune.runtime.draft import NO_DRAFT, PADDING, Draft, DraftToken
from spectune.runtime.drafters.pool import DraftContext, fixed_drafts
from spectune.runtime.plan import Rule
from spectune.tuner.policy.costs.model import PREFILL_WIDTH


class NoDraft:
    def draft(self, load: Sequence[DraftContext], width: int) -> list[Draft]:
        return [NO_DRAFT] * len(load)


@dataclass(frozen=True, slots=True)
class FixedRule:
    """One drafter at one length and threshold, for every request."""

    drafter: str
    n_max: int
    p_min: float

    def draft(self, load: Sequence[DraftContext], width: int) -> list[Draft]:
        return fixed_drafts(self.drafter, load, [(self.n_max, self.p_min)] * len(load))


@dataclass(frozen=True, slots=True)
class CostProbe:
    """Drafts nothing, and times a drafter's model on the first few tokens that it is behind by.

    Until then nobody knows whether its catch-up would pay, and finding out by trying is costly.
    """

    drafter: str

    def draft(self, load: Sequence[DraftContext], width: int) -> list[Draft]:
        for count in 1, 1, 1, 2, PREFILL_WIDTH:
            load[0].catch_up(self.drafter, count)
        return [NO_DRAFT] * len(load)


@dataclass(frozen=True, slots=True)
class PaddedRule:
    """Fills another rule's drafts out to `length`, or with none to that of the last step's."""

    rule: Rule
    length: int | None = None

    def draft(self, load: Sequence[DraftContext], width: int) -> list[Draft]:
        lengths = [(e.chain_length or 0) if self.length is None else self.length for e in load]
        return list(map(padded, self.rule.draft(load, width), lengths, load))


def padded(draft: Draft, length: int, context: DraftContext) -> Draft:
    if not (parents := range(len(draft.nodes) - 1, min(length, context.room) - 1)):
        return draft
    filler = DraftToken(PADDING, context.request.prompt[-1], 0.0)
    return Draft(draft.nodes + (filler,) * len(parents), (*draft.parents, *parents))
