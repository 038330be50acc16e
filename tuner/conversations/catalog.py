"""The folder's index, in SQLite: each file's size and last use, and each conversation's tokens.

So a lookup takes a few reads however many conversations there are, and none is kept in memory.
Several threads and daemons may use it. A file is listed before it is written and until it is gone.
Its text is listed only while the file is whole, so after a kill no lookup finds a missing file.
"""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from spectune.tuner.conversations.archive import pack_tokens, unpack_tokens

_SCHEMA = """
CREATE TABLE IF NOT EXISTS files (
    name TEXT PRIMARY KEY, bytes INTEGER NOT NULL, used_at INTEGER
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS files_by_use ON files (used_at);
CREATE TABLE IF NOT EXISTS texts (
    scope TEXT, tokens BLOB, name TEXT NOT NULL, PRIMARY KEY (scope, tokens)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS texts_by_name ON texts (name);
"""
_NEIGHBOURS = 2
_TOKEN_COPIES = 2
"""The table has one, and its index another."""


class Listed(NamedTuple):
    name: str
    tokens: list[int]


def listed_bytes(tokens: list[int]) -> int:
    """Returns about how much a conversation's text adds to the catalog's own file."""
    return _TOKEN_COPIES * len(pack_tokens(tokens))


class Catalog:
    """A name is a path within the folder. A file that has no time of use is never evicted."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def create(self) -> None:
        self.path.touch(0o600)
        with self._transaction() as database:
            database.executescript(_SCHEMA)

    def check(self) -> None:
        """Raises if the tables cannot be read. It looks only at their first pages."""
        self.oldest()
        self.neighbours("", [])

    def add_file(self, name: str, size_bytes: int, used_at: int | None) -> None:
        with self._transaction() as database:
            database.execute("REPLACE INTO files VALUES (?, ?, ?)", (name, size_bytes, used_at))

    def add_text(self, name: str, scope: str, tokens: list[int]) -> None:
        with self._transaction() as database:
            row = (scope, pack_tokens(tokens), name)
            database.execute("REPLACE INTO texts VALUES (?, ?, ?)", row)

    def remove_text(self, name: str) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM texts WHERE name = ?", (name,))

    def remove_file(self, name: str) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM files WHERE name = ?", (name,))

    def touch(self, names: list[str]) -> list[str]:
        """Marks the files as used, so that the last is evicted first. Returns any not listed."""
        now = time.time_ns()
        update = "UPDATE files SET used_at = ? WHERE name = ?"
        with self._transaction() as database:
            return [
                name
                for place, name in enumerate(names)
                if not database.execute(update, (now - place, name)).rowcount
            ]

    def neighbours(self, scope: str, tokens: list[int]) -> list[Listed]:
        """Returns the texts that sort next to these tokens, which share most of their start."""
        select = "SELECT name, tokens FROM texts WHERE scope = ? AND tokens"
        values = (scope, pack_tokens(tokens), _NEIGHBOURS)
        with self._transaction() as database:
            rows = database.execute(
                f"{select} <= ? ORDER BY tokens DESC LIMIT ?", values
            ).fetchall()
            rows += database.execute(f"{select} > ? ORDER BY tokens LIMIT ?", values).fetchall()
        return [Listed(name, unpack_tokens(packed)) for name, packed in rows]

    def total_bytes(self) -> int:
        with self._transaction() as database:
            return int(database.execute("SELECT total(bytes) FROM files").fetchone()[0])

    def oldest(self) -> tuple[str, int] | None:
        """Returns the name and the size of the file to evict next."""
        select = "SELECT name, bytes FROM files WHERE used_at IS NOT NULL ORDER BY used_at LIMIT 1"
        with self._transaction() as database:
            row: tuple[str, int] | None = database.execute(select).fetchone()
        return row

    def permanent(self) -> dict[str, int]:
        """Returns the size of each file that is never evicted."""
        with self._transaction() as database:
            return dict(database.execute("SELECT name, bytes FROM files WHERE used_at IS NULL"))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        uri = f"{self.path.absolute().as_uri()}?mode=rw"
        with closing(sqlite3.connect(uri, uri=True)) as database, database:
            # A kill cannot damage it even so, and after a power cut it can be rebuilt.
            database.execute("PRAGMA synchronous = OFF")
            yield database
