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
    revision = _revision(path)
    with replacing(path) as scratch, scratch.open("w+b") as file, ExitStack() as stack:
        if append and revision:
            earlier = stack.enter_context(layout.open_file(path))
            writer = Writer.continuing(file, earlier, path, tokenizer.vocabulary)
        else:
            stamp = Stamp.of(tokenizer.vocabulary, _printable(tokenizer.path.name))
            writer = Writer(file, stamp)
        tokens_before = writer.tokens
        documents_before = writer.documents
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
        if _revision(path) != revision:
            raise SpectuneError(f"Something else wrote {path} meanwhile, and was left alone.")
    return Built(
        summary=summary,
        added_tokens=summary.tokens - tokens_before,
        added_documents=summary.documents - documents_before,
        binary_files=reader.binary_files,
    )


class _Reader:
    def __init__(self, fields: tuple[str, ...], skip: Skip) -> None:
        self._fields = fields
        self._skip = skip
        self.binary_files = 0

    def blocks(self, sources: Sequence[Source]) -> Iterator[Block]:
        total_bytes = sum(source.size_bytes for source in sources)
        done_bytes = 0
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
            elif has_begun:
                self._skip(f"{error} What came before that was kept.")
            else:
                self._skip(str(error))


def _tokenize(
    blocks: Iterable[Block], tokenizer: Tokenizer, threads: int
) -> Iterator[tuple[NDArray[np.int32], bool]]:
    """Yields each block's tokens in order. Unlike `Executor.map`, it never reads far ahead."""

    def tokenize_batch(batch: list[Block]) -> Tokenized:
        tokenized: Tokenized = []
        for block in batch:
            tokenize = tokenizer.tokenize if block.starts_document else tokenizer.tokenize_within
            tokenized.append((tokenize(block.text), block.starts_document))
        return tokenized

    waiting: deque[Future[Tokenized]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for batch in _batches(blocks):
            waiting.append(pool.submit(tokenize_batch, batch))
            if len(waiting) > 2 * threads:
                yield from waiting.popleft().result()
        for future in waiting:
            yield from future.result()


def _batches(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    batch = []
    characters = 0
    for block in blocks:
        batch.append(block)
        characters += len(block.text)
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    yield batch


def _revision(path: Path) -> tuple[int, int] | None:
    """Returns a value that changes whenever the file does, or None if there is no file.

    It is compared so that two builds at once cannot lose one's additions.
    """
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


def _redraw_seconds() -> float:
    """Returns how often to redraw a progress bar: seldom for a log, which keeps every drawing."""
    return 0.1 if sys.stderr.isatty() else 10


def _printable(name: str) -> str:
    return name.encode(errors="replace").decode()
