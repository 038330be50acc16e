"""Has mtmd cut pictures into tiles, and frame those with the family's own tokens."""

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from llama_cpp import mtmd_cpp as mtmd

from spectune.runtime.backends.llama import library
from spectune.runtime.errors import RequestError


class Bitmap(NamedTuple):
    width: int
    height: int
    pixels: bytes | None = None
    """Without them, mtmd only counts the cells."""


class TileChunk(NamedTuple):
    handle: mtmd.mtmd_input_chunk_p
    cells: int
    positions: int


class Chunks:
    """Holds what mtmd has made of a text with a marker for each bitmap, until it is dropped."""

    def __init__(
        self, context: mtmd.mtmd_context_p, text: bytes, bitmaps: Sequence[Bitmap]
    ) -> None:
        self._handle = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, self._handle)
        with ExitStack() as freeing:
            handles = (ctypes.c_void_p * len(bitmaps))()
            for index, (width, height, pixels) in enumerate(bitmaps):
                data = ctypes.cast(pixels, ctypes.POINTER(ctypes.c_uint8))  # type: ignore[arg-type]
                handles[index] = mtmd.mtmd_bitmap_init(width, height, data)
                freeing.callback(mtmd.mtmd_bitmap_free, handles[index])
            marked = mtmd.mtmd_input_text(text, len(text), add_special=False, parse_special=True)
            if mtmd.mtmd_tokenize(context, self._handle, marked, handles, len(handles)):
                raise RequestError(f"The projector cannot take an image: {library.take_error()}")

    def __iter__(self) -> Iterator[int | TileChunk]:
        """Yields tokens and tiles in their order."""
        for index in range(mtmd.mtmd_input_chunks_size(self._handle)):
            chunk = mtmd.mtmd_input_chunks_get(self._handle, index)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                count = ctypes.c_size_t()
                tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.pointer(count))
                yield from tokens[: count.value]
            else:
                cells = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
                yield TileChunk(chunk, cells, mtmd.mtmd_input_chunk_get_n_pos(chunk))
