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


class _Prefix(NamedTuple):
    slot: int
    tokens: int


class Branches:
    """The path to a tree's first leaf is written into the slot. The others borrow spare ids.

    Giving an id the slot's text takes time for each cell: 6 ms at 32,000. So with `keeps_prefixes`
    an id keeps that text for the next tree, and is then given only what is new.
    """

    def __init__(
        self,
        memory: llama_cpp.llama_memory_t,
        spare_ids: range,
        lenders: list[list[int]],
        *,
        keeps_prefixes: bool,
    ) -> None:
        """Where ids are scarce, `lenders` are the slots' tokens, and an empty slot lends its id."""
        self._memory = memory
        self._spare_ids = spare_ids
        self._lenders = lenders
        self._keeps_prefixes = keeps_prefixes
        self._fed: set[int] = set()
        self._borrowed: list[int] = []
        self._prefixes: dict[int, _Prefix] = {}
        """What each id holds between trees."""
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
        """Lays out a feed whose first token has the position `depth`."""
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
            sequence = self._borrow(feed.slot, depth) if places[0].sequences else feed.slot
            for node in path_to(leaf, feed.parents):
                places[node].sequences.append(sequence)
        self._trees[feed.slot] = _Tree(feed, places)
        return places

    def follow(self, slot: int, node: int) -> tuple[int, list[int]]:
        """Moves the path to `node` into the slot. Returns the tree's size and the path."""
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
        return len(places), path_to(node, feed.parents)

    def release(self) -> None:
        for sequence in self._borrowed:
            prefix = self._prefixes.get(sequence)
            self._cut(sequence, prefix.tokens if prefix else 0)
        self._borrowed.clear()
        self._trees.clear()

    def note_cut(self, slot: int, count: int) -> None:
        """Lets go of the cells that the slot has dropped, from the position `count` on."""
        for sequence, prefix in list(self._prefixes.items()):
            if prefix.slot == slot and prefix.tokens > count:
                self._cut(sequence, count)

    def _borrow(self, slot: int, depth: int) -> int:
        lent = [
            lender
            for lender, tokens in enumerate(self._lenders)
            if not tokens and lender not in self._fed
        ]
        ids = [*self._spare_ids, *lent] if lent else self._spare_ids
        if len(self._borrowed) == len(ids):  # llama.cpp would abort the process.
            raise DecodeError(f"This batch may fork at most {len(ids)} times.")
        sequence = self._nearest(slot, [free for free in ids if free not in self._borrowed])
        self._borrowed.append(sequence)
        prefix = self._prefixes.get(sequence, _Prefix(slot, 0))
        held_tokens = prefix.tokens
        if prefix.slot != slot:
            self._cut(sequence, 0)
            held_tokens = 0
        llama_cpp.llama_memory_seq_cp(self._memory, slot, sequence, held_tokens, -1)
        if self._keeps_prefixes:
            self._prefixes[sequence] = _Prefix(slot, depth)
        return sequence

    def _nearest(self, slot: int, free_ids: list[int]) -> int:
        """Prefers an id that holds the slot's text, and then one that holds nothing."""
        for sequence, prefix in self._prefixes.items():
            if prefix.slot == slot and sequence in free_ids:
                return sequence
        return next((free for free in free_ids if free not in self._prefixes), free_ids[0])

    def _cut(self, sequence: int, count: int) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, sequence, count, -1)
        prefix = self._prefixes.pop(sequence, None)
        if prefix and count:
            self._prefixes[sequence] = _Prefix(prefix.slot, count)
