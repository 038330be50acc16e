"""Scores every fixed setting on the same text, whichever arm really wrote it.

A drafter's confidence at each token, and whether it was right, settle what any length and
threshold would have drafted there and had accepted. Comparing settings on one text takes the
luck of the text out of the comparison.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from spectune.bandit import Flags, Floats, Ints
from spectune.tuner.policy.costs.table import (
    COSTED_ITEMS,
    DRAFT_CHANGES,
    DRAFT_WIDTHS,
    VERIFY_CHANGES,
    VERIFY_WIDTHS,
)


@dataclass(frozen=True, slots=True)
class Setting:
    """A way of drafting that llama-server can run too. The default is target-only."""

    n_max: int = 0
    p_min: float = 0.0
    ngram_n: int = 0
    """Where this many tokens have occurred before, copy instead of asking the draft model…"""
    ngram_m: int = 0
    """…this many tokens of what followed them."""
    drafter: str | None = None
    """Whose model drafts, if it is not the first that was loaded."""

    @property
    def name(self) -> str:
        parts = [f"n{self.n_max}-p{self.p_min:g}"] if self.n_max else []
        parts += [f"ngram{self.ngram_n}x{self.ngram_m}"] if self.ngram_n else []
        return (f"{self.drafter}:" if self.drafter else "") + ("+".join(parts) or "off")


class TokenRecord(NamedTuple):
    """How the drafters fared at one token."""

    confidence: float
    hit: bool
    copy_match_tokens: int
    copy_hit: bool


class Tally(NamedTuple):
    """One row for each setting."""

    tokens: Floats
    usage: Floats
    """Counts of passes, as `Costs.of` takes them."""

    @property
    def steps(self) -> Floats:
        steps: Floats = self.usage[:, :VERIFY_WIDTHS].sum(axis=1)
        return steps


class SettingGrid:
    """Settings as columns of numbers."""

    def __init__(self, settings: list[Setting], block_tokens: int = 1) -> None:
        self.settings = settings
        self.block_tokens = block_tokens
        self.n_max = np.array([[each.n_max] for each in settings])
        self.ngram_n = np.array([[each.ngram_n or np.inf] for each in settings])
        self.ngram_m = np.array([[each.ngram_m] for each in settings])
        self.thresholds, self.threshold_of = np.unique(
            [each.p_min for each in settings], return_inverse=True
        )


class Shadow:
    """Plays a grid over one unbroken stretch of text, a few tokens at a time.

    >>> shadow = Shadow(SettingGrid([Setting(), Setting(n_max=3)]))
    >>> shadow.play([TokenRecord(0.9, True, 0, False)] * 8).steps.tolist()
    [8.0, 2.0]
    """

    def __init__(self, grid: SettingGrid) -> None:
        self._grid = grid
        self._records: list[TokenRecord] = []
        self._cursors = np.zeros(len(grid.settings), np.int64)
        """For each setting, the record at which its next step starts."""
        self._last_lengths = self._cursors.copy()
        self._last_changed = self._cursors.copy()

    def play(self, records: list[TokenRecord]) -> Tally:
        """Tallies the steps that end within these tokens. The rest wait for the next."""
        self._records += records
        drafted, accepted, draft_passes, catch_up = self._steps_from_each()
        count = len(accepted)
        taken = self._walk(accepted)

        setting = taken.nonzero()[0]
        passes = draft_passes[taken]
        lengths = drafted[taken]
        changed = lengths != _previous(lengths, setting, self._last_lengths)
        repeated = ~changed & _previous(changed.astype(np.int64), setting, self._last_changed)
        is_wide = (catch_up[taken] > 0) & (passes > 0)
        # A step is one verify pass, one draft pass that catches up, and the rest of width 1.
        used: list[tuple[Ints | int, ArrayLike]] = [
            (lengths, np.ones(len(setting))),
            (VERIFY_WIDTHS + catch_up[taken], passes > 0),
            (VERIFY_WIDTHS, np.maximum(passes - 1, 0)),
            (VERIFY_CHANGES, changed),
            (VERIFY_CHANGES + 1, repeated),
            (DRAFT_CHANGES, 2 * is_wide),
            (DRAFT_CHANGES + 1, is_wide),
        ]
        items = np.concatenate([setting * COSTED_ITEMS + item for item, _ in used])
        counts = np.concatenate([each for _, each in used])
        usage = np.bincount(items, counts, count * COSTED_ITEMS).astype(float)
        tokens = np.bincount(setting, accepted[taken] + 1, count)
        return Tally(tokens.astype(float), usage.reshape(count, COSTED_ITEMS))

    def _walk(self, accepted: Ints) -> Flags:
        """Steps every setting through the records. Returns where each one's steps start."""
        settings, length = accepted.shape
        next_start = np.arange(1, length + 1) + accepted
        taken = np.zeros((settings, length), bool)
        cursors = self._cursors
        going = np.arange(settings)
        while len(going := going[cursors[going] < length]):
            going = going[next_start[going, cursors[going]] <= length]
            taken[going, cursors[going]] = True
            cursors[going] = next_start[going, cursors[going]]
        done = int(cursors.min())
        del self._records[:done]
        cursors -= done
        return taken

    def _steps_from_each(self) -> tuple[Ints, Ints, Ints, Ints]:
        """For each setting and start: tokens drafted and accepted, draft passes, catch-up."""
        grid = self._grid
        length = len(self._records)
        confidence, hit, match_tokens, copy_hit = np.array(self._records, np.float64).T
        # Drafting goes on past the newest token. The records so far stand in for the ones to come.
        ahead = np.resize(confidence, length + int(grid.n_max.max()))
        confident = _runs(ahead >= grid.thresholds[:, None])[grid.threshold_of, :length]
        asked = np.minimum(grid.n_max, confident)
        copies = match_tokens >= grid.ngram_n
        drafted = np.where(copies, grid.ngram_m, asked)
        accepted = np.minimum(drafted, np.where(copies, _runs(copy_hit > 0), _runs(hit > 0)))
        # A token below the threshold is paid for and dropped.
        passes = -(-np.minimum(grid.n_max, np.where(copies, 1, asked + 1)) // grid.block_tokens)
        catch_up = np.where(copies, np.minimum(drafted, DRAFT_WIDTHS - 1), accepted == grid.n_max)
        return drafted, accepted, passes, catch_up


def _previous(values: Ints, setting: Ints, latest: Ints) -> Ints:
    """What each step's setting had at its step before. `latest` carries that between calls."""
    previous = latest[setting]
    previous[1:] = np.where(setting[1:] == setting[:-1], values[:-1], previous[1:])
    latest[setting] = values
    return previous


def _runs(flags: Flags) -> Ints:
    """How many flags in a row are set, from each place on."""
    places = np.arange(flags.shape[-1])
    next_unset = np.minimum.accumulate(np.where(flags, len(places), places)[..., ::-1], axis=-1)
    runs: Ints = next_unset[..., ::-1] - places
    return runs
