"""Gathers settings: flags beat `SPECTUNE_*`, then llama-server's variables, then the TOML file."""

import difflib
import functools
import json
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from click.shell_completion import CompletionItem
from pydantic import BaseModel, SecretStr, ValidationError
from pydantic.fields import FieldInfo

from spectune.runtime.errors import ConfigError
from spectune.tuner.config import Also, Config
from spectune.tuner.config.fields import Repeated, expand_home, split_commas
from spectune.tuner.config.llama_flags import PREFIX, SHARED, SYNONYMS, VARIABLES
from spectune.tuner.util.reading import describe_fault, read_text

Command = Callable[..., None]
Layer = dict[str, tuple[Any, str]]
"""Each setting's value in one source, and the name that it has there."""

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


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"SPECTUNE_{name.upper()}"


def spellings(name: str, field: FieldInfo) -> list[str]:
    main = f"{flag(name)}/{flag('no_' + name)}" if _is_switch(field) else flag(name)
    for marker in field.metadata:
        if isinstance(marker, Also):
            return [main, *marker.flags.split()]
    return [main]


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
    if _is_switch(Config.model_fields[name]):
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


def read_config(file: Path) -> Config:
    """Returns the settings of a TOML file alone, without variables or flags."""
    return _validated([_from_toml(file)])


def _parts(annotation: Any) -> Iterator[Any]:
    """Yields a type, and every type that it is made of."""
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)


def _holds(field: FieldInfo, kind: type) -> bool:
    return any((get_origin(part) or part) is kind for part in _parts(field.annotation))


def _is_switch(field: FieldInfo) -> bool:
    return bool in (field.annotation, *get_args(field.annotation))


def _is_repeated(name: str) -> bool:
    return Repeated in Config.model_fields[name].metadata


def _is_secret(name: str) -> bool:
    return _holds(Config.model_fields[name], SecretStr)


def _as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return json.dumps(value) if isinstance(value, dict) else str(value)


def _choices(field: FieldInfo) -> list[str]:
    literals = (part for part in _parts(field.annotation) if get_origin(part) is Literal)
    return [str(choice) for literal in literals for choice in get_args(literal)]


def _path_kind(name: str, field: FieldInfo) -> str | None:
    """Returns "dir" or "file" for a setting that is a path, and None for any other."""
    if not _holds(field, Path):
        return None
    return "dir" if name.endswith("_dir") else "file"


def _option(name: str, field: FieldInfo, about: str | None) -> Callable[[Command], Command]:
    is_switch = _is_switch(field)
    default = "" if is_switch else shown_default(field)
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
        multiple=_is_repeated(name) or (name in SHARED and _holds(field, tuple)),
        metavar=None if is_switch else (path_kind or "value").upper(),
        help=f"{about}  [default: {default}]" if default else about,
        shell_complete=complete,
    )


def gather(file: Path | None, given: dict[str, Any]) -> Config:
    """Returns the settings from every source, merged and validated.

    `given` has each of a command's settings, as click has read it.
    """
    layers: list[Layer] = [
        _from_toml(file) if file else {},
        _from_llama_variables(given),
        _from_spectune_variables(),
        _from_flags(given),
    ]
    return _validated(layers)


def _validated(layers: list[Layer]) -> Config:
    merged = _merged(layers)
    try:
        return Config.model_validate({name: value for name, (value, _) in merged.items()})
    except ValidationError as error:
        raise SettingsError(_faults(error, merged)) from None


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
            if _is_switch(Config.model_fields[name]):
                value = {"enabled": "on", "disabled": "off"}.get(value, value)
            layer[name] = (False if is_negation else value, source)
    return layer


def _from_toml(path: Path) -> Layer:
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from error
    layer: Layer = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in Config.model_fields:
            hint = _unknown_setting_hint(name, value)
            raise ConfigError(f"{path} has an unknown setting {key!r}. {hint}")
        if name in layer:
            raise ConfigError(f"{path} sets {name} twice.")
        field = Config.model_fields[name]
        if _holds(field, Path):
            if _holds(field, tuple):
                value = split_commas(value)
            value = _beside(path, value)
        layer[name] = (value, str(path))
    return layer


def _unknown_setting_hint(name: str, value: Any) -> str:
    if isinstance(value, dict):
        return "Settings stand at the top level, under no [table]."
    close = difflib.get_close_matches(name.lower(), Config.model_fields, n=1)
    return f"Did you mean {close[0]}?" if close else "See `spectune serve --help`."


def _beside(file: Path, value: Any) -> Any:
    """Resolves a path, or each of a list of paths, against the folder that holds `file`."""
    if isinstance(value, list):
        return [_beside(file, item) for item in value]
    if value and isinstance(value, str):
        return file.parent / expand_home(value)
    return value
