"""Where things are kept, and how they are written."""

import errno
import fcntl
import glob
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

_scratch_files: set[Path] = set()


def default_state_dir() -> Path:
    return _from_systemd("STATE_DIRECTORY") or platformdirs.user_state_path("spectune")


def default_cache_dir() -> Path:
    return _from_systemd("CACHE_DIRECTORY") or platformdirs.user_cache_path("spectune")


def credential(name: str) -> Path | None:
    """Returns the file that systemd's `LoadCredential` made, or the unit's newer copy of it."""
    if not _from_systemd("CREDENTIALS_DIRECTORY"):
        return None
    for variable in "RUNTIME_DIRECTORY", "CREDENTIALS_DIRECTORY":
        folder = _from_systemd(variable)
        if folder and (folder / name).exists():
            return folder / name
    return None


def check_writable(path: Path, *, is_folder: bool) -> None:
    """Raises what making or writing it would, but makes nothing. A folder's parents may be new."""
    nearest = path
    while not nearest.exists() and (is_folder or nearest == path):
        nearest = nearest.parent
    needs_folder = is_folder or nearest != path
    if stat.S_ISDIR(nearest.stat().st_mode) != needs_folder:
        code = errno.ENOTDIR if needs_folder else errno.EISDIR
        raise OSError(code, os.strerror(code))
    if not os.access(nearest, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def _from_systemd(variable: str) -> Path | None:
    first = os.environ.get(variable, "").partition(":")[0]
    return Path(first) if first else None


@contextmanager
def scratch_beside(path: Path, *, is_private: bool = True) -> Iterator[Path]:
    """Yields an empty scratch file in the path's folder.

    It is removed when the block ends or, after a kill, when the next such block begins.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    _discard_abandoned(path)
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    _scratch_files.add(scratch)
    try:
        scratch.touch(0o600 if is_private else 0o666, exist_ok=False)
        with scratch.open("r+b") as claim:
            with suppress(OSError):  # Where there are no locks, nothing is taken for abandoned.
                fcntl.flock(claim, fcntl.LOCK_EX)
            yield scratch
    finally:
        _scratch_files.remove(scratch)
        with suppress(OSError):
            scratch.unlink()


def _discard_abandoned(path: Path) -> None:
    """Removes the path's scratch files that have no writer.

    A lock ends with its process, so those are the ones that can be locked.
    """
    for scratch in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}.part"):
        with suppress(OSError), scratch.open("r+b") as claim:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            scratch.unlink()


def discard_scratch_files() -> None:
    """Removes the scratch files of a process that will exit without unwinding its threads."""
    for scratch in list(_scratch_files):
        scratch.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path, *, is_private: bool = True) -> Iterator[Path]:
    """Yields a scratch file that becomes `path` if the block succeeds.

    Only its owner may read a new file that is private. One that is replaced keeps its permissions.
    """
    with scratch_beside(path, is_private=is_private) as scratch:
        yield scratch
        _sync(scratch)
        with suppress(FileNotFoundError):
            _copy_permissions(path.stat(), scratch)
        scratch.replace(path)
    with suppress(OSError):  # The new name outlives a power cut, where a folder can be synced.
        _sync(path.parent)


def _copy_permissions(old: os.stat_result, path: Path) -> None:
    mode = stat.S_IMODE(old.st_mode)
    is_root = os.geteuid() == 0
    owner = old.st_uid if is_root else -1  # -1 leaves the owner as it is.
    try:
        os.chown(path, owner, old.st_gid)
    except OSError:  # What was meant for the old group is not given to another.
        mode &= ~stat.S_IRWXG
    with suppress(PermissionError):  # Some file systems have no modes.
        path.chmod(mode)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str, *, is_private: bool = True) -> None:
    with replacing(path, is_private=is_private) as scratch:
        scratch.write_text(text, encoding="utf-8")
