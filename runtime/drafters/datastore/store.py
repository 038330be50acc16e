"""Finds the longest suffix of a text that the corpus has seen go on.

Positions are sorted by the tokens *before* them. So one binary search a chunk lands beside the
longest match, whatever its length, where a forward suffix array needs a search for each length.
"""

import mmap
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from spectune.runtime.drafters.datastore import layout
from spectune.runtime.drafters.datastore.layout import MAX_MATCH_TOKENS, Summary
from spectune.runtime.drafters.datastore.stamp import Pieces
from spectune.runtime.drafters.datastore.trie import Node

_NEARBY_ENTRIES = 8
"""Most long matches have fewer uses than this, so their ends are looked for there first."""


@dataclass(frozen=True, slots=True)
class Chunk:
    origin: int
    """The position that this chunk's entries count from."""
    order: NDArray[np.uint32]
    entries: Sequence[int]
    """The order again, in the form that Python indexes fastest."""


@dataclass(frozen=True, slots=True)
class Match:
    tokens: int
    spans: list[tuple[Chunk, int, int]]
    """Where its uses start and stop in each chunk's order."""

    @property
    def uses(self) -> int:
        return sum(stop - start for _, start, stop in self.spans)

    def positions(self, limit: int) -> NDArray[np.intp]:
        """Returns the positions of up to `limit` uses in the text.

        If there are more, it picks evenly spaced ones: the first would all share an earlier token.
        """
        uses = self.uses
        if uses <= limit:
            parts = [(chunk, chunk.order[start:stop]) for chunk, start, stop in self.spans]
        else:
            ranks = np.arange(limit) * uses // limit
            parts = []
            earlier_uses = 0
            for chunk, start, stop in self.spans:
                first, last = ranks.searchsorted((earlier_uses, earlier_uses + stop - start))
                indices = ranks[first:last] + (start - earlier_uses)
                parts.append((chunk, chunk.order.take(indices)))
                earlier_uses += stop - start
        return np.concatenate([part.astype(np.intp) + chunk.origin for chunk, part in parts])


class Datastore:
    """It is read-only, so any thread may use it."""

    def __init__(self, path: Path, summary: Summary, mapped: mmap.mmap) -> None:
        self.path = path
        self.summary = summary
        self.file_bytes = len(mapped)
        self._mapped = mapped
        token_type = layout.token_type(summary.vocabulary)
        self._token_bytes = token_type.itemsize
        self._text = np.frombuffer(mapped, token_type, summary.text_length, layout.PREAMBLE.size)
        bounds = list(accumulate(summary.chunk_positions, initial=0))
        order = np.frombuffer(mapped, np.uint32, bounds[-1], summary.order_offset)
        self._chunks = [
            Chunk(number * summary.chunk_tokens, order[start:stop], order[start:stop].data)
            for number, (start, stop) in enumerate(pairwise(bounds))
            if start < stop
        ]

    @classmethod
    def open(cls, path: Path) -> Self:
        """Reads the whole file once, to check it."""
        with layout.open_file(path) as file:
            summary = layout.read_summary(file, path)
            # Otherwise the first lookups would each stop for thousands of page faults.
            flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
            mapped = mmap.mmap(file.fileno(), 0, flags=flags, prot=mmap.PROT_READ)
            return cls(path, summary, mapped)

    def check_vocabulary(self, vocabulary: Pieces) -> None:
        self.summary.check_vocabulary(vocabulary, self.path)

    def lookup(
        self, suffix: list[int], *, max_matches: int = 5000, continuation_tokens: int = 10
    ) -> Node | None:
        """Returns what has followed the longest match.

        `suffix` may be a whole text: only its end is read.
        """
        if max_matches < 1 or continuation_tokens < 1:
            return None
        match = self.match(suffix)
        if not match:
            return None
        positions = match.positions(max_matches)
        return Node(self._text, positions, match.tokens, continuation_tokens)

    def match(self, suffix: list[int]) -> Match | None:
        key = self._key(suffix)
        longest_tokens = 1
        # The key's place in the order of each chunk that has a match of that length.
        insertion_points: list[tuple[Chunk, int]] = []
        for chunk in self._chunks:
            context_of = self._context_reader(chunk, len(key))
            index = bisect_left(chunk.entries, key, key=context_of)
            neighbours = chunk.entries[max(index - 1, 0) : index + 1]
            match_bytes = max(_shared_bytes(key, context_of(entry)) for entry in neighbours)
            match_tokens = match_bytes // self._token_bytes
            if match_tokens > longest_tokens:
                longest_tokens = match_tokens
                insertion_points = []
            if match_tokens == longest_tokens:
                insertion_points.append((chunk, index))
        key = key[: longest_tokens * self._token_bytes]
        spans = [self._span(chunk, index, key) for chunk, index in insertion_points]
        return Match(longest_tokens, spans) if spans else None

    def _key(self, suffix: list[int]) -> bytes:
        """Returns the suffix as a context: backwards, as far as its ids could be in the corpus."""
        highest_token = self.summary.highest_token
        key = b""
        for token in reversed(suffix[-MAX_MATCH_TOKENS:]):
            if not 0 <= token <= highest_token:
                break
            key += int(token + 1).to_bytes(self._token_bytes)
        return key

    def _context_reader(self, chunk: Chunk, context_bytes: int) -> Callable[[int], bytes]:
        """Returns a function that reads an entry's context.

        Little-endian ids, read backwards, compare as bytes do.
        """
        mapped = self._mapped
        token_bytes = self._token_bytes
        byte_before_chunk = layout.PREAMBLE.size + chunk.origin * token_bytes - 1

        def context_of(entry: int) -> bytes:
            last_byte = byte_before_chunk + entry * token_bytes
            return mapped[last_byte : last_byte - context_bytes : -1]

        return context_of

    def _span(self, chunk: Chunk, index: int, key: bytes) -> tuple[Chunk, int, int]:
        """Returns the range of entries around `index` whose contexts start with `key`."""
        context_of = self._context_reader(chunk, len(key))
        entries = chunk.entries

        def search_bounds(edge: int) -> tuple[int, int]:
            if 0 <= edge < len(entries) and context_of(entries[edge]) != key:
                return min(index, edge), max(index, edge)
            # Starting over retraces the first search, whose entries the CPU still has at hand.
            return 0, len(entries)

        low, high = search_bounds(index - _NEARBY_ENTRIES)
        start = bisect_left(entries, key, low, high, key=context_of)
        low, high = search_bounds(index + _NEARBY_ENTRIES)
        stop = bisect_right(entries, key, low, high, key=context_of)
        return chunk, start, stop


def _shared_bytes(left: bytes, right: bytes) -> int:
    differing_bits = (int.from_bytes(left) ^ int.from_bytes(right)).bit_length()
    return len(left) - (differing_bits + 7) // 8
