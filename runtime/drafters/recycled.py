"""Drafts from the target's own runners-up, after Token Recycling (Luo et al., 2024).

Every verified row says what the target finds likely after a token, whether or not the row was
accepted. That is kept for the next time the token comes up, so this drafts where there is
nothing to copy.
"""

from collections import OrderedDict
from dataclasses import dataclass

from spectune.runtime.draft import Draft, DraftToken
from spectune.runtime.drafters import Traits
from spectune.runtime.drafters.lookup import (
    LookupDrafter,
    Match,
    Memories,
    Shares,
    best_of,
    mixed,
    vote_features,
)
from spectune.runtime.model import Row
from spectune.runtime.sampling.sequence import Sequence

RUNNERS_UP = 8

_MIN_WEIGHT = 0.2
"""Of the newest row in an average, so that the table follows the text."""
_PAIR_WEIGHT = 0.6
"""What followed the last two tokens says more than what followed the last one."""
_MAX_REJECTED_ROWS = 8
"""Reading a row takes a pass over the vocabulary, and the first are the likeliest to recur."""
_MAX_ENTRIES = 2**15


@dataclass(slots=True)
class _Entry:
    rows: int
    shares: Shares
    proposal: DraftToken | None = None
    """Made when it is first asked for."""


_Table = OrderedDict[tuple[int, ...], _Entry]


class RecycledDrafter(LookupDrafter[None]):
    name = "recycled"
    traits = Traits(needs_logits=True, is_optional=True, features=vote_features)

    def __init__(self) -> None:
        super().__init__()
        self._memories = Memories(_Table)
        self._tables: dict[int, _Table] = {}

    def start(self, sequence: Sequence) -> None:
        self._tables[sequence.slot] = self._memories.of(sequence.request)
        super().start(sequence)

    def search(
        self, sequence: Sequence, suffix: list[int], parent: Match[None] | None
    ) -> Match[None]:
        table = self._tables[sequence.slot]
        single, pair = table.get((suffix[-1],)), table.get(tuple(suffix[-2:]))
        if not (entry := pair or single):
            return Match(None, None)
        if not entry.proposal:
            shares = entry.shares
            if pair and single:
                shares = mixed(single.shares, shares, _PAIR_WEIGHT)
            entry.proposal = best_of(self.name, shares, RUNNERS_UP, 2 if pair else 1, entry.rows)
        return Match(None, entry.proposal)

    def observe_logits(self, sequence: Sequence, known: int, draft: Draft, rows: list[Row]) -> None:
        table, true = self._tables[sequence.slot], sequence.tokens
        endings, depths, rejected = [tuple(true[max(0, known - 2) : known])], [known], 0
        for parent, node in zip(draft.parents, draft.nodes, strict=True):
            endings.append((endings[parent + 1][-1], node.token))
            at = depths[parent + 1]
            depths.append(at + 1 if at and true[at : at + 1] == [node.token] else 0)
        for ending, depth, row in zip(endings, depths, rows, strict=True):
            rejected += not depth
            if depth or rejected <= _MAX_REJECTED_ROWS:
                _remember(table, ending, dict(row.likeliest(RUNNERS_UP)))

    def finish(self, sequence: Sequence) -> None:
        super().finish(sequence)
        del self._tables[sequence.slot]


def _remember(table: _Table, ending: tuple[int, ...], shares: Shares) -> None:
    for key in {ending, ending[-1:]} if shares else ():
        if before := table.pop(key, None):
            weight = max(_MIN_WEIGHT, 1 / (before.rows + 1))
            table[key] = _Entry(before.rows + 1, mixed(before.shares, shares, weight))
        else:
            table[key] = _Entry(1, shares)
        if len(table) > _MAX_ENTRIES:
            table.popitem(last=False)
