"""Gathers settings: flags beat `SPECTUNE_*`, then llama-server's variables, then the TOML file."""

import functools
import json
import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from click.shell_completion import CompletionItem
from pydantic import BaseModel, SecretStr, ValidationError
from pydantic.fields import FieldInfo

from spectune.runtime.errors import ConfigError
from spectune.tuner.config import Config
from spectune.tuner.config.fields import Repeated
from spectune.tuner.config.llama_flags import PREFIX, SHARED, SYNONYMS, VARIABLES
from spectune.tuner.config.spellings import (
    flag,
    holds,
    is_switch,
    parts_of_type,
    spellings,
    variable,
)
from spectune.tuner.config.toml_file import Layer, read_toml
from spectune.tuner.util.reading import describe_fault

Command = Callable[..., None]

_SAME_MODEL = [("model", "hf_repo"), ("model_draft", "hf_repo_draft")]
"""Two ways to name one model. Setting either overrides both from a weaker source."""
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")
"""Kubernetes and Docker set SPECTUNE_PORT to such an address, for a service that is so named."""


class SettingsError(ConfigError):
    """Everything that stands in the way of a start, in one message."""

    def __init__(self, obstacles: list[str]) -> None:
        self.obstacles = list(dict.fromkeys(obstacles))
        lines = list(self.obstacles)
        if len(self.obstacles) > 1:
            lines.insert(0, f"{len(self.obstacles)} things stand in the way:")
        super().__init__("\n  ".join(lines))


def shown_default(field: FieldInfo) -> str:
    default = field.default
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, float):
        return f"{default:g}"
    return _as_text(default) if isinstance(default, str | int | tuple) else ""


def as_flags(config: Config, names: Iterable[str]) -> list[str]:
    """Returns the flags that give another process those named settings that the user has set."""
    values = config.model_dump(mode="json", include=config.model_fields_set & set(names))
    flags = []
    for name, value in sorted(values.items()):
        if isinstance(value, bool):
            flags.append(flag(name if value else f"no_{name}"))
        elif value not in (None, []):
            flags += [flag(name), _as_text(value)]
    return flags


def llama_variables(name: str) -> list[str]:
    """Returns llama-server's variables for a setting.

    A switch has a second variable, which turns it off by being set at all.
    """
    main = VARIABLES.get(name)
    if not main:
        return []
    if is_switch(Config.model_fields[name]):
        return [main, main.replace(PREFIX, f"{PREFIX}NO_")]
    return [main]


def with_config(
    *sections: type[BaseModel], only: tuple[str, ...] = (), **about: str
) -> Callable[[Command], Command]:
    """Gives a command a flag for each setting in `sections`, and passes it one `config`.

    `about` replaces the help of a setting that means something else to this command.
    """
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
            command(config=gather(config_file, given), **arguments)

        for name, field in reversed(fields.items()):
            add_option = _option(name, field, about.get(name, field.description))
            add_option(run)
        add_config_option = click.option(
            "--config",
            "config_file",
            type=click.Path(path_type=Path),
            envvar=variable("config"),
            help="A TOML file of settings, named as these flags are.",
        )
        return add_config_option(run)

    return decorate


def gathering_again(context: click.Context, config: Config) -> Callable[[], Config]:
    """Returns a function that gives the command's settings as its TOML file then has them."""
    file: Path | None = context.params["config_file"]
    if not (file and file.is_file()):  # A pipe can be read only once.
        return lambda: config
    given = {name: value for name, value in context.params.items() if name in Config.model_fields}
    return functools.partial(gather, file.absolute(), given)


def read_config(file: Path) -> Config:
    """Returns the settings of a TOML file alone, without variables or flags."""
    layer, obstacles = read_toml(file)
    return _validated([layer], obstacles)


def _is_repeated(name: str) -> bool:
    return Repeated in Config.model_fields[name].metadata


def _is_secret(name: str) -> bool:
    return holds(Config.model_fields[name], SecretStr)


def _as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return json.dumps(value) if isinstance(value, dict) else str(value)


def _choices(field: FieldInfo) -> list[str]:
    literals = (part for part in parts_of_type(field.annotation) if get_origin(part) is Literal)
    return [str(choice) for literal in literals for choice in get_args(literal)]


