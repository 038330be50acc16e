"""The files under --slot-save-path, and their size limit. Most methods wait for the disk.

NAME                               saved by name, with no key
key-DIGEST/NAME                    saved by name, with that key
spectune-1/catalog.sqlite
spectune-1/DIGEST/HASH.block       that key's conversations, which are found by their tokens
spectune-1/DIGEST/HASH.conversation
"""

import sqlite3
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import structlog

from spectune.runtime.errors import ConfigError
from spectune.tuner.conversations.archive import DAMAGE, ArchiveReader
from spectune.tuner.conversations.catalog import Catalog, listed_bytes

CACHE = "spectune-1"
PRIVATE_FOLDER = 0o700
_MAX_KNOWN_FILES = 4096

_log = structlog.get_logger()


class FolderFullError(OSError):
    pass


class Folder:
    def __init__(self, root: Path, limit_bytes: float) -> None:
        self.root = root
        self.limit_bytes = limit_bytes
        self.catalog = Catalog(root / CACHE / "catalog.sqlite")
        self._known: OrderedDict[str, None] = OrderedDict()
        self._lock = threading.Lock()
        self._rebuilding = threading.Lock()
        try:
            root.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            self._open_catalog()
            self.make_room(0)
        except FolderFullError as error:
            _log.warning("no conversation can be saved", reason=str(error))
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"Could not use {root} for --slot-save-path: {error}.") from error

    def is_known(self, name: str) -> bool:
        """Says at once whether the file was read or written lately, and not removed since."""
        return name in self._known

    def remember(self, name: str) -> None:
        with self._lock:
            self._known[name] = None
            if len(self._known) > _MAX_KNOWN_FILES:
                self._known.popitem(last=False)

    def forget(self, name: str) -> None:
        with self._lock:
            self._known.pop(name, None)

    def rebuild_catalog(self, reason: str) -> None:
        _log.warning("rebuilding the catalog of saved conversations", reason=reason)
        with self._rebuilding:
            self._known.clear()
            self.catalog.path.unlink(missing_ok=True)
            self._create_catalog()

    def make_room(self, size_bytes: int) -> None:
        """Evicts the files that were used longest ago, until so many more bytes fit."""
        if self.catalog.total_bytes() + size_bytes <= self.limit_bytes:
            return
        named_bytes = self._named_bytes()
        if named_bytes + size_bytes > self.limit_bytes:
            raise FolderFullError(
                f"{size_bytes} bytes do not fit in --cache-disk, beside the {named_bytes} of the "
                "files that were saved by name"
            )
        excess_bytes = self.catalog.total_bytes() + size_bytes - self.limit_bytes
        while excess_bytes > 0 and (oldest := self.catalog.oldest()):
            name, file_bytes = oldest
            self.remove(name)
            excess_bytes -= file_bytes

    @contextmanager
    def writing(self, name: str, size_bytes: int) -> Iterator[Path]:
        """Yields a private file, which takes that name if the block succeeds."""
        self.make_room(size_bytes)
        self.catalog.add_file(name, size_bytes, time.time_ns())
        path = self.root / name
        try:
            path.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
            _unfinished(path).touch(0o600)
            yield _unfinished(path)
            _unfinished(path).replace(path)
        except BaseException:
            self.remove(name)
            raise

    def remove(self, name: str) -> None:
        self.forget(name)
        self.catalog.remove_text(name)
        path = self.root / name
        _unfinished(path).unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        self.catalog.remove_file(name)

    def _open_catalog(self) -> None:
        if not self.catalog.path.exists():
            self._create_catalog()
        try:
            self.catalog.check()
        except sqlite3.Error as error:
            if not is_damage(error):
                raise
            self.rebuild_catalog(str(error))

    def _create_catalog(self) -> None:
        self.catalog.path.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        self.catalog.create()
        for path in (self.root / CACHE).glob("*/*"):
            self._list_again(path)

    def _named_bytes(self) -> int:
        """Those files are the user's, who may have deleted some."""
        total_bytes = 0
        for name, size_bytes in self.catalog.permanent().items():
            if (self.root / name).exists():
                total_bytes += size_bytes
            else:
                self.catalog.remove_file(name)
        return total_bytes

    def _list_again(self, path: Path) -> None:
        name = str(path.relative_to(self.root))
        status = path.stat()
        size_bytes = status.st_size
        if path.suffix == ".conversation":
            with suppress(*DAMAGE), ArchiveReader(path) as archive:
                tokens = archive.tokens()
                self.catalog.add_text(name, archive.manifest().scope, tokens)
                size_bytes += listed_bytes(tokens)
        self.catalog.add_file(name, size_bytes, status.st_mtime_ns)


def is_damage(error: sqlite3.Error) -> bool:
    """Tells a catalog that must be made again from one that is only busy, or on a full disk."""
    damaged = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN)
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)  # Python's own have none.
    return code & 0xFF in (sqlite3.SQLITE_ERROR, *damaged)


def _unfinished(path: Path) -> Path:
    return path.with_name(f"{path.name}.part")
