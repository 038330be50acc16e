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
        self.obstacles = obstacles = list(dict.fromkeys(obstacles))
        heading = [f"{len(obstacles)} things stand in the way:"] * (len(obstacles) > 1)
        super().__init__("\n  ".join([*heading, *obstacles]))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"SPECTUNE_{name.upper()}"


def spellings(name: str, field: FieldInfo) -> list[str]:
    others = [each.flags.split() for each in field.metadata if isinstance(each, Also)]
    main = f"{flag(name)}/{flag('no_' + name)}" if _is_switch(field) else flag(name)
    return [main, *(others[0] if others else [])]


def shown_default(field: FieldInfo) -> str:
    default = field.default
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, float):
        return f"{default:g}"
    return _as_text(default) if isinstance(default, str | int | tuple) else ""


def as_flags(config: Config, names: Iterable[str]) -> list[str]:
    """The flags that give another process those of these settings that the user has set."""
    values = config.model_dump(mode="json", include=config.model_fields_set & set(names))
    flags = []
    for name, value in sorted(values.items()):
        if isinstance(value, bool):
            flags.append(flag(name if value else f"no_{name}"))
        elif value not in (None, []):
            flags += [flag(name), _as_text(value)]
    return flags


def llama_variables(name: str) -> list[str]:
    """A switch has a second, which turns it off by being set at all."""
    if not (own := VARIABLES.get(name)):
        return []
    return [own, own.replace(PREFIX, f"{PREFIX}NO_")][: 1 + _is_switch(Config.model_fields[name])]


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
            _option(name, field, about.get(name, field.description))(run)
        return click.option(
            "--config",
            "config_file",
            type=click.Path(path_type=Path),
            envvar=variable("config"),
            help="A TOML file of settings, named as these flags are.",
        )(run)

    return decorate


def read_config(file: Path) -> Config:
    """The file's settings alone."""
    return _validated([_from_toml(file)])


def _parts(annotation: Any) -> Iterator[Any]:
    """A type, and all that it is made of."""
    yield annotation
    for each in get_args(annotation):
        yield from _parts(each)


def _holds(field: FieldInfo, kind: type) -> bool:
    return any((get_origin(each) or each) is kind for each in _parts(field.annotation))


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


def _option(name: str, field: FieldInfo, about: str | None) -> Callable[[Command], Command]:
    declared, default = spellings(name, field), "" if _is_switch(field) else shown_default(field)
    literals = (each for each in _parts(field.annotation) if get_origin(each) is Literal)
    choices = [str(choice) for each in literals for choice in get_args(each)]
    place = ("dir" if name.endswith("_dir") else "file") if _holds(field, Path) else None

    def complete(_: click.Context, __: click.Parameter, begun: str) -> list[CompletionItem]:
        if place:
            return [CompletionItem(begun, type=place)]
        return [CompletionItem(choice) for choice in choices if choice.startswith(begun)]

    return click.option(
        *declared,
        name,
        default=None,
        # llama-server adds a repeated list to the one before.
        multiple=_is_repeated(name) or (name in SHARED and _holds(field, tuple)),
        metavar=None if _is_switch(field) else (place or "value").upper(),
        help=f"{about}  [default: {default}]" if default else about,
        shell_complete=complete,
    )


def gather(file: Path | None, given: dict[str, Any]) -> Config:
    """`given` has each of a command's settings, as click has read it."""
    own = {name: os.environ.get(variable(name)) for name in Config.model_fields}
    if _SERVICE_LINK.match(own["port"] or ""):
        del own["port"]
    flags = {
        name: ",".join(value) if isinstance(value, tuple) and not _is_repeated(name) else value
        for name, value in given.items()
        if value not in (None, ())
    }
    layers: list[Layer] = [
        _from_toml(file) if file else {},
        _from_llama_variables(given),
        {name: (value, variable(name)) for name, value in own.items() if value},
        {name: (value, flag(name)) for name, value in flags.items()},
    ]
    return _validated(layers)


def _validated(layers: list[Layer]) -> Config:
    merged: Layer = {}
    for layer in layers:
        overridden = {name for pair in _SAME_MODEL if layer.keys() & pair for name in pair}
        merged = {name: each for name, each in merged.items() if name not in overridden} | layer
    try:
        return Config.model_validate({name: value for name, (value, _) in merged.items()})
    except ValidationError as error:
        faults: dict[str, str] = {}
        for each in error.errors():
            name = str(next(iter(each["loc"]), ""))
            origin = f" from {merged[name][1]}" if name in merged else ""
            fault = describe_fault(each, quotes_value=not (name and _is_secret(name)))
            faults.setdefault(name, f"Bad setting{origin}: {fault}")
        raise SettingsError(list(faults.values())) from None


def _from_llama_variables(names: Collection[str]) -> Layer:
    """Only for the command's own settings: the rest may be meant for a llama-server."""
    layer: Layer = {}
    for synonym in SYNONYMS:
        if (source := synonym.variable_in(os.environ)) and synonym.settings.keys() <= {*names}:
            meaning = synonym.meaning(os.environ[source])
            layer |= {name: (value, source) for name, value in meaning.items()}
    for name in names:
        for is_negation, each in enumerate(llama_variables(name)):
            if value := os.environ.get(each):
                if _is_switch(Config.model_fields[name]):
                    value = {"enabled": "on", "disabled": "off"}.get(value, value)
                layer[name] = (False if is_negation else value, each)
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
            close = difflib.get_close_matches(name.lower(), Config.model_fields, n=1)
            hint = f"Did you mean {close[0]}?" if close else "See `spectune serve --help`."
            if isinstance(value, dict):
                hint = "Settings stand at the top level, under no [table]."
            raise ConfigError(f"{path} has an unknown setting {key!r}. {hint}")
        if name in layer:
            raise ConfigError(f"{path} sets {name} twice.")
        if _holds(field := Config.model_fields[name], Path):
            value = _beside(path, split_commas(value) if _holds(field, tuple) else value)
        layer[name] = (value, str(path))
    return layer


def _beside(file: Path, value: Any) -> Any:
    if isinstance(value, list):
        return [_beside(file, each) for each in value]
    return file.parent / expand_home(value) if value and isinstance(value, str) else value
