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
"""The newest row weighs at least this much in an average, so that the table follows the text."""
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
    """It is made when it is first asked for."""


_Table = OrderedDict[tuple[int, ...], _Entry]
"""The key is the last token, or the last two."""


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
        single = table.get((suffix[-1],))
        pair = table.get(tuple(suffix[-2:]))
        entry = pair or single
        if not entry:
            return Match(None, None)
        if not entry.proposal:
            shares = entry.shares
            if pair and single:
                shares = mixed(single.shares, shares, _PAIR_WEIGHT)
            match_tokens = 2 if pair else 1
            entry.proposal = best_of(
                self.name, shares, choices=RUNNERS_UP, match_tokens=match_tokens, support=entry.rows
            )
        return Match(None, entry.proposal)

    def observe_logits(self, sequence: Sequence, known: int, draft: Draft, rows: list[Row]) -> None:
        table = self._tables[sequence.slot]
        text = sequence.tokens

        # Each row has the two tokens before it, and the position that it predicts in the text.
        # That position is 0 for a row that follows a rejected token.
        endings = [tuple(text[max(0, known - 2) : known])]
        positions = [known]
        for parent, node in zip(draft.parents, draft.nodes, strict=True):
            parent_token = endings[parent + 1][-1]
            endings.append((parent_token, node.token))
            position = positions[parent + 1]
            is_accepted = position and text[position : position + 1] == [node.token]
            positions.append(position + 1 if is_accepted else 0)

        rejected_rows = 0
        for ending, position, row in zip(endings, positions, rows, strict=True):
            if not position:
                rejected_rows += 1
            if position or rejected_rows <= _MAX_REJECTED_ROWS:
                _remember(table, ending, dict(row.likeliest(RUNNERS_UP)))

    def finish(self, sequence: Sequence) -> None:
        super().finish(sequence)
        del self._tables[sequence.slot]


def _remember(table: _Table, ending: tuple[int, ...], shares: Shares) -> None:
    if not shares:
        return
    for key in {ending, ending[-1:]}:
        if before := table.pop(key, None):
            weight = max(_MIN_WEIGHT, 1 / (before.rows + 1))
            table[key] = _Entry(before.rows + 1, mixed(before.shares, shares, weight))
        else:
            table[key] = _Entry(1, shares)
        if len(table) > _MAX_ENTRIES:
            table.popitem(last=False)
