"""Where things are kept, and how they are written."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

_scratch_files: set[Path] = set()


def default_state_dir() -> Path:
    return _from_systemd("STATE_DIRECTORY") or platformdirs.user_state_path("spectune")


def default_cache_dir() -> Path:
    return _from_systemd("CACHE_DIRECTORY") or platformdirs.user_cache_path("spectune")


def _from_systemd(variable: str) -> Path | None:
    first = os.environ.get(variable, "").partition(":")[0]
    return Path(first) if first else None


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A name for a file that is gone when the block ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    _scratch_files.add(scratch)
    try:
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)
        _scratch_files.remove(scratch)


def discard_scratch_files() -> None:
    """For a process that is about to exit without unwinding its other threads."""
    for scratch in list(_scratch_files):
        scratch.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch file that becomes `path` if the block succeeds."""
    with scratch_beside(path) as scratch:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
