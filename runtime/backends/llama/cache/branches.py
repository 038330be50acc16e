"""A tree in one batch. Each leaf has a sequence id, which all of its ancestors carry too."""

from typing import NamedTuple

import llama_cpp

from spectune.runtime.errors import DecodeError
from spectune.runtime.model import Feed, path_to


class Place(NamedTuple):
    """Where one token of a feed goes."""

    position: int
    sequences: list[int]


class _Tree(NamedTuple):
    feed: Feed
    places: list[Place]


class Branches:
    """The path to a tree's first leaf is written into the slot. The others borrow spare ids."""

    def __init__(
        self, memory: llama_cpp.llama_memory_t, spare_ids: range, lenders: list[list[int]]
    ) -> None:
        """Where ids are scarce, `lenders` are the slots' tokens, and an empty slot lends its id."""
        self._memory = memory
        self._spare_ids = spare_ids
        self._lenders = lenders
        self._fed: set[int] = set()
        self._borrowed: list[int] = []
        self._trees: dict[int, _Tree] = {}

    @property
    def most(self) -> int:
        """How many times a batch of slots that are not empty may fork."""
        lendable = self._lenders.count([])
        if 0 < lendable == len(self._lenders):  # All are empty, and the batch needs one itself.
            lendable -= 1
        return len(self._spare_ids) + lendable

    def begin(self, feeds: list[Feed]) -> None:
        self.release()
        self._fed = {feed.slot for feed in feeds}

    def place(self, feed: Feed, depth: int) -> list[Place]:
        """Lays out a feed that follows `depth` cached tokens."""
        if not feed.parents:
            sequences = [feed.slot]
            return [Place(depth + offset, sequences) for offset in range(len(feed.tokens))]
        places: list[Place] = []
        for parent in feed.parents:
            position = places[parent].position + 1 if parent >= 0 else depth
            places.append(Place(position, []))
        inner_nodes = set(feed.parents)
        for leaf in range(len(places)):
            if leaf in inner_nodes:
                continue
            sequence = self._borrow(feed.slot) if places[0].sequences else feed.slot
            for node in path_to(leaf, feed.parents):
                places[node].sequences.append(sequence)
        self._trees[feed.slot] = _Tree(feed, places)
        return places

    def follow(self, slot: int, node: int) -> tuple[int, list[int]]:
        """Moves the path to `node` into the slot. Returns its first position and its nodes."""
        feed, places = self._trees.pop(slot)
        start = places[0].position
        last, sequences = places[node]
        if slot in sequences:
            llama_cpp.llama_memory_seq_rm(self._memory, slot, last + 1, -1)
        else:
            llama_cpp.llama_memory_seq_rm(self._memory, slot, start, -1)
            llama_cpp.llama_memory_seq_cp(self._memory, sequences[0], slot, start, last + 1)
        if not self._trees:
            self.release()
        return start, path_to(node, feed.parents)

    def release(self) -> None:
        for sequence in self._borrowed:
            llama_cpp.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        self._borrowed.clear()
        self._trees.clear()

    def _borrow(self, slot: int) -> int:
        lent = [
            lender
            for lender, tokens in enumerate(self._lenders)
            if not tokens and lender not in self._fed
        ]
        ids = [*self._spare_ids, *lent] if lent else self._spare_ids
        if len(self._borrowed) == len(ids):  # llama.cpp would abort the process.
            raise DecodeError(f"This batch may fork at most {len(ids)} times.")
        sequence = ids[len(self._borrowed)]
        self._borrowed.append(sequence)
        llama_cpp.llama_memory_seq_cp(self._memory, slot, sequence, -1, -1)
        return sequence
