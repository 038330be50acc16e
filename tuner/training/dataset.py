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
"""Of states, which training holds in RAM. Beyond this the oldest files are left out."""

_log = structlog.get_logger()


class Dataset:
    """One model's examples, in a folder for each source of text."""

    def __init__(self, folder: Path, origin: Origin) -> None:
        self._folder = folder
        self._origin = origin

    def put(self, source: str, examples: list[Example]) -> None:
        if not examples:
            return
        arrays = dict(
            zip(Example._fields, map(np.concatenate, zip(*examples, strict=True)), strict=True)
        )
        arrays["sizes"] = np.array([(len(each.tokens), len(each.states)) for each in examples])
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # A corpus can be read back.
        with (
            replacing(self._folder / source / f"{time.time_ns()}.npz") as scratch,
            scratch.open("wb") as file,
        ):
            write_arrays(file, self._origin, arrays)

    def examples(self, sources: Iterable[str]) -> list[Example]:
        found, size = list[Example](), 0
        paths = [path for source in sources for path in (self._folder / source).glob("*.npz")]
        for path in sorted(paths, key=lambda path: path.name, reverse=True):
            if (size := size + path.stat().st_size) > MOST_BYTES:
                break
            try:
                found += list(self._read(path))
            except (ValueError, KeyError) as error:
                _log.warning("leaving out a file of lessons", path=str(path), reason=str(error))
        return found

    def _read(self, path: Path) -> Iterator[Example]:
        text, arrays = read_arrays(path)
        origin = Origin.model_validate_json(text)
        if (origin.fingerprint, origin.taps) != (self._origin.fingerprint, self._origin.taps):
            raise ValueError(f"they are of another model, {origin.model}")
        for (token, row), (token_end, row_end) in pairwise(
            [(0, 0), *arrays["sizes"].cumsum(axis=0)]
        ):
            outputs = (arrays[name][row:row_end] for name in Example._fields[1:])
            yield Example(arrays["tokens"][token:token_end], *outputs)
