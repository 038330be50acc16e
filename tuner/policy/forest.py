"""Shares a batch's width among every guess of every request, the likeliest first."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from spectune.runtime.model import path_to
from spectune.runtime.step import Draft, DrafterName, DraftToken
from spectune.tuner.policy.evidence import Bet

_HOPE = 0.5
"""The best that the guess after a long shot is expected to be. Searching for it takes time."""


@dataclass(slots=True)
class Tree:
    """One request's draft as it grows."""

    bets_after: Callable[[list[DraftToken]], list[Bet]]
    room: int
    max_depth: int
    quotas: dict[DrafterName, int]
    """How many more guesses a drafter may add, for those that have a limit."""
    guesses: list[DraftToken] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)


class _Bud(NamedTuple):
    """A guess that could join a tree, or with `is_unexplored` whatever may follow one that has."""

    doubt: float
    """Minus what it may add to the expected tokens, so that the likeliest sorts first."""
    serial: int
    tree: Tree
    path: list[DraftToken]
    parent: int
    reach: float
    """The chance that the whole path is accepted."""
    is_unexplored: bool


class Forest:
    """A guess adds to the expected tokens its chance of being reached and accepted.

    No guess is likelier than its parent, so for any width the likeliest guesses form trees, and
    are the best that the width can hold.
    """

    def __init__(self, trees: list[Tree], branches: int) -> None:
        self._trees = trees
        self._branches = branches
        self._serials = itertools.count()
        self._buds = [_Bud(-1.0, next(self._serials), each, [], -1, 1.0, True) for each in trees]

    def drafts(self, width_values: list[float]) -> list[Draft]:
        """The drafts that are worth most, where verifying n guesses is worth `width_values[n]`."""
        grown, expected, values = list[Tree](), 0.0, width_values[:1]
        while self._buds:
            reach, shortfall = -self._buds[0].doubt, max(values) - expected
            wider = enumerate(width_values[len(values) :], start=1)
            if not any(reach * count + value > shortfall for count, value in wider):
                break
            if tree := self._grow(heapq.heappop(self._buds)):
                grown.append(tree)
                expected += reach
                values.append(expected + width_values[len(grown)])
        if grown:
            values += [expected + each for each in width_values[len(values) :]]
        width = values.index(max(values))
        for tree in grown[width:]:
            del tree.guesses[-1], tree.parents[-1]
        self._pad(width - len(grown))
        return [Draft(tuple(each.guesses), tuple(each.parents)) for each in self._trees]

    def _grow(self, bud: _Bud) -> Tree | None:
        """Returns the tree, if it has gained a guess."""
        tree, is_fork = bud.tree, bud.parent in bud.tree.parents
        if len(tree.guesses) >= tree.room or (is_fork and not self._branches):
            return None
        if bud.is_unexplored:
            for guess, chance in tree.bets_after(bud.path):
                reach = bud.reach * chance
                self._offer(
                    bud._replace(
                        doubt=-reach, path=[*bud.path, guess], reach=reach, is_unexplored=False
                    )
                )
            return None
        if (drafter := bud.path[-1].drafter) in tree.quotas:
            if not tree.quotas[drafter]:
                return None
            tree.quotas[drafter] -= 1
        self._branches -= is_fork
        hope = bud.reach * min(1.0, _HOPE + bud.reach)
        self._offer(bud._replace(doubt=-hope, parent=len(tree.guesses), is_unexplored=True))
        tree.guesses.append(bud.path[-1])
        tree.parents.append(bud.parent)
        return tree

    def _offer(self, bud: _Bud) -> None:
        heapq.heappush(self._buds, bud._replace(serial=next(self._serials)))

    def _pad(self, count: int) -> None:
        """With no guesses left to make, a wider batch can still be the cheaper one."""
        for tree in self._trees:
            depth = len(path_to(len(tree.guesses) - 1, tuple(tree.parents)))
            spare = min(count, tree.room - len(tree.guesses), tree.max_depth - depth)
            for _ in range(spare if depth else 0):
                tree.parents.append(len(tree.guesses) - 1)
                tree.guesses.append(tree.guesses[-1])
                count -= 1
