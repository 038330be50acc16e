"""Where everything lies in a datastore's file, which docs/datastore.md sets out as a table.

The *text* is every document's tokens in a row. A *position* is the index of a token in it, and a
position's *context* is the tokens before it, read backwards. The *order* lists positions sorted by
context, one chunk of the text after another: it is the suffix array of the reversed text.
"""

import hashlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from spectune.runtime.drafters.datastore.stamp import Pieces, Stamp, digest_of
from spectune.runtime.errors import ConfigError

MAGIC = b"spectune-ds\n"
VERSION = 1
PREAMBLE = struct.Struct("<12sI")
TRAILER = struct.Struct("<I32s")
"""The length of the summary, and the SHA-256 of every byte before the hash itself."""
POSITION = np.dtype("<u4")

MAX_MATCH_TOKENS = 16
"""The text opens with this many separators, so that every position has a whole context."""
SEPARATOR = 0
"""Ends each document. The text holds each id plus one, so no token equals it."""

_DIGEST_BYTES = 32
_BLOCK_BYTES = 2**20


class Summary(BaseModel):
    model_config = ConfigDict(frozen=True)

    vocabulary: Stamp
    tokens: int
    documents: int
    highest_token: int
    chunk_tokens: int
    chunk_positions: tuple[int, ...]
    """How many entries of the order each chunk has."""

    @property
    def text_length(self) -> int:
        return MAX_MATCH_TOKENS + self.tokens + self.documents

    @property
    def text_bytes(self) -> int:
        return self.text_length * token_type(self.vocabulary).itemsize

    @property
    def order_offset(self) -> int:
        return aligned(PREAMBLE.size + self.text_bytes)

    def check_vocabulary(self, vocabulary: Pieces, path: Path) -> None:
        stamp = self.vocabulary
        if self.highest_token >= vocabulary.size or digest_of(vocabulary) != stamp.digest:
            raise ConfigError(
                f"The datastore {path} was built with another vocabulary: that of {stamp.model} "
                f"({stamp.size} tokens), whose ids mean other text than this model's "
                f"({vocabulary.size} tokens). Build one for this model with "
                "`spectune datastore build`."
            )


def token_type(stamp: Stamp) -> np.dtype[np.unsignedinteger]:
    return np.dtype("<u2" if stamp.size < 2**16 else "<u4")


def aligned(offset: int) -> int:
    return offset + -offset % POSITION.itemsize


def open_file(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise ConfigError(f"Could not read the datastore {path}: {error.strerror}.") from error


def is_datastore(path: Path) -> bool:
    """Says whether the file is a datastore of any version, whole or not."""
    with open_file(path) as file:
        return file.read(len(MAGIC)) == MAGIC


def blocks(file: BinaryIO, offset: int, size: int) -> Iterator[bytes]:
    """Reads without mapping, and without moving the file's own position."""
    end = offset + size
    for start in range(offset, end, _BLOCK_BYTES):
        yield os.pread(file.fileno(), min(_BLOCK_BYTES, end - start), start)


def checksum(file: BinaryIO, size: int) -> bytes:
    digest = hashlib.sha256()
    for block in blocks(file, 0, size):
        digest.update(block)
    return digest.digest()


def read_summary(file: BinaryIO, path: Path) -> Summary:
    """Checks every byte: one wrong id would be drafted, and could lie outside the vocabulary."""

    def damaged(reason: str) -> ConfigError:
        return ConfigError(
            f"The datastore {path} is damaged: {reason}. "
            "Copy it again, or rebuild it with `spectune datastore build`."
        )

    preamble = file.read(PREAMBLE.size)
    size = os.fstat(file.fileno()).st_size
    if not preamble.startswith(MAGIC):
        raise ConfigError(
            f"{path} is not a datastore (it starts with {preamble[: len(MAGIC)]!r}). "
            "`spectune datastore build` makes one."
        )
    if size < PREAMBLE.size + TRAILER.size:
        raise damaged(f"it ends after {size} bytes")
    _, version = PREAMBLE.unpack(preamble)
    if version > VERSION:
        raise ConfigError(
            f"The datastore {path} has format {version}, and this spectune reads up to {VERSION}. "
            "Upgrade spectune, or rebuild it with `spectune datastore build`."
        )
    file.seek(size - TRAILER.size)
    summary_bytes, expected_digest = TRAILER.unpack(file.read(TRAILER.size))
    if checksum(file, size - _DIGEST_BYTES) != expected_digest:
        raise damaged("it is incomplete, or has changed since it was written")
    summary_offset = file.seek(max(size - TRAILER.size - summary_bytes, 0))
    try:
        summary = Summary.model_validate_json(file.read(summary_bytes))
    except ValidationError as error:
        raise damaged("its summary cannot be read") from error
    order_bytes = sum(summary.chunk_positions) * POSITION.itemsize
    if summary.order_offset + order_bytes != summary_offset:
        raise damaged("its summary does not describe it")
    return summary


def write_summary(file: BinaryIO, summary: Summary) -> None:
    """Writes the summary and the trailer, which end the file."""
    encoded = summary.model_dump_json().encode()
    file.write(encoded + TRAILER.pack(len(encoded), b"")[:-_DIGEST_BYTES])
    file.flush()
    file.write(checksum(file, file.tell()))
    file.flush()
