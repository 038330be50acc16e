"""Gathers settings: flags beat `SPECTUNE_*` variables, which beat the TOML file."""

import difflib
import functools
import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from spectune.runtime.errors import ConfigError
from spectune.tuner.config import Also, Config
from spectune.tuner.reading import describe, read_text

Command = Callable[..., None]

_PATHS = {"model", "model_draft", "state_dir", "cache_dir"}
_RIVALS = [("model", "hf_repo"), ("model_draft", "hf_repo_draft")]
"""Two ways to name one model. Setting either overrides both from a weaker source."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"SPECTUNE_{name.upper()}"


def spellings(name: str, field: FieldInfo) -> list[str]:
    others = [each.flags.split() for each in field.metadata if isinstance(each, Also)]
    is_switch = bool in (field.annotation, *get_args(field.annotation))
    main = f"{flag(name)}/{flag('no_' + name)}" if is_switch else flag(name)
    return [main, *(others[0] if others else [])]


def with_config(
    *sections: type[BaseModel], only: tuple[str, ...] = ()
) -> Callable[[Command], Command]:
    """Gives a command a flag for each setting in `sections`, and passes it one `config`."""
    fields = {
        name: field
        for section in sections
        for name, field in section.model_fields.items()
        if not only or name in only
    }

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(config_file: Path | None, **arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in fields}
            command(config=_gather(config_file, given), **arguments)

        for name, field in reversed(fields.items()):
            _option(name, field)(run)
        return click.option(
            "--config",
            "config_file",
            type=click.Path(path_type=Path),
            envvar=variable("config"),
            help="A TOML file of settings, named as these flags are.",
        )(run)

    return decorate


def _option(name: str, field: FieldInfo) -> Callable[[Command], Command]:
    declared, default = spellings(name, field), field.default
    if isinstance(default, tuple):
        default = ",".join(map(str, default))
    is_shown = isinstance(default, str | int | float) and not isinstance(default, bool)
    return click.option(
        *declared,
        name,
        default=None,
        metavar=None if "/" in declared[0] else "VALUE",
        help=f"{field.description}  [default: {default}]" if is_shown else field.description,
    )


def _gather(file: Path | None, given: dict[str, Any]) -> Config:
    values = _read_toml(file) if file else {}
    origins = {name: str(file) for name in values}
    variables = {name: os.environ.get(variable(name)) or None for name in Config.model_fields}
    for source, spell in (variables, variable), (given, flag):
        layer = {name: value for name, value in source.items() if value is not None}
        overridden = {name for pair in _RIVALS if layer.keys() & pair for name in pair}
        values = {name: value for name, value in values.items() if name not in overridden} | layer
        origins |= {name: spell(name) for name in layer}
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        place = error.errors()[0]["loc"]
        origin = f" from {origins[str(place[0])]}" if place else ""
        raise ConfigError(f"Bad setting{origin}: {describe(error)}") from error


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from error
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in Config.model_fields:
            close = difflib.get_close_matches(name.lower(), Config.model_fields, n=1)
            hint = f"Did you mean {close[0]}?" if close else "See `spectune serve --help`."
            raise ConfigError(f"{path} has an unknown setting {key!r}. {hint}")
        if name in values:
            raise ConfigError(f"{path} sets {name} twice.")
        if name in _PATHS and isinstance(value, str):
            value = path.parent / Path(value).expanduser()
        values[name] = value
    return values
