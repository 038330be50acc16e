"""The files under the state folder that hold what was learned, one for each set-up."""

import errno
import json
import time
from pathlib import Path

import structlog

from spectune.runtime.errors import ConfigError, SpectuneError
from spectune.tuner.files import write_atomically
from spectune.tuner.reading import parse_json, read_text
from spectune.tuner.snapshot import STATE_VERSION, State

_log = structlog.get_logger()


class NewerStateError(SpectuneError):
    pass


class StateFile:
    def __init__(self, state_dir: Path, key: str) -> None:
        self.path = state_dir / f"tuner-{key}.json"
        self._refusal: str | None = None

    def load(self) -> State | None:
        """A file that cannot be used is never overwritten: it is set aside, or left alone."""
        try:
            if self.path.exists():
                return self._load()
        except (OSError, NewerStateError) as error:
            self._refusal = str(error)
            _log.warning("starting cold, and not saving", reason=self._refusal)
        return None

    def save(self, state: State) -> None:
        if self._refusal:
            raise OSError(errno.EPERM, self._refusal)
        write_atomically(self.path, state.model_dump_json())

    def _load(self) -> State | None:
        self.path.open("rb").close()  # Unreadable is not damaged.
        try:
            return read_state(self.path)
        except ConfigError as error:
            aside = self.path.rename(self.path.with_suffix(f".damaged-{time.time_ns()}"))
            _log.warning("starting cold: set damaged state aside", to=str(aside), reason=str(error))
            return None


def read_state(path: Path) -> State:
    text = read_text(path)
    try:
        return parse_json(State, text, str(path))
    except ConfigError:
        if (version := _version(text)) > STATE_VERSION:
            raise NewerStateError(
                f"{path} has format {version}, and this spectune reads up to {STATE_VERSION}. "
                "Upgrade spectune, or use another --state-dir."
            ) from None
        raise


def newest_state(state_dir: Path) -> State | None:
    """The last one saved that can be read."""
    paths = sorted(state_dir.glob("tuner-*.json"), key=lambda path: path.stat().st_mtime_ns)
    for path in reversed(paths):
        try:
            return read_state(path)
        except SpectuneError as error:
            _log.warning("skipping a state file", reason=str(error))
    return None


def _version(text: str) -> int:
    try:
        return int(json.loads(text)["version"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return 0
