"""Tokenizes files into a datastore, which appears whole or not at all."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from spectune.runtime.backends.llama.model.tokenizer import Tokenizer
from spectune.runtime.drafters.datastore import layout
from spectune.runtime.drafters.datastore.stamp import Stamp
from spectune.runtime.drafters.datastore.writer import Writer
from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.tuner.tools.datastore.documents import (
    DEFAULT_FIELDS,
    BinaryFileError,
    Block,
    read_blocks,
)
from spectune.tuner.tools.datastore.walk import Skip, Source
from spectune.tuner.util.files import replacing

_BATCH_CHARACTERS = 2**17
"""Enough work that handing it to a thread costs nothing beside it."""

Tokenized = list[tuple[NDArray[np.int32], bool]]
"""Each block's tokens, and whether they start a document."""


@dataclass(frozen=True, slots=True)
class Built:
    summary: layout.Summary
    added_tokens: int
    added_documents: int
    binary_files: int


def build(
    path: Path,
    sources: Sequence[Source],
    tokenizer: Tokenizer,
    skip: Skip,
    *,
    fields: tuple[str, ...] = DEFAULT_FIELDS,
    threads: int = 1,
    append: bool = False,
) -> Built:
    edition = _edition(path)
    with replacing(path) as scratch, scratch.open("w+b") as file, ExitStack() as stack:
        if append and edition:
            earlier = stack.enter_context(layout.open_file(path))
            writer = Writer.continuing(file, earlier, path, tokenizer.vocabulary)
        else:
            writer = Writer(file, Stamp.of(tokenizer.vocabulary, _printable(tokenizer.path.name)))
        tokens_before, documents_before = writer.tokens, writer.documents
        reader = _Reader(fields, skip)
        for tokens, starts_document in _tokenize(reader.blocks(sources), tokenizer, threads):
            if starts_document:
                writer.end_document()
            writer.add(tokens)
        if writer.tokens == tokens_before:
            raise ConfigError(
                f"Found no text, so {path} was not written. In a folder, files that are hidden, "
                "binary, linked or ignored are left out: see --no-ignore and --include."
            )
        summary = writer.finish(
            partial(tqdm, desc="Sorting", unit="chunk", mininterval=_redraw_seconds())
        )
        if _edition(path) != edition:
            raise SpectuneError(f"Something else wrote {path} meanwhile, and was left alone.")
    added = summary.tokens - tokens_before, summary.documents - documents_before
    return Built(summary, *added, reader.binary_files)


class _Reader:
    def __init__(self, fields: tuple[str, ...], skip: Skip) -> None:
        self._fields = fields
        self._skip = skip
        self.binary_files = 0

    def blocks(self, sources: Sequence[Source]) -> Iterator[Block]:
        total_bytes, done_bytes = sum(source.size_bytes for source in sources), 0
        bar = tqdm(
            total=total_bytes,
            desc="Tokenizing",
            unit="B",
            unit_scale=True,
            mininterval=_redraw_seconds(),
        )
        with bar:

            def on_read(read_bytes: int) -> None:
                bar.update(done_bytes + read_bytes - bar.n)

            for source in sources:
                yield from self._read(source, on_read)
                on_read(source.size_bytes)
                done_bytes += source.size_bytes

    def _read(self, source: Source, on_read: Callable[[int], None]) -> Iterator[Block]:
        has_begun = False
        try:
            for block in read_blocks(source, self._fields, on_read):
                has_begun = True
                yield block
        except ConfigError as error:
            if source.is_named:
                raise
            if isinstance(error, BinaryFileError):
                self.binary_files += 1
            else:
                self._skip(f"{error} What came before that was kept." if has_begun else str(error))


def _tokenize(
    blocks: Iterable[Block], tokenizer: Tokenizer, threads: int
) -> Iterator[tuple[NDArray[np.int32], bool]]:
    """In order, and never reading far ahead, as `Executor.map` would."""

    def work(batch: list[Block]) -> Tokenized:
        return [
            (tokenizer.tokenize(block.text), True)
            if block.starts_document
            else (tokenizer.tokenize_within(block.text), False)
            for block in batch
        ]

    waiting: deque[Future[Tokenized]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for batch in _batches(blocks):
            waiting.append(pool.submit(work, batch))
            if len(waiting) > 2 * threads:
                yield from waiting.popleft().result()
        for future in waiting:
            yield from future.result()


def _batches(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    batch, characters = [], 0
    for block in blocks:
        batch.append(block)
        characters += len(block.text)
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def _edition(path: Path) -> tuple[int, int] | None:
    """Changes whenever the file does, so that two builds at once cannot lose one's additions."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


def _redraw_seconds() -> float:
    """A log keeps every drawing of a progress bar."""
    return 0.1 if sys.stderr.isatty() else 10


def _printable(name: str) -> str:
    return name.encode(errors="replace").decode()
