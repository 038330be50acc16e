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
        """Evenly spaced if there are too many: the first ones would all share an earlier token."""
        uses = self.uses
        if uses <= limit:
            parts = [(chunk, chunk.order[start:stop]) for chunk, start, stop in self.spans]
        else:
            ranks, parts, passed = np.arange(limit) * uses // limit, [], 0
            for chunk, start, stop in self.spans:
                first, last = ranks.searchsorted((passed, passed + stop - start))
                parts.append((chunk, chunk.order.take(ranks[first:last] + (start - passed))))
                passed += stop - start
        return np.concatenate([part.astype(np.intp) + chunk.origin for chunk, part in parts])


class Datastore:
    """Read-only, so any thread may use it."""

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
            return cls(path, summary, mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ))

    def check_vocabulary(self, vocabulary: Pieces) -> None:
        self.summary.check_vocabulary(vocabulary, self.path)

    def lookup(
        self, suffix: list[int], *, max_matches: int = 5000, continuation_tokens: int = 10
    ) -> Node | None:
        """What has followed the longest match. `suffix` may be a whole text: its end is read."""
        if max_matches < 1 or continuation_tokens < 1 or not (match := self.match(suffix)):
            return None
        return Node(self._text, match.positions(max_matches), match.tokens, continuation_tokens)

    def match(self, suffix: list[int]) -> Match | None:
        key = self._key(suffix)
        longest, landings = 1, list[tuple[Chunk, int]]()
        for chunk in self._chunks:
            context, entries = self._context(chunk, len(key)), chunk.entries
            at = bisect_left(entries, key, key=context)
            beside = entries[max(at - 1, 0) : at + 1]
            tokens = max(_shared_bytes(key, context(each)) for each in beside) // self._token_bytes
            if tokens > longest:
                longest, landings = tokens, []
            if tokens == longest:
                landings.append((chunk, at))
        key = key[: longest * self._token_bytes]
        spans = [self._span(chunk, at, key) for chunk, at in landings]
        return Match(longest, spans) if spans else None

    def _key(self, suffix: list[int]) -> bytes:
        """The suffix as a context: backwards, as far as it is made of ids that the corpus has."""
        key, highest = b"", self.summary.highest_token
        for token in reversed(suffix[-MAX_MATCH_TOKENS:]):
            if not 0 <= token <= highest:
                break
            key += int(token + 1).to_bytes(self._token_bytes)
        return key

    def _context(self, chunk: Chunk, size: int) -> Callable[[int], bytes]:
        """Reads an entry's context. Little-endian ids, read backwards, compare as bytes do."""
        mapped, width = self._mapped, self._token_bytes
        last = layout.PREAMBLE.size + chunk.origin * width - 1
        return lambda entry: mapped[(end := last + entry * width) : end - size : -1]

    def _span(self, chunk: Chunk, at: int, key: bytes) -> tuple[Chunk, int, int]:
        """The entries around `at` whose contexts start with `key`."""
        context, entries = self._context(chunk, len(key)), chunk.entries

        def bounds(edge: int) -> tuple[int, int]:
            if 0 <= edge < len(entries) and context(entries[edge]) != key:
                return min(at, edge), max(at, edge)
            # Starting over retraces the first search, whose entries the CPU still has at hand.
            return 0, len(entries)

        start = bisect_left(entries, key, *bounds(at - _NEARBY_ENTRIES), key=context)
        return chunk, start, bisect_right(entries, key, *bounds(at + _NEARBY_ENTRIES), key=context)


def _shared_bytes(left: bytes, right: bytes) -> int:
    differing_bits = (int.from_bytes(left) ^ int.from_bytes(right)).bit_length()
    return len(left) - (differing_bits + 7) // 8
