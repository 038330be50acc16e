"""Lets a drafter put rows of its own in the target's batch: for nothing, or as the user pins it."""

from collections.abc import Sequence

from spectune.bandit import Floats
from spectune.runtime.draft import Draft, DraftToken
from spectune.runtime.drafters.lookahead import LookaheadDrafter
from spectune.runtime.drafters.pool import DraftContext


def filled(
    drafter: str, load: Sequence[DraftContext], drafts: list[Draft], width: int, verify: Floats
) -> list[Draft]:
    """Widens the batch as far as that drafter's rows are worth what the curve asks for them."""
    if drafter not in load[0].drafters:
        return drafts
    costs = verify[width - 1 + sum([len(each.nodes) for each in drafts]) :]
    worth = load[0].drafters[drafter].traits.spare_row_worth
    if not (rows := int((costs <= costs[0] + worth).nonzero()[0][-1]) // len(load)):
        return drafts
    return _with_rows(drafter, load, drafts, rows)


class LookaheadRule:
    """The paper's method as it stands: the whole window, and every guess from the pool."""

    def draft(self, load: Sequence[DraftContext], width: int) -> list[Draft]:
        forks, drafts = load[0].branches // len(load), list(map(_guesses, load))
        drafts = [e if _forks(e) <= forks // 2 else Draft() for e in drafts]
        return _with_rows(LookaheadDrafter.name, load, drafts, load[0].room)


def _with_rows(
    drafter: str, load: Sequence[DraftContext], drafts: list[Draft], rows: int
) -> list[Draft]:
    forks = (load[0].branches - sum(map(_forks, drafts))) // len(load)
    return [
        found.fill(each.sequence, draft, min(rows, each.room - len(draft.nodes)), forks)
        if (found := each.drafters.get(drafter))
        else draft
        for each, draft in zip(load, drafts, strict=True)
    ]


def _guesses(context: DraftContext) -> Draft:
    drafter, places = context.drafters.get(LookaheadDrafter.name), dict[tuple[int, int], int]()
    for guess in drafter.guesses(context.sequence) if isinstance(drafter, LookaheadDrafter) else ():
        parent = -1
        for token in guess[: min(context.max_depth, context.room - len(places))]:
            parent = places.setdefault((parent, token), len(places))
    nodes = tuple(DraftToken(LookaheadDrafter.name, token, 0.0) for _, token in places)
    return Draft(nodes, tuple(parent for parent, _ in places))


def _forks(draft: Draft) -> int:
    return len(draft.parents) - len(set(draft.parents))