def _path_kind(name: str, field: FieldInfo) -> str | None:
    """Returns "dir" or "file" for a setting that is a path, and None for any other."""
    if not holds(field, Path):
        return None
    return "dir" if name.endswith("_dir") else "file"


def _option(name: str, field: FieldInfo, about: str | None) -> Callable[[Command], Command]:
    takes_no_value = is_switch(field)
    default = "" if takes_no_value else shown_default(field)
    choices = _choices(field)
    path_kind = _path_kind(name, field)

    def complete(_: click.Context, __: click.Parameter, prefix: str) -> list[CompletionItem]:
        if path_kind:
            return [CompletionItem(prefix, type=path_kind)]
        return [CompletionItem(choice) for choice in choices if choice.startswith(prefix)]

    return click.option(
        *spellings(name, field),
        name,
        default=None,
        # llama-server adds a repeated list to the one before.
        multiple=_is_repeated(name) or (name in SHARED and holds(field, tuple)),
        metavar=None if takes_no_value else (path_kind or "value").upper(),
        help=f"{about}  [default: {default}]" if default else about,
        shell_complete=complete,
    )


def gather(file: Path | None, given: dict[str, Any]) -> Config:
    """Returns the settings from every source, merged and validated.

    `given` has each of a command's settings, as click has read it.
    """
    from_file, obstacles = read_toml(file) if file else ({}, [])
    layers: list[Layer] = [
        from_file,
        _from_llama_variables(given),
        _from_spectune_variables(),
        _from_flags(given),
    ]
    return _validated(layers, obstacles)


def _validated(layers: list[Layer], obstacles: list[str]) -> Config:
    merged = _merged(layers)
    try:
        config = Config.model_validate({name: value for name, (value, _) in merged.items()})
    except ValidationError as error:
        raise SettingsError(obstacles + _faults(error, merged)) from None
    if obstacles:
        raise SettingsError(obstacles)
    return config


def _merged(layers: list[Layer]) -> Layer:
    """Returns one layer, in which a later layer's settings override an earlier one's."""
    merged: Layer = {}
    for layer in layers:
        for pair in _SAME_MODEL:
            if layer.keys() & pair:
                for name in pair:
                    merged.pop(name, None)
        merged |= layer
    return merged


def _faults(error: ValidationError, merged: Layer) -> list[str]:
    """Returns one message for each bad setting, which names the source of its value."""
    faults: dict[str, str] = {}
    for details in error.errors():
        name = str(details["loc"][0]) if details["loc"] else ""
        origin = f" from {merged[name][1]}" if name in merged else ""
        is_secret = name and _is_secret(name)
        fault = describe_fault(details, quotes_value=not is_secret)
        faults.setdefault(name, f"Bad setting{origin}: {fault}")
    return list(faults.values())


def _from_flags(given: dict[str, Any]) -> Layer:
    layer: Layer = {}
    for name, value in given.items():
        if value in (None, ()):
            continue
        if isinstance(value, tuple) and not _is_repeated(name):
            value = ",".join(value)
        layer[name] = (value, flag(name))
    return layer


def _from_spectune_variables() -> Layer:
    layer: Layer = {}
    for name in Config.model_fields:
        value = os.environ.get(variable(name))
        if not value or (name == "port" and _SERVICE_LINK.match(value)):
            continue
        layer[name] = (value, variable(name))
    return layer


def _from_llama_variables(names: Collection[str]) -> Layer:
    """Reads only the named settings' variables. The rest may be meant for a llama-server."""
    layer: Layer = {}
    for synonym in SYNONYMS:
        source = synonym.variable_in(os.environ)
        if source and synonym.settings.keys() <= set(names):
            meaning = synonym.meaning(os.environ[source])
            layer |= {name: (value, source) for name, value in meaning.items()}
    for name in names:
        for is_negation, source in enumerate(llama_variables(name)):
            value = os.environ.get(source)
            if not value:
                continue
            if is_switch(Config.model_fields[name]):
                value = {"enabled": "on", "disabled": "off"}.get(value, value)
            layer[name] = (False if is_negation else value, source)
    return layer
