"""Examples on disk, a minute's worth a file, so that training can stop and go on."""

import time
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import structlog

from spectune.runtime.drafters.learned.file import Origin, read_arrays, write_arrays
from spectune.tuner.training.examples import Example
from spectune.tuner.util.files import replacing

MOST_BYTES = 2**32
"""Training holds the hidden states in RAM. Beyond so many bytes, the oldest files are left out."""

_log = structlog.get_logger()


class Dataset:
    """Keeps one model's examples, in a folder for each source of text."""

    def __init__(self, folder: Path, origin: Origin) -> None:
        self._folder = folder
        self._origin = origin

    def put(self, source: str, examples: list[Example]) -> None:
        if not examples:
            return
        arrays = {
            name: np.concatenate([getattr(example, name) for example in examples])
            for name in Example._fields
        }
        sizes = [(len(example.tokens), len(example.states)) for example in examples]
        arrays["sizes"] = np.array(sizes)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # A corpus can be read back.
        path = self._folder / source / f"{time.time_ns()}.npz"
        with replacing(path) as scratch, scratch.open("wb") as file:
            write_arrays(file, self._origin, arrays)

    def examples(self, sources: Iterable[str]) -> list[Example]:
        paths = [path for source in sources for path in (self._folder / source).glob("*.npz")]
        newest_first = sorted(paths, key=lambda path: path.name, reverse=True)
        examples: list[Example] = []
        total_bytes = 0
        for path in newest_first:
            total_bytes += path.stat().st_size
            if total_bytes > MOST_BYTES:
                break
            try:
                examples += list(self._read(path))
            except (ValueError, KeyError) as error:
                _log.warning("leaving out a file of lessons", path=str(path), reason=str(error))
        return examples

    def _read(self, path: Path) -> Iterator[Example]:
        header_json, arrays = read_arrays(path)
        origin = Origin.model_validate_json(header_json)
        if origin.fingerprint != self._origin.fingerprint or origin.taps != self._origin.taps:
            raise ValueError(f"they are of another model, {origin.model}")
        bounds = [(0, 0), *arrays["sizes"].cumsum(axis=0)]
        for (token_start, row_start), (token_end, row_end) in pairwise(bounds):
            yield Example(
                tokens=arrays["tokens"][token_start:token_end],
                states=arrays["states"][row_start:row_end],
                choices=arrays["choices"][row_start:row_end],
                shares=arrays["shares"][row_start:row_end],
            )
