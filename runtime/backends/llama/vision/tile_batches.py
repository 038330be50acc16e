"""Prefills tiles. Their cells come as embeddings, in batches apart from the text's."""

import ctypes

import llama_cpp
import numpy as np

from spectune.runtime.images import Encoding, Tile
from spectune.runtime.model import Feed


class TileBatches:
    def __init__(self, handle: llama_cpp.llama_context_p) -> None:
        self._handle = handle
        self._unfinished: dict[int, tuple[Tile, Encoding]] = {}
        """By slot, a tile that is partly prefilled."""

    def decode(self, feed: Feed, *, cached_tokens: int, tile_position: int) -> int:
        """Runs the feed's cells, after the encoder if need be. Returns llama_decode's status."""
        tile = feed.tile
        assert tile
        known_tile, encoding = self._unfinished.pop(feed.slot, (None, None))
        if known_tile is not tile or not encoding:
            encoding = tile.encode(tile_position)
        first = cached_tokens - tile.start
        cells = slice(first, first + len(feed.tokens))
        if tile.start + cells.stop < tile.end:
            self._unfinished[feed.slot] = (tile, encoding)
        part = Encoding(encoding.embeddings[cells], encoding.positions[:, cells])
        if tile.is_causal:
            return self._run(feed.slot, part)
        llama_cpp.llama_set_causal_attn(self._handle, False)
        try:
            return self._run(feed.slot, part)
        finally:
            llama_cpp.llama_set_causal_attn(self._handle, True)

    def forget(self, slot: int) -> None:
        self._unfinished.pop(slot, None)

    def _run(self, slot: int, part: Encoding) -> int:
        count = len(part.embeddings)
        positions = np.ascontiguousarray(part.positions)
        sequence = ctypes.pointer(llama_cpp.llama_seq_id(slot))
        batch = llama_cpp.llama_batch(
            n_tokens=count,
            embd=part.embeddings.ctypes.data_as(ctypes.POINTER(ctypes.c_float)),
            pos=positions.ctypes.data_as(ctypes.POINTER(llama_cpp.llama_pos)),
            n_seq_id=(ctypes.c_int32 * count)(*[1] * count),
            seq_id=(type(sequence) * count)(*[sequence] * count),
            logits=(ctypes.c_int8 * count)(),
        )
        status: int = llama_cpp.llama_decode(self._handle, batch)
        llama_cpp.llama_synchronize(self._handle)
        return status
