"""A multimodal projector, run by llama.cpp's mtmd: the encoder that lets a model see."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd

from spectune.runtime.backends.llama import library
from spectune.runtime.backends.llama.hidden import read_rows
from spectune.runtime.backends.llama.model.weights import Weights
from spectune.runtime.backends.llama.vision.chunks import Bitmap, Chunks, TileChunk
from spectune.runtime.backends.llama.vision.picture import Picture
from spectune.runtime.errors import ConfigError, DecodeError, RequestError
from spectune.runtime.images import Encoding, Tile, cells_of

_ALIGNMENT = 16
"""One family pads a picture by the length of the text before it, to a divisor of this."""
_LARGE = Bitmap(4096, 4096)
_SECTIONS = [0, 2, 1, 3]
"""mtmd gives a cell's time, column, row and index. llama.cpp wants the row before the column."""


@dataclass(frozen=True, slots=True)
class Options:
    threads: int
    batch_size: int
    uses_gpu: bool = True
    min_tokens: int | None = None
    max_tokens: int | None = None


class Placed(NamedTuple):
    """A picture, with the text between it and the one before."""

    text: list[int]
    picture: Picture


class Projector:
    """Any thread may lay a prompt out. Only the engine's encodes."""

    def __init__(self, path: Path, weights: Weights, options: Options, identity: str) -> None:
        """`identity` stands for the file's contents."""
        self.path = path
        self.encoded_tiles = 0
        self._vocabulary = weights.vocabulary
        self._width: int = llama_cpp.llama_model_n_embd_inp(weights.handle)
        self._batch_size = options.batch_size
        self._open(weights, options)
        self._is_causal = not mtmd.mtmd_decode_use_non_causal(self._handle, None)
        self._has_mrope: bool = mtmd.mtmd_decode_use_mrope(self._handle)
        if self._has_mrope and llama_cpp.llama_model_n_swa(weights.handle):
            self.close()
            raise ConfigError(f"{path}: M-RoPE's images are not supported with a sliding window.")
        if not (self._is_causal or options.max_tokens) and self._most_cells() > self._batch_size:
            self.close()
            options = replace(options, max_tokens=options.batch_size)
            self._open(weights, options)
        self._identity = f"{identity} {options.min_tokens} {options.max_tokens}".encode()

    def lay_out(self, placed: Sequence[Placed]) -> tuple[list[int], list[Tile]]:
        """Returns the prompt up to the end of its last picture, and its tiles. It encodes none."""
        tokens: list[int] = []
        tiles = []
        all_pieces = self._by_picture(self._chunks(placed))
        for index, ((text, picture), pieces) in enumerate(zip(placed, all_pieces, strict=True)):
            tokens += text
            pixels = _Pixels(placed, index)
            for place, piece in enumerate(pieces):
                if isinstance(piece, int):
                    tokens.append(piece)
                    continue
                self._check(piece)
                identity = b"%b %b %d" % (self._identity, picture.digest, place)
                encode = partial(self._encode, pixels, place)
                tiles.append(Tile(len(tokens), len(tokens) + piece.cells, self._is_causal, encode))
                tokens += cells_of(identity, count=piece.cells, positions=piece.positions)
        return tokens, tiles

    def least_cells(self, picture: Picture) -> int:
        """Returns the cells that its tiles take, without the tokens around them."""
        return sum(self._tile_sizes(Bitmap(picture.width, picture.height)))

    def _open(self, weights: Weights, options: Options) -> None:
        mtmd.mtmd_helper_log_set(library.on_log, None)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = options.uses_gpu
        params.n_threads = options.threads
        params.print_timings = False
        params.warmup = False
        params.image_min_tokens = options.min_tokens or -1
        params.image_max_tokens = options.max_tokens or -1
        library.take_error()
        self._handle = mtmd.mtmd_init_from_file(bytes(self.path), weights.handle, params)
        if not self._handle:
            raise ConfigError(
                f"{self.path} is not a projector for {weights.path}: {library.take_error()}"
            )
        self.close = weights.closer(partial(mtmd.mtmd_free, self._handle))
        if not mtmd.mtmd_support_vision(self._handle):
            self.close()
            raise ConfigError(f"{self.path} is not a projector for images, and no other is read.")

    def _most_cells(self) -> int:
        return max(self._tile_sizes(_LARGE))

    def _tile_sizes(self, bitmap: Bitmap) -> list[int]:
        chunks = Chunks(self._handle, mtmd.mtmd_default_marker(), [bitmap])
        return [piece.cells for piece in chunks if isinstance(piece, TileChunk)]

    def _check(self, tile: TileChunk) -> None:
        if not self._is_causal and tile.cells > self._batch_size:
            raise RequestError(
                f"An image takes {tile.cells} tokens, which this model must read in one pass. "
                "Start the daemon with a larger -ub, or a smaller --image-max-tokens."
            )

    def _chunks(self, placed: Sequence[Placed], last_pixels: bytes | None = None) -> Chunks:
        """mtmd's tokenizer has no bounds, so end tokens stand in for the text."""
        filler = self._vocabulary.token_text(self._vocabulary.eos).encode()
        lengths = [len(text) % _ALIGNMENT or _ALIGNMENT for text, _ in placed]
        marked = b"".join(filler * length + mtmd.mtmd_default_marker() for length in lengths)
        bitmaps = [Bitmap(picture.width, picture.height) for _, picture in placed]
        bitmaps[-1] = bitmaps[-1]._replace(pixels=last_pixels)
        return Chunks(self._handle, marked, bitmaps)

    def _by_picture(self, chunks: Chunks) -> list[list[int | TileChunk]]:
        runs = groupby(chunks, lambda piece: piece == self._vocabulary.eos)
        return [list(run) for is_filler, run in runs if not is_filler]

    def _encode(self, pixels: "_Pixels", place: int, position: int) -> Encoding:
        placed = pixels.placed[: pixels.index + 1]
        chunks = pixels.chunks or self._chunks(placed, placed[-1].picture.pixels())
        tile, *later = self._by_picture(chunks)[-1][place:]
        assert isinstance(tile, TileChunk)
        has_later_tile = any(isinstance(piece, TileChunk) for piece in later)
        pixels.chunks = chunks if has_later_tile else None
        if mtmd.mtmd_encode_chunk(self._handle, tile.handle):
            raise DecodeError(f"An image could not be encoded: {library.take_error()}")
        self.encoded_tiles += 1
        embeddings = read_rows(mtmd.mtmd_get_output_embd(self._handle), tile.cells, self._width)
        if not self._has_mrope:
            return Encoding(embeddings, np.arange(tile.cells, dtype=np.int32)[None] + position)
        places = np.empty((tile.cells, len(_SECTIONS)), np.int32)
        image = mtmd.mtmd_input_chunk_get_tokens_image(tile.handle)
        output = places.ctypes.data_as(ctypes.POINTER(mtmd.mtmd_decoder_pos))
        mtmd.mtmd_helper_image_get_decoder_pos(image, position, output)
        return Encoding(embeddings, places.T[_SECTIONS])


@dataclass(slots=True)
class _Pixels:
    """One picture of a prompt. It is scaled and cut up once, for all of its tiles."""

    placed: Sequence[Placed]
    index: int
    chunks: Chunks | None = None
