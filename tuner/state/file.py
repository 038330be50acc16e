"""The files under the state folder that hold what was learned, one for each set-up."""

import errno
import json
import time
from collections.abc import Iterator
from pathlib import Path

import structlog
from filelock import FileLock

from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.tuner.state.format import STATE_VERSION, State
from spectune.tuner.util.files import write_atomically
from spectune.tuner.util.reading import parse_json, read_text

_LOCK_SECONDS = 10
"""A save takes milliseconds. A daemon that holds the lock this long has been suspended."""

_log = structlog.get_logger()


class NewerStateError(SpectuneError):
    pass


class StateFile:
    """A file that cannot be used is never overwritten: it is set aside, or left alone."""

    def __init__(self, state_dir: Path, key: str) -> None:
        self.path = state_dir / f"tuner-{key}.json"
        self._lock = FileLock(state_dir / ".lock", timeout=_LOCK_SECONDS)
        self._refusal: str | None = None
        self._known_content: bytes | None = None
        """What the file held when it was last read or written here."""

    def load(self) -> State | None:
        try:
            if not self.path.exists():
                return None
            try:
                return self._read()
            except ConfigError:
                with self._lock:
                    return self._read_or_set_aside()
        except (OSError, NewerStateError) as error:
            self._refusal = str(error)
            _log.warning("starting cold, and not saving", reason=self._refusal)
            return None

    def save(self, state: State) -> None:
        """Another daemon may share the folder, so the file is looked at again, under a lock."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock:
            if self.path.exists():
                self._check_replaceable()
            text = state.model_dump_json()
            write_atomically(self.path, text, is_private=False)
            self._known_content = text.encode()
            self._refusal = None

    def set_aside(self, reason: str) -> None:
        aside = self.path.rename(self.path.with_suffix(f".damaged-{time.time_ns()}"))
        _log.warning("set damaged state aside", to=str(aside), reason=reason)

    def _check_replaceable(self) -> None:
        if self._refusal:  # Even if it can be read now: it knows more than a cold start does.
            raise OSError(errno.EPERM, self._refusal)
        try:
            has_changed = self.path.read_bytes() != self._known_content
            if has_changed and self._read_or_set_aside():
                _log.warning(
                    "another daemon saves to this file, and the last to save wins: "
                    "give each its own --state-dir",
                    path=str(self.path),
                )
        except NewerStateError as error:
            raise OSError(errno.EPERM, str(error)) from None

    def _read(self) -> State:
        content = self.path.read_bytes()  # An OSError: unreadable is not damaged.
        state = read_state(self.path)
        self._known_content = content
        return state

    def _read_or_set_aside(self) -> State | None:
        try:
            return self._read()
        except FileNotFoundError:  # Another daemon has set it aside.
            return None
        except ConfigError as error:
            self.set_aside(str(error))
            return None


def read_state(path: Path) -> State:
    text = read_text(path)
    try:
        return parse_json(State, text, str(path))
    except ConfigError:
        version = _version(text)
        if version > STATE_VERSION:
            raise NewerStateError(
                f"{path} has format {version}, and this spectune reads up to {STATE_VERSION}. "
                "Upgrade spectune, or use another --state-dir."
            ) from None
        raise


def saved_states(state_dir: Path) -> Iterator[tuple[Path, State]]:
    """Yields the state files that can be read, the last one saved first."""
    paths = sorted(state_dir.glob("tuner-*.json"), key=lambda path: path.stat().st_mtime_ns)
    for path in reversed(paths):
        try:
            yield path, read_state(path)
        except SpectuneError as error:
            _log.warning("skipping a state file", reason=str(error))


def _version(text: str) -> int:
    try:
        return int(json.loads(text)["version"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return 0
