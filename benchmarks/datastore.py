"""Measures a datastore's build over real sources, and its memory and lookups over synthetic ids.

Run it with `.venv/bin/python benchmarks/datastore.py`. It needs 1 GB in the temporary folder.
Times are this process's CPU time, on one thread.
"""

import multiprocessing
import resource
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from spectune.runtime.backends.llama.model.tokenizer import Tokenizer
from spectune.runtime.drafters.datastore import MAX_MATCH_TOKENS, Datastore
from spectune.runtime.drafters.datastore.stamp import Stamp
from spectune.runtime.drafters.datastore.writer import Writer
from spectune.tuner.config import DEFAULT_DRAFT
from spectune.tuner.loading.hub.pull import pull
from spectune.tuner.tools.datastore.build import build
from spectune.tuner.tools.datastore.documents import into_blocks
from spectune.tuner.tools.datastore.walk import Selection, find_sources
from spectune.tuner.util.files import default_cache_dir

VOCABULARY = 2**18
DOCUMENT_TOKENS = 10_000
LOOKUPS = 2000
WALKED_NODES = 64


@click.command()
@click.option("--tokens", default=10_000_000, help="Of sources. Ten times as many are synthetic.")
@click.option("--only", type=click.Choice(["sources", "synthetic"]))
def main(tokens: int, only: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if only != "synthetic":
            measure_sources(Path(folder, "sources.store"), tokens)
        if only != "sources":
            for scale in 1, 3, 10:
                measure_synthetic(Path(folder, "synthetic.store"), scale * tokens)


def measure_sources(path: Path, wanted_tokens: int) -> None:
    tokenizer = Tokenizer(pull(DEFAULT_DRAFT, default_cache_dir()))
    folders = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")]
    installed = find_sources(folders, Selection(("*.py",), ("site-packages/",), False), print)
    sources, tokens, tokenizing_seconds = [], 0, 0.0
    for source in installed:
        try:
            blocks = list(into_blocks([source.path.read_text(encoding="utf-8")]))
        except UnicodeError:
            continue
        start = time.process_time()
        tokens += sum(len(tokenizer.tokenize(block.text)) for block in blocks)
        tokenizing_seconds += time.process_time() - start
        sources.append(source)
        if tokens >= wanted_tokens:
            break
    start, wall_start = time.process_time(), time.perf_counter()
    tokens = build(path, sources, tokenizer, print).summary.tokens
    seconds, wall_seconds = time.process_time() - start, time.perf_counter() - wall_start
    print(
        f"{tokens:,} tokens in {len(sources):,} Python files: tokenizing alone "
        f"{tokenizing_seconds:.1f} s, the whole build {seconds:.1f} s "
        f"({seconds / tokenizing_seconds:.2f}×; {wall_seconds:.1f} s by the clock), "
        f"{path.stat().st_size / tokens:.2f} bytes a token"
    )
    unseen = tokenizer.tokenize(Path(__file__).read_text(encoding="utf-8")).tolist()
    ends = range(1, min(len(unseen), LOOKUPS))
    measure_lookups(Datastore.open(path), "unseen code", [unseen[:end] for end in ends])


def measure_synthetic(path: Path, tokens: int) -> None:
    # In a fresh process, whose peak is then the build's alone.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, peak_bytes = pool.submit(write_synthetic, path, tokens).result()
    start = time.process_time()
    store = Datastore.open(path)
    print(
        f"{tokens:,} synthetic ids in {len(store.summary.chunk_positions)} chunks: built in "
        f"{seconds:.1f} s with a peak of {peak_bytes / 2**20:.0f} MiB, "
        f"{store.file_bytes / tokens:.2f} bytes a token, "
        f"checked and opened in {time.process_time() - start:.2f} s"
    )
    ends = range(MAX_MATCH_TOKENS, MAX_MATCH_TOKENS + LOOKUPS)
    for name, seed in ("unseen ids", 1), ("quoted ids", 0):
        ids = next(synthetic(seed)).tolist()
        measure_lookups(store, name, [ids[end - MAX_MATCH_TOKENS : end] for end in ends])
    # The worst case: a suffix with so many uses that the most allowed are read, from every chunk.
    measure_lookups(store, "commonest ids", [[VOCABULARY - 1 - at % 200] for at in range(LOOKUPS)])


def write_synthetic(path: Path, tokens: int) -> tuple[float, int]:
    start, documents = time.process_time(), synthetic(0)
    with path.open("w+b") as file:
        writer = Writer(file, Stamp(model="synthetic", size=VOCABULARY, digest=""))
        while writer.tokens < tokens:
            writer.add(next(documents))
            writer.end_document()
        writer.finish()
    return time.process_time() - start, peak_resident_bytes()


def peak_resident_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss starts from the parent's.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def synthetic(seed: int) -> Iterator[NDArray[np.int64]]:
    """Documents of ids that follow Zipf's law, with the highest id the commonest."""
    random = np.random.default_rng(seed)
    while True:
        yield VOCABULARY - (VOCABULARY ** random.random(DOCUMENT_TOKENS)).astype(np.int64)


def measure_lookups(store: Datastore, name: str, suffixes: list[list[int]]) -> None:
    lookups, walks = [], []
    for suffix in suffixes:
        start = time.process_time()
        if root := store.lookup(suffix):
            root.likeliest(8)
        looked_up = time.process_time()
        nodes = [root] if root else []
        for node in nodes:
            for token, _ in node.likeliest(4):
                if len(nodes) < WALKED_NODES and (child := node.child(token)):
                    nodes.append(child)
        lookups.append(looked_up - start)
        walks.append(time.process_time() - looked_up)
    median, slow = np.percentile(lookups, [50, 99]) * 1e3
    print(
        f"  {name}: a lookup with its likeliest tokens {median:.3f} ms (median), {slow:.3f} ms "
        f"(99th percentile); then up to {WALKED_NODES} nodes {np.mean(walks) * 1e3:.3f} ms (mean)"
    )


if __name__ == "__main__":
    main()
