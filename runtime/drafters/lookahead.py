"""Lookahead decoding (Fu et al., 2024): the target guesses ahead in spare rows of its own batch.

A window of guesses is improved by one Jacobi iteration a step. The tokens that one column held in
its last few steps tend to follow each other, so they go into a pool of n-grams to draft from.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

from spectune.runtime.draft import MAX_DRAFT_TOKENS, WINDOW, Draft, DraftToken, WindowSizes
from spectune.runtime.drafters import Traits
from spectune.runtime.drafters.lookup import LookupDrafter, Match, best_of, vote_features
from spectune.runtime.model import Row
from spectune.runtime.sampling.sequence import Sequence

_CHOICES = 4


TUNED = WindowSizes(columns=8, ngram=3, guesses=8)
"""The most that the tuner uses. It takes as many columns as ride for nothing."""


@dataclass(slots=True)
class _Window:
    levels: list[list[int]]
    """Oldest first. Level j of column i stands i + j places after the last true token."""
    pool: dict[int, dict[tuple[int, ...], None]] = field(default_factory=dict)
    """By their first token, the rest of the latest n-grams, oldest first."""


class LookaheadDrafter(LookupDrafter[None]):
    name = "lookahead"
    traits = Traits(
        needs_logits=True, is_optional=True, spare_row_worth=0.01, features=vote_features
    )

    def __init__(self, sizes: WindowSizes = TUNED) -> None:
        super().__init__()
        self._sizes = sizes
        if sizes is not TUNED:  # The user has asked for it.
            self.traits = replace(self.traits, is_optional=False)
        self._windows: dict[int, _Window] = {}

    def start(self, sequence: Sequence) -> None:
        columns, ngram, _ = self._sizes
        seeds = (sequence.tokens[-MAX_DRAFT_TOKENS:] * (columns + ngram))[-columns - ngram :]
        self._windows[sequence.slot] = _Window([seeds[at:][:columns] for at in range(ngram - 1)])
        super().start(sequence)

    def search(
        self, sequence: Sequence, suffix: list[int], parent: Match[None] | None
    ) -> Match[None]:
        pool = self._windows[sequence.slot].pool
        for length in range(min(self._sizes.ngram - 1, len(suffix)) if pool else 0, 0, -1):
            begun = tuple(suffix[len(suffix) - length + 1 :])
            tails = reversed(pool.get(suffix[-length], {}))
            if votes := Counter(each[length - 1] for each in tails if each[: length - 1] == begun):
                shares = {token: count / votes.total() for token, count in votes.most_common()}
                return Match(None, best_of(self.name, shares, _CHOICES, length, votes.total()))
        return Match(None, None)

    def guesses(self, sequence: Sequence) -> list[tuple[int, ...]]:
        """What may follow the last true token, the latest first."""
        return list(reversed(self._windows[sequence.slot].pool.get(sequence.tokens[-1], {})))

    def fill(self, sequence: Sequence, draft: Draft, rows: int, forks: int) -> Draft:
        """A tree: the oldest level is a chain, and each column hangs from its own place in it."""
        levels = self._windows[sequence.slot].levels
        columns = min(self._sizes.columns, (rows + 1) // len(levels), forks)
        nodes, parents, oldest = list[int](), list[int](), -1
        for column in range(columns):
            parent = oldest
            for number, level in enumerate(levels):
                if column or number:  # The first place is the last true token's own.
                    nodes.append(level[column])
                    parents.append(parent)
                    parent = len(nodes) - 1
                oldest = oldest if number else parent
        if not nodes:
            return draft
        # The window goes first, so that a guess wins over a window token that is the same.
        moved = [each + len(nodes) * (each >= 0) for each in draft.parents]
        window = [DraftToken(WINDOW, each, 0.0) for each in nodes]
        return Draft((*window, *draft.nodes), (*parents, *moved))

    def observe_logits(self, sequence: Sequence, known: int, draft: Draft, rows: list[Row]) -> None:
        if not draft.nodes or draft.nodes[0].drafter != WINDOW:
            return
        window, count = (
            self._windows[sequence.slot],
            1 + sum(e.drafter == WINDOW for e in draft.nodes),
        )
        levels = window.levels
        levels[0][0] = sequence.tokens[known - 1]
        for column, row in enumerate(rows[len(levels) - 1 : count : len(levels)]):
            first, *tail = *(level[column] for level in levels), row.likeliest(1)[0][0]
            for level, token in zip(levels, tail, strict=True):
                level[column] = token
            tails = window.pool.setdefault(first, {})
            tails.pop(tuple(tail), None)
            tails[tuple(tail)] = None
            if len(tails) > self._sizes.guesses:
                del tails[next(iter(tails))]

    def finish(self, sequence: Sequence) -> None:
        super().finish(sequence)
        del self._windows[sequence.slot]
