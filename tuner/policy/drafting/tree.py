"""Shares a batch's width among the candidates of every request, the likeliest first."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from spectune.runtime.draft import Draft, DraftToken
from spectune.runtime.model import path_to
from spectune.tuner.policy.acceptance.estimator import Candidate


@dataclass(slots=True)
class Tree:
    """One request's draft as it grows."""

    candidates_after: Callable[[list[DraftToken]], list[Candidate]]
    room: int
    max_depth: int
    quotas: dict[str, int]
    """How many more nodes each drafter may add."""
    nodes: list[DraftToken] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)


class _Leaf(NamedTuple):
    """A token that could join a tree, or with `is_unexplored` whatever may follow a node."""

    rank: float
    """Minus what it may add to the expected tokens, so that the likeliest sorts first."""
    serial: int
    tree: Tree
    path: list[DraftToken]
    parent: int
    reach: float
    """The probability that the whole path is accepted."""
    is_unexplored: bool


class TreeBuilder:
    """A node adds to the expected tokens its probability of being reached and accepted.

    No node is likelier than its parent, so for any width the likeliest nodes form trees, and are
    the best that the width can hold.
    """

    def __init__(self, trees: list[Tree], branches: int) -> None:
        self._trees = trees
        self._branches = branches
        self._serials = itertools.count()
        self._frontier = [
            _Leaf(-1.0, next(self._serials), each, [], -1, 1.0, True) for each in trees
        ]

    def drafts(self, width_values: list[float]) -> list[Draft]:
        """The drafts that are worth most, where verifying n nodes is worth `width_values[n]`."""
        grown, expected, values = list[Tree](), 0.0, width_values[:1]
        while self._frontier:
            reach, shortfall = -self._frontier[0].rank, max(values) - expected
            wider = enumerate(width_values[len(values) :], start=1)
            if not any(reach * count + value > shortfall for count, value in wider):
                break
            if tree := self._grow(heapq.heappop(self._frontier)):
                grown.append(tree)
                expected += reach
                values.append(expected + width_values[len(grown)])
        if grown:
            values += [expected + each for each in width_values[len(values) :]]
        width = values.index(max(values))
        for tree in grown[width:]:
            del tree.nodes[-1], tree.parents[-1]
        self._pad(width - len(grown))
        return [Draft(tuple(each.nodes), tuple(each.parents)) for each in self._trees]

    def _grow(self, leaf: _Leaf) -> Tree | None:
        """Returns the tree, if it has gained a node."""
        tree, is_fork = leaf.tree, leaf.parent in leaf.tree.parents
        if len(tree.nodes) >= tree.room or (is_fork and not self._branches):
            return None
        if leaf.is_unexplored:
            for proposal, probability in tree.candidates_after(leaf.path):
                reach = leaf.reach * probability
                self._offer(
                    leaf._replace(
                        rank=-reach, path=[*leaf.path, proposal], reach=reach, is_unexplored=False
                    )
                )
            return None
        if not tree.quotas[drafter := leaf.path[-1].drafter]:
            return None
        tree.quotas[drafter] -= 1
        self._branches -= is_fork
        self._offer(leaf._replace(parent=len(tree.nodes), is_unexplored=True))
        tree.nodes.append(leaf.path[-1])
        tree.parents.append(leaf.parent)
        return tree

    def _offer(self, leaf: _Leaf) -> None:
        heapq.heappush(self._frontier, leaf._replace(serial=next(self._serials)))

    def _pad(self, count: int) -> None:
        """With no candidates left, a wider batch can still be the cheaper one."""
        for tree in self._trees:
            depth = len(path_to(len(tree.nodes) - 1, tuple(tree.parents)))
            spare = min(count, tree.room - len(tree.nodes), tree.max_depth - depth)
            for _ in range(spare if depth else 0):
                tree.parents.append(len(tree.nodes) - 1)
                tree.nodes.append(tree.nodes[-1])
                count -= 1
