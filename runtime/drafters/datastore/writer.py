"""Writes a datastore: first the text as it arrives, then the order, one chunk at a time."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydivsufsort import divsufsort  # type: ignore[import-untyped]

from spectune.runtime.drafters.datastore import layout
from spectune.runtime.drafters.datastore.layout import MAX_MATCH_TOKENS, SEPARATOR, Summary
from spectune.runtime.drafters.datastore.stamp import Pieces, Stamp

CHUNK_TOKENS = 2**24
"""Sorting takes about 24 bytes of memory a token of one chunk, and a lookup searches each chunk."""

_SIFTED_AT_ONCE = 2**18


class Writer:
    def __init__(self, file: BinaryIO, stamp: Stamp, chunk_tokens: int = CHUNK_TOKENS) -> None:
        """`file` is empty, and open for reading as well as writing."""
        self._file = file
        self._stamp = stamp
        self._type = layout.token_type(stamp)
        self._chunk_tokens = chunk_tokens
        self._highest_token = 0
        self._is_in_document = False
        self._kept_positions: tuple[int, ...] = ()
        self._kept_order: Iterable[bytes] = ()
        self.tokens = 0
        self.documents = 0
        file.write(layout.PREAMBLE.pack(layout.MAGIC, layout.VERSION))
        file.write(np.full(MAX_MATCH_TOKENS, SEPARATOR, self._type).data)

    @classmethod
    def continuing(
        cls, file: BinaryIO, earlier: BinaryIO, path: Path, vocabulary: Pieces
    ) -> "Writer":
        """Starts with all that `earlier` holds, which must stay open until `finish`.

        Its full chunks are copied. The last is filled up and sorted again, so that many small
        additions make lookups no slower than one build does.
        """
        summary = layout.read_summary(earlier, path)
        summary.check_vocabulary(vocabulary, path)
        writer = cls(file, summary.vocabulary, summary.chunk_tokens)
        file.seek(layout.PREAMBLE.size)
        file.writelines(layout.blocks(earlier, layout.PREAMBLE.size, summary.text_bytes))
        writer.tokens = summary.tokens
        writer.documents = summary.documents
        writer._highest_token = summary.highest_token
        full_chunks = (summary.tokens + summary.documents) // summary.chunk_tokens
        writer._kept_positions = summary.chunk_positions[:full_chunks]
        kept_bytes = sum(writer._kept_positions) * layout.POSITION.itemsize
        writer._kept_order = layout.blocks(earlier, summary.order_offset, kept_bytes)
        return writer

    def add(self, tokens: ArrayLike) -> None:
        """Appends tokens to the present document."""
        ids = np.asarray(tokens)
        if not len(ids):
            return
        lowest = int(ids.min())
        highest = int(ids.max())
        if lowest < 0 or highest >= self._stamp.size:
            raise ValueError(f"ids {lowest} to {highest} do not fit {self._stamp.size} tokens")
        self._file.write((ids.astype(self._type) + 1).data)
        self._highest_token = max(self._highest_token, highest)
        self._is_in_document = True
        self.tokens += len(ids)

    def end_document(self) -> None:
        if self._is_in_document:
            self._file.write(SEPARATOR.to_bytes(self._type.itemsize))
            self._is_in_document = False
            self.documents += 1

    def finish(self, progress: Callable[[range], Iterable[int]] = iter) -> Summary:
        """Writes the order and the summary. `progress` wraps the loop over the chunks to sort."""
        self.end_document()
        padding_bytes = layout.aligned(self._file.tell()) - self._file.tell()
        self._file.write(bytes(padding_bytes))
        chunk_positions = self._write_order(progress)
        summary = Summary(
            vocabulary=self._stamp,
            tokens=self.tokens,
            documents=self.documents,
            highest_token=self._highest_token,
            chunk_tokens=self._chunk_tokens,
            chunk_positions=chunk_positions,
        )
        layout.write_summary(self._file, summary)
        return summary

    def _write_order(self, progress: Callable[[range], Iterable[int]]) -> tuple[int, ...]:
        """Copies the kept chunks and sorts the rest. Returns how many entries each chunk has."""
        self._file.writelines(self._kept_order)
        self._file.flush()
        chunk_positions = list(self._kept_positions)
        text_tokens = self.tokens + self.documents
        first_origin = len(chunk_positions) * self._chunk_tokens
        for origin in progress(range(first_origin, text_tokens, self._chunk_tokens)):
            chunk_tokens = min(self._chunk_tokens, text_tokens - origin)
            window = self._read(origin, MAX_MATCH_TOKENS + chunk_tokens)
            written_bytes = 0
            for part in _order(window):
                written_bytes += self._file.write(part.data)
            chunk_positions.append(written_bytes // layout.POSITION.itemsize)
        return tuple(chunk_positions)

    def _read(self, start: int, count: int) -> NDArray[np.unsignedinteger]:
        token_bytes = self._type.itemsize
        offset = layout.PREAMBLE.size + start * token_bytes
        data = os.pread(self._file.fileno(), count * token_bytes, offset)
        return np.frombuffer(data, self._type)


def _order(window: NDArray[np.unsignedinteger]) -> Iterator[NDArray[np.uint32]]:
    """Yields a chunk's order in parts. The window is the chunk, after its first token's context."""
    # The library sorts bytes, so it is given only those that some id needs.
    token_bytes = max(1, (int(window.max()).bit_length() + 7) // 8)
    digits = window.view(np.uint8).reshape(len(window), -1)[:, :token_bytes]
    suffixes = divsufsort(digits[::-1, ::-1].flatten())
    # A position is of use if it has a token to match before it, and one to offer.
    is_useful = np.zeros(len(window) + 1, np.bool_)
    np.logical_and(
        window[MAX_MATCH_TOKENS - 1 : -1],
        window[MAX_MATCH_TOKENS:],
        out=is_useful[MAX_MATCH_TOKENS:-1],
    )
    for start in range(0, len(suffixes), _SIFTED_AT_ONCE):
        offsets = suffixes[start : start + _SIFTED_AT_ONCE]
        tokens_back = offsets // token_bytes
        positions = len(window) - tokens_back[tokens_back * token_bytes == offsets]
        yield positions[is_useful[positions]].astype(layout.POSITION)
