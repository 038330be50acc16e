"""Reads a file's documents in blocks, so that its size never matters."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from spectune.runtime.errors import ConfigError
from spectune.tuner.tools.datastore.records import json_texts
from spectune.tuner.tools.datastore.walk import Source

DEFAULT_FIELDS = ("text", "content")
BLOCK_CHARACTERS = 2**13
"""Some of llama.cpp's pre-tokenizers recurse once a character of a word, on a bounded stack."""

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_SNIFFED_BYTES = 8000  # As git does.
# Where tokenizers part words anyway: between two words, or else at the start of a line.
_CUTS = [re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\n(?=\S)", re.DOTALL)]


class BinaryFileError(ConfigError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is not UTF-8 text (it has NUL bytes). "
            "Unpack it if it is compressed, or save it as UTF-8."
        )


@dataclass(frozen=True, slots=True)
class Block:
    text: str
    starts_document: bool


def read_blocks(
    source: Source, fields: tuple[str, ...], on_read: Callable[[int], object]
) -> Iterator[Block]:
    """Yields the blocks of each document in a file.

    A text file is one document. In JSON records, each string under one of `fields` is one.
    `on_read` is told how many bytes of the file have been read so far.
    """
    path = source.path
    suffix = path.suffix.lower()
    # Data sets often call their lines .json, but in a folder of code such a file is source text.
    has_records = suffix in _JSON_LINES_SUFFIXES or (suffix == ".json" and source.is_named)
    try:
        with path.open("rb") as raw, _decoding(raw, path) as file:
            blocks: Iterator[Block]
            if has_records:
                texts = json_texts(file, path, fields)
                blocks = (block for text in texts for block in into_blocks(_slices(text)))
            else:
                blocks = into_blocks(iter(partial(file.read, BLOCK_CHARACTERS), ""))
            for block in blocks:
                yield block
                on_read(raw.tell())
    except OSError as error:
        raise ConfigError(f"Could not read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 ({error.reason}): save it as UTF-8.") from error


def into_blocks(parts: Iterable[str]) -> Iterator[Block]:
    """Cuts one document afresh, at places where a cut changes no token if there are any."""
    pending = ""
    is_first = True
    for part in parts:
        pending += part
        while len(pending) > BLOCK_CHARACTERS:
            end = _block_end(pending)
            yield Block(pending[:end], is_first)
            pending = pending[end:]
            is_first = False
    if pending:
        yield Block(pending, is_first)


def _block_end(text: str) -> int:
    for pattern in _CUTS:
        if match := pattern.match(text, 0, BLOCK_CHARACTERS):
            return match.end()
    return BLOCK_CHARACTERS


def _slices(text: str) -> Iterator[str]:
    for start in range(0, len(text), BLOCK_CHARACTERS):
        yield text[start : start + BLOCK_CHARACTERS]


def _decoding(raw: io.BufferedReader, path: Path) -> io.TextIOWrapper:
    """Returns the file as text whose lines end in a bare \\n, as a model writes them."""
    start = raw.read(_SNIFFED_BYTES)
    raw.seek(0)
    encoding = json.detect_encoding(start)
    # A byte order in the name was inferred from NULs alone, which an array of numbers has too.
    if encoding.endswith(("-le", "-be")) or "\0" in start.decode(encoding, errors="ignore"):
        raise BinaryFileError(path)
    return io.TextIOWrapper(raw, encoding)
