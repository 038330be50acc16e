"""Reads a TOML file of settings, in which every spelling of a flag is a key."""

import difflib
import tomllib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from spectune.runtime.errors import ConfigError
from spectune.tuner.config import Config
from spectune.tuner.config.fields import expand_home, split_commas
from spectune.tuner.config.llama_flags import SYNONYMS, Synonym
from spectune.tuner.config.llama_rules import RULES, Rule
from spectune.tuner.config.reference import is_address
from spectune.tuner.config.spellings import holds, spellings
from spectune.tuner.util.reading import read_text

Layer = dict[str, tuple[Any, str]]
"""Each setting's value in one source, and the name that it has there."""


class _Setting(NamedTuple):
    name: str
    is_negated: bool


def read_toml(path: Path) -> tuple[Layer, list[str]]:
    """Returns the file's settings, and what is wrong with each key that gives none."""
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from error
    layer: Layer = {}
    obstacles = []
    for key, value in table.items():
        try:
            for name, setting in _settings_of(key, value).items():
                if name in layer:
                    raise ConfigError(f"sets {name} twice.")
                layer[name] = (_with_paths_resolved(name, setting, path), str(path))
        except ConfigError as error:
            obstacles.append(f"{path} {error}")
    return layer, obstacles


def _settings_of(key: str, value: Any) -> dict[str, Any]:
    meanings = _meanings()
    spelling = _as_key(key)
    match meanings.get(spelling) or meanings.get(spelling.lower()):
        case _Setting(name, is_negated=False):
            return {name: value}
        case _Setting(name) if isinstance(value, bool):
            return {name: not value}
        case Synonym() as synonym if synonym.arity:
            return dict(synonym.meaning(str(value)))
        case Synonym() as synonym if isinstance(value, bool):
            return dict(synonym.meaning("")) if value else {}
        case _Setting() | Synonym():
            raise ConfigError(f"must set {key} to true or false.")
        case Rule() as rule:
            if value is not False and rule.refuses(str(value)):
                raise ConfigError(f"sets {key}, which is not supported: {rule.reason}.")
            return {}
    raise ConfigError(f"has an unknown setting {key!r}. {_hint(spelling, value)}")


@cache
def _meanings() -> dict[str, _Setting | Synonym | Rule]:
    meanings: dict[str, _Setting | Synonym | Rule] = {}
    flags: list[Rule | Synonym] = [*RULES, *SYNONYMS]
    for known in flags:
        meanings |= dict.fromkeys(map(_as_key, known.spellings), known)
    return meanings | dict(_own_spellings())


def _own_spellings() -> Iterator[tuple[str, _Setting]]:
    for name, field in Config.model_fields.items():
        for usage in spellings(name, field):
            for place, spelling in enumerate(usage.split("/")):
                if spelling:
                    yield _as_key(spelling), _Setting(name, is_negated=place > 0)


def _as_key(spelling: str) -> str:
    return spelling.strip().lstrip("-").replace("-", "_")


def _hint(spelling: str, value: Any) -> str:
    if isinstance(value, dict):
        return "Settings stand at the top level, under no [table]."
    close = difflib.get_close_matches(spelling.lower(), dict(_own_spellings()), n=1, cutoff=0.8)
    return f"Did you mean {close[0]}?" if close else "See `spectune serve --help`."


def _with_paths_resolved(name: str, value: Any, file: Path) -> Any:
    field = Config.model_fields[name]
    if not holds(field, Path):
        return value
    return _beside(file, split_commas(value) if holds(field, tuple) else value)


def _beside(file: Path, value: Any) -> Any:
    """Resolves a path, or each of a list of paths, against the folder that holds `file`."""
    if isinstance(value, list):
        return [_beside(file, item) for item in value]
    if value and isinstance(value, str) and not is_address(value):
        return file.parent / expand_home(value)
    return value
