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
    weight: float = 1.0
    """How much each of its tokens counts."""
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
    """The probability that the whole path is accepted, times its tree's weight."""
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
        self._frontier: list[_Leaf] = []
        for tree in trees:
            reach = tree.weight
            root = _Leaf(-reach, 0, tree, path=[], parent=-1, reach=reach, is_unexplored=True)
            self._offer(root)

    def drafts(self, width_values: list[float]) -> list[Draft]:
        """Returns the drafts of most value, where verifying n nodes is worth `width_values[n]`."""
        grown: list[Tree] = []  # The tree that each node went to, in order.
        expected_tokens = 0.0
        values = width_values[:1]  # The objective, by the number of nodes.
        while self._frontier:
            reach = -self._frontier[0].rank
            if not _could_pay(reach, width_values[len(values) :], max(values) - expected_tokens):
                break
            if tree := self._grow(heapq.heappop(self._frontier)):
                grown.append(tree)
                expected_tokens += reach
                values.append(expected_tokens + width_values[len(grown)])
        if grown:
            values += [expected_tokens + value for value in width_values[len(values) :]]

        best_nodes = values.index(max(values))  # This settles the drafts' lengths.
        for tree in grown[best_nodes:]:
            tree.nodes.pop()
            tree.parents.pop()
        self._pad(best_nodes - len(grown))
        return [Draft(tuple(tree.nodes), tuple(tree.parents)) for tree in self._trees]

    def _grow(self, leaf: _Leaf) -> Tree | None:
        """Returns the leaf's tree, if that has gained a node."""
        tree = leaf.tree
        is_fork = leaf.parent in tree.parents
        if len(tree.nodes) >= tree.room or (is_fork and not self._branches):
            return None
        if leaf.is_unexplored:
            self._explore(leaf)
            return None
        proposal = leaf.path[-1]
        if not tree.quotas[proposal.drafter]:
            return None
        tree.quotas[proposal.drafter] -= 1
        self._branches -= is_fork
        self._offer(leaf._replace(parent=len(tree.nodes), is_unexplored=True))
        tree.nodes.append(proposal)
        tree.parents.append(leaf.parent)
        return tree

    def _explore(self, leaf: _Leaf) -> None:
        for proposal, probability in leaf.tree.candidates_after(leaf.path):
            reach = leaf.reach * probability
            path = [*leaf.path, proposal]
            self._offer(leaf._replace(rank=-reach, path=path, reach=reach, is_unexplored=False))

    def _offer(self, leaf: _Leaf) -> None:
        heapq.heappush(self._frontier, leaf._replace(serial=next(self._serials)))

    def _pad(self, count: int) -> None:
        """With no candidates left, a wider batch can still be the cheaper one."""
        for tree in self._trees:
            if not tree.nodes:
                continue
            depth = len(path_to(len(tree.nodes) - 1, tuple(tree.parents)))
            for _ in range(min(count, tree.room - len(tree.nodes), tree.max_depth - depth)):
                tree.parents.append(len(tree.nodes) - 1)
                tree.nodes.append(tree.nodes[-1])
                count -= 1


def _could_pay(reach: float, wider_values: list[float], shortfall: float) -> bool:
    """Says whether some wider batch would win, if every further node were as likely as the next."""
    widths = enumerate(wider_values, start=1)
    return any(reach * count + value > shortfall for count, value in widths)
