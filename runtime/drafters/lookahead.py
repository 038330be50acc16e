"""Lookahead decoding (Fu et al., 2024): the target guesses ahead in spare rows of its own batch.

A window of guesses is improved by one Jacobi iteration a step. The tokens that one column held in
its last few steps tend to follow each other, so they go into a pool of n-grams to draft from.
"""

from dataclasses import dataclass, field

from spectune.runtime.draft import (
    MAX_DRAFT_TOKENS,
    NO_DRAFT,
    WINDOW,
    Draft,
    DraftToken,
    Pass,
    WindowSizes,
)
from spectune.runtime.drafters import Drafter, Query, Traits
from spectune.runtime.model import Row
from spectune.runtime.sampling.sequence import Sequence


@dataclass(slots=True)
class _Window:
    levels: list[list[int]]
    """Oldest first. Level j of column i stands i + j places after the last true token."""
    pool: dict[int, dict[tuple[int, ...], None]] = field(default_factory=dict)
    """By their first token, the rest of the latest n-grams, oldest first."""


class LookaheadDrafter(Drafter):
    name = "lookahead"
    traits = Traits(needs_logits=True)

    def __init__(self, sizes: WindowSizes) -> None:
        self._sizes = sizes
        self._windows: dict[int, _Window] = {}

    def start(self, sequence: Sequence) -> None:
        """Seeds the window with the end of the prompt, repeated if that is too short."""
        columns = self._sizes.columns
        seed_count = columns + self._sizes.ngram
        seeds = (sequence.tokens[-MAX_DRAFT_TOKENS:] * seed_count)[-seed_count:]
        levels = [seeds[level : level + columns] for level in range(self._sizes.ngram - 1)]
        self._windows[sequence.slot] = _Window(levels)

    def propose(self, queries: list[Query], passes: list[Pass]) -> list[DraftToken | None]:
        """It drafts only whole trees."""
        return [None] * len(queries)

    def whole_draft(self, sequence: Sequence, *, room: int, max_depth: int, forks: int) -> Draft:
        """Returns the window, and beside it every n-gram that begins with the last true token."""
        guesses = self._guesses(sequence, room, max_depth)
        if guesses.forks > forks // 2:
            guesses = NO_DRAFT
        window = self._window_tree(sequence, room - len(guesses.nodes), forks - guesses.forks)
        # The window goes first, so that a guess wins over a window token that is the same.
        offset = len(window.nodes)
        moved_parents = [parent + offset if parent >= 0 else -1 for parent in guesses.parents]
        return Draft(window.nodes + guesses.nodes, (*window.parents, *moved_parents))

    def observe_logits(self, sequence: Sequence, known: int, draft: Draft, rows: list[Row]) -> None:
        """Moves each column on by the target's token after its newest level."""
        window_nodes = sum(node.drafter == WINDOW for node in draft.nodes)
        if not window_nodes:
            return
        window = self._windows[sequence.slot]
        levels = window.levels
        levels[0][0] = sequence.tokens[known - 1]
        newest_rows = rows[len(levels) - 1 : window_nodes + 1 : len(levels)]
        for column, row in enumerate(newest_rows):
            ((next_token, _),) = row.likeliest(1)
            ngram = (*(level[column] for level in levels), next_token)
            for level, token in zip(levels, ngram[1:], strict=True):
                level[column] = token
            self._add_to_pool(window, ngram)

    def finish(self, sequence: Sequence) -> None:
        del self._windows[sequence.slot]

    def _add_to_pool(self, window: _Window, ngram: tuple[int, ...]) -> None:
        tails = window.pool.setdefault(ngram[0], {})
        tails.pop(ngram[1:], None)
        tails[ngram[1:]] = None
        if len(tails) > self._sizes.guesses:
            del tails[next(iter(tails))]

    def _guesses(self, sequence: Sequence, room: int, max_depth: int) -> Draft:
        """Returns the pool's n-grams as one tree. The latest go in first."""
        tails = self._windows[sequence.slot].pool.get(sequence.tokens[-1], {})
        node_of: dict[tuple[int, int], int] = {}
        for tail in reversed(tails):
            parent = -1
            for token in tail[: min(max_depth, room - len(node_of))]:
                parent = node_of.setdefault((parent, token), len(node_of))
        nodes = tuple(DraftToken(self.name, token, 0.0) for _, token in node_of)
        return Draft(nodes, tuple(parent for parent, _ in node_of))

    def _window_tree(self, sequence: Sequence, rows: int, forks: int) -> Draft:
        """The oldest level is a chain, and each column hangs from its own place in that chain."""
        levels = self._windows[sequence.slot].levels
        columns = min(self._sizes.columns, (rows + 1) // len(levels), forks)
        nodes: list[DraftToken] = []
        parents: list[int] = []
        chain_end = -1
        for column in range(columns):
            if column:  # The first place in the chain is the last true token's own.
                nodes.append(DraftToken(WINDOW, levels[0][column], 0.0))
                parents.append(chain_end)
                chain_end = len(nodes) - 1
            parent = chain_end
            for level in levels[1:]:
                nodes.append(DraftToken(WINDOW, level[column], 0.0))
                parents.append(parent)
                parent = len(nodes) - 1
        return Draft(tuple(nodes), tuple(parents))
